"""NVFP4 tensors in the layout of checkpoints."""

import numbers
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_moe_ops import _native
from paddle_moe_ops._autograd import refuse_gradient, wants_gradient
from paddle_moe_ops._format import BLOCK_SIZE, require_method
from paddle_moe_ops.functional._arguments import dtype_name, require_dtype, require_type


class NVFP4Tensor:
    """Matrices `[..., N, K]` whose elements are code * block scale * global scale.

    Args:
        codes: uint8 `[..., N, K / 2]`. Two E2M1 codes a byte, the even element in the low nibble.
        scales: `[..., N, K / 16]`, not swizzled. float8_e4m3fn or its bytes; kept as uint8.
        global_scale: a float32 multiplier, `[...]` for each matrix or `[..., N]` for each row.
    """

    codes: Tensor
    scales: Tensor
    global_scale: Tensor
    # Stands for the source in autograd's graph, if that wanted a gradient. The three tensors stay
    # leaves: they may become a model's buffers, and Paddle can copy no other kind.
    _history: Tensor | None = None

    def __init__(self, codes: Tensor, scales: Tensor, global_scale: Tensor) -> None:
        require_dtype("codes", codes, ("uint8",))
        require_dtype("scales", scales, ("float8_e4m3fn", "uint8"))
        require_dtype("global_scale", global_scale, ("float32",))
        if codes.ndim < 2 or 2 * codes.shape[-1] % BLOCK_SIZE:
            raise ValueError(
                "codes must have shape [..., N, K / 2] with K a multiple of 16, "
                f"but has {list(codes.shape)}"
            )
        *rows, half_k = codes.shape
        if list(scales.shape) != (expected := [*rows, 2 * half_k // BLOCK_SIZE]):
            raise ValueError(f"scales must have shape {expected}, but has {list(scales.shape)}")
        if list(global_scale.shape) not in (rows[:-1], rows):
            raise ValueError(
                f"global_scale must have shape {rows[:-1]} (one for each matrix) or {rows} "
                f"(one for each row), but has {list(global_scale.shape)}"
            )
        if dtype_name(scales.dtype) != "uint8":
            scales = _native.call("copy", {"scales": scales})[0]
        self.codes, self.scales, self.global_scale = codes, scales, global_scale

    @property
    def shape(self) -> list[int]:
        """`[..., N, K]`, in elements."""
        return [*self.codes.shape[:-1], 2 * self.codes.shape[-1]]

    def _made_from(self, source: Tensor) -> "NVFP4Tensor":
        if wants_gradient(source):
            self._history = paddle.to_tensor(np.zeros(1, np.float32), place=paddle.CPUPlace())
            refuse_gradient("nvfp4_quantize", [self._history], [source])
        return self

    def _passed_to(self, result: Tensor) -> Tensor:
        """Makes `backward` through `result` raise, if the source wanted a gradient."""
        if self._history is not None:
            refuse_gradient("nvfp4_quantize", [result], [result, self._history])
        return result

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_history"}

    def __repr__(self) -> str:
        return f"NVFP4Tensor(shape={self.shape}, place={self.codes.place})"


def nvfp4_quantize(
    x: Tensor, *, global_scale: Tensor | float | None = None, method: str = "nearest"
) -> NVFP4Tensor:
    """Quantize `x`, by default to the bytes that NVIDIA ModelOpt gives.

    Args:
        x: bfloat16, float16 or float32 `[..., N, K]`, with K a multiple of 16.
        global_scale: a positive number, or a tensor of them as in `NVFP4Tensor`, whose values
            cannot be checked without a sync. By default each matrix gets its largest
            magnitude over 2688, or 1 if it is all zeros.
        method: how a block's scale is chosen. "nearest" is ModelOpt's rule. "search" also tries
            the 2 scales below that one and the 6 above, and keeps the one with the least squared
            error. Either gives the same bytes on the CPU and on a GPU.
    """
    require_method(method)
    scale = global_scale
    if global_scale is None or isinstance(global_scale, numbers.Real):
        scale = _native.call("global_scale", {"x": x}, _given_scale(global_scale))[0]
    operator = "quantize_search" if method == "search" else "quantize"
    codes, scales = _native.call(operator, {"x": x, "global_scale": scale})
    return NVFP4Tensor(codes, scales, scale)._made_from(x)


def _given_scale(value: Any) -> float:
    """The operator's attribute, in which 0 asks for the default."""
    if value is None:
        return 0.0
    float32 = np.finfo(np.float32)
    if not float(float32.smallest_subnormal) <= value <= float(float32.max):
        raise ValueError(f"global_scale must be positive and finite in float32, but is {value}")
    return float(value)


def nvfp4_dequantize(q: NVFP4Tensor, dtype: Any = "float32") -> Tensor:
    """Decode `q` to float32, bfloat16 or float16 `[..., N, K]`."""
    require_type("q", q, NVFP4Tensor)
    tensors = {"codes": q.codes, "scales": q.scales, "global_scale": q.global_scale}
    return q._passed_to(_native.call("dequantize", tensors, dtype_name(dtype))[0])
