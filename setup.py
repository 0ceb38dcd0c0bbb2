"""Builds the native extension, the hot modules and the shim.

SOFTHCA_INTERPRETED=1 leaves the hot modules interpreted. SOFTHCA_WERROR=1 makes the C compiler's warnings
errors. CI sets it; a user's compiler may be newer, and warn about code that is correct.
"""

import os
import sys
import tomllib
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build import build
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).parent))
from tools.project import Project
from tools.rules import TranslationError
from tools.staging import DIRECTIVES, translate, write_if_changed

STAGE = Path("build/typed")
SHIM = "softhca.libsofthca_shim"
USER_FLAGS = os.environ.get("CFLAGS", "").split()
WERROR = ["-Werror"] if os.environ.get("SOFTHCA_WERROR") else []
MODULE_FLAGS = ["-O2", "-g0", "-fwrapv", "-fno-plt", "-fvisibility=hidden", *WERROR, *USER_FLAGS]
SHIM_FLAGS = ["-std=gnu11", "-Wall", "-Wextra", "-fvisibility=hidden", *WERROR]


class BuildExtensions(build_ext):
    """Uses every core, and gives the shim a plain file name, since it is no Python module."""

    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = os.cpu_count()

    def run(self) -> None:
        if self.inplace:  # a compiled module from an earlier build would hide its source
            for path in list(Path("src").rglob("*.so")):
                path.unlink()
        super().run()

    def get_ext_filename(self, fullname: str) -> str:
        if SHIM.endswith(fullname):
            return fullname.replace(".", os.sep) + ".so"
        return super().get_ext_filename(fullname)


class Build(build):
    """Removes what an earlier build left and this one does not make, so that the build folder can be kept."""

    def run(self) -> None:
        super().run()
        commands = map(self.get_finalized_command, ("build_py", "build_ext"))
        outputs = {Path(output) for command in commands for output in command.get_outputs()}
        for path in list(Path(self.build_lib).rglob("*")):
            if path.is_file() and path not in outputs:
                path.unlink()


def extensions() -> list[Extension]:
    hot = tomllib.loads(Path("pyproject.toml").read_text())["tool"]["softhca"]["compiled"]
    project = Project(Path("src"), Path("native"), [] if os.environ.get("SOFTHCA_INTERPRETED") else hot)
    try:
        staged = translate(project, STAGE)
    except TranslationError as error:
        sys.exit(str(error))
    # Everything depends on this file, which changes when the flags do.
    flags = STAGE / "flags"
    write_if_changed(flags, repr([MODULE_FLAGS, SHIM_FLAGS]))
    modules = [
        Extension(name, [str(path)], depends=[str(flags)], extra_compile_args=MODULE_FLAGS)
        for name, path in staged.items()
    ]
    shim = Extension(
        SHIM,
        sorted(map(str, Path("shim").glob("*.c"))),
        depends=[str(flags), *sorted(map(str, Path("shim").glob("*.h")))],
        extra_compile_args=SHIM_FLAGS,
        libraries=["dl", "pthread"],
    )
    options = {"compiler_directives": DIRECTIVES, "nthreads": os.cpu_count(), "quiet": True}
    return [*cythonize(modules, include_path=[str(STAGE)], **options), shim]


if __name__ == "__main__":  # Cython's worker processes may import this file
    setup(ext_modules=extensions(), cmdclass={"build": Build, "build_ext": BuildExtensions})
