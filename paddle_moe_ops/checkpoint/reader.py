"""One MoE block of a checkpoint, as views of its files."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paddle_moe_ops._arrays import BFLOAT16
from paddle_moe_ops._format import is_usable_scale
from paddle_moe_ops.checkpoint import codec, fp8, mxfp4
from paddle_moe_ops.checkpoint.checkpoint import Checkpoint
from paddle_moe_ops.checkpoint.config import LATENT_MODULES, is_hash_layer
from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.checkpoint.families import FAMILIES, Role
from paddle_moe_ops.checkpoint.matrices import (
    LARGEST_PLAUSIBLE,
    LARGEST_PRODUCT,
    Matrices,
    Names,
    Stored,
    inverted_scale,
    read_input_scale,
    read_weight,
)
from paddle_moe_ops.checkpoint.moe_config import MoEConfig
from paddle_moe_ops.checkpoint.shards import largest_magnitude

_OTHER_SCHEMES = {"pre_quant_scale": "AWQ", "_blocks": "MXFP4", "weight_scale_inv": "FP8"}


def _is_too_large(input_scale: float) -> bool:
    return input_scale * LARGEST_PRODUCT > LARGEST_PLAUSIBLE


def _oriented(role: Role, width: int, hidden: int) -> tuple[int, int]:
    return (hidden, width) if role == "down" else (width, hidden)


class MoEReader:
    """Reads the MoE block of layer number `layer`, touching only the files that hold it.

    A method returns None for a part that the family lacks.

    Attributes:
        kept: the routed experts that `routed` and `biases` read: all, unless it is set.
        tensors: the full names of all that the block has in the files.
    """

    def __init__(self, checkpoint: Checkpoint, layer: int) -> None:
        if isinstance(layer, bool) or not isinstance(layer, (int, np.integer)):
            raise TypeError(f"layer must be a layer's number, but is {layer!r}")
        self.checkpoint, self._shards = checkpoint, checkpoint.shards
        model_type, self.family, self.config, self._shared_width = checkpoint.architecture
        self.kept = range(self.config.num_experts)
        self.block, tensors = checkpoint._moe_block(layer)
        self.tensors = [f"{self.block}.{tensor}" for tensor in tensors]
        checkpoint.format.require_nvfp4(self.block)
        table = self.family.hash_table
        if table and (table in tensors or is_hash_layer(checkpoint.config, int(layer))):
            raise CheckpointError(
                f"{self.block} is a hash layer, whose experts {table} chooses by token_ids: "
                "hash layers are not supported"
            )
        stacks = self.stack_name("up"), self.stack_name("down")
        self.is_stacked = any(Names(s).is_in(self._shards) or self._mxfp4(s) for s in stacks)
        # Ignoring an unknown tensor, such as one expert too many, would give a wrong result.
        known = set(self._known_tensors())
        bias = FAMILIES[model_type].correction_bias
        for name in (name for name in self.tensors if name not in known):
            # config.json may turn the correction bias off, and leave its zeros in the files.
            if name != f"{self.block}.{bias}" or np.any(self._for_each_expert(bias) != 0):
                raise self._unexpected(name)

    def router(self) -> NDArray[Any]:
        """`[E, H]`, in the dtype that it is stored in."""
        return self._floats(self.family.router, self.config.num_experts)

    def shared_gate(self) -> NDArray[Any] | None:
        """`[1, H]`."""
        shared = self.family.shared
        return self._floats(shared.gate, 1) if shared and shared.gate else None

    def router_bias(self) -> NDArray[np.float32] | None:
        return self._for_each_expert(self.family.router_bias)

    def correction_bias(self) -> NDArray[np.float32] | None:
        return self._for_each_expert(self.family.correction_bias)

    def small_tensors(self) -> list[NDArray[Any]]:
        """All but the experts' matrices."""
        routing = (self.router(), self.router_bias(), self.correction_bias(), self.shared_gate())
        biases = map(self.biases, self.family.projections)
        return [array for array in (*routing, *biases) if array is not None]

    def routed(self, role: Role) -> list[Stored]:
        """One projection of each routed expert."""
        experts, shape = self.kept, self._shape(role)
        if not self.is_stacked:
            return [self._read(self.expert_name(e, role), shape) for e in experts]
        rows = self._rows_in_stack(role)
        if tensors := self._mxfp4(self.stack_name(role)):
            whole = self._stack_shape(role)
            return [mxfp4.read(self._shards, tensors, whole, (e, rows)) for e in experts]
        stack = self.stack(role).rows(np.s_[:, rows])
        return [stack.rows(expert) for expert in experts]

    def stack(self, role: Role) -> Stored:
        """The tensor `[E, N, K]` that holds this projection, if `is_stacked`. Not for MXFP4."""
        shape, transposed = self._stack_shape(role), self.family.stacks.transposed
        return read_weight(self._shards, self.stack_name(role), shape, transposed=transposed)

    def biases(self, role: Role) -> NDArray[np.float32] | None:
        """`[E, N]`, of the routed experts."""
        if not self.family.expert_biases:
            return None
        name, shape = f"{self.stack_name(role)}_bias", self._stack_shape(role)[:2]
        return self._shards.read_float32(name, shape)[self.kept, self._rows_in_stack(role)]

    def shared(self, role: Role) -> Stored | None:
        """One projection of the shared MLP, whole."""
        if not self._shared_width:
            return None
        shape = _oriented(role, self._shared_width, self.config.hidden_size)
        return self._dense(self._shared_name(role), shape)

    def weights(self, role: Role) -> list[Stored]:
        """`routed`, then `shared` if there is one."""
        shared = self.shared(role)
        return self.routed(role) + ([shared] if shared else [])

    def latent(self) -> list[Stored]:
        """The projections to the routed experts and back, if there are any."""
        if not (latent := self.config.latent_size):
            return []
        shapes = (latent, self.config.hidden_size), (self.config.hidden_size, latent)
        return [
            self._dense(f"{self.block}.{module}.weight", shape)
            for module, shape in zip(LATENT_MODULES, shapes, strict=True)
        ]

    def input_scale(self, role: Role, weight: Stored) -> float:
        """W4A4's activation scale for `weight`. It may be unusable, and is 0 if it is missing."""
        scale = read_input_scale(self._shards, weight.name)
        if role == "up" and _is_too_large(scale):
            self.require_upright_input_scales()
        if len(self.kept) == self.config.num_experts or is_usable_scale(np.array(scale, "f")):
            return scale
        # `pack_experts` replaces an unusable scale with the largest in its stack. This rank has
        # only some of the experts, so find the largest of the whole layer here.
        names = self._routed_names(role)
        if self._shared_width and not self.config.latent_size and not self.unquantized():
            names.append(self._shared_name(role))
        scales = np.array([read_input_scale(self._shards, name) for name in names], np.float32)
        return float(scales[is_usable_scale(scales)].max(initial=0)) if weight.name in names else 0

    def require_upright_input_scales(self) -> None:
        """Refuses activation scales that are the inverses of what their names promise.

        Those of `up` tell, since its input is normalized, while that of `down` can be huge. One
        alone does not: calibration leaves odd values on experts that it rarely reached.
        """
        error = None
        for names in map(Names, self._routed_names("up")):
            scale = read_input_scale(self._shards, names.weight)
            if is_usable_scale(np.array(scale, "f")):
                if not _is_too_large(scale):
                    return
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
        shards = self._shards
        return tuple(
            module
            for module, names in self._weight_names().items()
            if (self.checkpoint.is_quantized or module in LATENT_MODULES)
            and any(
                name.is_float(shards) or name.is_fp8(shards)
                for name in map(Names, names)
                if not self._mxfp4(name.weight)
            )
        )

    def stored_config(self) -> MoEConfig:
        """`config`, completed by what the tensors show."""
        return replace(self.config, unquantized=self.unquantized(), row_scales=self.has_mxfp4())

    def has_mxfp4(self) -> bool:
        """Whether any large matrix is MXFP4, and so comes with a global scale for each row."""
        return any(self._mxfp4(name) for names in self._weight_names().values() for name in names)

    def expert_name(self, expert: int, role: Role) -> str:
        return f"{self.block}.experts.{expert}.{self.family.projections[role]}.weight"

    def stack_name(self, role: Role) -> str:
        stacks = self.family.stacks
        return f"{self.block}.{stacks.down if role == 'down' else stacks.gate_up}"

    def _routed_names(self, role: Role) -> list[str]:
        """Of all the routed experts, whether they are kept or not."""
        if self.is_stacked:
            return [self.stack_name(role)]
        return [self.expert_name(expert, role) for expert in range(self.config.num_experts)]

    def _shared_name(self, role: Role) -> str:
        assert self.family.shared
        return f"{self.block}.{self.family.shared.module}.{self.family.projections[role]}.weight"

    def _shape(self, role: Role) -> tuple[int, int]:
        """`[N, K]` of a routed expert's matrix."""
        c = self.config
        return _oriented(role, c.intermediate_size, c.latent_size or c.hidden_size)

    def _stack_shape(self, role: Role) -> tuple[int, int, int]:
        n, k = self._shape(role)
        return self.config.num_experts, n * self._parts_in_stack(role), k

    def _parts_in_stack(self, role: Role) -> int:
        return 2 if role != "down" and "gate" in self.family.projections else 1

    def _rows_in_stack(self, role: Role) -> slice:
        if self._parts_in_stack(role) == 1:
            return np.s_[:]
        part, rows = int(role == "up"), self.config.intermediate_size
        if self.family.stacks.interleaved:
            return np.s_[part::2]
        return np.s_[part * rows : (part + 1) * rows]

    def _mxfp4(self, weight: str) -> mxfp4.Tensors | None:
        return mxfp4.find(self._shards, weight) if self.checkpoint.format.allows_mxfp4 else None

    def _read(self, name: str, shape: tuple[int, int]) -> Stored:
        if tensors := self._mxfp4(name):
            return mxfp4.read(self._shards, tensors, shape)
        return read_weight(self._shards, name, shape)

    def _dense(self, name: str, shape: tuple[int, int]) -> Stored:
        """A shared expert's matrix or a latent projection. If it is FP8, it comes as bfloat16."""
        if not Names(name).is_fp8(self._shards):
            return self._read(name, shape)
        self._shards.read(name, ("F8_E4M3",), shape)  # checks the shape
        return Stored(name, fp8.decode(self._shards, name).astype(BFLOAT16))

    def _floats(self, tensor: str, rows: int) -> NDArray[Any]:
        """A router or a shared gate, as floats: decoded, if the checkpoint quantized it too."""
        name = f"{self.block}.{tensor}"
        values = self._read(name, (rows, self.config.hidden_size)).values
        floats = codec.decode(values) if isinstance(values, Matrices) else np.array(values)
        largest_magnitude(name, floats)
        return floats

    def _for_each_expert(self, tensor: str | None) -> NDArray[np.float32] | None:
        if tensor is None:
            return None
        return self._shards.read_float32(f"{self.block}.{tensor}", (self.config.num_experts,))

    def _weight_names(self) -> dict[str, list[str]]:
        """The names of the large matrices, by module."""
        # Capped, so that a huge count in config.json costs no memory. Reading reports the error.
        experts = range(min(self.config.num_experts, len(self._shards)))
        roles = self.family.projections
        if self.is_stacked:
            names = {"experts": [self.stack_name(role) for role in roles]}
        else:
            names = {"experts": [self.expert_name(e, role) for role in roles for e in experts]}
        if self._shared_width:
            names["shared_experts"] = [self._shared_name(role) for role in roles]
        if self.config.latent_size:
            names |= {module: [f"{self.block}.{module}.weight"] for module in LATENT_MODULES}
        return names

    def _known_tensors(self) -> Iterator[str]:
        family = self.family
        gate = family.shared and family.shared.gate
        small = (family.router, family.router_bias, family.correction_bias, gate)
        large = (name for names in self._weight_names().values() for name in names)
        for weight in (*(f"{self.block}.{name}" for name in small if name), *large):
            names = Names(weight)
            yield from self._mxfp4(weight) or names.all()
            # Such a scale is known only where it is read. Its file is opened only if it is there.
            is_alone = names.short_scale in self._shards and names.block_scales not in self._shards
            if is_alone and names.is_fp8(self._shards):
                yield names.short_scale
        if family.expert_biases:
            yield from (f"{self.stack_name(role)}_bias" for role in family.projections)

    def _unexpected(self, name: str) -> CheckpointError:
        source = self.checkpoint.folder.name
        for suffix, scheme in _OTHER_SCHEMES.items():
            if name.endswith(suffix):
                return CheckpointError(f"{source} has {name}: it is {scheme}, not plain NVFP4")
        return CheckpointError(f"{source} has {name}, which config.json does not account for")
