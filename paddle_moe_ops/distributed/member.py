"""What the kinds of parallelism have in common."""

from typing import Any

import paddle
from paddle.distributed.communication.group import Group

from paddle_moe_ops.functional._arguments import require_type


class Member:
    """This process, as one of the ranks of `group`. Errors call the group `name`."""

    def __init__(self, group: Group, name: str) -> None:
        require_type(name, group, Group)
        if group.rank < 0:
            raise ValueError(f"this process is not among the ranks of {name}, {group.ranks}")
        self.group = group

    def _share_of(self, count: int, unit: int = 1) -> range:
        """Its run of `count` units. The first ranks may have one more than the others."""
        each, extra = divmod(count, self.group.nranks)
        rank = self.group.rank
        return range(*(unit * (r * each + min(r, extra)) for r in (rank, rank + 1)))

    def _require_eager(self, kind: str) -> None:
        if not paddle.in_dynamic_mode():
            raise NotImplementedError(f"{kind} block cannot be traced to a static graph")

    def __deepcopy__(self, memo: dict[int, Any]) -> "Member":
        return self  # a group is a connection, not a value
