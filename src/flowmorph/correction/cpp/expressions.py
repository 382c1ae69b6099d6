"""Translate an expression to C++ by tracing: it is evaluated on symbolic columns that record each NumPy ufunc."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from flowmorph.compiler.cpp.literals import format_literal
from flowmorph.errors import ConfigError
from flowmorph.io.expression import Expression

_INFIX_OPERATORS = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
    "equal": "==",
    "not_equal": "!=",
}
_CMATH_FUNCTIONS = ("sqrt", "exp", "log", "log10", "sin", "cos", "tan", "sinh", "cosh", "tanh")

# The C++ of each ufunc, for the operands `a` and `b`. expressions.hpp defines the helper functions.
_CPP_BY_UFUNC = {
    **{name: f"a {symbol} b" for name, symbol in _INFIX_OPERATORS.items()},
    **{name: f"std::{name}(to_floating(a))" for name in _CMATH_FUNCTIONS},
    "divide": "to_floating(a) / to_floating(b)",
    "remainder": "floor_mod(a, b)",
    "float_power": "std::pow(double(a), double(b))",
    "bitwise_and": "Int(to_uint64(a) & to_uint64(b))",
    "bitwise_or": "Int(to_uint64(a) | to_uint64(b))",
    "right_shift": "Int(to_uint64(a)) >> (to_uint64(b) < 63 ? to_uint64(b) : 63)",
    "left_shift": "Int(to_uint64(b) < 64 ? to_uint64(a) << to_uint64(b) : 0)",
    "logical_and": "a != 0 && b != 0",
    "logical_or": "a != 0 || b != 0",
    "logical_not": "a == 0",
    "negative": "-a",
    "positive": "a",
    "absolute": "a > 0 ? a : 0 - a",
    "sign": "a > 0 ? 1 : to_floating(a) < 0 ? -1 : a",
    "minimum": "std::isnan(to_floating(a)) || a < b ? a : b",
    "maximum": "std::isnan(to_floating(a)) || a > b ? a : b",
    "arctan2": "std::atan2(to_floating(a), to_floating(b))",
    "hypot": "std::hypot(to_floating(a), to_floating(b))",
    "isfinite": "bool(std::isfinite(to_floating(a)))",
}


@dataclass(frozen=True, eq=False)
class _SymbolicColumn(NDArrayOperatorsMixin):
    code: str

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any) -> _SymbolicColumn:
        parameters = ", ".join(f"auto {name}" for name in "ab"[: len(operands)])
        function = f"[]({parameters}) {{ return {_CPP_BY_UFUNC[ufunc.__name__]}; }}"
        arguments = ",\n".join([function, *map(_format_operand, operands)])
        return _SymbolicColumn(f"apply_ufunc({arguments})")


def translate_expression(expression: Expression, columns: Mapping[str, str]) -> str:
    """Return C++ that evaluates `expression` for one object, with NumPy's type promotion.

    Args:
        expression: a cut or a formula.
        columns: the C++ for the value of each name in `expression`.

    Raises:
        ConfigError: if an integer literal does not fit in 64 signed bits.
    """
    symbols = {name: _SymbolicColumn(f"widen_integer({columns[name]})") for name in expression.names}
    return _format_operand(expression.term(symbols))


def _format_operand(operand: Any) -> str:
    if isinstance(operand, _SymbolicColumn):
        return operand.code
    if isinstance(operand, np.generic):  # a constant subexpression, which NumPy has evaluated
        return f"widen_integer({format_literal(operand)})"
    if isinstance(operand, int) and operand >= 2**63:
        raise ConfigError(f"the integer {operand} in an expression is too large for C++: it must be below 2**63.")
    cpp_type = "double" if isinstance(operand, float) else "Int"
    return f"WeakScalar<{cpp_type}>{{{format_literal(operand)}}}"
