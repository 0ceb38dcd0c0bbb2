"""Rewrites a hot module's source for Cython. Every statement keeps its line, so tracebacks stay right."""

import ast
from collections import defaultdict
from functools import cache

from tools.c_types import constant_uses, is_replaceable, signature_types
from tools.declarations import constant_variable
from tools.project import (
    SHORT_LIVED,
    CompiledClass,
    Module,
    Project,
    decorators,
    is_package_import,
    top_level,
)
from tools.rules import TranslationError

FREE_LIST_LENGTH = 256


class Source:
    """The lines of a module, with edits. Columns count bytes of the original text, as those of `ast` do."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.lines = [b"", *module.text.encode().splitlines(), b""]  # line numbers start at 1
        self.edits: dict[int, list[tuple[int, int, str]]] = defaultdict(list)

    def edit(self, line: int, start: int, end: int, text: str) -> None:
        self.edits[line].append((start, end, text))

    def set_line(self, line: int, text: str) -> None:
        self.edit(line, 0, len(self.lines[line]), text)

    def replace(self, node: ast.expr | ast.stmt, text: str) -> None:
        """If the node has several lines, the text stands on the last, where more may be appended."""
        if node.lineno == node.end_lineno:
            self.edit(node.lineno, node.col_offset, node.end_col_offset, text)
            return
        for line in range(node.lineno, node.end_lineno):
            self.set_line(line, "")
        self.edit(node.end_lineno, 0, node.end_col_offset, " " * node.col_offset + text)

    def append(self, node: ast.expr | ast.stmt, text: str) -> None:
        self.edit(node.end_lineno, node.end_col_offset, node.end_col_offset, text)

    def fill_free_line(self, line: int, text: str, owner: ast.ClassDef) -> None:
        """Puts a statement or a decorator on a line that is blank, or holds only a comment."""
        if line < 1 or line in self.edits or self.lines[line].partition(b"#")[0].strip():
            cause = f"class {owner.name} needs one more blank line or comment line next to it"
            raise TranslationError.at(self.module, owner, f"{cause}, to make room for `{text}`")
        self.set_line(line, text)

    def text(self) -> str:
        lines = list(self.lines)
        for line, edits in self.edits.items():
            for start, end, text in sorted(edits, reverse=True):
                lines[line] = lines[line][:start] + text.encode() + lines[line][end:]
        return b"\n".join(lines[1:]).decode()


def drop_compiled_imports(source: Source) -> None:
    """The .pxd file imports the compiled names. Importing them again would bind them as Python objects."""
    module = source.module
    for node in filter(is_package_import, top_level(module.tree)):
        kept = [alias for alias in node.names if not module.is_compiled(alias.asname or alias.name)]
        names = ", ".join(map(ast.unparse, kept))
        source.replace(node, f"from {node.module} import {names}" if kept else "pass")


def bind_constants(source: Source) -> None:
    """Makes functions read constants from C variables, which saves a dictionary lookup for each read."""
    assignments: dict[ast.stmt, set[str]] = defaultdict(set)
    for use, _ in constant_uses(source.module):
        source.replace(use, constant_variable(use))
        definition = source.module.statements[ast.unparse(use).partition(".")[0]]
        assignments[definition].add(f"{constant_variable(use)} = {ast.unparse(use)}")
    # Each variable is set as soon as its value exists, because the module's next statement may need it.
    for definition, statements in assignments.items():
        text = "; ".join(sorted(statements))
        if isinstance(definition, ast.ClassDef):
            source.fill_free_line(definition.end_lineno + 1, text, definition)
        else:
            source.append(definition, f"; {text}")


def can_be_final(kind: CompiledClass) -> bool:
    """Cython writes invalid C for a final class with an override that has defaults or changes a type."""
    for name, method in kind.c_methods.items():
        if base := kind.c_method_owner(name):
            inherited = signature_types(base.module, base.c_methods[name])
            if method.args.defaults or signature_types(kind.module, method) != inherited:
                return False
    return True


def directives(kind: CompiledClass) -> list[str]:
    """Cython's decorators for a class.

    They stand in the source and not in the .pxd file. There Cython ignores `no_gc` and `freelist`, and with
    `final` it takes the definition of an overriding method for a second override, which it forbids.
    """
    found = []
    if kind.is_final and can_be_final(kind):
        found.append("final")
    if SHORT_LIVED in decorators(kind.node):
        found.append("no_gc")
        if not kind.ancestors:  # Cython allows a free list only for a class without a base.
            found.append(f"freelist({FREE_LIST_LENGTH})")
    return [f"@cython.{name}" for name in ["cclass", *found]] if found else []


def replace_decorators(source: Source) -> None:
    """Cython's decorators take the lines of the class's own decorators, and then the blank lines above."""
    is_cython_needed = False
    for kind in source.module.compiled_classes:
        own_lines = {decorator.lineno for decorator in kind.node.decorator_list}
        texts = directives(kind)
        is_cython_needed |= bool(texts)
        texts += [""] * (len(own_lines) - len(texts))
        for distance, text in enumerate(texts, start=1):
            line = kind.node.lineno - distance
            if line in own_lines:
                source.set_line(line, text)
            else:
                source.fill_free_line(line, text, kind.node)
    if is_cython_needed:
        imports = (node for node in source.module.tree.body if isinstance(node, ast.Import | ast.ImportFrom))
        first = next(node for node in imports if getattr(node, "module", None) != "__future__")
        source.append(first, "; import cython")


def drop_first_nones(source: Source) -> None:
    """A new instance of a compiled class has None in its attributes already.

    Storing None again changes its reference count twice, and each such change must wait for the one before.
    That shows in the classes that are made for every packet.
    """
    for kind in source.module.compiled_classes:
        if SHORT_LIVED not in decorators(kind.node) or "__init__" not in kind.functions:
            continue
        inherited = {name for base in kind.ancestors for name in base.attributes}
        for node in kind.functions["__init__"].body:
            if not isinstance(node, ast.AnnAssign) or node.value is None or ast.unparse(node.value) != "None":
                continue
            if isinstance(node.target, ast.Attribute) and node.target.attr not in inherited:
                source.replace(node, "pass")


def name_class_in_super(source: Source) -> None:
    """A C method has no `__class__` cell, so `super()` without arguments would fail when it runs."""
    for kind in source.module.compiled_classes:
        for method in kind.c_methods.values():
            for node in ast.walk(method):
                if isinstance(node, ast.Call) and ast.unparse(node) == "super()":
                    source.replace(node, f"super({kind.name}, self)")


@cache
def method_names(project: Project) -> set[str]:
    """The names that belong to a C method of some class, and to no class's attribute."""
    classes = project.compiled_classes
    methods = {name for kind in classes for name in kind.c_methods}
    return methods - {name for kind in classes for name in kind.attributes}


