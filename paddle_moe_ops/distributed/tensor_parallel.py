"""Each rank holds some intermediate channels of every expert, the shared ones too.

An expert is a sum over its channels, so the ranks' outputs add up to the block's.
"""

from typing import Any

import paddle
from paddle.distributed.communication.group import Group

from paddle_moe_ops.functional._arguments import require_type
from paddle_moe_ops.functional.quantize import BLOCK_SIZE


class TensorParallel:
    """This process's part in `group`, for experts of `intermediate_size` channels.

    Attributes:
        share: its channels. They are whole blocks of 16, and the first ranks may have one more.
    """

    def __init__(self, group: Group, intermediate_size: int) -> None:
        require_type("tp_group", group, Group)
        if not group.is_member():
            raise ValueError(f"this process is not among the ranks of tp_group, {group.ranks}")
        each, extra = divmod(intermediate_size // BLOCK_SIZE, group.nranks)
        if each == 0:
            raise ValueError(
                f"tp_group has {group.nranks} ranks, but an intermediate size of "
                f"{intermediate_size} has only {extra} blocks of {BLOCK_SIZE} to share"
            )
        begin, end = (BLOCK_SIZE * (r * each + min(r, extra)) for r in (group.rank, group.rank + 1))
        self.group, self.share = group, range(begin, end)

    def all_reduce(self, part: paddle.Tensor) -> paddle.Tensor:
        """The sum of the ranks' parts. It may overwrite `part`."""
        if not paddle.in_dynamic_mode():
            raise NotImplementedError("a tensor-parallel block cannot be traced to a static graph")
        if self.group.nranks == 1 or 0 in part.shape:
            return part
        # Gloo's sums of float16 are wrong.
        total = part.astype("float32") if part.place.is_cpu_place() else part
        paddle.distributed.all_reduce(total, group=self.group)
        return total if total.dtype == part.dtype else total.astype(part.dtype)

    def __deepcopy__(self, memo: dict[int, Any]) -> "TensorParallel":
        return self  # a group is a connection, not a value
