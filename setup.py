"""Builds the native extension, the hot modules and the shim."""

import multiprocessing
import os
import sys
import tomllib
from pathlib import Path

from Cython.Build import cythonize
from Cython.Compiler.Nodes import OverrideCheckNode
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).parent))
from tools.declarations import Project, translate

SOURCE = Path("src")
STAGE = Path("build/typed")
SHIM = "softhca.libsofthca_shim"
OPTIMISATION = ["-O2", "-g0", "-fno-plt", "-fvisibility=hidden"]
DIRECTIVES = {
    "language_level": 3,
    "annotation_typing": False,  # the generated .pxd files carry the types
    "infer_types": True,
    "nonecheck": True,
    "auto_pickle": False,
    "binding": False,
}


class Build(build_ext):
    """Gives the shim a plain name, since it is no Python module, and uses every core."""

    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = os.cpu_count()

    def get_ext_filename(self, fullname: str) -> str:
        if SHIM.endswith(fullname):
            return fullname.replace(".", os.sep) + ".so"
        return super().get_ext_filename(fullname)


def allow_overriding(methods: set[str]) -> None:
    """Cython begins each method by asking whether Python has overridden it, which doubles a call's cost."""
    generate = OverrideCheckNode.generate_execution_code
    OverrideCheckNode.generate_execution_code = lambda node, code: (
        generate(node, code) if node.py_func.name in methods else None
    )


settings = tomllib.loads(Path("pyproject.toml").read_text())["tool"]["softhca"]
project = Project(SOURCE, [] if os.environ.get("SOFTHCA_INTERPRETED") else settings["compiled"])
allow_overriding(project.overridden() | set(settings["overridable"]))
multiprocessing.set_start_method("fork", force=True)  # Cython's workers must inherit that
modules = [
    Extension(name, [str(path)], extra_compile_args=[*OPTIMISATION, *os.environ.get("CFLAGS", "").split()])
    for name, path in translate(project, Path("native"), STAGE).items()
]
shim = Extension(
    SHIM,
    sorted(map(str, Path("shim").glob("*.c"))),
    depends=sorted(map(str, Path("shim").glob("*.h"))),
    extra_compile_args=["-std=gnu11", "-Wall", "-Wextra", "-Werror", "-fvisibility=hidden"],
    libraries=["dl", "pthread"],
)
setup(
    ext_modules=[
        *cythonize(
            modules,
            include_path=[str(STAGE)],
            compiler_directives=DIRECTIVES,
            nthreads=os.cpu_count(),
            quiet=True,
        ),
        shim,
    ],
    cmdclass={"build_ext": Build},
)
