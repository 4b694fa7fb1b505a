"""A block's experts as the stacks that the operators take."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paddle_moe_ops._format import BLOCK_SIZE
from paddle_moe_ops.checkpoint import codec
from paddle_moe_ops.checkpoint.families import Role
from paddle_moe_ops.checkpoint.matrices import Matrices, Stored
from paddle_moe_ops.checkpoint.shards import largest_magnitude
from paddle_moe_ops.checkpoint.transpose import copy_into

_READERS = 8  # a page fault blocks its thread, so this many disk reads are in flight at once


def stack_of(
    role: Role,
    routed: Sequence[Stored],
    shared: Stored | None = None,
    share: range | None = None,
    *,
    row_scales: bool = False,
    method: str = "nearest",
) -> Matrices:
    """One projection of the routed experts, then of the shared ones.

    Floats are quantized, each matrix with its own global scale. A shared MLP that is n times as
    wide as an expert is the sum of n experts, the last of them padded with zeros. `share` keeps
    only those of each expert's intermediate channels. `row_scales` gives each row a global scale.
    """
    axis = int(role == "down")  # of the intermediate channels
    width, hidden = routed[0].shape[axis], routed[0].shape[1 - axis]
    channels = share or range(width)
    weights = [*routed, shared] if shared else routed
    count = sum(-(-weight.shape[axis] // width) for weight in weights)
    n, k = (hidden, len(channels)) if axis else (len(channels), hidden)
    stack = Matrices(
        np.zeros((count, n, k // 2), np.uint8),
        np.zeros((count, n, k // BLOCK_SIZE), np.uint8),
        np.ones((count, n) if row_scales else count, np.float32),
    )

    def place(whole: Matrices, offset: int, expert: int) -> None:
        begin, end = offset + channels.start, offset + channels.stop
        part = whole.columns(begin, end) if axis else whole.rows(np.s_[begin:end])
        for to, source in zip(stack[:2], part[:2], strict=True):
            copy_into(to[expert, : source.shape[0], : source.shape[1]], source)
        rows = np.s_[expert, : len(part.codes)] if row_scales else expert
        stack.global_scale[rows] = part.global_scale

    with ThreadPoolExecutor(_READERS) as pool:
        copies: list[Future[None]] = []
        for weight in weights:
            whole = quantized(weight, method)
            for offset in range(0, weight.shape[axis], width):
                copies.append(pool.submit(place, whole, offset, len(copies)))
        for copy in copies:
            copy.result()
    return stack


def float_stack_of(role: Role, weights: Sequence[Stored], share: range) -> NDArray[Any]:
    """As `stack_of`, for experts that stay floats. Channels past a matrix's end are zeros."""
    dtype = float_type_of(weights)
    n, k = weights[0].shape
    shape = (n, len(share)) if role == "down" else (len(share), k)
    stack = np.zeros((len(weights), *shape), dtype)
    channels = np.s_[share.start : share.stop]

    def place(expert: int) -> None:
        whole = floats_of(weights[expert])
        part = whole[:, channels] if role == "down" else whole[channels]
        n, k = part.shape
        copy_into(stack[expert, :n, :k], part)

    # Decoding runs on Paddle's current device, so it stays in this thread.
    with ThreadPoolExecutor(_READERS) as pool:
        decodes = any(isinstance(weight.values, Matrices) for weight in weights)
        list((map if decodes else pool.map)(place, range(len(weights))))
    return stack


def float_type_of(weights: Sequence[Stored]) -> np.dtype[Any]:
    """The type of a stack of these weights: theirs if all are floats of one type, else float32."""
    dtypes = {np.float32 if isinstance(w.values, Matrices) else w.values.dtype for w in weights}
    return np.dtype(dtypes.pop() if len(dtypes) == 1 else np.float32)


def floats_of(weight: Stored) -> NDArray[Any]:
    """Refuses NaN and infinity."""
    if isinstance(weight.values, Matrices):
        return codec.decode(weight.values)
    largest_magnitude(weight.name, weight.values)
    return weight.values


def quantized(weight: Stored, method: str = "nearest") -> Matrices:
    if isinstance(weight.values, Matrices):
        return weight.values
    return codec.encode(weight.values, codec.global_scale_for(weight), method)
