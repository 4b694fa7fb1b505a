"""The model of examples/granite, on tiny random weights.

The expected values come from transformers 5.23.0's GraniteMoeForCausalLM in float32, loaded from
the folder that `write_checkpoint` makes. For the quantized ones, each expert's fused gate and up,
and its down, first went through the quantizer and decoder of ModelOpt 0.49.0.
"""

import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from files import WEIGHTS, write_tensors

from paddle_moe_ops.checkpoint import CheckpointError, quantize_checkpoint

MODEL = Path(__file__).parents[2] / "examples/granite/model.py"
pytestmark = pytest.mark.skipif(not MODEL.is_file(), reason="examples/ is not beside the tests")

# No multiplier is 1, and query heads share key heads.
CONFIG = {
    "model_type": "granitemoe",
    "vocab_size": 50,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 64,
    "rope_theta": 100.0,
    "rms_norm_eps": 1e-6,
    "attention_multiplier": 0.125,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.7,
    "logits_scaling": 2.0,
    "tie_word_embeddings": True,
    "eos_token_id": 0,
}
LAYER_SHAPES = {
    "input_layernorm": (64,),
    "self_attn.q_proj": (64, 64),
    "self_attn.k_proj": (32, 64),
    "self_attn.v_proj": (32, 64),
    "self_attn.o_proj": (64, 64),
    "post_attention_layernorm": (64,),
    "block_sparse_moe.router.layer": (5, 64),
    "block_sparse_moe.input_linear": (5, 96, 64),
    "block_sparse_moe.output_linear": (5, 64, 48),
}
IDS = [7 * i * i % 47 + 1 for i in range(24)]
# The perplexity of IDS, and the greedy continuation of its first five.
EXPECTED = {
    "PlainMoE": (55.90365, [31, 41]),  # then the end of text
    "QuantizedMoE": (53.94272, [31, 41, 38, 10, 13, 22, 13, 38, 13, 33, 13, 12]),
}


def write_checkpoint(folder, **changes):
    shapes = {"embed_tokens": (50, 64), "norm": (64,)}
    shapes |= {f"layers.{i}.{name}": s for i in range(2) for name, s in LAYER_SHAPES.items()}
    random = np.random.RandomState(0)  # whose stream, unlike Generator's, never changes
    tensors = {
        f"model.{name}.weight": random.normal(0, 1 if len(shape) == 1 else 0.2, shape)
        for name, shape in shapes.items()
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    write_tensors(folder / WEIGHTS, {n: t.astype(ml_dtypes.bfloat16) for n, t in tensors.items()})
    return str(folder)


@pytest.fixture
def example(cpu):
    return SimpleNamespace(**runpy.run_path(str(MODEL)))


@pytest.mark.parametrize("moe", EXPECTED)
def test_matches_transformers(example, tmp_path, moe):
    folder = write_checkpoint(tmp_path / "bf16")
    if moe == "QuantizedMoE":
        source, folder = folder, str(tmp_path / "nvfp4")
        quantize_checkpoint(source, folder)
    model = example.Granite(folder, getattr(example, moe))
    perplexity, continuation = EXPECTED[moe]
    assert model.perplexity(IDS) == pytest.approx(perplexity, rel=1e-4)
    assert list(model.generate(IDS[:5], max_new_tokens=12)) == continuation


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"tie_word_embeddings": False}, "tie_word_embeddings"),
        ({"rope_parameters": {"rope_type": "yarn", "rope_theta": 100.0}}, "yarn"),
    ],
)
def test_refuses_other_variants(example, tmp_path, change, named):
    with pytest.raises(CheckpointError, match=named):
        example.Granite(write_checkpoint(tmp_path / "bf16", **change), example.PlainMoE)
