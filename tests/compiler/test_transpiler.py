"""Transpiled C++ computes what the Python source does, and unsupported constructs are rejected."""

import itertools
import shutil
import subprocess

import numba
import pytest

from flowmorph.compiler.cpp.transpiler import transpile_kernel
from flowmorph.compiler.simd.target import device_function

SCALE = 3
OFFSETS = (2, -5)
PRELUDE = """
#include <algorithm>
#include <array>
#include <cstdio>
#define FLOWMORPH_INLINE inline
#define FLOWMORPH_NOINLINE
using Int = long;
template <class T, int N> using Tuple = std::array<T, N>;
Tuple<Int, 2> tuple(Int a, Int b) { return {a, b}; }
Int min_int(Int a, Int b) { return std::min(a, b); }
Int max_int(Int a, Int b) { return std::max(a, b); }
"""


@numba.njit(forceinline=True)  # unlike an `inline_function`, Python can call this
def divide(value: int, divisor: int = 4) -> tuple[int, int]:
    return value // divisor, value % divisor


@device_function
def use_every_construct(a: int, b: int) -> int:
    """Docstrings are skipped."""
    total = previous = 2**SCALE - 1
    a, b = b, a + b
    quotient, remainder = divide(b)
    for index in range(a):
        total += index * SCALE
    for index in range(1, b, 2):
        if index > 3 and not (index & 2) == 0:  # noqa: SIM201
            total -= index ^ a
        elif index == 1 or b < 0:
            total *= 2
        else:
            total += index >> 1
    for offset in OFFSETS:
        total = total - offset * (quotient if remainder != 0 else -previous)
    while total > 50:
        total = total // 2
    return total + min(a, b) * max(a, remainder)


@pytest.mark.skipif(not shutil.which("g++"), reason="g++ is not installed")
def test_supported_constructs_match_python(tmp_path):
    arguments = list(itertools.product((0, 1, 6), (0, 4, 13)))
    calls = "".join(f'std::printf("%ld ", use_every_construct({a}, {b}));' for a, b in arguments)
    source = f"{PRELUDE}{transpile_kernel(use_every_construct)}\nint main() {{ {calls} }}"
    command = ["g++", "-std=c++17", "-Wall", "-Werror", "-xc++", "-", "-o", tmp_path / "program"]
    subprocess.run(command, input=source, text=True, check=True)
    actual = subprocess.check_output([tmp_path / "program"], text=True).split()
    assert list(map(int, actual)) == [use_every_construct.py_func(a, b) for a, b in arguments]


def use_break(a: int) -> None:
    while a > 0:
        break


def use_negative_step(a: int) -> None:
    for index in range(a, 0, -1):
        a += index


def use_power(a: int) -> int:
    return a**2


def use_chained_comparison(a: int) -> bool:
    return 0 < a < 2


def use_keyword_argument(a: int) -> int:
    return divide(a, divisor=2)[0]


def use_python_function(a: int) -> int:
    return abs(a)


def use_item_assignment(a: int) -> None:
    a[0] = 1


def omit_annotation(a) -> int:
    return a


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (use_break, "statement 'break'"),
        (use_negative_step, "negative step"),
        (use_power, "operator Pow"),
        (use_chained_comparison, "expression '0 < a < 2'"),
        (use_keyword_argument, "divisor=2"),
        (use_python_function, "call of abs"),
        (use_item_assignment, r"assignment to 'a\[0\]'"),
        (omit_annotation, "lacks a type annotation"),
    ],
)
def test_unsupported_construct_raises(function, message):
    with pytest.raises(NotImplementedError, match=message):
        transpile_kernel(device_function(function))
