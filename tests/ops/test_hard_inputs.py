"""Each kind of input that has broken other NVFP4 and MoE kernels, on every operator."""

import ctypes
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import paddle
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from operators import OPERATORS, PACKED, ROUTED, Problem
from tensors import HALF_TYPES, assert_close, dirty_memory, floats, tensor

from paddle_moe_ops import _native
from paddle_moe_ops import functional as F

EACH_KERNEL = True
# The decode kernel's sentinel; NaN in float16 and E4M3 and huge in the rest; NaN in every float.
STALE_WORDS = [0xFFFFFFFF, 0x7F7F7F7F, 0x7FC07FC0]

every_operator = pytest.mark.parametrize("name", OPERATORS)


def check(name, problem):
    case = OPERATORS[name](problem)
    case.check(case.run(*case.tensors()))


@contextmanager
def stale_memory(word):
    """The CPU has no pool, so there glibc fills what it hands out. It can only repeat a byte."""
    if paddle.get_device() != "cpu" or word != word % 256 * 0x01010101:
        dirty_memory(word)
        yield
        return
    m_perturb, mallopt = -6, ctypes.CDLL(None).mallopt
    mallopt(m_perturb, 256 + ~word % 256)  # it takes the complement, and 0 turns it off
    try:
        yield
    finally:
        mallopt(m_perturb, 0)


@pytest.mark.parametrize("words", [1 << 10, 1 << 16, 13 << 20])
@pytest.mark.parametrize("word", STALE_WORDS[:2], ids=hex)
def test_stale_bytes_do_reach_new_tensors(device, words, word):
    """The next test relies on it. The last size is that of an MoE's scratch."""
    like = tensor(np.zeros(1, np.int32))
    with stale_memory(word):
        (new,) = _native.call("empty_rows", {"like": like}, words)
    assert (new.numpy().view(np.uint32) == word).mean() > 0.9


@every_operator
@pytest.mark.parametrize("sizes", [(1,), (1, 5, 33), (0, 5, 0, 0, 130, 0)], ids=str)
def test_stale_bytes_change_no_bit(device, name, sizes):
    case = OPERATORS[name](Problem(sizes, hidden=1040, dtype=HALF_TYPES[len(sizes) == 3]))
    inputs = case.tensors()
    with stale_memory(0):
        clean = case.run(*inputs)
    case.check(clean)
    for word in STALE_WORDS:
        with stale_memory(word):
            out = case.run(*inputs)
        case.assert_same_bits(out, clean)


@pytest.mark.parametrize("name", PACKED)
@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize(
    "scales", [(0, 8), (0, 0x7F), (0x7E, 0x7F)], ids=["zero and subnormal", "all", "largest"]
)
def test_range_of_block_scales(device, name, dtype, scales):
    check(name, Problem((4, 9), dtype=dtype, block_scales=scales))


@pytest.mark.parametrize("name", [name for name in OPERATORS if not name.startswith("route_")])
@pytest.mark.parametrize(
    ("dtype", "magnitude"),
    [
        ("bfloat16", 1e-30),
        ("bfloat16", 1e32),
        ("float16", 1e-5),  # subnormal
        ("float16", 1e4),  # sums fit only once the global scale is applied
    ],
)
def test_range_of_activations_and_global_scales(device, name, dtype, magnitude):
    check(name, Problem((4, 9), dtype=dtype, magnitude=magnitude))


@pytest.mark.parametrize("name", ROUTED)
@pytest.mark.parametrize("tokens", [255, 257])
def test_idle_rows_and_repeated_ids_among_36_experts(device, name, tokens):
    problem = Problem((1,) * 36)
    rng = np.random.default_rng(tokens)
    ids = rng.integers(-1, 36, (tokens, 8))
    ids[::5], ids[1::5] = -1, 35
    weights = np.where(ids < 0, np.nan, rng.uniform(0.1, 1, ids.shape)).astype("f")
    x = problem.x(tokens)
    x[::5] = np.nan
    case = replace(OPERATORS[name](problem), inputs=(x, ids, weights))
    case.check(case.run(*case.tensors()))


@pytest.mark.parametrize("name", ROUTED)
def test_garbage_in_padding_rows_from_router_to_result(device, name):
    case = OPERATORS[name](Problem((1,) * 36))
    x, real = case.inputs[0], np.arange(36) % 2 == 0
    x[1::6], x[3::6], x[5::6] = np.nan, np.inf, -np.inf
    router = tensor(np.random.default_rng(0).normal(0, 0.1, (36, x.shape[1])), "float32")
    ids, weights = F.moe_route(F.router_logits(tensor(x), router), 4)
    assert all(len(set(row) & set(range(36))) == 4 for row in ids.numpy().tolist())
    alone = replace(case, inputs=(x[real], ids.numpy()[real], weights.numpy()[real]))
    out = case.run(tensor(x), ids, weights)
    assert_close(out, alone.expected(), case.dtype, real, case.tolerance)


@every_operator
@pytest.mark.parametrize(
    ("hidden", "width", "dtype"),
    [(192, 96, "float16"), (2880, 352, "bfloat16"), (8192, 48, "float16")],
)
def test_sizes_that_fit_no_tile(device, name, hidden, width, dtype):
    check(name, Problem((3, 18), hidden, width, dtype))


@settings(suppress_health_check=list(HealthCheck), max_examples=60)
@given(
    st.sampled_from(list(OPERATORS)),
    st.lists(st.integers(0, 70), max_size=4),
    st.integers(4, 30),
    st.integers(2, 12),
    st.sampled_from(HALF_TYPES),
)
def test_any_shape(device, name, sizes, h, i, dtype):
    check(name, Problem((*sizes, 3), 16 * h, 16 * i, dtype))


@every_operator
def test_an_empty_batch(device, name):
    empty, full = (OPERATORS[name](Problem(sizes)) for sizes in [(0, 0), (3, 4)])
    out, usual = empty.run(*empty.tensors()), full.run(*full.tensors())
    assert (out.shape, out.dtype) == ([0 if n == 7 else n for n in usual.shape], usual.dtype)
    if paddle.__version__ >= "3":  # before, an empty tensor has no place
        assert str(out.place) == str(usual.place)
    full.check(usual)


def strided(array):
    return tensor(np.stack([array, np.zeros_like(array)], -1))[..., 0]


def unaligned(array):
    return tensor(np.concatenate([array.ravel()[:1], array.ravel()]))[1:].reshape(array.shape)


@every_operator
@pytest.mark.parametrize("view", [strided, unaligned])
def test_views(device, name, view):
    if device.startswith("gpu") and paddle.__version__ < "3":
        pytest.skip("Paddle 2.6 has no Hopper kernel with which to make a view dense")
    case = OPERATORS[name](Problem((4, 9), dtype="float16"))
    views = [view(array) for array in case.inputs]
    assert not any(t.is_contiguous() and t.data_ptr() % 16 == 0 for t in views)
    case.check(case.run(*views))
    for t, array in zip(views, case.inputs, strict=True):
        np.testing.assert_array_equal(floats(t), array.astype("f"))
