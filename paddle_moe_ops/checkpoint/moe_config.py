"""The sizes and the arithmetic of one MoE block."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class MoEConfig:
    """The arguments of `NVFP4MoE`."""

    hidden_size: int
    intermediate_size: int
    num_experts: int
    top_k: int
    num_shared_experts: int
    activation: str
    scoring: str
    correction_bias: bool
    n_group: int
    topk_group: int
    renormalize: bool
    routed_scaling_factor: float
    shared_gate: bool = False
    limit: float | None = None
    gated: bool = True
    expert_biases: bool = False
    latent_size: int | None = None
    router_bias: bool = False
    weigh_inputs: bool = False
    # These two are set from a layer's tensors, as config.json does not say.
    unquantized: tuple[str, ...] = ()
    row_scales: bool = False
