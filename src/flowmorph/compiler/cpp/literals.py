"""Format numbers, arrays and strings as C++ literals."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np

from flowmorph.aliases import Array

_CPP_TYPE_BY_DTYPE = {"float32": "float", "int64": "Int"}
_ITEMS_PER_LINE = 8


def format_literal(value: Any) -> str:
    """Return a literal of type bool, `Int`, float (for NumPy's float32) or double."""
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if isinstance(value, int | np.integer):
        return f"Int({value}LL)" if abs(int(value)) >= 2**31 else f"{value}L"
    suffix = "f" if isinstance(value, np.float32) else ""
    if math.isnan(value):
        return f'__builtin_nan{suffix}("")'
    if math.isinf(value):
        sign = "-" if value < 0 else ""
        return f"{sign}__builtin_inf{suffix}()"
    return f"{value!s}{suffix}"  # the shortest decimal that round-trips


def format_string_literal(text: str) -> str:
    """Return a one-line ASCII string literal, which is also safe inside a comment."""
    escaped = re.sub(rb"[^\w .,:;()\[\]<>=+&|!%-]", lambda byte: b"\\%03o" % byte[0][0], text.encode(errors="replace"))
    return f'"{escaped.decode()}"'


def format_array_definition(name: str, array: Array) -> str:
    """Return the definition of a constant `name` with the flattened values of a float32 or int64 `array`."""
    items = [format_literal(value) for value in array.ravel()]
    lines = (",".join(items[start : start + _ITEMS_PER_LINE]) for start in range(0, len(items), _ITEMS_PER_LINE))
    return f"inline constexpr {_CPP_TYPE_BY_DTYPE[array.dtype.name]} {name}[] = {{\n" + ",\n".join(lines) + "};"
