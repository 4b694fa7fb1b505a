"""The layers under W4A8. ops/test_w4a8.py has the rounding itself."""

from dataclasses import asdict
from functools import partial

import numpy as np
import paddle
import pytest
import reference
import reference_w4a8 as model
from blocks import BLOCKS, Block
from files import CHECKPOINTS, COMPOSED
from reference_fp8 import expected_once_loaded
from reference_w4a8 import PROMISE, assert_rounds_alike, assert_same_product
from tensors import floats, relative_error, rounded, tensor

from paddle_moe_ops.nn import NVFP4Experts, NVFP4Linear, NVFP4MoE

BOTH_KERNELS_FORCED = True
W4A8 = {"precision": "w4a8"}
SUFFIXES = "weight", "weight_scale", "weight_scale_2"


@pytest.mark.parametrize("kind", [name for name in BLOCKS if name != "w4a4"])
def test_only_the_nvfp4_matrices_are_rounded(widest, kind):
    """Also in batches of the few tokens for which W4A16 takes one launch."""
    block = Block(widest, **BLOCKS[kind], **W4A8)
    x = block.tokens(20)
    expected = block.expected(x, partial(model.moe, dtype=widest))
    assert_rounds_alike(block.layer(tensor(x, widest)), expected, widest)
    parts = [floats(block.layer(tensor(few, widest))) for few in np.split(x, [1, 3, 6, 10])]
    assert_rounds_alike(tensor(np.vstack(parts)), expected, widest)


def test_a_block_in_float16(w4a8_device):
    block = Block("float16", **BLOCKS["packed shared, gate"], **W4A8)
    x = block.tokens(20)
    expected = block.expected(x, partial(model.moe, dtype="float16"))
    assert_rounds_alike(block.layer(tensor(x, "float16")), expected, "float16")


def test_moving_to_the_device(w4a8_device):
    """What the CPU has packed, a GPU reads."""
    paddle.set_device("cpu")
    block = Block("float16", **W4A8)
    paddle.nn.LayerList([block.layer]).to(device=w4a8_device)
    paddle.set_device(w4a8_device)
    x = block.tokens(20)
    expected = block.expected(x, partial(model.moe, dtype="float16"))
    assert_rounds_alike(block.layer(tensor(x, "float16")), expected, "float16")


@pytest.mark.parametrize("name", sorted(folder.name for folder in CHECKPOINTS.iterdir()))
def test_every_family_needs_no_calibration_and_keeps_its_state(w4a8_device, name):
    if name in COMPOSED and w4a8_device != "cpu":
        pytest.skip("its router needs Paddle's own kernels")
    layer, expected = expected_once_loaded(name)
    exact, block = (NVFP4MoE.from_pretrained(CHECKPOINTS / name, layer, **o) for o in ({}, W4A8))
    state = block.state_dict()
    assert list(state) == list(exact.state_dict())
    for key, value in exact.state_dict().items():
        np.testing.assert_array_equal(state[key].numpy(), value.numpy())

    x = tensor(expected["x"], "float32" if w4a8_device == "cpu" else "float16")
    out = floats(block(x))
    if name != "qwen3_moe_bf16":  # which has no output for quantized weights
        assert 0.01 < relative_error(out, expected.get("out_nvfp4", expected["out"])) < PROMISE
    fresh = NVFP4MoE(**asdict(block.config), **W4A8)
    fresh.set_state_dict(exact.state_dict())
    np.testing.assert_array_equal(floats(fresh(x)), out)


@pytest.mark.filterwarnings("ignore:Skip loading")
def test_experts_alone(widest):
    rng, layer = np.random.default_rng(0), NVFP4Experts(80, 48, 4, **W4A8)
    x, routing = rounded(rng.normal(size=(40, 80)), widest), reference.random_routing(rng, 40, 4, 2)
    for _ in range(2):  # the second load is in place
        experts = reference.random_experts(rng, 4, 80, 48)
        state = {
            f"{role}_proj.{suffix}": array
            for role, weight in zip(("gate", "up", "down"), experts, strict=True)
            for suffix, array in zip(SUFFIXES, weight, strict=True)
        }
        layer.set_state_dict(state)
        out = layer(tensor(x, widest), *map(tensor, routing))
        assert_rounds_alike(out, model.moe(x, experts, *routing, dtype=widest), widest)

    # Gate's rows alternate with up's, which must come through a repack.
    gate = reference.random_weight(rng, 4, 48, 80)
    layer.set_state_dict({f"gate_proj.{s}": a for s, a in zip(SUFFIXES, gate, strict=True)})
    out = layer(tensor(x, widest), *map(tensor, routing))
    assert_rounds_alike(out, model.moe(x, (gate, *experts[1:]), *routing, dtype=widest), widest)


def test_a_linear_layer_from_floats(widest):
    rng = np.random.default_rng(0)
    weight, x = rng.standard_normal((80, 48), "f"), rounded(rng.normal(size=(2, 5, 80)), widest)
    layer = NVFP4Linear.from_float(weight, **W4A8)
    held = reference.Weight(*(layer.state_dict()[suffix].numpy() for suffix in SUFFIXES))
    out = layer(tensor(x, widest))
    assert_same_product(out, model.linear(x, held), widest)
    assert relative_error(floats(out), x @ weight) < 0.12  # with NVFP4's own 0.1


@pytest.mark.skipif(paddle.__version__ < "3", reason="needs Paddle 3's static graphs")
def test_an_exported_program_keeps_the_precision(cpu, tmp_path):
    block = Block("float32", num_shared_experts=1, **W4A8)
    x, spec = block.tokens(20), paddle.static.InputSpec([None, 272], "float32")
    paddle.jit.save(block.layer, str(tmp_path / "model"), input_spec=[spec])
    out = paddle.jit.load(str(tmp_path / "model"))(tensor(x))
    assert_rounds_alike(out, block.expected(x, partial(model.moe, dtype="float32")), "float32")
