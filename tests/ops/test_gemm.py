"""The dense, the contiguous and the masked GEMM."""

import itertools

import numpy as np
import paddle
import pytest
import reference
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from reference import Weight, random_weight
from tensors import (
    HALF_TYPES,
    assert_close,
    captured,
    dirty_memory,
    floats,
    nvfp4,
    overwrite,
    rounded,
    tensor,
)

from paddle_moe_ops import functional as F

EACH_KERNEL = True

CASES = [
    ([1], 16, 16),  # nearly all padding
    ([0, 5, 0, 0, 130, 0], 208, 336),  # empty groups first, last and in a row
    ([1, 5, 33, 130, 300, 0, 1000], 144, 80),  # all kinds of tile; rows end inside a k-tile
    ([3, 0, 16], 128, 7168),  # so few n-tiles that k is split
    ([40, 29], 256, 8208),  # and with wider tiles
    ([2, 9], 7184, 48),  # many n-tiles, less than one k-tile
    ([256] * 4, 640, 512),  # whole tiles only
    ([0, 1, 2, 9] * 256, 32, 32),  # the limit of groups
]


def packed(weight):
    return F.pack_weight(nvfp4(weight))


def optional(array, dtype="float32"):
    return None if array is None else tensor(array, dtype)


def product(x, weight, group, bias=None):
    return x @ weight.decode(group).T + (0 if bias is None else bias[group])


def contiguous(x, weight, sizes, bias=None):
    ends = np.cumsum(np.clip(sizes, 0, len(x)))
    *groups, left = np.split(x, ends)
    products = [product(rows, weight, group, bias) for group, rows in enumerate(groups)]
    return np.vstack([*products, np.zeros((len(left), weight.codes.shape[1]))])


def check_contiguous(sizes, rows, n, k, dtype, biased=False, per_row=False):
    rng = np.random.default_rng([rows, n, k])
    weight = random_weight(rng, len(sizes), n, k, per_row=per_row)
    bias = rng.standard_normal((len(sizes), n), "f") if biased else None
    x = rounded(rng.standard_normal((rows, k), "f"), dtype)
    x[np.clip(sizes, 0, rows).sum() :] = np.nan
    arguments = tensor(x, dtype), packed(weight), tensor(sizes)
    dirty_memory()
    out = F.nvfp4_grouped_gemm(*arguments, bias=optional(bias))
    assert_close(out, contiguous(x, weight, sizes, bias), dtype)


def check_masked(counts, capacity, n, k, dtype, biased=False, per_row=False):
    rng = np.random.default_rng([capacity, n, k])
    weight = random_weight(rng, len(counts), n, k, per_row=per_row)
    bias = rng.standard_normal((len(counts), n), "f") if biased else None
    x = rounded(rng.standard_normal((len(counts), capacity, k), "f"), dtype)
    used = reference.mask(counts, capacity)
    x[~used] = np.nan
    arguments = tensor(x, dtype), packed(weight), tensor(counts)
    dirty_memory()
    out = F.nvfp4_grouped_gemm_masked(*arguments, bias=optional(bias))
    expected = reference.masked(lambda rows, g: product(rows, weight, g, bias), x, counts)
    assert_close(out, expected, dtype, used)


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize(("sizes", "n", "k"), CASES)
def test_contiguous(device, dtype, sizes, n, k):
    check_contiguous(np.array(sizes, np.int32), sum(sizes), n, k, dtype)


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize(("counts", "n", "k"), CASES)
def test_masked(device, dtype, counts, n, k):
    check_masked(np.array(counts, np.int32), max(counts), n, k, dtype)


@settings(suppress_health_check=list(HealthCheck))
@given(
    st.lists(st.integers(0, 200), max_size=6),
    st.integers(0, 40),
    st.integers(1, 24),
    st.integers(1, 40),
    st.sampled_from(HALF_TYPES),
    st.booleans(),
    st.booleans(),
)
def test_any_groups(device, sizes, spare, n, k, dtype, biased, per_row):
    sizes, rest = np.array([*sizes, 3]), (16 * n, 16 * k, dtype, biased, per_row)
    check_contiguous(sizes, sizes.sum() + spare, *rest)
    check_masked(sizes, sizes.max() + spare, *rest)


