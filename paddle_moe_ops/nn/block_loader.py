"""From a block's weights, in a checkpoint or in float layers, to the entries of its parts."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from paddle_moe_ops._format import is_usable_scale
from paddle_moe_ops.checkpoint import CheckpointError
from paddle_moe_ops.checkpoint.families import Role
from paddle_moe_ops.checkpoint.load import float_stack_of, floats_of, quantized, stack_of
from paddle_moe_ops.checkpoint.matrices import Stored
from paddle_moe_ops.checkpoint.reader import MoEReader
from paddle_moe_ops.nn.block_parts import BlockParts
from paddle_moe_ops.nn.float_block import FloatBlock
from paddle_moe_ops.nn.parts import Experts, Linear, State, nvfp4_entries


class BlockLoader:
    """A `Read` that goes to `source` for a module only when it is asked for that one."""

    def __init__(self, parts: BlockParts, source: MoEReader | FloatBlock) -> None:
        self._parts, self._source = parts, source
        self._modules: dict[str, Callable[[], State]] = {parts.router.prefix: self._router}
        if parts.shared_gate:
            self._modules[parts.shared_gate.prefix] = self._shared_gate
        for experts, read in ((parts.experts, self._routed), (parts.shared_experts, self._shared)):
            for role, module in experts.modules.items() if experts else ():
                self._modules[module] = partial(read, role)
        for index, linear in enumerate((parts.latent_in, parts.latent_out)):
            if linear:
                self._modules[linear.prefix] = partial(self._latent, linear, index)

    def __call__(self, module: str) -> State:
        return self._modules[module]()

    def _router(self) -> State:
        entries = {
            "weight": self._source.router(),
            "bias": self._source.router_bias(),
            "e_score_correction_bias": self._source.correction_bias(),
        }
        return {key: array for key, array in entries.items() if array is not None}

    def _shared_gate(self) -> State:
        weight = self._source.shared_gate()
        assert weight is not None
        return {"weight": weight}

    def _routed(self, role: Role) -> State:
        experts, share = self._parts.experts, self._parts.share
        shared = self._source.shared if experts.num_shared else lambda _: None
        state = self._stack(experts, role, self._source.routed, shared, share)
        if (bias := self._source.biases(role)) is not None:
            if role != "down":
                bias = bias[:, share.start : share.stop]
            elif share.start > 0:  # the ranks' sum must have it once
                bias = np.zeros_like(bias)
            state["bias"] = np.pad(bias, ((0, experts.num_shared), (0, 0)))
        return state

    def _shared(self, role: Role) -> State:
        def one(role: Role) -> list[Stored]:
            return list(filter(None, [self._source.shared(role)]))

        experts = self._parts.shared_experts
        assert experts
        return self._stack(experts, role, one, lambda _: None, self._parts.shared_share)

    def _stack(
        self,
        experts: Experts,
        role: Role,
        read: Callable[[Role], list[Stored]],
        read_shared: Callable[[Role], Stored | None],
        share: range,
    ) -> State:
        weights, shared = read(role), read_shared(role)
        if not experts.quantized:
            return {"weight": float_stack_of(role, weights, share)}
        state = nvfp4_entries(stack_of(role, weights, shared, share))
        if experts.w4a4 and role != "gate":
            scales = self._input_scales(role, weights)
            extra = [self._source.input_scale(role, shared)] * experts.num_shared if shared else []
            state["input_scale"] = np.array([*scales, *extra], np.float32)
        return state

    def _latent(self, linear: Linear, index: int) -> State:
        assert isinstance(self._source, MoEReader)
        weight = self._source.latent()[index]
        if not linear.quantized:
            return {"weight": np.array(floats_of(weight))}
        state = {key: np.array(view) for key, view in nvfp4_entries(quantized(weight)).items()}
        if linear.w4a4:
            state["input_scale"] = self._input_scales("up", [weight]).reshape(())
        return state

    def _input_scales(self, role: Role, weights: Sequence[Stored]) -> NDArray[np.float32]:
        """`pack_experts` replaces the unusable ones, if any other is left."""
        scales = np.array([self._source.input_scale(role, w) for w in weights], np.float32)
        if not is_usable_scale(scales).any():
            others = ", nor for any other expert" if len(weights) > 1 else ""
            raise CheckpointError(
                f"precision 'w4a4' needs activation scales, but there is no positive, normal one "
                f"for {weights[0].name}{others}: use 'w4a16'"
            )
        return scales
