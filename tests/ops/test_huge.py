"""Tensors of over 2^31 elements. They are made on the GPU, from the rows of a small one."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
import reference
import reference_quantizer
from operators import OPERATORS, ROUTED, Problem
from tensors import assert_close, rounded, tensor

from paddle_moe_ops import _native
from paddle_moe_ops import functional as F
from paddle_moe_ops.functional.unquantized import FloatExperts, float_linear, float_moe

pytestmark = pytest.mark.huge

LIMIT = 1 << 31
WIDTH = 512
ROWS = LIMIT // WIDTH + 1001
SMALL = Problem((40, 21), WIDTH, WIDTH)


def take(source, rows):
    """`source[rows]`, with all its axes but the last as one: the sum of one row each."""
    slots = tensor(np.ascontiguousarray(rows[..., None], np.int32))
    tensors = {"parts": source, "slots": slots, "weights": None, "addend": None}
    return _native.call("sum_tokens", tensors, False, optional=("weights", "addend"))[0]


def along_first_axis(shape, picks):
    """The `rows` with which `take` indexes the first axis alone."""
    inner = np.arange(math.prod(shape[1:-1])).reshape(shape[1:-1])
    return np.add.outer(picks * inner.size, inner)


def enlarged(array, picks):
    if array.shape[-1] != WIDTH:
        return tensor(array[picks])
    return take(tensor(array), along_first_axis(array.shape, picks))


def sample_of(rows, width):
    """The first, the last, some between, and those on both sides of byte and element 2^31."""
    edges = [
        min(edge // width + step, rows - 1) for edge in (LIMIT // 2, LIMIT) for step in (-1, 0)
    ]
    return np.array([0, *edges, *np.random.default_rng(0).integers(0, rows, 10), rows - 1])


def check_rows(case, rows, width):
    """Every input of `case` has a row for each token."""
    picks = np.random.default_rng(0).integers(0, len(case.inputs[0]), rows)
    out, sample = case.run(*(enlarged(a, picks) for a in case.inputs)), sample_of(rows, width)
    assert out.shape[0] == rows
    if out.shape[-1] % 16:
        found = tensor(out.numpy()[sample])
    else:
        found = take(out, along_first_axis(out.shape, sample))
    assert_close(found, case.expected()[picks[sample]], case.dtype, tolerance=case.tolerance)


GROUPED = ["contiguous_gemm", *(n for n in OPERATORS if "masked" in n and n not in ROUTED)]


@pytest.mark.parametrize("name", [name for name in OPERATORS if name not in GROUPED])
def test_activations(gpu, name):
    check_rows(OPERATORS[name](SMALL), ROWS, WIDTH)


@pytest.mark.parametrize("name", GROUPED)
def test_groups_of_activations(gpu, name):
    """Both groups are full, and each draws on the rows of its own small one."""
    case, half = OPERATORS[name](SMALL), ROWS // 2
    rng = np.random.default_rng(0)
    picks = np.stack([rng.integers(0, 40, half), rng.integers(40, 61, half)])
    x = case.inputs[0][case.rows]
    x = take(tensor(x), picks.ravel() if name == "contiguous_gemm" else picks)
    out, sample = case.run(x, tensor(np.array([half, half]))), sample_of(2 * half, WIDTH)
    expected = case.expected()[picks.ravel()[sample]]
    assert_close(take(out, sample), expected, case.dtype, tolerance=case.tolerance)


@pytest.mark.parametrize("name", ["moe", "moe_w4a4", "float_moe"])
def test_40000_tokens_top_8(gpu, name):
    problem, rng = Problem((1,) * 8, 7168, 64), np.random.default_rng(0)
    case, x, picks = OPERATORS[name](problem), problem.x(61), rng.integers(0, 61, 40000)
    ids, weights = reference.random_routing(rng, len(picks), 8, 8)
    out = case.run(take(tensor(x), picks), tensor(ids), tensor(weights))
    sample = sample_of(len(picks), 8 * problem.hidden)
    few = replace(case, inputs=(x[picks[sample]], ids[sample], weights[sample]))
    few.check(take(out, sample))


class Repeated(NamedTuple):
    """Matrices whose rows come from one block, where the reference takes NVFP4."""

    block: np.ndarray
    codes: np.ndarray  # [E, N], rows of the block

    def decode(self, index):
        return self.block[self.codes[index]]


def huge_weight(rng, experts, n, k):
    """Quantized by the GPU, and by the reference. Each matrix holds the block's largest value."""
    block = rounded(rng.normal(size=(61, k)) * k**-0.5, "bfloat16")
    picks = rng.integers(0, len(block), (experts, n))
    picks[:, 0] = np.abs(block).max(1).argmax()
    ours = F.nvfp4_quantize(take(tensor(block, "bfloat16"), picks))
    return ours, Repeated(reference_quantizer.quantize(block).decode(), picks)


