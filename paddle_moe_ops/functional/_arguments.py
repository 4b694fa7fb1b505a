"""Checks of the arguments that the native code does not get to see."""

import numbers
import operator
from typing import Any

import numpy as np

from paddle_moe_ops._native import require_tensor


def require_type(name: str, value: object, expected: type) -> None:
    if not isinstance(value, expected):
        raise TypeError(
            f"{name} must be of type {expected.__name__}, but is {type(value).__name__}"
        )


def as_int(name: str, value: Any) -> int:
    if type(value) is not int:
        if not isinstance(value, np.integer):
            raise TypeError(f"{name} must be an integer, but is {type(value).__name__}")
        value = operator.index(value)
    if not -(2**63) <= value < 2**63:
        raise ValueError(f"{name} must fit 64 bits, but is {value}")
    return int(value)


def as_float(name: str, value: object) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, but is {type(value).__name__}")
    return float(value)


def as_precision(precision: str) -> str:
    if precision not in ("w4a16", "w4a4", "w4a8"):
        raise ValueError(f"precision must be 'w4a16', 'w4a4' or 'w4a8', but is {precision!r}")
    return precision


def dtype_name(dtype: Any) -> str:
    """The common name of a dtype, be it a string, Paddle's or NumPy's."""
    return str(getattr(dtype, "__name__", dtype)).removeprefix("paddle.")


def require_dtype(name: str, tensor: Any, dtypes: tuple[str, ...]) -> None:
    require_tensor(name, tensor)
    if (dtype := dtype_name(tensor.dtype)) not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(dtypes)}, but is {dtype}")


def require_like(name: str, tensor: Any, dtypes: tuple[str, ...], *shapes: list[int]) -> None:
    """The message gives the first of the shapes. The others are tolerated."""
    require_dtype(name, tensor, dtypes)
    if list(tensor.shape) not in shapes:
        raise ValueError(f"{name} must have shape {shapes[0]}, but has {list(tensor.shape)}")
