"""Make the tiny checkpoints in checkpoints/ with ModelOpt, compressed-tensors and transformers.

    python tests/data/make_checkpoints.py [--out FOLDER] [NAME ...]

Nothing here may import paddle_moe_ops: these files are what it is compared with.
"""

import argparse
import copy
import json
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import modelopt.torch.quantization as mtq
import numpy as np
import torch
import transformers
from compressed_tensors import quantization as ct
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
from safetensors import safe_open
from safetensors.torch import load_file, save_file

HIDDEN, WIDTH, TOKENS, VOCABULARY, BLOCK = 96, 32, 16, 64, 16
WEIGHTS = "model.safetensors"
CONFIGS = ("config.json", "hf_quant_config.json")
CT_SCHEME = ct.preset_name_to_scheme("NVFP4A16", ["Linear"])
BLOCK_NAME = r"layers\.(\d+)\.(?:mlp|block_sparse_moe|feed_forward|mixer)"
# Not the vision tower's, nor Nemotron's attention, which is also called a mixer.
GEMMA_PARTS = r"layers\.\d+\.(?:router|experts|pre_feedforward_layernorm_2)\."
TOWERS = "vision_tower|vision_model|visual"
FEED_FORWARD = re.compile(rf"(?!.*(?:{TOWERS})).*(?:{BLOCK_NAME}\.(?![qkvo]_proj)|{GEMMA_PARTS})")

