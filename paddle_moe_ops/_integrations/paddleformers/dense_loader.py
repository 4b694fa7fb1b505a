"""Fills a model's parameters outside its MoE blocks. Quantized matrices are decoded."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor
from paddle.nn import Layer

from paddle_moe_ops._integrations.paddleformers.parameters import Parameter, parameters_of
from paddle_moe_ops._weights.entries import numpy_type
from paddle_moe_ops.checkpoint import Checkpoint, CheckpointError, fp8, mxfp4
from paddle_moe_ops.checkpoint.config import language_model
from paddle_moe_ops.checkpoint.load import floats_of
from paddle_moe_ops.checkpoint.matrices import read_weight
from paddle_moe_ops.checkpoint.names import Names
from paddle_moe_ops.checkpoint.shards import FLOATS, largest_magnitude
from paddle_moe_ops.functional._inplace import Write, empty_like, overwrite, upload

_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"
_LAYER = re.compile(r"layers\.(\d{1,9})\.")
# ERNIE's draft layers, the scales of a quantized KV cache, and old files' table of frequencies.
_UNUSED = re.compile(r"mtp.*|.*\.self_attn\.(.*\.)?([qkv]_scale|inv_freq)", re.DOTALL)
_BAND = 1 << 22  # elements of a vocabulary's table that are in flight at a time


class DenseLoader:
    """Finds the language model's tensors, under any prefix.

    Attributes:
        head: the name of `lm_head`'s weight, or None if the files lack it.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._shards = checkpoint, checkpoint.shards
        embedding = self._find(_EMBEDDING)
        if embedding is None:
            raise CheckpointError(
                f"{checkpoint.folder.name} has no {_EMBEDDING}, so it is not a whole model"
            )
        self._prefix, self.head = embedding.removesuffix(_EMBEDDING), self._find(_HEAD)

    def fill(self, model: Layer, in_blocks: Iterable[str]) -> None:
        """`in_blocks` names the tensors of the MoE blocks, which `model` must not have yet."""
        parameters = list(parameters_of(model))
        self._require_same_tensors(parameters, len(model.model.layers), in_blocks)
        for parameter in parameters:
            self._value(parameter)._share_underline_tensor_to(parameter.tensor)
            self._shards.close()  # pages of a mapped file count as the process's memory

    def _find(self, suffix: str) -> str | None:
        """Draft layers have their own copies."""
        names = {name.removesuffix("_packed") for name in self._shards}
        found = [n for n in names if f".{n}".endswith(f".{suffix}")]
        found = sorted(n for n in found if not re.search(r"layers\.\d|mtp", n))
        if len(found) > 1:
            raise CheckpointError(
                f"{self._checkpoint.folder.name} has both {found[0]} and {found[1]}"
            )
        return found[0] if found else None

    def _in_files(self, name: str) -> str:
        if name == _HEAD:
            return self.head or name
        return self._prefix + name.removeprefix("model.") if name.startswith("model.") else name

    def _require_same_tensors(
        self, parameters: list[Parameter], layers: int, in_blocks: Iterable[str]
    ) -> None:
        """A tensor that the model has no place for, such as a bias, would be silently lost."""
        source, known = self._checkpoint.folder.name, set(in_blocks)
        for name in (self._in_files(name) for p in parameters for name in p.rows):
            if not Names(name).is_in(self._shards):
                raise CheckpointError(f"{name} is missing from {source}")
            known |= self._tensors_of(name)
        head = (self.head or _HEAD).removesuffix("weight")
        drafts = range(layers, layers + self._draft_layers())
        for name in self._shards:
            if name in known or not name.startswith((self._prefix, head)):
                continue
            own = name.removeprefix(self._prefix)
            layer = _LAYER.match(own)
            if not (_UNUSED.fullmatch(own) or (layer and int(layer[1]) in drafts)):
                raise CheckpointError(
                    f"{source} has {name}, for which the model of its config.json has no place"
                )

    def _tensors_of(self, weight: str) -> set[str]:
        """All that may stand for it. Activations are not rounded, so their scales go unused."""
        names = Names(weight)
        if names.is_float(self._shards):
            return {weight, names.input_multiplier, names.input_divisor}
        return {*names.all(), names.short_scale, f"{weight}_scale_inv"}

    def _draft_layers(self) -> int:
        """How many follow the last layer. transformers 5 gave the setting another name."""
        config = language_model(self._checkpoint.config)
        counts = [config.get(key) for key in ("num_nextn_predict_layers", "num_mtp_layers")]
        return max((count for count in counts if isinstance(count, int)), default=0)

    def _value(self, parameter: Parameter) -> Tensor:
        dtype = numpy_type(parameter.tensor)
        shapes = {self._in_files(name): parameter.shape_of(name) for name in parameter.rows}
        name, shape = next(iter(shapes.items()))
        if len(shape) == 2 and not parameter.is_transposed and Names(name).is_float(self._shards):
            return self._table(name, shape, dtype)
        parts = [_cast(name, self._floats(name, shape), dtype) for name, shape in shapes.items()]
        return upload(parameter.joined(parts))

    def _table(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Tensor:
        """The embedding or the head, in bands, since either can be larger than a layer."""
        count, step = shape[0], max(_BAND // shape[1], 1)
        table = empty_like(upload(np.zeros(1, dtype)), shape)
        for first in range(0, count, step):
            band = self._shards.read(name, FLOATS, shape)[first : first + step]
            rows = range(first, first + len(band))
            overwrite([Write(table, upload(_cast(name, band, dtype)), rows)])
            self._shards.close()
        return table

    def _floats(self, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        shards = self._shards
        if len(shape) == 1:
            return shards.read(name, FLOATS, shape)
        if self._checkpoint.format.allows_mxfp4 and (tensors := mxfp4.find(shards, name)):
            return floats_of(mxfp4.read(shards, tensors, shape))
        if Names(name).is_fp8(shards):
            shards.read(name, ("F8_E4M3",), shape)  # checks the shape
            return fp8.decode(shards, name, self._checkpoint.format.fp8_block)
        return floats_of(read_weight(shards, name, shape))


def _cast(name: str, floats: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """A copy. Refuses NaN and infinity, and what `dtype` would turn into infinity."""
    largest = largest_magnitude(name, floats)
    if dtype == np.float16 and largest > np.finfo(np.float16).max:
        raise CheckpointError(f"{name} reaches {largest:.3g}, which {dtype} cannot hold")
    return floats.astype(dtype)
