"""Keys of config.json that change a block's arithmetic, in families that do not read them."""

import json

import numpy as np
import pytest
import reference
from files import CHECKPOINTS, altered, copy_of, edit, expected_of
from tensors import assert_close, tensor

from paddle_moe_ops.checkpoint import Checkpoint, CheckpointError
from paddle_moe_ops.checkpoint.families import FAMILIES
from paddle_moe_ops.nn import NVFP4MoE

# For each key, two values that give different results.
RIVALS = {
    "swiglu_limit": (0.5, 0.25),
    "swiglu_limits": ([0.5, 0.5], [0.25, 0.25]),
    "swiglu_limits_shared": ([0.5, 0.5], [0.25, 0.25]),
    "swiglu_alpha": (1.0, 1.702),
    "swiglu_beta": (0.0, 1.0),
    "hidden_act": ("gelu", "gelu_pytorch_tanh"),
    "hidden_activation": ("silu", "gelu"),
    "mlp_hidden_act": ("relu2", "silu"),
    "scoring_func": ("softmax", "sigmoid"),
    "moe_gate_act": ("softmax", "sigmoid"),
    "moe_router_activation_func": ("softmax", "sigmoid"),
    "norm_topk_prob": (True, False),
    "moe_renormalize": (True, False),
    "moe_norm_gate_logits": (True, False),
    "moe_norm_min": (1e-12, 0.9),
    "topk_method": ("greedy", "group_limited_greedy"),
    "routed_scaling_factor": (1.0, 3.0),
    "moe_router_scaling_factor": (1.0, 3.0),
    "moe_use_aux_free": (True, False),
    "use_routing_bias": (True, False),
    "moe_router_logit_softcapping": (0.0, 2.0),
    "moe_apply_router_weight_on_input": (True, False),
    "num_experts_per_tok": (1, 2),
    "experts_per_token": (1, 2),
    "num_experts_per_tok_per_layer": ([1, 1], [2, 2]),
    "block_configs": ([{"num_experts_per_tok": 1}], [{"num_experts_per_tok": 2}]),
    "per_layer_config": ({"0": {"swiglu_limit": 0.5}}, {"0": {"swiglu_limit": 0.25}}),
    "n_group": (2, 4),
    "num_expert_group": (2, 4),
    "n_shared_experts": (0, 1),
}


@pytest.mark.parametrize("model_type", FAMILIES)
def test_no_setting_is_ignored(tmp_path, model_type):
    """Two values of a key give two different blocks, or a refusal that names the key."""
    (tmp_path / "model.safetensors").symlink_to(CHECKPOINTS / "mixtral_modelopt/model.safetensors")
    plain = {"model_type": model_type, "num_experts": 8, "num_experts_per_tok": 2}
    plain |= {"n_group": 1, "topk_group": 1, "hidden_size": 96, "intermediate_size": 32}
    plain |= {"shared_expert_intermediate_size": 32, "moe_shared_expert_intermediate_size": 32}

    plain |= {"moe_intermediate_size": 32, "shared_intermediate_size": 32, "vocab_size": 64}
    if model_type == "deepseek_v2":  # in which groups count only under this method
        plain |= {"n_group": 2, "topk_method": "group_limited_greedy"}

    def block(**changes):
        (tmp_path / "config.json").write_text(json.dumps(plain | changes))
        return Checkpoint(tmp_path).architecture.moe

    block()
    ignored = []
    for key, values in RIVALS.items():
        try:
            first, second = (block(**{key: value}) for value in values)
        except CheckpointError as error:
            assert key in str(error)
        else:
            ignored += [key] * (first == second)
    assert not ignored


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("mixtral_modelopt", {"swiglu_limit": 0, "swiglu_limits": [None, 0.0], "n_group": None}),
        ("mixtral_modelopt", {"norm_topk_prob": True, "routed_scaling_factor": 1, "n_group": 1}),
        ("mixtral_modelopt", {"use_grouped_topk": False, "n_shared_experts": 0, "top_k": 50}),
        ("mixtral_modelopt", {"n_group": 4, "topk_group": 4, "activation_function": "swiglu"}),
        ("mixtral_modelopt", {"n_group": -1, "topk_group": -1}),
        ("gpt_oss_modelopt", {"swiglu_limit": None, "experts_per_token": 3, "hidden_act": "silu"}),
        ("ernie4_5_moe_modelopt", {"moe_use_aux_free": True, "moe_gate_act": "softmax"}),
        ("glm4_moe_modelopt", {"use_grouped_topk": True, "num_expert_group": 4}),
        ("glm4_moe_modelopt", {"num_experts": 256, "n_routed_experts_per_layer": [0, 8]}),
        ("nemotron_h_modelopt", {"block_configs": [{"block_type": "mamba"}, {"moe_k": 3}]}),
    ],
)
def test_settings_that_change_nothing_load(cpu, tmp_path, name, changes):
    edit((folder := copy_of(name, tmp_path)) / "config.json", **changes)
    layer, expected = expected_of(name)
    out = NVFP4MoE.from_pretrained(folder, layer)(tensor(expected["x"]))
    assert_close(out, expected["out"], "float32")


