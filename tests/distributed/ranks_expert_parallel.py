"""One rank of the expert-parallel test. test_distributed.py starts it, and so can you:

PYTHONPATH=.:tests/support python -m paddle.distributed.launch --gpus 0,1 \\
    tests/distributed/ranks_expert_parallel.py

NVFP4_TEST_MODE is prefill or decode; without it both run. NVFP4_TEST_ITERS is how often each call
is made, to the same bits: 2 by default, and at least.
"""

import copy
import os
from dataclasses import asdict
from functools import partial
from unittest import mock

import numpy as np
import paddle
import pytest
from collective_graphs import CAN_CAPTURE, check_graphs
from expert_shares import PATTERNS, Layer, assert_same_bits
from files import CHECKPOINTS, expected_of
from tensors import GPU, HALF_TYPES, W4A4_TOLERANCE, assert_close, dirty_memory, floats, tensor
from w4a8_devices import has_w4a8

from paddle_moe_ops import functional as F
from paddle_moe_ops.distributed import ExpertParallel, agreement
from paddle_moe_ops.nn import NVFP4MoE

MODE = os.environ.get("NVFP4_TEST_MODE")
PHASES = [MODE] if MODE else ["prefill", "decode"]
ITERS = max(2, int(os.environ.get("NVFP4_TEST_ITERS", "2")))
CAPACITY = 24
BLOCKS = [
    "deepseek_v3_modelopt",  # a shared expert
    "qwen2_moe_modelopt",  # and a gate on it
    "gpt_oss_modelopt",  # biases, in stacks
    "gpt_oss_mxfp4",  # and a global scale for each row
    "deepseek_v3_ct_mxfp4",  # the same, for shared experts too
    "llama4_modelopt",  # routing weights on the input
    "nemotron_h_modelopt_latent",  # experts narrower than the block, and a shared MLP apart
    "glm4_moe_modelopt_float_experts",
]


def check_patterns(group, phase, transport="collectives"):
    """No number of ranks from 2 to 8 divides 19 experts. They have biases, and one is shared."""
    layer = Layer(group.nranks, 19, hidden=256, intermediate=64, shared=1, extras=True)
    parallel = ExpertParallel(group, 19, transport=transport)
    whole, own = layer.packed(), layer.packed(group.rank)
    assert list(parallel.share) == list(layer.shares[group.rank])
    if phase == "decode":
        call, tokens = partial(parallel.decode, capacity=CAPACITY), CAPACITY - group.rank % 3
    else:
        call, tokens = parallel.prefill, 70 + 13 * group.rank
    dirty_memory()
    for index, pattern in enumerate(PATTERNS):
        dtype = HALF_TYPES[index % 2]
        batch = layer.batch(group.rank, pattern, tokens, 4, dtype)
        x, *routing = batch.tensors(dtype)
        out, *repeats = (call(x, own, *routing) for _ in range(ITERS))
        layer.check(out, batch, dtype)
        if len(batch.x):
            assert_close(out, floats(F.fused_moe(x, whole, *routing)), dtype)
        for repeat in repeats:
            assert_same_bits(out, repeat)

    if phase == "decode":
        x, *routing = layer.batch(group.rank, "random", CAPACITY + 1, 4, dtype).tensors(dtype)
        with pytest.raises(ValueError, match="25 tokens, but the decode capacity is 24"):
            call(x, own, *routing)


def rows_of(group):
    """Each rank's own of a checkpoint's tokens. The first rank is idle."""
    return np.arange(group.rank - 1, 16, group.nranks - 1) if group.rank else np.arange(0)


