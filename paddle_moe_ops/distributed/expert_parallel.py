"""Each rank holds some of the routed experts, and tokens travel to them and back.

    parallel = ExpertParallel(group, num_experts)
    experts = F.pack_experts(...)  # those of `parallel.share`, then any shared ones
    out = parallel.prefill(x, experts, topk_ids, topk_weights)
    out = parallel.decode(x, experts, topk_ids, topk_weights, capacity=128)

Both give what `fused_moe` would with all the experts, for this rank's own tokens. All the ranks
must make the same call together, even those that have no tokens. docs/parallelism.md says which
differences among them are caught.
"""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from paddle import Tensor
from paddle.distributed.communication.group import Group

from paddle_moe_ops._autograd import refuse_gradient
from paddle_moe_ops._native import require_tensor
from paddle_moe_ops._weights.sharding import even_share
from paddle_moe_ops.distributed.agreement import CHECK_RANKS, Terms, is_capturing
from paddle_moe_ops.distributed.collectives import all_to_all
from paddle_moe_ops.distributed.dispatcher import Dispatcher, Experts, down_of, sizes_of
from paddle_moe_ops.distributed.peer_memory import PeerAgreement, peer_memory_of
from paddle_moe_ops.distributed.peer_moe import peer_moe, widths_of
from paddle_moe_ops.distributed.rank_context import RankContext
from paddle_moe_ops.functional._arguments import (
    as_int,
    as_precision,
    dtype_name,
    require_like,
    require_type,
)
from paddle_moe_ops.functional.experts import PackedExperts
from paddle_moe_ops.functional.unquantized import FloatExperts

_PREFILL = object()  # in place of a capacity


class _Call(NamedTuple):
    """What must be the same on every rank."""

    capacity: int | None  # None in prefill
    dtype: Any
    top_k: int
    hidden_size: int
    num_experts: int
    precision: str
    weigh_inputs: bool
    batch_invariant: bool

    def terms(self) -> Terms:
        phase = "prefill" if self.capacity is None else "decode"
        return {"phase": phase, **self._asdict(), "dtype": dtype_name(self.dtype)}


