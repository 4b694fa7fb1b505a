"""Times one implementation, in a process of its own. fused_moe.py starts it.

It compiles and warms up, says that it is ready, waits for a line on stdin, then appends one JSON
line for each cell.
"""

import itertools
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import binaries
import torch
from problem import DEVICE, random_batch, random_layer, reference, shape_named

CHECKED_ROWS = 32


def main(name: str, work: Path) -> None:
    cells = json.loads((work / "cells.json").read_text())
    precision = "w4a4" if name == "ours-w4a4" else "w4a16"
    if name.startswith("ours"):
        from ours import Ours

        make, tolerance = partial(Ours, precision=precision), 0.04 if precision == "w4a4" else 0.006
    else:
        from peers import PEERS

        binaries.load(work)
        make, tolerance = PEERS[name], 0.02

    layers = {}
    with ThreadPoolExecutor(6) as pool:  # a failed compile is raised again by its own cell
        for label in cells["shapes"]:
            shape = shape_named(label)
            weights = random_layer(shape)
            layer = make(shape, *weights)
            batch = random_batch(shape, max(cells["tokens"]), cells["skew"])
            # Rows spread over each batch, its last one included.
            spread = [torch.linspace(0, t - 1, CHECKED_ROWS).long() for t in cells["tokens"]]
            rows = torch.cat(spread).unique().to(DEVICE)
            layers[label] = (layer, batch, rows, reference(batch.rows(rows), *weights, precision))
            for tokens in cells["tokens"]:
                for job in layer.compile_jobs(tokens):
                    pool.submit(job)
    for layer, batch, _, _ in layers.values():
        layer.measure(batch.rows(slice(min(cells["tokens"]))))  # triggers the remaining compiles
    (work / f"{name}.ready").touch()
    if not sys.stdin.readline():
        return

    for label, tokens in itertools.product(layers, cells["tokens"]):
        layer, batch, rows, expected = layers[label]
        microseconds, out = layer.measure(batch.rows(slice(tokens)))
        rows, expected = rows[rows < tokens], expected[rows < tokens]
        error = ((out[rows] - expected).norm() / expected.norm()).item()
        correct = error < tolerance and bool(out.isfinite().all())
        result = {
            "shape": label,
            "tokens": tokens,
            "us": microseconds,
            "error": error,
            "correct": correct,
        }
        with (work / f"{name}.jsonl").open("a") as file:
            print(json.dumps(result), file=file)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
