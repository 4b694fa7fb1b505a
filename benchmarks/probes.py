"""Time through Paddle what the cells of fused_moe.py leave out.

route   moe_route beside a graph of one tiny kernel
host    what an eager fused_moe call costs the host
long    the time for each token of long batches
sweep   many token counts on other published shapes and their shards, in search of cliffs

Needs a Hopper GPU, Paddle and PyTorch.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from analysis import Row, cliffs
from ours import Ours, time_paddle, to_paddle
from problem import DEVICE, MODELS, random_batch, random_layer, reference, shape_named
from timing import REPLAYS, WARM_UP, floor_us, measure_machine
from worker import CHECKED_ROWS

from paddle_moe_ops import functional as F

TOLERANCE = 0.006
ROUTE_LIMIT_US = 3  # over the tiny graph
HOST_LIMIT_US = 25
LONG_LIMIT = 1.1  # the time for each token, over that of the shortest batch
DISTINCT_TOKENS = 8192  # longer batches repeat these: drawing more takes the host seconds
BURST = 32  # calls; few enough that none waits for room in the launch queue

# Experts, top-k, and the options. The sigmoid routers also get a correction bias.
ROUTERS: dict[str, tuple[int, int, dict[str, Any]]] = {
    "qwen3": (128, 8, {}),
    "qwen3.5-397b": (512, 10, {}),
    "kimi-k2": (384, 8, {"scoring": "sigmoid"}),
    "dsv3-grouped": (256, 8, {"scoring": "sigmoid", "n_group": 8, "topk_group": 4}),
}

SWEPT_TOKENS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 50, 64, 96, 128, 192, 300)
SWEPT_TOKENS += (384, 512, 768, 1024, 1536, 2048, 3072, 5000)


class Setting(NamedTuple):
    tokens: list[int]  # ascending
    skew: float
    machine: dict[str, Any]


def time_moe(label: str, setting: Setting) -> Iterator[Row]:
    """Timed and checked like the cells of fused_moe.py."""
    shape, most = shape_named(label), setting.tokens[-1]
    weights = random_layer(shape)
    layer = Ours(shape, *weights)
    batch = random_batch(shape, min(most, DISTINCT_TOKENS), setting.skew)
    batch = batch.rows(torch.arange(most, device=DEVICE) % DISTINCT_TOKENS)
    spread = [torch.linspace(0, t - 1, CHECKED_ROWS).long() for t in setting.tokens]
    rows = torch.cat(spread).unique().to(DEVICE)
    expected = reference(batch.rows(rows), *weights)
    for tokens in setting.tokens:
        microseconds, out = layer.measure(batch.rows(slice(tokens)))
        wanted = expected[rows < tokens]
        error = ((out[rows[rows < tokens]] - wanted).norm() / wanted.norm()).item()
        yield {
            "tokens": tokens,
            "us": microseconds,
            "floor_us": floor_us(shape, batch.ids[:tokens], setting.machine),
            "error": error,
            "correct": error < TOLERANCE and bool(out.isfinite().all()),
        }


def time_host(call: Callable[[], object]) -> float:
    """Microseconds to queue one call, without waiting for the GPU."""
    # The first tenths of a second after setting up are slower.
    settled = time.perf_counter() + 0.5
    while time.perf_counter() < settled:
        call()
        torch.cuda.synchronize()
    seconds = []
    for _ in range(WARM_UP + REPLAYS):
        start = time.perf_counter()
        for _ in range(BURST):
            call()
        seconds.append(time.perf_counter() - start)
        torch.cuda.synchronize()
    return 1e6 * statistics.median(seconds[WARM_UP:]) / BURST


def over(value: float, limit: float) -> str:
    return f"over the limit of {limit}" if value > limit else ""


def route(label: str, setting: Setting) -> Iterator[Row]:
    experts, top_k, options = ROUTERS[label]
    torch.manual_seed(0)
    if options.get("scoring") == "sigmoid":
        options = {**options, "correction_bias": to_paddle(0.1 * torch.randn(experts))}
    for tokens in setting.tokens:
        logits = to_paddle(torch.randn(tokens, experts))
        microseconds, _ = time_paddle(lambda x=logits: F.moe_route(x, top_k, **options)[0])
        extra = microseconds - setting.machine["tiny_graph_us"]
        note = over(extra, ROUTE_LIMIT_US)
        yield {"tokens": tokens, "us": microseconds, "over_tiny_us": extra, "note": note}


def host(label: str, setting: Setting) -> Iterator[Row]:
    shape = shape_named(label)
    experts = Ours(shape, *random_layer(shape)).experts
    for tokens in setting.tokens:
        x, ids, weights = map(to_paddle, random_batch(shape, tokens, setting.skew))
        microseconds = time_host(partial(F.fused_moe, x, experts, ids, weights))
        yield {"tokens": tokens, "us": microseconds, "note": over(microseconds, HOST_LIMIT_US)}


def long(label: str, setting: Setting) -> Iterator[Row]:
    rows = list(time_moe(label, setting))
    for row in rows:
        each = row["us"] / row["tokens"]
        ratio = each * rows[0]["tokens"] / rows[0]["us"]
        yield row | {"us_per_token": each, "over_first": ratio, "note": over(ratio, LONG_LIMIT)}


def sweep(label: str, setting: Setting) -> Iterator[Row]:
    rows = list(time_moe(label, setting))
    notes = cliffs(rows)
    for row in rows:
        yield row | {
            "over_floor": row["us"] / row["floor_us"],
            "note": notes.get(row["tokens"], ""),
        }


class Part(NamedTuple):
    measure: Callable[[str, Setting], Iterator[Row]]
    shapes: Sequence[str]
    tokens: Sequence[int]


PARTS = {
    "route": Part(route, list(ROUTERS), (1, 8, 32, 128)),
    "host": Part(host, ["qwen3-30b"], (1, 128, 2048)),
    # Only the narrowest and the widest H: a long batch takes seconds to pass through the host.
    "long": Part(long, ["qwen3-30b", "dsv3-tp8"], (8192, 16384, 40960, 81920)),
    "sweep": Part(sweep, list(MODELS), SWEPT_TOKENS),
}


def text(cell: object) -> str:
    return f"{cell:{'.3g' if cell < 10 else '.1f'}}" if isinstance(cell, float) else str(cell)


def line(label: str, *cells: object) -> str:
    *numbers, note = map(text, cells)
    return f"{label:<19}{''.join(f'{number:>13}' for number in numbers)}  {note}".rstrip()


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--output", type=Path, default=Path("probes.json"))
    parser.add_argument("--shapes", nargs="+", help="names, or E,k,H,I; route keeps its own")
    parser.add_argument("--tokens", nargs="+", type=int)
    parser.add_argument("--skew", type=float, default=0.0, help="0.6 is like a trained router")
    args = parser.parse_args()
    for label in args.shapes or []:
        try:
            shape_named(label)
        except (TypeError, ValueError):
            parser.error(f"a shape is a known name or E,k,H,I, not {label}")
    if args.tokens and min(args.tokens) < 1:
        parser.error("token counts must be positive")

    machine = measure_machine()
    torch.cuda.empty_cache()
    print({key: round(v, 2) if isinstance(v, float) else v for key, v in machine.items()})
    parts: dict[str, list[Row]] = {name: [] for name in args.parts}
    results = {"machine": machine, "skew": args.skew, **parts}
    for name, rows in parts.items():
        part, start = PARTS[name], time.monotonic()
        setting = Setting(sorted(set(args.tokens or part.tokens)), args.skew, machine)
        for label in part.shapes if name == "route" else args.shapes or part.shapes:
            for row in part.measure(label, setting):
                if not row.get("correct", True):
                    row["note"] = "wrong result"
                if not rows:
                    print("\n" + line(name, *row))
                print(line(label, *row.values()), flush=True)
                rows.append({"shape": label, **row})
            args.output.write_text(json.dumps(results, indent=1))  # a run cut short keeps its rows
        print(f"{name} took {time.monotonic() - start:.0f} s")

    noted = [(name, row) for name, rows in parts.items() for row in rows if row["note"]]
    print(f"\nRows with a note: {len(noted)}")
    for name, row in noted:
        print(f"{name}, {row['shape']}, {row['tokens']} tokens, {row['us']:.1f} us: {row['note']}")
    return 0 if all(row.get("correct", True) for _, row in noted) else 1


if __name__ == "__main__":
    sys.exit(main())
