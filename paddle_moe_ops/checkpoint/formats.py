"""Telling NVFP4 and MXFP4 from the formats that look like them, by what the configs declare.

Which modules are quantized is read from the tensors, and not from the configs' exclusions. Those
come in three syntaxes, and use the modules' names in memory, which may differ from the files'.
"""

from bisect import bisect_left
from typing import Any

from paddle_moe_ops._format import BLOCK_SIZE
from paddle_moe_ops._mxfp4 import MX_BLOCK_SIZE
from paddle_moe_ops.checkpoint.config import language_model, section
from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.checkpoint.folder import Folder

QUANT_CONFIG = "hf_quant_config.json"
# Matched whole, not as prefixes: NVFP4_AWQ has tensors of the same shapes, with another meaning.
_ALGORITHMS = ("NVFP4", "W4A16_NVFP4")
_DECODED = ("FP8", "MXFP8", "FP8_PB_WO", "FP8_BLOCK_SCALES", "FP8_PER_CHANNEL_PER_TOKEN")
# By data_type. Its other 4-bit floats have block scales of another type under the same names.
_AUTO_ROUND_FORMATS = {
    **dict.fromkeys(("nv_fp", "nv_fp4", "nv_fp4_with_static_gs"), ("NVFP4", BLOCK_SIZE)),
    **dict.fromkeys(("mx_fp", "mx_fp4", "mx_fp_rceil", "mx_fp4_rceil"), ("MXFP4", MX_BLOCK_SIZE)),
}
_COMPRESSED_FORMATS = {"nvfp4-pack-quantized": "NVFP4", "mxfp4-pack-quantized": "MXFP4"}
_READABLE = "only NVFP4, MXFP4, block-FP8 and unquantized weights can be read"


