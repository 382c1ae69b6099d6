"""The derived quantities of a report."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from flowmorph.aliases import Array
from flowmorph.correction.config import Derived
from flowmorph.correction.samples.derived import DerivedFunction
from flowmorph.errors import ConfigError


@dataclass(frozen=True)
class Quantity(DerivedFunction):
    """A derived quantity with the `cuts` whose efficiencies are reported."""

    cuts: tuple[float, ...] = ()

    def compute_values(self, columns: Mapping[str, Array]) -> Array:
        """Return `evaluate(columns)`, or raise a `ConfigError` if none of its values is finite."""
        values = self.evaluate(columns)
        if not np.isfinite(values).any():
            raise ConfigError(f"derived: {self.name!r} is not finite for any row.")
        return values


def build_quantity(name: str, settings: Derived) -> Quantity:
    """Return the quantity that the entry `name: settings` of the config's `derived` defines."""
    definition = DerivedFunction.from_config(name, settings)
    return Quantity(name, definition.inputs, definition.function, settings.cuts)