def test_weights(kernel, count=272, hidden=7168, width=2048):
    """Gate and up together pass 2^32 bytes, and down alone 2^31."""
    rng = np.random.default_rng(0)
    (up, up_plain), (down, down_plain) = (
        huge_weight(rng, count, *shape) for shape in [(width, hidden), (hidden, width)]
    )
    x = rounded(rng.normal(size=(3, hidden)), "bfloat16")
    busy = np.array([0, count * 5 // 9, count - 1])
    ids, weights, counts = busy[:, None], np.ones((3, 1), "f"), np.bincount(busy)
    slabs = np.zeros((count, 1, hidden), "f")
    slabs[busy, 0] = x
    x_in, slabs_in = tensor(x, "bfloat16"), tensor(slabs, "bfloat16")

    experts = F.pack_experts(up, up, down)
    expected = reference.moe(x, (up_plain, up_plain, down_plain), ids, weights)
    assert_close(F.fused_moe(x_in, experts, tensor(ids), tensor(weights)), expected, "bfloat16")
    out = F.fused_moe_masked(slabs_in, experts, tensor(counts))
    assert_close(out, expected, "bfloat16", (busy, 0))

    weight = F.pack_weight(experts.unpack()[1])
    expected = np.stack([row @ up_plain.decode(e).T for row, e in zip(x, busy, strict=True)])
    assert_close(F.nvfp4_grouped_gemm(x_in, weight, tensor(counts)), expected, "bfloat16")
    out = F.nvfp4_grouped_gemm_masked(slabs_in, weight, tensor(counts))
    assert_close(out, expected, "bfloat16", (busy, 0))


def test_one_matrix(kernel, k=4096):
    rng = np.random.default_rng(0)
    block = rounded(rng.normal(size=(61, k)) * k**-0.5, "bfloat16")
    picks, x = rng.integers(0, 61, LIMIT // k + 16), rounded(rng.normal(size=(3, k)), "bfloat16")
    matrix, x_in = take(tensor(block, "bfloat16"), picks), tensor(x, "bfloat16")
    out = F.nvfp4_linear(x_in, F.pack_weight(F.nvfp4_quantize(matrix)))
    for found, rows in [
        (out, reference_quantizer.quantize(block).decode()),
        (float_linear(x_in, matrix), block),
    ]:
        expected = (x @ rows.T)[:, picks]
        assert_close(found, expected, "bfloat16")
        assert_close(found, expected[:, -16:], "bfloat16", np.s_[:, -16:])


def test_float_experts(gpu, count=160, hidden=7168, width=2048):
    rng = np.random.default_rng(0)
    plain = [
        Repeated(
            rounded(rng.normal(size=(61, k)) * k**-0.5, "bfloat16"), rng.integers(0, 61, (count, n))
        )
        for n, k in [(width, hidden), (hidden, width)]
    ]
    experts = FloatExperts((None, *(take(tensor(w.block, "bfloat16"), w.codes) for w in plain)))
    x = rounded(rng.normal(size=(2, hidden)), "bfloat16")
    ids, weights = np.array([[0], [count - 1]]), np.ones((2, 1), "f")
    out = float_moe(tensor(x, "bfloat16"), experts, tensor(ids), tensor(weights))
    assert_close(out, reference.moe(x, (None, *plain), ids, weights), "bfloat16")
