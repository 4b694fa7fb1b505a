"""The method of a linear layer."""

from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from paddle_moe_ops import functional as F
from paddle_moe_ops.quantization.intake import CODES, GLOBAL_SCALE, SCALES, Intake
from paddle_moe_ops.quantization.method import Method
from paddle_moe_ops.quantization.settings import require_servable


class NVFP4LinearMethod(Method[F.PackedWeight]):
    """For a layer with `weight_shape`, `[K, N]` on this rank, and perhaps a `bias`."""

    def create_weights(self, layer: Any, **attributes: Any) -> None:
        """Add `weight`, `weight_scale`, `weight_scale_2` and `input_scale`, like ModelOpt's."""
        require_servable(layer, dense=True)
        k, n = layer.weight_shape
        self._require_blocks(layer, input_size=k, output_size=n)
        intake = self._intake(layer, "", attributes)

        def load(suffix: str, _: Tensor, tensor: Tensor, shard_id: str | None = None) -> None:
            intake.load(suffix, tensor, (shard_id,))

        # To FastDeploy's loaders, output_dim means the last axis. Ours is the input's.
        split = attributes.get("output_dim")
        intake.create([n, k], [1], load, output_dim=None if split is None else not split)
        layer.nvfp4_intakes = (intake,)

    def apply(self, layer: Any, x: Tensor) -> Tensor:
        bias = layer.bias if getattr(layer, "with_bias", False) else None
        return F.nvfp4_linear(x, self._packed(layer), bias)

    def _pack(self, layer: Any, *intakes: Intake) -> F.PackedWeight:
        (intake,) = intakes
        rows = _rows_by_shard(layer, {shard for (shard,) in intake.parts})
        intake.require_complete((shard,) for shard in rows)
        scales: NDArray[np.float32] = (
            np.array([intake.global_scales[(shard,)] for shard in rows], np.float32)
            if intake.parts
            else intake[GLOBAL_SCALE].numpy()
        )
        scale = scales.repeat(list(rows.values())) if len(rows) > 1 else scales.reshape(())
        codes = intake[CODES]
        return F.pack_weight(
            F.NVFP4Tensor(codes, intake[SCALES], paddle.to_tensor(scale, place=codes.place))
        )


def _rows_by_shard(layer: Any, seen: set[str | None]) -> dict[str | None, int]:
    """This rank's rows of each matrix that the layer merges, going by those that were `seen`."""
    n = layer.weight_shape[1]
    if seen <= {None}:
        return {None: n}
    if seen <= {"q", "k", "v"}:
        heads, kv_heads = layer.num_heads_per_rank, layer.kv_num_heads_per_rank
        width = n // (heads + 2 * kv_heads)
        return {"q": heads * width, "k": kv_heads * width, "v": kv_heads * width}
    for pair in (("gate", "up"), ("q_a", "kv_a")):
        if seen <= set(pair):
            return dict(zip(pair, getattr(layer, "output_sizes", (n // 2, n // 2)), strict=True))
    raise ValueError(f"the shards {sorted(map(str, seen))} do not make up a known layer")
