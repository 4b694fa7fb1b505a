"""Installs the package as users do. Slow, so only `./run installs` collects this file."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from functools import cache
from pathlib import Path

import pytest
from environments import Environment, finish

from paddle_moe_ops._build import compiler

ROOT = Path(__file__).parents[2]
MAIN_JOB = (ROOT / "examples/run_checkpoint.py", "--device", "cpu")
IMPORT = ("-c", "import paddle_moe_ops.nn")
PADDLE, OLDER_PADDLE = "3.3.1", "3.2.2"

# Each source, each Python and each state of nvcc at least once, with one CUDA build.
CASES = {
    "sdist-3.13-cpu": ("sdist", "3.13", False),
    "git-3.10-cpu": ("git", "3.10", False),
    "wheel-3.10-cuda": ("wheel", "3.10", True),
}


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installs")
    yield folder
    shutil.rmtree(folder)  # gigabytes, which pytest would keep


@pytest.fixture(scope="module")
def kernels(work):
    """The cache of pip's builds. Its key covers every source, so sharing it hides no lost file."""
    return Path(os.environ.get("PADDLE_MOE_OPS_CACHE") or work / "kernels").resolve()


@pytest.fixture(scope="module")
def sdist(work):
    command = [sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", work]
    subprocess.run(command, cwd=ROOT, check=True)
    return next(work.glob("*.tar.gz"))


@pytest.fixture(scope="module")
def new_environment(work):
    def make(name, version, *, nvcc=False):
        assert not nvcc or compiler.nvcc(), "nvcc is missing: set CUDA_HOME, or use -k 'not cuda'"
        return Environment(Path(tempfile.mkdtemp(prefix=name, dir=work)), version, nvcc=nvcc)

    return make


@pytest.fixture(scope="module")
def wheel(new_environment, sdist, kernels):
    """Built from the sdist, and by another Python than the one of its case."""

    @cache
    def build(nvcc):
        builder = new_environment(f"builder-{nvcc}", "3.13", nvcc=nvcc)
        builder.pip("wheel", "--no-deps", "--no-cache-dir", sdist, kernels=kernels)
        return next(builder.folder.glob("*.whl"))

    return build


@pytest.fixture(scope="module")
def installed(new_environment, sdist, wheel, kernels):
    @cache
    def install(case):
        source, version, nvcc = CASES[case]
        environment = new_environment(case, version, nvcc=nvcc)
        if source == "git":  # Python 3.10's pip cannot parse an extra beside such a URL
            packages = [f"git+{ROOT.as_uri()}", f"paddlepaddle=={PADDLE}"]
        else:
            packages = [f"{wheel(nvcc) if source == 'wheel' else sdist}[cpu]"]
        environment.pip("install", "--no-compile", *packages, kernels=kernels)
        return environment

    return install


def tracked(*paths):
    listing = subprocess.check_output(["git", "ls-files", *paths], cwd=ROOT, text=True)
    return set(listing.splitlines())


def compiled(output):
    return re.findall(r"paddle_moe_ops: compiling (\w+)-", output)


def test_the_sdist_holds_the_sources(sdist):
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    needed = tracked("paddle_moe_ops", "csrc") | {"pyproject.toml", "setup_ops.py", "README.md"}
    assert needed <= names


def test_the_wheel_holds_the_package_its_sources_and_the_kernels(wheel):
    with zipfile.ZipFile(wheel(False)) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    needed = tracked("paddle_moe_ops") | {f"paddle_moe_ops/{name}" for name in tracked("csrc")}
    assert needed <= names
    (library,) = names - needed
    assert re.fullmatch(r"paddle_moe_ops/libpaddle_moe_kernels-cpu-\w+-\w+\.so", library)


def test_no_paddle(new_environment, wheel):
    environment = new_environment("no-paddle", "3.13")
    environment.pip("install", "--no-compile", wheel(False))
    packages = ("functional", "nn", "compat", "distributed", "quantization")
    commands = [("-c", f"import paddle_moe_ops.{package}") for package in packages]
    quantize = ("quantize", ROOT / "tests/data/checkpoints/mixtral_bf16", "quantized")
    commands += [("-m", "paddle_moe_ops", *job) for job in (["build"], ["doctor"], quantize)]
    for command in commands:
        assert "install paddlepaddle-gpu, or paddlepaddle" in environment.run(*command, status=1)


def test_no_compiler(installed, sdist, tmp_path):
    environment = installed("sdist-3.13-cpu")
    empty = {"PATH": str(tmp_path), "CXX": "g++"}
    at_install = environment.pip("wheel", "--no-deps", "--no-cache-dir", sdist, status=1, **empty)
    at_import = environment.run(*IMPORT, status=1, PADDLE_MOE_OPS_CACHE=str(tmp_path), **empty)
    assert "install g++, or set CXX" in at_install
    assert "install g++, or set CXX" in at_import


def test_eight_ranks_build_once(installed):
    environment = installed("sdist-3.13-cpu")
    shutil.rmtree(environment.cache, ignore_errors=True)
    ranks = [environment.start(*IMPORT) for _ in range(8)]
    assert compiled("".join(map(finish, ranks))) == ["paddle_moe_binding"]


def test_a_read_only_home(installed, tmp_path):
    environment = installed("sdist-3.13-cpu")
    tmp_path.chmod(0o555)
    # Root writes anywhere, unless it gives up that right.
    under = ("setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override")
    options = {"HOME": str(tmp_path), "under": under if os.geteuid() == 0 else ()}
    assert "set PADDLE_MOE_OPS_CACHE" in environment.run(*IMPORT, status=1, **options)
    environment.run(*MAIN_JOB, PADDLE_MOE_OPS_CACHE=str(environment.cache), **options)


@pytest.mark.parametrize("case", CASES)
def test_the_main_job(installed, case):
    environment = installed(case)
    assert "relative to transformers" in environment.run(*MAIN_JOB)
    kind = "CPU and CUDA" if CASES[case][2] else "CPU only"
    built = environment.run("-m", "paddle_moe_ops", "build")
    assert f"kernels ({kind}): {environment.folder / 'venv'}" in built


def test_the_entry_point_and_the_subpackages(installed):
    code = """
from importlib.metadata import entry_points
from paddle_moe_ops import checkpoint, cli, compat, distributed, functional, nn, quantization
(plugin,) = entry_points(group="fastdeploy.model_register_plugins")
print(plugin.name, plugin.load().__name__)
"""
    assert "paddle_moe_ops register" in installed("sdist-3.13-cpu").run("-c", code)


def test_a_changed_paddle_gets_its_own_binding(installed):
    environment = installed("git-3.10-cpu")
    assert f"with Paddle {PADDLE}" in environment.run(*MAIN_JOB)
    try:
        environment.pip("install", "--no-compile", f"paddlepaddle=={OLDER_PADDLE}")
        changed = environment.run(*MAIN_JOB)
    finally:
        environment.pip("install", "--no-compile", f"paddlepaddle=={PADDLE}")
    assert f"with Paddle {OLDER_PADDLE}" in changed
    assert compiled(changed) == ["paddle_moe_binding"]
    assert compiled(environment.run(*MAIN_JOB)) == []
