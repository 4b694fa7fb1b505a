#!/usr/bin/env bash
# Pack the peer kernels that fused_moe.py measures, for an offline Hopper GPU host.
#
#   pack_peers.sh OUT_DIR        writes OUT_DIR/peers.tar.xz and OUT_DIR/VERSIONS
#
# Needs python3 with pip, tar and xz. Set WHEEL_DIR to keep the downloads between runs.
# The output holds third-party binaries: keep it out of version control.
set -euo pipefail

# vLLM ships Marlin for Hopper as PTX only, so the wheel's CUDA version must not be newer than
# the host's driver. This release is built for torch 2.11 and CUDA 13.0.
VLLM=0.26.0
HUMMING=0.1.21.post1

out=${1:?usage: pack_peers.sh OUT_DIR}
tmp=$(mktemp -d)
trap 'rm -rf "$tmp"' EXIT
wheels=${WHEEL_DIR:-$tmp/wheels}
mkdir -p "$out" "$wheels" "$tmp/tree"

python3 -m pip download --quiet --disable-pip-version-check --no-deps --only-binary=:all: \
  --python-version 3.12 --implementation cp --platform manylinux_2_28_x86_64 \
  -d "$wheels" "vllm==$VLLM" "humming-kernels==$HUMMING"

python3 - "$tmp/tree" "$wheels"/vllm-"$VLLM"-*.whl "$wheels"/humming_kernels-"$HUMMING"-*.whl <<'PY'
"""Unpack Humming, and two vLLM libraries without the GPU code that Hopper never loads."""
import struct
import sys
import zipfile
from pathlib import Path
from typing import NamedTuple

PTX, CUBIN = 1, 2
FATBIN_MAGIC = 0xBA55ED50


class Image(NamedTuple):
    kind: int
    arch: int
    data: bytes  # header and payload


def fatbin_section(elf: bytearray) -> tuple[int, int]:
    (table,) = struct.unpack_from("<Q", elf, 0x28)
    stride, count, names_index = struct.unpack_from("<HHH", elf, 0x3A)
    sections = [struct.unpack_from("<IIQQQQ", elf, table + i * stride) for i in range(count)]
    names = sections[names_index][4]
    for name, _, _, _, offset, size in sections:
        if elf.startswith(b".nv_fatbin\0", names + name):
            return offset, offset + size
    raise ValueError("no .nv_fatbin section")


def containers(elf: bytearray) -> dict[int, list[Image]]:
    """Map the offset of each 16-byte fat binary header to the images that follow it."""
    found: dict[int, list[Image]] = {}
    at, end = fatbin_section(elf)
    while at < end:
        magic, _, header, size = struct.unpack_from("<IHHQ", elf, at)
        if magic != FATBIN_MAGIC or header != 16:
            raise ValueError(f"unexpected fat binary header at {at:#x}")
        images = found[at] = []
        at += header
        stop = at + size
        while at < stop:
            kind, _, image_header, payload = struct.unpack_from("<HHIQ", elf, at)
            (arch,) = struct.unpack_from("<I", elf, at + 28)
            images.append(Image(kind, arch, bytes(elf[at : at + image_header + payload])))
            at += image_header + payload
    return found


def keep_hopper(elf: bytearray, max_image_bytes: int) -> None:
    """Rewrite each container in place. Kept images are unchanged; freed bytes become zeros."""
    found = containers(elf)
    # An emptied container gets a tiny pre-Hopper cubin, so that it stays well formed.
    older = (i.data for images in found.values() for i in images if i.kind == CUBIN and i.arch < 90)
    filler = min(older, key=len)
    for at, images in found.items():
        usable = [i.data for i in images if i.kind == CUBIN and i.arch == 90]
        usable = usable or [i.data for i in images if i.kind == PTX and i.arch <= 90]
        body = b"".join(data for data in usable if len(data) <= max_image_bytes) or filler
        room = sum(len(i.data) for i in images)
        if len(body) < room:
            struct.pack_into("<Q", elf, at + 8, len(body))
            elf[at + 16 : at + 16 + room] = body.ljust(room, b"\0")


tree, vllm_wheel, humming_wheel = map(Path, sys.argv[1:])
with zipfile.ZipFile(vllm_wheel) as wheel:
    # Only small kernels (repack, SiLU, FP8 quantization) are needed from the first library.
    for library, limit in (("_C", 200 << 10), ("_moe_C", 1 << 30)):
        file_name = f"{library}_stable_libtorch.abi3.so"
        binary = bytearray(wheel.read(f"vllm/{file_name}"))
        keep_hopper(binary, limit)
        (tree / file_name).write_bytes(binary)
with zipfile.ZipFile(humming_wheel) as wheel:
    wheel.extractall(tree)
for native in tree.glob("humming/_native/*/*"):
    native.chmod(0o755)
PY

tar -C "$tmp/tree" --sort=name --mtime=@0 --owner=0 --group=0 -cf - . | xz -T0 -1 >"$out/peers.tar.xz"
printf 'vllm==%s\nhumming-kernels==%s\n' "$VLLM" "$HUMMING" >"$out/VERSIONS"
du -sh "$out"
