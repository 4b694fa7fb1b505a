"""Weight matrices as files store them: floats, or NVFP4 in any producer's spelling."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from paddle_moe_ops._format import BLOCK_SIZE
from paddle_moe_ops.checkpoint.errors import CheckpointError, two_readings
from paddle_moe_ops.checkpoint.names import Location, Names
from paddle_moe_ops.checkpoint.shards import FLOATS, Shards

_FIRST_BAD_SCALE, _MINUS_ZERO = 0x7F, 0x80  # E4M3: 0x7F is NaN, and higher bytes are negative
_LARGEST_CODE = 6
LARGEST_PRODUCT = _LARGEST_CODE * 448  # of a code and a block scale
# Of a trained weight: float16's largest. An inverted global scale makes the largest weight
# 2688^2 / itself, which is past this for any matrix whose weights are under 110.
LARGEST_PLAUSIBLE = 65504


class Matrices(NamedTuple):
    """The arguments of `NVFP4Tensor`. Files have one global scale; MXFP4 gets one for each row."""

    codes: NDArray[np.uint8]
    scales: NDArray[np.uint8]
    global_scale: NDArray[np.float32]

    def rows(self, index: Any) -> "Matrices":
        """A view, indexed by all the axes before k."""
        global_scale = self.global_scale[index] if self.global_scale.ndim else self.global_scale
        return Matrices(self.codes[index], self.scales[index], global_scale)

    def columns(self, begin: int, end: int) -> "Matrices":
        """A view of whole blocks of k."""
        codes = self.codes[..., begin // 2 : end // 2]
        scales = self.scales[..., begin // BLOCK_SIZE : end // BLOCK_SIZE]
        return Matrices(codes, scales, self.global_scale)


@dataclass(frozen=True)
class Deferred:
    """Floats that `np.asarray` decodes anew each time, so that a layer's are never all held."""

    shape: tuple[int, ...]
    decode: Callable[[], NDArray[np.float32]]
    dtype = np.dtype(np.float32)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.decode(), dtype)

    def __getitem__(self, index: Any) -> NDArray[np.float32]:
        return np.asarray(self.decode()[index])


@dataclass(frozen=True)
class Stored:
    """A view `[..., N, K]` of the tensor `name`."""

    name: str
    values: Matrices | Deferred | NDArray[Any]
    location: Location | None = None  # if it is one matrix of a checkpoint

    @property
    def shape(self) -> tuple[int, ...]:
        if isinstance(self.values, Matrices):
            return (*self.values.codes.shape[:-1], 2 * self.values.codes.shape[-1])
        return self.values.shape

    def rows(self, index: Any) -> "Stored":
        values = self.values
        return replace(
            self, values=values.rows(index) if isinstance(values, Matrices) else values[index]
        )


def inverted_scale(name: str, largest: float, what: str = "weights") -> CheckpointError:
    return CheckpointError(
        f"{name} gives {what} of up to {largest:.3g}, so it seems to be inverted: a scale named "
        "global_scale divides, and all others multiply. Export the checkpoint again"
    )


def read_input_scale(shards: Shards, location: Location) -> float:
    """The activation scale as a multiplier, unchecked. A missing one is 0."""
    names, index = (
        Names(location.weight, shards),
        np.s_[()] if location.expert is None else location.expert,
    )
    if names.input_multiplier in shards:
        return float(location.read_scales(shards, names.input_multiplier)[index])
    if names.input_divisor in shards:
        with np.errstate(all="ignore"):
            return float(np.float32(1) / location.read_scales(shards, names.input_divisor)[index])
    return 0.0


def read_global_scale(shards: Shards, weight: str) -> NDArray[np.float32]:
    """That of an NVFP4 matrix, as a multiplier. Refuses one that is not finite, or is inverted."""
    names = Names(weight, shards)
    name, multiplier = _multipliers(shards, Location(weight, (1, 1)))
    if _may_be_inverted(multiplier):
        codes, scales = (shards.entry(part).data for part in (names.codes, names.block_scales))
        _require_upright(name, Matrices(codes, scales, multiplier))
    return multiplier


