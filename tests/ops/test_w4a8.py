"""W4A8: closely against a model of its rounding, and within its promise of the exact result."""

import copy
from functools import partial

import numpy as np
import paddle
import pytest
import reference
import reference_w4a8 as model
from isas import CPU_ISAS
from reference import Weight, random_experts, random_routing, random_weight
from reference_w4a8 import PROMISE, assert_rounds_alike
from tensors import assert_close, floats, nvfp4, pack, relative_error, rounded, tensor
from variants import VARIANTS, Layer

from paddle_moe_ops import functional as F

W4A8 = {"precision": "w4a8"}
DTYPES = ["float32", "bfloat16", "float16"]
KINDS = [name for name in VARIANTS if "w4a4" not in name]
E, H, I = 6, 1024, 336  # noqa: E741


@pytest.fixture
def rng(cpu):
    return np.random.default_rng(0)


def linear(x, weight, dtype="float32"):
    return F.nvfp4_linear(tensor(x, dtype), F.pack_weight(nvfp4(weight), **W4A8), **W4A8)


def moe(x, experts, ids, weights, dtype="float32"):
    routing = tensor(ids), tensor(weights)
    return F.fused_moe(tensor(x, dtype), pack(experts, **W4A8), *routing, **W4A8)


def row_errors(out, expected):
    return np.linalg.norm(floats(out) - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


@pytest.mark.parametrize("isa", CPU_ISAS)
def test_every_code_under_every_scale(cpu, monkeypatch, isa):
    monkeypatch.setenv("PADDLE_MOE_OPS_FORCE_ISA", isa)
    codes = np.tile(np.arange(16, dtype=np.uint8), (128, 16))
    scales = (np.arange(128)[:, None] + 8 * np.arange(16)) % 127  # each row spans all of E4M3
    weight = Weight(codes[:, ::2] | codes[:, 1::2] << 4, scales.astype(np.uint8), np.ones((), "f"))
    out, exact = linear(448 * np.eye(256), weight).numpy().T / 448, weight.decode()
    np.testing.assert_array_equal(out, model.round_weights(weight))
    is_normal = (np.abs(exact) >= 2**-6) & (np.abs(exact) <= 448)
    np.testing.assert_array_equal(out[is_normal], model.to_e4m3(exact[is_normal]))


def test_every_bfloat16_below_a_tokens_largest(cpu):
    values = (np.arange(0x3000, 0x43E0, dtype=np.uint32) << 16).view("f").reshape(-1, 8)
    x = np.hstack([np.full((len(values), 16), 448), values, -values])
    codes = 2 * np.eye(32, dtype=np.uint8)  # of 1
    ones = Weight(
        codes[:, ::2] | codes[:, 1::2] << 4, np.full((32, 2), 0x38, np.uint8), np.ones((), "f")
    )
    np.testing.assert_array_equal(linear(x, ones, "bfloat16").astype("float32"), model.to_e4m3(x))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("weigh_inputs", [False, True])
def test_routed(rng, kind, dtype, weigh_inputs):
    layer = Layer(**VARIANTS[kind])
    x, (ids, weights) = layer.input(dtype, 60), random_routing(rng, 60, 6, 3)
    ids[0, 0], weights[0, 0], ids[-1, 1] = -1, np.nan, ids[-1, 2]
    arguments = tensor(x, dtype), pack(layer.experts, **layer.options, **W4A8)
    out = F.fused_moe(*arguments, tensor(ids), tensor(weights), weigh_inputs=weigh_inputs, **W4A8)
    arguments = x, layer.experts, ids, weights, weigh_inputs
    assert_rounds_alike(out, model.moe(*arguments, **layer.options), dtype)
    assert 0.01 < relative_error(floats(out), reference.moe(*arguments, **layer.options)) < PROMISE


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", ["silu", "swigluoai", "relu2"])
def test_masked(cpu, kind, dtype):
    layer, counts = Layer(**VARIANTS[kind]), np.array([33, 0, 40, 1, 7, 5])
    x, used = layer.input(dtype, 6, 40), reference.mask(counts, 40)
    x[~used] = np.nan
    packed = pack(layer.experts, **layer.options, **W4A8)
    out = F.fused_moe_masked(tensor(x, dtype), packed, tensor(counts), **W4A8)
    expected = reference.masked(
        lambda rows, e: model.expert(rows, layer.experts, e, **layer.options), x, counts
    )
    assert_rounds_alike(out, expected, dtype, used)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_gemms(rng, dtype):
    weight, sizes = random_weight(rng, 3, 144, 208, per_row=True), np.array([5, 0, 9])
    bias, x = rng.standard_normal((3, 144), "f"), rounded(rng.normal(size=(3, 9, 208)), dtype)
    packed, used = F.pack_weight(nvfp4(weight), **W4A8), reference.mask(sizes, 9)
    expected = reference.masked(lambda rows, g: model.linear(rows, weight, g) + bias[g], x, sizes)
    arguments, options = (packed, tensor(sizes)), {"bias": tensor(bias), **W4A8}
    out = F.nvfp4_grouped_gemm_masked(tensor(x, dtype), *arguments, **options)
    assert_close(out, expected, dtype, used)
    assert_close(
        F.nvfp4_grouped_gemm(tensor(x[used], dtype), *arguments, **options), expected, dtype
    )
    first = Weight(*(array[0] for array in weight))
    assert_close(linear(x, first, dtype), model.linear(x, first), dtype)


def with_outliers(x, channels):
    x[:, :channels] *= 300
    return x / 20


HARD = {
    "one outlier channel": partial(with_outliers, channels=1),
    "outlier channels": partial(with_outliers, channels=6),
    **{f"offset {c}": lambda x, c=c: 1 + x / c for c in (3, 10, 30, 100, 150, 300, 1000)},
    "offset between two codes": lambda x: 1.06 + x / 500,
}


@pytest.mark.parametrize("name", HARD)
def test_hard_inputs(rng, name):
    experts, routing = random_experts(rng, E, H, I), random_routing(rng, 40, E, 2)
    x = rounded(HARD[name](rng.normal(size=(40, H))), "bfloat16")
    out = moe(x, experts, *routing, "bfloat16")
    assert_rounds_alike(out, model.moe(x, experts, *routing), "bfloat16")
    assert relative_error(floats(out), reference.moe(x, experts, *routing)) < PROMISE


def test_a_faint_token_keeps_its_accuracy(rng):
    """Its activations are fainter by the square."""
    experts, routing = random_experts(rng, E, H, I), random_routing(rng, 40, E, 2)
    x = rng.standard_normal((40, H), "f") * np.tile([1, 1e-3, 1e-6, 1e3], 10).astype("f")[:, None]
    errors = row_errors(moe(x, experts, *routing), reference.moe(x, experts, *routing))
    assert errors.reshape(10, 4).mean(0).max() < PROMISE


@pytest.mark.parametrize("magnitude", [1e-30, 1e32])
def test_the_ends_of_bfloat16(rng, magnitude):
    weight, x = (
        random_weight(rng, 48, 80),
        rounded(magnitude * rng.normal(size=(5, 80)), "bfloat16"),
    )
    assert_close(linear(x, weight, "bfloat16"), model.linear(x, weight), "bfloat16")


def test_blocks_whose_scales_are_far_below_their_rows_largest(rng):
    weight = random_weight(rng, 64, 256)
    weight.scales[:, 1:] = rng.integers(1, 8, (64, 15))  # subnormals, beside up to 448
    x = rng.standard_normal((9, 256), "f")
    x[:, :16] = 0
    assert row_errors(linear(x, weight), x @ weight.decode().T).max() < PROMISE


def test_each_128_channels_of_an_activation_have_their_own_scale(rng):
    _, up, down = experts = random_experts(rng, 1, 64, 256, per_row=True)
    up.global_scale[:, :128] *= 1e7
    down.scales[:, :, :8] = 0
    x, routing = rng.standard_normal((30, 64), "f"), random_routing(rng, 30, 1, 1)
    out = moe(x, experts, *routing)
    assert_rounds_alike(out, model.moe(x, experts, *routing), "float32")
    assert relative_error(floats(out), reference.moe(x, experts, *routing)) < PROMISE


@pytest.mark.parametrize("value", [0, np.nan, np.inf])
def test_a_token_without_a_scale_reaches_no_other(rng, value):
    experts, routing = random_experts(rng, E, 80, 48), random_routing(rng, 5, E, 2)
    x = rng.standard_normal((5, 80), "f")
    before = moe(x, experts, *routing).numpy()
    x[2, : 80 if value == 0 else 1] = value
    before[2] = 0 if value == 0 else np.nan
    np.testing.assert_array_equal(moe(x, experts, *routing).numpy(), before)


def test_a_token_has_the_same_bits_in_any_batch(rng):
    experts, (ids, weights) = random_experts(rng, E, 80, 144), random_routing(rng, 20, E, 2)
    x = rng.standard_normal((20, 80), "f")
    alone = [moe(x[[t]], experts, ids[[t]], weights[[t]]).numpy() for t in range(20)]
    np.testing.assert_array_equal(moe(x, experts, ids, weights).numpy(), np.vstack(alone))


def test_the_pack_stays_exact_and_no_larger(rng):
    experts = random_experts(rng, E, 80, 48)
    packed = pack(experts, **W4A8)
    assert packed.nbytes == pack(experts).nbytes
    for q, weight in zip(packed.unpack(), experts, strict=True):
        np.testing.assert_array_equal(q.codes.numpy(), weight.codes)
        np.testing.assert_array_equal(q.scales.numpy(), weight.scales)


def test_a_copy_takes_an_update_and_writes_into_a_buffer(rng):
    old, new = (random_experts(rng, E, 80, 48) for _ in range(2))
    x, routing = rng.standard_normal((9, 80), "f"), random_routing(rng, 9, E, 2)
    packed = copy.deepcopy(pack(old, **W4A8))
    assert "precision='w4a8'" in repr(packed)
    packed.update_(range(E), *map(nvfp4, new))
    out = paddle.zeros([9, 80])
    F.fused_moe(tensor(x), packed, *map(tensor, routing), out=out, **W4A8)
    assert_rounds_alike(out, model.moe(x, new, *routing), "float32")


def test_a_strided_input_goes_through_the_registry(rng):
    experts, routing = random_experts(rng, E, 80, 48), random_routing(rng, 9, E, 2)
    x, first = rng.standard_normal((80, 9), "f"), Weight(*(array[0] for array in experts[1]))
    strided = tensor(x).transpose([1, 0])
    out = F.fused_moe(strided, pack(experts, **W4A8), *map(tensor, routing), **W4A8)
    assert_rounds_alike(out, model.moe(x.T, experts, *routing), "float32")
    out = F.nvfp4_linear(strided, F.pack_weight(nvfp4(first), **W4A8), **W4A8)
    assert_close(out, model.linear(x.T, first), "float32")


@pytest.mark.parametrize(
    ("packed_for", "precision", "message"),
    [
        ("w4a8", "w4a16", "precision must be 'w4a8', for which .* was packed, but is 'w4a16'"),
        ("w4a8", "w4a4", "precision must be 'w4a8', for which .* was packed, but is 'w4a4'"),
        ("w4a16", "w4a8", "precision 'w4a8' needs .* to be packed with precision='w4a8'"),
        ("fp8", "w4a8", "precision must be 'w4a16', 'w4a4' or 'w4a8', but is 'fp8'"),
    ],
)
def test_a_pack_for_another_precision_is_refused(rng, packed_for, precision, message):
    experts, x, counts = random_experts(rng, 1, 16, 16), paddle.ones([1, 1, 16]), tensor([1])
    with pytest.raises(ValueError, match=message):
        F.fused_moe_masked(x, pack(experts, precision=packed_for), counts, precision=precision)
    with pytest.raises(ValueError, match=message):
        weight = F.pack_weight(nvfp4(experts[1]), precision=packed_for)
        F.nvfp4_grouped_gemm_masked(x, weight, counts, precision=precision)


def test_a_gemms_precision_must_suit_x(rng):
    q, x = nvfp4(random_weight(rng, 16, 16)), paddle.ones([1, 16])
    rows = F.nvfp4_quantize_activations(x, paddle.ones([]))
    with pytest.raises(ValueError, match="'w4a8' rounds x itself, so x must not be an NVFP4Tensor"):
        F.nvfp4_linear(rows, F.pack_weight(q, **W4A8), **W4A8)
    with pytest.raises(ValueError, match="'w4a4' needs x from nvfp4_quantize_activations"):
        F.nvfp4_linear(x, F.pack_weight(q), precision="w4a4")


def test_a_gpu_refuses_it(gpu):
    rng, x = np.random.default_rng(0), np.ones((1, 16))
    with pytest.raises(ValueError, match="precision 'w4a8' has kernels for the CPU alone"):
        linear(x, random_weight(rng, 16, 16), "bfloat16")
    with pytest.raises(ValueError, match="precision 'w4a8' has kernels for the CPU alone"):
        moe(x, random_experts(rng, 1, 16, 16), *random_routing(rng, 1, 1, 1), "bfloat16")
