"""Expert parallelism's collectives, on the stream of our kernels.

No rank may send or receive zero rows: Paddle divides by their number, and gloo dies of SIGFPE.
"""

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.distributed.communication import stream
from paddle.distributed.communication.group import Group

from paddle_moe_ops import _native

Sizes = NDArray[np.int64]  # [W, W]: how many rows each rank sends to each rank


def all_gather(rows: Tensor, group: Group) -> Tensor:
    """The rows of all the ranks, end to end."""
    if group.nranks == 1:
        return rows
    whole = _empty_rows(rows, group.nranks * rows.shape[0])
    stream.all_gather(whole, rows, group=group, use_calc_stream=not is_gloo(group))
    return whole


def all_to_all(rows: Tensor, sizes: Sizes, group: Group) -> Tensor:
    """Send `rows`, which lie in the order of their receivers. Returns those of each sender."""
    if group.nranks == 1:
        return rows
    if is_gloo(group):
        return _all_to_all_by_gather(rows, sizes, group)
    sent, expected = sizes[group.rank].tolist(), sizes[:, group.rank].tolist()
    received = _empty_rows(rows, sum(expected))
    stream.alltoall_single(received, rows, expected, sent, group=group, use_calc_stream=True)
    return received


def _all_to_all_by_gather(rows: Tensor, sizes: Sizes, group: Group) -> Tensor:
    """Gloo has no all-to-all, so every rank gathers everything and keeps its own."""
    own, ends = rows.numpy(), sizes.cumsum(axis=1)
    longest = ends.max()
    padded = np.pad(own.view(np.int32), [(0, longest - len(own)), (0, 0)])
    gathered = all_gather(paddle.to_tensor(padded, place=paddle.CPUPlace()), group).numpy()
    stops = longest * np.arange(group.nranks) + ends[:, group.rank]
    kept = [gathered[stop - n : stop] for stop, n in zip(stops, sizes[:, group.rank], strict=True)]
    return paddle.to_tensor(np.concatenate(kept).view(own.dtype), place=rows.place)


def is_gloo(group: Group) -> bool:
    return bool(group.backend == "GLOO")


def _empty_rows(like: Tensor, rows: int) -> Tensor:
    return _native.call("empty_rows", {"like": like}, rows)[0]