COMMON = {
    "hidden_size": HIDDEN,
    "vocab_size": VOCABULARY,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
SPLIT_WIDTHS = {"moe_intermediate_size": WIDTH, "intermediate_size": 80}
LATENT_ATTENTION = {
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
}
SPARSE_ATTENTION = {"index_n_heads": 2, "index_head_dim": 32, "index_topk": 8}
TWO_OF_FOUR_GROUPS = {"num_experts_per_tok": 3, "n_group": 4, "topk_group": 2}
TWO_OF_FOUR = {"num_experts": 4, "num_experts_per_tok": 2}
DEEPSEEK = {
    **SPLIT_WIDTHS,
    "n_routed_experts": 8,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
}

# The language model's settings, on top of COMMON.
FAMILIES = {
    "qwen2_moe": {
        **SPLIT_WIDTHS,
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "norm_topk_prob": False,
        "shared_expert_intermediate_size": 48,
    },
    "qwen3_5_moe": {
        "moe_intermediate_size": WIDTH,
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "shared_expert_intermediate_size": 48,
        "layer_types": ["full_attention"],
        "head_dim": 32,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
    },
    "deepseek_v3": {
        **DEEPSEEK,
        **LATENT_ATTENTION,
        **TWO_OF_FOUR_GROUPS,
        "norm_topk_prob": False,
        "routed_scaling_factor": 1.5,
    },
    "deepseek_v32": {**DEEPSEEK, **LATENT_ATTENTION, **SPARSE_ATTENTION, **TWO_OF_FOUR_GROUPS},
    "glm_moe_dsa": {**DEEPSEEK, **LATENT_ATTENTION, **SPARSE_ATTENTION, "num_experts_per_tok": 3},
    "kimi_k25": {
        **DEEPSEEK,
        **LATENT_ATTENTION,
        "num_experts_per_tok": 3,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 2.827,
    },
    "glm4_moe": {
        **DEEPSEEK,
        **TWO_OF_FOUR_GROUPS,
        "n_shared_experts": 2,
        "routed_scaling_factor": 1.8,
    },
    "ernie4_5_moe": {
        **SPLIT_WIDTHS,
        "num_hidden_layers": 2,
        "moe_layer_start_index": 1,
        "moe_num_experts": 8,
        "moe_k": 3,
        "moe_num_shared_experts": 2,
    },
    "mixtral": {"intermediate_size": WIDTH, "num_local_experts": 8, "num_experts_per_tok": 2},
    "minimax_m2": {
        "intermediate_size": WIDTH,
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "head_dim": 32,
    },
    "nemotron_h": {
        **SPLIT_WIDTHS,
        "num_hidden_layers": 2,
        "layers_block_type": ["full_attention", "moe"],
        "head_dim": 32,
        "n_routed_experts": 8,
        "num_experts_per_tok": 3,
        "n_group": 2,
        "topk_group": 1,
        "routed_scaling_factor": 2.5,
        "moe_shared_expert_intermediate_size": 2 * WIDTH,
    },
    "gpt_oss": {"intermediate_size": WIDTH, "num_local_experts": 8, "num_experts_per_tok": 3},
    "llama4": {
        "intermediate_size": WIDTH,
        "intermediate_size_mlp": 48,
        "num_hidden_layers": 2,
        "interleave_moe_layer_step": 2,
        "head_dim": 32,
        "num_local_experts": 8,
        "num_experts_per_tok": 1,
    },
    "granitemoe": {"intermediate_size": WIDTH, "num_local_experts": 8, "num_experts_per_tok": 3},
    "olmoe": {"intermediate_size": WIDTH, **TWO_OF_FOUR},
    "qwen3_next": {
        **SPLIT_WIDTHS,
        **TWO_OF_FOUR,
        "shared_expert_intermediate_size": WIDTH,
        "layer_types": ["full_attention"],
        "head_dim": 32,
    },
    "qwen3_vl_moe": {
        **SPLIT_WIDTHS,
        **TWO_OF_FOUR,
        "head_dim": 32,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 4, 4]},
    },
    "glm4_moe_lite": {
        **SPLIT_WIDTHS,
        **LATENT_ATTENTION,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "mlp_layer_types": ["sparse"],
    },
    "deepseek_v2": {
        **SPLIT_WIDTHS,
        **LATENT_ATTENTION,
        **TWO_OF_FOUR_GROUPS,
        "n_routed_experts": 8,
        "topk_method": "group_limited_greedy",
        "routed_scaling_factor": 4.0,
    },
    "mistral3": {
        "model_type": "mistral4",
        **SPLIT_WIDTHS,
        **LATENT_ATTENTION,
        "n_routed_experts": 6,
        "num_experts_per_tok": 2,
        "n_group": 2,
        "topk_group": 1,
        "routed_scaling_factor": 1.5,
    },
    "minimax_m3_vl": {
        "intermediate_size": WIDTH,
        "shared_intermediate_size": 48,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "head_dim": 32,
        "rotary_dim": 16,
    },
    "gemma4": {
        **SPLIT_WIDTHS,
        "intermediate_size": 16,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "head_dim": 32,
        "global_head_dim": 32,
        "hidden_size_per_layer_input": 0,
    },
    "ernie4_5_vl_moe": {
        "moe_intermediate_size": [48, WIDTH],
        "moe_num_experts": 4,
        "moe_k": 2,
        "moe_num_shared_experts": 1,
        "mlp_layer_types": ["sparse"],
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 8, 8]},
    },
}
FAMILIES["nemotron_h_omni"] = FAMILIES["nemotron_h"] | {
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
}

# Families published inside a multimodal wrapper, with a vision tower that is built and dropped.
VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
WRAPPERS = {
    "qwen3_5_moe": {"vision_config": {**VISION, "out_hidden_size": HIDDEN}},
    "kimi_k25": {"vision_config": VISION, "projection_hidden_size": 32},
    "qwen3_vl_moe": {"vision_config": {**VISION, "depth": 1, "out_hidden_size": HIDDEN}},
    "minimax_m3_vl": {"vision_config": VISION, "projector_hidden_size": 32},
    "mistral3": {"vision_config": {**VISION, "head_dim": 16}},
    "gemma4": {"vision_config": None},
    "ernie4_5_vl_moe": {"vision_config": {**VISION, "depth": 1, "num_heads": 2}},
    "nemotron_h_omni": {
        "vision_config": {**VISION, "video_temporal_patch_size": 2},
        "vision_hidden_size": 32,
        "projector_hidden_size": 32,
    },
    "llama4": {
        "vision_config": {
            **VISION,
            "vision_output_dim": 32,
            "projector_input_dim": 32,
            "projector_output_dim": 32,
        }
    },
}


