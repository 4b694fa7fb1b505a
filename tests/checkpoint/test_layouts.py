"""The same weights under other names and in other shapes give transformers' result for them."""

import json
import re

import ml_dtypes
import numpy as np
import pytest
from files import CHECKPOINTS, altered, copy_of, edit, expected_of, reshard
from layouts import relayout, rename
from loading import assert_loads
from reference_fp8 import e4m3, to_8_bits
from tensors import assert_close, floats, tensor

from paddle_moe_ops.checkpoint import Checkpoint, CheckpointError, quantize_checkpoint
from paddle_moe_ops.cli import main
from paddle_moe_ops.nn import NVFP4MoE

pytestmark = pytest.mark.usefixtures("cpu")
GLM, MIXTRAL, BLOCK = "glm4_moe_lite_modelopt", "mixtral_bf16", "model.layers.0.mlp"
FUSED = {"fused": "gate_up_proj"}
LAYOUTS = {
    "numbered names": {"names": ("w1", "w3", "w2"), "compressed": True},
    "fused": FUSED,
    "paddle": {"fused": "up_gate_proj", "transposed": True},
    "stacks": FUSED | {"stack": "modelopt"},
    "compressed stacks": FUSED | {"stack": "short", "compressed": True},
    "transposed stacks": FUSED | {"stack": "modelopt", "transposed": True, "compressed": True},
    "stacks apart": {"stack": "module"},
    "vllm": {"stack": "vllm", "fused": "w13", "names": ("w1", "w3", "w2")},
}


def changed(name, parent, **layout):
    with altered(folder := copy_of(name, parent)) as tensors:
        relayout(tensors, interleaved="gpt_oss" in name, **layout)
    return folder


def assert_refused(folder, *parts, layer=0):
    with pytest.raises(CheckpointError) as error:
        NVFP4MoE.from_pretrained(folder, layer)
    assert [part for part in parts if part not in str(error.value)] == []
    assert "config.json" not in str(error.value)
    assert main(["inspect", str(folder)]) == 1


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "name", [GLM, "gemma4_modelopt", "nemotron_h_omni_modelopt", "gpt_oss_modelopt", "llama4_bf16"]
)
def test_any_layout_in_any_family(tmp_path, name, layout):
    """Sigmoid groups, no block module, no gate, biases and alternating rows, and floats."""
    options = LAYOUTS[layout] | ({"fused": None} if "nemotron" in name else {})
    assert_loads(folder := changed(name, tmp_path, **options), name)
    assert main(["inspect", str(folder)]) == 0


@pytest.mark.parametrize("layout", ["fused", "stacks", "compressed stacks"])
def test_each_matrix_keeps_its_own_scales(tmp_path, layout):
    with altered(folder := copy_of(GLM, tmp_path)) as tensors:
        for step, name in enumerate(n for n in tensors if n.endswith(("input_scale", "scale_2"))):
            tensors[name] = np.float32(2.0 ** -(4 + step % 11))
        stored = dict(tensors)
        relayout(tensors, **LAYOUTS[layout])
    state = NVFP4MoE.from_pretrained(folder, 0, precision="w4a4").state_dict()
    for key in ("gate_proj.weight_scale_2", "up_proj.weight_scale_2", "up_proj.input_scale"):
        owners = [*(f"experts.{expert}" for expert in range(4)), "shared_experts"]
        expected = [stored[f"{BLOCK}.{owner}.{key}"] for owner in owners]
        np.testing.assert_array_equal(state[f"experts.{key}"].numpy(), expected)


@pytest.mark.parametrize("layout", ["paddle", "stacks", "transposed stacks", "stacks apart"])
@pytest.mark.parametrize("name", ["ernie4_5_moe_bf16", "gpt_oss_bf16"])
def test_quantize_gives_the_same_block_from_any_layout(tmp_path, name, layout):
    folder, (layer, expected) = changed(name, tmp_path, **LAYOUTS[layout]), expected_of(name)
    quantize_checkpoint(folder, tmp_path / "out")
    block = NVFP4MoE.from_pretrained(tmp_path / "out", layer)
    assert block.config.unquantized == ()
    # ModelOpt's ties between global scales round differently from the reference's.
    assert_close(block(tensor(expected["x"])), expected["out"], "float32", tolerance=0.25)


@pytest.mark.parametrize(
    ("name", "pattern", "replacement"),
    [
        (GLM, r"^model\.", "model.language_model.language_model.language_model."),
        (GLM, r"^model\.layers", "base_model.model.2.transformer.h"),
        (GLM, r"^model\.", ""),
        (GLM, r"mlp\.gate\.", "block_sparse_moe.router."),
        (GLM, "shared_experts", "shared_expert"),
        # transformers 5's names
        ("minimax_m2_modelopt", "block_sparse_moe", "mlp"),
        ("minimax_m3_vl_modelopt", "moe.e_score", "moe.gate.e_score"),
        ("ernie4_5_moe_modelopt", "moe_statics", "gate.moe_statics"),
        ("granitemoe_bf16", "router.layer", "router"),
        ("deepseek_v4_mxfp4", r"gate\.bias", "gate.e_score_correction_bias"),
        ("nemotron_h_modelopt", "backbone", "model"),
    ],
)
def test_other_names(tmp_path, name, pattern, replacement):
    with altered(folder := copy_of(name, tmp_path)) as tensors:
        before = set(tensors)
        if replacement.startswith("block_sparse_moe"):
            rename(tensors, r"mlp\.(?!gate\.)", "block_sparse_moe.")
        rename(tensors, pattern, replacement)
        assert set(tensors) != before
        tensors["model.visual.blocks.0.mlp.experts.0.up_proj.weight"] = np.ones((2, 2), "f")
    assert_loads(folder, name)


