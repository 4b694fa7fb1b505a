"""What the plugin tells FastDeploy's users, and where."""

import importlib
import logging
from typing import Any

from paddle_moe_ops._integrations.fastdeploy.names import is_moe

_log = logging.getLogger(__name__)


class _ToConsole(logging.Handler):
    """FastDeploy's console logger writes to a file, and to the terminal or the worker's log."""

    def emit(self, record: logging.LogRecord) -> None:
        importlib.import_module("fastdeploy.utils").console_logger.handle(record)


def send_to_fastdeploy() -> None:
    """The root logger will not do: in a server it has no handler."""
    package = logging.getLogger("paddle_moe_ops")
    package.handlers = [_ToConsole()]
    package.setLevel(logging.INFO)
    package.propagate = False


def report_loaded(model: Any) -> None:
    layers = [layer for layer in model.sublayers() if hasattr(layer, "nvfp4_packed")]
    if not layers:
        return
    size = sum(
        int(parameter.size) * parameter.element_size()
        for layer in layers
        for name, parameter in layer.named_parameters()
        if name.startswith("nvfp4_packed")
    )
    experts = sum(map(is_moe, layers))
    configs = [layer.quant_method.quant_config for layer in layers]
    on_load = sum(config.quantize_on_load for config in configs)
    _log.info(
        f"paddle_moe_ops loaded {experts} MoE layers and {len(layers) - experts} linear layers as "
        f"NVFP4 ({configs[0].precision.upper()}), {on_load} of them quantized on load: "
        f"{size:,} bytes ({size / 2**30:.2f} GiB) on this rank"
    )
    parallel = next((layer for layer in layers if is_moe(layer) and layer.ep_size > 1), None)
    if parallel is not None:
        _log.info(
            f"paddle_moe_ops runs expert parallelism on {parallel.ep_size} ranks, "
            f"with the transport {parallel.quant_method.transport}"
        )
