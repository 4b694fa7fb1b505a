"""A random layer dealt out to ranks, and batches for them, for the expert-parallel tests."""

from typing import NamedTuple

import numpy as np
import reference
import reference_w4a8
from tensors import W4A4_TOLERANCE, assert_close, floats, pack, rounded, tensor

PATTERNS = ["random", "idle ranks", "one rank", "one expert", "stray ids", "no tokens"]


class Batch(NamedTuple):
    x: np.ndarray
    ids: np.ndarray
    weights: np.ndarray

    def tensors(self, dtype):
        return tensor(self.x, dtype), tensor(self.ids), tensor(self.weights)


class Layer:
    """The same in every process. `extras` gives it biases and input scales."""

    def __init__(self, ranks, routed, hidden=80, intermediate=48, shared=0, extras=False):
        rng, count = np.random.default_rng(routed), routed + shared
        self.routed, self.hidden, self.shared = routed, hidden, np.arange(routed, count)
        self.shares = np.array_split(np.arange(routed), ranks)
        self.weights = reference.random_experts(rng, count, hidden, intermediate)
        self.arrays = {}
        if extras:
            for name, width in (("gate", intermediate), ("up", intermediate), ("down", hidden)):
                self.arrays[f"{name}_bias"] = rng.standard_normal((count, width), "f")
            for name in ("up_input_scale", "down_input_scale"):
                self.arrays[name] = rng.uniform(0.01, 0.02, count).astype("f")

    def packed(self, rank=None, precision="w4a16"):
        """The experts of `rank`, or all of them."""
        kept = np.r_[np.arange(self.routed) if rank is None else self.shares[rank], self.shared]
        weights = [reference.Weight(*(array[kept] for array in w)) for w in self.weights]
        arrays = {name: array[kept] for name, array in self.arrays.items()}
        return pack(weights, num_shared=len(self.shared), precision=precision, **arrays)

    def batch(self, rank, pattern, tokens, top_k, dtype, seed=0):
        rng = np.random.default_rng([seed, rank])
        if pattern == "no tokens" or (pattern == "idle ranks" and rank % 2 == 0):
            tokens = 0
        ids, weights = reference.random_routing(rng, tokens, self.routed, top_k)
        if pattern == "one rank":
            ids = rng.choice(self.shares[-1], ids.shape).astype(np.int32)
        elif pattern == "one expert":
            ids[:] = 0
        elif pattern == "stray ids":  # a token's first id stays, so its result is not zero
            strays = rng.choice([-1, -7, self.routed, 2**31, 2**32, -(2**63)], ids.shape)
            is_stray = (rng.random(ids.shape) < 0.5) & (np.arange(top_k) > 0)
            ids, weights[is_stray] = np.where(is_stray, strays, ids), np.nan
        return Batch(rounded(rng.normal(size=(tokens, self.hidden)), dtype), ids, weights)

    def check(self, out, batch, dtype, precision="w4a16", shared_weights=1, weigh_inputs=False):
        """Compare with the NumPy reference of the whole layer."""
        if len(batch.x) == 0:
            assert out.shape == [0, self.hidden]
            return
        each = np.zeros((len(batch.x), len(self.shared)), int)
        ids = np.hstack([np.where(batch.ids < self.routed, batch.ids, -1), each + self.shared])
        weights = np.hstack([batch.weights, each + np.reshape(shared_weights, (-1, 1))])
        is_w4a4 = precision == "w4a4"
        arrays = {k: v for k, v in self.arrays.items() if is_w4a4 or k.endswith("bias")}
        arguments = batch.x, self.weights, ids, weights.astype("f"), weigh_inputs
        if precision == "w4a8":
            expected = reference_w4a8.moe(*arguments, dtype=dtype, **arrays)
            reference_w4a8.assert_rounds_alike(out, expected, dtype)
            return
        expected = reference.moe(*arguments, **arrays)
        assert_close(out, expected, dtype, tolerance=W4A4_TOLERANCE if is_w4a4 else None)


def assert_same_bits(first, second):
    assert first.shape == second.shape
    if 0 not in first.shape:
        np.testing.assert_array_equal(floats(first).view(np.uint32), floats(second).view(np.uint32))
