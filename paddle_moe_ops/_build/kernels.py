"""The library of CPU and CUDA kernels."""

from pathlib import Path

from paddle_moe_ops._build import architectures, compiler

NVCC_FLAGS = ("-std=c++17", "-O3", "-Xcompiler=-fPIC,-fvisibility=hidden")
CPU_FLAGS = (*compiler.CXX_FLAGS, "-O3", "-Wall", "-Wextra")


def has_cuda(kernels: Path) -> bool:
    return "-cuda-" in kernels.name


def find_kernels() -> Path:
    """The library that came in the wheel, or else one built from the checkout."""
    return next(compiler.PACKAGE.glob("libpaddle_moe_kernels-*.so"), None) or build_kernels()


def build_kernels() -> Path:
    """Build the library: with the CUDA kernels if there is a toolkit, else for the CPU only."""
    nvcc = compiler.nvcc()
    inputs = compiler.sources("*.h", "format/*", "cpu/*", "cuda/**/*.*")
    targets = architectures.flags(architectures.choose(nvcc)) if nvcc else []
    key = compiler.fingerprint([*inputs, Path(__file__)], targets)

    def make(target: Path) -> None:
        cxx = compiler.cxx()
        jobs = [(source, [cxx, *CPU_FLAGS]) for source in compiler.sources("cpu/*.cc")]
        link = [cxx, "-pthread"]
        if nvcc:
            command = [nvcc, *NVCC_FLAGS, *targets, f"-ccbin={cxx}"]
            jobs[:0] = [(source, command) for source in compiler.sources("cuda/**/*.cu")]
            # A private runtime: Paddle's may be of another CUDA version.
            link = [*command, "-cudart=static", "-Xlinker=--exclude-libs=libcudart_static.a"]
        objects = compiler.compile_all(jobs, target.parent)
        compiler.run(*link, "-shared", *objects, "-Xlinker", f"-soname={name}", "-o", target)

    name = f"libpaddle_moe_kernels-{'cuda' if nvcc else 'cpu'}-{key}.so"
    return compiler.cached(name, make)
