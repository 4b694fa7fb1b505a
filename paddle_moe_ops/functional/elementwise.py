"""The steps between a layer's products. Paddle's own kernels lack 16-bit types on the CPU.

The last size of each tensor is a multiple of 16.
"""

from paddle import Tensor

from paddle_moe_ops import _native


def add(x: Tensor, y: Tensor) -> Tensor:
    """Of two tensors with the same shape and dtype."""
    return _native.call("add", {"x": x, "y": y})[0]


def round_activations(x: Tensor, input_scale: Tensor) -> Tensor:
    """W4A4's code times block scale, exactly. The float32 `input_scale` `[]` is still to apply."""
    return _native.call("round_activations", {"x": x, "input_scale": input_scale})[0]
