"""The entry point that `FD_PLUGINS=paddle_moe_ops` selects.

If importing a plugin fails, FastDeploy serves without it. An error from calling one stops the
process. So all that can fail, above all the build, is imported inside `register`.
"""

import logging

from paddle_moe_ops import __version__

_log = logging.getLogger("paddle_moe_ops")


def register() -> None:
    try:
        import paddle

        from paddle_moe_ops import _native
        from paddle_moe_ops._integrations.fastdeploy import logs, wrappers
        from paddle_moe_ops.quantization import NVFP4Config

        if paddle.device.get_device() != "cpu" and not _native.HAS_CUDA:
            raise RuntimeError("it was built without nvcc, so it has no GPU kernels")
        wrappers.install(NVFP4Config)
        logs.send_to_fastdeploy()
    except Exception as error:
        raise RuntimeError(
            f"the FastDeploy plugin paddle_moe_ops cannot start: {error}\n"
            "`python -m paddle_moe_ops doctor` checks the installation."
        ) from error
    _log.info("paddle_moe_ops %s serves the quantization methods modelopt_fp4, nvfp4", __version__)
