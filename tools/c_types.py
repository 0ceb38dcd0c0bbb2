"""Chooses the C type for an annotation, an attribute and a constant. `object` holds any Python value."""

import ast
from collections.abc import Iterator

from tools.project import CompiledClass, Module

INT, OBJECT = "long long", "object"
NUMBERS = {"int": INT, "U64": "unsigned long long", "bool": "bint"}
BUILTINS = {"list", "dict", "tuple", "bytes", "bytearray", "str"}


def union_members(annotation: ast.expr) -> Iterator[ast.expr]:
    if isinstance(annotation, ast.BinOp):
        yield from union_members(annotation.left)
        yield from union_members(annotation.right)
    else:
        yield annotation


def annotation_type(module: Module, annotation: ast.expr | None) -> str:
    if isinstance(annotation, ast.BinOp):
        members = (member for member in union_members(annotation) if ast.unparse(member) != "None")
        types = {annotation_type(module, member) for member in members}
        # A typed reference can also hold None. A C number cannot, and no C type holds two different types.
        return types.pop() if len(types) == 1 and types.isdisjoint(NUMBERS.values()) else OBJECT
    if isinstance(annotation, ast.Subscript):
        is_final = ast.unparse(annotation.value) == "Final"
        return annotation_type(module, annotation.slice if is_final else annotation.value)
    if not isinstance(annotation, ast.Name):
        return OBJECT
    name = annotation.id
    return name if name in BUILTINS or module.compiled_class(name) else NUMBERS.get(name, OBJECT)


def attribute_type(kind: CompiledClass, name: str) -> str:
    """The type of the annotation, or else of the literal, constructor or parameter that first sets it."""
    statement, module = kind.attributes[name], kind.module
    if isinstance(statement, ast.AnnAssign):
        return annotation_type(module, statement.annotation)
    if f"self.{name}" not in map(ast.unparse, statement.targets):  # it gets one item of an unpacked value
        return OBJECT
    value = statement.value
    if isinstance(value, ast.Constant):
        return annotation_type(module, ast.Name(type(value.value).__name__))
    if isinstance(value, ast.Call):
        return annotation_type(module, value.func)
    arguments = kind.functions["__init__"].args
    parameters = {argument.arg: argument.annotation for argument in arguments.args + arguments.kwonlyargs}
    return annotation_type(module, parameters.get(ast.unparse(value)))


def local_types(module: Module, function: ast.FunctionDef) -> Iterator[tuple[ast.Name, str]]:
    """Each annotated local variable, with its type."""
    for node in ast.walk(function):
        if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            yield node.target, annotation_type(module, node.annotation)


def signature_types(module: Module, function: ast.FunctionDef) -> list[str]:
    """The types of a function's parameters, and last that of its result."""
    annotations = [*(argument.annotation for argument in function.args.args), function.returns]
    return [annotation_type(module, annotation) for annotation in annotations]


def final_definition(module: Module, name: str) -> tuple[Module, ast.AnnAssign] | None:
    """The statement `name: Final = ...` or `name: Final[T] = ...`, with its module."""
    home, node = module.define(name)
    is_final = isinstance(node, ast.AnnAssign) and ast.unparse(node.annotation).partition("[")[0] == "Final"
    return (home, node) if is_final else None


def is_number_field(module: Module, layout: str, name: str) -> bool:
    """Whether a layout's member is a `Field`. Byte strings and nested layouts are other descriptors."""
    home, definition = module.define(layout)
    if not isinstance(definition, ast.ClassDef) or not definition.bases:
        return False
    for member in definition.body:
        if isinstance(member, ast.Assign) and ast.unparse(member.targets[0]) == name:
            return is_field(home, member.value)
    is_replaced = any(
        isinstance(member, ast.FunctionDef) and member.name == name for member in definition.body
    )
    return not is_replaced and is_number_field(home, ast.unparse(definition.bases[0]), name)


def is_field(module: Module, value: ast.expr) -> bool:
    """Whether a value is another layout's field, or comes from a function that is declared to make one."""
    if not isinstance(value, ast.Call):
        return constant_type(module, value) == "Field"
    maker = module.define(ast.unparse(value.func))[1]
    result = maker.returns if isinstance(maker, ast.FunctionDef) else value.func
    return result is not None and ast.unparse(result) == "Field"


def mentions(module: Module, name: str) -> bool:
    """Whether a module defines, imports or uses a name."""
    return name in module.statements or any(
        (isinstance(node, ast.Name) and node.id == name)
        or (isinstance(node, ast.alias) and (node.asname or node.name) == name)
        for node in module.parents
    )


def class_to_import(module: Module, constant: str) -> CompiledClass | None:
    """The compiled class of an imported constant, if the module leaves its name free for the .pxd file."""
    if (definition := final_definition(module, constant)) is None:
        return None
    home, statement = definition
    kind = home.compiled_class(annotation_type(home, statement.annotation))
    return None if kind is None or mentions(module, kind.name) else kind


def constant_type(module: Module, node: ast.AST) -> str | None:
    """The type of a Final name, of an enumeration's member, or of a layout's field or size. Else None."""
    if isinstance(node, ast.Name) and (definition := final_definition(module, node.id)):
        annotation = definition[1].annotation
        if not isinstance(annotation, ast.Subscript):
            return INT
        # The annotation's names are those of the defining module. This one may not have imported them.
        c_type = annotation_type(definition[0], annotation)
        is_same_class = module.define(c_type) == definition[0].define(c_type)
        is_known = c_type in {*NUMBERS.values(), *BUILTINS, "Field"} or is_same_class
        return c_type if is_known or class_to_import(module, node.id) else OBJECT
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
        ancestors = module.ancestors(node.value.id)
        if "Layout" in ancestors:
            if node.attr == "SIZE":
                return INT
            return "Field" if is_number_field(module, node.value.id, node.attr) else None
        if node.attr.isupper() and ancestors[-1:] in (["IntFlag"], ["IntEnum"], ["Enum"]):
            return INT if "IntFlag" in ancestors else OBJECT
    return None


def constant_uses(module: Module) -> list[tuple[ast.Name | ast.Attribute, str]]:
    """Each place where a function reads a constant that a C variable can stand for, with that one's type."""
    functions = (node for node in ast.walk(module.tree) if isinstance(node, ast.FunctionDef))
    nodes = {node for function in functions for statement in function.body for node in ast.walk(statement)}
    uses = [
        (node, c_type)
        for node in nodes
        if isinstance(getattr(node, "ctx", None), ast.Load)
        and (c_type := constant_type(module, node))
        and is_replaceable(module, node)
        and not (c_type == INT and needs_object(module, node))
    ]
    return sorted(uses, key=lambda use: (use[0].lineno, use[0].col_offset))


def is_replaceable(module: Module, node: ast.AST) -> bool:
    """Whether other text can take this expression's place.

    Python 3.11 gives no exact positions inside an f-string. In a `case`, a plain name would match anything.
    """
    return not any(isinstance(outer, ast.JoinedStr | ast.pattern) for outer in module.enclosing(node))


def needs_object(module: Module, node: ast.AST) -> bool:
    """Whether a flag is used in a way that a plain integer does not support: `.name`, `in` or `is`."""
    parent = module.parents[node]
    if isinstance(parent, ast.Compare) and isinstance(node, ast.Attribute) and node.attr != "SIZE":
        return any(isinstance(operator, ast.In | ast.NotIn | ast.Is | ast.IsNot) for operator in parent.ops)
    return isinstance(parent, ast.Attribute)
