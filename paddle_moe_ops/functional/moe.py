"""The fused mixture of experts."""

from paddle import Tensor

from paddle_moe_ops import _native
from paddle_moe_ops.functional._arguments import as_int, require_type
from paddle_moe_ops.functional.experts import PackedExperts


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
) -> Tensor:
    """Run each token through its experts, and return the weighted sum with the shape of `x`.

    Args:
        x: bfloat16 or float16 `[..., H]`; on the CPU also float32.
        experts: from `pack_experts`.
        topk_ids: int32 or int64 `[..., k]`. An id outside these experts, such as -1, adds nothing.
            A repeated id counts each time.
        topk_weights: float32, bfloat16 or float16 `[..., k]`.
        expert_offset: the id of the first of these experts, where they are a share of a layer's.
        precision: "w4a16", or "w4a4", which rounds each projection's input to NVFP4 with the input
            scales of `experts`.
        shared_weights: float32 `[...]` or `[..., 1]`, each token's weight for the shared experts.
            By default it is 1.
        weigh_inputs: multiply the experts' inputs by the weights, instead of their outputs.
        shared_output: like `x`, the result of shared experts that are not in `experts`. It joins
            the sum, under `shared_weights`, which saves a pass over the result.
    """
    require_type("experts", experts, PackedExperts)
    return _native.call(
        "fused_moe_v2",
        {
            "x": x,
            "topk_ids": topk_ids,
            "topk_weights": topk_weights,
            "shared_weights": shared_weights,
            "shared_output": shared_output,
        },
        *experts._operands(precision),
        as_int("expert_offset", expert_offset),
        bool(weigh_inputs),
        optional=("shared_weights", "shared_output"),
    )[0]


def fused_moe_masked(
    x: Tensor, experts: PackedExperts, masked_m: Tensor, *, precision: str = "w4a16"
) -> Tensor:
    """Run `x[e, :masked_m[e]]` through expert `e`, and return the results, unweighted, like `x`.

    Rows past the mask are not used, and in the result they are not written: they may hold NaN.

    Args:
        x: bfloat16 or float16 `[E, M, H]`; on the CPU also float32.
        experts: from `pack_experts`. Its shared experts take no part.
        masked_m: int32 or int64 `[E]`, clamped to 0 and M.
        precision: as for `fused_moe`.
    """
    require_type("experts", experts, PackedExperts)
    tensors = {"x": x, "masked_m": masked_m}
    return _native.call("fused_moe_masked", tensors, *experts._operands(precision))[0]
