"""Time the grouped, masked and dense GEMMs through Paddle, each beside its yardstick.

decode    32 experts of up to 16 rows, against a kernel that only reads as many bytes
prefill   4 experts of 256 rows, and one matrix at 4096 rows, against cuBLAS in bfloat16
linear    one large matrix at 1 to 16 rows, against cuBLAS in bfloat16
capacity  4 rows an expert in room for 2048, against the same in room for 16

Every result is checked against float32. Needs a GPU, Paddle and PyTorch.
"""

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import paddle
import torch
from analysis import Row
from ours import Ours, time_paddle, to_paddle
from problem import BF16, DEVICE, I32, Batch, Shape, Weight, random_layer, random_weight, reference
from timing import run_and_time
from torch import Tensor

from paddle_moe_ops import functional as F

TOLERANCE = 0.006
SIZES = ((7168, 4096), (2048, 7168))  # K and N: DeepSeek-V3's two projections
LINEAR_SIZE = (8192, 16384)
MASKED_LAYER = Shape(8, 1, 7168, 2048)


class Timed(NamedTuple):
    us: float
    error: float


def random_rows(*size: int) -> Tensor:
    return torch.randn(size, dtype=BF16, device=DEVICE)


def pack(weight: Weight, index: int | slice = slice(None)) -> F.PackedWeight:
    parts = (weight.codes, weight.scales, weight.global_scale)
    return F.pack_weight(F.NVFP4Tensor(*(to_paddle(part[index]) for part in parts)))


def products(groups: list[Tensor], weight: Weight) -> Tensor:
    return torch.cat([rows.float() @ weight.dequantize(i).T for i, rows in enumerate(groups)])


def time_ours(
    work: Callable[[], paddle.Tensor], expected: Tensor, used: Tensor | None = None
) -> Timed:
    microseconds, result = time_paddle(work)
    out = torch.from_numpy(result).view(BF16)
    out = (out if used is None else out[used]).to(DEVICE)
    return Timed(microseconds, ((out - expected).norm() / expected.norm()).item())


def time_masked(
    op: Callable[..., paddle.Tensor],
    packed: object,
    groups: list[Tensor],
    capacity: int,
    expected: Tensor,
) -> Timed:
    counts = torch.tensor([len(rows) for rows in groups], dtype=I32)
    used = torch.arange(capacity) < counts[:, None]
    x = torch.zeros(*used.shape, groups[0].shape[1], dtype=BF16)
    x[used] = torch.cat(groups).cpu()
    return time_ours(partial(op, to_paddle(x), packed, to_paddle(counts)), expected, used)


def time_grouped(weight: Weight, counts: list[int]) -> dict[str, Timed]:
    x = random_rows(sum(counts), weight.size[2])
    groups, packed = list(x.split(counts)), pack(weight)
    expected, sizes = products(groups, weight), to_paddle(torch.tensor(counts, dtype=I32))
    return {
        "contiguous": time_ours(
            partial(F.nvfp4_grouped_gemm, to_paddle(x), packed, sizes), expected
        ),
        "masked": time_masked(F.nvfp4_grouped_gemm_masked, packed, groups, max(counts), expected),
    }


def time_linear(weight: Weight, packed: F.PackedWeight, rows: int) -> Timed:
    x = random_rows(rows, weight.size[2])
    return time_ours(partial(F.nvfp4_linear, to_paddle(x), packed), products([x], weight))


def time_cublas(groups: int, rows: int, k: int, n: int) -> float:
    """The faster of a batched GEMM and a single one with the same FLOPs."""
    x, weight = random_rows(groups, rows, k), random_rows(groups, n, k)
    out = random_rows(groups, rows, n)
    works = [partial(torch.mm, x.view(-1, k), weight[0].T, out=out.view(-1, n))]
    if groups > 1:
        works.append(partial(torch.bmm, x, weight.mT, out=out))
    return min(map(run_and_time, works))


def row(case: str, ours: Timed, yardstick_us: float, target: float) -> Row:
    """`target` is the least speed that is wanted, as a multiple of the yardstick's."""
    return {
        "case": case,
        "us": ours.us,
        "yardstick_us": yardstick_us,
        "speed": yardstick_us / ours.us,
        "target": target,
        "error": ours.error,
        "correct": ours.error < TOLERANCE,
    }


def decode() -> Iterator[Row]:
    for k, n in SIZES:
        weight = random_weight(32, n, k)
        same_bytes = torch.zeros((weight.codes.nbytes + weight.scales.nbytes) // 4, device=DEVICE)
        read_us = run_and_time(same_bytes.sum)
        for name, timed in time_grouped(weight, list(range(1, 17)) * 2).items():
            yield row(f"{name}, K {k}, N {n}", timed, read_us, 0.88)


def prefill() -> Iterator[Row]:
    for k, n in SIZES:
        weight, cublas_us = random_weight(4, n, k), time_cublas(4, 256, k, n)
        for name, timed in time_grouped(weight, [256] * 4).items():
            yield row(f"{name}, K {k}, N {n}", timed, cublas_us, 0.85)
        timed = time_linear(weight, pack(weight, 0), 4096)
        yield row(f"linear, K {k}, N {n}", timed, time_cublas(1, 4096, k, n), 0.85)


def linear() -> Iterator[Row]:
    k, n = LINEAR_SIZE
    weight = random_weight(1, n, k)
    packed = pack(weight, 0)
    for rows in (1, 2, 4, 8, 16):
        yield row(f"M {rows}", time_linear(weight, packed, rows), time_cublas(1, rows, k, n), 2.5)


def capacity() -> Iterator[Row]:
    shape, rows = MASKED_LAYER, 4
    gate_up, down = random_layer(shape)
    x = random_rows(shape.experts * rows, shape.hidden)
    ids = torch.arange(len(x), device=DEVICE)[:, None] // rows
    groups, batch = list(x.split(rows)), Batch(x, ids, torch.ones(ids.shape, device=DEVICE))
    for op, packed, expected in (
        (F.nvfp4_grouped_gemm_masked, pack(gate_up), products(groups, gate_up)),
        (F.fused_moe_masked, Ours(shape, gate_up, down).experts, reference(batch, gate_up, down)),
    ):
        small, large = (time_masked(op, packed, groups, room, expected) for room in (16, 2048))
        result = row(op.__name__, large, small.us, 1 / 1.1)
        yield result | {"correct": result["correct"] and small.error < TOLERANCE}


PARTS = {part.__name__: part for part in (decode, prefill, linear, capacity)}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--output", type=Path, default=Path("gemms.json"))
    args = parser.parse_args()

    torch.manual_seed(0)
    machine = {
        "gpu": torch.cuda.get_device_name(),
        "paddle": paddle.__version__,
        "torch": torch.__version__,
    }
    print(machine)
    print(f"{'':<38}{'ours, us':>10}{'yardstick':>10}{'speed':>8}{'target':>8}")
    rows = []
    for part in args.parts:
        for r in PARTS[part]():
            note = "" if r["speed"] >= r["target"] else "  below the target"
            note = note if r["correct"] else "  wrong result"
            print(
                f"{part:<10}{r['case']:<28}{r['us']:>10.1f}{r['yardstick_us']:>10.1f}"
                f"{r['speed']:>8.2f}{r['target']:>8.2f}{note}",
                flush=True,
            )
            rows.append({"part": part, **r})
            args.output.write_text(json.dumps({"machine": machine, "rows": rows}, indent=1))
    return 0 if all(r["correct"] for r in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
