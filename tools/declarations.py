"""Derives Cython's declarations (a .pxd file) from the ordinary annotations of a hot module.

Each type is therefore written once, in the Python source, where mypy checks it.
"Compiled modules" in docs/architecture.md states the rules that a hot module follows.
"""

import ast
from collections.abc import Iterator

from tools.c_types import (
    NUMBERS,
    attribute_type,
    class_to_import,
    constant_uses,
    local_types,
    signature_types,
)
from tools.layout_access import NATIVE_FUNCTIONS
from tools.project import NATIVE, CompiledClass, Module

# A C function reports an exception by returning this value, and only then does its caller ask Python whether
# one is pending. Without it, a caller in another module would ask after every call.
ERROR_RESULT = "0xBAD"


def constant_variable(use: ast.expr) -> str:
    """The name of the C variable that holds a constant."""
    return "_c_" + ast.unparse(use).replace(".", "__")


def function_lines(module: Module, function: ast.FunctionDef) -> Iterator[str]:
    # `cython.locals` takes each type as one word, which native.pxd defines: longlong and ulonglong.
    variables = {
        name.id: c_type.replace("unsigned ", "u").replace(" ", "")
        for name, c_type in local_types(module, function)
    }
    if variables:
        yield f"@cython.locals({', '.join(f'{name}={c_type}' for name, c_type in variables.items())})"
    *types, result = signature_types(module, function)
    required = len(types) - len(function.args.defaults)
    parameters = [
        ("self" if argument.arg == "self" else f"{c_type} {argument.arg}")
        + ("" if position < required else "=*")
        for position, (argument, c_type) in enumerate(zip(function.args.args, types, strict=True))
    ]
    on_error = f" except? {ERROR_RESULT}" if result in NUMBERS.values() else ""
    yield f"cpdef {result} {function.name}({', '.join(parameters)}){on_error}"


def class_lines(kind: CompiledClass) -> Iterator[str]:
    members = [f"cdef public {attribute_type(kind, name)} {name}" for name in kind.attributes]
    for method in kind.c_methods.values():
        members += function_lines(kind.module, method)
    base = f"({kind.ancestors[0].name})" if kind.ancestors else ""
    yield f"cdef class {kind.name}{base}:"
    yield from (f"    {line}" for line in members or ["pass"])


def declarations(module: Module) -> str:
    """The text of a hot module's .pxd file."""
    lines = ["cimport cython", f"from {NATIVE} cimport Field, longlong, ulonglong, {NATIVE_FUNCTIONS}"]
    for name, node in module.statements.items():
        if not module.is_compiled(name):
            continue
        if isinstance(node, ast.ImportFrom):
            lines.append(f"from {module.define(name)[0].name} cimport {name}")
        elif isinstance(node, ast.FunctionDef):
            lines += function_lines(module, node)
        else:
            lines += class_lines(module.compiled_class(name))
    uses = constant_uses(module)
    classes = filter(None, (class_to_import(module, ast.unparse(use)) for use, _ in uses))
    lines += sorted({f"from {kind.module.name} cimport {kind.name}" for kind in classes})
    lines += sorted({f"cdef {c_type} {constant_variable(use)}" for use, c_type in uses})
    return "\n".join(lines) + "\n"
