"""Whole PaddleFormers models, loaded a layer at a time."""

import os
from typing import Any, TypeVar, cast

import paddle

from paddle_moe_ops._integrations.paddleformers import models
from paddle_moe_ops._integrations.paddleformers.dense_loader import DenseLoader
from paddle_moe_ops._integrations.paddleformers.overrides import override
from paddle_moe_ops.checkpoint import Checkpoint, CheckpointError
from paddle_moe_ops.checkpoint.checkpoint import as_checkpoint
from paddle_moe_ops.checkpoint.config import language_model
from paddle_moe_ops.checkpoint.reader import MoEReader
from paddle_moe_ops.functional._arguments import dtype_name
from paddle_moe_ops.nn._saving import Origin, SavesCheckpoint
from paddle_moe_ops.nn.moe import NVFP4MoE

Model = TypeVar("Model")

_HALF_TYPES = ("bfloat16", "float16")


def load_model(
    model_class: type[Model],
    source: str | os.PathLike[str] | Checkpoint,
    *,
    dtype: Any = None,
    revision: str | None = None,
    **options: Any,
) -> Model:
    """A PaddleFormers model for inference, on the current device, with `NVFP4MoE` as its blocks.

    No float expert is ever built. The model's `save_pretrained(folder)` writes a checkpoint that
    this function loads again.

    Args:
        model_class: such as `Ernie4_5_MoeForCausalLM`.
        source: a folder, a Hugging Face id or a `Checkpoint`: NVFP4, MXFP4, or else 16-bit or
            block FP8, whose experts are quantized here.
        dtype: of the activations, and of the weights outside the MoE blocks. On a GPU the default
            is float16 if config.json says so, and else bfloat16. On the CPU it is float32, the only
            one in which Paddle runs the model there.
        revision: a hub id's branch, tag or commit.
        options: those of `NVFP4MoE.from_pretrained`, such as `precision`.

    Raises `CheckpointError`, a `ValueError`, for files that are damaged or of another model.
    """
    models.model_of(model_class)  # before anything is downloaded
    checkpoint = as_checkpoint(source, revision)
    config, dense = language_model(checkpoint.config), DenseLoader(checkpoint)
    model = models.build(model_class, config, _dtype(dtype, config), has_head=bool(dense.head))
    layers = model.model.layers
    moe_layers = [layer for layer in checkpoint.moe_layers() if layer < len(layers)]
    if not moe_layers:
        raise CheckpointError(f"{checkpoint.folder.name} has no MoE layer")
    models.require_alike_layers(config, len(layers), moe_layers)
    folder, file = checkpoint.folder, models.GENERATION_CONFIG
    generation = folder.read_json(file) if folder.find(file) else {}
    model.generation_config = models.generation_config(generation)

    # All names are checked before the first expert is read, so that a bad file fails at once.
    in_blocks, shared_widths = [], {}
    for layer in moe_layers:
        reader = MoEReader(checkpoint, layer)
        in_blocks += reader.tensors
        shared_widths[f"model.layers.{layer}.mlp"] = _shared_width(reader)
        checkpoint.shards.close()
        del layers[layer].mlp
    dense.fill(model, in_blocks)
    for layer in moe_layers:
        layers[layer].mlp = NVFP4MoE.from_pretrained(checkpoint, layer, **options)
        checkpoint.shards.close()  # pages of a mapped file count as the process's memory
        if paddle.get_device() != "cpu":
            # Later weights would be cut out of the freed chunks, and so pin them.
            paddle.device.empty_cache()
    override(model, SavesCheckpoint)
    model._origin = Origin(config, shared_widths)
    model.eval()
    return cast(Model, model)


def _shared_width(reader: MoEReader) -> int:
    down = reader.layout.shared.get("down")
    return down.shape[-1] if down else 0


def _dtype(asked: Any, config: dict[str, Any]) -> str:
    on_cpu = paddle.get_device() == "cpu"
    if asked is None:
        stored = config.get("dtype") or config.get("torch_dtype")
        return "float32" if on_cpu else stored if stored in _HALF_TYPES else "bfloat16"
    allowed = _HALF_TYPES + ("float32",) * on_cpu
    if (name := dtype_name(asked)) not in allowed:
        raise ValueError(
            f"dtype must be {' or '.join(allowed)} on {paddle.get_device()}, but is {asked!r}"
        )
    return name
