"""Rotary position embedding of some of each head's channels."""

import paddle
from paddle import Tensor
from paddle.base.framework import EagerParamBase

from paddle_moe_ops import _native
from paddle_moe_ops._autograd import backward_must_raise, refuse_gradient, wants_gradient
from paddle_moe_ops.functional._arguments import as_int, dtype_name, require_type

_FILL_THE_ROW = -1


def fused_partial_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate the last P channels of each head, as Paddle's operator of this name does.

    They are read as adjacent pairs and written as two halves. Each product and each sum is rounded
    to the dtype of `x`, which alone gets a gradient: `backward` raises if a table is being learned.

    Args:
        x: bfloat16, float16 or float32 `[B, S, H, D]`.
        cos: `[1, S, 1, P]`, in the dtype of `x`: an entry for each rotary channel of the result.
        sin: the same.
    """
    out = _native.call("partial_rope", {"x": x, "cos": cos, "sin": sin})[0]
    if _is_learned(cos) or _is_learned(sin):
        refuse_gradient("the tables of fused_partial_rope", [out], [out, cos, sin])
    return out


def _is_learned(table: Tensor) -> bool:
    """Paddle's operator lets a plain leaf ask for a gradient, and leaves its `grad` None."""
    return wants_gradient(table) and (isinstance(table, EagerParamBase) or not table.is_leaf)


def fused_partial_rope_(
    x: Tensor,
    position_ids: Tensor,
    cos_sin_cache: Tensor,
    *,
    head_dim: int,
    rotary_offset: int = 0,
    order: str = "neox",
    start: int = 0,
    num_heads: int | None = None,
    key: Tensor | None = None,
    key_start: int = 0,
    key_num_heads: int | None = None,
    key_head_dim: int | None = None,
    key_rotary_offset: int | None = None,
) -> None:
    """Rotate P channels of each head of `x`, and of `key`, in place and in one launch.

    The arithmetic is float32, with one rounding to the dtype of `x`. There is no gradient.

    Args:
        x: bfloat16, float16 or float32 `[T, width]`, contiguous: a whole projection, not a slice
            of its columns. Axes after those of `position_ids` count as one row.
        position_ids: int32 or int64 `[T]`. A token whose position is outside the table, such as
            -1, is left as it is.
        cos_sin_cache: `[positions, P]`, float32 or in the dtype of `x`. A row has P / 2 cosines,
            then P / 2 sines.
        head_dim: columns from one head to the next.
        rotary_offset: the first rotary channel of a head.
        order: "neox" pairs channel i with P / 2 + i, and "interleaved" 2i with 2i + 1.
            "interleaved_to_halves" reads the second way and writes the first.
        start: the column where the first head begins.
        num_heads: by default, the heads fill the row from `start` on.
        key: more heads for the same tokens, in the dtype of `x`. It may be `x` itself, or
            have no columns.
        key_start: as `start`, for `key`.
        key_num_heads: as `num_heads`, for `key`.
        key_head_dim: `head_dim` by default.
        key_rotary_offset: `rotary_offset` by default.
    """
    require_type("order", order, str)
    _require_writable("x", x)
    x_layout, key_layout = _layout("", start, num_heads, head_dim, rotary_offset), []
    if key is not None:
        _require_writable("key", key)
        key_layout = _layout(
            "key_",
            key_start,
            key_num_heads,
            head_dim if key_head_dim is None else key_head_dim,
            rotary_offset if key_rotary_offset is None else key_rotary_offset,
        )
    elif (key_start, key_num_heads, key_head_dim, key_rotary_offset) != (0, None, None, None):
        raise ValueError("the key_* arguments describe key, but key is None")
    key = _unless_it_has_no_columns(key, key_layout, x, position_ids)
    results = _native.call(
        "partial_rope_inplace",
        {"x": x, "key": key, "position_ids": position_ids, "cos_sin_cache": cos_sin_cache},
        order,
        x_layout,
        key_layout,
        optional=("key",),
    )
    if not paddle.in_dynamic_mode():
        _rebind(x, results[0])
        if key is not None:
            _rebind(key, results[1])
    elif not cos_sin_cache.stop_gradient:
        rotated = [t for t in (x, key) if t is not None and t.stop_gradient]
        refuse_gradient("fused_partial_rope_", rotated, [cos_sin_cache])


@paddle.jit.not_to_static  # type: ignore[untyped-decorator]
def _unless_it_has_no_columns(
    key: Tensor | None, layout: list[int], x: Tensor, position_ids: Tensor
) -> Tensor | None:
    """Such a key is checked here and left out, since Paddle's registry would take it for None."""
    if key is None or 0 not in key.shape:
        return key
    _native.require_tensor("position_ids", position_ids)
    shape, tokens = list(key.shape), list(position_ids.shape)
    if 0 not in shape[len(tokens) :]:
        return key
    if key.dtype != x.dtype:
        raise TypeError(f"key must be {dtype_name(x.dtype)}, but is {dtype_name(key.dtype)}")
    # A static graph has -1 for a size that it does not know.
    if any(-1 != rows != wanted != -1 for rows, wanted in zip(shape, tokens, strict=False)):
        raise ValueError(
            f"key must have a row for each of position_ids {tokens}, but has shape {shape}"
        )
    for name, value in zip(("key_start", "key_num_heads"), layout, strict=False):
        if value != 0 and (name, value) != ("key_num_heads", _FILL_THE_ROW):
            raise ValueError(f"{name} must be 0, since key has no columns, but is {value}")
    return None


def _layout(
    prefix: str, start: int, num_heads: int | None, head_dim: int, rotary_offset: int
) -> list[int]:
    if num_heads is None:
        num_heads = _FILL_THE_ROW
    elif (num_heads := as_int(f"{prefix}num_heads", num_heads)) < 0:
        raise ValueError(f"{prefix}num_heads must not be negative, but is {num_heads}")
    return [
        as_int(f"{prefix}start", start),
        num_heads,
        as_int(f"{prefix}head_dim", head_dim),
        as_int(f"{prefix}rotary_offset", rotary_offset),
    ]


def _require_writable(name: str, tensor: Tensor) -> None:
    """Refuse what would go wrong in silence. The native code sees neither strides nor autograd."""
    _native.require_tensor(name, tensor)
    if not paddle.in_dynamic_mode():
        if paddle.pir.get_current_insertion_point().block().parent_op.name() != "builtin.module":
            raise ValueError(
                "fused_partial_rope_ cannot be traced inside an `if` or a loop that depends on a "
                "tensor or an unknown size, where Paddle would lose the rotation. An empty batch "
                "needs no guard"
            )
        return
    if not tensor.is_contiguous():
        raise ValueError(
            f"{name} must be contiguous, but is a strided view, of which Paddle would rotate a "
            "copy: pass the whole tensor, and say where its heads are"
        )
    # The result of one of our layers passes, so that a model need not run under no_grad.
    if not tensor.stop_gradient and paddle.is_grad_enabled() and not backward_must_raise(tensor):
        raise ValueError(
            f"{name} needs a gradient, but fused_partial_rope_ has none: call it under "
            "paddle.no_grad(), or use fused_partial_rope"
        )


def _rebind(value: Tensor, result: Tensor) -> None:
    """Make traced code read `result` for `value` from here on, as it does after `value[i] = ...`.

    `paddle.jit.save` drops an operator whose results nothing reads, even one that works in place.
    """
    from paddle.jit.dy2static.parameter_recorder import _global_inplace_map  # not in Paddle 2.6

    _global_inplace_map.add(paddle.static.default_main_program(), value, result)
