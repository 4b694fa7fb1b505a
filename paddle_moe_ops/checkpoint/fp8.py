"""Decoding the FP8 matrices that a mixed-precision checkpoint has beside its NVFP4 ones."""

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.checkpoint.matrices import LARGEST_PLAUSIBLE, Names, inverted_scale
from paddle_moe_ops.checkpoint.shards import Shards

_BLOCK = 128  # of block-wise FP8, the only scheme whose last block may be partial


def decode(shards: Shards, weight: str) -> NDArray[np.float32]:
    """Each element times its scale, in float32, for the caller to round to the type that it keeps.

    There is a scale for the matrix, for each row or for each block. MXFP8's are powers of two.
    """
    shape = shards.entry(weight).shape
    values = shards.read(weight, ("F8_E4M3",), shape).astype(np.float32)
    # Despite its name, weight_scale_inv multiplies too.
    spellings = f"{weight}_scale_inv", f"{weight}_scale", Names(weight).short_scale
    name = next((name for name in spellings if name in shards), spellings[1])
    stored = shards.entry(name)
    are_exponents = stored.dtype in ("U8", "F8_E8M0")  # which no producer stores as divisors
    if are_exponents:
        scales = stored.data.view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
    else:
        scales = shards.read_float32(name, stored.shape)
    scales = scales.reshape(stored.shape[0] if stored.shape else 1, -1)
    for axis, (size, count) in enumerate(zip(shape, scales.shape, strict=True)):
        block = _BLOCK if count == -(-size // _BLOCK) else size // count
        if block != _BLOCK and size % count:
            raise CheckpointError(
                f"{name} has shape {list(stored.shape)}, which does not tile {list(shape)}"
            )
        if count > 1:
            scales = scales.take(np.arange(size) // block, axis)
    values *= scales
    largest = float(max(values.max(initial=0), -values.min(initial=0)))
    if not are_exponents and LARGEST_PLAUSIBLE < largest < np.inf:
        raise inverted_scale(name, largest)
    return values
