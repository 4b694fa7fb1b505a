"""The block under W4A4, against the producers' own quantizers in transformers."""

from dataclasses import asdict

import numpy as np
import paddle
import pytest
import reference
from files import CHECKPOINTS, altered, copy_of, expected_of, read_tensors
from tensors import HALF_TYPES, W4A4_TOLERANCE, assert_close, floats, relative_error, tensor

from paddle_moe_ops.checkpoint import CheckpointError
from paddle_moe_ops.nn import NVFP4MoE

NAMES = sorted(f.name for f in CHECKPOINTS.iterdir() if "out_w4a4" in expected_of(f.name)[1])


def load(name, folder=None):
    layer, expected = expected_of(name)
    return NVFP4MoE.from_pretrained(folder or CHECKPOINTS / name, layer, precision="w4a4"), expected


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize("name", NAMES)
def test_equals_the_producer(device, name, dtype):
    block, expected = load(name)
    out = block(tensor(expected["x"], dtype))
    assert_close(out, expected["out_w4a4"], dtype, tolerance=W4A4_TOLERANCE)


def test_an_input_scale_that_puts_many_inputs_on_ties(device):
    """ModelOpt divides by `s * g`, and serving multiplies by `G / s`. So ties fall differently.

    In this layer that alone makes 0.046, in float32.
    """
    folder = CHECKPOINTS / "qwen3_moe_modelopt"
    golden = np.load(folder / "expected.npz")
    stored = {}
    for shard in folder.glob("*.safetensors"):
        stored |= read_tensors(shard)

    def stacked(projection, key):
        return np.stack(
            [stored[f"model.layers.0.mlp.experts.{e}.{projection}_proj.{key}"] for e in range(8)]
        )

    keys = ("weight", "weight_scale", "weight_scale_2")
    experts = [reference.Weight(*(stacked(p, key) for key in keys)) for p in ("gate", "up", "down")]
    scales = {f"{p}_input_scale": stacked(p, "input_scale") for p in ("up", "down")}
    routing = golden["layer0.topk_ids"], golden["layer0.topk_weights"]
    served = reference.moe(golden["x"], experts, *routing, **scales)
    out = NVFP4MoE.from_pretrained(folder, 0, precision="w4a4")(tensor(golden["x"], "float16"))
    assert_close(out, served, "float16", tolerance=W4A4_TOLERANCE)
    assert_close(out, golden["layer0.out_w4a4"], "float16", tolerance=0.06)


@pytest.mark.parametrize("name", NAMES)
def test_the_state_holds_the_input_scales(cpu, name):
    block, expected = load(name)
    fresh = NVFP4MoE(**asdict(block.config), precision="w4a4")
    assert fresh.set_state_dict(block.state_dict()) == ([], [])
    out = fresh(tensor(expected["x"]))
    assert_close(out, expected["out_w4a4"], "float32", tolerance=W4A4_TOLERANCE)
    assert "precision=w4a4" in repr(fresh)


@pytest.mark.parametrize("value", [None, 0, -1, 1e-42, np.inf, np.nan])
@pytest.mark.parametrize(
    ("name", "key"),
    [("qwen3_moe_ct", "input_global_scale"), ("deepseek_v3_modelopt", "input_scale")],
)
def test_a_bad_scale_gets_the_largest_of_the_others(cpu, tmp_path, name, key, value):
    with altered(folder := copy_of(name, tmp_path)) as tensors:
        names = [n for n in tensors if "experts." in n and n.endswith(f"down_proj.{key}")]
        bad = names.pop(next(i for i, n in enumerate(names) if ".experts.3." in n))
        others = np.array([tensors[n].item() for n in names], np.float32)
        del tensors[bad]
        if value is not None:
            tensors[bad] = np.float32(value)
    block, expected = load(name, folder)
    largest = (others if key == "input_scale" else 1 / others).max()
    assert block.state_dict()["experts.down_proj.input_scale"].numpy()[3] == largest
    assert relative_error(floats(block(tensor(expected["x"]))), expected["out_w4a4"]) < 0.1


@pytest.mark.parametrize(
    "name", ["qwen3_moe_modelopt_mixed_w4a16", "deepseek_v3_ct", "mixtral_bf16"]
)
def test_a_checkpoint_without_scales_is_refused(cpu, name):
    with pytest.raises(CheckpointError, match=r"needs activation scales, .*experts\.0\..*'w4a16'"):
        load(name)


def test_a_latent_projection_has_no_other_scale_to_take(cpu, tmp_path):
    with altered(folder := copy_of(name := "nemotron_h_modelopt_latent", tmp_path)) as tensors:
        tensors["backbone.layers.1.mixer.fc2_latent_proj.input_scale"] = np.float32(0)
    with pytest.raises(CheckpointError, match=r"no positive, normal one for .*fc2_latent_proj"):
        load(name, folder)


@pytest.mark.skipif(paddle.__version__ < "3", reason="needs Paddle 3's static graphs")
def test_a_traced_block_takes_scales_that_differ_among_experts(cpu):
    source, expected = load("qwen3_moe_ct")
    block = NVFP4MoE(**asdict(source.config), precision="w4a4")  # whose scales are all 1
    spec = paddle.static.InputSpec([None, 256], "float32")
    block = paddle.jit.to_static(block, input_spec=[spec], full_graph=True)
    block(x := tensor(expected["x"]))
    block.set_state_dict(source.state_dict())
    assert_close(block(x), expected["out_w4a4"], "float32")
    # Only the CUDA kernels heed the attribute.
    (moe,) = (
        op for op in block.forward.main_program.global_block().ops if "fused_moe" in op.name()
    )
    assert not moe.attrs()["same_input"]
