"""The tensors of one weight, in each producer's spelling, and a matrix's place in it."""

from collections.abc import Container, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from paddle_moe_ops.checkpoint.errors import CheckpointError, two_readings
from paddle_moe_ops.checkpoint.shards import FLOATS, Shards

_WEIGHT_SUFFIXES = ("_packed", "_scale", "_scale_2", "_global_scale", "_scale_inv")
_MODULE_SUFFIXES = ("input_scale", "input_global_scale", "activation_scale")


class Names(NamedTuple):
    """Each name is the one that `among` has, or else the one that its producer would give."""

    weight: str
    among: Container[str] = ()

    @property
    def codes(self) -> str:
        """The tensor with the elements."""
        packed = self.packed
        if packed in self.among and self.weight in self.among:
            raise two_readings("the weight", self.weight, packed)
        return packed if packed in self.among else self.weight

    @property
    def packed(self) -> str:
        """compressed-tensors' codes."""
        return self._choose("_packed")

    @property
    def block_scales(self) -> str:
        return self._choose("_scale")

    @property
    def short_scale(self) -> str:
        """DeepSeek-V4's block scales, of MXFP4 or FP8."""
        return self._choose("scale")

    @property
    def fp8_scales(self) -> str:
        """Despite its name, weight_scale_inv multiplies too."""
        spellings = dict.fromkeys((self.block_scales, self._choose("_scale_inv"), self.short_scale))
        found = [name for name in spellings if name in self.among]
        if len(found) > 1:
            raise two_readings(f"the scales of {self.weight}", *found[:2])
        return found[0] if found else self.block_scales

    @property
    def multiplier(self) -> str:
        """ModelOpt's global scale."""
        return self._choose("_scale_2")

    @property
    def divisor(self) -> str:
        """compressed-tensors' global scale."""
        return self._choose("_global_scale")

    @property
    def input_multiplier(self) -> str:
        """ModelOpt's activation scale."""
        return self._choose("input_scale")

    @property
    def input_divisor(self) -> str:
        """compressed-tensors' activation scale."""
        return self._choose("input_global_scale")

    def is_in(self, shards: Shards) -> bool:
        return Names(self.weight, shards).codes in shards

    def is_float(self, shards: Shards) -> bool:
        """Refuses a weight that is missing."""
        names = Names(self.weight, shards)
        return names.block_scales not in shards and shards.dtype(names.codes) in FLOATS

    def is_fp8(self, shards: Shards) -> bool:
        return self.weight in shards and shards.dtype(self.weight) == "F8_E4M3"

    def all(self) -> Iterator[str]:
        """In every spelling, but for `short_scale`."""
        yield self.weight
        for suffix in (*_WEIGHT_SUFFIXES, *_MODULE_SUFFIXES):
            yield from self._spellings(suffix)

    def fp8_only(self) -> list[str]:
        """The scales that no NVFP4 or float weight has."""
        names = (*self._spellings("_scale_inv"), *self._spellings("scale"))
        return [name for name in names if name not in self._spellings("_scale")]

    def _spellings(self, suffix: str) -> list[str]:
        weight = self.weight
        # A stack may be a parameter of its own, and not a module's weight. Producers then write
        # down_proj_weight_scale, down_proj_scale or down_proj.weight_scale.
        is_bare = not weight.endswith((".weight", "_weight"))
        stems = [f"{weight}_weight", weight, f"{weight}.weight"] if is_bare else [weight]
        if suffix.startswith("_"):
            return [stem + suffix for stem in stems]
        return [stem.removesuffix("weight") + suffix for stem in stems if stem.endswith("weight")]

    def _choose(self, suffix: str) -> str:
        spellings = self._spellings(suffix)
        if len(spellings) == 1:
            return spellings[0]
        found = [name for name in spellings if name in self.among]
        if len(found) > 1:
            raise two_readings(f"part of {self.weight}", *found[:2])
        is_short = any(self.weight + other in self.among for other in _WEIGHT_SUFFIXES)
        return found[0] if found else spellings[is_short and suffix in _WEIGHT_SUFFIXES]


class Location(NamedTuple):
    """Where one matrix lies: in a weight that may hold other experts, and both gate and up."""

    weight: str
    shape: tuple[int, ...]  # of the whole weight: [N, K], or [E, N, K]
    transposed: bool = False  # the file has K before N
    expert: int | None = None  # its place in a stack
    part: int = 0  # of `parts`, which share the N rows
    parts: int = 1
    interleaved: bool = False  # the parts' rows alternate; otherwise each has a run of them

    @property
    def rows(self) -> slice:
        if self.interleaved:
            return np.s_[self.part :: self.parts]
        count = self.shape[-2] // self.parts
        return np.s_[self.part * count : (self.part + 1) * count]

    def read_scales(self, shards: Shards, name: str) -> NDArray[np.float32]:
        """One number for this part of each expert: `[E]`, or `[]` if the weight is no stack.

        The file may have one for the weight, for each expert, for each part, or for each of both.
        """
        stack, stored = self.shape[:-2], shards.entry(name).shape
        scales = shards.read(name, FLOATS, stored).astype(np.float32)
        count, sizes = stack[0] if stack else 1, [size for size in stored if size != 1]
        grids = dict.fromkeys([(1, 1), (count, 1), (1, self.parts), (count, self.parts)])
        fits = [grid for grid in grids if sizes == [size for size in grid if size != 1]]
        if not fits:
            allowed = " or ".join(str([size for size in grid if size != 1]) for grid in grids)
            raise CheckpointError(f"{name} has shape {list(stored)}, but must have {allowed}")
        if len(fits) > 1 and len(stored) == 1 and scales[0] != scales[1]:
            raise CheckpointError(
                f"{name} has two numbers, which fit both the two experts and gate and up"
            )
        grid = fits[-1] if stored[:1] == (1,) else fits[0]
        whole = np.broadcast_to(scales.reshape(grid), (count, self.parts))
        return whole[:, self.part].reshape(stack)
