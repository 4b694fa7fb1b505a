"""The build, on a stand-in source tree that compiles in a moment."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from paddle_moe_ops import _native  # the real libraries load ahead of stand-ins of the same soname
from paddle_moe_ops._build import BuildError, binding, compiler, driver, progress
from paddle_moe_ops._build.kernels import build_kernels, find_kernels, has_cuda

EXPORT = 'extern "C" __attribute__((visibility("default")))'
TREE = {
    "common/base.h": "constexpr int kBase = 40;\n",
    "cpu/rope.cc": f'#include "common/base.h"\n{EXPORT} int rope() {{ return kBase + 1; }}\n',
    "cpu/more/rope.cc": f"{EXPORT} int more_rope() {{ return 7; }}\n",
    "cuda/ops/rope.cu": f"{EXPORT} int cuda_rope() {{ return 9; }}\n",
    "cuda/tiles/instances/slow.cu": "",
    "binding/module.cc": f'extern "C" int rope();\n{EXPORT} int bound() {{ return rope(); }}\n',
}
NVCC = compiler.nvcc()


def write(path, text, mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture(autouse=True)
def csrc(tmp_path, monkeypatch):
    """The tree, an empty cache, and a machine with neither nvcc nor a GPU."""
    root = tmp_path / "a $checkout: it's here"
    for name, text in TREE.items():
        write(root / "csrc" / name, text)
    monkeypatch.setattr(compiler, "CSRC", root / "csrc")
    monkeypatch.setenv("PADDLE_MOE_OPS_CACHE", str(tmp_path / "a $cache: it's here"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    monkeypatch.delenv("PADDLE_MOE_OPS_ARCHS", raising=False)
    set_gpus(monkeypatch, [], None)
    return root / "csrc"


def set_gpus(monkeypatch, capabilities, newest_cuda):
    monkeypatch.setattr(driver, "capabilities", lambda: capabilities)
    monkeypatch.setattr(driver, "has_gpu", lambda: bool(capabilities))
    monkeypatch.setattr(driver, "newest_cuda", lambda: newest_cuda)


@pytest.fixture
def toolkit(tmp_path):
    """Installs a stand-in for nvcc, which hands its files to the C++ compiler."""

    def install(release="13.0, V13.0.88", newest=120):
        codes = " ".join(f"sm_{n}" for n in (75, 80, 86, 87, 89, 90, 100, 120) if n <= newest)
        script = f"""#!/bin/sh
case $1 in
  --version) echo "Cuda compilation tools, release {release}" && exit ;;
  --list-gpu-code) echo {codes} && exit ;;
esac
for word; do
  shift
  case $word in
    -gencode=* | -ccbin=* | -cudart=* | -Xcompiler=* | -Xlinker=*) ;;
    *.cu) set -- "$@" -x c++ "$word" ;;
    *) set -- "$@" "$word" ;;
  esac
