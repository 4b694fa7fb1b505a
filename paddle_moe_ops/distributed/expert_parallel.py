"""Each rank holds some of the routed experts, and tokens travel to them and back.

    parallel = ExpertParallel(group, num_experts)
    experts = F.pack_experts(...)  # those of `parallel.share`, then any shared ones
    out = parallel.prefill(x, experts, topk_ids, topk_weights)
    out = parallel.decode(x, experts, topk_ids, topk_weights, capacity=128)

Both give what `fused_moe` would with all the experts, for this rank's own tokens. All the ranks
must make the same call together, even those that have no tokens.
"""

import math
from typing import Any

import numpy as np
from paddle import Tensor
from paddle.distributed.communication.group import Group

from paddle_moe_ops._native import require_tensor
from paddle_moe_ops._weights.sharding import even_share
from paddle_moe_ops.distributed.collectives import all_gather, all_to_all
from paddle_moe_ops.distributed.dispatcher import Dispatcher, Experts, sizes_of
from paddle_moe_ops.distributed.rank_context import RankContext
from paddle_moe_ops.functional._arguments import as_int, require_type
from paddle_moe_ops.functional.experts import PackedExperts
from paddle_moe_ops.functional.unquantized import FloatExperts


class ExpertParallel(RankContext):
    """This process as a rank of `group`, for a layer of `num_experts` routed experts.

    Attributes:
        share: the ids of its experts. The first ranks may have one more than the others.
    """

    num_experts: int
    share: range

    def __init__(self, group: Group, num_experts: int) -> None:
        super().__init__(group, "ep_group")
        self.num_experts = as_int("num_experts", num_experts)
        if self.num_experts < group.nranks:
            raise ValueError(
                f"ep_group has {group.nranks} ranks, but there are only {num_experts} experts"
            )
        self.share = even_share(self.num_experts, group.rank, group.nranks)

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
            topk_weights: float32 `[..., k]`.
            options: `precision`, `shared_weights` and `weigh_inputs`, as for `fused_moe`.
        """
        dispatcher = self._dispatcher(x, experts, topk_ids, topk_weights, options)
        counts = all_gather(dispatcher.counts, self.group).numpy().reshape(self.group.nranks, -1)
        sizes = np.maximum(counts, 1, dtype=np.int64)
        sent = dispatcher.dispatch(sizes[self.group.rank].tolist())
        messages = all_to_all(sent, sizes, self.group)
        return dispatcher.combine(all_to_all(dispatcher.run(messages), sizes.T, self.group))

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

        Args:
            capacity: the most tokens that a rank may bring. It must be the same on all of them.
        """
        if (capacity := as_int("capacity", capacity)) <= 0:
            raise ValueError(f"capacity must be positive, but is {capacity}")
        dispatcher = self._dispatcher(x, experts, topk_ids, topk_weights, options)
        if (tokens := math.prod(x.shape[:-1])) > capacity:
            raise ValueError(
                f"x has {tokens} tokens, but the decode capacity is {capacity}: "
                "raise it on every rank, or use prefill"
            )
        ranks = self.group.nranks
        sizes = np.broadcast_to(np.int64(capacity), (ranks, ranks))
        messages = all_to_all(dispatcher.dispatch([capacity] * ranks), sizes, self.group)
        return dispatcher.combine(all_to_all(dispatcher.run_masked(messages), sizes, self.group))

    def _dispatcher(
        self,
        x: Tensor,
        experts: Experts,
        topk_ids: Tensor,
        topk_weights: Tensor,
        options: dict[str, Any],
    ) -> Dispatcher:
        self._require_eager("an expert-parallel")
        if not isinstance(experts, FloatExperts):
            require_type("experts", experts, PackedExperts)
        routed, hidden = sizes_of(experts)
        if routed != len(self.share):
            raise ValueError(
                f"experts must hold the {len(self.share)} routed experts of rank "
                f"{self.group.rank}, but holds {routed}"
            )
        require_tensor("x", x)
        if x.shape[-1:] != [hidden]:
            raise ValueError(f"x must have shape [..., {hidden}], but has {list(x.shape)}")
        layout = {"num_experts": self.num_experts, "ranks": self.group.nranks}
        return Dispatcher(x, experts, topk_ids, topk_weights, **layout, **options)
