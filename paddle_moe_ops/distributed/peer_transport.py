"""One layer's expert-parallel calls over peer memory."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from paddle import Tensor
from paddle.distributed.communication.group import Group

from paddle_moe_ops._autograd import refuse_gradient
from paddle_moe_ops.distributed.agreement import CHECK_RANKS, Terms, is_capturing
from paddle_moe_ops.distributed.dispatcher import Experts, down_of
from paddle_moe_ops.distributed.expert_call import (
    Call,
    Options,
    as_capacity,
    require_operands,
    require_room,
    tell_the_others,
)
from paddle_moe_ops.distributed.peer_memory import PeerAgreement, peer_memory_of
from paddle_moe_ops.distributed.peer_moe import peer_moe
from paddle_moe_ops.functional.unquantized import FloatExperts

Operands = tuple[Tensor, Experts, Tensor, Tensor]  # x, experts, topk_ids, topk_weights


class PeerTransport:
    """All the ranks make it together. `share` is this rank's experts."""

    def __init__(self, group: Group, num_experts: int, share: range) -> None:
        self._memory = peer_memory_of(group)
        self._agreement = PeerAgreement(group, self._memory)
        self._num_experts, self._share = num_experts, share
        self._layer = next(self._memory.layers)
        self._agreement.most_tokens({"num_experts": num_experts}, 0)

    def prefill(self, operands: Operands, options: Options) -> Tensor:
        with self._refusing(operands):
            self._check(operands, options)
            if is_capturing(self._memory.beside):
                raise ValueError("prefill waits for the device, and so cannot be captured")
        most = self._compare(None, operands, options)
        return self._run(operands, options, max(most, 1), decode=False)

    def decode(self, operands: Operands, options: Options, capacity: int) -> Tensor:
        with self._refusing(operands):
            capacity = as_capacity(capacity)
            self._check(operands, options)
            require_room(operands[0], capacity)
        # The kernels compare the ranks' calls too, but cannot say how they differ.
        if os.environ.get(CHECK_RANKS) == "1" and not is_capturing(self._memory.beside):
            self._compare(capacity, operands, options)
        return self._run(operands, options, capacity, decode=True)

    def _check(self, operands: Operands, options: Options) -> None:
        self._memory.native.require_usable()  # after a trap, Paddle would fail first, with no cause
        require_operands(*operands[:2], options, self._share, self._memory.rank)

    def _compare(self, capacity: int | None, operands: Operands, options: Options) -> int:
        """Raises on every rank unless all make this call. Returns the most tokens of any."""
        x, experts, topk_ids, _ = operands
        self._call_native(operands, options, 0, decode=False)
        call = Call.of(capacity, x, topk_ids, self._num_experts, options)
        terms = {**call.terms(), "layer": self._layer, **_widths_of(experts)}
        return self._agreement.most_tokens(terms, math.prod(x.shape[:-1]))

    def _run(self, operands: Operands, options: Options, capacity: int, decode: bool) -> Tensor:
        (out,) = self._call_native(operands, options, capacity, decode)
        refuse_gradient("ExpertParallel", [out], [*operands, *options.values()])
        return out

    def _call_native(
        self, operands: Operands, options: Options, capacity: int, decode: bool
    ) -> list[Tensor]:
        layer: Options = {"layer": self._layer, "num_experts": self._num_experts}
        call = {"capacity": capacity, "decode": decode, **layer}
        x, experts, topk_ids, topk_weights = operands
        with self._refusing(operands):
            return peer_moe(self._memory, x, experts, topk_ids, topk_weights, **call, **options)

    @contextmanager
    def _refusing(self, operands: Operands) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError, MemoryError) as error:
            tell_the_others(operands[1], partial(self._agreement.refuse, error))
            raise


def _widths_of(experts: Experts) -> Terms:
    if isinstance(experts, FloatExperts):
        return {"intermediate_size": down_of(experts).shape[-1], "num_shared": 0}
    return {"intermediate_size": experts.intermediate_size, "num_shared": experts.num_shared}
