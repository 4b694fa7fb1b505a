"""Running out of memory raises, and the next call works. No test here fills the memory."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest
from operators import OPERATORS, Problem
from tensors import tensor

from paddle_moe_ops import functional as F
from paddle_moe_ops.distributed.dispatcher import Dispatcher

WIDEST = 1 << 20


def blank(*shape):
    return tensor(np.zeros(shape, np.float16))


def blank_weight(*shape):
    *rows, k = shape
    codes, scales = (tensor(np.zeros((*rows, k // n), np.uint8)) for n in (2, 16))
    return F.NVFP4Tensor(codes, scales, tensor(np.ones(rows[:-1], "f")))


def a_wide_result(rows):
    x, weight = blank(rows, 16), F.pack_weight(blank_weight(WIDEST, 16))
    return lambda: F.nvfp4_linear(x, weight)


def wide_scratch(rows):
    x, counts = blank(1, rows, 16), tensor(np.array([rows]))
    experts = F.pack_experts(None, blank_weight(1, WIDEST, 16), blank_weight(1, 16, WIDEST))
    return lambda: F.fused_moe_masked(x, experts, counts)


def many_messages(rows):
    experts = F.pack_experts(None, blank_weight(1, 16, 1024), blank_weight(1, 1024, 16))
    routing = tensor(np.zeros((1, 1), np.int32)), tensor(np.ones((1, 1), "f"))
    dispatcher = Dispatcher(blank(1, 1024), experts, *routing, num_experts=1, ranks=1)
    return lambda: dispatcher.dispatch([rows * 1024])


def check_the_next_calls():
    for name in ("linear", "masked_moe", "dispatch"):
        case = OPERATORS[name](Problem((4, 9)))
        case.check(case.run(*case.tensors()))


@pytest.mark.parametrize("request_for", [a_wide_result, wide_scratch, many_messages])
def test_on_a_gpu(gpu, request_for):
    """Each asks for a terabyte at once."""
    call = request_for(1 << 19)
    # Paddle reports any failure of a device plugin in the same words.
    plugin = gpu.startswith("cudart")
    with pytest.raises(
        RuntimeError if plugin else MemoryError, match="CustomDevice" if plugin else None
    ):
        call()
    check_the_next_calls()


def run_short_of_address_space():
    paddle.set_device("cpu")
    weight, x = blank(1024, 1 << 16), blank(2, 1 << 16)
    strided = blank(2, 1 << 17)[:, ::2]
    calls = [
        a_wide_result(1024),
        wide_scratch(1024),
        many_messages(1024),
        lambda: F.router_logits(x, weight),  # the kernel's own memory: the weight in float32
        lambda: F.router_logits(strided, weight),  # the same through the op registry
    ]
    limits = resource.getrlimit(resource.RLIMIT_AS)
    for call in calls:
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (16 << 20), limits[1]))
        with pytest.raises(MemoryError):
            call()
        resource.setrlimit(resource.RLIMIT_AS, limits)
        check_the_next_calls()


def test_on_the_cpu():
    """In a process of its own, since the limit holds for all of its threads."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, __file__], env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    run_short_of_address_space()
