"""Quantizing activations, and the swizzle of block scales."""

import itertools

import numpy as np
import pytest
import reference
from tensors import DATA, HALF_TYPES, captured, dirty_memory, overwrite, rounded, tensor

from paddle_moe_ops import functional as F


def wide_range(rng, dtype, *shape):
    """Blocks from those whose scale rounds to zero to those that saturate, and some of zeros."""
    sizes = 2.0 ** rng.integers(-22, 5, (*shape[:-1], shape[-1] // 16))
    sizes[rng.random(sizes.shape) < 0.05] = 0
    return rounded(rng.normal(size=shape) * sizes.repeat(16, -1), dtype)


def assert_quantized(q, x, scales, counts):
    codes, block_scales = q.codes.numpy(), q.scales.numpy()
    for group, count in enumerate(np.clip(counts, 0, x.shape[1])):
        expected = reference.quantize_activations(x[group, :count], 1 / scales[group])
        np.testing.assert_array_equal(codes[group, :count], expected[0])
        np.testing.assert_array_equal(block_scales[group, :count], expected[1])


@pytest.mark.parametrize("dtype", ["float32", *HALF_TYPES])
@pytest.mark.parametrize(
    ("counts", "capacity", "k"),
    [([1], 1, 16), ([0, 5, -3, 2**40, 130, 0], 140, 208), ([1000] + [1] * 299, 1000, 32)],
)
def test_masked(device, dtype, counts, capacity, k):
    rng = np.random.default_rng(0)
    x = wide_range(rng, dtype, min(len(counts), 6), capacity, k)[np.arange(len(counts)) % 6]
    x[~reference.mask(counts, capacity)] = np.nan
    scales = rng.uniform(1e-3, 4e-3, len(counts)).astype("f")
    q = F.nvfp4_quantize_activations(tensor(x, dtype), tensor(scales), tensor(np.array(counts)))
    assert q.shape == list(x.shape)
    assert_quantized(q, x, scales, counts)
    np.testing.assert_array_equal(q.global_scale.numpy(), scales)


@pytest.mark.parametrize("scale_shape", [(2, 3), (2, 3, 5)])
def test_without_a_mask(device, scale_shape):
    rng = np.random.default_rng(0)
    x = wide_range(rng, "bfloat16", 2, 3, 5, 48)
    scales = rng.uniform(1e-3, 4e-3, scale_shape).astype("f")
    q = F.nvfp4_quantize_activations(tensor(x, "bfloat16"), tensor(scales))
    for index in np.ndindex(scale_shape):
        codes, block_scales = reference.quantize_activations(x[index], 1 / scales[index])
        np.testing.assert_array_equal(q.codes.numpy()[index], codes)
        np.testing.assert_array_equal(q.scales.numpy()[index], block_scales)


def test_ties_go_to_the_even_code(device):
    x = np.array([[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6]]).repeat(2, 0) * [[1], [-1]]
    q = F.nvfp4_quantize_activations(tensor(x.reshape(1, 16), "float16"), tensor(np.float32(1)))
    expected = np.array([0, 1, 1, 2, 2, 4, 4, 6])
    np.testing.assert_array_equal(F.nvfp4_dequantize(q).numpy()[0], [*expected, *-expected])


def test_agrees_with_modelopt_away_from_ties(device):
    case = np.load(DATA / "quantizer/normal_fp32.npz")
    q = F.nvfp4_quantize_activations(tensor(case["x"]), tensor(case["global_scale"]))
    np.testing.assert_array_equal(q.codes.numpy(), case["packed"])
    np.testing.assert_array_equal(q.scales.numpy(), case["block_scale"])


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_silu_and_mul(device, dtype):
    rng, counts = np.random.default_rng(0), [33, 0, 130]
    x = rounded(3 * rng.normal(size=(3, 130, 2 * 208)), dtype)
    product = rounded(reference.activate("silu", *np.split(x, 2, -1)), dtype)
    scales, used = np.array([0.01, 1, 0.03], "f"), reference.mask(counts, 130)
    x[~used] = np.nan
    arguments = tensor(x, dtype), tensor(scales), tensor(np.array(counts, np.int32))
    q = F.nvfp4_quantize_activations(*arguments, silu_and_mul=True)
    expected = reference.masked(
        lambda rows, g: np.hstack(reference.quantize_activations(rows, 1 / scales[g])),
        product,
        counts,
    )
    # The last bit of an exponential can tip the rounding to 16 bits, and that a code.
    assert (np.hstack([q.codes.numpy()[used], q.scales.numpy()[used]]) != expected).mean() < 1e-3


def test_no_rows(device):
    x, scales = tensor(np.zeros((2, 0, 64)), "float16"), tensor(np.ones(2, "f"))
    q = F.nvfp4_quantize_activations(x, scales, tensor(np.ones(2, "i")), silu_and_mul=True)
    assert q.shape == [2, 0, 32]


def test_replay_with_new_counts(gpu):
    x = wide_range(np.random.default_rng(0), "bfloat16", 3, 200, 96)
    scales, counts = np.full(3, 2e-3, "f"), tensor(np.zeros(3, np.int32))
    arguments = tensor(x, "bfloat16"), tensor(scales), counts
    with captured(lambda: F.nvfp4_quantize_activations(*arguments)) as replay:
        for new in ([1, 0, 5], [200, 130, 33]):
            overwrite(counts, tensor(np.array(new, np.int32)))
            assert_quantized(replay(), x, scales, new)


@pytest.mark.parametrize("shape", [(1, 1), (128, 4), (3, 130, 13), (2, 2, 300, 6)])
def test_swizzle_and_back(device, shape):
    scales = np.random.default_rng(0).integers(1, 256, shape, np.uint8)
    dirty_memory()
    swizzled = F.swizzle_scales(tensor(scales))
    np.testing.assert_array_equal(swizzled.numpy(), reference.swizzle(scales), strict=True)
    np.testing.assert_array_equal(F.unswizzle_scales(swizzled, *shape[-2:]).numpy(), scales)


def test_the_references_swizzle_is_flashinfers_formula():
    scales = np.arange(2 * 256 * 8).reshape(2, 256, 8)
    memory = reference.swizzle(scales).ravel()
    for e, r, c in itertools.product(*map(range, scales.shape)):
        tile = e * 2048 + (r // 128 * 2 + c // 4) * 512
        assert memory[tile + r % 32 * 16 + r % 128 // 32 * 4 + c % 4] == scales[e, r, c]
