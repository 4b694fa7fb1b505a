"""Quantizing the weights of Paddle's float layers, which are `[in, out]`.

They are sliced and transposed on the host. So the device holds one more matrix at a time, and
needs none of Paddle's kernels, which not every build has for every GPU.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import paddle
from numpy.typing import NDArray

from paddle_moe_ops import functional as F
from paddle_moe_ops.checkpoint import BFLOAT16_BITS
from paddle_moe_ops.functional._arguments import dtype_name
from paddle_moe_ops.nn.stacks import to_host

Weight: TypeAlias = "paddle.nn.Linear | paddle.Tensor | NDArray[Any]"
Stack: TypeAlias = "paddle.Tensor | NDArray[Any] | Sequence[Weight]"
Quantized = tuple[NDArray[Any], ...]  # the arguments of `NVFP4Tensor`, on the host
Upload = Callable[[NDArray[Any]], paddle.Tensor]

_BFLOAT16_INFINITY = 0x7F80
_STRIP = 16


def values_of(name: str, weight: Any, shape: Sequence[int | str]) -> Any:
    """The tensor or array of `weight`, checked but not read. A name in `shape` is any size."""
    # Not a subclass, such as a LoRA or a parallel one: its weight is not all that it computes.
    if type(weight) is paddle.nn.Linear:
        if weight.bias is not None:
            raise ValueError(f"{name} has a bias, which is not supported")
        weight = weight.weight
    if not isinstance(weight, (paddle.Tensor, np.ndarray)):
        raise TypeError(
            f"{name} must be a tensor or a plain paddle.nn.Linear, but is {type(weight).__name__}"
        )
    # Paddle gives bfloat16 to NumPy as uint16.
    if (dtype := dtype_name(weight.dtype)) not in ("bfloat16", "uint16", "float16", "float32"):
        raise TypeError(f"{name} must be bfloat16, float16 or float32, but is {dtype}")
    if len(weight.shape) != len(shape) or any(
        size != actual and not isinstance(size, str)
        for size, actual in zip(shape, weight.shape, strict=True)
    ):
        raise ValueError(
            f"{name} must have shape [{', '.join(map(str, shape))}], but has {list(weight.shape)}"
        )
    if 0 in weight.shape:
        raise ValueError(f"{name} is empty: its shape is {list(weight.shape)}")
    if isinstance(weight, paddle.Tensor) and not weight._is_initialized():
        raise ValueError(f"{name} holds no data")
    return weight


def read(name: str, weight: Weight, shape: Sequence[int | str]) -> NDArray[Any]:
    """The values of `weight` on the host."""
    values = values_of(name, weight, shape)
    array: NDArray[Any] = values.numpy() if isinstance(values, paddle.Tensor) else values
    return array.view(BFLOAT16_BITS) if array.dtype.name == "bfloat16" else array


def require_finite(name: str, array: NDArray[Any]) -> None:
    if array.dtype == BFLOAT16_BITS:
        finite = (array & 0x7FFF).max() < _BFLOAT16_INFINITY
    else:
        finite = np.isfinite(array).all()
    if not finite:
        raise ValueError(f"{name} holds NaN or infinity")


def as_float32(array: NDArray[Any]) -> NDArray[np.float32]:
    if array.dtype == BFLOAT16_BITS:
        return (array.astype(np.uint32) << 16).view(np.float32)
    return array.astype(np.float32)


def _is_list(name: str, stack: Stack, count: int) -> bool:
    is_list = isinstance(stack, (Sequence, paddle.nn.LayerList))
    if is_list and len(stack) != count:
        raise ValueError(f"{name} must hold {count} experts, but holds {len(stack)}")
    return is_list


def width_of(name: str, stack: Stack, count: int, rows: int) -> int:
    """How many columns the `count` matrices of `stack` have."""
    if _is_list(name, stack, count):
        return int(values_of(f"{name}[0]", stack[0], (rows, "I")).shape[-1])
    return int(values_of(name, stack, (count, rows, "I")).shape[-1])


def matrices_of(name: str, stack: Stack, count: int, *shape: int) -> Iterator[NDArray[Any]]:
    """Read the matrices of a stacked tensor, or of a list, in turn."""
    if not _is_list(name, stack, count):
        yield from read(name, stack, (count, *shape))
        return
    for index, weight in enumerate(stack):
        yield read(f"{name}[{index}]", weight, shape)


def _transposed(matrix: NDArray[Any]) -> NDArray[Any]:
    """In strips that stay in the cache: NumPy's own copy is up to 8 times slower."""
    out = np.empty(matrix.shape[::-1], matrix.dtype)
    for row in range(0, len(matrix), _STRIP):
        out[:, row : row + _STRIP] = matrix[row : row + _STRIP].T
    return out


def quantize(name: str, matrix: NDArray[Any], upload: Upload) -> Quantized:
    """`[K, N]` to the checkpoint's `[N, K]`, with a global scale of its own."""
    require_finite(name, matrix)
    return to_host(F.nvfp4_quantize(upload(_transposed(matrix))))


def quantize_each(name: str, matrices: Iterable[NDArray[Any]], upload: Upload) -> list[Quantized]:
    return [quantize(f"{name}[{i}]", matrix, upload) for i, matrix in enumerate(matrices)]


def split(matrix: Quantized, parts: int, axis: int) -> list[Quantized]:
    """Equal slices, which keep the whole's global scale."""
    codes, scales, global_scale = matrix
    slices = zip(np.split(codes, parts, axis), np.split(scales, parts, axis), strict=True)
    return [(*arrays, global_scale) for arrays in slices]


def stacked(matrices: Iterable[Quantized]) -> Quantized:
    return tuple(np.stack(arrays) for arrays in zip(*matrices, strict=True))