def check_against_transformers(group, phase, transport="collectives"):
    capacity, rows = CAPACITY if phase == "decode" else None, rows_of(group)
    split = {"ep_group": group, "ep_transport": transport}
    for name in BLOCKS:
        layer, expected = expected_of(name)
        block = NVFP4MoE.from_pretrained(CHECKPOINTS / name, layer, **split)
        fresh = NVFP4MoE(**asdict(block.config), **split)
        fresh.set_state_dict(copy.deepcopy(block).state_dict())
        for dtype in HALF_TYPES:
            x = tensor(expected["x"][rows], dtype)
            out = block(x, decode_capacity=capacity)
            assert_same_bits(out, fresh(x, decode_capacity=capacity))
            assert out.shape == x.shape
            if len(rows):
                assert_close(out, expected["out"][rows], dtype)


def check_image_experts(group, phase):
    """They need Paddle's own kernels, and there are four of each kind to share."""
    if GPU is None:
        name, rows = "ernie4_5_vl_moe_modelopt", rows_of(group)
        block = NVFP4MoE.from_pretrained(CHECKPOINTS / name, 0, ep_group=group)
        _, expected = expected_of(name)
        x, types = tensor(expected["x"][rows], "float16"), np.arange(len(rows)) % 2
        out = block(x, CAPACITY if phase == "decode" else None, tensor(types))
        if len(rows):
            both = np.where(types[:, None], expected["image_out"][rows], expected["out"][rows])
            assert_close(out, both, "float16")


def check_w4a4_from_floats(group, phase):
    """11 experts and a shared MLP one and a half wide, against a single rank."""
    rng = np.random.default_rng(0)
    router, x = rng.normal(size=(64, 11)).astype("f"), rng.normal(size=(group.nranks, 2, 3, 64))
    gate, up, down = rng.normal(scale=0.1, size=(3, 11, 64, 32)).astype("f")
    shared = rng.normal(scale=0.1, size=(3, 64, 48)).astype("f")
    build = partial(NVFP4MoE.from_float, router, gate, up, down.swapaxes(1, 2), 3)
    options = {"precision": "w4a4", "input_scales": (0.002, 0.002)}
    options["shared_experts"] = shared[0], shared[1], shared[2].T
    whole, part = build(**options), build(**options, ep_group=group)
    assert part.experts.num_experts == len(np.array_split(range(11), group.nranks)[group.rank])
    x = tensor(x[group.rank], "bfloat16")
    out = part(x, decode_capacity=6 if phase == "decode" else None)
    assert_close(out, floats(whole(x)), "bfloat16", tolerance=W4A4_TOLERANCE)


def check_w4a8(group, phase):
    layer, parallel = Layer(group.nranks, 19, shared=1), ExpertParallel(group, 19)
    batch, own = (
        layer.batch(group.rank, "random", CAPACITY, 4, "float16"),
        layer.packed(group.rank, "w4a8"),
    )
    x, *routing = batch.tensors("float16")
    run = partial(parallel.decode, capacity=CAPACITY) if phase == "decode" else parallel.prefill
    layer.check(run(x, own, *routing, precision="w4a8"), batch, "float16", "w4a8")


def check_batch_invariance(group, transport="collectives"):
    """Each rank prefills all the tokens, and then decodes its own."""
    name, rows = "qwen2_moe_modelopt", rows_of(group)
    layer, expected = expected_of(name)
    block = NVFP4MoE.from_pretrained(
        CHECKPOINTS / name, layer, ep_group=group, ep_transport=transport, batch_invariant=True
    )
    whole = block(tensor(expected["x"], "bfloat16"))
    assert_close(whole, expected["out"], "bfloat16")
    own = block(tensor(expected["x"][rows], "bfloat16"), decode_capacity=CAPACITY)
    assert_same_bits(own, tensor(floats(whole)[rows], "bfloat16"))


