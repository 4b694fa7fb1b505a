"""Pushes a checkpoint's tensors into a store, as FastDeploy's loader delivers them.

FastDeploy finds the parameter for each tensor by name, and calls its `weight_loader`. So a layer
has parameters in the checkpoint layout, but ours is their `weight_loader`, and they stay unused:
FastDeploy creates them lazily, so they take no memory either.

Only the layer's own loader knows this rank's share of a matrix. It is handed a scratch parameter
for one matrix at a time, from which the share goes to the store.

Without FastDeploy, the caller sets the parameters, and the store takes them at the end.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from paddle_moe_ops import functional as F
from paddle_moe_ops._format import BLOCK_SIZE
from paddle_moe_ops._integrations.fastdeploy.names import title_of
from paddle_moe_ops._weights.entries import GLOBAL_SCALE, INPUT_SCALE, SCALES, WEIGHT
from paddle_moe_ops._weights.store import Value, WeightStore
from paddle_moe_ops._weights.submodules import Experts, Linear, LinearWeights
from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.functional._arguments import dtype_name
from paddle_moe_ops.functional._inplace import as_parameter, view_bytes

_REQUIRED = (WEIGHT, SCALES, GLOBAL_SCALE)  # not INPUT_SCALE, which W4A4 alone needs


class Matrix(NamedTuple):
    """One of the checkpoint's matrices, as FastDeploy names it."""

    shard_id: str | None  # which of those that a layer merges, such as "gate" or "q"
    expert_id: int | None = None

    def __str__(self) -> str:
        expert = None if self.expert_id is None else f"expert {self.expert_id}"
        return ", ".join(filter(None, (expert, self.shard_id)))


class Slot(NamedTuple):
    """Where a matrix belongs."""

    prefix: str  # of its keys in the store
    rows: range | None  # of those entries, or None for all
    window: slice  # its rows in the scratch parameter


