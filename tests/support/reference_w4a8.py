"""W4A8's rounding in plain NumPy, and the operators under it."""

import ml_dtypes
import numpy as np
import paddle
from reference import Weight, activate, weighted_sum
from tensors import assert_close, floats, relative_error, rounded

PROMISE = 0.08  # from float32 maths on the decoded weights


def _on_gpu():
    return paddle.get_device() != "cpu"


def to_e4m3(x):
    return x.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn).astype(np.float64)


def round_weights(weight, index=()):
    """Code times block scale keeps four significant bits, whatever its exponent."""
    codes, scales, global_scale = (np.asarray(array[index]) for array in weight)
    fractions, exponents = np.frexp(Weight(codes, scales, np.ones((), "f")).decode())
    return np.ldexp(np.rint(fractions * 16) / 16, exponents) * global_scale.reshape(-1, 1)


def round_tokens(x):
    x = x.astype(np.float32)
    largest = np.abs(x).max(-1, keepdims=True)
    largest[largest == 0] = 1
    return to_e4m3(x * (np.float32(448) / largest)) * largest / 448


def round_channels(x):
    def together(block):
        largest = np.abs(block).max(-1, keepdims=True)
        scale = 2 ** np.ceil(np.log2(np.where(largest > 0, largest, 1) / 448))
        return to_e4m3(block / scale) * scale

    return np.hstack([together(x[:, i : i + 128]) for i in range(0, x.shape[1], 128)])


def linear(x, weight, index=()):
    return round_tokens(x) @ round_weights(weight, index).T


def expert(x, experts, index, factor=1, *, dtype, activation="silu", limit=7, **biases):
    """`factor` multiplies the input once it is rounded.

    `dtype` is the input's. Where the current device is a GPU, the activation passes through it.
    """

    def project(x, weight, bias):
        return x @ round_weights(weight, index).T + (biases[bias][index] if bias in biases else 0)

    (gate, up, down), x = experts, round_tokens(x) * factor
    up = project(x, up, "up_bias")
    pair = (up, 1) if gate is None else (project(x, gate, "gate_bias"), up)
    inner = activate(activation, *pair, limit)
    if _on_gpu():
        inner = rounded(inner, dtype).astype(np.float64)
    return project(round_channels(inner), down, "down_bias")


def moe(x, experts, ids, weights, weigh_inputs=False, **options):
    def run(rows, index, factor):
        return expert(rows, experts, index, factor, **options)

    return weighted_sum(run, x, experts, ids, weights, weigh_inputs)


def assert_same_product(out, expected, dtype, rows=..., on_gpu=None):
    """A GEMM has no code to flip, but FP8 tensor cores keep only about 14 bits of their sums."""
    tolerance = (on_gpu or {"bfloat16": 0.004, "float16": 0.003}[dtype]) if _on_gpu() else None
    assert_close(out, expected, dtype, rows, tolerance)


def assert_rounds_alike(out, expected, dtype, rows=...):
    """A last bit can flip an activation's code, which shows in its row. Few rows may have one.

    A GPU's coarser sums flip a few codes in most rows. That makes about 0.01 overall, but one flip
    can move a row by an eighth, and a large row the whole by 0.025.
    """
    actual = floats(out)[rows]
    assert actual.shape == expected.shape
    errors = np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    if _on_gpu():
        assert np.median(errors) < 0.02
        assert relative_error(actual, expected) < 0.03
        assert errors.max() < 0.15
        return
    assert np.median(errors) < {"float32": 2e-6, "float16": 0.001, "bfloat16": 0.004}[dtype]
    assert relative_error(actual, expected) < 0.005
    assert errors.max() < 0.04
