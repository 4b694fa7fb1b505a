"""Times one implementation, in a process of its own. fused_moe.py starts it.

It compiles and warms up, says that it is ready, waits for a line on stdin, then appends one JSON
line for each cell.
"""

import itertools
import json
import sys
import traceback
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import binaries
import torch
from analysis import Row
from problem import DEVICE, random_batch, random_layer, reference, shape_named

CHECKED_ROWS = 32
TOLERANCES = {"w4a16": 0.006, "w4a8": 0.08, "w4a4": 0.04}  # ours, on the relative L2 error


@contextmanager
def attempt(what: str) -> Iterator[None]:
    """Reports a failure and goes on, so that it costs no other cell."""
    try:
        yield
    except Exception:
        print(f"{what} failed:\n{traceback.format_exc()}", file=sys.stderr)
        torch.cuda.synchronize()  # ends the worker if its CUDA context is lost
    torch.cuda.empty_cache()  # the workers share the GPU's memory


def main(name: str, work: Path) -> None:
    cells = json.loads((work / "cells.json").read_text())
    a8 = cells["comparison"] == "8-bit"
    mxfp4 = cells["comparison"] == "MXFP4" or name.startswith("hum-mx")
    precision = "w4a4" if name == "ours-w4a4" else "w4a8" if a8 else "w4a16"
    if name.startswith("ours"):
        from ours import Ours

        make, tolerance = partial(Ours, precision=precision), TOLERANCES[precision]
    else:
        from peers import PEERS

        binaries.load(Path(cells["binaries"]))
        make, tolerance = PEERS[name], 0.12 if a8 else 0.02

    layers = {}
    with ThreadPoolExecutor(6) as pool:  # a failed compile is raised again by its own cell
        for label in cells["shapes"]:
            with attempt(f"{name} on {label}"):
                shape = shape_named(label)
                weights = random_layer(shape, mxfp4)
                layer = make(shape, *weights)
                for tokens in cells["tokens"]:
                    with attempt(f"{name} on {label} at {tokens} tokens"):
                        for job in layer.compile_jobs(tokens):
                            pool.submit(job)
                batch = random_batch(shape, max(cells["tokens"]), cells["skew"])
                # Rows spread over each batch, its last one included.
                spread = [torch.linspace(0, t - 1, CHECKED_ROWS).long() for t in cells["tokens"]]
                rows = torch.cat(spread).unique().to(DEVICE)
                expected = reference(batch.rows(rows), *weights, precision)
                layers[label] = (layer, batch, rows, expected)

    def measure(label: str, tokens: int) -> Row:
        layer, batch, rows, expected = layers[label]
        microseconds, out = layer.measure(batch.rows(slice(tokens)))
        rows, expected = rows[rows < tokens], expected[rows < tokens]
        error = ((out[rows] - expected).norm() / expected.norm()).item()
        correct = error < tolerance and bool(out.isfinite().all())
        return {"us": microseconds, "error": error, "correct": correct}

    warm_up = cells["tokens"] if cells["compile_only"] else [min(cells["tokens"])]
    for label, tokens in itertools.product(layers, warm_up):
        with attempt(f"{name} on {label} at {tokens} tokens"):
            measure(label, tokens)  # triggers the remaining compiles
    (work / f"{name}.ready").touch()
    if cells["compile_only"] or not sys.stdin.readline():
        return

    for label, tokens in itertools.product(layers, cells["tokens"]):
        with attempt(f"{name} on {label} at {tokens} tokens"):
            result = {"shape": label, "tokens": tokens, **measure(label, tokens)}
            with (work / f"{name}.jsonl").open("a") as file:
                print(json.dumps(result), file=file)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
