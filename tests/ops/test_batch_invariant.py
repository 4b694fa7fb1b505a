"""`batch_invariant=True`, on each operator that takes it."""

from functools import partial

import numpy as np
import pytest
import reference
from invariance import EXPERTS, assert_invariant, every_call_asks, model_for
from reference import Plain
from tensors import HALF_TYPES, W4A4_TOLERANCE, floats, nvfp4, pack, rounded, tensor

from paddle_moe_ops import functional as F
from paddle_moe_ops.functional.unquantized import FloatExperts, float_linear, float_moe

ON = {"batch_invariant": True}

# Each case takes a model and a dtype, and returns the last arguments of `assert_invariant`.


def on_tensors(operator):
    return lambda *arrays: floats(operator(*map(tensor, arrays)))


def on_x(operator):
    return lambda x, *_: floats(operator(tensor(x)))


def in_groups(operator):
    """Each token joins the group of its first id."""

    def run(x, ids, _):
        order, sizes = np.argsort(ids[:, 0], kind="stable"), np.bincount(ids[:, 0], None, EXPERTS)
        return floats(operator(tensor(x[order]), tensor(sizes)))[np.argsort(order)]

    return run


def in_slabs(operator):
    """The same, under a mask."""

    def run(x, ids, _):
        order, sizes = np.argsort(ids[:, 0], kind="stable"), np.bincount(ids[:, 0], None, EXPERTS)
        mask = reference.mask(sizes, sizes.max() + 1)
        slabs = np.zeros((*mask.shape, x.shape[1]), x.dtype)
        slabs[mask] = x[order]
        return floats(operator(tensor(slabs), tensor(sizes)))[mask][np.argsort(order)]

    return run


def extras(m, biases=False, w4a4=False):
    """Keywords of `pack_experts`, and the precision."""
    rng, arrays = np.random.default_rng(2), {}
    if biases:
        for name, size in (("gate", m.width), ("up", m.width), ("down", m.hidden)):
            arrays[f"{name}_bias"] = rng.uniform(-0.3, 0.3, (EXPERTS, size)).astype("f")
    if w4a4:
        for name in ("up", "down"):
            arrays[f"{name}_input_scale"] = rng.uniform(0.01, 0.02, EXPERTS).astype("f")
    return arrays, "w4a4" if w4a4 else "w4a16", W4A4_TOLERANCE if w4a4 else None


def moe(m, dtype, weigh_inputs=False, **kind):
    arrays, precision, tolerance = extras(m, **kind)
    packed, options = pack(m.experts, **arrays), {"weigh_inputs": weigh_inputs, **ON}
    return (
        on_tensors(lambda x, *r: F.fused_moe(x, packed, *r, precision=precision, **options)),
        lambda x, *routing: reference.moe(x, m.decoded, *routing, weigh_inputs, **arrays),
        tolerance,
    )


def moe_of_a_share(m, dtype):
    """Half of the ids are here, by a map. The last expert is shared, under the first weight."""
    packed = pack(m.experts, num_shared=1)
    places = np.where(np.arange(EXPERTS) % 2, -1, np.arange(EXPERTS)).astype(np.int32)

    def run(x, ids, weights):
        options = {"expert_map": tensor(places), "shared_weights": tensor(weights[:, 0].copy())}
        return floats(F.fused_moe(tensor(x), packed, tensor(ids), tensor(weights), **options, **ON))

    def expected(x, ids, weights):
        ids = np.c_[places[ids], np.full(len(x), EXPERTS - 1)]
        return reference.moe(x, m.decoded, ids, np.c_[weights, weights[:, 0]])

    return run, expected


def masked_moe(m, dtype, **kind):
    arrays, precision, tolerance = extras(m, **kind)
    packed = pack(m.experts, **arrays)
    return (
        in_slabs(lambda x, sizes: F.fused_moe_masked(x, packed, sizes, precision=precision, **ON)),
        lambda x, ids, _: reference.moe(x, m.decoded, ids[:, :1], np.ones((len(x), 1)), **arrays),
        tolerance,
    )


def floats_of(m, dtype, count=EXPERTS):
    plain = [Plain(rounded(stack.codes[:count], dtype)) for stack in m.decoded]
    return plain, FloatExperts(tuple(tensor(stack.codes, dtype) for stack in plain))


def moe_of_floats(m, dtype):
    plain, experts = floats_of(m, dtype)
    return (
        on_tensors(lambda x, *routing: float_moe(x, experts, *routing, **ON)),
        lambda x, *routing: reference.moe(x, plain, *routing),
    )