def look_up_bound_methods(source: Source) -> None:
    """Turns `x.method`, where it is kept and not called, into `getattr(x, "method")`.

    If the method is inherited or comes from another module, Cython would wrap the C function's address in an
    object, and later call it with too few arguments.
    """
    module = source.module
    own_methods = {
        kind.node: {name for owner in [kind, *kind.ancestors] for name in owner.c_methods}
        for kind in module.compiled_classes
    }
    constants = {use for use, _ in constant_uses(module)}
    for node in ast.walk(module.tree):
        if not isinstance(node, ast.Attribute) or not isinstance(node.ctx, ast.Load):
            continue
        if node in constants or module.is_called(node) or not is_replaceable(module, node):
            continue
        if ast.unparse(node.value) == "self":
            owner = next((outer for outer in module.enclosing(node) if isinstance(outer, ast.ClassDef)), None)
            names = own_methods.get(owner, set())
        else:
            names = method_names(module.project)
        if node.attr in names:
            dot = node.end_col_offset - len(node.attr.encode()) - 1
            source.edit(node.lineno, node.col_offset, node.col_offset, "getattr(")
            source.edit(node.end_lineno, dot, node.end_col_offset, f', "{node.attr}")')


def rewrite(module: Module) -> str:
    """The text that Cython compiles in place of a hot module's."""
    source = Source(module)
    drop_compiled_imports(source)
    bind_constants(source)
    replace_decorators(source)
    drop_first_nones(source)
    name_class_in_super(source)
    look_up_bound_methods(source)
    return source.text()
