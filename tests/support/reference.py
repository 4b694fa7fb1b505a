"""The operators in plain NumPy, sharing nothing with the package, and random inputs for them."""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


class Weight(NamedTuple):
    codes: np.ndarray
    scales: np.ndarray
    global_scale: np.ndarray

    def decode(self, index=()):
        codes, scales, global_scale = (array[index] for array in self)
        values = E2M1[np.stack([codes & 15, codes >> 4], -1)].reshape(*scales.shape, 16)
        scales = scales.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
        global_scale = np.expand_dims(global_scale, tuple(range(global_scale.ndim, scales.ndim)))
        return (values * (scales * global_scale)[..., None]).reshape(*codes.shape[:-1], -1)


class Plain(NamedTuple):
    """Floats, where the reference takes NVFP4."""

    codes: np.ndarray

    def decode(self, index):
        return self.codes[index]


def random_weight(rng, *shape, per_row=False):
    """With a gain near 1."""
    *rows, k = shape
    gain = rng.uniform(0.5, 1.5, rows if per_row else rows[:-1]) / (600 * k**0.5)
    return Weight(
        rng.integers(0, 256, (*rows, k // 2), np.uint8),
        rng.integers(0x68, 0x7F, (*rows, k // 16), np.uint8),
        np.asarray(gain, np.float32),
    )


def random_experts(rng, experts, hidden, intermediate, gated=True, **options):
    gate, up = (random_weight(rng, experts, intermediate, hidden, **options) for _ in "gu")
    return gate if gated else None, up, random_weight(rng, experts, hidden, intermediate, **options)


def random_routing(rng, tokens, experts, top_k):
    ids = rng.random((tokens, experts), np.float32).argpartition(top_k - 1)[:, :top_k]
    return ids.astype(np.int32), rng.uniform(0.1, 1, ids.shape).astype(np.float32)


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(0.5 * x.astype(np.float64))


def activate(name, gate, up, limit=7):
    if name in ("clamped_swiglu", "swigluoai"):
        gate, up = np.minimum(gate, limit), np.clip(up, -limit, limit)
    if name == "swigluoai":
        return gate * sigmoid(1.702 * gate) * (up + 1)
    if name == "gelu":
        return gate * (1 + np.vectorize(math.erf)(gate / 2**0.5)) / 2 * up
    if name == "gelu_tanh":
        return gate * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3))) / 2 * up
    if name == "relu2":
        return np.maximum(gate, 0) ** 2 * up
    assert name in ("silu", "clamped_swiglu")
    return gate * sigmoid(gate) * up


def quantize_activations(x, inverse_scale):
    """Codes and block scales of `[..., K]`, in float32 as serving code has them."""
    blocks = x.astype(np.float32).reshape(*x.shape[:-1], x.shape[-1] // 16, 16)
    inverse_scale = np.float32(inverse_scale)
    ideal = inverse_scale * (np.abs(blocks).max(-1) / np.float32(6))
    scales = np.minimum(ideal, 448).astype(ml_dtypes.float8_e4m3fn)
    steps = scales.astype(np.float32)[..., None]
    scaled = blocks * (inverse_scale / np.where(steps > 0, steps, np.float32(np.inf)))
    codes = (scaled + 0).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn).view(np.uint8).reshape(x.shape)
    return codes[..., ::2] | codes[..., 1::2] << 4, scales.view(np.uint8)


def round_activations(x, input_scale):
    input_scale = np.float32(input_scale)
    return Weight(*quantize_activations(x, 1 / input_scale), np.asarray(input_scale)).decode()


def swizzle(scales):
    *stack, rows, columns = scales.shape
    padded = np.pad(scales, [(0, 0)] * len(stack) + [(0, -rows % 128), (0, -columns % 4)])
    tiles = padded.reshape(padded.size // padded.shape[-1] // 128, 4, 32, padded.shape[-1] // 4, 4)
    return tiles.transpose(0, 3, 2, 1, 4).reshape(padded.shape)


def expert(x, experts, index, activation="silu", limit=7, **arrays):
    """`arrays` are the biases and input scales, named as `pack_experts` names them."""

    def project(x, weight, bias, input_scale):
        if input_scale in arrays:
            x = round_activations(x, arrays[input_scale][index])
        return x @ weight.decode(index).T + (arrays[bias][index] if bias in arrays else 0)

    gate, up, down = experts
    linear = project(x, up, "up_bias", "up_input_scale")
    pair = (
        (linear, 1) if gate is None else (project(x, gate, "gate_bias", "up_input_scale"), linear)
    )
    return project(activate(activation, *pair, limit), down, "down_bias", "down_input_scale")


def expert_in_steps(gate_up, down, input_scales, x, index):
    """FlashInfer's steps, which round to bfloat16 twice on the way."""

    def project(x, weight, scales):
        return round_activations(x, scales[index]) @ weight.decode(index).T

    def to_bfloat16(x):
        return x.astype(np.float32).astype(ml_dtypes.bfloat16).astype(np.float32)

    gate, up = np.split(to_bfloat16(project(x, gate_up, input_scales[0])), 2, -1)
    return project(to_bfloat16(activate("silu", gate, up)), down, input_scales[1])


def weighted_sum(function, x, experts, ids, weights, weigh_inputs):
    """Of `function(rows, index, factor)` over the routes. `factor` is for the expert's input."""
    out = np.zeros(x.shape)
    for index in np.unique(ids[(ids >= 0) & (ids < len(experts[1].codes))]):
        rows, columns = np.nonzero(ids == index)
        weight = weights[rows, columns, None]
        before, after = (weight, 1) if weigh_inputs else (1, weight)
        np.add.at(out, rows, after * function(x[rows], index, before))
    return out


def moe(x, experts, ids, weights, weigh_inputs=False, **options):
    def run(rows, index, factor):
        return expert(factor * rows, experts, index, **options)

    return weighted_sum(run, x, experts, ids, weights, weigh_inputs)


def masked(function, x, counts):
    """`function(rows, group)` of the rows under the mask, end to end."""
    counts = np.clip(counts, 0, x.shape[1])
    return np.vstack([function(x[g, :count], g) for g, count in enumerate(counts) if count])


def mask(counts, capacity):
    return np.arange(capacity) < np.asarray(counts)[:, None]


def scores_of(logits, scoring):
    if scoring == "softmax":
        exponentials = np.exp(logits.astype(np.float64))
        return exponentials / exponentials.sum(-1, keepdims=True)
    if scoring == "sqrtsoftplus":
        return np.logaddexp(0, logits.astype(np.float64)) ** 0.5
    return sigmoid(logits)


def route(logits, top_k, scoring, bias, n_group, topk_group):
    """Ids, best first, and their scores."""
    scores = scores_of(logits, scoring)
    groups = (scores + bias).reshape(len(logits), n_group, -1)
    ranking = np.argsort(-np.sort(groups)[..., -2:].sum(-1), kind="stable")
    np.put_along_axis(groups, ranking[:, topk_group:, None], -np.inf, axis=1)
    ids = np.argsort(-groups.reshape(logits.shape), kind="stable")[:, :top_k]
    return ids, np.take_along_axis(scores, ids, -1)
