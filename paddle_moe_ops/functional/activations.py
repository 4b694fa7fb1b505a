"""Activations in NVFP4, and the layout that Blackwell's kernels give block scales."""

from paddle import Tensor

from paddle_moe_ops import _native
from paddle_moe_ops._autograd import refuse_gradient
from paddle_moe_ops.functional._arguments import as_int
from paddle_moe_ops.functional.quantize import NVFP4Tensor


def nvfp4_quantize_activations(
    x: Tensor, global_scale: Tensor, masked_m: Tensor | None = None, *, silu_and_mul: bool = False
) -> NVFP4Tensor:
    """Quantize as W4A4 serving does. Unlike `nvfp4_quantize`, this lets a block scale be 0.

    Args:
        x: bfloat16, float16 or float32 `[..., M, K]`; with a mask, `[E, M, K]`.
        global_scale: the checkpoint's `input_scale`, as in `NVFP4Tensor`. It must be positive.
        masked_m: int32 or int64 `[E]`, clamped to 0 and M. Rows past it are not read or written.
        silu_and_mul: the rows of `x` are gate then up, 2K in all. Quantize `silu(gate) * up`,
            after rounding it to the dtype of `x`.
    """
    tensors = {"x": x, "global_scale": global_scale, "masked_m": masked_m}
    codes, scales = _native.call(
        "quantize_rows", tensors, bool(silu_and_mul), False, False, optional=("masked_m",)
    )
    refuse_gradient("nvfp4_quantize_activations", [codes], [x])
    return NVFP4Tensor(codes, scales, global_scale)


def swizzle_scales(scales: Tensor) -> Tensor:
    """Put block scales `[..., rows, columns]`, float8 or bytes, in the 128x4 layout, as uint8.

    The result's shape has rows padded to 128 and columns to 4, with zeros.
    """
    return _native.call("swizzle", {"scales": scales})[0]


def unswizzle_scales(scales: Tensor, rows: int, columns: int) -> Tensor:
    """Undo `swizzle_scales`, and return uint8 `[..., rows, columns]`."""
    sizes = as_int("rows", rows), as_int("columns", columns)
    return _native.call("unswizzle", {"scales": scales}, *sizes)[0]
