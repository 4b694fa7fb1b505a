"""A whole MoE block as one operator, for the layers."""

import paddle
from paddle import Tensor

from paddle_moe_ops import _native
from paddle_moe_ops.functional.experts import PackedExperts
from paddle_moe_ops.functional.route import TopK
from paddle_moe_ops.functional.unquantized import FloatExperts


def can_run_block(x: object) -> bool:
    """The operator is not in Paddle's registry, which alone traces and makes inputs dense."""
    if not (paddle.in_dynamic_mode() and isinstance(x, Tensor)):
        return False
    return bool(x.is_contiguous() and x._is_initialized())


def moe_block(
    x: Tensor,
    router: tuple[Tensor, Tensor | None, Tensor | None],
    top: TopK,
    experts: PackedExperts,
    *,
    precision: str,
    shared_gate: Tensor | None,
    float_shared: FloatExperts | None,
    weigh_inputs: bool,
    batch_invariant: bool,
) -> Tensor:
    """`run_router`, the shared experts and `fused_moe`. All weights must be dense.

    Args:
        x: `[..., H]`, which `can_run_block` must have accepted.
        router: its weight, its bias and its correction bias.
        top: how it chooses.
        experts: the routed ones, and any shared ones of NVFP4.
        shared_gate: `[1, H]`. The sigmoid of its product with a token weighs the shared experts.
        float_shared: one MLP with no biases, and with the activation of `experts`.

    The other keywords are those of `fused_moe`.
    """
    return _native.call(
        "moe_block",
        {"x": x},
        *router,
        *top,
        shared_gate,
        *((None, None, None) if float_shared is None else float_shared.weights),
        *experts._operands(precision),
        bool(weigh_inputs),
        bool(batch_invariant),
    )[0]
