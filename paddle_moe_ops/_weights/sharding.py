"""Which of a block's weights one rank holds."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from paddle_moe_ops.checkpoint.families import Role


def even_share(count: int, rank: int, ranks: int, *, unit: int = 1) -> range:
    """A rank's run of `count` units. The first ranks may have one more than the others."""
    each, extra = divmod(count, ranks)
    return range(*(unit * (r * each + min(r, extra)) for r in (rank, rank + 1)))


class Sharding(NamedTuple):
    """Expert parallelism narrows `experts`, and tensor parallelism narrows `channels`."""

    experts: range  # of the routed ones. Every rank holds the shared experts
    channels: range  # of each expert's intermediate ones

    def bounds(self) -> NDArray[np.int64]:
        """As a state dict holds it: the start and the stop of the experts, and of the channels."""
        return np.array([[run.start, run.stop] for run in self], np.int64)

    def require_own(self, bounds: NDArray[np.int64]) -> None:
        """Ranks' shares have the same shapes, so nothing else tells their states apart."""
        if not np.array_equal(bounds, self.bounds()):
            raise ValueError(
                f"the state dict is another rank's: its sharding has {_in_words(bounds)}, but this "
                f"rank holds {_in_words(self.bounds())}"
            )

    def shared_channels(self, count: int) -> range:
        """The channels of a shared MLP that is `count` experts wide, if it is kept in one piece."""
        return range(count * self.channels.start, count * self.channels.stop)

    def bias(self, role: Role, bias: NDArray[np.float32]) -> NDArray[np.float32]:
        """This rank's share of a projection's biases, `[experts, N]`."""
        if role != "down":
            return bias[:, self.channels.start : self.channels.stop]
        # The ranks' outputs are added up, so only the first may add the bias.
        return bias if self.channels.start == 0 else np.zeros_like(bias)


def _in_words(bounds: NDArray[np.int64]) -> str:
    experts, channels = (f"{start} to {stop - 1}" for start, stop in bounds.reshape(2, 2).tolist())
    return f"experts {experts} and channels {channels}"
