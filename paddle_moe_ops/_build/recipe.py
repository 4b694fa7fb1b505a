"""Compiles and links with Ninja, which redoes only what an edit has affected."""

import os
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from paddle_moe_ops._build import progress
from paddle_moe_ops._build.compiler import BuildError


@dataclass(frozen=True)
class Recipe:
    """How to make one library or program. Relative paths start at the build folder."""

    compile: Mapping[Path, Sequence[str]]  # each source's compiler and flags, in starting order
    link: Sequence[str] = ()  # the linker and its flags. Without them, the sources only compile
    libraries: Sequence[str] = ()  # these follow the objects on the linker's command line

    def run(self, folder: Path, *, pass_fds: Sequence[int] = ()) -> Path:
        """Bring `folder` up to date, and return the path of what was linked there."""
        try:
            import ninja
        except ImportError as error:
            raise BuildError("Ninja is not installed: pip install ninja") from error

        def shell(words: Sequence[str]) -> str:
            return ninja.escape(shlex.join(words))

        sources = [ninja.escape(str(source)) for source in self.compile]
        # An object has its source's whole path, since the same stem occurs in several folders.
        objects = [f"objects/{source}.o" for source in sources]
        with (folder / "build.ninja").open("w", encoding="utf-8") as file:
            rules = ninja.Writer(file)  # type: ignore[arg-type]  # its stub asks for a str
            rules.rule(
                "compile",
                "$compiler -MMD -MF $out.d -c $in -o $out",
                description="$in",
                depfile="$out.d",
                deps="gcc",
            )
            rules.rule("link", "$linker $in $libraries -o $out", description="linking")
            for source, output, command in zip(
                sources, objects, self.compile.values(), strict=True
            ):
                rules.build([output], "compile", [source], variables={"compiler": shell(command)})
            if self.link:
                linker, libraries = shell(self.link), shell(self.libraries)
                rules.build(
                    ["linked"],
                    "link",
                    objects,
                    variables={"linker": linker, "libraries": libraries},
                )
        _run_ninja(Path(ninja.BIN_DIR, "ninja"), folder, pass_fds)
        return folder / "linked"


def _run_ninja(program: Path, folder: Path, pass_fds: Sequence[int]) -> None:
    """Passes Ninja's progress and the warnings on to stderr, and raises with the errors."""
    try:
        process = subprocess.Popen(
            [program, f"-j{len(os.sched_getaffinity(0))}"],
            cwd=folder,
            env=os.environ | {"NINJA_STATUS": "  [%f/%t] "},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            pass_fds=pass_fds,
        )
    except FileNotFoundError as error:
        raise BuildError("the program ninja was not found: put it on PATH") from error
    errors = ""
    with process, progress.heartbeat("compiling"):
        try:
            for line in process.stdout or ():
                if errors or line.startswith(("FAILED:", "ninja: error", "ninja: fatal")):
                    errors += line
                else:
                    print(line, end="", file=sys.stderr, flush=True)
        except BaseException:
            process.terminate()  # Ninja then stops the compilers
            raise
    if process.returncode != 0:
        raise BuildError(f"the build failed in {folder}, which is safe to delete:\n{errors[:8000]}")
