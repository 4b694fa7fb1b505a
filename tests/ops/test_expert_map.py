"""`expert_map`, of packed and of unquantized experts."""

from contextlib import nullcontext

import numpy as np
import paddle
import pytest
import reference
from reference import Plain, Weight
from tensors import assert_close, captured, floats, nvfp4, overwrite, pack, rounded, tensor

from paddle_moe_ops import functional as F
from paddle_moe_ops.functional.unquantized import FloatExperts, float_moe

EACH_KERNEL = True
E, H, I, K = 10, 144, 80, 3  # noqa: E741
LAYER = reference.random_experts(np.random.default_rng(0), E, H, I)
HELD = [7, 2, 9, 4]  # the id at each place of the pack


def subset(ids):
    return [Weight(*(array[ids] for array in weight)) for weight in LAYER]


def map_of(held):
    places = np.full(E, -1, np.int32)
    places[held] = range(len(held))
    return places


def batch(tokens):
    """A token's first id is one that is held, so that no result is zero."""
    rng = np.random.default_rng(tokens)
    ids, weights = reference.random_routing(rng, tokens, E, K)
    ids[:, 0] = HELD[0]
    return rounded(rng.normal(size=(tokens, H)), "bfloat16"), ids, weights


def run(experts, x, ids, weights, places, moe=F.fused_moe, **options):
    inputs = tensor(x, "bfloat16"), experts, tensor(ids), tensor(weights)
    return moe(*inputs, expert_map=tensor(places), **options)


def share_of(held, x, ids, weights, layer=LAYER):
    return reference.moe(x, layer, np.where(np.isin(ids, held), ids, -1), weights)


@pytest.mark.parametrize("tokens", [1, 5, 70, 900])  # each way in which a GPU sorts its routes
@pytest.mark.parametrize("id_type", [np.int32, np.int64])
def test_an_uneven_share(device, tokens, id_type):
    x, ids, weights = batch(tokens)
    out = run(pack(subset(HELD)), x, ids.astype(id_type), weights, map_of(HELD))
    assert_close(out, share_of(HELD, x, ids, weights), "bfloat16")


@pytest.mark.parametrize("tokens", [1, 70])
def test_unquantized_experts(device, tokens):
    plain = [Plain(rounded(weight.decode(), "bfloat16")) for weight in LAYER]
    experts = FloatExperts(tuple(tensor(stack.codes[HELD], "bfloat16") for stack in plain))
    out = run(experts, *batch(tokens), map_of(HELD), float_moe)
    assert_close(out, share_of(HELD, *batch(tokens), plain), "bfloat16")
    with pytest.raises(ValueError, match="expert_map needs topk_ids"):
        float_moe(out, experts, None, None, expert_map=tensor(map_of(HELD)))


@pytest.mark.parametrize("tokens", [1, 5, 70, 900])
def test_several_ids_at_one_place(device, tokens):
    x, ids, weights = batch(tokens)
    places = (np.arange(E) % 2).astype(np.int32)  # two of a token's three ids meet
    out = run(pack(subset([0, 1])), x, ids, weights, places)
    assert_close(out, reference.moe(x, LAYER, places[ids], weights), "bfloat16")


@pytest.mark.parametrize("tokens", [1, 70, 900])
def test_stray_ids_and_entries_add_nothing(device, tokens):
    """Nor does an entry reach the shared expert, at place 4, or an id what lies around the map."""
    x, ids, weights = batch(tokens)
    places = map_of(HELD)
    places[places < 0] = 4, 5, -2, 1024, 2**31 - 1, -(2**31)
    strays = np.array([-1, -4, E, E + 3, 2**31, 2**32 + HELD[0], -(2**63), *range(E)])
    ids = np.c_[ids[:, :1], np.tile(strays, (tokens, 1))]
    weights = np.where(np.isin(ids, HELD), 0.5, np.nan).astype("f")
    around = tensor(np.pad(places, 4))
    inputs = tensor(x, "bfloat16"), pack(subset([*HELD, 0]), num_shared=1)
    out = F.fused_moe(*inputs, tensor(ids), tensor(weights), expert_map=around[4:-4])
    assert_close(out, share_of(HELD, x, ids, weights) + reference.expert(x, LAYER, 0), "bfloat16")