@pytest.mark.parametrize("index_type", [np.int32, np.int64])
def test_counts_out_of_range(device, index_type):
    limits = np.iinfo(index_type)
    wild = np.array([-1, 7, limits.min, limits.max // 2 + 4, limits.max, 3, limits.max], index_type)
    check_masked(wild, 37, 144, 80, "float16", biased=True)
    check_contiguous(wild, 150, 144, 80, "float16", biased=True)
    check_contiguous(np.array([60, 60, 60, 60], index_type), 130, 144, 80, "float16")


@pytest.mark.parametrize(("sizes", "rows"), [([2, 0, 3], 6), ([1, 0], 2000), ([300, 33], 1000)])
def test_rows_after_the_last_group_are_zeros(device, sizes, rows):
    check_contiguous(np.array(sizes), rows, 272, 96, "bfloat16", biased=True)


def test_few_rows_in_a_large_buffer(device):
    check_masked(np.array([4, 0, 4, 1]), 2048, 256, 512, "bfloat16")


def test_no_group_has_rows(device):
    weight = packed(random_weight(np.random.default_rng(0), 3, 48, 32))
    none, x = tensor(np.zeros(3, np.int32)), np.full((3, 5, 32), np.nan)
    dirty_memory()
    assert not floats(F.nvfp4_grouped_gemm(tensor(x[0], "float16"), weight, none)).any()
    assert F.nvfp4_grouped_gemm_masked(tensor(x, "float16"), weight, none).shape == [3, 5, 48]
    assert F.nvfp4_grouped_gemm(tensor(x[0, :0], "float16"), weight, none).shape == [0, 48]
    out = F.nvfp4_grouped_gemm_masked(tensor(x[:, :0], "float16"), weight, none)
    assert (out.shape, out.dtype) == ([3, 0, 48], paddle.float16)


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize("bias_type", [None, "float32", *HALF_TYPES])
@pytest.mark.parametrize(
    ("rows", "n", "k"),
    [((), 16, 16), ((1,), 1040, 4112), ((2, 8), 400, 1024), ((33,), 48, 2064), ((1000,), 400, 208)],
)
def test_linear(device, dtype, bias_type, rows, n, k):
    rng = np.random.default_rng(n)
    weight = random_weight(rng, n, k, per_row=bias_type == dtype)
    bias = rounded(rng.normal(size=n), bias_type) if bias_type else None
    x = rounded(rng.normal(size=(*rows, k)), dtype)
    out = F.nvfp4_linear(tensor(x, dtype), packed(weight), optional(bias, bias_type))
    assert_close(out, product(x, weight, (), bias), dtype)


def test_linear_of_no_rows_and_of_131072(device):
    rng = np.random.default_rng(0)
    weight, x = random_weight(rng, 32, 16), rounded(rng.normal(size=(131072, 16)), "float16")
    assert F.nvfp4_linear(tensor(x[:0], "float16"), packed(weight)).shape == [0, 32]
    out = F.nvfp4_linear(tensor(x, "float16"), packed(weight))
    assert_close(out, product(x, weight, ()), "float16")


def test_float32_on_the_cpu(cpu):
    check_contiguous(np.array([600, 0, 7]), 610, 144, 80, "float32", biased=True)
    check_masked(np.array([600, 0, 7]), 610, 144, 80, "float32", biased=True)


@pytest.mark.parametrize(
    ("dtype", "size"), [("bfloat16", 1e-25), ("bfloat16", 1e25), ("float16", 1e4)]
)
def test_the_global_scale_comes_before_any_rounding(device, dtype, size):
    rng = np.random.default_rng(0)
    weight = random_weight(rng, 128, 256)
    weight.scales[:] = rng.integers(0, 0x7F, weight.scales.shape)
    weight.global_scale[...] /= size
    x = rounded(rng.normal(size=(9, 256)) * size, dtype)
    assert_close(F.nvfp4_linear(tensor(x, dtype), packed(weight)), product(x, weight, ()), dtype)


@pytest.mark.parametrize("sizes", [[1, 5, 33], [0, 5, 0, 0, 130, 0]])
def test_nan_stays_in_its_row_and_bits_repeat(device, sizes):
    rng = np.random.default_rng(0)
    weight = packed(random_weight(rng, len(sizes), 144, 4112))
    x, sizes = rng.normal(size=(sum(sizes), 4112)), tensor(np.array(sizes))
    clean = floats(F.nvfp4_grouped_gemm(tensor(x, "bfloat16"), weight, sizes))
    x[1::2] = np.nan
    for _ in range(3):
        dirty_memory()
        dirty = floats(F.nvfp4_grouped_gemm(tensor(x, "bfloat16"), weight, sizes))
        np.testing.assert_array_equal(dirty[::2], clean[::2])
    assert np.isfinite(clean).all()
    assert np.isnan(dirty[1::2]).all()


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize("counts", [[1, 0, 5], [33, 300, 130]])
def test_x_in_nvfp4(device, dtype, per_row, counts):
    rng, counts = np.random.default_rng(0), np.array(counts)
    weight, bias = random_weight(rng, 3, 144, 208), rng.standard_normal((3, 144), "f")
    x = random_weight(rng, 3, counts.max() + 2, 208, per_row=per_row)
    x.scales[..., ::2] = rng.integers(0, 0x7F, x.scales[..., ::2].shape)
    x.global_scale[:] *= 20
    values, options = x.decode(), {"bias": tensor(bias), "dtype": dtype}

    one = Weight(*(np.asarray(array[0]) for array in weight))
    out = F.nvfp4_linear(nvfp4(x), packed(one), dtype=dtype)
    assert_close(out, product(values, one, ()), dtype)

    flat = Weight(*(np.asarray(array[0]) for array in x))
    out = F.nvfp4_grouped_gemm(nvfp4(flat), packed(weight), tensor(counts // 2), **options)
    assert_close(out, contiguous(values[0], weight, counts // 2, bias), dtype)

    used = reference.mask(counts, x.codes.shape[1])
    x.scales[~used] = 0x7F
    out = F.nvfp4_grouped_gemm_masked(nvfp4(x), packed(weight), tensor(counts), **options)
    expected = reference.masked(lambda rows, g: product(rows, weight, g, bias), values, counts)
    assert_close(out, expected, dtype, used)


@pytest.mark.parametrize("per_row", [False, True])
def test_x_in_nvfp4_with_no_rows(device, per_row):
    rng, none = np.random.default_rng(0), tensor(np.zeros(3, np.int32))
    flat, slabs = (nvfp4(random_weight(rng, *e, 0, 32, per_row=per_row)) for e in [(), (3,)])
    one, stack = (packed(random_weight(rng, *e, 48, 32)) for e in [(), (3,)])
    assert F.nvfp4_linear(flat, one).shape == [0, 48]
    assert F.nvfp4_grouped_gemm(flat, stack, none).shape == [0, 48]
    out = F.nvfp4_grouped_gemm_masked(slabs, stack, none, dtype="float16")
    assert (out.shape, out.dtype) == ([3, 0, 48], paddle.float16)


@pytest.mark.parametrize(("capacity", "k"), [(16, 4096), (300, 336)])
def test_replay_with_new_counts(gpu, capacity, k):
    rng = np.random.default_rng(0)
    weight = random_weight(rng, 5, 272, k)
    x = rounded(rng.normal(size=(5, capacity, k)), "bfloat16")
    slabs, flat = tensor(x, "bfloat16"), tensor(x.reshape(-1, k), "bfloat16")
    pack, counts = packed(weight), tensor(np.zeros(5, np.int32))

    def work():
        masked = F.nvfp4_grouped_gemm_masked(slabs, pack, counts)
        return masked, F.nvfp4_grouped_gemm(flat, pack, counts)

    with captured(work) as replay:
        for new in (
            [capacity] * 5,
            [0, 1, 0, 0, 0],
            rng.integers(0, capacity, 5),
            [0, 9999, -1, 5, 0],
        ):
            overwrite(counts, tensor(np.array(new, np.int32)))
            used, (masked, ragged) = reference.mask(new, capacity), replay()
            expected = reference.masked(lambda rows, g: product(rows, weight, g), x, new)
            assert_close(masked, expected, "bfloat16", used)
            assert_close(ragged, contiguous(x.reshape(-1, k), weight, new), "bfloat16")
            eager = work()
            np.testing.assert_array_equal(floats(masked)[used], floats(eager[0])[used])
            np.testing.assert_array_equal(floats(ragged), floats(eager[1]))


@pytest.mark.parametrize("rows", [3, 200])
def test_each_gemm_of_a_chain_waits_for_the_one_before(device, rows):
    rng = np.random.default_rng(0)
    weight = random_weight(rng, 1024, 1024)
    x = rounded(rng.normal(size=(rows, 1024)), "float16")
    pack, outs = packed(weight), [tensor(x, "float16")]
    dirty_memory()
    for _ in range(6):
        outs.append(F.nvfp4_linear(outs[-1], pack))
    for before, after in itertools.pairwise(outs):
        assert_close(after, product(floats(before), weight, ()), "float16")
