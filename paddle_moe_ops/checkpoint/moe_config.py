"""The sizes and the arithmetic of one MoE block."""

from dataclasses import dataclass, replace

from paddle_moe_ops.checkpoint.errors import CheckpointError

# Those of csrc/common/limits.h, for use without Paddle.
MAX_EXPERTS = 1024
MAX_SHARED_EXPERTS = 32
MAX_TOP_K = 32
MAX_EXPERT_GROUPS = 32
MAX_WIDTH = 1 << 20
_SMALLEST_LIMIT = 2.0**-126  # the smallest normal float32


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


def is_composed(c: MoEConfig) -> bool:
    """Whether its routing also takes Paddle's own operators."""
    return c.groups_by_best or c.expert_scales or c.input_norm_eps is not None


def stacks_shared_experts(c: MoEConfig) -> bool:
    """Whether shared experts join the stack of the routed ones. Otherwise they are one MLP."""
    return not c.latent_size and {"experts", "shared_experts"}.isdisjoint(c.unquantized)


def require_compatible(c: MoEConfig) -> None:
    """Raises `ValueError` for options that no block has together."""
    if c.shared_gate and not c.num_shared_experts:
        raise ValueError("shared_gate needs shared experts, but num_shared_experts is 0")
    if c.shared_gate and c.weigh_inputs:
        raise ValueError("shared_gate multiplies an output, so weigh_inputs must be False")
    if c.limit is not None and not c.gated:
        raise ValueError(f"the activation {c.activation!r} needs a gate, but gated is False")
    if c.groups_by_best and (c.correction_bias or c.num_experts > 512 or c.top_k > 16):
        raise ValueError("groups_by_best takes no correction bias, and top 16 of 512 at the most")
    if c.input_norm_eps is not None and not c.input_norm_eps > 0:
        raise ValueError(f"input_norm_eps must be positive, but is {c.input_norm_eps}")
    if c.image_intermediate_size is not None and not c.num_image_experts:
        raise ValueError("image_intermediate_size needs image experts, but num_image_experts is 0")
    if c.hash_vocab_size is not None:
        if c.hash_vocab_size <= 0:
            raise ValueError(f"hash_vocab_size must be positive, but is {c.hash_vocab_size}")
        if c.correction_bias or c.n_group > 1 or c.num_image_experts or is_composed(c):
            raise ValueError(
                "a hash layer takes no correction bias, groups, norm, scales or image experts"
            )


def require_runnable(c: MoEConfig) -> None:
    """Refuses a checkpoint's block if `NVFP4MoE` cannot run it. `c` is its `stored_config`.

    Reading does not ask this: `quantize`, and a rank that loads some experts for its own router,
    are not bound by it.
    """
    try:
        require_compatible(c)
        _require_within_limits(c)
    except ValueError as error:
        raise CheckpointError(f"config.json describes a block that cannot run: {error}") from error
    if c.num_image_experts:
        require_runnable(c.of_images())


def _require_within_limits(c: MoEConfig) -> None:
    in_stack = stacks_shared_experts(c)
    width = c.intermediate_size * (1 if in_stack else max(c.num_shared_experts, 1))
    sizes = {
        # Under expert parallelism too, as every rank's router scores all of them.
        "the number of routed experts": (c.num_experts, MAX_EXPERTS),
        "the number of shared experts": (c.num_shared_experts * in_stack, MAX_SHARED_EXPERTS),
        "the number of experts per token": (c.top_k, MAX_TOP_K),
        "n_group": (c.n_group, MAX_EXPERT_GROUPS),
        "a matrix's width": (max(c.hidden_size, c.latent_size or 0, width), MAX_WIDTH),
    }
    for what, (size, limit) in sizes.items():
        if size > limit:
            raise ValueError(f"{what} is {size}, past the limit of {limit}")
    if c.limit is not None and c.limit < _SMALLEST_LIMIT:
        raise ValueError(f"swiglu_limit is {c.limit:g}, which is too small for float32")