@dataclass(frozen=True)
class Case:
    model_type: str
    producer: str
    settings: dict = field(default_factory=dict)  # on top of the family's
    exclude: tuple[str, ...] = ()  # ModelOpt's wildcards for what stays in bf16
    fp8: tuple[str, ...] = ()  # and for what becomes FP8, with one scale for each matrix
    fused: bool = False  # save the experts as transformers holds them in memory
    rename: tuple[str, str] | None = None  # ModelOpt's prefix, and the published one
    x_std: float = 1.0
    bias_limit: float = 0.2  # of the router's biases; too large, and an expert is never chosen
    variant: str = ""  # ends the name, where a family has several cases of one producer

    @property
    def name(self):
        return "_".join(filter(None, (self.model_type, self.producer, self.variant)))


CASES = [
    Case("qwen2_moe", "modelopt"),
    Case("qwen3_5_moe", "modelopt", exclude=("*shared_expert*",)),
    Case("kimi_k25", "modelopt", rename=("model.language_model.", "language_model.model.")),
    Case("glm4_moe", "modelopt"),
    Case("glm_moe_dsa", "modelopt"),
    Case("deepseek_v32", "modelopt"),
    Case("ernie4_5_moe", "modelopt", bias_limit=0.06),
    Case("mixtral", "modelopt"),
    Case("minimax_m2", "modelopt"),
    Case("nemotron_h", "modelopt"),
    Case("nemotron_h", "modelopt", {"moe_latent_size": 48}, variant="latent"),
    Case(
        "nemotron_h",
        "modelopt",
        {"moe_latent_size": 48},
        exclude=("*latent_proj*",),
        variant="float_latent",
    ),
    Case(
        "nemotron_h",
        "modelopt",
        {"moe_latent_size": 48},
        exclude=("*fc2_latent_proj*",),
        fp8=("*shared_experts*", "*fc1_latent_proj*"),
        variant="fp8",
    ),
    Case("glm4_moe", "modelopt", exclude=("*mlp.experts*",), variant="float_experts"),
    Case("gpt_oss", "modelopt", x_std=4.0, bias_limit=0.7),
    Case("llama4", "modelopt"),
    Case("granitemoe", "modelopt"),
    Case("granitemoe", "bf16", {"num_local_experts": 5}),
    Case("gpt_oss", "bf16", {"num_local_experts": 5}, x_std=4.0, bias_limit=0.7),
    Case("llama4", "bf16", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    Case("qwen3_5_moe", "bf16", {"num_experts": 4, "num_experts_per_tok": 2}, fused=True),
    Case("ernie4_5_moe", "bf16", {"moe_num_experts": 4, "moe_k": 2}, bias_limit=0.06),
    Case("nemotron_h", "bf16", {"moe_latent_size": 48}),
    Case("mixtral", "bf16", {"num_local_experts": 4}),
    Case("deepseek_v3", "ct"),
    Case("olmoe", "modelopt"),
    Case("qwen3_next", "modelopt"),
    Case("qwen3_vl_moe", "modelopt"),
    Case("glm4_moe_lite", "modelopt", bias_limit=0.1),
    Case("deepseek_v2", "modelopt"),
    Case("mistral3", "modelopt"),
    Case("minimax_m3_vl", "modelopt", x_std=4.0, bias_limit=0.1),
    Case("nemotron_h_omni", "modelopt", bias_limit=0.1),
    Case("gemma4", "modelopt", x_std=4.0),
    Case("ernie4_5_vl_moe", "modelopt", bias_limit=0.06),
]


def model_class(case):
    if case.model_type in WRAPPERS:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def load(case, folder, dtype):
    model, report = model_class(case).from_pretrained(
        folder, dtype=dtype, experts_implementation="eager", output_loading_info=True
    )
    if any(report.values()):
        raise RuntimeError(f"transformers did not load all of {case.name}: {report}")
    return model.eval()


def save_weights(tensors, folder):
    save_file(tensors, folder / WEIGHTS, {"format": "pt"})


def save_random_model(case, folder):
    settings = copy.deepcopy(COMMON | FAMILIES[case.model_type] | case.settings)
    if case.model_type in WRAPPERS:
        settings = {"text_config": settings, **copy.deepcopy(WRAPPERS[case.model_type])}
    config = transformers.AutoConfig.for_model(case.model_type, **settings)
    model = model_class(case).from_config(config, dtype=torch.bfloat16)
    for name, tensor in model.state_dict().items():
        if FEED_FORWARD.match(name):
            tensor.copy_(random_like(case, name, tensor))
    model.save_pretrained(folder, save_original_format=not case.fused)


def random_like(case, name, tensor):
    """Values at which no term is negligible and the router's scores do not saturate."""
    if name.endswith("tid2eid"):  # a row may name an expert twice
        return torch.randint(FAMILIES[case.model_type]["n_routed_experts"], tensor.shape)
    noise = torch.randn(tensor.shape)
    if name.endswith(("correction_bias", "router.bias")):
        steps = torch.linspace(-case.bias_limit, case.bias_limit, tensor.numel())
        return steps[noise.argsort()]
    if name.endswith(("router.scale", "per_expert_scale", "layernorm_2.weight")):
        return 1 + 0.3 * noise
    if name.endswith("router.proj.weight"):  # Gemma's, whose input has a length of 1
        return noise
    if name.endswith("bias"):
        return noise
    if name.endswith(("gate.weight", "router.weight")):
        return 0.1 / case.x_std * noise
    if tensor.ndim == 3:  # experts differ in size, so that they cannot share a global scale
        return 0.1 * noise * torch.empty(len(tensor), 1, 1).uniform_(0.7, 1.4)
    return 0.1 * noise


def export_modelopt(case, source, target, recipe=mtq.NVFP4_DEFAULT_CFG):
    model = load(case, source, torch.bfloat16)
    recipe = copy.deepcopy(recipe)
    for pattern in ("*self_attn*", "*mixer.[qkvo]_proj*", *case.exclude):
        recipe["quant_cfg"].append({"quantizer_name": pattern, "enable": False})
    for pattern in case.fp8:
        for quantizer in ("weight_quantizer", "input_quantizer"):
            e4m3 = {"num_bits": (4, 3), "axis": None}
            recipe["quant_cfg"].append({"quantizer_name": pattern + quantizer, "cfg": e4m3})
    tokens = torch.randint(3, VOCABULARY, (8, 32))
    mtq.quantize(model, recipe, lambda model: model(input_ids=tokens, use_cache=False))
    export_hf_checkpoint(model, export_dir=target)
    if case.model_type == "ernie4_5_vl_moe":
        save_weights(as_ernie_is_published(load_file(target / WEIGHTS)), target)
    if case.rename:
        tensors = load_file(target / WEIGHTS)
        save_weights({name.replace(*case.rename): t for name, t in tensors.items()}, target)
        for name in CONFIGS:
            (target / name).write_text((target / name).read_text().replace(*case.rename))


def as_ernie_is_published(tensors):
    """The exporter keeps ERNIE-4.5-VL's names in memory, which transformers cannot load."""
    count, published = FAMILIES["ernie4_5_vl_moe"]["moe_num_experts"], {}
    for name, tensor in tensors.items():
        match = re.fullmatch(r"(.*)\.(text|vision)_moe\.(.*)", name)
        block, kind, part = match.groups() if match else (None, None, None)
        if not match:
            published[name] = tensor
        elif part == "gate.weight":
            published[f"{block}.{part}{'_1' * (kind == 'vision')}"] = tensor.T.contiguous()
        elif part.endswith("correction_bias"):
            both = [tensors[f"{block}.{kind}_moe.{part}"] for kind in ("text", "vision")]
            published[f"{block}.{part.removeprefix('gate.')}"] = torch.cat(both)
        else:
            _, number, rest = part.split(".", 2)
            published[f"{block}.experts.{int(number) + count * (kind == 'vision')}.{rest}"] = tensor
    return {name.replace("language_model.", ""): t for name, t in published.items()}


def as_linears(tensors):
    """A tree of modules with one Linear for each matrix, which is what compressed-tensors takes."""
    root = torch.nn.Module()
    for name, weight in tensors.items():
        *parents, leaf, _ = name.split(".")
        module = root
        for parent in parents:
            if not hasattr(module, parent):
                module.add_module(parent, torch.nn.Module())
            module = getattr(module, parent)
        module.add_module(leaf, torch.nn.Linear(*weight.mT.shape, bias=False))
        getattr(module, leaf).weight.copy_(weight)
    return root


def export_ct(case, source, target):
    tensors = load_file(source / WEIGHTS)
    names = [name for name in tensors if FEED_FORWARD.match(name) and "_proj." in name]
    model = as_linears({name: tensors.pop(name) for name in names})
    config = ct.QuantizationConfig(
        config_groups={"group_0": CT_SCHEME}, ignore=["lm_head", "re:.*self_attn.*", "re:.*gate$"]
    )
    ct.apply_quantization_config(model, config)
    for name in names:
        linear = model.get_submodule(name.removesuffix(".weight"))
        low, high = linear.weight.unflatten(1, (-1, BLOCK)).aminmax(dim=-1)
        global_scale = generate_gparam(low.min(), high.max())
        linear.weight_global_scale.copy_(global_scale)
        linear.weight_scale.copy_(calculate_qparams(low, high, CT_SCHEME.weights, global_scale)[0])
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.quantization_config.ignore = config.ignore  # the tree lacks these modules
    compressor.compress_model(model)
    shutil.copytree(source, target)
    save_weights(tensors | model.state_dict(), target)
    compressor.update_config(target)


def export_bf16(case, source, target):
    shutil.copytree(source, target)


def modelopt_decode(packed, block_scale, global_scale):
    shape = torch.Size([*packed.shape[:-1], 2 * packed.shape[-1]])
    return NVFP4QTensor(shape, torch.float32, packed).dequantize(
        scale=block_scale, double_scale=global_scale, block_sizes={-1: BLOCK}
    )


def decode_modelopt(tensors):
    decoded = {}
    for name, tensor in tensors.items():
        if name.endswith(("weight_scale", "weight_scale_2", "input_scale")):
            continue
        if tensor.dtype == torch.float8_e4m3fn:
            matrix = FP8QTensor(tensor.shape, torch.float32, tensor)
            decoded[name] = matrix.dequantize(scale=tensors[f"{name}_scale"])
        elif tensor.dtype != torch.uint8:
            decoded[name] = tensor
        elif tensor.ndim == 2:
            scales = tensors[f"{name}_scale"], tensors[f"{name}_scale_2"]
            decoded[name] = modelopt_decode(tensor, *scales)
        else:  # a stack, with K as its middle axis
            scales = tensors[f"{name}_weight_scale"].mT, tensors[f"{name}_weight_scale_2"]
            decoded[name] = modelopt_decode(tensor.mT.contiguous(), *scales).mT.contiguous()
    return decoded


def decode_ct(tensors):
    decoded = {name: tensor for name, tensor in tensors.items() if ".weight_" not in name}
    for name, packed in tensors.items():
        if name.endswith(".weight_packed"):
            stem = name.removesuffix("_packed")
            # The compressor's decompress() takes the same two steps, but rounds to bf16.
            codes = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1], torch.float32)
            decoded[stem] = ct.dequantize(
                codes,
                tensors[f"{stem}_scale"].float(),
                args=CT_SCHEME.weights,
                global_scale=tensors[f"{stem}_global_scale"],
            )
    return decoded


