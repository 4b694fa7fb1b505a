"""W4A8: closely against a model of its rounding, and within its promise of the exact result."""

import copy
import os
import subprocess
import sys
from functools import cache, partial

import numpy as np
import paddle
import pytest
import reference
import reference_w4a8 as model
from invariance import assert_invariant, model_for
from isas import CPU_ISAS
from reference import Weight, random_experts, random_routing, random_weight
from reference_w4a8 import PROMISE, assert_rounds_alike, assert_same_product
from tensors import (
    HALF_TYPES,
    captured,
    dirty_memory,
    floats,
    nvfp4,
    overwrite,
    pack,
    relative_error,
    rounded,
    tensor,
)
from variants import VARIANTS, Layer
from w4a8_devices import REFUSAL, skip_without_w4a8

from paddle_moe_ops import functional as F

BOTH_KERNELS_FORCED = True
W4A8 = {"precision": "w4a8"}
KINDS = [name for name in VARIANTS if "w4a4" not in name]
E, H, I = 6, 1024, 336  # noqa: E741
QUARTER = 0x28  # as a block scale. Those below it are faint, and take another path on a GPU


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["float32", *HALF_TYPES])
def dtype(request, w4a8_device):
    if request.param == "float32" and w4a8_device != "cpu":
        pytest.skip("only the CPU takes float32")
    return request.param


def normal(rng, dtype, *shape):
    return rounded(rng.standard_normal(shape, "f"), dtype)


def linear(x, weight, dtype):
    return F.nvfp4_linear(tensor(x, dtype), F.pack_weight(nvfp4(weight), **W4A8), **W4A8)


def moe(x, experts, ids, weights, dtype, **options):
    packed = pack(experts, **options, **W4A8)
    return F.fused_moe(tensor(x, dtype), packed, tensor(ids), tensor(weights), **W4A8)


def check_moe(rng, experts, dtype, **options):
    """Against the model, and against the exact result."""
    count, hidden, _ = experts[2].codes.shape
    tokens = 600 if hidden == 16 else 60  # or one rounding in one large row decides the error
    x = normal(rng, dtype, tokens, hidden)
    routing = random_routing(rng, tokens, count, min(count, 2))
    out = moe(x, experts, *routing, dtype, **options)
    assert_rounds_alike(out, model.moe(x, experts, *routing, dtype=dtype, **options), dtype)
    assert relative_error(floats(out), reference.moe(x, experts, *routing, **options)) < PROMISE


