"""Every operator in one form, beside its reference, so that a test can try a fault on them all."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import numpy as np
import reference
import reference_quantizer
import reference_rope
from tensors import W4A4_TOLERANCE, assert_close, cast, floats, nvfp4, pack, rounded, tensor

from paddle_moe_ops import _native, compat
from paddle_moe_ops import functional as F
from paddle_moe_ops.distributed.dispatcher import Dispatcher
from paddle_moe_ops.functional.elementwise import add, round_activations
from paddle_moe_ops.functional.unquantized import FloatExperts, float_linear, float_moe


@dataclass(frozen=True)
class Problem:
    """Problems that differ only in `sizes` or `seed` have the same weights, given as many sizes."""

    sizes: tuple[int, ...]  # the rows of each expert. Their sum is the number of tokens
    hidden: int = 208
    width: int = 80
    dtype: str = "bfloat16"
    magnitude: float = 1  # of the activations. The weights that they meet undo it
    block_scales: tuple[int, int] = (0x68, 0x7F)  # the range of their bytes
    seed: int = 0

    @property
    def tokens(self):
        return sum(self.sizes)

    def x(self, *axes, stream=0):
        rng = np.random.default_rng([self.seed, stream])
        x = rng.standard_normal((*(axes or [self.tokens]), self.hidden), "f").clip(-3, 3)
        return cast(x * self.magnitude, self.dtype)

    def routed(self):
        """Two choices a token, of which half are -1. An id may repeat."""
        rng = np.random.default_rng(self.seed)
        ids = np.r_[np.repeat(np.arange(len(self.sizes)), self.sizes), [-1] * self.tokens]
        ids = rng.permutation(ids).reshape(-1, 2).astype(np.int32)
        return self.x(), ids, rng.uniform(0.1, 1, ids.shape).astype("f")

    def masked(self):
        x = self.x(len(self.sizes), self.tokens)
        x[~self.mask()] = np.nan
        return x, np.array(self.sizes, np.int32)

    def mask(self):
        return reference.mask(self.sizes, self.tokens)

    def experts(self):
        return _experts(len(self.sizes), self.hidden, self.width, self.magnitude, self.block_scales)

    def input_scales(self, precision):
        each = np.linspace(0.01, 0.02, len(self.sizes), dtype="f")
        scales = {"up_input_scale": each * np.float32(self.magnitude), "down_input_scale": each}
        return scales if precision == "w4a4" else {}


@lru_cache(8)
def _experts(count, hidden, width, magnitude, block_scales):
    rng = np.random.default_rng(0)
    experts = reference.random_experts(rng, count, hidden, width)
    for weight, undone in zip(experts, (magnitude, magnitude, 1), strict=True):
        weight.scales[:] = rng.integers(*block_scales, weight.scales.shape)
        weight.global_scale[:] /= weight.decode(0).std() * weight.codes.shape[-1] ** 0.5 * undone
    return experts


@dataclass(frozen=True)
class Case:
    inputs: tuple[np.ndarray, ...]  # what may change from call to call
    run: Callable  # from their tensors to the result
    reference: Callable  # from themselves to the result's `rows`
    dtype: str
    rows: object = ...  # those that the operator writes
    tolerance: float | None = None

    def tensors(self):
        return [tensor(array) for array in self.inputs]

    def expected(self):
        inputs = (a.astype("f") if a.itemsize == 2 else a for a in self.inputs)
        return np.asarray(self.reference(*inputs), np.float64)  # whose squares stay in range

    def check(self, out):
        assert_close(out, self.expected(), self.dtype, self.rows, self.tolerance)

    def assert_same_bits(self, first, second):
        np.testing.assert_array_equal(
            *(floats(t)[self.rows].view(np.uint32) for t in (first, second))
        )


def moe(p, precision="w4a16"):
    experts, scales = p.experts(), p.input_scales(precision)
    packed = pack(experts, **scales)
    return Case(
        p.routed(),
        lambda x, *routing: F.fused_moe(x, packed, *routing, precision=precision),
        lambda x, *routing: reference.moe(x, experts, *routing, **scales),
        p.dtype,
        tolerance=W4A4_TOLERANCE if scales else None,
    )


def moe_with_extras(p):
    """A share of a layer that begins at id 3, with biases and a weighted shared expert."""
    experts, routed = replace(p, sizes=(*p.sizes, 0)).experts(), len(p.sizes)
    rng = np.random.default_rng(0)
    biases = {
        f"{name}_bias": rng.uniform(-0.3, 0.3, weight.codes.shape[:2]).astype("f")
        for name, weight in zip(("gate", "up", "down"), experts, strict=True)
    }
    packed = pack(experts, num_shared=1, **biases)

    def run(x, ids, weights, shared):
        return F.fused_moe(x, packed, ids, weights, expert_offset=3, shared_weights=shared)

    def expected(x, ids, weights, shared):
        ids = np.c_[ids - 3, np.full(len(x), routed)]
        return reference.moe(x, experts, ids, np.c_[weights, shared], **biases)

    x, ids, weights = p.routed()
    return Case((x, ids + 3, weights, 1.1 - weights[:, 0]), run, expected, p.dtype)


def masked_moe(p, precision="w4a16"):
    experts, scales = p.experts(), p.input_scales(precision)
    packed = pack(experts, **scales)
    return Case(
        p.masked(),
        lambda x, counts: F.fused_moe_masked(x, packed, counts, precision=precision),
        partial(reference.masked, lambda rows, g: reference.expert(rows, experts, g, **scales)),
        p.dtype,
        p.mask(),
        W4A4_TOLERANCE if scales else None,
    )


def compat_masked_moe(p):
    gate, up, down = p.experts()
    halves = (np.concatenate(pair, 1) for pair in zip(gate[:2], up[:2], strict=True))
    w1, scales = reference.Weight(*halves, up.global_scale), p.input_scales("w4a4").values()
    names = [("w1", "input_global_scale"), ("w2", "a2_global_scale")]
    given = {}
    for (name, inverse), weight, scale in zip(names, (w1, down), scales, strict=True):
        given[name], given[inverse] = tensor(weight.codes), tensor(1 / scale)
        given[f"{name}_blockscale"] = tensor(reference.swizzle(weight.scales))
        given[f"{name}_alpha"] = tensor(scale * weight.global_scale)

    def run(x, counts):
        return compat.flashinfer_cutedsl_moe_masked((x, None), masked_m=counts, **given)

    case = Case(
        p.masked(),
        run,
        partial(reference.masked, partial(reference.expert_in_steps, w1, down, list(scales))),
        "bfloat16",
        p.mask(),
        W4A4_TOLERANCE,
    )
    run(*case.tensors())  # packs the weights, which a graph cannot capture
    return case


def dispatch_and_combine(p, middle):
    """A lone rank's messages are its own."""
    experts = p.experts()
    packed = pack(experts)

    def run(x, *routing):
        dispatcher = Dispatcher(x, packed, *routing, num_experts=len(p.sizes), ranks=1)
        return dispatcher.combine(middle(dispatcher, dispatcher.dispatch([x.shape[0] + 1])))

    return Case(p.routed(), run, lambda x, *routing: reference.moe(x, experts, *routing), p.dtype)


