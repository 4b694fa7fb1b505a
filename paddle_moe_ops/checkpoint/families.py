"""The model families, and what config.json says of their MoE blocks."""

from dataclasses import dataclass
from typing import Any, TypeVar

from paddle_moe_ops.checkpoint.errors import CheckpointError

T = TypeVar("T", int, float, bool, str)


@dataclass(frozen=True)
class MoEConfig:
    """The arguments of `NVFP4MoE`."""

    hidden_size: int
    intermediate_size: int
    num_experts: int
    top_k: int
    num_shared_experts: int
    activation: str
    scoring: str
    correction_bias: bool
    n_group: int
    topk_group: int
    renormalize: bool
    routed_scaling_factor: float


@dataclass(frozen=True)
class Family:
    """How a family routes, and names its tensors within a block."""

    scoring: str
    topk_method: str
    defaults: dict[str, Any]  # the config keys that it heeds, as transformers fills them in
    block: str = "model.layers.{}.mlp"
    router: str = "gate.weight"
    correction_bias: str | None = None
    shared_experts: str = "shared_experts"


FAMILIES = {
    "qwen3_moe": Family("softmax", "greedy", {"norm_topk_prob": False}),
    "deepseek_v3": Family(
        "sigmoid",
        "noaux_tc",
        {
            "norm_topk_prob": True,
            "n_group": 8,
            "topk_group": 4,
            "routed_scaling_factor": 2.5,
            "n_shared_experts": 1,
        },
        correction_bias="gate.e_score_correction_bias",
    ),
}


def _required(config: dict[str, Any], kind: type[T], *spellings: str) -> T:
    key = next((key for key in spellings if config.get(key) is not None), None)
    if key is None:
        raise CheckpointError(f"config.json has no {' or '.join(spellings)}")
    value = config[key]
    # JSON has one kind of number, so 2 and 2.0 are alike. True is not 1.
    is_number = type(value) in (int, float) and 0 <= value < 2**31
    if not (type(value) is kind if kind in (bool, str) else is_number and kind(value) == value):
        raise CheckpointError(
            f"config.json has {key} = {value!r}, which is no valid {kind.__name__}"
        )
    return kind(value)


def family_of(config: dict[str, Any]) -> Family:
    model_type = _required(config, str, "model_type")
    if family := FAMILIES.get(model_type.lower()):
        return family
    raise CheckpointError(
        f"model_type {model_type!r} is not supported; these are: {', '.join(FAMILIES)}"
    )


def moe_config(config: dict[str, Any], family: Family) -> MoEConfig:
    config = {"hidden_act": "silu", **family.defaults, **config}
    for key, only in (("scoring_func", family.scoring), ("topk_method", family.topk_method)):
        if str(config.get(key) or only).lower() != only:
            raise CheckpointError(
                f"config.json has {key} = {config[key]!r}, but this model_type has {only!r}"
            )

    def heeded(key: str, otherwise: T) -> T:
        if key not in family.defaults or config[key] is None:
            return otherwise
        return _required(config, type(otherwise), key)

    return MoEConfig(
        hidden_size=_required(config, int, "hidden_size"),
        intermediate_size=_required(config, int, "moe_intermediate_size"),
        num_experts=_required(config, int, "num_experts", "n_routed_experts", "num_local_experts"),
        top_k=_required(config, int, "num_experts_per_tok"),
        num_shared_experts=heeded("n_shared_experts", 0),
        activation=_required(config, str, "hidden_act").lower(),
        scoring=family.scoring,
        correction_bias=family.correction_bias is not None,
        n_group=heeded("n_group", 1),
        topk_group=heeded("topk_group", 1),
        renormalize=heeded("norm_topk_prob", False),
        routed_scaling_factor=heeded("routed_scaling_factor", 1.0),
    )