def test_a_map_with_no_expert_here_gives_zeros(device):
    assert not floats(run(pack(subset(HELD)), *batch(5), map_of([]))).any()


# The map's memory, from its values; and the map, from a tensor of that memory.
VIEWS = {
    "dense": (lambda places: places, lambda base: base),
    "unaligned": (lambda places: np.pad(places, (1, 0)), lambda base: base[1:]),
    "strided": (lambda places: places.repeat(2), lambda base: base[::2]),
}


def check_moves(view, tokens, prepare):
    """`prepare(work, *inputs)` is a context that gives the function to call after each move."""
    lay_out, view_of = VIEWS[view]
    x, ids, weights = batch(tokens)
    ids[0, 1:] = 5, HELD[1]  # one that arrives, and the one that it replaces
    held, experts = list(HELD), pack(subset(HELD))
    base = tensor(lay_out(map_of(held)))
    inputs, places = (tensor(x, "bfloat16"), tensor(ids), tensor(weights)), view_of(base)

    def work(x, ids, weights, places):
        return F.fused_moe(x, experts, ids, weights, expert_map=places)

    with prepare(work, *inputs, places) as call:
        assert_close(call(), share_of(held, x, ids, weights), "bfloat16")
        # Two experts give way to others, and then two change places.
        for moves in ({1: 5, 3: 0}, {0: held[2], 2: held[0]}):
            for at, new in moves.items():
                held[at] = new
            experts.update_(moves, *map(nvfp4, subset(list(moves.values()))))
            overwrite(base, tensor(lay_out(map_of(held))))
            assert_close(call(), share_of(held, x, ids, weights), "bfloat16")


@pytest.mark.parametrize("view", VIEWS)
def test_experts_move_between_calls(cpu, view):
    check_moves(view, 9, lambda work, *inputs: nullcontext(lambda: work(*inputs)))


@pytest.mark.parametrize("tokens", [1, 70])
@pytest.mark.parametrize("view", VIEWS)
def test_experts_move_under_a_captured_graph(kernel, gpu, view, tokens):
    if view == "strided" and (not gpu.startswith("gpu") or paddle.__version__ < "3"):
        pytest.skip("needs Paddle 3's own GPU kernel to make the view dense")
    check_moves(view, tokens, lambda work, *inputs: captured(lambda: work(*inputs)))


@pytest.mark.skipif(paddle.__version__ < "3", reason="needs Paddle 3's static graphs")
@pytest.mark.parametrize("view", VIEWS)
def test_experts_move_under_a_traced_program(cpu, view):
    def trace(work, *inputs):
        program = paddle.jit.to_static(work, full_graph=True, backend=None)
        return nullcontext(lambda: program(*inputs))

    check_moves(view, 9, trace)


@pytest.mark.parametrize(
    ("places", "options", "error", "message"),
    [
        (map_of(HELD), {"expert_offset": 2}, ValueError, "expert_offset must be 0, but is 2"),
        (map_of(HELD).astype(np.int64), {}, TypeError, "expert_map must be int32, but is int64"),
        (map_of(HELD)[None], {}, ValueError, r"expert_map must have shape .* has \[1, 10\]"),
        (map_of(HELD)[:0], {}, ValueError, r"expert_map must .* \[0\]"),
    ],
)
def test_wrong_maps(device, places, options, error, message):
    with pytest.raises(error, match=message):
        run(pack(subset(HELD)), *batch(2), places, **options)


def test_a_map_that_is_not_on_the_device(gpu):
    x, ids, weights = batch(2)
    inputs = tensor(x, "bfloat16"), pack(subset(HELD)), tensor(ids), tensor(weights)
    on_host = paddle.to_tensor(map_of(HELD), place=paddle.CPUPlace())
    with pytest.raises(ValueError, match=r"expert_map must be on .* like experts"):
        F.fused_moe(*inputs, expert_map=on_host)
    with pytest.raises(TypeError, match=r"expert_map must be a paddle\.Tensor"):
        F.fused_moe(*inputs, expert_map=map_of(HELD))