done
exec {compiler.cxx()} -fPIC "$@"
"""
        write(tmp_path / "cuda/bin/nvcc", script, 0o755)

    return install


@pytest.fixture
def compiled(capsys):
    """The sources that were compiled since the last call, as the progress lines name them."""
    return lambda: sorted(re.findall(r"\[\d+/\d+\] csrc/(\S+)", capsys.readouterr().err))


def call(library, function):
    return getattr(ctypes.CDLL(str(library)), function)()


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


def test_an_edit_recompiles_only_what_it_affects(csrc, compiled):
    first = build_kernels()
    assert compiled() == ["cpu/more/rope.cc", "cpu/rope.cc"]
    assert (call(first, "rope"), call(first, "more_rope")) == (41, 7)
    edit(csrc / "cpu/more/rope.cc", "7", "8")
    assert call(build_kernels(), "more_rope") == 8
    assert compiled() == ["cpu/more/rope.cc"]
    edit(csrc / "common/base.h", "40", "50")
    os.utime(csrc / "common/base.h", (1, 1))  # as from an archive
    assert call(build_kernels(), "rope") == 51
    assert compiled() == ["cpu/rope.cc"]
    assert (call(first, "rope"), call(first, "more_rope")) == (41, 7)  # it is still mapped


def test_a_deleted_file_is_gone_from_the_build(csrc):
    build_kernels()
    (csrc / "cpu/more/rope.cc").unlink()
    assert not hasattr(ctypes.CDLL(str(build_kernels())), "more_rope")
    (csrc / "common/base.h").unlink()
    with pytest.raises(BuildError, match=r"base\.h: No such file"):
        build_kernels()


def test_the_binding_outlasts_an_edit_of_the_kernels(csrc, compiled):
    first = binding.build_binding(build_kernels())
    assert "binding/module.cc" in compiled()
    edit(csrc / "cpu/rope.cc", "+ 1", "+ 2")
    assert binding.build_binding(build_kernels()) == first
    edit(csrc / "common/base.h", "40", "50")  # which the binding does not include
    kernels = build_kernels()
    binding.build_binding(kernels)
    assert compiled() == ["cpu/rope.cc"] * 2
    code = "import ctypes, sys, paddle; print([*map(ctypes.CDLL, sys.argv[1:])][1].bound())"
    assert subprocess.check_output([sys.executable, "-c", code, kernels, first]).endswith(b"52\n")


def test_a_hit_writes_nothing_and_needs_no_compiler(csrc, tmp_path, monkeypatch):
    library = build_kernels()
    before = snapshot(library.parent)
    copy = shutil.copytree(csrc, tmp_path / "copy", copy_function=shutil.copyfile)
    monkeypatch.setattr(compiler, "CSRC", copy)
    assert build_kernels() == library
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert build_kernels() == library
    assert snapshot(library.parent) == before
    edit(copy / "cpu/rope.cc", "+ 1", "+ 2")
    with pytest.raises(BuildError, match=r"install g\+\+, or set CXX"):
        build_kernels()


def test_two_checkouts_share_a_cache(csrc, tmp_path, monkeypatch, compiled):
    other = shutil.copytree(csrc, tmp_path / "other")
    edit(other / "common/base.h", "40", "50")
    for old, new in ("78", "89"):
        compiled()
        for tree, rope in ((csrc, 41), (other, 51)):
            monkeypatch.setattr(compiler, "CSRC", tree)
            edit(tree / "cpu/more/rope.cc", old, new)
            library = build_kernels()
            assert (call(library, "rope"), call(library, "more_rope")) == (rope, int(new))
    assert compiled() == ["cpu/more/rope.cc"] * 2


def test_many_builders_build_once(capsys):
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda _: call(build_kernels(), "rope"), range(8))) == [41] * 8
    assert capsys.readouterr().err.count("paddle_moe_ops: compiling") == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: bytes(len(data)),
        lambda data: data[:100] + bytes([data[100] ^ 1]) + data[101:],
    ],
    ids=["empty", "truncated", "zeros", "one bit"],
)
def test_a_damaged_library_is_rebuilt(damage, capsys):
    library = build_kernels()
    for path in [library, *library.parent.rglob("*.o")]:
        path.write_bytes(damage(path.read_bytes()))
    damaged = library.read_bytes()
    with library.open("rb") as held:
        assert build_kernels() == library
        assert held.read() == damaged  # replaced, not overwritten
    assert f"{library} is damaged" in capsys.readouterr().err
    assert call(library, "rope") == 41


def test_a_compiler_of_another_version_builds_anew(tmp_path, monkeypatch, toolkit, compiled):
    monkeypatch.setenv("PADDLE_MOE_OPS_ARCHS", "90")
    script = f'#!/bin/sh\n[ "$1" = --version ] && echo 12.1 && exit\nexec {compiler.cxx()} "$@"\n'
    write(tmp_path / "cxx", script, 0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CXX", "./cxx")
    toolkit()
    libraries = {build_kernels()}
    edit(tmp_path / "cxx", "12.1", "12.2")
    libraries.add(build_kernels())
    toolkit("13.0, V13.0.89")
    libraries.add(build_kernels())
    assert len(libraries) == 3
    assert len(compiled()) == 3 * 4


def test_a_failed_build_shows_why_and_the_next_one_goes_on(csrc, compiled):
    library = build_kernels()
    edit(csrc / "cpu/rope.cc", "kBase", "kAbsent")
    with pytest.raises(BuildError, match=r"csrc/cpu/rope\.cc:2:.*kAbsent"):
        build_kernels()
    assert list(library.parent.glob("*.so")) == [library]
    compiled()
    edit(csrc / "cpu/rope.cc", "kAbsent", "2")
    assert call(build_kernels(), "rope") == 3
    assert compiled() == ["cpu/rope.cc"]


def test_a_cache_that_cannot_be_written(csrc, monkeypatch):
    monkeypatch.setenv("PADDLE_MOE_OPS_CACHE", str(csrc / "cpu/rope.cc/cache"))
    with pytest.raises(BuildError, match="set PADDLE_MOE_OPS_CACHE"):
        build_kernels()


def test_a_library_in_the_package_is_used_as_it_is(tmp_path, monkeypatch):
    write(library := tmp_path / "package/libpaddle_moe_kernels-cuda-elsewhere.so", "")
    monkeypatch.setattr(compiler, "PACKAGE", library.parent)
    assert find_kernels() == library


def test_a_slow_file_is_not_silent(monkeypatch, capsys):
    monkeypatch.setattr(progress, "HEARTBEAT_SECONDS", 0.001)
    build_kernels()
    assert "still compiling, after" in capsys.readouterr().err


def test_the_slow_files_start_first(monkeypatch, toolkit, capsys):
    toolkit()
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    build_kernels(for_wheel=True)
    assert "[1/5] csrc/cuda/tiles/instances/slow.cu" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("setting", "gpus", "for_wheel", "newest", "expected"),
    [
        ("", [], False, 120, "the CPU only: there is no GPU"),
        ("none", [90], True, 120, "the CPU only: PADDLE_MOE_OPS_ARCHS is none"),
        ("", [], True, 120, "sm_80, sm_90;"),
        ("", [90, 90], False, 120, "sm_90;"),
        ("", [87, 103, 121], False, 120, "sm_86, sm_100, sm_120;"),
        ("", [120], False, 90, "sm_80;"),  # from PTX
        ("8.6; SM_90a,80", [120], False, 120, "sm_80, sm_86, sm_90;"),
        ("all", [], False, 90, "sm_80, sm_86, sm_89, sm_90;"),
    ],
)
def test_what_is_compiled(monkeypatch, toolkit, capsys, setting, gpus, for_wheel, newest, expected):
    toolkit(newest=newest)
    set_gpus(monkeypatch, gpus, (13, 0))
    monkeypatch.setenv("PADDLE_MOE_OPS_ARCHS", setting)
    library = build_kernels(for_wheel=for_wheel)
    assert f".so, for {expected}" in capsys.readouterr().err
    cuda = expected.startswith("sm_")
    assert (has_cuda(library), hasattr(ctypes.CDLL(str(library)), "cuda_rope")) == (cuda, cuda)


def test_an_unknown_architecture(monkeypatch, toolkit):
    toolkit()
    monkeypatch.setenv("PADDLE_MOE_OPS_ARCHS", "80,75")
    with pytest.raises(BuildError, match=r"names '75'.* list of 80, 86, 89, 90"):
        build_kernels()


def test_an_old_nvcc_matters_only_where_it_is_needed(monkeypatch, toolkit):
    toolkit("12.4, V12.4.131")
    assert not has_cuda(build_kernels())
    set_gpus(monkeypatch, [90], (13, 0))
    with pytest.raises(BuildError, match=r"too old, from CUDA 12\.4: set CUDA_HOME .* CUDA 12\.6"):
        build_kernels()


def test_an_old_driver_is_named_before_anything_is_compiled(monkeypatch, toolkit, compiled):
    toolkit()
    set_gpus(monkeypatch, [90], (12, 8))
    with pytest.raises(BuildError, match=r"up to 12\.8.* CUDA 13\.0: update the driver.* 12\.8"):
        build_kernels()
    assert compiled() == []
    toolkit("12.9, V12.9.86")  # the same major version
    assert has_cuda(build_kernels())


def test_the_driver_is_asked_through_its_library(tmp_path):
    write(
        tmp_path / "cuda.cc", f"{EXPORT} int cuDriverGetVersion(int* v) {{ return !(*v=12040); }}"
    )
    compiler.run(compiler.cxx(), "-shared", tmp_path / "cuda.cc", "-o", tmp_path / "libcuda.so.1")
    code = "from paddle_moe_ops._build import driver; print(driver.newest_cuda())"
    paths = {"LD_LIBRARY_PATH": str(tmp_path), "PYTHONPATH": str(compiler.PACKAGE.parent)}
    assert subprocess.check_output([sys.executable, "-c", code], env=paths) == b"(12, 4)\n"


@pytest.mark.parametrize(
    ("newest", "toolkit_version", "error", "expected"),
    [
        ((12, 4), "13.0", "CUDA driver version is insufficient", r"12\.4.*toolkit of CUDA 12\.6$"),
        ((11, 8), "12.6", "CUDA driver version is insufficient", r"11\.8.*update the driver$"),
        ((12, 8), "12.9", "PTX was compiled with an unsupported toolchain", r"CUDA 12\.8$"),
        ((12, 4), "13.0", "an illegal memory access", "^CUDA: an illegal memory access$"),
    ],
)
def test_an_operator_names_an_old_driver(monkeypatch, newest, toolkit_version, error, expected):
    def fail():
        raise RuntimeError(f"paddle_moe_ops RuntimeError: CUDA: {error}")

    kernels = Path(f"libpaddle_moe_kernels-cuda-{toolkit_version}-0-0.so")
    monkeypatch.setattr(_native, "_built", _native._built._replace(kernels=kernels))
    monkeypatch.setattr(_native._module, "failing", fail, raising=False)
    set_gpus(monkeypatch, [90], newest)
    with pytest.raises(RuntimeError, match=expected):
        _native.call("failing", {})


@pytest.mark.skipif(not NVCC, reason="needs nvcc")
def test_nvcc_reports_the_headers_of_every_architecture(csrc, monkeypatch, compiled):
    monkeypatch.setattr(compiler, "nvcc", lambda: NVCC)
    monkeypatch.setenv("PADDLE_MOE_OPS_ARCHS", "80,90")
    (csrc / "cuda/tiles/instances/slow.cu").unlink()
    includes = "".join(
        f'#if __CUDA_ARCH__ == {n}0\n#include "cuda/sm{n}.cuh"\n#endif\n' for n in (80, 90)
    )
    edit(csrc / "cuda/ops/rope.cu", EXPORT, includes + EXPORT)
    for n in (80, 90):
        write(csrc / f"cuda/sm{n}.cuh", "// old\n")
    assert call(build_kernels(), "cuda_rope") == 9
    for n in (80, 90):
        compiled()
        edit(csrc / f"cuda/sm{n}.cuh", "old", "new")
        build_kernels()
        assert compiled() == ["cuda/ops/rope.cu"]
