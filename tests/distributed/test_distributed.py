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


@pytest.mark.skipif(paddle.__version__ < "3", reason="needs Paddle 3")
@pytest.mark.parametrize("ranks", [2] if GPU is None else [2, 8])
def test_peer_memory(tmp_path, ranks):
    """The CPU must refuse it."""
    launch(Path(__file__).with_name("ranks_peer_memory.py"), ranks, tmp_path)


@pytest.mark.skipif(paddle.__version__ < "3" or GPU is None, reason="needs Paddle 3 and a GPU")
@pytest.mark.parametrize(
    ("ranks", "fault", "cause"),
    [(2, "refuses", "make the call"), (2, "killed", "answer"), (8, "killed", "answer")],
)
def test_a_rank_that_fails_the_others_is_named(tmp_path, monkeypatch, ranks, fault, cause):
    monkeypatch.setenv("NVFP4_TEST_FAULT", fault)
    launch(Path(__file__).with_name("ranks_peer_faults.py"), ranks, tmp_path)
    for rank in range(ranks - 1):
        line = f"rank {rank} of ep_group has stopped, because rank {ranks - 1} did not {cause}"
        assert f"paddle_moe_ops: {line}" in (tmp_path / f"workerlog.{rank}").read_text()
