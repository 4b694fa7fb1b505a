"""Products with weights that a checkpoint left as floats, summed in float32, for the layers.

A weight is bfloat16, float16 or float32, whatever the dtype of `x`, and is not rounded to that.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from paddle import Tensor

from paddle_moe_ops import _native
from paddle_moe_ops.functional._arguments import as_int
from paddle_moe_ops.functional._inplace import overwrite
from paddle_moe_ops.functional._update import (
    bias_writes,
    expert_indices,
    float_writes,
    require_counterpart,
)


@dataclass(frozen=True, eq=False, repr=False)
class FloatExperts:
    """As the arguments of `pack_experts`, with tensors of one dtype for the weights."""

    weights: tuple[Tensor | None, ...]  # gate, up, down
    biases: tuple[Tensor | None, ...] = (None, None, None)
    activation: str = "silu"
    limit: float | None = None

    @property
    def nbytes(self) -> int:
        tensors = (t for t in (*self.weights, *self.biases) if t is not None)
        return sum(math.prod(t.shape) * t.element_size() for t in tensors)

    def update_(
        self,
        indices: Iterable[int],
        gate: Tensor | None,
        up: Tensor,
        down: Tensor,
        *,
        gate_bias: Tensor | None = None,
        up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
    ) -> None:
        """As `PackedExperts.update_`, with stacks in the dtype of these weights."""
        *_, held_down = self.weights
        assert held_down is not None
        indices = expert_indices(indices, held_down.shape[0])
        writes = bias_writes(self.biases, (gate_bias, up_bias, down_bias), indices)
        stacks = {"gate": gate, "up": up, "down": down}
        for (name, stack), held in zip(stacks.items(), self.weights, strict=True):
            require_counterpart(name, held, stack)
            if held is not None:
                writes += float_writes(name, held, stack, indices)
        overwrite(writes)

    def _map(self, change: Callable[[Tensor], Tensor]) -> "FloatExperts":
        return replace(
            self,
            weights=tuple(t if t is None else change(t) for t in self.weights),
            biases=tuple(t if t is None else change(t) for t in self.biases),
        )


def float_linear(x: Tensor, weight: Tensor, *, batch_invariant: bool = False) -> Tensor:
    """`x @ weight.T`, from `[..., K]` and `[N, K]`. N and K are multiples of 16."""
    return _native.call("float_linear_v2", {"x": x, "weight": weight}, bool(batch_invariant))[0]


def float_moe(
    x: Tensor,
    experts: FloatExperts,
    topk_ids: Tensor | None,
    topk_weights: Tensor | None,
    *,
    expert_offset: int = 0,
    weigh_inputs: bool = False,
    batch_invariant: bool = False,
    expert_map: Tensor | None = None,
) -> Tensor:
    """As `fused_moe`. With a single expert, the ids may be None, and then the weights too.

    Weights without ids allow neither `weigh_inputs` nor a down bias.
    """
    return _native.call(
        "float_moe_v2",
        {"x": x, "topk_ids": topk_ids, "topk_weights": topk_weights, "expert_map": expert_map},
        *experts.weights,
        *experts.biases,
        experts.activation,
        experts.limit or 0.0,
        as_int("expert_offset", expert_offset),
        bool(weigh_inputs),
        bool(batch_invariant),
        optional=("topk_ids", "topk_weights", "expert_map"),
    )[0]
