"""Checks that a token's bits are the same in any batch, on a layer that suits the device."""

from contextlib import contextmanager
from functools import cache
from typing import NamedTuple
from unittest import mock

import numpy as np
import reference
from tensors import TOLERANCE, cast, relative_error

from paddle_moe_ops import _native

EXPERTS, TOP_K = 12, 4
# Those whose last argument is `batch_invariant`.
FLAGGED = ("fused_moe", "float_moe", "gemm", "float_linear", "router", "moe_block")


class Model(NamedTuple):
    hidden: int
    width: int
    batch_sizes: tuple[int, ...]
    experts: tuple[reference.Weight, ...]  # gate, up and down
    decoded: tuple[reference.Plain, ...]  # the same
    x: np.ndarray
    ids: np.ndarray
    weights: np.ndarray


def model_for(device):
    """On a GPU, k is long enough to be split, and the batches reach every kernel.

    On the CPU, a product has two k-tiles, and the largest batch is more than one tile of rows.
    """
    if device == "cpu":
        return _model(144, 80, (1, 2, 3, 8, 50, 600))
    return _model(1536, 1024, (1, 2, 3, 8, 50, 300, 700, 3000))


@cache
def _model(hidden, width, batch_sizes):
    rng, tokens = np.random.default_rng(0), batch_sizes[-1]
    experts = reference.random_experts(rng, EXPERTS, hidden, width)
    decoded = tuple(reference.Plain(weight.decode()) for weight in experts)
    x = rng.standard_normal((tokens, hidden), "f")
    routing = reference.random_routing(rng, tokens, EXPERTS, TOP_K)
    return Model(hidden, width, batch_sizes, experts, decoded, x, *routing)


def assert_invariant(model, dtype, run, expected, tolerance=None):
    """`run` and its reference take the arrays x, ids and weights, and give a row for each token."""
    rng, inputs = np.random.default_rng(1), (cast(model.x, dtype), model.ids, model.weights)
    whole = run(*inputs)
    x, *routing = (array[:24] for array in inputs)
    error = relative_error(whole[:24], expected(x.astype("f"), *routing))
    assert error < (tolerance or TOLERANCE[dtype])
    assert np.isfinite(whole).all()

    def assert_same(actual, rows, case):
        differing = actual.view(np.uint32) != whole[rows].view(np.uint32)
        assert not differing.any(), f"{differing.sum()} of {differing.size} values differ {case}"

    for size in model.batch_sizes:
        rows = rng.permutation(len(whole))[:size]
        x, ids, weights = (array[rows] for array in inputs)
        assert_same(run(x, ids, weights), rows, f"among {size} shuffled tokens")
        if 1 < size < 1000:
            # The others all crowd one expert, and have their remaining routes on another rank.
            others = np.arange(size) % 3 != 1
            x[others], ids[others] = x[0], [0] + [-1] * (TOP_K - 1)
            out = run(x, ids, weights)[~others]
            assert_same(out, rows[~others], f"among {size} tokens, with other routes changed")


@contextmanager
def every_call_asks(batch_invariant):
    """Yields the names of the operators that ran. On the CPU, no bit shows a flag that is lost."""
    names, wrong, call = set(), set(), _native.call

    def spy(op, *arguments, **options):
        if op.startswith(FLAGGED):
            names.add(op.removesuffix("_v2"))
            if arguments[-1] is not batch_invariant:
                wrong.add(op)
        return call(op, *arguments, **options)

    with mock.patch.object(_native, "call", spy):
        yield names
    assert names
    assert not wrong
