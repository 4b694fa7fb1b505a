"""Quantize the experts of a 16-bit or block-FP8 checkpoint to ModelOpt's weight-only NVFP4.

The other tensors and files are copied, FP8 matrices as bfloat16. DST gets its config.json last,
once it is complete.
"""

import logging
import signal
import sys
from argparse import ArgumentParser, Namespace

from paddle_moe_ops import _build
from paddle_moe_ops._format import METHODS
from paddle_moe_ops.checkpoint import quantize_checkpoint
from paddle_moe_ops.cli.text import size


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", help="a folder or a Hugging Face id")
    parser.add_argument("destination", metavar="DST", help="a new or empty folder")
    parser.add_argument("--revision", help="a Hugging Face id's branch, tag or commit")
    parser.add_argument("--device", default="cpu", help="where to compute, such as gpu:0")
    parser.add_argument(
        "--method",
        choices=METHODS,
        default="nearest",
        help="of choosing block scales: ModelOpt's nearest, or search, which is slower and closer",
    )


def run(options: Namespace) -> int:
    _build.build()  # which has the cure if Paddle is missing
    import paddle

    logging.root.setLevel(logging.WARNING)  # Paddle sets INFO, which prints every hub request
    try:
        paddle.set_device(options.device)
    except ValueError as error:
        print(f"error: --device {options.device}: {error}", file=sys.stderr)
        return 1
    # So that these too remove the unfinished files. Not earlier: Paddle sets handlers on import.
    for request in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(request) != signal.SIG_IGN:
            signal.signal(request, signal.default_int_handler)
    reports = quantize_checkpoint(
        options.source,
        options.destination,
        revision=options.revision,
        progress=True,
        method=options.method,
    )

    print(f"{'layer':>5} {'before':>11} {'after':>11} {'error':>7}")
    for layer, r in reports.items():
        print(f"{layer:5} {size(r.bytes_before):>11} {size(r.bytes_after):>11} {r.error:7.2%}")
    before = sum(report.bytes_before for report in reports.values())
    after = sum(report.bytes_after for report in reports.values())
    print(f"{'all':>5} {size(before):>11} {size(after):>11}\nwrote {options.destination}")
    return 0
