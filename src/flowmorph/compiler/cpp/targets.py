"""Generate a kernel's C++ for each instruction set, and the function that dispatches among them at run time."""

from __future__ import annotations

import ast
import inspect
from importlib.resources import files
from types import ModuleType
from typing import Any, NamedTuple

from flowmorph.compiler.cpp.transpiler import TYPES, transpile_kernel

INCLUDES = """\
#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__ || (defined(__GCC_IEC_559) && __GCC_IEC_559 == 0)
#error "flowmorph needs IEEE 754 arithmetic: compile this file without -ffast-math, -Ofast or their unsafe parts"
#elif defined(__clang__)
// clang defines no macro for the parts of -ffast-math. It rejects these lines under them, and prints their comments.
#pragma clang diagnostic push
#pragma clang diagnostic ignored "-Wignored-pragmas"
#pragma clang diagnostic ignored "-Wunknown-warning-option"
#pragma clang diagnostic error "-Wnan-infinity-disabled"
#pragma float_control(except, on, push)  // flowmorph: compile this file without -ffast-math or its unsafe parts
#pragma float_control(pop)
static_assert(__builtin_isnan(1.0f) + __builtin_isinf(1.0f) == 0);  // flowmorph: compile without -ffast-math's parts
#pragma clang diagnostic pop
#endif
#include <cstddef>
#include <cstdint>
#include <type_traits>
#ifndef FLOWMORPH_VECTOR_BITS
#define FLOWMORPH_VECTOR_BITS 512
#endif
#ifdef __x86_64__
#define FLOWMORPH_X86 1
#include <cpuid.h>
#include <immintrin.h>
#else
#define FLOWMORPH_X86 0
#endif
#ifdef __clang__
#define FLOWMORPH_EXACT
#else  // GCC would contract other products and sums than the kernel does, and different ones for each target
#define FLOWMORPH_EXACT optimize("fp-contract=off"),
#endif"""

EXTERNAL_KERNEL_MACRO = "FLOWMORPH_KERNEL_ELSEWHERE"  # if defined, `select_kernel` is declared but not defined

# The operations that GCC's vector operators lack, with their parameter lists.
_NATIVE_FUNCTIONS = {
    "native_fma": "Floats a, Floats b, Floats c",
    "native_sqrt": "Floats a",
    "native_rint": "Floats a",
    "native_min": "Floats a, Floats b",
    "native_max": "Floats a, Floats b",
}


class Target(NamedTuple):
    """An instruction set and a vector width."""

    name: str
    required_bits: int  # the minimum result of `vector_bits()`
    min_row_count: int  # for fewer rows, a later entry of TARGETS is faster
    register_count: int  # per vector
    lanes_per_register: int
    native_expressions: tuple[str, ...]  # in the order of _NATIVE_FUNCTIONS

    @property
    def width(self) -> int:
        """The number of rows in a vector."""
        return self.register_count * self.lanes_per_register


def _format_x86_intrinsics(prefix: str, mask: str = "") -> tuple[str, ...]:
    """Return the native expressions. AVX-512 needs `mask`, since GCC warns of an undefined value without one."""
    rounding = "roundscale" if mask else "round"
    calls = {"fmadd": "a, b, c", "sqrt": "a", rounding: "a, 8", "min": "a, b", "max": "a, b"}
    return tuple(f"{prefix}_{name}_ps({mask}{arguments})" for name, arguments in calls.items())


def _format_per_lane(template: str) -> str:
    return f"Floats{{{', '.join(template.format(lane) for lane in range(4))}}}"


_MIN_AND_MAX = ("a < b ? a : b", "a > b ? a : b")
_PORTABLE_EXPRESSIONS = (
    f"FLOWMORPH_X86 ? a * b + c : {_format_per_lane('__builtin_fmaf(a[{0}], b[{0}], c[{0}])')}",
    _format_per_lane("__builtin_sqrtf(a[{0}])"),
    _format_per_lane("__builtin_rintf(a[{0}])"),
    *_MIN_AND_MAX,
)
_SCALAR_EXPRESSIONS = (
    "__builtin_fmaf(a, b, c)",
    "_mm_cvtss_f32(_mm_sqrt_ss(_mm_set_ss(a)))",
    "__builtin_rintf(a)",
    *_MIN_AND_MAX,
)
# The narrow targets are for the few objects of one event. All targets with FMA give identical results.
TARGETS = (
    Target("avx512", 512, 5, 2, 16, _format_x86_intrinsics("_mm512_maskz", "0xFFFF, ")),
    Target("avx2", 256, 5, 2, 8, _format_x86_intrinsics("_mm256")),
    Target("avx", 256, 2, 1, 4, _format_x86_intrinsics("_mm")),
    Target("single", 256, 0, 1, 1, _SCALAR_EXPRESSIONS),
    Target("plain", 0, 0, 1, 4, _PORTABLE_EXPRESSIONS),
)
_ATTRIBUTE_BY_BITS = {512: 'target("avx512f,avx512dq,fma"),', 256: 'target("avx2,fma"),', 0: ""}


