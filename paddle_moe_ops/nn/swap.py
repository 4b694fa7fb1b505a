"""NVFP4 experts for the models of PaddleFormers."""

from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle.nn import Layer

from paddle_moe_ops import functional as F
from paddle_moe_ops._integrations.paddleformers import blocks
from paddle_moe_ops._weights.entries import State, nvfp4_state
from paddle_moe_ops.checkpoint.families import PROJECTIONS
from paddle_moe_ops.checkpoint.load import stack_of
from paddle_moe_ops.functional._arguments import as_precision, require_type
from paddle_moe_ops.nn.experts import NVFP4Experts
from paddle_moe_ops.nn.packed_layer import PackedLayer


class _Plan(NamedTuple):
    name: str
    block: Layer
    replacement: NVFP4Experts
    sources: list[list[blocks.Source]]  # of gate, up and down


def swap_experts(
    model: Layer,
    *,
    precision: str = "w4a16",
    batch_invariant: bool = False,
    method: str = "nearest",
) -> list[str]:
    """Quantize the routed experts of a PaddleFormers model, in place, and drop the float ones.

    Each block keeps its router and shared experts, and gets an `NVFP4Experts` on the device of its
    old experts. A `ValueError` or `TypeError` names a block that cannot be swapped, and then no
    block was. `precision`, "w4a16" or "w4a8", and `batch_invariant` are for the new experts, and
    leave the rest of the model as it is. `method` is that of `nvfp4_quantize`.

    Returns:
        The names of the blocks, without those that had been swapped before.
    """
    require_type("model", model, Layer)
    if as_precision(precision) == "w4a4":
        raise ValueError("precision 'w4a4' needs activation scales, which a float model lacks")
    blocks.refuse_pipeline(model)
    plans = [
        _plan(name, block, precision=precision, batch_invariant=batch_invariant)
        for name, block in _blocks(model)
        if not _is_swapped(block)
    ]
    names = [plan.name for plan in plans]
    # Every weight is read, and so checked, before the first is dropped. The results wait on the
    # host, as a device that the float model fills has no room for all of them.
    work = [(plan, _quantized(plan, method)) for plan in plans]
    del plans
    while work:
        _install(*work.pop())
    return names


def _is_swapped(block: Layer) -> bool:
    return isinstance(block.experts, NVFP4Experts)


def _blocks(model: Layer) -> list[tuple[str, Layer]]:
    found = [
        (name, layer)
        for name, layer in model.named_sublayers(include_self=True)
        if not isinstance(layer, PackedLayer) and isinstance(getattr(layer, "experts", None), Layer)
    ]
    if not found:
        raise ValueError(f"{type(model).__name__} has no MoE block with float experts")
    return found


def _plan(name: str, block: Layer, **options: Any) -> _Plan:
    try:
        sources = blocks.expert_sources(block)
        *stack, width, hidden = sources[-1][0].weight.shape
        count = stack[0] if stack else len(sources[-1])
        replacement = NVFP4Experts(hidden, width, count, **options)
        # The operators' limits would otherwise show in the first forward, with no way back.
        no_logits = paddle.to_tensor(np.zeros((0, count), np.float32), place=paddle.CPUPlace())
        F.moe_route(no_logits, blocks.top_k(block))
    except (TypeError, ValueError) as error:
        kind = blocks.class_name(block)
        raise type(error)(f"{name or 'the model'} ({kind}): {error}") from None
    replacement._store.move(sources[-1][0].weight.place)
    return _Plan(name, block, replacement, sources)


def _quantized(plan: _Plan, method: str) -> State:
    prefix = f"{plan.name}." if plan.name else ""
    state: State = {}
    for (role, projection), sources in zip(PROJECTIONS.items(), plan.sources, strict=True):
        stack = stack_of(role, [*blocks.read_matrices(prefix, sources)], method=method)
        state |= {f"{projection}.{name}": array for name, array in nvfp4_state(stack).items()}
    return state


def _install(plan: _Plan, state: State) -> None:
    for key, array in state.items():
        plan.replacement._store.put(key, array)
    blocks.replace_experts(plan.block, plan.replacement)
