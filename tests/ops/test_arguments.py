"""A wrong argument gives a ValueError or TypeError that says what was expected and what came."""

import numpy as np
import pytest
from reference import random_experts, random_weight
from tensors import nvfp4, pack, tensor

from paddle_moe_ops import _native
from paddle_moe_ops import functional as F

RNG = np.random.default_rng(0)


def ones(*shape, dtype=np.float32):
    return tensor(np.ones(shape, dtype))


def q(*shape):
    return nvfp4(random_weight(RNG, *shape))


def moe(**changes):
    arguments = {
        "x": ones(3, 32, dtype=np.float16),
        "experts": pack(random_experts(RNG, 2, 32, 16)),
        "topk_ids": ones(3, 2, dtype=np.int32),
        "topk_weights": ones(3, 2),
    }
    return F.fused_moe(**{**arguments, **changes})


def stored(**changes):
    parts = {
        "codes": ones(4, 8, dtype="B"),
        "scales": ones(4, 1, dtype="B"),
        "global_scale": ones(),
    }
    return F.NVFP4Tensor(**{**parts, **changes})


def route(top_k=2, **options):
    return F.moe_route(ones(3, 8), top_k, **options)


def experts(gated=True, **options):
    return pack(random_experts(RNG, 2, 32, 16, gated), **options)


def linear(x=None, *stack, **options):
    x = ones(3, 32, dtype="e") if x is None else x
    return F.nvfp4_linear(x, F.pack_weight(q(*stack, 16, 32)), **options)


def grouped(function, x_shape, counts, stack=(2,)):
    return function(ones(*x_shape, dtype="e"), F.pack_weight(q(*stack, 16, 32)), counts)


def counts(size=2):
    return ones(size, dtype="i")


