"""One timing method for everyone: graph replay, cold L2, the median of 21."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from problem import BF16, DEVICE, Shape

REPLAYS = 21
WARM_UP = 2


def time_replays(replay: Callable[[], object], before: Callable[[], object] | None = None) -> float:
    """Microseconds, on PyTorch's current stream. `before` follows each eviction, untimed."""
    # Evict by reading: writing would leave dirty lines for the timed kernels to pay for.
    # The read also keeps the GPU busy while the host queues the replay.
    evict = torch.zeros(128 << 20, device=DEVICE)
    events = [
        [torch.cuda.Event(enable_timing=True) for _ in "ab"] for _ in range(WARM_UP + REPLAYS)
    ]
    for start, end in events:
        evict.sum()
        if before:
            before()
        start.record()
        replay()
        end.record()
    torch.cuda.synchronize()
    return 1e3 * statistics.median(start.elapsed_time(end) for start, end in events[WARM_UP:])


def time_torch(work: Callable[[], object]) -> float:
    """`work` must have run once already."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            work()
        finally:
            graph.capture_end()
    return time_replays(graph.replay)


def run_and_time(work: Callable[[], object]) -> float:
    work()
    return time_torch(work)


def measure_machine() -> dict[str, Any]:
    source, target = torch.randn(2, 1 << 28, device=DEVICE)
    a, b, c = torch.randn(3, 8192, 8192, dtype=BF16, device=DEVICE)
    # An element-wise kernel, because a captured memcpy may be handed to a slower copy engine.
    copy_us = run_and_time(partial(torch.neg, source, out=target))
    return {
        "gpu": torch.cuda.get_device_name(),
        "tiny_graph_us": run_and_time(source[:1].zero_),
        "copy_tb_s": 2 * source.nbytes / copy_us / 1e6,
        "bf16_tflops": 2 * 8192**3 / run_and_time(partial(torch.mm, a, b.T, out=c)) / 1e6,
    }


def floor_us(shape: Shape, ids: torch.Tensor, machine: dict[str, Any], fp8: bool = False) -> float:
    """The larger of bytes over copy bandwidth, and FLOPs over cuBLAS's bf16 rate, or twice it."""
    per_expert = 3 * shape.hidden * shape.intermediate
    traffic = ids.unique().numel() * per_expert * (1 / 2 + 1 / 16) + 2 * len(ids) * shape.hidden * 2
    flops, tflops = 2 * ids.numel() * per_expert, machine["bf16_tflops"] * (2 if fp8 else 1)
    return max(traffic / machine["copy_tb_s"], flops / tflops) / 1e6
