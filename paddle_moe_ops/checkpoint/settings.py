"""Refusing a config.json that describes other arithmetic than the block would do.

Converters and fine-tunes carry keys from one family to another, and engines differ in which of
them they read. Such a key must agree with the block. Sizes are not listed here: the tensors'
shapes check those, and a pruned model often keeps a stale one under another name.
"""

import json
from collections.abc import Sequence
from typing import Any

from paddle_moe_ops.checkpoint.by_layer import TOP_K
from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.checkpoint.families import ACTIVATIONS, Family
from paddle_moe_ops.checkpoint.moe_config import MoEConfig

# Each line has the spellings of one setting.
_SPELLINGS = f"""
    hidden_act
    hidden_activation mlp_hidden_act activation_function
    swiglu_limit swiglu_limit_shared
    swiglu_alpha
    swiglu_beta
    scoring_func score_func score_function moe_gate_act
    scoring_func moe_router_activation moe_router_activation_func expert_selection_fn
    router_logit_softcapping moe_router_logit_softcapping
    use_routing_bias moe_use_aux_free use_expert_bias use_moe_router_bias
    {" ".join(TOP_K)}
    topk_method
    n_group num_expert_group
    topk_group
    use_grouped_topk
    norm_topk_prob moe_renormalize moe_norm_gate_logits route_norm
    moe_norm_min
    routed_scaling_factor moe_routed_scaling_factor route_scale
    routed_scaling_factor router_scaling_factor moe_router_scaling_factor
    moe_apply_router_weight_on_input
    shared_expert_combination_strategy
    n_shared_experts num_shared_experts
"""
MEANINGS = {key: keys[0] for keys in map(str.split, _SPELLINGS.splitlines()) for key in keys}


def require_agreement(
    config: dict[str, Any], model_type: str, family: Family, moe: MoEConfig
) -> None:
    """`config` is one layer's, and has its keys in lower case."""
    agreeing = _agreeing_values(family, moe)
    # To keep all groups is to have none. And topk_method, where it is read, may turn them off.
    keeps_all = (
        config.get("topk_group") == config.get("n_group") or "topk_method" in family.defaults
    )
    if moe.topk_group == moe.n_group and keeps_all:
        for key in ("n_group", "topk_group"):
            agreeing[key] += (config.get(key),)
    for key, given in config.items():
        plain = given.lower() if isinstance(given, str) else given
        if (values := agreeing.get(key)) and given is not None and plain not in values:
            raise CheckpointError(
                f"config.json has {key} = {given!r:.60}, but for this {model_type} model only "
                f"{json.dumps(values[0])} is supported. If the model was not trained with that "
                "setting, remove it"
            )


def _agreeing_values(family: Family, c: MoEConfig) -> dict[str, tuple[Any, ...]]:
    """For each key, the values that describe this block. If there are none, any value does."""
    is_oai = c.activation == "swigluoai"
    unclamped = "silu" if c.limit else c.activation
    activations = [name for name, ours in ACTIVATIONS.items() if ours == unclamped]
    activations += [c.activation] + ["swiglu"] * (c.gated and unclamped == "silu")
    methods = ["greedy"] + ["noaux_tc"] * c.correction_bias
    by_meaning: dict[str, Sequence[Any]] = {
        # Where the family fixes its activation, config classes still write out their default.
        "hidden_act": activations + ["silu"] * bool(family.activation),
        "hidden_activation": activations,
        "swiglu_limit": [c.limit or 0],
        "swiglu_alpha": [1.702 if is_oai else 1],
        "swiglu_beta": [1 if is_oai else 0],
        "scoring_func": [c.scoring],
        "router_logit_softcapping": [0],
        "use_routing_bias": [c.correction_bias],
        "num_experts_per_tok": [c.top_k],
        "topk_method": methods + ["group_limited_greedy"] * family.groups_by_best,
        "n_group": [c.n_group],
        "topk_group": [c.topk_group],
        "use_grouped_topk": [True] if c.topk_group < c.n_group else [],
        "norm_topk_prob": [c.renormalize],
        "moe_norm_min": [1e-12],
        "routed_scaling_factor": [c.routed_scaling_factor],
        "moe_apply_router_weight_on_input": [c.weigh_inputs],
        "shared_expert_combination_strategy": ["sum"],
        # Families count a wide shared MLP as one expert or as several.
        "n_shared_experts": [c.num_shared_experts, min(c.num_shared_experts, 1)],
    }
    agreeing = {key: tuple(by_meaning[meaning]) for key, meaning in MEANINGS.items()}
    return agreeing | {key: (value,) for key, value in family.assumed.items()}
