"""Which layers are NVFP4, and where their weights come from."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from paddle_moe_ops._format import BLOCK_SIZE, require_method
from paddle_moe_ops._integrations.fastdeploy import names, routing
from paddle_moe_ops._integrations.fastdeploy.checkpoint_index import (
    CheckpointIndex,
    StoredLayer,
    find_shards,
)
from paddle_moe_ops._integrations.fastdeploy.restatement import restatement_of
from paddle_moe_ops._integrations.fastdeploy.settings import (
    FROM_CHECKPOINT,
    ON_LOAD,
    served,
    served_precision,
    setting,
)
from paddle_moe_ops.checkpoint.errors import CheckpointError
from paddle_moe_ops.checkpoint.formats import Format
from paddle_moe_ops.quantization.linear import NVFP4LinearMethod
from paddle_moe_ops.quantization.moe import NVFP4MoEMethod

_OPTIONS = ("quantize_dense", "ignore", "method", "precision")
_EXCLUSIONS = ("ignore", "exclude_modules", "modules_to_not_convert")
# Routers and the head, which need their precision; and layers that FastDeploy loads or reads
# in ways of its own.
_ALWAYS_FLOAT = ("gate", "router", "weights_proj", "lm_head", "kv_b_proj", "qkvg_proj")
# This layer's loader interleaves the rows of q, k and v, so we could not tell which global scale
# belongs to which row.
_INTERLEAVED = "PaddleFormersQKVParallelLinear"


class NVFP4Config:
    """Hands a model's layers their methods.

    Args:
        quantize_on_load: the checkpoint is 16-bit or block FP8, and its routed experts are to be
            quantized.
        quantize_dense: with that, the linear layers are too, the shared experts among them.
        exclude_modules: names, shell wildcards or `re:` patterns of modules that stay 16-bit. They
            are not consulted where the files of an NVFP4 checkpoint can tell.
        method: of quantizing on load, as for `nvfp4_quantize`.
        precision: "w4a16" or "w4a8". By default `PADDLE_MOE_OPS_SERVE_PRECISION`, or else "w4a16".
    """

    # FastDeploy's norms and activations read these three from any config.
    quant_round_type, quant_max_bound, quant_min_bound = 1, 6, -6
    # False even when quantizing on load. With True, FastDeploy would call
    # `process_weights_after_loading` on half-loaded layers and not at the end, so a missing tensor
    # would go unseen.
    is_checkpoint_bf16 = False

    def __init__(
        self,
        *,
        quantize_on_load: bool = False,
        quantize_dense: bool = False,
        exclude_modules: Iterable[str] = (),
        method: str = "nearest",
        precision: str | None = None,
    ) -> None:
        if not isinstance(quantize_dense, bool):
            raise TypeError(f"quantize_dense must be true or false, but is {quantize_dense!r}")
        if quantize_dense and not quantize_on_load:
            raise ValueError("quantize_dense needs quantize_on_load")
        require_method(method)
        if method != "nearest" and not quantize_on_load:
            raise ValueError(f"the method {method!r} needs quantize_on_load")
        self.quantize_on_load, self.method = quantize_on_load, method
        self.quantize_dense, self.precision = quantize_dense, served_precision(precision)
        self.exclude_modules = _patterns("exclude_modules", exclude_modules)
        # By folder, since a draft model has its own but shares this config.
        self._stored: dict[str, dict[str, StoredLayer] | None] = {}

    def name(self) -> str:
        return ON_LOAD if self.quantize_on_load else FROM_CHECKPOINT

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "NVFP4Config":
        """From a `quantization_config`, an hf_quant_config.json, or `--quantization`."""
        chosen = config.get("quantization")
        settings = chosen if isinstance(chosen, dict) else config
        excluded = [p for key in _EXCLUSIONS for p in _patterns(key, settings.get(key) or ())]
        if chosen == ON_LOAD:
            if unknown := sorted(config.keys() - {"quantization", "is_quantized", *_OPTIONS}):
                raise ValueError(f"{ON_LOAD} has the options {_OPTIONS}, but got {unknown}")
            options = {key: config[key] for key in _OPTIONS if key in config and key != "ignore"}
            return cls(quantize_on_load=True, exclude_modules=excluded, **options)
        if chosen == FROM_CHECKPOINT and "quant_algo" not in config:
            raise ValueError(
                f"{FROM_CHECKPOINT} needs an NVFP4 checkpoint; "
                f"--quantization {ON_LOAD} quantizes a 16-bit one as it loads"
            )
        declared = Format(None, {"quantization_config": {"quantization": settings}})
        if declared.name is None:
            raise ValueError("the config declares no quantization")
        if (declared.allows_mxfp4 or declared.fp8_block) and "NVFP4" not in declared.name:
            raise CheckpointError(f"the config declares {declared.name}, not NVFP4")
        return cls(exclude_modules=excluded, precision=config.get("precision"))

    def get_quant_method(self, layer: Any) -> NVFP4MoEMethod | NVFP4LinearMethod | None:
        """None for a layer that stays 16-bit."""
        if names.is_moe(layer):
            if self.is_nvfp4(layer):
                return NVFP4MoEMethod(self)
            routing.require_fastdeploys(layer)
        elif hasattr(layer, "weight_shape") and self.is_nvfp4(layer):
            return NVFP4LinearMethod(self)
        return None

    def is_nvfp4(self, layer: Any) -> bool:
        """Whether an MoE or linear layer gets one of our methods."""
        name, is_moe = names.name_of(layer), names.is_moe(layer)
        folder = setting(layer, "model_config.model")
        if self.quantize_on_load:
            if folder:
                served.add(str(folder))  # a draft model's own too, lest its FP8 lose its scales
            if not is_moe and (
                not self.quantize_dense
                or any(size % BLOCK_SIZE for size in layer.weight_shape)
                or type(layer).__name__ == _INTERLEAVED
            ):
                return False
        elif (stored := self._stored_in(folder)) is not None:
            # Experts that the files lack get our method, which reports them as missing.
            is_nvfp4, experts = stored.get(name, StoredLayer(is_moe))
            if is_moe and not is_nvfp4:
                is_split = Path(folder, "rank0").is_dir()  # and so may hold only that rank's
                if experts < (count := layer.num_local_experts if is_split else layer.num_experts):
                    raise CheckpointError(
                        f"{folder} has {experts} of the {count} experts of {name}"
                    )
            return is_nvfp4
        return name.rpartition(".")[2] not in _ALWAYS_FLOAT and not names.is_excluded(
            layer, self.exclude_modules
        )

    def _stored_in(self, folder: str | None) -> dict[str, StoredLayer] | None:
        if not folder:
            return None
        if folder not in self._stored:
            shards = find_shards(folder)
            index = CheckpointIndex(shards, restatement_of(folder)) if shards else None
            self._stored[folder] = index.layers() if index else None
        return self._stored[folder]


def _patterns(name: str, value: Any) -> list[str]:
    patterns = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else None
    if patterns is None or not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"{name} must be a list of module names or patterns, but is {value!r}")
    return patterns
