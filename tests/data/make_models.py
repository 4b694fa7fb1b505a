"""Make the tiny whole models in models/, with transformers' logits and greedy tokens.

    python tests/data/make_models.py

Nothing here may import paddle_moe_ops: these files are what it is compared with.
"""

import copy
import shutil
import tempfile
import zlib
from pathlib import Path

import make_checkpoints as base
import make_mxfp4_checkpoints as mx
import modelopt.torch.quantization as mtq
import numpy as np
import torch
import transformers
from make_checkpoints import WEIGHTS, Case, save_weights
from modelopt.torch.export import export_hf_checkpoint
from safetensors.torch import load_file

VOCABULARY, NEW_TOKENS = 40, 6
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 32,
    "moe_intermediate_size": 16,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "rms_norm_eps": 0.01,  # large enough to show where it applies
    "rope_parameters": {"rope_type": "default", "rope_theta": 50.0},
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# As in Qwen's advice for long texts, the factor is not the ratio of the two lengths.
YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0}
YARN["original_max_position_embeddings"] = 48
QWEN = {"num_experts": 4, "num_experts_per_tok": 2, "mlp_only_layers": [1]}
GROUPED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1}
GROUPED |= {"first_k_dense_replace": 1, "routed_scaling_factor": 1.5}
FAMILIES = {
    "qwen2_moe": QWEN | {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 48},
    "qwen3_moe": QWEN | {"head_dim": 16, "norm_topk_prob": True, "rope_parameters": YARN},
    "deepseek_v3": {
        **GROUPED,
        "num_key_value_heads": 4,
        "kv_lora_rank": 32,
        "q_lora_rank": 32,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 4,
        "v_head_dim": 8,
        "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
    },
    "glm4_moe": GROUPED | {"n_shared_experts": 2, "attention_bias": True, "use_qk_norm": True},
    "ernie4_5_moe": {"moe_num_experts": 4, "moe_k": 2},
}
MX = {"moe_intermediate_size": 32, "num_hidden_layers": 2}
PLAIN_DEEPSEEK = {"q_lora_rank": None, "rope_interleave": False}
PLAIN_DEEPSEEK["rope_parameters"] = COMMON["rope_parameters"]
CASES = [
    *(Case(family, "bf16") for family in FAMILIES),
    Case("qwen2_moe", "modelopt", exclude=("*shared_expert*",)),
    Case("qwen3_moe", "modelopt"),
    Case("deepseek_v3", "modelopt", fp8=("*self_attn*",)),
    Case("glm4_moe", "ct", MX),
    Case("ernie4_5_moe", "modelopt", {"tie_word_embeddings": False}),
    Case("qwen2_moe", "mxfp4", MX | {"shared_expert_intermediate_size": 64}),
    Case("qwen3_moe", "mxfp4", MX | {"tie_word_embeddings": True}),
    Case("deepseek_v3", "mxfp4", MX | PLAIN_DEEPSEEK),
    Case("glm4_moe", "mxfp4", MX | {"partial_rotary_factor": 0.25, "head_dim": 16}),
    Case("ernie4_5_moe", "mxfp4", MX),
]


def save_random_model(case, folder):
    settings = copy.deepcopy(COMMON | FAMILIES[case.model_type] | case.settings)
    config = transformers.AutoConfig.for_model(case.model_type, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape)
        scale = 0.05 if "correction_bias" in name else 0.2
        tensor.copy_(scale * noise + ("norm" in name))
    model.save_pretrained(folder)


# An exporter writes `target`, and returns the decoded tensors. All quantize the attention too.


def export_bf16(case, source, target):
    shutil.copytree(source, target)
    return load_file(source / WEIGHTS)


def export_modelopt(case, source, target):
    model, recipe = base.load(case, source, torch.bfloat16), copy.deepcopy(mtq.NVFP4_DEFAULT_CFG)
    recipe["quant_cfg"] += [{"quantizer_name": name, "enable": False} for name in case.exclude]
    recipe["quant_cfg"] += [
        {"quantizer_name": f"{name}{kind}_quantizer", "cfg": {"num_bits": (4, 3), "axis": None}}
        for name in case.fp8
        for kind in ("weight", "input")
    ]
    tokens = torch.randint(3, VOCABULARY, (8, 32))
    mtq.quantize(model, recipe, lambda model: model(input_ids=tokens, use_cache=False))
    export_hf_checkpoint(model, export_dir=target)
    return base.decode_modelopt(load_file(target / WEIGHTS))


def export_compressed(case, source, target):
    tensors = export_bf16(case, source, target)
    names = [name for name in tensors if "_proj" in name and name.endswith(".weight")]
    scheme = mx.MXFP4 if case.producer == "mxfp4" else base.CT_SCHEME
    model, compressor = mx.compressed({name: tensors.pop(name) for name in names}, scheme)
    save_weights(tensors | model.state_dict(), target)
    compressor.update_config(target)
    if scheme is base.CT_SCHEME:
        return base.decode_ct(tensors | model.state_dict())
    compressor.decompress_model(model)
    return tensors | {name: model.state_dict()[name] for name in names}


EXPORTERS = {"bf16": export_bf16, "modelopt": export_modelopt}


def expected_values(case, model):
    """A 16-bit model's results are those after its experts have been rounded to NVFP4."""
    tokens = torch.randint(3, VOCABULARY, (2, 9))
    values = {"tokens": tokens}
    if case.producer == "bf16":
        blocks = base.moe_blocks(model).values()
        matrices = [base.expert_matrices(case.model_type, block) for block in blocks]
        for matrix in (matrix for block in matrices for matrix in block[:12]):  # of 4 experts
            matrix.copy_(base.round_to_nvfp4(matrix))
        values["logits_routed"] = model(tokens).logits
        for matrix in (matrix for block in matrices for matrix in block[12:]):
            matrix.copy_(base.round_to_nvfp4(matrix))
    values["logits"] = model(tokens).logits
    options = {"do_sample": False, "max_new_tokens": NEW_TOKENS, "pad_token_id": 0}
    values["generated"] = model.generate(tokens, **options)[:, tokens.shape[1] :]
    return {key: value.numpy() for key, value in values.items()}


def make(case, folder, scratch):
    torch.manual_seed(zlib.crc32(case.name.encode()))
    source, target = scratch / "source", scratch / "target"
    save_random_model(case, source)
    save_weights(EXPORTERS.get(case.producer, export_compressed)(case, source, target), source)
    folder.mkdir(parents=True, exist_ok=True)
    for name in (WEIGHTS, *base.CONFIGS):
        if (target / name).exists():
            shutil.copyfile(target / name, folder / name)
    expected = expected_values(case, base.load(case, source, torch.float32))
    np.savez(folder / "expected.npz", **expected)


def main():
    torch.set_num_threads(1)  # the order of a sum must not depend on the number of cores
    for case in CASES:
        with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
            make(case, Path(__file__).parent / "models" / case.name, Path(scratch))
        print(f"made {case.name}")


if __name__ == "__main__":
    main()
