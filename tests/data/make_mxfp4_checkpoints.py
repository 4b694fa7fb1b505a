"""Make the tiny MXFP4 checkpoints in checkpoints/, and DeepSeek-V4's NVFP4 versions.

    python tests/data/make_mxfp4_checkpoints.py

Nothing here may import paddle_moe_ops: these files are what it is compared with.
"""

import json
import re
import tempfile
import zlib
from pathlib import Path

import make_checkpoints as base
import numpy as np
import torch
import transformers
from compressed_tensors import quantization as ct
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from make_checkpoints import WEIGHTS, Case, save_weights
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from safetensors.torch import load_file

MXFP4 = ct.preset_name_to_scheme("MXFP4A16", ["Linear"])
V4_FP8 = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "scale_fmt": "ue8m0",
    "weight_block_size": [128, 128],
}
KEPT = re.compile(r".*layers\.\d+\.(mlp|ffn)\.")
V4_MATRIX = re.compile(r".*\.ffn\..*\.w\d\.weight")

base.FAMILIES["deepseek_v4"] = {
    "moe_intermediate_size": 32,
    "n_routed_experts": 6,
    "num_experts_per_tok": 3,
    "num_hash_layers": 0,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "q_lora_rank": 16,
    "o_groups": 2,
    "o_lora_rank": 16,
    "layer_types": ["sliding_attention"],
}


