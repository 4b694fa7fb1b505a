"""Loads the native code, and calls its operators."""

import ctypes
import importlib.util
import re
from collections.abc import Container
from functools import partial
from types import ModuleType

import paddle
from paddle import Tensor
from paddle.utils.cpp_extension import load_op_meta_info_and_register_op

from paddle_moe_ops import _build
from paddle_moe_ops._autograd import is_recording, refuse_gradient

_built = _build.build()


def _load() -> ModuleType:
    ctypes.CDLL(str(_built.kernels))
    load_op_meta_info_and_register_op(str(_built.binding))
    spec = importlib.util.spec_from_file_location("paddle_moe_binding", _built.binding)
    assert spec is not None
    return importlib.util.module_from_spec(spec)


_module = _load()
_run_registered = (
    getattr(paddle._C_ops, "_run_custom_op", None) or paddle.base.core.eager._run_custom_op
)
_TAGGED_ERROR = re.compile(r"paddle_moe_ops (Value|Type|Runtime|Memory)Error: (.*)")
_ERRORS = {"Value": ValueError, "Type": TypeError, "Runtime": RuntimeError, "Memory": MemoryError}
# CUDA's words for a driver that is older than the toolkit.
_OLD_DRIVER = re.compile(r"driver version is insufficient|unsupported toolchain")

LAYOUT_VERSION: int = _module.LAYOUT_VERSION
REFUSAL_ID: int = _module.REFUSAL_ID
Memory = _module.Memory
HAS_CUDA = _built.has_cuda
if HAS_CUDA:
    PeerMemory, PeerCall = _module.PeerMemory, _module.PeerCall

# `backward` raises at the float results of every other operator. These handle memory and weights,
# or see to their own gradients.
_OUTSIDE_AUTOGRAD = frozenset(
    {
        "copy",
        "empty_like",
        "empty_rows",
        "global_scale",
        "partial_rope",
        "partial_rope_inplace",
        "view",
    }
)
_FLOATS = (paddle.bfloat16, paddle.float16, paddle.float32)


def call(
    op: str, tensors: dict[str, Tensor | None], *rest: object, optional: Container[str] = ()
) -> list[Tensor]:
    """Run an operator on the caller's `tensors`, by name, followed by arguments known to be right.

    Only the tensors named in `optional` may be None.
    """
    direct, has_history = getattr(_module, op, None), False
    for name, tensor in tensors.items():
        if tensor is None and name in optional:
            continue
        if isinstance(tensor, Tensor):
            has_history = has_history or not tensor.stop_gradient
            if tensor.is_contiguous() and tensor._is_initialized():
                continue
        # Only the registry traces, and makes inputs dense.
        require_tensor(name, tensor)
        _refuse_if_dropped(name, tensors, optional)
        direct = None
    try:
        run = direct or partial(_run_registered, f"moe_ops_{op}")
        outputs: list[Tensor] = run(*tensors.values(), *rest)
    except (OSError, RuntimeError) as error:
        if _OLD_DRIVER.search(str(error)) and (
            problem := _build.driver_problem(_built.kernels, ptx="toolchain" in str(error))
        ):
            raise RuntimeError(problem) from error
        if tagged := _TAGGED_ERROR.search(str(error)):
            kind = "Memory" if tagged[2].startswith("CUDA: out of memory") else tagged[1]
            raise _ERRORS[kind](tagged[2]) from None
        if "ResourceExhausted" in str(error):  # Paddle translates it only for its own entries
            raise MemoryError(str(error)) from None
        raise
    if has_history and op not in _OUTSIDE_AUTOGRAD and is_recording():
        refuse_gradient(op, [out for out in outputs if out.dtype in _FLOATS], tensors.values())
    return outputs


def _refuse_if_dropped(
    name: str, tensors: dict[str, Tensor | None], optional: Container[str]
) -> None:
    """The registry takes an empty optional tensor for None, which only an empty batch excuses."""
    shapes = {key: getattr(tensor, "shape", ()) for key, tensor in tensors.items()}
    empty = [key for key, shape in shapes.items() if 0 in shape]
    if name in empty and all(key in optional for key in empty):
        raise ValueError(f"{name} must not be empty, but has shape {list(shapes[name])}")


def require_tensor(name: str, value: object) -> None:
    if not paddle.is_tensor(value):
        raise TypeError(f"{name} must be a paddle.Tensor, but is {type(value).__name__}")
