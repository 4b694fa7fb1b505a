"""A block-FP8 checkpoint as the source of an NVFP4 one, in which all but the experts are floats."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from paddle_moe_ops._arrays import BFLOAT16
from paddle_moe_ops.checkpoint import fp8
from paddle_moe_ops.checkpoint.checkpoint import Checkpoint
from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.checkpoint.names import Location, Names


class FP8Source:
    """A checkpoint's tensors, with those in FP8 decoded.

    Attributes:
        scales: the tensors that mean nothing without FP8. They may lie in other shards than their
            weights.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._shards = shards = checkpoint.shards
        self._block = checkpoint.format.fp8_block
        self._weights: set[str] = set()
        self.scales: set[str] = set()
        for names in shards.by_file().values():
            for name in (name for name in names if shards.dtype(name) in ("F8_E4M3", "F8_E5M2")):
                spellings = {*Names(name).all(), *Names(name).fp8_only()} - {name}
                scales = set(filter(shards.__contains__, spellings))
                if len(shards.entry(name).shape) > 1 and (scales or self._block):
                    self._weights.add(name)
                    self.scales |= scales
            shards.close()

    def array(self, name: str) -> NDArray[Any]:
        """An FP8 matrix, or a stack of them, comes as bfloat16."""
        if name not in self._weights:
            return self._shards.array(name)
        shape = self._shards.entry(name).shape
        if len(shape) == 2:
            return fp8.decode(self._shards, name, self._block).astype(BFLOAT16)
        # Any other shape might be that of gate and up, each with a partial block of its own.
        tall, wide = self._block or fp8.BLOCK
        tiles = (shape[0], -(-shape[-2] // tall), -(-shape[-1] // wide))
        scales = self._shards.entry(Names(name, self._shards).fp8_scales)
        if len(shape) != 3 or tuple(scales.shape) != tiles:
            raise CheckpointError(
                f"{scales.name} has shape {list(scales.shape)}, which does not tile {list(shape)}"
            )
        stack = np.empty(shape, BFLOAT16)
        for index in range(len(stack)):
            location = Location(name, shape, expert=index)
            stack[index] = fp8.decode_at(self._shards, location, self._block)
        return stack
