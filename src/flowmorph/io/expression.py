"""Parse and evaluate cuts, weights and conditions. Only allowlisted syntax is accepted, so no other code can run."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Mapping
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from flowmorph.aliases import Array
from flowmorph.errors import ConfigError, format_suggestions

MAX_LENGTH = 4000

_OPERATORS: dict[type[ast.AST], np.ufunc] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.true_divide,
    ast.Mod: np.mod,
    ast.Pow: np.float_power,
    ast.BitAnd: np.bitwise_and,
    ast.BitOr: np.bitwise_or,
    ast.RShift: np.right_shift,
    ast.LShift: np.left_shift,
    ast.And: np.logical_and,
    ast.Or: np.logical_or,
    ast.Not: np.logical_not,
    ast.Invert: np.logical_not,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
}
_FUNCTIONS: dict[str, np.ufunc] = {
    "min": np.minimum,
    "max": np.maximum,
    "atan2": np.arctan2,
    **{
        name: getattr(np, name)
        for name in (
            "abs",
            "sign",
            "sqrt",
            "exp",
            "log",
            "log10",
            "sin",
            "cos",
            "tan",
            "sinh",
            "cosh",
            "tanh",
            "hypot",
            "isfinite",
        )
    },
}

_LOGICAL_UFUNCS = (np.bitwise_and, np.bitwise_or, np.logical_not)

_NAME_PATTERN = re.compile(r"(?!\d)[\w.]+(\[-?\d+\])*")

_Term = Callable[[Mapping[str, Any]], Any]


class Expression:
    """A parsed arithmetic or logical expression of named columns.

    Args:
        text: The expression in Python's syntax. ROOT's `&&`, `||` and `!` are accepted too.

    Attributes:
        names: The columns that it reads. A list element such as `weights[0]` is one name.
        term: A function that applies the expression's NumPy ufuncs to a mapping of columns, without broadcasting.
        factor: The constant c if the expression equals c times one column, and otherwise None.

    Raises:
        ConfigError: If `text` is invalid, or uses unsupported syntax.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self.names: list[str] = []
        if len(text) > MAX_LENGTH:
            raise ConfigError(f"an expression may have at most {MAX_LENGTH} characters, not {len(text)}.")
        # ROOT's spellings of and, or and not keep their precedence under this translation.
        source = re.sub(r"!(?!=)", "~", text.replace("&&", " and ").replace("||", " or "))
        # `Columns` finds ATLAS's RNTuple fields under their TTree names too, which are valid Python.
        source = re.sub(r"(Aux(?:Dyn)?):\.?", r"\1.", source)
        self._source = " ".join(source.split())
        try:
            tree = ast.parse(self._source, mode="eval").body
            self.term = self._compile_node(tree)
            self.factor = self._compute_factor(tree)
        except (SyntaxError, RecursionError, MemoryError) as error:
            raise self._make_error(getattr(error, "msg", "it is nested too deeply")) from None

    def __reduce__(self) -> tuple[type[Expression], tuple[str]]:
        return Expression, (self.text,)

    def __call__(self, columns: Mapping[str, Array], row_count: int) -> Array:
        """Evaluate the expression on `columns` of shape `(row_count,)`, and return a read-only array of that shape."""
        try:
            with np.errstate(all="ignore"):
                return np.broadcast_to(self.term(columns), (row_count,))
        except (TypeError, OverflowError) as error:
            raise self._make_error(f"an operator does not support the type of its operands ({error})") from None

    def evaluate_cut(self, columns: Mapping[str, Array], row_count: int) -> Array:
        """Return the mask of shape `(row_count,)` that is True where the value is neither 0 nor NaN."""
        value = self(columns, row_count)
        mask: Array = (value != 0) & ~np.isnan(value)
        return mask

    def _make_error(self, reason: str) -> ConfigError:
        message = f"cannot use the expression {self.text!r}: {reason.rstrip('.')}."
        return ConfigError(message.replace("?.", "?"))  # `reason` may end with a suggestion

    def _compile_node(self, node: ast.expr) -> _Term:
        match node:
            case ast.Constant(value=int() | float() as value):
                return lambda _: value
            case ast.Name() | ast.Attribute() | ast.Subscript() if _NAME_PATTERN.fullmatch(ast.unparse(node)):
                name = ast.unparse(node)
                if name not in self.names:
                    self.names.append(name)
                return lambda columns: _promote_integers(columns[name])
            case ast.UnaryOp(op=op, operand=operand):
                return self._compile_call(_OPERATORS[type(op)], operand)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                return self._compile_call(_OPERATORS[type(op)], left, right)
            case ast.BoolOp(op=op, values=values):
                return _reduce_terms(_OPERATORS[type(op)], [self._compile_node(value) for value in values])
            case ast.Compare(ops=ops) if all(type(op) in _OPERATORS for op in ops):
                return self._compile_comparison(node)
            case ast.Call(func=ast.Name(id=name), args=args, keywords=[]):
                if name not in _FUNCTIONS:
                    raise self._make_error(f"there is no function {name!r}.{format_suggestions(name, _FUNCTIONS)}")
                if len(args) != _FUNCTIONS[name].nin:
                    raise self._make_error(f"{name} takes {_FUNCTIONS[name].nin} argument(s)")
                return self._compile_call(_FUNCTIONS[name], *args)
        raise self._make_error(f"{ast.unparse(node)!r} is not a branch, number, operator or known function")

    def _compute_factor(self, tree: ast.expr) -> float | None:
        def is_proportional(node: ast.expr) -> bool:
            match node:
                case ast.BinOp(left, ast.Mult() | ast.Div(), right) if _is_constant(right):
                    return is_proportional(left)
                case ast.BinOp(left, ast.Mult(), right) if _is_constant(left):
                    return is_proportional(right)
                case ast.UnaryOp(ast.USub(), operand):
                    return is_proportional(operand)
            return isinstance(node, ast.Name | ast.Attribute)

        if not is_proportional(tree):
            return None
        factor = float(self({self.names[0]: np.ones(1)}, 1)[0])
        return factor if 0 < abs(factor) < np.inf else None

    def _compile_call(self, function: np.ufunc, *operands: ast.expr) -> _Term:
        terms = [self._compile_node(operand) for operand in operands]
        if function in _LOGICAL_UFUNCS:
            return lambda columns: function(*(term(columns) for term in terms))
        return lambda columns: function(*(_promote_integers(term(columns)) for term in terms))

    def _compile_comparison(self, node: ast.Compare) -> _Term:
        sides = [node.left, *node.comparators]
        source = self._source.encode()  # the offsets of nodes are in bytes
        for side in sides:
            # Python parses `a > 1 & b` as `a > (1 & b)`, which is almost certainly a mistake.
            if isinstance(side, ast.BinOp) and isinstance(side.op, ast.BitAnd | ast.BitOr):
                before = source[: side.col_offset].rstrip()
                after = source[side.end_col_offset :].lstrip()
                if not (before.endswith(b"(") and after.startswith(b")")):
                    raise self._make_error("write `and` and `or`, or put brackets on both sides of & and |")
        # `a < b < c` means `a < b and b < c`.
        comparisons = zip(node.ops, sides, sides[1:], strict=False)
        terms = [self._compile_call(_OPERATORS[type(op)], left, right) for op, left, right in comparisons]
        return _reduce_terms(np.logical_and, terms)


@lru_cache(maxsize=1024)
def parse_expression(text: str) -> Expression:
    """Return `Expression(text)`, from a cache."""
    return Expression(text)


def join_cuts(*cuts: str | None) -> str | None:
    """Return the conjunction of the nonempty `cuts`, or None if there is none."""
    nonempty_cuts = [cut for cut in cuts if cut]
    if len(nonempty_cuts) == 1:
        return nonempty_cuts[0]
    return " and ".join(f"({cut})" for cut in nonempty_cuts) or None


def _is_constant(node: ast.expr) -> bool:
    return not any(isinstance(child, ast.Name) for child in ast.walk(node))


def _reduce_terms(function: np.ufunc, terms: list[_Term]) -> _Term:
    return lambda columns: reduce(function, (term(columns) for term in terms))


def _promote_integers(column: Any) -> Any:
    """Promote booleans and narrow integers to int64, so that sums of flags count and differences do not wrap."""
    is_narrow = hasattr(column, "dtype") and column.dtype.kind in "biu" and column.itemsize < 8
    return column.astype(np.int64) if is_narrow else column
