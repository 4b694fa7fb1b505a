"""Reading Hugging Face folders. NumPy only: nothing here imports Paddle or unpickles a file."""

from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.checkpoint.families import MoEConfig
from paddle_moe_ops.checkpoint.reader import Matrices, MoEReader
from paddle_moe_ops.checkpoint.shards import BFLOAT16_BITS

__all__ = ["BFLOAT16_BITS", "CheckpointError", "Matrices", "MoEConfig", "MoEReader"]
