"""Which GPU architectures to compile for."""

import os
import re
from collections.abc import Sequence

from paddle_moe_ops._build import driver
from paddle_moe_ops._build.compiler import BuildError, ask

SUPPORTED = (80, 86, 89, 90, 100, 120)
# Its code runs on every sm_8x, and its PTX on whatever came later.
OLDEST = 80


def setting() -> str:
    return os.environ.get("PADDLE_MOE_OPS_ARCHS", "").strip().lower()


def choose(nvcc: str) -> list[int]:
    """Those of PADDLE_MOE_OPS_ARCHS, else of the GPUs present, else two that serve every GPU."""
    listed = {int(number) for number in re.findall(r"sm_(\d+)", ask(nvcc, "--list-gpu-code"))}
    known = [architecture for architecture in SUPPORTED if architecture in listed]
    if wanted := setting():
        return parse(wanted, known)
    return sorted({serving(gpu, known) for gpu in driver.capabilities()} or {OLDEST, 90})


def parse(text: str, known: list[int]) -> list[int]:
    if text == "all":
        return known
    chosen = set()
    for word in re.findall(r"[^,; ]+", text):
        number = re.sub(r"^sm_|\.|a$", "", word)
        if number not in map(str, known):
            raise BuildError(
                f"PADDLE_MOE_OPS_ARCHS names {word!r}, but with this nvcc it must be 'all', "
                f"'none' or a list of {', '.join(map(str, known))}"
            )
        chosen.add(int(number))
    return sorted(chosen or known)


def serving(gpu: int, known: list[int]) -> int:
    """Machine code also runs on later GPUs of the same major version."""
    return max((a for a in known if a // 10 == gpu // 10 and a <= gpu), default=OLDEST)


def flags(architectures: Sequence[int]) -> list[str]:
    names = ["90a" if architecture == 90 else str(architecture) for architecture in architectures]
    ptx = [f"-gencode=arch=compute_{OLDEST},code=compute_{OLDEST}"] * (OLDEST in architectures)
    return [f"-gencode=arch=compute_{name},code=sm_{name}" for name in names] + ptx
