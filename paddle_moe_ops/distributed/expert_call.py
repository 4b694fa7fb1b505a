"""What both transports of expert parallelism check of a call, before any token leaves."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from paddle import Tensor

from paddle_moe_ops._native import require_tensor
from paddle_moe_ops.distributed.agreement import Terms, is_capturing
from paddle_moe_ops.distributed.dispatcher import Experts, down_of, sizes_of
from paddle_moe_ops.functional._arguments import as_int, as_precision, dtype_name, require_type
from paddle_moe_ops.functional.experts import PackedExperts
from paddle_moe_ops.functional.unquantized import FloatExperts

Options = dict[str, Any]


class Call(NamedTuple):
    """What must be the same on every rank."""

    capacity: int | None  # None in prefill
    dtype: Any
    top_k: int
    hidden_size: int
    num_experts: int
    precision: str
    weigh_inputs: bool
    batch_invariant: bool

    @classmethod
    def of(
        cls, capacity: int | None, x: Tensor, topk_ids: Tensor, num_experts: int, options: Options
    ) -> "Call":
        precision = options.get("precision", "w4a16")
        sizes = topk_ids.shape[-1], x.shape[-1], num_experts
        flags = bool(options.get("weigh_inputs")), bool(options.get("batch_invariant"))
        return cls(capacity, x.dtype, *sizes, precision, *flags)

    def terms(self) -> Terms:
        phase = "prefill" if self.capacity is None else "decode"
        return {"phase": phase, **self._asdict(), "dtype": dtype_name(self.dtype)}


def require_operands(
    x: Tensor, experts: Experts, options: Options, share: range, rank: int
) -> None:
    # The operators check the precision too, but too late to tell the other ranks.
    precision = as_precision(options.get("precision", "w4a16"))
    if not isinstance(experts, FloatExperts):
        require_type("experts", experts, PackedExperts)
        experts._require_serves(precision)
    routed, hidden = sizes_of(experts)
    if routed != len(share):
        raise ValueError(
            f"experts must hold the {len(share)} routed experts of rank {rank}, but holds {routed}"
        )
    require_tensor("x", x)
    if x.shape[-1:] != [hidden]:
        raise ValueError(f"x must have shape [..., {hidden}], but has {list(x.shape)}")


def as_capacity(value: Any) -> int:
    if (capacity := as_int("capacity", value)) <= 0:
        raise ValueError(f"capacity must be positive, but is {capacity}")
    return capacity


def require_room(x: Tensor, capacity: int) -> None:
    if (tokens := math.prod(x.shape[:-1])) > capacity:
        raise ValueError(
            f"x has {tokens} tokens, but the decode capacity is {capacity}: "
            "raise it on every rank, or use prefill"
        )


def tell_the_others(experts: object, send: Callable[[Tensor], object]) -> None:
    """That this rank has refused its arguments. They would wait for it for ever."""
    if isinstance(experts, Experts) and not is_capturing(beside := down_of(experts)):
        with suppress(Exception):  # the caller's own error says more than a failed collective
            send(beside)
