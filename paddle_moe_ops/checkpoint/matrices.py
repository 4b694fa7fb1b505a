"""Weight matrices as files store them: floats, or NVFP4 in either producer's spelling."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from paddle_moe_ops._format import BLOCK_SIZE
from paddle_moe_ops.checkpoint.errors import CheckpointError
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
class Stored:
    """A view `[..., N, K]` of the tensor `name`."""

    name: str
    values: Matrices | NDArray[Any]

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


class Names(NamedTuple):
    """The tensors that may stand for one weight."""

    weight: str

    @property
    def _stem(self) -> str:
        # A stack is a parameter of its own, not a module's weight: experts.down_proj_weight_scale.
        return self.weight if self.weight.endswith(".weight") else f"{self.weight}_weight"

    @property
    def block_scales(self) -> str:
        return f"{self._stem}_scale"

    @property
    def short_scale(self) -> str:
        """DeepSeek-V4's block scales, of MXFP4 or FP8."""
        return f"{self._stem.removesuffix('weight')}scale"

    @property
    def multiplier(self) -> str:
        """ModelOpt's global scale."""
        return f"{self._stem}_scale_2"

    @property
    def packed(self) -> str:
        """compressed-tensors' codes."""
        return f"{self._stem}_packed"

    @property
    def divisor(self) -> str:
        """compressed-tensors' global scale."""
        return f"{self._stem}_global_scale"

    @property
    def input_multiplier(self) -> str:
        """ModelOpt's activation scale."""
        return f"{self._stem.removesuffix('weight')}input_scale"

    @property
    def input_divisor(self) -> str:
        """compressed-tensors' activation scale."""
        return f"{self._stem.removesuffix('weight')}input_global_scale"

    def is_in(self, shards: Shards) -> bool:
        return self.weight in shards or self.packed in shards

    def is_float(self, shards: Shards) -> bool:
        """Refuses a weight that is missing."""
        is_plain = self.packed not in shards and self.block_scales not in shards
        return is_plain and shards.dtype(self.weight) in FLOATS

    def is_fp8(self, shards: Shards) -> bool:
        return self.weight in shards and shards.dtype(self.weight) == "F8_E4M3"

    def all(self) -> Iterator[str]:
        yield from (self.weight, self.block_scales, self.multiplier, self.packed, self.divisor)
        yield from (self.input_multiplier, self.input_divisor)


def inverted_scale(name: str, largest: float, what: str = "weights") -> CheckpointError:
    return CheckpointError(
        f"{name} gives {what} of up to {largest:.3g}, so it seems to be inverted: a scale named "
        "global_scale divides, and all others multiply. Export the checkpoint again"
    )


def _scalar(shards: Shards, name: str) -> NDArray[np.float32]:
    return shards.read(name, FLOATS, ()).astype(np.float32)


def read_input_scale(shards: Shards, weight: str) -> float:
    """The activation scale as a multiplier, unchecked. A missing one is 0."""
    names = Names(weight)
    if names.input_multiplier in shards:
        return float(_scalar(shards, names.input_multiplier))
    if names.input_divisor in shards:
        with np.errstate(all="ignore"):
            return float(np.float32(1) / _scalar(shards, names.input_divisor))
    return 0.0


def read_global_scale(shards: Shards, weight: str) -> NDArray[np.float32]:
    """That of an NVFP4 weight, as a multiplier. Refuses one that is not finite, or is inverted."""
    names = Names(weight)
    is_compressed = names.packed in shards
    name = names.divisor if is_compressed else names.multiplier
    stored = _scalar(shards, name)
    with np.errstate(all="ignore"):
        multiplier = np.asarray(1 / stored if is_compressed else stored, np.float32)
    if not (np.isfinite(stored) and 0 <= multiplier < np.inf):
        raise CheckpointError(f"{name} is {stored}")
    if float(multiplier) * LARGEST_PRODUCT > LARGEST_PLAUSIBLE:
        # Masking the sign bits leaves bytes that order like magnitudes.
        scale = (shards.entry(names.block_scales).data & 0x7F).max().view(ml_dtypes.float8_e4m3fn)
        largest = float(multiplier) * float(scale) * _LARGEST_CODE
        codes = shards.entry(names.packed if is_compressed else weight).data
        if largest > LARGEST_PLAUSIBLE and (codes & 0x77).any():  # a pruned matrix has any scales
            raise inverted_scale(name, largest)
    return multiplier


def read_weight(
    shards: Shards, weight: str, shape: tuple[int, ...], *, transposed: bool = False
) -> Stored:
    """Read and check `weight`, of `shape` `[..., N, K]`. If `transposed`, the file has K first."""
    names = Names(weight)
    *stack, n, k = shape

    def read(name: str, dtypes: tuple[str, ...], per_element: int) -> NDArray[Any]:
        if transposed:
            return shards.read(name, dtypes, (*stack, k // per_element, n)).swapaxes(-1, -2)
        return shards.read(name, dtypes, (*stack, n, k // per_element))

    is_compressed = names.packed in shards
    if not is_compressed and (dtype := shards.dtype(weight)) != "U8":
        if dtype.startswith("F8"):
            raise CheckpointError(f"{weight} is FP8 ({dtype}), not NVFP4")
        if names.block_scales in shards:
            raise CheckpointError(f"{weight} is {dtype}, yet has scales: it is not packed NVFP4")
        return Stored(weight, read(weight, FLOATS, 1))

    codes = read(names.packed if is_compressed else weight, ("U8",), 2)
    scales = read(names.block_scales, ("F8_E4M3", "U8"), BLOCK_SIZE).view(np.uint8)
    if scales.max() >= _FIRST_BAD_SCALE:
        in_file = scales.swapaxes(-1, -2) if transposed else scales
        bad = np.argwhere((in_file >= _FIRST_BAD_SCALE) & (in_file != _MINUS_ZERO))
        if len(bad):
            raise CheckpointError(f"{names.block_scales} is NaN or negative at {bad[0].tolist()}")
    return Stored(weight, Matrices(codes, scales, read_global_scale(shards, weight)))
