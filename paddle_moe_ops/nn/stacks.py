"""A layer's experts in its state dict: each projection as one stack, in the checkpoint layout."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paddle_moe_ops import functional as F
from paddle_moe_ops.checkpoint.families import Role
from paddle_moe_ops.functional._arguments import as_int
from paddle_moe_ops.functional.quantize import BLOCK_SIZE
from paddle_moe_ops.nn.packed_layer import State

PROJECTIONS: dict[Role, str] = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}


def keys(module: str) -> list[str]:
    """The names of codes, block scales and global scale: ModelOpt's."""
    return [f"{module}.weight{suffix}" for suffix in ("", "_scale", "_scale_2")]


def require_sizes(hidden_size: int, intermediate_size: int) -> None:
    for name, size in (("hidden_size", hidden_size), ("intermediate_size", intermediate_size)):
        if as_int(name, size) <= 0 or size % BLOCK_SIZE:
            raise ValueError(f"{name} must be a positive multiple of 16, but is {size}")


def named(prefix: str, stacks: Iterable[Iterable[NDArray[Any]]]) -> State:
    """The entries for the arrays of gate, up and down."""
    state: State = {}
    for projection, arrays in zip(PROJECTIONS.values(), stacks, strict=True):
        state.update(zip(keys(prefix + projection), arrays, strict=True))
    return state


def blank(count: int, hidden: int, intermediate: int) -> Iterator[tuple[NDArray[Any], ...]]:
    for n, k in ((intermediate, hidden), (intermediate, hidden), (hidden, intermediate)):
        codes, scales = (np.zeros((count, n, k // per), np.uint8) for per in (2, BLOCK_SIZE))
        yield codes, scales, np.ones(count, np.float32)


def unpacked(experts: F.PackedExperts) -> Iterator[tuple[NDArray[Any], ...]]:
    for q in experts.unpack():
        assert q is not None
        yield q.codes.numpy(), q.scales.numpy(), q.global_scale.numpy()


def require_like(name: str, array: NDArray[Any], blank: NDArray[Any]) -> None:
    """Check a loaded entry's dtype, and what packing does not: that its floats are finite."""
    if array.dtype != blank.dtype:
        raise TypeError(f"{name} must be {blank.dtype}, but is {array.dtype}")
    if array.dtype == np.float32 and not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite")
