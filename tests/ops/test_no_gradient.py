"""Where an operator has no gradient, `backward` through it raises, and nothing else changes."""

import copy

import numpy as np
import paddle
import pytest
from operators import OPERATORS, Problem
from tensors import floats, tensor

from paddle_moe_ops import compat
from paddle_moe_ops import functional as F

PROBLEM = Problem((3, 0, 2), hidden=64, width=32, dtype="float32")
# Ids are constant around almost every input. The rest have a gradient, or a test of their own.
NAMES = sorted(OPERATORS.keys() - {"route_ids", "rope", "rope_backward", "rope_in_place"})
NAMES.remove("compat_masked_moe")

pytestmark = pytest.mark.usefixtures("cpu")


def raises():
    """Paddle wraps whatever `backward` raises in an OSError."""
    return pytest.raises(OSError, match="paddle_moe_ops has no gradient for")


def wanting(array, dtype="float32"):
    leaf = tensor(array, dtype)
    leaf.stop_gradient = False
    return leaf


def backward(out):
    out.backward(tensor(np.ones(out.shape), str(out.dtype).removeprefix("paddle.")))


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("f")


@pytest.mark.parametrize("name", NAMES)
def test_each_float_input_of_each_operator(name):
    case = OPERATORS[name](PROBLEM)
    places = [place for place, array in enumerate(case.inputs) if array.dtype == np.float32]
    assert places
    for place in places:
        inputs = case.tensors()
        inputs[place].stop_gradient = False
        case.check(out := case.run(*inputs))
        with raises():
            backward(out)
        with paddle.no_grad():
            assert case.run(*inputs).stop_gradient
    assert case.run(*case.tensors()).stop_gradient


def test_the_gradient_of_one_input_alone():
    x, weight = wanting(normal(3, 32)), F.pack_weight(F.nvfp4_quantize(tensor(normal(32, 32))))
    with raises():
        paddle.grad((x + F.nvfp4_linear(x, weight)).sum(), x)


def test_a_strided_input():
    x, weight = wanting(normal(32, 3)), F.pack_weight(F.nvfp4_quantize(tensor(normal(32, 32))))
    with raises():
        backward(F.nvfp4_linear(x.transpose([1, 0]), weight))


def test_a_learned_router_or_bias():
    x, weight = tensor(normal(3, 32)), F.pack_weight(F.nvfp4_quantize(tensor(normal(32, 32))))
    ids, weights = F.moe_route(F.router_logits(x, wanting(normal(8, 32))), 2)
    assert ids.stop_gradient
    for out in (weights, F.nvfp4_linear(x, weight, wanting(normal(32)))):
        with raises():
            backward(out)


def test_a_loss_that_does_not_use_the_result_keeps_its_gradient():
    x = wanting(normal(3, 32))
    F.router_logits(x, tensor(normal(8, 32)))
    backward(2 * x)
    np.testing.assert_array_equal(floats(x.grad), 2)


@pytest.mark.skipif(paddle.__version__ < "3", reason="Paddle 2.6 has no kernel for the copy")
def test_weights_quantized_from_a_parameter_are_constants():
    q = F.nvfp4_quantize(paddle.nn.Linear(32, 32).weight)
    assert all(t.stop_gradient for t in (q.codes, q.scales, q.global_scale))
    pack = copy.deepcopy(F.pack_weight(copy.deepcopy(q)))
    assert F.nvfp4_linear(tensor(normal(3, 32)), pack).stop_gradient


def test_flashinfers_moe():
    case = OPERATORS["compat_masked_moe"](Problem((3, 0, 2)))
    x, counts = case.tensors()
    x.stop_gradient = False
    case.check(out := case.run(x, counts))
    with raises():
        backward(out)


def test_flashinfers_quantizer_and_gemm():
    counts, weight = tensor(np.array([2], "i")), F.nvfp4_quantize(tensor(normal(1, 16, 32)))
    rhs = [t.transpose([1, 2, 0]) for t in (weight.codes, F.swizzle_scales(weight.scales))]
    a, out = wanting(normal(1, 2, 32), "float16"), tensor(np.zeros((2, 16, 1)), "float16")
    kinds = {"ab_dtype": "float4_e2m1fn", "sf_dtype": "float8_e4m3fn", "c_dtype": "float16"}
    for _ in range(2):  # a buffer is used again
        lhs = compat.scaled_fp4_grouped_quantize(a, counts, tensor(np.ones(1, "f")))
        compat.grouped_gemm_nt_masked(lhs, rhs, out, counts, sf_vec_size=16, **kinds)
    with raises():
        backward(out)


@pytest.mark.parametrize("x_wants_one", [False, True])
@pytest.mark.parametrize("learned", ["parameter", "computed"])
def test_learned_rope_tables(learned, x_wants_one):
    x, angles = tensor(normal(1, 3, 2, 16)), paddle.create_parameter([1, 3, 1, 8], "float32")
    x.stop_gradient = not x_wants_one
    cos = angles if learned == "parameter" else angles.cos()
    with raises():
        backward(F.fused_partial_rope(x, cos, tensor(normal(1, 3, 1, 8))))


def test_a_learned_table_of_the_rope_in_place():
    x, cache = tensor(normal(3, 32)), wanting(normal(4, 16))
    F.fused_partial_rope_(x, tensor(np.arange(3)), cache, head_dim=16, key=x, key_num_heads=0)
    with raises():
        backward(x)


def test_the_rope_in_place_follows_our_projection_without_no_grad():
    x, weight = wanting(normal(3, 32)), F.pack_weight(F.nvfp4_quantize(tensor(normal(32, 32))))
    half_turns = tensor(np.tile(np.repeat([-1, 0], 8), (3, 1)), "float32")
    table = tensor(np.arange(3)), half_turns
    projected = F.nvfp4_linear(x, weight)
    q = 0.5 * projected + 0.5 * projected
    F.fused_partial_rope_(q, *table, head_dim=16)
    np.testing.assert_array_equal(floats(q), -floats(projected))
    with raises():
        backward(q)
    for true_gradient in (projected + x, x):
        with pytest.raises(ValueError, match="x needs a gradient"):
            F.fused_partial_rope_(true_gradient, *table, head_dim=16)
