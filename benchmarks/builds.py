"""Time fused_moe through Paddle in several builds of this package, such as two releases.

A build is a folder that holds the package, followed by `:float16` for such activations. Each has a
process of its own. They take turns replay by replay: timed one after the other, the later one
would meet a warmer GPU, and lose several percent in long cells. Results are not checked here.
Needs a Hopper GPU, Paddle and PyTorch.
"""

import argparse
import json
import multiprocessing
import statistics
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from analysis import Row
from problem import BF16, DEVICE, MODELS, SHAPES, random_batch, random_layer, shape_named
from timing import REPLAYS, WARM_UP

TOKENS = (3, 6, 12, 24, 50, 100, 200, 300, 400, 600, 768, 1024, 1536, 5000)
SETTLING_REPLAYS = 2  # before each timed one, since another process has just had the GPU


def take_turns(build: str, shapes: list[str], tokens: list[int], pipe: Connection) -> None:
    """Goes through the cells, and answers each message with the microseconds of one replay."""
    sys.path.insert(0, build.removesuffix(":float16"))
    import ours  # only now, so that it imports the build's package

    dtype = torch.float16 if build.endswith(":float16") else BF16
    evict = torch.zeros(128 << 20, device=DEVICE)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in "ab")
    for shape in map(shape_named, shapes):
        experts, batch = ours.pack(shape, *random_layer(shape)), random_batch(shape, max(tokens))
        for count in tokens:
            x, ids, weights = batch.rows(slice(count))
            x, ids, weights = map(ours.to_paddle, (x.to(dtype), ids, weights))
            with ours.captured(ours.F.fused_moe, x, experts, ids, weights) as (replay, _):
                pipe.send("ready")
                while pipe.recv() == "replay":
                    for _ in range(SETTLING_REPLAYS + 1):
                        evict.sum()
                        start.record()
                        replay()
                        end.record()
                    end.synchronize()
                    pipe.send(1e3 * start.elapsed_time(end))


def time_cell(pipes: list[Connection]) -> list[float]:
    """Each build's median. None begins until all are ready, and their order alternates."""
    times: dict[Connection, list[float]] = {pipe: [] for pipe in pipes}
    for pipe in pipes:
        pipe.recv()
    for turn in range(WARM_UP + REPLAYS):
        for pipe in pipes[::-1] if turn % 2 else pipes:
            pipe.send("replay")
            times[pipe].append(pipe.recv())
    for pipe in pipes:
        pipe.send("next")
    return [statistics.median(times[pipe][WARM_UP:]) for pipe in pipes]


def time_cells(builds: list[str], shapes: list[str], tokens: list[int]) -> Iterator[Row]:
    spawn, pipes = multiprocessing.get_context("spawn"), []
    with ExitStack() as stack:
        for build in builds:
            near, far = spawn.Pipe()
            worker = spawn.Process(target=take_turns, args=(build, shapes, tokens, far))
            worker.start()
            stack.callback(worker.kill)
            far.close()  # so that a worker's death ends the wait for it
            pipes.append(near)
        for shape in shapes:
            for count in tokens:
                yield {"shape": shape, "tokens": count, "us": time_cell(pipes)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("builds", nargs="+", help="the first is the yardstick")
    parser.add_argument("--shapes", nargs="+", default=[*SHAPES, *MODELS], help="names, or E,k,H,I")
    parser.add_argument("--tokens", nargs="+", type=int, default=list(TOKENS))
    parser.add_argument("--output", type=Path, default=Path("builds.json"))
    args = parser.parse_args()
    for build in args.builds:
        # Or else the installed package would be timed in its place.
        if not Path(build.removesuffix(":float16"), "paddle_moe_ops").is_dir():
            parser.error(f"{build} holds no paddle_moe_ops")

    rows = []
    for row in time_cells(args.builds, args.shapes, args.tokens):
        rows.append(row)
        print(f"{row['shape']:<20}{row['tokens']:>6}", *(f"{us:9.1f}" for us in row["us"]))
    args.output.write_text(json.dumps({"builds": args.builds, "rows": rows}, indent=1))
    for index, build in enumerate(args.builds[1:], 1):
        ratios = [row["us"][index] / row["us"][0] for row in rows]
        mean, span = statistics.geometric_mean(ratios), f"{min(ratios):.3f}x to {max(ratios):.3f}x"
        print(f"{build} over {args.builds[0]}: a geometric mean of {mean:.3f}x, from {span}")


if __name__ == "__main__":
    main()
