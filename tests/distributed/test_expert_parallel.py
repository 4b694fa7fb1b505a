"""Expert parallelism's own work, with all the ranks in this process and NumPy between them."""

import os
import subprocess
import sys
from contextlib import ExitStack
from itertools import product

import numpy as np
import paddle
import pytest
from expert_shares import PATTERNS, Batch, Layer, assert_same_bits
from files import altered, copy_of
from invariance import every_call_asks
from paddle.distributed.communication.group import Group
from tensors import HALF_TYPES, captured, dirty_memory, floats, overwrite, rounded, tensor
from w4a8_devices import skip_without_w4a8

from paddle_moe_ops import _native
from paddle_moe_ops.distributed import ExpertParallel
from paddle_moe_ops.distributed.dispatcher import Dispatcher
from paddle_moe_ops.distributed.peer_memory import PeerMemory
from paddle_moe_ops.nn import NVFP4MoE

PHASES = ["prefill", "decode"]


def all_to_all(outboxes, sizes):
    parts = [
        np.split(rows.numpy(), np.cumsum(n)[:-1]) for rows, n in zip(outboxes, sizes, strict=True)
    ]
    return [tensor(np.concatenate(inbox)) for inbox in zip(*parts, strict=True)]


def dispatcher_of(layer, experts, inputs, **options):
    x, *routing = inputs
    return Dispatcher(
        x, experts, *routing, num_experts=layer.routed, ranks=len(layer.shares), **options
    )


def run_all(layer, batches, dtype, phase, **options):
    dirty_memory()
    precision = options.get("precision", "w4a16")
    ranks = [
        dispatcher_of(layer, layer.packed(rank, precision), batch.tensors(dtype), **options)
        for rank, batch in enumerate(batches)
    ]
    sizes = np.maximum([dispatcher.counts.numpy() for dispatcher in ranks], 1)
    if phase == "decode":
        sizes[:] = max(1, *(len(batch.x) for batch in batches))
    inboxes = all_to_all([d.dispatch(n.tolist()) for d, n in zip(ranks, sizes, strict=True)], sizes)
    run = Dispatcher.run_masked if phase == "decode" else Dispatcher.run
    answers = all_to_all(list(map(run, ranks, inboxes)), sizes.T)
    return list(map(Dispatcher.combine, ranks, answers))


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("pattern", PATTERNS)
def test_routing_patterns(device, pattern, phase, dtype):
    layer = Layer(ranks=4, routed=14, shared=1)
    batches = [layer.batch(rank, pattern, 9 + rank, 5, dtype) for rank in range(4)]
    outs, again = (run_all(layer, batches, dtype, phase) for _ in range(2))
    for out, repeat, batch in zip(outs, again, batches, strict=True):
        layer.check(out, batch, dtype)
        assert_same_bits(out, repeat)


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize(
    ("ranks", "routed", "tokens", "top_k", "hidden"),
    [
        (2, 2, 1, 1, 16),  # the least of everything
        (3, 7, 1100, 2, 32),  # more than one pass of the sort
        (2, 9, 3, 8, 7168),  # more than one pass over a row
        (40, 1024, 2, 32, 16),  # the most experts and choices
    ],
)
def test_sizes(device, phase, ranks, routed, tokens, top_k, hidden):
    layer = Layer(ranks, routed, hidden, intermediate=16)
    batches = [layer.batch(rank, "random", tokens, top_k, "float16") for rank in range(ranks)]
    for out, batch in zip(run_all(layer, batches, "float16", phase), batches, strict=True):
        layer.check(out, batch, "float16")


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("precision", ["w4a16", "w4a4", "w4a8"])
@pytest.mark.parametrize("weigh_inputs", [False, True])
def test_biases_and_shared_experts_count_once(device, phase, precision, weigh_inputs):
    if precision == "w4a8":
        skip_without_w4a8()
    layer = Layer(ranks=3, routed=8, shared=2, extras=True)
    batches = [layer.batch(rank, "random", 12, 3, "bfloat16") for rank in range(3)]
    gate = np.linspace(0.1, 1, 12, dtype="f")
    options = {"precision": precision, "weigh_inputs": weigh_inputs}
    outs = run_all(layer, batches, "bfloat16", phase, shared_weights=tensor(gate), **options)
    for out, batch in zip(outs, batches, strict=True):
        layer.check(out, batch, "bfloat16", shared_weights=gate, **options)


