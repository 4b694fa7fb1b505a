"""The library of CPU and CUDA kernels."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from paddle_moe_ops._build import architectures, compiler, driver
from paddle_moe_ops._build.cache import cached, staged
from paddle_moe_ops._build.recipe import Recipe

NAME = "libpaddle_moe_kernels"
# The same for every build, so that an edit of a kernel leaves the binding as it is.
SONAME = f"{NAME}.so"
NVCC_FLAGS = ("-std=c++17", "-O3", "-Xcompiler=-fPIC,-fvisibility=hidden")
CPU_FLAGS = (*compiler.CXX_FLAGS, "-O3", "-Wall", "-Wextra")
_LINK_FLAGS = ("-shared", "-Xlinker", f"-soname={SONAME}", "-Xlinker", "--no-undefined")
# A private runtime: Paddle's may be of another CUDA version.
_CUDA_LINK_FLAGS = ("-cudart=static", "-Xlinker=--exclude-libs=libcudart_static.a")


def has_cuda(kernels: Path) -> bool:
    return "-cuda-" in kernels.name


def driver_problem(kernels: Path, *, ptx: bool = False) -> str | None:
    """The cause and the cure, if the driver is too old for the toolkit in the library's name."""
    toolkit = re.search(r"-cuda-(\d+)\.(\d+)-", kernels.name)
    return driver.too_old_for((int(toolkit[1]), int(toolkit[2])), ptx=ptx) if toolkit else None


def find_kernels() -> Path:
    """The library that came in the wheel, or else one built from the checkout."""
    return next(compiler.PACKAGE.glob(f"{NAME}-*.so"), None) or build_kernels()


def build_kernels(*, for_wheel: bool = False) -> Path:
    """Build the library, with the CUDA kernels if there is nvcc and a use for them.

    A wheel always has a use for them, since images are built on machines with no GPU.
    """
    nvcc, wanted = compiler.nvcc(), architectures.setting()
    if wanted == "none":
        return _build_for_cpu("PADDLE_MOE_OPS_ARCHS is none")
    if not nvcc:
        return _build_for_cpu("nvcc was not found")
    if not (wanted or for_wheel or driver.has_gpu()):
        return _build_for_cpu("there is no GPU, and PADDLE_MOE_OPS_ARCHS is not set")
    return _build_with_cuda(nvcc)


def cuda_sources() -> list[Path]:
    """The slow ones first, so that no core waits for one of them at the end."""
    sources = compiler.sources("cuda/**/*.cu")
    return sorted(sources, key=lambda source: "instances" not in staged(source).parts)


def nvcc_command(nvcc: str, chosen: Sequence[int]) -> list[str]:
    return [nvcc, *NVCC_FLAGS, *architectures.flags(chosen), f"-ccbin={compiler.cxx()}"]


def _cpu_commands() -> dict[Path, list[str]]:
    command = [compiler.cxx(), *CPU_FLAGS, "-Icsrc"]
    return {staged(source): command for source in compiler.sources("cpu/**/*.cc")}


def _inputs(*without: str) -> list[Path]:
    left_out = set(compiler.sources(*without))
    # This file is an input for the flags in it.
    return [*(path for path in compiler.sources("**/*") if path not in left_out), Path(__file__)]


def _build_for_cpu(reason: str) -> Path:
    return cached(
        f"{NAME}-cpu",
        lambda: Recipe(_cpu_commands(), link=[compiler.cxx(), "-pthread", *_LINK_FLAGS]),
        inputs=_inputs("binding/**/*", "cuda/**/*"),
        settings=CPU_FLAGS,
        compilers=[compiler.find_cxx()],
        note=f", for the CPU only: {reason}",
    )


def _build_with_cuda(nvcc: str) -> Path:
    toolkit, chosen = compiler.cuda_version(nvcc), architectures.choose(nvcc)

    def recipe() -> Recipe:
        for_this_machine = not architectures.setting() and driver.has_gpu()
        if for_this_machine and (problem := driver.too_old_for(toolkit)):
            raise compiler.BuildError(
                f"{problem}. To build for another machine, name its GPUs in PADDLE_MOE_OPS_ARCHS; "
                "for the CPU only, set it to none"
            )
        command = nvcc_command(nvcc, chosen)
        commands = {staged(source): [*command, "-Icsrc"] for source in cuda_sources()}
        return Recipe(commands | _cpu_commands(), link=[*command, *_CUDA_LINK_FLAGS, *_LINK_FLAGS])

    user_flags = [os.environ.get(f"NVCC_{where}_FLAGS", "") for where in ("PREPEND", "APPEND")]
    return cached(
        f"{NAME}-cuda-{compiler.dotted(toolkit)}",
        recipe,
        inputs=_inputs("binding/**/*"),
        settings=(CPU_FLAGS, architectures.flags(chosen), user_flags),
        compilers=[compiler.find_cxx(), nvcc],
        note=f", for {', '.join(f'sm_{number}' for number in chosen)}; a first build takes minutes",
    )
