"""The sizes and the arithmetic of one MoE block."""

from dataclasses import dataclass, replace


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
    groups_by_best: bool = False
    input_norm_eps: float | None = None
    expert_scales: bool = False
    num_image_experts: int = 0
    image_intermediate_size: int | None = None
    hash_vocab_size: int | None = None
    # These two are set from a layer's tensors, as config.json does not say.
    unquantized: tuple[str, ...] = ()
    row_scales: bool = False

    def of_images(self) -> "MoEConfig":
        """The router and the experts of image tokens, as a block of their own."""
        return replace(
            self,
            num_experts=self.num_image_experts,
            intermediate_size=self.image_intermediate_size or self.intermediate_size,
            num_shared_experts=0,
            shared_gate=False,
            num_image_experts=0,
            image_intermediate_size=None,
            unquantized=("experts",) * ("image_experts" in self.unquantized),
        )