def uneven(matrix):
    """Rows and blocks of unlike sizes, so that no scale can stand in for its neighbour."""
    rows, k = matrix.shape
    gains = torch.empty(rows, 1, 1).uniform_(-2, 1) + torch.empty(rows, k // 32, 1).uniform_(-2, 1)
    return (matrix.unflatten(1, (-1, 32)) * gains.exp2()).flatten(1).bfloat16()


def compressed(matrices, scheme):
    """compressed-tensors' own model of `matrices`, compressed, and its compressor."""
    model = base.as_linears({name: uneven(matrix) for name, matrix in matrices.items()})
    ct.apply_quantization_config(model, ct.QuantizationConfig(config_groups={"group_0": scheme}))
    for name in matrices:
        linear = model.get_submodule(name.removesuffix(".weight"))
        low, high = linear.weight.unflatten(1, (-1, scheme.weights.group_size)).aminmax(dim=-1)
        global_scale = None if scheme is MXFP4 else generate_gparam(low.min(), high.max())
        if global_scale is not None:
            linear.weight_global_scale.copy_(global_scale)
        linear.weight_scale.copy_(calculate_qparams(low, high, scheme.weights, global_scale)[0])
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    return model, compressor


def to_mxfp4(matrix):
    state = compressed({"matrix.weight": matrix}, MXFP4)[0].state_dict()
    return state["matrix.weight_packed"], state["matrix.weight_scale"]


def to_block_fp8(matrix):
    """With an E8M0 scale for each 128 x 128. Neither side of `matrix` may end within a block."""
    rows, k = matrix.shape
    blocks = matrix.float().reshape(-1, min(rows, 128), -(-k // 128), min(k, 128))
    blocks = blocks / (1 + 2 * torch.arange(len(blocks) * blocks.shape[2])).view(
        len(blocks), 1, -1, 1
    )
    scales = (blocks.abs().amax((1, 3), keepdim=True) / 448).log2().ceil().exp2()
    codes = (blocks / scales).reshape(rows, k).to(torch.float8_e4m3fn)
    return codes, scales[:, 0, :, 0].to(torch.float8_e8m0fnu)


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def export_gpt_oss(tensors, folder):
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        codes, scales = map(torch.stack, zip(*map(to_mxfp4, tensors.pop(name).mT), strict=True))
        tensors |= {f"{name}_blocks": codes.unflatten(-1, (-1, 16)), f"{name}_scales": scales}
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})


def export_ct_mxfp4(tensors, folder):
    names = [name for name in tensors if KEPT.match(name) and "experts." in name]
    model, compressor = compressed({name: tensors.pop(name) for name in names}, MXFP4)
    floats = dict(tensors)
    tensors |= {name: tensor.clone() for name, tensor in model.state_dict().items()}
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return floats | {name: model.state_dict()[name] for name in names}


def export_v4(tensors, folder):
    for name in list(filter(V4_MATRIX.fullmatch, tensors)):
        if "shared" in name:
            codes, scales = to_block_fp8(tensors[name])
        else:
            codes, scales = to_mxfp4(tensors[name])
            codes, scales = codes.view(torch.int8), scales.view(torch.float8_e8m0fnu)
        tensors |= {name: codes, name.removesuffix("weight") + "scale": scales}
    edit_config(folder, quantization_config=V4_FP8, expert_dtype="fp4")


def export_v4_modelopt(tensors, folder):
    floats = dict(tensors)
    for name in list(filter(V4_MATRIX.fullmatch, tensors)):
        module = name.removesuffix("weight")
        if "shared" in name:
            tensors[name], tensors[f"{module}scale"] = codes, scale = to_block_fp8(tensors[name])
            floats[name] = codes.float() * scale.float()
        else:
            codes, *scales = NVFP4QTensor.quantize(uneven(tensors[name]), base.BLOCK)
            tensors[name] = codes._quantized_data
            tensors[f"{name}_scale"], tensors[f"{name}_scale_2"] = scales
            floats[name] = base.modelopt_decode(tensors[name], *scales)
    layers = {"layers.0.ffn.experts": {"quant_algo": "NVFP4", "group_size": 16}}
    mixed = {"quant_algo": "MIXED_PRECISION", "moe_quant_algo": "NVFP4", "quantized_layers": layers}
    edit_config(folder, quantization_config=V4_FP8 | mixed, expert_dtype="fp4")
    return floats


def export_v4_ct(tensors, folder):
    names = list(filter(V4_MATRIX.fullmatch, tensors))
    model, compressor = compressed({name: tensors.pop(name) for name in names}, base.CT_SCHEME)
    tensors |= model.state_dict()
    compressor.update_config(folder)
    edit_config(folder, expert_dtype="fp4")
    return base.decode_ct(tensors)


# An exporter quantizes `tensors` in place, and returns their decoded values. If it returns None,
# transformers decodes the export itself, with the config that follows.
CASES = [
    (
        Case("gpt_oss", "mxfp4", {"intermediate_size": 64}, x_std=4.0, bias_limit=0.7),
        export_gpt_oss,
        transformers.Mxfp4Config(dequantize=True),
    ),
    (Case("deepseek_v3", "ct", {"n_shared_experts": 2}, variant="mxfp4"), export_ct_mxfp4, None),
    (
        Case("deepseek_v4", "mxfp4", {"hidden_size": 256}, x_std=6.0),
        export_v4,
        transformers.FineGrainedFP8Config(dequantize=True),
    ),
    (Case("deepseek_v4", "modelopt", x_std=8.0), export_v4_modelopt, None),
    (Case("deepseek_v4", "ct", x_std=8.0), export_v4_ct, None),
]
# Its block takes token ids, so it stands apart from the folders that every test calls alike.
HASH_LAYER = (
    Case("deepseek_v4", "mxfp4", {"hidden_size": 256, "num_hash_layers": 1}, x_std=6.0),
    export_v4,
    transformers.FineGrainedFP8Config(dequantize=True),
)


def hashed_values(case, model):
    (block,) = base.moe_blocks(model).values()
    x = (case.x_std * torch.randn(1, base.TOKENS, base.HIDDEN)).bfloat16().float()
    token_ids = torch.randint(model.config.vocab_size, x.shape[:2])
    return {"x": x.numpy(), "token_ids": token_ids.numpy(), "out": block(x, token_ids).numpy()}


def make(case, export, decoding, folder, source, expected_values=base.expected_values):
    torch.manual_seed(zlib.crc32(case.name.encode()))
    base.HIDDEN = case.settings.get("hidden_size", base.COMMON["hidden_size"])
    base.save_random_model(case, source)
    tensors = load_file(source / WEIGHTS)
    if case.model_type == "deepseek_v4":  # which is published without the prefix
        tensors = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_bytes((source / "config.json").read_bytes())
    floats = export(tensors, folder)
    save_weights({name: t for name, t in tensors.items() if KEPT.match(name)}, folder)

    save_weights(floats or tensors, source)
    options = {}
    if decoding:
        (source / "config.json").write_bytes((folder / "config.json").read_bytes())
        options["quantization_config"] = decoding
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        source,
        dtype=torch.float32,
        experts_implementation="eager",
        output_loading_info=True,
        **options,
    )
    if any(report.values()):
        raise RuntimeError(f"transformers did not load all of {case.name}: {report}")
    np.savez(folder / "expected.npz", **expected_values(case, model.float().eval()))


def main():
    torch.set_num_threads(1)  # the order of a sum must not depend on the number of cores
    for case, export, decoding in CASES:
        folder = Path(__file__).parent / "checkpoints" / case.name
        with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
            make(case, export, decoding, folder, Path(scratch))
        print(f"made {case.name}")
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        make(*HASH_LAYER, Path(__file__).parent / "hash_layer", Path(scratch), hashed_values)


if __name__ == "__main__":
    main()
