import ml_dtypes
import numpy as np
import paddle
import pytest
import reference
from tensors import DATA, floats, nvfp4, rounded, tensor

from paddle_moe_ops import functional as F

CASES = sorted(DATA.glob("quantizer/*.npz"))


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_bytes_equal_modelopt(device, path):
    case = np.load(path)
    given = float(case["global_scale"]) if case["global_given"] else None
    q = F.nvfp4_quantize(tensor(case["x"], str(case["x_dtype"])), global_scale=given)
    np.testing.assert_array_equal(q.global_scale.numpy(), case["global_scale"], strict=True)
    np.testing.assert_array_equal(q.scales.numpy(), case["block_scale"], strict=True)
    np.testing.assert_array_equal(q.codes.numpy(), case["packed"], strict=True)
    np.testing.assert_array_equal(F.nvfp4_dequantize(q).numpy(), case["dequant"], strict=True)


def test_all_zeros_decode_to_zeros(device):
    q = F.nvfp4_quantize(tensor(np.zeros((16, 32)), "bfloat16"))
    assert not F.nvfp4_dequantize(q).numpy().any()
    assert not F.nvfp4_dequantize(F.pack_weight(q).unpack()).numpy().any()


def test_each_matrix_of_a_stack_has_its_own_scale(device):
    case = np.load(DATA / "quantizer/normal_fp32.npz")
    # Tall enough for the maximum to be found in slices. Powers of two change the global scale only.
    tall, factors = np.tile(case["x"], (40, 1)), np.float32([[1, 4], [0.5, 64]])
    tall[len(case["x"]) :] = 0
    q = F.nvfp4_quantize(tensor(tall[::-1] * factors[..., None, None]))
    np.testing.assert_array_equal(q.global_scale.numpy(), case["global_scale"] * factors)
    assert (q.codes.numpy()[..., ::-1, :][..., : len(case["x"]), :] == case["packed"]).all()


def test_a_global_scale_for_each_row(device):
    case = np.load(DATA / "quantizer/normal_fp32.npz")
    factors = np.exp2(np.arange(len(case["x"])) % 5).astype(np.float32)
    scale = tensor(case["global_scale"] * factors)
    q = F.nvfp4_quantize(tensor(case["x"] * factors[:, None]), global_scale=scale)
    np.testing.assert_array_equal(q.codes.numpy(), case["packed"])
    np.testing.assert_array_equal(F.nvfp4_dequantize(q).numpy(), case["dequant"] * factors[:, None])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("global_scale", [3e-7, 0.37, 31.0])  # float16's subnormals and overflow
@pytest.mark.filterwarnings("ignore:overflow")
def test_every_code_under_every_scale(device, dtype, global_scale):
    codes = np.tile(np.arange(16, dtype=np.uint8).reshape(8, 2) @ np.uint8([1, 16]), (256, 1))
    weight = reference.Weight(
        codes, np.arange(256, dtype=np.uint8)[:, None], np.float32(global_scale)
    )
    out = F.nvfp4_dequantize(nvfp4(weight), getattr(paddle, dtype))
    assert out.dtype == getattr(paddle, dtype)
    np.testing.assert_array_equal(floats(out), rounded(weight.decode(), dtype))


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_cannot_be_packed(device, poison):
    x = np.ones((16, 32), np.float32)
    x[3, 20] = poison
    with pytest.raises(ValueError, match="NaN"):
        F.pack_weight(F.nvfp4_quantize(tensor(x)))


@pytest.mark.skipif(not hasattr(paddle, "float8_e4m3fn"), reason="this Paddle has no float8")
def test_float8_scales_are_kept_as_bytes(device):
    weight = reference.random_weight(np.random.default_rng(0), 16, 32)
    values = weight.scales.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    paddle.set_device("cpu")
    scales = tensor(values).astype("float8_e4m3fn")
    paddle.set_device(device)
    codes = tensor(weight.codes)
    q = F.NVFP4Tensor(codes, scales._copy_to(codes.place, True), tensor(weight.global_scale))
    np.testing.assert_array_equal(q.scales.numpy(), weight.scales, strict=True)


def test_no_rows(device):
    q = F.nvfp4_quantize(tensor(np.zeros((0, 32)), "float16"))
    assert F.nvfp4_dequantize(q).shape == [0, 32]
