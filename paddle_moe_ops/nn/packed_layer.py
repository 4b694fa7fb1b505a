"""Presents a store of packed weights to Paddle as a layer's state."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from paddle_moe_ops._arrays import for_paddle
from paddle_moe_ops._weights.entries import host_copy
from paddle_moe_ops._weights.store import WeightStore, eagerly
from paddle_moe_ops._weights.submodules import Submodule
from paddle_moe_ops._weights.transaction import Transaction
from paddle_moe_ops.functional._inplace import as_parameter


class PackedLayer(paddle.nn.Layer):  # type: ignore[misc]
    """Keeps its weights in a store: as parameters or buffers, a cast would corrupt them.

    A parent layer calls neither `state_dict` nor `set_state_dict` on its children. For both, and
    for `paddle.jit.save`, it calls `_state_dict_impl`, so that is where the store is hooked in.
    """

    def __init__(self, submodules: Mapping[str, Submodule]) -> None:
        super().__init__()
        self._store = WeightStore(submodules)

    def _state_dict_impl(
        self,
        destination: dict[str, Any] | None = None,
        include_sublayers: bool = True,
        structured_name_prefix: str = "",
        include_non_persistable_buffer: bool = False,
        use_hook: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        entries: Mapping[str, Any]
        if include_non_persistable_buffer:  # `paddle.jit.save`, whose program holds these tensors
            entries = {f"packed.{index}": t for index, t in enumerate(self._store.tensors())}
        elif not use_hook and _is_inside_set_state_dict():
            entries = _load_targets(self._store)
        else:
            entries = {key: _host_entry(self._store, key) for key in self._store.entries}
        destination = OrderedDict() if destination is None else destination
        destination.update({structured_name_prefix + key: value for key, value in entries.items()})
        return super()._state_dict_impl(
            destination,
            include_sublayers,
            structured_name_prefix,
            include_non_persistable_buffer,
            use_hook,
            *args,
            **kwargs,
        )

    def _apply(self, func: Any, device: Any, *args: Any, **kwargs: Any) -> None:
        super()._apply(func, device, *args, **kwargs)
        if device is not None:
            self._store.move(device)


class _LoadTarget(NamedTuple):
    """All that `set_state_dict` uses of a parameter."""

    name: str
    shape: list[int]
    set_value: Callable[[Any], None]


def _load_targets(store: WeightStore) -> dict[str, _LoadTarget]:
    """They hold no values, since a parent asks every layer for them, whichever keys it loads."""
    transaction = Transaction(store)

    def set_value(key: str, value: Any) -> None:
        transaction.put(key, host_copy(value))

    return {
        key: _LoadTarget("", list(entry.shape), partial(set_value, key))
        for key, entry in store.entries.items()
    }


def _is_inside_set_state_dict() -> bool:
    """Only the stack can tell: `state_dict(use_hook=False)` reaches us with the same arguments."""
    frame = inspect.currentframe()
    while frame is not None:
        is_paddles = frame.f_globals.get("__name__") == paddle.nn.Layer.__module__
        if is_paddles and frame.f_code.co_name == "set_state_dict":
            return True
        frame = frame.f_back
    return False


def _host_entry(store: WeightStore, key: str) -> Tensor:
    """A copy on the host, whose `set_value` also writes to the store."""
    with eagerly():
        host = paddle.to_tensor(for_paddle(store.get(key)), place=paddle.CPUPlace())
        entry = as_parameter(host)  # which, unlike a plain tensor, takes attributes in every Paddle

    def set_value(value: Any) -> None:
        store.put(key, array := host_copy(value))
        # `host` shares the entry's memory. Naming the entry here would make a reference cycle.
        host.get_tensor().set(for_paddle(array), paddle.CPUPlace())

    entry.set_value = set_value
    return entry
