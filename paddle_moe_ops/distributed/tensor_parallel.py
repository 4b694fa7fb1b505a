"""Each rank holds some intermediate channels of every expert, the shared ones too.

An expert is a sum over its channels, so the ranks' outputs add up to the block's.
"""

import math

import paddle
from paddle.distributed.communication.group import Group

from paddle_moe_ops._format import BLOCK_SIZE
from paddle_moe_ops._weights.sharding import even_share
from paddle_moe_ops.distributed.rank_context import RankContext
from paddle_moe_ops.functional._arguments import dtype_name


class TensorParallel(RankContext):
    """This process as a rank of `group`, for experts of `intermediate_size` channels.

    `settings` are whatever else must be the same on all the ranks.

    Attributes:
        share: its channels. They are whole blocks of 16, and the first ranks may have one more.
    """

    def __init__(self, group: Group, intermediate_size: int, **settings: object) -> None:
        super().__init__(group, "tp_group")
        blocks = intermediate_size // BLOCK_SIZE
        if blocks < group.nranks:
            raise ValueError(
                f"tp_group has {group.nranks} ranks, but an intermediate size of "
                f"{intermediate_size} has only {blocks} blocks of {BLOCK_SIZE} to share"
            )
        self.share = even_share(blocks, group.rank, group.nranks, unit=BLOCK_SIZE)
        self._settings = {"intermediate_size": int(intermediate_size), **settings}

    def all_reduce(self, partial: paddle.Tensor) -> paddle.Tensor:
        """Adds up the ranks' partial sums. It may overwrite `partial`."""
        self._require_eager("a tensor-parallel")
        # Not again for each new number of tokens, since decode must not wait for the device.
        if (dtype := partial.dtype) not in self._agreement.settled:
            *axes, hidden = partial.shape
            terms = {"dtype": dtype_name(dtype), "tokens": math.prod(axes), "hidden_size": hidden}
            self._agreement.settle(dtype, terms | self._settings, partial)
        if self.group.nranks == 1 or 0 in partial.shape:
            return partial
        # Gloo's sums of float16 are wrong.
        total = partial.astype("float32") if partial.place.is_cpu_place() else partial
        paddle.distributed.all_reduce(total, group=self.group)
        return total if total.dtype == partial.dtype else total.astype(partial.dtype)
