"""Choosing each token's experts."""

from typing import NamedTuple

from paddle import Tensor

from paddle_moe_ops import _native
from paddle_moe_ops.functional._arguments import as_float, as_int, require_type


class TopK(NamedTuple):
    """The options of `moe_route`, in the order of the operators' attributes."""

    top_k: int
    scoring: str
    n_group: int = 1
    topk_group: int = 1
    renormalize: bool = False
    routed_scaling_factor: float = 1.0

    @classmethod
    def of(
        cls, top_k: int, scoring: str, n_group: int, kept: int, renormalize: bool, factor: float
    ) -> "TopK":
        """From a user's values, whose types it checks."""
        require_type("scoring", scoring, str)
        groups = as_int("n_group", n_group), as_int("topk_group", kept)
        factor = as_float("routed_scaling_factor", factor)
        return cls(as_int("top_k", top_k), scoring, *groups, bool(renormalize), factor)


def router_logits(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, batch_invariant: bool = False
) -> Tensor:
    """`x @ weight.T + bias` in float32: logits rounded to 16 bits would reroute some tokens.

    Args:
        x: bfloat16 or float16 `[..., H]`; on the CPU also float32.
        weight: bfloat16, float16 or float32 `[E, H]`.
        bias: float32 `[E]`.
        batch_invariant: as for `fused_moe`. `moe_route` always is.
    """
    tensors = {"x": x, "weight": weight, "bias": bias}
    return _native.call("router_logits_v2", tensors, bool(batch_invariant), optional=("bias",))[0]


def moe_route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    correction_bias: Tensor | None = None,
    n_group: int = 1,
    topk_group: int = 1,
    renormalize: bool = True,
    routed_scaling_factor: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Return int32 ids and float32 weights `[..., top_k]`: best first, ties to the lower id.

    Args:
        logits: float32, bfloat16 or float16 `[..., E]`.
        top_k: experts for each token.
        scoring: "softmax", "sigmoid" or "sqrtsoftplus", which turns logits into scores.
        correction_bias: float32 `[E]`, added to the scores for the choice but not for the weights.
        n_group: the experts form this many equal groups, ranked by their two best biased scores.
        topk_group: only this many groups are chosen from.
        renormalize: divide the chosen scores by their sum.
        routed_scaling_factor: then multiply them by this.
    """
    top = TopK.of(top_k, scoring, n_group, topk_group, renormalize, routed_scaling_factor)
    tensors = {"logits": logits, "correction_bias": correction_bias}
    ids, weights = _native.call("route", tensors, *top, optional=("correction_bias",))
    return ids, weights


def moe_hash_route(
    logits: Tensor,
    token_ids: Tensor,
    table: Tensor,
    *,
    scoring: str = "sqrtsoftplus",
    renormalize: bool = True,
    routed_scaling_factor: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Like `moe_route`, but a token's experts are `table[token_id]`, as in DeepSeek-V4.

    A token id or an entry that is out of range gives the id -1 and the weight 0.

    Args:
        logits: float32, bfloat16 or float16 `[..., E]`, whose scores weigh those experts.
        token_ids: int32 or int64 `[...]`.
        table: int32 `[V, top_k]`.

    The other arguments are those of `moe_route`.
    """
    require_type("scoring", scoring, str)
    factor = as_float("routed_scaling_factor", routed_scaling_factor)
    tensors = {"logits": logits, "token_ids": token_ids, "table": table}
    ids, weights = _native.call("hash_route", tensors, scoring, bool(renormalize), factor)
    return ids, weights


def run_router(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    correction_bias: Tensor | None,
    top: TopK,
    *,
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """`router_logits` and `moe_route` as one operator, in which their kernels overlap."""
    tensors = {"x": x, "weight": weight, "bias": bias, "correction_bias": correction_bias}
    ids, weights = _native.call(
        "router", tensors, *top, bool(batch_invariant), optional=("bias", "correction_bias")
    )
    return ids, weights