def contiguous_gemm(p):
    weight = p.experts()[1]
    packed = F.pack_weight(nvfp4(weight))

    def expected(x, sizes):
        groups = np.split(x, np.cumsum(sizes)[:-1])
        return np.vstack([rows @ weight.decode(g).T for g, rows in enumerate(groups)])

    inputs = p.x(), np.array(p.sizes, np.int32)
    return Case(inputs, lambda x, sizes: F.nvfp4_grouped_gemm(x, packed, sizes), expected, p.dtype)


def masked_gemm(p):
    weight = p.experts()[1]
    packed = F.pack_weight(nvfp4(weight))
    return Case(
        p.masked(),
        lambda x, counts: F.nvfp4_grouped_gemm_masked(x, packed, counts),
        partial(reference.masked, lambda rows, g: rows @ weight.decode(g).T),
        p.dtype,
        p.mask(),
    )


def linear(p, precision="w4a16"):
    weight = reference.Weight(*(np.asarray(array[0]) for array in p.experts()[1]))
    packed, scale = F.pack_weight(nvfp4(weight)), np.float32(0.01 * p.magnitude)
    if precision == "w4a16":
        run = partial(F.nvfp4_linear, weight=packed)
        return Case((p.x(),), run, lambda x: x @ weight.decode().T, p.dtype)
    quantize = partial(F.nvfp4_quantize_activations, global_scale=tensor(scale))
    return Case(
        (p.x(),),
        lambda x: F.nvfp4_linear(quantize(x), packed, dtype=p.dtype),
        lambda x: reference.round_activations(x, scale) @ weight.decode().T,
        p.dtype,
    )


