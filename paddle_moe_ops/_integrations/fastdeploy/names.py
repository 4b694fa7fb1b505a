"""Which layer of a FastDeploy model holds which modules of a checkpoint.

A layer is named as in a Hugging Face checkpoint: `model.layers.3.self_attn.qkv_proj`.
"""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from paddle_moe_ops._integrations.fastdeploy.settings import setting

# The linear layers that FastDeploy uses only through their method, and the modules merged in each.
_LINEAR = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "qkv_a_proj_with_mqa": ("q_a_proj", "kv_a_proj_with_mqa"),
    "up_gate_proj": ("gate_proj", "up_proj"),
    "q_b_proj": (),
    "o_proj": (),
    "down_proj": (),
}
_MLP = ("gate_proj", "up_proj", "up_gate_proj", "down_proj")
_LAYER_OF = {module: layer for layer, merged in _LINEAR.items() for module in (layer, *merged)}
_ROOT = re.compile(r"^(language_model\.)?(model|ernie|deepseek_v3|qwen2)\.(language_model\.)?")
_EXPERT = re.compile(r"(?<=\.experts)\.((\d+|\{\})\..*|down_proj$)")  # the latter is a stack
_NUMBER = re.compile(r"(?<=^model\.layers\.)\d+")


def is_moe(layer: Any) -> bool:
    return hasattr(layer, "moe_intermediate_size")


def layer_of(module: str) -> str | None:
    """The layer that loads a checkpoint's `module`, or None if that layer cannot run NVFP4."""
    parent, _, last = _ROOT.sub("model.", module).rpartition(".")
    if last not in _LAYER_OF:
        return None
    name = f"{parent}.{_LAYER_OF[last]}"
    return _EXPERT.sub("", name)


def name_of(layer: Any) -> str:
    """The layer's name in the checkpoint. Empty if it has neither a prefix nor a key map."""
    if is_moe(layer):
        key = getattr(layer, "weight_key_map", {}).get("down_proj_expert_weight_key", "")
        name = _EXPERT.sub("", key)
    else:
        name = getattr(layer, "prefix", "")
    # A draft model numbers its layers from 0, but the checkpoint has them after the main model's.
    first = setting(layer, "model_config.start_layer_index") or 0
    return _NUMBER.sub(lambda number: str(int(number[0]) + first), _ROOT.sub("model.", name))


def number_of(layer: Any) -> int:
    """That of an MoE layer, as `NVFP4MoE.from_pretrained` counts."""
    if number := _NUMBER.search(name := name_of(layer)):
        return int(number[0])
    drafts = setting(layer, "model_config.start_layer_index") if "mtp" in name else 0
    return int(getattr(layer, "layer_idx", 0) + (drafts or 0))


def is_for_images(layer: Any) -> bool:
    return getattr(layer, "moe_tag", "") == "Image"


def title_of(layer: Any) -> str:
    """For messages."""
    return name_of(layer) or type(layer).__name__


def is_excluded(layer: Any, patterns: Iterable[str]) -> bool:
    """Whether a name, a shell wildcard or a `re:` pattern covers any module of the layer."""
    name = name_of(layer)
    parent, _, last = name.rpartition(".")
    inside: Iterable[str] = _LINEAR.get(last, ())
    if last == "experts":
        # Other ranks' experts too: all the ranks must choose one method.
        numbers = range(getattr(layer, "num_experts", 1))
        inside = (f"experts.{number}.{module}" for number in numbers for module in _MLP)
    modules = [name, *(f"{parent}.{module}" for module in inside)]
    return any(_matches(module, pattern) for pattern in patterns for module in modules)


def _matches(module: str, pattern: str) -> bool:
    if pattern.startswith("re:"):
        return re.match(pattern.removeprefix("re:"), module) is not None
    pattern = _ROOT.sub("model.", pattern)
    return fnmatchcase(module, pattern) or fnmatchcase(module, f"{pattern}.*")
