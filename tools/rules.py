"""Refuses what a hot module cannot do, because compiled it would fail or would mean something else."""

import ast
from collections.abc import Iterator

from tools.c_types import INT, annotation_type, constant_type, constant_uses, final_definition, local_types
from tools.project import NATIVE, CompiledClass, Module, decorators, is_c_callable, stores_to_self

Finding = tuple[ast.AST, str]
INTEGER_FUNCTIONS = {"int", "len", "ord"}
FIELD_NUMBERS = {"offset", "size", "shift", "width"}
SIGNED_RANGE = range(-(1 << 63), 1 << 63)


class TranslationError(Exception):
    """Its text has one line for each fault: `file:line: cause`."""

    @classmethod
    def at(cls, module: Module, node: ast.AST, cause: str) -> "TranslationError":
        return cls(describe(module, node, cause))


def describe(module: Module, node: ast.AST, cause: str) -> str:
    return f"{module.project.source / module.path}:{node.lineno}: {cause}"


def check_imports(module: Module) -> Iterator[Finding]:
    imported = {name for name, node in module.statements.items() if isinstance(node, ast.ImportFrom)}
    compiled = set(filter(module.is_compiled, imported))
    functions = {name for name in compiled if not module.compiled_class(name)}
    for node in ast.walk(module.tree):
        if isinstance(node, ast.alias) and node.asname in compiled:
            yield node, f"{node.name} is compiled, so it cannot be imported under another name"
        is_value = isinstance(node, ast.Name) and node.id in functions and not module.is_called(node)
        if is_value and not is_local(module, node):
            yield node, f"{node.id} is a C function here. To use it as a value, import its module"


def check_bases(module: Module) -> Iterator[Finding]:
    for node in ast.walk(module.tree):
        if not isinstance(node, ast.ClassDef):
            continue
        bases = [base for name in map(ast.unparse, node.bases) if (base := module.compiled_class(name))]
        if bases and len(node.bases) > 1:
            yield (
                node,
                f"{node.name} has several bases, and the compiled class {bases[0].name} is one of them",
            )
        if node.keywords and module.is_compiled(node.name):
            yield node, f"{node.name} is compiled, so it cannot have a metaclass or other keywords"
        yield from (
            (node, f"{node.name} derives from {base.name}, which is final") for base in bases if base.is_final
        )


def check_attributes(kind: CompiledClass) -> Iterator[Finding]:
    family = [kind, *kind.ancestors]
    declared = {name for owner in family for name in owner.attributes}
    functions = [function for owner in family for function in owner.functions.values()]
    properties = {node.name for node in functions if f"{node.name}.setter" in decorators(node)}
    for node in stores_to_self(kind.node):
        if isinstance(node.ctx, ast.Del):
            yield node, f"self.{node.attr} is part of a C struct, so it cannot be deleted"
        elif node.attr not in declared | properties:
            if any(function.name == node.attr for function in functions):
                yield node, f"self.{node.attr} is a method, so an instance cannot replace it"
            else:
                yield node, f"self.{node.attr} must first be set at the top level of __init__"
    for member in class_variables(kind):
        if member.id in declared:
            yield member, f"{member.id} is an attribute of each instance, so the class cannot also set it"
    for node in ast.walk(kind.node):
        is_cached = isinstance(node, ast.FunctionDef) and "cached_property" in decorators(node)
        is_read = isinstance(node, ast.Attribute | ast.Call) and ast.unparse(node) in (
            "self.__dict__",
            "vars(self)",
        )
        if is_cached or is_read:
            yield node, f"this needs a __dict__, and the compiled class {kind.name} has none"


def class_variables(kind: CompiledClass) -> Iterator[ast.Name]:
    """The names that a class's body assigns."""
    for member in kind.node.body:
        if isinstance(member, ast.Assign | ast.AnnAssign) and member.value:
            yield from (node for node in ast.walk(member) if is_stored_name(node))


def is_stored_name(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)


def check_overrides(kind: CompiledClass) -> Iterator[Finding]:
    """C code calls a C method through its class's table, which can hold nothing but other C methods."""
    others = [(name, node) for name, node in kind.functions.items() if name not in kind.c_methods]
    for name, node in [*others, *((node.id, node) for node in class_variables(kind))]:
        if (base := kind.c_method_owner(name)) and base.module.name != NATIVE:
            rule = "no decorator, lambda, generator, inner function, *, ** or /"
            yield (
                node,
                f"{name} overrides a C method of {base.name}, so it must be a plain method too: {rule}",
            )


