"""`fused_partial_rope_`, the form for serving."""

import numpy as np
import paddle
import pytest
import reference_rope as reference
from reference_rope import assert_same_bits, random
from tensors import TOLERANCE, captured, floats, overwrite, relative_error, rounded, tensor

from paddle_moe_ops import functional as F

ORDERS = ["neox", "interleaved", "interleaved_to_halves"]
# Those of x and of the table
TYPES = [
    ("bfloat16", "bfloat16"),
    ("bfloat16", "float32"),
    ("float16", "float16"),
    ("float16", "float32"),
    ("float32", "float32"),
]
# A row's width, P, and where the heads are
LAYOUTS = {
    "deepseek": (16 * 192, 64, {"head_dim": 192, "rotary_offset": 128}),
    "q and k of a fused projection": (9 * 128, 64, {"head_dim": 128, "num_heads": 7}),
    "k alone": (9 * 128, 128, {"head_dim": 128, "start": 5 * 128, "num_heads": 2}),
    "heads across warps": (6 * 96, 96, {"head_dim": 96}),
    "odd sizes": (5 + 5 * 75, 50, {"head_dim": 75, "start": 5, "rotary_offset": 3}),
    "one pair": (6, 2, {"head_dim": 2}),
    "widest": (5 * 1024, 1024, {"head_dim": 1024}),
    "widest, unaligned": (5 * 1025, 1024, {"head_dim": 1025, "rotary_offset": 1}),
}
POSITIONS = 50


def problem(tokens, width, rotary, dtype="bfloat16", table_dtype="float32", seed=0):
    rng = np.random.default_rng(seed)
    x, cache = random(rng, dtype, tokens, width), random(rng, table_dtype, POSITIONS, rotary)
    return x, rng.integers(0, POSITIONS, tokens), cache


def rotated(x, positions, cache, dtype="bfloat16", table_dtype="float32", **options):
    x = tensor(x, dtype)
    F.fused_partial_rope_(x, tensor(positions), tensor(cache, table_dtype), **options)
    return floats(x)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_bit_for_bit(device, order, layout):
    width, rotary, options = LAYOUTS[layout]
    for dtype, table_dtype in TYPES:
        arrays = problem(37, width, rotary, dtype, table_dtype)
        out = rotated(*arrays, dtype, table_dtype, order=order, **options)
        assert_same_bits(out, reference.serving(*arrays, dtype, order=order, **options))


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_a_pair_turns_like_a_complex_number(device, dtype):
    x, positions, _ = problem(20, 4 * 64, 64, dtype)
    angles = np.outer(np.arange(POSITIONS), 1e4 ** -(np.arange(32) / 32))
    cache = np.hstack([np.cos(angles), np.sin(angles)])
    out = rotated(x, positions, cache, dtype, head_dim=64, order="interleaved")
    expected = x.view(np.complex64) * np.tile(np.exp(1j * angles[positions]), 4)
    assert relative_error(out.view(np.complex64), expected) < TOLERANCE[dtype]


def test_interleaved_to_halves_is_paddles_order(device):
    x, positions, cache = problem(9, 3 * 24, 16, "float32")
    cos, sin = (np.tile(half, 2)[None, :, None] for half in np.split(cache[positions], 2, -1))
    expected = reference.forward(x.reshape(1, 9, 3, 24), cos, sin, "float32")
    options = {"head_dim": 24, "rotary_offset": 8, "order": "interleaved_to_halves"}
    assert_same_bits(rotated(x, positions, cache, "float32", **options), expected.reshape(9, -1))


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("width", "layout"),
    [
        (2 * 192, {}),
        (512 + 64, {"start": 512, "head_dim": 64, "rotary_offset": 0}),  # DeepSeek-V3's latent
        (7 * 192, {"start": 3, "num_heads": 5}),  # only the key is unaligned
        (192, {"num_heads": 0}),
    ],
)
def test_a_key_in_the_same_call(device, order, width, layout):
    x, positions, cache = problem(21, 6 * 192, 64)
    key = problem(21, width, 64, seed=1)[0]
    options = {"head_dim": 192, "rotary_offset": 128, "order": order}
    of_key = {"key": tensor(key, "bfloat16"), **{f"key_{k}": v for k, v in layout.items()}}
    out = rotated(x, positions, cache, **options, **of_key)
    assert_same_bits(out, reference.serving(x, positions, cache, "bfloat16", **options))
    expected = reference.serving(key, positions, cache, "bfloat16", **options | layout)
    assert_same_bits(floats(of_key["key"]), expected)


