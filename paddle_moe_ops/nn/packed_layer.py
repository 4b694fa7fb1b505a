"""A layer whose weights are packed in memory, and in the checkpoint layout in its state dict."""

import itertools
from collections import OrderedDict
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import in_dynamic_mode
from paddle.base.framework import EagerParamBase

from paddle_moe_ops.checkpoint.shards import BFLOAT16_BITS, largest_magnitude
from paddle_moe_ops.nn.parts import Change, Modules, Part, Read, State, for_any_state

Weights = dict[str, Any]  # by the name of their part

# The types of ml_dtypes, whose bits a state holds.
_HELD_AS: dict[str, Any] = {"bfloat16": BFLOAT16_BITS, "float8_e4m3fn": np.uint8}
_serial_numbers = itertools.count()


def _eagerly() -> AbstractContextManager[None]:
    """Steps out of a trace, so that operators run instead of joining the program."""
    return nullcontext() if in_dynamic_mode() else paddle.base.dygraph.guard()


def _flattened(*all_modules: Modules) -> State:
    states = (item for modules in all_modules for item in modules.items())
    return {prefix + key: array for prefix, state in states for key, array in state.items()}


def _require_like(name: str, array: NDArray[Any], blank: NDArray[Any]) -> None:
    """Check a loaded entry's dtype, and what packing does not: that its floats are finite."""
    if blank.dtype == BFLOAT16_BITS:
        if array.dtype not in (BFLOAT16_BITS, np.float16, np.float32):
            raise TypeError(f"{name} must be bfloat16, float16 or float32, but is {array.dtype}")
        largest_magnitude(name, array)
    elif array.dtype != blank.dtype:
        raise TypeError(f"{name} must be {blank.dtype}, but is {array.dtype}")
    elif array.dtype == np.float32 and not (
        name.endswith("input_scale") or np.isfinite(array).all()
    ):
        raise ValueError(f"{name} must be finite")


def _hidden_codes(state: State) -> State:
    """The entries that packing would not give back: it drops the codes under a zero scale."""
    return {
        name: codes
        for name, codes in state.items()
        if (scales := state.get(f"{name}_scale")) is not None
        and codes.reshape(*scales.shape, -1)[scales << 1 == 0].any()  # zero of either sign
    }