def check_disagreements(group):
    """The last rank differs. Every rank raises, and the group stays usable."""
    layer, last = Layer(group.nranks, 19), group.nranks - 1
    own = layer.packed(group.rank)

    def call(parallel, capacity=8, dtype="bfloat16", top_k=4, tokens=5, rows=None, **options):
        batch = layer.batch(group.rank, "random", tokens, top_k, dtype)
        x, ids, weights = batch._replace(weights=batch.weights[:rows]).tensors(dtype)
        run = partial(parallel.decode, capacity=capacity) if capacity else parallel.prefill
        layer.check(run(x, own, ids, weights, **options), batch, dtype, **options)

    def fails(parallel, message, usual, odd):
        with pytest.raises(ValueError, match=message):
            call(parallel, **usual | (odd if group.rank == last else {}))

    decode, prefill, parallel = {}, {"capacity": None}, ExpertParallel(group, 19)
    too_many = "x has 9 tokens, but the decode capacity is 8"
    differences = [
        (f"phase, but rank 0 has decode and rank {last} has prefill", decode, prefill),
        (f"phase, but rank 0 has prefill and rank {last} has decode", prefill, {"capacity": 8}),
        (f"capacity, but rank 0 has 8 and rank {last} has 16", decode, {"capacity": 16}),
        (too_many, decode, {"tokens": 9}),
    ]
    for usual in (decode, prefill):
        differences += [
            (f"rank 0 has bfloat16 and rank {last} has float16", usual, {"dtype": "float16"}),
            (f"top_k, but rank 0 has 4 and rank {last} has 3", usual, {"top_k": 3}),
            ("'w4a8' needs experts to be packed with", usual, {"precision": "w4a8"}),
            ("must agree on weigh_inputs", usual, {"weigh_inputs": True}),
            ("must agree on batch_invariant", usual, {"batch_invariant": True}),
            (r"topk_weights must have shape \[5, 4\]", usual, {"rows": 2}),
        ]
    for difference in differences:
        fails(parallel, *difference)

    with mock.patch.dict(os.environ, PADDLE_MOE_OPS_CHECK_RANKS="1"):
        call(parallel)
        for difference in differences[:4]:
            fails(parallel, *difference)

    with (
        mock.patch.dict(os.environ, PADDLE_MOE_OPS_CHECK_RANKS="0"),
        mock.patch.object(agreement, "all_gather", side_effect=AssertionError("a host sync")),
    ):
        call(ExpertParallel(group, 19))

    # As if the backend were a GPU's, on which only the first decode is checked.
    with mock.patch.object(agreement, "is_gloo", return_value=False):
        call(parallel)
    with mock.patch.object(agreement, "all_gather", side_effect=AssertionError("a host sync")):
        call(parallel, tokens=group.rank % 3)
        if GPU is None:  # on a GPU it ends the process: test_expert_parallel.py tries that
            if group.rank == last:
                fails(parallel, too_many, decode, {"tokens": 9})
            else:
                with pytest.raises(RuntimeError, match="another rank of ep_group refused"):
                    call(parallel)
    call(parallel, **prefill)


def check_backward(group):
    """The result's rows come from other ranks, with no history."""
    layer = Layer(group.nranks, 19)
    x, *routing = layer.batch(group.rank, "random", 5, 2, "bfloat16").tensors("bfloat16")
    x.stop_gradient = False
    parallel = ExpertParallel(group, 19)
    for call in (parallel.prefill, partial(parallel.decode, capacity=8)):
        out = call(x, layer.packed(group.rank), *routing)
        with pytest.raises(OSError, match="no gradient for ExpertParallel"):
            out.backward(x.detach())


if __name__ == "__main__":
    assert MODE in (None, "", "prefill", "decode"), f"NVFP4_TEST_MODE is {MODE!r}"
    world = paddle.distributed.init_parallel_env()
    for phase in PHASES:
        for check in (check_patterns, check_against_transformers, check_w4a4_from_floats):
            check(world, phase)
        check_image_experts(world, phase)
        if has_w4a8():
            check_w4a8(world, phase)
    if not MODE:
        check_batch_invariance(world)
    check_disagreements(world)
    if GPU is None:  # autograd would run Paddle's own kernels
        check_backward(world)
    if CAN_CAPTURE and "decode" in PHASES:
        check_graphs(world, "ep_group", world.rank, decode_capacity=CAPACITY)
    print(f"rank {world.rank} of {world.nranks} passed")
