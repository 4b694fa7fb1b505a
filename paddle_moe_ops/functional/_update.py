"""The checks that `update_` makes for packed and for unquantized experts alike."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import paddle
from paddle import Tensor

from paddle_moe_ops import _native
from paddle_moe_ops.functional._arguments import as_int, dtype_name, require_like
from paddle_moe_ops.functional._inplace import Write, clone


def expert_indices(indices: Iterable[int], count: int) -> list[int]:
    """Checks the `indices` of an `update_`, for a stack of `count` experts."""
    if not paddle.in_dynamic_mode():
        raise NotImplementedError("update_ cannot be traced to a static graph")
    listed = indices.numpy().tolist() if isinstance(indices, Tensor) else indices
    if not isinstance(listed, Iterable):
        raise TypeError(f"indices must be a list of integers, but is {type(indices).__name__}")
    checked = [as_int("each of indices", index) for index in listed]
    for index, times in Counter(checked).items():
        if not 0 <= index < count:
            raise ValueError(f"indices must be 0 to {count - 1}, but one is {index}")
        if times > 1:
            raise ValueError(f"indices must differ, but {index} is there {times} times")
    return checked


def require_counterpart(name: str, held: object, given: object, *, optional: bool = False) -> None:
    """An update cannot add a tensor to the experts, or remove one: a graph would not notice."""
    if given is not None and held is None:
        raise ValueError(f"{name} must be None, since these experts have none")
    if given is None and held is not None and not optional:
        raise ValueError(f"{name} must be given, since these experts have one")


def require_beside(name: str, tensor: Tensor, held: Tensor) -> None:
    if not tensor.place._equals(held.place):
        raise ValueError(
            f"{name} must be on {held.place} like the experts, but is on {tensor.place}"
        )


def bias_writes(
    held: Sequence[Tensor | None], given: Sequence[Tensor | None], indices: list[int]
) -> list[Write]:
    """For the biases of gate, up and down that `update_` was given."""
    writes = []
    for role, target, bias in zip(("gate", "up", "down"), held, given, strict=True):
        require_counterpart(name := f"{role}_bias", target, bias, optional=True)
        if target is not None and bias is not None:
            writes += float_writes(name, target, bias, indices)
    return writes


def float_writes(name: str, target: Tensor, value: Tensor, indices: list[int]) -> list[Write]:
    """Checks the new floats of `target[indices]`. Waits for the device."""
    require_like(name, value, (dtype_name(target.dtype),), [len(indices), *target.shape[1:]])
    if not indices:
        return []
    require_beside(name, value, target)
    value = clone(value)  # it may be a view of the target
    # The default global scale is the largest magnitude over a constant, so it shows a NaN too.
    if not np.isfinite(_native.call("global_scale", {name: value}, 0.0)[0].numpy()).all():
        raise ValueError(f"{name} holds NaN or infinity")
    return [Write(target, value, indices)]
