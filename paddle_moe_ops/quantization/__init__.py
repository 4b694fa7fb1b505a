"""Quantization methods with FastDeploy's interface. They work without FastDeploy too."""

from paddle_moe_ops import _needs_paddle  # noqa: F401
from paddle_moe_ops.quantization.config import NVFP4Config
from paddle_moe_ops.quantization.linear import NVFP4LinearMethod
from paddle_moe_ops.quantization.moe import NVFP4MoEMethod

__all__ = ["NVFP4Config", "NVFP4LinearMethod", "NVFP4MoEMethod"]
