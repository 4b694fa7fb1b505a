"""One rank of the test of expert parallelism over peer memory. test_distributed.py starts it."""

import os
import time
from functools import partial
from unittest import mock

import numpy as np
import paddle
import pytest
import ranks_expert_parallel as either
from expert_shares import Layer, assert_same_bits
from reference import Weight
from tensors import GPU, assert_close, captured, floats, overwrite, pack, tensor
from w4a8_devices import has_w4a8

from paddle_moe_ops.distributed import ExpertParallel, agreement, close_peer_memory, peer_memory
from paddle_moe_ops.nn import NVFP4MoE

PEERS = "peer_memory"


def parallel_of(group, experts=19):
    return ExpertParallel(group, experts, transport=PEERS)


def only_last(group, patch):
    return patch if group.rank == group.nranks - 1 else mock.patch.dict({})


def check_refused_set_ups(group):
    """The last rank differs, and every rank gets the cause."""
    last = group.nranks - 1

    def fails(message, patch):
        with only_last(group, patch), pytest.raises(ValueError, match=message):
            parallel_of(group)

    elsewhere = mock.patch.object(peer_memory, "_machine", lambda: {"boot": "0", "name": "far"})
    fails(f"on one machine, but rank 0 is on .* and rank {last} on 'far'", elsewhere)
    if GPU is None:
        fails("rank 0 of ep_group cannot use peer memory: it needs a GPU", mock.patch.dict({}))
        with pytest.raises(ValueError, match="needs a GPU, but the current device is the CPU"):
            NVFP4MoE(32, 16, 8, 2, ep_group=group, ep_transport=PEERS)
        return
    size, timeout = peer_memory.SIZE, peer_memory.TIMEOUT
    fails(f"agree on {size}, but rank 0 has 256", mock.patch.dict(os.environ, {size: "64"}))
    fails(f"rank {last} .* {timeout} must be a number", mock.patch.dict(os.environ, {timeout: "x"}))
    no_handle = mock.patch.object(peer_memory.base64, "b64decode", lambda _: bytes(64))
    fails(f"rank {last} .* no peer access to the GPU of rank 0", no_handle)
    honest = peer_memory.PeerMemory.start_gather
    garbled = mock.patch.object(peer_memory.PeerMemory, "start_gather", lambda m, w: honest(m, ~w))
    fails(f"the pattern that rank {last} wrote to it arrived changed", garbled)
    with pytest.raises(ValueError, match=f"num_experts, but rank 0 has 19 and rank {last} has 20"):
        parallel_of(group, 19 + (group.rank == last))


def check_replays(group):
    """Two layers in one graph, on new routing each time, with a rank that is late."""
    sizes = [(19, 256, 64, 1, 4, "bfloat16"), (9, 80, 48, 0, 2, "float16")]
    tokens, layers = 3 + 5 * group.rank % 14, []
    for experts, hidden, width, shared, top_k, dtype in sizes:
        layer = Layer(group.nranks, experts, hidden, width, shared)
        draw = partial(layer.batch, group.rank, tokens=tokens, top_k=top_k, dtype=dtype)
        x, *routing = inputs = draw("random").tensors(dtype)
        run = parallel_of(group, experts).decode
        call = partial(run, x, layer.packed(group.rank), *routing, capacity=16)
        layers.append((layer, draw, inputs, call, dtype))
    with (
        mock.patch.object(agreement, "all_gather", side_effect=AssertionError("a collective")),
        captured(lambda: [call() for *_, call, _ in layers]) as replay,
    ):
        for seed, pattern in enumerate(["random", "one expert", "one rank", "random"]):
            batches = [draw(pattern, seed=seed) for _, draw, *_ in layers]
            for (_, _, inputs, _, dtype), batch in zip(layers, batches, strict=True):
                for target, source in zip(inputs, batch.tensors(dtype), strict=True):
                    overwrite(target, source)
            time.sleep(0.3 * (group.rank == seed % group.nranks))
            for (layer, *_, call, dtype), batch, out in zip(layers, batches, replay(), strict=True):
                layer.check(out, batch, dtype)
                assert_same_bits(out, call())


def check_options(group):
    """Each of them on strided tokens, in both phases."""
    layer = Layer(group.nranks, 19, 144, 48, shared=2, extras=True)
    parallel, tokens = parallel_of(group), 5 + group.rank
    gates = np.linspace(0.1, 1, tokens, dtype="f")
    precisions = ["w4a16", "w4a4", *["w4a8"] * has_w4a8()]
    for index, precision in enumerate(precisions):
        own = layer.packed(group.rank, "w4a8" if precision == "w4a8" else "w4a16")
        dtype = ["bfloat16", "float16"][index % 2]
        batch = layer.batch(group.rank, "stray ids", tokens, 5, dtype)
        _, ids, weights = batch.tensors(dtype)
        x = tensor(np.stack([batch.x, batch.x + 1], -1), dtype)[..., 0]
        for call in (parallel.prefill, partial(parallel.decode, capacity=40)):
            run = partial(call, x, own, ids, weights, precision=precision)
            layer.check(run(shared_weights=tensor(gates)), batch, dtype, precision, gates)
            layer.check(run(weigh_inputs=True), batch, dtype, precision, weigh_inputs=True)


