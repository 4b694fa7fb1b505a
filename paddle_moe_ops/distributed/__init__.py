"""Splitting an MoE block among the ranks of a `paddle.distributed` group."""

from paddle_moe_ops import _needs_paddle  # noqa: F401
from paddle_moe_ops.distributed.expert_parallel import ExpertParallel
from paddle_moe_ops.distributed.peer_memory import close_peer_memory

__all__ = ["ExpertParallel", "close_peer_memory"]
