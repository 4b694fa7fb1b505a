"""Quantizing a block-FP8 checkpoint on load. FastDeploy then gets its matrices as floats."""

from pathlib import Path
from typing import Any

from paddle_moe_ops._integrations.fastdeploy.settings import ON_LOAD
from paddle_moe_ops.checkpoint.config import language_model
from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.checkpoint.folder import Folder
from paddle_moe_ops.checkpoint.formats import fp8_block_of


def block_of(folder: str) -> tuple[int, int] | None:
    """The size of a block, if the folder's config.json declares block FP8."""
    if not Path(folder, "config.json").is_file():
        return None
    config = language_model(Folder(folder).read_json("config.json"))
    block = fp8_block_of(config.get("quantization_config"))
    if block and Path(folder, "rank0").is_dir():
        raise CheckpointError(f"{ON_LOAD} cannot quantize {folder}: it is FP8 in a folder per rank")
    return block


def undeclare(model_config: Any) -> None:
    """Drops a block-FP8 checkpoint's settings, which would take priority over `--quantization`."""
    if block_of(model_config.model):
        model_config.quantization_config, model_config.model_format = None, "torch"
