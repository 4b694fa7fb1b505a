"""Where W4A8 runs: on the CPU, and on a GPU that has the Hopper kernels."""

from functools import cache

import numpy as np
import paddle
import pytest
from reference import random_weight
from tensors import nvfp4, tensor

from paddle_moe_ops import functional as F

REFUSAL = "precision 'w4a8' needs a Hopper GPU"


@cache
def _runs_on(device):
    """The kernels are asked, since the build and a forced architecture decide too."""
    weight = F.pack_weight(nvfp4(random_weight(np.random.default_rng(0), 16, 16)), precision="w4a8")
    try:
        F.nvfp4_linear(tensor(np.ones((1, 16)), "bfloat16"), weight, precision="w4a8")
    except (RuntimeError, ValueError) as error:
        if REFUSAL not in str(error):
            raise
        return False
    return True


def has_w4a8():
    """Of Paddle's current device."""
    return paddle.get_device() == "cpu" or _runs_on(paddle.get_device())


def skip_without_w4a8():
    if not has_w4a8():
        pytest.skip(REFUSAL)
