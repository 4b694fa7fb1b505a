"""Drop-ins for FlashInfer's masked NVFP4 MoE, on Paddle tensors.

They keep FlashInfer's conventions: a global scale is the reciprocal of ours, block scales are
swizzled, and a GEMM's operands are expert-last views of expert-first memory.
"""

from paddle_moe_ops import _needs_paddle  # noqa: F401
from paddle_moe_ops.compat.flashinfer import (
    flashinfer_cutedsl_moe_masked,
    grouped_gemm_nt_masked,
    scaled_fp4_grouped_quantize,
    silu_and_mul_scaled_nvfp4_experts_quantize,
)
from paddle_moe_ops.compat.packs import compare_everything, mark_changed, packed_bytes

__all__ = [
    "compare_everything",
    "flashinfer_cutedsl_moe_masked",
    "grouped_gemm_nt_masked",
    "mark_changed",
    "packed_bytes",
    "scaled_fp4_grouped_quantize",
    "silu_and_mul_scaled_nvfp4_experts_quantize",
]
