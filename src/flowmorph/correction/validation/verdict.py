"""Run all tests, and decide whether the correction closes, does not close, or the samples are inconclusive."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Self

import numpy as np
from scipy.special import ndtri

from flowmorph.aliases import Array
from flowmorph.correction.validation.constraint_tests import infer_data_header, list_constraints, run_constraint_tests
from flowmorph.correction.validation.findings import FAMILYWISE_ERROR_RATE, TITLE_BY_KIND, Finding, sort_by_significance
from flowmorph.correction.validation.interval_tests import run_interval_tests
from flowmorph.correction.validation.observables import BinnedObservable, Observable, build_observables
from flowmorph.correction.validation.region_tests import (
    compute_inclusive_trials_factor,
    compute_region_mask,
    run_region_tests,
)
from flowmorph.correction.validation.samples import MAX_SEARCH_ROWS, Samples, ValidationSamples
from flowmorph.report.histograms import AFTER, BEFORE, DATA, Comparison
from flowmorph.stats.significance import Significance, convert_chi_square_to_sigma
from flowmorph.stats.two_sample import TwoSampleTest, run_two_sample_test

CLOSES, FAILS, INCONCLUSIVE = "closes", "does not close", "inconclusive"
MAX_SEARCH_SIZE_FACTOR = 4  # times the training's size. Beyond that, the training's statistical error dominates.
MAX_CLASSIFIER_SIZE_FACTOR = 1.5  # likewise. With more rows, a classifier learns the training's fluctuations.
MAX_CLASSIFIER_ROWS = 40_000  # of each sample, for the test that includes training rows
NEGLIGIBLE_SHIFT = 0.05  # in standard deviations. Samples that agree within this need no correction.
MAX_EXCLUDED_FRACTION = 0.5
MAX_REPORTED_FINDINGS = 6
_REPORT_PRIORITY_BY_KIND = {"relation": 0, "efficiency": 1, "region": 1, "range": 1, "histogram": 2, "classifier": 3}


@dataclass(frozen=True)
class Verdict:
    """The result of all tests.

    Attributes:
        outcome: CLOSES, FAILS or INCONCLUSIVE.
        inconclusive_reason: A clause that explains INCONCLUSIVE, and otherwise None.
        findings: The results of all tests, the most significant first.
        min_detectable_shift: The inclusive shift of a feature, in its standard deviations, that the held-out rows
            would detect with a power of 50%.
        constraint_texts: The constraints that hold in data.
        observables: The tested observables, starting with the features.
        reported_findings: The significant findings to report, without duplicates.
    """

    outcome: str
    inconclusive_reason: str | None
    findings: list[Finding]
    min_detectable_shift: float
    constraint_texts: list[str]
    observables: list[Observable]
    reported_findings: list[Finding]

    @classmethod
    def from_samples(
        cls, validation: ValidationSamples, histograms: list[Comparison], classifier_tests: Mapping[str, TwoSampleTest]
    ) -> Self:
        """Run all tests.

        Args:
            validation: The samples.
            histograms: The histograms of `validation.tested`, for the features and then the derived quantities.
            classifier_tests: The classifier tests of `validation.tested`, for the stages BEFORE and AFTER.

        Returns:
            The verdict.
        """
        suite = _TestSuite(validation, histograms, classifier_tests)
        findings = sort_by_significance(
            [*suite.run_held_out_tests(AFTER), *suite.run_extra_classifier(), *suite.run_scans(suite.searched, AFTER)]
        )
        inconclusive_reason = None
        if findings[0].is_significant:
            outcome = FAILS
        else:
            inconclusive_reason = suite.find_inconclusive_reason()
            outcome = INCONCLUSIVE if inconclusive_reason else CLOSES
        return cls(
            outcome=outcome,
            inconclusive_reason=inconclusive_reason,
            findings=findings,
            min_detectable_shift=suite.compute_min_detectable_shift(),
            constraint_texts=[constraint.text for constraint in suite.constraints],
            observables=suite.observables,
            reported_findings=_select_reported_findings(findings, suite.searched),
        )


class _TestSuite:
    def __init__(
        self, validation: ValidationSamples, histograms: list[Comparison], tests: Mapping[str, TwoSampleTest]
    ) -> None:
        self.validation = validation
        self.histograms = histograms
        self.classifier_tests = tests
        self.tested = validation.tested.truncate_to_training_size(MAX_SEARCH_SIZE_FACTOR, MAX_SEARCH_ROWS)
        self.searched = validation.searched.truncate_to_training_size(MAX_SEARCH_SIZE_FACTOR, MAX_SEARCH_ROWS)
        data_header = infer_data_header(validation.searched)
        self.constraints = list_constraints(data_header, validation.searched)
        self.observables = build_observables(validation.searched, validation.quantities, data_header)
        max_sizes = MAX_CLASSIFIER_SIZE_FACTOR * validation.tested.training_sizes
        self.uses_held_out_classifier = bool((validation.tested.effective_sizes <= max_sizes).all())

    def run_held_out_tests(self, stage: str) -> Iterator[Finding]:
        """Yield the findings of the histograms and of the classifier that the report shows."""
        variance_factor = self.validation.tested.variance_factor
        for observable, histogram in zip(self.observables, self.histograms, strict=False):
            result = histogram.compute_chi_square(stage, variance_factor)
            text = f"The histogram of {observable.name} has chi2/ndf = {result['chi2']:,.0f}/{result['ndf']}"
            sigma = convert_chi_square_to_sigma(result["chi2"] / variance_factor, result["ndf"])
            yield Finding("histogram", observable.name, text, Significance(sigma, len(self.histograms)), observable)
        if self.uses_held_out_classifier:
            yield _build_classifier_finding(self.classifier_tests[stage], self.validation.tested)

    def run_extra_classifier(self) -> Iterator[Finding]:
        """Test the corrected simulation on as many rows as the training had, unless the held-out test is as good."""
        samples = self.validation.searched.truncate_to_training_size(1, MAX_CLASSIFIER_ROWS)
        has_more_rows = samples.effective_sizes.min() > 2 * self.validation.tested.effective_sizes.min()
        if has_more_rows or not self.uses_held_out_classifier:
            mc, data = samples.stack_inputs(AFTER), samples.stack_inputs(DATA)
            test = run_two_sample_test(mc, data, samples.mc_weight, samples.data_weight, splits=1)
            yield _build_classifier_finding(test, samples)

    def run_scans(self, samples: Samples, stage: str) -> Iterator[Finding]:
        """Yield the findings of the interval, constraint and region tests."""
        mc = samples.get_columns(stage)
        binned = [BinnedObservable(observable, mc, samples.data) for observable in self.observables]
        yield from run_interval_tests(samples, stage, binned)
        yield from run_constraint_tests(samples, stage, self.constraints)
        yield from run_region_tests(self.validation.model, samples, stage, binned)

    def compute_min_detectable_shift(self) -> float:
        """Return the inclusive test's threshold in sigma, times the standard error of the difference of the means."""
        trials_factor = len(TITLE_BY_KIND) * compute_inclusive_trials_factor(len(self.observables))
        variance = self.tested.variance_factor * (1 / self.tested.effective_sizes).sum()
        return float(-ndtri(FAMILYWISE_ERROR_RATE / trials_factor) * np.sqrt(variance))

    def find_inconclusive_reason(self) -> str | None:
        """Return why passing all tests does not confirm closure, or None if it does."""
        validation = self.validation
        if max(validation.excluded_fractions.values()) > MAX_EXCLUDED_FRACTION:
            return "most rows had to be excluded"
        if not validation.has_held_out_rows:
            return "there are too few held-out rows"
        if _any_significant(chain(self.run_held_out_tests(BEFORE), self.run_scans(self.tested, BEFORE))):
            return None  # the held-out rows have the power to reject the uncorrected simulation
        if self.compute_min_detectable_shift() < NEGLIGIBLE_SHIFT:
            has_training_rows = validation.searched is not validation.tested
            if not (has_training_rows and _any_significant(self.run_scans(self.searched, BEFORE))):
                return None  # the samples need no correction
        return "the uncorrected simulation passes on the held-out rows as well"


