"""ModelOpt's quantizer in NumPy, for matrices without a block of zeros."""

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


def round_trip(x):
    """What quantization leaves of Paddle's `[..., in, out]`."""
    transposed = np.ascontiguousarray(x.swapaxes(-1, -2))
    return np.ascontiguousarray(quantize(transposed).decode().swapaxes(-1, -2))
