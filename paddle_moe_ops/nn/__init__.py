"""Layers over the operators of `paddle_moe_ops.functional`."""

from paddle_moe_ops.nn.moe import NVFP4MoE

__all__ = ["NVFP4MoE"]