# ModelOpt exports these families' experts one by one, but transformers loads only these stacks.
ONLY_STACKS = {
    "granitemoe": ("input_linear.weight", "output_linear.weight"),
    "qwen3_vl_moe": ("experts.gate_up_proj", "experts.down_proj"),
    "mistral3": ("experts.gate_up_proj", "experts.down_proj"),
    "gemma4": ("experts.gate_up_proj", "experts.down_proj"),
}


def stack_experts(tensors, gate_up_name, down_name):
    suffix = "experts.0.gate_proj.weight"
    for block in [name.removesuffix(suffix) for name in tensors if name.endswith(suffix)]:
        experts = range(sum(name.startswith(f"{block}experts.") for name in tensors) // 3)
        gate, up, down = (
            torch.stack([tensors.pop(f"{block}experts.{e}.{part}_proj.weight") for e in experts])
            for part in ("gate", "up", "down")
        )
        tensors[block + gate_up_name] = torch.cat([gate, up], dim=1)
        tensors[block + down_name] = down


@dataclass(frozen=True)
class Producer:
    export: Callable
    decode: Callable


PRODUCERS = {
    "modelopt": Producer(export_modelopt, decode_modelopt),
    "ct": Producer(export_ct, decode_ct),
    "bf16": Producer(export_bf16, dict),
}


class GemmaBlock(torch.nn.Module):
    """Gemma-4 has no module for its MoE. This runs a layer, and takes its experts' output."""

    def __init__(self, layer):
        super().__init__()
        self.layer, self.router, self.experts = layer, layer.router, layer.experts
        # Attention then adds nothing to the residual.
        layer.self_attn.forward = lambda hidden_states, **_: (0 * hidden_states, None)

    def forward(self, x):
        outputs = []
        with self.experts.register_forward_hook(lambda _, __, out: outputs.append(out)):
            self.layer(x)
        return outputs[0]


class ErnieBlock(torch.nn.Module):
    """ERNIE-4.5-VL's, for tokens that are all text or all images."""

    def __init__(self, block, images):
        super().__init__()
        routed = block.vision_moe if images else block.text_moe
        self.block, self.images, self.router, self.experts = (
            block,
            images,
            routed.gate,
            routed.experts,
        )

    def forward(self, x):
        return self.block(x, torch.full(x.shape[:-1], self.images))


def moe_blocks(model):
    """By the keys of their expected values."""
    blocks = {}
    for name, module in model.named_modules():
        if (match := re.search(r"layers\.(\d+)$", name)) and hasattr(module, "experts"):
            blocks[f"layer{match[1]}."] = GemmaBlock(module)
        elif (match := re.search(rf"{BLOCK_NAME}$", name)) and hasattr(module, "experts"):
            blocks[f"layer{match[1]}."] = module
        elif match and hasattr(module, "vision_moe"):
            blocks[f"layer{match[1]}."] = ErnieBlock(module, images=0)
            blocks[f"layer{match[1]}.image_"] = ErnieBlock(module, images=1)
    return blocks


def run_block(block, x):
    """The block's output, and the experts that its router chose, sorted."""
    router = block.router if hasattr(block, "router") else block.gate
    routed = []
    with router.register_forward_hook(lambda module, inputs, outputs: routed.extend(outputs)):
        out = block(x[None])
    out = out[0] if isinstance(out, tuple) else out
    # Llama-4's router returns no ids, only scores that are zero for the losers.
    ids = routed[2] if len(routed) == 3 else routed[0].topk(router.top_k).indices
    return out.reshape(x.shape).numpy(), ids.sort().values.int().numpy()


def draw_tokens(blocks, x_std):
    """Tokens that keep their experts under 1% noise, and that between them use every expert."""
    for _ in range(100):
        x = (x_std * torch.randn(8 * TOKENS, HIDDEN)).bfloat16().float()
        noisy = x + 0.01 * x_std * torch.randn(64, *x.shape)
        stable = np.ones(len(x), bool)
        for block in blocks:
            ids = run_block(block, x)[1]
            noisy_ids = run_block(block, noisy.flatten(0, 1))[1].reshape(-1, *ids.shape)
            stable &= (noisy_ids == ids).all(axis=(0, 2))
        x = x[stable][:TOKENS]
        if len(x) == TOKENS and all(
            len(np.unique(run_block(block, x)[1])) == len(block.experts.down_proj)
            for block in blocks
        ):
            return x
    raise RuntimeError("an expert is never chosen")


def expert_matrices(model_type, block):
    """Views, each [N, K], of the gate, up and down matrices of the routed and shared experts."""
    shared = [p for name, p in block.named_parameters() if re.match(r"shared_experts?\.", name)]
    if model_type == "nemotron_h":
        return [*block.experts.up_proj, *block.experts.down_proj, *shared]
    gate_up, down = block.experts.gate_up_proj, block.experts.down_proj
    if model_type in ("gpt_oss", "llama4"):
        gate_up, down = gate_up.mT, down.mT
    if model_type == "gpt_oss":
        gate, up = gate_up[:, 0::2], gate_up[:, 1::2]
    else:
        gate, up = gate_up.chunk(2, dim=1)
    return [*gate, *up, *down, *shared]


def round_to_nvfp4(matrix):
    codes, block_scale, global_scale = NVFP4QTensor.quantize(matrix.bfloat16().contiguous(), BLOCK)
    return codes.dequantize(
        torch.float32, scale=block_scale, double_scale=global_scale, block_sizes={-1: BLOCK}
    )


def expected_values(case, model):
    blocks = moe_blocks(model)
    x = draw_tokens(blocks.values(), case.x_std)
    values = {"x": x.numpy()}
    for key, block in blocks.items():
        values[f"{key}out"], values[f"{key}topk_ids"] = run_block(block, x)
        if case.producer == "bf16":
            for matrix in expert_matrices(case.model_type, block):
                matrix.copy_(round_to_nvfp4(matrix))
            values[f"{key}out_nvfp4"] = run_block(block, x)[0]
    return values


def weight_only_digests(case, source, target):
    """The dtype, shape and checksum of each tensor in ModelOpt's W4A16 export of an MoE block."""
    export_modelopt(case, source, target, mtq.W4A16_NVFP4_CFG)
    with safe_open(target / WEIGHTS, "pt") as file:
        names = list(filter(FEED_FORWARD.match, file.keys()))
        return {
            name: [
                file.get_slice(name).get_dtype(),
                file.get_slice(name).get_shape(),
                zlib.crc32(file.get_tensor(name).flatten().view(torch.uint8).numpy()),
            ]
            for name in names
            if re.search(r"\.(experts|shared_experts?)\.", name)
        }


def make(case, folder, scratch):
    torch.manual_seed(zlib.crc32(case.name.encode()))
    producer = PRODUCERS[case.producer]
    source, exported = scratch / "source", scratch / "exported"
    save_random_model(case, source)
    producer.export(case, source, exported)
    tensors = load_file(exported / WEIGHTS)

    # The reference loads the export's own names, so transformers decides what each one means.
    decoded = producer.decode(tensors)
    if case.model_type in ONLY_STACKS:
        stack_experts(decoded, *ONLY_STACKS[case.model_type])
    save_weights(decoded, source)
    expected = expected_values(case, load(case, source, torch.float32))

    folder.mkdir(parents=True, exist_ok=True)
    save_weights({name: t for name, t in tensors.items() if FEED_FORWARD.match(name)}, folder)
    for name in CONFIGS:
        if (exported / name).exists():
            shutil.copyfile(exported / name, folder / name)
    np.savez(folder / "expected.npz", **expected)
    if case.producer == "bf16":
        digests = weight_only_digests(case, exported, scratch / "weight_only")
        lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(d)}" for name, d in digests.items())
        (folder / "expected_w4a16.json").write_text(f"{{\n{lines}\n}}\n")


def main():
    cases = {case.name: case for case in CASES}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(cases)}")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "checkpoints")
    args = parser.parse_args()
    if unknown := set(args.names) - set(cases):
        parser.error(f"unknown checkpoint: {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)  # the order of a sum must not depend on the number of cores
    for name in args.names or cases:
        with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
            make(cases[name], args.out / name, Path(scratch))
        print(f"made {name}")


if __name__ == "__main__":
    main()
