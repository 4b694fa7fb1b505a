"""Starts a script on several ranks through Paddle's launcher, on loopback."""

import os
import signal
import socket
import subprocess
import sys

import paddle
import pytest
from tensors import GPU

LOOPBACK = "127.0.0.1"


def free_port():
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


def placement(ranks):
    """The launcher's arguments and environment, for ranks on the GPUs if there are any."""
    devices = ["--devices", ",".join(map(str, range(ranks)))]
    if GPU is None:
        return ["--nproc_per_node", str(ranks)], {"PADDLE_DISTRI_BACKEND": "gloo"}
    if GPU.startswith("cudart"):  # a plugin that shows one GPU as several
        backend = {"PADDLE_DISTRI_BACKEND": "xccl", "PADDLE_XCCL_BACKEND": "cudart"}
        return devices, backend | {"CUDART_DEVICES": str(ranks)}
    if paddle.device.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    return devices, {"PADDLE_DISTRI_BACKEND": "nccl", "NCCL_SOCKET_IFNAME": "lo"}


def launch(script, ranks, logs):
    arguments, backend = placement(ranks)
    command = [sys.executable, "-m", "paddle.distributed.launch", *arguments]
    command += ["--master", f"{LOOPBACK}:{free_port()}", "--host", LOOPBACK]
    command += ["--nnodes", "1", "--rank", "0", "--log_dir", logs, "--max_restart", "0", script]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "GLOO_SOCKET_IFNAME": "lo",
        "POD_IP": LOOPBACK,
        "OPENBLAS_NUM_THREADS": "1",  # or each rank's reference takes every core
        **backend,
    }
    # A session of its own, so that ranks that hang end with the launcher.
    with subprocess.Popen(command, env=environment, start_new_session=True) as launcher:
        try:
            launcher.wait(timeout=300)
        except subprocess.TimeoutExpired:
            os.killpg(launcher.pid, signal.SIGKILL)
    outputs = [(logs / f"workerlog.{rank}").read_text() for rank in range(ranks)]
    # The rank that failed may be any of them, and its end stops the others.
    report = "\n".join(f"== rank {rank}\n{text[-3000:]}" for rank, text in enumerate(outputs))
    assert all(f"rank {r} of {ranks} passed" in text for r, text in enumerate(outputs)), report
