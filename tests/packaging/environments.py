"""Virtual environments that know nothing of the checkout, each with a home of its own."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

TIMEOUT = 3600  # a CUDA build on a busy core


def find_python(version):
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    # A shim on PATH exists even when pyenv would refuse to run it.
    for python in [
        shutil.which(f"python{version}"),
        *pyenv.glob(f"versions/{version}.*/bin/python"),
    ]:
        if python and subprocess.run([python, "-V"], capture_output=True).returncode == 0:
            return python
    pytest.fail(f"Python {version} is neither on PATH nor in pyenv: install it, or use -k")


def finish(process, status=0):
    """What the process printed, once it has ended with that status."""
    try:
        output = process.communicate(timeout=TIMEOUT)[0]
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


class Environment:
    def __init__(self, folder, version, *, nvcc):
        self.folder = folder
        self.python = folder / "venv/bin/python"
        self.cache = folder / "home/.cache/paddle_moe_ops"
        (folder / "home").mkdir()
        subprocess.run([find_python(version), "-m", "venv", folder / "venv"], check=True)
        self.variables = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
        if not nvcc:
            self.variables["CUDA_HOME"] = str(folder / "no-toolkit")

    def pip(self, *arguments, kernels=None, status=0, **variables):
        """With the user's own home, which has pip's settings. `kernels` is the build cache."""
        variables["PADDLE_MOE_OPS_CACHE"] = str(kernels or self.folder / "kernels")
        return finish(self._start([self.python, "-m", "pip", *arguments], variables), status)

    def start(self, *arguments, under=(), **variables):
        """Python, with a cache apart from pip's, so that the kernels must come from the install."""
        home = {"HOME": str(self.folder / "home"), "XDG_CACHE_HOME": "", "PADDLE_MOE_OPS_CACHE": ""}
        return self._start([*under, self.python, *arguments], home | variables)

    def run(self, *arguments, status=0, **options):
        return finish(self.start(*arguments, **options), status)

    def _start(self, command, variables):
        return subprocess.Popen(
            command,
            cwd=self.folder,
            env=self.variables | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
