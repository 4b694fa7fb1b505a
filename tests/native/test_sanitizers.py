"""The CPU kernels under AddressSanitizer and UBSan, which end the program at their first report."""

from pathlib import Path

from isas import CPU_ISAS

from paddle_moe_ops._build import compiler
from paddle_moe_ops._build.recipe import Recipe

SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]


def test_every_cpu_kernel_is_clean(tmp_path, monkeypatch):
    command = [compiler.cxx(), "-std=c++17", "-g1", "-pthread", *SANITIZERS]
    sources = [Path(__file__).with_name("every_kernel.cc"), *compiler.sources("cpu/**/*.cc")]
    commands = dict.fromkeys(sources, (*command, f"-I{compiler.CSRC}"))
    program = Recipe(commands, link=command).run(tmp_path)
    monkeypatch.setenv("PADDLE_MOE_OPS_NUM_THREADS", "3")
    compiler.run(program)  # raises with the report
    for isa in CPU_ISAS[1:]:
        monkeypatch.setenv("PADDLE_MOE_OPS_FORCE_ISA", isa)
        compiler.run(program, "nvfp4")