def _any_significant(findings: Iterable[Finding]) -> bool:
    return any(finding.is_significant for finding in findings)


def _build_classifier_finding(test: TwoSampleTest, samples: Samples) -> Finding:
    name = samples.header.inputs[int(np.argmax(test.feature_significance))]
    text = f"A classifier of simulation against data reaches an AUC of {test.auc:.3f}, mainly through {name}"
    sigma = float(test.significance / np.sqrt(samples.variance_factor))
    return Finding("classifier", name, text, Significance(sigma, 2))  # there are up to two classifier tests


def _select_reported_findings(findings: list[Finding], samples: Samples) -> list[Finding]:
    """Select one finding for each quantity and region, from the most specific test, since one defect fails many."""
    significant = [finding for finding in findings if finding.is_significant]
    selected: list[Finding] = []
    for finding in sorted(significant, key=lambda finding: _REPORT_PRIORITY_BY_KIND[finding.kind]):
        if not any(_is_duplicate(finding, earlier, samples) for earlier in selected):
            selected.append(finding)
    return selected[:MAX_REPORTED_FINDINGS]


def _is_duplicate(finding: Finding, earlier: Finding, samples: Samples) -> bool:
    """Return whether `finding` adds nothing to `earlier`."""
    if finding.kind == "classifier":
        return True
    if finding.constraint and earlier.constraint:
        return _have_overlap(finding, earlier, samples)
    if finding.quantity != earlier.quantity:
        return False
    if finding.region and earlier.region:
        return _have_overlap(finding, earlier, samples)
    return finding.kind == "histogram" or not (finding.region or earlier.constraint)


def _have_overlap(first: Finding, second: Finding, samples: Samples) -> bool:
    """Return whether at least half of the corrected rows of the smaller finding also belong to the other."""
    columns = samples.get_columns(AFTER)

    def compute_mask(finding: Finding) -> Array:
        if finding.constraint:
            return finding.constraint.find_violations(columns)
        return compute_region_mask(finding.region, columns, len(samples.mc_weight))

    first_mask, second_mask = compute_mask(first), compute_mask(second)
    return bool((first_mask & second_mask).sum() >= min(first_mask.sum(), second_mask.sum()) / 2)
