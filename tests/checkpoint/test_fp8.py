"""FP8 matrices, which are held in bfloat16, and the shapes of their scales."""

import ml_dtypes
import numpy as np
import paddle
import pytest
from files import altered, copy_of, edit, expected_of
from reference_fp8 import BLOCK, NEMOTRON, e4m3, nemotron, to_8_bits
from tensors import floats, relative_error

from paddle_moe_ops.checkpoint import Checkpoint, CheckpointError, fp8
from paddle_moe_ops.checkpoint.names import Location
from paddle_moe_ops.checkpoint.reader import MoEReader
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


def fused(tmp_path, k, scales, block=None, suffix="_scale", **place):
    """The up projection of a weight of 64 rows, and the values of all its codes."""
    codes = every_code((64, k))
    stored = codes.T if place.get("transposed") else codes
    stack = (3,) if "expert" in place else ()
    tensors = {"w.weight": stored.view(ml_dtypes.float8_e4m3fn), f"w.weight{suffix}": scales}
    with altered(folder := copy_of(NEMOTRON, tmp_path)) as held:
        held |= {n: np.broadcast_to(t, stack + t.shape).copy() for n, t in tensors.items()}
    at = Location("w.weight", (*stack, 64, k), part=1, parts=2, **place)
    return fp8.decode_at(Checkpoint(folder).shards, at, block), e4m3(codes)


PAIR = np.array([[0.5, 0.125]], np.float32)


@pytest.mark.parametrize("scales", [PAIR, PAIR.T], ids=["row", "column"])
@pytest.mark.parametrize("k", [96, 512])
@pytest.mark.parametrize("place", [{}, {"expert": 2}, {"transposed": True}, {"interleaved": True}])
def test_two_scales_are_those_of_gate_and_up(tmp_path, scales, k, place):
    up, values = fused(tmp_path, k, scales, **place)
    np.testing.assert_array_equal(up, (values[1::2] if "interleaved" in place else values[32:]) / 8)


@pytest.mark.parametrize("sign", [{"block": (128, 128)}, {"suffix": "_scale_inv"}])
def test_a_grid_of_one_by_two_blocks(tmp_path, sign):
    up, values = fused(tmp_path, 160, PAIR, **sign)
    np.testing.assert_array_equal(up, np.hstack([values[32:, :128] / 2, values[32:, 128:] / 8]))


def test_two_scales_that_may_be_a_grid_are_refused(tmp_path):
    with pytest.raises(CheckpointError, match=r"both .* gate and up, and .* block of 128 inputs"):
        fused(tmp_path, 160, PAIR)


def test_a_whole_stack_has_the_scales_of_gate_and_up(tmp_path):
    """`quantize` reads gpt-oss' stacks whole. Its gate and up alternate."""
    with altered(folder := copy_of("gpt_oss_bf16", tmp_path)) as tensors:
        name = next(name for name in tensors if name.endswith("gate_up_proj"))
        codes = every_code(tensors[name].shape)
        tensors[name] = codes.view(ml_dtypes.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = np.tile(PAIR, (len(codes), 1, 1))
    settings = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    edit(folder / "config.json", quantization_config=settings)
    stack = MoEReader(Checkpoint(folder), expected_of("gpt_oss_bf16")[0]).stack("up")
    expected = e4m3(codes) * np.resize(PAIR, codes.shape[-1])
    np.testing.assert_array_equal(np.asarray(stack.values), expected.swapaxes(1, 2))
