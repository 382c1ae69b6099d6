"""The conditions that a user requests for each jet, and their validation against a model."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypedDict

import numpy as np

from flowmorph.aliases import Array
from flowmorph.errors import ConfigError, format_suggestions
from flowmorph.jets.data.sample import raise_if_any_jet
from flowmorph.jets.model.header import COUNT, MASS, JetHeader

MASS_RANGE_MARGIN = 1.25  # an independent sample of the same jets has a few just beyond the trained range
MAX_SINGLE_PARTICLE_MASS = 1e-3  # the relative mass that rounding of E^2 - p^2 in float32 can give one particle


class JetConditions(TypedDict, total=False):
    """The keyword arguments that condition generated jets. Each is a scalar, or has one value for each jet.

    A condition that is omitted is sampled conditional on the others, except for the label.
    """

    label: Any  # the class: a name, or its index in `JetGenerator.labels`
    pt: Any
    eta: Any
    mass: Any  # of the whole jet, in the unit of its pT
    relative_constituent_mass: Any  # the mass of the constituents' sum, divided by the jet pT
    multiplicity: Any


# The field of `JetValues` for each key of `JetConditions`.
_FIELD_BY_ARGUMENT = {
    "label": "label",
    "pt": "pt",
    "eta": "eta",
    "mass": "jet_mass",
    "relative_constituent_mass": "mass",
    "multiplicity": "count",
}


@dataclass(frozen=True)
class JetRequest:
    """The jets to generate. Every array has the shape `(n_jets,)`, and indexing selects jets.

    Attributes:
        keys: 64-bit hashes, each of which determines all random numbers of its jet.
        jet_indices: the indices that error messages report.
        conditions: the requested values, by field of `JetValues`. "label" is always present.
    """

    keys: Array
    jet_indices: Array
    conditions: Mapping[str, Array]

    def __getitem__(self, rows: slice | Array) -> Self:
        conditions = {name: column[rows] for name, column in self.conditions.items()}
        return type(self)(self.keys[rows], self.jet_indices[rows], conditions)


class RangeCheck(NamedTuple):
    """The result of comparing one condition with its trained range."""

    is_outside: Array  # `(n_jets,)`
    problem: str  # for `raise_if_any_jet`
    values: Array  # the requested values
    hint: str = ""


class _Interval(NamedTuple):
    low: Array
    high: Array


def parse_conditions(
    header: JetHeader, jet_count: int | None, arguments: Mapping[str, Any]
) -> tuple[int, dict[str, Array]]:
    """Validate a user's conditions, and broadcast them to one value for each jet.

    Args:
        header: the model's header.
        jet_count: the user's `n`, or None to take it from the length of the conditions.
        arguments: the user's `JetConditions`. None counts as omitted.

    Returns:
        The number of jets, and a float32 `(n_jets,)` array for each condition, by field of `JetValues`.

    Raises:
        ConfigError: if a condition is unknown, invalid, unsupported by the model, or outside its trained range.
    """
    for name in arguments:
        if name not in _FIELD_BY_ARGUMENT:
            raise ConfigError(f"a jet cannot be given {name!r}.{format_suggestions(name, _FIELD_BY_ARGUMENT)}")
    label = arguments.get("label")
    label_indices = get_label_indices(header, None if label is None else np.asarray(label))

    columns = {}
    for name, value in {**arguments, "label": label_indices}.items():
        if value is None:
            continue
        try:
            columns[name] = np.asarray(value, np.float32)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"the values of {name} must be numbers ({error}).") from None

    shapes = {name: column.shape for name, column in columns.items() if column.ndim}
    if jet_count is not None:
        jet_count = require_nonnegative_integer(jet_count, "the number of jets n")
    elif shapes:
        jet_count = min(shapes.values())[0]
    else:
        raise ConfigError("give the number of jets n, or an array with a pT, mass or multiplicity for each jet.")
    for name, shape in shapes.items():
        if shape != (jet_count,):
            raise ConfigError(f"{name} must be a scalar or have the shape ({jet_count},), not {shape}.")

    # Scalars are validated once, before they are broadcast to all jets.
    arrays = np.broadcast_arrays(*map(np.atleast_1d, columns.values()))
    conditions = {_FIELD_BY_ARGUMENT[name]: array for name, array in zip(columns, arrays, strict=True)}
    check_conditions(header, conditions)
    for check in compare_with_trained_ranges(header, conditions):
        raise_if_any_jet(check.is_outside, check.problem, values=check.values, hint=check.hint, error_type=ConfigError)
    return jet_count, {field: np.broadcast_to(column, jet_count) for field, column in conditions.items()}


def get_label_indices(header: JetHeader, label: Any) -> Any:
    """Convert class names to indices in `header.labels`.

    Args:
        header: the model's header.
        label: a NumPy or awkward array of names or of indices, or None for a model with one class.

    Returns:
        The indices, in an array of the same kind and shape, or 0 for None.

    Raises:
        ConfigError: if a name is unknown, or the model needs a label and has none, or the reverse.
    """
    valid_labels = ", ".join(header.labels)
    if label is None:
        if len(header.labels) > 1:
            raise ConfigError(f"label is required for a model with several classes: the labels are {valid_labels}.")
        return 0
    if not header.labels:
        raise ConfigError("this model was trained on one class of jets, and takes no label.")
    has_names = label.dtype.kind in "UO" if isinstance(label, np.ndarray) else "string" in str(label.type)
    if not has_names:
        return label
    indices: Any = -1
    for index, name in enumerate(header.labels):
        indices = np.where(label == name, index, indices)
    if np.any(indices < 0):
        unknown_name = str(np.ravel(label)[np.ravel(indices) < 0][0])
        raise ConfigError(f"there is no class {unknown_name!r}: the labels are {valid_labels}.")
    return indices


def check_conditions(header: JetHeader, conditions: Mapping[str, Array]) -> None:
    """Raise a `ConfigError` for conditions that the model does not support, or values that no jet can have.

    Args:
        header: the model's header.
        conditions: `(n_jets,)` arrays, by field of `JetValues`.
    """
    _check_model_supports(header, conditions)

    def raise_if_any(is_invalid: Array, problem: str, field: str) -> None:
        raise_if_any_jet(is_invalid, problem, values=conditions[field], error_type=ConfigError)

    for field, description in (("pt", "a pt"), ("eta", "an eta"), ("jet_mass", "a jet mass")):
        if field in conditions:
            raise_if_any(~np.isfinite(conditions[field]), f"has {description} that is not finite", field)
    classes = ", ".join(f"{index} for {name}" for index, name in enumerate(header.labels))
    raise_if_any(
        ~np.isin(conditions["label"], range(header.classes)), f"has a label that is none of {classes}", "label"
    )
    if "count" not in conditions:
        return
    multiplicity = conditions["count"]
    raise_if_any(
        ~np.isin(multiplicity, range(1, header.particles + 1)),
        f"asks for a multiplicity that is not a whole number from 1 to {header.particles}",
        "count",
    )
    mass = _compute_relative_mass_interval(header, conditions)
    if mass is not None:
        raise_if_any(
            np.where(multiplicity == 1, mass.low > MAX_SINGLE_PARTICLE_MASS, mass.high == 0),
            "asks for a mass that contradicts its multiplicity: one particle has no mass, and several have some",
            "jet_mass" if "jet_mass" in conditions else "mass",
        )


def compare_with_trained_ranges(header: JetHeader, conditions: Mapping[str, Array]) -> list[RangeCheck]:
    """Compare each requested pT, eta and mass with the range of the training sample.

    Args:
        header: the model's header.
        conditions: `(n_jets,)` arrays, by field of `JetValues`.

    Returns:
        One result for each condition that has a range.
    """
    checks = []
    pt_range = header.pt_range or (1e-30, np.inf)
    for field, description, trained_range in (("pt", "a pT", pt_range), ("eta", "an eta", header.eta_range)):
        if field in conditions and trained_range:
            low, high = np.array(trained_range, np.float32)
            values = conditions[field]
            problem = f"asks for {description} outside the trained range, {low:g} to {high:g}"
            checks.append(RangeCheck((values < low) | (values > high), problem, values))

    mass = _compute_relative_mass_interval(header, conditions)
    if mass is not None:
        min_mass, max_mass = header.mass_range
        upper_margin = MASS_RANGE_MARGIN
        if "jet_mass" in conditions and not header.whole:  # the whole jet is heavier than its leading constituents
            upper_margin = MASS_RANGE_MARGIN**2
        is_inside = (mass.high >= min_mass / MASS_RANGE_MARGIN**2) & (mass.low <= max_mass * upper_margin)
        problem = f"asks for a mass outside the trained range, {min_mass:.4g} to {max_mass:.4g}"
        if "mass" in conditions:
            hint = "relative_constituent_mass is the mass of the constituents' sum divided by the jet pT."
            checks.append(RangeCheck(~is_inside, problem, conditions["mass"], hint))
        else:
            checks.append(RangeCheck(~is_inside, f"{problem} times the jet pT", conditions["jet_mass"]))
    return checks


def require_nonnegative_integer(value: Any, name: str) -> int:
    """Return `value` as an int, or raise a `ConfigError` that names the parameter `name`."""
    if not hasattr(value, "__index__") or not 0 <= value < 2**62:
        raise ConfigError(f"{name} must be a whole number from 0 to 2^62, not {value!r}.")
    return operator.index(value)


def _check_model_supports(header: JetHeader, conditions: Mapping[str, Array]) -> None:
    if ("mass" in conditions or "jet_mass" in conditions) and header.conditions <= MASS:
        raise ConfigError(f"the variant {header.variant} is not conditioned on the mass.")
    if "count" in conditions and header.conditions <= COUNT:
        raise ConfigError(f"the variant {header.variant} is not conditioned on the multiplicity.")
    if "pt" in conditions and not header.takes_pt:
        raise ConfigError(
            f"the variant {header.variant} does not see a jet's pT, and its training sample spans too wide a pT range "
            "to ignore that. Omit pt, train the sequential flow on this sample, or train on a narrow range."
        )
    if "jet_mass" in conditions:
        if "mass" in conditions:
            raise ConfigError("pass either mass or relative_constituent_mass, not both.")
        if header.sampler == "tables":
            raise ConfigError("this model takes a relative_constituent_mass, but not the whole jet's mass.")
        if header.pt_range is None and "pt" not in conditions:
            raise ConfigError("mass requires pt for this model, because its training jets had no pT.")


@np.errstate(all="ignore")
def _compute_relative_mass_interval(header: JetHeader, conditions: Mapping[str, Array]) -> _Interval | None:
    """Return the range of mass / pT that each jet can have, or None if no mass is requested."""
    if "jet_mass" in conditions:
        jet_mass = conditions["jet_mass"]
        if "pt" in conditions:
            return _Interval(jet_mass / conditions["pt"], jet_mass / conditions["pt"])
        min_pt, max_pt = header.pt_range or (1, 1)
        return _Interval(jet_mass / max_pt, jet_mass / min_pt)
    if "mass" in conditions:
        return _Interval(conditions["mass"], conditions["mass"])
    return None
