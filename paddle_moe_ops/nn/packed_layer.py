"""Presents a store of packed weights to Paddle as a layer's state."""

import pickle
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import paddle

from paddle_moe_ops._weights.sharding import Sharding
from paddle_moe_ops._weights.store import WeightStore
from paddle_moe_ops._weights.submodules import Submodule
from paddle_moe_ops.nn._state_dict import host_entries, keys_being_loaded, load_targets

_PICKLE_VERSION = 1


class PackedLayer(paddle.nn.Layer):  # type: ignore[misc]
    """Keeps its weights in a store: as parameters or buffers, a cast would corrupt them.

    A parent layer calls neither `state_dict` nor `set_state_dict` on its children. For both, and
    for `paddle.jit.save`, it calls `_state_dict_impl`, so that is where the store is hooked in.

    Args:
        submodules: by name, in the order of the state dict.
        share: this rank's, if other ranks hold the rest of the weights.
    """

    # The attributes that `_rebuild` makes anew. Their classes may change, so no pickle holds them.
    _REBUILT: tuple[str, ...] = ("_store", "_share")

    def __init__(self, submodules: Mapping[str, Submodule], share: Sharding | None = None) -> None:
        super().__init__()
        self._store, self._share = WeightStore(submodules), share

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
        prefix = structured_name_prefix
        if include_non_persistable_buffer:  # `paddle.jit.save`, whose program holds these tensors
            entries = {f"packed.{index}": t for index, t in enumerate(self._store.tensors())}
        elif not use_hook and (given := keys_being_loaded()) is not None:
            entries = load_targets(self._store, self._share, lambda key: prefix + key in given)
        else:
            entries = host_entries(self._store, self._share)
        destination = OrderedDict() if destination is None else destination
        destination.update({prefix + key: value for key, value in entries.items()})
        return super()._state_dict_impl(
            destination,
            include_sublayers,
            prefix,
            include_non_persistable_buffer,
            use_hook,
            *args,
            **kwargs,
        )

    def _apply(self, func: Any, device: Any, *args: Any, **kwargs: Any) -> None:
        super()._apply(func, device, *args, **kwargs)
        if device is not None:
            self._store.move(device)

    # ---- Pickles and copies hold the constructor's arguments and the checkpoint layout.

    def _settings(self) -> dict[str, Any]:
        """The constructor's arguments."""
        raise NotImplementedError

    def _rebuild(self, settings: dict[str, Any], attributes: dict[str, Any]) -> None:
        """Run our constructor, and not that of a user's subclass, whose arguments are unknown."""
        raise NotImplementedError

    def __copy__(self) -> "PackedLayer":
        """A shallow copy shares the weights, which it would not by way of `__getstate__`."""
        copy = object.__new__(type(self))
        copy.__dict__.update(self.__dict__)
        return copy

    def __getstate__(self) -> dict[str, Any]:
        return {
            "version": _PICKLE_VERSION,
            "settings": self._settings(),
            "weights": self._store.dump(),
            "attributes": {k: v for k, v in vars(self).items() if k not in self._REBUILT},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state.get("version")) != _PICKLE_VERSION:
            raise pickle.UnpicklingError(
                f"this layer was pickled in form {version}, but this release of paddle_moe_ops "
                f"reads form {_PICKLE_VERSION}: open it with the release that wrote it, save its "
                "state_dict(), and load that here"
            )
        self._rebuild(state["settings"], state["attributes"])
        self._store.undump(*state["weights"])
        self.__dict__.update(state["attributes"])
