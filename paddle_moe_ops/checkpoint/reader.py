"""One MoE block of a checkpoint, as NumPy arrays."""

import os
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.checkpoint.families import family_of, moe_config
from paddle_moe_ops.checkpoint.folder import Folder
from paddle_moe_ops.checkpoint.formats import require_modelopt_nvfp4
from paddle_moe_ops.checkpoint.shards import FLOATS, Shards

_BLOCK_SIZE = 16
_FIRST_BAD_SCALE, _MINUS_ZERO = 0x7F, 0x80  # E4M3's NaN, after which come the negative numbers


class Matrices(NamedTuple):
    """The arguments of `NVFP4Tensor`."""

    codes: NDArray[np.uint8]
    scales: NDArray[np.uint8]
    global_scale: NDArray[np.float32]


class MoEReader:
    """Reads the MoE block of layer number `layer`, touching only the files that hold it."""

    def __init__(self, folder_or_hub_id: str | os.PathLike[str], layer: int) -> None:
        if isinstance(layer, bool) or not isinstance(layer, (int, np.integer)):
            raise TypeError(f"layer must be a layer's number, but is {layer!r}")
        folder = Folder(folder_or_hub_id)
        settings = folder.read_json("config.json")
        self._family = family_of(settings)
        self._block = self._family.block.format(layer)
        self.config = moe_config(settings, self._family)
        require_modelopt_nvfp4(folder, settings, self._block)
        self._shards = Shards(folder)
        if f"{self._block}.down_proj.weight" in self._shards:
            raise CheckpointError(f"layer {layer} of {folder.name} is a dense MLP, not an MoE")
        router = f"{self._block}.{self._family.router}"
        if router not in self._shards:
            raise CheckpointError(f"{folder.name} has no MoE in layer {layer}: {router} is missing")
        # An expert that the config does not count would be left out without a sign.
        uncounted = [f"experts.{self.config.num_experts}"]
        if self.config.num_shared_experts == 0:
            uncounted.append(self._family.shared_experts)
        for module in uncounted:
            if (name := f"{self._block}.{module}.up_proj.weight") in self._shards:
                raise CheckpointError(f"{folder.name} has {name}, which config.json does not count")

    def router(self) -> NDArray[Any]:
        """`[E, H]`, in the dtype that it is stored in."""
        shape = (self.config.num_experts, self.config.hidden_size)
        return np.array(self._shards.read(f"{self._block}.{self._family.router}", FLOATS, shape))

    def correction_bias(self) -> NDArray[np.float32] | None:
        if self._family.correction_bias is None:
            return None
        name = f"{self._block}.{self._family.correction_bias}"
        return self._shards.read_float32(name, (self.config.num_experts,))

    def projection(self, name: str) -> Matrices:
        """The stack of "gate_proj", "up_proj" or "down_proj": the routed experts, then the shared.

        A shared MLP that is n times as wide as an expert is the sum of n experts.
        """
        c = self.config
        is_down, shared = name == "down_proj", c.num_shared_experts

        def read(module: str, width: int) -> Matrices:
            n, k = (c.hidden_size, width) if is_down else (width, c.hidden_size)
            return self._matrix(f"{self._block}.{module}.{name}", n, k)

        experts = [read(f"experts.{i}", c.intermediate_size) for i in range(c.num_experts)]
        if shared:
            whole = read(self._family.shared_experts, shared * c.intermediate_size)
            slices = (np.split(array, shared, axis=int(is_down)) for array in whole[:2])
            experts += [Matrices(q, s, whole.global_scale) for q, s in zip(*slices, strict=True)]
        return Matrices(*(np.stack(arrays) for arrays in zip(*experts, strict=True)))

    def _matrix(self, module: str, n: int, k: int) -> Matrices:
        if f"{module}.pre_quant_scale" in self._shards:
            raise CheckpointError(f"{module} has a pre_quant_scale (AWQ), which is not supported")
        codes = self._shards.read(f"{module}.weight", ("U8",), (n, k // 2))
        scales = self._shards.read(
            f"{module}.weight_scale", ("F8_E4M3", "U8"), (n, k // _BLOCK_SIZE)
        )
        if scales.max() >= _FIRST_BAD_SCALE:
            bad = np.argwhere((scales >= _FIRST_BAD_SCALE) & (scales != _MINUS_ZERO))
            if len(bad):
                raise CheckpointError(
                    f"{module}.weight_scale is NaN or negative at {bad[0].tolist()}"
                )
        global_scale = self._shards.read_float32(f"{module}.weight_scale_2", ())
        if not np.isfinite(global_scale):
            raise CheckpointError(f"{module}.weight_scale_2 is {global_scale}")
        return Matrices(codes, scales, global_scale)
