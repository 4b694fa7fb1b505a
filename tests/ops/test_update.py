"""`update_`, of packed and of unquantized experts."""

import gc

import numpy as np
import paddle
import pytest
import reference
from tensors import W4A4_TOLERANCE, assert_close, captured, floats, nvfp4, pack, rounded, tensor

from paddle_moe_ops import functional as F
from paddle_moe_ops.functional.unquantized import FloatExperts, float_moe

E, H, I = 6, 80, 48  # noqa: E741
PLACES = [4, 0, 1]  # out of order, with a run of two
X = rounded(np.random.default_rng(0).normal(size=(13, H)), "bfloat16")
IDS, WEIGHTS = reference.random_routing(np.random.default_rng(0), len(X), E, 4)


def random_experts(seed, count, **options):
    return reference.random_experts(np.random.default_rng(seed), count, H, I, **options)


def random_biases(seed, count):
    rng, widths = np.random.default_rng(seed), {"gate_bias": I, "up_bias": I, "down_bias": H}
    return {name: rng.normal(size=(count, n)).astype("f") for name, n in widths.items()}


def random_input_scales(seed, count):
    scales = np.random.default_rng(seed).uniform(0.001, 0.004, (2, count)).astype("f")
    return dict(zip(("up_input_scale", "down_input_scale"), scales, strict=True))


def spliced(old, new, places=PLACES):
    """`old`, with `new` at `places`: arrays, or tuples or dicts of them."""
    if old is None or new is None:
        return old
    if isinstance(old, dict):
        return {key: spliced(array, new.get(key), places) for key, array in old.items()}
    if isinstance(old, tuple):
        values = [spliced(*pair, places) for pair in zip(old, new, strict=True)]
        return type(old)(*values) if hasattr(old, "_fields") else tuple(values)
    result = old.copy()
    result[places] = new
    return result


def update(experts, places, weights, **arrays):
    experts.update_(places, *map(nvfp4, weights), **{k: tensor(a) for k, a in arrays.items()})


def run(experts, **options):
    moe = float_moe if isinstance(experts, FloatExperts) else F.fused_moe
    return moe(tensor(X, "bfloat16"), experts, tensor(IDS), tensor(WEIGHTS), **options)


def assert_computes(out, weights, tolerance=None, **arrays):
    expected = reference.moe(X, weights, IDS, WEIGHTS, **arrays)
    assert_close(out, expected, "bfloat16", tolerance=tolerance)


def tensors_of(experts):
    found = []
    experts._map(found.append)
    return found


@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize("gated", [True, False])
def test_only_the_given_experts_change_and_nothing_moves(device, gated, per_row):
    old, new = (random_experts(n, n, gated=gated, per_row=per_row) for n in (E, 3))
    experts = pack(old)
    addresses = [t.data_ptr() for t in tensors_of(experts)]
    update(experts, PLACES, new)
    assert_computes(run(experts), spliced(old, new))
    assert [t.data_ptr() for t in tensors_of(experts)] == addresses
    unpacked = [q and [t.numpy() for t in vars(q).values()] for q in experts.unpack()]
    np.testing.assert_equal(unpacked, [w and list(w) for w in spliced(old, new)])


@pytest.mark.parametrize("indices", [tuple, np.array, tensor, iter])
def test_indices_of_other_types(cpu, indices):
    old, new = random_experts(0, E), random_experts(1, 3)
    update(experts := pack(old), indices(PLACES), new)
    assert_computes(run(experts), spliced(old, new))


def test_no_experts_is_no_change(cpu):
    experts = pack(old := random_experts(0, E), **(biases := random_biases(0, E)))
    update(experts, [], random_experts(1, 0), **random_biases(1, 0))
    assert_computes(run(experts), old, **biases)


