"""Activations, biases, W4A4 and the ways to weigh a route, in both MoE operators."""

import numpy as np
import pytest
import reference
from files import CHECKPOINTS, expected_of, read_tensors
from reference import Weight, random_routing
from tensors import (
    HALF_TYPES,
    W4A4_TOLERANCE,
    assert_close,
    captured,
    floats,
    overwrite,
    pack,
    tensor,
)
from variants import EXPERTS, HIDDEN, VARIANTS, Layer

from paddle_moe_ops import functional as F

EACH_KERNEL = True


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_routed(device, variant, dtype):
    layer = Layer(**VARIANTS[variant])
    for tokens in (5, 400):  # test_gemv.py has fewer
        layer.check_routed(tokens, dtype)


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_masked(device, variant, dtype):
    layer = Layer(**VARIANTS[variant])
    layer.check_masked([0, 5, 1, 0, 2, 0], 8, dtype)
    layer.check_masked([33, 0, 130, 1, 300, 5], 300, dtype)


@pytest.mark.parametrize("variant", VARIANTS)
def test_float32_on_the_cpu(cpu, variant):
    """Tight enough to tell the two GELUs apart, and to notice a few wrong codes."""
    layer = Layer(**VARIANTS[variant])
    layer.tolerance = None
    layer.check_routed(4, "float32")


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh"])
def test_the_gelus_differ_in_their_tail(device, activation):
    layer = Layer(activation=activation, biases="gate")
    layer.options["gate_bias"][:] = -3
    layer.experts[0].global_scale[:] /= 10
    layer.packed = pack(layer.experts, **layer.options)
    layer.check_routed(5, "bfloat16")


@pytest.mark.parametrize("variant", ["swigluoai", "w4a4", "w4a4 swigluoai"])
@pytest.mark.parametrize("sizes", [(3, 7168, 128), (3, 256, 4096)])
def test_where_k_is_split(device, variant, sizes):
    layer = Layer(sizes, **VARIANTS[variant])
    layer.check_routed(5, "bfloat16")
    layer.check_masked([2, 0, 19], 32, "float16")


