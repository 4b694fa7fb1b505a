"""A block's parts lie in its module, in the layer itself, or in both. None is passed over."""

import numpy as np
import pytest
from files import altered, copy_of, edit, expected_of
from layouts import relayout, rename
from loading import assert_loads
from tensors import assert_close, tensor

from paddle_moe_ops.checkpoint import Checkpoint, CheckpointError, quantize_checkpoint
from paddle_moe_ops.cli import main
from paddle_moe_ops.nn import NVFP4MoE

pytestmark = pytest.mark.usefixtures("cpu")
GLM, GEMMA, QWEN = "glm4_moe_lite_modelopt", "gemma4_modelopt", "qwen2_moe_modelopt"
FLAT, NUMBERED = (r"\.mlp\.", "."), ("^", "base_model.model.2.")
SHARED_BESIDE = r"mlp\.shared_", "shared_"


def moved(name, parent, *renamings, **layout):
    with altered(folder := copy_of(name, parent)) as tensors:
        if layout:
            relayout(tensors, **layout)
        for renaming in renamings:
            before = set(tensors)
            rename(tensors, *renaming)
            assert set(tensors) != before
    return folder


def assert_accepted(folder, name):
    assert_loads(folder, name)
    assert main(["inspect", str(folder)]) == 0


def assert_refused(folder, name, message):
    with pytest.raises(CheckpointError, match=message):
        NVFP4MoE.from_pretrained(folder, expected_of(name)[0])
    assert main(["inspect", str(folder)]) == 1


@pytest.mark.parametrize(
    ("name", "renamings", "layout"),
    [
        (GLM, [FLAT], {"fused": "gate_up_proj"}),
        (GLM, [FLAT, ("shared_experts", "shared_expert")], {}),
        (GLM, [FLAT, (r"gate\.e_score", "e_score")], {}),
        (GLM, [FLAT, NUMBERED], {}),
        (QWEN, [FLAT], {"fused": "gate_up_proj"}),
        (QWEN, [SHARED_BESIDE], {}),
        (GEMMA, [NUMBERED], {}),
        (GEMMA, [(r"\.experts\.", ".moe.experts.")], {}),
        (GEMMA, [(r"\.(experts|router)\.", r".moe.\1.")], {}),
        (GEMMA, [(r"\.(experts|router)\.", r".moe.\1."), NUMBERED], {}),
    ],
)
def test_parts_in_the_layer_load(tmp_path, name, renamings, layout):
    folder = moved(name, tmp_path, *renamings, **layout)
    if name == GEMMA:  # its dense MLP is no part of the block
        with altered(folder) as tensors:
            layer = next(key for key in tensors if "pre_feedforward" in key).split("pre_feed")[0]
            tensors[f"{layer}mlp.gate_proj.weight"] = np.ones((32, 96), "f")
    assert_accepted(folder, name)


@pytest.mark.parametrize(
    ("name", "renamings", "settings"),
    [
        (GLM, [FLAT], {"n_shared_experts": 0}),
        (GLM, [(r"mlp\.(?!shared)", "")], {"n_shared_experts": 0}),
        (
            GLM,
            [SHARED_BESIDE, (r"\.(mlp|shared_experts)\.", r".block.\1.")],
            {"n_shared_experts": 0},
        ),
        (QWEN, [SHARED_BESIDE], {"model_type": "qwen3_moe"}),
    ],
)
def test_a_shared_expert_is_never_dropped(tmp_path, name, renamings, settings):
    edit((folder := moved(name, tmp_path, *renamings)) / "config.json", **settings)
    assert_refused(folder, name, "shared_expert.*does not account for")


@pytest.mark.parametrize("part", ["shared_expert_gate.weight", "gate.bias", "moe_statics.bias"])
def test_an_unknown_part_in_the_layer_is_refused(tmp_path, part):
    with altered(folder := moved(GLM, tmp_path, FLAT)) as tensors:
        tensors[f"model.layers.0.{part}"] = np.ones(4, "f")
    assert_refused(folder, GLM, f"layers.0.{part}, which config.json does not account for")


@pytest.mark.parametrize("part", ["experts", "shared_experts"])
def test_a_part_in_both_places_has_two_readings(tmp_path, part):
    with altered(folder := copy_of(GLM, tmp_path)) as tensors:
        tensors |= {name.replace(f"mlp.{part}.", f"{part}."): t for name, t in tensors.items()}
    assert_refused(folder, GLM, r"layers\.0\.mlp.*layers\.0\b")


def test_the_gates_of_other_modules_are_no_blocks(tmp_path):
    with altered(folder := copy_of(GLM, tmp_path)) as tensors:
        for module in ("model.adapters.0", "model.layers.0.self_attn"):
            tensors[f"{module}.gate.weight"] = np.ones((4, 96), "f")
    assert_accepted(folder, GLM)


def test_draft_layers_follow_the_last_under_a_numbered_prefix(tmp_path):
    with altered(folder := copy_of(GLM, tmp_path)) as tensors:
        tensors |= {name.replace("model.", "mtp."): t for name, t in tensors.items()}
        rename(tensors, *NUMBERED)
    edit(folder / "config.json", num_hidden_layers=None)
    assert Checkpoint(folder).draft_layers() == [1]


def test_quantize_leaves_each_part_where_it_lies(tmp_path):
    name = "ernie4_5_moe_bf16"
    folder = moved(name, tmp_path, (r"mlp\.(?=\w*experts)", ""), fused="gate_up_proj")
    quantize_checkpoint(folder, tmp_path / "out")
    layer, expected = expected_of(name)
    block = NVFP4MoE.from_pretrained(tmp_path / "out", layer)
    assert block.config.unquantized == ()
    assert_close(block(tensor(expected["x"])), expected["out"], "float32", tolerance=0.25)
