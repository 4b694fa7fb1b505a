"""Build the native code for the installed Paddle."""

from argparse import ArgumentParser, Namespace

from paddle_moe_ops import _build


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = (
        "CUDA_HOME, CXX and PADDLE_MOE_OPS_CACHE choose the compilers and the cache. A checkout "
        "compiles CUDA if there is a GPU, or if PADDLE_MOE_OPS_ARCHS names some, such as 80,90."
    )


def run(options: Namespace) -> int:
    built = _build.build()
    print(f"kernels ({'CPU and CUDA' if built.has_cuda else 'CPU only'}): {built.kernels}")
    print(f"binding: {built.binding}")
    return 0