def test_shared_experts_follow_the_routed_ones(device):
    old, new = random_experts(0, E + 1), random_experts(1, 1)
    update(experts := pack(old, num_shared=1), [E], new)
    expected = reference.moe(X, old, IDS, WEIGHTS) + reference.expert(X, new, 0)
    assert_close(run(experts), expected, "bfloat16")


def test_global_scales_take_the_form_of_the_pack(device):
    def by_row(weights):
        return tuple(
            w._replace(global_scale=w.global_scale[:, None].repeat(w.codes.shape[1], 1))
            for w in weights
        )

    old, new = random_experts(0, E), random_experts(1, 3)
    for packed, given in ((by_row(old), new), (old, by_row(new))):
        update(experts := pack(packed), PLACES, given)
        assert_computes(run(experts), spliced(old, new))


@pytest.mark.parametrize("left_out", [None, "up_bias", "down_input_scale"])
def test_biases_and_input_scales_change_if_given(device, left_out):
    old, new = random_experts(0, E), random_experts(1, 3)
    held, given = (random_biases(n, n) | random_input_scales(n, n) for n in (E, 3))
    given.pop(left_out, None)
    update(experts := pack(old, **held), PLACES, new, **given)
    out = run(experts, precision="w4a4")
    assert_computes(out, spliced(old, new), W4A4_TOLERANCE, **spliced(held, given))


def test_an_unusable_input_scale_gets_the_largest_of_the_others(cpu):
    old, new, held = random_experts(0, E), random_experts(1, 1), random_input_scales(0, E)
    update(experts := pack(old, **held), [2], new, down_input_scale=np.zeros(1, "f"))
    held["down_input_scale"][2] = np.delete(held["down_input_scale"], 2).max()
    assert_computes(run(experts, precision="w4a4"), spliced(old, new, [2]), W4A4_TOLERANCE, **held)


def test_one_input_scale_for_all_may_change_for_all_but_not_for_some(device):
    old, new = random_experts(0, E), random_experts(1, E)
    scales = random_input_scales(0, E) | {"up_input_scale": np.full(E, 0.002, "f")}
    experts = pack(old, **scales)
    with pytest.raises(ValueError, match="up_input_scale must stay the same for all experts"):
        update(experts, PLACES, random_experts(1, 3), up_input_scale=np.float32(0.003))
    assert_computes(run(experts, precision="w4a4"), old, W4A4_TOLERANCE, **scales)
    update(experts, range(E), new, up_input_scale=np.float32(0.003))
    scales["up_input_scale"][:] = 0.003
    assert_computes(run(experts, precision="w4a4"), new, W4A4_TOLERANCE, **scales)


def spoiled(weight, field, value):
    """With `value` as the last element, so that a check must see all of it."""
    array = getattr(weight, field).copy()
    array.flat[-1] = value
    return nvfp4(weight._replace(**{field: array}))


