"""The peers' compiled code, as pack_peers.sh packs it."""

import argparse
import fcntl
import subprocess
import sys
import tarfile
from pathlib import Path

import torch
from problem import DEVICE

HERE = Path(__file__).resolve().parent


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--binaries",
        type=Path,
        default=HERE.parent / "build" / "peers",
        help="the output of pack_peers.sh, which is run if this is missing",
    )


def unpack(packed: Path, folder: Path) -> list[str]:
    """Returns the peers' versions."""
    if not (packed / "VERSIONS").exists():
        subprocess.run([HERE / "pack_peers.sh", packed], check=True)
    versions = (packed / "VERSIONS").read_text()
    folder.mkdir(parents=True, exist_ok=True)
    # Runs may share the folder, and must not write over a library that another has loaded.
    with (folder / "VERSIONS").open("a+") as unpacked:
        fcntl.flock(unpacked, fcntl.LOCK_EX)
        unpacked.seek(0)
        if unpacked.read() != versions:
            with tarfile.open(packed / "peers.tar.xz") as archive:
                archive.extractall(folder, filter="data")
            unpacked.truncate(0)
            unpacked.write(versions)
    return versions.split()


def load(folder: Path) -> None:
    sys.path.insert(0, str(folder))
    torch.zeros(1, device=DEVICE)
    for library in sorted(folder.glob("*_stable_libtorch.abi3.so")):
        torch.ops.load_library(str(library))
