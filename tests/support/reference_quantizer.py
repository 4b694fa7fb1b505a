"""ModelOpt's quantizer, for matrices without a block of zeros, and the search, in NumPy."""

import ml_dtypes
import numpy as np
from reference import Weight


def quantize(x):
    """float32 `[..., N, K]`, each matrix with its own global scale."""
    blocks = x.reshape(*x.shape[:-1], -1, 16)
    global_scale = np.abs(x).max((-2, -1), keepdims=True) / np.float32(6 * 448)
    scales = (np.abs(blocks).max(-1) / (6 * global_scale)).astype(ml_dtypes.float8_e4m3fn)
    steps = scales.astype(np.float32) * global_scale
    codes = (blocks / steps[..., None]).astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
    codes = codes.reshape(x.shape)
    packed = codes[..., ::2] | codes[..., 1::2] << 4
    return Weight(packed, scales.view(np.uint8), global_scale[..., 0, 0])


def block_errors(x, weight):
    """The squared error of each block."""
    errors = np.square(weight.decode().astype(np.float64) - x)
    return errors.reshape(*weight.scales.shape, 16).sum(-1)


def search(x, nearest=None):
    """Starts from `nearest`, by default ModelOpt's result. The first of equals wins."""
    best = nearest = nearest or quantize(x)
    scale = nearest.global_scale
    scale = np.expand_dims(scale, tuple(range(scale.ndim, x.ndim)))
    for offset in range(-2, 7):
        scales = (nearest.scales.astype(int) + offset).clip(1, 0x7E).astype(np.uint8)
        steps = scales.view(ml_dtypes.float8_e4m3fn).astype(np.float32) * scale
        scaled = x / steps.repeat(16, -1) + 0  # ModelOpt drops the sign of -0
        codes = scaled.clip(-6, 6).astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
        tried = Weight(codes[..., ::2] | codes[..., 1::2] << 4, scales, nearest.global_scale)
        wins = block_errors(x, tried) < block_errors(x, best)
        best = best._replace(
            codes=np.where(wins.repeat(8, -1), tried.codes, best.codes),
            scales=np.where(wins, tried.scales, best.scales),
        )
    return best


def round_trip(x):
    """What quantization leaves of Paddle's `[..., in, out]`."""
    transposed = np.ascontiguousarray(x.swapaxes(-1, -2))
    return np.ascontiguousarray(quantize(transposed).decode().swapaxes(-1, -2))
