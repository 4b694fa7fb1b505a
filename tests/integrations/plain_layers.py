"""Paddle layers with just the attributes that the quantization methods read."""

import numpy as np
import paddle
from tensors import tensor

from paddle_moe_ops.quantization import NVFP4Config


def layer_with(**attributes):
    layer = paddle.nn.Layer()
    vars(layer).update(attributes)
    return layer


def fill(layer, stem, codes, scales, global_scale):
    getattr(layer, f"{stem}weight").set_value(codes)
    getattr(layer, f"{stem}weight_scale").copy_(tensor(scales).view(paddle.float8_e4m3fn), True)
    getattr(layer, f"{stem}weight_scale_2").set_value(global_scale)


def unloaded_moe(count, hidden, intermediate, **attributes):
    """The layer and its method."""
    layer = layer_with(moe_intermediate_size=intermediate, **attributes)
    method = NVFP4Config().get_quant_method(layer)
    if getattr(layer, "ep_size", 1) > 1:
        method.init_ep(layer)
    method.create_weights(
        layer, num_experts=count, hidden_size=hidden, moe_intermediate_size=intermediate
    )
    return layer, method


def loaded_moe(experts, **attributes):
    gate, up, down = experts
    count, hidden, half = down.codes.shape
    layer, method = unloaded_moe(count, hidden, 2 * half, **attributes)
    codes, scales = (np.concatenate(pair, 1) for pair in zip(gate[:2], up[:2], strict=True))
    fill(layer, "up_gate_proj_", codes, scales, np.stack([gate.global_scale, up.global_scale], 1))
    fill(layer, "down_proj_", *down)
    method.process_weights_after_loading(layer)
    return layer, method
