"""Each rank holds some intermediate channels of every expert, the shared ones too.

An expert is a sum over its channels, so the ranks' outputs add up to the block's.
"""

import math

import paddle
from paddle.distributed.communication.group import Group

from paddle_moe_ops._autograd import refuse_gradient
from paddle_moe_ops._format import BLOCK_SIZE
from paddle_moe_ops._weights.sharding import even_share
from paddle_moe_ops.distributed.collectives import all_gather
from paddle_moe_ops.distributed.rank_context import RankContext
from paddle_moe_ops.functional._arguments import dtype_name
from paddle_moe_ops.functional.elementwise import add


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

    def all_reduce(self, partial: paddle.Tensor, batch_invariant: bool = False) -> paddle.Tensor:
        """Adds up the ranks' partial sums. It may overwrite `partial`."""
        self._require_eager("a tensor-parallel")
        # Not again for each new number of tokens, since decode must not wait for the device.
        if (key := (partial.dtype, batch_invariant)) not in self._agreement.settled:
            *axes, hidden = partial.shape
            terms = {
                "dtype": dtype_name(partial.dtype),
                "tokens": math.prod(axes),
                "hidden_size": hidden,
                "batch_invariant": batch_invariant,
            }
            self._agreement.settle(key, terms | self._settings, partial)
        if self.group.nranks == 1 or 0 in partial.shape:
            return partial
        # Gloo's sums of float16 are wrong.
        total = partial.astype("float32") if partial.place.is_cpu_place() else partial
        # An all-reduce adds in an order that follows the size of the tensor and an element's place
        # in it. Two terms have the same sum in either order.
        if batch_invariant and self.group.nranks > 2:
            total = self._sum_in_fixed_order(total)
        else:
            paddle.distributed.all_reduce(total, group=self.group)
        return total if total.dtype == partial.dtype else total.astype(partial.dtype)

    def _sum_in_fixed_order(self, partial: paddle.Tensor) -> paddle.Tensor:
        """Gathers all the partial sums, and adds them in pairs, which rounds each the least."""
        gathered, rows = all_gather(partial, self.group), partial.shape[0]
        terms = [gathered[rank * rows : (rank + 1) * rows] for rank in range(self.group.nranks)]
        while len(terms) > 1:
            terms = [*terms[2:], add(terms[0], terms[1])]
        refuse_gradient("a tensor-parallel block", terms, [partial])
        return terms[0]
