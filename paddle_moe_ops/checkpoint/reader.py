"""One MoE block of a checkpoint, as views of its files."""

from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paddle_moe_ops._arrays import BFLOAT16
from paddle_moe_ops._format import is_usable_scale
from paddle_moe_ops.checkpoint import codec, fp8, mxfp4
from paddle_moe_ops.checkpoint.checkpoint import Checkpoint
from paddle_moe_ops.checkpoint.config import LATENT_MODULES, Architecture, architecture_of
from paddle_moe_ops.checkpoint.errors import CheckpointError, two_readings
from paddle_moe_ops.checkpoint.families import FAMILIES, Role
from paddle_moe_ops.checkpoint.layout import Layout, count_routed
from paddle_moe_ops.checkpoint.matrices import (
    LARGEST_PLAUSIBLE,
    LARGEST_PRODUCT,
    Deferred,
    Matrices,
    Stored,
    inverted_scale,
    read_input_scale,
    read_part,
)
from paddle_moe_ops.checkpoint.moe_config import MoEConfig
from paddle_moe_ops.checkpoint.names import Location, Names
from paddle_moe_ops.checkpoint.shards import largest_magnitude, require_indices

_OTHER_SCHEMES = {
    "pre_quant_scale": "AWQ (NVFP4_AWQ or NVFP4_SVD)",
    "_blocks": "MXFP4",
    "qweight": "GPTQ or AWQ",
}
_MOST_EXPERTS = 1 << 16  # far more than the operators take


def _is_too_large(input_scale: float) -> bool:
    return input_scale * LARGEST_PRODUCT > LARGEST_PLAUSIBLE


def _architecture_of(checkpoint: Checkpoint, layer: int) -> Architecture:
    """A layer may have fewer experts than config.json says, if another layer has that many."""
    architecture = architecture_of(checkpoint.config, layer)
    family, declared = architecture.family, architecture.moe.num_experts

    def count(layer: int) -> int | None:
        return count_routed(checkpoint.shards, checkpoint._moe_block(layer), family)

    is_pruned = not family.image_experts and 0 < (held := count(layer) or 0) < declared
    if is_pruned and declared in map(count, checkpoint.moe_layers()):
        return architecture_of(checkpoint.config, layer, num_experts=held)
    return architecture


