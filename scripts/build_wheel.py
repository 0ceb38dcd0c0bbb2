"""Builds a manylinux wheel, which installs with no compiler on any system with glibc 2.28 or later.

It needs no container. gcc builds against conda-forge's copy of that glibc, for conda-forge's Python.
"""

import argparse
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from rattler.exceptions import SolverError

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import conda

ROOT = Path(__file__).parents[1]
MACHINE = "x86_64"
PLATFORM = f"manylinux_{conda.OLDEST_GLIBC.replace('.', '_')}_{MACHINE}"
# The build gets a copy without these, because it would reuse files that were compiled for a newer glibc.
LEFT_OUT = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "*.so", "__pycache__")


def build(python: str, destination: Path, scratch: Path) -> None:
    tools = conda.install(
        scratch / "tools", f"python {python}.*", "pip", "auditwheel", "patchelf", conda.SYSROOT
    )
    source = shutil.copytree(ROOT, scratch / "source", ignore=LEFT_OUT)
    # A call of a function that the old glibc lacks would link, and auditwheel could not tell its version.
    gcc = shlex.join([*conda.gcc_for_oldest_glibc(tools), "-Werror=implicit-function-declaration"])
    # With conda's own LDSHARED, each library would search the temporary folder for those that it needs.
    environment = os.environ | {"CC": gcc, "LDSHARED": f"{gcc} -shared"}
    environment["PATH"] += f":{tools}/bin"

    def run(*arguments: str | Path) -> None:
        subprocess.run([tools / "bin/python", "-I", "-m", *arguments], env=environment, check=True)

    run("pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", scratch, source)
    (wheel,) = scratch.glob("*.whl")
    run("auditwheel", "repair", "--plat", PLATFORM, "--only-plat", "--wheel-dir", destination, wheel)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="{}.{}".format(*sys.version_info), help="such as 3.13")
    parser.add_argument("destination", type=Path, help="the folder for the wheel")
    options = parser.parse_args()
    if platform.machine() != MACHINE:
        sys.exit(
            f"build_wheel.py builds only on {MACHINE}. Use `pip wheel .` for a wheel that fits this machine."
        )
    if not re.fullmatch(r"\d+\.\d+", options.python):
        sys.exit(f"build_wheel.py needs a version of Python such as 3.13, not {options.python!r}")
    with TemporaryDirectory(prefix="softhca-wheel.") as scratch:
        try:
            build(options.python, options.destination, Path(scratch))
        except SolverError as error:
            sys.exit(
                f"conda-forge lacks the tools for Python {options.python}: {' '.join(str(error).split())}"
            )
        except subprocess.CalledProcessError as error:
            sys.exit(error.returncode)  # The tool has printed the cause.


if __name__ == "__main__":
    main()
