"""Completing what FastDeploy reads from config.json."""

import logging
from typing import Any

from paddle_moe_ops._integrations.fastdeploy import mix_quant
from paddle_moe_ops._integrations.fastdeploy.checkpoint_index import find_shards
from paddle_moe_ops.checkpoint.config import language_model, section
from paddle_moe_ops.checkpoint.folder import Folder
from paddle_moe_ops.checkpoint.formats import QUANT_CONFIG, Format

_log = logging.getLogger(__name__)


def declare_nvfp4(model_config: Any, flag: dict[str, Any]) -> None:
    """Restate any NVFP4 checkpoint's settings in the one form that FastDeploy accepts.

    That form has no exclusions, which FastDeploy would match against the wrong names. `flag` is
    `--quantization`.
    """
    folder = Folder(model_config.model)
    config = folder.read_json("config.json")
    Format(folder, config)  # refuses the formats that only look like NVFP4
    model_config.quantization_config = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    if "precision" in flag:
        model_config.quantization_config["precision"] = flag["precision"]
    model_config.model_format = "torch"
    if mix_quant.names_nvfp4(flag):
        model_config.quantization_config = None  # which would take priority over the flag
        if flag.get("kv_cache_quant_type"):
            return

    beside = folder.read_json(QUANT_CONFIG) if folder.find(QUANT_CONFIG) else {}
    declared = language_model(config).get("quantization_config"), beside.get("quantization", beside)
    settings = [section(value, "the quantization settings") for value in declared]
    if any(s.get("kv_cache_quant_algo") or s.get("kv_cache_scheme") for s in settings):
        _log.warning(
            "the checkpoint asks for a quantized KV cache, but the cache stays 16-bit: "
            "it takes twice the memory of an FP8 one, which --quantization with mix_quant can give"
        )


def translate_transformers_5(model_config: Any) -> None:
    """Give the settings that transformers 5 renamed or dropped the names that FastDeploy reads."""
    config = language_model(Folder(model_config.model).read_json("config.json"))
    if "num_local_experts" in config and "num_experts" not in config:
        model_config.num_experts = config["num_local_experts"]
        model_config.moe_num_experts = model_config.moe_num_experts or model_config.num_experts
    if "n_routed_experts" in config and "topk_method" not in config:
        model_config.topk_method = "noaux_tc"
    if "moe_num_experts" in config and "moe_use_aux_free" not in config:
        # Without it ERNIE has no correction bias, and passes over the checkpoint's.
        names = find_shards(model_config.model) or ()
        model_config.moe_use_aux_free = any(".moe_statics." in name for name in names)

    rope = section(config.get("rope_parameters"), "rope_parameters of config.json")
    for key in ("rope_theta", "partial_rotary_factor"):
        if key in rope:
            setattr(model_config, key, rope[key])
    kind = rope.get("rope_type", "default")
    if kind != "default" or "mrope_section" in rope:
        model_config.rope_scaling = {"type": kind} | rope
    if "mrope_section" in rope:  # FastDeploy has already chosen 1-D positions, not having seen it
        model_config.rope_3d, model_config.freq_allocation = True, rope["mrope_section"][0]
