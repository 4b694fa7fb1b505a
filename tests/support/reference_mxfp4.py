"""MXFP4 in plain NumPy."""

import numpy as np
from reference import E2M1


def decode(codes, scales):
    """In float64, which holds every value."""
    values = E2M1[np.stack([codes & 15, codes >> 4], -1)].reshape(*scales.shape, 32)
    values = values * 2.0 ** (scales[..., None].astype(int) - 127)
    return values.reshape(*codes.shape[:-1], 2 * codes.shape[-1])


def random_weight(rng, *shape, largest=120, span=4):
    """Codes and scales. `largest` is the top scale's byte, for all the rows or for each."""
    *rows, k = shape
    scales = np.asarray(largest)[..., None] - rng.integers(0, span + 1, (*rows, k // 32))
    return rng.integers(0, 256, (*rows, k // 2), np.uint8), scales.astype(np.uint8)
