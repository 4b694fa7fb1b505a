"""The buffers through which the ranks of one machine read and write each other's GPUs.

A group has one set, which all its layers share. csrc/cuda/comm/peers.h has the protocol.
"""

import base64
import itertools
import math
import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor
from paddle.distributed.communication.group import Group

from paddle_moe_ops import _native
from paddle_moe_ops.distributed.agreement import Agreement, Terms
from paddle_moe_ops.functional._arguments import require_type
from paddle_moe_ops.functional._inplace import upload

SIZE, TIMEOUT = "PADDLE_MOE_OPS_PEER_MEMORY_MIB", "PADDLE_MOE_OPS_PEER_TIMEOUT"
MAX_RANKS = 8
_PATTERN_WORDS = 160

_of_group: dict[Group, "PeerMemory"] = {}


class PeerMemory:
    """One rank's, on the current device. It is of use once it has mapped all the others'.

    Attributes:
        layers: numbers the layers that share it, which every rank makes in the same order.
    """

    def __init__(self, rank: int, ranks: int) -> None:
        if ranks > MAX_RANKS:
            raise ValueError(f"it takes at most {MAX_RANKS} ranks, but there are {ranks}")
        self.rank, self.ranks, self.layers = rank, ranks, itertools.count()
        size, timeout = _setting(SIZE, 256, 1), _setting(TIMEOUT, 300, 1e-3)
        self.settings = {SIZE: size, TIMEOUT: timeout}
        self.beside = upload(np.zeros(2, np.int32))
        if self.beside.place.is_cpu_place():
            raise ValueError("it needs a GPU, but the current device is the CPU")
        if not _native.HAS_CUDA:
            raise ValueError("it needs a GPU, but paddle_moe_ops was built for the CPU only")
        self.native = _native.PeerMemory(self.beside, rank, ranks, int(size * 2**20), timeout)

    def start_gather(self, words: NDArray[np.int32]) -> None:
        self.native.start_gather(words.tolist(), self.beside)

    def await_gather(self) -> NDArray[np.int32]:
        """The words of all the ranks, `[W, n]`."""
        return np.array(self.native.await_gather(), np.int32).reshape(self.ranks, -1)


class PeerAgreement(Agreement):
    """Gathers through peer memory, where a wait has a time limit and names who is missing."""

    def __init__(self, group: Group, memory: PeerMemory) -> None:
        super().__init__(group, "ep_group")
        self._memory = memory

    def most_tokens(self, terms: Terms, tokens: int) -> int:
        """As `check`, for a count that the host knows."""
        self._memory.start_gather(self._header(terms, tokens))
        return int(self._compare(self._memory.await_gather()).max())

    def refuse(self, error: Exception, beside: Tensor) -> None:
        self._memory.start_gather(self._header(self.refusal(error)))


def peer_memory_of(group: Group) -> PeerMemory:
    """The group's. The first call for a group is collective."""
    if group not in _of_group:
        _of_group[group] = _set_up(group)
    return _of_group[group]


def close_peer_memory(group: Group) -> None:
    """Free the buffers that the layers of `group` share, if there are any. All ranks call it.

    Those layers raise from then on, and their graphs must not be replayed. New layers get new
    buffers. If a call has failed, or a rank does not come in time, the old ones are only forgotten.
    """
    require_type("group", group, Group)
    if (memory := _of_group.pop(group, None)) is None:
        return
    try:  # Paddle's collective would wait for a rank that has gone
        memory.start_gather(np.zeros(1, np.int32))
        memory.await_gather()
    except RuntimeError:
        return
    _close(memory, Agreement(group, "ep_group"))


def _close(memory: PeerMemory | None, agreement: Agreement) -> None:
    """No rank may free its buffer while another has it mapped."""
    try:
        if memory:
            memory.native.unmap()
    finally:
        agreement.describe({})
    if memory:
        memory.native.free()


def _set_up(group: Group) -> PeerMemory:
    agreement = Agreement(group, "ep_group")
    made: list[PeerMemory] = []

    def together(step: Callable[[], Terms | None]) -> list[Terms]:
        """Each rank takes the step. If one fails, all raise."""
        try:
            terms = step() or {}
        except Exception as error:  # whatever it is, the others wait for this rank
            terms = agreement.refusal(error)
        each = agreement.describe(terms)
        for rank, terms in enumerate(each):
            if "error" in terms:
                raise ValueError(
                    f"rank {rank} of ep_group cannot use peer memory: {terms['error']}"
                )
        return each

    def allocate() -> Terms:
        made.append(memory := PeerMemory(group.rank, group.nranks))
        handle = base64.b64encode(memory.native.handle()).decode()
        return {"handle": handle, **memory.settings, "the kind of GPU": memory.native.gpu()}

    try:
        _require_one_machine(together(_machine))
        each = together(allocate)
        agreement.require_alike([{**terms, "handle": None} for terms in each])
        together(lambda: _map(made[0], [terms["handle"] for terms in each]))
        together(lambda: _check_itself(made[0]))
    except ValueError:  # on every rank, at the same step
        _close(made[0] if made else None, agreement)
        raise
    return made[0]


def _machine() -> Terms:
    # The containers of one machine have names of their own, but one kernel.
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return {"boot": boot, "name": socket.gethostname()}


def _require_one_machine(each: list[Terms]) -> None:
    for rank, machine in enumerate(each):
        if machine["boot"] != each[0]["boot"]:
            raise ValueError(
                f"peer memory needs the ranks of ep_group on one machine, but rank 0 is on "
                f"{each[0]['name']!r} and rank {rank} on {machine['name']!r}: use collectives"
            )


def _map(memory: PeerMemory, handles: list[Any]) -> None:
    for rank, handle in enumerate(handles):
        try:
            if rank != memory.rank:
                memory.native.map(rank, base64.b64decode(handle))
        except RuntimeError as error:
            raise RuntimeError(
                f"it has no peer access to the GPU of rank {rank} ({error})"
            ) from None


def _check_itself(memory: PeerMemory) -> None:
    """Every rank sends its own pattern to every other, by the signals that a call uses."""
    bounds = np.iinfo(np.int32)
    patterns = np.random.default_rng(0).integers(
        bounds.min, bounds.max, (memory.ranks, _PATTERN_WORDS), np.int32
    )
    memory.start_gather(patterns[memory.rank])
    for rank in np.flatnonzero((memory.await_gather() != patterns).any(axis=1)):
        raise RuntimeError(f"the pattern that rank {rank} wrote to it arrived changed")


def _setting(name: str, default: float, least: float) -> float:
    text = os.environ.get(name) or str(default)
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not least <= value <= 1e9:
        raise ValueError(f"{name} must be a number from {least} to 1e9, but is {text!r}")
    return value
