"""Tiny random PaddleFormers models, built from configs."""

import importlib
import importlib.util
import sys
from types import ModuleType

import numpy as np
import paddle
import pytest
from tensors import DATA, floats, tensor

MODELS = DATA / "models"
NEEDS_PADDLEFORMERS = [
    pytest.mark.skipif(not importlib.util.find_spec("paddleformers"), reason="needs paddleformers"),
    pytest.mark.skipif(paddle.__version__ < "3", reason="paddleformers needs Paddle 3"),
    pytest.mark.usefixtures("paddleformers_home", "cpu"),
]
_COMMON = {
    "vocab_size": 32,
    "hidden_size": 64,
    "intermediate_size": 32,
    "moe_intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 64,
    "_attn_implementation": "eager",
    "fuse_rms_norm": False,
}
_QWEN = {"num_experts": 4, "mlp_only_layers": [0], "norm_topk_prob": True}
_GROUPED = {
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "n_group": 2,
    "topk_group": 1,
    "routed_scaling_factor": 2.5,
    "first_k_dense_replace": 1,
    "norm_topk_prob": True,
}
_LATENT = {
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 16,
    "rope_scaling": {"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32},
}
# The classes' common prefix, the model's suffix and the config. Where it can, layer 0 is dense.
FAMILIES = {
    "qwen2_moe": ("Qwen2Moe", "Deprecated", {**_QWEN, "shared_expert_intermediate_size": 32}),
    "qwen3_moe": ("Qwen3Moe", "Deprecated", _QWEN),
    "deepseek_v3": ("DeepseekV3", "", {**_GROUPED, **_LATENT}),
    "glm4_moe": ("Glm4Moe", "Deprecated", _GROUPED),
    "ernie4_5_moe": ("Ernie4_5_Moe", "", {"moe_num_experts": 4, "num_nextn_predict_layers": 0}),
    "gpt_oss": ("GptOss", "", {"num_local_experts": 4, "head_dim": 16}),
}


def _do_without_paddlefleet():
    """The modules of these models import PaddleFleet, a training library that only their other
    classes use, and that pip does not bring along. Two names of it let them load."""
    names = {
        "paddleformers.transformers.gpt_provider": {
            "GPTModelProvider": type("GPTModelProvider", (), {"transform_rules": {}})
        },
        "paddlefleet_ops": {"is_deep_ep_available": lambda: False},
    }
    for name, contents in names.items():
        vars(sys.modules.setdefault(name, ModuleType(name))).update(contents)


def load(name):
    """Import a module of PaddleFormers."""
    if importlib.util.find_spec("paddlefleet") is None:
        _do_without_paddlefleet()
    return importlib.import_module(f"paddleformers.{name}")


def config(family, **changes):
    prefix, _, settings = FAMILIES[family]
    kind = getattr(load(f"transformers.{family}.configuration"), f"{prefix}Config")
    return kind(**{**_COMMON, **settings, **changes})


def model_class(family):
    prefix, suffix, _ = FAMILIES[family]
    return getattr(load(f"transformers.{family}.modeling"), f"{prefix}ForCausalLM{suffix}")


def build(family, seed=0, **changes):
    """With weights large enough for the experts to decide the logits."""
    model = model_class(family)(config(family, **changes))
    rng = np.random.default_rng(seed)
    for name, value in model.state_dict().items():
        if value.ndim > 1 or "correction_bias" in name:
            gain = rng.uniform(0.1, 0.3, (*value.shape[:-2], 1, 1)[-value.ndim :])
            value.set_value(tensor(gain * rng.normal(size=value.shape), "float32"))
    model.eval()
    return model


def logits(model, tokens=None):
    tokens = np.random.default_rng(0).integers(0, 32, (2, 7)) if tokens is None else tokens
    with paddle.no_grad():
        return floats(model(input_ids=tensor(tokens), return_dict=True).logits)