def read_resource(package: str | None, name: str) -> str:
    """Return the text of the file `name` in `package`."""
    return files(package or "").joinpath(name).read_text()


def generate_kernel_source(module: ModuleType) -> str:
    """Generate the C++ for a kernel.

    Args:
        module: the module that defines the kernel `run` and its named tuples `Plan` and `Scratch`.

    Returns:
        The two structs, a namespace with `run` for each target, and the dispatch function `select_kernel(rows)`.
    """
    body = read_resource(__package__, "vector_types.hpp") + "\n" + transpile_kernel(module.run)
    namespaces = []
    dispatch_lines = ["inline Kernel select_kernel([[maybe_unused]] Int rows) {"]
    for target in TARGETS:
        namespace = _format_namespace(target, body)
        statement = f"return {{{target.width}, {target.name}::run}};"
        if target.required_bits:
            condition = f"vector_bits() >= {target.required_bits} && rows >= {target.min_row_count}"
            namespaces.append(f"#if FLOWMORPH_X86\n{namespace}\n#endif")
            dispatch_lines.append(f"#if FLOWMORPH_X86\n  if ({condition}) {statement}\n#endif")
        else:
            namespaces.append(namespace)
            dispatch_lines.append(f"  {statement}")
    scratch_fields = ", ".join(f"*{name}" for name in module.Scratch._fields)
    sections = [
        read_resource(__package__, "prelude.hpp"),
        _format_plan_struct(module.Plan),
        f"struct Scratch {{ float {scratch_fields}; }};",
        "struct Kernel { Int width; void (*run)(const Plan&, Matrix, Matrix, Matrix, const Scratch&); };",
        f"constexpr Int MAX_ROWS = {TARGETS[0].width};  // the maximum width of any target",
        f"#ifdef {EXTERNAL_KERNEL_MACRO}\nKernel select_kernel(Int rows);\n#else",
        *namespaces,
        "\n".join([*dispatch_lines, "}"]),
        "#endif",
    ]
    return "\n\n".join(sections)


def _format_plan_struct(plan_class: type) -> str:
    class_node: Any = ast.parse(inspect.getsource(plan_class)).body[0]
    lines = ["struct Plan {"]
    for node in class_node.body:
        if isinstance(node, ast.AnnAssign):
            lines.append(f"  {TYPES[ast.unparse(node.annotation)]} {ast.unparse(node.target)};")
    return "\n".join([*lines, "};"])


def _format_namespace(target: Target, body: str) -> str:
    attributes = f"FLOWMORPH_EXACT {_ATTRIBUTE_BY_BITS[target.required_bits]}"
    is_scalar = target.lanes_per_register == 1
    if is_scalar:
        vector_attribute = ""
        gathered_lanes = "array[index]"
    else:
        vector_attribute = " __attribute__((vector_size(4 * PER_REGISTER)))"
        gathered_lanes = ", ".join(f"array[index[{lane}]]" for lane in range(target.lanes_per_register))
    lines = [
        f"namespace {target.name} {{",
        f"#define FLOWMORPH_INLINE __attribute__(({attributes} always_inline)) inline",
        f"#define FLOWMORPH_NOINLINE __attribute__(({attributes} noinline)) inline",
        f"#define FLOWMORPH_ONE_LANE {int(is_scalar)}",
        f"constexpr int REGISTERS = {target.register_count}, PER_REGISTER = {target.lanes_per_register};",
        f"typedef float Floats{vector_attribute};",
        f"typedef std::int32_t Integers{vector_attribute};",
    ]
    for (name, parameters), expression in zip(_NATIVE_FUNCTIONS.items(), target.native_expressions, strict=True):
        lines.append(f"FLOWMORPH_INLINE Floats {name}({parameters}) {{ return {expression}; }}")
    lines += [
        "template <class Index> FLOWMORPH_INLINE Floats native_gather(const float* array, Index index) {",
        f"  return Floats{{{gathered_lanes}}};",
        "}",
        body,
        "#undef FLOWMORPH_INLINE",
        "#undef FLOWMORPH_NOINLINE",
        "}",
    ]
    return "\n".join(lines)
