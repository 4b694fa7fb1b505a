"""Pulls a block's weights into its store, from a checkpoint or from float layers."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from paddle_moe_ops._format import is_usable_scale
from paddle_moe_ops._weights.block import BlockSubmodules
from paddle_moe_ops._weights.entries import (
    BIAS,
    GLOBAL_SCALE,
    INPUT_SCALE,
    WEIGHT,
    State,
    nvfp4_state,
)
from paddle_moe_ops._weights.float_block import FloatBlock
from paddle_moe_ops._weights.sharding import Sharding
from paddle_moe_ops._weights.store import WeightStore
from paddle_moe_ops._weights.submodules import EXPERT_SCALES, HASH_TABLE, Experts, Linear
from paddle_moe_ops.checkpoint import CheckpointError
from paddle_moe_ops.checkpoint.families import Role
from paddle_moe_ops.checkpoint.load import float_stack_of, floats_of, quantized, stack_of
from paddle_moe_ops.checkpoint.matrices import Stored
from paddle_moe_ops.checkpoint.reader import MoEReader


def _put(store: WeightStore, prefix: str, state: State) -> None:
    """Uploads at once, so that the host holds only one projection at a time."""
    for name, array in state.items():
        store.put(prefix + name, store.upload(array))


class BlockLoader:
    """Reads this rank's share of `source`, which checks its own values.

    Floats are quantized by `method`.
    """

    def __init__(
        self,
        block: BlockSubmodules,
        sharding: Sharding,
        source: MoEReader | FloatBlock,
        method: str = "nearest",
    ) -> None:
        self._block, self._sharding, self._source = block, sharding, source
        self._method = method
        source.kept = sharding.experts

    def fill(self, store: WeightStore) -> None:
        # The device holds a submodule twice while it is packed, so the largest goes first.
        self.fill_experts(store)
        block, put = self._block, partial(_put, store)
        if block.shared_experts:
            for role, prefix in block.shared_experts.projections.items():
                put(prefix, self._shared(block.shared_experts, role))
        for index, linear in enumerate((block.latent_in, block.latent_out)):
            if linear:
                put(linear.prefix, self._latent(linear, index))
        if block.shared_gate and (weight := self._source.shared_gate()) is not None:
            put(block.shared_gate.prefix, {WEIGHT: weight})
        if block.input_norm and (gain := self._source.input_norm()) is not None:
            put(block.input_norm.prefix, {WEIGHT: gain})
        put(block.router.prefix, self._router())

    def fill_experts(self, store: WeightStore) -> None:
        """The stack of the routed experts alone."""
        for role, prefix in self._block.experts.projections.items():
            _put(store, prefix, self._routed(role))

    def _router(self) -> State:
        entries = {
            WEIGHT: self._source.router(),
            BIAS: self._source.router_bias(),
            "e_score_correction_bias": self._source.correction_bias(),
            EXPERT_SCALES: self._source.expert_scales(),
            HASH_TABLE: self._source.hash_table(),
        }
        return {name: array for name, array in entries.items() if array is not None}

    def _routed(self, role: Role) -> State:
        experts, routed = self._block.experts, self._source.routed(role)
        shared = self._source.shared(role) if experts.num_shared else None
        state = self._stack(experts, role, routed, shared, self._sharding.channels)
        if (bias := self._source.biases(role)) is not None:
            state[BIAS] = np.pad(self._sharding.bias(role, bias), ((0, experts.num_shared), (0, 0)))
        return state

    def _shared(self, experts: Experts, role: Role) -> State:
        weight = self._source.shared(role)
        assert weight is not None
        count = experts.width // len(self._sharding.channels)
        return self._stack(experts, role, [weight], None, self._sharding.shared_channels(count))

    def _stack(
        self,
        experts: Experts,
        role: Role,
        weights: list[Stored],
        shared: Stored | None,
        channels: range,
    ) -> State:
        if not experts.quantized:
            return {WEIGHT: float_stack_of(role, weights, channels)}
        state = nvfp4_state(
            stack_of(
                role, weights, shared, channels, row_scales=experts.row_scales, method=self._method
            )
        )
        if experts.precision == "w4a4" and role != "gate":
            scales = self._input_scales(role, weights)
            extra = [self._source.input_scale(role, shared)] * experts.num_shared if shared else []
            state[INPUT_SCALE] = np.array([*scales, *extra], np.float32)
        return state

    def _latent(self, linear: Linear, index: int) -> State:
        assert isinstance(self._source, MoEReader)
        weight = self._source.latent()[index]
        if not linear.quantized:
            return {WEIGHT: np.array(floats_of(weight))}
        state = {key: np.array(view) for key, view in nvfp4_state(quantized(weight)).items()}
        if linear.row_scales:
            state[GLOBAL_SCALE] = np.full(linear.outputs, state[GLOBAL_SCALE])
        if linear.precision == "w4a4":
            state[INPUT_SCALE] = self._input_scales("up", [weight]).reshape(())
        return state

    def _input_scales(self, role: Role, weights: Sequence[Stored]) -> NDArray[np.float32]:
        """Refuses them only if none is usable, since `pack_experts` replaces the others."""
        scales = np.array([self._source.input_scale(role, w) for w in weights], np.float32)
        if not is_usable_scale(scales).any():
            others = ", nor for any other expert" if len(weights) > 1 else ""
            raise CheckpointError(
                f"precision 'w4a4' needs activation scales, but there is no positive, normal one "
                f"for {weights[0].name}{others}: use 'w4a16'"
            )
        return scales