class PackedLayer(paddle.nn.Layer):  # type: ignore[misc]
    """Keeps its weights out of Paddle's parameters and buffers, which a cast would corrupt.

    A parent layer calls neither `state_dict` nor `set_state_dict` on its children. For both it
    calls `_state_dict_impl`, and to load it then calls `set_value` on each tensor that it got. So
    those tensors are host copies whose `set_value` writes through.

    A traced program holds the packed tensors themselves, and runs none of this code. So from the
    first trace on they stay the same objects, and each change reaches them at once.
    """

    def __init__(self, **parts: Part) -> None:
        super().__init__()
        self._parts = parts
        # Marks the device. A Place cannot be copied, and a bare tensor would become a buffer.
        self._anchor = [paddle.to_tensor([0])]
        self._packed: Weights | None = None
        self._unpacked: State | None = None  # newer than `_packed`
        self._hidden: State = {}  # codes whose scales a later load may bring
        self._traced = False

    def _blank_state(self) -> State:
        return _flattened(*(part.blank() for part in self._parts.values()))

    def _assemble(self, read: Read) -> Weights:
        # Packing holds a part twice, so the largest, which is the last, goes before the others.
        return {name: part.pack(read, self._upload) for name, part in reversed(self._parts.items())}

    def _pack(self, state: State) -> Weights:
        for name, blank in self._blank_state().items():
            _require_like(name, state[name], blank)

        def read(prefix: str) -> State:
            names = (name for name in state if name.startswith(prefix))
            return {name.removeprefix(prefix): state[name] for name in names}

        return self._assemble(read)

    def _unpack(self, weights: Weights) -> State:
        return _flattened(*(part.unpack(weights[name]) for name, part in self._parts.items()))

    def _map(self, weights: Weights, change: Change) -> Weights:
        return {name: part.map(weights[name], change) for name, part in self._parts.items()}

    def _upload(self, array: NDArray[Any]) -> paddle.Tensor:
        place = self._anchor[0].place
        tensor = paddle.to_tensor(array, place=place)
        # Asked for any GPU, Paddle 3 puts an array of one number on its current device.
        return tensor if tensor.place._equals(place) else tensor._copy_to(place, True)

    def _tensors(self, weights: Weights) -> list[paddle.Tensor]:
        found: list[paddle.Tensor] = []
        self._map(weights, found.append)
        return found

    def _weights(self) -> Weights:
        if self._unpacked is not None or self._packed is None or not in_dynamic_mode():
            self._prepare()
        assert self._packed is not None
        return self._packed

    @paddle.jit.not_to_static  # type: ignore[untyped-decorator]
    def _prepare(self) -> None:
        """Pack what is pending, and note a trace."""
        if self._unpacked is not None or self._packed is None:
            # If packing refuses the new state, the layer keeps its old one.
            state, self._unpacked = self._unpacked or self._blank_state(), None
            with _eagerly():
                self._take(state)
        assert self._packed is not None
        if not in_dynamic_mode() and not self._traced:
            self._traced = True
            self._packed = {name: for_any_state(held) for name, held in self._packed.items()}
            for tensor in self._tensors(self._packed):
                # A program tells its weights apart by name, and `_eagerly` restarts Paddle's count.
                tensor.name = f"moe_ops_packed_{next(_serial_numbers):06}"

    def _take(self, state: State) -> None:
        self._replace(self._pack(state))
        self._hidden = _hidden_codes(state)

    def _replace(self, weights: Weights) -> None:
        if self._packed is None or not self._traced:
            self._packed = weights
            return
        held, fresh = self._tensors(self._packed), self._tensors(weights)
        for old, new in zip(held, fresh, strict=True):
            new._share_underline_tensor_to(old)

    def _state(self) -> State:
        if self._unpacked is not None:
            return self._unpacked
        if self._packed is None:
            return self._blank_state()
        return self._unpack(self._packed) | self._hidden

    def _set_entry(
        self, name: str, host: paddle.Tensor, loading: bool, before: State | None, value: Any
    ) -> None:
        if isinstance(value, paddle.Tensor):
            is_float8 = "float8_e4m3fn" in str(value.dtype)
            value = value.numpy().view(np.uint8) if is_float8 else value.numpy()
        array = np.array(value)
        array = array.view(_HELD_AS.get(array.dtype.name, array.dtype))
        if list(array.shape) != (shape := list(host.shape)):
            raise ValueError(f"{name} must have shape {shape}, but has {list(array.shape)}")
        if not loading:  # the caller's state dict may yet be saved, or loaded back
            host.get_tensor().set(array, paddle.CPUPlace())
        self._unpacked = state = {**self._state(), name: array}
        # Loading goes in order, so this packs once. After a partial load, the next use does. But
        # a traced program's uses go unseen, and any entry may be the last that is loaded.
        is_last = name == next(reversed(state))
        if not (is_last or self._traced):
            return
        try:
            self._prepare()
        except (TypeError, ValueError):
            if before is not None:
                self._take(before)
            raise
        if not is_last:
            self._unpacked = state  # spares the next entry an unpacking

    def _state_dict_impl(
        self,
        destination: dict[str, paddle.Tensor] | None = None,
        include_sublayers: bool = True,
        structured_name_prefix: str = "",
        include_non_persistable_buffer: bool = False,
        use_hook: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        destination = OrderedDict() if destination is None else destination
        # Only `paddle.jit.save` asks for every buffer, and only `set_state_dict` for no hooks.
        with _eagerly():
            entries = (
                self._traced_entries()
                if include_non_persistable_buffer
                else self._host_entries(loading=not use_hook)
            )
        destination.update({structured_name_prefix + name: t for name, t in entries.items()})
        return super()._state_dict_impl(
            destination,
            include_sublayers,
            structured_name_prefix,
            include_non_persistable_buffer,
            use_hook,
            *args,
            **kwargs,
        )

    def _traced_entries(self) -> dict[str, paddle.Tensor]:
        tensors = [] if self._packed is None else self._tensors(self._packed)
        return {f"packed.{index}": tensor for index, tensor in enumerate(tensors)}

    def _host_entries(self, loading: bool) -> dict[str, paddle.Tensor]:
        state, entries = self._state(), {}
        # A traced layer takes a load entry by entry, so a refusal must undo the earlier ones.
        before = state if loading and self._traced else None
        for name, array in state.items():
            host = paddle.to_tensor(array, place=paddle.CPUPlace())
            # Unlike a plain tensor, a parameter takes attributes in every Paddle.
            entries[name] = tensor = EagerParamBase(host.shape, host.dtype, trainable=False)
            host._share_underline_tensor_to(tensor)
            tensor.set_value = partial(self._set_entry, name, host, loading, before)
        return entries

    def _apply(self, func: Any, device: Any, *args: Any, **kwargs: Any) -> None:
        super()._apply(func, device, *args, **kwargs)
        if device is not None:
            if self._packed is not None:
                self._replace(self._map(self._packed, lambda t: t._copy_to(device, True)))
            self._anchor = [self._anchor[0]._copy_to(device, True)]
