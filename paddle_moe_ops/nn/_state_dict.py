"""A store's entries as Paddle's `state_dict` and `set_state_dict` expect them."""

import inspect
from collections.abc import Callable, Container
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from paddle_moe_ops._arrays import for_paddle
from paddle_moe_ops._weights.entries import INPUT_SCALE, host_copy
from paddle_moe_ops._weights.sharding import Sharding
from paddle_moe_ops._weights.store import WeightStore, eagerly, no_input_scale
from paddle_moe_ops._weights.transaction import Transaction
from paddle_moe_ops.functional._inplace import as_parameter

SHARDING = "sharding"  # the key that says whose share a rank's state is


class LoadTarget(NamedTuple):
    """All that `set_state_dict` uses of a parameter."""

    name: str
    shape: list[int]
    set_value: Callable[[Any], None]


def keys_being_loaded() -> Container[str] | None:
    """Those of the dict that Paddle's `set_state_dict` was given, if that is among the callers.

    Only the stack can tell: `state_dict(use_hook=False)` reaches a layer with the same arguments.
    """
    frame = inspect.currentframe()
    while frame is not None:
        is_paddles = frame.f_globals.get("__name__") == paddle.nn.Layer.__module__
        if is_paddles and frame.f_code.co_name == "set_state_dict":
            keys: Container[str] = frame.f_locals["state_dict"]
            return keys
        frame = frame.f_back
    return None


def load_targets(
    store: WeightStore, sharding: Sharding | None, is_given: Callable[[str], bool]
) -> dict[str, LoadTarget]:
    """They hold no values, since a parent asks every layer for them, whichever keys it loads."""
    if store.is_in_use:
        _refuse_weight_only(store, is_given)
    transaction, targets = Transaction(store), {}

    def set_value(key: str, value: Any) -> None:
        transaction.put(key, host_copy(value))

    # First, so that another rank's weights are refused before any is written. It is not reported
    # as missing, since the states of release 0.1.0 lack it.
    if sharding is not None and is_given(SHARDING):
        shape = list(sharding.bounds().shape)
        targets[SHARDING] = LoadTarget("", shape, lambda v: sharding.require_own(host_copy(v)))
    return targets | {
        key: LoadTarget("", list(entry.shape), partial(set_value, key))
        for key, entry in store.entries.items()
    }


def _refuse_weight_only(store: WeightStore, is_given: Callable[[str], bool]) -> None:
    """The next call would refuse it, but a graph's replay runs no Python."""
    absent = [key for key in store.entries if not is_given(key)]
    missing = [key for key in absent if store.is_missing(key)]
    if missing and all(key.endswith(INPUT_SCALE) for key in absent):
        raise no_input_scale(missing)


def host_entries(store: WeightStore, sharding: Sharding | None) -> dict[str, Tensor]:
    """Copies on the host, whose `set_value` also reaches the layer."""
    entries, awaited = {}, store.awaited_input_scales()
    if sharding is not None:
        entries[SHARDING] = _host_entry(sharding.bounds(), sharding.require_own)
    for key, entry in store.entries.items():
        # Zeros, which every load refuses. The blank ones would pass for calibrated scales.
        array = np.zeros(entry.shape, entry.dtype) if key in awaited else store.get(key)
        entries[key] = _host_entry(array, partial(store.put, key))
    return entries


def _host_entry(array: NDArray[Any], put: Callable[[NDArray[Any]], None]) -> Tensor:
    with eagerly():
        host = paddle.to_tensor(for_paddle(array), place=paddle.CPUPlace())
        entry = as_parameter(host)  # which, unlike a plain tensor, takes attributes in every Paddle

    def set_value(value: Any) -> None:
        put(new := host_copy(value))
        # `host` shares the entry's memory. Naming the entry here would make a reference cycle.
        host.get_tensor().set(for_paddle(new), paddle.CPUPlace())

    entry.set_value = set_value
    return entry
