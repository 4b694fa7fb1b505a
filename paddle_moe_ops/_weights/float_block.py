"""The arguments of `NVFP4MoE.from_float`, behind the methods of a checkpoint's `MoEReader`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from paddle_moe_ops._format import BLOCK_SIZE
from paddle_moe_ops._weights import float_weights as floats
from paddle_moe_ops._weights.float_weights import Stack, Weight
from paddle_moe_ops.checkpoint.families import PROJECTIONS, Role
from paddle_moe_ops.checkpoint.matrices import Stored
from paddle_moe_ops.checkpoint.shards import largest_magnitude
from paddle_moe_ops.functional._arguments import as_float


def _small_matrix(name: str, weight: Weight, shape: Sequence[int | str]) -> NDArray[Any]:
    matrix = np.ascontiguousarray(floats.read(name, weight, shape).T)
    largest_magnitude(name, matrix)
    return matrix


class FloatBlock:
    def __init__(
        self,
        router: Weight,
        gate: Stack,
        up: Stack,
        down: Stack,
        shared: Sequence[Weight] | None,
        bias: Tensor | None,
        shared_gate: "Weight | None",
        input_scales: Sequence[float] | None,
    ) -> None:
        self._router = _small_matrix("router", router, ("H", "E"))
        self._count, self._hidden = self._router.shape
        self.kept = range(self._count)
        self._shared_gate = None
        if shared_gate is not None:
            self._shared_gate = _small_matrix("shared_gate", shared_gate, (self._hidden, 1))
        if input_scales is not None and np.shape(input_scales) != (2,):
            raise TypeError("input_scales must be two numbers: for gate and up, and for down")
        given = (0, 0) if input_scales is None else input_scales
        self._input_scales = [as_float("input_scales", scale) for scale in given]
        self._width = floats.width_of("gate_proj", gate, self._count, self._hidden)
        self._routed = dict(zip(PROJECTIONS, (gate, up, down), strict=True))
        self._bias = None
        if bias is not None:
            self._bias = floats.read("correction_bias", bias, (self._count,)).astype(np.float32)
            largest_magnitude("correction_bias", self._bias)
        self._shared: dict[Role, Weight] = {}
        self._shared_width = 0
        if shared is not None:
            if not isinstance(shared, Sequence) or len(shared) != len(PROJECTIONS):
                raise TypeError("shared_experts must be a tuple of three: gate, up and down")
            self._shared = dict(zip(PROJECTIONS, shared, strict=True))
            name = "shared_experts' gate_proj"
            self._shared_width = floats.values_of(name, shared[0], (self._hidden, "N")).shape[1]
            if self._shared_width % BLOCK_SIZE:
                raise ValueError(
                    f"shared_experts must be a multiple of 16 wide, but is {self._shared_width}"
                )

    @property
    def sizes(self) -> dict[str, Any]:
        """The arguments of `NVFP4MoE` that follow from the weights."""
        return {
            "hidden_size": self._hidden,
            "intermediate_size": self._width,
            "num_experts": self._count,
            "num_shared_experts": -(-self._shared_width // self._width),
            "correction_bias": self._bias is not None,
            "shared_gate": self._shared_gate is not None,
            "gated": True,
            "router_bias": False,
            "expert_biases": False,
            "latent_size": None,
            "input_norm_eps": None,
            "expert_scales": False,
            "num_image_experts": 0,
            "image_intermediate_size": None,
            "hash_vocab_size": None,
        }

    def router(self) -> NDArray[Any]:
        return self._router

    def shared_gate(self) -> NDArray[Any] | None:
        return self._shared_gate

    def correction_bias(self) -> NDArray[np.float32] | None:
        return self._bias

    def router_bias(self) -> None:
        return None

    def input_norm(self) -> None:
        return None

    def expert_scales(self) -> None:
        return None

    def hash_table(self) -> None:
        return None

    def biases(self, role: Role) -> None:
        return None

    def input_scale(self, role: Role, weight: Stored) -> float:
        return self._input_scales[role == "down"]

    def routed(self, role: Role) -> list[Stored]:
        shape = self._shape(role, self._width)
        matrices = floats.matrices_of(PROJECTIONS[role], self._routed[role], self._count, *shape)
        return [matrices[expert] for expert in self.kept]

    def shared(self, role: Role) -> Stored | None:
        if not self._shared:
            return None
        name, shape = f"shared_experts' {PROJECTIONS[role]}", self._shape(role, self._shared_width)
        return Stored(name, floats.read(name, self._shared[role], shape).T)

    def _shape(self, role: Role, width: int) -> tuple[int, int]:
        return (width, self._hidden) if role == "down" else (self._hidden, width)
