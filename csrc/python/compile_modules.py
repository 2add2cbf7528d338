"""Compiles, with mypyc, the Python modules that run once for each guess. CMake calls it with SOURCE and OUTPUT folders.

They are ordinary Python, and run as that wherever this step is left out or fails.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

MODULES = [
    "drafters/context",
    "drafters/guarded",
    "drafters/lookup",
    "drafters/model",
    "drafters/ngrams",
    "drafters/ranking",
    "engine/sample",
    "paging/allocation",
    "paging/pool",
    "runtime/batch",
    "sampling/sampler",
    "scheduler/sequence",
    "speculation/calibration",
    "speculation/controller",
    "speculation/growth",
    "speculation/lengths",
    "speculation/selection",
    "speculation/sequence",
    "speculation/tree",
    "worker/verification",
]
# Other packages' types would make nothing faster, and PyTorch's take minutes to read.
_MYPY_FLAGS = ["--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent", "--config-file="]


def compile_modules(source: Path, output: Path, scratch: Path) -> None:
    from mypyc.build import mypycify
    from setuptools import setup

    os.chdir(source)  # tracebacks then name each file as the package does
    files = [f"forerun/{module}.py" for module in MODULES]
    extensions = mypycify(
        [*_MYPY_FLAGS, f"--cache-dir={scratch}", *files],
        opt_level="3",
        debug_level="0",
        separate=[(files, "forerun._compiled")],
        target_dir=str(scratch),
    )
    for extension in extensions:  # so that its functions call each other directly, and can be inlined
        extension.extra_compile_args = [*extension.extra_compile_args, "-fvisibility=hidden"]
    os.chdir(scratch)
    setup(ext_modules=extensions, packages=[], script_args=["--quiet", "build_ext", f"--build-lib={output}"])


def main() -> None:
    source, output = (Path(argument).resolve() for argument in sys.argv[1:])
    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        built = Path(scratch, "built")
        try:
            compile_modules(source, built, Path(scratch))
        except (Exception, SystemExit) as error:
            print(f"warning: mypyc failed ({error}), so a step will take Python longer.", file=sys.stderr)
        else:
            shutil.copytree(built, output, dirs_exist_ok=True)


if __name__ == "__main__":
    main()