def row_errors(out, expected):
    return np.linalg.norm(floats(out) - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


def with_every_code(scales):
    """Each block has the 16 codes in an order of its own."""
    codes = np.tile(np.arange(16, dtype=np.uint8), (*scales.shape, 1))
    codes = np.random.default_rng(0).permuted(codes, axis=-1).reshape(*scales.shape[:-1], -1)
    gain = np.full(scales.shape[:-2], 2**-6, "f")  # under which float16 holds 448 times any weight
    return Weight(codes[..., ::2] | codes[..., 1::2] << 4, scales.astype(np.uint8), gain)


def check_every_code_under_every_scale(dtype):
    """Each row spans all of E4M3. A product has seven significant bits, so it is exact."""
    weight = with_every_code((np.arange(128)[:, None] + 8 * np.arange(16)) % 127)
    out = floats(linear(448 * np.eye(256), weight, dtype)).T / 448
    np.testing.assert_array_equal(out, model.round_weights(weight))
    exact = 64 * weight.decode()
    is_normal = (np.abs(exact) >= 2**-6) & (np.abs(exact) <= 448)
    np.testing.assert_array_equal(64 * out[is_normal], model.to_e4m3(exact[is_normal]))


def test_every_code_under_every_scale(dtype):
    check_every_code_under_every_scale(dtype)


@pytest.mark.parametrize("isa", CPU_ISAS)
def test_every_code_in_each_instruction_set(cpu, monkeypatch, isa):
    monkeypatch.setenv("PADDLE_MOE_OPS_FORCE_ISA", isa)
    check_every_code_under_every_scale("float32")


def test_every_scale_in_a_matrix_of_its_own(dtype):
    """So the scales from a quarter up have no faint one beside them."""
    weight = with_every_code(np.broadcast_to(np.arange(127)[:, None, None], (127, 16, 2)))
    x, counts = tensor(np.tile(448 * np.eye(32), (127, 1, 1)), dtype), tensor(np.full(127, 32))
    out = F.nvfp4_grouped_gemm_masked(x, F.pack_weight(nvfp4(weight), **W4A8), counts, **W4A8)
    expected = np.stack([model.round_weights(weight, scale).T for scale in range(127)])
    np.testing.assert_array_equal(floats(out) / 448, expected)


def test_every_bfloat16_below_a_tokens_largest(w4a8_device):
    values = (np.arange(0x3000, 0x43E0, dtype=np.uint32) << 16).view("f").reshape(-1, 8)
    x = np.hstack([np.full((len(values), 16), 448), values, -values])
    codes = 2 * np.eye(32, dtype=np.uint8)  # of 1
    ones = Weight(
        codes[:, ::2] | codes[:, 1::2] << 4, np.full((32, 2), 0x38, np.uint8), np.ones((), "f")
    )
    np.testing.assert_array_equal(floats(linear(x, ones, "bfloat16")), model.to_e4m3(x))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("weigh_inputs", [False, True])
def test_routed(rng, kind, dtype, weigh_inputs):
    layer = Layer(**VARIANTS[kind])
    x, (ids, weights) = layer.input(dtype, 60), random_routing(rng, 60, 6, 3)
    ids[0, 0], weights[0, 0], ids[-1, 1] = -1, np.nan, ids[-1, 2]
    arguments = tensor(x, dtype), pack(layer.experts, **layer.options, **W4A8)
    dirty_memory()
    out = F.fused_moe(*arguments, tensor(ids), tensor(weights), weigh_inputs=weigh_inputs, **W4A8)
    arguments = x, layer.experts, ids, weights, weigh_inputs
    assert_rounds_alike(out, model.moe(*arguments, dtype=dtype, **layer.options), dtype)
    assert 0.01 < relative_error(floats(out), reference.moe(*arguments, **layer.options)) < PROMISE


def test_shared_experts_and_a_map_into_a_buffer(rng, dtype):
    experts, (ids, weights) = random_experts(rng, 5, 208, 192), random_routing(rng, 40, 6, 3)
    x, addend = normal(rng, dtype, 2, 40, 208)
    places, gate = (
        np.array([2, -1, 0, -1, -1, 1], np.int32),
        rng.uniform(0.1, 1, (40, 1)).astype("f"),
    )
    out = tensor(np.full(x.shape, np.nan), dtype)
    F.fused_moe(
        tensor(x, dtype),
        pack(experts, num_shared=2, **W4A8),
        tensor(ids),
        tensor(weights),
        expert_map=tensor(places),
        shared_weights=tensor(gate),
        shared_output=tensor(addend / 4, dtype),
        out=out,
        **W4A8,
    )
    routing = np.c_[places[ids], np.tile([3, 4], (40, 1))], np.c_[weights, gate, gate]
    expected = model.moe(x, experts, *routing, dtype=dtype) + gate * addend / 4
    assert_rounds_alike(out, expected, dtype)


@pytest.mark.parametrize("kind", ["silu", "swigluoai", "relu2"])
def test_masked(kind, dtype):
    layer, counts = Layer(**VARIANTS[kind]), np.array([33, 0, 40, 1, 7, 5])
    x, used = layer.input(dtype, 6, 40), reference.mask(counts, 40)
    x[~used] = np.nan
    packed, out = pack(layer.experts, **layer.options, **W4A8), tensor(np.full(x.shape, 7), dtype)
    dirty_memory()
    F.fused_moe_masked(tensor(x, dtype), packed, tensor(counts), out=out, **W4A8)
    expected = reference.masked(
        lambda rows, e: model.expert(rows, layer.experts, e, dtype=dtype, **layer.options),
        x,
        counts,
    )
    assert_rounds_alike(out, expected, dtype, used)
    assert (floats(out)[~used] == 7).all()


# A GPU's k-tile is 128 wide, and made of two packed tiles. Each side here ends in the first of
# those, between them, in the second and after it, and makes from one to five n-tiles.
SIZES = [(16, 16), (80, 192), (192, 80), (208, 320), (320, 208), (64, 256), (384, 64), (528, 128)]


@pytest.mark.parametrize(("n", "k"), SIZES)
def test_the_gemms(rng, dtype, n, k):
    weight, sizes = random_weight(rng, 3, n, k, per_row=True), np.array([5, 0, 9])
    bias, x = rng.standard_normal((3, n), "f"), normal(rng, dtype, 3, 9, k)
    first = Weight(*(array[0] for array in weight))
    assert_same_product(linear(x, first, dtype), model.linear(x, first), dtype)

    packed, used = F.pack_weight(nvfp4(weight), **W4A8), reference.mask(sizes, 9)
    x[~used] = np.nan
    expected = reference.masked(lambda rows, g: model.linear(rows, weight, g) + bias[g], x, sizes)
    arguments, options = (packed, tensor(sizes)), {"bias": tensor(bias), **W4A8}
    dirty_memory()
    out = F.nvfp4_grouped_gemm_masked(tensor(x, dtype), *arguments, **options)
    assert_same_product(out, expected, dtype, used)
    out = F.nvfp4_grouped_gemm(tensor(np.vstack([x[used], x[1]]), dtype), *arguments, **options)
    assert_same_product(out, expected, dtype, slice(len(expected)))
    assert not floats(out)[len(expected) :].any()


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize(("hidden", "intermediate"), SIZES)
def test_sizes(rng, dtype, hidden, intermediate, gated):
    experts = random_experts(rng, 3, hidden, intermediate, gated)
    dirty_memory()
    check_moe(rng, experts, dtype)


# Tiles are up to 144 tokens wide, in steps of 8 or 16. These fill each width, or spill over it.
TOKEN_COUNTS = sorted({1, 2, 3, 4, *range(8, 161, 8), *range(9, 162, 16), 200, 257, 320, 321, 400})


def test_every_tile_width_of_a_gemm(rng, dtype):
    weight, x = random_weight(rng, 272, 320), normal(rng, dtype, 400, 320)
    packed, expected = F.pack_weight(nvfp4(weight), **W4A8), model.linear(x, weight)
    for tokens in TOKEN_COUNTS:
        # The last rows, so that what the call before left in memory is no answer.
        out = F.nvfp4_linear(tensor(x[-tokens:], dtype), packed, **W4A8)
        assert_same_product(out, expected[-tokens:], dtype)


@pytest.mark.parametrize("gated", [True, False])
def test_every_tile_width_of_an_expert(rng, dtype, gated):
    experts, x = random_experts(rng, 1, 208, 320, gated), normal(rng, dtype, 400, 208)
    packed, routing = pack(experts, **W4A8), random_routing(rng, 400, 1, 1)
    expected = model.moe(x, experts, *routing, dtype=dtype)
    outs = [
        F.fused_moe(tensor(x[-n:], dtype), packed, *(tensor(a[-n:]) for a in routing), **W4A8)
        for n in TOKEN_COUNTS
    ]
    actual = tensor(np.vstack([floats(out) for out in outs]))
    assert_rounds_alike(actual, np.vstack([expected[-n:] for n in TOKEN_COUNTS]), dtype)


def with_outliers(x, channels):
    x[:, :channels] *= 300
    return x / 20


HARD = {
    "one outlier channel": partial(with_outliers, channels=1),
    "outlier channels": partial(with_outliers, channels=6),
    **{f"offset {c}": lambda x, c=c: 1 + x / c for c in (3, 10, 30, 100, 150, 300, 1000)},
    "offset between two codes": lambda x: 1.06 + x / 500,
}


@cache
def hard_case(device, name):
    """A device's kernels share it, since the references take far longer than they do."""
    rng = np.random.default_rng(0)
    experts, routing = random_experts(rng, E, H, I), random_routing(rng, 40, E, 2)
    x = rounded(HARD[name](rng.normal(size=(40, H))), "bfloat16")
    arguments = x, experts, *routing
    return arguments, model.moe(*arguments, dtype="bfloat16"), reference.moe(*arguments)


@pytest.mark.parametrize("name", HARD)
def test_hard_inputs(w4a8_device, name):
    arguments, modelled, exact = hard_case(w4a8_device, name)
    out = moe(*arguments, "bfloat16")
    assert_rounds_alike(out, modelled, "bfloat16")
    assert relative_error(floats(out), exact) < PROMISE


@pytest.mark.parametrize("k", [7168, 16384])
def test_long_sums_of_positive_products(rng, dtype, k):
    """Tensor cores cut off the low bits of each product, and here no such error cancels another."""
    weight, x = random_weight(rng, 144, k), np.abs(normal(rng, dtype, 9, k))
    weight.codes[:] &= 0x77
    assert row_errors(linear(x, weight, dtype), x @ weight.decode().T).max() < PROMISE


# A GPU sets its sums aside after every 2560 of k. batch_invariant keeps it from cutting k shorter.
@pytest.mark.parametrize("k", [2560, 2576, 5136, 7808])
def test_long_sums_in_a_gemm(rng, dtype, k):
    weight, x = random_weight(rng, 144, k), normal(rng, dtype, 170, k)
    weight.scales[:, ::40] = rng.integers(1, QUARTER, weight.scales[:, ::40].shape)
    packed, expected = F.pack_weight(nvfp4(weight), **W4A8), model.linear(x, weight)
    for rows, invariant in [(170, False), (170, True), (3, True)]:
        out = F.nvfp4_linear(tensor(x[:rows], dtype), packed, batch_invariant=invariant, **W4A8)
        # Each part that is set aside is rounded to bfloat16, and so is their sum.
        assert_same_product(out, expected[:rows], dtype, on_gpu=0.005 if k > 5120 else None)


def test_long_sums_of_an_activation_whose_scales_rise_and_fall(rng, dtype):
    experts = experts_with_gains(rng, 2.0 ** rng.integers(-2, 3, 43))
    x, routing = normal(rng, dtype, 60, 80), random_routing(rng, 60, 1, 1)
    arguments = tensor(x, dtype), pack(experts, **W4A8), *map(tensor, routing)
    out = F.fused_moe(*arguments, batch_invariant=True, **W4A8)
    assert_rounds_alike(out, model.moe(x, experts, *routing, dtype=dtype), dtype)


def test_a_gpu_refuses_sums_too_long_to_keep(gpu, rng):
    skip_without_w4a8()
    k = 2**16 + 16
    with pytest.raises((RuntimeError, ValueError), match=r"at most 65536 .* is 65552"):
        linear(np.ones((1, k)), random_weight(rng, 16, k), "bfloat16")


def test_a_faint_token_keeps_its_accuracy(rng, widest):
    """Its activations are fainter by the square."""
    experts, routing = random_experts(rng, E, H, I), random_routing(rng, 40, E, 2)
    x = rng.standard_normal((40, H), "f") * np.tile([1, 1e-3, 1e-6, 1e3], 10).astype("f")[:, None]
    x = rounded(x, widest)
    errors = row_errors(moe(x, experts, *routing, widest), reference.moe(x, experts, *routing))
    assert errors.reshape(10, 4).mean(0).max() < PROMISE


@pytest.mark.parametrize("magnitude", [1e-30, 1e32])
def test_the_ends_of_bfloat16(w4a8_device, rng, magnitude):
    weight, x = (
        random_weight(rng, 48, 80),
        rounded(magnitude * rng.normal(size=(5, 80)), "bfloat16"),
    )
    assert_same_product(linear(x, weight, "bfloat16"), model.linear(x, weight), "bfloat16")


# Whether a block is faint, from its row and its place along k.
FAINT = {
    "all": lambda row, block: row >= 0,
    "scattered": lambda row, block: (row * 7 + block * 3) % 5 < 2,
    "some rows": lambda row, block: row % 37 == 5,
    "first block": lambda row, block: block == 0,
    "a middle k-tile": lambda row, block: block // 4 == 2,
    "last block": lambda row, block: block == block.max(),
}


def make_faint(rng, weight, where):
    """Each row gets a gain of 1. Its other scales stay small, so as not to hide faint ones."""
    shape = weight.scales.shape
    faint = FAINT[where](*np.indices(shape[-2:]))
    least = np.where(faint.all(-1, keepdims=True), 1, QUARTER - 4)
    others = np.where(faint.any(-1, keepdims=True), QUARTER, 0x78) + rng.integers(0, 7, shape)
    weight.scales[:] = np.where(faint, rng.integers(least, QUARTER, shape), others)
    weight.global_scale[:] /= np.linalg.norm(weight.decode(), axis=-1)


@pytest.mark.parametrize("where", FAINT)
def test_faint_scales_in_a_gemm(rng, dtype, where):
    weight, x = random_weight(rng, 272, 320, per_row=True), normal(rng, dtype, 170, 320)
    make_faint(rng, weight, where)
    for rows in (x[:5], x):
        assert_same_product(linear(rows, weight, dtype), model.linear(rows, weight), dtype)


@pytest.mark.parametrize("projection", ["first", "second"])
@pytest.mark.parametrize("where", FAINT)
def test_faint_scales_in_an_expert(rng, dtype, where, projection):
    experts = random_experts(rng, 2, 208, 320, per_row=True)
    for weight in experts[:2] if projection == "first" else experts[2:]:
        make_faint(rng, weight, where)
    check_moe(rng, experts, dtype)


def test_scales_from_all_of_e4m3_in_an_expert(rng, dtype):
    experts = random_experts(rng, 2, 320, 208, per_row=True)
    for weight in experts:
        weight.scales[:] = rng.integers(0, 0x7F, weight.scales.shape)
        weight.global_scale[:] /= np.linalg.norm(weight.decode(), axis=-1)
    check_moe(rng, experts, dtype)


@pytest.mark.parametrize("large", [0, 7, 15])
def test_blocks_whose_scales_are_far_below_their_rows_largest(rng, widest, large):
    weight, x = random_weight(rng, 64, 256), normal(rng, widest, 9, 256)
    others = np.arange(16) != large
    weight.scales[:, others] = rng.integers(1, 8, (64, 15))  # subnormals, beside up to 448
    x[:, 16 * large : 16 * large + 16] = 0
    out = linear(x, weight, widest)
    assert_same_product(out, model.linear(x, weight), widest)
    assert row_errors(out, x @ weight.decode().T).max() < PROMISE


def experts_with_gains(rng, gains):
    """One gain for each 128 channels of the activation. The last of these blocks is short."""
    width = 128 * len(gains) - 48
    experts = random_experts(rng, 1, 80, width, per_row=True)
    experts[1].global_scale[:] *= np.repeat(np.array(gains, "f"), 128)[:width]
    return experts


@pytest.mark.parametrize("gains", [(0, 1, 1), (1, 0, 1), (1, 1, 0), (0, 0, 1, 0, 0)], ids=str)
def test_128_channels_of_zeros(rng, dtype, gains):
    check_moe(rng, experts_with_gains(rng, gains), dtype)


@pytest.mark.parametrize(
    "gains", [(1e-9, 1, 1e9), (1e9, 1, 1e-9), (1e20, 1e-20, 1e20), (1e-20, 0, 1e20, 0, 1)], ids=str
)
def test_128_channels_far_above_the_others(rng, widest, gains):
    """Some of the ratios are past float32's range."""
    experts, routing = experts_with_gains(rng, gains), random_routing(rng, 60, 1, 1)
    x = normal(rng, widest, 60, 80)
    expected = model.moe(x, experts, *routing, dtype=widest)
    assert_rounds_alike(moe(x, experts, *routing, widest), expected, widest)


@pytest.mark.parametrize("large", [0, 1, 2])
def test_each_128_channels_of_an_activation_have_their_own_scale(rng, widest, large):
    experts = experts_with_gains(rng, np.where(np.arange(3) == large, 1e7, 1))
    experts[2].scales[:, :, 8 * large : 8 * large + 8] = 0
    check_moe(rng, experts, widest)


def test_block_scales_that_undo_the_gains_of_their_channels(rng, dtype):
    """So every 128 channels count alike, though their scales rise and fall."""
    exponents = np.array([-6, 6, 0, -3, 5])
    *_, down = experts = experts_with_gains(rng, 2.0**exponents)
    undone = 0x38 - 8 * np.repeat(exponents, 8)[: down.scales.shape[-1]]
    down.scales[:] = undone + rng.integers(0, 8, down.scales.shape)
    down.global_scale[:] *= 128
    check_moe(rng, experts, dtype)


@pytest.mark.parametrize("value", [0, np.nan, np.inf])
def test_a_token_without_a_scale_reaches_no_other(rng, dtype, value):
    experts, routing = random_experts(rng, E, 80, 144), random_routing(rng, 5, E, 2)
    x, weight = normal(rng, dtype, 5, 80), random_weight(rng, 48, 80)

    def results():
        return np.hstack(
            [floats(moe(x, experts, *routing, dtype)), floats(linear(x, weight, dtype))]
        )

    before = results()
    assert np.isfinite(before).all()
    x[2, : 80 if value == 0 else 1] = value
    before[2] = 0 if value == 0 else np.nan
    np.testing.assert_array_equal(results(), before)


@pytest.mark.parametrize("tokens", [3, 200])
def test_a_call_repeats_to_the_bit(rng, widest, tokens):
    """On a GPU, k is long enough to be split among blocks."""
    packed = pack(random_experts(rng, 4, 2064, 528), **W4A8)
    x, routing = (
        tensor(normal(rng, widest, tokens, 2064), widest),
        random_routing(rng, tokens, 4, 2),
    )
    outs = []
    for word in (0, 0xFFFFFFFF, 0x7E7E7E7E):  # the last is 448 in FP8
        dirty_memory(word)
        outs.append(floats(F.fused_moe(x, packed, *map(tensor, routing), **W4A8)))
    assert np.isfinite(outs[0]).all()
    for out in outs[1:]:
        np.testing.assert_array_equal(out.view(np.uint32), outs[0].view(np.uint32))


def invariant_moe(layer, dtype):
    packed = pack(layer.experts, **W4A8)

    def run(x, *routing):
        arguments = tensor(x, dtype), packed, *map(tensor, routing)
        return floats(F.fused_moe(*arguments, batch_invariant=True, **W4A8))

    return run


def invariant_linear(layer, dtype):
    packed = F.pack_weight(nvfp4(Weight(*(array[0] for array in layer.experts[1]))), **W4A8)
    return lambda x, *_: floats(
        F.nvfp4_linear(tensor(x, dtype), packed, batch_invariant=True, **W4A8)
    )


def test_a_token_has_the_same_bits_in_any_batch(w4a8_device, widest):
    layer = model_for(w4a8_device)

    def exact(x, *routing):
        return reference.moe(x, layer.decoded, *routing)

    assert_invariant(layer, widest, invariant_moe(layer, widest), exact, PROMISE)
    run, weight = invariant_linear(layer, widest), layer.decoded[1].decode(0)
    assert_invariant(layer, widest, run, lambda x, *_: x @ weight.T, PROMISE)


@pytest.mark.parametrize("half", HALF_TYPES)
@pytest.mark.parametrize("operator", [invariant_moe, invariant_linear])
def test_both_gpu_kernels_give_a_token_the_same_bits(gpu, monkeypatch, operator, half):
    skip_without_w4a8()
    layer, outs = model_for(gpu), []
    run = operator(layer, half)
    for kernel, tokens in [("prefill", 300), ("decode", 300), ("decode", 3), ("prefill", 3)]:
        monkeypatch.setenv("PADDLE_MOE_OPS_FORCE_KERNEL", kernel)
        outs.append(run(layer.x[:tokens], layer.ids[:tokens], layer.weights[:tokens]))
    assert np.isfinite(outs[0]).all() and outs[0].any()
    for out in outs[1:]:
        np.testing.assert_array_equal(out.view(np.uint32), outs[0][: len(out)].view(np.uint32))


@pytest.mark.parametrize("half", HALF_TYPES)
def test_a_gpu_graph_follows_its_inputs(kernel, rng, half):
    skip_without_w4a8()
    experts = random_experts(rng, E, 208, 320)
    packed, weight = pack(experts, **W4A8), F.pack_weight(nvfp4(experts[1]), **W4A8)

    def draw(magnitude):
        x = rounded(magnitude * rng.normal(size=(E, 20, 208)), half)
        ids, weights = (array.reshape(E, 20, 2) for array in random_routing(rng, E * 20, E, 2))
        counts = rng.permutation([0, 1, 8, 13, 20, 20])
        return (x, ids, weights, counts), [tensor(x, half), *map(tensor, (ids, weights, counts))]

    def work(x, ids, weights, counts):
        return (
            F.fused_moe(x, packed, ids, weights, **W4A8),
            F.fused_moe_masked(x, packed, counts, **W4A8),
            F.nvfp4_grouped_gemm_masked(x, weight, counts, **W4A8),
        )

    _, held = draw(1)
    with captured(partial(work, *held)) as replay:
        for magnitude in (4, 0.25, 1):  # a scale that is left from the last replay would show
            (x, ids, weights, counts), given = draw(magnitude)
            for target, source in zip(held, given, strict=True):
                overwrite(target, source)
            outs, used = replay(), reference.mask(counts, 20)
            for out, eager in zip(outs, work(*given), strict=True):
                np.testing.assert_array_equal(floats(out)[used], floats(eager)[used])
            expected = model.moe(x[used], experts, ids[used], weights[used], dtype=half)
            assert_rounds_alike(outs[0], expected, half, used)


def test_the_pack_stays_exact_and_no_larger(device, rng):
    """Packing needs none of Hopper's kernels."""
    experts = random_experts(rng, E, 80, 48)
    for weight in experts:
        weight.scales.flat = np.arange(weight.scales.size) % 126 + 1
    packed = pack(experts, **W4A8)
    assert packed.nbytes == pack(experts).nbytes
    for q, weight in zip(packed.unpack(), experts, strict=True):
        np.testing.assert_array_equal(q.codes.numpy(), weight.codes)
        np.testing.assert_array_equal(q.scales.numpy(), weight.scales)


def test_zero_scales_keep_their_values(device, rng):
    weight = random_weight(rng, 32, 64)
    weight.scales[::2], weight.scales[1, 1] = 0, 0x80
    back = F.nvfp4_dequantize(F.pack_weight(nvfp4(weight), **W4A8).unpack())
    np.testing.assert_array_equal(back.numpy(), weight.decode())


def test_a_copy_takes_an_update(rng, widest):
    experts, new = random_experts(rng, E, 80, 48), random_experts(rng, 2, 80, 48)
    x, routing = normal(rng, widest, 40, 80), random_routing(rng, 40, E, 2)
    packed = copy.deepcopy(pack(experts, **W4A8))
    assert "precision='w4a8'" in repr(packed)
    packed.update_([4, 1], *map(nvfp4, new))
    for weight, replacement in zip(experts, new, strict=True):
        for array, values in zip(weight, replacement, strict=True):
            array[[4, 1]] = values
    out = F.fused_moe(tensor(x, widest), packed, *map(tensor, routing), **W4A8)
    assert_rounds_alike(out, model.moe(x, experts, *routing, dtype=widest), widest)


def test_a_strided_input_goes_through_the_registry(cpu, rng):
    experts, routing = random_experts(rng, E, 80, 48), random_routing(rng, 9, E, 2)
    x, first = rng.standard_normal((80, 9), "f"), Weight(*(array[0] for array in experts[1]))
    strided = tensor(x).transpose([1, 0])
    out = F.fused_moe(strided, pack(experts, **W4A8), *map(tensor, routing), **W4A8)
    assert_rounds_alike(out, model.moe(x.T, experts, *routing, dtype="float32"), "float32")
    out = F.nvfp4_linear(strided, F.pack_weight(nvfp4(first), **W4A8), **W4A8)
    assert_same_product(out, model.linear(x.T, first), "float32")


@pytest.mark.parametrize(
    ("packed_for", "precision", "message"),
    [
        ("w4a8", "w4a16", "precision must be 'w4a8', for which .* was packed, but is 'w4a16'"),
        ("w4a8", "w4a4", "precision must be 'w4a8', for which .* was packed, but is 'w4a4'"),
        ("w4a16", "w4a8", "precision 'w4a8' needs .* to be packed with precision='w4a8'"),
        ("fp8", "w4a8", "precision must be 'w4a16', 'w4a4' or 'w4a8', but is 'fp8'"),
    ],
)
def test_a_pack_for_another_precision_is_refused(cpu, rng, packed_for, precision, message):
    experts, x, counts = random_experts(rng, 1, 16, 16), paddle.ones([1, 1, 16]), tensor([1])
    with pytest.raises(ValueError, match=message):
        F.fused_moe_masked(x, pack(experts, precision=packed_for), counts, precision=precision)
    with pytest.raises(ValueError, match=message):
        weight = F.pack_weight(nvfp4(experts[1]), precision=packed_for)
        F.nvfp4_grouped_gemm_masked(x, weight, counts, precision=precision)


def test_a_gemms_precision_must_suit_x(cpu, rng):
    q, x = nvfp4(random_weight(rng, 16, 16)), paddle.ones([1, 16])
    rows = F.nvfp4_quantize_activations(x, paddle.ones([]))
    with pytest.raises(ValueError, match="'w4a8' rounds x itself, so x must not be an NVFP4Tensor"):
        F.nvfp4_linear(rows, F.pack_weight(q, **W4A8), **W4A8)
    with pytest.raises(ValueError, match="'w4a4' needs x from nvfp4_quantize_activations"):
        F.nvfp4_linear(x, F.pack_weight(q), precision="w4a4")


def test_a_gpu_refuses_float32(gpu, rng):
    x = np.ones((1, 16))
    with pytest.raises(TypeError, match="x on a GPU must"):
        linear(x, random_weight(rng, 16, 16), "float32")
    with pytest.raises(TypeError, match="x on a GPU must"):
        moe(x, random_experts(rng, 1, 16, 16), *random_routing(rng, 1, 1, 1), "float32")


EVERY_OPERATOR_REFUSES = f"""if True:
    import numpy as np, paddle, pytest, reference
    from blocks import Block
    from tensors import GPU, nvfp4, pack, tensor
    from paddle_moe_ops import functional as F

    paddle.set_device(GPU)
    rng, w4a8 = np.random.default_rng(0), dict(precision="w4a8")
    experts = pack(reference.random_experts(rng, 1, 16, 16), **w4a8)
    one, stack = (
        F.pack_weight(nvfp4(reference.random_weight(rng, *shape)), **w4a8)
        for shape in [(16, 16), (1, 16, 16)]
    )
    x, slabs, token = (tensor(np.ones(s), "bfloat16") for s in [(1, 16), (1, 1, 16), (1, 272)])
    routing, counts = map(tensor, reference.random_routing(rng, 1, 1, 1)), tensor([1])
    block = Block("bfloat16", **w4a8)
    for call in (
        lambda: F.fused_moe(x, experts, *routing, **w4a8),
        lambda: F.fused_moe_masked(slabs, experts, counts, **w4a8),
        lambda: F.nvfp4_linear(x, one, **w4a8),
        lambda: F.nvfp4_grouped_gemm(x, stack, counts, **w4a8),
        lambda: F.nvfp4_grouped_gemm_masked(slabs, stack, counts, **w4a8),
        lambda: block.layer(token),
    ):
        with pytest.raises((RuntimeError, ValueError), match={REFUSAL!r}):
            call()
"""


def test_an_older_gpu_refuses_it(gpu):
    """In a process of its own, as the forced architecture is read once."""
    settings = {"PYTHONPATH": os.pathsep.join(sys.path), "PADDLE_MOE_OPS_FORCE_ARCH": "sm_86"}
    process = subprocess.run(
        [sys.executable, "-c", EVERY_OPERATOR_REFUSES],
        env=os.environ | settings | {"PADDLE_MOE_OPS_FORCE_KERNEL": ""},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stdout + process.stderr
