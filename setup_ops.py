"""Builds the native code.

`python setup_ops.py` builds it for the installed Paddle, ahead of the first import. pip calls
`get_build_hook`, which puts the kernels in the wheel; the binding waits for the user's Paddle.
"""

import sys
import sysconfig
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent))

from paddle_moe_ops._build.kernels import build_kernels


def get_build_hook() -> type:
    from hatchling.builders.hooks.plugin.interface import BuildHookInterface

    class KernelsHook(BuildHookInterface):  # type: ignore[type-arg]
        def initialize(self, version: str, build_data: dict[str, Any]) -> None:
            if version == "editable":  # a checkout builds on import, so that edits take effect
                return
            kernels = build_kernels(for_wheel=True)
            build_data["force_include"][str(kernels)] = f"paddle_moe_ops/{kernels.name}"
            build_data["force_include"]["csrc"] = "paddle_moe_ops/csrc"
            build_data["pure_python"] = False
            build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_")

    return KernelsHook


if __name__ == "__main__":
    # Not at the top: pip's isolated build has none of the package's dependencies.
    from paddle_moe_ops.cli import main

    sys.exit(main(["build"]))