@pytest.mark.parametrize("query_heads", [3, 0])
def test_the_key_may_be_other_columns_of_x(device, query_heads):
    """Qwen3-Next's layout, where a gate follows each head of the query."""
    x, positions, cache = problem(5, 3 * 128 + 4 * 64, 16)
    qkv, query = tensor(x, "bfloat16"), {"head_dim": 128, "num_heads": query_heads}
    key = {"key": qkv, "key_start": 384, "key_head_dim": 64, "key_num_heads": 2}
    F.fused_partial_rope_(qkv, tensor(positions), tensor(cache), **query, **key)
    for layout in (query, {"start": 384, "head_dim": 64, "num_heads": 2}):
        x = reference.serving(x, positions, cache, "bfloat16", **layout)
    assert_same_bits(floats(qkv), x)


@pytest.mark.parametrize(
    ("token_axes", "row_axes"), [((6,), (4, 32)), ((2, 3), (128,)), ((2, 3), (4, 32))]
)
def test_more_axes(device, token_axes, row_axes):
    x, positions, cache = problem(6, 128, 16)
    out = rotated(
        x.reshape(token_axes + row_axes), positions.reshape(token_axes), cache, head_dim=32
    )
    expected = reference.serving(x, positions, cache, "bfloat16", head_dim=32)
    assert_same_bits(out.reshape(x.shape), expected)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("index_type", [np.int32, np.int64])
def test_a_position_outside_the_table_leaves_its_token_alone(device, order, index_type):
    x, _, cache = problem(10, 5 * 64, 64)
    limits = np.iinfo(index_type)
    wraps_to_one = 2**32 + 1 if index_type is np.int64 else -2
    outside = [-1, POSITIONS, limits.min, limits.max, wraps_to_one]
    positions = np.ravel([outside, [0, POSITIONS - 1, 1, 7, 7]], "F").astype(index_type)
    x[2] = np.nan
    out = rotated(x, positions, cache, head_dim=64, order=order)
    assert_same_bits(out[::2], x[::2])
    assert_same_bits(
        out, reference.serving(x, positions, cache, "bfloat16", head_dim=64, order=order)
    )


def test_nothing_to_do(device):
    x, positions, cache = problem(3, 64, 16)
    for key in (None, tensor(x[:0], "bfloat16")):
        assert rotated(x[:0], positions[:0], cache, head_dim=32, key=key).shape == (0, 64)
    assert_same_bits(rotated(x, positions, cache, head_dim=32, num_heads=0), x)
    assert_same_bits(rotated(x, positions, cache[:0], head_dim=32), x)


@pytest.mark.parametrize("shape", [(3, 0), (3, 0, 32)], ids=str)
@pytest.mark.parametrize("name", ["x", "key"])
def test_one_of_the_two_has_no_heads(device, name, shape):
    """As on a rank that holds no head of its kind."""
    x, positions, cache = problem(3, 64, 16)
    full, empty = tensor(x, "bfloat16"), tensor(np.zeros(shape), "bfloat16")
    tensors = {"x": full, "key": full, name: empty}
    F.fused_partial_rope_(
        position_ids=tensor(positions), cos_sin_cache=tensor(cache), head_dim=32, **tensors
    )
    assert_same_bits(floats(full), reference.serving(x, positions, cache, "bfloat16", head_dim=32))


def test_the_most_tokens(device):
    x, positions, cache = problem(131072, 8, 8)
    a, b, cos, sin = *np.split(x, 2, -1), *np.split(cache[positions], 2, -1)
    expected = rounded(np.hstack([a * cos - b * sin, b * cos + a * sin]), "bfloat16")
    assert_same_bits(rotated(x, positions, cache, head_dim=8), expected)


