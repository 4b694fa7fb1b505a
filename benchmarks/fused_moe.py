"""Time the whole expert MoE through Paddle, beside the fastest peers and the floor.

Everyone gets the same tokens and routing, and the same weights if its format holds them. Every
result is checked against float32. Set HUMMING_CACHE_DIR to keep Humming's kernels between runs.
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
from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import binaries
import torch
from analysis import Row, headline, shape_means
from problem import COMPARISONS, TOKENS, random_batch, shape_named
from timing import floor_us, measure_machine

HERE = Path(__file__).resolve().parent


def run_workers(names: list[str], work: Path, cache: Path, args: argparse.Namespace) -> None:
    """All compile at once; then they are timed one after another. One that hangs is stopped."""
    # Humming's locks are in its temporary folder, so runs that share a cache must share that too.
    env = {"HUMMING_CACHE_DIR": str(cache), "HUMMING_TMP_DIR": str(cache / "tmp"), **os.environ}
    env |= {"CUDA_MODULE_LOADING": "LAZY", "OMP_NUM_THREADS": "2"}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), str(HERE.parent)]))
    if nvcc := shutil.which("nvcc"):
        env.setdefault("CUDA_HOME", str(Path(nvcc).resolve().parents[1]))
    began = time.monotonic()
    command = [sys.executable, str(HERE / "worker.py")]
    workers = {
        name: subprocess.Popen([*command, name, str(work)], stdin=subprocess.PIPE, env=env)
        for name in names
    }

    def stop_if_running(name: str, phase: str) -> None:
        if workers[name].poll() is None:
            workers[name].kill()
            workers[name].wait()
            print(f"{name} was still {phase} at the timeout, and was stopped", flush=True)

    try:
        for name, worker in workers.items():
            while worker.poll() is None and not (work / f"{name}.ready").exists():
                if time.monotonic() - began > args.timeout:
                    stop_if_running(name, "compiling")
                time.sleep(0.2)
        print(f"[{time.monotonic() - began:3.0f} s] compiled", flush=True)
        for name, worker in workers.items():
            with suppress(subprocess.TimeoutExpired):
                worker.communicate(b"go\n", timeout=args.turn_timeout)
            stop_if_running(name, "being timed")
            elapsed = time.monotonic() - began
            print(f"[{elapsed:3.0f} s] {name} ended with status {worker.returncode}", flush=True)
    finally:
        for worker in workers.values():
            worker.kill()


def collect(args: argparse.Namespace, work: Path, machine: dict[str, Any]) -> list[Row]:
    rows = {}
    for label in args.shapes:
        shape = shape_named(label)
        ids = random_batch(shape, max(args.tokens), args.skew).ids
        for tokens in args.tokens:
            floor = floor_us(shape, ids[:tokens], machine, fp8=args.precision == "w4a8")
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
    titles = ["floor", *names, "speed-up"]
    width = max(11, *(len(title) + 1 for title in titles))
    print(f"{'shape':<18}{'tokens':>6}" + "".join(f"{title:>{width}}" for title in titles))
    for row in rows:
        results = [row["results"].get(name) for name in names]
        cells = [f"{'' if r['correct'] else '!'}{r['us']:.1f}" if r else "-" for r in results]
        cells = [
            f"{row['floor_us']:.1f}",
            *cells,
            f"{row['speedup']:.2f}" if row["speedup"] else "-",
        ]
        print(f"{row['shape']:<18}{row['tokens']:>6}" + "".join(f"{c:>{width}}" for c in cells))
    for title, speedup in (headline(rows) | shape_means(rows)).items():
        print(f"{title}: {speedup:.3f}x")
    if all(costs := [row["w4a4_cost"] for row in rows]):
        mean = statistics.geometric_mean(costs)
        print(f"W4A4 takes {mean:.3f}x the time of W4A16, and at most {max(costs):.3f}x")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("fused_moe.json"))
    parser.add_argument("--shapes", nargs="+", help="names, or E,k,H,I")
    parser.add_argument("--tokens", nargs="+", type=int, default=list(TOKENS))
    parser.add_argument("--skew", type=float, default=0.0, help="0.6 is like a trained router")
    parser.add_argument(
        "--precision",
        choices=["w4a16", "w4a8", "w4a4"],
        default="w4a16",
        help="w4a8 is beside the 8-bit peers; w4a4 also times ours that way, and compares the two",
    )
    parser.add_argument(
        "--weights",
        choices=["nvfp4", "mxfp4"],
        default="nvfp4",
        help="mxfp4 is beside the MXFP4 peers, in W4A16, and has shapes of its own",
    )
    parser.add_argument("--peers", nargs="*", help="by default, all of that precision and format")
    binaries.add_argument(parser)
    parser.add_argument(
        "--compile-only",
        action="store_true",
        help="only fill HUMMING_CACHE_DIR; that uses the GPU, so time nothing meanwhile",
    )
    parser.add_argument("--timeout", type=float, default=900, help="seconds for all to compile")
    parser.add_argument("--turn-timeout", type=float, default=300, help="seconds to time each")
    args = parser.parse_args()

    if args.weights == "mxfp4":
        if args.precision != "w4a16":
            parser.error(f"--weights mxfp4 needs --precision w4a16, but got {args.precision}")
        args.comparison = "MXFP4"
    else:
        args.comparison = "8-bit" if args.precision == "w4a8" else "exact"
    shapes, peers = COMPARISONS[args.comparison]
    args.shapes = args.shapes or shapes
    args.peers = list(peers) if args.peers is None else args.peers
    if not set(args.peers) <= set(peers):
        parser.error(f"--peers must be among the {args.comparison} peers: {', '.join(peers)}")
    if args.compile_only and not os.environ.get("HUMMING_CACHE_DIR"):
        parser.error("--compile-only needs HUMMING_CACHE_DIR to be set")
    return args


def run(names: list[str], work: Path, args: argparse.Namespace) -> list[str]:
    """Leaves the workers' results in `work`, and returns the peers' versions."""
    cache = Path(os.environ.get("HUMMING_CACHE_DIR") or work / "jit").resolve()
    # The paths of Humming's headers are part of its cache's keys, so they stay with the cache.
    unpacked = cache / "peers"
    versions = binaries.unpack(args.binaries, unpacked)
    keys = ("shapes", "tokens", "skew", "comparison", "compile_only")
    cells = {key: getattr(args, key) for key in keys} | {"binaries": str(unpacked)}
    (work / "cells.json").write_text(json.dumps(cells))
    run_workers(names, work, cache, args)
    return versions


def main() -> int:
    args = parse_arguments()
    names = ["ours", *(["ours-w4a4"] if args.precision == "w4a4" else []), *args.peers]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        work = Path(folder)
        if args.compile_only:
            run([name for name in names if name.startswith("hum")], work, args)
            return 0
        machine = measure_machine()
        found = (
            d for p in ("paddlepaddle-gpu", "paddlepaddle", "torch") for d in distributions(name=p)
        )
        machine["packages"] = [f"{package.name}=={package.version}" for package in found]
        torch.cuda.empty_cache()
        machine["packages"] += run(names, work, args)
        rows = collect(args, work, machine)

    results = {"machine": machine, "skew": args.skew, "comparison": args.comparison, "rows": rows}
    args.output.write_text(json.dumps(results, indent=1))
    print({key: round(v, 2) if isinstance(v, float) else v for key, v in machine.items()})
    print_table(rows, names)
    correct = sum(result["correct"] for row in rows for result in row["results"].values())
    if failed := len(rows) * len(names) - correct:
        print(f"Missing or wrong results, which the speed-ups leave out: {failed}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