REFUSALS = {
    "indices must be 0 to 5, but one is 6": lambda _: {"indices": [0, 1, E]},
    "indices must be 0 to 5, but one is -1": lambda _: {"indices": [0, 1, -1]},
    "indices must differ, but 1 is there 2 times": lambda _: {"indices": [1, 0, 1]},
    "each of indices must be an integer, but is float": lambda _: {"indices": [0, 1, 2.0]},
    "each of indices must be an integer, but is bool": lambda _: {"indices": [True, False, 2]},
    "indices must be a list of integers, but is int": lambda _: {"indices": 3},
    r"gate_bias must have shape \[2, 48\], but has \[3, 48\]": lambda _: {"indices": [0, 1]},
    "gate must be given": lambda _: {"gate": None},
    "down must be of type NVFP4Tensor": lambda new: {"down": tensor(new[2].decode())},
    r"down must have shape \[3, 80, 48\], but has \[3, 48, 80\]": lambda new: {
        "down": nvfp4(new[1])
    },
    r"down has a NaN or negative block scale, at \[2, 79, 2\]": lambda new: {
        "down": spoiled(new[2], "scales", 0x7F)
    },
    "the global scale of down holds NaN": lambda new: {
        "down": spoiled(new[2], "global_scale", np.nan)
    },
    "down has global scales that differ by row": lambda _: {
        "down": nvfp4(random_experts(2, 3, per_row=True)[2])
    },
    "down_bias holds NaN or infinity": lambda _: {
        "down_bias": tensor(np.full((3, H), np.inf, "f"))
    },
    "down_bias must be float32": lambda _: {"down_bias": tensor(np.ones((3, H)), "float16")},
    "up_input_scale must be None": lambda _: {"up_input_scale": tensor(np.ones(3, "f"))},
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_refused_update_changes_nothing(device, message):
    experts, new = pack(random_experts(0, E), **random_biases(0, E)), random_experts(1, 3)
    before = [t.numpy().copy() for t in tensors_of(experts)]
    arguments = {
        "indices": PLACES,
        **dict(zip(("gate", "up", "down"), map(nvfp4, new), strict=True)),
    }
    arguments |= {name: tensor(bias) for name, bias in random_biases(1, 3).items()}
    with pytest.raises((TypeError, ValueError), match=message):
        experts.update_(**arguments | REFUSALS[message](new))
    np.testing.assert_equal([t.numpy() for t in tensors_of(experts)], before)


def test_an_update_adds_no_gate_and_no_bias(cpu):
    experts, new = pack(random_experts(0, E, gated=False)), random_experts(1, 3)
    with pytest.raises(ValueError, match="gate must be None, since these experts have none"):
        update(experts, PLACES, new)
    with pytest.raises(ValueError, match="up_bias must be None, since these experts have none"):
        update(experts, PLACES, (None, *new[1:]), up_bias=np.ones((3, I), "f"))


def test_weights_on_another_device_are_refused(gpu):
    experts = pack(random_experts(0, E))
    paddle.set_device("cpu")
    with pytest.raises(ValueError, match=r"gate must be on .* like the experts, but is on"):
        update(experts, PLACES, random_experts(1, 3))


def test_no_allocation_lasts(device):
    def allocated():
        gc.collect()
        memory = "host" if device == "cpu" else "device"
        return getattr(paddle.base.core, f"{memory}_memory_stat_current_value")("Allocated", 0)

    new, empty = [*map(nvfp4, random_experts(1, 3))], allocated()
    experts = pack(random_experts(0, E))
    if (before := allocated()) == empty:
        pytest.skip(f"this Paddle does not count what it allocates on {device}")
    experts.update_(PLACES, *new)
    assert allocated() == before


@pytest.mark.parametrize("precision", ["w4a16", "w4a4"])
def test_a_captured_graph_sees_the_new_experts(gpu, precision):
    def extras(count):
        scales = random_input_scales(count, count) if precision == "w4a4" else {}
        return random_biases(count, count) | scales

    old, new = random_experts(0, E), random_experts(1, 3)
    experts, tolerance = pack(old, **extras(E)), W4A4_TOLERANCE if precision == "w4a4" else None
    x, routing = tensor(X, "bfloat16"), (tensor(IDS), tensor(WEIGHTS))
    with captured(lambda: F.fused_moe(x, experts, *routing, precision=precision)) as replay:
        assert_computes(replay(), old, tolerance, **extras(E))
        update(experts, PLACES, new, **extras(3))
        assert_computes(replay(), spliced(old, new), tolerance, **spliced(extras(E), extras(3)))


@pytest.mark.skipif(paddle.__version__ < "3", reason="needs Paddle 3's static graphs")
def test_a_traced_program_sees_the_new_experts_but_cannot_update_them(cpu):
    old, new = random_experts(0, E), random_experts(1, 3)
    experts, inputs = pack(old), (tensor(X, "bfloat16"), tensor(IDS), tensor(WEIGHTS))

    @paddle.jit.to_static(full_graph=True, backend=None)
    def program(x, ids, weights):
        return F.fused_moe(x, experts, ids, weights)

    assert_computes(program(*inputs), old)
    update(experts, PLACES, new)
    assert_computes(program(*inputs), spliced(old, new))
    stacks = [*map(nvfp4, new)]

    @paddle.jit.to_static(full_graph=True, backend=None)
    def updating(x):
        experts.update_(PLACES, *stacks)
        return x

    with pytest.raises(NotImplementedError, match="update_ cannot be traced"):
        updating(inputs[0])


def random_floats(seed, count, dtype, gated=True):
    return tuple(w and rounded(w.decode(), dtype) for w in random_experts(seed, count, gated=gated))


def uploaded(stacks, dtype):
    return tuple(None if stack is None else tensor(stack, dtype) for stack in stacks)


def plain(stacks):
    return [None if stack is None else reference.Plain(stack) for stack in stacks]


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_unquantized_experts(device, dtype, gated):
    old, new = (random_floats(n, n, dtype, gated) for n in (E, 3))
    held, given = (random_biases(n, n)["down_bias"] for n in (E, 3))
    experts = FloatExperts(uploaded(old, dtype), (None, None, tensor(held)))
    addresses = [t.data_ptr() for t in tensors_of(experts)]
    experts.update_(PLACES, *uploaded(new, dtype), down_bias=tensor(given))
    assert_computes(run(experts), plain(spliced(old, new)), down_bias=spliced(held, given))
    assert [t.data_ptr() for t in tensors_of(experts)] == addresses


def test_unquantized_experts_trade_places_from_their_own_memory(cpu):
    old = random_floats(0, E, "bfloat16")
    experts = FloatExperts(uploaded(old, "bfloat16"))
    experts.update_([1, 0], *(stack[:2] for stack in experts.weights))
    np.testing.assert_equal([*map(floats, experts.weights)], [w[[1, 0, 2, 3, 4, 5]] for w in old])


def test_a_refused_update_of_unquantized_experts_changes_nothing(device):
    old, new = (random_floats(n, n, "bfloat16") for n in (E, 3))
    experts, (gate, up, _) = FloatExperts(uploaded(old, "bfloat16")), uploaded(new, "bfloat16")
    with pytest.raises(TypeError, match="down must be bfloat16, but is float32"):
        experts.update_(PLACES, gate, up, tensor(new[2]))
    new[2][-1, -1, -1] = np.nan
    with pytest.raises(ValueError, match="down holds NaN or infinity"):
        experts.update_(PLACES, gate, up, tensor(new[2], "bfloat16"))
    np.testing.assert_equal([*map(floats, experts.weights)], list(old))


def test_a_strided_view_is_a_source_but_no_target(cpu):
    old, new = (random_floats(n, n, "float32") for n in (E, 3))
    strided_new, strided_old = (
        tuple(tensor(np.repeat(stack, 2, -1))[..., ::2] for stack in stacks)
        for stacks in (new, old)
    )
    experts = FloatExperts(uploaded(old, "float32"))
    experts.update_(PLACES, *strided_new)
    np.testing.assert_equal(tuple(map(floats, experts.weights)), spliced(old, new))
    with pytest.raises(ValueError, match="a strided view cannot be updated in place"):
        FloatExperts(strided_old).update_(PLACES, *strided_new)


def test_a_captured_graph_sees_new_unquantized_experts(gpu):
    old, new = (random_floats(n, n, "bfloat16") for n in (E, 3))
    experts = FloatExperts(uploaded(old, "bfloat16"))
    x, routing = tensor(X, "bfloat16"), (tensor(IDS), tensor(WEIGHTS))
    with captured(lambda: float_moe(x, experts, *routing)) as replay:
        experts.update_(PLACES, *uploaded(new, "bfloat16"))
        assert_computes(replay(), plain(spliced(old, new)))
