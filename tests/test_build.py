import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from paddle_moe_ops._build import BuildError, compiler


def test_many_builders_build_once(tmp_path, monkeypatch):
    monkeypatch.setenv("PADDLE_MOE_OPS_CACHE", str(tmp_path))
    calls = []

    def make(target):
        calls.append(target)
        target.write_text("half")
        time.sleep(0.1)
        target.write_text("whole")

    with ThreadPoolExecutor(8) as pool:
        found = pool.map(lambda _: compiler.cached("library", make).read_text(), range(8))
        assert list(found) == ["whole"] * 8
    assert len(calls) == 1


def test_a_failed_build_leaves_nothing_and_shows_why(tmp_path, monkeypatch):
    monkeypatch.setenv("PADDLE_MOE_OPS_CACHE", str(tmp_path))
    with pytest.raises(BuildError, match=r"absent\.cc: No such file"):
        compiler.cached("library", lambda out: compiler.run(compiler.cxx(), "absent.cc", "-o", out))
    assert [path.name for path in tmp_path.iterdir()] == ["lock"]


def test_messages_give_the_cure(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PADDLE_MOE_OPS_CACHE", str(tmp_path / "file" / "cache"))
    with pytest.raises(BuildError, match="set PADDLE_MOE_OPS_CACHE"):
        compiler.cached("library", print)
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(BuildError, match=r"install g\+\+, or set CXX"):
        compiler.cxx()
