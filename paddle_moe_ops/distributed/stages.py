"""One rank's work in an expert-parallel call: what comes before, between and after the exchanges.

No stage waits for the device, so each can be captured. csrc/exchange.h has a message's layout.
"""

from dataclasses import replace

from paddle import Tensor

from paddle_moe_ops import _native
from paddle_moe_ops import functional as F
from paddle_moe_ops.functional.unquantized import FloatExperts, float_moe

Experts = F.PackedExperts | FloatExperts

_PAST_INT32 = 2**31


def sizes_of(experts: Experts) -> tuple[int, int]:
    """How many are routed, and their hidden size."""
    if isinstance(experts, F.PackedExperts):
        return experts.num_experts, experts.hidden_size
    count, hidden, _ = _down_of(experts).shape
    return count, hidden


def _down_of(experts: Experts) -> Tensor:
    return experts._down._units if isinstance(experts, F.PackedExperts) else experts.weights[-1]


class Stages:
    """Sorts the tokens by rank at once. Call `pack`, one of the two `run`s, then `combine`.

    Attributes:
        counts: int32 `[ranks]`, on the device: how many of the tokens visit each rank.
    """

    def __init__(
        self,
        x: Tensor,
        experts: Experts,
        topk_ids: Tensor,
        topk_weights: Tensor,
        *,
        num_experts: int,
        ranks: int,
        precision: str = "w4a16",
        shared_weights: Tensor | None = None,
        weigh_inputs: bool = False,
    ) -> None:
        self._x, self._ids, self._weights = x, topk_ids, topk_weights
        self._experts, self._num_experts = experts, num_experts
        self._precision, self._weigh_inputs = precision, weigh_inputs
        self._shared_weights = shared_weights
        tensors = {"topk_ids": topk_ids, "experts": _down_of(experts)}
        self._positions, self.counts = _native.call("sort_tokens", tensors, num_experts, ranks)

    def pack(self, sizes: list[int]) -> Tensor:
        """The messages: `sizes[r]` for rank r, which is at least its count, and at least 1."""
        tensors = {"x": self._x, "topk_ids": self._ids, "topk_weights": self._weights}
        tensors |= {"positions": self._positions, "counts": self.counts}
        messages, self._slots = _native.call("pack_tokens", tensors, self._num_experts, sizes)
        return messages

    def run(self, messages: Tensor) -> Tensor:
        """For each message, the weighted sum over this rank's routed experts."""
        x, ids, weights = self._open("unpack_tokens", messages)
        if isinstance(self._experts, FloatExperts):
            return float_moe(x, self._experts, ids, weights, weigh_inputs=self._weigh_inputs)
        # The shared experts become routed ones that no id names: they are for our own tokens.
        routed = replace(self._experts, num_shared=0)
        return F.fused_moe(
            x, routed, ids, weights, precision=self._precision, weigh_inputs=self._weigh_inputs
        )

    def run_sparse(self, messages: Tensor) -> Tensor:
        """The same, at a cost that follows the routes and not the padding, whose rows it skips."""
        # The masked MoE takes neither routing weights nor float experts.
        if self._weigh_inputs or isinstance(self._experts, FloatExperts):
            return self.run(messages)
        x, slots, weights, counts = self._open("spread_tokens", messages)
        products = F.fused_moe_masked(x, self._experts, counts, precision=self._precision)
        return _sum(products, slots, weights=weights, skip_padding=True)

    def combine(self, answers: Tensor) -> Tensor:
        """The result, from a row for each message that `pack` made, and the shared experts."""
        if isinstance(self._experts, FloatExperts) or (
            self._experts.num_shared == 0 and self._shared_weights is None
        ):
            return _sum(answers, self._slots)
        # Whatever int32 stands in for the ids, at this offset it names no routed expert.
        shared = F.fused_moe(
            self._x,
            self._experts,
            self._slots,
            self._weights,
            expert_offset=_PAST_INT32,
            precision=self._precision,
            shared_weights=self._shared_weights,
            weigh_inputs=self._weigh_inputs,
        )
        return _sum(answers, self._slots, addend=shared)

    def _open(self, op: str, messages: Tensor) -> list[Tensor]:
        (routed, _), top_k = sizes_of(self._experts), self._ids.shape[-1]
        return _native.call(op, {"messages": messages}, routed, top_k)


def _sum(
    parts: Tensor,
    slots: Tensor,
    *,
    weights: Tensor | None = None,
    addend: Tensor | None = None,
    skip_padding: bool = False,
) -> Tensor:
    tensors = {"parts": parts, "slots": slots, "weights": weights, "addend": addend}
    return _native.call("sum_tokens", tensors, skip_padding, optional=("weights", "addend"))[0]
