"""What the NVIDIA driver says of this machine, without starting CUDA."""

import ctypes
import re
from functools import cache
from pathlib import Path

from paddle_moe_ops._build.compiler import OLDEST_CUDA, CudaVersion, ask, dotted


@cache
def capabilities() -> list[int]:
    """The GPUs' compute capabilities, as in sm_90."""
    answer = ask("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    return [int(major + minor) for major, minor in re.findall(r"(?m)^(\d+)\.(\d)$", answer)]


def has_gpu() -> bool:
    """A container may have the device but not nvidia-smi."""
    return bool(capabilities()) or any(Path("/dev").glob("nvidia[0-9]*"))


def newest_cuda() -> CudaVersion | None:
    """The newest CUDA that the driver supports, or None if there is no driver.

    The driver's own number would mislead, as NVIDIA's cuda-compat package extends an old driver.
    """
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return None if failed else (version.value // 1000, version.value % 1000 // 10)


def too_old_for(toolkit: CudaVersion, *, ptx: bool = False) -> str | None:
    """The cause and the cure, if the driver cannot run what that toolkit compiles.

    Machine code runs on any driver of the toolkit's major version. PTX needs its minor version too.
    """
    driver = newest_cuda()
    if driver is None or driver >= (toolkit if ptx else (toolkit[0], 0)):
        return None
    cure = "update the driver"
    older = max(driver, OLDEST_CUDA)
    if older[0] == driver[0] and (older == driver or not ptx):
        cure += f", or build again with CUDA_HOME set to a toolkit of CUDA {dotted(older)}"
    return (
        f"the NVIDIA driver supports CUDA up to {dotted(driver)}, so it is too old for kernels "
        f"from CUDA {dotted(toolkit)}: {cure}"
    )
