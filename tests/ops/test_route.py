import numpy as np
import paddle
import pytest
import reference
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tensors import DATA, HALF_TYPES, dirty_memory, relative_error, rounded, tensor

from paddle_moe_ops import functional as F

GROUPED = {"scoring": "sigmoid", "routed_scaling_factor": 2.5}
ROUTERS = {
    "deepseek_v3": {**GROUPED, "n_group": 8, "topk_group": 4},
    "deepseek_v3_negative_bias": {**GROUPED, "n_group": 8, "topk_group": 3},
    "glm4_moe": GROUPED,
    "ernie4_5_moe": {},
    "mixtral": {},
    "qwen3_moe": {},
    "qwen3_moe_no_norm": {"renormalize": False},
}


@pytest.mark.parametrize("name", ROUTERS)
def test_equals_transformers(device, name):
    case = np.load(DATA / "routing" / f"{name}.npz")
    bias = tensor(case["bias"]) if "bias" in case else None
    top_k = case["topk_ids"].shape[1]
    ids, weights = F.moe_route(
        tensor(case["router_logits"]), top_k, correction_bias=bias, **ROUTERS[name]
    )
    assert (ids.dtype, weights.dtype) == (paddle.int32, paddle.float32)
    order = ids.numpy().argsort()
    np.testing.assert_array_equal(np.take_along_axis(ids.numpy(), order, -1), case["topk_ids"])
    by_id = np.take_along_axis(weights.numpy(), order, -1)
    np.testing.assert_allclose(by_id, case["topk_weights"], rtol=1e-5)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid", "sqrtsoftplus"])
@pytest.mark.parametrize(
    ("experts", "top_k", "n_group", "topk_group"),
    [
        (1, 1, 1, 1),
        (36, 36 - 4, 1, 1),  # most of the experts
        (60, 4, 3, 2),  # groups that are no power of two, in number or in size
        (32, 5, 32, 5),  # groups of one
        (384, 8, 1, 1),
        (1023, 22, 31, 7),
        (1024, 32, 32, 1),  # the limits; a whole group is taken
    ],
)
def test_best_first(device, scoring, experts, top_k, n_group, topk_group):
    rng = np.random.default_rng(experts)
    logits = rng.normal(size=(9, experts)).astype(np.float32)
    bias = rng.normal(0, 0.1, experts).astype(np.float32)
    options = {"scoring": scoring, "n_group": n_group, "topk_group": topk_group}
    ids, weights = F.moe_route(
        tensor(logits), top_k, correction_bias=tensor(bias), renormalize=False, **options
    )
    expected_ids, scores = reference.route(logits, top_k, bias=bias, **options)
    np.testing.assert_array_equal(ids.numpy(), expected_ids)
    np.testing.assert_allclose(weights.numpy(), scores, rtol=1e-5)


