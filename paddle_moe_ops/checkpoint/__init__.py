"""Reading and writing Hugging Face folders.

Nothing here unpickles a file, and only quantizing and decoding import Paddle.
"""

from paddle_moe_ops.checkpoint.checkpoint import Checkpoint
from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.checkpoint.moe_config import MoEConfig
from paddle_moe_ops.checkpoint.quantize import LayerReport, quantize_checkpoint
from paddle_moe_ops.checkpoint.registry import register_family

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "LayerReport",
    "MoEConfig",
    "quantize_checkpoint",
    "register_family",
]