def check_locals(module: Module) -> Iterator[Finding]:
    for function in ast.walk(module.tree):
        if isinstance(function, ast.FunctionDef) and is_c_callable(function):
            seen: dict[str, str] = {}
            for name, c_type in local_types(module, function):
                if seen.setdefault(name.id, c_type) != c_type:
                    yield name, f"{name.id} is annotated with two different types"


def is_local(module: Module, use: ast.Name) -> bool:
    """Whether a function around this use binds the name, as a parameter or a variable."""
    functions = (node for node in module.enclosing(use) if isinstance(node, ast.FunctionDef))
    return any(
        (isinstance(node, ast.arg) and node.arg == use.id) or (is_stored_name(node) and node.id == use.id)
        for function in functions
        for node in ast.walk(function)
    )


def is_integer(module: Module, value: ast.expr | None) -> bool:
    """Whether the source alone shows that a value is an integer."""
    if isinstance(value, ast.Constant):
        return type(value.value) is int
    if isinstance(value, ast.UnaryOp):
        return not isinstance(value.op, ast.Not) and is_integer(module, value.operand)
    if isinstance(value, ast.BinOp):
        operands = is_integer(module, value.left) and is_integer(module, value.right)
        return operands and not isinstance(value.op, ast.Div)
    if isinstance(value, ast.Call):
        function = ast.unparse(value.func)
        home, node = module.define(function)
        result = annotation_type(home, node.returns) if isinstance(node, ast.FunctionDef) else None
        return function in INTEGER_FUNCTIONS or result == INT
    if isinstance(value, ast.Name):
        home, node = module.define(value.id)
        if isinstance(node, ast.AnnAssign) and ast.unparse(node.annotation) != "Final":
            return annotation_type(home, node.annotation) == INT
        return isinstance(node, ast.AnnAssign) and is_integer(home, node.value)
    if isinstance(value, ast.Attribute) and isinstance(value.value, ast.Attribute):
        if constant_type(module, value.value) == "Field":
            return value.attr in FIELD_NUMBERS
        enumeration = module.ancestors(ast.unparse(value.value.value))
        return value.attr == "value" and enumeration[-1:] in (["IntEnum"], ["IntFlag"])
    return value is not None and constant_type(module, value) == INT


def literal_value(value: ast.expr) -> int | None:
    """The value of arithmetic on literal integers, or None for any other expression."""
    allowed = ast.Constant | ast.BinOp | ast.UnaryOp | ast.operator | ast.unaryop
    is_literal = all(isinstance(node, allowed) for node in ast.walk(value))
    return eval(ast.unparse(value)) if is_literal else None


def check_constants(module: Module) -> Iterator[Finding]:
    for use, c_type in constant_uses(module):
        name = use if isinstance(use, ast.Name) else use.value
        if use.lineno != use.end_lineno:
            yield use, f"the constant {ast.unparse(use)} must be written on one line"
        if is_local(module, name):
            yield use, f"{name.id} is a constant of the module, so a function cannot bind that name"
        if c_type == INT and isinstance(use, ast.Name):
            home, definition = final_definition(module, use.id)
            place = f"{home.project.source / home.path}:{definition.lineno}"
            is_typed = isinstance(definition.annotation, ast.Subscript)
            if not is_typed and not is_integer(home, definition.value):
                yield use, f"{use.id} is not plainly an int, so it needs a type: write Final[T] at {place}"
            elif (literal_value(definition.value) or 0) not in SIGNED_RANGE:
                yield use, f"{use.id} does not fit a signed 64-bit integer: write Final[U64] at {place}"


def check(module: Module) -> list[str]:
    """A line for each place where a hot module breaks a rule."""
    found = [*check_imports(module), *check_bases(module), *check_locals(module), *check_constants(module)]
    for kind in module.compiled_classes:
        found += [*check_attributes(kind), *check_overrides(kind)]
    found.sort(key=lambda finding: finding[0].lineno)
    return [describe(module, node, cause) for node, cause in found]
