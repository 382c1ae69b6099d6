"""Define corrected columns in ROOT's RDataFrame, computed by generated C++."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any, NamedTuple

from flowmorph._compat.root import make_hidden_column_name
from flowmorph.compiler.cpp.literals import format_literal, format_string_literal
from flowmorph.compiler.cpp.targets import read_resource
from flowmorph.correction.apply.binding import Binding, BoundModel, bind_models
from flowmorph.correction.apply.model_spec import ModelSpec
from flowmorph.correction.apply.rdataframe_input import FrameInput
from flowmorph.correction.cpp import models
from flowmorph.correction.cpp.expressions import translate_expression
from flowmorph.correction.cpp.interpreter import declare_library, declare_source
from flowmorph.correction.model.suffixes import CORRECTED, DOWN, ORIGINAL, UP
from flowmorph.errors import ConfigError, FlowmorphError
from flowmorph.io.columns import ColumnPath
from flowmorph.io.expression import parse_expression
from flowmorph.io.names import Formula, Source, get_unit_factor


class _DeclaredFunctions(NamedTuple):
    namespace: str
    arguments: str  # the column arguments of `correct`, separated by commas


def define_columns(
    specs: Sequence[ModelSpec], frame: Any, *, is_data: bool | None, replace: bool, systematic: str | None
) -> Any:
    """Return `frame` with the corrected columns. The arguments are those of `FlowCorrector` and its `define`."""
    if not all(hasattr(frame, method) for method in ("Define", "Alias", "GetNFiles")):
        raise ConfigError(f"frame: expected an RDataFrame or one of its nodes; got {type(frame).__name__}.")
    frame_input = FrameInput(frame)
    bindings = bind_models(specs, frame_input.names, is_data=is_data, detect=frame_input.detect_sample_type)
    frame = frame_input.frame
    for binding in bindings:
        _raise_if_already_corrected(binding, frame_input)

    # The user's column names reach the generated code only through aliases, so they are never parsed as C++.
    aliases = {path[0]: make_hidden_column_name() for binding in bindings for path in binding.paths}
    frame_input.raise_if_ambiguous(aliases)
    for name, alias in aliases.items():
        frame = frame.Alias(alias, name)

    # One hidden column for each binding and variant has the results of all its fields.
    result_columns = [{suffix: make_hidden_column_name() for suffix in binding.suffixes} for binding in bindings]
    declarations = [_declare_functions(binding, aliases) for binding in bindings]
    for functions, columns in zip(declarations, result_columns, strict=True):
        for variant, column in enumerate(columns.values()):
            frame = frame.Define(column, f"{functions.namespace}::correct({variant}, {functions.arguments})")
    if systematic:
        pairs = ", ".join(f"{{{columns[DOWN]}, {columns[UP]}}}" for columns in result_columns)
        variations = f"ROOT::RVec<ROOT::RVec<ROOT::RVecD>>{{{pairs}}}"
        frame = frame.Vary([columns[CORRECTED] for columns in result_columns], variations, ["down", "up"], systematic)

    for binding, functions, columns in zip(bindings, declarations, result_columns, strict=True):
        for index, (branch,) in enumerate(binding.originals):
            for suffix, column in columns.items():
                expression = f"{functions.namespace}::get_field{index}({aliases[branch]}, {column})"
                frame = frame.Define(_make_column_name(branch, suffix), expression)
            if replace:
                frame = frame.Define(_make_column_name(branch, ORIGINAL), aliases[branch])
                frame = _replace_column(frame, branch)
    return frame


def _raise_if_already_corrected(binding: Binding, frame_input: FrameInput) -> None:
    for (branch,) in binding.originals:
        for suffix in (*binding.suffixes, ORIGINAL):
            column_name = _make_column_name(branch, suffix)
            if column_name in frame_input.names:
                raise FlowmorphError(f"{branch} has been corrected already: {column_name} exists.")


def _replace_column(frame: Any, branch: str) -> Any:
    corrected_column = _make_column_name(branch, CORRECTED)
    try:
        return frame.Redefine(branch, corrected_column)
    except import_module("ROOT").std.runtime_error as error:
        raise ConfigError(
            f"replace=True cannot redefine {branch!r}: RDataFrame does not redefine a column that is varied or whose "
            f"name is not a C++ identifier. Use replace=False, and read {corrected_column}."
        ) from error


def _make_column_name(branch: str, suffix: str) -> str:
    """Return the new column's name as a C++ identifier, which RDataFrame requires."""
    return re.sub(r"\W|^(?=\d)", "_", branch, flags=re.ASCII) + suffix


