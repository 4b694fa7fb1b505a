import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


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
