"""Which kernels took a call's GEMMs, from what PADDLE_MOE_OPS_PRINT_CONFIGS prints."""

import re

import numpy as np
import paddle
import pytest
from reference import random_experts, random_routing
from tensors import pack, tensor

from paddle_moe_ops import functional as F

_LINE = re.compile(r"^paddle_moe_ops: (.+?) (\w+=.*)$", re.MULTILINE)
_LEAST_SHARED_BYTES = 99 << 10


class Launches:
    def __init__(self, capfd):
        self._capfd = capfd

    def take(self):
        """The name and the config of each kernel since the last time."""
        lines = _LINE.findall(self._capfd.readouterr().err)
        return [
            (name, {key: int(value) for key, value in re.findall(r"(\w+)=(\d+)", config)})
            for name, config in lines
        ]

    def names(self):
        return [name for name, _ in self.take()]

    def assert_only(self, *kernels):
        """These ran, and no other. The CPU has no kernels to choose from, and prints none."""
        names = set(self.names())
        if paddle.get_device() == "cpu":
            assert not names
        elif names != set(kernels):
            # The GEMV kernel may have had no room.
            assert "GEMV" in kernels, f"{names} ran, not {kernels}"
            assert self._has_least_shared_memory(), f"{names} ran, not {kernels}"

    def _has_least_shared_memory(self):
        """The decode kernel takes more where the GPU, or the forced architecture, has more."""
        rng = np.random.default_rng(0)
        experts, routing = pack(random_experts(rng, 1, 16, 16)), random_routing(rng, 1, 1, 1)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PADDLE_MOE_OPS_FORCE_KERNEL", "decode")
            F.fused_moe(tensor(np.ones((1, 16)), "float16"), experts, *map(tensor, routing))
        ((_, config),) = self.take()
        return config["shared_bytes"] <= _LEAST_SHARED_BYTES