class WeightLoader(ABC):
    """Loads one layer. A *stem* is what the names of a weight's four parameters begin with.

    Args:
        attributes: the keywords that FastDeploy gave `create_weights`.
        method: that by which each matrix is quantized as it arrives. None if they come as NVFP4.
    """

    def __init__(self, layer: Any, attributes: dict[str, Any], method: str | None) -> None:
        self._layer, self._title, self._method = layer, title_of(layer), method
        self._layer_loader: Callable[..., None] | None = attributes.get("weight_loader")
        self._transposed = attributes.get("model_format") == "paddle"  # floats are then [K, N]
        self._stems: dict[str, bool] = {}  # whether anything was pushed for each
        self._sharding: dict[str, Any] = {}  # the attributes that the layer's loader reads
        self._store: WeightStore | None = None  # made when the first tensor arrives

    def finish(self) -> F.PackedExperts | F.PackedWeight:
        """Check that all has arrived, delete the parameters, and return the packed weights."""
        for stem, was_pushed in self._stems.items():
            if was_pushed:
                self._require_complete(stem)
            else:
                self._require_set(stem)
                self._take_parameters(stem)
        assert self._store is not None
        (weights,) = self._store.weights().values()
        self._store = None  # FastDeploy may keep this loader, which must not keep the pack's memory
        for name in (stem + suffix for stem in self._stems for suffix in (*_REQUIRED, INPUT_SCALE)):
            # Now, not when the garbage collector runs: the next layer's packing needs the memory.
            getattr(self._layer, name)._clear_data()
            delattr(self._layer, name)
        if not all(self._stems.values()):
            release_free_chunks()
        packed: F.PackedExperts | F.PackedWeight = (
            weights.matrix if isinstance(weights, LinearWeights) else weights
        )
        return packed

    @abstractmethod
    def _submodule(self) -> Experts | Linear: ...

    @abstractmethod
    def _matrices(self, stem: str) -> list[Matrix]:
        """All that this rank needs for a stem."""

    @abstractmethod
    def _slot(self, matrix: Matrix) -> Slot: ...

    @abstractmethod
    def _loader_arguments(self, matrix: Matrix) -> tuple[Any, ...]:
        """What makes the layer's loader put `matrix` into the scratch parameter."""

    @abstractmethod
    def _take_parameters(self, stem: str) -> None:
        """Give the store the parameters that the caller has set."""

    def _create_parameters(
        self,
        stem: str,
        shape: Sequence[int],
        scale_shape: Sequence[int],
        load: Callable[..., None],
        **sharding: Any,
    ) -> None:
        """`load` gets the stem, the suffix of a parameter's name, and FastDeploy's arguments."""
        *rows, k = shape
        kinds = {
            WEIGHT: ([*rows, k // 2], "uint8", 0, sharding),
            SCALES: ([*rows, k // BLOCK_SIZE], "float8_e4m3fn", 0, sharding),
            # NaN marks a scale that was never set.
            GLOBAL_SCALE: (scale_shape, "float32", math.nan, {"weight_type": GLOBAL_SCALE}),
            INPUT_SCALE: (scale_shape, "float32", 1, {"weight_type": INPUT_SCALE}),
        }
        for suffix, (size, dtype, blank, attributes) in kinds.items():
            parameter = self._layer.create_parameter(
                list(size), dtype=dtype, default_initializer=paddle.nn.initializer.Constant(blank)
            )
            parameter.stop_gradient = True
            # Without a `tensor_track` of None, mix_quant would finish the layer after each tensor.
            vars(parameter).update(attributes, tensor_track=None)
            if self._layer_loader is not None:
                parameter.weight_loader = partial(load, stem, suffix)
            self._layer.add_parameter(stem + suffix, parameter)
        self._stems[stem] = False
        self._sharding = sharding

    def _parameter(self, stem: str, suffix: str) -> Tensor:
        return getattr(self._layer, stem + suffix)

    def _open_store(self, stem: str) -> WeightStore:
        if self._store is None:
            codes = self._parameter(stem, WEIGHT)
            place = codes.place if codes._is_initialized() else None
            self._store = WeightStore({"layer": self._submodule()}, place)
        return self._store

    def _push(self, stem: str, suffix: str, tensor: Any, matrices: list[Matrix]) -> None:
        """Take a checkpoint's tensor, whose rows are divided equally among `matrices`."""
        self._stems[stem] = True
        self._push_matrices(stem, suffix, tensor, matrices)
        store = self._open_store(stem)
        if not any(map(store.is_missing, store.entries)):
            release_free_chunks()

    def _push_matrices(self, stem: str, suffix: str, tensor: Any, matrices: list[Matrix]) -> None:
        if suffix == GLOBAL_SCALE:
            for matrix in matrices:
                self._push_global_scale(stem, tensor, matrix)
            return
        if self._method:
            tensor = tensor if paddle.is_tensor(tensor) else paddle.to_tensor(tensor)
            tensor = tensor._copy_to(paddle.framework._current_expected_place(), True)
            tensor = tensor.transpose([1, 0]) if self._transposed else tensor
        rows = tensor.shape[0] // len(matrices)
        for index, matrix in enumerate(matrices):
            values = tensor[index * rows : (index + 1) * rows] if len(matrices) > 1 else tensor
            if self._method:
                # Before the rank's share is taken, so that the bytes are the same for any split.
                q = F.nvfp4_quantize(values, method=self._method)
                self._push_global_scale(stem, q.global_scale, matrix)
                self._push_bytes(stem, WEIGHT, q.codes, matrix)
                self._push_bytes(stem, SCALES, q.scales, matrix)
            else:
                self._push_bytes(stem, suffix, values, matrix)

    def _push_global_scale(self, stem: str, tensor: Any, matrix: Matrix) -> None:
        """Not through the layer's loader, which keeps one for all the matrices that it merges."""
        what = self._describe(GLOBAL_SCALE, matrix)
        if math.prod(tensor.shape) != 1:
            raise CheckpointError(f"{what} must be one number, but has shape {list(tensor.shape)}")
        value = float(tensor.item())
        if not 0 <= value < math.inf:
            if self._method:
                raise CheckpointError(f"{self._describe(WEIGHT, matrix)} holds NaN or infinity")
            raise CheckpointError(f"{what} is {value}")
        prefix, rows, _ = self._slot(matrix)
        scales = np.full(() if rows is None else len(rows), value, np.float32)
        self._put(stem, prefix + GLOBAL_SCALE, scales, rows)

    def _push_bytes(self, stem: str, suffix: str, tensor: Tensor, matrix: Matrix) -> None:
        assert self._layer_loader is not None
        parameter = self._parameter(stem, suffix)
        # Given any other dtype, the layer's loader would convert the values.
        if suffix == SCALES and dtype_name(tensor.dtype) in ("uint8", "int8"):
            tensor = tensor.contiguous().view(parameter.dtype)
        if tensor.dtype != parameter.dtype:
            expected, got = dtype_name(parameter.dtype), dtype_name(tensor.dtype)
            raise CheckpointError(
                f"{self._describe(suffix, matrix)} must be {expected}, but is {got}"
            )
        *stack, n, width = parameter.shape
        one = [1] * len(stack)  # an expert's scratch is a stack of one
        memory = self._open_store(stem).empty_bytes([n, width])
        scratch = as_parameter(view_bytes(memory, [*one, n, width], float8=suffix == SCALES))
        vars(scratch).update(self._sharding)
        self._layer_loader(scratch, tensor, *self._loader_arguments(matrix))

        prefix, rows, window = self._slot(matrix)
        # From `scratch`, not `memory`: some loaders give the parameter new memory.
        share = view_bytes(scratch.contiguous(), [n, width])[window]
        self._put(stem, prefix + suffix, view_bytes(share, [*one, *share.shape]), rows)

    def _put(self, stem: str, key: str, value: Value, rows: range | None = None) -> None:
        try:
            self._open_store(stem).put(key, value, rows)
        except ValueError as error:  # from packing, which the last piece sets off
            raise CheckpointError(f"{self._title}: {error}") from error

    def _require_complete(self, stem: str) -> None:
        """FastDeploy's own loaders pass over a tensor that is missing, and leave zeros."""
        store = self._open_store(stem)
        slots = {matrix: self._slot(matrix) for matrix in self._matrices(stem)}
        missing = [
            self._describe(suffix, matrix)
            for matrix, (prefix, rows, _) in slots.items()
            for suffix in ((WEIGHT,) if self._method else _REQUIRED)
            if store.is_missing(prefix + suffix, rows)
        ]
        if missing:
            more = f", and {len(missing) - 1} more tensors" if len(missing) > 1 else ""
            raise CheckpointError(f"the checkpoint lacks {missing[0]}{more}")

    def _require_set(self, stem: str) -> None:
        is_set = all(self._parameter(stem, suffix)._is_initialized() for suffix in _REQUIRED)
        if not (is_set and np.isfinite(self._parameter(stem, GLOBAL_SCALE).numpy()).all()):
            raise CheckpointError(f"{stem}weight of {self._title} and its scales are not set")

    def _describe(self, suffix: str, matrix: Matrix) -> str:
        return f"{suffix} of {self._title}" + (f" ({matrix})" if str(matrix) else "")


def release_free_chunks() -> None:
    """Call this once a layer is packed, and its weights in the checkpoint layout are freed.

    Paddle would cut later weights out of those chunks, and it cannot return a chunk that is partly
    in use. FastDeploy gives the KV cache only the memory that the allocator does not hold.
    """
    if paddle.device.get_device() != "cpu":
        paddle.device.empty_cache()
