"""Which of the CPU's NVFP4 kernels this machine can run, by Linux's account."""

from pathlib import Path

NEEDS = {"avx512": {"avx512f", "avx512bw"}, "avx2": {"avx2", "fma"}, "portable": set()}
FLAGS = set(Path("/proc/cpuinfo").read_text().split())
CPU_ISAS = [name for name, needed in NEEDS.items() if needed <= FLAGS]  # the widest first
