"""Between FlashInfer's views and the dense, expert-first tensors under them. Nothing is copied."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from paddle import Tensor

from paddle_moe_ops import _native
from paddle_moe_ops._format import BLOCK_SIZE
from paddle_moe_ops.functional._arguments import require_dtype


class Layout(NamedTuple):
    shape: list[int]
    strides: list[int]

    @classmethod
    def of(cls, memory: Sequence[int], order: Sequence[int] | None = None) -> "Layout":
        """A dense array of the shape `memory`, with its axes shown in `order`."""
        axes = order or range(len(memory))
        return cls([memory[i] for i in axes], [math.prod(memory[i + 1 :]) for i in axes])

    def fits(self, tensor: Tensor) -> bool:
        if list(tensor.shape) != self.shape:
            return False
        axes = zip(self.shape, self.strides, tensor.strides, strict=True)
        return 0 in self.shape or all(size == 1 or ours == its for size, ours, its in axes)

    def view(self, tensor: Tensor, float8: bool = False) -> Tensor:
        return _native.call("view", {}, tensor, *self, float8)[0]

    def __str__(self) -> str:
        return f"shape {self.shape} with strides {self.strides}"


def expert_last(memory: Sequence[int]) -> Layout:
    return Layout.of(memory, (1, 2, 0))


def tiled(memory: Sequence[int]) -> Layout:
    """FlashInfer's six axes over swizzled scales `[E, padded rows, padded columns]`."""
    experts, rows, columns = memory
    return Layout.of((experts, rows // 128, columns // 4, 32, 4, 4), (3, 4, 1, 5, 2, 0))


def _dense(name: str, tensor: Tensor, memory: Sequence[int], *layouts: Layout) -> Tensor:
    if not any(layout.fits(tensor) for layout in layouts):
        raise ValueError(
            f"{name} must have {' or '.join(map(str, layouts))}, "
            f"but has {Layout(list(tensor.shape), list(tensor.strides))}"
        )
    if (view := Layout.of(memory).view(tensor)) is None:
        raise ValueError(f"{name} is empty, and Paddle 2.6 cannot make a view of that")
    return view


def matrices(name: str, tensor: Tensor, dtypes: tuple[str, ...], *, last: bool) -> Tensor:
    """`[E, rows, columns]`, of a tensor whose experts are its last axis or its first."""
    require_dtype(name, tensor, dtypes)
    shape = list(tensor.shape)
    if len(shape) != 3:
        raise ValueError(f"{name} must have three axes, but has shape {shape}")
    memory = [shape[2], *shape[:2]] if last else shape
    return _dense(name, tensor, memory, expert_last(memory) if last else Layout.of(memory))


class Operand(NamedTuple):
    """One side of a GEMM."""

    codes: Tensor  # [E, rows, K / 2]
    scales: Tensor  # swizzled

    @classmethod
    def of(cls, names: tuple[str, str], codes: Tensor, scales: Tensor, *, last: bool) -> "Operand":
        codes = matrices(names[0], codes, ("uint8",), last=last)
        experts, rows, half_k = codes.shape
        if 2 * half_k % BLOCK_SIZE:
            raise ValueError(f"K of {names[0]} must be a multiple of 16, but is {2 * half_k}")
        require_dtype(names[1], scales, ("float8_e4m3fn", "uint8"))
        memory = [experts, -(-rows // 128) * 128, -(-2 * half_k // (4 * BLOCK_SIZE)) * 4]
        layouts = Layout.of(memory), expert_last(memory), tiled(memory)
        return cls(codes, _dense(names[1], scales, memory, *layouts))
