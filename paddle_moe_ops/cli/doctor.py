"""Check Paddle, CUDA, the GPUs, the build and FastDeploy, and give the cure for what is amiss.

It builds the native code if need be, and runs a small MoE on each device. FastDeploy is read
but never imported, so it cannot report its use.
"""

import platform
import re
from argparse import ArgumentParser, Namespace
from typing import NamedTuple

import numpy as np

from paddle_moe_ops import __version__, _build
from paddle_moe_ops._build import architectures, compiler
from paddle_moe_ops._integrations.fastdeploy import probe
from paddle_moe_ops.checkpoint.errors import printable
from paddle_moe_ops.cli.text import print_fact


class Gpu(NamedTuple):
    name: str
    capability: str
    driver: str


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = (
        "The exit status is 1 if anything is amiss. Having no GPU is not, and FastDeploy counts "
        "only if FD_PLUGINS names the plugin."
    )


def run(options: Namespace) -> int:
    gpus, nvcc = _find_gpus(), compiler.nvcc()
    release = re.search(r"release ([\d.]+)", compiler.ask(nvcc, "--version")) if nvcc else None
    print_fact("package", f"{__version__}, on Python {platform.python_version()}")
    print_fact("nvcc", f"{release[1]}, at {nvcc}" if release else "not found")
    for gpu in gpus:
        print_fact("GPU", f"{gpu.name}, compute capability {gpu.capability}, driver {gpu.driver}")
    if not gpus:
        print_fact("GPU", "none that nvidia-smi sees")
    try:
        problems = _check_paddle(gpus)
    except ImportError as error:  # BuildError is one, and so is a Paddle that lacks a library
        problems = [str(error)]
    problems += _check_fastdeploy(is_sound=not problems)
    for problem in problems:
        print_fact("problem", problem)
    if not problems:
        print_fact("problems", "none")
    return int(bool(problems))


def _check_paddle(gpus: list[Gpu]) -> list[str]:
    built = _build.build()
    import paddle

    cuda = f"for CUDA {paddle.version.cuda()}" if paddle.is_compiled_with_cuda() else "CPU build"
    print_fact("Paddle", f"{paddle.__version__}, {cuda}")
    print_fact("kernels", f"{'CPU and CUDA' if built.has_cuda else 'CPU only'}, {built.kernels}")
    print_fact("binding", built.binding)
    visible = paddle.device.cuda.device_count() if paddle.is_compiled_with_cuda() else 0
    problems = []
    if gpus and all(_is_too_old(gpu) for gpu in gpus):
        problems.append("the CUDA kernels need compute capability 8.0 or later: here, use the CPU")
    elif gpus:
        if not built.has_cuda:
            problems.append(
                "the kernels were built without CUDA: put nvcc on PATH or set CUDA_HOME, "
                "see that PADDLE_MOE_OPS_ARCHS is not 'none', and install again"
            )
        if old_driver := _build.driver_problem(built.kernels):
            problems.append(old_driver)
        if not paddle.is_compiled_with_cuda():
            problems.append("this Paddle has no CUDA: replace it with paddlepaddle-gpu")
        elif not visible:
            problems.append("Paddle sees no GPU: check CUDA_VISIBLE_DEVICES and the driver")
    for device in ["cpu", *(f"gpu:{i}" for i in range(0 if problems else visible))]:
        try:
            print_fact(device, f"a small MoE ran, with a relative error of {_try(device):.1e}")
        except (OSError, RuntimeError, ValueError) as error:
            problems.append(f"a small MoE failed on {device}: {error}")
    return problems


def _check_fastdeploy(*, is_sound: bool) -> list[str]:
    folder, is_selected = probe.find_fastdeploy(), probe.is_selected()
    if folder is None:
        print_fact("FastDeploy", "not installed")
        return ["FD_PLUGINS names the plugin, but this Python has no FastDeploy"] * is_selected
    print_fact("FastDeploy", printable(f"{probe.version_in(folder)}, at {folder}"))
    if not is_sound:
        print_fact("plugin", "not checked: mend the problems below first")
        return []
    obstacles = [printable(obstacle) for obstacle in probe.obstacles(folder)]
    if obstacles:
        print_fact("plugin", f"would not load: {'; '.join(obstacles)}")
    elif is_selected:
        print_fact("plugin", "would load")
    else:
        print_fact("plugin", f"would load with FD_PLUGINS={probe.PLUGIN}, but not without")
    return ["FD_PLUGINS names the plugin, but it would not load"] * (is_selected and any(obstacles))


def _is_too_old(gpu: Gpu) -> bool:
    number = gpu.capability.replace(".", "")
    return number.isdigit() and int(number) < architectures.OLDEST


def _try(device: str) -> float:
    """Run one expert, and return its error against NumPy."""
    import paddle

    from paddle_moe_ops import functional as F

    paddle.set_device(device)
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4, 64)).astype(np.float16)
    matrices = rng.normal(scale=1 / 8, size=(3, 1, 64, 64)).astype(np.float32)
    weights = [F.nvfp4_quantize(paddle.to_tensor(matrix)) for matrix in matrices]
    routing = (np.zeros((4, 1), np.int32), np.ones((4, 1), np.float32))
    out = F.fused_moe(
        paddle.to_tensor(x), F.pack_experts(*weights), *map(paddle.to_tensor, routing)
    ).numpy()
    gate, up, down = (F.nvfp4_dequantize(weight).numpy()[0].T for weight in weights)
    expected = (x @ gate / (1 + np.exp(-x @ gate)) * (x @ up)) @ down
    error = float(np.linalg.norm(out - expected) / np.linalg.norm(expected))
    if not error < 1e-3:
        raise RuntimeError(f"its relative error is {error:.1e}")
    return error


def _find_gpus() -> list[Gpu]:
    query = "--query-gpu=name,compute_cap,driver_version"
    lines = compiler.ask("nvidia-smi", query, "--format=csv,noheader").splitlines()
    return [Gpu(*fields) for line in lines if len(fields := line.rsplit(", ", 2)) == 3]
