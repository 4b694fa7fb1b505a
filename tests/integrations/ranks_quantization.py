"""One rank of the test of `NVFP4MoEMethod` on an `ep_group`. test_quantization.py starts it."""

import numpy as np
import paddle
import pytest
import reference
from plain_layers import loaded_moe, unloaded_moe
from tensors import assert_close, rounded, tensor

EXPERTS, HIDDEN, TOP_K, CAPACITY = 16, 64, 3, 9


def check_both_phases(group):
    experts = reference.random_experts(np.random.default_rng(0), EXPERTS, HIDDEN, 32)
    count = EXPERTS // group.nranks
    first = group.rank * count
    share = [reference.Weight(*(a[first : first + count] for a in weight)) for weight in experts]
    attributes = {"ep_size": group.nranks, "ep_group": group, "num_experts": EXPERTS}
    layer, method = loaded_moe(
        share, top_k=TOP_K, expert_id_offset=first, decode_capacity=CAPACITY, **attributes
    )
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

    x = tensor(np.ones((CAPACITY + 1, HIDDEN)), "bfloat16")
    with pytest.raises(ValueError, match="decode capacity is 9"):
        method.apply(layer, x, lambda _: tensor(np.ones((CAPACITY + 1, EXPERTS), "f")))
    with pytest.raises(ValueError, match=f"expert_id_offset must be {first} on this rank"):
        unloaded_moe(count, HIDDEN, 32, expert_id_offset=first + 1, **attributes)


if __name__ == "__main__":
    world = paddle.distributed.init_parallel_env()
    check_both_phases(world)
    print(f"rank {world.rank} of {world.nranks} passed")
