"""The library that registers the kernels with the installed Paddle."""

import importlib.util
import os
import re
import subprocess
import sysconfig
from pathlib import Path

from paddle_moe_ops._build import compiler
from paddle_moe_ops._build.kernels import has_cuda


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
    command = [compiler.cxx(), *compiler.CXX_FLAGS, "-O2", "-Wall", "-DPADDLE_WITH_CUSTOM_KERNEL"]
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
    folder = paddle_folder()
    import paddle

    # The version file names the release, its commit and the CUDA that it was built for.
    inputs = [*compiler.sources("*.h", "format/*", "*/api.h", "binding/*"), Path(__file__)]
    inputs.append(folder / "version" / "__init__.py")
    key = compiler.fingerprint(inputs, kernels.name, sysconfig.get_config_var("SOABI"))

    def make(target: Path) -> None:
        command = binding_command(
            folder,
            cuda_kernels=has_cuda(kernels),
            gpu_wheel=paddle.is_compiled_with_cuda(),
            major=int(paddle.version.major) or 3,  # development builds say 0
        )
        jobs = [(source, command) for source in compiler.sources("binding/*.cc")]
        objects = compiler.compile_all(jobs, target.parent)
        # No search path is recorded: both libraries are loaded before this one.
        libraries = (kernels, f"-L{folder / 'base'}", "-l:libpaddle.so")
        compiler.run(
            command[0], "-shared", *objects, "-Wl,--no-as-needed", *libraries, "-o", target
        )

    return compiler.cached(f"paddle_moe_binding-{key}.so", make)
