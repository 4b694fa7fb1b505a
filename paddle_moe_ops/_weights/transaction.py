"""All or nothing, for a load that Paddle hands over one entry at a time."""

from typing import Any

from numpy.typing import NDArray

from paddle_moe_ops._weights.store import WeightStore


class Transaction:
    """One load, entry by entry. If an entry fails, those before it are undone."""

    def __init__(self, store: WeightStore) -> None:
        self._store = store
        self._before: dict[str, NDArray[Any] | None] = {}  # None for what was missing

    def put(self, key: str, array: NDArray[Any]) -> None:
        store = self._store
        try:
            self._before[key] = None if store.is_missing(key) else store.get(key)
            store.put(key, array)
        except BaseException:
            self._roll_back()
            raise
        # Loads go in the order of the keys. Otherwise a whole model's old weights would pile up.
        if key == next(reversed(store.entries)):
            self._before.clear()

    def _roll_back(self) -> None:
        while self._before:
            key, before = self._before.popitem()
            if before is None:
                self._store.clear(key)
            else:
                self._store.put(key, before)
