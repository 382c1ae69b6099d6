"""Export a correction as one self-contained C++ header."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from string import Template

from flowmorph.aliases import StrPath
from flowmorph.compiler.cpp.literals import format_string_literal
from flowmorph.compiler.cpp.namespaces import conflicts_with_c_library
from flowmorph.compiler.cpp.targets import read_resource
from flowmorph.correction.apply.binding import make_missing_event_error
from flowmorph.correction.apply.corrector import FlowCorrector, Model
from flowmorph.correction.apply.model_spec import ModelSpec
from flowmorph.correction.cpp import models
from flowmorph.correction.cpp.expressions import translate_expression
from flowmorph.correction.model.object_keys import DIRECTION_COLUMNS, EVENT_COLUMN, SeedColumns
from flowmorph.correction.model.suffixes import DEFAULT_STRENGTHS
from flowmorph.errors import ConfigError, StorageError
from flowmorph.io.output import write_atomically

_SEED_PARAMETER_TYPES = {EVENT_COLUMN: "std::uint64_t", **dict.fromkeys(DIRECTION_COLUMNS, "float")}
_CPP_SUFFIXES = (".hpp", ".h", ".hh", ".hxx", ".h++", ".H", ".icc", ".inc", ".cpp", ".cc", ".cxx", ".C")


def export(
    model: Model,
    path: StrPath,
    *,
    namespace: str | None = None,
    apply_to: str | None = None,
    strengths: tuple[float, float] = DEFAULT_STRENGTHS,
    without: Sequence[str] = (),
) -> str:
    """Write a self-contained C++17 header that computes the same values as `FlowCorrector`.

    Args:
        model: a model or its file. All its categories, variations and replicas are exported.
        path: the header to write, with a C++ suffix such as `.hpp` or `.h`.
        namespace: the C++ namespace. By default it is the file's stem, with `_` for each invalid character.
        apply_to: a cut that replaces the model's. Category cuts still apply.
        strengths: the strengths of the variations `down` and `up`.
        without: those of "event", "eta" and "phi" that your ntuples lack. The functions then omit these parameters,
            and the inputs seed the random numbers, as they do in Python.

    Returns:
        The namespace.

    Raises:
        ConfigError: if `path` has another format's suffix, `namespace` is not an unused C++ identifier, or `without`
            has another name.
        MissingColumnError: if `without` has "event" and the model needs it.
        StorageError: if `path` exists and is not an exported header.
    """
    path = Path(path)
    if invalid_names := set(without) - _SEED_PARAMETER_TYPES.keys():
        raise ConfigError(f"without may contain only event, eta and phi; got {min(invalid_names, key=str)!r}.")
    template = read_resource(models.__package__, "exported.hpp")
    _raise_if_other_file(path, expected_prefix=template.partition("$")[0].encode())
    if path.suffix not in _CPP_SUFFIXES:
        raise ConfigError(
            f"export writes only C++ headers, so the suffix of the output path {str(path)!r} must be one of "
            f"{', '.join(_CPP_SUFFIXES)}."
        )
    if namespace is None:
        namespace = re.sub(r"\W", "_", path.stem, flags=re.ASCII)
    _validate_namespace(namespace)

    nominal = FlowCorrector(model)
    replica_count = min(len(spec.model.header.replicas) for spec in nominal.specs)
    corrector = FlowCorrector(nominal.model, apply_to=apply_to, variations=strengths, replicas=replica_count > 0)
    specs = list({spec.category_name: spec for spec in corrector.specs}.values())  # the collection is irrelevant in C++
    seed_types = {name: cpp_type for name, cpp_type in _SEED_PARAMETER_TYPES.items() if name not in without}
    substitutions = {
        "version": version("flowmorph"),
        "namespace": namespace,
        "digest": format_string_literal(corrector.model.digest),
        "n_replicas": replica_count,
        "strengths": "{:g} and {:g}".format(*strengths),
        **_generate_model_code(specs, seed_types),
    }
    substitutions["fingerprint"] = models.compute_fingerprint(repr(substitutions))
    text = Template(template).substitute(substitutions)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text)
    return namespace


def _generate_model_code(specs: Sequence[ModelSpec], seed_types: Mapping[str, str]) -> dict[str, object]:
    """Return the substitutions of exported.hpp for the categories `specs` and the seed parameters {name: C++ type}."""
    header = specs[0].model.header
    available_names = {*seed_types, *header.inputs}
    seed_columns = SeedColumns.select(
        header.hash_order, header.condition_names, header.id, available_names.__contains__
    )
    if any(spec.model.header.needs_event_number for spec in specs) and not seed_columns.labels:
        raise make_missing_event_error()

    # Any other column that a cut or the model's `id` names becomes an extra parameter.
    required_names = [name for spec in specs if spec.cut for name in spec.cut.names] + list(seed_columns.names)
    extra_names = dict.fromkeys(name for name in required_names if name not in available_names)
    extra_parameters = {name: f"column{index}" for index, name in enumerate(extra_names)}

    parameters = {name: name for name in seed_types} | extra_parameters
    columns = {name: f"get_value({parameter}, i)" for name, parameter in parameters.items()}
    columns |= {name: f"inputs[i * n_inputs + {index}]" for index, name in enumerate(header.inputs)}
    generator = models.ModelCodeGenerator([_make_cpp_spec(spec, columns, seed_columns) for spec in specs])
    return {
        "library_namespace": generator.namespace,
        "library": generator.library,
        "constants": generator.generate_constants(),
        "statements": generator.generate_statements(),
        "input_names": ", ".join(map(format_string_literal, header.inputs)),
        "n_inputs": len(header.inputs),
        "n_features": len(header.features),
        "extra_comments": "".join(
            f"//   {parameter} is {format_string_literal(name)}\n" for name, parameter in extra_parameters.items()
        ),
        "template_one": _format_template_head(extra_parameters.values()),
        "template_many": _format_template_head(parameters.values()),
        "seed_parameters_one": "".join(f"{cpp_type} {name}, " for name, cpp_type in seed_types.items()),
        "seed_parameters_many": "".join(f"[[maybe_unused]] const {name.title()}& {name}, " for name in seed_types),
        "seed_arguments": "".join(f"{name}, " for name in seed_types),
        "extra_parameters": "".join(f", const {name.title()}& {name}" for name in extra_parameters.values()),
        "extra_arguments": "".join(f", {name}" for name in extra_parameters.values()),
    }


def _make_cpp_spec(spec: ModelSpec, columns: dict[str, str], seed_columns: SeedColumns) -> models.CppModelSpec:
    return models.CppModelSpec(
        variants=list(spec.variants.values()),
        label=f"{spec.category_name} selects {spec.category}",
        cut=f"is_true({translate_expression(spec.cut, columns)})" if spec.cut else "true",
        columns=columns,
        seed_columns=seed_columns,
        fields=["corrected"],  # all categories write to the same array
        store_statements=[
            "for (std::size_t k = 0; k < n_features; ++k) corrected[i * n_features + k] = row.outputs[k];"
        ],
    )


def _format_template_head(parameter_names: Iterable[str]) -> str:
    """Return the template head that declares a type, such as `Eta` for `eta`, for each parameter."""
    type_parameters = ", ".join(f"class {name.title()}" for name in parameter_names)
    return f"template <{type_parameters}>\n" if type_parameters else ""


def _raise_if_other_file(path: Path, expected_prefix: bytes) -> None:
    if path.exists():
        with path.open("rb") as file:
            if file.read(len(expected_prefix)) not in (expected_prefix, b""):
                raise StorageError(f"{path} exists and is not an exported header, so it was not replaced.")


def _validate_namespace(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
        reason = "it must start with a letter, and have only ASCII letters, digits and underscores"
    elif name in read_resource(models.__package__, "reserved.txt").split() or conflicts_with_c_library(name):
        reason = "the language or its standard headers use that name"
    else:
        return
    raise ConfigError(
        f"{name!r} cannot be a namespace in C++: {reason}. Choose another file name, or set `namespace` (--namespace)."
    )
