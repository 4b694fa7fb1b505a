import numpy as np
import pytest
import reference
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from reference import random_experts, random_routing
from tensors import HALF_TYPES, assert_close, floats, pack, rounded, tensor

from paddle_moe_ops import functional as F

EACH_KERNEL = True


def check(experts, ids, weights, dtype="bfloat16"):
    hidden = experts[2].codes.shape[1]
    x = rounded(np.random.default_rng(1).standard_normal((len(ids), hidden), "f"), dtype)
    out = F.fused_moe(tensor(x, dtype), pack(experts), tensor(ids), tensor(weights))
    assert_close(out, reference.moe(x, experts, ids, weights), dtype)


def check_random(tokens, experts, top_k, hidden, intermediate, dtype="bfloat16", **options):
    rng = np.random.default_rng([tokens, hidden, intermediate])
    stack = random_experts(rng, experts, hidden, intermediate, **options)
    check(stack, *random_routing(rng, tokens, experts, top_k), dtype)


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize(
    ("tokens", "experts", "top_k", "hidden", "intermediate"),
    [
        (1, 1, 1, 16, 16),  # nearly all padding
        (1, 8, 8, 2048, 768),  # a Qwen3-30B token: fewer tiles than multiprocessors
        (3, 4, 2, 7168, 256),  # long k, then short k
        (29, 2, 2, 8192, 128),  # k is split, with tiles of several n8s
        (2, 2, 2, 256, 4096),  # the second GEMM's k is split
        (70, 3, 2, 16384, 48),
        (37, 36, 6, 192, 96),  # odd numbers of n-tiles and k-tiles
        (300, 5, 2, 2880, 352),
        (2500, 16, 4, 320, 192),  # many tiles for each expert, and several blocks sorting
        (40, 1024, 32, 32, 16),  # the limits
    ],
)
def test_shapes(device, dtype, tokens, experts, top_k, hidden, intermediate):
    check_random(tokens, experts, top_k, hidden, intermediate, dtype)


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize(
    "sizes", [(1, 1, 1, 16, 16), (1, 8, 8, 2048, 768), (3, 4, 2, 7168, 256), (2, 2, 2, 256, 4096)]
)
def test_the_decode_kernel_on_so_few_tokens(gpu, monkeypatch, dtype, sizes):
    """It gets them where the GEMV kernel has no room."""
    monkeypatch.setenv("PADDLE_MOE_OPS_FORCE_KERNEL", "decode")
    check_random(*sizes, dtype)


@settings(suppress_health_check=list(HealthCheck))
@given(
    st.integers(1, 400),
    st.integers(1, 12),
    st.integers(1, 4),
    st.integers(1, 40),
    st.integers(1, 24),
    st.sampled_from(HALF_TYPES),
    st.booleans(),
    st.booleans(),
)
def test_any_shape(device, tokens, experts, top_k, h, i, dtype, gated, per_row):
    top_k = min(top_k, experts)
    check_random(tokens, experts, top_k, 16 * h, 16 * i, dtype, gated=gated, per_row=per_row)


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize("gated", [True, False])
def test_every_tile_width(device, dtype, gated):
    sizes = [0, *range(5, 200, 8), 0, 8, 32, 152, 153]
    rng = np.random.default_rng(0)
    ids = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))[:, None]
    weights = np.ones(ids.shape, np.float32)
    check(random_experts(rng, len(sizes), 320, 192, gated), ids, weights, dtype)


def test_all_tokens_to_one_of_many_experts(device):
    ids = np.full((100, 1), 77, np.int32)
    check(random_experts(np.random.default_rng(0), 128, 512, 64), ids, np.ones((100, 1), "f"))


def test_131072_tokens(device):
    check_random(131072, 4, 2, 32, 16)


def test_float32_on_the_cpu(cpu):
    check_random(50, 4, 2, 272, 80, "float32")


