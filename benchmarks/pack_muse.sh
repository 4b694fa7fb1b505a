#!/usr/bin/env bash
# Take the kernel that muse.py measures out of SGLang's wheel, for an offline Hopper GPU host.
#
#   pack_muse.sh OUT_DIR        writes OUT_DIR/sglang
#
# Needs python3 with pip. The output holds third-party source: keep it out of version control.
set -euo pipefail

SGLANG=1.0.1

out=${1:?usage: pack_muse.sh OUT_DIR}
tmp=$(mktemp -d)
trap 'rm -rf "$tmp"' EXIT

python3 -m pip download --quiet --disable-pip-version-check --no-deps --only-binary=:all: \
  --python-version 3.12 --platform manylinux_2_34_x86_64 --platform manylinux_2_28_x86_64 \
  -d "$tmp" "sglang==$SGLANG"

# Without the packages' __init__.py, which would import all that SGLang depends on.
python3 - "$out" "$tmp"/sglang-*.whl <<'PY'
import sys
import zipfile

WANTED = (
    "muse_spark_cuda.py",
    "muse_spark_nvfp4_w4a16_moe.py",
    "muse_spark/moe_w4a16",
    "muse_spark/ptx.cuh",
)
with zipfile.ZipFile(sys.argv[2]) as wheel:
    wheel.extractall(sys.argv[1], [n for n in wheel.namelist() if any(w in n for w in WANTED)])
PY
