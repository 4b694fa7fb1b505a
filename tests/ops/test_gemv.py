"""`fused_moe` on the one to four tokens that the GEMV kernel takes."""

from contextlib import ExitStack

import numpy as np
import pytest
import reference
from reference import random_routing
from tensors import HALF_TYPES, assert_close, captured, floats, overwrite, tensor
from variants import HIDDEN, INTERMEDIATE, VARIANTS, Layer

from paddle_moe_ops import functional as F

ROUTED, TOP_K = 24, 6
TOKENS = (1, 2, 3, 4)


def layer_of(variant="silu", shared=0):
    return Layer((ROUTED + shared, HIDDEN, INTERMEDIATE), shared, **VARIANTS[variant])


def expected_of(layer, x, ids, weights, shared_weights=None, shared_output=0, weigh_inputs=False):
    """`ids` are places in the pack."""
    routed, gate = layer.packed.num_experts, np.ones(len(x))
    gate = gate if shared_weights is None else shared_weights
    ids = np.where(ids < routed, ids, -1)
    for shared in range(routed, routed + layer.packed.num_shared):
        ids, weights = np.c_[ids, np.full(len(x), shared)], np.c_[weights, gate]
    out = reference.moe(x, layer.experts, ids, weights, weigh_inputs, **layer.options)
    return out + gate[:, None] * shared_output


@pytest.fixture
def check(device, launches):
    """Runs random tokens with `ids`, which lead to `places` in the pack."""

    def run(layer, dtype, ids, places=None, placement=None, **extras):
        places = ids if places is None else places
        here = (places >= 0) & (places < layer.packed.num_experts)
        weights = np.where(here, layer.rng.uniform(0.1, 1, ids.shape), np.nan).astype("f")
        x = layer.input(dtype, len(ids))
        given = {
            name: value
            if name == "weigh_inputs"
            else tensor(value, None if value.ndim == 1 else dtype)
            for name, value in extras.items()
        }
        arguments = tensor(x, dtype), layer.packed, tensor(ids), tensor(weights)
        out = F.fused_moe(*arguments, precision=layer.precision, **given, **placement or {})
        launches.assert_only("GEMV")
        expected = expected_of(layer, x, places, weights, **extras)
        if expected.any():
            assert_close(out, expected, dtype, tolerance=layer.tolerance)
        else:
            assert not floats(out).any()

    return run


def random_ids(layer, tokens, top_k=TOP_K, experts=None):
    return random_routing(layer.rng, tokens, experts or layer.packed.num_experts, top_k)[0]


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_variants(check, variant, dtype):
    layer = layer_of(variant)
    for tokens in TOKENS:
        check(layer, dtype, random_ids(layer, tokens))


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize("variant", ["silu", "swigluoai", "w4a4", "w4a4 swigluoai"])
def test_shared_experts_and_each_way_to_weigh(check, variant, dtype):
    layer = layer_of(variant, shared=2)  # which makes 32 routes of 4 tokens
    for tokens in TOKENS:
        ids, gate = random_ids(layer, tokens), layer.rng.uniform(0.1, 1, tokens).astype("f")
        check(layer, dtype, ids)
        check(layer, dtype, ids, shared_weights=gate)
        check(layer, dtype, ids, shared_weights=gate, weigh_inputs=True)


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize("variant", ["silu", "down bias"])
def test_a_shared_output(check, variant, dtype):
    layer = layer_of(variant)
    for tokens in TOKENS:
        ids, gate = random_ids(layer, tokens), layer.rng.uniform(0.1, 1, tokens).astype("f")
        check(layer, dtype, ids, shared_output=layer.input(dtype, tokens))
        ids[-1] = -1
        check(layer, dtype, ids, shared_output=layer.input(dtype, tokens), shared_weights=gate)


