"""Writing a model from `load_model` as a Hugging Face folder, a layer at a time."""

import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from paddle_moe_ops import _mxfp4
from paddle_moe_ops._arrays import FLOAT_TYPES, from_paddle
from paddle_moe_ops._format import BLOCK_SIZE
from paddle_moe_ops._integrations.paddleformers.models import GENERATION_CONFIG
from paddle_moe_ops._integrations.paddleformers.parameters import Parameter, parameters_of
from paddle_moe_ops._weights.entries import GLOBAL_SCALE, INPUT_SCALE, SCALES, WEIGHT, State
from paddle_moe_ops.checkpoint import MoEConfig
from paddle_moe_ops.checkpoint.families import PROJECTIONS
from paddle_moe_ops.checkpoint.folder import expand_home
from paddle_moe_ops.checkpoint.formats import QUANT_CONFIG
from paddle_moe_ops.checkpoint.shards import INDEX, SINGLE_FILE
from paddle_moe_ops.checkpoint.writer import write_json, write_shard
from paddle_moe_ops.functional._arguments import dtype_name
from paddle_moe_ops.nn.moe import NVFP4MoE

# Keys of the source's config.json that describe what is not saved.
_STALE = (
    "text_config",
    "llm_config",
    "vision_config",
    "auto_map",
    "compression_config",
    "torch_dtype",
)


class Origin(NamedTuple):
    """What a checkpoint says and the loaded model does not."""

    config: dict[str, Any]  # the language model's part of config.json
    shared_widths: dict[str, int]  # by block, which pads its shared MLP to whole experts


class SavesCheckpoint:
    """PaddleFormers' own method knows only float experts."""

    def save_pretrained(self: Any, save_dir: str | os.PathLike[str]) -> None:
        """Write the weights and the configs to a folder that does not hold a model yet."""
        folder = expand_home(save_dir)
        for file in ("config.json", QUANT_CONFIG, INDEX, SINGLE_FILE):
            if (folder / file).exists():
                raise FileExistsError(f"{folder} has a {file} already: give another folder")
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".saving", dir=folder) as staging:
            _write(self, Path(staging))
            # config.json goes last, since no loader takes a folder without it.
            for path in sorted(Path(staging).iterdir(), key=lambda p: p.name == "config.json"):
                path.replace(folder / path.name)


def _write(model: Any, folder: Path) -> None:
    """A shard for each layer, and for each module outside the layers."""
    shards: dict[str, list[Parameter]] = defaultdict(list)
    for parameter in parameters_of(model):
        shards[".".join(next(iter(parameter.rows)).split(".")[:3])].append(parameter)
    blocks = {name: m for name, m in model.named_sublayers() if isinstance(m, NVFP4MoE)}
    file_of: dict[str, str] = {}
    size, floats = 0, {"lm_head"}
    for number, (module, parameters) in enumerate(shards.items(), 1):
        tensors = {name: part for p in parameters for name, part in p.parts().items()}
        if (name := f"{module}.mlp") in blocks:
            tensors |= _block_tensors(name, blocks[name], model._origin)
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_shard(folder / file, tensors)
        file_of |= dict.fromkeys(tensors, file)
        size += sum(array.nbytes for array in tensors.values())
        floats |= {
            name.removesuffix(f".{WEIGHT}")
            for name, array in tensors.items()
            if name.endswith(WEIGHT) and array.ndim == 2 and array.dtype in FLOAT_TYPES
        }
    write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": file_of})
    write_json(folder / GENERATION_CONFIG, model.generation_config.to_dict())
    config = {key: value for key, value in model._origin.config.items() if key not in _STALE}
    config |= {key: getattr(model.config, key) for key in ("vocab_size", "tie_word_embeddings")}
    config["dtype"] = dtype_name(model.lm_head.weight.dtype)
    config |= {key: 0 for key in ("num_nextn_predict_layers", "num_mtp_layers") if config.get(key)}
    config["quantization_config"] = _format_of([*blocks.values()]) | {"ignore": sorted(floats)}
    write_json(folder / "config.json", config)


