"""The operators under the layers: products with float weights, and the steps between products."""

import numpy as np
import pytest
import reference
from reference import Plain
from tensors import (
    HALF_TYPES,
    TOLERANCE,
    assert_close,
    captured,
    dirty_memory,
    floats,
    overwrite,
    rounded,
    tensor,
)

from paddle_moe_ops.functional.elementwise import add, round_activations
from paddle_moe_ops.functional.unquantized import FloatExperts, float_linear, float_moe

EACH_KERNEL = True
# Of the activations and the weights: the 16-bit format twice, and the widened one twice.
TYPE_PAIRS = [
    ("bfloat16", "bfloat16"),
    ("float16", "float16"),
    ("float16", "bfloat16"),
    ("bfloat16", "float32"),
]
each_kind_of_expert = pytest.mark.parametrize(
    "options",
    [
        {},
        {"gated": False, "activation": "relu2"},
        {"biases": True, "activation": "swigluoai", "limit": 1.5},
    ],
    ids=["silu", "relu2", "swigluoai"],
)


def normal(rng, *shape, dtype="bfloat16", gain=1):
    return rounded(gain * rng.standard_normal(shape, "f"), dtype)


def experts_of(rng, count, hidden, width, dtype="bfloat16", gated=True, biases=False, **options):
    """Ours, and the reference's function of x, ids and weights."""
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    stacks, vectors = dict.fromkeys(shapes), {}
    for name, (n, k) in list(shapes.items())[not gated :]:
        stacks[name] = normal(rng, count, n, k, dtype=dtype, gain=k**-0.5)
        if biases:
            vectors[f"{name}_bias"] = normal(rng, count, n, dtype="float32")
    ours = FloatExperts(
        tuple(None if stack is None else tensor(stack, dtype) for stack in stacks.values()),
        tuple(tensor(vectors[key]) if (key := f"{n}_bias") in vectors else None for n in shapes),
        **options,
    )
    plain = [None if stack is None else Plain(stack) for stack in stacks.values()]
    return ours, lambda *routing: reference.moe(
        *routing[:1], plain, *routing[1:], **vectors, **options
    )


# One row; a full token tile and one row more; several ragged ones; too many rows for split-K.
@pytest.mark.parametrize("rows", [1, 32, 33, 331, 20001])
@pytest.mark.parametrize("weight_type", TOLERANCE)
@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_linear(device, dtype, weight_type, rows):
    rng = np.random.default_rng(0)
    # N ends inside an n-tile, and K inside a k-tile.
    x, weight = normal(rng, rows, 560, dtype=dtype), normal(rng, 144, 560, dtype=weight_type)
    out = float_linear(tensor(x, dtype), tensor(weight, weight_type))
    assert_close(out, x @ weight.T, dtype)


def test_the_largest_blocks_of_split_k_cut_a_long_k(gpu):
    rng = np.random.default_rng(0)
    x, weight = normal(rng, 4100, 7184), normal(rng, 400, 7184)
    out = float_linear(tensor(x, "bfloat16"), tensor(weight, "bfloat16"))
    assert_close(out, x @ weight.T, "bfloat16")


@pytest.mark.parametrize("weight_type", ["float16", "float32"])
def test_weights_are_not_rounded_to_the_activations(device, weight_type):
    step = {"float16": 2.0**-10, "float32": 2.0**-18}[weight_type]
    weight = np.tile([1 + step, -1], (16, 8))
    out = float_linear(tensor(np.ones((1, 16)), "bfloat16"), tensor(weight, weight_type))
    np.testing.assert_array_equal(floats(out), np.full((1, 16), 8 * step))


@pytest.mark.parametrize("tokens", [1, 40, 300])
@pytest.mark.parametrize("weigh_inputs", [False, True])
@each_kind_of_expert
@pytest.mark.parametrize(("dtype", "weight_type"), TYPE_PAIRS)
def test_moe(device, dtype, weight_type, options, weigh_inputs, tokens):
    rng = np.random.default_rng(0)
    experts, expected = experts_of(rng, 5, 144, 80, weight_type, **options)
    x, (ids, weights) = normal(rng, tokens, 144), reference.random_routing(rng, tokens, 5, 3)
    inputs = tensor(x, dtype), experts, tensor(ids), tensor(weights)
    out = float_moe(*inputs, weigh_inputs=weigh_inputs)
    assert_close(out, expected(x, ids, weights, weigh_inputs), dtype)
    np.testing.assert_array_equal(
        float_moe(*inputs, weigh_inputs=weigh_inputs).numpy(), out.numpy()
    )


