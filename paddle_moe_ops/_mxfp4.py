"""MXFP4 as NVFP4, on NumPy arrays. Importing this needs no Paddle.

Both have the same E2M1 codes. MXFP4 has one E8M0 scale, 2^(byte - 127), for 32 of them. A row's
largest becomes the E4M3 scale 2^8, by the choice of its global scale, and the others keep their
distance from it. E4M3's powers of two go down to 2^-9.
"""

import warnings

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

MX_BLOCK_SIZE = 32
_BIAS, _NAN = 127, 0xFF  # of E8M0
_TOP, _SPAN = 8, 17  # the exponent of E4M3's largest power of two, and how far down they reach
_LOWEST_ANCHOR = _TOP + 1  # under which a global scale would be subnormal
_SCALES_AT_A_TIME = 1 << 18  # so that the temporaries stay in the cache

# By the distance from the anchor: the E4M3 byte twice, once for each half of a block.
_E4M3_PAIRS = np.repeat(
    np.exp2(_TOP - np.arange(_SPAN + 1.0)).astype(ml_dtypes.float8_e4m3fn), 2
).view(np.uint16)


def convert(
    name: str, codes: Bytes, scales: Bytes, *, exact: bool
) -> tuple[Bytes, Bytes, NDArray[np.float32]]:
    """NVFP4's codes, block scales and a global scale for each row, from `[N, K / 2]` and
    `[N, K / 32]`. The codes are those that were given, unless some had to be rounded.

    Args:
        name: of the scales, for messages.
        scales: without NaN, which `first_nan` finds.
        exact: refuse a row that spans more than E4M3, or else round its faint blocks and warn.
    """
    count, blocks = scales.shape
    pairs, anchors = np.empty((count, blocks), np.uint16), np.empty(count, np.uint8)
    given, rounded = codes, 0
    step = max(_SCALES_AT_A_TIME // max(blocks, 1), 1)
    for first in range(0, count, step):
        chunk = scales[first : first + step]
        anchor = chunk.max(axis=1, initial=_LOWEST_ANCHOR)
        distances = anchor[:, None] - chunk
        if distances.max(initial=0) > _SPAN:
            # Only these rows' codes are read: a block of zeros may have any scale.
            wide = np.flatnonzero(distances.max(axis=1) > _SPAN)
            held = given[first + wide].reshape(len(wide), blocks, -1)
            anchor[wide], distances[wide] = _without_zero_blocks(held, chunk[wide])
            faint = distances[wide] > _SPAN
            lowered, is_changed = _lowered(held[faint], distances[wide][faint] - _SPAN)
            if exact and is_changed.any():
                row = wide[np.nonzero(faint)[0][is_changed.argmax()]]
                raise ValueError(
                    f"the scales in row {first + row} of {name} span a factor of "
                    f"2^{distances[row].max()}, but NVFP4's can span only 2^{_SPAN}: "
                    "exact=False rounds the faint blocks"
                )
            if faint.any():
                codes = given.copy() if codes is given else codes
                held[faint] = lowered
                codes[first + wide] = held.reshape(len(wide), -1)
                rounded += int(is_changed.sum())
        anchors[first : first + step] = anchor
        _E4M3_PAIRS.take(distances, out=pairs[first : first + step], mode="clip")
    if rounded:
        warnings.warn(
            f"{rounded} of the {scales.size} blocks of {name} were rounded, as their scales are "
            f"under 2^-{_SPAN} of the largest in their rows. No weight moved by more than "
            f"2^-{_SPAN} of that scale",
            RuntimeWarning,
            stacklevel=3,
        )
    global_scales = np.ldexp(np.float32(1), anchors.astype(np.int32) - _BIAS - _TOP)
    return codes, pairs.view(np.uint8), global_scales


def first_nan(scales: Bytes) -> list[int] | None:
    """Its index, if there is one."""
    if scales.max(initial=0) != _NAN:
        return None
    return [int(i) for i in np.unravel_index(scales.argmax(), scales.shape)]


def _without_zero_blocks(codes: Bytes, scales: Bytes) -> tuple[Bytes, Bytes]:
    """The anchors and the distances of rows whose codes are `[rows, blocks, 16]`."""
    counts = (codes & 0x77).any(axis=2)
    anchors = scales.max(axis=1, initial=_LOWEST_ANCHOR, where=counts)
    return anchors, (anchors[:, None] - scales) * counts


def _lowered(codes: Bytes, shifts: Bytes) -> tuple[Bytes, NDArray[np.bool_]]:
    """Blocks `[n, 16]` over 2^shift, to the nearest code, and whether each had to be rounded."""
    nibbles = np.stack([codes & 15, codes >> 4], axis=-1)
    values = nibbles.view(ml_dtypes.float4_e2m1fn).astype(np.float64)
    values = np.ldexp(values, -shifts.astype(np.int32)[:, None, None])
    nearest = values.astype(ml_dtypes.float4_e2m1fn)
    low, high = np.moveaxis(nearest.view(np.uint8), -1, 0)
    return low | high << 4, (nearest.astype(np.float64) != values).any(axis=(1, 2))
