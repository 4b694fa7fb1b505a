"""Products with packed weights: `x @ weight.T + bias`, summed in float32."""

from typing import Any

from paddle import Tensor

from paddle_moe_ops import _native
from paddle_moe_ops.functional._arguments import dtype_name, require_type
from paddle_moe_ops.functional.pack import PackedWeight
from paddle_moe_ops.functional.quantize import NVFP4Tensor

_COUNTS = {"dense": "counts", "contiguous": "group_sizes", "masked": "masked_m"}


def _gemm(
    grouping: str,
    x: Tensor | NVFP4Tensor,
    weight: PackedWeight,
    counts: Tensor | None,
    bias: Tensor | None,
    dtype: Any,
) -> Tensor:
    require_type("weight", weight, PackedWeight)
    if isinstance(x, NVFP4Tensor):
        rows = {"x": x.codes, "x.scales": x.scales, "x.global_scale": x.global_scale}
        result = dtype_name("bfloat16" if dtype is None else dtype)
    elif dtype is None:
        rows, result = {"x": x, "x.scales": None, "x.global_scale": None}, ""
    else:
        raise ValueError(f"dtype must be None unless x is an NVFP4Tensor, but is {dtype}")
    out = _native.call(
        "gemm",
        {**rows, _COUNTS[grouping]: counts, "bias": bias},
        weight._tiles,
        weight._global_scales[0],
        weight._rows,
        weight._k,
        _native.LAYOUT_VERSION,
        grouping,
        result,
        optional=("x.scales", "x.global_scale", "counts", "bias"),
    )[0]
    return x._passed_to(out) if isinstance(x, NVFP4Tensor) else out


def nvfp4_linear(
    x: Tensor | NVFP4Tensor, weight: PackedWeight, bias: Tensor | None = None, *, dtype: Any = None
) -> Tensor:
    """Multiply `[..., K]` by one matrix, and return `[..., N]`.

    Args:
        x: bfloat16 or float16, and on the CPU also float32. Or an `NVFP4Tensor`.
        weight: `[N, K]`, from `pack_weight`.
        bias: bfloat16, float16 or float32 `[N]`.
        dtype: of the result, if `x` is an `NVFP4Tensor`: bfloat16 by default. Any other `x` gives
            the result its own.
    """
    return _gemm("dense", x, weight, None, bias, dtype)


def nvfp4_grouped_gemm(
    x: Tensor | NVFP4Tensor,
    weight: PackedWeight,
    group_sizes: Tensor,
    *,
    bias: Tensor | None = None,
    dtype: Any = None,
) -> Tensor:
    """Multiply each group of the rows of `[R, K]` by its own matrix, and return `[R, N]`.

    Args:
        x: the groups' rows end to end, unpadded. Its types are those of `nvfp4_linear`.
        weight: `[E, N, K]`, from `pack_weight`.
        group_sizes: int32 or int64 `[E]`. A negative size counts as 0, and groups stop at row R.
            Rows after the last group are zeros in the result.
        bias: `[E, N]`.
        dtype: as for `nvfp4_linear`.
    """
    return _gemm("contiguous", x, weight, group_sizes, bias, dtype)


def nvfp4_grouped_gemm_masked(
    x: Tensor | NVFP4Tensor,
    weight: PackedWeight,
    masked_m: Tensor,
    *,
    bias: Tensor | None = None,
    dtype: Any = None,
) -> Tensor:
    """Multiply `x[e, :masked_m[e]]` by matrix `e`, and return `[E, M, N]`.

    Rows past the mask are not used, and in the result they are not written: they may hold NaN.

    Args:
        x: `[E, M, K]`. Its types are those of `nvfp4_linear`.
        weight: `[E, N, K]`, from `pack_weight`.
        masked_m: int32 or int64 `[E]`, clamped to 0 and M.
        bias: `[E, N]`.
        dtype: as for `nvfp4_linear`.
    """
    return _gemm("masked", x, weight, masked_m, bias, dtype)
