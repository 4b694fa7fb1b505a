"""Granite-MoE in Paddle: one sequence at a time, in float32, with a choice of MoE block."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.nn.functional import cross_entropy, silu, softmax

from paddle_moe_ops.checkpoint import Checkpoint, CheckpointError
from paddle_moe_ops.functional import fused_partial_rope_
from paddle_moe_ops.nn import NVFP4MoE

# The one variant of the architecture that is written here.
REQUIRED = {
    "model_type": "granitemoe",
    "hidden_act": "silu",
    "attention_bias": False,
    "rope_type": "default",
    "tie_word_embeddings": True,
}


class Weights:
    """A checkpoint's config, and its tensors as float32 on the current device."""

    def __init__(self, folder_or_hub_id: str) -> None:
        self.checkpoint = Checkpoint(folder_or_hub_id)
        config = self.checkpoint.config
        # transformers 5 and 4 nest the RoPE settings under different names.
        config = config | (config.get("rope_parameters") or config.get("rope_scaling") or {})
        for key, value in REQUIRED.items():
            if config.get(key, value) != value:
                raise CheckpointError(f"this example needs {key} = {value}, not {config[key]}")
        self.config = SimpleNamespace(**config)

    def read(self, module: str, *shape: int) -> Tensor:
        return paddle.to_tensor(self.checkpoint.shards.read_float32(f"{module}.weight", shape))


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """Weights stay `[out, in]`, as in the checkpoint."""
    return paddle.matmul(x, weight, transpose_y=True)


class QuantizedMoE(nn.Layer):
    """This package's block. On a GPU, its activations must be 16-bit."""

    def __init__(self, weights: Weights, layer: int, precision: str = "w4a16") -> None:
        super().__init__()
        self.block = NVFP4MoE.from_pretrained(weights.checkpoint, layer, precision=precision)
        self.activation_dtype = "float32" if paddle.get_device() == "cpu" else "bfloat16"

    def forward(self, x: Tensor) -> Tensor:
        return self.block(x.astype(self.activation_dtype)).astype(x.dtype)