@pytest.fixture
def views(device):
    if device.startswith("gpu") and paddle.__version__ < "3":
        pytest.skip("Paddle 2.6 has no Hopper kernel with which to make a view")


@pytest.mark.parametrize("name", ["x", "key"])
def test_a_strided_view_is_refused(views, name):
    """Paddle would hand the operator a copy, and the result would be lost."""
    x, positions, cache = problem(4, 96, 16)
    parent, dense = tensor(x, "float32"), tensor(x[:, :64], "float32")
    tensors = {"x": dense, "key": dense, name: parent[:, 32:]}
    if tensors[name].is_contiguous():
        pytest.skip("a slice is a copy on this device")
    with pytest.raises(ValueError, match=f"{name} must be contiguous, but is a strided view"):
        F.fused_partial_rope_(
            position_ids=tensor(positions), cos_sin_cache=tensor(cache), head_dim=32, **tensors
        )
    assert_same_bits(floats(parent), x)
    assert_same_bits(floats(dense), x[:, :64])


@pytest.mark.parametrize("width", [64, 65], ids=["aligned", "unaligned"])
def test_a_view_of_whole_rows_writes_through(views, width):
    x, positions, cache = problem(6, width, 16, "float32")
    parent, options = tensor(x), {"head_dim": 32, "num_heads": 2}
    rows = parent[1:5]
    if not rows._is_shared_buffer_with(parent):
        pytest.skip("a slice is a copy on this device")
    F.fused_partial_rope_(rows, tensor(positions[1:5]), tensor(cache), **options)
    x[1:5] = reference.serving(x[1:5], positions[1:5], cache, "float32", **options)
    assert_same_bits(floats(parent), x)


@pytest.mark.parametrize("with_key", [False, True])
def test_strided_positions_and_table(views, with_key):
    """These take the way through Paddle's registry."""
    x, positions, cache = problem(6, 64, 16, "float32")
    query, key = tensor(x), tensor(x)
    strided = tensor(np.repeat(positions, 2))[::2], tensor(np.hstack([cache, -cache]))[:, :16]
    F.fused_partial_rope_(query, *strided, head_dim=32, key=key if with_key else None)
    expected = reference.serving(x, positions, cache, "float32", head_dim=32)
    assert_same_bits(floats(query), expected)
    assert_same_bits(floats(key), expected if with_key else x)


def test_autograd_is_not_misled(cpu):
    x, positions, cache = map(tensor, problem(3, 32, 16, "float32"))
    weight = paddle.to_tensor(np.ones((3, 32), "f"), stop_gradient=False)
    product = weight * x
    with pytest.raises(ValueError, match="x needs a gradient"):
        F.fused_partial_rope_(product, positions, cache, head_dim=32)
    with paddle.no_grad():
        F.fused_partial_rope_(weight, positions, cache, head_dim=32)
    F.fused_partial_rope_(x, positions, cache, head_dim=32)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_replay_with_new_positions(gpu):
    x, positions, cache = problem(40, 6 * 192, 64)
    query, key = tensor(x, "bfloat16"), tensor(x, "bfloat16")
    inputs = query, tensor(positions), tensor(cache)
    options = {"head_dim": 192, "rotary_offset": 128, "order": "interleaved_to_halves"}
    with captured(lambda: F.fused_partial_rope_(*inputs, key=key, **options)) as replay:
        for shift in (0, 20):  # the second puts some outside the table
            overwrite(inputs[1], tensor(positions - shift))
            replay()
            x = reference.serving(x, positions - shift, cache, "bfloat16", **options)
            assert_same_bits(floats(query), x)
            assert_same_bits(floats(key), x)


def ones(*shape, dtype="float32"):
    return tensor(np.ones(shape, dtype))


