"""Weights repacked for the kernels. The layout is private, and may change with any release."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from paddle import Tensor

from paddle_moe_ops import _native
from paddle_moe_ops.functional._arguments import require_type
from paddle_moe_ops.functional.quantize import NVFP4Tensor


@dataclass(frozen=True, eq=False, repr=False)
class PackedWeight:
    """What `pack_weight` returns. It shares no memory with its source."""

    _units: Tensor
    _global_scales: tuple[Tensor, ...]  # of each part; two parts (gate and up) alternate their rows
    _rows: int  # of one part
    _k: int

    @property
    def shape(self) -> list[int]:
        """`[N, K]` or `[E, N, K]`."""
        return [*self._units.shape[:-3], self._rows, self._k]

    @property
    def nbytes(self) -> int:
        """The memory that it takes."""
        return math.prod(self._units.shape) + sum(
            4 * math.prod(s.shape) for s in self._global_scales
        )

    def unpack(self) -> NVFP4Tensor:
        """The same values in the checkpoint layout. Codes under a zero scale come back as zeros."""
        return self._unpack(0)

    def _unpack(self, part: int) -> NVFP4Tensor:
        sizes = (self._rows, self._k, len(self._global_scales), part)
        codes, scales = _native.call("unpack", {"units": self._units}, *sizes)
        return NVFP4Tensor(codes, scales, _copy(self._global_scales[part]))

    def _map(self, change: Callable[[Tensor], Tensor]) -> "PackedWeight":
        scales = tuple(map(change, self._global_scales))
        return replace(self, _units=change(self._units), _global_scales=scales)

    def __repr__(self) -> str:
        return f"PackedWeight(shape={self.shape}, place={self._units.place})"


def _copy(tensor: Tensor) -> Tensor:
    return _native.call("copy", {"global_scale": tensor})[0]


def _pack(**parts: NVFP4Tensor) -> PackedWeight:
    even, *odd = parts.values()
    odd_tensors = (odd[0].codes, odd[0].scales) if odd else (None, None)
    tensors = {"codes": even.codes, "scales": even.scales}
    (units,) = _native.call("pack", tensors, *odd_tensors, list(parts))
    rows, k = even.shape[-2:]
    return PackedWeight(units, tuple(_copy(q.global_scale) for q in parts.values()), rows, k)


def pack_weight(q: NVFP4Tensor) -> PackedWeight:
    """Repack `[N, K]` or `[E, N, K]`, with N and K multiples of 16.

    Waits for the device, to refuse NaN and negative block scales with a `ValueError`.
    """
    require_type("q", q, NVFP4Tensor)
    if len(q.shape) > 3:
        raise ValueError(f"q must have shape [N, K] or [E, N, K], but has {q.shape}")
    return _pack(q=q)
