"""The method of a mixture of experts."""

from collections.abc import Callable
from functools import partial
from typing import Any

from paddle import Tensor

from paddle_moe_ops import functional as F
from paddle_moe_ops._integrations.fastdeploy import deep_ep, peer_memory, pulling_loader, routing
from paddle_moe_ops._integrations.fastdeploy.experts_loader import ExpertsLoader
from paddle_moe_ops._integrations.fastdeploy.settings import (
    require_servable,
    setting,
    takes_peer_memory,
)
from paddle_moe_ops._weights.submodules import Experts
from paddle_moe_ops.distributed import ExpertParallel
from paddle_moe_ops.quantization.method import Method, QuantConfig

Layer = Callable[[Tensor], Tensor]
Hook = Callable[..., object]


class NVFP4MoEMethod(Method[F.PackedExperts]):
    """For FastDeploy's `FusedMoE`, or a layer with those of its attributes that are read here.

    Each `apply` method takes `x` `[T, H]`, where T may be 0, and a `gate` that gives its logits. It
    calls `topk_ids_hookfunc(topk_ids=...)` after routing, runs `fc1_latent_proj` before the experts
    and `fc2_latent_proj` after them, and adds `shared_experts(x)`.

    Attributes:
        transport: "deep_ep", "collectives" or "peer_memory" after `init_ep`, and None before.
    """

    def __init__(self, quant_config: QuantConfig) -> None:
        super().__init__(quant_config)
        self.ep_prefill_runner: Any = None
        self.ep_decoder_runner: Any = None
        self.transport: str | None = None
        self._takes_peer_memory = takes_peer_memory()
        self._parallel: ExpertParallel | None = None
        self._capacity: int | None = None  # in decode, if FastDeploy's settings give it

    def init_ep(self, layer: Any) -> None:
        """Use Paddle's collectives if the layer has an `ep_group`, and else FastDeploy's DeepEP.

        `PADDLE_MOE_OPS_SERVE_EP_TRANSPORT=peer_memory` replaces either. All ranks must then call
        this together, for their layers in the same order.
        """
        require_servable(layer, dense=False, from_floats=self.quant_config.quantize_on_load)
        if getattr(layer, "ep_group", None) is not None:
            transport = "peer_memory" if self._takes_peer_memory else "collectives"
            self._parallel = ExpertParallel(layer.ep_group, layer.num_experts, transport=transport)
            if layer.expert_id_offset != self._parallel.share[0]:
                raise ValueError(
                    f"expert_id_offset must be {self._parallel.share[0]} on this rank of ep_group, "
                    f"but is {layer.expert_id_offset}"
                )
        elif self._takes_peer_memory and hasattr(layer, "fd_config"):
            self._parallel = peer_memory.create_parallel(layer)
            self._capacity = peer_memory.decode_capacity(layer)
        else:
            self.ep_prefill_runner, self.ep_decoder_runner = deep_ep.create_runners(layer)
        self.transport = "deep_ep" if self._parallel is None else self._parallel.transport

    def create_weights(
        self,
        layer: Any,
        *,
        num_experts: int,
        hidden_size: int,
        moe_intermediate_size: int,
        **attributes: Any,
    ) -> None:
        """Add `up_gate_proj_*` and `down_proj_*` for this rank's sizes. Gate's rows come first.

        Inside FastDeploy, a layer whose experts are read straight from the files gets none.
        """
        config = self.quant_config
        require_servable(layer, dense=False, from_floats=config.quantize_on_load)
        if pulling_loader.is_for(layer):
            layer.nvfp4_routing = routing.of_checkpoint(layer)
            layer.nvfp4_loader = pulling_loader.PullingLoader(
                layer, config.method, config.precision
            )
            return
        activation = getattr(layer, "activation", "swiglu")
        if activation != "swiglu" or getattr(layer, "with_bias", False):
            found = "biases" if activation == "swiglu" else f"the activation {activation!r}"
            raise ValueError(
                "NVFP4MoEMethod runs swiglu experts without biases, and gpt-oss inside FastDeploy, "
                f"but got {found}"
            )
        width = moe_intermediate_size
        self._require_blocks(layer, hidden_size=hidden_size, moe_intermediate_size=width)
        experts = Experts("", num_experts, hidden_size, width, precision=config.precision)
        layer.nvfp4_routing = routing.of_checkpoint(layer)
        layer.nvfp4_loader = ExpertsLoader(layer, attributes, self._method_on_load(), experts)

    def apply(
        self,
        layer: Any,
        x: Tensor,
        gate: Layer,
        topk_ids_hookfunc: Hook | None = None,
        shared_experts: Layer | None = None,
        fc1_latent_proj: Layer | None = None,
        fc2_latent_proj: Layer | None = None,
    ) -> Tensor:
        """Choose by the layer's parallelism and phase. As in FastDeploy, `shared_experts` are added
        only under expert parallelism.
        """
        latent = fc1_latent_proj, fc2_latent_proj
        if getattr(layer, "ep_size", 1) == 1:
            return self.apply_tp(layer, x, gate, topk_ids_hookfunc, *latent)
        phase = setting(layer, "model_config.moe_phase.phase") or layer.moe_phase
        if phase not in ("prefill", "decode"):
            raise ValueError(f"moe_phase must be 'prefill' or 'decode', but is {phase!r}")
        is_decode = phase == "decode"
        runner = self.ep_decoder_runner if is_decode else self.ep_prefill_runner
        if runner is not None:
            deep_ep.begin_layer(runner, layer)
        apply = self.apply_ep_decode if is_decode else self.apply_ep_prefill
        return apply(layer, x, gate, topk_ids_hookfunc, shared_experts, *latent)

    def apply_tp(
        self,
        layer: Any,
        x: Tensor,
        gate: Layer,
        topk_ids_hookfunc: Hook | None = None,
        fc1_latent_proj: Layer | None = None,
        fc2_latent_proj: Layer | None = None,
    ) -> Tensor:
        """Return this rank's partial sum. Reducing it is up to the layer or the model."""
        hooks = topk_ids_hookfunc, None, fc1_latent_proj, fc2_latent_proj
        return self._run(F.fused_moe, layer, x, gate, *hooks)

    def apply_ep_prefill(
        self,
        layer: Any,
        x: Tensor,
        gate: Layer,
        topk_ids_hookfunc: Hook | None = None,
        shared_experts: Layer | None = None,
        fc1_latent_proj: Layer | None = None,
        fc2_latent_proj: Layer | None = None,
    ) -> Tensor:
        """Dispatch just the routed tokens. All ranks call it together."""
        hooks = topk_ids_hookfunc, shared_experts, fc1_latent_proj, fc2_latent_proj
        if self._parallel is not None:
            return self._run(self._parallel.prefill, layer, x, gate, *hooks)
        prefill = partial(deep_ep.prefill, _ready(self.ep_prefill_runner))
        return self._run(prefill, layer, x, gate, *hooks)

    def apply_ep_decode(
        self,
        layer: Any,
        x: Tensor,
        gate: Layer,
        topk_ids_hookfunc: Hook | None = None,
        shared_experts: Layer | None = None,
        fc1_latent_proj: Layer | None = None,
        fc2_latent_proj: Layer | None = None,
    ) -> Tensor:
        """Dispatch in buffers of a fixed size, with no host sync. All ranks call it together."""
        hooks = topk_ids_hookfunc, shared_experts, fc1_latent_proj, fc2_latent_proj
        if self._parallel is not None:
            capacity = self._capacity or layer.decode_capacity
            decode = partial(self._parallel.decode, capacity=capacity)
        else:
            decode = partial(deep_ep.decode, _ready(self.ep_decoder_runner))
        return self._run(decode, layer, x, gate, *hooks)

    def _run(
        self,
        moe: Callable[..., Tensor],
        layer: Any,
        x: Tensor,
        gate: Layer,
        hook: Hook | None,
        shared_experts: Layer | None,
        before: Layer | None,
        after: Layer | None,
    ) -> Tensor:
        experts = self._packed(layer)
        ids, weights = self._route(layer, gate(x))
        if getattr(layer, "routed_scaling_factor_learnable", False):
            weights = weights * layer.per_expert_scale[ids]
        if hook is not None:
            hook(topk_ids=ids)
        rows = x if before is None else before(x)
        out = moe(rows, experts, ids, weights, **self._options())
        out = out if after is None else after(out)
        return out if shared_experts is None else out + shared_experts(x)

    def _route(self, layer: Any, logits: Tensor) -> tuple[Tensor, Tensor]:
        runner = self.ep_decoder_runner or self.ep_prefill_runner
        if runner is not None and getattr(layer, "redundant_table_manger", None) is not None:
            ids, weights = runner.moe_select(layer, logits.astype("float32"))
            return ids, weights
        bias = getattr(layer, "gate_correction_bias", None)  # ERNIE sets it after construction
        return (layer.nvfp4_routing or routing.of_layer(layer)).choose(logits, bias)


def _ready(runner: Any) -> Any:
    if runner is None:
        raise RuntimeError("expert parallelism needs init_ep, in a role that has this phase")
    return runner
