"""Settings that differ by layer. Layer 1 here is the one whose result is stored."""

import json

import numpy as np
import pytest
from files import altered, copy_of, edit, expected_of
from layouts import rename
from tensors import assert_close, tensor

from paddle_moe_ops.checkpoint import CheckpointError
from paddle_moe_ops.cli import main
from paddle_moe_ops.nn import NVFP4MoE

pytestmark = pytest.mark.usefixtures("cpu")
NAME = "glm4_moe_lite_modelopt"
STORED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "routed_scaling_factor": 1.8}
MODEL = {"n_routed_experts": 8, "num_experts_per_tok": 5, "routed_scaling_factor": 1.0}


@pytest.fixture
def folder(tmp_path):
    """Layer 0 has each expert twice."""
    with altered(folder := copy_of(NAME, tmp_path)) as tensors:
        first, again = dict(tensors), {n: t for n, t in tensors.items() if ".experts." in n}
        rename(tensors, r"layers\.0", "layers.1")
        rename(again, r"(?<=experts\.)\d", lambda number: str(int(number[0]) + 4))
        tensors |= again | {
            name: np.concatenate([t, t]) if ".gate." in name else t for name, t in first.items()
        }
    edit(folder / "config.json", num_hidden_layers=2, **MODEL)
    return folder


def assert_is_stored(folder, layer=1):
    expected = expected_of(NAME)[1]
    out = NVFP4MoE.from_pretrained(folder, layer)(tensor(expected["x"]))
    assert_close(out, expected["out"], "float32")


NESTED = {"moe": {"num_local_experts": 4, "moe_k": 2, "routed_scaling_factor": 1.8}}
SPELLINGS = {
    "block_configs": {"block_configs": [{"num_experts_per_tok": None}, STORED]},
    "nested": {"block_configs": [None, {"attention": {"n_group": 7}, "ffn": NESTED}]},
    "per_layer_config": {"per_layer_config": {"01": STORED}},
    "per_layer": {f"{key}_per_layer": [MODEL[key], STORED[key]] for key in STORED},
    "by number": {f"{key}_per_layer": {"1": STORED[key]} for key in STORED},
    "lists": {key: [MODEL[key], STORED[key]] for key in STORED},
    "no clamp": {"swiglu_limit": 0.1, "per_layer_config": {"1": STORED | {"swiglu_limit": None}}},
    "the router alone": {"per_layer_config": {"1": STORED | {"n_routed_experts": None}}},
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_layer_takes_its_own_settings(folder, capsys, spelling):
    edit(folder / "config.json", **SPELLINGS[spelling])
    assert_is_stored(folder)
    assert main(["inspect", "--json", str(folder)]) == 0
    blocks = json.loads(capsys.readouterr().out)["blocks"]
    found = [(b["layers"], b["config"]["num_experts"], b["config"]["top_k"]) for b in blocks]
    assert found == [([0], 8, 5), ([1], 4, 2)]


def test_inspect_describes_each_kind_of_layer(folder, capsys):
    edit(folder / "config.json", swiglu_limits=[0, 3], **SPELLINGS["per_layer"])
    assert main(["inspect", str(folder)]) == 0
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("experts")]
    assert lines == [
        "experts:  in 0, 8 routed and 1 shared, H = 96, I = 32, silu",
        "experts:  in 1, 4 routed and 1 shared, H = 96, I = 32, clamped_swiglu with a limit of 3",
    ]


def test_a_draft_layer_takes_its_own_settings(folder):
    with altered(folder) as tensors:
        rename(tensors, r"model\.layers\.1", "mtp.layers.1")
    own = {"block_configs": [{"moe_k": 1}, {"moe_k": 3}], "mtp_block_configs": [{}, STORED]}
    edit(folder / "config.json", **own)
    assert_is_stored(folder, 3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"block_configs": [{}, STORED], "num_experts_per_tok_per_layer": [5, 3]},
            r"both block_configs\[1\].num_experts_per_tok = 2 and num_experts_per_tok_per_layer",
        ),
        ({"block_configs": [{}, STORED | {"moe_gate_act": "softmax"}]}, r"\[1\].moe_gate_act"),
        ({"block_configs": [{}, 3]}, r"block_configs\[1\] of config.json must be a JSON object"),
        ({"per_layer_config": {"last": STORED}}, "'last' in per_layer_config, not a layer's"),
        ({"swiglu_limits": [0, 3], "swiglu_limits_shared": [0, 5]}, "swiglu_limit_shared = 5"),
        ({"swiglu_limits": [0, 3], "swiglu_limits_shared": [0, None]}, "swiglu_limit_shared = 0"),
        ({"num_experts_per_tok": [5, 9]}, r"9 of 8 experts \(layer 1 takes num_experts_per_tok"),
    ],
)
def test_a_refusal_names_the_place(folder, changes, message):
    edit(folder / "config.json", **changes)
    with pytest.raises(CheckpointError, match=message):
        NVFP4MoE.from_pretrained(folder, 1)


@pytest.mark.parametrize("layer", [1, 2])
def test_a_list_that_may_count_only_the_moe_layers(folder, layer):
    with altered(folder) as tensors:
        rename(tensors, r"layers\.1", "layers.2")
        rename(tensors, r"layers\.0", "layers.1")
    edit(folder / "config.json", num_hidden_layers=3, num_experts_per_tok_per_layer=[5, 2])
    with pytest.raises(CheckpointError, match="lists 2 layers in num_experts_per_tok_per_layer"):
        NVFP4MoE.from_pretrained(folder, layer)


def test_a_short_list_that_counts_a_dense_layer(folder):
    with altered(folder) as tensors:
        rename(tensors, r"layers\.1", "layers.2")
        rename(tensors, r"layers\.0", "layers.1")
    lists = {"num_experts_per_tok_per_layer": [0, 5, 2]}
    edit(folder / "config.json", num_hidden_layers=9, per_layer_config={"2": STORED}, **lists)
    assert_is_stored(folder, 2)
