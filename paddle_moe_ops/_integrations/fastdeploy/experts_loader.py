"""The weight loader of a `FusedMoE` layer."""

from typing import Any

from paddle import Tensor

from paddle_moe_ops._integrations.fastdeploy.weight_loader import Matrix, Slot, WeightLoader
from paddle_moe_ops._weights.entries import GLOBAL_SCALE, INPUT_SCALE, SCALES, WEIGHT
from paddle_moe_ops._weights.submodules import Experts

_GATE_UP, _DOWN = "up_gate_proj_", "down_proj_"
_ROLES = {_GATE_UP: ("gate", "up"), _DOWN: ("down",)}  # by stem


class ExpertsLoader(WeightLoader):
    """For `up_gate_proj_*`, in which gate's rows come first, and `down_proj_*`."""

    def __init__(
        self, layer: Any, attributes: dict[str, Any], method: str | None, experts: Experts
    ) -> None:
        super().__init__(layer, attributes, method)
        self._experts = experts
        count, hidden, width = experts.size, experts.hidden, experts.width
        first = getattr(layer, "expert_id_offset", 0)
        self._local = range(first, first + count)
        sharding = {"SHARD_ID_TO_SHARDED_DIM": {"gate": 0, "up": 0, "down": 1}}
        self._create_parameters(
            _GATE_UP, [count, 2 * width, hidden], [count, 2], self._load, **sharding
        )
        self._create_parameters(_DOWN, [count, hidden, width], [count], self._load, **sharding)

    # ERNIE's loader looks for the name `expert_id` in the signature.
    def _load(
        self,
        stem: str,
        suffix: str,
        _: Tensor,
        tensor: Tensor,
        expert_id: int,
        shard_id: str | None = None,
    ) -> None:
        if suffix != INPUT_SCALE and expert_id in self._local:
            roles = (shard_id,) if shard_id else _ROLES[stem]
            self._push(stem, suffix, tensor, [Matrix(role, expert_id) for role in roles])

    def _submodule(self) -> Experts:
        return self._experts

    def _matrices(self, stem: str) -> list[Matrix]:
        return [Matrix(role, expert) for expert in self._local for role in _ROLES[stem]]

    def _slot(self, matrix: Matrix) -> Slot:
        role, expert_id = matrix
        assert expert_id is not None
        index, width = self._local.index(expert_id), self._experts.width
        window = {"gate": slice(width), "up": slice(width, None), "down": slice(None)}[str(role)]
        return Slot(f"{role}_proj.", range(index, index + 1), window)

    def _loader_arguments(self, matrix: Matrix) -> tuple[Any, ...]:
        return self._local[0], matrix.shard_id  # the scratch has room for the first expert alone

    def _take_parameters(self, stem: str) -> None:
        scales = self._parameter(stem, GLOBAL_SCALE).numpy().reshape(len(self._local), -1)
        for column, role in enumerate(_ROLES[stem]):
            prefix, _, window = self._slot(Matrix(role, self._local[0]))
            for suffix in (WEIGHT, SCALES):
                self._put(stem, prefix + suffix, self._parameter(stem, suffix)[:, window])
            self._put(stem, prefix + GLOBAL_SCALE, scales[:, column].copy())
