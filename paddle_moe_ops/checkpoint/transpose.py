"""Copying matrices that a file or a Paddle layer holds transposed."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_BAND = 256  # columns at a time: one cache line of each must fit in L1
_CACHE_LINE = 64


def copy_into(to: NDArray[Any], matrix: NDArray[Any]) -> None:
    """`to[...] = matrix`, but several times as fast if the latter is a transposed view.

    Such a view's column stride is often a power of two, so its columns map to the same few cache
    sets. Each band of columns goes through a buffer whose stride is an odd number of cache lines.
    """
    rows, columns = matrix.shape
    if matrix.strides[1] == matrix.itemsize:
        to[...] = matrix
        return
    if to.dtype == matrix.dtype:  # NumPy moves its own types faster than ml_dtypes'
        to, matrix = (array.view(f"u{array.itemsize}") for array in (to, matrix))
    lines = -(-rows * matrix.itemsize // _CACHE_LINE) | 1
    buffer = np.empty((_BAND, lines * _CACHE_LINE // matrix.itemsize), matrix.dtype)
    for first in range(0, columns, _BAND):
        band = buffer[: columns - first, :rows]
        band[...] = matrix[:, first : first + _BAND].T
        to[:, first : first + _BAND] = band.T


def dense(matrix: NDArray[Any]) -> NDArray[Any]:
    """As `np.ascontiguousarray`."""
    if matrix.flags.c_contiguous:
        return matrix
    copy = np.empty(matrix.shape, matrix.dtype)
    copy_into(copy, matrix)
    return copy
