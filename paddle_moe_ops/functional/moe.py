"""The fused mixture of experts."""

from paddle import Tensor

from paddle_moe_ops import _native
from paddle_moe_ops.functional._arguments import as_int, require_type
from paddle_moe_ops.functional.pack import PackedExperts


def fused_moe(
    x: Tensor,
    experts: PackedExperts,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    expert_offset: int = 0,
) -> Tensor:
    """Run each token through its experts, and return the weighted sum with the shape of `x`.

    Args:
        x: bfloat16 or float16 `[..., H]`; on the CPU also float32.
        experts: from `pack_experts`.
        topk_ids: int32 or int64 `[..., k]`. An id outside these experts, such as -1, adds nothing.
            A repeated id counts each time.
        topk_weights: float32 `[..., k]`.
        expert_offset: the id of the first of these experts, where they are a share of a layer's.
    """
    require_type("experts", experts, PackedExperts)
    gate_up, down = experts._gate_up, experts._down
    scales = gate_up._global_scales
    return _native.call(
        "fused_moe",
        {"x": x, "topk_ids": topk_ids, "topk_weights": topk_weights},
        gate_up._units,
        down._units,
        scales[0] if experts.gated else None,
        scales[-1],
        down._global_scales[0],
        experts.hidden_size,
        experts.intermediate_size,
        experts.num_shared,
        _native.LAYOUT_VERSION,
        as_int("expert_offset", expert_offset),
    )[0]
