"""Methods that take the place of PaddleFormers' own, on single layers."""

from functools import cache
from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import Layer

from paddle_moe_ops import functional as F


def override(layer: Layer, methods: type) -> None:
    """Give `layer` the methods of that class. It stays an instance of its own.

    A bound method as an attribute would make a reference cycle, and so keep a dropped model's
    memory until the next garbage collection.
    """
    base: type = type(layer)
    layer.__class__ = _subclass(base, methods)


@cache
def _subclass(base: type, methods: type) -> type:
    return type(base.__name__, (methods, base), {"__module__": methods.__module__})


class ErnieBlock:
    """ERNIE's own forward is made for training on GPUs, and calls its experts one by one."""

    def forward(self: Any, input: Tensor) -> tuple[Tensor, Tensor, None, Tensor]:
        """The output, the routing weights, no router loss, and the router's logits."""
        x = input.reshape([-1, input.shape[-1]])
        logits = paddle.matmul(x.astype("float32"), self.gate.weight.astype("float32"))
        bias = None
        if self.use_correction_bias:
            bias = self.moe_statics.e_score_correction_bias[0].astype("float32")
        ids, weights = F.moe_route(
            logits,
            self.k,
            scoring=self.config.scoring_func,
            correction_bias=bias,
            renormalize=self.gate.norm_gate_logits,
        )
        out = self.experts(x, ids, weights)
        if self.shared_experts is not None:
            out = out + self.shared_experts(x)
        return out.reshape(input.shape), weights, None, logits


class ErnieModel:
    """`generate` does not know ERNIE's output class, and would drop the KV cache at each token."""

    def update_model_kwargs_for_generation(
        self, outputs: Any, model_kwargs: dict[str, Any], **options: Any
    ) -> Any:
        parent: Any = super()
        as_tuple = outputs.logits, outputs.past_key_values
        return parent.update_model_kwargs_for_generation(as_tuple, model_kwargs, **options)


class LatentAttention:
    """DeepSeek's own forward cannot decode: it appends to the KV cache along the heads, and drops
    the sequence axis of the rotation if there is one token.
    """

    def forward(
        self: Any,
        hidden_states: Tensor,
        position_embeddings: Tensor,
        attention_mask: Tensor | None = None,
        past_key_values: Any = None,
        output_attentions: bool = False,
        attn_mask_startend_row_indices: Tensor | None = None,
        **unused: Any,
    ) -> tuple[Any, ...]:
        def heads(x: Tensor, count: int = self.num_heads) -> Tensor:
            """`[B, S, count * D]` to `[B, count, S, D]`."""
            return x.reshape([0, 0, count, -1]).transpose([0, 2, 1, 3])

        def rotated(x: Tensor) -> Tensor:
            cos, sin = (position_embeddings[i].unsqueeze(1).chunk(2, -1)[0] for i in range(2))
            is_interleaved = self.config.get("rope_interleave", True)
            a, b = (x[..., 0::2], x[..., 1::2]) if is_interleaved else x.chunk(2, -1)
            return paddle.concat([a * cos - b * sin, b * cos + a * sin], -1)

        if self.q_lora_rank is None:
            q = self.q_proj(hidden_states)
        else:
            q = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(hidden_states)))
        plain = self.qk_nope_head_dim
        q_plain, q_rope = paddle.split(heads(q), [plain, -1], -1)
        both = self.kv_a_proj_with_mqa(hidden_states)
        latent, k_rope = paddle.split(both, [self.kv_lora_rank, -1], -1)
        kv = heads(self.kv_b_proj(self.kv_a_layernorm(latent)))
        k_plain, v = paddle.split(kv, [plain, -1], -1)
        q = paddle.concat([q_plain, rotated(q_rope)], -1)
        k = paddle.concat([k_plain, rotated(heads(k_rope, 1)).tile([1, self.num_heads, 1, 1])], -1)
        if past_key_values is not None:
            k, v = past_key_values.update(k, v, self.layer_idx)
        result = self.attn_func(
            q,
            self.config,
            k,
            v,
            attention_mask,
            output_attentions,
            attn_mask_startend_row_indices=attn_mask_startend_row_indices,
            softmax_scale=self.softmax_scale,
            training=self.training,
        )
        out, *weights = result if output_attentions else [result]
        return self.o_proj(out), *weights, past_key_values