VALUE_ERRORS = {
    r"x must have shape \[3, 32\], but has \[3, 48\]": lambda: moe(x=ones(3, 48, dtype="e")),
    r"topk_ids must have shape \[3, 2\], but has \[4, 2\]": lambda: moe(
        topk_ids=ones(4, 2, dtype="i")
    ),
    r"topk_weights must have shape \[3, 2\], but has \[3\]": lambda: moe(topk_weights=ones(3)),
    r"topk_ids must have 1 to 32 .* but has 33": lambda: moe(topk_ids=ones(3, 33, dtype="i")),
    r"1 to 1024 routed .* holds 1025": lambda: moe(experts=pack(random_experts(RNG, 1025, 32, 16))),
    r"expert_offset must not be negative, but is -1": lambda: moe(expert_offset=-1),
    r"expert_offset must fit 64 bits": lambda: moe(expert_offset=2**63),
    r"K, the last size of x, must be a .* of 16, but is 24": lambda: F.nvfp4_quantize(ones(2, 24)),
    r"x must have shape \[..., N, K\], but has \[16\]": lambda: F.nvfp4_quantize(ones(16)),
    r"global_scale must be positive": lambda: F.nvfp4_quantize(ones(2, 16), global_scale=0),
    r"global_scale .* but has \[3\]": lambda: F.nvfp4_quantize(ones(2, 16), global_scale=ones(3)),
    r"scales must have shape \[4, 1\], but has \[4, 2\]": lambda: stored(
        scales=ones(4, 2, dtype="B")
    ),
    r"global_scale must have shape \[\] .* but has \[1\]": lambda: stored(global_scale=ones(1)),
    r"rows of q must be a positive multiple of 16, but is 8": lambda: F.pack_weight(q(8, 16)),
    r"q must have shape \[N, K\] or": lambda: F.pack_weight(q(2, 2, 16, 16)),
    r"down must have shape \[2, 32, 16\]": lambda: F.pack_experts(None, q(2, 16, 32), q(2, 16, 32)),
    r"up must have the shape of gate": lambda: F.pack_experts(
        q(2, 32, 16), q(2, 16, 16), q(2, 16, 16)
    ),
    r"activation must be .* 'tanh'": lambda: pack(
        random_experts(RNG, 1, 16, 16), activation="tanh"
    ),
    r"num_shared must leave some": lambda: pack(random_experts(RNG, 1, 16, 16), num_shared=1),
    r"top_k must be 1 to 8, .* but is 9": lambda: route(9),
    r"top_k must be 1 to 2, .* but is 3": lambda: route(3, n_group=4),
    r"top_k is 33, past the limit of 32": lambda: route(33),
    r"n_group must divide the 8 experts .* but is 3": lambda: route(n_group=3),
    r"topk_group must be 1 to n_group = 2, but is 3": lambda: route(n_group=2, topk_group=3),
    r"scoring must be 'softmax', .* but is 'max'": lambda: route(scoring="max"),
    r"correction_bias must have shape \[8\], but has \[7\]": lambda: route(correction_bias=ones(7)),
    r"logits must have 1 to 1024 .* but has 1025": lambda: F.moe_route(ones(1, 1025), 1),
    r"x must have shape \[2, 16\], but": lambda: F.router_logits(ones(2, 32), ones(4, 16)),
    r"bias must have shape \[4\], but has \[3\]": lambda: F.router_logits(
        ones(2, 16, dtype="e"), ones(4, 16), ones(3)
    ),
    r"precision must be 'w4a16', 'w4a4' or 'w4a8', but is 'w8a8'": lambda: moe(precision="w8a8"),
    r"'w4a4' needs experts that were packed with input scales": lambda: moe(precision="w4a4"),
    r"shared_weights needs shared experts": lambda: moe(shared_weights=ones(3)),
    r"shared_weights must have shape \[3\], but has \[2\]": lambda: moe(
        experts=experts(num_shared=1), shared_weights=ones(2)
    ),
    r"'clamped_swiglu' needs a positive limit, but got None": lambda: experts(
        activation="clamped_swiglu"
    ),
    r"'swigluoai' needs a positive limit, but got nan": lambda: experts(
        activation="swigluoai", limit=np.nan
    ),
    r"'silu' takes no limit": lambda: experts(limit=7),
    r"'swigluoai' needs a gate": lambda: experts(False, activation="swigluoai"),
    r"gate_bias needs a gate": lambda: experts(False, gate_bias=ones(2, 16)),
    r"down_bias must have shape \[2, 32\], but has \[2, 16\]": lambda: experts(
        down_bias=ones(2, 16)
    ),
    r"up_input_scale must hold a positive": lambda: experts(
        up_input_scale=np.zeros(2, "f"), down_input_scale=ones()
    ),
    r"x must have shape \[2, 3, 32\], but has \[4, 3, 32\]": lambda: F.fused_moe_masked(
        ones(4, 3, 32, dtype="e"), experts(), counts()
    ),
    r"masked_m must have shape \[2\], but has \[3\]": lambda: F.fused_moe_masked(
        ones(2, 3, 32, dtype="e"), experts(), counts(3)
    ),
    r"x must have shape \[5, 32\], but has \[5, 16\]": lambda: linear(q(5, 16)),
    r"x must have shape \[..., K\], but has \[\]": lambda: linear(ones(dtype="e")),
    r"weight must be one matrix": lambda: linear(None, 2),
    r"bias must have shape \[16\], but has \[32\]": lambda: linear(bias=ones(32)),
    r"dtype must be None unless x is an NVFP4Tensor": lambda: linear(dtype="float16"),
    r"weight must be a stack": lambda: grouped(F.nvfp4_grouped_gemm, (3, 32), counts(), ()),
    r"x must have shape \[R, K\], but": lambda: grouped(F.nvfp4_grouped_gemm, (2, 3, 32), counts()),
    r"1 to 1024 groups .* 1025": lambda: grouped(
        F.nvfp4_grouped_gemm, (3, 32), counts(1025), (1025,)
    ),
    r"\[E, M, K\] with E = 2, but": lambda: grouped(
        F.nvfp4_grouped_gemm_masked, (3, 3, 32), counts()
    ),
    r"half the last size of x must be .* but is 8": lambda: F.nvfp4_quantize_activations(
        ones(2, 16), ones(), silu_and_mul=True
    ),
    r"with masked_m, x must have shape \[E, M, K\]": lambda: F.nvfp4_quantize_activations(
        ones(2, 16), ones(), counts()
    ),
    r"scales must have shape \[256, 4\], but has \[128, 4\]": lambda: F.unswizzle_scales(
        ones(128, 4, dtype="B"), 130, 3
    ),
}

