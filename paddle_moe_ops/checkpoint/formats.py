"""Telling ModelOpt's NVFP4 from the formats that look like it."""

from typing import Any

from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.checkpoint.folder import Folder

QUANT_CONFIG = "hf_quant_config.json"
# Whole names: NVFP4_AWQ, for one, has tensors of the same shapes and another meaning.
_ALGORITHMS = ("NVFP4", "W4A16_NVFP4")


def _settings(folder: Folder, config: dict[str, Any]) -> dict[str, Any]:
    settings = config.get("quantization_config") or {}
    if folder.find(QUANT_CONFIG):
        own = folder.read_json(QUANT_CONFIG)
        settings = own.get("quantization", own)
    if not isinstance(settings, dict):
        raise CheckpointError(f"the quantization settings of {folder.name} are no JSON object")
    return settings


def require_modelopt_nvfp4(folder: Folder, config: dict[str, Any], block: str) -> None:
    """Refuse, by name, whatever else the modules under `block` were quantized to."""
    settings = _settings(folder, config)
    method = str(settings.get("quant_method") or "modelopt")
    if not method.lower().startswith("modelopt") or "quant_algo" not in settings:
        found = f"quantized by {method}" if "quant_method" in settings else "not quantized"
        raise CheckpointError(f"{folder.name} is {found}; only ModelOpt's NVFP4 can be read")

    modules = {block: settings}
    if str(settings["quant_algo"]).upper() == "MIXED_PRECISION":
        listed = settings.get("quantized_layers")
        if not isinstance(listed, dict) or not all(isinstance(v, dict) for v in listed.values()):
            raise CheckpointError(
                f"{folder.name} is MIXED_PRECISION, with no valid quantized_layers"
            )
        modules = {name: own for name, own in listed.items() if f"{name}.".startswith(f"{block}.")}
    for name, own in modules.items():
        algorithm, group_size = own.get("quant_algo"), own.get("group_size") or 16
        if str(algorithm).upper() not in _ALGORITHMS:
            raise CheckpointError(
                f"{name} is quantized as {algorithm}; only {' and '.join(_ALGORITHMS)} can be read"
            )
        if group_size != 16:
            raise CheckpointError(f"{name} has group_size {group_size!r}, but NVFP4 has 16")