def rope(x=None, position_ids=None, cos_sin_cache=None, head_dim=16, **options):
    defaults = ones(3, 64), ones(3, dtype="int32"), ones(5, 8)
    given = zip((x, position_ids, cos_sin_cache), defaults, strict=True)
    F.fused_partial_rope_(*(d if t is None else t for t, d in given), head_dim=head_dim, **options)


VALUE_ERRORS = {
    r"x must have a row for each of position_ids \[3\], but has shape \[4, 64\]": lambda: rope(
        ones(4, 64)
    ),
    r"key must have a row for each .* but has shape \[3\]": lambda: rope(key=ones(3)),
    r"cos_sin_cache must have shape \[positions, P\], but has \[8\]": lambda: rope(
        cos_sin_cache=ones(8)
    ),
    "must be even .* but is 7": lambda: rope(cos_sin_cache=ones(5, 7)),
    r"at most 1024 \(the limit\), but is 1026": lambda: rope(cos_sin_cache=ones(1, 1026)),
    "must be at most head_dim = 4, but is 8": lambda: rope(head_dim=4),
    "head_dim must be 1 to .* but is 0": lambda: rope(head_dim=0),
    "rotary_offset must be 0 to 8 .* but is 9": lambda: rope(rotary_offset=9),
    "rotary_offset must be 0 to 8 .* but is -1": lambda: rope(rotary_offset=-1),
    "start must be 0 to 64, the width of x, but is -16": lambda: rope(start=-16),
    "key_start must be 0 to 16, the width of key, but is 32": lambda: rope(
        key=ones(3, 16), key_start=32
    ),
    "x has 60 columns from start on, .* give num_heads": lambda: rope(start=4),
    "num_heads must be 0 to 3, .* but is 4": lambda: rope(start=4, num_heads=4),
    "num_heads must not be negative, but is -1": lambda: rope(num_heads=-1),
    "order must be 'neox', .* but is 'gptj'": lambda: rope(order="gptj"),
    r"key must have a row for each .* has shape \[4, 0\]": lambda: rope(key=ones(4, 0)),
    "key_num_heads must be 0, .* but is 1": lambda: rope(key=ones(3, 0), key_num_heads=1),
    "key_start must be 0, .* but is -1": lambda: rope(key=ones(3, 0), key_start=-1),
    "key is None": lambda: rope(key_start=16),
    "key must not overlap": lambda: rope(x := ones(3, 64), num_heads=3, key=x, key_start=32),
}
TYPE_ERRORS = {
    "x must be bfloat16 or float16 or float32, but is int32": lambda: rope(ones(3, 64, dtype="i")),
    "key must be float32, but is float16": lambda: rope(key=ones(3, 16, dtype="e")),
    "key must be float32, but is float64": lambda: rope(key=ones(3, 0, dtype="d")),
    "position_ids must be int32 or int64, but is float32": lambda: rope(position_ids=ones(3)),
    "cos_sin_cache must be float32 or .* but is float16": lambda: rope(
        cos_sin_cache=ones(5, 8, dtype="e")
    ),
    "or have the dtype of x, float16, but is float64": lambda: rope(
        ones(3, 64, dtype="e"), cos_sin_cache=ones(5, 8, dtype="d")
    ),
    r"x must be a paddle\.Tensor, but is ndarray": lambda: rope(np.ones((3, 64))),
    "head_dim must be an integer, but is float": lambda: rope(head_dim=16.0),
    "order must be of type str, but is bool": lambda: rope(order=True),
}


@pytest.mark.parametrize("message", VALUE_ERRORS | TYPE_ERRORS)
def test_wrong_arguments(device, message):
    with pytest.raises(ValueError if message in VALUE_ERRORS else TypeError, match=message):
        (VALUE_ERRORS | TYPE_ERRORS)[message]()


@pytest.mark.parametrize("name", ["key", "position_ids", "cos_sin_cache"])
def test_wrong_place(gpu, name):
    tensors = {"key": ones(3, 16), "position_ids": ones(3, dtype="i"), "cos_sin_cache": ones(5, 8)}
    with pytest.raises(ValueError, match=rf"{name} must be on .* but is on Place\(cpu\)"):
        rope(**{name: tensors[name].cpu()})
