"""NVFP4 experts for the models of PaddleFormers, whose classes are known here by name alone."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle.nn import Layer

from paddle_moe_ops import functional as F
from paddle_moe_ops.checkpoint.families import PROJECTIONS
from paddle_moe_ops.checkpoint.load import stack_of
from paddle_moe_ops.checkpoint.matrices import Stored
from paddle_moe_ops.functional._arguments import require_type
from paddle_moe_ops.nn import float_weights as floats
from paddle_moe_ops.nn.experts import NVFP4Experts
from paddle_moe_ops.nn.packed_layer import PackedLayer
from paddle_moe_ops.nn.parts import State, nvfp4_entries

# With `fd_fallback` set, each of these routes and then calls `self.experts(x, ids, weights)`.
# The value is the class that its experts then have; without the flag they are a list of `MLP`.
_BLOCKS = {
    "Qwen2MoeSparseMoeBlock": "Qwen2MoeExperts",
    "Qwen3MoeSparseMoeBlock": "Qwen3MoeExperts",
    "DeepseekV3MoE": "DeepseekV3NaiveMoe",
    "Glm4MoeMoE": "GLm4MoeNaiveMoe",
}
_MLPS = ("MLP", "Qwen2MoeMLP", "Qwen3MoeMLP")
_EXPERT_PARALLEL = "is expert-parallel, which is not supported"
_REFUSED = {
    "GptOssMLP": "has biased swigluoai experts, which are not supported",
    "ModularMoELayer": _EXPERT_PARALLEL,
    "DeepseekV3MoEFlexToken": _EXPERT_PARALLEL,
    "Glm4MoeFlexMoE": _EXPERT_PARALLEL,
}


class _Source(NamedTuple):
    """Columns of a parameter that holds one expert's matrix, or those of all."""

    name: str
    weight: paddle.Tensor
    columns: slice = slice(None)


class _Plan(NamedTuple):
    name: str
    block: Layer
    replacement: NVFP4Experts
    sources: list[list[_Source]]  # of gate, up and down


def swap_experts(model: Layer) -> list[str]:
    """Quantize the routed experts of a PaddleFormers model, in place, and drop the float ones.

    Each block keeps its router and shared experts, and gets an `NVFP4Experts` on the device of its
    old experts. A `ValueError` or `TypeError` names a block that cannot be swapped, and then no
    block was.

    Returns:
        The names of the blocks, without those that had been swapped before.
    """
    require_type("model", model, Layer)
    plans = [_plan(name, block) for name, block in _blocks(model) if not _is_swapped(block)]
    names = [plan.name for plan in plans]
    # Every weight is read, and so checked, before the first is dropped. The results wait on the
    # host, as a device that the float model fills has no room for all of them.
    work = [(plan, _quantized(plan)) for plan in plans]
    del plans
    while work:
        _install(*work.pop())
    return names


def _class_name(layer: object) -> str:
    """Qualified unless PaddleFormers defines it: a subclass or a namesake may compute anything."""
    kind = type(layer)
    is_theirs = kind.__module__.startswith("paddleformers.")
    return kind.__name__ if is_theirs else f"{kind.__module__}.{kind.__name__}"


def _is_swapped(block: Layer) -> bool:
    return isinstance(block.experts, NVFP4Experts)


def _blocks(model: Layer) -> list[tuple[str, Layer]]:
    layers = list(model.named_sublayers(include_self=True))
    for _, layer in layers:
        # It keeps a table of its parameters' names, which a swap would falsify.
        if any(kind.__name__ == "PipelineLayer" for kind in type(layer).__mro__):
            raise ValueError(
                f"{type(layer).__name__} is a pipeline model, as PaddleFleet's are, which is not "
                "supported: build the class named ...ForCausalLMDeprecated, where there is one"
            )
    blocks = [
        (name, layer)
        for name, layer in layers
        if not isinstance(layer, PackedLayer) and isinstance(getattr(layer, "experts", None), Layer)
    ]
    if not blocks:
        raise ValueError(f"{type(model).__name__} has no MoE block with float experts")
    return blocks


