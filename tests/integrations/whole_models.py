"""Makes whole models of the checkpoints in tests/data, which have only feed-forward tensors."""

import json
import shutil

import ml_dtypes
import numpy as np
from files import CHECKPOINTS, WEIGHTS, all_tensors, write_tensors
from reference import Weight, random_weight

BF16, FP8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
YARN = {"rope_type": "yarn", "factor": 40, "original_max_position_embeddings": 64}


def weight_of(tensors, module):
    """An NVFP4 module in either producer's spelling."""
    scales = tensors[f"{module}.weight_scale"].view(np.uint8)
    if f"{module}.weight_packed" in tensors:
        divisor = tensors[f"{module}.weight_global_scale"].reshape(())
        return Weight(tensors[f"{module}.weight_packed"], scales, np.asarray(1 / divisor))
    return Weight(tensors[f"{module}.weight"], scales, tensors[f"{module}.weight_scale_2"])


def matrix_of(tensors, module):
    """In float32, `[N, K]`. FP8 has one scale."""
    weight = tensors.get(f"{module}.weight")
    if weight is None or weight.dtype == np.uint8:
        return weight_of(tensors, module).decode()
    return weight.astype(np.float32) * tensors.get(f"{module}.weight_scale", 1)


def experts_of(tensors, block, count):
    """Gate, up and down, each stacked."""

    def stack(role):
        weights = [weight_of(tensors, f"{block}.experts.{e}.{role}_proj") for e in range(count)]
        return Weight(*map(np.stack, zip(*weights, strict=True)))

    return [stack(role) for role in ("gate", "up", "down")]


def put_matrix(tensors, module, shape, kind, rng):
    """Replace `module` by a random one: "bf16", "fp8", or NVFP4 as "modelopt" or "ct" spells it."""
    for name in [name for name in tensors if name.startswith(f"{module}.weight")]:
        del tensors[name]
    codes, scales, gain = weight = random_weight(rng, *shape)
    nvfp4 = {"weight_scale": scales.view(FP8)}
    one = np.ones((), np.float32)
    entries = {
        "bf16": {"weight": weight.decode().astype(BF16)},
        "fp8": {"weight": (weight.decode() * 100).astype(FP8), "weight_scale": np.float32(0.01)},
        "modelopt": nvfp4 | {"weight": codes, "weight_scale_2": gain, "input_scale": one},
        "ct": nvfp4 | {"weight_packed": codes, "weight_global_scale": 1 / gain[None]},
    }
    tensors.update({f"{module}.{key}": np.asarray(value) for key, value in entries[kind].items()})


def _attention(c):
    """The shapes of its matrices and of its norms."""
    hidden, heads = c["hidden_size"], c["num_attention_heads"]
    if "kv_lora_rank" in c:
        q_rank, kv_rank, rope = c["q_lora_rank"], c["kv_lora_rank"], c["qk_rope_head_dim"]
        return {
            "q_a_proj": (q_rank, hidden),
            "kv_a_proj_with_mqa": (kv_rank + rope, hidden),
            "q_b_proj": (heads * c["qk_head_dim"], q_rank),
            "kv_b_proj": (heads * (c["qk_nope_head_dim"] + c["v_head_dim"]), kv_rank),
            "o_proj": (hidden, heads * c["v_head_dim"]),
        }, {"q_a_layernorm": q_rank, "kv_a_layernorm": kv_rank}
    width = c["head_dim"] if c["model_type"] == "gpt_oss" else hidden // heads
    q, kv = (heads * width, hidden), (c["num_key_value_heads"] * width, hidden)
    matrices = {"q_proj": q, "k_proj": kv, "v_proj": kv, "o_proj": q[::-1]}
    return matrices, {"q_norm": width, "k_norm": width} if c["model_type"] == "qwen3_moe" else {}


def whole_model(name, folder, attention="bf16", **settings):
    """Write the model, with `settings` in its config.json, and return its tensors."""
    source, rng = CHECKPOINTS / name, np.random.default_rng(0)
    folder.mkdir(exist_ok=True)
    if (source / "hf_quant_config.json").exists():
        shutil.copy(source / "hf_quant_config.json", folder)
    c = json.loads((source / "config.json").read_text())
    c = c.pop("text_config", {}) | c
    if "kv_lora_rank" in c:  # as in every published DeepSeek. FastDeploy 2.5 has no other RoPE
        c["rope_parameters"] |= YARN
    c |= settings
    (folder / "config.json").write_text(json.dumps(c))

    tensors, hidden = all_tensors(source), c["hidden_size"]
    matrices, head_norms = _attention(c)
    norms = {"model.norm": hidden}
    for module in ["model.embed_tokens"] + ([] if c["tie_word_embeddings"] else ["lm_head"]):
        put_matrix(tensors, module, (c["vocab_size"], hidden), "bf16", rng)
    for layer in (f"model.layers.{number}" for number in range(c["num_hidden_layers"])):
        for module, shape in matrices.items():
            put_matrix(tensors, f"{layer}.self_attn.{module}", shape, attention, rng)
            if c.get("attention_bias") and module != "o_proj":
                tensors[f"{layer}.self_attn.{module}.bias"] = rng.normal(size=shape[0]).astype(BF16)
        if c["model_type"] == "gpt_oss":
            tensors[f"{layer}.self_attn.o_proj.bias"] = rng.normal(size=hidden).astype(BF16)
            tensors[f"{layer}.self_attn.sinks"] = np.ones(c["num_attention_heads"], BF16)
        norms |= {f"{layer}.self_attn.{norm}": size for norm, size in head_norms.items()}
        norms |= {f"{layer}.{place}_layernorm": hidden for place in ("input", "post_attention")}
    tensors |= {f"{norm}.weight": np.ones(size, BF16) for norm, size in norms.items()}
    write_tensors(folder / WEIGHTS, tensors)
    return tensors
