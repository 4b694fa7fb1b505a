"""The MoE block of a transformer layer."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from paddle_moe_ops import functional as F
from paddle_moe_ops.checkpoint import BFLOAT16_BITS, Checkpoint, MoEConfig
from paddle_moe_ops.checkpoint.families import Role
from paddle_moe_ops.checkpoint.load import require_runnable, stack_of
from paddle_moe_ops.checkpoint.reader import MoEReader
from paddle_moe_ops.distributed import TensorParallel
from paddle_moe_ops.functional._arguments import as_int
from paddle_moe_ops.functional.experts import require_activation
from paddle_moe_ops.nn import stacks
from paddle_moe_ops.nn.float_block import FloatBlock
from paddle_moe_ops.nn.float_weights import Stack, Weight
from paddle_moe_ops.nn.packed_layer import PackedLayer, State
from paddle_moe_ops.nn.stacks import PROJECTIONS

_ROUTER, _BIAS = "gate.weight", "gate.e_score_correction_bias"
_EXPERTS = "experts."


class _Weights(NamedTuple):
    router: Tensor
    bias: Tensor | None
    experts: F.PackedExperts


class NVFP4MoE(PackedLayer[_Weights]):
    """A router, routed experts and shared experts, for inference. `[..., H]` to `[..., H]`.

    A new layer's weights are zero: use `from_pretrained`, `from_float` or `set_state_dict`.

    Args:
        hidden_size: H, a multiple of 16.
        intermediate_size: of one expert, a multiple of 16.
        num_experts: routed ones.
        top_k: of those, how many a token visits.
        num_shared_experts: how many more experts every token visits.
        correction_bias: whether the router has one.
        precision: "w4a16", which keeps 16-bit activations and is exact in the weights.
        tp_group: a `paddle.distributed` group that splits each expert's intermediate channels.
            Its ranks must call the block together, on the same tokens, and all get the result.
            The sizes above are the whole block's; the state dict is this rank's share.

    The other arguments are those of `pack_experts` and `moe_route`.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        *,
        num_shared_experts: int = 0,
        activation: str = "silu",
        scoring: str = "softmax",
        correction_bias: bool = False,
        n_group: int = 1,
        topk_group: int = 1,
        renormalize: bool = True,
        routed_scaling_factor: float = 1.0,
        precision: str = "w4a16",
        tp_group: Any = None,
    ) -> None:
        super().__init__()
        if precision != "w4a16":
            raise ValueError(f"precision must be 'w4a16', but is {precision!r}")
        stacks.require_sizes(hidden_size, intermediate_size)
        if not 0 < as_int("top_k", top_k) <= as_int("num_experts", num_experts):
            raise ValueError(f"top_k must be 1 to num_experts = {num_experts}, but is {top_k}")
        if as_int("num_shared_experts", num_shared_experts) < 0:
            raise ValueError(
                f"num_shared_experts must not be negative, but is {num_shared_experts}"
            )
        require_activation(activation)
        self.precision = precision
        self._parallel = None if tp_group is None else TensorParallel(tp_group, intermediate_size)
        self._share = self._parallel.share if self._parallel else range(intermediate_size)
        self.config = MoEConfig(
            hidden_size=hidden_size,
            intermediate_size=intermediate_size,
            num_experts=num_experts,
            top_k=top_k,
            num_shared_experts=num_shared_experts,
            activation=activation,
            scoring=scoring,
            correction_bias=correction_bias,
            n_group=n_group,
            topk_group=topk_group,
            renormalize=renormalize,
            routed_scaling_factor=routed_scaling_factor,
        )
        # The operator knows which routing options go together: ask it now, with no tokens.
        self._choose(
            paddle.to_tensor(np.zeros((0, num_experts), np.float32), place=paddle.CPUPlace()), None
        )

    @classmethod
    def from_pretrained(
        cls,
        folder_or_hub_id: str | os.PathLike[str] | Checkpoint,
        layer: int,
        *,
        precision: str = "w4a16",
        tp_group: Any = None,
        ep_group: Any = None,
    ) -> "NVFP4MoE":
        """Load the block of layer number `layer` to the current device.

        The checkpoint may be ModelOpt's or compressed-tensors' NVFP4, or have no quantized weight
        at all: then its experts are quantized here. To load many layers, pass one `Checkpoint`,
        whose index is then read once.

        Raises `CheckpointError`, a `ValueError`, for a file that is damaged or of another kind.
        """
        if ep_group is not None:
            raise ValueError("ep_group must be None: there is no expert parallelism")
        source = folder_or_hub_id
        reader = MoEReader(source if isinstance(source, Checkpoint) else Checkpoint(source), layer)
        require_runnable(reader)
        block = cls(**asdict(reader.config), precision=precision, tp_group=tp_group)
        block._load(reader.router(), reader.correction_bias(), reader)
        return block

    @classmethod
    def from_float(
        cls,
        router: Weight,
        gate_proj: Stack,
        up_proj: Stack,
        down_proj: Stack,
        top_k: int,
        *,
        shared_experts: Sequence[Weight] | None = None,
        correction_bias: Tensor | None = None,
        **options: Any,
    ) -> "NVFP4MoE":
        """Quantize float weights, each matrix with its own global scale, to the current device.

        A matrix is a `paddle.nn.Linear` without a bias, or its weight: `[in, out]`.

        Args:
            router: `[H, E]`. It is not quantized.
            gate_proj: a list of E matrices `[H, I]`, or one tensor `[E, H, I]`.
            up_proj: the same.
            down_proj: a list of E matrices `[I, H]`, or one tensor `[E, I, H]`.
            top_k: how many routed experts a token visits.
            shared_experts: gate, up and down of an MLP whose width is a multiple of 16.
            correction_bias: the router's, `[E]`.
            options: the constructor's other keywords.
        """
        weights = FloatBlock(router, gate_proj, up_proj, down_proj, shared_experts, correction_bias)
        block = cls(**weights.sizes, top_k=top_k, **options)
        block._load(weights.router, weights.bias, weights)
        return block

    @property
    def experts(self) -> F.PackedExperts:
        """For `fused_moe`, with routing of your own."""
        return self._weights().experts

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The ids and weights `[..., top_k]` of each token's routed experts."""
        router, bias, _ = self._weights()
        return self._choose(F.router_logits(x, router), bias)

    def _choose(self, logits: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        return F.moe_route(
            logits,
            self.config.top_k,
            scoring=self.config.scoring,
            correction_bias=bias,
            n_group=self.config.n_group,
            topk_group=self.config.topk_group,
            renormalize=self.config.renormalize,
            routed_scaling_factor=self.config.routed_scaling_factor,
        )

    def forward(self, x: Tensor) -> Tensor:
        router, bias, experts = self._weights()
        out = F.fused_moe(x, experts, *self._choose(F.router_logits(x, router), bias))
        return out if self._parallel is None else self._parallel.all_reduce(out)

    def extra_repr(self) -> str:
        c = self.config
        return (
            f"hidden_size={c.hidden_size}, intermediate_size={c.intermediate_size}, "
            f"num_experts={c.num_experts}, top_k={c.top_k}, "
            f"num_shared_experts={c.num_shared_experts}, precision={self.precision}"
        )

    def _load(
        self, router: NDArray[Any], bias: NDArray[Any] | None, source: MoEReader | FloatBlock
    ) -> None:
        self._packed = self._assemble(
            router,
            bias,
            lambda role: stack_of(role, source.routed(role), source.shared(role), self._share),
        )

    def _assemble(
        self,
        router: NDArray[Any],
        bias: NDArray[Any] | None,
        projection: Callable[[Role], Iterable[NDArray[Any]]],
    ) -> _Weights:
        # One at a time, so that the host holds a single stack.
        gate, up, down = (F.NVFP4Tensor(*map(self._upload, projection(p))) for p in PROJECTIONS)
        c = self.config
        experts = F.pack_experts(
            gate, up, down, activation=c.activation, num_shared=c.num_shared_experts
        )
        return _Weights(self._upload(router), None if bias is None else self._upload(bias), experts)

    def _blank_state(self) -> State:
        c = self.config
        state: State = {_ROUTER: np.zeros((c.num_experts, c.hidden_size), BFLOAT16_BITS)}
        if c.correction_bias:
            state[_BIAS] = np.zeros(c.num_experts, np.float32)
        count = c.num_experts + c.num_shared_experts
        blank = stacks.blank(count, c.hidden_size, len(self._share))
        return state | stacks.named(_EXPERTS, blank)

    def _pack(self, state: State) -> _Weights:
        if (dtype := state[_ROUTER].dtype) not in (BFLOAT16_BITS, np.float16, np.float32):
            raise TypeError(f"{_ROUTER} must be bfloat16, float16 or float32, but is {dtype}")
        for name, blank in self._blank_state().items():
            if name != _ROUTER:
                stacks.require_like(name, state[name], blank)
        return self._assemble(
            state[_ROUTER],
            state.get(_BIAS),
            lambda role: [state[key] for key in stacks.keys(_EXPERTS + PROJECTIONS[role])],
        )

    def _unpack(self, weights: _Weights) -> State:
        state = {_ROUTER: weights.router.numpy()}
        if weights.bias is not None:
            state[_BIAS] = weights.bias.numpy()
        return state | stacks.named(_EXPERTS, stacks.unpacked(weights.experts))

    def _map(self, weights: _Weights, change: Callable[[Tensor], Tensor]) -> _Weights:
        router, bias, experts = weights
        return _Weights(
            change(router), None if bias is None else change(bias), experts._map(change)
        )