def _declare_functions(binding: Binding, aliases: Mapping[str, str]) -> _DeclaredFunctions:
    """Declare the C++ functions of `binding` to ROOT's interpreter.

    `correct(variant, columns...)` returns `(n_objects, n_fields)` values, with NaN for one that is unchanged.
    `get_field<index>(original, results)` extracts one field from those.
    """
    branches = dict.fromkeys(path[0] for path in binding.paths)
    parameters = {branch: f"column{index}" for index, branch in enumerate(branches)}
    variables = {path: f"values{index}" for index, path in enumerate(binding.paths)}
    is_simulation = f"is_true({_format_value(binding.sample_type.simulation_cut, variables)})"

    body = [f"const auto& {variable} = {_format_read(path, parameters)};" for path, variable in variables.items()]
    body += _generate_input_checks(binding, variables, is_simulation)
    error_messages = [member.missing_input_message for member in binding.members if member.missing_input_message]
    cpp_specs = []
    if error_messages:
        body.append(_format_failure(error_messages[0]))
    elif not binding.sample_type.is_all_data:
        fields = list(binding.originals)
        cpp_specs = [_make_cpp_spec(member, is_simulation, variables, fields) for member in binding.members]
    generator = models.ModelCodeGenerator(cpp_specs)

    type_parameters = ", ".join(f"class {parameter.title()}" for parameter in parameters.values())
    signature = ", ".join(f"const {parameter.title()}& {parameter}" for parameter in parameters.values())
    lines = [
        generator.generate_constants(),
        read_resource(models.__package__, "columns.hpp"),
        f"template <{type_parameters}>\nROOT::RVecD correct(int variant, {signature}) {{",
        *(f"  {line}" for line in body),
        generator.generate_statements(),
        "  return results;\n}",
        *_generate_field_getters(binding),
    ]
    source = "\n".join(lines)
    namespace = f"{declare_library()}::columns_{models.compute_fingerprint(source)}"
    declare_source(f"namespace {namespace} {{\n{source}\n}}")
    return _DeclaredFunctions(namespace, ", ".join(aliases[branch] for branch in parameters))


def _generate_input_checks(binding: Binding, variables: Mapping[ColumnPath, str], is_simulation: str) -> list[str]:
    """Return the C++ that defines `count` and `results`, validates an event, and returns early for real data."""
    fields = list(binding.originals)
    first_feature = variables[fields[0]]
    lines = [
        f"const std::size_t count = count_objects({first_feature});",
        f"ROOT::RVecD results(count * {len(fields)}, NAN);",
    ]
    for path, variable in variables.items():
        mismatch = f"!can_broadcast({variable}, {first_feature})"
        if path in fields:
            mismatch += f" || !can_broadcast({first_feature}, {variable})"
        message = f"{path[0]} has neither one value per event nor one for each of {fields[0][0]}."
        lines.append(f"if ({mismatch}) {_format_failure(message)}")
    return [
        *lines,
        "bool has_simulation = false;",
        "for (std::size_t i = 0; i < count; ++i) {",
        f"  const bool is_simulation = {is_simulation};",
        f"  if (is_simulation == is_true({_format_value(binding.sample_type.data_cut, variables)}))",
        f"    {_format_failure(binding.sample_type.conflict_message)}",
        "  has_simulation |= is_simulation;",
        "}",
        "if (!has_simulation) return results;",
    ]


def _generate_field_getters(binding: Binding) -> list[str]:
    is_integer = {}
    for member in binding.members:
        for name, path in member.fields.items():
            has_unit_factor = member.sources[name] != path
            is_integer[path] = member.spec.model.header.get_feature(name).integer and not has_unit_factor
    field_count = len(binding.originals)
    lines = []
    for index, path in enumerate(binding.originals):
        lines += [
            f"template <class Column> auto get_field{index}(const Column& original, const ROOT::RVecD& results) {{",
            f"  return extract_field<{format_literal(is_integer[path])}>(original, results, {index}, {field_count});",
            "}",
        ]
    return lines


def _format_failure(message: str) -> str:
    return f"fail({format_string_literal(f'flowmorph: {message}')});"


def _format_read(path: ColumnPath, parameters: Mapping[str, str]) -> str:
    """Return the C++ that reads `path`: a branch name, followed by indices such as "[0]"."""
    code = parameters[path[0]]
    for index in path[1:]:
        code = f"get_element({code}, {int(index[1:-1])})"
    return code


def _format_value(source: Source, variables: Mapping[ColumnPath, str]) -> str:
    """Return the C++ for the value of `source` in object `i`."""
    if not isinstance(source, Formula):
        return f"get_value({variables[source]}, i)"
    operands = {name: _format_value(operand, variables) for name, operand in source.operands}
    return translate_expression(parse_expression(source.text), operands)


def _make_cpp_spec(
    member: BoundModel, is_simulation: str, variables: Mapping[ColumnPath, str], fields: Sequence[ColumnPath]
) -> models.CppModelSpec:
    columns = {name: _format_value(source, variables) for name, source in member.sources.items()}
    store_statements = []
    for index, name in enumerate(member.spec.model.header.feature_names):
        result = f"results[i * {len(fields)} + {fields.index(member.fields[name])}]"
        factor = f"FloatType<decltype(original{index})>({get_unit_factor(member.sources[name])})"
        store_statements += [
            f"auto original{index} = {columns[name]};",
            f"if (row.outputs[{index}] != row.inputs[{index}] && std::isfinite(row.inputs[{index}]))",
            f"  {result} = row.outputs[{index}] / {factor};",
        ]
    return models.CppModelSpec(
        variants=list(member.spec.variants.values()),
        label=f"{member.spec.label} selects {member.cut.text}",
        cut=f"{is_simulation} && is_true({_format_value(member.cut, variables)})",
        columns=columns,
        seed_columns=member.seed_columns,
        fields=list(member.fields.values()),
        store_statements=store_statements,
    )