def moe_of_floats(p):
    plain = [reference.Plain(rounded(weight.decode(), "bfloat16")) for weight in p.experts()]
    experts = FloatExperts(tuple(tensor(stack.codes, "bfloat16") for stack in plain))
    return Case(
        p.routed(),
        lambda x, *routing: float_moe(x, experts, *routing),
        lambda x, *routing: reference.moe(x, plain, *routing),
        p.dtype,
    )


def product_of_floats(p, operator, dtype=None):
    weight = rounded(p.experts()[1].decode(0), "bfloat16")
    run = partial(operator, weight=tensor(weight, "bfloat16"))
    return Case((p.x(),), run, lambda x: x.astype(np.float64) @ weight.T, dtype or p.dtype)


def route(p, result):
    logits = np.random.default_rng(p.seed).normal(size=(p.tokens, p.width))
    return Case(
        (cast(logits, p.dtype),),
        lambda logits: F.moe_route(logits, 4, renormalize=False)[result],
        lambda logits: reference.route(logits, 4, "softmax", 0, 1, 1)[result],
        ("int32", "float32")[result],
        tolerance=1e-5,
    )


def route_in_groups(p):
    logits = np.random.default_rng(p.seed).normal(size=(p.tokens, p.width))
    bias = np.random.default_rng(0).uniform(6.9, 7.1, p.width).astype("f")
    options = {"scoring": "sigmoid", "correction_bias": tensor(bias), "n_group": 4, "topk_group": 2}
    return Case(
        (cast(logits, p.dtype),),
        lambda logits: F.moe_route(logits, 4, renormalize=False, **options)[1],
        lambda logits: reference.route(logits, 4, "sigmoid", bias, 4, 2)[1],
        "float32",
    )


def hash_route(p):
    rng = np.random.default_rng(p.seed)
    logits, token_ids = rng.normal(size=(p.tokens, p.width)), rng.integers(0, 50, p.tokens)
    table = np.random.default_rng(0).integers(0, p.width, (50, 4), np.int32)
    run = partial(F.moe_hash_route, table=tensor(table), renormalize=False)
    return Case(
        (cast(logits, p.dtype), token_ids),
        lambda *inputs: run(*inputs)[1],
        lambda x, ids: np.take_along_axis(reference.scores_of(x, "sqrtsoftplus"), table[ids], -1),
        "float32",
    )


def quantize(p, method="nearest", expected=reference_quantizer.quantize):
    return Case(
        (p.x(),),
        lambda x: F.nvfp4_dequantize(F.nvfp4_quantize(x, method=method)),
        lambda x: expected(x).decode(),
        "float32",
    )


