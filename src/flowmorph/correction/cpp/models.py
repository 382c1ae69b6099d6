"""Generate C++ for models: their parameters as constants, and the loops that pass objects to the shared kernel."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from flowmorph.aliases import Array
from flowmorph.compiler.cpp import targets
from flowmorph.compiler.cpp.literals import format_array_definition, format_literal, format_string_literal
from flowmorph.compiler.simd.program import Program
from flowmorph.correction.cpp.expressions import translate_expression
from flowmorph.correction.flow import kernel
from flowmorph.correction.flow.engine import get_check_rows
from flowmorph.correction.flow.program import build_program
from flowmorph.correction.model.correction import Correction
from flowmorph.correction.model.object_keys import SeedColumns
from flowmorph.io.expression import parse_expression

_STANDARD_HEADERS = ("cmath", "cstdio", "cstdlib", "initializer_list", "stdexcept")
_SLOTS_PER_LABEL = 2  # a 64-bit label is stored in two float32 seeds


def compute_fingerprint(content: str | bytes) -> str:
    """Return a 12-digit hexadecimal digest of `content`, for use in C++ identifiers and file names."""
    return hashlib.sha256(content.encode() if isinstance(content, str) else content).hexdigest()[:12]


@cache
def generate_library() -> tuple[str, str]:
    """Generate the C++ that all models share: the kernel, objects.hpp and expressions.hpp.

    Returns:
        Its namespace and its source. The namespace and the include guard contain a digest of the source, so a
        program with several exported headers compiles each version of the library once.
    """
    resources = [targets.read_resource(__package__, name) for name in ("objects.hpp", "expressions.hpp")]
    body = "\n\n".join([targets.generate_kernel_source(kernel), *resources])
    namespace = f"flowmorph_{compute_fingerprint(body)}"
    includes = "".join(f"#include <{header}>\n" for header in _STANDARD_HEADERS)
    guard = f"#ifndef {namespace.upper()}\n#define {namespace.upper()}"
    return namespace, f"{guard}\n{targets.INCLUDES}\n{includes}\nnamespace {namespace} {{\n{body}\n}}\n#endif\n"


class CppModelSpec(NamedTuple):
    """A model, and the C++ that reads and writes object `i` for it.

    Attributes:
        variants: the nominal model, followed by its variations and replicas.
        label: describes the model in error messages.
        cut: a boolean C++ expression that selects the objects to correct.
        columns: the C++ expression of each input and seed column, by the model's name for it.
        seed_columns: the names of the columns that seed the random numbers.
        fields: identifies the outputs. Two models that share one must not select the same object.
        store_statements: C++ statements that store `row.outputs`.
    """

    variants: Sequence[Correction]
    label: str
    cut: str
    columns: Mapping[str, str]
    seed_columns: SeedColumns
    fields: Sequence[object]
    store_statements: Sequence[str]


class ModelCodeGenerator:
    """Generates the C++ of several models. Equal arrays are defined once, since variations share nearly all.

    Args:
        specs: the models. All have the same number of variants.

    Attributes:
        namespace: the namespace of the shared library. The generated code belongs inside it.
        library: the source of the shared library.
    """

    def __init__(self, specs: Sequence[CppModelSpec]) -> None:
        self._specs = specs
        self._array_definitions: dict[str, str] = {}
        self._programs = [[build_program(model) for model in spec.variants] for spec in specs]
        self.namespace, self.library = generate_library()

    def generate_constants(self) -> str:
        """Return the definitions of the arrays, of `models<index>[variant]` and of `verify_check_rows()`."""
        model_definitions = []
        for index, programs in enumerate(self._programs):
            initializers = ",\n".join(map(self._format_initializer, programs))
            model_definitions.append(f"inline constexpr Model models{index}[] = {{\n{initializers}}};")
        checks = " &&\n    ".join(["true", *map(self._format_check_call, range(len(self._specs)))])
        check_function = f"inline bool verify_check_rows() {{\n  return {checks};\n}}"
        return "\n".join([*self._array_definitions.values(), *model_definitions, check_function])

    def generate_statements(self) -> str:
        """Return the statements that correct all objects, for a function that defines `count` and `variant`."""
        if not self._specs:
            return ""
        variant_count = len(self._programs[0])
        lines = [
            "static const bool is_verified = verify_check_rows();",
            'if (!is_verified) fail("flowmorph: this build does not reproduce the check rows of the model.");',
            f'if (variant < 0 || variant >= {variant_count}) fail("flowmorph: the model has no such replica.");',
            *self._generate_overlap_checks(),
        ]
        for index in range(len(self._specs)):
            lines += self._generate_loop(index)
        return "\n".join(f"  {line}" for line in lines)

    def _generate_overlap_checks(self) -> list[str]:
        """Return the loops that fail if two models of one field select the same object."""
        indices_by_field: dict[object, list[int]] = {}
        for index, spec in enumerate(self._specs):
            for field in spec.fields:
                indices_by_field.setdefault(field, []).append(index)
        lines = []
        for indices in dict.fromkeys(map(tuple, indices_by_field.values())):
            if len(indices) == 1:
                continue
            labels = "; ".join(self._specs[index].label for index in indices)
            message = format_string_literal(f"flowmorph: an object belongs to two of these: {labels}.")
            match_count = " + ".join(f"int({self._specs[index].cut})" for index in indices)
            lines += ["for (std::size_t i = 0; i < count; ++i)", f"  if ({match_count} > 1) fail({message});"]
        return lines

    def _generate_loop(self, index: int) -> list[str]:
        """Return the call of `Block::correct` for model `index`, with its three lambdas."""
        spec = self._specs[index]
        header = spec.variants[0].header
        labels, values = spec.seed_columns.labels, spec.seed_columns.values
        label_slot_count = _SLOTS_PER_LABEL * len(labels)

        load_statements = []
        for slot, name in enumerate(header.inputs):
            load_statements.append(f"row.inputs[{slot}] = static_cast<float>({spec.columns[name]});")
        for position, name in enumerate(labels):
            load_statements.append(f"store_label(row.seeds + {_SLOTS_PER_LABEL * position}, {spec.columns[name]});")
        for slot, name in enumerate(values, start=label_slot_count):
            load_statements.append(f"row.seeds[{slot}] = static_cast<float>({spec.columns[name]});")

        is_within = "true"
        if header.within:
            inputs = {name: f"inputs[{slot}]" for slot, name in enumerate(header.inputs)}
            is_within = f"is_true({translate_expression(parse_expression(header.within), inputs)})"

        block = self._format_block(index, seed_count=label_slot_count + len(values))
        return [
            f"{block}.correct(models{index}[variant], {len(labels)}, count,",
            "  [&](std::size_t i, auto& row) {",
            f"    if (!({spec.cut})) return false;",
            *(f"    {statement}" for statement in load_statements),
            "    return true;",
            "  },",
            f"  []([[maybe_unused]] const float* inputs) {{ return {is_within}; }},",
            "  [&](std::size_t i, const auto& row) {",
            *(f"    {statement}" for statement in spec.store_statements),
            "  });",
        ]

    def _format_block(self, index: int, seed_count: int) -> str:
        """Return the C++ that constructs a `Block` with enough scratch memory for all variants of model `index`."""
        header = self._specs[index].variants[0].header
        scratch_slot_count = max(sum(program.scratch_sizes) for program in self._programs[index])
        return f"Block<{len(header.inputs)}, {seed_count}, {len(header.features)}, {scratch_slot_count}>()"

    def _format_check_call(self, index: int) -> str:
        rows = get_check_rows(self._specs[index].variants[0])
        assert rows is not None
        label_count = rows.settings.get("labels", self._programs[index][0].plan.labels)
        matrices = (rows.inputs, rows.noise, rows.outputs, rows.tolerance)
        array_names = ", ".join(self._register_array(matrix.astype(np.float32).T) for matrix in matrices)
        arguments = f"models{index}[0], {label_count}, {rows.inputs.shape[1]}, {array_names}, {rows.allowed_misses}"
        return f"{self._format_block(index, seed_count=len(rows.noise))}.verify_rows({arguments})"

    def _format_initializer(self, program: Program) -> str:
        """Return the aggregate initializer of a `Model`: {{plan fields}, {scratch sizes}}."""
        plan_fields = ", ".join(
            self._register_array(field) if isinstance(field, np.ndarray) else format_literal(field)
            for field in program.plan
        )
        scratch_sizes = ", ".join(map(str, program.scratch_sizes))
        return "  {{" + plan_fields + "}, {" + scratch_sizes + "}}"

    def _register_array(self, array: Array) -> str:
        """Return the C++ name of `array`, and record its definition if it is new."""
        name = f"array_{compute_fingerprint(array.dtype.name.encode() + array.tobytes())}"
        if name not in self._array_definitions:
            self._array_definitions[name] = format_array_definition(name, array)
        return name
