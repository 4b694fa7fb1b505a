"""A layer whose weights are packed in memory, and in the checkpoint layout in its state dict."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle.base.framework import EagerParamBase

State = dict[str, NDArray[Any]]
Weights = TypeVar("Weights")


class PackedLayer(paddle.nn.Layer, Generic[Weights]):  # type: ignore[misc]
    """Keeps its weights out of Paddle's parameters and buffers, which a cast would corrupt.

    A parent layer calls neither `state_dict` nor `set_state_dict` on its children. For both it
    calls `_state_dict_impl`, and to load it then calls `set_value` on each tensor that it got. So
    those tensors are host copies whose `set_value` writes through.
    """

    def __init__(self) -> None:
        super().__init__()
        # Marks the device. A Place cannot be copied, and a bare tensor would become a buffer.
        self._anchor = [paddle.to_tensor([0])]
        self._packed: Weights | None = None
        self._unpacked: State | None = None  # newer than `_packed`

    def _blank_state(self) -> State:
        raise NotImplementedError

    def _pack(self, state: State) -> Weights:
        raise NotImplementedError

    def _unpack(self, weights: Weights) -> State:
        raise NotImplementedError

    def _map(self, weights: Weights, change: Callable[[paddle.Tensor], paddle.Tensor]) -> Weights:
        raise NotImplementedError

    def _upload(self, array: NDArray[Any]) -> paddle.Tensor:
        return paddle.to_tensor(array, place=self._anchor[0].place)

    def _weights(self) -> Weights:
        if self._unpacked is not None or self._packed is None:
            # If packing refuses the new state, the layer keeps its old one.
            state, self._unpacked = self._unpacked or self._blank_state(), None
            self._packed = self._pack(state)
        return self._packed

    def _state(self) -> State:
        if self._unpacked is not None:
            return self._unpacked
        return self._blank_state() if self._packed is None else self._unpack(self._packed)

    def _set_entry(self, name: str, shape: tuple[int, ...], value: Any) -> None:
        if isinstance(value, paddle.Tensor):
            is_float8 = "float8_e4m3fn" in str(value.dtype)
            value = value.numpy().view(np.uint8) if is_float8 else value.numpy()
        array = np.array(value)
        if array.shape != shape:
            raise ValueError(f"{name} must have shape {list(shape)}, but has {list(array.shape)}")
        self._unpacked = {**self._state(), name: array}
        # Loading goes in order, so this packs once. After a partial load, the next use does.
        if name == next(reversed(self._unpacked)):
            self._weights()

    def _state_dict_impl(
        self,
        destination: dict[str, paddle.Tensor] | None = None,
        include_sublayers: bool = True,
        structured_name_prefix: str = "",
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if not paddle.in_dynamic_mode():
            raise NotImplementedError(f"{type(self).__name__} cannot be saved as a static graph")
        destination = OrderedDict() if destination is None else destination
        for name, array in self._state().items():
            host = paddle.to_tensor(array, place=paddle.CPUPlace())
            # Unlike a plain tensor, a parameter takes attributes in every Paddle.
            tensor = EagerParamBase(host.shape, host.dtype, trainable=False)
            host._share_underline_tensor_to(tensor)
            tensor.set_value = partial(self._set_entry, name, array.shape)
            destination[structured_name_prefix + name] = tensor
        return super()._state_dict_impl(
            destination, include_sublayers, structured_name_prefix, *args, **kwargs
        )

    def _apply(self, func: Any, device: Any, *args: Any, **kwargs: Any) -> None:
        super()._apply(func, device, *args, **kwargs)
        if device is not None:
            if self._packed is not None:
                self._packed = self._map(self._packed, lambda t: t._copy_to(device, True))
            self._anchor = [self._anchor[0]._copy_to(device, True)]
