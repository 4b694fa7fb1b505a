"""What the benchmarks conclude from their timings."""

import runpy
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2] / "benchmarks" / "analysis.py"
if not SOURCE.parent.is_dir():
    pytest.skip("the benchmarks are only in a checkout", allow_module_level=True)
analysis = runpy.run_path(str(SOURCE))

TOKENS = [1, 2, 8, 64, 512, 4096]
FLOORS = [2, 4, 16, 100, 100, 800]  # more experts, then all of them, then bound by arithmetic


def cliffs(times):
    rows = zip(TOKENS, times, FLOORS, strict=True)
    return analysis["cliffs"]([{"tokens": t, "us": us, "floor_us": f} for t, us, f in rows])


def headline(speedups):
    return analysis["headline"]([{"tokens": t, "speedup": s} for t, s in speedups.items()])


@pytest.mark.parametrize(("fixed", "slope"), [(20, 1), (20, 1.3), (0, 3), (0, 0.9)])
def test_time_that_follows_the_floor_has_no_cliff(fixed, slope):
    assert cliffs([fixed + slope * floor for floor in FLOORS]) == {}


def test_a_jump_where_the_floor_is_flat():
    assert cliffs([22, 24, 36, 120, 180, 900]) == {
        512: "cliff: 1.50x the time of 64 tokens for 1.00x the work"
    }


def test_a_steep_floor_does_not_hide_a_jump():
    assert list(cliffs([22, 34, 46, 130, 130, 830])) == [2]


def test_more_tokens_in_less_time_is_a_cliff_but_noise_is_not():
    assert cliffs([22, 24, 36, 132, 120, 820]) == {512: "cliff: 64 tokens take 1.10x as long"}
    assert cliffs([22, 24, 36, 122, 120, 820]) == {}


def test_headline_takes_geometric_means():
    assert headline({1: 4, 511: 0.5, 512: 1, 8192: 8}) == pytest.approx(
        {"all cells": 2, "1 token": 4, "512 tokens and more": 8**0.5, "the worst cell": 0.5}
    )


def test_headline_leaves_out_groups_that_are_empty_or_have_a_failed_cell():
    assert headline({1: 2, 8: None}) == pytest.approx({"1 token": 2})


def test_each_shape_has_its_own_mean_unless_a_cell_of_it_failed():
    cells = [("a", 1), ("b", 2), ("c", 3), ("a", 4), ("b", None)]
    rows = [{"shape": shape, "speedup": speedup} for shape, speedup in cells]
    assert analysis["shape_means"](rows) == pytest.approx({"a": 2, "c": 3})