@pytest.mark.parametrize("index_type", [np.int32, np.int64])
@pytest.mark.parametrize(
    ("variant", "shared"), [("silu", 0), ("down bias", 1), ("w4a4 by expert", 0)]
)
def test_repeated_ids_and_ids_that_are_elsewhere(check, variant, shared, index_type):
    layer, limits = layer_of(variant, shared), np.iinfo(index_type)
    rows = np.array(
        [
            [-1, ROUTED, limits.max, limits.min, limits.max // 2 + 2, -2],  # none is here
            [5, 5, 5, 5, 5, 5],
            [-1, -1, -1, -1, -1, ROUTED - 1],
            [0, -1, 5, 0, ROUTED, 7],
        ],
        index_type,
    )
    for chosen in ([0], [1], [2], [0, 0], [0, 3], [3, 0, 2], [1, 2, 3, 0], [0, 0, 0, 2], [1] * 4):
        check(layer, "bfloat16", rows[chosen])


@pytest.mark.parametrize("variant", ["silu", "w4a4 by expert"])
def test_a_share_of_a_layer(check, variant):
    layer, everywhere = layer_of(variant), 3 * ROUTED
    places = layer.rng.permutation(everywhere).astype(np.int32)
    places[places >= ROUTED] = -1
    for tokens in TOKENS:
        ids = random_ids(layer, tokens, 8, everywhere)
        check(layer, "float16", ids, ids - ROUTED, {"expert_offset": ROUTED})
        check(layer, "float16", ids, places[ids], {"expert_map": tensor(places)})


@pytest.mark.parametrize("variant", ["silu", "relu2", "w4a4"])
@pytest.mark.parametrize(
    ("sizes", "top_k"),
    [
        ((8, 16, 16), 1),  # most blocks have no row
        ((64, 9232, 48), 8),  # the second GEMM takes several rounds
        ((32, 80, 1040), 8),  # the first does, and the activations nearly fill the mailbox
        ((40, 2320, 80), 32),  # a lone token has all the routes, and a slice or two for each
    ],
)
def test_shapes(check, variant, sizes, top_k):
    layer = Layer(sizes, **VARIANTS[variant])
    for tokens, dtype in zip(TOKENS[: 32 // top_k], 2 * HALF_TYPES, strict=False):
        check(layer, dtype, random_ids(layer, tokens, top_k))


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize("variant", ["silu", "clamped_swiglu", "relu2", "w4a4 by expert"])
def test_nan_stays_in_its_token(device, launches, variant, dtype):
    layer = layer_of(variant)
    x, routing = layer.input(dtype, 4), random_routing(layer.rng, 4, ROUTED, TOP_K)

    def run(x):
        arguments = tensor(x, dtype), layer.packed, *map(tensor, routing)
        return floats(F.fused_moe(*arguments, precision=layer.precision))

    clean, dirty = run(x), x.copy()
    # A mailbox that passed these bits on would take them for "not yet".
    dirty[1, 37], dirty[3] = np.nan, np.uint32(0xFFFFFFFF).view("f")
    out = run(dirty)
    assert np.isfinite(clean).all()
    assert np.isnan(out[1::2]).all()
    np.testing.assert_array_equal(out[::2], clean[::2])
    np.testing.assert_array_equal(run(x), clean)
    launches.assert_only("GEMV")


@pytest.mark.parametrize("variant", ["silu", "w4a4 by expert"])
def test_replays_with_new_routing_among_other_sizes(gpu, launches, variant):
    """A launch finds the mailbox that an earlier one cleared, which had other routes."""
    layer, sizes = layer_of(variant), (1, 2, 4, 9)

    def draw(tokens):
        ids, weights = random_routing(layer.rng, tokens, ROUTED, TOP_K)
        ids[layer.rng.random(ids.shape) < layer.rng.random()] = -1
        ids[0, 0] = layer.rng.integers(ROUTED)
        return layer.input("bfloat16", tokens), ids, weights

    def tensors_of(x, ids, weights):
        return tensor(x, "bfloat16"), tensor(ids), tensor(weights)

    def run(x, *routing):
        return F.fused_moe(x, layer.packed, *routing, precision=layer.precision)

    inputs = {tokens: tensors_of(*draw(tokens)) for tokens in sizes}
    with ExitStack() as graphs:
        replays = {t: graphs.enter_context(captured(lambda t=t: run(*inputs[t]))) for t in sizes}
        launches.assert_only("GEMV", "decode")
        for step, tokens in enumerate(layer.rng.choice(sizes, 200).tolist()):
            arrays = draw(tokens)
            fresh = tensors_of(*arrays)
            for target, source in zip(inputs[tokens], fresh, strict=True):
                overwrite(target, source)
            out = replays[tokens]()
            np.testing.assert_array_equal(floats(out), floats(run(*fresh)))
            if step % 10 == 0:
                assert_close(out, expected_of(layer, *arrays), "bfloat16", ..., layer.tolerance)


@pytest.mark.parametrize(
    ("tokens", "top_k", "options"), [(5, 2, {}), (3, 11, {}), (1, 2, {"batch_invariant": True})]
)
def test_what_it_leaves_to_the_decode_kernel(gpu, launches, tokens, top_k, options):
    layer = layer_of()
    x, routing = layer.input("bfloat16", tokens), random_routing(layer.rng, tokens, ROUTED, top_k)
    out = F.fused_moe(tensor(x, "bfloat16"), layer.packed, *map(tensor, routing), **options)
    launches.assert_only("decode")
    assert_close(out, expected_of(layer, x, *routing), "bfloat16")