@pytest.mark.parametrize("tokens", [7, 300])
@pytest.mark.parametrize("index_type", [np.int32, np.int64])
def test_foreign_and_repeated_ids(device, tokens, index_type):
    rng = np.random.default_rng(0)
    ids = rng.integers(-1, 6, (tokens, 4)).astype(index_type)
    limits = np.iinfo(index_type)
    ids[0], ids[1], ids[2] = -1, 2, [limits.min, limits.max, limits.max // 2 + 2, 1]
    weights = np.where((ids >= 0) & (ids < 4), rng.random(ids.shape), np.nan).astype(np.float32)
    check(random_experts(rng, 4, 128, 64), ids, weights)


@pytest.mark.parametrize("index_type", [np.int32, np.int64])
def test_a_lone_token_with_foreign_and_repeated_ids(device, index_type):
    ids = np.array([[3, -1, 3, 4, 0, np.iinfo(index_type).max]], index_type)
    weights = np.array([[0.5, np.nan, 0.25, np.nan, 1, np.nan]], np.float32)
    check(random_experts(np.random.default_rng(0), 4, 2048, 320), ids, weights)


def test_uneven_experts_repeat_bit_for_bit(device):
    """Which tile a token lands in must not depend on a race: tiles are split differently."""
    rng = np.random.default_rng(0)
    experts = pack(random_experts(rng, 24, 2048, 256))
    ids = np.where(rng.random((300, 2)) < 0.4, 5, rng.integers(0, 24, (300, 2)))
    arguments = (tensor(ids), tensor(rng.random((300, 2), "f")))
    x = tensor(rng.standard_normal((300, 2048), "f"), "bfloat16")
    first, *others = (floats(F.fused_moe(x, experts, *arguments)) for _ in range(4))
    assert all(np.array_equal(first, other) for other in others)


def test_an_unknown_kernel_is_refused(gpu, monkeypatch):
    monkeypatch.setenv("PADDLE_MOE_OPS_FORCE_KERNEL", "broad")
    with pytest.raises(RuntimeError, match=r"must be decode or prefill.*, but is broad"):
        check_random(1, 1, 1, 16, 16)


def test_no_route_is_local(device):
    experts = pack(random_experts(np.random.default_rng(0), 4, 128, 64))
    ids, weights = tensor(np.full((5, 2), -1)), tensor(np.ones((5, 2), "f"))
    assert not floats(
        F.fused_moe(tensor(np.ones((5, 128)), "float16"), experts, ids, weights)
    ).any()


@pytest.mark.parametrize(("tokens", "shared"), [(1, 1), (20, 3), (1500, 2)])
def test_expert_offset_and_shared_experts(device, tokens, shared):
    rng = np.random.default_rng(0)
    experts = random_experts(rng, 4 + shared, 128, 64)
    ids, weights = random_routing(rng, tokens, 12, 2)
    x = rounded(rng.normal(size=(tokens, 128)), "float16")
    packed = pack(experts, num_shared=shared)
    out = F.fused_moe(tensor(x, "float16"), packed, tensor(ids), tensor(weights), expert_offset=4)
    all_ids = np.hstack(
        [np.where(ids < 8, ids - 4, -1), np.tile(4 + np.arange(shared), (tokens, 1))]
    )
    all_weights = np.hstack([weights, np.ones((tokens, shared))])
    assert_close(out, reference.moe(x, experts, all_ids, all_weights), "float16")


@pytest.mark.parametrize("tokens", [5, 200])
def test_nan_stays_in_its_row_and_bits_repeat(device, tokens):
    rng = np.random.default_rng(0)
    experts = pack(random_experts(rng, 3, 1040, 80))  # rows end inside a k-tile
    routing = [tensor(array) for array in random_routing(rng, tokens, 3, 2)]
    x = rng.normal(size=(tokens, 1040))
    clean = floats(F.fused_moe(tensor(x, "bfloat16"), experts, *routing))
    # This also leaves NaN in the scratch memory, for the next call to be handed.
    assert np.isnan(floats(F.fused_moe(tensor(x * np.nan, "bfloat16"), experts, *routing))).all()
    x[1::2] = np.nan
    for _ in range(3):
        dirty = floats(F.fused_moe(tensor(x, "bfloat16"), experts, *routing))
        np.testing.assert_array_equal(dirty[::2], clean[::2])
    assert np.isfinite(clean).all()


def test_cpu_bits_do_not_depend_on_the_thread_count(cpu, monkeypatch):
    rng = np.random.default_rng(0)
    experts = pack(random_experts(rng, 5, 512, 192))
    inputs = [tensor(array) for array in random_routing(rng, 30, 5, 3)]
    x, results = tensor(rng.normal(size=(30, 512)), "float32"), []
    for threads in "17":
        monkeypatch.setenv("PADDLE_MOE_OPS_NUM_THREADS", threads)
        results.append(F.fused_moe(x, experts, *inputs).numpy())
    np.testing.assert_array_equal(*results)


def test_chunks_when_scratch_memory_runs_short(gpu):
    """The products alone would take 1.2 GiB."""
    rng = np.random.default_rng(0)
    experts = random_experts(rng, 32, 16384, 16)
    ids, weights = random_routing(rng, 1200, 32, 32)
    x = rounded(rng.standard_normal((1200, 16384), "f"), "bfloat16")
    out = F.fused_moe(tensor(x, "bfloat16"), pack(experts), tensor(ids), tensor(weights))
    rows = [0, 599, 600, 1199]
    expected = reference.moe(x[rows], experts, ids[rows], weights[rows])
    assert_close(tensor(floats(out)[rows], "bfloat16"), expected, "bfloat16")


def test_wrong_place_and_dtype(gpu):
    rng = np.random.default_rng(0)
    experts = pack(random_experts(rng, 2, 32, 16))
    ids, weights = map(tensor, random_routing(rng, 3, 2, 1))
    with pytest.raises(TypeError, match="x on a GPU must be bfloat16 or float16, but is float32"):
        F.fused_moe(tensor(np.ones((3, 32), "f")), experts, ids, weights)
    with pytest.raises(ValueError, match=r"topk_ids must be on .* but is on Place\(cpu\)"):
        F.fused_moe(tensor(np.ones((3, 32)), "float16"), experts, ids.cpu(), weights)


@pytest.mark.parametrize("tokens", [1, 5, 700])
@pytest.mark.parametrize("weight_type", HALF_TYPES)
def test_routing_weights_in_16_bits(device, weight_type, tokens):
    rng = np.random.default_rng(0)
    experts, (ids, weights) = random_experts(rng, 4, 64, 32), random_routing(rng, tokens, 4, 3)
    x = rounded(rng.standard_normal((tokens, 64), "f"), "float16")
    given = tensor(ids), tensor(weights, weight_type)
    out = F.fused_moe(tensor(x, "float16"), pack(experts), *given)
    assert_close(out, reference.moe(x, experts, ids, rounded(weights, weight_type)), "float16")


@pytest.mark.parametrize("tokens", [1, 5, 700])
@pytest.mark.parametrize("bias", [False, True])
def test_an_experts_output_may_exceed_float16_where_the_sum_does_not(device, bias, tokens):
    rng = np.random.default_rng(0)
    experts, (ids, weights) = random_experts(rng, 4, 272, 64), random_routing(rng, tokens, 4, 2)
    x = rounded(rng.standard_normal((tokens, 272), "f"), "float16")
    options = {"down_bias": rng.standard_normal((4, 272), "f")} if bias else {}
    # The largest output of a token's first expert becomes 131072.
    first = ids[:, :1], np.ones((tokens, 1), "f")
    experts[2].global_scale[:] *= 131072 / np.abs(reference.moe(x, experts, *first)).max()
    weights = weights / weights.sum(1, keepdims=True) / 8
    out = F.fused_moe(tensor(x, "float16"), pack(experts, **options), tensor(ids), tensor(weights))
    assert_close(out, reference.moe(x, experts, ids, weights, **options), "float16")


@pytest.mark.parametrize("tokens", [1, 5, 700])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_a_shared_output_joins_the_sum(device, dtype, weighted, tokens):
    rng = np.random.default_rng(0)
    experts, (ids, weights) = random_experts(rng, 4, 272, 32), random_routing(rng, tokens, 4, 2)
    ids[0] = -1  # this token gets the shared output alone
    x, shared = rounded(rng.standard_normal((2, tokens, 272), "f"), dtype)
    gate = rng.random(tokens, "f") if weighted else np.ones(tokens, "f")
    out = F.fused_moe(
        tensor(x, dtype),
        pack(experts),
        tensor(ids),
        tensor(weights),
        shared_output=tensor(shared, dtype),
        shared_weights=tensor(gate) if weighted else None,
    )
    assert_close(out, reference.moe(x, experts, ids, weights) + gate[:, None] * shared, dtype)
