"""Starts the ranks_*.py scripts through Paddle's launcher, on loopback."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import paddle
import pytest
from tensors import GPU

LOOPBACK = "127.0.0.1"


def free_port():
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


def launch(script, ranks, logs):
    command = [sys.executable, "-m", "paddle.distributed.launch", "--nproc_per_node", str(ranks)]
    command += ["--master", f"{LOOPBACK}:{free_port()}", "--host", LOOPBACK]
    command += ["--nnodes", "1", "--rank", "0", "--log_dir", logs, Path(__file__).parent / script]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "PADDLE_DISTRI_BACKEND": "gloo",
        "GLOO_SOCKET_IFNAME": "lo",
        "POD_IP": LOOPBACK,
    }
    # A session of its own, so that ranks that hang end with the launcher.
    with subprocess.Popen(command, env=environment, start_new_session=True) as launcher:
        try:
            launcher.wait(timeout=300)
        except subprocess.TimeoutExpired:
            os.killpg(launcher.pid, signal.SIGKILL)
    for rank in range(ranks):
        assert f"rank {rank} of {ranks} passed" in (logs / f"workerlog.{rank}").read_text()


@pytest.mark.skipif(GPU is not None or paddle.__version__ < "3", reason="needs Paddle 3 on the CPU")
@pytest.mark.parametrize("ranks", [2, 4])
def test_tensor_parallel(tmp_path, ranks):
    launch("ranks_tensor_parallel.py", ranks, tmp_path)
