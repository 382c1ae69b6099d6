"""The observables that are tested: features, derived quantities, and features relative to their constraints."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter

import numpy as np
from scipy.special import ndtr

from flowmorph.aliases import Array
from flowmorph.correction.marginals.point_masses import find_point_masses
from flowmorph.correction.model.coordinates import to_coordinate
from flowmorph.correction.model.formatting import format_sum
from flowmorph.correction.model.header import Header
from flowmorph.correction.model.schema import Coordinate, Feature, Sum
from flowmorph.correction.validation.derived import Quantity
from flowmorph.correction.validation.samples import Samples
from flowmorph.report.histograms import BEFORE, DATA
from flowmorph.stats.ranks import compute_normal_scores
from flowmorph.stats.two_sample import infer_mantissa_bits, round_mantissa

BINNING_ROWS = 20_000  # of each sample, from which bin edges and point masses are chosen
MAX_MANTISSA_BITS = 16  # no bin is narrow enough to resolve a finer rounding
EDGE_QUANTILES = np.unique(np.r_[np.arange(1, 100) / 100, ndtr(np.linspace(2.5, 3.5, 5) * [[-1], [1]]).ravel()])
MIN_TAIL_PROBABILITY = 1e-3  # limits the normal scores to ±3.1

Columns = Mapping[str, Array]


@dataclass(frozen=True)
class Observable:
    """A function of the columns whose distribution is compared between the samples.

    Attributes:
        name: Its name or formula.
        quantity: The name of the feature or derived quantity that it tests.
        compute: Maps columns to float32 values, with NaN where the observable is undefined.
        point_masses: The values that have a finite probability.
        cuts: The thresholds whose efficiencies are tested.
    """

    name: str
    quantity: str
    compute: Callable[[Columns], Array]
    point_masses: tuple[float, ...] = ()
    cuts: tuple[float, ...] = ()

    def compute_discrete_masks(self, values: Array) -> list[tuple[str, Array]]:
        """Return a label and a mask of `values` for each point mass, and lastly for the undefined values."""
        masks = [(f"= {point_mass:.6g}", values == np.float32(point_mass)) for point_mass in self.point_masses]
        return [*masks, ("undefined", ~np.isfinite(values))]


class BinnedObservable:
    """An observable of the pooled samples, with its continuous part binned in percentiles and finer in the tails.

    Args:
        observable: The observable.
        mc: Simulation's columns.
        data: Data's columns.

    Attributes:
        values: Simulation's values followed by data's, shape (n_rows,).
        is_continuous: Whether a value is finite and on no point mass, shape (n_rows,).
        edges: The inner bin edges. Bin k is edges[k − 1] < value <= edges[k].
        bin_indices: Shape (n_rows,). They are meaningful where `is_continuous`.
        normal_scores: The score of each row's bin, and 0 unless `is_continuous`. Shape (n_rows,).
    """

    def __init__(self, observable: Observable, mc: Columns, data: Columns) -> None:
        mc_values, data_values = observable.compute(mc), observable.compute(data)
        self.observable = observable
        self.values = np.concatenate([mc_values, data_values])
        point_masses = np.array(observable.point_masses, np.float32)
        self.is_continuous = np.isfinite(self.values) & ~np.isin(self.values, point_masses)

        subsample = np.concatenate([mc_values[:BINNING_ROWS], data_values[:BINNING_ROWS]])
        subsample = subsample[np.isfinite(subsample) & ~np.isin(subsample, point_masses)]
        self.edges = np.empty(0, np.float32)
        if len(subsample):
            self.edges = np.unique(np.quantile(subsample, EDGE_QUANTILES, method="lower"))
        self.bin_indices = np.searchsorted(self.edges, self.values).astype(np.uint16)

        self.normal_scores = np.zeros(len(self.values), np.float32)
        if self.is_continuous.any():
            counts = np.bincount(self.bin_indices, self.is_continuous)
            bin_scores = compute_normal_scores(np.arange(len(counts)), counts, min_tail=MIN_TAIL_PROBABILITY)
            self.normal_scores = bin_scores.astype(np.float32).take(self.bin_indices) * self.is_continuous

    def list_discrete_masks(self) -> list[tuple[str, Array]]:
        """Return the label and mask of each discrete value that occurs. A binary observable needs only its second."""
        masks = [(label, mask) for label, mask in self.observable.compute_discrete_masks(self.values) if mask.any()]
        if len(masks) <= 2 and not self.is_continuous.any():
            return masks[1:]
        return masks


def build_observables(samples: Samples, quantities: Sequence[Quantity], data_header: Header) -> list[Observable]:
    """Build the observables of the features, then of the derived quantities, and then of the coordinates.

    A coordinate can be more sensitive than its feature: a shift of the response is small against the spread of the
    energy. Features are first rounded to the precision of the coarser sample.

    Args:
        samples: The samples, from which the precision and the point masses are inferred.
        quantities: The derived quantities.
        data_header: A header with the coordinates that were inferred from these data.

    Returns:
        The observables.
    """
    feature_names = samples.header.feature_names
    bits_by_feature = {}
    for name in feature_names:
        bit_count = infer_mantissa_bits(samples.mc[name], samples.data[name], MAX_MANTISSA_BITS)
        if bit_count < MAX_MANTISSA_BITS:
            bits_by_feature[name] = bit_count
    subsample = samples.truncate(BINNING_ROWS)

    def build_observable(
        name: str, quantity_name: str, function: Callable[[Columns], Array], cuts: tuple[float, ...] = ()
    ) -> Observable:
        compute = partial(_compute_from_rounded, function, bits_by_feature)
        stage_values = [compute(subsample.get_columns(stage)) for stage in (BEFORE, DATA)]
        finite_values = [values[np.isfinite(values)] for values in stage_values if np.isfinite(values).any()]
        point_masses = find_point_masses(*finite_values) if finite_values else ()
        return Observable(name, quantity_name, compute, point_masses, cuts)

    observables = [build_observable(name, name, itemgetter(name)) for name in feature_names]
    for quantity in quantities:
        observables.append(build_observable(quantity.name, quantity.name, quantity.compute_values, quantity.cuts))
    for coordinate in data_header.coordinates:
        formula = _format_coordinate(data_header.get_feature(coordinate.feature), coordinate)
        if formula:
            function = partial(_compute_coordinate, data_header, coordinate)
            observables.append(build_observable(formula, coordinate.feature, function))
    return observables


def add_mode_columns(header: Header, columns: Columns) -> dict[str, Array]:
    """Return `columns` together with the mode index of each multimodal feature of `header`."""
    extended = dict(columns)
    for coordinate in header.coordinates:
        if coordinate.kind == "mode":
            extended[coordinate.name] = to_coordinate(header.get_feature(coordinate.feature), coordinate, columns)
    return extended


@np.errstate(all="ignore")
def _compute_from_rounded(
    function: Callable[[Columns], Array], bits_by_feature: Mapping[str, int], columns: Columns
) -> Array:
    rounded = {name: round_mantissa(columns[name], bit_count) for name, bit_count in bits_by_feature.items()}
    return np.asarray(function({**columns, **rounded}), np.float32)


def _compute_coordinate(header: Header, coordinate: Coordinate, columns: Columns) -> Array:
    """Return the coordinate's values, with NaN where the feature has a sentinel value."""
    values = to_coordinate(header.get_feature(coordinate.feature), coordinate, add_mode_columns(header, columns))
    sentinel_values = np.array([point_mass for _, point_mass in coordinate.codes], np.float32)
    return np.where(np.isin(values, sentinel_values), np.nan, values)


def _format_coordinate(feature: Feature, coordinate: Coordinate) -> str | None:
    """Return the coordinate's formula, or None if it is equivalent to the feature itself."""
    name = feature.name
    low = _format_limits(feature.at_least, "max")
    high = _format_limits(feature.at_most, "min")
    match coordinate.kind:
        case "above":
            return f"{name} - {low}"
        case "below":
            return f"{name} - {high}"
        case "ratio":
            return f"{name} / {low}"
        case "between" if low == "0":
            return f"{name} / {high}"
        case "between":
            return f"({name} - {low}) / ({high} - {low})"
        case "share" if coordinate.centre.terms:
            return f"{name} / {_format_limits([coordinate.centre], '')}"
        case "scaled":
            return f"{name} (relative to {', '.join(sorted(coordinate.parents))})"
    return None


def _format_limits(limits: Sequence[Sum], function_name: str) -> str:
    texts = [format_sum(limit) for limit in limits]
    if len(texts) != 1:
        return f"{function_name}({', '.join(texts)})"
    return f"({texts[0]})" if " " in texts[0] else texts[0]
