"""bfloat16 between NumPy and Paddle. Importing this needs no Paddle.

The package's arrays have ml_dtypes' bfloat16. Paddle takes and gives that type as uint16, which
NumPy would read as integers, so every float array changes its type at that border.
"""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT_TYPES = (BFLOAT16, np.dtype(np.float16), np.dtype(np.float32))


def from_paddle(array: NDArray[Any]) -> NDArray[Any]:
    """A view of what `Tensor.numpy()` or `paddle.load` gave, with its true type."""
    return array.view(BFLOAT16) if array.dtype == np.uint16 else array


def for_paddle(array: NDArray[Any]) -> NDArray[Any]:
    """A view that `paddle.to_tensor` takes."""
    return array.view(np.uint16) if array.dtype == BFLOAT16 else array
