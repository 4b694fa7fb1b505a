"""Runs a program that `paddle.jit.save` wrote, in a process that has built no layer."""

import subprocess
import sys
from pathlib import Path

import numpy as np

import paddle_moe_ops

LOADER = """
import sys
import numpy as np
import paddle
import paddle_moe_ops.functional

paddle.set_device("cpu")
program = paddle.jit.load(sys.argv[1] + "/model")
inputs = list(np.load(sys.argv[1] + "/inputs.npz").values())
runs = [program(*(paddle.to_tensor(x[:tokens]) for x in inputs)) for tokens in (1, 20)]
np.savez(sys.argv[1] + "/outputs.npz", *(out.numpy() for out in paddle.utils.flatten(runs)))
"""


def run_elsewhere(folder, *inputs):
    np.savez(folder / "inputs.npz", *inputs)
    root = Path(paddle_moe_ops.__file__).parents[1]
    command = [sys.executable, "-c", LOADER, str(folder)]
    return subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=300)
