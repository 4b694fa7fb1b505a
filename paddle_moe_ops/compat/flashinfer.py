"""FlashInfer's masked GEMM and quantizers, and the MoE that FastDeploy makes of them.

As there, l is the number of experts and m the rows that each has room for.
"""

from typing import Any

from paddle import Tensor

from paddle_moe_ops import _native
from paddle_moe_ops._autograd import refuse_gradient
from paddle_moe_ops.compat import layouts
from paddle_moe_ops.compat.layouts import Layout, Operand
from paddle_moe_ops.compat.packs import pack_of, refresh
from paddle_moe_ops.functional._arguments import dtype_name, require_dtype, require_like

_HALF_TYPES = ("bfloat16", "float16")
_TUNING = ("mma_tiler_mn", "cluster_shape_mn")  # of Blackwell's kernel; they change no result


def _pair(name: str, value: Any) -> tuple[Tensor, Tensor]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(
            f"{name} must be a pair of values and scales, but is {type(value).__name__}"
        )
    return value[0], value[1]


def _for_each_expert(name: str, tensor: Tensor, dtypes: tuple[str, ...], experts: int) -> Tensor:
    """Dense `[l]`."""
    require_like(name, tensor, dtypes, [experts], [experts, 1], [1, 1, experts])
    if not tensor.is_contiguous():
        tensor = _native.call("copy", {name: tensor})[0]
    return tensor if tensor.ndim == 1 else Layout.of([experts]).view(tensor)


def _refuse_signals(name: str, signals: Tensor | None) -> None:
    if signals is not None:
        raise ValueError(f"{name} must be None: the GEMM does not signal its progress")


def _quantize(
    names: tuple[str, str, str], a: Tensor, mask: Tensor, scale: Tensor, silu_and_mul: bool
) -> Operand:
    require_dtype(names[0], a, _HALF_TYPES)
    multiple = 32 if silu_and_mul else 16
    if a.ndim != 3 or a.shape[2] % multiple:
        raise ValueError(
            f"{names[0]} must have shape [l, m, a multiple of {multiple}], but has {list(a.shape)}"
        )
    tensors = {
        names[0]: a,
        names[2]: _for_each_expert(names[2], scale, ("float32",), a.shape[0]),
        names[1]: _for_each_expert(names[1], mask, ("int32", "int64"), a.shape[0]),
    }
    return Operand(*_native.call("quantize_rows", tensors, silu_and_mul, True, True))


def _quantize_to_views(
    a: Tensor, mask: Tensor, a_global_sf: Tensor, silu_and_mul: bool
) -> tuple[Tensor, Tensor]:
    q = _quantize(("a", "mask", "a_global_sf"), a, mask, a_global_sf, silu_and_mul)
    codes = layouts.expert_last(q.codes.shape).view(q.codes)
    refuse_gradient("FlashInfer's quantizers", [codes], [a])
    return codes, layouts.tiled(q.scales.shape).view(q.scales, float8=True)


def _multiply(
    x: Operand,
    names: tuple[str, str, str],
    given: tuple[Tensor, Tensor],
    alpha: Tensor | None,
    masked_m: Tensor,
    out: Tensor | None = None,
) -> Tensor:
    """`names` are those of the weight's two tensors, `given`, and of alpha.

    With `out`, the weight's experts are its last axis, as in FlashInfer's own GEMM.
    """
    weight = Operand.of(names[:2], *given, last=out is not None)
    (experts, rows, half_k), n = x.codes.shape, weight.codes.shape[1]
    if list(weight.codes.shape) != [experts, n, half_k]:
        raise ValueError(
            f"{names[0]} must hold {experts} experts with K = {2 * half_k}, like its input, "
            f"but has shape {list(given[0].shape)}"
        )
    if out is not None:
        require_like("out", out, _HALF_TYPES, [rows, n, experts])
        out = layouts.matrices("out", out, _HALF_TYPES, last=True)
    masked_m = _for_each_expert("masked_m", masked_m, ("int32", "int64"), experts)
    if alpha is not None:
        alpha = _for_each_expert(names[2], alpha, ("float32",), experts)
    pack = pack_of(names[0], weight, given)
    refresh(pack, weight, masked_m)
    alpha = pack.ones if alpha is None else alpha
    return _native.call("multiply_swizzled", {}, *x, *weight, pack.tiles, alpha, masked_m, out)[0]


def scaled_fp4_grouped_quantize(
    a: Tensor, mask: Tensor, a_global_sf: Tensor
) -> tuple[Tensor, Tensor]:
    """Quantize `a[e, :mask[e]]`. The other rows are not written.

    Args:
        a: bfloat16 or float16 `[l, m, k]`.
        mask: int32 `[l]`.
        a_global_sf: float32 `[l]`, 1 / `input_scale`.

    Returns:
        Views of the uint8 codes, `[m, k / 2, l]`, and of the swizzled scales,
        `[32, 4, ceil(m / 128), 4, ceil(k / 64), l]`. Those are float8_e4m3fn, or uint8 on a Paddle
        without it.
    """
    return _quantize_to_views(a, mask, a_global_sf, False)


def silu_and_mul_scaled_nvfp4_experts_quantize(
    a: Tensor, mask: Tensor, a_global_sf: Tensor
) -> tuple[Tensor, Tensor]:
    """`scaled_fp4_grouped_quantize` of `silu(gate) * up`, where `a` is `[l, m, 2k]`, gate first."""
    return _quantize_to_views(a, mask, a_global_sf, True)


