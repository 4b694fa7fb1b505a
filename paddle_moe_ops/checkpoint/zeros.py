"""Telling the zeros that a stopped download leaves from those that pruning and padding leave.

Download tools give a file its full size first, and safetensors has no checksum. What differs is
where the zeros begin. Pruning and padding clear whole experts, matrices, rows or columns, while a
download stops at a byte that has nothing to do with the tensors.
"""

import math
import re
from bisect import bisect_right
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

_SHORTEST_RUN = 512  # a disk sector. Fewer zeros are taken for data
_SAMPLE = 1 << 16  # how much of a matrix shows what is usual in it
_FEWEST_BYTES = 8  # a matrix with no more data than this shows nothing: it may be one-hot
_EXPERT = re.compile(r".*\bexperts\.\d+\.")


class Region(NamedTuple):
    """The bytes of a vector, of a matrix, or of one matrix of a stack. Sorts by its place."""

    begin: int
    end: int
    rows: int
    name: str  # of its tensor


def regions_of(name: str, shape: tuple[int, ...], begin: int, end: int) -> list[Region]:
    if len(shape) == 4 and name.endswith("_blocks"):  # gpt-oss splits each row into its blocks
        shape = (*shape[:2], shape[2] * shape[3])
    count = shape[0] if len(shape) == 3 else 1
    if not 0 < count <= end - begin:
        return []
    size, rows = (end - begin) // count, math.prod(shape[:-1]) // count
    return [Region(at, at + size, rows, name) for at in range(begin, begin + count * size, size)]


class ZeroRuns:
    """Judges the runs of zeros in one file's data, each once."""

    def __init__(self, regions: Iterable[Region]) -> None:
        self._regions = sorted(regions)
        self._verdicts: dict[range, bool] = {}  # whether each was left by a download

    def unwritten(self, data: Bytes, last: int) -> range | None:
        """The run that includes byte `last`, if it was left by a download."""
        run = next((run for run in self._verdicts if last in run), None)
        if run is None:
            begin = last - _count_zeros(data[:last], from_end=True)
            run = range(begin, last + _count_zeros(data[last:]))
            self._verdicts[run] = len(run) >= _SHORTEST_RUN and self._is_unwritten(data, run)
        return run if self._verdicts[run] else None

    def _is_unwritten(self, data: Bytes, run: range) -> bool:
        regions = self._regions
        index = bisect_right(regions, run.start - 1, key=lambda region: region.begin)
        cleared = [r for r in regions[index:] if r.end <= run.stop and r.rows > 1]
        cut = regions[index - 1] if index else None  # holds the last byte that is not zero
        is_tail = run.stop == len(data)
        if cut and run.start - cut.begin > _FEWEST_BYTES:
            written = data[max(cut.begin, run.start - _SAMPLE) : run.start]
            by_chance = 2 * _longest_zeros(written) + 2
            left = cut.end - run.start
            row = max((cut.end - cut.begin) // max(cut.rows, 1), 1)
            if left % row > by_chance and (cleared or min(left, len(run)) > row):
                return True
            # The last rows of a matrix may be padding, but then its peers have that too.
            if is_tail and cleared and left > by_chance and not self._is_padded(data, cut, row):
                return True
        return is_tail and _is_more_than_experts(cut, cleared)

    def _is_padded(self, data: Bytes, cut: Region, row: int) -> bool:
        """Whether an earlier matrix of this shape has data, yet ends in a row of zeros."""
        peers = (
            data[r.begin : r.end]
            for r in self._regions
            if r < cut and r.rows == cut.rows and r.end - r.begin == cut.end - cut.begin
        )
        return any(not peer[-row:].any() and peer.any() for peer in peers)


def _is_more_than_experts(before: Region | None, cleared: list[Region]) -> bool:
    """Whether the `cleared` matrices are whole experts and also what pruning would have kept.

    That is a matrix such as the router, or the last matrices of the expert that `before` is of.
    """
    owners = [match[0] if (match := _EXPERT.match(r.name)) else None for r in cleared]
    if not any(owners):
        return False
    splits_one = before and owners[0] and before.rows > 1 and before.name.startswith(owners[0])
    has_others = any("expert" not in region.name for region in cleared)
    return bool(splits_one and len(set(owners)) > 1) or has_others


def _count_zeros(data: Bytes, *, from_end: bool = False) -> int:
    """Of those that `data` begins or ends with. Reads little more than them."""
    for done in range(0, len(data), _SAMPLE):
        chunk = data[: len(data) - done][-_SAMPLE:] if from_end else data[done : done + _SAMPLE]
        if chunk.any():
            return done + int((chunk[::-1] if from_end else chunk).astype(bool).argmax())
    return len(data)


def _longest_zeros(data: Bytes) -> int:
    """The length of the longest run of zeros that ends within `data`."""
    return int(np.diff(np.flatnonzero(data), prepend=-1).max(initial=1)) - 1
