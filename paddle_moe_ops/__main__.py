"""The command line: python -m paddle_moe_ops."""

import argparse
import sys

from paddle_moe_ops import _build


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m paddle_moe_ops")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("build", help="build the native code for the installed Paddle")
    parser.parse_args(arguments)
    try:
        built = _build.build()
    except _build.BuildError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    print(f"kernels ({'CPU and CUDA' if built.has_cuda else 'CPU only'}): {built.kernels}")
    print(f"binding: {built.binding}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
