"""The MoE block of a transformer layer."""

import os
from collections.abc import Collection, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_moe_ops import functional as F
from paddle_moe_ops._format import require_method
from paddle_moe_ops._weights.block import submodules_of
from paddle_moe_ops._weights.block_loader import BlockLoader
from paddle_moe_ops._weights.entries import WEIGHT
from paddle_moe_ops._weights.float_block import FloatBlock
from paddle_moe_ops._weights.float_weights import Stack, Weight
from paddle_moe_ops._weights.sharding import Sharding
from paddle_moe_ops._weights.store import Weights
from paddle_moe_ops._weights.submodules import require_widths
from paddle_moe_ops.checkpoint import Checkpoint, MoEConfig
from paddle_moe_ops.checkpoint.checkpoint import as_checkpoint
from paddle_moe_ops.checkpoint.config import LATENT_MODULES
from paddle_moe_ops.checkpoint.moe_config import is_composed, require_compatible, require_runnable
from paddle_moe_ops.checkpoint.reader import MoEReader
from paddle_moe_ops.distributed import ExpertParallel
from paddle_moe_ops.distributed.expert_parallel import as_transport
from paddle_moe_ops.distributed.tensor_parallel import TensorParallel
from paddle_moe_ops.functional._arguments import as_float, as_int, as_precision, dtype_name
from paddle_moe_ops.functional.block import can_run_block, moe_block
from paddle_moe_ops.functional.elementwise import add
from paddle_moe_ops.functional.experts import require_activation
from paddle_moe_ops.functional.route import TopK
from paddle_moe_ops.functional.unquantized import FloatExperts
from paddle_moe_ops.nn._composed import composed_route, image_mask, only, rms_norm
from paddle_moe_ops.nn.packed_layer import PackedLayer


