"""`method="search"`. Each device is held to NumPy's bytes, and so to the other's."""

import numpy as np
import paddle
import pytest
from reference import Weight
from reference_quantizer import block_errors, quantize, search
from tensors import DATA, rounded, tensor

from paddle_moe_ops import functional as F

CASES = sorted(DATA.glob("quantizer/*.npz"))


def searched(x, dtype="float32", **options):
    q = F.nvfp4_quantize(tensor(x, dtype), method="search", **options)
    return Weight(q.codes.numpy(), q.scales.numpy(), q.global_scale.numpy())


def assert_same_bytes(actual, expected):
    for name in Weight._fields:
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name), name)


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_no_block_is_worse_than_modelopts(device, path):
    case = np.load(path)
    x, nearest = case["x"], Weight(case["packed"], case["block_scale"], case["global_scale"])
    given = float(case["global_scale"]) if case["global_given"] else None
    ours = searched(x, str(case["x_dtype"]), global_scale=given)
    assert (block_errors(x, ours) <= block_errors(x, nearest)).all()
    assert_same_bytes(ours, search(x, nearest))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_heavy_tails_lose_a_fifth_less(device, dtype):
    x = rounded(np.random.default_rng(0).laplace(0, 0.02, (2, 128, 512)), dtype)
    ours, nearest = searched(x, dtype), quantize(x)
    assert block_errors(x, ours).sum() < 0.8 * block_errors(x, nearest).sum()
    assert_same_bytes(ours, search(x, nearest))


@pytest.mark.parametrize("magnitude", [1e-30, 1e30])
def test_errors_whose_squares_float32_cannot_hold(device, magnitude):
    x = np.random.default_rng(0).normal(0, magnitude, (32, 64)).astype("f")
    assert_same_bytes(searched(x), search(x))


def test_near_ties_between_scales(device):
    """Values on a coarse grid leave errors that differ only by the rounding of code x step."""
    x = np.random.default_rng(0).integers(1, 8, (256, 1024)).astype("f") * np.float32(0.37)
    x[0, 0] *= 11
    assert_same_bytes(searched(x), search(x))


def test_a_block_that_another_scale_holds_exactly(device):
    """ModelOpt takes 4 to the code 6, and so 3 to 4.5, which is no code."""
    x = np.tile(np.float32([4, -3, 2, 1.5, -1, 0.5, 0, 3]), (1, 2))
    np.testing.assert_array_equal(searched(x, global_scale=1.0).decode(), x)


def test_a_global_scale_for_each_row(device):
    x = np.random.default_rng(0).standard_normal((16, 64), "f")
    factors, expected = np.exp2(np.arange(16, dtype="f")), search(x)
    scales = expected.global_scale * factors
    ours = searched(x * factors[:, None], global_scale=tensor(scales))
    assert_same_bytes(ours, expected._replace(global_scale=scales))


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_cannot_be_packed(device, poison):
    x = np.ones((16, 32), np.float32)
    x[3, 20] = poison
    with pytest.raises(ValueError, match="NaN"):
        F.pack_weight(F.nvfp4_quantize(tensor(x), method="search"))


def test_a_large_stack_has_the_same_bytes_on_both_devices(gpu):
    x = np.random.default_rng(0).standard_t(4, (8, 768, 2048)).astype("f")
    on_gpu = searched(x, "bfloat16")
    paddle.set_device("cpu")
    assert_same_bytes(on_gpu, searched(x, "bfloat16"))


@pytest.mark.skipif(paddle.__version__ < "3", reason="needs Paddle 3's static graphs")
def test_in_a_static_graph(cpu):
    def round_trip(x):
        return F.nvfp4_dequantize(F.nvfp4_quantize(x, method="search"))

    x = np.random.default_rng(0).standard_normal((5, 32), "f")
    spec = paddle.static.InputSpec([None, 32], "float32")
    out = paddle.jit.to_static(round_trip, input_spec=[spec], full_graph=True)(tensor(x))
    np.testing.assert_array_equal(out.numpy(), search(x).decode())


@pytest.mark.parametrize("method", ["best", None])
def test_an_unknown_method(cpu, method):
    with pytest.raises(ValueError, match=f"must be 'nearest' or 'search', but is {method!r}"):
        F.nvfp4_quantize(tensor(np.ones((2, 16), "f")), method=method)