@pytest.mark.parametrize("index_type", [np.int32, np.int64])
def test_masked_counts_out_of_range(device, index_type):
    limits = np.iinfo(index_type)
    counts = np.array([-1, limits.max, 7, limits.min, limits.max // 2 + 4, 38], index_type)
    Layer().check_masked(counts, 37, "bfloat16")


@pytest.mark.parametrize(
    ("sizes", "counts", "capacity"),
    [
        ((1, 16, 16), [1], 1),
        ((3, 192, 48), [1000, 0, 999], 1000),
        ((4, 256, 96), [4, 0, 4, 1], 2048),
        ((1024, 32, 32), [0, 1, 2, 9] * 256, 9),
    ],
)
def test_masked_shapes(device, sizes, counts, capacity):
    Layer(sizes).check_masked(counts, capacity, "float16")


def test_masked_leaves_out_shared_experts_and_takes_no_rows(device):
    layer = Layer(num_shared=2, biases="down")
    layer.check_masked([3, 0, 1, 2], 3, "float16")
    for capacity in (0, 4):
        x, none = tensor(np.zeros((4, capacity, HIDDEN)), "float16"), tensor(np.zeros(4, "i"))
        assert F.fused_moe_masked(x, layer.packed, none).shape == x.shape


@pytest.mark.parametrize("variant", ["silu", "swigluoai", "w4a4", "w4a4 swigluoai"])
@pytest.mark.parametrize("tokens", [5, 400])
def test_weights_on_the_inputs(device, variant, tokens):
    Layer(**VARIANTS[variant]).check_routed(tokens, "float16", weigh_inputs=True)


@pytest.mark.parametrize("weigh_inputs", [False, True])
@pytest.mark.parametrize("variant", ["down bias", "w4a4 by expert"])
@pytest.mark.parametrize("shape", [(5,), (400, 1)])
def test_weights_of_shared_experts(device, variant, shape, weigh_inputs):
    layer, tokens = Layer(num_shared=2, **VARIANTS[variant]), shape[0]
    x, shared = layer.input("bfloat16", tokens), layer.rng.random(shape, "f")
    ids, weights = random_routing(layer.rng, tokens, 4, 2)
    arguments = tensor(x, "bfloat16"), layer.packed, tensor(ids), tensor(weights)
    options = {"precision": layer.precision, "weigh_inputs": weigh_inputs}
    out = F.fused_moe(*arguments, shared_weights=tensor(shared), **options)
    ids = np.hstack([ids, np.tile([4, 5], (tokens, 1))])
    weights = np.column_stack([weights, shared, shared])
    expected = reference.moe(x, layer.experts, ids, weights, weigh_inputs, **layer.options)
    assert_close(out, expected, "bfloat16", tolerance=layer.tolerance)


@pytest.mark.parametrize("variant", ["clamped_swiglu", "relu2", "w4a4", "w4a4 swigluoai"])
@pytest.mark.parametrize("tokens", [6, 200])
def test_nan_comes_out_in_its_own_row_alone(device, variant, tokens):
    layer = Layer(**VARIANTS[variant])
    x, routing = layer.input("bfloat16", tokens), random_routing(layer.rng, tokens, EXPERTS, 2)

    def run():
        arguments = tensor(x, "bfloat16"), layer.packed, *map(tensor, routing)
        return floats(F.fused_moe(*arguments, precision=layer.precision))

    clean = run()
    x[1::2, 37] = np.nan
    dirty = run()
    np.testing.assert_array_equal(dirty[::2], clean[::2])
    assert np.isfinite(clean).all()
    assert np.isnan(dirty[1::2]).all()


def test_w4a4_rounds_faint_blocks_to_zero(device):
    layer = Layer(input_scales="same")
    x = layer.input("bfloat16", 4) * np.array([[1], [0], [2.0**-24], [2.0**-12]], "f")
    x[0, 16:64] = 0
    routing = random_routing(layer.rng, 4, EXPERTS, 2)
    out = F.fused_moe(tensor(x, "bfloat16"), layer.packed, *map(tensor, routing), precision="w4a4")
    expected = reference.moe(x, layer.experts, *routing, **layer.options)
    assert not expected[1:3].any()
    assert_close(out, expected, "bfloat16", tolerance=W4A4_TOLERANCE)


def test_w4a16_ignores_the_input_scales(device):
    layer = Layer(input_scales="own")
    layer.precision, layer.options, layer.tolerance = "w4a16", {}, None
    layer.check_routed(5, "float16")


def test_unusable_input_scales_become_the_largest_of_the_others(device):
    layer = Layer(input_scales="own")
    given = np.array([0, 2e-3, np.inf, 1e-40, 1e-3, np.nan], "f")
    layer.packed = pack(layer.experts, up_input_scale=given, down_input_scale=np.array(4e-3, "f"))
    layer.options["up_input_scale"][:] = [2e-3, 2e-3, 2e-3, 2e-3, 1e-3, 2e-3]
    layer.options["down_input_scale"][:] = 4e-3
    layer.check_masked([3] * EXPERTS, 3, "bfloat16")


@pytest.mark.parametrize("variant", ["swigluoai", "w4a4", "w4a4 by expert"])
@pytest.mark.parametrize("capacity", [8, 200])
def test_replay_with_new_counts_and_routing(gpu, variant, capacity):
    layer = Layer(**VARIANTS[variant])
    x = layer.input("bfloat16", EXPERTS, capacity)
    slabs, tokens = tensor(x, "bfloat16"), tensor(x[0], "bfloat16")
    counts = tensor(np.zeros(EXPERTS, np.int32))
    ids, weights = map(tensor, random_routing(layer.rng, capacity, EXPERTS, 2))

    def work():
        masked = F.fused_moe_masked(slabs, layer.packed, counts, precision=layer.precision)
        return masked, F.fused_moe(tokens, layer.packed, ids, weights, precision=layer.precision)

    with captured(work) as replay:
        for new in ([capacity] * EXPERTS, [0, 0, 3, 0, 0, 0], [5, -1, 9999, 0, 1, 7]):
            new_ids = random_routing(layer.rng, capacity, EXPERTS, 2)[0]
            overwrite(counts, tensor(np.array(new, np.int32)))
            overwrite(ids, tensor(new_ids))
            masked, routed = replay()
            layer.assert_masked(masked, x, new, "bfloat16")
            expected = reference.moe(x[0], layer.experts, new_ids, weights.numpy(), **layer.options)
            assert_close(routed, expected, "bfloat16", tolerance=layer.tolerance)
            np.testing.assert_array_equal(floats(routed), floats(work()[1]))


def read_layer(name, layer):
    """Gate, up and down, each with its input scales, and how many of the experts are shared."""
    tensors = {}
    for path in (CHECKPOINTS / name).glob("*.safetensors"):
        tensors |= read_tensors(path)
    prefix = f"model.layers.{layer}.mlp."
    stems = [f"experts.{i}" for i in range(len(tensors[prefix + "gate.weight"]))]
    shared = any(key.startswith(prefix + "shared_experts") for key in tensors)

    def stack(role, suffix):
        return np.stack(
            [
                tensors[f"{prefix}{s}.{role}_proj.{suffix}"]
                for s in stems + ["shared_experts"] * shared
            ]
        )

    def read(role):
        scales = stack(role, "weight_scale").view(np.uint8)
        if name.endswith("_ct"):
            of_weight, of_input = (
                1 / stack(role, f"{of}_global_scale")[:, 0] for of in ("weight", "input")
            )
            return Weight(stack(role, "weight_packed"), scales, of_weight), of_input
        return Weight(stack(role, "weight"), scales, stack(role, "weight_scale_2")), stack(
            role, "input_scale"
        )

    return *zip(*map(read, ("gate", "up", "down")), strict=True), int(shared)


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize(
    "name",
    ["qwen3_moe_modelopt", "qwen3_moe_modelopt_i192_split", "deepseek_v3_modelopt", "qwen3_moe_ct"],
)
def test_w4a4_of_real_checkpoints(device, name, dtype):
    layer, golden = expected_of(name)
    experts, (_, up, down), shared = read_layer(name, layer)
    packed = pack(experts, num_shared=shared, up_input_scale=up, down_input_scale=down)
    routing = tensor(golden["topk_ids"]), tensor(golden["topk_weights"])
    out = F.fused_moe(tensor(golden["x"], dtype), packed, *routing, precision="w4a4")
    assert_close(out, golden["out_w4a4"], dtype, tolerance=W4A4_TOLERANCE)
