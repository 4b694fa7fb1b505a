"""Decoding FP8 matrices: a block-FP8 checkpoint's, and those that lie beside NVFP4 ones."""

import math

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.checkpoint.matrices import LARGEST_PLAUSIBLE, inverted_scale
from paddle_moe_ops.checkpoint.names import Location, Names
from paddle_moe_ops.checkpoint.shards import FLOATS, Shards, largest_magnitude

# The rows and columns under a scale of block-wise FP8, unless the config gives others. It is the
# only scheme whose last block may be partial.
Block = tuple[int, int]
BLOCK = (128, 128)


def decode(shards: Shards, weight: str, block: Block | None = None) -> NDArray[np.float32]:
    """`decode_at`, for a weight that is one matrix."""
    return decode_at(shards, Location(weight, shards.entry(weight).shape), block)


def decode_at(
    shards: Shards, location: Location, block: Block | None = None
) -> NDArray[np.float32]:
    """Each element times its scale, in float32, for the caller to round to the type that it keeps.

    There is a scale for the matrix, for each row or for each block. MXFP8's are powers of two.
    """
    weight, (*stack, n, k) = location.weight, location.shape
    names = Names(weight, shards)
    if names.multiplier in shards or names.divisor in shards:
        raise CheckpointError(f"{weight} is FP8, yet has a global scale, as packed NVFP4 does")
    codes = shards.read(
        weight, ("F8_E4M3",), (*stack, *((k, n) if location.transposed else (n, k)))
    )
    codes = codes[location.expert] if stack else codes
    values = (codes.T if location.transposed else codes)[location.rows].astype(np.float32)

    name = names.fp8_scales
    are_exponents = shards.dtype(name) in ("U8", "F8_E8M0")  # which no producer stores as divisors
    scales = _matrix_scales(shards, name, location, are_exponents)
    tall, wide = (block or BLOCK)[:: -1 if location.transposed else 1]  # it is in the file's order
    if location.parts > 1 and scales.ndim > 1 and scales.size == location.parts:
        # Only block-wise FP8 has a block size in its config, exponents, or this name.
        is_blockwise = block or are_exponents or name.endswith("_scale_inv")
        if (len(scales), scales.size // len(scales)) != (-(-n // tall), -(-k // wide)):
            scales = scales.ravel()  # no grid of blocks, so one for gate and one for up
        elif len(scales) == 1 and not is_blockwise and scales.min() != scales.max():
            raise CheckpointError(
                f"{name} has shape {list(shards.entry(name).shape)}, which fits both a scale "
                f"each for gate and up, and one for each block of {wide} inputs"
            )
    is_tiled = scales.ndim > 1 and math.prod(scales.shape[1:]) == -(-k // wide)
    scales = scales.reshape(len(scales) if scales.ndim else 1, -1)
    rows = _row_tiles(name, location, len(scales), tall, is_tiled)
    columns = _tiles(k, scales.shape[1], wide)
    if rows is None or columns is None:
        raise CheckpointError(
            f"{name} has shape {list(shards.entry(name).shape)}, "
            f"which does not tile {list(shards.entry(weight).shape)}"
        )
    scales = scales[rows[location.rows]]
    values *= scales if scales.shape[1] == 1 else scales.take(columns, 1)
    largest = float(max(values.max(initial=0), -values.min(initial=0)))
    if not are_exponents and LARGEST_PLAUSIBLE < largest < np.inf:
        raise inverted_scale(name, largest)
    return values


def _matrix_scales(
    shards: Shards, name: str, location: Location, are_exponents: bool
) -> NDArray[np.float32]:
    """Those of the location's expert, with N first."""
    stored = shards.entry(name)
    if not are_exponents and len(stored.shape) < 2 and math.prod(stored.shape) <= location.parts:
        scales = location.read_scales(shards, name)  # which may be the parts' or the experts'
        scales = np.asarray(scales[location.expert] if scales.ndim else scales)
    else:
        scales = shards.read(name, (stored.dtype,) if are_exponents else FLOATS, stored.shape)
        if location.expert is not None and scales.size > 1:
            if len(scales) != location.shape[0]:
                raise CheckpointError(
                    f"{name} has shape {list(stored.shape)}, for {location.shape[0]} experts"
                )
            scales = scales[location.expert, ...]
    if are_exponents:
        scales = scales.view(ml_dtypes.float8_e8m0fnu)
    else:
        largest_magnitude(name, scales)
    return (scales.T if location.transposed else scales).astype(np.float32)


def _tiles(
    size: int, count: int, block: int, may_be_partial: bool = True
) -> NDArray[np.int_] | None:
    """For each of `size` elements, which of `count` scales it has."""
    if may_be_partial and count == -(-size // block):
        return np.arange(size) // block
    return None if not count or size % count else np.arange(size) // (size // count)


def _row_tiles(
    name: str, location: Location, count: int, block: int, is_tiled: bool
) -> NDArray[np.int_] | None:
    n, parts = location.shape[-2], location.parts
    width = n // parts
    if location.interleaved:
        if count == parts and not is_tiled:
            return np.arange(n) % parts
    elif is_tiled and parts > 1 and width % block and count == parts * -(-width // block):
        # Gate and up were quantized apart and then joined, so each has a partial block.
        if count == -(-n // block):
            raise CheckpointError(
                f"{name} fits both blocks that begin anew at the up projection, and blocks that "
                "run on from gate into up"
            )
        return np.arange(n) // width * (count // parts) + np.arange(n) % width // block
    return _tiles(n, count, block, is_tiled)
