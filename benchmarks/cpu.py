"""Times `fused_moe` on one CPU thread, beside float32 NumPy on the decoded weights.

python benchmarks/cpu.py [--shape E,k,H,I] [--tokens 1 8 64 512] [--output FILE]
"""

import os

# Read as the libraries load.
for _library in ("PADDLE_MOE_OPS", "OPENBLAS", "MKL", "OMP"):
    os.environ[f"{_library}_NUM_THREADS"] = "1"

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import paddle
from numpy.typing import NDArray

from paddle_moe_ops import functional as F

Floats = NDArray[np.float32]

QWEN3_30B = "128,8,2048,768"
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
PAIRS = np.stack([np.tile(E2M1, 16), np.repeat(E2M1, 16)], -1)  # of each byte
TOLERANCE = 1e-5


def random_stack(rng: np.random.Generator, *shape: int) -> tuple[F.NVFP4Tensor, list[Floats]]:
    """NVFP4 `[E, N, K]` with a gain near 1, and its matrices as NumPy decodes them."""
    experts, n, k = shape
    codes = rng.integers(0, 256, (experts, n, k // 2), np.uint8)
    scales = rng.integers(0x68, 0x7F, (experts, n, k // 16), np.uint8)
    gain = np.full(experts, 1 / (600 * k**0.5), np.float32)
    steps = scales.view(ml_dtypes.float8_e4m3fn).astype(np.float32)[..., None] * gain[0]
    decoded = [
        (PAIRS.take(of_expert, axis=0).reshape(n, -1, 16) * step).reshape(n, k)
        for of_expert, step in zip(codes, steps, strict=True)
    ]
    return F.NVFP4Tensor(*map(paddle.to_tensor, (codes, scales, gain))), decoded


def numpy_moe(
    x: Floats, ids: NDArray[np.int32], weights: Floats, decoded: tuple[list[Floats], ...]
) -> Floats:
    out = np.zeros_like(x)
    for expert in np.unique(ids):
        gate, up, down = (stack[expert] for stack in decoded)
        tokens, choices = np.nonzero(ids == expert)
        rows = x[tokens]
        g = rows @ gate.T
        hidden = g / (1 + np.exp(-g)) * (rows @ up.T)
        out[tokens] += weights[tokens, choices, None] * (hidden @ down.T)
    return out


def best_ms(calls: dict[str, Callable[[], object]], seconds: float) -> dict[str, float]:
    """The least CPU time of each. They take turns, so that a busy spell meets them all."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    while min(map(len, times.values())) < 3 or sum(map(sum, times.values())) < seconds:
        for name, call in calls.items():
            start = time.process_time()
            call()
            times[name].append(time.process_time() - start)
    return {name: 1e3 * min(of_call) for name, of_call in times.items()}


def measure(shape: str, token_counts: list[int], seconds: float) -> list[dict[str, Any]]:
    experts, top_k, hidden, width = map(int, shape.split(","))
    rng = np.random.default_rng(0)
    sizes = (width, hidden), (width, hidden), (hidden, width)
    stacks, decoded = zip(*(random_stack(rng, experts, *size) for size in sizes), strict=True)
    packed = F.pack_experts(*stacks)

    def row(tokens: int) -> dict[str, Any]:
        x = rng.standard_normal((tokens, hidden), np.float32)
        ids = rng.random((tokens, experts)).argsort()[:, :top_k].astype(np.int32)
        weights = rng.random(ids.shape, np.float32)
        our_x, *routing = map(paddle.to_tensor, (x, ids, weights))
        calls: dict[str, Callable[[], Any]] = {
            "ours_ms": lambda: F.fused_moe(our_x, packed, *routing),
            "numpy_ms": lambda: numpy_moe(x, ids, weights, decoded),
        }
        ours, expected = (np.asarray(call()) for call in calls.values())
        correct = np.linalg.norm(ours - expected) < TOLERANCE * np.linalg.norm(expected)
        return {"tokens": tokens, "correct": bool(correct), **best_ms(calls, seconds)}

    return [row(tokens) for tokens in token_counts]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shape", default=QWEN3_30B, help="E,k,H,I; Qwen3-30B's needs 4 GB")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 8, 64, 512])
    parser.add_argument("--seconds", type=float, default=5, help="to spend on each count of tokens")
    parser.add_argument("--output", type=Path, help="a file for the results, as JSON")
    options = parser.parse_args()
    paddle.set_device("cpu")
    rows = measure(options.shape, options.tokens, options.seconds)
    print(f"{'tokens':>6}{'ours, ms':>12}{'NumPy, ms':>12}{'speedup':>10}")
    for row in rows:
        times = "{tokens:6}{ours_ms:12.2f}{numpy_ms:12.2f}".format(**row)
        verdict = "" if row["correct"] else "  WRONG"
        print(f"{times}{row['numpy_ms'] / row['ours_ms']:9.2f}x{verdict}")
    if options.output:
        options.output.write_text(json.dumps(rows, indent=1))
    return 0 if all(row["correct"] for row in rows) else 1


if __name__ == "__main__":
    raise SystemExit(main())
