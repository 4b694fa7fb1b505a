"""`fused_partial_rope`, the drop-in for Paddle's operator."""

import numpy as np
import paddle
import pytest
import reference_rope as reference
from reference_rope import assert_same_bits, random
from tensors import captured, floats, overwrite, rounded, tensor

from paddle_moe_ops import functional as F

TYPES = ["bfloat16", "float16", "float32"]
# B, S, H, D and P
PADDLES_SHAPES = [
    (1, 8, 1, 128, 128),
    (1, 8, 16, 75, 50),
    (4, 1, 16, 200, 100),
    (2, 4, 8, 192, 64),
    (1, 2, 16, 1024, 384),
]
OTHER_SHAPES = [
    (3, 37, 7, 192, 64),  # a part-filled group of heads, and a part-filled last block
    (2, 300, 1, 64, 64),  # DeepSeek-V3's key
    (2, 3, 5, 3, 2),  # one channel to copy, and one pair
    (2, 3, 2, 16, 0),  # nothing to rotate
    (1, 2, 5, 1025, 1024),  # the widest rotary part, unaligned: a head spans two blocks
    (1, 2, 2, 9216, 1024),  # the same, aligned
]


def problem(dtype, b, s, h, d, p):
    """x, the gradient of the result, cos and sin. The halves of a table differ."""
    rng = np.random.default_rng(0)
    return [random(rng, dtype, *shape) for shape in 2 * [(b, s, h, d)] + 2 * [(1, s, 1, p)]]


def both_passes(x, grad, cos, sin, rope=F.fused_partial_rope):
    x.stop_gradient = False
    out = rope(x, cos, sin)
    out.backward(grad)
    assert out.dtype == x.grad.dtype == x.dtype
    return floats(out), floats(x.grad)


def check(dtype, x, grad, cos, sin):
    out, x_grad = both_passes(*(tensor(array, dtype) for array in (x, grad, cos, sin)))
    assert_same_bits(out, reference.forward(x, cos, sin, dtype))
    assert_same_bits(x_grad, reference.backward(grad, cos, sin, dtype))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("shape", PADDLES_SHAPES + OTHER_SHAPES, ids=str)
def test_bit_for_bit(device, dtype, shape):
    check(dtype, *problem(dtype, *shape))


@pytest.mark.parametrize("shape", PADDLES_SHAPES, ids=str)
def test_matches_paddles_unfused_operators_and_their_autograd(cpu, shape):
    def unfused(x, cos, sin):
        first = x.shape[-1] - cos.shape[-1]
        a, b = x[..., first::2], x[..., first + 1 :: 2]
        rotary = paddle.concat([a, b], -1) * cos + paddle.concat([-b, a], -1) * sin
        return paddle.concat([x[..., :first], rotary], -1) if first else rotary

    arrays = problem("float32", *shape)
    expected = both_passes(*map(tensor, arrays), rope=unfused)
    np.testing.assert_array_equal(both_passes(*map(tensor, arrays)), expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", TYPES)
def test_zeros_subnormals_overflow_and_nan(device, dtype):
    rng = np.random.default_rng(0)
    tiny, huge = (2.0**-22, 6e4) if dtype == "float16" else (2.0**-130, 3e38)
    values = [0, tiny, 3 * tiny, tiny**0.5, 0.3, 1, 1.7, huge, np.inf, np.nan]
    shapes = [array.shape for array in problem(dtype, 1, 64, 4, 72, 64)]
    check(dtype, *(rounded(rng.choice(values, s) * rng.choice([-1, 1], s), dtype) for s in shapes))


@pytest.mark.parametrize("shape", [(0, 32, 64, 128, 64), (32, 0, 64, 128, 64)], ids=str)
def test_no_tokens(device, shape):
    x, grad, cos, sin = (tensor(array, "bfloat16") for array in problem("bfloat16", *shape))
    x.stop_gradient = False
    out = F.fused_partial_rope(x, cos, sin)
    assert (out.shape, out.dtype) == (x.shape, paddle.bfloat16)
    if paddle.__version__ >= "3":  # the autograd of 2.6 takes an empty gradient for none
        out.backward(grad)
        assert (x.grad.shape, x.grad.dtype) == (x.shape, paddle.bfloat16)


def test_the_tables_get_no_gradient(device):
    arrays = problem("float32", 1, 3, 2, 16, 8)
    x, grad, cos, sin = map(tensor, arrays)
    cos.stop_gradient = sin.stop_gradient = False
    assert_same_bits(both_passes(x, grad, cos, sin)[1], reference.backward(*arrays[1:], "float32"))
    assert cos.grad is None
    assert sin.grad is None


def test_replay_with_new_inputs(gpu):
    x, _, cos, sin = problem("bfloat16", 2, 33, 16, 192, 64)
    inputs = [tensor(np.zeros_like(array), "bfloat16") for array in (x, cos, sin)]
    with captured(lambda: F.fused_partial_rope(*inputs)) as replay:
        for arrays in ((x, cos, sin), (-x, sin, cos)):
            for target, array in zip(inputs, arrays, strict=True):
                overwrite(target, tensor(array, "bfloat16"))
            assert_same_bits(floats(replay()), reference.forward(*arrays, "bfloat16"))


def ones(*shape, dtype="float32"):
    return tensor(np.ones(shape, dtype))


@pytest.mark.parametrize(
    ("message", "x", "cos", "sin"),
    [
        (r"x must have shape \[B, S, H, D\], but has \[3, 2, 8\]", (3, 2, 8), (1, 3, 1, 4), None),
        (r"cos must have shape \[1, S, 1, P\], but has \[3, 4\]", None, (3, 4), None),
        (r"cos must have shape \[1, 3, 1, 4\], but has \[1, 5, 1, 4\]", None, (1, 5, 1, 4), None),
        (r"cos must have shape \[1, 3, 1, 4\], but has \[2, 3, 1, 4\]", None, (2, 3, 1, 4), None),
        (
            r"sin must have shape \[1, 3, 1, 4\], but has \[1, 3, 1, 2\]",
            None,
            (1, 3, 1, 4),
            (1, 3, 1, 2),
        ),
        ("must be even .* but is 5", None, (1, 3, 1, 5), None),
        ("must be at most D = 8, but is 10", None, (1, 3, 1, 10), None),
        (r"at most 1024 \(the limit\), but is 1026", (1, 1, 1, 2048), (1, 1, 1, 1026), None),
        ("D is 1048577, past the limit", (1, 1, 1, 2**20 + 1), (1, 1, 1, 2), None),
    ],
)
def test_wrong_shapes(device, message, x, cos, sin):
    with pytest.raises(ValueError, match=message):
        F.fused_partial_rope(ones(*x or (2, 3, 2, 8)), ones(*cos), ones(*sin or cos))


def test_wrong_types(device):
    x, table = ones(2, 3, 2, 8), ones(1, 3, 1, 4)
    with pytest.raises(TypeError, match="x must be bfloat16 or float16 or float32, but is float64"):
        F.fused_partial_rope(ones(2, 3, 2, 8, dtype="float64"), table, table)
    with pytest.raises(TypeError, match="sin must be float32, but is float16"):
        F.fused_partial_rope(x, table, ones(1, 3, 1, 4, dtype="float16"))
    with pytest.raises(TypeError, match=r"cos must be a paddle\.Tensor, but is NoneType"):
        F.fused_partial_rope(x, None, table)
