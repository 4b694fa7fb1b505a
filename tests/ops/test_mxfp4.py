"""MXFP4 becomes NVFP4 with the same values, or else says that it cannot."""

import numpy as np
import paddle
import pytest
import reference
from reference_mxfp4 import decode, random_weight
from tensors import HALF_TYPES, assert_close, rounded, tensor

from paddle_moe_ops import functional as F

EACH_KERNEL = True
pytestmark = pytest.mark.filterwarnings("error:.*were rounded")


def convert(codes, scales, **options):
    return F.mxfp4_to_nvfp4(tensor(codes), tensor(scales), **options)


def values_of(q):
    """In float64, so that nothing overflows."""
    codes, scales, global_scale = (t.numpy() for t in (q.codes, q.scales, q.global_scale))
    unscaled = reference.Weight(codes, scales, np.ones((), "f")).decode()
    return unscaled * global_scale[..., None].astype(np.float64)


@pytest.mark.parametrize("shape", [(1, 32), (48, 2880), (2, 3, 16, 96), (3000, 3200)])
def test_the_values_are_the_same(device, shape):
    """Each row spans all that E4M3 can. The last shape takes more than one pass."""
    rng = np.random.default_rng(0)
    codes, scales = random_weight(rng, *shape, largest=rng.integers(17, 255, shape[:-1]), span=17)
    given = tensor(codes)
    q = F.mxfp4_to_nvfp4(given, tensor(scales))
    assert (q.shape, q.global_scale.shape) == (list(shape), list(shape[:-1]))
    assert all(t.place._equals(given.place) for t in (q.codes, q.scales, q.global_scale))
    assert q.codes.data_ptr() != given.data_ptr()
    assert np.array_equal(values_of(q), decode(codes, scales))


def test_every_scale_survives_packing(device):
    codes = np.random.default_rng(0).integers(0, 256, (256, 32), np.uint8)
    largest = np.arange(256).clip(0, 254)
    scales = np.stack([largest, (largest - 17).clip(0)], 1).astype(np.uint8)
    q = F.pack_weight(convert(codes, scales)).unpack()
    np.testing.assert_array_equal(values_of(q), decode(codes, scales))
    assert q.global_scale.numpy().min() >= np.finfo("f").tiny  # which no GPU flushes to zero


def test_the_result_is_on_the_inputs_device_whichever_is_current(gpu):
    codes, scales = map(tensor, random_weight(np.random.default_rng(0), 16, 32))
    paddle.set_device("cpu")
    assert F.mxfp4_to_nvfp4(codes, scales).global_scale.place._equals(codes.place)
    with pytest.raises(ValueError, match=r"scales must be on .* like codes"):
        F.mxfp4_to_nvfp4(codes, tensor(scales.numpy()))


@pytest.mark.parametrize("scale", [0, 127, 254])
@pytest.mark.parametrize("zeros", [0x00, 0x88])
def test_a_block_of_zeros_may_have_any_scale(device, scale, zeros):
    codes, scales = random_weight(np.random.default_rng(0), 16, 96, largest=100)
    codes[3, 16:32], scales[3, 1] = zeros, scale
    codes[5], scales[5, 0] = zeros, scale
    np.testing.assert_array_equal(values_of(convert(codes, scales)), decode(codes, scales))


def test_smaller_codes_make_up_for_a_scale_that_is_too_small(device):
    codes, scales = np.full((1, 32), 0x6E, np.uint8), np.array([[127, 107]], np.uint8)  # 4 and -4
    np.testing.assert_array_equal(values_of(convert(codes, scales)), decode(codes, scales))


@pytest.mark.parametrize("span", [18, 19, 21, 120])
def test_a_row_that_spans_too_much_is_refused_or_rounded_aloud(device, span):
    codes, scales = random_weight(np.random.default_rng(0), 3000, 3200, span=0)
    scales[2900, 7] -= span
    with pytest.raises(ValueError, match=rf"row 2900 of scales span a factor of 2\^{span}, but"):
        convert(codes, scales)
    with pytest.warns(RuntimeWarning, match="1 of the 300000 blocks of scales were rounded"):
        q = convert(codes, scales, exact=False)
    others = np.arange(3000) != 2900
    assert np.array_equal(q.codes.numpy()[others], codes[others])
    row = F.NVFP4Tensor(*(tensor(t.numpy()[2900:2901]) for t in vars(q).values()))
    exact, faint = decode(codes[2900], scales[2900]), np.s_[7 * 32 : 8 * 32]
    least = np.zeros_like(exact)
    least[faint] = np.abs(exact[faint, None] - reference.E2M1 * 2.0 ** (120 - 127 - 17)).min(1)
    np.testing.assert_array_equal(np.abs(values_of(row)[0] - exact), least)


def test_a_nan_scale_is_named(device):
    codes, scales = random_weight(np.random.default_rng(0), 2, 16, 64)
    scales[1, 9, 0] = 255
    for exact in (True, False):
        with pytest.raises(ValueError, match=r"scales has NaN .* at \[1, 9, 0\]"):
            convert(codes, scales, exact=exact)


@pytest.mark.parametrize(
    ("codes", "scales", "error", "message"),
    [
        (np.zeros((4, 16), "i1"), np.zeros((4, 1), "u1"), TypeError, "codes must be uint8"),
        (np.zeros((4, 16), "u1"), np.zeros((4, 1), "f"), TypeError, "scales must be uint8"),
        (np.zeros((4, 8), "u1"), np.zeros((4, 1), "u1"), ValueError, "a multiple of 32"),
        (np.zeros(16, "u1"), np.zeros(1, "u1"), ValueError, r"codes must have shape \[\.\.\., N"),
        (np.zeros((4, 16), "u1"), np.zeros((4, 2), "u1"), ValueError, r"shape \[4, 1\], but"),
    ],
)
def test_wrong_arguments(cpu, codes, scales, error, message):
    with pytest.raises(error, match=message):
        convert(codes, scales)


def test_no_matrices(cpu):
    assert convert(np.zeros((0, 16, 32), "u1"), np.zeros((0, 16, 2), "u1")).shape == [0, 16, 64]


@pytest.mark.parametrize("tokens", [1, 40])
def test_rows_that_lie_far_apart_each_keep_their_accuracy(device, tokens):
    rng = np.random.default_rng(0)
    largest = rng.integers(40, 215, 64)
    codes, scales = random_weight(rng, 64, 256, largest=largest, span=17)
    x = rounded(rng.normal(size=(tokens, 256)), "bfloat16")
    out = F.nvfp4_linear(tensor(x, "bfloat16"), F.pack_weight(convert(codes, scales)))
    gains = 2.0 ** (127 - largest)
    evened = (out.numpy().astype(np.uint32) << 16).view(np.float32) * gains
    assert_close(tensor(evened, "bfloat16"), x @ decode(codes, scales).T * gains, "bfloat16")


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize("tokens", [1, 40])
def test_experts(device, dtype, tokens):
    rng = np.random.default_rng(0)
    weights = [
        random_weight(rng, 4, n, k, largest=rng.integers(120, 124, (4, n)))
        for n, k in ((96, 160), (96, 160), (160, 96))
    ]
    x = rounded(rng.normal(size=(tokens, 160)), dtype)
    routing = reference.random_routing(rng, tokens, 4, 2)
    experts = F.pack_experts(*(convert(*weight) for weight in weights))
    expected = reference.moe(x, [reference.Plain(decode(*w)) for w in weights], *routing)
    assert_close(F.fused_moe(tensor(x, dtype), experts, *map(tensor, routing)), expected, dtype)
