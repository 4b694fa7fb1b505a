"""A model's parameters outside its MoE blocks, as the tensors of a Hugging Face checkpoint."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle.nn import Layer

from paddle_moe_ops._arrays import from_paddle
from paddle_moe_ops.checkpoint.transpose import dense


class Parameter(NamedTuple):
    """One that holds one or several of the checkpoint's tensors.

    Those are `[out, in]`. Each is cut into `groups` bands of rows, and the bands alternate.
    """

    tensor: paddle.Tensor
    rows: dict[str, int]  # by the name of each of those tensors
    is_transposed: bool
    groups: int = 1

    def shape_of(self, name: str) -> tuple[int, ...]:
        shape = self.tensor.shape[::-1] if self.is_transposed else self.tensor.shape
        return self.rows[name], *shape[1:]

    def joined(self, parts: list[NDArray[Any]]) -> NDArray[Any]:
        """The parameter's value."""
        rest = parts[0].shape[1:]
        bands = [part.reshape(self.groups, -1, *rest) for part in parts]
        whole = np.concatenate(bands, axis=1).reshape(-1, *rest)
        return dense(whole.T) if self.is_transposed else whole

    def parts(self) -> dict[str, NDArray[Any]]:
        """The checkpoint's tensors, C-contiguous."""
        whole = from_paddle(self.tensor.numpy())
        whole = dense(whole.T) if self.is_transposed else whole
        ends = np.cumsum([rows // self.groups for rows in self.rows.values()])
        bands = np.split(whole.reshape(self.groups, -1, *whole.shape[1:]), ends[:-1], axis=1)
        return {
            name: np.ascontiguousarray(band).reshape(self.shape_of(name))
            for name, band in zip(self.rows, bands, strict=True)
        }


def parameters_of(model: Layer) -> Iterator[Parameter]:
    """A head that is tied to the embedding is not among them."""
    layers = dict(model.named_sublayers(include_self=True))
    for name, tensor in model.named_parameters():
        path = name.rpartition(".")[0]
        parent, _, module = path.rpartition(".")
        is_transposed = isinstance(layers[path], paddle.nn.Linear) and tensor.ndim == 2
        rows, groups = tensor.shape[-1 if is_transposed else 0], 1
        sizes = {module: rows}
        if module == "up_gate_proj":  # gate first, despite the name
            sizes = {"gate_proj": rows // 2, "up_proj": rows // 2}
        elif module == "qkv_proj":  # each KV head follows its query heads
            groups = layers[parent].num_key_value_heads
            kv = groups * layers[parent].head_dim
            sizes = {"q_proj": rows - 2 * kv, "k_proj": kv, "v_proj": kv}
        by_name = {name.replace(module, part): size for part, size in sizes.items()}
        yield Parameter(tensor, by_name, is_transposed, groups)
