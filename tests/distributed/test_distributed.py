"""Starts the ranks_*.py scripts through Paddle's launcher, on loopback."""

import os
from pathlib import Path

import paddle
import pytest
from collective_graphs import CAN_CAPTURE, REPLAYED
from launcher import launch
from tensors import GPU


@pytest.mark.skipif(paddle.__version__ < "3", reason="needs Paddle 3")
@pytest.mark.parametrize("ranks", [2, 4] if GPU is None else [2, 8])
@pytest.mark.parametrize("kind", ["tensor", "expert"])
def test_launch(tmp_path, kind, ranks):
    launch(Path(__file__).with_name(f"ranks_{kind}_parallel.py"), ranks, tmp_path)
    if CAN_CAPTURE and (kind, os.environ.get("NVFP4_TEST_MODE")) != ("expert", "prefill"):
        assert (tmp_path / "workerlog.0").read_text().count(REPLAYED) == 2
