"""Check and time both transports of expert parallelism, on the GPUs of one machine.

    python -m paddle.distributed.launch --gpus 0,1,2,3,4,5,6,7 benchmarks/transports.py

Every rank compares its result with one fused_moe of all the experts. The times are rank 0's, with
the host's part, for calls that follow one another. Decode is replayed from a graph unless --eager.
Needs no PyTorch.
"""

import argparse
import sys
import time
from collections.abc import Callable
from functools import partial

import ml_dtypes
import numpy as np
import paddle
from paddle.device.cuda.graphs import CUDAGraph

from paddle_moe_ops import functional as F
from paddle_moe_ops.distributed import ExpertParallel, close_peer_memory

TRANSPORTS = "collectives", "peer_memory"
DECODE_CAPACITY = 128
TOLERANCES = {"w4a16": 0.006, "w4a8": 0.02}  # between two orders of the same sums


def random_pack(experts: range, hidden: int, width: int, precision: str) -> F.PackedExperts:
    """An expert has the same weights on every rank, with a gain near 1."""

    def stack(seed: int, n: int, k: int) -> F.NVFP4Tensor:
        sources = [np.random.default_rng([seed, expert]) for expert in experts]
        codes = [np.frombuffer(rng.bytes(n * k // 2), np.uint8).reshape(n, -1) for rng in sources]
        scales = [rng.integers(0x68, 0x7F, (n, k // 16), np.uint8) for rng in sources]
        gains = np.full(len(experts), 1 / (800 * k**0.5), np.float32)
        return F.NVFP4Tensor(*map(paddle.to_tensor, (np.stack(codes), np.stack(scales), gains)))

    stacks = stack(0, width, hidden), stack(1, width, hidden), stack(2, hidden, width)
    return F.pack_experts(*stacks, precision=precision)


def floats(tensor: paddle.Tensor) -> np.ndarray:
    values: np.ndarray = tensor.numpy().view(ml_dtypes.bfloat16).astype(np.float32)
    return values


def measure(
    work: Callable[[], paddle.Tensor], calls: int, graphed: bool
) -> tuple[float, np.ndarray]:
    """Microseconds a call, and the result."""
    out, graph = work(), None
    paddle.device.synchronize()
    if graphed:
        graph = CUDAGraph()
        graph.capture_begin()
        out = work()
        graph.capture_end()
    for _ in range(2):  # the first lap brings the ranks into step
        start = time.perf_counter()
        for _ in range(calls):
            if graph:
                graph.replay()
            else:
                out = work()
        paddle.device.synchronize()
    microseconds, result = 1e6 * (time.perf_counter() - start) / calls, floats(out)
    if graph:
        graph.reset()
    return microseconds, result


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="128,8,4096,1536", help="E,k,H,I")
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 32, 128, 512, 4096])
    parser.add_argument("--precision", choices=list(TOLERANCES), default="w4a16")
    parser.add_argument("--calls", type=int, default=50)
    parser.add_argument("--eager", action="store_true")
    args = parser.parse_args()

    group, precision = paddle.distributed.init_parallel_env(), args.precision
    experts, top_k, hidden, width = map(int, args.shape.split(","))
    parallels = [ExpertParallel(group, experts, transport=name) for name in TRANSPORTS]
    whole = random_pack(range(experts), hidden, width, precision)
    own = random_pack(parallels[0].share, hidden, width, precision)
    rng, passed = np.random.default_rng(group.rank), True
    for tokens in args.tokens:
        values = rng.standard_normal((tokens, hidden), np.float32).astype(ml_dtypes.bfloat16)
        x = paddle.to_tensor(values.view(np.uint16))
        logits = paddle.to_tensor(rng.standard_normal((tokens, experts), np.float32))
        routing, decode = F.moe_route(logits, top_k=top_k), tokens <= DECODE_CAPACITY
        expected = floats(F.fused_moe(x, whole, *routing, precision=precision))
        for parallel in parallels:
            call = (
                partial(parallel.decode, capacity=DECODE_CAPACITY) if decode else parallel.prefill
            )
            work = partial(call, x, own, *routing, precision=precision)
            microseconds, out = measure(work, args.calls, decode and not args.eager)
            error = np.linalg.norm(out - expected) / np.linalg.norm(expected)
            passed &= (correct := bool(error < TOLERANCES[precision]))
            print(
                f"{tokens:>6} tokens a rank, {parallel.transport:<12}{microseconds:>10.1f} us, "
                f"error {error:.4f}{'' if correct else ' WRONG'}",
                flush=True,
            )
    close_peer_memory(group)
    return not passed


if __name__ == "__main__":
    sys.exit(main())
