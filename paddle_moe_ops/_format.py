"""What the operators and the checkpoints both know of NVFP4. Importing this needs no Paddle."""

import numpy as np
from numpy.typing import NDArray

BLOCK_SIZE = 16
METHODS = ("nearest", "search")  # of choosing a block's scale


def require_method(method: object) -> None:
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(f"method must be {' or '.join(map(repr, METHODS))}, but is {method!r}")


def is_usable_scale(scales: NDArray[np.float32]) -> NDArray[np.bool_]:
    """Whether each input scale, and its reciprocal, is a positive and normal number."""
    return (scales >= 2.0**-126) & (scales <= 2.0**126)
