"""Between floats and NVFP4, on NumPy arrays, by the operators on Paddle's current device.

Paddle is imported on first use, so that a checkpoint can be inspected without it.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from paddle_moe_ops._arrays import for_paddle
from paddle_moe_ops.checkpoint.matrices import LARGEST_PRODUCT, Matrices, Stored
from paddle_moe_ops.checkpoint.shards import largest_magnitude
from paddle_moe_ops.checkpoint.transpose import dense


def global_scale_for(*weights: Stored) -> float:
    """One global scale for all these float weights. Refuses NaN and infinity."""
    largest = max(largest_magnitude(w.name, np.asarray(w.values)) for w in weights)
    return float(largest / np.float32(LARGEST_PRODUCT)) or 1.0


def _tensor(array: NDArray[Any]) -> Any:
    import paddle  # callers import `functional` first, which explains a missing Paddle

    return paddle.to_tensor(for_paddle(array))


def encode(values: NDArray[Any], global_scale: float, method: str) -> Matrices:
    from paddle_moe_ops import functional as F

    q = F.nvfp4_quantize(_tensor(dense(values)), global_scale=global_scale, method=method)
    return Matrices(q.codes.numpy(), q.scales.numpy(), np.asarray(global_scale, np.float32))


def decode(matrix: Matrices) -> NDArray[np.float32]:
    from paddle_moe_ops import functional as F

    q = F.NVFP4Tensor(*(_tensor(np.array(array, order="C")) for array in matrix))
    return np.asarray(F.nvfp4_dequantize(q).numpy())
