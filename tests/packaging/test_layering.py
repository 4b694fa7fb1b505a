"""Includes and imports go one way. docs/internals/architecture.md has the order."""

from pathlib import Path

import pytest
from layering import import_faults, include_faults

ROOT = Path(__file__).parents[2]
needs_checkout = pytest.mark.skipif(not (ROOT / "csrc").is_dir(), reason="needs the sources")


@needs_checkout
def test_the_order_of_imports():
    assert list(import_faults(ROOT / "paddle_moe_ops")) == []


@needs_checkout
def test_the_order_of_includes():
    assert list(include_faults(ROOT / "csrc")) == []


def tree(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


SOUND_CSRC = {
    "common/a.h": "#include <cstdint>",
    "ops/a.h": '#include "common/a.h"',
    "cpu/a.h": '#include "ops/a.h"',
    "cuda/gemm/a.cuh": '#include "ops/a.h"',
    "cuda/moe/a.cuh": '#include "cuda/gemm/a.cuh"',
    "cuda/moe/b.cuh": '#include "cuda/moe/a.cuh"',
    "binding/a.cc": '#include "cpu/a.h"\n#include "cuda/moe/a.cuh"\n#include "paddle/phi/all.h"',
}


@pytest.mark.parametrize(
    ("file", "text", "fault"),
    [
        ("formats/b.h", '#include "ops/a.h"', "formats/b.h may not include ops/a.h"),
        ("cuda/gemm/b.cuh", '#include "cuda/moe/a.cuh"', "may not include cuda/moe/a.cuh"),
        ("cuda/ops/deep/b.cu", "  # include <cpu/a.h>", "may not include cpu/a.h"),
        ("cpu/b.cc", '#include "cuda/gemm/a.cuh"', "may not include cuda/gemm/a.cuh"),
        ("cpu/b.cc", '#include "../cuda/gemm/a.cuh"', "no path from csrc"),
        ("cpu/b.cc", "#include <paddle/extension.h>", "only binding may include Paddle"),
        ("b.h", "", "b.h is in no folder"),
        ("cuda/b.cu", "", "cuda/b.cu is in no folder"),
        ("cuda/moe/a.cuh", '#include "cuda/moe/b.cuh"', "a cycle: cuda/moe/"),
    ],
)
def test_a_faulty_include_is_found(tmp_path, file, text, fault):
    (found,) = include_faults(tree(tmp_path, SOUND_CSRC | {file: text}))
    assert fault in found


SOUND_PACKAGE = {
    "__init__.py": "",
    "functional/__init__.py": "from paddle_moe_ops.functional.b import f",
    "functional/a.py": "import numpy",
    "functional/b.py": "from paddle_moe_ops.functional import a",
    "nn/__init__.py": "from paddle_moe_ops import functional as F",
}


@pytest.mark.parametrize(
    ("file", "text", "fault"),
    [
        ("functional/c.py", "import paddle_moe_ops.nn", "c may not import paddle_moe_ops.nn"),
        ("functional/c.py", "def f():\n from paddle_moe_ops import nn", "may not import"),
        ("functional/c.py", "from ..nn import Layer", "may not import paddle_moe_ops.nn"),
        ("functional/a.py", "def f():\n from . import b", "a cycle: paddle_moe_ops.functional"),
        ("functional/a.py", "from paddle_moe_ops.functional import f", "a cycle"),
        ("utils.py", "", "paddle_moe_ops.utils has no place"),
    ],
)
def test_a_faulty_import_is_found(tmp_path, file, text, fault):
    (found,) = import_faults(tree(tmp_path, SOUND_PACKAGE | {file: text}))
    assert fault in found
