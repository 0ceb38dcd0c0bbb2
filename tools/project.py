"""Reads the package's source, and answers what a name means in a module.

Nothing is imported or run: every answer comes from the syntax trees.
"""

import ast
import re
from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path

PACKAGE = "softhca"
NATIVE = f"{PACKAGE}.native"
FINAL, SHORT_LIVED = "final", "short_lived"
# A function that contains one of these needs a Python frame or closure, which a C function does not have.
CLOSURES = (ast.Lambda, ast.GeneratorExp, ast.Yield, ast.YieldFrom, ast.FunctionDef, ast.ClassDef)


class Project:
    """`source` holds the package, `extension` holds the native extension, and `hot` names what to compile."""

    def __init__(self, source: Path, extension: Path, hot: list[str]) -> None:
        self.source = source
        self.extension = extension
        self.hot = sorted(hot)
        self.module = cache(lambda name: Module(self, name))

    @cached_property
    def native_names(self) -> set[str]:
        """The classes and functions that the native extension offers to C code. The rest is for Python."""
        declarations = (self.extension / "native.pxd").read_text()
        found = re.findall(r"^cdef class (\w+)|^cpdef [^(]*?(\w+)\(", declarations, re.MULTILINE)
        return {kind or function for kind, function in found}

    @cached_property
    def compiled_classes(self) -> list["CompiledClass"]:
        return [kind for name in [NATIVE, *self.hot] for kind in self.module(name).compiled_classes]


class Module:
    """One source file, with the statement that binds each of its top-level names."""

    def __init__(self, project: Project, name: str, text: str | None = None) -> None:
        self.project = project
        self.name = name
        self.path = Path(*name.split(".")).with_suffix(".pyi" if name == NATIVE else ".py")
        if (project.source / self.path.with_suffix("")).is_dir():
            self.path = self.path.with_suffix("") / "__init__.py"
        self.text = (project.source / self.path).read_text(encoding="utf-8") if text is None else text
        self.tree = ast.parse(self.text, project.source / self.path)
        self.statements: dict[str, ast.stmt] = {}
        for node in top_level(self.tree):
            if isinstance(node, ast.ClassDef | ast.FunctionDef):
                self.statements[node.name] = node
            elif isinstance(node, ast.AnnAssign):
                self.statements[ast.unparse(node.target)] = node
            elif is_package_import(node):
                self.statements.update((alias.asname or alias.name, node) for alias in node.names)

    def define(self, name: str) -> tuple["Module", ast.stmt | None]:
        """Follows imports to the statement that defines a name, and returns it with its module."""
        node = self.statements.get(name)
        if not isinstance(node, ast.ImportFrom):
            return self, node
        original = next(alias.name for alias in node.names if name == (alias.asname or alias.name))
        exporter = self.project.module(str(node.module))
        return (self, None) if exporter is self else exporter.define(original)

    def ancestors(self, name: str) -> list[str]:
        """The names of a class's first base, of that one's first base, and so on."""
        module, node = self.define(name)
        if not isinstance(node, ast.ClassDef) or not node.bases:
            return []
        base = ast.unparse(node.bases[0])
        return [base, *module.ancestors(base)]

    def is_compiled(self, name: str) -> bool:
        """Whether a name becomes a C function, or an extension type: a class whose instance is a C struct."""
        module, node = self.define(name)
        if not isinstance(node, ast.ClassDef | ast.FunctionDef):
            return False
        if module.name == NATIVE:
            return node.name in self.project.native_names
        if module.name not in self.project.hot:
            return False
        if isinstance(node, ast.FunctionDef):
            return is_c_callable(node)
        bases = map(ast.unparse, node.bases)
        return decorators(node) <= {FINAL, SHORT_LIVED} and all(map(module.is_compiled, bases))

    def compiled_class(self, name: str) -> "CompiledClass | None":
        module, node = self.define(name)
        is_match = isinstance(node, ast.ClassDef) and self.is_compiled(name)
        return CompiledClass(module, node) if is_match else None

    @cached_property
    def compiled_classes(self) -> list["CompiledClass"]:
        """The extension types that this module defines."""
        classes = (node for node in self.tree.body if isinstance(node, ast.ClassDef))
        return [kind for node in classes if (kind := self.compiled_class(node.name))]

    @cached_property
    def parents(self) -> dict[ast.AST, ast.AST]:
        return {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}

    def enclosing(self, node: ast.AST) -> Iterator[ast.AST]:
        """The nodes that contain this one, innermost first."""
        while node in self.parents:
            node = self.parents[node]
            yield node

    def is_called(self, node: ast.expr) -> bool:
        parent = self.parents[node]
        return isinstance(parent, ast.Call) and parent.func is node


class CompiledClass:
    """A class that becomes an extension type."""

    def __init__(self, module: Module, node: ast.ClassDef) -> None:
        self.module = module
        self.node = node
        self.name = node.name
        self.is_final = FINAL in decorators(node)
        self.functions = {member.name: member for member in node.body if isinstance(member, ast.FunctionDef)}
        self.c_methods = {name: member for name, member in self.functions.items() if is_c_callable(member)}

    @cached_property
    def ancestors(self) -> list["CompiledClass"]:
        base = self.module.compiled_class(ast.unparse(self.node.bases[0])) if self.node.bases else None
        return [base, *base.ancestors] if base else []

    @cached_property
    def attributes(self) -> dict[str, ast.Assign | ast.AnnAssign]:
        """The attributes that this class adds to its base's, each with the statement that first sets it."""
        if self.module.name == NATIVE:
            return {
                ast.unparse(node.target): node for node in self.node.body if isinstance(node, ast.AnnAssign)
            }
        # If an inherited attribute were declared again, it would be a second one that the base does not see.
        # A name that belongs to a function is a property, which needs no storage.
        taken = {name for base in self.ancestors for name in [*base.attributes, *base.functions]}
        taken |= set(self.functions)
        found: dict[str, ast.Assign | ast.AnnAssign] = {}
        for statement in self.functions["__init__"].body if "__init__" in self.functions else []:
            if isinstance(statement, ast.Assign | ast.AnnAssign):
                for target in stores_to_self(statement):
                    if target.attr not in taken:
                        found.setdefault(target.attr, statement)
        return found

    def c_method_owner(self, name: str) -> "CompiledClass | None":
        """The nearest ancestor in which this name is a C method."""
        return next((base for base in self.ancestors if name in base.c_methods), None)


def top_level(tree: ast.Module) -> Iterator[ast.stmt]:
    """The statements of a module, including those under `if TYPE_CHECKING`."""
    for node in tree.body:
        is_for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
        yield from node.body if is_for_types else [node]


def is_package_import(node: ast.AST) -> bool:
    return isinstance(node, ast.ImportFrom) and str(node.module).startswith(f"{PACKAGE}.")


def decorators(node: ast.ClassDef | ast.FunctionDef) -> set[str]:
    return set(map(ast.unparse, node.decorator_list))


def stores_to_self(tree: ast.AST) -> Iterator[ast.Attribute]:
    """Each `self.name` that is assigned or deleted."""
    for node in ast.walk(tree):
        is_store = isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load)
        if is_store and ast.unparse(node.value) == "self":
            yield node


def is_c_callable(function: ast.FunctionDef) -> bool:
    """Whether a function can be a C function. Any other is compiled too, but is called through Python."""
    arguments = function.args
    return not (
        function.name.startswith("__")
        or function.decorator_list
        or arguments.posonlyargs
        or arguments.vararg
        or arguments.kwarg
        or arguments.kwonlyargs
        or any(isinstance(node, CLOSURES) for statement in function.body for node in ast.walk(statement))
    )
