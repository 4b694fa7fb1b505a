"""The CPU kernels under AddressSanitizer and UBSan, which end the program at their first report."""

from pathlib import Path

from paddle_moe_ops._build import compiler

SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]


def test_every_cpu_kernel_is_clean(tmp_path, monkeypatch):
    command = [compiler.cxx(), "-std=c++17", "-g1", "-pthread", *SANITIZERS]
    sources = [Path(__file__).with_name("every_kernel.cc"), *compiler.sources("cpu/*.cc")]
    objects = compiler.compile_all([(source, command) for source in sources], tmp_path)
    compiler.run(*command, *objects, "-o", tmp_path / "every_kernel")
    monkeypatch.setenv("PADDLE_MOE_OPS_NUM_THREADS", "3")
    compiler.run(tmp_path / "every_kernel")  # raises with the report
