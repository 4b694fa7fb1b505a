"""Checks that all the ranks are making the same call, before collectives that assume so.

Each rank describes its call in a header of a fixed size, and gathers the others'. Reading those
waits for the device, so a call that must not wait is checked only the first time that it is made.
"""

import json
import os
from collections.abc import Hashable, Mapping

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor
from paddle.distributed.communication.group import Group

from paddle_moe_ops import _native
from paddle_moe_ops.distributed.collectives import all_gather, is_gloo
from paddle_moe_ops.functional._inplace import Write, overwrite, upload

Terms = Mapping[str, object]  # what must be the same on every rank, by name
CHECK_RANKS = "PADDLE_MOE_OPS_CHECK_RANKS"

# A header is int32: JSON text, padded with spaces, and then a count for each rank.
_TEXT_WORDS = 128
_ERROR_CHARACTERS = 240  # of ASCII, which fit even if JSON has to escape them all


class Agreement:
    """`name` is the argument that gave the group. `beside` is any tensor on this rank's device.

    Attributes:
        settled: the keys of the calls that need no further check.
    """

    def __init__(self, group: Group, name: str) -> None:
        self._group, self._name = group, name
        self.settled: set[Hashable] = set()

    def check(
        self, terms: Terms, beside: Tensor, counts: Tensor | None = None
    ) -> NDArray[np.int32]:
        """Raises on every rank unless all have these terms. Returns their `counts`, `[W, W]`."""
        return self._compare(self._rows(self._gather(terms, beside, counts)))

    def describe(self, terms: Terms) -> list[Terms]:
        """The terms of every rank, which may differ. They travel by the current device."""
        return _terms_of(self._rows(all_gather(upload(self._header(terms)), self._group)))

    def require_alike(self, each: list[Terms]) -> None:
        if any(terms != each[0] for terms in each):
            raise ValueError(self._difference(each))

    def settle(self, key: Hashable, terms: Terms, beside: Tensor) -> None:
        """As `check`, for a call that is not to wait from now on. A capture cannot be checked."""
        setting = os.environ.get(CHECK_RANKS)
        if self._group.nranks > 1 and setting != "0":
            if not is_capturing(beside):
                self.check(terms, beside)
            if setting == "1" or is_gloo(self._group):  # whose collectives wait anyway
                return
        self.settled.add(key)

    def refuse(self, error: Exception, beside: Tensor) -> None:
        """Instead of `check`: makes the other ranks raise too."""
        self._gather(self.refusal(error), beside, None)

    @staticmethod
    def refusal(error: Exception) -> Terms:
        return {"error": ascii(str(error))[1:-1][:_ERROR_CHARACTERS]}

    def _header(self, terms: Terms, count: int = 0) -> NDArray[np.int32]:
        text = json.dumps(terms, default=str).encode().ljust(4 * _TEXT_WORDS)
        return np.append(
            np.frombuffer(text, np.int32), np.full(self._group.nranks, count, np.int32)
        )

    def _rows(self, headers: Tensor) -> NDArray[np.int32]:
        rows: NDArray[np.int32] = headers.numpy().reshape(self._group.nranks, -1)
        return rows

    def _compare(self, headers: NDArray[np.int32]) -> NDArray[np.int32]:
        """Returns their counts."""
        texts = headers[:, :_TEXT_WORDS]
        if (texts != texts[0]).any():
            raise ValueError(self._difference(_terms_of(headers)))
        return headers[:, _TEXT_WORDS:]

    def _gather(self, terms: Terms, beside: Tensor, counts: Tensor | None) -> Tensor:
        words = self._header(terms)
        header = upload(words, None if 0 in beside.shape else beside.place)
        if counts is not None:
            overwrite([Write(header, counts, range(_TEXT_WORDS, len(words)))])
        return all_gather(header, self._group)

    def _difference(self, each: list[Terms]) -> str:
        for rank, terms in enumerate(each):
            if "error" in terms:
                return f"rank {rank} of {self._name} refused its arguments: {terms['error']}"
        first = each[0]
        rank, other = next((rank, terms) for rank, terms in enumerate(each) if terms != first)
        name = next(name for name in {**first, **other} if first.get(name) != other.get(name))
        return (
            f"the ranks of {self._name} must agree on {name}, but rank 0 has {first.get(name)} "
            f"and rank {rank} has {other.get(name)}"
        )


def _terms_of(headers: NDArray[np.int32]) -> list[Terms]:
    return [json.loads(header[:_TEXT_WORDS].tobytes()) for header in headers]


def is_capturing(beside: Tensor) -> bool:
    return bool(_native.call("is_capturing", {}, beside))
