"""The model families: what each one's MoE block computes, and its own names for the tensors."""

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


class Stacks(NamedTuple):
    """The family's own way to store all the experts in two tensors. Any other is read too."""

    gate_up: str = "experts.gate_up_proj"
    down: str = "experts.down_proj"
    transposed: bool = False  # [E, K, N]. ModelOpt leaves these stacked, and splits the others
    interleaved: bool = False  # wherever gate and up are fused, their rows alternate


class Shared(NamedTuple):
    """The MLP that every token visits."""

    module: str
    size_key: str  # of config.json: a number of experts if it ends in "experts", else a width
    gate: str | None = None  # [1, H]: the MLP's output is multiplied by sigmoid(x . gate)


@dataclass(frozen=True)
class Family:
    scoring: str
    defaults: dict[str, Any] = field(default_factory=dict)  # of the optional keys that it reads
    assumed: dict[str, Any] = field(default_factory=dict)  # keys that may have no other value
    keys: dict[str, str] = field(default_factory=dict)  # its own spelling, for any usual key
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
    groups_by_best: bool = False  # a group's rank is its best score, not the sum of its best two
    input_norm: str | None = None  # [H]: the block takes the RMS norm of its input, with this gain
    router_scale: str | None = None  # [H]: the gain for the router instead, times sqrt(H)
    expert_scales: str | None = None  # [E]: a factor for each expert's routing weight
    image_experts: bool = False  # image tokens have a router and routed experts of their own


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
_MIXTRAL = Family("softmax", projections={"gate": "w1", "up": "w3", "down": "w2"})

_MINIMAX = replace(
    _MIXTRAL,
    scoring="sigmoid",
    correction_bias="e_score_correction_bias",
    bias_switch="use_routing_bias",
)
_ERNIE = Family(
    "softmax",
    {"moe_num_shared_experts": 2},
    correction_bias="moe_statics.e_score_correction_bias",
    bias_switch="moe_use_aux_free",
    shared=Shared("shared_experts", "moe_num_shared_experts"),
)

# Other names of the families below.
ALIASES = {
    "ernie4_5_moe_vl": "ernie4_5_vl_moe",
    "minimax_m3_vl": "minimax_m3",
    "nemotron_h_omni": "nemotron_h",
    "nemotron_h_puzzle": "nemotron_h",
}
# By the model_type of the language model.
FAMILIES = {
    "qwen2_moe": Family("softmax", {"norm_topk_prob": False}, shared=_QWEN_SHARED),
    "qwen3_moe": Family("softmax", {"norm_topk_prob": False}),
    "qwen3_5_moe": Family("softmax", shared=_QWEN_SHARED),
    "qwen3_next": Family("softmax", {"norm_topk_prob": True}, shared=_QWEN_SHARED),
    "qwen3_vl_moe": Family("softmax"),
    "olmoe": Family("softmax", {"norm_topk_prob": False}),
    "deepseek_v2": Family(
        "softmax",
        {
            "topk_method": "greedy",
            "n_group": None,
            "topk_group": None,
            "routed_scaling_factor": 1.0,
            "n_shared_experts": 2,
        },
        renormalize=False,
        groups_by_best=True,
        shared=Shared("shared_experts", "n_shared_experts"),
    ),
    "deepseek_v3": _grouped(8, 4, 2.5),
    "deepseek_v32": _grouped(8, 4, 2.5),
    "deepseek_v4": Family(
        "sqrtsoftplus",
        {"routed_scaling_factor": 1.5, "n_shared_experts": 1, "swiglu_limit": 10.0},
        {"topk_method": "noaux_tc"},
        correction_bias="gate.bias",
        hash_table="gate.tid2eid",
        projections=_MIXTRAL.projections,
        shared=Shared("shared_experts", "n_shared_experts"),
    ),
    "kimi_k2": _grouped(8, 4, 2.5),
    "glm4_moe": _grouped(1, 1, 1.0),
    "glm4_moe_lite": _grouped(1, 1, 1.8),
    "glm_moe_dsa": _grouped(1, 1, 2.5),
    "mistral4": replace(_grouped(1, 1, 1.0), scoring="softmax", assumed={}, correction_bias=None),
    "ernie4_5_moe": _ERNIE,
    "ernie4_5_vl_moe": replace(_ERNIE, image_experts=True),
    "mixtral": _MIXTRAL,
    "minimax_m2": _MINIMAX,
    "minimax_m3": replace(
        _MINIMAX,
        defaults={"routed_scaling_factor": 2.0},
        activation="swigluoai",
        shared=Shared("shared_experts", "shared_intermediate_size"),
    ),
    "granitemoe": Family(
        "softmax",
        router="router.layer.weight",
        stacks=Stacks("input_linear.weight", "output_linear.weight"),
    ),
    "nemotron_h": replace(
        _grouped(1, 1, 1.0),
        defaults=_grouped(1, 1, 1.0).defaults | {"moe_latent_size": None},
        projections={"up": "up_proj", "down": "down_proj"},
        stacks=Stacks("experts.up_proj"),
        activation="relu2",
        shared=Shared("shared_experts", "moe_shared_expert_intermediate_size"),
    ),
    "gemma4": Family(
        "softmax",
        {"hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6},
        router="router.proj.weight",
        input_norm="pre_feedforward_layernorm_2.weight",
        router_scale="router.scale",
        expert_scales="router.per_expert_scale",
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
        router="router.weight",
        renormalize=False,
        weighs_input=True,
        stacks=Stacks(transposed=True),
        shared=Shared("shared_expert", "intermediate_size"),
    ),
}
