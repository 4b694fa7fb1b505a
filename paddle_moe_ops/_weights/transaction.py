"""All or nothing, for a load that Paddle hands over one entry at a time."""

from typing import Any

from numpy.typing import NDArray

from paddle_moe_ops._weights.store import Snapshot, WeightStore


class Transaction:
    """One load, entry by entry. If an entry fails, those before it are undone."""

    def __init__(self, store: WeightStore) -> None:
        self._store = store
        self._before: dict[str, Snapshot] = {}

    def put(self, key: str, array: NDArray[Any]) -> None:
        store = self._store
        try:
            self._before[key] = store.snapshot(key)
            store.put(key, array)
        except BaseException:
            while self._before:
                store.restore(*self._before.popitem())
            raise
        # Paddle loads in the order of the keys, so this was the last. Drop the snapshots now,
        # or the host would come to hold the old weights of the whole model.
        if key == next(reversed(store.entries)):
            self._before.clear()
