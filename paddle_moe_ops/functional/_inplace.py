"""Moving bytes to and within a device, with none of Paddle's kernels: not every build has them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.base.framework import EagerParamBase

from paddle_moe_ops import _native
from paddle_moe_ops._arrays import for_paddle


class Write(NamedTuple):
    """`target[rows] = source`, or without rows, `target[...] = source`. They must not overlap."""

    target: Tensor
    source: Tensor
    rows: Sequence[int] = ()


def overwrite(writes: Sequence[Write]) -> None:
    """Do all the writes or none, on the current stream. The targets keep their addresses.

    It is one native call, so neither Ctrl-C nor another Python thread can come between two writes.
    """
    if not all(w.target.is_contiguous() and w.source.is_contiguous() for w in writes):
        raise ValueError("a strided view cannot be updated in place")
    targets, sources = [w.target for w in writes], [w.source for w in writes]
    _native.call("overwrite", {}, targets, sources, [list(w.rows) for w in writes])


def upload(array: NDArray[Any], place: Any = None) -> Tensor:
    """To `place`, or else to the current device."""
    tensor = paddle.to_tensor(for_paddle(array), place=place)
    # Asked for any GPU, Paddle 3 puts an array of one number on its current device.
    return tensor if place is None or tensor.place._equals(place) else tensor._copy_to(place, True)


def clone(tensor: Tensor) -> Tensor:
    """A dense copy."""
    return _native.call("copy", {"tensor": tensor})[0]


def empty_like(like: Tensor, shape: Sequence[int]) -> Tensor:
    """Uninitialized memory with the dtype and the device of `like`."""
    return _native.call("empty_like", {"like": like}, list(shape))[0]


def view_bytes(tensor: Tensor, shape: Sequence[int], *, float8: bool = False) -> Tensor:
    """A dense tensor of one-byte elements under another shape, as uint8 or float8_e4m3fn."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return _native.call("view", {"tensor": tensor}, list(shape), strides, float8)[0]


def as_parameter(tensor: Tensor) -> Tensor:
    """A parameter that shares the memory of `tensor`."""
    parameter = EagerParamBase(tensor.shape, tensor.dtype, trainable=False)
    tensor._share_underline_tensor_to(parameter)
    return parameter
