"""Multipliers that a converter stored under the names of divisors, and the reverse."""

import numpy as np
import pytest
from files import altered, copy_of, expected_of
from tensors import assert_close, tensor

from paddle_moe_ops.checkpoint import CheckpointError
from paddle_moe_ops.cli import main
from paddle_moe_ops.nn import NVFP4MoE

pytestmark = pytest.mark.usefixtures("cpu")


def changed(name, parent, ending, change):
    with altered(folder := copy_of(name, parent)) as tensors:
        tensors |= {n: np.asarray(change(t)) for n, t in tensors.items() if n.endswith(ending)}
    return folder


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("qwen3_moe_ct", "weight_global_scale"),
        ("qwen3_moe_ct", "experts.5.down_proj.weight_global_scale"),
        ("glm4_moe_modelopt", "weight_scale_2"),
        ("glm4_moe_modelopt", "shared_experts.up_proj.weight_scale_2"),
        ("gpt_oss_modelopt", "down_proj_weight_scale_2"),
        ("nemotron_h_modelopt_latent", "fc1_latent_proj.weight_scale_2"),
        ("nemotron_h_modelopt_fp8", "shared_experts.up_proj.weight_scale"),
    ],
)
def test_those_of_weights_are_refused(tmp_path, capsys, name, ending):
    folder = changed(name, tmp_path, ending, np.reciprocal)
    with pytest.raises(CheckpointError, match=f"{ending} gives weights of up to .* inverted"):
        NVFP4MoE.from_pretrained(folder, expected_of(name)[0])
    assert main(["inspect", str(folder)]) == 1
    assert f"{ending} gives weights" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("qwen3_moe_ct", "input_global_scale"),
        ("glm4_moe_modelopt", "input_scale"),
        ("gpt_oss_modelopt", "input_scale"),
    ],
)
def test_those_of_activations_are_refused_for_w4a4_alone(tmp_path, capsys, name, ending):
    folder, (layer, expected) = changed(name, tmp_path, ending, np.reciprocal), expected_of(name)
    with pytest.raises(CheckpointError, match=f"{ending} gives activations of up to .* inverted"):
        NVFP4MoE.from_pretrained(folder, layer, precision="w4a4")
    out = NVFP4MoE.from_pretrained(folder, layer)(tensor(expected["x"]))
    assert_close(out, expected["out"], "float32")
    assert main(["inspect", str(folder)]) == 0
    assert f"{ending} gives activations" in capsys.readouterr().out


@pytest.mark.parametrize("ending", ["experts.3.w3.input_scale", "w2.input_scale"])
def test_one_huge_activation_scale_or_those_of_down_may_be_true(tmp_path, ending):
    folder = changed("mixtral_modelopt", tmp_path, ending, lambda _: np.float32(300))
    state = NVFP4MoE.from_pretrained(folder, 0, precision="w4a4").state_dict()
    projection = "down" if "w2" in ending else "up"
    assert state[f"experts.{projection}_proj.input_scale"].numpy()[3] == 300


@pytest.mark.parametrize("factor", [2.0**14, 2.0**-30])
def test_large_and_small_weights_load(tmp_path, factor):
    folder = changed("mixtral_modelopt", tmp_path, "w2.weight_scale_2", lambda old: old * factor)
    layer, expected = expected_of("mixtral_modelopt")
    out = NVFP4MoE.from_pretrained(folder, layer)(tensor(expected["x"]))
    assert_close(out / factor, expected["out"], "float32")
