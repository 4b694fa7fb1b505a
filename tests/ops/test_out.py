"""`out=`, on each operator that takes it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import paddle
import pytest
import reference
from tensors import assert_close, captured, floats, nvfp4, overwrite, pack, rounded, tensor

from paddle_moe_ops import functional as F

EACH_KERNEL = True
E, H, DTYPE = 3, 144, "bfloat16"
EXPERTS = reference.random_experts(np.random.default_rng(0), E, H, H)  # so x could be its own out
STACK, MATRIX = EXPERTS[1], reference.Weight(*(np.asarray(array[0]) for array in EXPERTS[1]))
SENTINEL = 7


class Case(NamedTuple):
    x: np.ndarray
    run: Callable  # of the tensor x and keywords
    expected: np.ndarray  # of the `rows` that are written
    rows: object = ...


def normal(*axes):
    return rounded(np.random.default_rng(0).normal(size=(*axes, H)), DTYPE)


def moe(tokens):
    x, packed = normal(tokens), pack(EXPERTS)
    routing = reference.random_routing(np.random.default_rng(0), tokens, E, 2)
    routing[0][1:2] = -1  # a token with no route, whose zeros must be written too
    given = list(map(tensor, routing))
    expected = reference.moe(x, EXPERTS, *routing)
    return Case(x, lambda x, **o: F.fused_moe(x, packed, *given, **o), expected)


def masked(tokens, operator, packed, function):
    x, counts = normal(E, tokens), np.array([tokens, 0, tokens // 2])
    given, rows = tensor(counts), reference.mask(counts, tokens)
    expected = reference.masked(function, x, counts) if tokens else x[rows]
    return Case(x, lambda x, **o: operator(x, packed, given, **o), expected, rows)


def masked_moe(tokens):
    packed = pack(EXPERTS)
    return masked(tokens, F.fused_moe_masked, packed, lambda x, g: reference.expert(x, EXPERTS, g))


def masked_gemm(tokens):
    packed = F.pack_weight(nvfp4(STACK))
    return masked(tokens, F.nvfp4_grouped_gemm_masked, packed, lambda x, g: x @ STACK.decode(g).T)


def contiguous_gemm(tokens):
    """The rows after the one group become zeros."""
    x, packed, used = normal(tokens), F.pack_weight(nvfp4(STACK)), (tokens + 1) // 2
    sizes = tensor([0, used, 0])
    expected = x @ STACK.decode(1).T * (np.arange(tokens) < used)[:, None]
    return Case(x, lambda x, **o: F.nvfp4_grouped_gemm(x, packed, sizes, **o), expected)


def linear(tokens):
    x, packed = normal(tokens), F.pack_weight(nvfp4(MATRIX))
    return Case(x, lambda x, **o: F.nvfp4_linear(x, packed, **o), x @ MATRIX.decode().T)


def linear_w4a4(tokens):
    x, packed, scale = normal(tokens), F.pack_weight(nvfp4(MATRIX)), tensor(np.float32(0.01))

    def run(x, **options):
        return F.nvfp4_linear(F.nvfp4_quantize_activations(x, scale), packed, **options)

    rows = reference.round_activations(x, 0.01) if tokens else x
    return Case(x, run, rows @ MATRIX.decode().T)


OF_FLOATS = [moe, masked_moe, masked_gemm, contiguous_gemm, linear]
each_operator = pytest.mark.parametrize("make", [*OF_FLOATS, linear_w4a4])


def filled(*shape, dtype=DTYPE):
    return tensor(np.full(shape, SENTINEL), dtype)


def window(buffer, start, shape):
    """A view of a flat buffer."""
    return buffer[start : start + int(np.prod(shape))].reshape(shape)


def check(case, out):
    assert_close(out, case.expected, DTYPE, case.rows)
    if case.rows is not ...:
        assert (floats(out)[~case.rows] == SENTINEL).all()


@each_operator
@pytest.mark.parametrize("tokens", [1, 9, 300])
def test_the_result_lands_in_a_slice_and_nowhere_else(device, make, tokens):
    case = make(tokens)
    buffer = filled(case.x.size + 8 + H)
    out = window(buffer, 8, case.x.shape)  # aligned to 16 bytes, and to no more
    assert case.run(tensor(case.x, DTYPE), out=out) is out
    before, middle, after = np.split(floats(buffer), [8, -H])
    check(case, tensor(middle.reshape(case.x.shape), DTYPE))
    assert (np.r_[before, after] == SENTINEL).all()


@each_operator
def test_a_graph_writes_it_at_each_replay(gpu, make):
    case = make(9)
    x, out = filled(*case.x.shape), filled(*case.x.shape)
    with captured(lambda: case.run(x, out=out)) as replay:
        overwrite(x, tensor(case.x, DTYPE))
        replay()
        check(case, out)


@each_operator
def test_an_empty_batch(device, make):
    case = make(0)
    x, out = tensor(case.x, DTYPE), filled(*case.x.shape)
    assert case.run(x, out=out) is out
    with pytest.raises(ValueError, match="out must have shape"):
        case.run(x, out=filled(1, H))


@pytest.mark.parametrize("make", OF_FLOATS)
def test_a_neighbour_of_x_and_a_strided_x(cpu, make):
    case = make(9)
    buffer = tensor(np.stack([case.x, np.full_like(case.x, SENTINEL)]), DTYPE)
    check(case, case.run(buffer[0], out=buffer[1]))
    strided = tensor(case.x.repeat(2, -1), DTYPE)[..., ::2]
    assert not strided.is_contiguous()
    check(case, case.run(strided, out=filled(*case.x.shape)))


@each_operator
def test_a_wrong_out_is_refused_and_left_alone(device, make):
    case = make(9)
    x, shape = tensor(case.x, DTYPE), case.x.shape
    buffer, halves = filled(2 * case.x.size), filled(*shape, dtype="float16")
    strided = window(buffer, 0, (*shape[:-1], 2 * H))[..., :H]
    for out, error, message in (
        (window(buffer, 0, (1, *shape)), ValueError, r"out must have shape \[.*\], but has \[1, "),
        (halves, TypeError, "out must be bfloat16, but is float16"),
        (strided, ValueError, "out must be contiguous"),
        (window(buffer, 4, shape), ValueError, "aligned to 16 bytes, but starts 8 bytes past"),
        (case.x, TypeError, r"out must be a paddle\.Tensor, but is ndarray"),
    ):
        with pytest.raises(error, match=message):
            case.run(x, out=out)
    assert (floats(buffer) == SENTINEL).all()
    assert (floats(halves) == SENTINEL).all()


@each_operator
def test_an_out_on_another_device(gpu, make):
    case = make(9)
    x = tensor(case.x, DTYPE)
    with pytest.raises(ValueError, match=r"out must be on .*, but is on Place\(cpu\)"):
        case.run(x, out=paddle.to_tensor(x.numpy(), place=paddle.CPUPlace()))


@pytest.mark.parametrize("make", OF_FLOATS)
def test_an_overlap_with_x(device, make):
    case = make(9)
    shape, size = case.x.shape, case.x.size
    buffer = filled(4 * size)
    out = window(buffer, size, shape)
    for x in (
        out,
        window(buffer, 8, shape),  # its last 16 bytes
        window(buffer, 2 * size - 1, shape),  # its first element, and it would be copied to align
        window(buffer, 0, (*shape[:-1], 2 * H))[..., :H],  # which would be copied too
    ):
        with pytest.raises(ValueError, match="out must not overlap x"):
            case.run(x, out=out)
    assert (floats(buffer) == SENTINEL).all()


@pytest.mark.skipif(paddle.__version__ < "3", reason="Paddle 2.6 cannot view bytes as floats")
def test_an_overlap_with_any_other_input(cpu):
    x, experts, weight = tensor(normal(2)), pack(EXPERTS), F.pack_weight(nvfp4(MATRIX))
    ids, weights = map(tensor, reference.random_routing(np.random.default_rng(0), 2, E, 2))
    out = filled(2, H, dtype="float32")
    flat, ints = out.reshape([-1]), out.reshape([-1]).view("int32")

    def inside(tiles):
        return window(tiles.reshape([-1]).view("float32"), 0, (2, H))

    def moe(ids=ids, weights=weights, out=out, **options):
        return F.fused_moe(x, experts, ids, weights, out=out, **options)

    q = F.nvfp4_quantize(x)
    scaled = F.NVFP4Tensor(q.codes, q.scales, flat[:2])
    for name, call in (
        ("topk_ids", lambda: moe(ids=window(ints, 4, (2, 2)))),
        ("topk_weights", lambda: moe(weights=out[:, :2])),
        ("shared_output", lambda: moe(shared_output=out)),
        ("shared_weights", lambda: moe(shared_output=x, shared_weights=flat[:2])),
        ("expert_map", lambda: moe(expert_map=ints[-E:])),
        ("experts", lambda: moe(out=inside(experts._down._tiles))),
        ("weight", lambda: F.nvfp4_linear(x, weight, out=inside(weight._tiles))),
        ("bias", lambda: F.nvfp4_linear(x, weight, flat[H:], out=out)),
        ("x.global_scale", lambda: F.nvfp4_linear(scaled, weight, dtype="float32", out=out)),
    ):
        with pytest.raises(ValueError, match=f"out must not overlap {name}$"):
            call()
    assert (floats(out) == SENTINEL).all()


@each_operator
def test_backward_through_out_raises(cpu, make):
    case = make(9)
    x, out = tensor(case.x, DTYPE), filled(*case.x.shape)
    x.stop_gradient = False
    with paddle.no_grad():
        assert case.run(x, out=out).stop_gradient
    for _ in range(2):  # a buffer can be used again
        assert case.run(x, out=out) is out
        check(case, out)
        with pytest.raises(OSError, match="paddle_moe_ops has no gradient for"):
            out.backward(filled(*case.x.shape))


def test_gradients_that_would_be_lost_are_refused(cpu):
    case = linear(9)
    x, buffer = tensor(case.x), filled(2, 9, H, dtype="float32")
    wanting = tensor(case.x)
    wanting.stop_gradient = False
    with pytest.raises(ValueError, match="out shares its memory with another tensor"):
        case.run(wanting, out=buffer[0])
    for out in (wanting, 2 * wanting):
        with pytest.raises(ValueError, match="out needs a gradient"):
            case.run(x, out=out)
    with paddle.no_grad():
        case.run(wanting, out=buffer[0])
    assert_close(buffer[0], case.expected, "float32")


def test_a_backward_pass_that_saved_the_old_values_raises(cpu):
    case = linear(9)
    out, factor = filled(9, H, dtype="float32"), tensor(case.x)
    factor.stop_gradient = False
    loss = (factor * out).sum()
    case.run(tensor(case.x), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.skipif(paddle.__version__ < "3", reason="needs Paddle 3's static graphs")
@pytest.mark.parametrize("make", OF_FLOATS)
def test_a_static_graph_refuses_it(cpu, make):
    case = make(9)

    @paddle.jit.to_static(full_graph=True, backend=None)
    def program(x, out):
        case.run(x, out=out)
        return out

    with pytest.raises(ValueError, match="out must be None in a static graph"):
        program(tensor(case.x, DTYPE), filled(*case.x.shape))
