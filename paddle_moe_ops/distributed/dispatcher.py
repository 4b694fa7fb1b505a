"""One rank's share of dispatch and combine: the work around the two all-to-alls.

No step but `refusals` waits for the device, so each can be captured. csrc/ops/dispatch.h has a
message's layout.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from paddle import Tensor

from paddle_moe_ops import _native
from paddle_moe_ops import functional as F
from paddle_moe_ops._weights.entries import numpy_type
from paddle_moe_ops.functional._inplace import upload
from paddle_moe_ops.functional.unquantized import FloatExperts, float_moe

Experts = F.PackedExperts | FloatExperts

_PAST_INT32 = 2**31


def sizes_of(experts: Experts) -> tuple[int, int]:
    """The number of routed experts, and their hidden size."""
    if isinstance(experts, F.PackedExperts):
        return experts.num_experts, experts.hidden_size
    count, hidden, _ = down_of(experts).shape
    return count, hidden


def down_of(experts: Experts) -> Tensor:
    return experts._down._tiles if isinstance(experts, F.PackedExperts) else experts.weights[-1]


class Dispatcher:
    """One expert-parallel call. The constructor sorts the tokens by the ranks that they visit.

    Then call `dispatch` and send its messages; `run` or `run_masked` on the messages received, and
    send the results back; and `combine` on the results received.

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
        batch_invariant: bool = False,
    ) -> None:
        self._x, self._ids, self._weights = x, topk_ids, topk_weights
        self._experts, self._num_experts = experts, num_experts
        self._precision, self._shared_weights = precision, shared_weights
        self._options: dict[str, Any] = {
            "weigh_inputs": weigh_inputs,
            "batch_invariant": batch_invariant,
        }
        tensors = {"topk_ids": topk_ids, "experts": down_of(experts)}
        self._positions, self.counts = _native.call("sort_tokens", tensors, num_experts, ranks)

    def dispatch(self, sizes: list[int]) -> Tensor:
        """The messages to send, padded to `sizes[r]` for rank r: at least `counts[r]`, and 1."""
        tensors = {"x": self._x, "topk_ids": self._ids, "topk_weights": self._weights}
        tensors |= {"positions": self._positions, "counts": self.counts}
        messages, self._slots = _native.call("pack_tokens", tensors, self._num_experts, sizes)
        return messages

    def refusals(self, rows: int) -> Tensor:
        """To send instead of `dispatch`'s messages. A receiver fails as it unpacks them."""
        dtype, top_k = numpy_type(self._x), self._ids.shape[-1]
        words = self._x.shape[-1] * dtype.itemsize // 4 + 4 * -(-top_k // 2)
        messages = np.full((rows, words), _native.REFUSAL_ID, np.int32).view(dtype)
        return upload(messages, self.counts.place)

    def run(self, messages: Tensor) -> Tensor:
        """For each message, the weighted sum over this rank's routed experts."""
        x, ids, weights = self._unpack("unpack_tokens", messages)
        if isinstance(self._experts, FloatExperts):
            return float_moe(x, self._experts, ids, weights, **self._options)
        # Shared experts run in `combine`, on this rank's own tokens. Here they count as routed
        # ones, which skips them, since no id names them.
        routed = replace(self._experts, num_shared=0)
        return F.fused_moe(x, routed, ids, weights, precision=self._precision, **self._options)

    def run_masked(self, messages: Tensor) -> Tensor:
        """As `run`, through the masked MoE: padding costs nothing, and its rows stay unwritten."""
        # The masked MoE takes neither routing weights nor float experts. And it rounds at other
        # points than `run`, so a token's bits would depend on the phase of its batch.
        needs_run = self._options["weigh_inputs"] or self._options["batch_invariant"]
        if needs_run or isinstance(self._experts, FloatExperts):
            return self.run(messages)
        x, slots, weights, counts = self._unpack("spread_tokens", messages)
        products = F.fused_moe_masked(x, self._experts, counts, precision=self._precision)
        return _finalize(products, slots, weights=weights, skip_padding=True)

    def combine(self, results: Tensor) -> Tensor:
        """Sums each token's `results`, one row for each message, and adds the shared experts."""
        if isinstance(self._experts, FloatExperts) or (
            self._experts.num_shared == 0 and self._shared_weights is None
        ):
            return _finalize(results, self._slots)
        # Only the shared experts run: at this offset no int32 names a routed one. The slots stand
        # in for the ids, which may be int64.
        shared = F.fused_moe(
            self._x,
            self._experts,
            self._slots,
            self._weights,
            expert_offset=_PAST_INT32,
            precision=self._precision,
            shared_weights=self._shared_weights,
            **self._options,
        )
        return _finalize(results, self._slots, addend=shared)

    def _unpack(self, op: str, messages: Tensor) -> list[Tensor]:
        (routed, _), top_k = sizes_of(self._experts), self._ids.shape[-1]
        return _native.call(op, {"messages": messages}, routed, top_k)


def _finalize(
    rows: Tensor,
    slots: Tensor,
    *,
    weights: Tensor | None = None,
    addend: Tensor | None = None,
    skip_padding: bool = False,
) -> Tensor:
    tensors = {"parts": rows, "slots": slots, "weights": weights, "addend": addend}
    return _native.call("sum_tokens", tensors, skip_padding, optional=("weights", "addend"))[0]