@pytest.mark.parametrize("forced", ["decode", "prefill"])
@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("pattern", ["idle ranks", "one expert", "stray ids"])
def test_w4a8_with_each_kernel(w4a8_device, monkeypatch, pattern, phase, forced):
    monkeypatch.setenv("PADDLE_MOE_OPS_FORCE_KERNEL", forced)
    layer = Layer(ranks=3, routed=8, shared=1)
    batches = [layer.batch(rank, pattern, 40 + rank, 3, "float16") for rank in range(3)]
    outs = run_all(layer, batches, "float16", phase, precision="w4a8")
    for out, batch in zip(outs, batches, strict=True):
        layer.check(out, batch, "float16", "w4a8")


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize("phase", PHASES)
def test_routing_weights_in_16_bits(device, phase, dtype):
    class Batch16(Batch):
        def tensors(self, dtype):
            return tensor(self.x, dtype), tensor(self.ids), tensor(self.weights, dtype)

    layer = Layer(ranks=2, routed=6, shared=1)
    given = (layer.batch(rank, "random", 7, 3, dtype) for rank in range(2))
    batches = [Batch16(x, ids, rounded(weights, dtype)) for x, ids, weights in given]
    for out, batch in zip(run_all(layer, batches, dtype, phase), batches, strict=True):
        layer.check(out, batch, dtype)


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_batch_invariant_bits_follow_neither_the_rank_nor_the_phase(device, dtype):
    layer = Layer(ranks=3, routed=8, hidden=80 if device == "cpu" else 1024, shared=1, extras=True)
    pool, rng = layer.batch(0, "random", 400, 4, dtype), np.random.default_rng(0)

    def run(phase, shares):
        batches = [Batch(*(array[rows] for array in pool)) for rows in shares]
        with every_call_asks(True):
            outs = run_all(layer, batches, dtype, phase, batch_invariant=True)
        return np.vstack([floats(out) for out in outs])

    whole = run("prefill", np.array_split(np.arange(400), 3))
    layer.check(tensor(whole, dtype), pool, dtype)
    for phase, tokens in product(PHASES, (3, 50)):
        rows = rng.permutation(400)[:tokens]
        np.testing.assert_array_equal(run(phase, np.split(rows, [1, 2])), whole[rows])


@pytest.mark.parametrize("phase", PHASES)
def test_a_nan_token_spoils_no_other(device, phase):
    layer = Layer(ranks=2, routed=5)
    batches = [layer.batch(rank, "random", 6, 3, "bfloat16") for rank in range(2)]
    clean = np.vstack([floats(out) for out in run_all(layer, batches, "bfloat16", phase)])
    batches[0].x[0] = np.nan
    spoilt = np.vstack([floats(out) for out in run_all(layer, batches, "bfloat16", phase)])
    assert np.isnan(spoilt[0]).all()
    np.testing.assert_array_equal(spoilt[1:], clean[1:])


