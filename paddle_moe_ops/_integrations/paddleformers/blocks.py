"""The MoE blocks of a PaddleFormers model, and their experts' weights.

PaddleFormers' classes are recognized by name.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import paddle
from paddle.nn import Layer

from paddle_moe_ops._arrays import from_paddle
from paddle_moe_ops._integrations.paddleformers.overrides import ErnieBlock, override
from paddle_moe_ops._weights import float_weights as floats
from paddle_moe_ops.checkpoint.matrices import Stored

_ERNIE = "Ernie4_5_MoeSparseMoeBlock"
# With `fd_fallback` set, each of these routes and then calls `self.experts(x, ids, weights)`.
# The value is the class that its experts then have; without the flag they are a list of `MLP`.
_BLOCKS = {
    "Qwen2MoeSparseMoeBlock": "Qwen2MoeExperts",
    "Qwen3MoeSparseMoeBlock": "Qwen3MoeExperts",
    "DeepseekV3MoE": "DeepseekV3NaiveMoe",
    "Glm4MoeMoE": "GLm4MoeNaiveMoe",
    _ERNIE: None,  # which has no such flag
}
_MLPS = ("MLP", "Qwen2MoeMLP", "Qwen3MoeMLP", "Ernie4_5_MoeMLP")
_EXPERT_PARALLEL = "is expert-parallel, which is not supported"
_REFUSED = {
    "GptOssMLP": "has biased swigluoai experts, which are not supported",
    "ModularMoELayer": _EXPERT_PARALLEL,
    "DeepseekV3MoEFlexToken": _EXPERT_PARALLEL,
    "Glm4MoeFlexMoE": _EXPERT_PARALLEL,
}


class Source(NamedTuple):
    """Columns of a parameter that holds one expert's matrix, or those of all."""

    name: str
    weight: paddle.Tensor
    columns: slice = slice(None)


def class_name(layer: object) -> str:
    """With its module, unless that is PaddleFormers': so no subclass or namesake is recognized."""
    kind = type(layer)
    is_theirs = kind.__module__.startswith("paddleformers.")
    return kind.__name__ if is_theirs else f"{kind.__module__}.{kind.__name__}"


def refuse_pipeline(model: Layer) -> None:
    """A pipeline model keeps a table of its parameters' names, which a swap would make stale."""
    for layer in model.sublayers(include_self=True):
        if any(kind.__name__ == "PipelineLayer" for kind in type(layer).__mro__):
            raise ValueError(
                f"{type(layer).__name__} is a pipeline model, as PaddleFleet's are, which is not "
                "supported: build the class named ...ForCausalLMDeprecated, where there is one"
            )


def replace_experts(block: Layer, experts: Layer) -> None:
    """Have `block` call `experts(x, topk_ids, topk_weights)`."""
    experts.training = block.training
    block.experts = experts
    if class_name(block) == _ERNIE:
        override(block, ErnieBlock)
    else:  # on the block, not in the config, which still describes the float checkpoint
        block.fd_fallback = True


def top_k(block: Layer) -> int:
    return int(block.k if class_name(block) == _ERNIE else block.config.num_experts_per_tok)


def read_matrices(prefix: str, sources: list[Source]) -> Iterator[Stored]:
    """One projection of each expert, on the host."""
    for name, weight, columns in sources:
        yield from floats.stored(prefix + name, from_paddle(weight.numpy())[..., columns])


def expert_sources(block: Layer) -> list[list[Source]]:
    """Of gate, up and down. Refuses a block whose experts compute anything else."""
    kind, experts = class_name(block), block.experts
    if kind not in _BLOCKS:
        unknown = f"is not supported; these are: {', '.join(_BLOCKS)}"
        raise ValueError(f"this block {_REFUSED.get(kind, unknown)}")
    if (ranks := block.config.tensor_model_parallel_size) > 1:
        raise ValueError(
            f"this block is tensor-parallel over {ranks} ranks, which is not supported"
        )
    if kind == _ERNIE:
        _require_plain_routing(block)
    if class_name(experts) == _BLOCKS[kind]:
        _require_silu("experts", experts)
        down = _source("experts.down_proj", experts.down_proj, ("E", "I", "H"))
        count, width, hidden = down.weight.shape
        both = _source("experts.gate_up_proj", experts.gate_up_proj, (count, hidden, 2 * width))
        return [[source] for source in (*_halves(both), down)]
    if not isinstance(experts, paddle.nn.LayerList) or not len(experts):
        raise ValueError(f"experts of class {class_name(experts)} are not supported")
    by_expert: list[tuple[Source, ...]] = []
    for index, mlp in enumerate(experts):
        shape = by_expert[0][-1].weight.shape if by_expert else ("I", "H")
        by_expert.append(_mlp_sources(f"experts.{index}", mlp, shape))
    return [list(sources) for sources in zip(*by_expert, strict=True)]


def _require_plain_routing(block: Layer) -> None:
    """ERNIE's block has more ways to route than `ErnieBlock`."""
    if block.world_size > 1:
        raise ValueError(f"this block {_EXPERT_PARALLEL}")
    for setting in ("moe_group_experts", "moe_use_token_type_bias", "multimodel_experts"):
        if block.config.get(setting, False):
            raise ValueError(f"this block has {setting}, which is not supported")


def _mlp_sources(name: str, mlp: Layer, down_shape: tuple[int | str, ...]) -> tuple[Source, ...]:
    if class_name(mlp) not in _MLPS:
        raise ValueError(f"{name} must be a PaddleFormers MLP, but is {class_name(mlp)}")
    _require_silu(name, mlp)

    def linear(attribute: str, shape: tuple[int | str, ...]) -> Source:
        return _source(f"{name}.{attribute}", getattr(mlp, attribute), shape)

    down = linear("down_proj", down_shape)
    width, hidden = down.weight.shape
    if mlp.fuse_up_gate:
        return *_halves(linear(mlp.gate_up_proj_name, (hidden, 2 * width))), down
    return linear("gate_proj", (hidden, width)), linear("up_proj", (hidden, width)), down


def _require_silu(name: str, experts: Layer) -> None:
    if type(experts.act_fn) is not paddle.nn.Silu:
        raise ValueError(
            f"the activation of {name} must be Silu, but is {type(experts.act_fn).__name__}"
        )


def _source(name: str, weight: Any, shape: tuple[int | str, ...]) -> Source:
    tensor = floats.values_of(name, weight, shape)
    if tensor.is_dist():
        raise ValueError(f"{name} is a distributed tensor, which is not supported")
    return Source(name, tensor)


def _halves(fused: Source) -> tuple[Source, Source]:
    """Gate, then up, also where the name is `up_gate_proj`."""
    width = fused.weight.shape[-1] // 2
    return fused._replace(columns=slice(width)), fused._replace(columns=slice(width, None))
