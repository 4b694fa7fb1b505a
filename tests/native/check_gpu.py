"""Runs the CUDA kernels under compute-sanitizer, and through graph replays and simulated ranks."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from paddle_moe_ops._build import compiler, kernels
from paddle_moe_ops._build.cache import cached, staged
from paddle_moe_ops._build.recipe import Recipe

HERE = Path(__file__).parent
CHECKS = ["memcheck", "synccheck", "racecheck", "replays", "ranks"]
# The GPU's own kernels, then mma.sync within the least shared memory.
ARCHITECTURES = ["", "sm_86"]


def build(nvcc, source, library):
    command = [nvcc, "-std=c++17", "-O1", "-arch=sm_80", f"-ccbin={compiler.cxx()}"]
    recipe = Recipe(
        {staged(source): [*command, "-Icsrc", "-x", "cu"]}, link=command, libraries=[str(library)]
    )
    inputs = [source, *sorted(HERE.glob("*.h")), *compiler.sources("**/*.h", "**/*.cuh")]
    return cached(
        source.stem,
        lambda: recipe,
        inputs=[*inputs, Path(__file__)],
        settings=(),
        compilers=[compiler.cxx(), nvcc],
        suffix="",
    )


def commands_of(check, architecture, sanitizer, cases, replays, ranks):
    """By title."""
    if check in ("replays", "ranks"):
        return {check: [replays if check == "replays" else ranks]}
    tool = [sanitizer, "--tool", check, "--error-exitcode", "1", "--print-limit", "20"]
    watched = [*tool, cases, "core" if architecture else "all"]
    if check == "racecheck":  # by far the slowest
        return {check: watched}
    return {check: [*watched, "full"], f"{check} of ranks": [*tool, ranks, "6"]}


def outcome_of(command, settings, seconds):
    # In a group of its own, so that a kernel that hangs does not outlive the tool that watches it.
    with subprocess.Popen(command, env=os.environ | settings, start_new_session=True) as process:
        try:
            return "FAILED" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            return "TIMED OUT"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checks", nargs="*", choices=CHECKS, default=CHECKS, help="none: build")
    parser.add_argument("--timeout", type=float, default=60, help="seconds for each run")
    options = parser.parse_args()
    nvcc = compiler.nvcc() or sys.exit("nvcc was not found: put it on PATH, or set CUDA_HOME")
    library = kernels.find_kernels()
    sources = "every_kernel.cc", "replays.cu", "simulated_ranks.cu"
    programs = [build(nvcc, HERE / name, library) for name in sources]
    sanitizer = shutil.which("compute-sanitizer") or shutil.which(
        Path(nvcc).with_name("compute-sanitizer")
    )
    if not sanitizer and set(options.checks) - {"replays", "ranks"}:
        sys.exit("compute-sanitizer was not found: install it with the CUDA toolkit")

    links = tempfile.TemporaryDirectory()  # the programs look for the library by its soname
    Path(links.name, kernels.SONAME).symlink_to(library)
    libraries = os.pathsep.join(filter(None, [links.name, os.getenv("LD_LIBRARY_PATH")]))
    results = []
    for check in options.checks:
        for architecture in ARCHITECTURES:
            commands = commands_of(check, architecture, sanitizer, *programs)
            settings = {
                "LD_LIBRARY_PATH": libraries,
                "PADDLE_MOE_OPS_FORCE_ARCH": architecture,
                "PADDLE_MOE_OPS_FORCE_KERNEL": "",
            }
            for title, command in commands.items():
                name, start = f"{title} as {architecture or 'this GPU'}", time.monotonic()
                print(f"\n== {name}", flush=True)
                outcome = outcome_of(command, settings, options.timeout)
                results.append((name, outcome, time.monotonic() - start))
    for name, outcome, seconds in results:
        print(f"{name}: {outcome} in {seconds:.0f} s")
    return any(outcome != "passed" for _, outcome, _ in results)


if __name__ == "__main__":
    sys.exit(main())
