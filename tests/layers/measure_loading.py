"""Time the loading of a made-up block, and print the memory that it took, as JSON.

A peak is that of the whole process. So test_loading.py starts this, and so can you:

PYTHONPATH=.:tests/support python tests/layers/measure_loading.py --device gpu:0

With `--layers 4 32` it times `set_state_dict` through parents of so many blocks instead.
"""

import argparse
import json
import os
import tempfile
import time
import tracemalloc
import warnings
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np
import paddle
from files import WEIGHTS, write_tensors

from paddle_moe_ops.checkpoint import Checkpoint
from paddle_moe_ops.checkpoint.load import stack_of
from paddle_moe_ops.checkpoint.reader import MoEReader
from paddle_moe_ops.nn import NVFP4MoE

SIZES = "num_experts", "hidden_size", "intermediate_size"


def write_checkpoint(folder, stacked, experts, hidden, width):
    """Qwen3's layout, or gpt-oss's, whose stacks have to be transposed."""
    rng, tensors = np.random.default_rng(0), {}

    def add(name, stem, *shape):
        for key, per, low, high in ((name, 2, 0, 256), (f"{stem}_scale", 16, 0x30, 0x70)):
            size = np.array(shape)
            size[1] //= per
            tensors[key] = rng.integers(low, high, size, np.uint8)
        tensors[f"{stem}_scale_2"] = np.float32(0.01)

    router = np.zeros((experts, hidden), np.float16)
    if stacked:
        tensors |= {"router.weight": router, "router.bias": router[:, 0]}
        for name, k, n in (("gate_up", hidden, 2 * width), ("down", width, hidden)):
            add(stack := f"experts.{name}_proj", f"{stack}_weight", experts, k, n)
            tensors[f"{stack}_bias"] = np.zeros((experts, n), np.float16)
    else:
        tensors["gate.weight"] = router
        for expert in range(experts):
            for name in ("gate", "up", "down"):
                shape = (hidden, width) if name == "down" else (width, hidden)
                add(weight := f"experts.{expert}.{name}_proj.weight", weight, *shape)
    write_tensors(folder / WEIGHTS, {f"model.layers.0.mlp.{k}": v for k, v in tensors.items()})
    config = dict(zip(SIZES, (experts, hidden, width), strict=True), num_experts_per_tok=2)
    config["model_type"] = "gpt_oss" if stacked else "qwen3_moe"
    (folder / "config.json").write_text(json.dumps(config))


def seconds(work, path, cold):
    if cold:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start = time.perf_counter()
    work()
    return round(time.perf_counter() - start, 3)


def read_through(path):
    buffer = bytearray(1 << 24)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def gather(folder):
    """All that loading does before Paddle gets the weights."""
    reader = MoEReader(Checkpoint(folder), 0)
    for role in reader.family.projections:
        stack_of(role, reader.routed(role))


def measure(folder, device):
    def allocated(statistic):
        memory = "host" if device == "cpu" else "device"
        return getattr(paddle.base.core, f"{memory}_memory_stat_{statistic}_value")("Allocated", 0)

    path, load = folder / WEIGHTS, partial(NVFP4MoE.from_pretrained, folder, 0)
    before = allocated("current")
    tracemalloc.start()  # which sees NumPy's arrays, but neither Paddle's nor the mapped file
    block = load()
    results = {
        "file_bytes": path.stat().st_size,
        "packed_bytes": allocated("current") - before,
        "device_peak_bytes": allocated("peak") - before,
        "host_peak_bytes": tracemalloc.get_traced_memory()[1],
    }
    tracemalloc.stop()
    del block
    return results | {
        "cold_read_seconds": seconds(partial(read_through, path), path, cold=True),
        "cold_gather_seconds": seconds(partial(gather, folder), path, cold=True),
        "cold_load_seconds": seconds(load, path, cold=True),
        "cached_load_seconds": seconds(load, path, cold=False),
    }


def measure_parent(folder, layers):
    """CPU seconds, the best of three, to load new blocks: all in one call, and one in each call."""
    warnings.filterwarnings("ignore", "Skip loading")
    source = NVFP4MoE.from_pretrained(folder, 0)
    state = {key: value.numpy() for key, value in source.state_dict().items()}
    each = [{f"{index}.{key}": array for key, array in state.items()} for index in range(layers)]
    whole = {key: array for part in each for key, array in part.items()}

    def load(parts):
        parent = paddle.nn.LayerList([NVFP4MoE(**asdict(source.config)) for _ in range(layers)])
        start = time.process_time()
        for part in parts:
            parent.set_state_dict(part)
        return round(time.process_time() - start, 3)

    ways = {"at_once_seconds": [whole], "layer_by_layer_seconds": each}
    return {"layers": layers} | {way: min(map(load, [parts] * 3)) for way, parts in ways.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--sizes", nargs=3, type=int, default=[128, 2048, 768], metavar="N", help="E, H and I"
    )
    parser.add_argument("--stacked", action="store_true", help="gpt-oss's layout")
    parser.add_argument("--layers", nargs="+", type=int, default=[], metavar="N")
    options = parser.parse_args()
    paddle.set_device(options.device)
    with tempfile.TemporaryDirectory() as scratch:
        write_checkpoint(Path(scratch), options.stacked, *options.sizes)
        results = [measure_parent(Path(scratch), layers) for layers in options.layers]
        for result in results or [measure(Path(scratch), options.device)]:
            print(json.dumps(result))