def mlp_of_floats(m, dtype):
    plain, experts = floats_of(m, dtype, 1)
    return (
        on_x(lambda x: float_moe(x, experts, None, None, **ON)),
        lambda x, *_: reference.expert(x, plain, 0),
    )


def grouped_gemm(m, dtype, layout, operator):
    packed, bias = F.pack_weight(nvfp4(m.experts[1])), extras(m, biases=True)[0]["up_bias"]
    return (
        layout(lambda x, sizes: operator(x, packed, sizes, bias=tensor(bias), **ON)),
        lambda x, ids, _: np.array(
            [m.decoded[1].codes[e] @ row + bias[e] for row, e in zip(x, ids[:, 0], strict=True)]
        ),
    )


def linear(m, dtype, w4a4=False):
    weight = reference.Weight(*(np.asarray(array[0]) for array in m.experts[1]))
    packed, scale = F.pack_weight(nvfp4(weight)), np.float32(0.01)
    if not w4a4:
        return on_x(lambda x: F.nvfp4_linear(x, packed, **ON)), lambda x, *_: x @ weight.decode().T
    quantize = partial(F.nvfp4_quantize_activations, global_scale=tensor(scale))
    return (
        on_x(lambda x: F.nvfp4_linear(quantize(x), packed, dtype=dtype, **ON)),
        lambda x, *_: reference.round_activations(x, scale) @ weight.decode().T,
    )


def product_of_floats(m, dtype, operator, rows=None, weight_dtype=None):
    weight = rounded(m.decoded[1].codes[0, :rows], weight_dtype or dtype)
    given = tensor(weight, weight_dtype or dtype)
    return on_x(lambda x: operator(x, given, **ON)), lambda x, *_: x @ weight.T


def routing_weights(m, dtype):
    weight = rounded(m.decoded[1].codes[0, :64], dtype)
    given = tensor(weight, dtype)
    return (
        on_x(lambda x: F.moe_route(F.router_logits(x, given, **ON), 6, renormalize=False)[1]),
        lambda x, *_: reference.route(x @ weight.T, 6, "softmax", 0, 1, 1)[1],
    )


ON_THE_GEMM_CORE = {
    "moe": moe,
    "moe_w4a4_with_biases": partial(moe, biases=True, w4a4=True),
    "float_moe": moe_of_floats,
    "masked_moe": masked_moe,
    "contiguous_gemm": partial(grouped_gemm, layout=in_groups, operator=F.nvfp4_grouped_gemm),
    "linear": linear,
    "float_linear": partial(product_of_floats, operator=float_linear),
}
CASES = ON_THE_GEMM_CORE | {
    "moe_with_biases": partial(moe, biases=True),
    "moe_weighing_inputs": partial(moe, weigh_inputs=True),
    "moe_of_a_share": moe_of_a_share,
    "masked_moe_w4a4_with_biases": partial(masked_moe, biases=True, w4a4=True),
    "float_mlp": mlp_of_floats,
    "masked_gemm": partial(grouped_gemm, layout=in_slabs, operator=F.nvfp4_grouped_gemm_masked),
    "linear_w4a4": partial(linear, w4a4=True),
    "float32_linear": partial(product_of_floats, operator=float_linear, weight_dtype="float32"),
    "router_logits": partial(product_of_floats, operator=F.router_logits, rows=72),
    "float32_router_logits": partial(
        product_of_floats, operator=F.router_logits, rows=72, weight_dtype="float32"
    ),
    "shared_gate_logit": partial(product_of_floats, operator=F.router_logits, rows=1),
    "routing_weights": routing_weights,
}


def check(device, name, dtype):
    model = model_for(device)
    with every_call_asks(True):
        assert_invariant(model, dtype, *CASES[name](model, dtype))


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize("name", CASES)
def test_a_token_has_the_same_bits_in_any_batch(device, name, dtype):
    check(device, name, dtype)


@pytest.mark.parametrize("name", ON_THE_GEMM_CORE)
def test_with_a_forced_kernel(kernel, gpu, name):
    check(gpu, name, "bfloat16")


@pytest.mark.parametrize("name", [*ON_THE_GEMM_CORE, "router_logits"])
def test_in_float32_whose_rounding_hides_nothing(cpu, name):
    check("cpu", name, "float32")


@pytest.mark.parametrize("name", ["moe", "masked_moe", "linear", "router_logits"])
def test_with_any_number_of_threads(cpu, monkeypatch, name):
    model, results = model_for("cpu"), []
    run, *_ = CASES[name](model, "float32")
    for threads in ("1", "5"):
        monkeypatch.setenv("PADDLE_MOE_OPS_NUM_THREADS", threads)
        results.append(run(model.x, model.ids, model.weights))
    np.testing.assert_array_equal(*results)
