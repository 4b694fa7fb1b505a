"""The operators. Each runs where its tensors are, on the CPU or a Hopper GPU."""

from paddle_moe_ops.functional.moe import fused_moe
from paddle_moe_ops.functional.pack import PackedExperts, PackedWeight, pack_experts, pack_weight
from paddle_moe_ops.functional.quantize import NVFP4Tensor, nvfp4_dequantize, nvfp4_quantize
from paddle_moe_ops.functional.rope import fused_partial_rope, fused_partial_rope_
from paddle_moe_ops.functional.route import moe_route, router_logits

__all__ = [
    "NVFP4Tensor",
    "PackedExperts",
    "PackedWeight",
    "fused_moe",
    "fused_partial_rope",
    "fused_partial_rope_",
    "moe_route",
    "nvfp4_dequantize",
    "nvfp4_quantize",
    "pack_experts",
    "pack_weight",
    "router_logits",
]
