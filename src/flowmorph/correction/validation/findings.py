"""The outcome of one test of a validation, with what the report needs to describe it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from flowmorph.correction.model.schema import Region
from flowmorph.stats.significance import Significance

if TYPE_CHECKING:
    from flowmorph.correction.validation.constraint_tests import Constraint
    from flowmorph.correction.validation.observables import Observable

FAMILYWISE_ERROR_RATE = 0.01  # the kinds of test share it equally
TITLE_BY_KIND = {
    "relation": "Constraints that hold in data",
    "region": "Regions of the conditions",
    "range": "Intervals of each observable",
    "efficiency": "Efficiencies of the configured cuts",
    "histogram": "χ² tests of the histograms",
    "classifier": "Classifier two-sample test",
}
SHIFT, WIDTH = "shift", "width"


@dataclass(frozen=True)
class Finding:
    """A difference between simulation and data.

    Attributes:
        kind: A key of TITLE_BY_KIND.
        quantity: The name of the feature or derived quantity.
        text: A sentence that describes the difference.
        significance: Its variance includes the training's statistical error. Its trials factor covers all tests of
            this kind.
        observable: The observable to plot.
        region: The region of the conditions, or () for all rows.
        statistic_name: For a region: SHIFT, WIDTH, or the label of a discrete value.
        constraint: The violated constraint.
    """

    kind: str
    quantity: str
    text: str
    significance: Significance
    observable: Observable | None = None
    region: Region = ()
    statistic_name: str = ""
    constraint: Constraint | None = None

    @property
    def global_significance(self) -> Significance:
        """`significance` with the trials factor of all kinds of test together."""
        return self.significance.multiply_trials(len(TITLE_BY_KIND))

    @property
    def is_significant(self) -> bool:
        """Whether the global p-value is below FAMILYWISE_ERROR_RATE."""
        return self.global_significance.global_p_value < FAMILYWISE_ERROR_RATE


def sort_by_significance(findings: list[Finding]) -> list[Finding]:
    """Return `findings` in ascending order of their global p-values."""
    return sorted(findings, key=lambda finding: finding.significance.log_p_bound)
