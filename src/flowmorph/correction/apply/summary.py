"""Count the corrected and the unchanged objects, by reason and by dataset."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

logger = logging.getLogger("flowmorph")


@dataclass(frozen=True)
class Counts:
    """Numbers of objects. The fields from `corrected` to `non_finite` are disjoint, and add up to `total`.

    Attributes:
        corrected: simulated objects in which all features were corrected.
        real_data: objects of real data, which are unchanged.
        not_selected: objects that fail `apply_to` or are in no category.
        outside_within: objects that fail the model's `within` cut.
        crossing_within: objects that are unchanged because the corrected values would fail `within`.
        outside_support: objects with at least one value that is unchanged, being outside the training's support.
        non_finite: objects with a NaN, infinite or missing input.
        condition_out_of_range: those of `corrected` and `outside_support` with a condition outside the trained range.
        far_tail: those of `corrected` with a feature beyond its quantile table.
        unphysical: those of `outside_support` that violate a bound or a relation.
        on_gpu: those of `corrected` that were corrected on a GPU.
        unchanged_by_feature: the number of values outside the support, for each feature that has any.
        evidence: the sources that determined the sample type.
    """

    corrected: int = field(default=0, metadata={"text": "corrected as simulation"})
    real_data: int = field(default=0, metadata={"text": "unchanged as real data"})
    not_selected: int = field(default=0, metadata={"text": "unchanged outside apply_to"})
    outside_within: int = field(default=0, metadata={"text": "unchanged outside `within`"})
    crossing_within: int = field(default=0, metadata={"text": "unchanged since the result would fail `within`"})
    outside_support: int = field(default=0, metadata={"text": "with a value unchanged outside the training's support"})
    non_finite: int = field(default=0, metadata={"text": "unchanged for a missing or non-finite input"})
    condition_out_of_range: int = field(default=0, metadata={"text": "with a condition outside the trained range"})
    far_tail: int = field(default=0, metadata={"text": "with a feature in a far tail"})
    unphysical: int = field(default=0, metadata={"text": "with a feature that violates a bound or a relation"})
    on_gpu: int = field(default=0, metadata={"text": "on a GPU"})
    unchanged_by_feature: dict[str, int] = field(default_factory=dict, hash=False)
    evidence: tuple[str, ...] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        nonzero = {name: count for name, count in sorted(self.unchanged_by_feature.items()) if not _is_zero(count)}
        object.__setattr__(self, "unchanged_by_feature", nonzero)

    @property
    def total(self) -> int:
        """The number of all objects."""
        unchanged = self.real_data + self.not_selected + self.outside_within + self.crossing_within + self.non_finite
        return self.corrected + self.outside_support + unchanged

    def __add__(self, other: Counts) -> Counts:
        sums = {name: getattr(self, name) + getattr(other, name) for name in COUNT_NAMES}
        first, second = self.unchanged_by_feature, other.unchanged_by_feature
        by_feature = {name: first.get(name, 0) + second.get(name, 0) for name in first | second}
        evidence = tuple(sorted({*self.evidence, *other.evidence}))
        return Counts(**sums, unchanged_by_feature=by_feature, evidence=evidence)

    def __str__(self) -> str:
        by_feature = ", ".join(f"{name}: {count:,}" for name, count in self.unchanged_by_feature.items())
        descriptions = _DESCRIPTIONS | {"outside_support": f"{_DESCRIPTIONS['outside_support']} ({by_feature})"}
        items = [f"{getattr(self, name):,} {descriptions[name]}" for name in COUNT_NAMES if getattr(self, name)]
        text = f"{self.total:,} objects"
        if items:
            text += f": {', '.join(items)}"
        if self.evidence:
            text += f" (decided by {'; '.join(self.evidence)})"
        return text


_DESCRIPTIONS = {attribute.name: attribute.metadata["text"] for attribute in fields(Counts) if attribute.metadata}
COUNT_NAMES = tuple(_DESCRIPTIONS)  # the integer fields of `Counts`


def _is_zero(count: Any) -> bool:
    """Return whether `count` is 0. A lazy count has no value yet, and is not."""
    return isinstance(count, int | np.integer) and not count


@dataclass
class Summary:
    """The object counts of `FlowCorrector` calls, by dataset. Its string has one line for each dataset.

    Pass an empty `Summary()` as a call's `summary`. Summaries support `+`, so a coffea processor can return one.

    Attributes:
        datasets: {dataset name: `Counts`}.
    """

    datasets: dict[str, Counts] = field(default_factory=dict)

    @property
    def counts(self) -> Counts:
        """The sum over all datasets."""
        return sum(self.datasets.values(), Counts())

    def record(self, dataset: str, counts: Counts) -> None:
        """Add `counts` to those of `dataset`."""
        self.datasets[dataset] = self.datasets.get(dataset, Counts()) + counts

    def __add__(self, other: Summary) -> Summary:
        merged = Summary(dict(self.datasets))
        for dataset, counts in other.datasets.items():
            merged.record(dataset, counts)
        return merged

    def __str__(self) -> str:
        return "\n".join(f"{dataset}: {counts}" for dataset, counts in sorted(self.datasets.items()))


def report_counts(dataset: str, counts: Counts, summary: Summary | None) -> None:
    """Add the `counts` of `dataset` to `summary`, or log them if it is None.

    The log record is a warning if an input is not finite, or if more than 1% of the objects, plus 1, have a condition
    outside the trained range.
    """
    if summary is not None:
        summary.record(dataset, counts)
    elif isinstance(counts.corrected, int):  # the counts of lazy columns are not computed yet
        needs_warning = counts.non_finite or counts.condition_out_of_range > 1 + counts.total / 100
        logger.log(logging.WARNING if needs_warning else logging.INFO, "%s: %s", dataset, counts)


def warn_if_unsupported(model_label: str, counts: Counts) -> None:
    """Log a warning if more than 1% of a model's objects, plus 2, have a value outside the training's support."""
    if counts.outside_support > 2 + counts.total / 100:
        logger.warning("%s was trained on a narrower range of values than this input has: %s", model_label, counts)
