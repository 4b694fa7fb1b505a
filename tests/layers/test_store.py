"""The store by itself, as a loader that pushes one matrix at a time uses it."""

import numpy as np
import pytest
import reference
from tensors import assert_close, rounded, tensor

from paddle_moe_ops._weights.store import WeightStore
from paddle_moe_ops._weights.submodules import Experts

E, H, I = 4, 64, 48  # noqa: E741
EXPERTS = Experts("", E, H, I)


def state_of(weights):
    return {
        f"{role}_proj.weight{suffix}": array
        for role, weight in zip(("gate", "up", "down"), weights, strict=True)
        for suffix, array in zip(("", "_scale", "_scale_2"), weight, strict=True)
    }


def check(store, weights):
    rng = np.random.default_rng(1)
    x, routing = (
        rounded(rng.normal(size=(9, H)), "bfloat16"),
        reference.random_routing(rng, 9, E, 3),
    )
    out = EXPERTS.run(store.weights()["experts"], tensor(x, "bfloat16"), *map(tensor, routing))
    assert_close(out, reference.moe(x, weights, *routing), "bfloat16")


@pytest.mark.parametrize("kind", [np.array, tensor])
@pytest.mark.parametrize("packed", [False, True])
def test_matrices_come_in_any_order_and_the_missing_ones_are_known(device, packed, kind):
    rng = np.random.default_rng(0)
    state = state_of(weights := reference.random_experts(rng, E, H, I))
    store = WeightStore({"experts": EXPERTS})
    if packed:
        store.weights()
    pieces = [(key, expert) for key in state for expert in range(E)]
    waiting = [pieces[index] for index in rng.permutation(len(pieces))]
    while waiting:
        assert {(k, e) for k, e in pieces if store.is_missing(k, [e])} == set(waiting)
        assert bool(store.tensors()) == packed
        key, expert = waiting.pop()
        store.put(key, kind(state[key][[expert]]), [expert])
    assert store.tensors()
    assert not any(map(store.is_missing, state))
    np.testing.assert_equal({key: store.get(key) for key in state}, state)
    check(store, weights)


def test_an_expert_that_never_came_is_blank(device):
    weights = reference.random_experts(np.random.default_rng(0), E, H, I)
    store, given = WeightStore({"experts": EXPERTS}), [3, 0, 1]
    for key, array in state_of(weights).items():
        store.put(key, array[given], given)
    weights[2].codes[2] = 0
    check(store, weights)
    assert store.is_missing("down_proj.weight", [2])
    assert not store.get("down_proj.weight_scale")[2].any()


def test_rows_that_do_not_fit_are_refused(cpu):
    store, codes = WeightStore({"experts": EXPERTS}), np.ones((1, I, H // 2), np.uint8)
    with pytest.raises(ValueError, match="there is no row 4 of 4"):
        store.put("up_proj.weight", tensor(codes), [E])
    with pytest.raises(ValueError, match=r"up_proj.weight must have shape \[2, 48, 32\]"):
        store.put("up_proj.weight", codes, [0, 1])
    assert all(store.is_missing("up_proj.weight", [expert]) for expert in range(E))
