"""The operators in plain NumPy, sharing nothing with the package, and random inputs for them."""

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


def moe(x, experts, ids, weights):
    gate, up, down = experts
    out = np.zeros(x.shape)
    for expert in np.unique(ids[(ids >= 0) & (ids < len(up.codes))]):
        rows, columns = np.nonzero(ids == expert)
        linear = x[rows] @ up.decode(expert).T
        first = linear if gate is None else x[rows] @ gate.decode(expert).T
        hidden = first * sigmoid(first) * (1 if gate is None else linear)
        np.add.at(out, rows, weights[rows, columns, None] * (hidden @ down.decode(expert).T))
    return out


def route(logits, top_k, scoring, bias, n_group, topk_group):
    """Ids, best first, and their scores."""
    exponentials = np.exp(logits.astype(np.float64))
    if scoring == "softmax":
        scores = exponentials / exponentials.sum(-1, keepdims=True)
    else:
        scores = sigmoid(logits)
    groups = (scores + bias).reshape(len(logits), n_group, -1)
    ranking = np.argsort(-np.sort(groups)[..., -2:].sum(-1), kind="stable")
    np.put_along_axis(groups, ranking[:, topk_group:, None], -np.inf, axis=1)
    ids = np.argsort(-groups.reshape(logits.shape), kind="stable")[:, :top_k]
    return ids, np.take_along_axis(scores, ids, -1)
