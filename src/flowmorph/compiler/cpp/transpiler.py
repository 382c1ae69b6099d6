"""Transpile a kernel, and every function that it calls, from Python source to C++.

The supported subset is: assignments, `if`, `while`, `for` over a range or over a tuple of constants, calls with
positional arguments, and tuples of one type. A variable is scoped to the block that first assigns it. Integer division
is valid for non-negative operands only. Anything else raises `NotImplementedError`.
"""

from __future__ import annotations

import ast
import inspect
import math
import textwrap
from collections.abc import Iterator, Sequence
from itertools import count
from numbers import Real
from typing import Any, NamedTuple, cast

from flowmorph.compiler.cpp.literals import format_literal
from flowmorph.compiler.simd import vector_types

# The C++ type of each annotation whose name differs. The two array types are for the fields of a `Plan`.
TYPES = {
    "int": "Int",
    "float": "double",
    "bool": "bool",
    "None": "void",
    "FloatArray": "const float*",
    "IntArray": "const Int*",
}
_BUILTINS = {"min": "min_int", "max": "max_int", "math.isinf": "__builtin_isinf"}
_PRIMITIVE_NAME_BY_ID = {id(value): name for name, value in vars(vector_types).items()}
_OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.FloorDiv: "/",
    ast.Mod: "%",
    ast.BitAnd: "&",
    ast.BitXor: "^",
    ast.RShift: ">>",
    ast.And: "&&",
    ast.Or: "||",
    ast.Not: "!",
    ast.USub: "-",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.IsNot: "!=",
}


class _Definition(NamedTuple):
    name: str
    source: str


def transpile_kernel(kernel: Any) -> str:
    """Return the C++ definitions of a jitted function and its callees, each callee before its caller."""
    definitions: dict[Any, _Definition] = {}
    _define_function(kernel, kernel.py_func.__name__, definitions)
    return "\n\n".join(definition.source for definition in definitions.values())


def _define_function(dispatcher: Any, name: str, definitions: dict[Any, _Definition]) -> str:
    """Add a jitted function to `definitions` if it is new, and return its C++ name."""
    if dispatcher not in definitions:
        source = "\n".join(_FunctionTranspiler(dispatcher, definitions).emit_function(name))
        if any(name == definition.name for definition in definitions.values()):
            raise NotImplementedError(f"two functions of the kernel are named {name}")
        definitions[dispatcher] = _Definition(name, source)
    return definitions[dispatcher].name


