import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from paddle_moe_ops._build import BuildError, architectures, compiler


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


@pytest.mark.parametrize(
    ("setting", "gpus", "newest", "expected"),
    [
        ("", [90, 90], 120, [90]),
        ("", [87, 103, 121], 120, [86, 100, 120]),
        ("", [120], 90, [80]),  # from PTX
        ("", [], 120, [80, 90]),
        ("8.6; sm_90a,80", [120], 120, [80, 86, 90]),
        ("all", [], 90, [80, 86, 89, 90]),
    ],
)
def test_architectures(tmp_path, monkeypatch, setting, gpus, newest, expected):
    codes = " ".join(f"sm_{n}" for n in (75, 80, 86, 87, 89, 90, 100, 120) if n <= newest)
    nvcc = tmp_path / "nvcc"
    nvcc.write_text(f"#!/bin/sh\necho {codes}\n")
    nvcc.chmod(0o755)
    monkeypatch.setattr(architectures, "present", lambda: gpus)
    monkeypatch.setenv("PADDLE_MOE_OPS_ARCHS", setting)
    assert architectures.choose(str(nvcc)) == expected
    monkeypatch.setenv("PADDLE_MOE_OPS_ARCHS", "80,75")
    with pytest.raises(BuildError, match=r"names '75'.* list of 80, 86, 89, 90"):
        architectures.choose(str(nvcc))
