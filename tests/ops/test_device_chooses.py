"""On a share of a layer, only the GPU knows how many routes lead here, so it picks the kernel."""

import numpy as np
import pytest
import reference
from reference import random_experts, random_routing
from tensors import assert_close, captured, floats, overwrite, pack, rounded, tensor

from paddle_moe_ops import functional as F

# tests/native/test_schedule.cc checks that the heuristics leave these sizes to the GPU.
TOKENS, EXPERTS, TOP_K, HIDDEN, INTERMEDIATE = 448, 16, 8, 1024, 512


def test_either_way(gpu, launches):
    rng = np.random.default_rng(0)
    experts = random_experts(rng, EXPERTS, HIDDEN, INTERMEDIATE)
    x = rounded(rng.standard_normal((TOKENS, HIDDEN), "f"), "float16")
    here, weights = random_routing(rng, TOKENS, EXPERTS, TOP_K)
    routings = {
        "prefill": here + EXPERTS,
        "decode": random_routing(rng, TOKENS, 16 * EXPERTS, TOP_K)[0],
    }
    ids = tensor(routings["prefill"])
    arguments = tensor(x, "float16"), pack(experts), ids, tensor(weights)

    def work():
        return F.fused_moe(*arguments, expert_offset=EXPERTS)

    def forced(kernel):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PADDLE_MOE_OPS_FORCE_KERNEL", kernel)
            return floats(work())

    with captured(work) as replay:
        printed = [(name, config["device_chooses"]) for name, config in launches.take()]
        assert printed == [("decode", 1), ("prefill", 1)]
        for kernel, other in [("decode", "prefill"), ("prefill", "decode")] * 2:
            overwrite(ids, tensor(routings[kernel]))
            expected = reference.moe(x, experts, routings[kernel] - EXPERTS, weights)
            # The decode kernel cuts k, so the bits tell which of the two did the work.
            bits = forced(kernel)
            assert (bits != forced(other)).any()
            for out in (replay(), work()):
                assert_close(out, expected, "float16")
                np.testing.assert_array_equal(floats(out), bits)
