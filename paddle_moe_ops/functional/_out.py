"""Running an operator into the caller's `out`."""

from collections.abc import Container

import paddle
from paddle import Tensor

from paddle_moe_ops import _native
from paddle_moe_ops._autograd import backward_must_raise, refuse_gradient, wants_gradient
from paddle_moe_ops.functional._inplace import clone


def call_into(
    out: Tensor,
    op: str,
    tensors: dict[str, Tensor | None],
    *rest: object,
    optional: Container[str] = (),
    history: Tensor | None = None,
) -> Tensor:
    """As `_native.call`, but writes the one result to `out`, and returns that.

    This checks what the native code cannot see: tracing, strides and autograd. `history` is one
    more input for autograd alone.
    """
    _native.require_tensor("out", out)
    if not paddle.in_dynamic_mode():
        raise ValueError(
            "out must be None in a static graph, where Paddle could drop or reorder the write: "
            "use the result that is returned"
        )
    if not out.is_contiguous():
        raise ValueError(f"out must be contiguous, but is a view with strides {list(out.strides)}")
    sources = [t for t in (*tensors.values(), history) if wants_gradient(t)]
    _require_no_silent_gradient(out, bool(sources))
    dense = [
        None if tensor is None and name in optional else _dense(name, tensor, out)
        for name, tensor in tensors.items()
    ]
    _native.call(f"{op}_into", {}, out, *dense, *rest)
    refuse_gradient(op, [out], sources)
    return out


def _require_no_silent_gradient(out: Tensor, inputs_want_gradient: bool) -> None:
    # One that an earlier call has written passes, so that a buffer can be used again.
    if wants_gradient(out) and not backward_must_raise(out):
        raise ValueError(
            "out needs a gradient, but the operator has none: call it under paddle.no_grad()"
        )
    # Paddle does not pass the history of a view on to its base.
    if inputs_want_gradient and 0 not in out.shape and not _native.Memory(out).has_one_owner():
        raise ValueError(
            "an input needs a gradient, and out shares its memory with another tensor, through "
            "which backward would lose that in silence: call the operator under paddle.no_grad()"
        )


def _dense(name: str, tensor: Tensor, out: Tensor) -> Tensor:
    """A strided input is copied, so the native code could not tell that `out` overlaps it."""
    _native.require_tensor(name, tensor)
    if tensor.is_contiguous():
        return tensor
    if tensor._is_initialized() and out._is_initialized():
        first, second = _span(tensor), _span(out)
        if max(first.start, second.start) < min(first.stop, second.stop):
            raise ValueError(f"out must not overlap {name}")
    return clone(tensor)


def _span(tensor: Tensor) -> range:
    """The addresses from its lowest byte to its highest. A stride may be negative."""
    if 0 in tensor.shape:
        return range(0)
    size, origin = tensor.element_size(), tensor.data_ptr()
    reaches = [(n - 1) * step * size for n, step in zip(tensor.shape, tensor.strides, strict=True)]
    below, above = sum(min(r, 0) for r in reaches), sum(max(r, 0) for r in reaches)
    return range(origin + below, origin + above + size)
