"""Load and check the rows of simulation and data, for training or validation."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np

from flowmorph.aliases import DATA, MC
from flowmorph.correction.config import Config, Sample
from flowmorph.correction.samples.holdout import Split
from flowmorph.correction.samples.precision import is_coarse
from flowmorph.correction.samples.rows import Rows, compute_effective_size
from flowmorph.correction.samples.selection import Cutflow, RowSelector
from flowmorph.correction.samples.weights import MIN_NET_FRACTION, compute_capping_factors, fit_net_fraction
from flowmorph.errors import ConfigError, FlowmorphError, prefix_errors
from flowmorph.io.filesets import InputFile, expand_input_files, get_metadata_is_data
from flowmorph.io.locations import get_file_key, redact_url
from flowmorph.io.ntuples import open_ntuples

MIN_ROWS = 100
MIN_EFFECTIVE_ROWS = 30

logger = logging.getLogger("flowmorph")


class _Input(NamedTuple):
    sample: Sample  # the settings that apply to `source`
    source: Any  # an `InputFile`, or arrays


def read_samples(
    config: Config, mc: Any, data: Any, split: Split, extra_names: Sequence[str] = (), *, mc_only: bool = False
) -> tuple[list[Rows], dict[str, Cutflow]]:
    """Read and select the rows of simulation and data.

    Args:
        config: The files, names, cuts and weights.
        mc: Arrays that replace the config's simulation files, or a list with arrays for each of its samples, or None.
        data: The same for data.
        split: Selects among each file's rows.
        extra_names: The columns to read into `Rows.extras`.
        mc_only: Whether to read only the simulation.

    Returns:
        Each sample's rows, at most `config.row_limit` of them, and the cutflows under the keys "mc" and "data".

    Raises:
        FlowmorphError: If a file or a column is missing, no row is selected, or an input does not fit into float32.
    """
    # Both samples' files are listed before either is read, so that a wrong path fails immediately.
    inputs_by_name = {"mc": _list_inputs(config, "mc", mc)}
    if not mc_only:
        inputs_by_name["data"] = _list_inputs(config, "data", data)
    samples = []
    cutflows = {}
    for name, inputs in inputs_by_name.items():
        loader = _SampleLoader(config, DATA if name == "data" else MC, split, extra_names)
        with prefix_errors(name):
            samples.append(loader.load_rows(inputs))
        cutflows[name] = loader.cutflow
    return samples, cutflows


def restrict_to_common_conditions(
    config: Config, samples: list[Rows], cutflows: dict[str, Cutflow]
) -> tuple[Rows, Rows]:
    """Drop the rows at whose conditions either sample is empty, cap outlying weights, and log the cutflows.

    Args:
        config: Provides the names of the conditions.
        samples: Simulation and data, from `read_samples`.
        cutflows: Their cutflows, which are updated in place.

    Returns:
        Simulation and data, each with a mean weight of 1.

    Raises:
        FlowmorphError: If the samples do not overlap in a condition, or too few rows or effective rows remain.
    """
    samples = _check_and_normalize(_restrict_to_common_ranges(config, samples), cutflows)
    samples = _check_and_normalize(_restrict_to_positive_net_weight(samples), cutflows)
    for rows, (name, cutflow) in zip(samples, cutflows.items(), strict=True):
        cutflow.negative_weights = int((rows.weight < 0).sum())
        cutflow.effective_rows = compute_effective_size(rows.weight)
        _log_cutflow(name, cutflow)
    return samples[MC], samples[DATA]


def _log_cutflow(name: str, cutflow: Cutflow) -> None:
    logger.info(f"{name}: {cutflow.used:,} rows of {cutflow.read:,}, {cutflow.effective_rows:,.0f} effective")
    if cutflow.non_finite:
        logger.warning(f"{name}: {cutflow.non_finite:,} rows with a missing or non-finite input are left out")
    if cutflow.capped_weights:
        logger.warning(f"{name}: {cutflow.capped_weights} weight(s) would outweigh all others, and are capped")
    if cutflow.outside_common_range > 10 + cutflow.used / 100:
        logger.warning(
            f"{name}: {cutflow.outside_common_range:,} rows are left out, with conditions at which one sample "
            "has no rows, or a sum of weights near or below 0"
        )


def _list_inputs(config: Config, name: str, arrays: Any) -> list[_Input]:
    """List the inputs of "mc" or "data": `arrays` unless that is None, and otherwise the config's files."""
    samples: tuple[Sample, ...] = getattr(config, name)
    if arrays is not None:
        sources = arrays if isinstance(arrays, list | tuple) else [arrays]
        if len(samples) > 1 and len(sources) != len(samples):
            raise ConfigError(
                f"{name}: the config lists {len(samples)} samples, so give a list of as many sets of arrays; "
                f"got {len(sources)}."
            )
        return [_Input(sample, source) for sample, source in zip(cycle(samples or [Sample()]), sources)]
    if not samples or not all(sample.files for sample in samples):
        raise ConfigError(f"the config has no {name} files. Add `{name}: {{files: [...]}}`.")
    with prefix_errors(name):
        return [_Input(sample, file) for sample in samples for file in _list_files(sample, is_data=name == "data")]


