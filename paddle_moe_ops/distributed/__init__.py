"""Splitting an MoE block among the ranks of a `paddle.distributed` group."""

from paddle_moe_ops import _needs_paddle  # noqa: F401
from paddle_moe_ops.distributed.expert_parallel import ExpertParallel

__all__ = ["ExpertParallel"]