def grouped_gemm_nt_masked(
    lhs: tuple[Tensor, Tensor],
    rhs: tuple[Tensor, Tensor],
    out: Tensor,
    masked_m: Tensor,
    *,
    ab_dtype: str,
    sf_dtype: str,
    c_dtype: str,
    sf_vec_size: int,
    dst_signals: Tensor | None = None,
    sm_count: int | None = None,
    alpha: Tensor | None = None,
    alpha_dtype: str | None = None,
    **tuning: Any,
) -> None:
    """Set `out[:masked_m[e], :, e]` to `alpha[e] * lhs[e] @ rhs[e].T`, and leave the other rows.

    Args:
        lhs: codes `[m, k / 2, l]` and swizzled scales, as the quantizers return them.
        rhs: the weight, likewise: `[n, k / 2, l]`. It is packed on first use.
        out: a view `[m, n, l]` of dense `[l, m, n]`.
        masked_m: int32 `[l]`.
        ab_dtype: "float4_e2m1fn".
        sf_dtype: "float8_e4m3fn".
        c_dtype: that of `out`, "bfloat16" or "float16".
        sf_vec_size: 16.
        dst_signals: None.
        sm_count: ignored, like `mma_tiler_mn` and `cluster_shape_mn`.
        alpha: float32 `[l]` or `[1, 1, l]`; 1 by default.
        alpha_dtype: "float32", or None.
    """
    require_dtype("out", out, _HALF_TYPES)
    for name, value, expected in (
        ("ab_dtype", ab_dtype, "float4_e2m1fn"),
        ("sf_dtype", sf_dtype, "float8_e4m3fn"),
        ("c_dtype", c_dtype, dtype_name(out.dtype)),
        ("sf_vec_size", sf_vec_size, 16),
        ("alpha_dtype", alpha_dtype or "float32", "float32"),
    ):
        if value != expected:
            raise ValueError(f"{name} must be {expected!r}, but is {value!r}")
    _refuse_signals("dst_signals", dst_signals)
    for name, value in tuning.items():
        if name not in _TUNING and value is not None and value is not False:
            raise TypeError(f"grouped_gemm_nt_masked does not support the option {name}")
    x = Operand.of(("lhs[0]", "lhs[1]"), *_pair("lhs", lhs), last=True)
    _multiply(x, ("rhs[0]", "rhs[1]", "alpha"), _pair("rhs", rhs), alpha, masked_m, out)
    refuse_gradient("grouped_gemm_nt_masked", [out], [lhs[0]])


def flashinfer_cutedsl_moe_masked(
    hidden_states: tuple[Tensor, Tensor | None],
    input_global_scale: Tensor | None,
    w1: Tensor,
    w1_blockscale: Tensor,
    w1_alpha: Tensor,
    w2: Tensor,
    a2_global_scale: Tensor,
    w2_blockscale: Tensor,
    w2_alpha: Tensor,
    masked_m: Tensor,
    down_sm_count: int | None = None,
    down_signals: Tensor | None = None,
    down_start_event: Any = None,
) -> Tensor:
    """Gated SiLU experts in W4A4, unweighted. Returns bfloat16 `[l, m, k]`.

    Rows past the mask are not written. The weights are packed on first use.

    Args:
        hidden_states: `([l, m, k], None)`, or what `scaled_fp4_grouped_quantize` returns.
        input_global_scale: float32 `[l]`, 1 / `input_scale`. Unused if the input is quantized.
        w1: uint8 `[l, 2n, k / 2]`, gate first.
        w1_blockscale: its swizzled scales.
        w1_alpha: float32 `[l]`, `input_scale * weight_scale_2`.
        w2: uint8 `[l, k, n / 2]`.
        a2_global_scale: like `input_global_scale`, for the input of `w2`.
        w2_blockscale: the swizzled scales of `w2`.
        w2_alpha: like `w1_alpha`.
        masked_m: int32 `[l]`.
        down_sm_count: ignored.
        down_signals: None.
        down_start_event: an event to record before the second GEMM.
    """
    _refuse_signals("down_signals", down_signals)
    values, scales = _pair("hidden_states", hidden_states)
    if scales is None:
        names = ("hidden_states[0]", "masked_m", "input_global_scale")
        x = _quantize(names, values, masked_m, input_global_scale, False)
    else:
        x = Operand.of(("hidden_states[0]", "hidden_states[1]"), values, scales, last=True)
    names = ("w1", "w1_blockscale", "w1_alpha")
    gate_up = _multiply(x, names, (w1, w1_blockscale), w1_alpha, masked_m)
    experts, two_n, half_k = w1.shape
    require_like("w2", w2, ("uint8",), [experts, 2 * half_k, two_n // 4])
    names = ("the product with w1", "masked_m", "a2_global_scale")
    x = _quantize(names, gate_up, masked_m, a2_global_scale, True)
    if down_start_event is not None:
        down_start_event.record()
    names = ("w2", "w2_blockscale", "w2_alpha")
    out = _multiply(x, names, (w2, w2_blockscale), w2_alpha, masked_m)
    refuse_gradient("flashinfer_cutedsl_moe_masked", [out], [values])
    return out
