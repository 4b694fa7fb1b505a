"""Refusing a config.json that describes other arithmetic than the block would do.

Converters and fine-tunes carry keys from one family to another, and engines differ in which of
them they read. Such a key must agree with the block. Sizes are not listed here: the tensors'
shapes check those, and a pruned model often keeps a stale one under another name.
"""

import json
from collections.abc import Iterator
from typing import Any

from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.checkpoint.families import ACTIVATIONS, Family
from paddle_moe_ops.checkpoint.moe_config import MoEConfig

# Each holds, for every layer, an object with the settings in which that layer differs.
_OVERRIDES = ("block_configs", "per_layer_config")


def require_agreement(
    config: dict[str, Any], model_type: str, family: Family, moe: MoEConfig
) -> None:
    """`config` has its keys in lower case."""
    agreeing = _agreeing_values(family, moe)
    if moe.topk_group == moe.n_group and config.get("topk_group") == config.get("n_group"):
        for key in ("n_group", "topk_group"):  # to keep all groups is to have none
            agreeing[key] += (config.get(key),)
    for place, key, given in _settings(config):
        values = agreeing.get(key.removesuffix("_per_layer"), ())
        for item in given if isinstance(given, list) else [given]:
            plain = item.lower() if isinstance(item, str) else item
            if values and item is not None and plain not in values:
                cure = (
                    "Settings that differ by layer cannot be read"
                    if place or isinstance(given, list)
                    else "If the model was not trained with that setting, remove it"
                )
                raise CheckpointError(
                    f"config.json has {place}{key} = {given!r:.60}, but for this {model_type} "
                    f"model only {json.dumps(values[0])} is supported. {cure}"
                )


def _settings(config: dict[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """The path to each key, the key and its value: the model's, then those of single layers."""
    yield from (("", key, value) for key, value in config.items())
    nested = [(key, config.get(key)) for key in _OVERRIDES]
    for path, value in nested:  # which grows
        if isinstance(value, list):
            nested += [(f"{path}.{index}", item) for index, item in enumerate(value)]
        elif isinstance(value, dict):
            yield from ((f"{path}.", key.lower(), item) for key, item in value.items())
            nested += [(f"{path}.{key}", item) for key, item in value.items()]


def _agreeing_values(family: Family, c: MoEConfig) -> dict[str, tuple[Any, ...]]:
    """For each key, the values that describe this block. If there are none, any value does."""
    is_oai = c.activation == "swigluoai"
    unclamped = "silu" if c.limit else c.activation
    activations = [name for name, ours in ACTIVATIONS.items() if ours == unclamped]
    activations += [c.activation] + ["swiglu"] * (c.gated and unclamped == "silu")
    by_meaning: dict[str, list[Any]] = {
        # Where the family fixes its activation, config classes still write out their default.
        "hidden_act": activations + ["silu"] * bool(family.activation),
        "hidden_activation mlp_hidden_act activation_function": activations,
        "swiglu_limit swiglu_limits swiglu_limits_shared": [c.limit or 0],
        "swiglu_alpha": [1.702 if is_oai else 1],
        "swiglu_beta": [1 if is_oai else 0],
        "scoring_func score_func score_function moe_gate_act": [c.scoring],
        "moe_router_activation moe_router_activation_func expert_selection_fn": [c.scoring],
        "router_logit_softcapping moe_router_logit_softcapping": [0],
        "moe_use_aux_free use_routing_bias use_expert_bias use_moe_router_bias": [
            c.correction_bias
        ],
        "num_experts_per_tok num_experts_per_token experts_per_token": [c.top_k],
        "moe_k moe_topk moe_top_k top_k_experts": [c.top_k],
        "topk_method": ["greedy"] + ["noaux_tc"] * c.correction_bias,
        "n_group num_expert_group": [c.n_group],
        "topk_group": [c.topk_group],
        "use_grouped_topk": [True] if c.topk_group < c.n_group else [],
        "norm_topk_prob moe_renormalize moe_norm_gate_logits route_norm": [c.renormalize],
        "moe_norm_min": [1e-12],
        "routed_scaling_factor moe_routed_scaling_factor route_scale": [c.routed_scaling_factor],
        "router_scaling_factor moe_router_scaling_factor": [c.routed_scaling_factor],
        "moe_apply_router_weight_on_input": [c.weigh_inputs],
        "shared_expert_combination_strategy": ["sum"],
        # Families count a wide shared MLP as one expert or as several.
        "n_shared_experts num_shared_experts": [c.num_shared_experts, min(c.num_shared_experts, 1)],
    }
    agreeing = {key: tuple(values) for keys, values in by_meaning.items() for key in keys.split()}
    return agreeing | {key: (value,) for key, value in family.assumed.items()}
