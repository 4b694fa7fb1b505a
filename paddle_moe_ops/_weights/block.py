"""The submodules of an MoE block."""

from typing import NamedTuple

from paddle_moe_ops._weights.sharding import Sharding
from paddle_moe_ops._weights.submodules import (
    EXPERT_SCALES,
    Experts,
    Gain,
    Linear,
    Router,
    Submodule,
    ZeroRouter,
)
from paddle_moe_ops.checkpoint import MoEConfig
from paddle_moe_ops.checkpoint.config import LATENT_MODULES
from paddle_moe_ops.checkpoint.moe_config import stacks_shared_experts


class BlockSubmodules(NamedTuple):
    """None stands for a submodule that the block lacks.

    Shared experts join the stack of the routed ones where they can, and then cost no launch.
    Otherwise `shared_experts` is one MLP as wide as all of them.
    """

    router: Router
    shared_gate: Router | None
    latent_in: Linear | None
    latent_out: Linear | None
    shared_experts: Experts | None
    experts: Experts
    input_norm: Gain | None

    def named(self) -> dict[str, Submodule]:
        """Those that it has, in the order of the state dict."""
        return {name: value for name, value in self._asdict().items() if value is not None}

    def is_one_operator(self) -> bool:
        """Whether `moe_block` has a place for each of them."""
        return self.experts.quantized and self.latent_in is None

    def adds_shared_in_finalize(self) -> bool:
        """Whether the shared experts are floats, whose result `fused_moe` can add to its own."""
        shared = self.shared_experts
        if shared is None or self.latent_in is not None:
            return False
        return self.experts.quantized and not shared.quantized


def submodules_of(c: MoEConfig, sharding: Sharding, precision: str) -> BlockSubmodules:
    """With the sizes of this rank's share."""

    def storage(module: str) -> tuple[bool, str]:
        quantized = module not in c.unquantized
        return quantized, precision if quantized else "w4a16"

    def mlps(module: str, count: int, hidden: int, width: int) -> Experts:
        sizes = count, hidden, width
        stack = Experts(f"{module}.", *sizes, *storage(module), c.activation, c.limit, c.gated)
        return stack._replace(row_scales=c.row_scales)

    def linear(module: str, inputs: int, outputs: int) -> Linear:
        return Linear(f"{module}.", inputs, outputs, *storage(module), row_scales=c.row_scales)

    hidden, routed, count = c.hidden_size, len(sharding.experts), c.num_shared_experts
    shared_width = len(sharding.shared_channels(count))
    shared = mlps("shared_experts", 1, hidden, shared_width) if count else None
    experts = mlps("experts", routed, c.latent_size or hidden, len(sharding.channels))
    experts = experts._replace(biases=c.expert_biases)
    if shared and stacks_shared_experts(c):
        shared, experts = None, experts._replace(size=routed + count, num_shared=count)

    latent_in = latent_out = None
    if c.latent_size:
        first, second = LATENT_MODULES
        latent_in = linear(first, hidden, c.latent_size)
        latent_out = linear(second, c.latent_size, hidden)

    vectors = {"bias": c.router_bias, "e_score_correction_bias": c.correction_bias}
    vectors[EXPERT_SCALES] = c.expert_scales
    table = (c.hash_vocab_size, c.top_k) if c.hash_vocab_size else None
    router = Router("gate.", c.num_experts, hidden, tuple(filter(vectors.get, vectors)), table)
    gate = Router("shared_expert_gate.", 1, hidden) if c.shared_gate else None
    if shared and shared.quantized and not gate:
        gate = ZeroRouter("shared_expert_gate.", 1, hidden)
    norm = None if c.input_norm_eps is None else Gain("input_norm.", 1, hidden)
    return BlockSubmodules(router, gate, latent_in, latent_out, shared, experts, norm)
