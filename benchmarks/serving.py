"""Time through Paddle what a server meets beyond a lone fused_moe.

chain       twelve different Qwen3-30B blocks in one graph, at 1 token
neighbour   Qwen3-30B's experts at 32 tokens, while another stream holds 20 multiprocessors
invariant   batch_invariant=True over the default, in the cells of fused_moe.py

Needs a Hopper GPU, Paddle and PyTorch, and nvcc for the neighbour.
"""

import argparse
import ctypes
import json
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import paddle
import torch
from analysis import Row
from ours import Ours, random_block, time_paddle, to_paddle, to_torch
from problem import SHAPES, TOKENS, random_batch, random_layer
from timing import WARM_UP

from paddle_moe_ops._build import compiler

QWEN = SHAPES["qwen3-30b"]
CHAINED_BLOCKS = 12
HELD_MULTIPROCESSORS, HELD_US = 20, 2000
TOLERANCE = 0.006


def chain() -> Iterator[Row]:
    """Each block gets the same x: with no norm between them, a chain's values would die away."""
    torch.manual_seed(0)
    blocks = [random_block(QWEN) for _ in range(CHAINED_BLOCKS)]
    x = to_paddle(random_batch(QWEN, 1).x)

    def work() -> paddle.Tensor:
        for block in blocks:
            out = block(x)
        return out

    microseconds, bits = time_paddle(work)
    out, alone = to_torch(bits), to_torch(blocks[-1](x).numpy())
    yield {
        "us_a_block": microseconds / CHAINED_BLOCKS,
        "correct": torch.equal(out, alone) and bool(out.isfinite().all() and out.any()),
    }


class Neighbour:
    def __init__(self) -> None:
        nvcc = compiler.nvcc() or sys.exit("the neighbour needs nvcc: set CUDA_HOME")
        with tempfile.TemporaryDirectory() as folder:
            source, path = Path(__file__).with_name("hold.cu"), Path(folder, "hold.so")
            compiler.run(nvcc, "-arch=sm_90", "-shared", "-Xcompiler=-fPIC", source, "-o", path)
            self.library = ctypes.CDLL(str(path))
        # Streams of one priority may share a hardware queue, where one would wait for the other.
        self.stream = torch.cuda.Stream(priority=-1)
        self.spans: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    def hold(self) -> None:
        """Starts after what the current stream has queued, and before what it queues next."""
        current = torch.cuda.current_stream()
        self.stream.wait_stream(current)
        handles = (ctypes.c_void_p(stream.cuda_stream) for stream in (self.stream, current))
        if error := self.library.hold(HELD_MULTIPROCESSORS, HELD_US, *handles):
            raise RuntimeError(f"the neighbour's launch failed with CUDA error {error}")
        resident, gone = (torch.cuda.Event(enable_timing=True) for _ in "ab")
        resident.record(current)
        gone.record(self.stream)
        self.spans.append((resident, gone))

    def held_us(self) -> float:
        """How long it stayed after a timed replay could start."""
        return 1e3 * statistics.median(a.elapsed_time(b) for a, b in self.spans[WARM_UP:])


def neighbour() -> Iterator[Row]:
    layer, batch, other = Ours(QWEN, *random_layer(QWEN)), random_batch(QWEN, 32), Neighbour()
    alone_us, alone = layer.measure(batch)
    beside_us, beside = layer.measure(batch, before=other.hold)
    yield {
        "alone_us": alone_us,
        "beside_us": beside_us,
        "held_us": other.held_us(),
        "ratio": beside_us / alone_us,
        "correct": torch.equal(beside, alone) and other.held_us() > 0.9 * HELD_US,
    }


def invariant() -> Iterator[Row]:
    """Each batch is a prefix of the next, so its rows must come out the same there."""
    for label, shape in SHAPES.items():
        layer, longest = Ours(shape, *random_layer(shape)), random_batch(shape, max(TOKENS))
        prefix = longest.x[:0]
        for tokens in TOKENS:
            batch = longest.rows(slice(tokens))
            default_us, default = layer.measure(batch)
            invariant_us, out = layer.measure(batch, batch_invariant=True)
            error = ((out.float() - default.float()).norm() / default.float().norm()).item()
            yield {
                "shape": label,
                "tokens": tokens,
                "default_us": default_us,
                "invariant_us": invariant_us,
                "ratio": invariant_us / default_us,
                "correct": error < TOLERANCE and torch.equal(out[: len(prefix)], prefix),
            }
            prefix = out


PARTS = {"chain": chain, "neighbour": neighbour, "invariant": invariant}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--output", type=Path, default=Path("serving.json"))
    args = parser.parse_args()

    parts: dict[str, list[Row]] = {}
    for name in args.parts:
        rows = parts[name] = []
        for row in PARTS[name]():
            rows.append(row)
            cells = (f"{k} {round(v, 2) if isinstance(v, float) else v}" for k, v in row.items())
            print(name, *cells, sep="  ", flush=True)
        if len(ratios := [row["ratio"] for row in rows if "ratio" in row]) > 1:
            mean = statistics.geometric_mean(ratios)
            print(f"{name}: a geometric mean of {mean:.3f}x, and at most {max(ratios):.3f}x")
        args.output.write_text(json.dumps({"gpu": torch.cuda.get_device_name(), **parts}, indent=1))
    return 0 if all(row["correct"] for rows in parts.values() for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
