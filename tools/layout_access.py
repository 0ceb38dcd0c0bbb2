"""Rewrites a hot module's uses of layouts as direct calls into the native extension.

A layout's field is a descriptor, so `smp.method` costs an attribute lookup and a Python integer. Where the
annotations say which layout a variable holds, these mean the same, and Cython makes C calls of them:

    smp.method           Smp.method.read(smp)
    smp.method = value   Smp.method.write(smp, value)
    Smp.at(buffer)       view_layout(Smp, Smp.SIZE, buffer)
    Smp()                new_layout(Smp, Smp.SIZE)

Every other use stays as it is written, and works through the descriptor. Line numbers are kept.
"""

import ast
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from tools.project import Module

NATIVE_FUNCTIONS = "new_layout, view_layout"
FIXED_WIDTHS = {"u8": 8, "u16": 16, "u32": 32, "u64": 64}
WIDEST = 64
ASSIGNMENT = b" = "


class Edit(NamedTuple):
    line: int
    start: int
    stop: int
    text: str


def is_layout(module: Module, name: str) -> bool:
    """A layout that is imported only for the type checker does not count, since code cannot name it."""
    return module.statements.get(name) in module.tree.body and "Layout" in module.ancestors(name)


def number_fields(module: Module, layout: str) -> dict[str, int]:
    """The widths of a layout's number fields, with those that it inherits."""
    home, definition = module.define(layout)
    if not isinstance(definition, ast.ClassDef) or not definition.bases:
        return {}
    widths = number_fields(home, ast.unparse(definition.bases[0]))
    for member in definition.body:
        match member:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Name("bits"), [_, _, ast.Constant(int(width))])):
                widths[name] = width
            case ast.Assign([ast.Name(name)], ast.Call(ast.Name(maker))) if maker in FIXED_WIDTHS:
                widths[name] = FIXED_WIDTHS[maker]
            case ast.Assign([ast.Name(name)]) | ast.FunctionDef(name):
                widths.pop(name, None)
    return widths


def class_made_by(value: ast.expr) -> str:
    match value:
        case ast.Call(ast.Name(name) | ast.Attribute(ast.Name(name), "at" | "parse")):
            return name
    return ""


def layout_variables(module: Module, function: ast.FunctionDef) -> dict[str, str]:
    """The variables whose every binding names one and the same layout, by annotation or by constructor."""
    stated: dict[ast.AST, str] = {}
    classes: dict[str, set[str]] = defaultdict(set)
    for node in ast.walk(function):  # it visits a statement before the statement's target
        match node:
            case ast.AnnAssign(target, annotation):
                stated[target] = ast.unparse(annotation)
            case ast.Assign([target], value):
                stated[target] = class_made_by(value)
            case ast.arg(name, annotation):
                classes[name].add("" if annotation is None else ast.unparse(annotation))
            case ast.Name(name, ast.Store()):
                classes[name].add(stated.get(node, ""))
    only = {name: found.pop() for name, found in classes.items() if len(found) == 1}
    return {name: layout for name, layout in only.items() if is_layout(module, layout)}


def edits_of(module: Module, function: ast.FunctionDef, lines: list[bytes]) -> Iterator[Edit]:
    variables = layout_variables(module, function)
    nodes = [node for statement in function.body for node in ast.walk(statement)]
    # Before Python 3.12, the parts of an f-string have no reliable positions.
    quoted = {part for node in nodes if isinstance(node, ast.JoinedStr) for part in ast.walk(node)}
    for node in nodes:
        match None if node in quoted else node:
            case ast.Attribute(ast.Name(name), field, ast.Load()) if name in variables:
                width = number_fields(module, variables[name]).get(field)
                if width is not None and node.lineno == node.end_lineno:
                    call = f"{variables[name]}.{field}.{'read64' if width == WIDEST else 'read'}({name})"
                    yield Edit(node.lineno, node.col_offset, node.end_col_offset, call)
            case ast.Assign([ast.Attribute(ast.Name(name), field) as target]) if name in variables:
                is_plain = lines[node.lineno - 1].startswith(ASSIGNMENT, target.end_col_offset)
                if is_plain and field in number_fields(module, variables[name]):
                    stop = target.end_col_offset + len(ASSIGNMENT)
                    yield Edit(
                        node.lineno, node.col_offset, stop, f"{variables[name]}.{field}.write({name}, "
                    )
                    yield Edit(node.end_lineno, node.end_col_offset, node.end_col_offset, ")")
            case ast.Call(ast.Attribute(ast.Name(name), "at") as method, _, []) if is_layout(module, name):
                call = f"view_layout({name}, {name}.SIZE, "
                yield Edit(node.lineno, node.col_offset, method.end_col_offset + len("("), call)
            case ast.Call(ast.Name(name), [], []) if is_layout(module, name):
                yield Edit(
                    node.lineno, node.col_offset, node.end_col_offset, f"new_layout({name}, {name}.SIZE)"
                )


def rewrite_layout_access(module: Module) -> str:
    lines = module.text.encode().split(b"\n")
    members = [
        member
        for node in module.tree.body
        for member in (node.body if isinstance(node, ast.ClassDef) else [node])
    ]
    functions = [member for member in members if isinstance(member, ast.FunctionDef)]
    edits = [edit for function in functions for edit in edits_of(module, function, lines)]
    for line, start, stop, text in sorted(edits, reverse=True):
        lines[line - 1] = lines[line - 1][:start] + text.encode() + lines[line - 1][stop:]
    return b"\n".join(lines).decode()