def _list_files(sample: Sample, *, is_data: bool) -> list[InputFile]:
    """List the sample's files without duplicate trees."""
    unique_files: dict[tuple[str, str | None], InputFile] = {}
    for item in sample.files:
        for file in _filter_by_sample_type(list(expand_input_files(item)), is_data=is_data):
            unique_files.setdefault((get_file_key(file.location), sample.tree or file.tree), file)
    return list(unique_files.values())


def _filter_by_sample_type(files: list[InputFile], *, is_data: bool) -> list[InputFile]:
    """Return the files that are marked with the requested type, or else the unmarked ones, or else all."""
    files_by_type: dict[bool | None, list[InputFile]] = {}
    for file in files:
        files_by_type.setdefault(get_metadata_is_data(file.metadata), []).append(file)
    unmarked_files = files_by_type.get(None, [])
    if is_data not in files_by_type:
        return unmarked_files or files
    for dataset in dict.fromkeys(file.metadata["dataset"] for file in unmarked_files):
        logger.info(f"the dataset {dataset!r} is not marked as {'data' if is_data else 'simulation'}: left out")
    return files_by_type[is_data]


class _SampleLoader:
    """The reader of all inputs of simulation (`sample_index` is MC) or of data (DATA)."""

    def __init__(self, config: Config, sample_index: int, split: Split, extra_names: Sequence[str]) -> None:
        self.cutflow = Cutflow()
        self._config = config
        self._sample_index = sample_index
        self._split = split
        self._extra_names = extra_names
        self._non_finite_names: set[str] = set()
        self._low_resolution_names: set[str] = set()

    def load_rows(self, inputs: list[_Input]) -> Rows:
        """Return the selected rows of all `inputs`, and fill `cutflow`."""
        config, cutflow = self._config, self.cutflow
        rows = _subsample_chunks(self._read_inputs(inputs), config.row_limit)
        if rows is None:
            raise FlowmorphError(self._explain_empty_selection(inputs))
        cutflow.used = len(rows)
        cutflow.over_max_rows = cutflow.selected - cutflow.non_finite - cutflow.other_part - cutflow.used
        if not cutflow.used:
            _check_sample_size(rows, cutflow)
        for name, values in zip(config.features + config.conditions, [*rows.features, *rows.conditions], strict=True):
            if name in self._low_resolution_names and is_coarse(values):
                raise FlowmorphError(
                    f"the values of {name!r}, near {np.median(values):g}, are too close together for the float32 in "
                    "which flowmorph computes. Subtract their common offset, or change their unit."
                )
        return rows

    def _read_inputs(self, inputs: list[_Input]) -> Iterator[Rows]:
        for sample, source in inputs:
            if not isinstance(source, InputFile):
                yield from self._read_tree(sample, source)
                continue
            self.cutflow.files += 1
            tree = sample.tree or source.tree or self._config.tree
            with (
                prefix_errors(redact_url(source.location)),
                open_ntuples(source.location, [tree] if tree else []) as ntuples,
            ):
                for ntuple in ntuples:
                    yield from self._read_tree(sample, ntuple)

    def _read_tree(self, sample: Sample, source: Any) -> Iterator[Rows]:
        """Yield the split's rows of an `Ntuple` or of arrays, unless no row passes the cuts."""
        selector = RowSelector(
            self._config,
            sample,
            self.cutflow,
            self._extra_names,
            self._split.contains_training_rows,
            is_data=self._sample_index == DATA,
        )
        rows = _subsample_chunks(selector.read_chunks(source), self._config.row_limit)
        self._non_finite_names |= selector.non_finite_names
        self._low_resolution_names |= selector.low_resolution_names
        if rows:
            split_rows = self._split(rows, self._sample_index, is_training_file=selector.is_training_file)
            self.cutflow.other_part += len(rows) - len(split_rows)
            yield split_rows

    def _explain_empty_selection(self, inputs: list[_Input]) -> str:
        cutflow = self.cutflow
        if cutflow.non_finite:
            names = " or ".join(map(repr, sorted(self._non_finite_names))) or "an input"
            return (
                f"in all {cutflow.non_finite:,} selected rows, {names} is missing, non-finite or beyond float32's 3e38."
            )
        if not cutflow.read:
            return "there are no rows."
        cuts = [cut for sample, _ in inputs for cut in (self._config.cut, sample.cut, self._config.within) if cut]
        requirement = "has a weight other than 0"
        if cuts:
            requirement = f"passes the cut {' and '.join(map(repr, dict.fromkeys(cuts)))}"
        return f"the selection is empty: none of {cutflow.read:,} rows {requirement}."


