"""Between NumPy and Paddle, with none of Paddle's kernels: not every GPU build has Hopper's."""

from contextlib import contextmanager
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np
import paddle

from paddle_moe_ops import _native
from paddle_moe_ops import functional as F

DATA = Path(__file__).parents[1] / "data"
HALF_TYPES = ["bfloat16", "float16"]
TOLERANCE = {"bfloat16": 0.006, "float16": 0.001, "float32": 1e-5}
W4A4_TOLERANCE = 0.04
_NUMPY_TYPE = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16, "float32": np.float32}


def _find_gpu():
    if paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count():
        return "gpu:0"
    return "cudart:0" if "cudart" in (paddle.device.get_all_custom_device_type() or []) else None


GPU = _find_gpu()


def cast(array, dtype):
    return np.asarray(array, np.float32).astype(_NUMPY_TYPE[dtype])


def rounded(array, dtype):
    return cast(array, dtype).astype(np.float32)


def tensor(array, dtype=None):
    array = np.asarray(array) if dtype is None else cast(array, dtype)
    return paddle.to_tensor(array.view(np.uint16) if array.dtype == ml_dtypes.bfloat16 else array)


def floats(t):
    array = t.numpy()
    return (array.view(ml_dtypes.bfloat16) if array.dtype == np.uint16 else array).astype(
        np.float32
    )


def nvfp4(weight):
    return None if weight is None else F.NVFP4Tensor(*map(tensor, weight))


def pack(experts, **options):
    options = {k: tensor(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}
    return F.pack_experts(*map(nvfp4, experts), **options)


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def assert_close(out, expected, dtype, rows=..., tolerance=None):
    """`out[rows]` is within the promised error overall, and has no single row far outside it."""
    actual, tolerance = floats(out)[rows], tolerance or TOLERANCE[dtype]
    assert out.dtype == getattr(paddle, dtype)
    assert actual.shape == expected.shape
    assert relative_error(actual, expected) < tolerance
    errors = np.linalg.norm(actual - expected, axis=-1)
    assert (errors <= 4 * tolerance * np.linalg.norm(expected, axis=-1)).all()


@cache
def _filled(device, word):
    """Largest first. On a GPU they reach the size of the decode kernel's workspace."""
    largest = 20 if device == "cpu" else 24
    blocks = (np.full(1 << bits, word, np.uint32) for bits in range(largest, 5, -1))
    return [tensor(block.view(np.int32)) for block in blocks]


def dirty_memory(word=0xFFFFFFFF):
    """Leaves `word` in the allocator's free blocks, for the next outputs and scratch to be handed.

    Paddle's pool hands out the smallest block that fits, so falling sizes fill them all.
    """
    device = paddle.get_device()
    blocks = _filled(device, word) * (2 if device == "cpu" else 12)
    held = [_native.call("copy", {"x": b}) for b in sorted(blocks, key=lambda b: -b.shape[0])]
    held.clear()


def overwrite(target, source):
    """Change a tensor where it lies, as a graph's input must be."""
    address = target.data_ptr()
    target.copy_(source, True)
    if not target.place.is_cpu_place():
        paddle.device.synchronize()
    assert target.data_ptr() == address


@contextmanager
def captured(work):
    """Yields a function that replays the graph of `work`, and returns what that gave."""
    from paddle.device.cuda.graphs import CUDAGraph

    paddle.device.synchronize()
    graph = CUDAGraph()
    graph.capture_begin()
    try:
        out = work()
    finally:
        graph.capture_end()

    def replay():
        graph.replay()
        paddle.device.synchronize()
        return out

    try:
        yield replay
    finally:
        graph.reset()
