"""One rank of the expert-parallel test. test_distributed.py starts it, and so can you:

PYTHONPATH=. python -m paddle.distributed.launch --gpus 0,1 tests/ranks_expert_parallel.py

NVFP4_TEST_MODE is prefill or decode; without it both run. NVFP4_TEST_ITERS is how often each call
is made, to the same bits: 2 by default, and at least.
"""

import os
from functools import partial

import paddle
import pytest
from expert_shares import PATTERNS, Layer, assert_same_bits
from tensors import HALF_TYPES, assert_close, dirty_memory, floats

from paddle_moe_ops import functional as F
from paddle_moe_ops.distributed import ExpertParallel

MODE = os.environ.get("NVFP4_TEST_MODE")
PHASES = [MODE] if MODE else ["prefill", "decode"]
ITERS = max(2, int(os.environ.get("NVFP4_TEST_ITERS", "2")))
CAPACITY = 24


def check_patterns(group, phase):
    """No number of ranks from 2 to 8 divides 19 experts. They have biases, and one is shared."""
    layer = Layer(group.nranks, 19, hidden=256, intermediate=64, shared=1, extras=True)
    parallel, whole, own = ExpertParallel(group, 19), layer.packed(), layer.packed(group.rank)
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


if __name__ == "__main__":
    assert MODE in (None, "", "prefill", "decode"), f"NVFP4_TEST_MODE is {MODE!r}"
    world = paddle.distributed.init_parallel_env()
    for phase in PHASES:
        check_patterns(world, phase)
    print(f"rank {world.rank} of {world.nranks} passed")
