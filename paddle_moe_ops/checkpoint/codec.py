"""Between floats and NVFP4, on NumPy arrays, by the operators on Paddle's current device.

Paddle is imported on first use, so that a checkpoint can be inspected without it.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from paddle_moe_ops.checkpoint.matrices import Matrices, Stored
from paddle_moe_ops.checkpoint.shards import largest_magnitude

_LARGEST_PRODUCT = np.float32(6 * 448)  # of a code and a block scale


def global_scale_for(*weights: Stored) -> float:
    """The one that spans all these floats. Refuses NaN and infinity."""
    largest = max(largest_magnitude(w.name, np.asarray(w.values)) for w in weights)
    return float(largest / _LARGEST_PRODUCT) or 1.0


def encode(values: NDArray[Any], global_scale: float) -> Matrices:
    import paddle

    from paddle_moe_ops import functional as F

    q = F.nvfp4_quantize(paddle.to_tensor(np.ascontiguousarray(values)), global_scale=global_scale)
    return Matrices(q.codes.numpy(), q.scales.numpy(), np.asarray(global_scale, np.float32))


def decode(matrix: Matrices) -> NDArray[np.float32]:
    import paddle

    from paddle_moe_ops import functional as F

    q = F.NVFP4Tensor(*(paddle.to_tensor(np.array(array, order="C")) for array in matrix))
    return np.asarray(F.nvfp4_dequantize(q).numpy())
