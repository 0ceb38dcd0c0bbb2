"""Derives Cython's declarations from the ordinary annotations of the hot modules.

Each module is staged with a generated .pxd beside it, so that types stand once, where mypy checks them.
Line numbers are kept. docs/architecture.md states the rules that a hot module follows.
"""

import ast
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from tools.layout_access import NATIVE_FUNCTIONS, number_fields, rewrite_layout_access

NATIVE = "softhca.native"
C_TYPES = {"int": "long long", "U64": "unsigned long long", "bool": "bint"}
BUILTINS = {"list", "dict", "tuple", "bytes", "bytearray", "str"}
FINAL, SHORT_LIVED = "final", "short_lived"
FREE_LIST = 256
UNLIKELY = "0xBAD"  # a result after which the caller looks for an exception
CLOSURES = (ast.Lambda, ast.GeneratorExp, ast.Yield, ast.YieldFrom)


class Module:
    """The top-level names of one source file."""

    def __init__(self, project: "Project", name: str, text: str | None = None) -> None:
        self.project = project
        self.name = name
        self.path = Path(*name.split(".")).with_suffix(".pyi" if name == NATIVE else ".py")
        if (project.source / self.path.with_suffix("")).is_dir():
            self.path = self.path.with_suffix("") / "__init__.py"
        self.text = (project.source / self.path).read_text() if text is None else text
        self.tree = ast.parse(self.text)
        self.statements: dict[str, ast.stmt] = {}
        for node in top_level(self.tree):
            if isinstance(node, ast.ClassDef | ast.FunctionDef):
                self.statements[node.name] = node
            elif isinstance(node, ast.AnnAssign):
                self.statements[ast.unparse(node.target)] = node
            elif isinstance(node, ast.ImportFrom) and str(node.module).startswith("softhca."):
                self.statements.update((alias.name, node) for alias in node.names)

    def define(self, name: str) -> tuple["Module", ast.stmt | None]:
        """Follows imports to the statement that defines a name."""
        node = self.statements.get(name)
        if isinstance(node, ast.ImportFrom):
            return self.project.module(str(node.module)).define(name)
        return self, node

    def ancestors(self, name: str) -> list[str]:
        module, node = self.define(name)
        if not isinstance(node, ast.ClassDef) or not node.bases:
            return []
        base = ast.unparse(node.bases[0])
        return [base, *module.ancestors(base)]

    def is_compiled(self, name: str) -> bool:
        """Whether a name is an extension type or a C function."""
        module, node = self.define(name)
        if module.name not in self.project.compiled or name == SHORT_LIVED:
            return False
        if isinstance(node, ast.ClassDef):
            bases = [ast.unparse(base) for base in node.bases]
            is_native = module.name == NATIVE
            return marks(node) <= {FINAL, SHORT_LIVED} and (is_native or all(map(module.is_compiled, bases)))
        return isinstance(node, ast.FunctionDef) and is_c_callable(node)


class Project:
    def __init__(self, source: Path, hot: list[str]) -> None:
        self.source = source
        self.compiled = {NATIVE, *hot}
        self.module = cache(lambda name: Module(self, name))

    def overridden(self) -> set[str]:
        """The methods of interpreted classes that have a compiled ancestor."""
        paths = (path.relative_to(self.source).with_suffix("") for path in self.source.rglob("*.py"))
        return {
            member.name
            for module in (self.module(".".join(path.parts)) for path in paths)
            for node in module.tree.body
            if isinstance(node, ast.ClassDef)
            and not module.is_compiled(node.name)
            and any(map(module.is_compiled, module.ancestors(node.name)))
            for member in node.body
            if isinstance(member, ast.FunctionDef)
        }


def top_level(tree: ast.Module) -> Iterator[ast.stmt]:
    """The statements of a module, with those that only a type checker reads."""
    for node in tree.body:
        is_for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
        yield from node.body if is_for_types else [node]


def marks(node: ast.ClassDef) -> set[str]:
    return set(map(ast.unparse, node.decorator_list))


def is_c_callable(function: ast.FunctionDef) -> bool:
    arguments = function.args
    return not (
        function.name.startswith("__")
        or function.decorator_list
        or arguments.vararg
        or arguments.kwarg
        or arguments.kwonlyargs
        or any(isinstance(node, CLOSURES) for node in ast.walk(function))
    )


