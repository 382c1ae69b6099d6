"""Compare the fraction of objects in each interval of an observable, on each point mass, and above each cut."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from flowmorph.aliases import Array
from flowmorph.correction.model.coordinates import is_in_range
from flowmorph.correction.model.schema import Range
from flowmorph.correction.validation.findings import Finding, sort_by_significance
from flowmorph.correction.validation.formatting import format_percentage_pair, format_region
from flowmorph.correction.validation.observables import BinnedObservable, Observable
from flowmorph.correction.validation.samples import Samples
from flowmorph.report.histograms import DATA
from flowmorph.stats.cells import count_interval_edges, list_intervals, sum_by_sample_and_cell, sum_intervals
from flowmorph.stats.moments import compute_fraction_pull
from flowmorph.stats.significance import Significance

MAX_EDGE_TRIALS = 40  # the effective number of independent positions of one edge


def run_interval_tests(samples: Samples, stage: str, observables: Sequence[BinnedObservable]) -> Iterator[Finding]:
    """Compare fractions of objects between simulation and data, inclusively in the conditions.

    Args:
        samples: The rows to test.
        stage: Simulation's stage, BEFORE or AFTER.
        observables: The observables at this stage.

    Yields:
        For each observable, its most significant interval or discrete value, and the efficiency of each of its cuts.
    """
    tester = _FractionTester(samples, stage)
    cut_count = sum(len(binned.observable.cuts) for binned in observables)
    test_count = 2 * len(observables)  # an observable's discrete values count as one test, and its intervals as another
    for binned in observables:
        observable = binned.observable
        discrete_masks = binned.list_discrete_masks()
        findings = []
        for label, mask in discrete_masks:
            selection = f"{observable.name} {label}"
            findings.append(tester.test_mask("range", observable, selection, mask, test_count * len(discrete_masks)))
        findings.extend(tester.test_intervals(binned, test_count))
        yield from sort_by_significance(findings)[:1]
        for cut in observable.cuts:
            selection = f"{observable.name} > {cut:g}"
            yield tester.test_mask("efficiency", observable, selection, binned.values > cut, cut_count)


class _FractionTester:
    """Two-sided tests of selected fractions. Arrays named `sums` hold (Σ w, Σ w²), shape (2, 2, n_selections)."""

    def __init__(self, samples: Samples, stage: str) -> None:
        weights = np.concatenate([samples.get_weights(key) / samples.get_weights(key).sum() for key in (stage, DATA)])
        self.weight_terms = np.column_stack([weights, weights**2])
        self.mc_count = len(samples.mc_weight)
        self.error_factor = math.sqrt(samples.variance_factor)
        self.total_sums = self._sum_weights(np.zeros(len(weights), np.uint16), 1)

    def test_mask(self, kind: str, observable: Observable, selection: str, mask: Array, test_count: int) -> Finding:
        """Test the fraction of the pooled rows in `mask`, which `selection` describes, as one of `test_count`."""
        return self._build_finding(kind, observable, selection, self._sum_weights(mask, 2)[..., 1:], test_count)

    def test_intervals(self, binned: BinnedObservable, test_count: int) -> Iterator[Finding]:
        """Yield the most significant tail and inner interval of the continuous part, together one of `test_count`."""
        bin_count = len(binned.edges) + 1
        bin_indices = np.where(binned.is_continuous, binned.bin_indices, bin_count)
        sums = sum_intervals(self._sum_weights(bin_indices, bin_count + 1)[..., :bin_count])
        # Of an interval and its equally significant complement, select the one with less data.
        priorities = self._compute_sigmas(sums) - 1e-6 * sums[0, 1]
        starts, stops = list_intervals(bin_count)
        edge_counts = count_interval_edges(bin_count)
        edges = [None, *binned.edges.tolist(), None]
        for edge_count in (1, 2):
            candidates = np.flatnonzero(edge_counts == edge_count)
            if not len(candidates):
                continue
            best = candidates[np.argmax(priorities[candidates])]
            selection = _format_interval(binned.observable, edges[starts[best]], edges[stops[best]])
            trials_factor = test_count * 2 * min(MAX_EDGE_TRIALS, bin_count) ** edge_count  # two kinds of interval
            yield self._build_finding("range", binned.observable, selection, sums[..., best, None], trials_factor)

    def _sum_weights(self, cell_indices: Array, cell_count: int) -> Array:
        return sum_by_sample_and_cell(cell_indices, self.weight_terms, cell_count, self.mc_count)

    def _compute_sigmas(self, sums: Array) -> Array:
        sigmas: Array = np.abs(compute_fraction_pull(sums, self.total_sums)) / self.error_factor
        return sigmas

    def _build_finding(
        self, kind: str, observable: Observable, selection: str, sums: Array, trials_factor: int
    ) -> Finding:
        mc_text, data_text = format_percentage_pair(*sums[0, :, 0])
        text = f"{mc_text} of objects have {selection}, against {data_text} in data"
        significance = Significance(float(self._compute_sigmas(sums)[0]), 2 * trials_factor)
        return Finding(kind, observable.quantity, text, significance, observable)


def _format_interval(observable: Observable, low: float | None, high: float | None) -> str:
    interval = Range(observable.name, low, high)
    text = format_region((interval,))
    excluded = [
        f"{point_mass:.6g}"
        for point_mass in observable.point_masses
        if is_in_range(interval, {observable.name: np.float32(point_mass)})
    ]
    if excluded:
        text += f" other than {' and '.join(excluded)}"
    return text
