"""The weight loader of a linear layer, which may merge several of the checkpoint's matrices."""

from itertools import accumulate
from typing import Any

from paddle import Tensor

from paddle_moe_ops._integrations.fastdeploy.weight_loader import Matrix, Slot, WeightLoader
from paddle_moe_ops._weights.entries import GLOBAL_SCALE, INPUT_SCALE, SCALES, WEIGHT
from paddle_moe_ops._weights.submodules import Linear
from paddle_moe_ops.checkpoint.errors import CheckpointError


class LinearLoader(WeightLoader):
    """For a layer with `weight_shape`, `[K, N]` on this rank."""

    def __init__(
        self, layer: Any, attributes: dict[str, Any], method: str | None, precision: str
    ) -> None:
        super().__init__(layer, attributes, method)
        self._precision = precision
        k, n = layer.weight_shape
        # The rows of each matrix that the layer merges. The first tensor to arrive tells which.
        self._shards: dict[str | None, range] = {None: range(n)}
        # FastDeploy splits the last axis if output_dim is true. Our last axis is the input's.
        split = attributes.get("output_dim")
        output_dim = None if split is None else not split
        self._create_parameters("", [n, k], [1], self._load, output_dim=output_dim)

    def _load(
        self, stem: str, suffix: str, _: Tensor, tensor: Tensor, shard_id: str | None = None
    ) -> None:
        if suffix == INPUT_SCALE:
            return
        if self._store is None:
            self._shards = _merged_rows(self._layer, shard_id)
        if shard_id not in self._shards:
            raise CheckpointError(
                f"{self._title}: the shard {shard_id!r} is not among {list(self._shards)}"
            )
        self._push(stem, suffix, tensor, [Matrix(shard_id)])

    def _submodule(self) -> Linear:
        k, n = self._layer.weight_shape
        return Linear("", k, n, precision=self._precision, row_scales=len(self._shards) > 1)

    def _matrices(self, stem: str) -> list[Matrix]:
        return [Matrix(shard_id) for shard_id in self._shards]

    def _slot(self, matrix: Matrix) -> Slot:
        rows = self._shards[matrix.shard_id]
        return Slot("", rows if matrix.shard_id else None, slice(rows.start, rows.stop))

    def _loader_arguments(self, matrix: Matrix) -> tuple[Any, ...]:
        return (matrix.shard_id,)

    def _take_parameters(self, stem: str) -> None:
        for suffix in (WEIGHT, SCALES):
            self._put(stem, suffix, self._parameter(stem, suffix))
        self._put(stem, GLOBAL_SCALE, self._parameter(stem, GLOBAL_SCALE).numpy().reshape(()))


def _merged_rows(layer: Any, shard_id: str | None) -> dict[str | None, range]:
    """This rank's rows of each matrix, in the kind of layer that has a shard of this name."""
    n = layer.weight_shape[1]
    sizes: dict[str | None, int] = {None: n}
    if shard_id in ("q", "k", "v"):
        heads, kv_heads = layer.num_heads_per_rank, layer.kv_num_heads_per_rank
        width = n // (heads + 2 * kv_heads)
        sizes = {"q": heads * width, "k": kv_heads * width, "v": kv_heads * width}
    for pair in (("gate", "up"), ("q_a", "kv_a")):
        if shard_id in pair:
            sizes = dict(zip(pair, getattr(layer, "output_sizes", (n // 2, n // 2)), strict=True))
    ends = accumulate(sizes.values())
    return {name: range(end - sizes[name], end) for name, end in zip(sizes, ends, strict=True)}
