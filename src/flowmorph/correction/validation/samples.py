"""The samples of a validation: read, corrected, and reweighted to the data's conditions."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from flowmorph.aliases import Array
from flowmorph.correction.apply.summary import Counts
from flowmorph.correction.config import Config
from flowmorph.correction.marginals.tables import TAIL_ROWS
from flowmorph.correction.model.correction import Correction
from flowmorph.correction.model.header import Header
from flowmorph.correction.model.suffixes import CORRECTED
from flowmorph.correction.samples.holdout import MarkedSplit, get_training_mask
from flowmorph.correction.samples.loader import (
    MIN_EFFECTIVE_ROWS,
    MIN_ROWS,
    read_samples,
    restrict_to_common_conditions,
)
from flowmorph.correction.samples.reweighting import fit_matching_factors
from flowmorph.correction.samples.rows import Rows, compute_effective_size
from flowmorph.correction.samples.selection import Cutflow
from flowmorph.correction.validation.derived import Quantity
from flowmorph.correction.validation.reader import Reader
from flowmorph.report.histograms import AFTER, BEFORE, DATA

MAX_SEARCH_ROWS = 200_000  # of each sample
REWEIGHTING_ROWS = 100_000  # of each sample, to which the reweighting is fitted


@dataclass(frozen=True)
class Samples:
    """Data and reweighted simulation, with their rows in random order.

    Attributes:
        header: The model's header.
        mc: Simulation's columns, each of shape (n_mc_rows,).
        corrected: Simulation's corrected features.
        data: Data's columns, each of shape (n_data_rows,).
        mc_weight: Simulation's weights after reweighting.
        data_weight: Data's weights.
        held_out_fractions: The fraction of simulation's and of data's rows that the model was not trained on.
    """

    header: Header
    mc: dict[str, Array]
    corrected: dict[str, Array]
    data: dict[str, Array]
    mc_weight: Array
    data_weight: Array
    held_out_fractions: tuple[float, float]

    def get_columns(self, stage: str) -> dict[str, Array]:
        """Return the columns of `stage`: DATA, BEFORE or AFTER."""
        return {DATA: self.data, BEFORE: self.mc, AFTER: self.mc | self.corrected}[stage]

    def get_weights(self, stage: str) -> Array:
        """Return the weights of `stage`."""
        return self.data_weight if stage == DATA else self.mc_weight

    def stack_inputs(self, stage: str) -> Array:
        """Return the features and conditions of `stage`, shape (n_features + n_conditions, n_rows)."""
        columns = self.get_columns(stage)
        return np.stack([columns[name] for name in self.header.inputs])

    def truncate(self, max_rows: int) -> Self:
        """Return the first `max_rows` rows of each sample."""
        return self._take_first(max_rows, max_rows)

    def truncate_to_training_size(self, factor: float, max_rows: int) -> Self:
        """Limit each sample to `factor` times its effective size in training, and to MIN_ROWS to `max_rows` rows."""
        row_counts = np.array([len(self.mc_weight), len(self.data_weight)])
        limits = (row_counts * factor * self.training_sizes / self.effective_sizes).clip(MIN_ROWS, max_rows)
        return self._take_first(int(limits[0]), int(limits[1]))

    def _take_first(self, mc_count: int, data_count: int) -> Self:
        return replace(
            self,
            mc={name: values[:mc_count] for name, values in self.mc.items()},
            corrected={name: values[:mc_count] for name, values in self.corrected.items()},
            data={name: values[:data_count] for name, values in self.data.items()},
            mc_weight=self.mc_weight[:mc_count],
            data_weight=self.data_weight[:data_count],
        )

    @property
    def effective_sizes(self) -> Array:
        """(Σ w)² / Σ w² of simulation and of data, shape (2,)."""
        return np.array([compute_effective_size(self.mc_weight), compute_effective_size(self.data_weight)]).clip(1)

    @property
    def training_sizes(self) -> Array:
        """The effective sizes of simulation and of data in training, shape (2,)."""
        provenance = self.header.provenance
        records = provenance.get("reweighting", {}), provenance.get("samples", {}).get("data", {})
        sizes = [record.get("effective_rows", self.header.effective_rows) for record in records]
        return np.array(sizes, float).clip(1)

    @property
    def variance_factor(self) -> float:
        """The factor by which the training's statistical error increases the variance of a difference from data.

        A correct model has fitted the fluctuations of its N training rows. Among n validation rows, these appear only
        in the held-out fraction u. Each sample therefore contributes 1/n + u²/N times the variance of one row.
        """
        training_variance = (np.square(self.held_out_fractions) / self.training_sizes).sum()
        return 1 + float(training_variance / (1 / self.effective_sizes).sum())


@dataclass(frozen=True)
class ValidationSamples:
    """All inputs of a validation report.

    Attributes:
        model: The correction.
        tested: The held-out rows, or all rows unless `has_held_out_rows`.
        searched: Training and held-out rows together, up to MAX_SEARCH_ROWS of each sample.
        has_held_out_rows: Whether each sample has enough held-out rows to confirm closure.
        corrected: {suffix: {feature: values}} for the rows of `tested`.
        original_weights: The weights of the simulation in `tested`, before reweighting.
        excluded_fractions: For "mc" and "data", the fraction of the selected rows that could not be compared.
        counts: The numbers of corrected and of unchanged objects.
        cutflows: The row counts of "mc" and "data".
        quantities: The derived quantities.
    """

    model: Correction
    tested: Samples
    searched: Samples
    has_held_out_rows: bool
    corrected: dict[str, dict[str, Array]]
    original_weights: Array
    excluded_fractions: dict[str, float]
    counts: Counts
    cutflows: dict[str, Cutflow]
    quantities: list[Quantity]

    @classmethod
    def read(cls, reader: Reader, mc: Any, data: Any) -> Self:
        """Read both samples, correct the simulation, and reweight it.

        Args:
            reader: The model and the config.
            mc: Simulation, as for `validate`. None means the config's files.
            data: Data, likewise.

        Returns:
            The samples.
        """
        all_rows, cutflows = _read_rows(reader, mc, data)
        comparable_rows, mc_indices = _select_comparable_rows(reader.config, all_rows, cutflows)
        excluded_fractions = _compute_excluded_fractions(comparable_rows, cutflows)

        held_out_rows = [rows.take(~get_training_mask(rows)) for rows in comparable_rows]
        for rows, cutflow in zip(held_out_rows, cutflows.values(), strict=True):
            cutflow.used = len(rows)
            cutflow.effective_rows = compute_effective_size(rows.weight)
            cutflow.negative_weights = int((rows.weight < 0).sum())
        has_held_out_rows = all(
            cutflow.used >= MIN_ROWS and cutflow.effective_rows >= MIN_EFFECTIVE_ROWS for cutflow in cutflows.values()
        )
        search_rows = [rows.take(np.arange(len(rows)) < MAX_SEARCH_ROWS).scale_weights() for rows in comparable_rows]
        search_indices = mc_indices[:MAX_SEARCH_ROWS]
        if has_held_out_rows:
            test_rows = [rows.scale_weights() for rows in held_out_rows]
            test_indices = mc_indices[~get_training_mask(comparable_rows[0])]
        else:
            test_rows, test_indices = search_rows, search_indices

        # Rows that cannot be compared are corrected too, so that `counts` includes them.
        all_mc = all_rows[0]
        is_training_row = get_training_mask(all_mc)
        nominal, variations = reader.correct_rows(
            [all_mc.take(~is_training_row), all_mc.take(is_training_row)], test_rows[0]
        )
        (held_out_features, counts), (training_features, training_counts) = nominal
        corrected_features = np.empty_like(all_mc.features)
        corrected_features[:, ~is_training_row] = list(held_out_features.values())
        corrected_features[:, is_training_row] = list(training_features.values())
        if not has_held_out_rows:
            counts = counts + training_counts

        tested = searched = _build_samples(reader, test_rows[0], test_rows[1], corrected_features[:, test_indices])
        if has_held_out_rows and any(cutflow.other_part for cutflow in cutflows.values()):
            searched = _build_samples(reader, search_rows[0], search_rows[1], corrected_features[:, search_indices])
        # Where simulation's reweighting factor is capped, data's weights are reduced.
        remaining_fraction = np.abs(tested.data_weight).sum() / np.abs(test_rows[1].weight).sum()
        excluded_fractions["data"] = float(1 - (1 - excluded_fractions["data"]) * remaining_fraction)
        return cls(
            model=reader.model,
            tested=tested,
            searched=searched,
            has_held_out_rows=has_held_out_rows,
            corrected={CORRECTED: tested.corrected} | variations,
            original_weights=test_rows[0].weight,
            excluded_fractions=excluded_fractions,
            counts=counts,
            cutflows=cutflows,
            quantities=reader.quantities,
        )


def _read_rows(reader: Reader, mc: Any, data: Any) -> tuple[list[Rows], dict[str, Cutflow]]:
    """Read all held-out rows, and the training rows among the first MAX_SEARCH_ROWS."""
    samples, cutflows = read_samples(reader.config, mc, data, MarkedSplit.from_model(reader.model), reader.extra_names)
    for index, cutflow in enumerate(cutflows.values()):
        is_training_row = get_training_mask(samples[index])
        samples[index] = samples[index].take(~is_training_row | (np.arange(len(is_training_row)) < MAX_SEARCH_ROWS))
        cutflow.other_part = int(is_training_row.sum())
        cutflow.used = len(samples[index])
    return samples, cutflows


def _select_comparable_rows(
    config: Config, samples: list[Rows], cutflows: dict[str, Cutflow]
) -> tuple[tuple[Rows, Rows], Array]:
    """Return the result of `restrict_to_common_conditions`, and the indices of its simulated rows in `samples`."""
    all_mc, all_data = samples
    # The restriction does not read `extras`, but selects its rows, so integer indices can be passed through it.
    indexed_mc = replace(all_mc, extras=np.arange(len(all_mc))[None])
    mc, data = restrict_to_common_conditions(config, [indexed_mc, all_data], cutflows)
    [mc_indices] = mc.extras
    return (replace(mc, extras=all_mc.extras.take(mc_indices, axis=1)), data), mc_indices


def _build_samples(reader: Reader, mc: Rows, data: Rows, corrected_features: Array) -> Samples:
    """Reweight `mc` to `data`. `corrected_features` has shape (n_features, n_mc_rows)."""
    header = reader.model.header
    mc_factors, data_factors = fit_matching_factors(mc, data, reader.config.seed, REWEIGHTING_ROWS)
    return Samples(
        header,
        mc=reader.get_columns(mc),
        corrected=dict(zip(header.feature_names, corrected_features, strict=True)),
        data=reader.get_columns(data),
        mc_weight=mc.scale_weights(mc_factors).weight,
        data_weight=data.weight * data_factors,
        held_out_fractions=(1 - get_training_mask(mc).mean(), 1 - get_training_mask(data).mean()),
    )


def _compute_excluded_fractions(samples: tuple[Rows, Rows], cutflows: dict[str, Cutflow]) -> dict[str, float]:
    """Return the fraction of each sample that was dropped, or has conditions beyond all but TAIL_ROWS of the other."""
    fractions = {}
    for rows, other_rows, (name, cutflow) in zip(samples, samples[::-1], cutflows.items(), strict=True):
        partitioned = np.partition(other_rows.conditions, (TAIL_ROWS, -TAIL_ROWS - 1), axis=1)
        lows, highs = partitioned[:, [TAIL_ROWS]], partitioned[:, [-TAIL_ROWS - 1]]
        inside_count = np.count_nonzero(((rows.conditions >= lows) & (rows.conditions <= highs)).all(axis=0))
        expected_outside = 2 * TAIL_ROWS * len(lows) / len(other_rows)  # the fraction for equal distributions
        inside_fraction = min(inside_count / len(rows) + expected_outside, 1)
        compared_fraction = inside_fraction * len(rows) / (len(rows) + cutflow.outside_common_range)
        fractions[name] = float(1 - compared_fraction * (1 - cutflow.non_finite / cutflow.selected))
    return fractions
