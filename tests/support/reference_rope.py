"""RoPE in plain NumPy, sharing nothing with the package. Arrays are float32."""

import numpy as np
from tensors import rounded


def _products(a, b, c, d, dtype):
    """a * b + c * d, with three roundings."""
    return rounded(rounded(a * b, dtype) + rounded(c * d, dtype), dtype)


def forward(x, cos, sin, dtype):
    kept, pairs = np.split(x, [x.shape[-1] - cos.shape[-1]], -1)
    a, b = pairs[..., 0::2], pairs[..., 1::2]
    halves, turned = np.concatenate([a, b], -1), np.concatenate([-b, a], -1)
    return np.concatenate([kept, _products(halves, cos, turned, sin, dtype)], -1)


def backward(grad, cos, sin, dtype):
    first = grad.shape[-1] - cos.shape[-1]
    u, v = np.split(grad[..., first:], 2, -1)
    (cos_u, cos_v), (sin_u, sin_v) = np.split(cos, 2, -1), np.split(sin, 2, -1)
    result = grad.copy()
    result[..., first::2] = _products(u, cos_u, v, sin_v, dtype)
    result[..., first + 1 :: 2] = _products(v, cos_v, -u, sin_u, dtype)
    return result


def serving(
    x, positions, cache, dtype, *, head_dim, rotary_offset=0, order="neox", start=0, num_heads=None
):
    """`x` is `[T, width]`."""
    half = cache.shape[1] // 2
    pair = np.arange(half)
    halves, adjacent = (pair, half + pair), (2 * pair, 2 * pair + 1)
    source = halves if order == "neox" else adjacent
    target = adjacent if order == "interleaved" else halves
    count = (x.shape[1] - start) // head_dim if num_heads is None else num_heads
    heads = start + rotary_offset + head_dim * np.arange(count)[:, None]
    result = x.copy()
    for token, position in enumerate(positions):
        if 0 <= position < len(cache):
            cos, sin = cache[position, :half], cache[position, half:]
            a, b = (x[token, heads + channels] for channels in source)
            result[token, heads + target[0]] = a * cos - b * sin
            result[token, heads + target[1]] = b * cos + a * sin
    return rounded(result, dtype)


def random(rng, dtype, *shape):
    return rounded(rng.standard_normal(shape, np.float32), dtype)


def assert_same_bits(actual, expected):
    """The sign of a zero counts. Which NaN it is does not."""
    bits = (np.where(np.isnan(a), np.float32("nan"), a).view(np.uint32) for a in (actual, expected))
    assert actual.shape == expected.shape
    np.testing.assert_array_equal(*bits)