class PlainMoE(nn.Layer):
    """The baseline: unquantized experts, run one after another with Paddle's own operators."""

    def __init__(self, weights: Weights, layer: int) -> None:
        super().__init__()
        c, name = weights.config, f"model.layers.{layer}.block_sparse_moe"
        experts, hidden, width = c.num_local_experts, c.hidden_size, c.intermediate_size
        self.top_k = c.num_experts_per_tok
        self.router = weights.read(f"{name}.router.layer", experts, hidden)
        self.gate_up = weights.read(f"{name}.input_linear", experts, 2 * width, hidden)
        self.down = weights.read(f"{name}.output_linear", experts, hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        logits, ids = linear(x, self.router).topk(self.top_k)
        shares = softmax(logits)
        out = paddle.zeros_like(x)
        for expert in ids.unique().tolist():
            chosen = ids == expert
            rows = chosen.nonzero()[:, 0]
            gate, up = linear(x[rows], self.gate_up[expert]).chunk(2, axis=-1)
            out[rows] += shares[chosen][:, None] * linear(silu(gate) * up, self.down[expert])
        return out


MoE = Callable[[Weights, int], nn.Layer]


def rope_table(config: SimpleNamespace) -> Tensor:
    """`[positions, head_dim]`: each row has its cosines, then its sines."""
    head_dim = config.hidden_size // config.num_attention_heads
    frequencies = config.rope_theta ** -(np.arange(0, head_dim, 2) / head_dim)
    angles = np.outer(np.arange(config.max_position_embeddings), frequencies)
    return paddle.to_tensor(np.hstack([np.cos(angles), np.sin(angles)], dtype=np.float32))


@dataclass
class KVCache:
    """One layer's keys and values so far, each `[kv_heads, tokens, head_dim]`."""

    keys: Tensor | None = None
    values: Tensor | None = None

    def __len__(self) -> int:
        return 0 if self.keys is None else self.keys.shape[1]

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if self.keys is not None:
            keys = paddle.concat([self.keys, keys], axis=1)
            values = paddle.concat([self.values, values], axis=1)
        self.keys, self.values = keys, values
        return keys, values


class Attention(nn.Layer):
    """Causal grouped-query attention."""

    def __init__(self, weights: Weights, name: str) -> None:
        super().__init__()
        c = weights.config
        self.heads, self.kv_heads = c.num_attention_heads, c.num_key_value_heads
        self.head_dim = c.hidden_size // self.heads
        self.scale = c.attention_multiplier
        kv_size = self.kv_heads * self.head_dim
        q = weights.read(f"{name}.q_proj", c.hidden_size, c.hidden_size)
        k = weights.read(f"{name}.k_proj", kv_size, c.hidden_size)
        v = weights.read(f"{name}.v_proj", kv_size, c.hidden_size)
        self.qkv_proj = paddle.concat([q, k, v])
        self.o_proj = weights.read(f"{name}.o_proj", c.hidden_size, c.hidden_size)

    def forward(self, x: Tensor, positions: Tensor, cos_sin: Tensor, cache: KVCache) -> Tensor:
        tokens, heads, kv_heads, head_dim = len(x), self.heads, self.kv_heads, self.head_dim
        qkv = linear(x, self.qkv_proj)
        # The heads of q and k lie side by side, so one call rotates both.
        fused_partial_rope_(qkv, positions, cos_sin, head_dim=head_dim, num_heads=heads + kv_heads)
        by_head = qkv.reshape([tokens, -1, head_dim]).transpose([1, 0, 2])
        q, k, v = by_head.split([heads, kv_heads, kv_heads])
        k, v = cache.extend(k, v)

        # The query heads that share a key head make one matrix, so the cache is never repeated.
        scores = linear(self.scale * q.reshape([kv_heads, -1, head_dim]), k)
        mask = paddle.full([tokens, len(cache)], -math.inf).triu(len(cache) - tokens + 1)
        out = softmax(scores + mask.tile([heads // kv_heads, 1])) @ v
        out = out.reshape([heads, tokens, head_dim]).transpose([1, 0, 2])
        return linear(out.flatten(1), self.o_proj)


class RMSNorm(nn.Layer):
    def __init__(self, weights: Weights, name: str) -> None:
        super().__init__()
        self.weight = weights.read(name, weights.config.hidden_size)
        self.epsilon = weights.config.rms_norm_eps

    def forward(self, x: Tensor) -> Tensor:
        return self.weight * x * (x.square().mean(axis=-1, keepdim=True) + self.epsilon).rsqrt()


class DecoderLayer(nn.Layer):
    def __init__(self, weights: Weights, layer: int, moe: MoE) -> None:
        super().__init__()
        name = f"model.layers.{layer}"
        self.attention_norm = RMSNorm(weights, f"{name}.input_layernorm")
        self.attention = Attention(weights, f"{name}.self_attn")
        self.moe_norm = RMSNorm(weights, f"{name}.post_attention_layernorm")
        self.moe = moe(weights, layer)
        self.scale = weights.config.residual_multiplier

    def forward(self, x: Tensor, positions: Tensor, cos_sin: Tensor, cache: KVCache) -> Tensor:
        x = x + self.scale * self.attention(self.attention_norm(x), positions, cos_sin, cache)
        return x + self.scale * self.moe(self.moe_norm(x))


class Granite(nn.Layer):
    """The language model. `moe` is `QuantizedMoE` or `PlainMoE`."""

    def __init__(self, folder_or_hub_id: str, moe: MoE) -> None:
        super().__init__()
        weights = Weights(folder_or_hub_id)
        self.config = c = weights.config
        self.embedding = weights.read("model.embed_tokens", c.vocab_size, c.hidden_size)
        self.cos_sin = rope_table(c)
        self.layers = nn.LayerList(
            [DecoderLayer(weights, layer, moe) for layer in range(c.num_hidden_layers)]
        )
        self.norm = RMSNorm(weights, "model.norm")

    def forward(self, ids: list[int], caches: list[KVCache]) -> Tensor:
        """The logits `[len(ids), vocabulary]` of tokens that follow those in `caches`."""
        start = len(caches[0])
        positions = paddle.arange(start, start + len(ids))
        x = self.config.embedding_multiplier * self.embedding[paddle.to_tensor(ids)]
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer(x, positions, self.cos_sin, cache)
        # The output head is tied to the embedding.
        return linear(self.norm(x), self.embedding) / self.config.logits_scaling

    def new_caches(self) -> list[KVCache]:
        return [KVCache() for _ in self.layers]

    def perplexity(self, ids: list[int]) -> float:
        """Of every token but the first, given all those before it."""
        logits = self(ids[:-1], self.new_caches())
        return math.exp(cross_entropy(logits, paddle.to_tensor(ids[1:])).item())

    def generate(self, ids: list[int], max_new_tokens: int) -> Iterator[int]:
        """Continue `ids` greedily, up to the end-of-text token."""
        caches = self.new_caches()
        for _ in range(max_new_tokens):
            token = self(ids, caches)[-1].argmax().item()
            if token == self.config.eos_token_id:
                return
            yield token
            ids = [token]
