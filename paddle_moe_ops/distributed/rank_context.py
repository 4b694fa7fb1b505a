"""What tensor and expert parallelism have in common."""

from typing import Any

import paddle
from paddle.distributed.communication.group import Group

from paddle_moe_ops.distributed.agreement import Agreement
from paddle_moe_ops.functional._arguments import require_type


class RankContext:
    """This process as a rank of `group`. `name` is the argument that gave the group, for errors."""

    def __init__(self, group: Group, name: str) -> None:
        require_type(name, group, Group)
        if group.rank < 0:
            raise ValueError(f"this process is not among the ranks of {name}, {group.ranks}")
        self.group, self._agreement = group, Agreement(group, name)

    def _require_eager(self, kind: str) -> None:
        if not paddle.in_dynamic_mode():
            raise NotImplementedError(f"{kind} block cannot be traced to a static graph")

    def __deepcopy__(self, memo: dict[int, Any]) -> "RankContext":
        return self  # a copy of a layer talks to the same ranks, over the same connections
