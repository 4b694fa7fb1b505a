"""Load a made-up Qwen3-MoE with `load_model`, and print the memory that it took, as JSON.

PYTHONPATH=.:tests/support python tests/integrations/measure_model.py --format bf16

On the CPU the peak is the growth of the process's resident memory, with the pages of mapped files.
On a GPU it is what Paddle's allocator reserved.
"""

import argparse
import json
import math
import multiprocessing
import re
import tempfile
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import paddle
from files import INDEX, write_tensors
from paddleformers_models import MODELS, model_class

from paddle_moe_ops.nn import NVFP4MoE, load_model

HEAD = 128
FORMATS = {
    "bf16": None,
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"},
    "mxfp4": {"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized"},
}


def layer_shapes(experts, hidden, width):
    """Twice as many channels in the queries as in the model, as Qwen3-30B-A3B has."""
    shapes = {"input_layernorm": [hidden], "post_attention_layernorm": [hidden]}
    attention = {"q_proj": [2 * hidden, hidden], "o_proj": [hidden, 2 * hidden]}
    attention |= {f"{name}_proj": [hidden // 4, hidden] for name in "kv"}
    attention |= {f"{name}_norm": [HEAD] for name in "qk"}
    shapes |= {f"self_attn.{name}": shape for name, shape in attention.items()}
    mlp = {"gate": [width, hidden], "up": [width, hidden], "down": [hidden, width]}
    shapes |= {f"mlp.experts.{e}.{n}_proj": mlp[n] for e in range(experts) for n in mlp}
    return shapes | {"mlp.gate": [experts, hidden]}


def random_weight(rng, module, shape, form):
    if form == "bf16" or "experts" not in module:
        bits = rng.integers(0x3B00, 0x3D00, shape, np.uint16)
        return {"weight": bits.view(ml_dtypes.bfloat16)}
    n, k = shape
    codes = rng.integers(0, 256, (n, k // 2), np.uint8)
    if form == "mxfp4":
        return {"weight_packed": codes, "weight_scale": rng.integers(118, 122, (n, k // 32), "B")}
    scales = rng.integers(0x30, 0x70, (n, k // 16), np.uint8)
    return {"weight": codes, "weight_scale": scales, "weight_scale_2": np.float32(1e-4)}


def write_checkpoint(folder, options):
    (experts, hidden, width), rng, file_of = options.sizes, np.random.default_rng(0), {}
    table = [options.vocabulary, hidden]
    shards = [{"model.embed_tokens": table, "model.norm": [hidden], "lm_head": table}]
    for layer in range(options.layers):
        shapes = layer_shapes(*options.sizes)
        shards.append({f"model.layers.{layer}.{name}": shape for name, shape in shapes.items()})
    for number, shapes in enumerate(shards):
        tensors = {
            f"{module}.{key}": array
            for module, shape in shapes.items()
            for key, array in random_weight(rng, module, shape, options.format).items()
        }
        write_tensors(folder / f"{number}.safetensors", tensors)
        file_of |= dict.fromkeys(tensors, f"{number}.safetensors")
    (folder / INDEX).write_text(json.dumps({"weight_map": file_of}))
    config = {
        "model_type": "qwen3_moe",
        "vocab_size": options.vocabulary,
        "num_hidden_layers": options.layers,
        "hidden_size": hidden,
        "moe_intermediate_size": width,
        "num_experts": experts,
        "num_experts_per_tok": 8,
        "head_dim": HEAD,
        "num_attention_heads": 2 * hidden // HEAD,
        "num_key_value_heads": hidden // 4 // HEAD,
        "quantization_config": FORMATS[options.format],
    }
    (folder / "config.json").write_text(json.dumps(config))


def memory(device):
    """Now, and at its peak."""
    if device != "cpu":
        return paddle.device.cuda.memory_reserved(), paddle.device.cuda.max_memory_reserved()
    status = Path("/proc/self/status").read_text()
    return [1024 * int(re.search(rf"{key}:\s*(\d+)", status)[1]) for key in ("VmRSS", "VmHWM")]


def measure(folder, options):
    kind = model_class("qwen3_moe")
    load_model(kind, MODELS / "qwen3_moe_bf16")  # so that all code is in memory
    before, start = memory(options.device)[0], time.perf_counter()
    model = load_model(kind, folder)
    seconds, peak = time.perf_counter() - start, memory(options.device)[1]
    packed = sum(m.experts.nbytes for m in model.sublayers() if isinstance(m, NVFP4MoE))
    floats = sum(math.prod(p.shape) * p.element_size() for p in model.parameters())
    layer = 2 * sum(map(math.prod, layer_shapes(*options.sizes).values()))
    return {
        "model_bytes": packed + floats,
        "peak_bytes": peak - before,
        "bfloat16_layer_bytes": layer,
        "excess_in_layers": round((peak - before - packed - floats) / layer, 2),
        "seconds": round(seconds, 1),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--format", choices=FORMATS, default="bf16")
    parser.add_argument(
        "--sizes", nargs=3, type=int, default=[128, 2048, 768], metavar="N", help="E, H and I"
    )
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--vocabulary", type=int, default=151936)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        # In another process, which keeps it out of this one's peak.
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply(write_checkpoint, (Path(scratch), options))
        paddle.set_device(options.device)
        print(json.dumps(measure(Path(scratch), options)))
