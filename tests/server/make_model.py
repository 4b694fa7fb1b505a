"""Writes a whole model three times: OUT/bf16, OUT/nvfp4 (the experts) and OUT/nvfp4-dense (all).

    python make_model.py {qwen3,glm4,ernie,deepseek} OUT  # tiny, with random weights
    python make_model.py gpt_oss OUT  # the same, and OUT/mxfp4
    python make_model.py granite OUT  # IBM's real weights, restated as an ERNIE-4.5

A tiny model's tokenizer is also saved by transformers 5, in a folder named after each class. It
uses PyTorch and transformers, and nothing of paddle_moe_ops.
"""

import json
import re
import shutil
import sys
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
TINY = dict(
    vocab_size=320, hidden_size=256, intermediate_size=256, moe_intermediate_size=96, head_dim=128,
    num_hidden_layers=3, num_attention_heads=4, num_key_value_heads=2, tie_word_embeddings=False,
    bos_token_id=None, pad_token_id=0, eos_token_id=2, rope_theta=1e6,
)  # fmt: skip
YARN = dict(
    rope_type="yarn", factor=40.0, original_max_position_embeddings=4096, mscale=1.0,
    mscale_all_dim=1.0,
)  # fmt: skip
FAMILIES = {
    "qwen3": ("qwen3_moe", dict(num_experts=16, num_experts_per_tok=4, norm_topk_prob=True)),
    "glm4": ("glm4_moe", dict(n_routed_experts=16, num_experts_per_tok=4, attention_bias=True)),
    "deepseek": ("deepseek_v3", dict(
        n_routed_experts=16, num_experts_per_tok=4, n_group=4, topk_group=2, rope_scaling=YARN,
        first_k_dense_replace=1, num_key_value_heads=4, head_dim=64, q_lora_rank=96,
        kv_lora_rank=128,
    )),
    "ernie": ("ernie4_5_moe", dict(moe_num_experts=16, moe_k=4)),
    # As in the real one, the width is no multiple of 128, and a rank's share cuts MXFP4's blocks.
    # The window is shorter than a prompt, and the limit low enough to clamp.
    "gpt_oss": ("gpt_oss", dict(
        num_local_experts=8, num_experts_per_tok=4, hidden_size=288, intermediate_size=96,
        head_dim=64, sliding_window=16, swiglu_limit=1.5, rope_theta=150000,
    )),
}  # fmt: skip
STACKS = r"\.experts\.\w+_proj$"  # gpt-oss's, which are [experts, in, out]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)


