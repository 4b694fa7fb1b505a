import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from paddle_moe_ops.checkpoint.transpose import copy_into


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (1, 1), (256, 130), (600, 257)], ids=str)
@pytest.mark.parametrize("step", [1, 2], ids=["plain", "interleaved"])
def test_a_transposed_matrix_is_copied_to_its_place_alone(dtype, shape, step):
    matrix = np.random.default_rng(0).integers(1, 256, shape).astype(dtype).T[::step]
    expected = np.pad(matrix, 1)
    actual = np.zeros(expected.shape, dtype)
    copy_into(actual[1:-1, 1:-1], matrix)
    np.testing.assert_array_equal(actual, expected)


def test_memory_while_loading(device):
    script = Path(__file__).with_name("measure_loading.py")
    command = [sys.executable, script, "--device", device, "--sizes", "32", "1024", "512"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
    assert done.returncode == 0, done.stderr
    sizes = json.loads(next(line for line in done.stdout.splitlines() if line.startswith("{")))
    assert sizes["host_peak_bytes"] < 1.2 * sizes["file_bytes"] / 3
    if sizes["packed_bytes"] == 0:
        pytest.skip(f"this Paddle does not count what it allocates on {device}")
    assert sizes["packed_bytes"] == pytest.approx(sizes["file_bytes"], rel=0.01)
    assert sizes["device_peak_bytes"] <= 2 * sizes["packed_bytes"]
