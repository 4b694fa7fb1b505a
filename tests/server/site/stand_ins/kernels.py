"""Paddle's kernels that its CPU build lacks, at all or for bfloat16."""

import sys

import numpy as np
import paddle
import paddle.nn.functional as F

from stand_ins.arrays import floats, rms_norm, tensor_of, view
from stand_ins.attention import flash_attn_unpadded
from stand_ins.deep_gemm import fp8_quant_blockwise


def is_half(value):
    return isinstance(value, paddle.Tensor) and value.dtype == paddle.bfloat16


def in_float32(function):
    """Computes in float32 and rounds once, as a GPU does."""

    def widened(*args, **kwargs):
        tensors = [a for a in args if isinstance(a, paddle.Tensor)]
        if not tensors or not all(map(is_half, tensors)):
            return function(*args, **kwargs)
        wide = [a.astype("float32") if is_half(a) else a for a in args]
        return function(*wide, **kwargs).astype("bfloat16")

    return widened


def fused_rms_norm(x, norm_weight, norm_bias, epsilon, begin_norm_axis, bias, residual, **_):
    assert norm_bias is None and bias is None
    total = floats(x) if residual is None else floats(x) + floats(residual)
    return tensor_of(rms_norm(total, norm_weight, epsilon), x.dtype), tensor_of(total, x.dtype)


def fused_bias_act(x, bias, act_method, **_):
    assert bias is None and act_method == "swiglu"
    gate, up = np.split(floats(x), 2, -1)
    return tensor_of(gate / (1 + np.exp(-gate)) * up, x.dtype)


def log_softmax(x, axis):
    """Paddle's own takes seconds for each row of a real vocabulary."""
    x = floats(x) - floats(x).max(axis, keepdims=True)
    return paddle.to_tensor(x - np.log(np.exp(x).sum(axis, keepdims=True)))


def top_p_sampling(x, top_p, topp_seed, **_):
    """Draws from the fewest most likely tokens that make up `top_p`. Idle rows may be NaN."""
    ids = []
    for p, limit, seed in zip(
        np.nan_to_num(floats(x)), view(top_p).flat, view(topp_seed).flat, strict=False
    ):
        order = np.argsort(-p, kind="stable")
        total = np.cumsum(p[order])
        draw = np.random.default_rng(seed).random() * min(limit, total[-1])
        ids.append([order[np.searchsorted(total, draw)]])
    return None, paddle.to_tensor(ids, "int64")


def unless_empty(assign):
    """On the CPU, assigning no rows to no rows raises."""
    return lambda self, index, value: (
        None if 0 in getattr(value, "shape", ()) else assign(self, index, value)
    )


def install():
    paddle.Tensor.__setitem__ = unless_empty(paddle.Tensor.__setitem__)
    for name in ("matmul", "add", "multiply", "abs"):
        setattr(paddle._C_ops, name, in_float32(getattr(paddle._C_ops, name)))
    for name in ("__add__", "__mul__"):
        setattr(paddle.Tensor, name, in_float32(getattr(paddle.Tensor, name)))
    for owner, name in ((paddle, "matmul"), (paddle, "bmm"), (F, "linear"), (F, "pad")):
        setattr(owner, name, in_float32(getattr(owner, name)))
    sys.modules["paddle.nn.functional.flash_attention"].flash_attn_unpadded = flash_attn_unpadded
    paddle.incubate.nn.functional.fused_rms_norm = fused_rms_norm
    paddle.incubate.nn.functional.fused_bias_act = fused_bias_act
    paddle.incubate.nn.functional.fp8_quant_blockwise = fp8_quant_blockwise
    F.log_softmax, paddle.tensor.top_p_sampling = log_softmax, top_p_sampling