def write_tiny(family, folder):
    torch.manual_seed(0)
    kind, settings = FAMILIES[family]
    config = transformers.AutoConfig.for_model(kind, **TINY | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.state_dict().items():  # large enough for every layer to matter
        if "norm" in name or "bias" in name:
            weight.normal_(float("norm" in name), 0.1)
        elif "sinks" in name:
            weight.normal_(2, 1)
        elif family == "gpt_oss" and re.search(STACKS, name):
            weight.normal_(0, weight.shape[1] ** -0.5)
        else:
            weight.normal_(0, 1 if "embed" in name else weight.shape[-1] ** -0.5)
    model.bfloat16().save_pretrained(folder)

    bytewise = tokenizers.ByteLevelBPETokenizer()
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    bytewise.train_from_iterator([__doc__], TINY["vocab_size"], 1, False, special)
    bytewise.save(str(folder / "tokenizer.json"))
    bytewise.save_model(str(folder))
    settings = dict(pad_token=special[0], eos_token=special[2], chat_template=TEMPLATE)
    write_json(folder / "tokenizer_config.json", settings | {"tokenizer_class": "Qwen2Tokenizer"})
    for kind in ("Qwen2Tokenizer", "TokenizersBackend"):
        tokenizer = getattr(transformers, kind).from_pretrained(folder)
        tokenizer.add_special_tokens({"extra_special_tokens": [special[1]]})
        tokenizer.save_pretrained(folder.with_name(kind))


def write_granite(folder):
    """FastDeploy has no Granite. With its multipliers in the weights, it is an ERNIE-4.5."""
    from huggingface_hub import snapshot_download

    source = Path(snapshot_download("ibm-granite/granite-3.1-1b-a400m-instruct"))
    old, granite = json.loads((source / "config.json").read_text()), read_tensors(source)
    width, residual = old["hidden_size"] // old["num_attention_heads"], old["residual_multiplier"]
    new = {}
    for name, weight in granite.items():
        block = name.partition("block_sparse_moe")[0] + "mlp"
        if "embed_tokens" in name:
            new["lm_head.weight"] = weight / old["logits_scaling"]
            new[name] = weight * old["embedding_multiplier"]
        elif "q_proj" in name or "k_proj" in name:  # RoPE's pairs go from halves to neighbours
            gain = old["attention_multiplier"] * width**0.5 if "q_proj" in name else 1
            new[name] = (
                weight.unflatten(0, (-1, 2, width // 2)).transpose(1, 2).flatten(0, 2) * gain
            )
        elif "router" in name:
            new[f"{block}.gate.weight"] = weight
        elif "input_linear" in name:
            for e, matrix in enumerate(weight):
                for role, half in zip(("gate", "up"), matrix.chunk(2), strict=True):
                    new[f"{block}.experts.{e}.{role}_proj.weight"] = half.clone()
        elif "output_linear" in name:
            for e, matrix in enumerate(weight):
                new[f"{block}.experts.{e}.down_proj.weight"] = matrix * residual
        else:
            new[name] = weight * residual if "o_proj" in name else weight
    kept = {key: old[key] for key in [*TINY, "rms_norm_eps"] if key in old}
    transformers.Ernie4_5_MoeConfig(
        **kept | dict(tie_word_embeddings=False, moe_intermediate_size=old["intermediate_size"]),
        moe_num_experts=old["num_local_experts"], moe_k=old["num_experts_per_tok"],
        moe_num_shared_experts=0, moe_layer_start_index=0, dtype="bfloat16",
        architectures=["Ernie4_5_MoeForCausalLM"],
    ).save_pretrained(folder)  # fmt: skip
    save_file(new, folder / "model.safetensors", {"format": "pt"})
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        (folder / name).write_bytes((source / name).read_bytes())


def to_e2m1(values):
    """Two codes to a byte, along the last axis. A tie goes to the even code."""
    middles = (E2M1[1:] + E2M1[:-1]) / 2
    sizes = values.abs().contiguous()
    down, up = (torch.bucketize(sizes, middles, right=right) for right in (False, True))
    codes = (torch.where(down % 2 == 0, down, up) + 8 * (values < 0)).to(torch.uint8)
    return codes[..., ::2] + 16 * codes[..., 1::2]


def quantize(weight):
    blocks = weight.float().unflatten(-1, (-1, 16))
    gain = blocks.abs().max() / (6 * 448)
    scales = (blocks.abs().amax(-1) / (6 * gain)).clamp(2**-9, 448).to(torch.float8_e4m3fn)
    codes = to_e2m1((blocks / (scales.float() * gain)[..., None]).flatten(-2))
    return {"": codes, "_scale": scales, "_scale_2": gain}


def write_nvfp4(source, folder, pattern):
    """As ModelOpt does, with the settings in hf_quant_config.json."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*safetensors*"))
    tensors = read_tensors(source)
    for name in [name for name in tensors if re.search(pattern + r".*_proj\w*\.weight", name)]:
        tensors |= {name + suffix: part for suffix, part in quantize(tensors[name]).items()}
        tensors[name.removesuffix("weight") + "input_scale"] = torch.ones(())
    for name in [name for name in tensors if re.search(STACKS, name)]:
        codes, scales, gain = quantize(tensors[name].mT).values()
        tensors[name], tensors[name + "_weight_scale"] = (
            codes.mT.contiguous(),
            scales.mT.contiguous(),
        )
        tensors[name + "_weight_scale_2"], tensors[name + "_input_scale"] = gain, torch.ones(())
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    settings = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head"]}
    write_json(folder / "hf_quant_config.json", {"quantization": settings})


def write_mxfp4(source, folder):
    """As gpt-oss is published: its config.json is transformers 4's, and has no dtype."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*safetensors*"))
    tensors = read_tensors(source)
    for name in [name for name in tensors if re.search(STACKS, name)]:
        blocks = tensors.pop(name).mT.contiguous().float().unflatten(-1, (-1, 32))
        exponents = (blocks.abs().amax(-1) / 6).log2().ceil()
        tensors[name + "_blocks"] = to_e2m1(blocks / exponents.exp2()[..., None])
        tensors[name + "_scales"] = (exponents + 127).to(torch.uint8)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text())
    del config["dtype"]
    rope = config.pop("rope_parameters")
    config |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}
    floats = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens"]
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": [*floats, "lm_head"]}
    write_json(folder / "config.json", config | {"quantization_config": settings})


def read_tensors(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def write_json(file, value):
    file.write_text(json.dumps(value, indent=2))


if __name__ == "__main__":
    family, out = sys.argv[1], Path(sys.argv[2])
    write_granite(out / "bf16") if family == "granite" else write_tiny(family, out / "bf16")
    write_nvfp4(out / "bf16", out / "nvfp4", r"\.experts\.")
    write_nvfp4(out / "bf16", out / "nvfp4-dense", "")
    if family == "gpt_oss":
        write_mxfp4(out / "bf16", out / "mxfp4")
