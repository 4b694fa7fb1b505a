"""Builds the native code, in two libraries.

The kernels know nothing of Paddle, so a wheel carries them compiled. The binding must match the
Paddle that loads it, so it is compiled where it runs. This package uses only Ninja and the
standard library, as pip's isolated build imports it too.
"""

from pathlib import Path
from typing import NamedTuple

from paddle_moe_ops._build.binding import build_binding, paddle_folder
from paddle_moe_ops._build.compiler import BuildError
from paddle_moe_ops._build.kernels import driver_problem, find_kernels, has_cuda

__all__ = ["BuildError", "Built", "build", "driver_problem"]


class Built(NamedTuple):
    kernels: Path
    binding: Path
    has_cuda: bool


def build() -> Built:
    """Return the libraries for the installed Paddle, compiling whatever is not in the cache."""
    paddle_folder()  # if Paddle is missing, say so before minutes of compiling
    kernels = find_kernels()
    return Built(kernels, build_binding(kernels), has_cuda(kernels))