def _format_of(blocks: list[NVFP4MoE]) -> dict[str, Any]:
    if not any(block.config.row_scales for block in blocks):
        algorithm = "NVFP4" if blocks[0].precision == "w4a4" else "W4A16_NVFP4"
        return {"quant_method": "modelopt", "quant_algo": algorithm, "group_size": BLOCK_SIZE}
    weights = {"num_bits": 4, "type": "float", "strategy": "group", "symmetric": True}
    weights |= {"group_size": _mxfp4.MX_BLOCK_SIZE, "scale_dtype": "torch.uint8"}
    return {
        "quant_method": "compressed-tensors",
        "format": "mxfp4-pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
    }


def _block_tensors(name: str, block: NVFP4MoE, origin: Origin) -> State:
    state = {key: from_paddle(value.numpy()) for key, value in block.state_dict().items()}
    if "sharding" in state:
        raise ValueError(f"{name} is one rank's share: save the model's state_dict on each rank")
    tensors = {key: array for key, array in state.items() if "_proj." not in key}
    is_ernie = origin.config["model_type"].lower() == "ernie4_5_moe"
    if is_ernie and (bias := "gate.e_score_correction_bias") in tensors:
        tensors["moe_statics.e_score_correction_bias"] = tensors.pop(bias)[None]
    for key in [key for key in state if key.endswith(f"up_proj.{INPUT_SCALE}")]:
        state[key.replace("up_proj", "gate_proj")] = state[key]  # files have it for both
    for module, matrix in _matrices(name, block.config, state, origin.shared_widths[name]):
        tensors |= {f"{module}.{key}": a for key, a in _spelled(f"{name}.{module}", matrix).items()}
    return {f"{name}.{key}": np.asarray(array, order="C") for key, array in tensors.items()}


def _matrices(name: str, c: MoEConfig, state: State, width: int) -> Iterator[tuple[str, State]]:
    """Each expert's projections, by module, with the shared experts as one MLP of `width`."""
    shared = "shared_expert" if c.shared_gate else "shared_experts"  # the first is Qwen's
    padded = c.num_shared_experts * c.intermediate_size
    for role, projection in PROJECTIONS.items():
        routed, apart = (_under(f"{m}.{projection}.", state) for m in ("experts", "shared_experts"))
        for expert in range(c.num_experts):
            yield f"experts.{expert}.{projection}", {k: v[expert, ...] for k, v in routed.items()}
        if padded:
            pieces = apart or {key: stack[c.num_experts :] for key, stack in routed.items()}
            module = f"{shared}.{projection}"
            yield module, _joined(f"{name}.{module}", pieces, int(role == "down"), width, padded)


def _under(prefix: str, state: State) -> State:
    return {key.removeprefix(prefix): v for key, v in state.items() if key.startswith(prefix)}


def _joined(name: str, pieces: State, axis: int, width: int, padded: int) -> State:
    """One matrix from a stack of its parts along `axis`, without the channels of padding."""
    matrix = {}
    for key, stack in pieces.items():
        if stack.ndim - 1 > axis:
            whole = np.concatenate(stack, axis)
            matrix[key] = whole.take(range(whole.shape[axis] * width // padded), axis)
        elif (stack == stack[0]).all():
            matrix[key] = stack[0, ...]
        else:
            raise ValueError(f"the parts of {name} differ in {key}, but a checkpoint has only one")
    return matrix


def _spelled(name: str, matrix: State) -> State:
    """As ModelOpt stores it, or for a global scale on each row, as compressed-tensors' MXFP4."""
    if SCALES not in matrix:
        return matrix
    if matrix[GLOBAL_SCALE].ndim == 0:
        return matrix | {SCALES: matrix[SCALES].view(ml_dtypes.float8_e4m3fn)}
    return {"weight_packed": matrix[WEIGHT], SCALES: _exponents(name, matrix)}


def _exponents(name: str, matrix: State) -> NDArray[np.uint8]:
    """The E8M0 bytes that a matrix was converted from."""
    scales = matrix[SCALES].view(ml_dtypes.float8_e4m3fn).astype(np.float64)
    scales *= matrix[GLOBAL_SCALE][:, None]
    exponents = scales[:, ::2].astype(ml_dtypes.float8_e8m0fnu)
    if not np.array_equal(exponents.astype(np.float64).repeat(2, axis=1), scales):
        raise ValueError(
            f"{name} is in an MXFP4 block, but its scales are not MXFP4's: "
            "save the model's state_dict instead"
        )
    return np.asarray(exponents.view(np.uint8))