def _subsample_chunks(chunks: Iterable[Rows], max_rows: int) -> Rows | None:
    """Return the `max_rows` rows with the lowest keys: a uniform sample, in one pass and with bounded memory."""
    buffer: list[Rows] = []
    row_count = 0
    for chunk in chunks:
        buffer.append(chunk)
        row_count += len(chunk)
        if row_count > 1.5 * max_rows:
            buffer = [Rows.merge_chunks(buffer, max_rows)]
            row_count = max_rows
    return Rows.merge_chunks(buffer, max_rows) if buffer else None


def _restrict_to_common_ranges(config: Config, samples: list[Rows]) -> list[Rows]:
    """Drop the rows with a condition outside the other sample's range, where the samples cannot be compared."""
    minima = np.array([rows.conditions.min(axis=1) for rows in samples])  # (2 samples, n_conditions)
    maxima = np.array([rows.conditions.max(axis=1) for rows in samples])
    low, high = minima.max(axis=0)[:, None], maxima.min(axis=0)[:, None]
    row_masks = []
    for rows in samples:
        is_in_range = (rows.conditions >= low) & (rows.conditions <= high)
        for index, name in enumerate(config.conditions):
            if is_in_range[index].sum() < min(MIN_ROWS, len(rows) / 2):
                raise FlowmorphError(
                    f"the samples do not overlap in the condition {name!r}: "
                    f"simulation covers {minima[MC, index]:g} to {maxima[MC, index]:g}, "
                    f"and data {minima[DATA, index]:g} to {maxima[DATA, index]:g}."
                )
        row_masks.append(is_in_range.all(axis=0))
    return [rows.take(mask) for rows, mask in zip(samples, row_masks, strict=True)]


def _restrict_to_positive_net_weight(samples: list[Rows]) -> list[Rows]:
    """Drop the rows at whose conditions either sample's signed weights sum to nearly 0 or less."""
    estimate_mc_fraction, estimate_data_fraction = (fit_net_fraction(rows) for rows in samples)
    restricted_samples = []
    for rows in samples:
        has_mc = estimate_mc_fraction(rows.conditions) >= MIN_NET_FRACTION
        has_data = estimate_data_fraction(rows.conditions) >= MIN_NET_FRACTION
        restricted_samples.append(rows.take(has_mc & has_data))
    return restricted_samples


def _check_and_normalize(samples: list[Rows], cutflows: dict[str, Cutflow]) -> list[Rows]:
    """After a restriction, update the cutflows, check the sizes, cap outlying weights and normalise the rest."""
    normalized_samples = []
    for rows, (name, cutflow) in zip(samples, cutflows.items(), strict=True):
        cutflow.outside_common_range += cutflow.used - len(rows)
        cutflow.used = len(rows)
        with prefix_errors(name):
            _check_sample_size(rows, cutflow)
        factors = compute_capping_factors(rows.weight)
        cutflow.capped_weights = max(cutflow.capped_weights, int((factors < 1).sum()))
        normalized_samples.append(rows.scale_weights(factors))
    return normalized_samples


def _check_sample_size(rows: Rows, cutflow: Cutflow) -> None:
    """Raise unless there are MIN_ROWS rows and MIN_EFFECTIVE_ROWS effective rows."""
    if len(rows) < MIN_ROWS:
        raise FlowmorphError(
            f"{MIN_ROWS} rows are needed, and there are {len(rows)}: {cutflow.selected:,} pass the cut, of which "
            f"{cutflow.other_part:,} are on the other side of the split into training and held-out rows, and "
            f"{cutflow.outside_common_range:,} have conditions that the other sample lacks."
        )
    effective_size = compute_effective_size(rows.weight)
    if not effective_size:
        raise FlowmorphError(f"the weights must have a positive sum; got {rows.weight.sum():g}.")
    if effective_size < MIN_EFFECTIVE_ROWS:
        abs_weights = abs(rows.weight)
        raise FlowmorphError(
            f"the weights leave {effective_size:.1f} effective rows of {len(rows):,}, and {MIN_EFFECTIVE_ROWS} are "
            f"needed. The largest weight is {abs_weights.max():g} in absolute value, and the median "
            f"{np.median(abs_weights):g}."
        )