def quantize_masked(p):
    """The scales go through the swizzle and back."""
    scales = p.input_scales("w4a4")["up_input_scale"]
    given = tensor(scales)

    def run(x, counts):
        q = F.nvfp4_quantize_activations(x, given, counts)
        plain = F.unswizzle_scales(F.swizzle_scales(q.scales), *q.scales.shape[1:])
        return F.nvfp4_dequantize(F.NVFP4Tensor(q.codes, plain, given))

    expected = partial(reference.masked, lambda x, g: reference.round_activations(x, scales[g]))
    return Case(p.masked(), run, expected, "float32", p.mask())


def add_and_round(p):
    scale = np.float32(0.01 * p.magnitude)
    given = tensor(scale)
    return Case(
        (p.x(), p.x(stream=1)),
        lambda x, y: round_activations(add(x, y), given),
        lambda x, y: reference.round_activations(rounded(x + y, p.dtype), scale) / scale,
        p.dtype,
    )


def rope_gradient(x, cos, sin):
    """Without autograd, whose sums would need Paddle's own kernels."""
    dense = _native.call("copy", {"x": x})[0] if not x.is_contiguous() else x
    return _native._module.partial_rope_grad(dense, cos, sin)[0]


def rope(p, operator=F.fused_partial_rope, expected=reference_rope.forward):
    angles = np.random.default_rng(0).uniform(0, 7, (1, 1, 1, 16))
    tables = [rounded(function(angles), p.dtype) for function in (np.cos, np.sin)]
    given = [tensor(table, p.dtype) for table in tables]
    return Case(
        (p.x(p.tokens, 1, 1),),
        lambda x: operator(x, *given),
        lambda x: expected(x, *tables, p.dtype),
        p.dtype,
    )


def rope_in_place(p):
    angles = np.random.default_rng(0).uniform(0, 7, (50, 8))
    cache = np.hstack([np.cos(angles), np.sin(angles)]).astype("f")
    given = tensor(cache)

    def run(x, positions):
        (copy,) = _native.call("copy", {"x": x})
        F.fused_partial_rope_(copy, positions, given, head_dim=16)
        return copy

    return Case(
        (p.x(), np.random.default_rng(p.seed).integers(-1, 50, p.tokens)),
        run,
        lambda x, positions: reference_rope.serving(x, positions, cache, p.dtype, head_dim=16),
        p.dtype,
    )


# Those with packed weights, which run on the GEMM core.
PACKED = {
    "moe": moe,
    "moe_w4a4": partial(moe, precision="w4a4"),
    "moe_with_extras": moe_with_extras,
    "masked_moe": masked_moe,
    "masked_moe_w4a4": partial(masked_moe, precision="w4a4"),
    "compat_masked_moe": compat_masked_moe,
    "contiguous_gemm": contiguous_gemm,
    "masked_gemm": masked_gemm,
    "linear": linear,
    "linear_w4a4": partial(linear, precision="w4a4"),
    "dispatch": partial(dispatch_and_combine, middle=Dispatcher.run),
    "dispatch_masked": partial(dispatch_and_combine, middle=Dispatcher.run_masked),
}
OPERATORS = PACKED | {
    "float_moe": moe_of_floats,
    "float_linear": partial(product_of_floats, operator=float_linear),
    "router_logits": partial(product_of_floats, operator=F.router_logits, dtype="float32"),
    "route_ids": partial(route, result=0),
    "route_weights": partial(route, result=1),
    "route_in_groups": route_in_groups,
    "hash_route": hash_route,
    "quantize": quantize,
    "quantize_search": partial(quantize, method="search", expected=reference_quantizer.search),
    "quantize_masked": quantize_masked,
    "add_and_round": add_and_round,
    "rope": rope,
    "rope_backward": partial(rope, operator=rope_gradient, expected=reference_rope.backward),
    "rope_in_place": rope_in_place,
}
ROUTED = ["moe", "moe_w4a4", "dispatch", "dispatch_masked", "float_moe"]
