"""Layers over the operators of `paddle_moe_ops.functional`."""

from paddle_moe_ops import _needs_paddle  # noqa: F401
from paddle_moe_ops.nn.experts import NVFP4Experts
from paddle_moe_ops.nn.linear import NVFP4Linear
from paddle_moe_ops.nn.model import load_model
from paddle_moe_ops.nn.moe import NVFP4MoE
from paddle_moe_ops.nn.swap import swap_experts

__all__ = ["NVFP4Experts", "NVFP4Linear", "NVFP4MoE", "load_model", "swap_experts"]