@settings(suppress_health_check=list(HealthCheck))
@given(st.integers(1, 32), st.integers(1, 32), st.sampled_from(HALF_TYPES), st.data())
def test_any_router(device, n_group, group_size, dtype, data):
    """Logits are coarse, so that ties abound, and no other two scores are close."""
    topk_group = data.draw(st.integers(1, n_group))
    top_k = data.draw(st.integers(1, min(32, topk_group * group_size)))
    logits = np.random.default_rng(top_k).integers(-4, 5, (7, n_group * group_size)) / 2
    ids, weights = F.moe_route(tensor(logits, dtype), top_k, n_group=n_group, topk_group=topk_group)
    expected_ids, scores = reference.route(logits, top_k, "softmax", 0, n_group, topk_group)
    np.testing.assert_array_equal(ids.numpy(), expected_ids)
    np.testing.assert_allclose(weights.numpy(), scores / scores.sum(-1, keepdims=True), rtol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", *HALF_TYPES])
@pytest.mark.parametrize(("n_group", "topk_group"), [(1, 1), (4, 2)])
def test_a_bias_near_7_keeps_its_small_differences(device, dtype, n_group, topk_group):
    """In either 16-bit type, all of these are 7."""
    bias = (7 + np.random.default_rng(0).permutation(36) * 2.0**-16).astype(np.float32)
    logits = np.zeros((3, 36))
    options = {"scoring": "sigmoid", "n_group": n_group, "topk_group": topk_group}
    ids, _ = F.moe_route(tensor(logits, dtype), 8, correction_bias=tensor(bias), **options)
    np.testing.assert_array_equal(ids.numpy(), reference.route(logits, 8, bias=bias, **options)[0])


@pytest.mark.parametrize("dtype", ["float32", *HALF_TYPES])
def test_ties_go_to_the_lower_id(device, dtype):
    logits = np.zeros((1, 256))
    logits[0, [200, 40, 72]] = 1
    assert F.moe_route(tensor(logits, dtype), 5)[0].numpy().tolist() == [[40, 72, 200, 0, 1]]
    grouped, _ = F.moe_route(tensor(logits, dtype), 4, n_group=8, topk_group=2)
    assert grouped.numpy().tolist() == [[40, 72, 32, 33]]


def test_sqrt_softplus_far_from_zero(device):
    logits = np.array([[-60, -20, 19.9, 20.1, 100, 1e30]], np.float32)
    ids, weights = F.moe_route(tensor(logits), 6, scoring="sqrtsoftplus", renormalize=False)
    assert ids.numpy().tolist() == [[5, 4, 3, 2, 1, 0]]
    expected = np.logaddexp(0, logits.astype(np.float64))[:, ::-1] ** 0.5
    np.testing.assert_allclose(weights.numpy(), expected, rtol=1e-5)


@pytest.mark.parametrize(
    "options",
    [{}, {"scoring": "sqrtsoftplus"}, {"scoring": "sigmoid", "n_group": 4, "topk_group": 2}],
)
def test_garbage_rows_get_valid_ids_and_touch_no_other(device, options):
    clean = np.random.default_rng(0).normal(size=(6, 48)).astype(np.float32)
    dirty = clean.copy()
    dirty[1], dirty[2], dirty[3], dirty[4, ::2] = np.nan, np.inf, -np.inf, np.nan
    expected, actual = (F.moe_route(tensor(logits), 8, **options) for logits in (clean, dirty))
    assert all(len(set(row) & set(range(48))) == 8 for row in actual[0].numpy().tolist())
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(a.numpy()[[0, 5]], b.numpy()[[0, 5]])


@pytest.mark.parametrize("x_dtype", HALF_TYPES)
@pytest.mark.parametrize("weight_dtype", ["float32", *HALF_TYPES])
@pytest.mark.parametrize(
    ("tokens", "experts", "hidden"), [(1, 256, 7168), (21, 5, 48), (1301, 100, 336)]
)
def test_logits_are_float32(device, x_dtype, weight_dtype, tokens, experts, hidden):
    rng = np.random.default_rng(0)
    x = rounded(rng.normal(size=(tokens, hidden)), x_dtype)
    weight = rounded(rng.normal(size=(experts, hidden)), weight_dtype)
    logits = F.router_logits(tensor(x, x_dtype), tensor(weight, weight_dtype))
    assert logits.dtype == paddle.float32
    assert relative_error(logits.numpy(), x.astype(np.float64) @ weight.T) < 5e-6
    bias = rng.normal(size=experts).astype(np.float32)
    biased = F.router_logits(tensor(x, x_dtype), tensor(weight, weight_dtype), tensor(bias))
    assert relative_error(biased.numpy(), x.astype(np.float64) @ weight.T + bias) < 5e-6


# On Hopper these take the split-K kernel's shapes, and each tile of the multicast kernel. Tokens,
# experts and k all end inside a tile.
@pytest.mark.parametrize(
    ("tokens", "experts", "hidden"),
    [
        *[(131, 132, 7184), (300, 36, 2064), (501, 132, 7184)],
        *[(37, 388, 1040), (2001, 36, 80), (2001, 132, 2064), (2001, 260, 1040)],
        *[(6001, 12, 1040), (6001, 100, 1040), (9001, 388, 1040)],
    ],
)
@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_logits_of_long_batches(gpu, dtype, tokens, experts, hidden):
    rng = np.random.default_rng(0)
    x, weight = (rounded(rng.standard_normal((n, hidden), "f"), dtype) for n in (tokens, experts))
    bias = rng.standard_normal(experts, "f")
    inputs = tensor(x, dtype), tensor(weight, dtype), tensor(bias)
    dirty_memory()
    logits = F.router_logits(*inputs).numpy()
    np.testing.assert_allclose(logits, x @ weight.T + bias, atol=1e-4 * hidden**0.5)
    np.testing.assert_array_equal(F.router_logits(*inputs).numpy(), logits)
