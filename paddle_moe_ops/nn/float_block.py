"""The arguments of `NVFP4MoE.from_float`, read as `MoEReader` reads a checkpoint."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from paddle import Tensor

from paddle_moe_ops.nn import float_weights as floats
from paddle_moe_ops.nn.float_weights import Quantized, Stack, Upload, Weight
from paddle_moe_ops.nn.stacks import PROJECTIONS


class FloatBlock:
    def __init__(
        self,
        router: Weight,
        gate: Stack,
        up: Stack,
        down: Stack,
        shared: Sequence[Weight] | None,
        bias: Tensor | None,
    ) -> None:
        self.router = np.ascontiguousarray(floats.read("router", router, ("H", "E")).T)
        floats.require_finite("router", self.router)
        self._count, self._hidden = self.router.shape
        self._width = floats.width_of("gate_proj", gate, self._count, self._hidden)
        self._routed = dict(zip(PROJECTIONS, (gate, up, down), strict=True))
        self.bias = None
        if bias is not None:
            self.bias = floats.as_float32(floats.read("correction_bias", bias, (self._count,)))
            floats.require_finite("correction_bias", self.bias)
        self._shared: dict[str, Weight] = {}
        self._num_shared = 0
        if shared is not None:
            if not isinstance(shared, Sequence) or len(shared) != len(PROJECTIONS):
                raise TypeError("shared_experts must be a tuple of three: gate, up and down")
            self._shared = dict(zip(PROJECTIONS, shared, strict=True))
            name = "shared_experts' gate_proj"
            width = floats.values_of(name, shared[0], (self._hidden, "S * I")).shape[1]
            self._num_shared, rest = divmod(width, self._width)
            if rest:
                raise ValueError(
                    f"shared_experts must be a multiple of I = {self._width} wide, but is {width}"
                )

    @property
    def sizes(self) -> dict[str, Any]:
        """The arguments of `NVFP4MoE` that the weights settle."""
        return {
            "hidden_size": self._hidden,
            "intermediate_size": self._width,
            "num_experts": self._count,
            "num_shared_experts": self._num_shared,
            "correction_bias": self.bias is not None,
        }

    def projection(self, name: str, upload: Upload) -> Quantized:
        """The stack of one of `PROJECTIONS`: the routed experts, then the shared."""
        is_down = name == "down_proj"

        def shape(width: int) -> tuple[int, int]:
            return (width, self._hidden) if is_down else (self._hidden, width)

        matrices = floats.matrices_of(name, self._routed[name], self._count, *shape(self._width))
        experts = floats.quantize_each(name, matrices, upload)
        if self._shared:
            label = f"shared_experts' {name}"
            whole = floats.read(label, self._shared[name], shape(self._num_shared * self._width))
            quantized = floats.quantize(label, whole, upload)
            experts += floats.split(quantized, self._num_shared, axis=int(is_down))
        return floats.stacked(experts)
