"""Shared experts and latent projections in FP8, which are held in bfloat16."""

import ml_dtypes
import numpy as np
import paddle
import pytest
from files import altered, copy_of, expected_of
from reference_fp8 import BLOCK, NEMOTRON, e4m3, nemotron, to_8_bits
from tensors import floats, relative_error

from paddle_moe_ops.checkpoint import CheckpointError
from paddle_moe_ops.nn import NVFP4MoE

pytestmark = pytest.mark.usefixtures("cpu")
MODULES = {"shared_experts.up_proj": (64, 96), "fc1_latent_proj": (48, 96)}


def test_the_reference_and_what_the_rounding_costs():
    """docs/checkpoints.md gives the figure."""
    _, expected = expected_of(NEMOTRON)
    assert relative_error(nemotron(expected["x"], lambda w: w), expected["out"]) < 1e-5
    assert relative_error(nemotron(expected["x"]), expected["out"]) == pytest.approx(
        0.0019, abs=5e-5
    )


def loaded(tmp_path, module, codes, scales):
    with altered(folder := copy_of(NEMOTRON, tmp_path)) as tensors:
        tensors[f"{BLOCK}.{module}.weight"] = codes.view(ml_dtypes.float8_e4m3fn)
        tensors[f"{BLOCK}.{module}.weight_scale"] = scales
    weight = NVFP4MoE.from_pretrained(folder, 1).state_dict()[f"{module}.weight"]
    assert weight.dtype == paddle.bfloat16
    return floats(weight).reshape(codes.shape)


def every_code(shape):
    return np.resize(np.array([code for code in range(256) if code & 127 != 127], np.uint8), shape)


@pytest.mark.parametrize("module", MODULES)
@pytest.mark.parametrize("each_row", [False, True])
def test_a_weight_times_its_scale_is_rounded_to_nearest(tmp_path, module, each_row):
    codes, rng = every_code(MODULES[module]), np.random.default_rng(0)
    scales = np.asarray(rng.uniform(1e-4, 1e-2, (len(codes), 1) if each_row else ()), np.float32)
    weight, exact = loaded(tmp_path, module, codes, scales), e4m3(codes) * scales
    np.testing.assert_array_equal(weight, to_8_bits(exact))
    np.testing.assert_allclose(weight, exact, rtol=0.004)


@pytest.mark.parametrize("dtype", [np.uint8, ml_dtypes.float8_e8m0fnu])
def test_mxfp8_is_exact(tmp_path, dtype):
    codes, exponents = every_code((48, 96)), np.random.default_rng(0).integers(-30, 30, (48, 3))
    scales = (exponents + 127).astype(np.uint8).view(dtype)
    weight = loaded(tmp_path, "fc1_latent_proj", codes, scales)
    np.testing.assert_array_equal(weight, e4m3(codes) * 2.0 ** exponents.repeat(32, 1))


def test_a_nan_scale_of_mxfp8_is_refused(tmp_path):
    scales = np.full((48, 3), 255, np.uint8)
    with pytest.raises(CheckpointError, match=r"fc1_latent_proj\.weight holds NaN"):
        loaded(tmp_path, "fc1_latent_proj", every_code((48, 96)), scales)
