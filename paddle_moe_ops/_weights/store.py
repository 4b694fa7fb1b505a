"""The one holder of a layer's weights, behind both the layers and FastDeploy's methods.

A submodule's entries are *staged* as they arrive, in any order. When the last has arrived, or when
the layer first runs, the submodule is *packed*, once. From then on its tensors keep their identity,
which traced programs hold, and their addresses, which captured graphs hold: a new value is written
over the old one.
"""

import itertools
import threading
import warnings
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from paddle_moe_ops._arrays import from_paddle
from paddle_moe_ops._weights.entries import (
    INPUT_SCALE,
    SCALES,
    WEIGHT,
    DroppedCodes,
    State,
    converted_exactly,
    in_one_type,
    numpy_type,
)
from paddle_moe_ops._weights.submodules import PackedMatrix, Submodule
from paddle_moe_ops.functional._inplace import Write, empty_like, overwrite, upload

Value: TypeAlias = NDArray[Any] | Tensor
Weights = dict[str, Any]  # what each submodule's `run` takes, by the submodule's name

_serial_numbers = itertools.count()


class Snapshot(NamedTuple):
    """One entry as it was, on the host."""

    value: NDArray[Any] | None  # None for a blank
    missing: NDArray[np.bool_] | None  # the rows that had not arrived, if any


def eagerly() -> AbstractContextManager[None]:
    """Steps out of a trace, so that operators run instead of joining the program."""
    return nullcontext() if paddle.in_dynamic_mode() else paddle.base.dygraph.guard()


def no_input_scale(keys: Sequence[str]) -> ValueError:
    return ValueError(
        f"precision 'w4a4' needs activation scales, but the layer's weights came without "
        f"{' or '.join(keys)}: load those too, or use 'w4a16' for a weight-only state dict"
    )


def _on_host(value: Value) -> NDArray[Any]:
    return value if isinstance(value, np.ndarray) else from_paddle(value.numpy())


