"""The commands of `paddle-moe-ops`. Each module has `add_arguments` and `run`."""

import argparse
import signal
import sys
from pathlib import Path

from paddle_moe_ops import __version__
from paddle_moe_ops.checkpoint import CheckpointError
from paddle_moe_ops.cli import build, doctor, inspect, quantize

_SCRIPT = "paddle-moe-ops"
_COMMANDS = {"quantize": quantize, "inspect": inspect, "doctor": doctor, "build": build}


def main(arguments: list[str] | None = None) -> int:
    is_script = Path(sys.argv[0]).name == _SCRIPT
    parser = argparse.ArgumentParser(prog=_SCRIPT if is_script else "python -m paddle_moe_ops")
    parser.add_argument("--version", action="version", version=f"{_SCRIPT} {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        text = module.__doc__ or ""
        command = commands.add_parser(name, help=text.partition("\n")[0], description=text)
        module.add_arguments(command)
    options = parser.parse_args(arguments)
    try:
        return int(_COMMANDS[options.command].run(options))
    except (CheckpointError, ImportError, OSError) as error:  # BuildError is an ImportError
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