class NVFP4MoE(PackedLayer):
    """A router, routed experts and shared experts, for inference. `[..., H]` to `[..., H]`.

    A new layer's weights are zero: use `from_pretrained`, `from_float` or `set_state_dict`.

    Args:
        hidden_size: H, a multiple of 16.
        intermediate_size: of one expert, a multiple of 16.
        num_experts: routed ones.
        top_k: of those, how many a token visits.
        num_shared_experts: how many more experts every token visits.
        shared_gate: whether their output is multiplied by `sigmoid(x . shared_expert_gate)`.
        gated: whether the experts have a gate projection.
        expert_biases: whether the routed experts' projections have biases.
        latent_size: the routed experts' input and output size, if that is not H. Two projections
            then lead there and back, and the router and the shared experts still see H.
        router_bias: whether the router adds one to its logits.
        correction_bias: whether it adds one to the scores, for the choice alone.
        groups_by_best: rank a group of experts by its best score, not the sum of its best two.
        input_norm_eps: if given, the block takes the RMS norm of its input. The experts see that
            times a gain, and the router sees it as it is.
        expert_scales: whether each expert has a factor for its routing weight.
        num_image_experts: routed experts for image tokens, with a router of their own. They are
            the sublayer `image`, and are `image_intermediate_size` wide.
        hash_vocab_size: if given, a table of this many rows names each token id's experts, and the
            router only weighs them.
        unquantized: the modules whose weights are floats, of "experts", "shared_experts",
            "image_experts", "fc1_latent_proj" and "fc2_latent_proj".
        row_scales: whether the NVFP4 matrices have a global scale for each row, as MXFP4 needs.
        precision: "w4a16", which keeps 16-bit activations and is exact in the weights; "w4a8",
            which rounds each NVFP4 matrix and its input to FP8; or "w4a4", which rounds that input
            to NVFP4, with the state's input scales.
        batch_invariant: make a token's bits depend on that token alone, from the router to the sum
            over the ranks. On a GPU that costs some speed.
        tp_group: a `paddle.distributed` group that splits each expert's intermediate channels.
            Its ranks must call the block together, on the same tokens, and all get the result.
            The sizes above are the whole block's; the state dict is this rank's share.
        ep_group: or one that splits the routed experts. Its ranks must call the block together,
            each on its own tokens, if any. Each holds the shared experts.
        ep_transport: how tokens travel among them, as for `ExpertParallel`.

    The other arguments are those of `pack_experts`, `moe_route` and `fused_moe`.
    """

    config: MoEConfig
    precision: str
    batch_invariant: bool
    _REBUILT = (*PackedLayer._REBUILT, "config", "_block", "_sharding")

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        *,
        num_shared_experts: int = 0,
        shared_gate: bool = False,
        activation: str = "silu",
        limit: float | None = None,
        gated: bool = True,
        expert_biases: bool = False,
        latent_size: int | None = None,
        scoring: str = "softmax",
        router_bias: bool = False,
        correction_bias: bool = False,
        n_group: int = 1,
        topk_group: int = 1,
        renormalize: bool = True,
        routed_scaling_factor: float = 1.0,
        weigh_inputs: bool = False,
        groups_by_best: bool = False,
        input_norm_eps: float | None = None,
        expert_scales: bool = False,
        num_image_experts: int = 0,
        image_intermediate_size: int | None = None,
        hash_vocab_size: int | None = None,
        unquantized: Collection[str] = (),
        row_scales: bool = False,
        precision: str = "w4a16",
        batch_invariant: bool = False,
        tp_group: Any = None,
        ep_group: Any = None,
        ep_transport: str = "collectives",
    ) -> None:
        if tp_group is not None and ep_group is not None:
            raise ValueError("a block takes tp_group or ep_group, but both were given")
        if as_transport("ep_transport", ep_transport) != "collectives" and ep_group is None:
            raise ValueError(f"ep_transport {ep_transport!r} needs an ep_group")
        if isinstance(unquantized, str):
            raise TypeError(f"unquantized must be a tuple of names, but is {unquantized!r}")
        if not isinstance(correction_bias, bool | np.bool_ | int):
            raise TypeError(
                "correction_bias says whether there is one, so it must be a bool, "
                f"but is {type(correction_bias).__name__}"
            )
        config = MoEConfig(
            hidden_size=hidden_size,
            intermediate_size=intermediate_size,
            num_experts=num_experts,
            top_k=top_k,
            num_shared_experts=num_shared_experts,
            shared_gate=shared_gate,
            activation=activation,
            limit=require_activation(activation, limit),
            gated=gated,
            expert_biases=expert_biases,
            latent_size=latent_size,
            scoring=scoring,
            router_bias=router_bias,
            correction_bias=correction_bias,
            n_group=n_group,
            topk_group=topk_group,
            renormalize=renormalize,
            routed_scaling_factor=routed_scaling_factor,
            weigh_inputs=weigh_inputs,
            groups_by_best=bool(groups_by_best),
            input_norm_eps=input_norm_eps,
            expert_scales=bool(expert_scales),
            num_image_experts=num_image_experts,
            image_intermediate_size=image_intermediate_size,
            hash_vocab_size=hash_vocab_size,
            unquantized=tuple(unquantized),
            row_scales=bool(row_scales),
        )
        _require_consistent(config)
        alike = {"num_experts": int(num_experts), "top_k": int(top_k), "precision": precision}
        tp = None if tp_group is None else TensorParallel(tp_group, intermediate_size, **alike)
        ep = (
            None
            if ep_group is None
            else ExpertParallel(ep_group, num_experts, transport=ep_transport)
        )
        sharding = Sharding(
            experts=ep.share if ep else range(num_experts),
            channels=tp.share if tp else range(intermediate_size),
        )
        block = submodules_of(config, sharding, as_precision(precision))
        is_whole = sharding == (range(num_experts), range(intermediate_size))
        super().__init__(block.named(), None if is_whole else sharding)
        self.config, self.precision = config, precision
        self.batch_invariant = bool(batch_invariant)
        self._block, self._sharding, self._tp, self._ep = block, sharding, tp, ep
        # Routing no tokens has the operator check the routing options now, not at the first call.
        logits = paddle.to_tensor(np.zeros((0, num_experts), np.float32), place=paddle.CPUPlace())
        F.moe_route(logits, **self._top_k()._asdict())
        if num_image_experts:
            options = self._settings() | asdict(config.of_images())
            self.image = NVFP4MoE(
                **options, tp_group=tp_group, ep_group=ep_group, ep_transport=ep_transport
            )

    @classmethod
    def from_pretrained(
        cls,
        folder_or_hub_id: str | os.PathLike[str] | Checkpoint,
        layer: int,
        *,
        revision: str | None = None,
        precision: str = "w4a16",
        batch_invariant: bool = False,
        tp_group: Any = None,
        ep_group: Any = None,
        ep_transport: str = "collectives",
        method: str = "nearest",
    ) -> "NVFP4MoE":
        """Load the block of layer number `layer` to the current device.

        The checkpoint may be NVFP4, or MXFP4, which is converted, or else 16-bit or block FP8:
        then its experts are quantized here, by `nvfp4_quantize`'s `method`. What a 4-bit checkpoint
        left as floats runs as it is stored.

        To load many layers, pass one `Checkpoint`, whose index is then read once.
        `revision` is a hub id's branch, tag or commit. Draft layers follow the model's last.

        Raises `CheckpointError`, a `ValueError`, for a file that is damaged or of another kind.
        """
        require_method(method)
        reader = MoEReader(as_checkpoint(folder_or_hub_id, revision), layer)
        require_runnable(config := reader.stored_config())
        groups = {"tp_group": tp_group, "ep_group": ep_group, "ep_transport": ep_transport}
        block = cls(
            **asdict(config), precision=precision, batch_invariant=batch_invariant, **groups
        )
        block._load(reader, method)
        if reader.images:
            block.image._load(reader.images, method)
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
        shared_gate: "Weight | None" = None,
        correction_bias: Tensor | None = None,
        input_scales: Sequence[float] | None = None,
        method: str = "nearest",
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
            shared_gate: `[H, 1]`. It is not quantized.
            correction_bias: the router's, `[E]`.
            input_scales: for "w4a4", that of gate and up, and that of down. Each is the largest
                magnitude that the input reaches, over 2688.
            method: as for `nvfp4_quantize`.
            options: the constructor's keywords, except those that follow from the weights.
        """
        precision = as_precision(options.get("precision", "w4a16"))
        if (precision == "w4a4") != (input_scales is not None):
            raise ValueError("input_scales must be given for precision 'w4a4', and for no other")
        extras = shared_experts, correction_bias, shared_gate, input_scales
        weights = FloatBlock(router, gate_proj, up_proj, down_proj, *extras)
        if settled := sorted(options.keys() & weights.sizes.keys()):
            raise TypeError(f"from_float takes no {settled[0]}: the weights settle it")
        block = cls(**weights.sizes, top_k=top_k, **options)
        block._load(weights, method)
        return block

    def _settings(self) -> dict[str, Any]:
        options = {"precision": self.precision, "batch_invariant": self.batch_invariant}
        return asdict(self.config) | options

    def _rebuild(self, settings: dict[str, Any], attributes: dict[str, Any]) -> None:
        tp, ep = attributes["_tp"], attributes["_ep"]
        NVFP4MoE.__init__(self, **settings, tp_group=tp and tp.group, ep_group=ep and ep.group)

    @property
    def experts(self) -> F.PackedExperts | FloatExperts:
        """The stack of experts: for `update_`, and unless it is unquantized, for `fused_moe`."""
        experts: F.PackedExperts | FloatExperts = self._store.weights()["experts"]
        return experts

    def route(self, x: Tensor, token_ids: "Tensor | None" = None) -> tuple[Tensor, Tensor]:
        """The ids and weights `[..., top_k]` of each token's routed experts."""
        weights = self._store.weights()["router"]
        if self.config.hash_vocab_size:
            if token_ids is None:
                raise TypeError("a hash layer chooses its experts by token_ids, but got none")
            top = self._top_k()
            return self._block.router.run_hashed(weights, x, token_ids, top, self.batch_invariant)
        arguments = weights, x, self._top_k(), self.batch_invariant
        if is_composed(self.config):
            return composed_route(self.config, self._block.router, *arguments)
        return self._block.router.run(*arguments)

    def forward(
        self,
        x: Tensor,
        decode_capacity: int | None = None,
        token_type_ids: "Tensor | None" = None,
        token_ids: "Tensor | None" = None,
    ) -> Tensor:
        """With `ep_group`, a capacity chooses `ExpertParallel.decode` over `prefill`.

        With image experts, `token_type_ids` `[...]` is 0 for text. Without it, all tokens are text.
        A hash layer needs `token_ids` `[...]`. Others ignore them, so all layers are called alike.
        """
        if token_type_ids is not None:
            return self._run_text_and_images(x, decode_capacity, token_type_ids)
        if self.config.hash_vocab_size:
            return self._run_routed(x, *self.route(x, token_ids), decode_capacity)
        if can_run_block(x) and self._is_one_operator():
            return self._all_reduce(self._run_block(self._store.weights(), x))
        return self._run_routed(x, *self.route(x), decode_capacity)

    def _run_text_and_images(self, x: Tensor, capacity: int | None, types: Tensor) -> Tensor:
        if not self.config.num_image_experts:
            raise ValueError("token_type_ids is for a block with image experts, and this has none")
        is_image, outputs = image_mask(x, types), []
        for block, chosen in ((self, paddle.logical_not(is_image)), (self.image, is_image)):
            ids, scores = block.route(x)
            outputs.append(block._run_routed(x, only(chosen, ids), scores, capacity))
        return add(*outputs)

    def _run_routed(
        self, x: Tensor, ids: Tensor, scores: Tensor, decode_capacity: int | None
    ) -> Tensor:
        """All that follows the router."""
        block, weights = self._block, self._store.weights()
        if (eps := self.config.input_norm_eps) is not None:
            x = rms_norm(x, weights["input_norm"][WEIGHT], eps, self.batch_invariant)
        if self._ep is None and block.adds_shared_in_finalize():
            shared = self._shared_for_finalize(weights, x)
            return self._all_reduce(self._run_experts(weights, x, ids, scores, None, **shared))
        if block.latent_in is None or block.latent_out is None:
            out = self._run_experts(weights, x, ids, scores, decode_capacity)
            if block.shared_experts is not None:
                out = add(out, self._run_shared(weights, x))
            return self._all_reduce(out)
        # The all-reduce precedes `latent_out`: that may round its input, and so is not linear.
        latent = block.latent_in.run(weights["latent_in"], x, self.batch_invariant)
        latent = self._all_reduce(self._run_experts(weights, latent, ids, scores, decode_capacity))
        out = block.latent_out.run(weights["latent_out"], latent, self.batch_invariant)
        if block.shared_experts is not None:
            out = add(out, self._all_reduce(self._run_shared(weights, x)))
        return out

    def extra_repr(self) -> str:
        c = self.config
        unusual = {
            "latent_size": c.latent_size,
            "input_norm_eps": c.input_norm_eps,
            "hash_vocab_size": c.hash_vocab_size,
            "unquantized": c.unquantized,
            "row_scales": c.row_scales,
            "batch_invariant": self.batch_invariant,
        }
        return (
            f"hidden_size={c.hidden_size}, intermediate_size={c.intermediate_size}, "
            f"num_experts={c.num_experts}, top_k={c.top_k}, "
            f"num_shared_experts={c.num_shared_experts}, precision={self.precision}"
        ) + "".join(f", {name}={value}" for name, value in unusual.items() if value)

    def _load(self, source: MoEReader | FloatBlock, method: str) -> None:
        BlockLoader(self._block, self._sharding, source, method).fill(self._store)

    def _top_k(self) -> TopK:
        c = self.config
        return TopK.of(
            c.top_k, c.scoring, c.n_group, c.topk_group, c.renormalize, c.routed_scaling_factor
        )

    def _is_one_operator(self) -> bool:
        # That operator routes by itself, so it would pass over a `route` of the user's.
        if type(self).route is not _OWN_ROUTE or "route" in self.__dict__:
            return False
        # On a GPU it sums the gate in another order than a traced or strided call would.
        if self.batch_invariant and self.config.shared_gate:
            return False
        is_native = self._ep is None and not is_composed(self.config)
        return is_native and self._block.is_one_operator()

    def _run_block(self, weights: Weights, x: Tensor) -> Tensor:
        block = self._block
        return moe_block(
            x,
            block.router.operands(weights["router"]),
            self._top_k(),
            weights["experts"],
            precision=block.experts.precision,
            shared_gate=None if block.shared_gate is None else weights["shared_gate"][WEIGHT],
            float_shared=None if block.shared_experts is None else weights["shared_experts"],
            weigh_inputs=self.config.weigh_inputs,
            batch_invariant=self.batch_invariant,
        )

    def _run_experts(
        self,
        weights: Weights,
        x: Tensor,
        ids: Tensor,
        scores: Tensor,
        capacity: int | None,
        **options: Any,
    ) -> Tensor:
        """The routed experts, and the shared ones that are in their stack."""
        experts = self._block.experts
        options["weigh_inputs"] = self.config.weigh_inputs
        options["batch_invariant"] = self.batch_invariant
        if experts.num_shared and self.config.shared_gate:
            options["shared_weights"] = self._route_shared(weights, x)[1]
        if self._ep is None:
            return experts.run(weights["experts"], x, ids, scores, **options)
        options["precision"] = experts.precision
        arguments = x, weights["experts"], ids, scores
        if capacity is None:
            return self._ep.prefill(*arguments, **options)
        return self._ep.decode(*arguments, capacity=capacity, **options)

    def _run_shared(self, weights: Weights, x: Tensor) -> Tensor:
        """The shared experts, where they are not in the stack of the routed ones."""
        shared = self._block.shared_experts
        assert shared is not None
        ids = scores = None
        if self._block.shared_gate is not None:
            ids, scores = self._route_shared(weights, x)
        ids = ids if shared.quantized else None
        stack = weights["shared_experts"]
        return shared.run(stack, x, ids, scores, batch_invariant=self.batch_invariant)

    def _shared_for_finalize(self, weights: Weights, x: Tensor) -> dict[str, Tensor]:
        """The same, as arguments of `fused_moe`, which applies their gate at no cost."""
        shared = self._block.shared_experts
        assert shared is not None
        # float16 might overflow before the gate has scaled it down.
        if not self.config.shared_gate or dtype_name(x.dtype).lower() == "float16":
            return {"shared_output": self._run_shared(weights, x)}
        gate, stack = self._route_shared(weights, x)[1], weights["shared_experts"]
        output = shared.run(stack, x, None, None, batch_invariant=self.batch_invariant)
        return {"shared_weights": gate, "shared_output": output}

    def _route_shared(self, weights: Weights, x: Tensor) -> tuple[Tensor, Tensor]:
        """Routes each token to the shared MLP, as expert 0: ids and weights, `[..., 1]` each."""
        gate = self._block.shared_gate
        assert gate is not None
        # A model without a shared gate wants a weight of 1, which is the softmax of one logit.
        scoring = "sigmoid" if self.config.shared_gate else "softmax"
        return gate.run(weights["shared_gate"], x, TopK(1, scoring), self.batch_invariant)

    def _all_reduce(self, partial: Tensor) -> Tensor:
        return partial if self._tp is None else self._tp.all_reduce(partial, self.batch_invariant)