@pytest.mark.parametrize("tokens", [3, 70])
def test_a_single_expert_needs_no_ids(device, tokens):
    rng = np.random.default_rng(0)
    experts, expected = experts_of(rng, 1, 48, 32)
    x, (ids, weights) = normal(rng, tokens, 48), reference.random_routing(rng, tokens, 1, 1)
    for given, meant in ((tensor(weights), weights), (None, np.ones_like(weights))):
        out = float_moe(tensor(x, "bfloat16"), experts, None, given)
        assert_close(out, expected(x, ids, meant), "bfloat16")


@pytest.mark.parametrize("tokens", [1, 21, 150, 1100, 2001, 5000])
@each_kind_of_expert
@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_a_shared_mlp(gpu, dtype, options, tokens):
    """Wide enough that split-K cuts both GEMMs, until the batch fills the GPU without that."""
    rng = np.random.default_rng(0)
    experts, expected = experts_of(rng, 1, 1040, 656, dtype, **options)
    x = normal(rng, tokens, 1040)
    dirty_memory()
    out = float_moe(tensor(x, dtype), experts, None, None)
    assert_close(out, expected(x, np.zeros((tokens, 1), int), np.ones((tokens, 1), "f")), dtype)


def test_foreign_and_repeated_ids_and_a_token_of_nan(device):
    rng = np.random.default_rng(0)
    experts, expected = experts_of(rng, 1024, 16, 16)
    x, weights = normal(rng, 4, 16), rng.random((4, 2), "f")
    ids = np.array([[1031, 1031], [-1, 8], [7, 2**40], [1031, 8]])
    x[3] = np.nan
    dirty_memory()
    out = float_moe(tensor(x, "bfloat16"), experts, tensor(ids), tensor(weights), expert_offset=8)
    assert_close(out, expected(x, ids - 8, weights)[:3], "bfloat16", np.s_[:3])


def test_more_tokens_than_the_workspace_holds(device):
    """They go in two chunks. Few routes lead to an expert, so there is little to compute."""
    rng = np.random.default_rng(0)
    experts, expected = experts_of(rng, 2, 16, 4096)
    x, weights = normal(rng, 4500, 16), rng.random((4500, 32), "f")
    ids = np.full(weights.shape, -1)
    ids[::10, 5], ids[::7, 31] = 0, 1
    out = float_moe(tensor(x, "bfloat16"), experts, tensor(ids), tensor(weights))
    assert_close(out, expected(x, ids, weights), "bfloat16")


def test_a_graph_follows_new_routes(gpu):
    rng = np.random.default_rng(0)
    experts, expected = experts_of(rng, 6, 64, 32)
    x, (ids, weights) = normal(rng, 20, 64), reference.random_routing(rng, 20, 6, 2)
    inputs = tensor(x, "bfloat16"), experts, tensor(np.zeros_like(ids)), tensor(weights)
    with captured(lambda: float_moe(*inputs)) as replay:
        overwrite(inputs[2], tensor(ids))
        assert_close(replay(), expected(x, ids, weights), "bfloat16")


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_add_and_round(device, dtype):
    x, y = normal(np.random.default_rng(0), 2, 3, 101, 48, dtype=dtype)
    total = add(tensor(x, dtype), tensor(y, dtype))
    np.testing.assert_array_equal(floats(total), rounded(x + y, dtype))
    scale = np.float32(2**-10)
    out = round_activations(tensor(x, dtype), tensor(scale))
    np.testing.assert_array_equal(floats(out) * scale, reference.round_activations(x, scale))


def test_wrong_arguments(cpu):
    x, experts = tensor(np.ones((2, 32), "f")), experts_of(np.random.default_rng(0), 2, 32, 16)[0]
    with pytest.raises(ValueError, match=r"x must have shape \[2, 48\], but has \[2, 32\]"):
        float_linear(x, tensor(np.ones((16, 48), "f")))
    with pytest.raises(ValueError, match="without topk_ids there must be one expert"):
        float_moe(x, experts, None, None)
    with pytest.raises(TypeError, match="y must be float32, but is float16"):
        add(x, tensor(np.ones((2, 32)), "float16"))
