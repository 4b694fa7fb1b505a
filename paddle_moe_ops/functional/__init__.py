"""The operators. Each runs where its tensors are, on the CPU or a GPU."""

from paddle_moe_ops import _needs_paddle  # noqa: F401
from paddle_moe_ops.functional.activations import (
    nvfp4_quantize_activations,
    swizzle_scales,
    unswizzle_scales,
)
from paddle_moe_ops.functional.experts import PackedExperts, pack_experts
from paddle_moe_ops.functional.gemm import (
    nvfp4_grouped_gemm,
    nvfp4_grouped_gemm_masked,
    nvfp4_linear,
)
from paddle_moe_ops.functional.moe import fused_moe, fused_moe_masked
from paddle_moe_ops.functional.mxfp4 import mxfp4_to_nvfp4
from paddle_moe_ops.functional.pack import PackedWeight, pack_weight
from paddle_moe_ops.functional.quantize import NVFP4Tensor, nvfp4_dequantize, nvfp4_quantize
from paddle_moe_ops.functional.rope import fused_partial_rope, fused_partial_rope_
from paddle_moe_ops.functional.route import moe_hash_route, moe_route, router_logits

__all__ = [
    "NVFP4Tensor",
    "PackedExperts",
    "PackedWeight",
    "fused_moe",
    "fused_moe_masked",
    "fused_partial_rope",
    "fused_partial_rope_",
    "moe_hash_route",
    "moe_route",
    "mxfp4_to_nvfp4",
    "nvfp4_dequantize",
    "nvfp4_grouped_gemm",
    "nvfp4_grouped_gemm_masked",
    "nvfp4_linear",
    "nvfp4_quantize",
    "nvfp4_quantize_activations",
    "pack_experts",
    "pack_weight",
    "router_logits",
    "swizzle_scales",
    "unswizzle_scales",
]