class WeightStore:
    """The weights of `submodules`, on `place` or else on the current device.

    Attributes:
        entries: by key, in the order of the state dict.
    """

    def __init__(self, submodules: Mapping[str, Submodule], place: Any = None) -> None:
        self._submodules = dict(submodules)
        entries = {name: submodule.entries() for name, submodule in submodules.items()}
        self.entries = {key: entry for own in entries.values() for key, entry in own.items()}
        self._keys = {name: list(own) for name, own in entries.items()}
        self._owner = {key: name for name, own in entries.items() for key in own}
        # Marks the device, since a Place can be neither copied nor pickled.
        self._anchor = upload(np.zeros(1, np.uint8), place)
        self._lock = threading.RLock()

        # For each incomplete entry, a mask of the rows that have not arrived.
        self._missing = {key: np.ones(entry.shape[:1], bool) for key, entry in self.entries.items()}
        self._staged: dict[str, Value] = {}
        self._packed: Weights = {}
        self._dropped: dict[str, DroppedCodes] = {}  # by the prefix of a packed matrix
        self._in_use: set[str] = set()  # the submodules whose addresses a graph may hold
        self._is_ready = False  # whether nothing has changed since `weights` last checked

    # ---- Reading

    def weights(self) -> Weights:
        """For a forward pass. The first call packs whatever is incomplete, with blanks."""
        if not self._is_ready:
            self._hand_out()
        return self._packed

    @property
    def is_in_use(self) -> bool:
        """Whether a captured graph or a traced program may hold any of the weights."""
        return bool(self._in_use)

    def awaited_input_scales(self) -> list[str]:
        """Those that are missing though their weights came. No blank can stand in for them."""
        return [
            key
            for key in self.entries
            if key.endswith(INPUT_SCALE)
            and key in self._missing
            and not self.is_missing(key.removesuffix(INPUT_SCALE) + WEIGHT)
        ]

    def is_missing(self, key: str, rows: Sequence[int] | None = None) -> bool:
        """Whether any of an entry, or of these rows of it, was never loaded."""
        mask = self._missing.get(key)
        return mask is not None and bool((mask if rows is None else mask[rows]).any())

    def get(self, key: str) -> NDArray[Any]:
        """An entry in the checkpoint layout, with blanks for what is missing. Do not change it."""
        with self._lock, eagerly():
            if self._owner[key] not in self._packed:
                return _on_host(self._staged_or_blank(key))
            location = self._locate(key)
            if not isinstance(location, PackedMatrix):
                return _on_host(location)
            q = location.pack._unpack(location.position)
            if key.endswith(SCALES):
                return _on_host(q.scales)
            codes, dropped = _on_host(q.codes), self._dropped.get(location.prefix)
            if dropped is not None and len(dropped.blocks):
                dropped.restore(codes, _on_host(q.scales))
            return codes

    def tensors(self) -> list[Tensor]:
        """All that is packed."""
        found: list[Tensor] = []
        for name, submodule in self._submodules.items():
            if name in self._packed:
                submodule.map(self._packed[name], found.append)
        return found

    # ---- Writing

    def put(self, key: str, value: Value, rows: Sequence[int] | None = None) -> None:
        """Set an entry, or some rows of it: indices of its first axis, such as one expert's.

        An array is checked here, and if it is refused nothing changes. A tensor must be on the
        store's device, and is checked only by packing. The store may keep either.
        """
        entry, name = self.entries[key], self._owner[key]
        if isinstance(value, np.ndarray):
            shape = entry.shape if rows is None else (len(rows), *entry.shape[1:])
            value = entry._replace(shape=shape).checked(key, value)
        with self._lock, eagerly():
            self._is_ready = False
            if name in self._packed:
                self._overwrite(key, _on_host(value), rows)
            else:
                self._stage(key, value, rows)
            if rows is not None and key in self._missing:
                self._missing[key][rows] = False
            if rows is None or not self.is_missing(key):
                self._missing.pop(key, None)
                self._pack_all(complete_only=True)

    def snapshot(self, key: str) -> Snapshot:
        with self._lock:
            # Once packed, even a missing entry may hold values: `update_` goes past the store.
            has_value = key in self._staged or self._owner[key] in self._packed
            missing = self._missing[key].copy() if key in self._missing else None
            return Snapshot(self.get(key) if has_value else None, missing)

    def restore(self, key: str, snapshot: Snapshot) -> None:
        value, missing = snapshot
        with self._lock:
            self._is_ready = False
            if value is not None or self._owner[key] in self._packed:
                self.put(key, self.entries[key].blank() if value is None else value)
            else:
                self._staged.pop(key, None)
            if missing is not None:
                self._missing[key] = missing

    def upload(self, value: Value) -> Tensor:
        """To the store's device, where a tensor is already."""
        return upload(value, self._anchor.place) if isinstance(value, np.ndarray) else value

    def empty_bytes(self, shape: Sequence[int]) -> Tensor:
        """Uninitialized uint8, on the store's device."""
        return empty_like(self._anchor, shape)

    def move(self, place: Any) -> None:
        """To another device. Traced programs follow, but captured graphs cannot."""
        with self._lock:
            anchor = self._anchor._copy_to(place, True)
            if anchor.place._equals(self._anchor.place):
                return
            staged = [value for value in self._staged.values() if isinstance(value, Tensor)]
            tensors = self.tensors() + staged
            # All are copied before any is replaced, in case the new device runs out of memory.
            copies = [tensor._copy_to(place, True) for tensor in tensors]
            for tensor, copy in zip(tensors, copies, strict=True):
                copy._share_underline_tensor_to(tensor)
            self._anchor, self._in_use, self._is_ready = anchor, set(), False

    # ---- For copies and pickles: the checkpoint layout, since the packed one may change.

    def dump(self) -> tuple[Tensor, dict[str, tuple[Any, ...]]]:
        """A tensor that marks the device, and each entry's `Snapshot` as a plain tuple."""
        with self._lock:
            return self._anchor, {key: tuple(self.snapshot(key)) for key in self.entries}

    def undump(self, anchor: Tensor, snapshots: dict[str, tuple[Any, ...]]) -> None:
        """Into a new store."""
        self._anchor = anchor
        for key in self.entries:
            if (value := snapshots[key][0]) is not None:
                self.put(key, value)
        # Only now, so that what was packed is packed again, with all of its values.
        self._missing = {
            key: rows.copy() for key, (_, rows) in snapshots.items() if rows is not None
        }

    # ---- Until a submodule is packed

    def _stage(self, key: str, value: Value, rows: Sequence[int] | None) -> None:
        if rows is None:
            self._staged[key] = value
            return
        piece, whole = self.upload(value), self._staged.get(key)
        whole = empty_like(piece, self.entries[key].shape) if whole is None else self.upload(whole)
        overwrite([Write(whole, piece, rows)])
        self._staged[key] = whole

    def _staged_or_blank(self, key: str) -> Value:
        if key not in self._staged:
            return self.entries[key].blank()
        if key not in self._missing:
            return self._staged[key]
        array = _on_host(self._staged[key]).copy()
        array[self._missing[key]] = self.entries[key].default
        return array

    @paddle.jit.not_to_static  # type: ignore[untyped-decorator]
    def _hand_out(self) -> None:
        with self._lock, eagerly():
            if awaited := self.awaited_input_scales():
                raise no_input_scale(awaited)
            self._pack_all(complete_only=False)
            self._in_use, self._is_ready = set(self._submodules), True

    def _pack_all(self, *, complete_only: bool) -> None:
        for name, keys in self._keys.items():
            is_complete = self._missing.keys().isdisjoint(keys)
            if name not in self._packed and (is_complete or not complete_only):
                self._pack(name)

    def _pack(self, name: str) -> None:
        """Changes nothing until it has succeeded, so that it can be interrupted and run again."""
        submodule = self._submodules[name]
        values = {key: self._staged_or_blank(key) for key in self._keys[name]}
        floats = self._float_keys(name)
        if len({values[key].dtype for key in floats}) > 1:
            arrays = {key: _on_host(values[key]) for key in floats}
            loaded = next(key for key in floats if key in self._staged)
            values |= in_one_type(arrays, arrays[loaded].dtype)
        tensors = {key: self.upload(value) for key, value in values.items()}
        weights = submodule.map(submodule.pack(tensors, self._anchor.place), _named)

        for key, location in submodule.locate(weights).items():
            # Codes that came as a tensor are a whole checkpoint's: no later load brings scales.
            is_matrix = isinstance(location, PackedMatrix) and key.endswith(WEIGHT)
            if is_matrix and isinstance(self._staged.get(key), np.ndarray):
                scales = _on_host(values[location.prefix + SCALES])
                self._dropped[location.prefix] = DroppedCodes.of(values[key], scales)
        self._packed[name] = weights
        for key in values:
            self._staged.pop(key, None)

    # ---- Once it is packed

    def _overwrite(self, key: str, array: NDArray[Any], rows: Sequence[int] | None) -> None:
        if rows is not None:
            whole = self.get(key).copy()
            if array.dtype != whole.dtype:
                raise TypeError(f"rows of {key} must be {whole.dtype}, but are {array.dtype}")
            whole[rows] = array
            array = whole
        name, location = self._owner[key], self._locate(key)

        def read(other: str) -> NDArray[Any]:
            return array if other == key else self.get(other)

        if isinstance(location, PackedMatrix):
            prefix, pack, position = location
            codes, scales = read(prefix + WEIGHT), read(prefix + SCALES)
            dropped = DroppedCodes.of(codes, scales)
            overwrite([pack._matrix_write(position, self.upload(codes), self.upload(scales))])
            self._dropped[prefix] = dropped
        elif (exact := self._in_held_type(name, location, array)) is not None:
            derived = self._submodules[name].derive(self._packed[name], read)
            overwrite([Write(location, self.upload(exact)), *derived])
        else:
            floats = {other: read(other) for other in self._float_keys(name)}
            self._change_type(key, in_one_type(floats, array.dtype))

    def _in_held_type(self, name: str, held: Tensor, array: NDArray[Any]) -> NDArray[Any] | None:
        """`array` in the type of `held`, or None if `held` is to change its type instead.

        A type changes if it cannot hold the values, or if no graph can have been captured yet.
        """
        if array.dtype == numpy_type(held) or name in self._in_use:
            return converted_exactly(array, numpy_type(held))
        return None

    def _change_type(self, key: str, floats: State) -> None:
        """The one load that cannot be done in place."""
        name = self._owner[key]
        if name in self._in_use and not self._anchor.place.is_cpu_place():
            warnings.warn(
                f"the float type of the layer's {key} cannot hold the new values, so it moves to "
                "new memory: if a CUDA graph of the layer was captured, capture it again",
                RuntimeWarning,
                stacklevel=1,
            )
        tensors = {other: self.upload(array) for other, array in floats.items()}
        for other, tensor in tensors.items():
            tensor._share_underline_tensor_to(self._locate(other))
        self._in_use.discard(name)

    def _locate(self, key: str) -> Tensor | PackedMatrix:
        name = self._owner[key]
        return self._submodules[name].locate(self._packed[name])[key]

    def _float_keys(self, name: str) -> list[str]:
        """The entries that take any float type. The kernels want one type for them all."""
        return [key for key in self._keys[name] if self.entries[key].dtype is None]


def _named(tensor: Tensor) -> Tensor:
    # A traced program tells its weights apart by name, and `eagerly` restarts Paddle's own count.
    tensor.name = f"moe_ops_packed_{next(_serial_numbers):06}"
    return tensor