_OWN_ROUTE = NVFP4MoE.route  # kept apart, since the class itself may be patched


def _require_consistent(c: MoEConfig) -> None:
    require_widths(hidden_size=c.hidden_size, intermediate_size=c.intermediate_size)
    if c.latent_size is not None:
        require_widths(latent_size=c.latent_size)
    if not 0 < as_int("top_k", c.top_k) <= as_int("num_experts", c.num_experts):
        raise ValueError(f"top_k must be 1 to num_experts = {c.num_experts}, but is {c.top_k}")
    if as_int("num_shared_experts", c.num_shared_experts) < 0:
        raise ValueError(f"num_shared_experts must not be negative, but is {c.num_shared_experts}")
    if c.input_norm_eps is not None:
        as_float("input_norm_eps", c.input_norm_eps)
    if c.hash_vocab_size is not None:
        as_int("hash_vocab_size", c.hash_vocab_size)
    require_compatible(c)
    modules = ["experts"] + ["shared_experts"] * bool(c.num_shared_experts)
    modules += ["image_experts"] * bool(c.num_image_experts)
    modules += LATENT_MODULES if c.latent_size else ()
    if unknown := [name for name in c.unquantized if name not in modules]:
        raise ValueError(f"unquantized may name {', '.join(modules)}, but names {unknown[0]!r}")