class ExpertParallel(RankContext):
    """This process as a rank of `group`, for a layer of `num_experts` routed experts.

    Args:
        transport: "collectives", Paddle's all-to-alls. Or "peer_memory", for up to 8 GPUs of one
            machine, whose kernels then reach each other's buffers. All the ranks must make that
            kind together, and in the same order.

    Attributes:
        share: the ids of its experts. The first ranks may have one more than the others.
    """

    num_experts: int
    share: range
    transport: str

    def __init__(self, group: Group, num_experts: int, *, transport: str = "collectives") -> None:
        super().__init__(group, "ep_group")
        self.transport = as_transport("transport", transport)
        self.num_experts = as_int("num_experts", num_experts)
        if self.num_experts < group.nranks:
            raise ValueError(
                f"ep_group has {group.nranks} ranks, but there are only {num_experts} experts"
            )
        self.share = even_share(self.num_experts, group.rank, group.nranks)
        if transport == "peer_memory":
            self._memory = peer_memory_of(group)
            self._agreement = self._peers = PeerAgreement(group, self._memory)
            self._layer = next(self._memory.layers)
            self._peers.most_tokens({"num_experts": self.num_experts}, 0)

    def prefill(
        self,
        x: Tensor,
        experts: Experts,
        topk_ids: Tensor,
        topk_weights: Tensor,
        **options: Any,
    ) -> Tensor:
        """Send each token once to each rank that it is routed to. Waits once for the device.

        Args:
            x: this rank's tokens, `[..., H]`. There may be none.
            experts: those of `share`. Shared experts, which every rank must then hold, run on the
                rank's own tokens.
            topk_ids: int32 or int64 `[..., k]`, among all the layer's experts. Any other id adds
                nothing.
            topk_weights: float32, bfloat16 or float16 `[..., k]`.
            options: `precision`, `shared_weights`, `weigh_inputs` and `batch_invariant`, as for
                `fused_moe`. With the last, neither a token's rank nor the phase changes its bits.
        """
        if self.transport == "peer_memory":
            return self._over_peer_memory(x, experts, topk_ids, topk_weights, _PREFILL, options)
        try:
            dispatcher = self._dispatcher(x, experts, topk_ids, topk_weights, options)
            # `dispatch` checks these too, but too late to tell the other ranks.
            routes = [*x.shape[:-1], topk_ids.shape[-1]]
            require_like("topk_ids", topk_ids, ("int32", "int64"), routes)
            require_like("topk_weights", topk_weights, ("float32", "bfloat16", "float16"), routes)
            terms = self._call(None, x, topk_ids, options).terms()
        except (TypeError, ValueError) as error:
            self._tell_the_others(experts, partial(self._agreement.refuse, error))
            raise
        counts = self._agreement.check(terms, dispatcher.counts, dispatcher.counts)
        sizes = np.maximum(counts, 1, dtype=np.int64)
        sent = dispatcher.dispatch(sizes[self.group.rank].tolist())
        messages = all_to_all(sent, sizes, self.group)
        out = dispatcher.combine(all_to_all(dispatcher.run(messages), sizes.T, self.group))
        refuse_gradient("ExpertParallel", [out], [out, x, topk_weights])
        return out

    def decode(
        self,
        x: Tensor,
        experts: Experts,
        topk_ids: Tensor,
        topk_weights: Tensor,
        *,
        capacity: int,
        **options: Any,
    ) -> Tensor:
        """As `prefill`, with buffers of a fixed size and no wait, so that it can be captured.

        With collectives, the first call of its kind does wait, to check that the ranks agree.

        Args:
            capacity: the most tokens that a rank may bring. It must be the same on all of them.
        """
        if self.transport == "peer_memory":
            return self._over_peer_memory(x, experts, topk_ids, topk_weights, capacity, options)
        ranks, agreement, call = self.group.nranks, self._agreement, None
        try:
            capacity = _as_capacity(capacity)
            dispatcher = self._dispatcher(x, experts, topk_ids, topk_weights, options)
            call = self._call(capacity, x, topk_ids, options)
            sizes = np.broadcast_to(np.int64(capacity), (ranks, ranks))
            _require_room(x, capacity)
            sent = dispatcher.dispatch([capacity] * ranks)
        except (TypeError, ValueError) as error:
            # This rank must join whichever collective the others begin with, if it can tell.
            if call in agreement.settled:
                self._tell_the_others(
                    experts,
                    lambda _: all_to_all(dispatcher.refusals(ranks * capacity), sizes, self.group),
                )
            elif call is not None or not agreement.settled:
                self._tell_the_others(experts, partial(agreement.refuse, error))
            raise
        if call not in agreement.settled:
            agreement.settle(call, call.terms(), sent)
        messages = all_to_all(sent, sizes, self.group)
        out = dispatcher.combine(all_to_all(dispatcher.run_masked(messages), sizes, self.group))
        refuse_gradient("ExpertParallel", [out], [out, x, topk_weights])
        return out

    def _over_peer_memory(
        self,
        x: Tensor,
        experts: Experts,
        topk_ids: Tensor,
        topk_weights: Tensor,
        capacity: object,
        options: dict[str, Any],
    ) -> Tensor:
        self._memory.native.require_usable()  # after a trap, Paddle would fail first, with no cause
        decode, beside = capacity is not _PREFILL, self._memory.beside
        layer: dict[str, Any] = {"layer": self._layer, "num_experts": self.num_experts}
        settings = {"decode": decode, **layer}
        run = partial(
            peer_moe, self._memory, x, experts, topk_ids, topk_weights, **settings, **options
        )
        # In decode the kernels compare the ranks' calls, but cannot say how they differ.
        gathers = not decode or (os.environ.get(CHECK_RANKS) == "1" and not is_capturing(beside))
        with self._refusing(experts):
            most = _as_capacity(capacity) if decode else None
            self._require_operands(x, experts, options)
            _require_room(x, most or math.inf)
            if gathers:
                run(capacity=0)
            if not decode and is_capturing(beside):
                raise ValueError("prefill waits for the device, and so cannot be captured")
        if gathers:
            terms = {
                **self._call(most, x, topk_ids, options).terms(),
                **layer,
                **widths_of(experts),
            }
            tokens = self._peers.most_tokens(terms, math.prod(x.shape[:-1]))
        with self._refusing(experts):
            (out,) = run(capacity=most or max(tokens, 1))
        refuse_gradient("ExpertParallel", [out], [x, topk_weights, options.get("shared_weights")])
        return out

    @contextmanager
    def _refusing(self, experts: object) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError, MemoryError) as error:
            self._tell_the_others(experts, partial(self._agreement.refuse, error))
            raise

    def _call(
        self, capacity: int | None, x: Tensor, topk_ids: Tensor, options: dict[str, Any]
    ) -> _Call:
        precision = options.get("precision", "w4a16")
        sizes = topk_ids.shape[-1], x.shape[-1], self.num_experts
        flags = bool(options.get("weigh_inputs")), bool(options.get("batch_invariant"))
        return _Call(capacity, x.dtype, *sizes, precision, *flags)

    def _tell_the_others(self, experts: object, send: Callable[[Tensor], object]) -> None:
        """That this rank has refused its arguments. They would wait for it for ever."""
        if isinstance(experts, Experts) and not is_capturing(beside := down_of(experts)):
            with suppress(Exception):  # the caller's own error says more than a failed collective
                send(beside)

    def _dispatcher(
        self,
        x: Tensor,
        experts: Experts,
        topk_ids: Tensor,
        topk_weights: Tensor,
        options: dict[str, Any],
    ) -> Dispatcher:
        self._require_operands(x, experts, options)
        layout = {"num_experts": self.num_experts, "ranks": self.group.nranks}
        return Dispatcher(x, experts, topk_ids, topk_weights, **layout, **options)

    def _require_operands(self, x: Tensor, experts: Experts, options: dict[str, Any]) -> None:
        self._require_eager("an expert-parallel")
        # The operators check the precision too, but too late to tell the other ranks.
        precision = as_precision(options.get("precision", "w4a16"))
        if not isinstance(experts, FloatExperts):
            require_type("experts", experts, PackedExperts)
            experts._require_serves(precision)
        routed, hidden = sizes_of(experts)
        if routed != len(self.share):
            raise ValueError(
                f"experts must hold the {len(self.share)} routed experts of rank "
                f"{self.group.rank}, but holds {routed}"
            )
        require_tensor("x", x)
        if x.shape[-1:] != [hidden]:
            raise ValueError(f"x must have shape [..., {hidden}], but has {list(x.shape)}")


def as_transport(name: str, value: str) -> str:
    if value not in ("collectives", "peer_memory"):
        raise ValueError(f"{name} must be 'collectives' or 'peer_memory', but is {value!r}")
    return value


def _as_capacity(value: Any) -> int:
    if (capacity := as_int("capacity", value)) <= 0:
        raise ValueError(f"capacity must be positive, but is {capacity}")
    return capacity


def _require_room(x: Tensor, capacity: float) -> None:
    if (tokens := math.prod(x.shape[:-1])) > capacity:
        raise ValueError(
            f"x has {tokens} tokens, but the decode capacity is {capacity}: "
            "raise it on every rank, or use prefill"
        )
