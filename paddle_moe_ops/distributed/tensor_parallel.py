"""Each rank holds some intermediate channels of every expert, the shared ones too.

An expert is a sum over its channels, so the ranks' outputs add up to the block's.
"""

import paddle
from paddle.distributed.communication.group import Group

from paddle_moe_ops._format import BLOCK_SIZE
from paddle_moe_ops.distributed.member import Member


class TensorParallel(Member):
    """This process's part in `group`, for experts of `intermediate_size` channels.

    Attributes:
        share: its channels. They are whole blocks of 16, and the first ranks may have one more.
    """

    def __init__(self, group: Group, intermediate_size: int) -> None:
        super().__init__(group, "tp_group")
        blocks = intermediate_size // BLOCK_SIZE
        if blocks < group.nranks:
            raise ValueError(
                f"tp_group has {group.nranks} ranks, but an intermediate size of "
                f"{intermediate_size} has only {blocks} blocks of {BLOCK_SIZE} to share"
            )
        self.share = self._share_of(blocks, BLOCK_SIZE)

    def all_reduce(self, part: paddle.Tensor) -> paddle.Tensor:
        """The sum of the ranks' parts. It may overwrite `part`."""
        self._require_eager("a tensor-parallel")
        if self.group.nranks == 1 or 0 in part.shape:
            return part
        # Gloo's sums of float16 are wrong.
        total = part.astype("float32") if part.place.is_cpu_place() else part
        paddle.distributed.all_reduce(total, group=self.group)
        return total if total.dtype == part.dtype else total.astype(part.dtype)
