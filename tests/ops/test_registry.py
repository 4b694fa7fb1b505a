"""The operators as Paddle's registry runs them: in static graphs, with an unknown token count."""

import numpy as np
import paddle
import pytest
import reference
from reference import random_experts, random_routing, random_weight
from tensors import DATA, assert_close, nvfp4, pack, tensor

from paddle_moe_ops import functional as F
from paddle_moe_ops.nn import NVFP4MoE

pytestmark = pytest.mark.skipif(paddle.__version__ < "3", reason="needs Paddle 3's static graphs")


def static(function, *shape):
    spec = paddle.static.InputSpec(list(shape), "float32")
    return paddle.jit.to_static(function, input_spec=[spec], full_graph=True)


def test_the_block(cpu):
    folder = DATA / "checkpoints/deepseek_v3_modelopt"
    expected = np.load(folder / "expected.npz")
    block = static(NVFP4MoE.from_pretrained(folder, 1), None, 256)
    for tokens in (3, 20):
        assert_close(
            block(tensor(expected["x"][:tokens])), expected["layer1.out"][:tokens], "float32"
        )


def test_the_quantizer(cpu):
    def round_trip(x):
        return F.nvfp4_dequantize(F.nvfp4_quantize(x))

    case = np.load(DATA / "quantizer/normal_fp32.npz")
    out = static(round_trip, None, case["x"].shape[1])(tensor(case["x"]))
    np.testing.assert_array_equal(out.numpy(), case["dequant"])


def traced(function, *inputs):
    """The shapes and dtypes that are inferred with each None unknown, and the results."""
    specs = [paddle.static.InputSpec(shape, array.dtype.name) for array, shape in inputs]
    program = paddle.jit.to_static(function, input_spec=specs, full_graph=True)
    results = program(*(tensor(array) for array, _ in inputs))
    inferred = [
        (value.shape, value.dtype.name.lower()) for value in paddle.utils.flatten(program.outputs)
    ]
    return inferred, results


def test_the_gemms(cpu):
    rng, counts = np.random.default_rng(0), np.array([3, 3], np.int32)
    one, stack = random_weight(rng, 48, 32), random_weight(rng, 2, 48, 32)
    matrix, matrices = F.pack_weight(nvfp4(one)), F.pack_weight(nvfp4(stack))
    x, bias = rng.standard_normal((2, 3, 32), "f"), rng.standard_normal(48, "f")

    def gemms(slabs, rows, counts, bias):
        return (
            F.nvfp4_linear(slabs, matrix, bias),
            F.nvfp4_grouped_gemm(rows, matrices, counts),
            F.nvfp4_grouped_gemm_masked(slabs, matrices, counts),
        )

    inputs = (x, [2, None, 32]), (x.reshape(6, 32), [None, 32]), (counts, [2]), (bias, [48])
    inferred, (dense, contiguous, masked) = traced(gemms, *inputs)
    assert inferred == [(shape, "float32") for shape in ([2, -1, 48], [-1, 48], [2, -1, 48])]
    expected = x @ stack.decode().swapaxes(1, 2)
    assert_close(dense, x @ one.decode().T + bias, "float32")
    assert_close(contiguous, expected.reshape(6, 48), "float32")
    assert_close(masked, expected, "float32")


def test_the_w4a4_pieces(cpu):
    rng, counts = np.random.default_rng(0), np.array([3, 3], np.int32)
    weight, x = random_weight(rng, 2, 48, 32), rng.standard_normal((2, 3, 64), "f")
    packed = F.pack_weight(nvfp4(weight))

    def pieces(x, scale, counts):
        q = F.nvfp4_quantize_activations(x, scale, counts, silu_and_mul=True)
        swizzled = F.swizzle_scales(q.scales)
        out = F.nvfp4_grouped_gemm_masked(q, packed, counts, dtype="float16")
        return q.codes, swizzled, F.unswizzle_scales(swizzled, 3, 2), out

    inputs = (x, [2, None, 64]), (np.full(2, 0.01, "f"), [2]), (counts, [2])
    inferred, (_, _, scales, out) = traced(pieces, *inputs)
    assert inferred == [
        *((shape, "uint8") for shape in ([2, -1, 16], [2, -1, 4], [2, 3, 2])),
        ([2, -1, 48], "float16"),
    ]
    x = reference.activate("silu", *np.split(x, 2, -1))
    np.testing.assert_array_equal(scales.numpy(), reference.quantize_activations(x, 100)[1])
    expected = reference.round_activations(x, 0.01) @ weight.decode().swapaxes(1, 2)
    assert_close(out, expected, "float16")


def test_both_moes_with_every_option(cpu):
    rng = np.random.default_rng(0)
    experts = random_experts(rng, 3, 48, 32)
    options = {"activation": "swigluoai", "limit": 1.5}
    for name, width in (("gate", 32), ("up", 32), ("down", 48)):
        options[f"{name}_bias"] = rng.standard_normal((3, width), "f")
    options["up_input_scale"], options["down_input_scale"] = rng.uniform(0.01, 0.02, (2, 3)).astype(
        "f"
    )
    packed = pack(experts, num_shared=1, **options)
    x, shared = rng.standard_normal((2, 5, 48), "f"), rng.random(5, "f")
    ids, weights = random_routing(rng, 5, 2, 1)

    def moes(slabs, counts, x, ids, weights, shared):
        keywords = {"precision": "w4a4", "shared_weights": shared, "weigh_inputs": True}
        routed = F.fused_moe(x, packed, ids, weights, **keywords)
        return F.fused_moe_masked(slabs, packed, counts, precision="w4a4"), routed

    inputs = [(x, [2, None, 48]), (np.array([5, 5]), [2]), (x[0], [None, 48])]
    inputs += [(ids, [None, 1]), (weights, [None, 1]), (shared, [None])]
    inferred, (masked, routed) = traced(moes, *inputs)
    assert inferred == [([2, -1, 48], "float32"), ([-1, 48], "float32")]
    expected = np.stack([reference.expert(x[e], experts, e, **options) for e in range(2)])
    assert_close(masked, expected, "float32")
    routing = np.column_stack([ids, np.full(5, 2)]), np.column_stack([weights, shared])
    assert_close(routed, reference.moe(x[0], experts, *routing, True, **options), "float32")


def test_a_shared_output_and_routing_weights_in_16_bits(cpu):
    rng = np.random.default_rng(0)
    experts = random_experts(rng, 3, 48, 32)
    packed = pack(experts)
    x, shared = rng.standard_normal((2, 5, 48), "f")
    ids, weights = random_routing(rng, 5, 3, 2)
    weights = weights.astype(np.float16)

    def moe(x, ids, weights, shared):
        return F.fused_moe(x, packed, ids, weights, shared_output=shared)

    inputs = (x, [None, 48]), (ids, [None, 2]), (weights, [None, 2]), (shared, [None, 48])
    inferred, out = traced(moe, *inputs)
    assert inferred == [([-1, 48], "float32")]
    assert_close(out, reference.moe(x, experts, ids, weights.astype("f")) + shared, "float32")


def test_a_wrong_argument_in_a_program_is_an_exception(cpu):
    weight = F.pack_weight(nvfp4(random_weight(np.random.default_rng(0), 16, 32)))

    def linear(x):
        return F.nvfp4_linear(x, weight)

    with pytest.raises(OSError, match=r"x must have shape \[2, 32\], but has \[2, 48\]"):
        static(linear, None, None)(tensor(np.ones((2, 48), "f")))