def check_float16_overflow(group):
    """Each expert gives 131072, under a weight of 1/8."""

    def ones(gain):
        return Weight(
            np.full((1, 16, 8), 0x22, np.uint8),
            np.full((1, 16, 1), 0x38, np.uint8),
            np.float32([gain]),
        )

    own, parallel = pack([ones(2), ones(1), ones(16)]), parallel_of(group, group.nranks)
    ids = tensor(np.int32([[(group.rank + 1) % group.nranks]]))
    x, weights = tensor(np.ones((1, 16)), "float16"), tensor(np.float32([[0.125]]))
    for kernel in ("decode", "prefill"):
        with mock.patch.dict(os.environ, PADDLE_MOE_OPS_FORCE_KERNEL=kernel):
            out = parallel.decode(x, own, ids, weights, capacity=1)
        assert_close(out, np.full((1, 16), 16384), "float16")


def check_wide_and_long(group):
    layer, parallel = Layer(group.nranks, 16, 8192, 32), parallel_of(group, 16)
    batch, own = layer.batch(group.rank, "random", 1024, 4, "bfloat16"), layer.packed(group.rank)
    x, *routing = batch.tensors("bfloat16")
    prefilled = parallel.prefill(x, own, *routing)
    layer.check(prefilled, batch, "bfloat16")
    assert_close(parallel.decode(x, own, *routing, capacity=1024), floats(prefilled), "bfloat16")


def check_disagreements(group):
    """In prefill, and in decode on request, every rank raises and the group stays usable."""
    layer, last = Layer(group.nranks, 19), group.nranks - 1
    own, first, second = layer.packed(group.rank), parallel_of(group), parallel_of(group)

    def call(parallel=first, capacity=None, dtype="bfloat16", tokens=5, **options):
        batch = layer.batch(group.rank, "random", tokens, 4, dtype)
        x, *routing = batch.tensors(dtype)
        run = partial(parallel.decode, capacity=capacity) if capacity else parallel.prefill
        layer.check(run(x, own, *routing, **options), batch, dtype)

    def fails(message, usual, **odd):
        with pytest.raises(ValueError, match=message):
            call(**usual | (odd if group.rank == last else {}))

    fails(f"rank 0 has bfloat16 and rank {last} has float16", {}, dtype="float16")
    fails("shared_weights needs shared experts", {}, shared_weights=tensor(np.ones(5, "f")))
    fails("must agree on layer", {}, parallel=second)
    fails("x has 9 tokens, but the decode capacity is 8", {}, capacity=8, tokens=9)
    with mock.patch.dict(os.environ, PADDLE_MOE_OPS_CHECK_RANKS="1"):
        fails(f"capacity, but rank 0 has 8 and rank {last} has 16", {"capacity": 8}, capacity=16)
    call(capacity=8)


def check_small_buffers(group):
    """Closing them, and then batches that take many rounds."""
    layer, old = Layer(group.nranks, 19, 1024, 32, shared=1), parallel_of(group)
    batch = layer.batch(group.rank, "random", 500 // (1 + group.rank), 4, "bfloat16")
    (x, *routing), own = batch.tensors("bfloat16"), layer.packed(group.rank)
    close_peer_memory(group)
    with pytest.raises(RuntimeError, match="has been closed"):
        old.prefill(x, own, *routing)
    with mock.patch.dict(os.environ, {peer_memory.SIZE: "2"}):
        parallel = parallel_of(group)
    layer.check(parallel.prefill(x, own, *routing), batch, "bfloat16")
    layer.check(parallel.decode(x, own, *routing, capacity=500), batch, "bfloat16")
    close_peer_memory(group)


if __name__ == "__main__":
    world = paddle.distributed.init_parallel_env()
    os.environ[peer_memory.TIMEOUT] = "60"
    check_refused_set_ups(world)
    if GPU is not None:
        for phase in ("decode", "prefill"):
            either.check_patterns(world, phase, PEERS)
            either.check_against_transformers(world, phase, PEERS)
        either.check_batch_invariance(world, PEERS)
        check_replays(world)
        check_options(world)
        check_float16_overflow(world)
        check_wide_and_long(world)
        check_disagreements(world)
        check_small_buffers(world)
    print(f"rank {world.rank} of {world.nranks} passed")
