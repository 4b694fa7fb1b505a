"""The layers under W4A8. ops/test_w4a8.py has the rounding itself."""

from dataclasses import asdict

import numpy as np
import paddle
import pytest
import reference
import reference_w4a8 as model
from blocks import BLOCKS, Block
from files import CHECKPOINTS
from reference_fp8 import expected_once_loaded
from reference_w4a8 import PROMISE, assert_rounds_alike
from tensors import assert_close, floats, relative_error, tensor

from paddle_moe_ops.nn import NVFP4Experts, NVFP4Linear, NVFP4MoE

W4A8 = {"precision": "w4a8"}
SUFFIXES = "weight", "weight_scale", "weight_scale_2"


@pytest.mark.parametrize("kind", [name for name in BLOCKS if name != "w4a4"])
def test_only_the_nvfp4_matrices_are_rounded(cpu, kind):
    block = Block("float32", **BLOCKS[kind], **W4A8)
    x = block.tokens(20)
    assert_rounds_alike(block.layer(tensor(x)), block.expected(x, model.moe), "float32")


@pytest.mark.parametrize("name", sorted(folder.name for folder in CHECKPOINTS.iterdir()))
def test_every_family_needs_no_calibration_and_keeps_its_state(cpu, name):
    layer, expected = expected_once_loaded(name)
    exact, block = (NVFP4MoE.from_pretrained(CHECKPOINTS / name, layer, **o) for o in ({}, W4A8))
    state = block.state_dict()
    assert list(state) == list(exact.state_dict())
    for key, value in exact.state_dict().items():
        np.testing.assert_array_equal(state[key].numpy(), value.numpy())

    x = tensor(expected["x"])
    out = block(x).numpy()
    if name != "qwen3_moe_bf16":  # which has no output for quantized weights
        assert 0.01 < relative_error(out, expected.get("out_nvfp4", expected["out"])) < PROMISE
    fresh = NVFP4MoE(**asdict(block.config), **W4A8)
    fresh.set_state_dict(exact.state_dict())
    np.testing.assert_array_equal(fresh(x).numpy(), out)


def test_experts_alone(cpu):
    rng, layer = np.random.default_rng(0), NVFP4Experts(80, 48, 4, **W4A8)
    x, routing = rng.standard_normal((9, 80), "f"), reference.random_routing(rng, 9, 4, 2)
    for _ in range(2):  # the second load is in place
        experts = reference.random_experts(rng, 4, 80, 48)
        state = {
            f"{role}_proj.{suffix}": array
            for role, weight in zip(("gate", "up", "down"), experts, strict=True)
            for suffix, array in zip(SUFFIXES, weight, strict=True)
        }
        layer.set_state_dict(state)
        out = layer(tensor(x), *map(tensor, routing))
        assert_rounds_alike(out, model.moe(x, experts, *routing), "float32")


def test_a_linear_layer_from_floats(cpu):
    rng = np.random.default_rng(0)
    weight, x = rng.standard_normal((80, 48), "f"), rng.standard_normal((2, 5, 80), "f")
    layer = NVFP4Linear.from_float(weight, **W4A8)
    held = reference.Weight(*(layer.state_dict()[suffix].numpy() for suffix in SUFFIXES))
    assert_close(layer(tensor(x)), model.linear(x, held), "float32")
    assert relative_error(floats(layer(tensor(x))), x @ weight) < 0.12  # with NVFP4's own 0.1


@pytest.mark.skipif(paddle.__version__ < "3", reason="needs Paddle 3's static graphs")
def test_an_exported_program_keeps_the_precision(cpu, tmp_path):
    block = Block("float32", num_shared_experts=1, **W4A8)
    x, spec = block.tokens(20), paddle.static.InputSpec([None, 272], "float32")
    paddle.jit.save(block.layer, str(tmp_path / "model"), input_spec=[spec])
    out = paddle.jit.load(str(tmp_path / "model"))(tensor(x))
    assert_rounds_alike(out, block.expected(x, model.moe), "float32")