@pytest.mark.parametrize(
    ("name", "key", "scoring"),
    [
        ("ernie4_5_moe_modelopt", "moe_use_aux_free", "softmax"),
        ("minimax_m2_modelopt", "use_routing_bias", "sigmoid"),
    ],
)
@pytest.mark.parametrize("zeros", [False, True], ids=["absent", "zeros"])
def test_a_correction_bias_that_is_turned_off(cpu, tmp_path, name, key, scoring, zeros):
    edit((folder := copy_of(name, tmp_path)) / "config.json", **{key: False})
    layer, expected = expected_of(name)
    with pytest.raises(CheckpointError, match=r"correction_bias, which config\.json does not"):
        NVFP4MoE.from_pretrained(folder, layer)
    with altered(folder) as tensors:
        bias = next(name for name in tensors if name.endswith("correction_bias"))
        blank = np.zeros_like(tensors.pop(bias))
        tensors |= {bias: blank} if zeros else {}
        router = next(t for name, t in tensors.items() if name.endswith(".gate.weight"))
    ids, _ = reference.route(expected["x"] @ router.astype("f").T, 3, scoring, 0, 1, 1)
    routed, _ = NVFP4MoE.from_pretrained(folder, layer).route(tensor(expected["x"]))
    np.testing.assert_array_equal(np.sort(routed.numpy()), np.sort(ids))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("nemotron_h_modelopt", {"swiglu_limit": 7}, "swiglu_limit = 7, but .* relu2"),
        ("mixtral_modelopt", {"swiglu_limit": 7, "hidden_act": "gelu"}, "= 7, but .* gelu"),
        ("mixtral_modelopt", {"swiglu_limit": "7"}, "swiglu_limit = '7', which is no valid float"),
        ("glm_moe_dsa_modelopt", {"routed_scaling_factor": None}, "routed_scaling_factor = null"),
        ("glm4_moe_modelopt", {"topk_group": None}, "topk_group = null"),
        ("gpt_oss_modelopt", {"swiglu_limit": 0}, "swiglu_limit = 0"),
        ("glm4_moe_modelopt", {"use_grouped_topk": False}, "use_grouped_topk = False"),
        (
            "mixtral_modelopt",
            {"norm_topk_prob": False},
            "norm_topk_prob = False, but for this mixtral model only true is supported",
        ),
    ],
)
def test_a_refusal_names_the_setting(tmp_path, name, changes, message):
    edit((folder := copy_of(name, tmp_path)) / "config.json", **changes)
    with pytest.raises(CheckpointError, match=message):
        Checkpoint(folder)