def read_weight(
    shards: Shards, weight: str, shape: tuple[int, ...], *, transposed: bool = False
) -> Stored:
    """Read and check `weight`, of `shape` `[..., N, K]`. If `transposed`, the file has K first."""
    return read_part(shards, Location(weight, shape, transposed))


def read_part(shards: Shards, location: Location) -> Stored:
    """Read and check the location's rows, of all the experts if it is in a stack."""
    weight, (*stack, n, k) = location.weight, location.shape
    names, rows = Names(weight, shards), np.s_[..., location.rows, :]

    def read(name: str, dtypes: tuple[str, ...], per_element: int) -> NDArray[Any]:
        if location.transposed:
            return shards.read(name, dtypes, (*stack, k // per_element, n)).swapaxes(-1, -2)
        return shards.read(name, dtypes, (*stack, n, k // per_element))

    is_compressed = names.codes != weight or (weight not in shards and names.divisor in shards)
    if not is_compressed and (dtype := shards.dtype(weight)) != "U8":
        if dtype.startswith("F8"):
            raise CheckpointError(f"{weight} is FP8 ({dtype}), but of FP8 only E4M3 can be read")
        if names.block_scales in shards:
            raise CheckpointError(f"{weight} is {dtype}, yet has scales: it is not packed NVFP4")
        return Stored(weight, read(weight, FLOATS, 1)[rows])

    codes = read(names.packed if is_compressed else weight, ("U8",), 2)
    scales = read(names.block_scales, ("F8_E4M3", "U8"), BLOCK_SIZE).view(np.uint8)
    if scales[rows].max() >= _FIRST_BAD_SCALE:
        in_file = scales.swapaxes(-1, -2) if location.transposed else scales
        bad = np.argwhere((in_file >= _FIRST_BAD_SCALE) & (in_file != _MINUS_ZERO))
        if len(bad):
            raise CheckpointError(f"{names.block_scales} is NaN or negative at {bad[0].tolist()}")
    name, multipliers = _multipliers(shards, location)
    matrices = Matrices(codes[rows], scales[rows], multipliers)
    for index in np.argwhere(_may_be_inverted(multipliers)):
        _require_upright(name, matrices.rows(tuple(index)))
    return Stored(weight, matrices)


def _multipliers(shards: Shards, location: Location) -> tuple[str, NDArray[np.float32]]:
    """The tensor with the global scales, and those. Its name alone says whether they divide."""
    names = Names(location.weight, shards)
    has_multiplier = names.multiplier in shards
    divides = names.divisor in shards or (names.packed in shards and not has_multiplier)
    name = names.divisor if divides else names.multiplier
    stored = location.read_scales(shards, name)
    with np.errstate(all="ignore"):
        multipliers = np.array(1 / stored if divides else stored, np.float32)
    if (bad := ~(np.isfinite(stored) & (multipliers >= 0) & (multipliers < np.inf))).any():
        raise CheckpointError(f"{name} is {stored[bad][0]}")
    if divides and has_multiplier:
        rivals = location.read_scales(shards, names.multiplier)
        if not np.allclose(rivals, multipliers, rtol=1e-6, atol=0):
            raise two_readings("the global scale", names.multiplier, name)
    return name, multipliers


def _may_be_inverted(multipliers: NDArray[np.float32]) -> NDArray[np.bool_]:
    return multipliers > LARGEST_PLAUSIBLE / LARGEST_PRODUCT


def _require_upright(name: str, matrix: Matrices) -> None:
    # Masking the sign bits leaves bytes that order like magnitudes.
    scale = (matrix.scales & 0x7F).max().view(ml_dtypes.float8_e4m3fn)
    largest = float(matrix.global_scale) * float(scale) * _LARGEST_CODE
    if largest > LARGEST_PLAUSIBLE and (matrix.codes & 0x77).any():  # a pruned one has any scales
        raise inverted_scale(name, largest)
