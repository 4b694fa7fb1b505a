"""One rank of the test of `NVFP4MoEMethod` on an `ep_group`. test_quantization.py starts it."""

import os

import numpy as np
import paddle
import pytest
import reference
from plain_layers import loaded_moe, unloaded_moe
from tensors import GPU, assert_close, rounded, tensor

from paddle_moe_ops.distributed import close_peer_memory

EXPERTS, HIDDEN, TOP_K, CAPACITY = 16, 64, 3, 9


def check_both_phases(group, transport):
    experts = reference.random_experts(np.random.default_rng(0), EXPERTS, HIDDEN, 32)
    count = EXPERTS // group.nranks
    first = group.rank * count
    share = [reference.Weight(*(a[first : first + count] for a in weight)) for weight in experts]
    attributes = {"ep_size": group.nranks, "ep_group": group, "num_experts": EXPERTS}
    layer, method = loaded_moe(
        share, top_k=TOP_K, expert_id_offset=first, decode_capacity=CAPACITY, **attributes
    )
    assert method.transport == transport
    rng = np.random.default_rng(group.rank)
    for layer.moe_phase, idle in (("prefill", 0), ("decode", 1), ("decode", None)):
        tokens = 0 if group.rank == idle else CAPACITY
        x = rounded(rng.normal(size=(tokens, HIDDEN)), "bfloat16")
        logits = rng.normal(size=(tokens, EXPERTS)).astype("f")
        out = method.apply(layer, tensor(x, "bfloat16"), lambda _, logits=logits: tensor(logits))
        assert out.shape == [tokens, HIDDEN]
        if tokens:
            ids, scores = reference.route(logits, TOP_K, "softmax", 0, 1, 1)
            weights = scores / scores.sum(1, keepdims=True)
            assert_close(out, reference.moe(x, experts, ids, weights), "bfloat16")

    with pytest.raises(ValueError, match=f"expert_id_offset must be {first} on this rank"):
        unloaded_moe(count, HIDDEN, 32, expert_id_offset=first + 1, **attributes)
    x = tensor(np.ones((CAPACITY + 1, HIDDEN)), "bfloat16")
    with pytest.raises(ValueError, match="decode capacity is 9"):
        method.apply(layer, x, lambda _: tensor(np.ones((CAPACITY + 1, EXPERTS), "f")))


if __name__ == "__main__":
    world = paddle.distributed.init_parallel_env()
    check_both_phases(world, "collectives")
    os.environ["PADDLE_MOE_OPS_SERVE_EP_TRANSPORT"] = "peer_memory"
    if GPU is None:
        with pytest.raises(ValueError, match="cannot use peer memory: it needs a GPU"):
            check_both_phases(world, "peer_memory")
    else:
        check_both_phases(world, "peer_memory")
        close_peer_memory(world)
    print(f"rank {world.rank} of {world.nranks} passed")