@pytest.mark.parametrize("prefix", ["mtp.layers.0.", "model.mtp_block.0.", "mtp.0.block."])
@pytest.mark.parametrize("count", [5, None])
def test_a_draft_layer_follows_the_last(tmp_path, capsys, prefix, count):
    with altered(folder := copy_of(GLM, tmp_path)) as tensors:
        main_layer = {n: t for n, t in tensors.items() if not n.endswith(".gate.weight")}
        rename(tensors, r"^model\.layers\.0\.", prefix)
        tensors |= main_layer | {f"{BLOCK}.gate.weight": np.zeros((4, 96), "f")}
        tensors["model.layers.2.input_layernorm.weight"] = np.ones(96, "f")
    edit(folder / "config.json", num_hidden_layers=count)
    checkpoint, layer = Checkpoint(folder), count or 3
    assert (checkpoint.moe_layers(), checkpoint.draft_layers()) == ([0], [layer])
    assert_loads(checkpoint, GLM, layer)
    assert main(["inspect", str(folder)]) == 0
    assert f"drafts:   {layer}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("layout", "pattern", "replacement", "first", "second"),
    [
        ("stacks", None, None, "experts.0.gate_proj.weight", "experts.gate_up_proj"),
        ("fused", None, None, "experts.0.gate_proj.weight", "experts.0.gate_up_proj.weight"),
        (None, r"^model\.", "thinker.", BLOCK, "thinker.layers.0.mlp"),
        (None, r"gate\.weight", "router.weight", "mlp.gate.weight", "mlp.router.weight"),
        (None, r"gate\.e_", "e_", "gate.e_score_correction_bias", "mlp.e_score_correction_bias"),
        (None, r"(3\.up_proj\.weight)$", r"\1_packed", "up_proj.weight ", "up_proj.weight_packed"),
        (None, "scale_2", "global_scale", "weight_scale_2", "weight_global_scale"),
    ],
)
def test_two_readings_are_both_named(tmp_path, layout, pattern, replacement, first, second):
    with altered(folder := copy_of(GLM, tmp_path)) as tensors:
        original = dict(tensors)
        relayout(tensors, **LAYOUTS[layout]) if layout else rename(tensors, pattern, replacement)
        tensors |= original
    assert_refused(folder, first, second)


def test_square_stacks_are_refused_unless_another_tensor_tells(tmp_path):
    def store(**layout):
        with altered(folder := copy_of(MIXTRAL, tmp_path / str(len(layout)))) as tensors:
            tensors |= {name: t[:32, :32] for name, t in tensors.items()}
            relayout(tensors, **layout)
        edit(folder / "config.json", hidden_size=32)
        return folder

    assert_refused(store(stack="modelopt"), "[experts, out, in]", "[experts, in, out]")
    x = tensor(expected_of(MIXTRAL)[1]["x"][:, :32].copy())
    folders = store(), store(stack="modelopt", transposed=True, **FUSED)
    np.testing.assert_array_equal(*(NVFP4MoE.from_pretrained(f, 0)(x).numpy() for f in folders))


def test_square_experts_beside_a_router_in_paddles_order_are_refused(tmp_path):
    with altered(folder := copy_of(MIXTRAL, tmp_path)) as tensors:
        tensors |= {name: t[:32, :32].T for name, t in tensors.items()}
    edit(folder / "config.json", hidden_size=32)
    assert_refused(folder, "experts.0.w1.weight", "[out, in]", "[in, out]")


@pytest.mark.parametrize("transposed", [False, True])
def test_square_experts_follow_the_shared_ones(tmp_path, transposed):
    with altered(folder := copy_of(name := "ernie4_5_moe_bf16", tmp_path)) as tensors:
        for key, t in tensors.items():
            if "experts." in key:  # neurons of zeros triple the width, and change no result
                axis = int("down_proj" in key)
                tensors[key] = np.concatenate([t, np.zeros_like(t), np.zeros_like(t)], axis)
            elif key.endswith(".gate.weight"):
                tensors[key] = t.T
        relayout(tensors, transposed=transposed)
    edit(folder / "config.json", moe_intermediate_size=96)
    assert_loads(folder, name)


