"""The GPU's scheduling is pure C++, so it is tested here with no GPU."""

from pathlib import Path

from paddle_moe_ops._build import compiler


def test_schedule(tmp_path):
    source, program = Path(__file__).with_suffix(".cc"), tmp_path / "test_schedule"
    compiler.run(compiler.cxx(), "-std=c++17", "-O1", f"-I{compiler.CSRC}", source, "-o", program)
    compiler.run(program)  # raises with the text of the assertion that failed