def test_a_token_goes_once_to_each_of_its_ranks_and_to_no_other(device):
    layer = Layer(ranks=5, routed=13, hidden=16)
    batch = layer.batch(0, "stray ids", 2500, 3, "float16")
    dispatcher = dispatcher_of(layer, layer.packed(0), batch.tensors("float16"))
    counts = dispatcher.counts.numpy()
    sent = dispatcher.dispatch((counts + 2).tolist()).numpy()
    messages = np.split(sent, np.cumsum(counts + 2)[:-1])
    for share, count, rows in zip(layer.shares, counts, messages, strict=True):
        is_there = np.isin(batch.ids, share)
        visitors = is_there.any(axis=1)
        assert count == visitors.sum()
        np.testing.assert_array_equal(rows[:count, :16], batch.x[visitors])
        ids = rows.view(np.int32)[:, 8:11]
        np.testing.assert_array_equal(ids[count:], -1)
        np.testing.assert_array_equal(
            ids[:count], np.where(is_there, batch.ids - share[0], -1)[visitors]
        )


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_the_sum_is_float32_in_the_order_of_the_choices(device, dtype):
    rng = np.random.default_rng(0)
    parts, addend = (rounded(rng.normal(size=(n, 48)), dtype) for n in (30, 20))
    slots, weights = rng.integers(-3, 33, (20, 11), np.int32), rng.random((20, 11), "f")
    expected = addend.copy()
    for slot, weight in zip(slots.T, weights.T, strict=True):
        expected += (weight * ((slot >= 0) & (slot < 30)))[:, None] * parts[slot % 30]
    tensors = {"parts": tensor(parts, dtype), "slots": tensor(slots), "weights": tensor(weights)}
    (out,) = _native.call("sum_tokens", tensors | {"addend": tensor(addend, dtype)}, False)
    np.testing.assert_array_equal(floats(out), rounded(expected, dtype))


def test_each_stretch_of_decode_replays_with_new_routing(gpu):
    ranks, capacity, dtype = 3, 8, "bfloat16"
    layer, tokens = Layer(ranks, 10, hidden=256, intermediate=128, shared=1), [8, 0, 5]
    sizes, experts = np.full((ranks, ranks), capacity), [layer.packed(r) for r in range(ranks)]

    def batches_of(pattern, seed):
        return [layer.batch(r, pattern, tokens[r], 3, dtype, seed) for r in range(ranks)]

    def send(rank):
        dispatcher = dispatcher_of(layer, experts[rank], inputs[rank])
        return dispatcher, dispatcher.dispatch([capacity] * ranks)

    def deliver(outboxes, inboxes):
        for inbox, rows in zip(inboxes, all_to_all(outboxes, sizes), strict=True):
            overwrite(inbox, rows)

    inputs = [batch.tensors(dtype) for batch in batches_of("random", 0)]
    with ExitStack() as graphs:

        def capture(work, among=range(ranks)):
            return [graphs.enter_context(captured(lambda r=r: work(r))) for r in among]

        sends = capture(send)
        dispatchers, messages = zip(*(replay() for replay in sends), strict=True)
        inboxes = all_to_all(messages, sizes)
        runs = capture(lambda r: dispatchers[r].run_masked(inboxes[r]))
        answers = all_to_all([replay() for replay in runs], sizes)
        busy = np.flatnonzero(tokens)  # an idle rank has nothing to combine
        combines = capture(lambda r: dispatchers[r].combine(answers[r]), busy)

        for seed, pattern in enumerate(["random", "one rank", "one expert", "random"], 1):
            batches = batches_of(pattern, seed)
            for rank in busy:
                for old, new in zip(inputs[rank], batches[rank].tensors(dtype), strict=True):
                    overwrite(old, new)
            deliver([replay()[1] for replay in sends], inboxes)
            deliver([replay() for replay in runs], answers)
            eager = run_all(layer, batches, dtype, "decode")
            for rank, replay in zip(busy, combines, strict=True):
                layer.check(replay(), batches[rank], dtype)
                assert_same_bits(replay(), eager[rank])


@pytest.mark.parametrize("top_k", [1, 2, 3])
@pytest.mark.parametrize("dtype", [*HALF_TYPES, "float32"])
@pytest.mark.parametrize("run", [Dispatcher.run, Dispatcher.run_masked])
def test_a_refusal_has_a_messages_form_and_stops_its_receiver(cpu, run, dtype, top_k):
    layer = Layer(ranks=2, routed=6)
    inputs = layer.batch(0, "random", 4, top_k, dtype).tensors(dtype)
    dispatcher = dispatcher_of(layer, layer.packed(0), inputs)
    messages, refusals = dispatcher.dispatch([4, 4]), dispatcher.refusals(8)
    assert (refusals.shape, refusals.dtype) == (messages.shape, messages.dtype)
    with pytest.raises(RuntimeError, match="another rank of ep_group refused its arguments"):
        run(dispatcher, all_to_all([messages, refusals], np.full((2, 2), 4))[0])


