"""SIMD vector types for numba, with their operators and memory access.

A vector holds one value for each of `WIDTH` rows, so a kernel reads like the formula for one row. There is no scalar
remainder loop, and therefore a row's result does not depend on its index in the batch. No function checks bounds.
`cpp/vector_types.hpp` defines the same names in C++.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir

from flowmorph.compiler.simd.target import (
    FLOAT_TYPE,
    INT32_TYPE,
    INT64_TYPE,
    MASK_TYPE,
    WIDTH,
    emit_broadcast,
    emit_extract_lanes,
    emit_insert_lanes,
    emit_vector_pointer,
    extending,
    get_intrinsic_name,
    types,
)

__all__ = ["WIDTH"]  # re-exported

# These two serve annotations and the C++ transpiler. numba infers the `_VectorType` instances below.
FloatVector = Any
UInt64Vector = Any  # with arithmetic modulo 2^64

_Emitter: TypeAlias = Callable[..., Any]  # (an IR builder, *LLVM values) -> an LLVM value


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, name: str, llvm_type: Any) -> None:
        super().__init__(f"{__name__}.{name}{WIDTH}")
        self.llvm_type = llvm_type


_FLOAT_VECTOR = _VectorType("float", FLOAT_TYPE)
_MASK_VECTOR = _VectorType("mask", MASK_TYPE)
_UINT64_VECTOR = _VectorType("uint64", INT64_TYPE)


@extending.register_model(_VectorType)
class _VectorModel(extending.models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector_type: _VectorType) -> None:
        super().__init__(manager, vector_type, vector_type.llvm_type)


def _emit_elementwise(emit: _Emitter, context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Call `emit` after broadcasting the scalar arguments to vectors."""
    element_type = types.int64 if _UINT64_VECTOR in signature.args else types.float32
    vectors = []
    for value, value_type in zip(arguments, signature.args, strict=True):
        if isinstance(value_type, _VectorType):
            vectors.append(value)
        else:
            vectors.append(emit_broadcast(builder, context.cast(builder, value, value_type, element_type)))
    return emit(builder, *vectors)


def _define_function(argument_count: int, emit: _Emitter, result_type: _VectorType = _FLOAT_VECTOR) -> Any:
    """Return an elementwise numba intrinsic."""

    def resolve_types(*argument_types: Any) -> tuple[Any, Any]:
        return result_type(*argument_types), lambda *arguments: _emit_elementwise(emit, *arguments)

    # numba reads the number of arguments from the Python signature.
    resolvers = {
        1: lambda _, a: resolve_types(a),
        2: lambda _, a, b: resolve_types(a, b),
        3: lambda _, a, b, c: resolve_types(a, b, c),
    }
    return extending.intrinsic(resolvers[argument_count])


def _define_operators(
    names: str, emit: _Emitter, result_type: _VectorType = _FLOAT_VECTOR, *, emit_uint64: _Emitter | None = None
) -> None:
    """Register binary operators for vectors. `names` are functions of the `operator` module, separated by spaces."""

    def infer_result_type(left: Any, right: Any) -> _VectorType | None:
        if _UINT64_VECTOR in (left, right):
            return _UINT64_VECTOR if emit_uint64 else None
        return result_type if isinstance(left, _VectorType) or isinstance(right, _VectorType) else None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        emitter = emit_uint64 if emit_uint64 and signature.return_type == _UINT64_VECTOR else emit
        return _emit_elementwise(emitter, context, builder, signature, arguments)

    # `extending.overload` is shorter, but compiles a function for each pair of types.
    for name in names.split():
        function = getattr(operator, name)
        extending.type_callable(function)(lambda _: infer_result_type)
        for operand_types in ((_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType)):
            extending.lower_builtin(function, *operand_types)(generate)


def _make_math_emitter(name: str) -> _Emitter:
    def emit(builder: Any, *vectors: Any) -> Any:
        intrinsic_name = get_intrinsic_name(name)
        function = builder.module.globals.get(intrinsic_name)
        if function is None:
            function_type = ir.FunctionType(FLOAT_TYPE, [FLOAT_TYPE] * len(vectors))
            function = ir.Function(builder.module, function_type, intrinsic_name)
        return builder.call(function, vectors)

    return emit


def _make_comparison_emitter(symbol: str) -> _Emitter:
    return lambda builder, a, b: builder.fcmp_ordered(symbol, a, b)


def _emit_minimum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


def _emit_maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _emit_power_of_two(builder: Any, exponent: Any) -> Any:
    biased_exponent = builder.add(builder.fptosi(exponent, INT32_TYPE), INT32_TYPE(127))
    return builder.bitcast(builder.shl(biased_exponent, INT32_TYPE(23)), FLOAT_TYPE)


def _emit_exponent(builder: Any, a: Any) -> Any:
    biased_exponent = builder.lshr(builder.bitcast(a, INT32_TYPE), INT32_TYPE(23))
    return builder.sitofp(builder.sub(biased_exponent, INT32_TYPE(127)), FLOAT_TYPE)


def _emit_to_bits(builder: Any, a: Any) -> Any:
    return builder.zext(builder.bitcast(a, INT32_TYPE), INT64_TYPE)


def _emit_to_float(builder: Any, a: Any) -> Any:
    return builder.sitofp(builder.trunc(a, INT32_TYPE), FLOAT_TYPE)