class MoEReader:
    """Reads the MoE block of layer number `layer`, touching only the files that hold it.

    A method returns None for a part that the family lacks. FP8 matrices come as bfloat16, but
    for the experts of a block-FP8 checkpoint, which are `Deferred` until they are quantized.

    Attributes:
        kept: the routed experts that `routed` and `biases` read: all, unless it is set.
        tensors: the full names of all that the block has in the files.
        images: the reader of the router and the experts of image tokens, if they have their own.
    """

    def __init__(self, checkpoint: Checkpoint, layer: int) -> None:
        if isinstance(layer, bool) or not isinstance(layer, (int, np.integer)):
            raise TypeError(f"layer must be a layer's number, but is {layer!r}")
        self.checkpoint, self._shards = checkpoint, checkpoint.shards
        block = checkpoint._moe_block(layer)
        self.block, self.tensors = block.name, list(map(block.full_name, block.tensors))
        self._full = block.full_name
        for module in (self.block, *map(self._full, sorted(block.beside))):
            checkpoint.format.require_nvfp4(module)
        architecture = _architecture_of(checkpoint, int(layer))
        model_type, self.family, self.config, _ = architecture
        if self.config.hash_vocab_size and self.family.hash_table not in block.tensors:
            raise CheckpointError(
                f"config.json makes {self.block} a hash layer, but it has no "
                f"{self.family.hash_table}: see num_hash_layers or mlp_layer_types"
            )
        self.kept = range(self.config.num_experts)
        self.layout = Layout(self._shards, block, architecture)
        self._own_bias, self._bias_row = FAMILIES[model_type].correction_bias, 0
        self.images: MoEReader | None = None
        if self.config.num_image_experts:
            self.images = images = copy(self)
            images.config, images._bias_row = self.config.of_images(), 1
            images.kept = range(images.config.num_experts)
            sizes = architecture._replace(moe=images.config, shared_width=0)
            images.layout = Layout(self._shards, block, sizes, first_image=self.config.num_experts)
        # Ignoring an unknown tensor, such as one expert too many, would give a wrong result.
        known = {name for reader in self.with_images() for name in reader._known_tensors()}
        for name in (name for name in self.tensors if name not in known):
            raise self._unexpected(name)

    def with_images(self) -> list["MoEReader"]:
        """This reader, and `images` if there is one."""
        return [self, self.images] if self.images else [self]

    @property
    def is_stacked(self) -> bool:
        """Whether the routed experts are in two tensors, with gate and up in the first."""
        up, down = (self.layout.expert(0, role) for role in ("up", "down"))
        return None not in (up.expert, down.expert) and up.parts == 1 + self.config.gated

    def router(self) -> NDArray[Any]:
        """`[E, H]`, in the dtype that it is stored in. With a scale on its input, in float32."""
        router = self._floats(self.layout.router)
        if (scale := self._vector(self.family.router_scale, router.shape[1])) is None:
            return router
        return router.astype(np.float32) * (scale * np.float32(len(scale) ** -0.5))

    def shared_gate(self) -> NDArray[Any] | None:
        """`[1, H]`."""
        if not (self.config.shared_gate and self.family.shared):
            return None
        name = self._full(str(self.family.shared.gate))
        return self._floats(Location(name, (1, self.config.hidden_size)))

    def router_bias(self) -> NDArray[np.float32] | None:
        name = self.layout.router_bias()
        return self._shards.read_float32(name, (self.config.num_experts,)) if name else None

    def correction_bias(self) -> NDArray[np.float32] | None:
        return self._stored_bias() if self.config.correction_bias else None

    def input_norm(self) -> NDArray[np.float32] | None:
        """`[H]`."""
        return self._vector(self.family.input_norm, self.config.hidden_size)

    def expert_scales(self) -> NDArray[np.float32] | None:
        """`[E]`."""
        return self._vector(self.family.expert_scales, self.config.num_experts)

    def hash_table(self) -> NDArray[np.int32] | None:
        """`[V, k]`: the experts of each token id."""
        if not (vocabulary := self.config.hash_vocab_size):
            return None
        name = self._full(str(self.family.hash_table))
        table = self._shards.read(name, ("I64", "I32", "I16"), (vocabulary, self.config.top_k))
        require_indices(name, table, self.config.num_experts)
        return table.astype(np.int32)

    def small_tensors(self) -> list[NDArray[Any]]:
        """All but the experts' matrices."""
        routing = (self.router(), self.router_bias(), self.correction_bias(), self.shared_gate())
        others = (
            self.input_norm(),
            self.expert_scales(),
            self.hash_table(),
            *map(self.biases, self.family.projections),
        )
        return [array for array in (*routing, *others) if array is not None]

    def routed(self, role: Role) -> list[Stored]:
        """One projection of each routed expert."""
        first = self.layout.expert(0, role)
        locations = (self.layout.expert(expert, role) for expert in self.kept)
        if first.expert is None or self._mxfp4(first.weight) or self._is_fp8(first.weight):
            return list(map(self._read, locations))
        stack = read_part(self._shards, first)
        return [replace(stack.rows(at.expert), location=at) for at in locations]

    def stack(self, role: Role) -> Stored:
        """The float tensor `[E, N, K]` that holds this projection, if `is_stacked`."""
        first = self.layout.expert(0, role)
        if not self._is_fp8(first.weight):
            return read_part(self._shards, first._replace(part=0, parts=1))

        def decode() -> NDArray[np.float32]:
            stack = np.empty(first.shape, np.float32)
            # Part by part, since gate and up may each have scales of their own.
            for expert, part in np.ndindex(len(stack), first.parts):
                at = first._replace(expert=expert, part=part)
                stack[expert, at.rows] = self._decode(at)
            return stack

        return Stored(first.weight, Deferred(first.shape, decode))

    def biases(self, role: Role) -> NDArray[np.float32] | None:
        """`[E, N]`, of the routed experts."""
        if not self.family.expert_biases:
            return None
        first = self.layout.bias(0, role)
        if first.expert is not None:
            return self._shards.read_float32(first.weight, first.shape[:2])[self.kept, first.rows]
        names = (self.layout.bias(expert, role).weight for expert in self.kept)
        return np.stack([self._shards.read_float32(n, first.shape[:1])[first.rows] for n in names])

    def shared(self, role: Role) -> Stored | None:
        """One projection of the shared MLP, whole."""
        return self._read(self.layout.shared[role]) if self.layout.shared else None

    def weights(self, role: Role) -> list[Stored]:
        """`routed`, then `shared` if there is one."""
        shared = self.shared(role)
        return self.routed(role) + ([shared] if shared else [])

    def latent(self) -> list[Stored]:
        """The projections to the routed experts and back, if there are any."""
        return list(map(self._read, self.layout.latent.values()))

    def input_scale(self, role: Role, weight: Stored) -> float:
        """W4A4's activation scale for `weight`. It may be unusable, and is 0 if it is missing."""
        assert weight.location
        scale = read_input_scale(self._shards, weight.location)
        if role == "up" and _is_too_large(scale):
            self.require_upright_input_scales()
        if len(self.kept) == self.config.num_experts or is_usable_scale(np.array(scale, "f")):
            return scale
        # `pack_experts` replaces an unusable scale with the largest in its stack. This rank has
        # only some of the experts, so find the largest of the whole layer here.
        stack = list(self._all_routed(role))
        if self.layout.shared and not self.config.latent_size and not self.unquantized():
            stack.append(self.layout.shared[role])
        scales = np.array([read_input_scale(self._shards, at) for at in stack], np.float32)
        largest = float(scales[is_usable_scale(scales)].max(initial=0))
        return largest if weight.location in stack else 0

    def require_upright_input_scales(self) -> None:
        """Refuses activation scales that are the inverses of what their names promise.

        Those of `up` tell, since its input is normalized, while that of `down` can be huge. One
        alone does not: calibration leaves odd values on experts that it rarely reached.
        """
        error = None
        for location in self._all_routed("up"):
            scale = read_input_scale(self._shards, location)
            if is_usable_scale(np.array(scale, "f")):
                if not _is_too_large(scale):
                    return
                names = Names(location.weight, self._shards)
                multiplies = names.input_multiplier in self._shards
                name = names.input_multiplier if multiplies else names.input_divisor
                error = error or inverted_scale(name, scale * LARGEST_PRODUCT, "activations")
        if error:
            raise error

    def unquantized(self) -> tuple[str, ...]:
        """The modules that are to run as floats, as `NVFP4MoE` names them. Reads only headers.

        One float or FP8 matrix makes its whole module run as floats. If the checkpoint has no
        quantized weight at all, the experts are quantized on load, and so are not named.
        """
        return tuple(
            module
            for module, names in self._weight_names().items()
            if (self.checkpoint.is_quantized or module in LATENT_MODULES)
            and any(
                self._is_fp8(name) or Names(name).is_float(self._shards)
                for name in names
                if not self._mxfp4(name)
            )
        )

    def stored_config(self) -> MoEConfig:
        """`config`, completed by what the tensors show."""
        images = ("image_experts",) if self.images and self.images.unquantized() else ()
        row_scales = any(reader.has_mxfp4() for reader in self.with_images())
        return replace(self.config, unquantized=self.unquantized() + images, row_scales=row_scales)

    def has_mxfp4(self) -> bool:
        """Whether any large matrix is MXFP4, and so comes with a global scale for each row."""
        return any(self._mxfp4(name) for names in self._weight_names().values() for name in names)

    def expert_name(self, expert: int, role: Role) -> str:
        """That of its weight, if it is stored alone or is to be."""
        return self.layout.unstacked_name(expert, role)

    def shared_name(self, role: Role) -> str:
        """The same, for the shared MLP."""
        location = self.layout.shared[role]
        if location.parts == 1:
            return location.weight
        module = location.weight.removesuffix(".weight").rpartition(".")[0]
        return f"{module}.{self.family.projections[role]}.weight"

    def _all_routed(self, role: Role) -> Iterator[Location]:
        """Of all the routed experts, whether they are kept or not."""
        # Capped, so that a huge count in config.json costs no memory. Reading reports the error.
        is_stack = self.layout.expert(0, role).expert is not None
        count = min(self.config.num_experts, _MOST_EXPERTS if is_stack else len(self.tensors))
        return (self.layout.expert(expert, role) for expert in range(count))

    def _mxfp4(self, weight: str) -> mxfp4.Tensors | None:
        return mxfp4.find(self._shards, weight) if self.checkpoint.format.allows_mxfp4 else None

    def _is_fp8(self, weight: str) -> bool:
        return Names(weight).is_fp8(self._shards)

    def _read(self, at: Location) -> Stored:
        if tensors := self._mxfp4(at.weight):
            index = (at.rows,) if at.expert is None else (at.expert, at.rows)
            weight = mxfp4.read(self._shards, tensors, at.shape, index)
        elif not self._is_fp8(at.weight):
            weight = read_part(self._shards, at)
        elif self.checkpoint.is_quantized or at in self.layout.latent.values():
            weight = Stored(at.weight, self._decode(at).astype(BFLOAT16))
        else:
            shape = at.shape[-2] // at.parts, at.shape[-1]
            weight = Stored(at.weight, Deferred(shape, partial(self._decode, at)))
        return replace(weight, location=at)

    def _decode(self, at: Location) -> NDArray[np.float32]:
        return fp8.decode_at(self._shards, at, self.checkpoint.format.fp8_block)

    def _floats(self, at: Location) -> NDArray[Any]:
        """A router or a shared gate, as floats: decoded, if the checkpoint quantized it too."""
        if self._is_fp8(at.weight):
            values: Matrices | Deferred | NDArray[Any] = self._decode(at)
        else:
            values = self._read(at).values
        floats = (
            codec.decode(values) if isinstance(values, Matrices) else np.array(values, order="C")
        )
        largest_magnitude(at.weight, floats)
        return floats

    def _vector(self, tensor: str | None, size: int) -> NDArray[np.float32] | None:
        return self._shards.read_float32(self._full(tensor), (size,)) if tensor else None

    def _stored_bias(self) -> NDArray[np.float32]:
        assert self._own_bias
        name, count = self.layout.correction_bias(self._own_bias), self.config.num_experts
        if self.family.image_experts and not self.layout.is_scoped(name):
            bias: NDArray[np.float32] = self._shards.read_float32(name, (2, count))[self._bias_row]
            return bias
        return self._shards.read_float32(name, (count,))

    def _weight_names(self) -> dict[str, list[str]]:
        """The names of the large weights, by module."""
        routed = (at for role in self.family.projections for at in self._all_routed(role))
        modules = {"experts": routed, "shared_experts": self.layout.shared.values()}
        modules |= {module: [at] for module, at in self.layout.latent.items()}
        return {
            module: list(dict.fromkeys(at.weight for at in ats)) for module, ats in modules.items()
        }

    def _known_tensors(self) -> Iterator[str]:
        family, layout, shards = self.family, self.layout, self._shards
        gate = family.shared.gate if family.shared and self.config.shared_gate else None
        large = (name for names in self._weight_names().values() for name in names)
        for weight in (layout.router.weight, *([self._full(gate)] if gate else []), *large):
            names = Names(weight, shards)
            if tensors := self._mxfp4(weight):
                if names.codes in shards and names.codes != tensors.codes:
                    raise two_readings("the weight", tensors.codes, names.codes)
                yield from tensors
            else:
                # FP8's own scales are known only where they are read.
                own = names.fp8_only()
                is_fp8 = any(name in shards for name in own) and self._is_fp8(weight)
                yield from (
                    (*names.all(), *own) if is_fp8 else (n for n in names.all() if n not in own)
                )
        table = family.hash_table if self.config.hash_vocab_size else None
        small = (family.input_norm, family.router_scale, family.expert_scales, table)
        yield from (self._full(name) for name in small if name)
        yield from filter(None, [layout.router_bias()])
        bias = layout.correction_bias(self._own_bias) if self._own_bias else ""
        # config.json may turn the correction bias off, and leave its zeros in the files.
        if bias in shards and (self.config.correction_bias or not self._stored_bias().any()):
            yield bias
        if family.expert_biases:
            experts = range(min(self.config.num_experts, len(self.tensors)))
            yield from (layout.bias(e, role).weight for role in family.projections for e in experts)

    def _unexpected(self, name: str) -> CheckpointError:
        source = self.checkpoint.folder.name
        for suffix, scheme in _OTHER_SCHEMES.items():
            if name.endswith(suffix):
                return CheckpointError(f"{source} has {name}: it is {scheme}, not plain NVFP4")
        first = (self.layout.expert(0, role) for role in self.family.projections)
        for at in (self.layout.router, *first, *self.layout.shared.values()):
            if lacked := self._lacked(at.weight):
                return CheckpointError(
                    f"{source} has {name} but no {lacked}: that layout of a block is not known"
                )
        return CheckpointError(f"{source} has {name}, which config.json does not account for")

    def _lacked(self, weight: str) -> str | None:
        """A tensor that this weight needs, and the files do not have."""
        names, shards = Names(weight, self._shards), self._shards
        needed = list(self._mxfp4(weight) or [names.codes])
        if needed == [names.codes] and names.codes in shards and shards.dtype(names.codes) == "U8":
            needed += [
                names.block_scales,
                names.divisor if names.divisor in shards else names.multiplier,
            ]
        return next((name for name in needed if name not in shards), None)