RECEIVE_A_REFUSAL = """
import os, paddle
from expert_shares import Layer
from tensors import GPU
from paddle_moe_ops.distributed.dispatcher import Dispatcher

paddle.set_device(GPU)
layer = Layer(ranks=1, routed=6)
x, *routing = layer.batch(0, "random", 4, 2, "bfloat16").tensors("bfloat16")
dispatcher = Dispatcher(x, layer.packed(), *routing, num_experts=6, ranks=1)
dispatcher.run_masked(dispatcher.refusals(4))
paddle.device.synchronize()
os._exit(0)
"""


def test_a_refusal_stops_a_gpu(gpu):
    """In a process of its own, whose CUDA context does not survive."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", RECEIVE_A_REFUSAL]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=120)
    assert done.returncode != 0
    assert "another rank of ep_group refused its arguments" in done.stdout + done.stderr


@pytest.mark.parametrize("phase", PHASES)
def test_a_group_of_one_with_a_strided_batch(cpu, phase):
    layer = Layer(ranks=1, routed=6, shared=1)
    batch = layer.batch(0, "random", 6, 2, "float32")
    x, ids, weights = (tensor(a.reshape(2, 3, -1).T.copy()).transpose([2, 1, 0]) for a in batch)
    call = getattr(ExpertParallel(Group(0, 0, [0]), 6), phase)
    out = call(x, layer.packed(), ids, weights, **({"capacity": 6} if phase == "decode" else {}))
    assert out.shape == [2, 3, layer.hidden]
    layer.check(out.reshape([6, -1]), batch, "float32")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"capacity": 3}, ValueError, "x has 4 tokens, but the decode capacity is 3"),
        ({"capacity": 0}, ValueError, "capacity must be positive, but is 0"),
        ({"capacity": 2**31}, ValueError, r"1 to 1073741824 messages for a rank \(the limit\)"),
        ({"x": np.ones((4, 16), "e")}, ValueError, r"x must have shape \[\.\.\., 80\]"),
        ({"x": np.ones((4, 80), "i")}, TypeError, "x.* must be bfloat16 or float16"),
        ({"topk_ids": np.ones((4, 2), "f")}, TypeError, "topk_ids must be int32 or int64"),
        ({"topk_ids": np.ones((3, 2), "i")}, ValueError, r"topk_ids must have shape \[4, 2\]"),
        ({"topk_ids": np.ones((4, 33), "i")}, ValueError, "topk_ids must have 1 to 32 columns"),
        ({"topk_weights": np.ones((4, 2), "i")}, TypeError, "topk_weights must be .*float32"),
        ({"experts": None}, TypeError, "experts must be of type PackedExperts"),
    ],
)
def test_wrong_arguments_are_refused_before_any_all_to_all(device, change, error, message):
    layer = Layer(ranks=2, routed=5)
    x, ids, weights = layer.batch(0, "random", 4, 2, "float16").tensors("float16")
    given = {"x": x, "experts": layer.packed(0), "topk_ids": ids, "topk_weights": weights}
    change = {k: tensor(v) if isinstance(v, np.ndarray) else v for k, v in change.items()}
    with pytest.raises(error, match=message):
        ExpertParallel(Group(0, 0, [0, 1]), 5).decode(**(given | {"capacity": 4} | change))


def test_a_rank_reads_no_other_rank_s_experts(cpu, tmp_path):
    folder, layer = copy_of("deepseek_v3_modelopt", tmp_path), 1
    with altered(folder) as tensors:
        codes = tensors["model.layers.1.mlp.experts.6.up_proj.weight"].copy()
        name = "model.layers.1.mlp.experts.0.up_proj.weight_scale"
        tensors[name] = np.full_like(tensors[name], np.nan)
    with pytest.raises(ValueError, match=f"{name} is NaN"):
        NVFP4MoE.from_pretrained(folder, layer, ep_group=Group(0, 0, [0, 1, 2]))
    block = NVFP4MoE.from_pretrained(folder, layer, ep_group=Group(1, 0, [0, 1, 2]))
    assert (block.config.num_experts, block.experts.num_experts) == (16, 5)
    np.testing.assert_array_equal(block.state_dict()["experts.up_proj.weight"].numpy()[0], codes)


def test_an_uncalibrated_expert_gets_the_whole_layer_s_largest_scale(cpu, tmp_path):
    """Even on a rank that has no calibrated one."""
    folder = copy_of("deepseek_v3_modelopt", tmp_path)
    with altered(folder) as tensors:
        for expert, scale in enumerate([0, np.nan, 7]):
            name = f"model.layers.1.mlp.experts.{expert}.down_proj.input_scale"
            tensors[name] = np.full_like(tensors[name], scale)
    group = Group(0, 0, list(range(8)))
    state = NVFP4MoE.from_pretrained(folder, 1, precision="w4a4", ep_group=group).state_dict()
    np.testing.assert_array_equal(state["experts.down_proj.input_scale"].numpy()[:2], 7)


def test_wrong_groups_and_shares(cpu):
    with pytest.raises(ValueError, match="tp_group or ep_group, but both were given"):
        NVFP4MoE(32, 32, 4, 2, tp_group=Group(0, 0, [0, 1]), ep_group=Group(0, 0, [0, 1]))
    with pytest.raises(TypeError, match="ep_group must be of type Group, but is int"):
        ExpertParallel(2, 8)
    with pytest.raises(ValueError, match=r"not among the ranks of ep_group, \[1, 2\]"):
        ExpertParallel(Group(-1, 0, [1, 2]), 8)
    with pytest.raises(ValueError, match="ep_group has 3 ranks, but there are only 2 experts"):
        ExpertParallel(Group(0, 0, [0, 1, 2]), 2)
    layer = Layer(ranks=2, routed=5)
    x, *routing = layer.batch(0, "random", 4, 2, "float32").tensors("float32")
    with pytest.raises(ValueError, match="hold the 2 routed experts of rank 1, but holds 5"):
        ExpertParallel(Group(1, 0, [0, 1]), 5).prefill(x, layer.packed(), *routing)


def test_wrong_transports(cpu):
    group, choices = Group(0, 0, [0, 1]), "'collectives' or 'peer_memory', but is 'nvlink'"
    with pytest.raises(ValueError, match=f"^transport must be {choices}"):
        ExpertParallel(group, 8, transport="nvlink")
    with pytest.raises(ValueError, match=f"^ep_transport must be {choices}"):
        NVFP4MoE(32, 32, 4, 2, ep_group=group, ep_transport="nvlink")
    with pytest.raises(ValueError, match="ep_transport 'peer_memory' needs an ep_group"):
        NVFP4MoE(32, 32, 4, 2, ep_transport="peer_memory")
    with pytest.raises(ValueError, match="at most 8 ranks, but there are 9"):
        PeerMemory(0, 9)


@pytest.mark.skipif(paddle.__version__ < "3", reason="needs Paddle 3's static graphs")
@pytest.mark.parametrize("run", [Dispatcher.run, Dispatcher.run_masked])
def test_the_dispatcher_in_a_static_graph(cpu, run):
    layer = Layer(ranks=1, routed=6, shared=1)
    experts, batch = layer.packed(), layer.batch(0, "random", 5, 2, "float32")

    def work(x, ids, weights):
        dispatcher = dispatcher_of(layer, experts, (x, ids, weights))
        return dispatcher.combine(run(dispatcher, dispatcher.dispatch([8])))

    specs = [paddle.static.InputSpec([None, a.shape[1]], a.dtype.name) for a in batch]
    program = paddle.jit.to_static(work, input_spec=specs, full_graph=True)
    layer.check(program(*batch.tensors("float32")), batch, "float32")
