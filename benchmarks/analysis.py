"""What the timings say: means over cells, and cliffs. Needs only the standard library."""

import itertools
import statistics
from typing import Any

Row = dict[str, Any]

JUMP = 1.2
DROP = 1.05


def headline(rows: list[Row]) -> dict[str, float]:
    """Speed-ups over groups of fused_moe.py's cells. A group with a failed cell has none."""
    groups = {
        "all cells": (statistics.geometric_mean, rows),
        "1 token": (statistics.geometric_mean, [r for r in rows if r["tokens"] == 1]),
        "512 tokens and more": (statistics.geometric_mean, [r for r in rows if r["tokens"] >= 512]),
        "the worst cell": (min, rows),
    }
    return {
        title: reduce(row["speedup"] for row in group)
        for title, (reduce, group) in groups.items()
        if group and all(row["speedup"] for row in group)
    }


def shape_means(rows: list[Row]) -> dict[str, float]:
    """Each shape's speed-up over all of its token counts. A shape with a failed cell has none."""
    speedups: dict[str, list[float]] = {}
    for row in rows:
        speedups.setdefault(row["shape"], []).append(row["speedup"])
    return {shape: statistics.geometric_mean(s) for shape, s in speedups.items() if all(s)}


def cliffs(rows: list[Row]) -> dict[int, str]:
    """Remarks by token count, on one shape's times for ever longer prefixes of a batch.

    A step is a cliff if the time grows JUMP times as much as the work, or falls by a factor of
    DROP. The work is the floor plus a fixed cost, without which the floor's steep start would hide
    a cliff among few tokens. It is what makes the first row as efficient as the best one.
    """
    best = min(row["us"] / row["floor_us"] for row in rows)
    fixed = rows[0]["us"] / best - rows[0]["floor_us"]
    found = {}
    for before, after in itertools.pairwise(rows):
        time = after["us"] / before["us"]
        work = (after["floor_us"] + fixed) / (before["floor_us"] + fixed)
        if time > JUMP * work:
            found[after["tokens"]] = (
                f"cliff: {time:.2f}x the time of {before['tokens']} tokens for {work:.2f}x the work"
            )
        elif time < 1 / DROP:
            found[after["tokens"]] = (
                f"cliff: {before['tokens']} tokens take {1 / time:.2f}x as long"
            )
    return found
