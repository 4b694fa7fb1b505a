"""FastDeploy's settings as a layer sees them, and those that packed weights cannot work with."""

import os
from functools import reduce
from typing import Any

# The quantization methods that the plugin serves.
FROM_CHECKPOINT, ON_LOAD = "modelopt_fp4", "nvfp4"
TAKE_MXFP4 = "PADDLE_MOE_OPS_SERVE_MXFP4"
PRECISION = "PADDLE_MOE_OPS_SERVE_PRECISION"
EP_TRANSPORT = "PADDLE_MOE_OPS_SERVE_EP_TRANSPORT"

served: set[str] = set()  # the folders whose models have NVFP4 layers, as last configured


def setting(layer: Any, path: str) -> Any:
    """`layer.fd_config.<path>`, or None outside FastDeploy and in releases without the setting."""
    return reduce(
        lambda value, key: getattr(value, key, None), f"fd_config.{path}".split("."), layer
    )


def is_on(variable: str) -> bool:
    """As FastDeploy reads its switches: any integer but 0."""
    return bool(int(os.environ.get(variable, "0")))


def is_deterministic() -> bool:
    return is_on("FD_DETERMINISTIC_MODE")


def takes_mxfp4() -> bool:
    """Whether the plugin is to serve gpt-oss's MXFP4, for which FastDeploy has a method too."""
    value = os.environ.get(TAKE_MXFP4) or "0"
    if value not in ("0", "1"):
        raise ValueError(f"{TAKE_MXFP4} must be 0 or 1, but is {value!r}")
    return value == "1"


def served_precision(option: str | None) -> str:
    """That of `--quantization`, or else of the environment."""
    name, value = "precision", option
    if value is None:
        name, value = PRECISION, os.environ.get(PRECISION) or "w4a16"
    if value not in ("w4a16", "w4a8"):
        raise ValueError(f"{name} must be 'w4a16' or 'w4a8' in FastDeploy, but is {value!r}")
    return value


def takes_peer_memory() -> bool:
    """Whether expert parallelism is to run over peer memory."""
    value = os.environ.get(EP_TRANSPORT) or "deep_ep"
    if value not in ("deep_ep", "peer_memory"):
        raise ValueError(f"{EP_TRANSPORT} must be 'deep_ep' or 'peer_memory', but is {value!r}")
    return value == "peer_memory"


def require_servable(layer: Any, *, dense: bool, from_floats: bool) -> None:
    """Refuses at the start what would give wrong results, or fail in the middle of serving."""

    def is_set(variable: str) -> bool:
        return hasattr(layer, "fd_config") and is_on(variable)

    conflicts = {
        "FD_ENABLE_MODEL_LOAD_CACHE=1, which would store their private layout with no version": (
            is_set("FD_ENABLE_MODEL_LOAD_CACHE")
        ),
        "FD_USE_BLOCK_WISE_CUDA_GRAPH=1, which would run every linear layer on the first one's": (
            dense and is_set("FD_USE_BLOCK_WISE_CUDA_GRAPH")
        ),
        "FD_NVFP4_LOAD_BLOCKSCALE_LEAVE=1, which declares the experts' block scales swizzled": (
            not dense and not from_floats and is_set("FD_NVFP4_LOAD_BLOCKSCALE_LEAVE")
        ),
        "--dynamic-load-weight, which replaces the weights of a running model": (
            setting(layer, "load_config.dynamic_load_weight")
        ),
        "--load-choices dummy, whose random block scales may be negative": (
            setting(layer, "load_config.load_choices") == "dummy"
        ),
        "graph_opt_level above 0, whose bytecode tracer cannot follow them": (
            setting(layer, "graph_opt_config.graph_opt_level")
        ),
        "--enable-eplb, which moves the experts of a running model": (
            not dense and setting(layer, "eplb_config.enable_eplb")
        ),
        "--use-internode-ll-two-stage, which sends activations as FP8": (
            not dense and setting(layer, "parallel_config.use_internode_ll_two_stage")
        ),
    }
    for conflict, applies in conflicts.items():
        if applies:
            raise ValueError(f"packed NVFP4 weights cannot be used with {conflict}")
