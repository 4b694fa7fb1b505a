"""The steps of a few families' blocks that our operators lack, composed with Paddle's own.

Arithmetic is in float32, since Paddle's CPU kernels lack the 16-bit types.
"""

import paddle
from paddle import Tensor

from paddle_moe_ops import functional as F
from paddle_moe_ops._weights.submodules import EXPERT_SCALES, Router, Tensors
from paddle_moe_ops.checkpoint import MoEConfig
from paddle_moe_ops.functional._arguments import dtype_name
from paddle_moe_ops.functional.route import TopK


def composed_route(
    c: MoEConfig, router: Router, weights: Tensors, x: Tensor, top: TopK, batch_invariant: bool
) -> tuple[Tensor, Tensor]:
    """As `Router.run`, for a block that `is_composed`."""
    if _is_empty(x):
        return router.run(weights, x, top, batch_invariant)
    matrix, bias, correction = router.operands(weights)
    if c.input_norm_eps is None:
        logits = F.router_logits(x, matrix, bias, batch_invariant=batch_invariant)
    else:  # scaling the logits, and not `x`, spares a rounding to 16 bits
        logits = F.router_logits(x, matrix, batch_invariant=batch_invariant)
        logits = logits * _inverse_rms(x, c.input_norm_eps, batch_invariant)
        logits = logits if bias is None else logits + bias
    if c.groups_by_best:
        ids, scores = _route_by_best(logits, top)
    else:
        ids, scores = F.moe_route(logits, correction_bias=correction, **top._asdict())
    if c.expert_scales:
        scores = scores * paddle.gather_nd(weights[EXPERT_SCALES], ids.unsqueeze(-1))
    return ids, scores


def _doubled(top: TopK) -> TopK:
    """For logits in which each expert stands twice. A softmax then gives each copy half."""
    halves = top.renormalize or top.scoring == "softmax"
    factor = top.routed_scaling_factor * (1 + halves)
    return top._replace(top_k=2 * top.top_k, routed_scaling_factor=factor)


def _route_by_best(logits: Tensor, top: TopK) -> tuple[Tensor, Tensor]:
    """`moe_route` ranks a group by its two best scores. With each twice, both are the best."""
    twice = paddle.stack([logits, logits], -1).flatten(-2)
    ids, scores = F.moe_route(twice, **_doubled(top)._asdict())
    # Ties go to the lower id, so an expert's two copies are neighbours.
    return ids[..., ::2] // 2, scores[..., ::2].clone()


def rms_norm(x: Tensor, gain: Tensor, eps: float, batch_invariant: bool) -> Tensor:
    if _is_empty(x):
        return x
    return (x.astype("float32") * _inverse_rms(x, eps, batch_invariant) * gain).astype(x.dtype)


def _inverse_rms(x: Tensor, eps: float, batch_invariant: bool) -> Tensor:
    """float32 `[..., 1]`."""
    squares, hidden = x.astype("float32").square(), x.shape[-1]
    if not batch_invariant:
        return paddle.rsqrt(squares.mean(-1, keepdim=True) + eps)
    # Paddle's order of adding follows the batch. Our operator's does not, but takes 16 bits.
    if dtype_name(x.dtype).lower() != "float32":
        squares = squares.astype("bfloat16")  # which, unlike float16, has the range
    ones = paddle.ones([1, hidden], "float32").astype(squares.dtype)
    total = F.router_logits(squares, ones, batch_invariant=True)
    # On the CPU, float32's root is approximate in whole vectors, and exact in the rest.
    return paddle.rsqrt((total / hidden + eps).astype("float64")).astype("float32")


def image_mask(x: Tensor, token_type_ids: Tensor) -> Tensor:
    """bool `[..., 1]`."""
    if not paddle.is_tensor(token_type_ids):
        raise TypeError(f"token_type_ids must be a tensor, but is {type(token_type_ids).__name__}")
    # While tracing, a size that is not known is a tensor itself.
    if paddle.in_dynamic_mode() and list(token_type_ids.shape) != list(x.shape[:-1]):
        raise ValueError(
            f"token_type_ids must have shape {list(x.shape[:-1])}, "
            f"but has {list(token_type_ids.shape)}"
        )
    return token_type_ids.astype("bool").unsqueeze(-1)


def only(chosen: Tensor, ids: Tensor) -> Tensor:
    """The other tokens get the id -1, which no expert serves."""
    return ids if _is_empty(ids) else (ids + 1) * chosen.astype(ids.dtype) - 1


def _is_empty(x: Tensor) -> bool:
    """Paddle 2's kernels refuse a tensor without elements."""
    return bool(paddle.in_dynamic_mode() and 0 in x.shape)