def test_two_scales_for_two_experts(tmp_path):
    name = f"{BLOCK}.experts.gate_up_proj_weight_scale_2"
    with altered(folder := changed("olmoe_modelopt", tmp_path, **LAYOUTS["stacks"])) as tensors:
        tensors |= {key: array[:2] for key, array in tensors.items()}
    edit(folder / "config.json", num_experts=2)
    for shape, gate in {(2, 1): [1, 2], (1, 2): [1, 1], (2,): None, (3,): None}.items():
        with altered(folder) as tensors:
            tensors[name] = np.arange(1, 1 + np.prod(shape), dtype="f").reshape(shape) / 1024
        if gate:
            held = NVFP4MoE.from_pretrained(folder, 0).state_dict()[
                "experts.gate_proj.weight_scale_2"
            ]
            assert (1024 * held.numpy()).tolist() == gate
        else:
            assert_refused(folder, name, "gate and up" if shape == (2,) else "has shape [3]")


def test_an_inverted_scale_of_one_expert_in_a_stack(tmp_path):
    with altered(folder := changed(GLM, tmp_path, **LAYOUTS["compressed stacks"])) as tensors:
        tensors[f"{BLOCK}.experts.gate_up_proj_global_scale"][2, 1] **= -1
    assert_refused(folder, "gate_up_proj_global_scale", "inverted")


@pytest.mark.parametrize(
    ("pattern", "replacement"), [(r"(\d)\.up_proj", r"\1.fc3"), ("weight_scale$", "block_scales")]
)
def test_an_unknown_layout_is_called_so(tmp_path, pattern, replacement):
    with altered(folder := copy_of(GLM, tmp_path)) as tensors:
        rename(tensors, pattern, replacement)
    assert_refused(folder, "layout", replacement.removeprefix(r"\1"))


@pytest.mark.parametrize("layout", ["numbered names", "fused", "stacks", "transposed stacks"])
@pytest.mark.parametrize("scales", ["matrix", "row", "block"])
def test_routed_experts_in_fp8(tmp_path, layout, scales):
    rng, exact = np.random.default_rng(0), {}
    with altered(folder := copy_of(GLM, tmp_path)) as tensors:
        for name in [name for name in tensors if re.search(r"experts\.\d.*weight$", name)]:
            n, k = len(tensors[name]), 2 * tensors[name].shape[1]
            del tensors[f"{name}_scale"], tensors[f"{name}_scale_2"]
            shape = {"matrix": (), "row": (n, 1), "block": (n // 16, k // 16)}[scales]
            scale = np.asarray(rng.uniform(1e-4, 1e-3, shape), "f")
            tensors[name] = rng.integers(0, 127, (n, k), "u1").view(ml_dtypes.float8_e4m3fn)
            tensors[f"{name}_scale" + "_inv" * (scales == "block")] = scale
            spread = scale.repeat(16, 0).repeat(16, 1) if scales == "block" else scale
            exact[name] = to_8_bits(e4m3(tensors[name]) * spread)
        relayout(tensors, **LAYOUTS[layout])
    layers = {f"{BLOCK}.experts": {"quant_algo": "FP8"}}
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    edit(folder / "hf_quant_config.json", quantization=settings)
    reshard(folder, 2)
    block = NVFP4MoE.from_pretrained(folder, 0)
    assert (block.config.unquantized, main(["inspect", str(folder)])) == (("experts",), 0)
    state = block.state_dict()
    for module in ("gate_proj", "up_proj", "down_proj"):
        expected = [exact[f"{BLOCK}.experts.{e}.{module}.weight"] for e in range(4)]
        np.testing.assert_array_equal(floats(state[f"experts.{module}.weight"]), expected)


@pytest.mark.parametrize(
    ("name", "settings", "refusal"),
    [
        ("deepseek_v3_ct", {"data_type": "nv_fp", "bits": 4, "group_size": 16}, None),
        ("deepseek_v3_ct_mxfp4", {"data_type": "mx_fp", "bits": 4, "group_size": 32}, None),
        ("deepseek_v3_ct", {"data_type": "int", "bits": 4}, "AutoRound as int"),
        ("deepseek_v3_ct", {"data_type": "mx_fp", "bits": 8}, "with 8 bits"),
        ("deepseek_v3_ct", {"data_type": "nv_fp", "rotation_config": {"size": 16}}, "rotates"),
    ],
)
def test_auto_round(tmp_path, name, settings, refusal):
    folder = copy_of(name, tmp_path)
    edit(folder / "config.json", quantization_config={"quant_method": "auto-round"} | settings)
    if refusal:
        assert_refused(folder, refusal, layer=1)
    else:
        assert_loads(folder, name)


@pytest.mark.parametrize("case", sorted(f.name for f in (CHECKPOINTS.parent / "cases").iterdir()))
def test_a_case_after_a_public_report(capsys, case):
    folder = CHECKPOINTS.parent / "cases" / case
    expected = np.load(folder / "expected.npz")
    out = NVFP4MoE.from_pretrained(folder, int(expected["layer"]))(tensor(expected["x"]))
    assert_close(out, expected["out"], "float32", tolerance=float(expected["tolerance"]))
    assert main(["inspect", "--json", str(folder)]) == 0
    report = json.loads(capsys.readouterr().out)
    assert expected["layer"] in report["layers"] + report["draft_layers"]
