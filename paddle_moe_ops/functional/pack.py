"""Weights repacked for the kernels. The layout is private, and may change with any release."""

import math
import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from paddle import Tensor

from paddle_moe_ops import _native
from paddle_moe_ops.functional._arguments import as_precision, require_type
from paddle_moe_ops.functional._inplace import Write, clone, upload
from paddle_moe_ops.functional._update import require_beside
from paddle_moe_ops.functional.quantize import NVFP4Tensor

_FIRST_LAYOUT = 1  # that of release 0.1.0, whose pickles hold it and do not say so


@dataclass(frozen=True, eq=False, repr=False)
class PackedWeight:
    """What `pack_weight` returns. It shares no memory with its source."""

    _tiles: Tensor
    # One for each matrix that the pack interleaves row by row: a lone weight, or gate and up.
    _global_scales: tuple[Tensor, ...]
    _rows: int  # of one of those matrices
    _k: int
    _w4a8: bool = False

    @property
    def shape(self) -> list[int]:
        """`[N, K]` or `[E, N, K]`."""
        return [*self._tiles.shape[:-3], self._rows, self._k]

    @property
    def nbytes(self) -> int:
        """The memory that it takes."""
        return math.prod(self._tiles.shape) + sum(
            4 * math.prod(s.shape) for s in self._global_scales
        )

    def unpack(self) -> NVFP4Tensor:
        """The same values in the checkpoint layout. Codes under a zero scale come back as zeros."""
        return self._unpack(0)

    def _require_serves(self, name: str, precision: str) -> None:
        """W4A8 has packs of its own: FP8 tensor cores take their weights in another order."""
        if (as_precision(precision) == "w4a8") == self._w4a8:
            return
        if self._w4a8:
            raise ValueError(
                f"precision must be 'w4a8', for which {name} was packed, but is {precision!r}"
            )
        raise ValueError(f"precision 'w4a8' needs {name} to be packed with precision='w4a8'")

    def _unpack(self, matrix: int) -> NVFP4Tensor:
        sizes = (self._rows, self._k, len(self._global_scales), matrix)
        codes, scales = _native.call("unpack_v2", {"tiles": self._tiles}, *sizes, self._w4a8)
        return NVFP4Tensor(codes, scales, clone(self._global_scales[matrix]))

    def _matrix_write(self, matrix: int, codes: Tensor, scales: Tensor) -> Write:
        """Replaces the codes and block scales of one interleaved matrix, and keeps the other's."""
        new = NVFP4Tensor(codes, scales, self._global_scales[matrix])
        indices = range(len(self._global_scales))
        matrices = {f"matrix {i}": new if i == matrix else self._unpack(i) for i in indices}
        return Write(self._tiles, _pack_tiles(matrices, self._w4a8))

    def _expert_writes(self, indices: list[int], stacks: dict[str, NVFP4Tensor]) -> list[Write]:
        """Replace the experts at `indices`. `stacks` has each interleaved matrix, by its name."""
        shape = [len(indices), self._rows, self._k]
        for name, q in stacks.items():
            require_type(name, q, NVFP4Tensor)
            if q.shape != shape:
                raise ValueError(f"{name} must have shape {shape}, but has {q.shape}")
        if not indices:
            return []
        writes = []
        for (name, q), held in zip(stacks.items(), self._global_scales, strict=True):
            require_beside(name, q.codes, held)
            writes.append(Write(held, _global_scale_like(held, name, q), indices))
        return [*writes, Write(self._tiles, _pack_tiles(stacks, self._w4a8), indices)]

    def _map(self, change: Callable[[Tensor], Tensor]) -> "PackedWeight":
        scales = tuple(map(change, self._global_scales))
        return replace(self, _tiles=change(self._tiles), _global_scales=scales)

    def __getstate__(self) -> dict[str, Any]:
        """The checkpoint layout, which every release can pack."""
        matrices = map(self._unpack, range(len(self._global_scales)))
        tensors = [(q.codes, q.scales, q.global_scale) for q in matrices]
        return {"matrices": tensors, "w4a8": self._w4a8}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "matrices" in state:
            matrices = {f"matrix {i}": NVFP4Tensor(*q) for i, q in enumerate(state["matrices"])}
            state = vars(_pack(matrices, state["w4a8"]))
        elif _native.LAYOUT_VERSION != _FIRST_LAYOUT:
            raise pickle.UnpicklingError(
                "these weights were pickled by paddle_moe_ops 0.1.0, in a layout that has changed: "
                "unpack them with that release, and pack them again"
            )
        else:
            state["_tiles"] = state.pop("_units")  # that release's name
        vars(self).update(state)

    def __repr__(self) -> str:
        precision = "precision='w4a8', " * self._w4a8
        return f"PackedWeight(shape={self.shape}, {precision}place={self._tiles.place})"


def _global_scale_like(held: Tensor, name: str, q: NVFP4Tensor) -> Tensor:
    """The global scale of the stack `q`, for each matrix or for each row, whichever `held` is."""
    count, rows, _ = q.shape
    scales = np.broadcast_to(q.global_scale.numpy().reshape(count, -1), (count, rows))
    if not np.isfinite(scales).all():
        raise ValueError(f"the global scale of {name} holds NaN or infinity")
    if held.ndim == 1:
        if (scales != scales[:, :1]).any():
            raise ValueError(
                f"{name} has global scales that differ by row, but these experts were packed with "
                "one for each matrix: pack them with one for each row"
            )
        scales = scales[:, 0]
    return upload(scales.copy(), held.place)


def _pack_tiles(matrices: dict[str, NVFP4Tensor], w4a8: bool) -> Tensor:
    """Interleaves the rows of one or two matrices. Their names are for messages."""
    even, *odd = matrices.values()
    odd_tensors = (odd[0].codes, odd[0].scales) if odd else (None, None)
    tensors = {"codes": even.codes, "scales": even.scales}
    return _native.call("pack_v2", tensors, *odd_tensors, list(matrices), w4a8)[0]


def _pack(matrices: dict[str, NVFP4Tensor], w4a8: bool) -> PackedWeight:
    tiles = _pack_tiles(matrices, w4a8)
    rows, k = next(iter(matrices.values())).shape[-2:]
    global_scales = tuple(clone(q.global_scale) for q in matrices.values())
    return PackedWeight(tiles, global_scales, rows, k, w4a8)


def pack_weight(q: NVFP4Tensor, *, precision: str = "w4a16") -> PackedWeight:
    """Repack `[N, K]` or `[E, N, K]`, with N and K multiples of 16.

    Waits for the device, to refuse NaN and negative block scales with a `ValueError`.
    A pack for the `precision` "w4a8" serves that alone, and any other serves both of the others.
    On a GPU, the operators run "w4a8" only with Hopper's kernels.
    """
    require_type("q", q, NVFP4Tensor)
    if len(q.shape) > 3:
        raise ValueError(f"q must have shape [N, K] or [E, N, K], but has {q.shape}")
    return _pack({"q": q}, as_precision(precision) == "w4a8")
