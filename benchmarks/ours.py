"""This project's MoE, called through Paddle. PyTorch only supplies the data and the clock."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import paddle
import torch
from paddle.device.cuda.graphs import CUDAGraph
from problem import BF16, DEVICE, DOWN_INPUT_SCALE, FP8, UP_INPUT_SCALE, Batch, Shape, Weight
from timing import time_replays

from paddle_moe_ops import functional as F
from paddle_moe_ops.nn import NVFP4MoE

# "cudart" is a device plugin that gives Paddle's CPU wheel a place in CUDA memory.
paddle.set_device("gpu" if paddle.is_compiled_with_cuda() else "cudart")


def to_paddle(tensor: torch.Tensor) -> paddle.Tensor:
    bits = {BF16: torch.uint16, FP8: torch.uint8}.get(tensor.dtype, tensor.dtype)
    return paddle.to_tensor(tensor.contiguous().view(bits).cpu().numpy())


def to_torch(bits: np.ndarray) -> torch.Tensor:
    """From the `numpy()` of a bfloat16 tensor."""
    return torch.from_numpy(bits).view(BF16).to(DEVICE)


def torch_stream(stream: paddle.device.Stream) -> torch.cuda.Stream:
    base = stream.stream_base
    return torch.cuda.ExternalStream(
        base.cuda_stream if paddle.is_compiled_with_cuda() else base.raw_stream
    )


def normal(*shape: int) -> torch.Tensor:
    """Weights with a gain of 1."""
    return (torch.randn(shape, device=DEVICE) / shape[-1] ** 0.5).to(BF16)


def random_entry(key: str, blank: paddle.Tensor) -> np.ndarray:
    shape = tuple(blank.shape)
    if blank.dtype == paddle.bfloat16:
        return normal(*shape).view(torch.uint16).cpu().numpy()
    if blank.dtype == paddle.uint8:
        low, high = (0x60, 0x7F) if key.endswith("scale") else (0, 256)
        return torch.randint(low, high, shape, dtype=torch.uint8, device=DEVICE).cpu().numpy()
    return np.full(shape, 3e-5 if key.endswith("scale_2") else 0, np.float32)


def random_block(shape: Shape, **options: Any) -> NVFP4MoE:
    block = NVFP4MoE(shape.hidden, shape.intermediate, shape.experts, shape.topk, **options)
    state = block.state_dict()
    block.set_state_dict({key: random_entry(key, blank) for key, blank in state.items()})
    return block


@contextmanager
def captured(
    work: Callable[..., paddle.Tensor], *arguments: Any
) -> Iterator[tuple[Callable[[], object], paddle.Tensor]]:
    """A graph's replay and its result. Meanwhile PyTorch uses Paddle's stream."""
    work(*arguments)
    paddle.device.synchronize()
    graph = CUDAGraph()
    graph.capture_begin()
    out = work(*arguments)
    graph.capture_end()
    with torch.cuda.stream(torch_stream(paddle.device.current_stream())):
        yield graph.replay, out
    graph.reset()


def time_paddle(
    work: Callable[[], paddle.Tensor], before: Callable[[], object] | None = None
) -> tuple[float, np.ndarray]:
    """Microseconds, and what the last timed replay computed. `before` is `time_replays`'s."""
    with captured(work) as (replay, out):
        return time_replays(replay, before), out.numpy()


def pack(shape: Shape, gate_up: Weight, down: Weight, **options: Any) -> F.PackedExperts:
    def rows(weight: Weight, index: slice) -> F.NVFP4Tensor:
        if weight.mxfp4:
            codes, scales = weight.codes[:, index], weight.mxfp4_scales()[:, index]
            return F.mxfp4_to_nvfp4(to_paddle(codes), to_paddle(scales))
        parts = (weight.codes[:, index], weight.scales[:, index], weight.global_scale)
        return F.NVFP4Tensor(*map(to_paddle, parts))

    gate, up = slice(shape.intermediate), slice(shape.intermediate, None)
    return F.pack_experts(
        rows(gate_up, gate), rows(gate_up, up), rows(down, slice(None)), **options
    )


class Ours:
    def __init__(
        self, shape: Shape, gate_up: Weight, down: Weight, precision: str = "w4a16"
    ) -> None:
        self.experts = pack(
            shape,
            gate_up,
            down,
            up_input_scale=to_paddle(torch.tensor(UP_INPUT_SCALE)),
            down_input_scale=to_paddle(torch.tensor(DOWN_INPUT_SCALE)),
            precision=precision,
        )
        self.precision = precision

    def compile_jobs(self, tokens: int) -> list[Callable[[], object]]:
        return []

    def measure(
        self, batch: Batch, before: Callable[[], object] | None = None, **options: Any
    ) -> tuple[float, torch.Tensor]:
        x, ids, weights = map(to_paddle, batch)
        microseconds, out = time_paddle(
            lambda: F.fused_moe(x, self.experts, ids, weights, precision=self.precision, **options),
            before,
        )
        return microseconds, to_torch(out)
