"""A weight's parameters in the checkpoint layout, from their creation until they are packed."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import paddle
from paddle import Tensor

from paddle_moe_ops import functional as F
from paddle_moe_ops._format import BLOCK_SIZE
from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.functional._arguments import dtype_name

CODES, SCALES, GLOBAL_SCALE, INPUT_SCALE = "weight", "weight_scale", "weight_scale_2", "input_scale"
# Which of the checkpoint's matrices, as the layer's loader takes it: (expert_id, shard_id), or
# (shard_id,) for a linear layer.
Part = tuple[Any, ...]


class Intake:
    """Creates the parameters, and keeps track of what is loaded into them.

    The layer's own loader takes this rank's share of the codes and the block scales. It has one
    place for the global scale of a merged layer, so those are kept here, one for each part.

    Args:
        stem: what the parameters' names begin with.
        title: the layer, for messages.
        store: the layer's `weight_loader`. Without one, the caller sets the parameters.
        from_floats: quantize each matrix as it arrives.
        transposed: those floats are `[K, N]`, as in Paddle's checkpoints.
    """

    def __init__(
        self,
        layer: Any,
        stem: str,
        title: str,
        store: Callable[..., None] | None,
        *,
        from_floats: bool,
        transposed: bool,
    ) -> None:
        self._layer, self._stem, self._title, self._store = layer, stem, title, store
        self._from_floats, self._transposed = from_floats, transposed
        self._arrived: set[tuple[str, Part]] = set()
        self.global_scales: dict[Part, float] = {}

    def create(
        self,
        shape: Sequence[int],
        scale_shape: Sequence[int],
        loader: Callable[..., None],
        **sharding: Any,
    ) -> None:
        """`loader` gets the suffix of the parameter's name, and then FastDeploy's arguments."""
        *stack, k = shape
        kinds = {
            CODES: ([*stack, k // 2], "uint8", 0, sharding),
            SCALES: ([*stack, k // BLOCK_SIZE], "float8_e4m3fn", 0, sharding),
            # NaN marks a scale that was never set.
            GLOBAL_SCALE: (scale_shape, "float32", math.nan, {"weight_type": GLOBAL_SCALE}),
            INPUT_SCALE: (scale_shape, "float32", 1, {"weight_type": INPUT_SCALE}),
        }
        for suffix, (size, dtype, blank, attributes) in kinds.items():
            parameter = self._layer.create_parameter(
                list(size), dtype=dtype, default_initializer=paddle.nn.initializer.Constant(blank)
            )
            parameter.stop_gradient = True
            vars(parameter).update(attributes)
            if self._store is not None:
                parameter.weight_loader = partial(loader, suffix)
            self._layer.add_parameter(self._stem + suffix, parameter)

    def __getitem__(self, suffix: str) -> Tensor:
        return getattr(self._layer, self._stem + suffix)

    @property
    def parts(self) -> set[Part]:
        """Those of which anything has arrived."""
        return {part for _, part in self._arrived}

    def load(self, suffix: str, tensor: Any, *parts: Part) -> None:
        """Take a checkpoint's tensor, whose rows are divided equally among `parts`."""
        if suffix == INPUT_SCALE:
            return  # activations stay 16-bit
        if suffix == GLOBAL_SCALE:
            for part in parts:
                self._note_global_scale(tensor, part)
            return
        if self._from_floats:
            tensor = tensor if paddle.is_tensor(tensor) else paddle.to_tensor(tensor)
            tensor = tensor._copy_to(paddle.framework._current_expected_place(), True)
            tensor = tensor.transpose([1, 0]) if self._transposed else tensor
        rows = tensor.shape[0] // len(parts)
        for index, part in enumerate(parts):
            matrix = tensor[index * rows : (index + 1) * rows] if len(parts) > 1 else tensor
            if self._from_floats:
                # Before the rank's share is taken, so that the bytes are the same for any split.
                q = F.nvfp4_quantize(matrix)
                self._note_global_scale(q.global_scale, part)
                self._store_bytes(CODES, q.codes, part)
                self._store_bytes(SCALES, q.scales, part)
            else:
                self._store_bytes(suffix, matrix, part)

    def require_complete(self, parts: Iterable[Part]) -> None:
        """FastDeploy's loaders pass over a tensor that is missing, and leave zeros."""
        suffixes = (CODES,) if self._from_floats else (CODES, SCALES, GLOBAL_SCALE)
        if self._arrived:
            missing = [(s, p) for p in parts for s in suffixes if (s, p) not in self._arrived]
            if missing:
                more = f", and {len(missing) - 1} more tensors" if len(missing) > 1 else ""
                raise CheckpointError(f"the checkpoint lacks {self._describe(*missing[0])}{more}")
            return
        is_set = all(self[suffix]._is_initialized() for suffix in (CODES, SCALES, GLOBAL_SCALE))
        if not (is_set and all(map(math.isfinite, self[GLOBAL_SCALE].numpy().flat))):
            raise CheckpointError(f"{self._stem}weight of {self._title} and its scales are not set")

    def release(self) -> None:
        for suffix in (CODES, SCALES, GLOBAL_SCALE, INPUT_SCALE):
            # Now, not when the garbage collector runs: the next layer's packing needs the memory.
            self[suffix]._clear_data()
            delattr(self._layer, self._stem + suffix)

    def _note_global_scale(self, tensor: Any, part: Part) -> None:
        if math.prod(tensor.shape) != 1:
            what = self._describe(GLOBAL_SCALE, part)
            raise CheckpointError(f"{what} must be one number, but has shape {list(tensor.shape)}")
        value = float(tensor.item())
        if not 0 <= value < math.inf:
            if self._from_floats:
                raise CheckpointError(f"{self._describe(CODES, part)} holds NaN or infinity")
            raise CheckpointError(f"{self._describe(GLOBAL_SCALE, part)} is {value}")
        self.global_scales[part] = value
        self._arrived.add((GLOBAL_SCALE, part))

    def _store_bytes(self, suffix: str, tensor: Tensor, part: Part) -> None:
        assert self._store is not None
        parameter = self[suffix]
        # Given any other dtype, the layer's loader would convert the values.
        if suffix == SCALES and dtype_name(tensor.dtype) in ("uint8", "int8"):
            tensor = tensor.contiguous().view(parameter.dtype)
        if tensor.dtype != parameter.dtype:
            expected, got = dtype_name(parameter.dtype), dtype_name(tensor.dtype)
            raise CheckpointError(
                f"{self._describe(suffix, part)} must be {expected}, but is {got}"
            )
        self._store(parameter, tensor, *part)
        self._arrived.add((suffix, part))

    def _describe(self, suffix: str, part: Part) -> str:
        *expert, shard = part
        details = [*(f"expert {number}" for number in expert), *filter(None, [shard])]
        return f"{suffix} of {self._title}" + (f" ({', '.join(details)})" if details else "")
