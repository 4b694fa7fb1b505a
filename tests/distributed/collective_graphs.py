"""Replays a whole block from a CUDA graph that holds its collectives, for both launch tests."""

import gc
import os

import numpy as np
from files import CHECKPOINTS, expected_of
from tensors import GPU, assert_close, captured, overwrite, tensor

from paddle_moe_ops.nn import NVFP4MoE

# Unless it is given NCCL, the cudart plugin's collectives go through the host.
CAN_CAPTURE = GPU is not None and (not GPU.startswith("cudart") or "CUDART_NCCL" in os.environ)
REPLAYED = "replayed a graph that holds the collectives"
NAME, TOKENS = "deepseek_v3_modelopt", 5


def check_graphs(group, kind, offset, **options):
    """Ranks with the same `offset` bring the same tokens."""
    layer, expected = expected_of(NAME)
    used, new = (NVFP4MoE.from_pretrained(CHECKPOINTS / NAME, layer, **{kind: group}) for _ in "12")

    def rows_at(step):
        return (np.arange(TOKENS) + 3 * offset + TOKENS * step) % len(expected["x"])

    def check(block):
        with captured(lambda: block(x, **options)) as replay:
            for step in (1, 2, 0):  # other tokens each time, and so other routes
                overwrite(x, tensor(expected["x"][rows_at(step)], "bfloat16"))
                assert_close(replay(), expected["out"][rows_at(step)], "bfloat16")

    # NCCL connects at a collective's first use, which cannot be captured.
    x = tensor(expected["x"][rows_at(0)], "bfloat16")
    assert_close(used(x, **options), expected["out"][rows_at(0)], "bfloat16")
    for block in (used, new):  # the ranks of `new` have not yet compared their calls
        check(block)
        gc.collect()  # a graph's results must be freed before the next capture begins
        print(f"rank {group.rank} {REPLAYED}", flush=True)
    assert_close(new(x, **options), expected["out"][rows_at(0)], "bfloat16")
