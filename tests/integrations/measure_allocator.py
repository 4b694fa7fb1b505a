"""Loads layers as FastDeploy does, and prints as JSON what Paddle's allocator then holds.

The allocator's state is the whole process's. So test_quantization.py starts this, and so can you:

PYTHONPATH=.:tests/support python tests/integrations/measure_allocator.py gpu:0 [--on-load]
"""

import json
import sys
from functools import cache

import numpy as np
import paddle
from plain_layers import layer_with

from paddle_moe_ops.quantization import NVFP4Config

LAYERS, EXPERTS, HIDDEN, WIDTH = 6, 32, 2048, 768  # Qwen3-30B-A3B's, on one of four ranks


@cache
def on_host(shape, dtype):
    return paddle.to_tensor(np.ones(shape, dtype), place=paddle.CPUPlace())


def fill(parameter, *_, **__):
    """Stands in for a layer's own loader. The values do not matter here."""
    if not parameter._is_initialized():
        parameter.initialize()
    parameter.copy_(on_host(tuple(parameter.shape), np.uint8).view(parameter.dtype), True)


def push(layer, stem, rows, columns, on_load, *arguments):
    tensors = {"weight": on_host((rows, columns), np.float16)}
    if not on_load:
        tensors = {
            "weight": on_host((rows, columns // 2), np.uint8),
            "weight_scale": on_host((rows, columns // 16), np.uint8),
            "weight_scale_2": on_host((), np.float32),
        }
    for suffix, tensor in tensors.items():
        parameter = getattr(layer, stem + suffix)
        parameter.weight_loader(parameter, tensor, *arguments)


def load(on_load):
    """The NVFP4 layers, and the 16-bit weights that arrive between them."""
    config, layers, others = NVFP4Config(quantize_on_load=on_load, quantize_dense=on_load), [], []
    sizes = {"num_experts": EXPERTS, "hidden_size": HIDDEN, "moe_intermediate_size": WIDTH}
    with paddle.LazyGuard():
        for _ in range(LAYERS):
            layers += [layer_with(**sizes), layer_with(weight_shape=[HIDDEN, HIDDEN])]
        for layer in layers:
            config.get_quant_method(layer).create_weights(layer, weight_loader=fill, **sizes)
    for moe, linear in zip(layers[::2], layers[1::2], strict=True):
        for expert in range(EXPERTS):
            push(moe, "down_proj_", HIDDEN, WIDTH, on_load, expert, "down")
            for role in ("gate", "up"):
                push(moe, "up_gate_proj_", WIDTH, HIDDEN, on_load, expert, role)
        push(linear, "", HIDDEN, HIDDEN, on_load)
        for shape in [(EXPERTS, HIDDEN), (HIDDEN,), (1280, HIDDEN)]:  # router, norm and q, k, v
            others.append(paddle.to_tensor(np.ones(shape, np.float16)))
    for layer in layers:
        config.get_quant_method(layer).process_weights_after_loading(layer)
    paddle.device.empty_cache()
    return layers, others


if __name__ == "__main__":
    paddle.set_device(sys.argv[1])
    layers, others = load("--on-load" in sys.argv)
    reserved = paddle.base.core.device_memory_stat_current_value("Reserved", 0)
    sizes = {
        "packed_bytes": sum(layer.nvfp4_packed.nbytes for layer in layers),
        "held_bytes": reserved - sum(2 * int(np.prod(tensor.shape)) for tensor in others),
    }
    print(json.dumps(sizes))
