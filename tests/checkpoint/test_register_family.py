"""Families that are registered from outside."""

import json

import pytest
from files import altered, copy_of, edit, expected_of
from layouts import rename
from tensors import assert_close, tensor

from paddle_moe_ops.checkpoint import CheckpointError, register_family
from paddle_moe_ops.checkpoint.families import FAMILIES
from paddle_moe_ops.cli import main
from paddle_moe_ops.nn import NVFP4MoE

NAME = "glm4_moe_lite_modelopt"


@pytest.fixture
def folder(cpu, tmp_path):
    edit((folder := copy_of(NAME, tmp_path)) / "config.json", model_type="acme_moe")
    yield folder
    FAMILIES.pop("acme_moe", None)


def assert_loads(folder):
    expected = expected_of(NAME)[1]
    out = NVFP4MoE.from_pretrained(folder, 0)(tensor(expected["x"]))
    assert_close(out, expected["out"], "float32")


def test_a_family_like_another(folder):
    with pytest.raises(CheckpointError, match=r"'acme_moe' is not supported.*register_family"):
        NVFP4MoE.from_pretrained(folder, 0)
    for _ in range(2):
        register_family("acme_moe", like="deepseek_v3")
    assert_loads(folder)
    with pytest.raises(ValueError, match="registered already, with other traits"):
        register_family("acme_moe", like="mixtral")


def test_a_family_with_names_of_its_own(folder):
    names = {"mlp": "sparse", r"gate\.weight": "wg.weight", r"gate\.e_\w+": "expert_bias"}
    names |= {"gate_proj": "w1", "up_proj": "w2", "down_proj": "w3", "shared_experts": "common"}
    with altered(folder) as tensors:
        for old, new in names.items():
            rename(tensors, old, new)
    config = {"model_type": "Acme_MoE_text", "hidden_size": 96, "ff": 32, "n": 4, "k": 2}
    (folder / "config.json").write_text(json.dumps(config | {"common_dim": 32}))
    register_family(
        "acme_moe",
        scoring="sigmoid",
        block="sparse",
        router="wg.weight",
        correction_bias="expert_bias",
        projections={"gate": "w1", "up": "w2", "down": "w3"},
        shared=("common", "common_dim"),
        defaults={"routed_scaling_factor": 1.8},
        keys={"moe_intermediate_size": "ff", "num_experts": "n", "num_experts_per_tok": "k"},
    )
    assert_loads(folder)


def test_an_installed_package_registers_its_family_when_it_is_needed(folder, tmp_path, monkeypatch):
    (tmp_path / "acme_families.py").write_text(
        "from paddle_moe_ops.checkpoint import register_family\n"
        "def register(): register_family('acme_moe', like='glm4_moe')"
    )
    (info := tmp_path / "acme-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1\n")
    points = "[paddle_moe_ops.families]\nacme_moe = acme_families:register\n"
    (info / "entry_points.txt").write_text(points)
    monkeypatch.syspath_prepend(tmp_path)
    assert main(["inspect", str(folder)]) == 0
    assert_loads(folder)


@pytest.mark.parametrize(
    ("traits", "error", "message"),
    [
        ({"like": "llama"}, ValueError, "like must be one of qwen2_moe"),
        ({"score": "sigmoid"}, TypeError, "no trait 'score'; it has: scoring"),
        ({"scoring": "tanh"}, ValueError, "scoring must be one of"),
        ({"renormalize": "no"}, TypeError, "renormalize must be bool"),
        ({"correction_bias": True}, TypeError, r"correction_bias must be str \| None"),
        ({"shared": "shared_experts"}, TypeError, r"shared must be \(module, size_key, gate\)"),
        ({"projections": {"gate": "w1"}}, ValueError, "must name up, down and perhaps gate"),
        ({"defaults": {"route_scale": 2}}, ValueError, "defaults may have .* 'route_scale'"),
    ],
)
def test_bad_traits_are_named(traits, error, message):
    with pytest.raises(error, match=message):
        register_family("acme_moe", **traits)
    assert "acme_moe" not in FAMILIES
