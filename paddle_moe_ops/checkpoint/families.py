"""The model families: how each routes, and names the tensors of an MoE block."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

Role = Literal["gate", "up", "down"]
PROJECTIONS: dict[Role, str] = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
# From transformers' names to those of `pack_experts`.
ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "relu2",
}

# What stands before a layer's number, alone or inside a multimodal model.
LAYER_PREFIXES = (
    "model.layers",
    "model.language_model.layers",
    "language_model.model.layers",
    "backbone.layers",
)


class Stacks(NamedTuple):
    """The two tensors of a file that stores all the experts together.

    The layout is listed for each family, since shapes cannot tell it: gpt-oss has H = I.
    """

    gate_up: str = "experts.gate_up_proj"
    down: str = "experts.down_proj"
    transposed: bool = False  # [E, K, N]. ModelOpt leaves these stacked, and splits the others
    interleaved: bool = False  # gate and up alternate; otherwise gate is the first half


class Shared(NamedTuple):
    """The MLP that every token visits."""

    module: str
    size_key: str  # of config.json: a width if it ends in "size", else a number of experts
    gate: str | None = None  # [1, H]: the MLP's output is multiplied by sigmoid(x . gate)


@dataclass(frozen=True)
class Family:
    scoring: str
    defaults: dict[str, Any] = field(default_factory=dict)  # of the optional keys that it reads
    assumed: dict[str, Any] = field(default_factory=dict)  # keys that may have no other value
    prefixes: tuple[str, ...] = LAYER_PREFIXES
    block: str = "mlp"
    router: str = "gate.weight"
    router_bias: str | None = None  # added to the logits
    correction_bias: str | None = None  # added to the scores, for the choice alone
    bias_switch: str | None = None  # the key of config.json that, if false, turns that bias off
    hash_table: str | None = None  # in the layers that choose experts by the token's id
    renormalize: bool = True  # unless `defaults` has norm_topk_prob, which then decides
    weighs_input: bool = False  # the routing weight multiplies an expert's input, not its output
    projections: dict[Role, str] = field(default_factory=PROJECTIONS.copy)
    stacks: Stacks = field(default_factory=Stacks)
    expert_biases: bool = False
    activation: str | None = None  # if set, config.json's hidden_act does not choose it
    shared: Shared | None = None


def _grouped(n_group: int, topk_group: int, routed_scaling_factor: float) -> Family:
    """DeepSeek-V3's block, which other families took with other defaults."""
    return Family(
        "sigmoid",
        {
            "norm_topk_prob": True,
            "n_group": n_group,
            "topk_group": topk_group,
            "routed_scaling_factor": routed_scaling_factor,
            "n_shared_experts": 1,
        },
        {"topk_method": "noaux_tc"},
        correction_bias="gate.e_score_correction_bias",
        shared=Shared("shared_experts", "n_shared_experts"),
    )


_QWEN_SHARED = Shared(
    "shared_expert", "shared_expert_intermediate_size", gate="shared_expert_gate.weight"
)
_MIXTRAL = Family(
    "softmax", block="block_sparse_moe", projections={"gate": "w1", "up": "w3", "down": "w2"}
)

# By the model_type of the language model.
FAMILIES = {
    "qwen2_moe": Family("softmax", {"norm_topk_prob": False}, shared=_QWEN_SHARED),
    "qwen3_moe": Family("softmax", {"norm_topk_prob": False}),
    "qwen3_5_moe": Family("softmax", shared=_QWEN_SHARED),
    "deepseek_v3": _grouped(8, 4, 2.5),
    "deepseek_v32": _grouped(8, 4, 2.5),
    "deepseek_v4": Family(
        "sqrtsoftplus",
        {"routed_scaling_factor": 1.5, "n_shared_experts": 1, "swiglu_limit": 10.0},
        {"topk_method": "noaux_tc"},
        prefixes=("layers", *LAYER_PREFIXES),
        block="ffn",
        correction_bias="gate.bias",
        hash_table="gate.tid2eid",
        projections=_MIXTRAL.projections,
        shared=Shared("shared_experts", "n_shared_experts"),
    ),
    "kimi_k2": _grouped(8, 4, 2.5),
    "glm4_moe": _grouped(1, 1, 1.0),
    "glm_moe_dsa": _grouped(1, 1, 2.5),
    "ernie4_5_moe": Family(
        "softmax",
        {"moe_num_shared_experts": 2},
        correction_bias="moe_statics.e_score_correction_bias",
        bias_switch="moe_use_aux_free",
        shared=Shared("shared_experts", "moe_num_shared_experts"),
    ),
    "mixtral": _MIXTRAL,
    "minimax_m2": replace(
        _MIXTRAL,
        scoring="sigmoid",
        correction_bias="e_score_correction_bias",
        bias_switch="use_routing_bias",
    ),
    "granitemoe": Family(
        "softmax",
        block="block_sparse_moe",
        router="router.layer.weight",
        stacks=Stacks("input_linear.weight", "output_linear.weight"),
    ),
    "nemotron_h": replace(
        _grouped(1, 1, 1.0),
        defaults=_grouped(1, 1, 1.0).defaults | {"moe_latent_size": None},
        block="mixer",
        projections={"up": "up_proj", "down": "down_proj"},
        stacks=Stacks("experts.up_proj"),
        activation="relu2",
        shared=Shared("shared_experts", "moe_shared_expert_intermediate_size"),
    ),
    "gpt_oss": Family(
        "softmax",
        router="router.weight",
        router_bias="router.bias",
        stacks=Stacks(transposed=True, interleaved=True),
        expert_biases=True,
        activation="swigluoai",
    ),
    "llama4": Family(
        "sigmoid",
        block="feed_forward",
        router="router.weight",
        renormalize=False,
        weighs_input=True,
        stacks=Stacks(transposed=True),
        shared=Shared("shared_expert", "intermediate_size"),
    ),
}
