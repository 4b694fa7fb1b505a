"""Random MoE blocks, each as a layer and in NumPy."""

import numpy as np
import reference
from reference import Plain
from tensors import W4A4_TOLERANCE, assert_close, rounded, tensor

from paddle_moe_ops.nn import NVFP4MoE

_ROLES = ("gate", "up", "down")
FLOAT_SHARED = {"num_shared_experts": 2, "unquantized": ("shared_experts",)}
GROUPED = {"scoring": "sigmoid", "correction_bias": True, "n_group": 8, "topk_group": 3}

# On a GPU, a few tokens of these take one launch. Its instances end at 128, 256 and 512 experts.
ONE_LAUNCH = {
    "plain": {"experts": 128, "top_k": 8},
    "odd sizes": {"experts": 37, "hidden": 2064, "router_bias": True, "renormalize": False},
    "groups": {"experts": 256, **GROUPED, "num_shared_experts": 1, "routed_scaling_factor": 2.5},
    "packed shared, gate": {"experts": 128, "num_shared_experts": 2, "shared_gate": True},
    "float shared": {"experts": 132, "scoring": "sqrtsoftplus", **FLOAT_SHARED},
    "float shared, gate": {"experts": 512, **FLOAT_SHARED, "shared_gate": True},
}
# Each of these has something that the one launch lacks.
CHAINED = {
    "many experts": {"experts": 520, **GROUPED, **FLOAT_SHARED, "shared_gate": True},
    "float32 router": {"router_type": "float32", "num_shared_experts": 1, "shared_gate": True},
    "float32 shared": {"shared_type": "float32", **FLOAT_SHARED, "shared_gate": True},
    "biases": {"activation": "swigluoai", "expert_biases": True, "router_bias": True},
    "ungated": {"activation": "relu2", "gated": False, **FLOAT_SHARED},
    "weighed inputs": {"scoring": "sigmoid", "weigh_inputs": True, "num_shared_experts": 1},
    "w4a4": {"precision": "w4a4", **FLOAT_SHARED, "shared_gate": True},
    "invariant": {"batch_invariant": True, **FLOAT_SHARED},
}
BLOCKS = ONE_LAUNCH | CHAINED


class Block:
    """`options` are the layer's. Its float weights have the type of its tokens, unless told."""

    def __init__(
        self, dtype, experts=24, top_k=6, hidden=272, router_type=None, shared_type=None, **options
    ):
        self.dtype, self.rng = dtype, np.random.default_rng(0)
        self.layer = NVFP4MoE(hidden, 48, experts, top_k, **options)
        self.config, self.state = self.layer.config, {}
        self._draw_routers(router_type or dtype)
        self._draw_experts()
        self.mlp = self._draw_mlp(shared_type or dtype) if self.config.unquantized else None
        assert self.layer.set_state_dict(self.state) == ([], [])

    def tokens(self, count):
        """Only such as are far from a tie, which rounding could settle either way."""
        x = self.rng.standard_normal((2 * count + 16, self.config.hidden_size), "f")
        x = rounded(x, self.dtype)
        x = x[self._margins(x) > 2e-4][:count]
        assert len(x) == count
        return x

    def expected(self, x, moe=reference.moe):
        c, (ids, weights) = self.config, self._route(x, self.config.top_k)
        if c.renormalize:
            weights = weights / weights.sum(1, keepdims=True)
        weights = weights * c.routed_scaling_factor
        gate = reference.sigmoid(x @ self.gate.T) if c.shared_gate else np.ones((len(x), 1))
        for shared in range(c.num_experts, len(self.experts[1].codes)):
            ids, weights = np.c_[ids, np.full(len(x), shared)], np.c_[weights, gate]
        out = moe(
            x, self.experts, ids, weights, c.weigh_inputs, activation=c.activation, **self.arrays
        )
        return out + gate * reference.expert(x, self.mlp, 0, c.activation) if self.mlp else out

    def check(self, out, x):
        tolerance = W4A4_TOLERANCE if self.layer.precision == "w4a4" else None
        assert_close(out, self.expected(x), self.dtype, tolerance=tolerance)

    def _floats(self, key, shape, deviation, dtype="float32"):
        values = rounded(self.rng.normal(0, deviation, shape), dtype)
        self.state[key] = tensor(values, dtype)
        return values

    def _draw_routers(self, dtype):
        c = self.config
        experts, hidden = c.num_experts, c.hidden_size
        self.router = self._floats("gate.weight", (experts, hidden), hidden**-0.5, dtype)
        self.bias = self._floats("gate.bias", experts, 0.5) if c.router_bias else 0
        key = "gate.e_score_correction_bias"
        self.correction = self._floats(key, experts, 0.1) if c.correction_bias else 0
        if c.shared_gate:
            self.gate = self._floats("shared_expert_gate.weight", (1, hidden), hidden**-0.5, dtype)

    def _draw_experts(self):
        c, self.arrays = self.config, {}
        count = c.num_experts + (0 if c.unquantized else c.num_shared_experts)
        sizes = count, c.hidden_size, c.intermediate_size
        self.experts = reference.random_experts(self.rng, *sizes, c.gated)
        for role, weight in zip(_ROLES, self.experts, strict=True):
            if weight is None:
                continue
            prefix = f"experts.{role}_proj."
            for suffix, array in zip(("", "_scale", "_scale_2"), weight, strict=True):
                self.state[f"{prefix}weight{suffix}"] = tensor(array)
            if c.expert_biases:
                shape = weight.codes.shape[:2]
                self.arrays[f"{role}_bias"] = self._floats(f"{prefix}bias", shape, 0.5)
            if self.layer.precision == "w4a4" and role != "gate":
                scales = self.rng.uniform(0.01, 0.02, count).astype("f")
                self.arrays[f"{role}_input_scale"] = scales
                self.state[f"{prefix}input_scale"] = tensor(scales)

    def _draw_mlp(self, dtype):
        """About as strong as the sum of the routed experts, so that neither hides the other."""
        c = self.config
        hidden, width = c.hidden_size, c.num_shared_experts * c.intermediate_size

        def draw(role):
            n, k = (hidden, width) if role == "down" else (width, hidden)
            key = f"shared_experts.{role}_proj.weight"
            return Plain(self._floats(key, (1, n, k), 0.8 * k**-0.5, dtype))

        return draw("gate") if c.gated else None, draw("up"), draw("down")

    def _logits(self, x):
        return x.astype(np.float64) @ self.router.T + self.bias

    def _route(self, x, top_k):
        c = self.config
        options = c.scoring, self.correction, c.n_group, c.topk_group
        return reference.route(self._logits(x), top_k, *options)

    def _margins(self, x):
        """How far the last chosen expert and group lead the next, over the token's best score."""
        c = self.config
        ids, ranked = reference.route(self._logits(x), c.num_experts, c.scoring, 0, 1, 1)
        scores = np.take_along_axis(ranked, ids.argsort(), 1) + self.correction
        last, following = np.take_along_axis(scores, self._route(x, c.top_k + 1)[0][:, -2:], 1).T
        margins = last - following
        if c.topk_group < c.n_group:
            groups = np.sort(np.sort(scores.reshape(len(x), c.n_group, -1))[..., -2:].sum(-1))
            margins = np.minimum(margins, groups[:, -c.topk_group] - groups[:, -c.topk_group - 1])
        return margins / ranked[:, 0]