class Format:
    """Refuses, by name, a checkpoint that declares something else than NVFP4, MXFP4 or block FP8.

    Attributes:
        name: such as "ModelOpt NVFP4", or None if no quantization is declared.
        allows_mxfp4: whether any weight may be MXFP4.
        fp8_block: the rows and columns under one scale, if the format is block FP8.
    """

    def __init__(self, folder: Folder | None, config: dict[str, Any]) -> None:
        self._source = folder.name if folder else "the checkpoint"
        self._modules: dict[str, Any] = {}
        self._sorted: list[str] = []  # their names and a dot: a block's are then adjacent
        own = language_model(config)
        declared = own.get("quantization_config") or own.get("compression_config")
        # This file wins: a config.json beside it may still describe the model before quantization.
        if folder and folder.find(QUANT_CONFIG):
            declared = folder.read_json(QUANT_CONFIG)
        title = f"the quantization settings of {self._source}"
        settings = section(declared, title)
        settings = section(settings.get("quantization", settings), title)
        method = str(settings.get("quant_method") or "modelopt")
        # DeepSeek-V4's settings describe its FP8 matrices alone.
        is_v4 = str(own.get("model_type")).lower() == "deepseek_v4"
        has_fp4_experts = is_v4 and str(own.get("expert_dtype") or "fp4").lower() == "fp4"
        self.fp8_block: tuple[int, int] | None = None
        if not settings:
            self.name = None
        elif method.lower().replace("_", "-") == "compressed-tensors":
            self.name = self._compressed_tensors(settings)
        elif method.lower().replace("_", "-").endswith("auto-round"):
            self.name = self._auto_round(settings)
        elif method.lower().startswith("modelopt") or "moe_quant_algo" in settings:
            self.name = self._modelopt(settings)
        elif method.lower() == "mxfp4" or (method.lower() == "fp8" and has_fp4_experts):
            self.name = "MXFP4"
        elif block := fp8_block_of(settings):
            self.name, self.fp8_block = "block FP8", block
        else:
            raise CheckpointError(f"{self._source} is quantized by {method}; {_READABLE}")
        self.allows_mxfp4 = self.name is not None and (has_fp4_experts or "MXFP4" in self.name)

    def require_nvfp4(self, block: str) -> None:
        """Under mixed precision, check what is declared of the modules in `block`."""
        prefix = f"{block}.".lower()
        # "/" is the character after ".".
        first, end = (bisect_left(self._sorted, prefix[:-1] + last) for last in "./")
        for dotted in self._sorted[first:end]:
            module = dotted[:-1]
            settings = section(self._modules[module], f"the entry of {module}")
            if str(settings.get("quant_algo")).upper() not in _DECODED:
                _require_algorithm(module, settings)

    def _modelopt(self, settings: dict[str, Any]) -> str:
        algorithm = str(settings.get("quant_algo") or settings.get("moe_quant_algo") or "").upper()
        if not algorithm and settings.get("quantized_layers"):
            algorithm = "MIXED_PRECISION"
        if not algorithm:
            raise CheckpointError(f"the quantization settings of {self._source} have no quant_algo")
        if algorithm == "MIXED_PRECISION":
            self._modules = section(
                settings.get("quantized_layers"), f"quantized_layers of {self._source}"
            )
            self._sorted = sorted(f"{module}." for module in self._modules)
        else:
            _require_algorithm(self._source, settings | {"quant_algo": algorithm})
        return f"ModelOpt {algorithm}"

    def _auto_round(self, settings: dict[str, Any]) -> str:
        data_type, bits = str(settings.get("data_type")).lower(), settings.get("bits", 4)
        name, group_size = _AUTO_ROUND_FORMATS.get(data_type, (None, None))
        if name is None or bits != 4 or settings.get("group_size", group_size) != group_size:
            raise CheckpointError(
                f"{self._source} is quantized by AutoRound as {data_type}, with {bits!r} bits in "
                f"groups of {settings.get('group_size')!r}; {_READABLE}"
            )
        for key in filter(settings.get, ("rotation_config", "hadamard_config", "transform_config")):
            raise self._rotation(key)
        return f"AutoRound {name}"

    def _rotation(self, key: str) -> CheckpointError:
        return CheckpointError(
            f"{self._source} rotates activations ({key}), which is not supported"
        )

    def _compressed_tensors(self, settings: dict[str, Any]) -> str:
        groups = section(settings.get("config_groups"), f"config_groups of {self._source}")
        formats = {
            str(section(group, name).get("format") or settings.get("format")).lower()
            for name, group in groups.items()
        } or {str(settings.get("format")).lower()}
        readable = [kind for name, kind in _COMPRESSED_FORMATS.items() if name in formats]
        if not readable:
            found = " and ".join(sorted(formats))
            raise CheckpointError(f"{self._source} is compressed-tensors' {found}; {_READABLE}")
        # Only the config shows a rotation: its tensor is stored once, perhaps in another layer.
        if _applies_at_run_time(settings.get("transform_config")):
            raise self._rotation("transform_config")
        return f"compressed-tensors {' and '.join(readable)}"


def fp8_block_of(settings: object) -> tuple[int, int] | None:
    """The size of a block, if a `quantization_config` declares block FP8."""
    if not isinstance(settings, dict) or str(settings.get("quant_method")).lower() != "fp8":
        return None
    match size := settings.get("weight_block_size"):
        case None:
            return None
        case [int(rows), int(columns)] if 0 < min(size) <= max(size) < 2**31:
            return rows, columns
    raise CheckpointError(f"weight_block_size must be two positive integers, but is {size!r}")


def _applies_at_run_time(transforms: object) -> bool:
    """Whether a transform acts on a module's input or output. Others are folded into weights."""
    if isinstance(transforms, dict):
        fields = section(transforms, "transform_config")
        if str(fields.get("location")).lower() in ("input", "output"):
            return True
        transforms = list(fields.values())
    return isinstance(transforms, list) and any(map(_applies_at_run_time, transforms))


def _require_algorithm(name: str, settings: dict[str, Any]) -> None:
    algorithm, group_size = settings.get("quant_algo"), settings.get("group_size") or BLOCK_SIZE
    if str(algorithm).upper() not in _ALGORITHMS:
        raise CheckpointError(
            f"{name} is quantized as {algorithm}; only {' and '.join(_ALGORITHMS)} can be read"
        )
    if group_size != BLOCK_SIZE:
        raise CheckpointError(
            f"{name} has group_size {group_size!r}, but NVFP4 needs the number {BLOCK_SIZE}"
        )
