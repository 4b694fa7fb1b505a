"""The fused mixture of experts."""

from paddle import Tensor

from paddle_moe_ops import _native
from paddle_moe_ops.functional._arguments import as_int, require_type
from paddle_moe_ops.functional._out import call_into
from paddle_moe_ops.functional.experts import PackedExperts

_OPTIONAL = ("shared_weights", "shared_output", "expert_map")


def fused_moe(
    x: Tensor,
    experts: PackedExperts,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    expert_offset: int = 0,
    precision: str = "w4a16",
    shared_weights: Tensor | None = None,
    weigh_inputs: bool = False,
    shared_output: Tensor | None = None,
    batch_invariant: bool = False,
    expert_map: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Run each token through its experts, and return the weighted sum with the shape of `x`.

    Args:
        x: bfloat16 or float16 `[..., H]`; on the CPU also float32.
        experts: from `pack_experts`.
        topk_ids: int32 or int64 `[..., k]`. An id outside these experts, such as -1, adds nothing.
            A repeated id counts each time.
        topk_weights: float32, bfloat16 or float16 `[..., k]`.
        expert_offset: the id of the first of these experts, where they are a share of a layer's.
        precision: "w4a16", which is exact in the weights. Or "w4a8", for experts that were packed
            for it, which rounds each projection's weights and input to FP8. Or "w4a4", which rounds
            that input to NVFP4 with the input scales of `experts`.
        shared_weights: float32 `[...]` or `[..., 1]`, each token's weight for the shared experts.
            By default it is 1.
        weigh_inputs: multiply the experts' inputs by the weights, instead of their outputs.
        shared_output: like `x`, the result of shared experts that are not in `experts`. It joins
            the sum, under `shared_weights`, which saves a pass over the result.
        batch_invariant: make a token's bits depend on that token alone, and not on the size, the
            order or the other routes of its batch. On a GPU that costs some speed.
        expert_map: in place of `expert_offset`, int32 `[all experts]`: each id's place among the
            routed ones of `experts`. Any other entry, such as -1, and an id outside the map add
            nothing. It is read on the device, so it may change between the replays of a graph.
        out: written and returned, in place of a new tensor. It must be contiguous and aligned to
            16 bytes, and overlap no input. Not in a static graph.
    """
    require_type("experts", experts, PackedExperts)
    tensors = {
        "x": x,
        "topk_ids": topk_ids,
        "topk_weights": topk_weights,
        "shared_weights": shared_weights,
        "shared_output": shared_output,
        "expert_map": expert_map,
    }
    rest = (
        *experts._operands(precision),
        as_int("expert_offset", expert_offset),
        bool(weigh_inputs),
        bool(batch_invariant),
    )
    if out is not None:
        return call_into(out, "fused_moe_v2", tensors, *rest, optional=_OPTIONAL)
    return _native.call("fused_moe_v2", tensors, *rest, optional=_OPTIONAL)[0]


def fused_moe_masked(
    x: Tensor,
    experts: PackedExperts,
    masked_m: Tensor,
    *,
    precision: str = "w4a16",
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Run `x[e, :masked_m[e]]` through expert `e`, and return the results, unweighted, like `x`.

    Rows past the mask are not used, and in the result they are not written: they may hold NaN,
    or what `out` held.

    Args:
        x: bfloat16 or float16 `[E, M, H]`; on the CPU also float32.
        experts: from `pack_experts`. Its shared experts take no part.
        masked_m: int32 or int64 `[E]`, clamped to 0 and M.

    The keywords are those of `fused_moe`.
    """
    require_type("experts", experts, PackedExperts)
    tensors = {"x": x, "masked_m": masked_m}
    rest = *experts._operands(precision), bool(batch_invariant)
    if out is not None:
        return call_into(out, "fused_moe_masked_v2", tensors, *rest)
    return _native.call("fused_moe_masked_v2", tensors, *rest)[0]
