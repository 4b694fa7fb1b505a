"""The library that registers the kernels with the installed Paddle."""

import importlib.util
import os
import re
import subprocess
import sysconfig
from pathlib import Path

from paddle_moe_ops._build import compiler
from paddle_moe_ops._build.cache import cached, staged
from paddle_moe_ops._build.kernels import has_cuda
from paddle_moe_ops._build.recipe import Recipe

_FLAGS = (*compiler.CXX_FLAGS, "-O2", "-Wall", "-DPADDLE_WITH_CUSTOM_KERNEL")


def paddle_folder() -> Path:
    spec = importlib.util.find_spec("paddle")
    if spec is None or spec.origin is None:
        raise compiler.BuildError(
            "Paddle is not installed: install paddlepaddle-gpu, or paddlepaddle for the CPU"
        )
    return Path(spec.origin).parent


def cuda_include_flags(paddle: Path) -> list[str]:
    """Paddle's GPU headers include CUDA's: the toolkit's, or those that pip put beside Paddle."""
    if nvcc := compiler.nvcc():
        # nvcc may be a wrapper script far from its toolkit, so ask it.
        ask = [nvcc, "--dryrun", "-E", "-x", "cu", os.devnull]
        answer = subprocess.run(ask, capture_output=True, text=True, check=False).stderr
        folders = [Path(found) for found in re.findall(r'INCLUDES="-I([^"]+)"', answer)]
        folders = folders or [Path("/usr/include")]
    else:
        folders = sorted(paddle.parent.glob("nvidia/*/include"))
    if not any((folder / "cuda_runtime.h").is_file() for folder in folders):
        raise compiler.BuildError("CUDA's headers were not found: set CUDA_HOME to a CUDA toolkit")
    return [f"-idirafter{path}" for folder in folders for path in (folder, folder / "cccl")]


def binding_command(paddle: Path, *, cuda_kernels: bool, gpu_wheel: bool, major: int) -> list[str]:
    python = Path(sysconfig.get_paths()["include"])
    if not (python / "Python.h").is_file():
        raise compiler.BuildError(f"Python.h is not in {python}: install python3-dev")
    command = [compiler.cxx(), *_FLAGS]
    command += [
        f"-isystem{p}" for p in (paddle / "include", paddle / "include/third_party", python)
    ]
    command.append(f"-DMOE_PADDLE_MAJOR={major}")
    if cuda_kernels:
        command.append("-DMOE_WITH_CUDA")
        if gpu_wheel:
            command += ["-DMOE_GPU_WHEEL", *cuda_include_flags(paddle)]
    return command


def build_binding(kernels: Path) -> Path:
    """The binding for any kernels library of this kind, as they all have the same soname."""
    folder = paddle_folder()

    def recipe() -> Recipe:
        import paddle

        command = binding_command(
            folder,
            cuda_kernels=has_cuda(kernels),
            gpu_wheel=paddle.is_compiled_with_cuda(),
            major=int(paddle.version.major) or 3,  # development builds say 0
        )
        return Recipe(
            {staged(source): [*command, "-Icsrc"] for source in compiler.sources("binding/*.cc")},
            link=[compiler.cxx(), "-shared", "-Wl,--no-as-needed"],
            # No search path is recorded: both libraries are loaded before this one.
            libraries=[str(kernels), f"-L{folder / 'base'}", "-l:libpaddle.so"],
        )

    # The version file names the release, its commit and the CUDA that it was built for.
    paddle_build = (folder / "version" / "__init__.py").read_bytes()
    return cached(
        "paddle_moe_binding",
        recipe,
        # This file is an input for the flags in it.
        inputs=[*compiler.sources("**/*.h", "binding/**/*"), Path(__file__)],
        settings=(_FLAGS, has_cuda(kernels), paddle_build, sysconfig.get_config_var("SOABI")),
        compilers=[compiler.find_cxx()],
    )
