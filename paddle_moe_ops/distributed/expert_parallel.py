"""Each rank holds some of the routed experts, and tokens travel to them and back.

    parallel = ExpertParallel(group, num_experts)
    experts = F.pack_experts(...)  # those of `parallel.share`, then any shared ones
    out = parallel.prefill(x, experts, topk_ids, topk_weights)
    out = parallel.decode(x, experts, topk_ids, topk_weights, capacity=128)

Both give what `fused_moe` would with all the experts, for this rank's own tokens. All the ranks
must make the same call together, even those that have no tokens. docs/parallelism.md says which
differences among them are caught.
"""

from functools import partial
from typing import Any

import numpy as np
from paddle import Tensor
from paddle.distributed.communication.group import Group

from paddle_moe_ops._autograd import refuse_gradient
from paddle_moe_ops._weights.sharding import even_share
from paddle_moe_ops.distributed.collectives import all_to_all
from paddle_moe_ops.distributed.dispatcher import Dispatcher, Experts
from paddle_moe_ops.distributed.expert_call import (
    Call,
    Options,
    as_capacity,
    require_operands,
    require_room,
    tell_the_others,
)
from paddle_moe_ops.distributed.peer_transport import PeerTransport
from paddle_moe_ops.distributed.rank_context import RankContext
from paddle_moe_ops.functional._arguments import as_int, require_like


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
    _peers: PeerTransport | None = None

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
            self._peers = PeerTransport(group, self.num_experts, self.share)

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
        self._require_eager("an expert-parallel")
        if self._peers:
            return self._peers.prefill((x, experts, topk_ids, topk_weights), options)
        try:
            dispatcher = self._dispatcher(x, experts, topk_ids, topk_weights, options)
            # `dispatch` checks these too, but too late to tell the other ranks.
            routes = [*x.shape[:-1], topk_ids.shape[-1]]
            require_like("topk_ids", topk_ids, ("int32", "int64"), routes)
            require_like("topk_weights", topk_weights, ("float32", "bfloat16", "float16"), routes)
            terms = Call.of(None, x, topk_ids, self.num_experts, options).terms()
        except (TypeError, ValueError) as error:
            tell_the_others(experts, partial(self._agreement.refuse, error))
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
        self._require_eager("an expert-parallel")
        if self._peers:
            return self._peers.decode((x, experts, topk_ids, topk_weights), options, capacity)
        ranks, agreement, call = self.group.nranks, self._agreement, None
        try:
            capacity = as_capacity(capacity)
            dispatcher = self._dispatcher(x, experts, topk_ids, topk_weights, options)
            call = Call.of(capacity, x, topk_ids, self.num_experts, options)
            sizes = np.broadcast_to(np.int64(capacity), (ranks, ranks))
            require_room(x, capacity)
            sent = dispatcher.dispatch([capacity] * ranks)
        except (TypeError, ValueError) as error:
            # This rank must join whichever collective the others begin with, if it can tell.
            if call in agreement.settled:
                tell_the_others(
                    experts,
                    lambda _: all_to_all(dispatcher.refusals(ranks * capacity), sizes, self.group),
                )
            elif call is not None or not agreement.settled:
                tell_the_others(experts, partial(agreement.refuse, error))
            raise
        if call not in agreement.settled:
            agreement.settle(call, call.terms(), sent)
        messages = all_to_all(sent, sizes, self.group)
        out = dispatcher.combine(all_to_all(dispatcher.run_masked(messages), sizes, self.group))
        refuse_gradient("ExpertParallel", [out], [out, x, topk_weights])
        return out

    def _dispatcher(
        self,
        x: Tensor,
        experts: Experts,
        topk_ids: Tensor,
        topk_weights: Tensor,
        options: Options,
    ) -> Dispatcher:
        require_operands(x, experts, options, self.share, self.group.rank)
        layout = {"num_experts": self.num_experts, "ranks": self.group.nranks}
        return Dispatcher(x, experts, topk_ids, topk_weights, **layout, **options)


def as_transport(name: str, value: str) -> str:
    if value not in ("collectives", "peer_memory"):
        raise ValueError(f"{name} must be 'collectives' or 'peer_memory', but is {value!r}")
    return value
