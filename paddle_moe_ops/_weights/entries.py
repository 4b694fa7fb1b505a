"""The entries of a state dict: their names, which are ModelOpt's, and the values that they take."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from paddle_moe_ops._arrays import BFLOAT16, FLOAT_TYPES, from_paddle
from paddle_moe_ops._format import BLOCK_SIZE, is_usable_scale
from paddle_moe_ops.checkpoint.matrices import Matrices
from paddle_moe_ops.checkpoint.shards import largest_magnitude, require_indices
from paddle_moe_ops.functional._arguments import dtype_name
from paddle_moe_ops.functional.experts import usable_input_scales

# What follows a module's prefix in a key. WEIGHT is the codes, or the floats if it is unquantized.
WEIGHT, SCALES, GLOBAL_SCALE = "weight", "weight_scale", "weight_scale_2"
BIAS, INPUT_SCALE = "bias", "input_scale"

State = dict[str, NDArray[Any]]

_FIRST_BAD_SCALE, _MINUS_ZERO = 0x7F, 0x80  # E4M3's NaN, after which come the negative numbers


class Entry(NamedTuple):
    """The form of one key's value."""

    shape: tuple[int, ...]
    dtype: type[np.generic] | None  # None for bfloat16, float16 or float32, whichever is loaded
    default: int = 0  # each element's value while the entry is missing
    matrix: str = "the weight"  # what messages call the matrix that it belongs to
    experts: int = 0  # if its values are experts' ids, how many there are

    def blank(self) -> NDArray[Any]:
        make = np.ones if self.default else np.zeros  # zeros take no memory until written
        return make(self.shape, self.dtype or BFLOAT16)

    def checked(self, key: str, array: NDArray[Any]) -> NDArray[Any]:
        """`array` as the store is to hold it. What passes here is never refused by packing."""
        if array.shape != self.shape:
            raise ValueError(
                f"{key} must have shape {list(self.shape)}, but has {list(array.shape)}"
            )
        if self.dtype is None:
            if array.dtype not in FLOAT_TYPES:
                raise TypeError(f"{key} must be bfloat16, float16 or float32, but is {array.dtype}")
            largest_magnitude(key, array)
        elif array.dtype != self.dtype:
            raise TypeError(f"{key} must be {np.dtype(self.dtype)}, but is {array.dtype}")
        elif self.experts:
            require_indices(key, array, self.experts)
        elif key.endswith(INPUT_SCALE):
            if array.ndim == 0 and not is_usable_scale(array):
                raise ValueError(f"{key} must be a positive, normal number, but is {array}")
            return usable_input_scales(key, array) if array.ndim else array
        elif key.endswith(SCALES):
            if len(bad := np.argwhere((array >= _FIRST_BAD_SCALE) & (array != _MINUS_ZERO))):
                raise ValueError(
                    f"{self.matrix} has a NaN or negative block scale, "
                    f"at {bad[0].tolist()} of {key}"
                )
        elif self.dtype is np.float32 and not np.isfinite(array).all():
            raise ValueError(f"{key} must be finite")
        return array


def matrix_entries(
    prefix: str,
    shape: tuple[int, ...],
    quantized: bool,
    matrix: str = "the weight",
    *,
    row_scales: bool = False,
) -> dict[str, Entry]:
    """Of matrices `[..., N, K]`, with a global scale for each matrix, or for each row."""
    if not quantized:
        return {prefix + WEIGHT: Entry(shape, None)}
    *rows, k = shape
    return {
        prefix + WEIGHT: Entry((*rows, k // 2), np.uint8),
        prefix + SCALES: Entry((*rows, k // BLOCK_SIZE), np.uint8, matrix=matrix),
        prefix + GLOBAL_SCALE: Entry(
            shape[:-1] if row_scales else shape[:-2], np.float32, default=1
        ),
    }


def nvfp4_state(matrices: Matrices) -> State:
    return {WEIGHT: matrices.codes, SCALES: matrices.scales, GLOBAL_SCALE: matrices.global_scale}


def host_copy(value: Any) -> NDArray[Any]:
    """A tensor or an array as a new array. float8 becomes its bytes, as block scales are held."""
    is_float8 = "float8_e4m3fn" in str(getattr(value, "dtype", ""))
    array = np.array(value.numpy() if isinstance(value, Tensor) else value, order="C")
    return array.view(np.uint8) if is_float8 else from_paddle(array)


def numpy_type(tensor: Tensor) -> np.dtype[Any]:
    return np.dtype(dtype_name(tensor.dtype))  # ml_dtypes has taught NumPy the name "bfloat16"


def converted_exactly(floats: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any] | None:
    """`floats` in another float type, or None if that would change a value."""
    if floats.dtype == dtype:
        return floats
    exact = floats.astype(np.float32)
    with np.errstate(over="ignore"):
        converted = exact.astype(dtype)
    return converted if np.array_equal(converted.astype(np.float32), exact) else None


def in_one_type(floats: State, preferred: np.dtype[Any]) -> State:
    """All in the `preferred` float type if that holds their values, and otherwise in float32."""
    converted = {}
    for key, array in floats.items():
        if (exact := converted_exactly(array, preferred)) is None:
            return {key: array.astype(np.float32) for key, array in floats.items()}
        converted[key] = exact
    return converted


class DroppedCodes(NamedTuple):
    """The codes that lie under zero block scales, for which a pack has no place.

    They mean nothing for now, but a later load may bring their scales.
    """

    blocks: NDArray[np.intp]  # flat indices
    codes: NDArray[np.uint64]  # of each of those blocks

    @classmethod
    def of(cls, codes: NDArray[np.uint8], scales: NDArray[np.uint8]) -> "DroppedCodes":
        blocks = np.flatnonzero(_is_zero(scales))
        dropped = _by_block(np.ascontiguousarray(codes))[blocks]
        return cls(blocks[dropped != 0], dropped[dropped != 0])

    def restore(self, codes: NDArray[np.uint8], scales: NDArray[np.uint8]) -> None:
        """Put them back into unpacked `codes`, except where `update_` has set the block since."""
        unset = _is_zero(scales.reshape(-1)[self.blocks])
        _by_block(codes)[self.blocks[unset]] = self.codes[unset]


def _is_zero(scales: NDArray[np.uint8]) -> NDArray[np.bool_]:
    return ~(scales & 0x7F).astype(bool)  # of either sign


def _by_block(codes: NDArray[np.uint8]) -> NDArray[np.uint64]:
    return codes.reshape(-1).view(np.uint64)
