"""Time the whole expert MoE through Paddle, beside the fastest exact peers and the floor.

Everyone gets the same weights, tokens and routing, and every result is checked against float32.
Needs a Hopper GPU, Paddle, and PyTorch 2.11 for CUDA 13.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import binaries
import torch
from analysis import Row, headline
from problem import SHAPES, TOKENS, random_batch, shape_named
from timing import floor_us, measure_machine

HERE = Path(__file__).resolve().parent
PEERS = ["marlin", "hum-idx", "hum-grp", "torch-bf16"]


def run_workers(names: list[str], work: Path, timeout: float) -> None:
    """All compile at once; then they are timed one after another."""
    env = {
        "HUMMING_CACHE_DIR": str(work / "jit"),
        "HUMMING_TMP_DIR": str(work / "tmp"),
        **os.environ,
    }
    env |= {"CUDA_MODULE_LOADING": "LAZY", "OMP_NUM_THREADS": "2"}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), str(HERE.parent)]))
    if nvcc := shutil.which("nvcc"):
        env.setdefault("CUDA_HOME", str(Path(nvcc).resolve().parents[1]))
    deadline = time.monotonic() + timeout
    command = [sys.executable, str(HERE / "worker.py")]
    workers = {
        name: subprocess.Popen([*command, name, str(work)], stdin=subprocess.PIPE, env=env)
        for name in names
    }
    try:
        for name, worker in workers.items():
            while worker.poll() is None and not (work / f"{name}.ready").exists():
                if time.monotonic() > deadline:
                    sys.exit(f"{name} was still compiling after {timeout} s")
                time.sleep(0.2)
        for worker in workers.values():
            worker.communicate(b"go\n", timeout=deadline - time.monotonic())
    finally:
        for worker in workers.values():
            worker.kill()


def collect(args: argparse.Namespace, work: Path, machine: dict[str, Any]) -> list[Row]:
    rows = {}
    for label in args.shapes:
        shape = shape_named(label)
        ids = random_batch(shape, max(args.tokens), args.skew).ids
        for tokens in args.tokens:
            floor = floor_us(shape, ids[:tokens], machine)
            rows[label, tokens] = {
                "shape": label,
                "tokens": tokens,
                "floor_us": floor,
                "results": {},
            }
    for path in sorted(work.glob("*.jsonl")):
        for result in map(json.loads, path.read_text().splitlines()):
            rows[result.pop("shape"), result.pop("tokens")]["results"][path.stem] = result
    for row in rows.values():
        times = {name: r["us"] for name, r in row["results"].items() if r["correct"]}
        ours, w4a4 = times.pop("ours", None), times.pop("ours-w4a4", None)
        row["w4a4_cost"] = w4a4 / ours if ours and w4a4 else None
        row["speedup"] = min(times.values()) / ours if ours and times else None
    return list(rows.values())


def print_table(rows: list[Row], names: list[str]) -> None:
    print("Microseconds; ! is a wrong result. The speed-up is over the best peer of the cell.")
    print(
        f"{'shape':<18}{'tokens':>6}" + "".join(f"{n:>11}" for n in ["floor", *names, "speed-up"])
    )
    for row in rows:
        results = [row["results"].get(name) for name in names]
        cells = [f"{'' if r['correct'] else '!'}{r['us']:.1f}" if r else "-" for r in results]
        cells = [
            f"{row['floor_us']:.1f}",
            *cells,
            f"{row['speedup']:.2f}" if row["speedup"] else "-",
        ]
        print(f"{row['shape']:<18}{row['tokens']:>6}" + "".join(f"{cell:>11}" for cell in cells))
    for title, speedup in headline(rows).items():
        print(f"{title}: {speedup:.3f}x")
    if all(costs := [row["w4a4_cost"] for row in rows]):
        mean = statistics.geometric_mean(costs)
        print(f"W4A4 takes {mean:.3f}x the time of W4A16, and at most {max(costs):.3f}x")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("fused_moe.json"))
    parser.add_argument("--shapes", nargs="+", default=list(SHAPES), help="names, or E,k,H,I")
    parser.add_argument("--tokens", nargs="+", type=int, default=list(TOKENS))
    parser.add_argument("--skew", type=float, default=0.0, help="0.6 is like a trained router")
    parser.add_argument(
        "--precision",
        choices=["w4a16", "w4a4"],
        default="w4a16",
        help="w4a4 also times ours that way, and compares the two",
    )
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    binaries.add_argument(parser)
    parser.add_argument("--timeout", type=float, default=900, help="seconds")
    args = parser.parse_args()

    machine = measure_machine()
    found = (
        d for p in ("paddlepaddle-gpu", "paddlepaddle", "torch") for d in distributions(name=p)
    )
    machine["packages"] = [f"{package.name}=={package.version}" for package in found]
    torch.cuda.empty_cache()
    names = ["ours", *(["ours-w4a4"] if args.precision == "w4a4" else []), *args.peers]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        work = Path(folder)
        machine["packages"] += binaries.unpack(args.binaries, work)
        cells = {"shapes": args.shapes, "tokens": args.tokens, "skew": args.skew}
        (work / "cells.json").write_text(json.dumps(cells))
        run_workers(names, work, args.timeout)
        rows = collect(args, work, machine)

    args.output.write_text(
        json.dumps({"machine": machine, "skew": args.skew, "rows": rows}, indent=1)
    )
    print({key: round(v, 2) if isinstance(v, float) else v for key, v in machine.items()})
    print_table(rows, names)
    correct = sum(result["correct"] for row in rows for result in row["results"].values())
    return 0 if correct == len(rows) * len(names) else 1


if __name__ == "__main__":
    sys.exit(main())
