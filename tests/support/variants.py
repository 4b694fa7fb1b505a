"""Experts with each activation, kind of bias and precision, beside their reference."""

import numpy as np
import reference
from reference import random_experts, random_routing
from tensors import W4A4_TOLERANCE, assert_close, dirty_memory, pack, rounded, tensor

from paddle_moe_ops import functional as F

EXPERTS, HIDDEN, INTERMEDIATE = 6, 336, 208  # both end inside a k-tile and an n-tile
# Limits near 1 clamp many values. The GELUs differ by too little for 16 bits, except in their tail.
VARIANTS = {
    "silu": {},
    "gelu": {"activation": "gelu"},
    "gelu_tanh": {"activation": "gelu_tanh"},
    "clamped_swiglu": {"activation": "clamped_swiglu", "limit": 0.8},
    "swigluoai": {"activation": "swigluoai", "limit": 1.2, "biases": "gate up down"},
    "relu2": {"activation": "relu2", "gated": False},
    "gated relu2": {"activation": "relu2"},
    "ungated gelu": {"activation": "gelu", "gated": False, "biases": "up down"},
    "gate bias": {"biases": "gate"},
    "down bias": {"biases": "down", "per_row": True},
    "w4a4": {"input_scales": "same"},
    "w4a4 by expert": {"input_scales": "own", "per_row": True},
    "w4a4 swigluoai": {"input_scales": "own", "activation": "swigluoai", "biases": "gate up down"},
    "w4a4 relu2": {"input_scales": "same", "activation": "relu2", "gated": False},
}


class Layer:
    """Random experts, packed and for the reference."""

    def __init__(
        self,
        sizes=(EXPERTS, HIDDEN, INTERMEDIATE),
        num_shared=0,
        biases="",
        input_scales=None,
        gated=True,
        per_row=False,
        **options,
    ):
        self.rng = rng = np.random.default_rng(0)
        count, self.hidden, intermediate = sizes
        self.experts = random_experts(rng, *sizes, gated, per_row=per_row)
        for name in biases.split():
            width = self.hidden if name == "down" else intermediate
            options[f"{name}_bias"] = rng.standard_normal((count, width), "f") / 2
        if input_scales:
            # From saturating to a twentieth of the range.
            scales = np.exp(rng.uniform(np.log(1e-3), np.log(4e-2), (2, count))).astype("f")
            if input_scales == "same":
                scales[0] = scales[0, 0]
            options["up_input_scale"], options["down_input_scale"] = scales
        self.options = options
        self.packed = pack(self.experts, num_shared=num_shared, **options)
        self.precision = "w4a4" if input_scales else "w4a16"
        self.tolerance = W4A4_TOLERANCE if input_scales else None

    def input(self, dtype, *rows):
        return rounded(self.rng.standard_normal((*rows, self.hidden), "f"), dtype)

    def check_routed(self, tokens, dtype, weigh_inputs=False):
        x = self.input(dtype, tokens)
        ids, weights = random_routing(self.rng, tokens, self.packed.num_experts, 3)
        ids[0, 0], weights[0, 0], ids[-1, 1] = -1, np.nan, ids[-1, 2]
        arguments = tensor(x, dtype), self.packed, tensor(ids), tensor(weights)
        dirty_memory()
        out = F.fused_moe(*arguments, precision=self.precision, weigh_inputs=weigh_inputs)
        expected = reference.moe(x, self.experts, ids, weights, weigh_inputs, **self.options)
        assert_close(out, expected, dtype, tolerance=self.tolerance)

    def assert_masked(self, out, x, counts, dtype):
        def expert(rows, group):
            return reference.expert(rows, self.experts, group, **self.options)

        used = reference.mask(counts, x.shape[1])
        assert_close(out, reference.masked(expert, x, counts), dtype, used, self.tolerance)

    def check_masked(self, counts, capacity, dtype):
        x = self.input(dtype, len(counts), capacity)
        x[~reference.mask(counts, capacity)] = np.nan
        arguments = tensor(x, dtype), self.packed, tensor(np.asarray(counts))
        dirty_memory()
        self.assert_masked(
            F.fused_moe_masked(*arguments, precision=self.precision), x, counts, dtype
        )