def _plan(name: str, block: Layer) -> _Plan:
    try:
        sources = _sources(block)
        *stack, width, hidden = sources[-1][0].weight.shape
        count = stack[0] if stack else len(sources[-1])
        replacement = NVFP4Experts(hidden, width, count)
        # The operators' limits would otherwise show in the first forward, with no way back.
        no_logits = paddle.to_tensor(np.zeros((0, count), np.float32), place=paddle.CPUPlace())
        F.moe_route(no_logits, block.config.num_experts_per_tok)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name or 'the model'} ({_class_name(block)}): {error}") from None
    replacement._anchor = [paddle.to_tensor([0], place=sources[-1][0].weight.place)]
    return _Plan(name, block, replacement, sources)


def _sources(block: Layer) -> list[list[_Source]]:
    kind, experts = _class_name(block), block.experts
    if kind not in _BLOCKS:
        unknown = f"is not supported; these are: {', '.join(_BLOCKS)}"
        raise ValueError(f"this block {_REFUSED.get(kind, unknown)}")
    if (ranks := block.config.tensor_model_parallel_size) > 1:
        raise ValueError(
            f"this block is tensor-parallel over {ranks} ranks, which is not supported"
        )
    if _class_name(experts) == _BLOCKS[kind]:
        _require_silu("experts", experts)
        down = _source("experts.down_proj", experts.down_proj, ("E", "I", "H"))
        count, width, hidden = down.weight.shape
        both = _source("experts.gate_up_proj", experts.gate_up_proj, (count, hidden, 2 * width))
        return [[source] for source in (*_halves(both), down)]
    if not isinstance(experts, paddle.nn.LayerList) or not len(experts):
        raise ValueError(f"experts of class {_class_name(experts)} are not supported")
    by_expert: list[tuple[_Source, ...]] = []
    for index, mlp in enumerate(experts):
        shape = by_expert[0][-1].weight.shape if by_expert else ("I", "H")
        by_expert.append(_mlp_sources(f"experts.{index}", mlp, shape))
    return [list(sources) for sources in zip(*by_expert, strict=True)]


def _mlp_sources(name: str, mlp: Layer, down_shape: tuple[int | str, ...]) -> tuple[_Source, ...]:
    if _class_name(mlp) not in _MLPS:
        raise ValueError(f"{name} must be a PaddleFormers MLP, but is {_class_name(mlp)}")
    _require_silu(name, mlp)

    def linear(attribute: str, shape: tuple[int | str, ...]) -> _Source:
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


def _source(name: str, weight: Any, shape: tuple[int | str, ...]) -> _Source:
    tensor = floats.values_of(name, weight, shape)
    if tensor.is_dist():
        raise ValueError(f"{name} is a distributed tensor, which is not supported")
    return _Source(name, tensor)


def _halves(fused: _Source) -> tuple[_Source, _Source]:
    """Gate, then up, also where the name is `up_gate_proj`."""
    width = fused.weight.shape[-1] // 2
    return fused._replace(columns=slice(width)), fused._replace(columns=slice(width, None))


def _quantized(plan: _Plan) -> State:
    prefix = f"{plan.name}." if plan.name else ""

    def matrices(sources: list[_Source]) -> Iterator[Stored]:
        for name, weight, columns in sources:
            yield from floats.stored(prefix + name, weight.numpy()[..., columns])

    return {
        f"{projection}.{key}": array
        for (role, projection), sources in zip(PROJECTIONS.items(), plan.sources, strict=True)
        for key, array in nvfp4_entries(stack_of(role, [*matrices(sources)])).items()
    }


def _install(plan: _Plan, state: State) -> None:
    block, experts = plan.block, plan.replacement
    experts._packed = experts._pack(state)
    experts.training = block.training
    # Only the block's copy of the flag: the config still describes the float checkpoint.
    block.experts, block.fd_fallback = experts, True
