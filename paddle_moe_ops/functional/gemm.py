"""Products with packed weights: `x @ weight.T + bias`, summed in float32."""

from typing import Any

from paddle import Tensor

from paddle_moe_ops import _native
from paddle_moe_ops.functional._arguments import dtype_name, require_type
from paddle_moe_ops.functional._out import call_into
from paddle_moe_ops.functional.pack import PackedWeight
from paddle_moe_ops.functional.quantize import NVFP4Tensor

_COUNTS = {"dense": "counts", "contiguous": "group_sizes", "masked": "masked_m"}
_OPTIONAL = ("x.scales", "x.global_scale", "counts", "bias")


def _gemm(
    grouping: str,
    x: Tensor | NVFP4Tensor,
    weight: PackedWeight,
    counts: Tensor | None,
    bias: Tensor | None,
    dtype: Any,
    precision: str,
    batch_invariant: bool,
    out: Tensor | None,
) -> Tensor:
    require_type("weight", weight, PackedWeight)
    weight._require_serves("weight", precision)
    if isinstance(x, NVFP4Tensor):
        if precision == "w4a8":
            raise ValueError("precision 'w4a8' rounds x itself, so x must not be an NVFP4Tensor")
        rows = {"x": x.codes, "x.scales": x.scales, "x.global_scale": x.global_scale}
        result = dtype_name("bfloat16" if dtype is None else dtype)
    elif precision == "w4a4":
        raise ValueError("precision 'w4a4' needs x from nvfp4_quantize_activations")
    elif dtype is None:
        rows, result = {"x": x, "x.scales": None, "x.global_scale": None}, ""
    else:
        raise ValueError(f"dtype must be None unless x is an NVFP4Tensor, but is {dtype}")
    tensors = {**rows, _COUNTS[grouping]: counts, "bias": bias}
    rest = (
        weight._tiles,
        weight._global_scales[0],
        weight._rows,
        weight._k,
        _native.LAYOUT_VERSION,
        grouping,
        result,
        weight._w4a8,
        bool(batch_invariant),
    )
    if out is not None:
        history = x._history if isinstance(x, NVFP4Tensor) else None
        return call_into(out, "gemm_v2", tensors, *rest, optional=_OPTIONAL, history=history)
    out = _native.call("gemm_v2", tensors, *rest, optional=_OPTIONAL)[0]
    return x._passed_to(out) if isinstance(x, NVFP4Tensor) else out


def nvfp4_linear(
    x: Tensor | NVFP4Tensor,
    weight: PackedWeight,
    bias: Tensor | None = None,
    *,
    dtype: Any = None,
    precision: str = "w4a16",
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Multiply `[..., K]` by one matrix, and return `[..., N]`.

    Args:
        x: bfloat16 or float16, and on the CPU also float32. Or an `NVFP4Tensor`.
        weight: `[N, K]`, from `pack_weight`.
        bias: bfloat16, float16 or float32 `[N]`.
        dtype: of the result, if `x` is an `NVFP4Tensor`: bfloat16 by default. Any other `x` gives
            the result its own.
        precision: "w4a8", for a weight that was packed for it, rounds both operands to FP8.
            Otherwise the type of `x` decides between "w4a16" and "w4a4".
        batch_invariant: make a row's bits depend on that row alone, and not on the number or the
            order of the rows. On a GPU that costs some speed.
        out: written and returned, in place of a new tensor. It must be contiguous and aligned to
            16 bytes, and overlap no input. Not in a static graph.
    """
    return _gemm("dense", x, weight, None, bias, dtype, precision, batch_invariant, out)


def nvfp4_grouped_gemm(
    x: Tensor | NVFP4Tensor,
    weight: PackedWeight,
    group_sizes: Tensor,
    *,
    bias: Tensor | None = None,
    dtype: Any = None,
    precision: str = "w4a16",
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Multiply each group of the rows of `[R, K]` by its own matrix, and return `[R, N]`.

    Args:
        x: the groups' rows end to end, unpadded. Its types are those of `nvfp4_linear`.
        weight: `[E, N, K]`, from `pack_weight`.
        group_sizes: int32 or int64 `[E]`. A negative size counts as 0, and groups stop at row R.
            Rows after the last group are zeros in the result.
        bias: `[E, N]`.

    The other keywords are those of `nvfp4_linear`.
    """
    return _gemm("contiguous", x, weight, group_sizes, bias, dtype, precision, batch_invariant, out)


def nvfp4_grouped_gemm_masked(
    x: Tensor | NVFP4Tensor,
    weight: PackedWeight,
    masked_m: Tensor,
    *,
    bias: Tensor | None = None,
    dtype: Any = None,
    precision: str = "w4a16",
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Multiply `x[e, :masked_m[e]]` by matrix `e`, and return `[E, M, N]`.

    Rows past the mask are not used, and in the result they are not written: they may hold NaN,
    or what `out` held.

    Args:
        x: `[E, M, K]`. Its types are those of `nvfp4_linear`.
        weight: `[E, N, K]`, from `pack_weight`.
        masked_m: int32 or int64 `[E]`, clamped to 0 and M.
        bias: `[E, N]`.

    The other keywords are those of `nvfp4_linear`.
    """
    return _gemm("masked", x, weight, masked_m, bias, dtype, precision, batch_invariant, out)
