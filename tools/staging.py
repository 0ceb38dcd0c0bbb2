"""Writes what Cython compiles into one folder, the stage: each hot module's source and its declarations."""

from pathlib import Path

from tools.declarations import declarations
from tools.layout_access import rewrite_layout_access
from tools.project import NATIVE, Module, Project
from tools.rewriting import rewrite
from tools.rules import TranslationError, check

DIRECTIVES = {
    "language_level": 3,
    "annotation_typing": False,  # the generated .pxd files carry the types
    "infer_types": True,
    "nonecheck": True,  # using None as an object raises AttributeError, and does not crash
    "auto_pickle": False,
    "binding": False,
}


def write_if_changed(path: Path, text: str) -> None:
    """Leaves an unchanged file's time alone, so that the next build skips it."""
    if not path.exists() or path.read_text(encoding="utf-8") != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")


def translate(project: Project, stage: Path) -> dict[str, Path]:
    """Stages the native extension and the hot modules. Returns the file to compile for each."""
    modules = [Module(project, name, rewrite_layout_access(project.module(name))) for name in project.hot]
    if faults := [line for module in modules for line in check(module)]:
        raise TranslationError("\n".join(faults))
    for package in project.source.rglob("__init__.py"):
        write_if_changed(stage / package.relative_to(project.source), "")
    native = stage / Path(*NATIVE.split("."))
    for path in project.extension.iterdir():
        # Every module depends on native.pxd. With this note in it, new directives make Cython start afresh.
        note = f"# Compiled with {DIRECTIVES}\n" if path.suffix == ".pxd" else ""
        write_if_changed(native.with_name(path.name), path.read_text(encoding="utf-8") + note)
    for module in modules:
        write_if_changed(stage / module.path, rewrite(module))
        write_if_changed(stage / module.path.with_suffix(".pxd"), declarations(module))
    return {NATIVE: native.with_suffix(".pyx")} | {module.name: stage / module.path for module in modules}