class Translation:
    """The .pxd of one module, and its source with constants turned into C variables."""

    def __init__(self, module: Module) -> None:
        self.module = Module(module.project, module.name, rewrite_layout_access(module))
        self.lines = [line.encode() for line in self.module.text.splitlines()] + [b""]
        self.constants: dict[str, tuple[str, str, str]] = {}

    def c_type(self, annotation: ast.expr | None) -> str:
        if isinstance(annotation, ast.BinOp):  # T | None: a reference may be None, a C number may not
            inner = self.c_type(annotation.left)
            return "object" if inner in C_TYPES.values() else inner
        if isinstance(annotation, ast.Subscript):
            return self.c_type(annotation.value)
        if not isinstance(annotation, ast.Name):
            return "object"
        name = annotation.id
        return name if name in BUILTINS or self.module.is_compiled(name) else C_TYPES.get(name, "object")

    def value_type(self, value: ast.expr, function: ast.FunctionDef) -> str:
        if isinstance(value, ast.Constant):
            return self.c_type(ast.Name(type(value.value).__name__))
        if isinstance(value, ast.Call):
            return self.c_type(value.func)
        parameters = {argument.arg: argument.annotation for argument in function.args.args}
        return self.c_type(parameters.get(ast.unparse(value)))

    def inherited(self, name: str) -> set[str]:
        """Declared again, such an attribute would be a second one that the base class does not see."""
        bases = (self.module.define(ancestor)[1] for ancestor in self.module.ancestors(name))
        nodes = (node for base in bases if base is not None for node in ast.walk(base))
        return {
            ast.unparse(node)
            for node in nodes
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        }

    def attributes(self, constructor: ast.FunctionDef, inherited: set[str]) -> Iterator[str]:
        for node in constructor.body:
            if isinstance(node, ast.AnnAssign):
                target, c_type = node.target, self.c_type(node.annotation)
            elif isinstance(node, ast.Assign):
                target, c_type = node.targets[0], self.value_type(node.value, constructor)
            else:
                continue
            if (
                isinstance(target, ast.Attribute)
                and ast.unparse(target.value) == "self"
                and ast.unparse(target) not in inherited
            ):
                yield f"cdef public {c_type} {target.attr}"

    def signature(self, function: ast.FunctionDef) -> Iterator[str]:
        variables = [
            f"{node.target.id}={self.c_type(node.annotation).replace('unsigned ', 'u').replace(' ', '')}"
            for node in ast.walk(function)
            if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name)
        ]
        if variables:
            yield f"@cython.locals({', '.join(variables)})"
        arguments = function.args.args
        required = len(arguments) - len(function.args.defaults)
        parameters = [
            ("self" if argument.arg == "self" else f"{self.c_type(argument.annotation)} {argument.arg}")
            + ("" if position < required else "=*")
            for position, argument in enumerate(arguments)
        ]
        result = self.c_type(function.returns)
        # For a function of another module Cython would ask Python after each call whether it has failed.
        failure = f" except? {UNLIKELY}" if result in C_TYPES.values() else ""
        yield f"cpdef {result} {function.name}({', '.join(parameters)}){failure}"

    def members(self, node: ast.ClassDef) -> Iterator[str]:
        yield "pass"
        for member in node.body:
            if isinstance(member, ast.FunctionDef) and member.name == "__init__":
                yield from self.attributes(member, self.inherited(node.name))
            elif isinstance(member, ast.FunctionDef) and is_c_callable(member):
                yield from self.signature(member)

    def declarations(self) -> Iterator[str]:
        yield "cimport cython"
        yield f"from {NATIVE} cimport Field, longlong, ulonglong, {NATIVE_FUNCTIONS}"
        for name, node in self.module.statements.items():
            if not self.module.is_compiled(name):
                continue
            if isinstance(node, ast.ImportFrom):
                yield f"from {self.module.define(name)[0].name} cimport {name}"
            elif isinstance(node, ast.FunctionDef):
                yield from self.signature(node)
            elif isinstance(node, ast.ClassDef):
                if FINAL in marks(node):  # its methods call each other directly, and may be inlined
                    yield "@cython.final"
                yield f"cdef class {name}{''.join(f'({ast.unparse(base)})' for base in node.bases)}:"
                yield from (f"    {line}" for line in self.members(node))
        for variable, (c_type, _, _) in self.constants.items():
            yield f"cdef {c_type} {variable}"

    def constant_type(self, node: ast.AST) -> str | None:
        """The C type of a Final name, an enumeration's member or a layout's field."""
        if isinstance(node, ast.Name):
            definition = self.module.define(node.id)[1]
            if not isinstance(definition, ast.AnnAssign) or "Final" not in ast.unparse(definition.annotation):
                return None
            final = definition.annotation
            return self.c_type(final.slice) if isinstance(final, ast.Subscript) else C_TYPES["int"]
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            ancestors = self.module.ancestors(node.value.id)
            if "Layout" in ancestors:
                if node.attr == "SIZE":
                    return C_TYPES["int"]
                return "Field" if node.attr in self.fields(node.value.id) else None
            if node.attr.isupper() and ancestors[-1:] in (["IntFlag"], ["IntEnum"], ["Enum"]):
                return C_TYPES["int"] if "IntFlag" in ancestors else "object"
        return None

    def fields(self, layout: str) -> set[str]:
        """The number fields of a layout; byte strings and nested layouts stay Python objects."""
        return number_fields(self.module, layout).keys() | {
            ast.unparse(member.targets[0])
            for member in getattr(self.module.define(layout)[1], "body", [])
            if isinstance(member, ast.Assign)
            and not ast.unparse(member.value).startswith(("Octets", "Nested"))
        }

    def bind_constants(self) -> None:
        functions = [node for node in ast.walk(self.module.tree) if isinstance(node, ast.FunctionDef)]
        uses = {node for function in functions for line in function.body for node in ast.walk(line)}
        uses -= {node for text in uses if isinstance(text, ast.JoinedStr) for node in ast.walk(text)}
        typed = [(node, c_type) for node in uses if (c_type := self.constant_type(node))]
        for node, c_type in sorted(typed, key=lambda use: (use[0].lineno, -use[0].col_offset)):
            expression = ast.unparse(node)
            variable = "_c_" + expression.replace(".", "_")
            self.constants[variable] = (c_type, expression, expression.partition(".")[0])
            line = self.lines[node.lineno - 1]
            self.lines[node.lineno - 1] = (
                line[: node.col_offset] + variable.encode() + line[node.end_col_offset :]
            )

    def replace_marks(self, node: ast.ClassDef) -> None:
        for mark in node.decorator_list:
            self.lines[mark.lineno - 1] = b""
        if SHORT_LIVED in marks(node):  # these count only in the source, where they take the empty lines too
            free_list = [] if node.bases else [f"@cython.freelist({FREE_LIST})"]  # a subclass can have none
            for row, directive in enumerate(["@cython.cclass", "@cython.no_gc", *free_list], start=2):
                self.lines[node.lineno - row] += directive.encode()

    def source(self) -> str:
        self.bind_constants()
        for node in top_level(self.module.tree):
            if isinstance(node, ast.ClassDef) and self.module.is_compiled(node.name):
                self.replace_marks(node)
            elif isinstance(node, ast.ImportFrom) and node in self.module.statements.values():
                names = [alias.name for alias in node.names if not self.module.is_compiled(alias.name)]
                kept = f"from {node.module} import {', '.join(names)}" if names else "pass"
                kept += "; import cython" * (SHORT_LIVED in names)
                span = range(node.lineno - 1, node.end_lineno)
                self.lines[span.start : span.stop] = [b""] * (len(span) - 1) + [
                    b" " * node.col_offset + kept.encode()
                ]
        for variable, (_, expression, root) in self.constants.items():
            node = self.module.statements[root]
            # Set each variable as soon as its value exists: on the same line, or on the one after a class.
            row = node.end_lineno if isinstance(node, ast.ClassDef) else node.end_lineno - 1
            code = self.lines[row].partition(b"  # ")[0]
            self.lines[row] = b"; ".join(filter(None, [code, f"{variable} = {expression}".encode()]))
        return b"\n".join(self.lines).decode()


def write_if_changed(path: Path, text: str) -> None:
    """Leaves an unchanged file's time alone, so that a rebuild skips it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists() or path.read_text() != text:
        path.write_text(text)


def translate(project: Project, extension: Path, stage: Path) -> dict[str, Path]:
    """Stages the native extension and the hot modules. Returns the file to compile for each."""
    source = project.source
    for package in source.rglob("__init__.py"):
        write_if_changed(stage / package.relative_to(source), "")
    native = Path(*NATIVE.split("."))
    for path in extension.iterdir():
        write_if_changed(stage / native.with_name(path.name), path.read_text())
    staged = {NATIVE: stage / native.with_suffix(".pyx")}
    for name in sorted(project.compiled - {NATIVE}):
        translation = Translation(project.module(name))
        staged[name] = stage / translation.module.path
        write_if_changed(staged[name], translation.source())
        write_if_changed(staged[name].with_suffix(".pxd"), "\n".join(translation.declarations()) + "\n")
    return staged