class _FunctionTranspiler:
    """Transpiles one function. The `emit` methods yield lines, and the `format` methods return an expression."""

    def __init__(self, dispatcher: Any, definitions: dict[Any, _Definition]) -> None:
        function = dispatcher.py_func
        self._definitions = definitions
        self._is_inlined = dispatcher.targetoptions.get("forceinline")
        self._namespace = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
        self._node = cast(ast.FunctionDef, ast.parse(textwrap.dedent(inspect.getsource(function))).body[0])
        self._scopes = [{parameter.arg for parameter in self._node.args.args}]
        self._temporary_names = (f"temporary{index}" for index in count())

    def emit_function(self, name: str) -> Iterator[str]:
        """Yield the definition. The type of each array parameter is a template parameter, to accept any pointer."""
        template_parameters = []
        parameters = []
        for parameter in self._node.args.args:
            array_type = f"Array_{parameter.arg}"
            cpp_type = self._format_type(parameter.annotation, array_type)
            if cpp_type == array_type:
                template_parameters.append(f"class {array_type}")
            parameters.append(f"[[maybe_unused]] {cpp_type} {parameter.arg}")
        if template_parameters:
            yield f"template <{', '.join(template_parameters)}>"
        specifier = "FLOWMORPH_INLINE" if self._is_inlined else "FLOWMORPH_NOINLINE"
        signature = f"{specifier} {self._format_type(self._node.returns)} {name}({', '.join(parameters)})"
        yield from self._emit_block(signature, self._node.body)

    def _format_type(self, annotation: ast.expr | None, array_type: str = "") -> str:
        if annotation is None:
            raise NotImplementedError(f"{self._node.name} lacks a type annotation")
        match annotation:
            case ast.Subscript(ast.Name("tuple"), ast.Tuple(items)):
                return f"Tuple<{self._format_type(items[0])}, {len(items)}>"
            case ast.Name("Array") | ast.BinOp(ast.Name("Array")):
                return array_type
            case ast.Name(name) if issubclass(self._namespace.get(name, object), tuple):
                return f"const {name}&"
        return TYPES.get(ast.unparse(annotation), ast.unparse(annotation))

    def _emit_block(self, header: str, body: Sequence[ast.stmt], *declared_names: str) -> Iterator[str]:
        self._scopes.append(set(declared_names))
        yield f"{header} {{"
        for statement in body:
            for line in self._emit_statement(statement):
                yield f"  {line}"
        yield "}"
        self._scopes.pop()

    def _emit_statement(self, node: ast.stmt) -> Iterator[str]:
        match node:
            case ast.Expr(ast.Constant()):  # a docstring
                pass
            case ast.Expr(value):
                yield f"{self._format_expression(value)};"
            case ast.Return(ast.expr() as value):
                yield f"return {self._format_unparenthesised(value)};"
            case ast.AnnAssign(target, _, ast.expr() as value):
                yield from self._emit_assignment(target, value)
            case ast.Assign([first_target, *other_targets], value):
                yield from self._emit_assignment(first_target, value)
                for other_target in other_targets:
                    yield from self._emit_assignment(other_target, first_target)
            case ast.AugAssign(target, operator, value):
                yield from self._emit_assignment(target, ast.BinOp(target, operator, value))
            case ast.If(test, body, else_body):
                yield from self._emit_block(f"if ({self._format_unparenthesised(test)})", body)
                if else_body:
                    yield from self._emit_block("else", else_body)
            case ast.While(test, body, []):
                yield from self._emit_block(f"while ({self._format_unparenthesised(test)})", body)
            case ast.For(ast.Name(variable), ast.Call(ast.Name("range"), arguments), body, []):
                yield from self._emit_block(self._format_range_loop(variable, arguments), body, variable)
            case ast.For(ast.Name(variable), ast.Name(tuple_name), body, []):
                for constant in self._namespace[tuple_name]:  # unrolled
                    self._namespace[variable] = constant
                    for statement in body:
                        yield from self._emit_statement(statement)
            case _:
                raise NotImplementedError(f"cannot transpile the statement {ast.unparse(node)!r}")

    def _format_range_loop(self, variable: str, arguments: Sequence[ast.expr]) -> str:
        limits = [self._format_expression(argument) for argument in arguments]
        if len(limits) == 1:
            limits.insert(0, "0")
        step = limits[2] if len(limits) == 3 else "1"
        if step.startswith("(-"):
            raise NotImplementedError(f"cannot transpile a range with the negative step {ast.unparse(arguments[2])}")
        return f"for (Int {variable} = {limits[0]}; {variable} < {limits[1]}; {variable} += {step})"

    def _emit_assignment(self, target: ast.expr, value: ast.expr) -> Iterator[str]:
        if isinstance(target, ast.Name):
            declaration = "" if self._is_local(target.id) else "auto "
            expression = self._format_unparenthesised(value)
            self._scopes[-1].add(target.id)
            yield f"{declaration}{target.id} = {expression};"
            return
        if not isinstance(target, ast.Tuple):
            raise NotImplementedError(f"cannot transpile an assignment to {ast.unparse(target)!r}")
        # As in Python, the right-hand side is evaluated completely before any target changes.
        values = value.elts if isinstance(value, ast.Tuple) else [value]
        temporaries: list[ast.expr] = [ast.Name(next(self._temporary_names)) for _ in values]
        for temporary, element in zip(temporaries, values, strict=True):
            yield from self._emit_assignment(temporary, element)
        if not isinstance(value, ast.Tuple):
            temporaries = [ast.Subscript(temporaries[0], ast.Constant(index)) for index in range(len(target.elts))]
        for element, temporary in zip(target.elts, temporaries, strict=True):
            yield from self._emit_assignment(element, temporary)

    def _is_local(self, name: str) -> bool:
        return any(name in scope for scope in self._scopes)

    def _is_constant(self, node: ast.expr) -> bool:
        """Return whether `node` can be folded. WIDTH cannot, since it differs between the C++ targets."""
        names = {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}
        if "WIDTH" in names or any(map(self._is_local, names)):
            return False
        values = [self._namespace.get(name) for name in names]
        return all(value is math or isinstance(value, Real) for value in values)

    def _format_unparenthesised(self, node: ast.expr) -> str:
        text = self._format_expression(node)
        return text[1:-1] if text.startswith("(") and not isinstance(node, ast.Subscript) else text

    def _format_expression(self, node: ast.expr) -> str:
        format_operand = self._format_expression
        match node:
            case ast.Constant(None):
                return "NO_ARRAY"
            case ast.Tuple(items):
                return f"tuple({', '.join(map(format_operand, items))})"
            case _ if self._is_constant(node):  # `eval` sees only flowmorph's source, never a user's text
                text = format_literal(eval(ast.unparse(node), dict(self._namespace)))
                return f"({text})" if text.startswith("-") else text
            case ast.Name(name):
                return name
            case ast.Attribute(record, field):
                return f"{format_operand(record)}.{field}"
            case ast.Subscript(array, index):
                return f"{format_operand(array)}[{format_operand(index)}]"
            case ast.UnaryOp(operator, operand):
                return f"({_format_operator(operator)}{format_operand(operand)})"
            case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
                return f"({format_operand(left)} {_format_operator(operator)} {format_operand(right)})"
            case ast.BoolOp(operator, operands):
                separator = f" {_format_operator(operator)} "
                return f"({separator.join(map(format_operand, operands))})"
            case ast.IfExp(test, if_true, if_false):
                return f"({format_operand(test)} ? {format_operand(if_true)} : {format_operand(if_false)})"
            case ast.Call(ast.Name("len"), [matrix], []):
                return f"{format_operand(matrix)}.shape[0]"
            case ast.Call(function, arguments, []):
                return self._format_call(ast.unparse(function), arguments)
        raise NotImplementedError(f"cannot transpile the expression {ast.unparse(node)!r}")

    def _format_call(self, name: str, arguments: list[ast.expr]) -> str:
        callee: Any = self._namespace.get(name)
        if name in _BUILTINS:
            cpp_name = _BUILTINS[name]
        elif hasattr(callee, "py_func"):
            omitted_parameters = list(inspect.signature(callee.py_func).parameters.values())[len(arguments) :]
            arguments = [*arguments, *(ast.Constant(parameter.default) for parameter in omitted_parameters)]
            cpp_name = _define_function(callee, name, self._definitions)
        elif callee is not None and id(callee) in _PRIMITIVE_NAME_BY_ID:
            cpp_name = _PRIMITIVE_NAME_BY_ID[id(callee)]
        else:
            raise NotImplementedError(f"cannot transpile a call of {name}, which is neither jitted nor a primitive")
        return f"{cpp_name}({', '.join(map(self._format_unparenthesised, arguments))})"


def _format_operator(operator: ast.AST) -> str:
    if type(operator) not in _OPERATORS:
        raise NotImplementedError(f"cannot transpile the operator {type(operator).__name__}")
    return _OPERATORS[type(operator)]
