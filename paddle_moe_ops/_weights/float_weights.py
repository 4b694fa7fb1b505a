"""Reading the weights of Paddle's float layers, which are `[in, out]`.

They are sliced and transposed on the host. So the device holds one more matrix at a time, and
needs none of Paddle's kernels, which not every build has for every GPU.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import paddle
from numpy.typing import NDArray

from paddle_moe_ops._arrays import from_paddle
from paddle_moe_ops.checkpoint.matrices import Stored
from paddle_moe_ops.functional._arguments import dtype_name

Weight: TypeAlias = "paddle.nn.Linear | paddle.Tensor | NDArray[Any]"
Stack: TypeAlias = "paddle.Tensor | NDArray[Any] | Sequence[Weight]"


def values_of(name: str, weight: Any, shape: Sequence[int | str]) -> Any:
    """The tensor or array of `weight`, checked but not read. A name in `shape` is any size."""
    # A subclass, such as a LoRA or a parallel one, computes more than a product with its weight.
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
    return from_paddle(values.numpy() if isinstance(values, paddle.Tensor) else values)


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


def stored(name: str, array: NDArray[Any]) -> list[Stored]:
    """A matrix, or those of a stack, as checkpoints have them: `[out, in]`."""
    if array.ndim == 2:
        return [Stored(name, array.T)]
    return [Stored(f"{name}[{index}]", matrix.T) for index, matrix in enumerate(array)]


def matrices_of(name: str, stack: Stack, count: int, *shape: int) -> list[Stored]:
    """Read the matrices of a stacked tensor, or of a list."""
    if not _is_list(name, stack, count):
        return stored(name, read(name, stack, (count, *shape)))
    labelled = {f"{name}[{index}]": weight for index, weight in enumerate(stack)}
    return [Stored(label, read(label, weight, shape).T) for label, weight in labelled.items()]