_define_operators("add iadd", ir.IRBuilder.fadd, emit_uint64=ir.IRBuilder.add)
_define_operators("sub isub", ir.IRBuilder.fsub)
_define_operators("mul imul", ir.IRBuilder.fmul, emit_uint64=ir.IRBuilder.mul)
_define_operators("truediv", ir.IRBuilder.fdiv)
_define_operators("and_", ir.IRBuilder.and_, _MASK_VECTOR, emit_uint64=ir.IRBuilder.and_)
_define_operators("xor ixor", ir.IRBuilder.xor, _MASK_VECTOR, emit_uint64=ir.IRBuilder.xor)
_define_operators("rshift", ir.IRBuilder.ashr, emit_uint64=ir.IRBuilder.ashr)
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}.items():
    _define_operators(_name, _make_comparison_emitter(_symbol), _MASK_VECTOR)

splat = _define_function(1, lambda _, a: a)  # broadcasts a scalar to all lanes
sqrt = _define_function(1, _make_math_emitter("sqrt"))
absolute = _define_function(1, _make_math_emitter("fabs"))
rint = _define_function(1, _make_math_emitter("rint"))
multiply_add = _define_function(3, _make_math_emitter("fmuladd"))  # a * b + c, fused where the hardware can
where = _define_function(3, ir.IRBuilder.select)
# These two return their second argument if either is NaN, so clamping also removes NaN.
minimum = _define_function(2, _emit_minimum)
maximum = _define_function(2, _emit_maximum)
power_of_two = _define_function(1, _emit_power_of_two)  # 2^n, for an integer n from -126 to 127
exponent = _define_function(1, _emit_exponent)  # floor(log2(a)), for a positive normal number
to_bits = _define_function(1, _emit_to_bits, _UINT64_VECTOR)  # the bit pattern of a float32
to_float = _define_function(1, _emit_to_float)  # for integers below 2^31


def _emit_element_pointer(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    """Emit the address of element `index` of a contiguous array or of a pointer."""
    if not isinstance(array_type, types.CPointer):
        array = context.make_array(array_type)(context, builder, array).data
    return builder.gep(array, [index])


@extending.intrinsic  # type: ignore[untyped-decorator]
def address(_: Any, array: Any, start: Any) -> Any:
    """Return a pointer to `array.flat[start]`. It supports indexing, and the functions below accept it as an array."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_element_pointer(context, builder, array, *arguments)

    return types.CPointer(array.dtype)(array, types.intp), generate


@extending.intrinsic  # type: ignore[untyped-decorator]
def addresses(_: Any, record: Any) -> Any:
    """Replace each array in a named tuple by a pointer, since passing an array to a function copies seven words."""
    field_types = [types.CPointer(field.dtype) if isinstance(field, types.Array) else field for field in record]
    result_type = types.BaseTuple.from_types(field_types, record.instance_class)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        fields = [builder.extract_value(arguments[0], index) for index in range(len(record))]
        for index, field_type in enumerate(record):
            if isinstance(field_type, types.Array):
                fields[index] = context.make_array(field_type)(context, builder, fields[index]).data
        return context.make_tuple(builder, result_type, fields)

    return result_type(record), generate


@extending.intrinsic  # type: ignore[untyped-decorator]
def load(_: Any, array: Any, start: Any) -> Any:
    """Return `array.flat[start : start + WIDTH]` as a vector."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _emit_element_pointer(context, builder, array, *arguments)
        return builder.load(emit_vector_pointer(builder, pointer), align=4)

    return _FLOAT_VECTOR(array, types.intp), generate


@extending.intrinsic  # type: ignore[untyped-decorator]
def store(_: Any, array: Any, start: Any, value: Any) -> Any:
    """Write the vector `value` to `array.flat[start : start + WIDTH]`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = _emit_element_pointer(context, builder, array, *arguments[:2])
        builder.store(arguments[2], emit_vector_pointer(builder, pointer), align=4)

    return types.void(array, types.intp, _FLOAT_VECTOR), generate


@extending.intrinsic  # type: ignore[untyped-decorator]
def load_scalar(_: Any, array: Any, index: Any) -> Any:
    """Return `array.flat[index]`, without numba's wraparound of negative indices."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_emit_element_pointer(context, builder, array, *arguments))

    return array.dtype(array, types.intp), generate


@extending.intrinsic  # type: ignore[untyped-decorator]
def gather(_: Any, array: Any, start: Any, index: Any) -> Any:
    """Return `array.flat[start + index]` in each lane. `index` is a float vector of integer values."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _emit_element_pointer(context, builder, array, *arguments[:2])
        offsets = emit_extract_lanes(builder, builder.fptosi(arguments[2], INT32_TYPE))
        return emit_insert_lanes(builder, [builder.load(builder.gep(pointer, [offset])) for offset in offsets])

    return _FLOAT_VECTOR(array, types.intp, _FLOAT_VECTOR), generate


@extending.intrinsic  # type: ignore[untyped-decorator]
def reduce_max(_: Any, value: Any) -> Any:
    """Return the maximum over the lanes of this thread: all lanes on a CPU, and one on a GPU."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result, *other_lanes = emit_extract_lanes(builder, arguments[0])
        for lane in other_lanes:
            result = _emit_maximum(builder, result, lane)
        return result

    return types.float32(_FLOAT_VECTOR), generate


@extending.intrinsic  # type: ignore[untyped-decorator]
def reduce_sum(_: Any, value: Any) -> Any:
    """Return the pairwise sum over the lanes. Only the CPU target supports this."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        int32 = ir.IntType(32)
        vector = arguments[0]
        while vector.type.count > 1:
            half = vector.type.count // 2
            halves = []
            for start in (0, half):
                indices = ir.VectorType(int32, half)([int32(lane) for lane in range(start, start + half)])
                halves.append(builder.shuffle_vector(vector, vector, indices))
            vector = builder.fadd(*halves)
        return builder.extract_element(vector, int32(0))

    return types.float32(_FLOAT_VECTOR), generate