TYPE_ERRORS = {
    r"x.* must be bfloat16 or float16.* but is float64": lambda: moe(x=ones(3, 32, dtype="d")),
    r"x must be a paddle.Tensor, but is ndarray": lambda: moe(x=np.ones((3, 32))),
    r"topk_ids must be a paddle.Tensor, but is NoneType": lambda: moe(topk_ids=None),
    r"topk_ids must be int32 or int64, but is float32": lambda: moe(topk_ids=ones(3, 2)),
    r"topk_weights must be .*float32.*, but is int32": lambda: moe(
        topk_weights=ones(3, 2, dtype="i")
    ),
    r"experts must be of type PackedExperts, but is NVFP4Tensor": lambda: moe(experts=q(16, 16)),
    r"codes must be uint8, but is int8": lambda: stored(codes=ones(4, 8, dtype="b")),
    r"scales must be float8_e4m3fn or uint8, but is float32": lambda: stored(scales=ones(4, 1)),
    r"dtype must be float32, .* but is int32": lambda: F.nvfp4_dequantize(q(16, 16), "int32"),
    r"top_k must be an integer, but is float": lambda: route(2.0),
    r"routed_scaling_factor must be a number": lambda: route(routed_scaling_factor="2"),
    r"up_bias must be float32, but is float16": lambda: experts(up_bias=ones(2, 16, dtype="e")),
    r"down_input_scale must be a paddle.Tensor": lambda: experts(up_input_scale=ones()),
    r"weight must be of type PackedWeight": lambda: F.nvfp4_linear(ones(1, 16), q(16, 16)),
    r"dtype must be float32, .* but is int8": lambda: linear(q(3, 32), dtype="int8"),
    r"group_sizes must be int32 or int64": lambda: grouped(F.nvfp4_grouped_gemm, (3, 32), ones(2)),
    r"masked_m must be a paddle.Tensor, but is NoneType": lambda: grouped(
        F.nvfp4_grouped_gemm_masked, (2, 3, 32), None
    ),
    r"scales must be float8_e4m3fn or uint8, but is int32": lambda: F.swizzle_scales(
        ones(2, 2, dtype="i")
    ),
}


@pytest.mark.parametrize("message", VALUE_ERRORS)
def test_value_error(device, message):
    with pytest.raises(ValueError, match=message):
        VALUE_ERRORS[message]()


@pytest.mark.parametrize("message", TYPE_ERRORS)
def test_type_error(device, message):
    with pytest.raises(TypeError, match=message):
        TYPE_ERRORS[message]()


def test_another_layout_is_refused(cpu, monkeypatch):
    monkeypatch.setattr(_native, "LAYOUT_VERSION", 0)
    with pytest.raises(ValueError, match="packed in layout 0"):
        moe()


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("bias", lambda: linear(bias=ones(0))),
        ("correction_bias", lambda: route(correction_bias=ones(0))),
        ("shared_weights", lambda: moe(shared_weights=ones(0))),
        (
            "masked_m",
            lambda: F.nvfp4_quantize_activations(ones(2, 1, 16), ones(2), ones(0, dtype="i")),
        ),
    ],
)
def test_an_empty_tensor_is_not_taken_for_none(device, name, call):
    with pytest.raises(ValueError, match=rf"{name} must not be empty, but has shape \[0\]"):
        call()
