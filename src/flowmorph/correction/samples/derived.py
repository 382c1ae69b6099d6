"""Evaluate the config's `derived` quantities, such as an ID score, on columns."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import xgboost

from flowmorph.aliases import Array
from flowmorph.correction.config import Derived
from flowmorph.errors import ConfigError, InputFileError, require_file
from flowmorph.io.expression import Expression


@dataclass(frozen=True)
class DerivedFunction:
    """The definition of the derived quantity `name`: a `function` of columns, which reads those in `inputs`."""

    name: str
    inputs: list[str]
    function: Callable[[Mapping[str, Array]], Array]

    @classmethod
    def from_config(cls, name: str, settings: Derived) -> Self:
        """Parse the expression or load the classifier of one entry of `derived`.

        Args:
            name: the entry's key.
            settings: the entry's value.

        Raises:
            InputFileError: if the classifier's file is missing or invalid.
            ConfigError: if `settings.inputs` does not match the classifier.
        """
        if settings.function is not None:
            return cls(name, list(settings.inputs), settings.function)
        if settings.expression is not None:
            expression = Expression(settings.expression)
            return cls(name, expression.names, lambda columns: expression(columns, _count_rows(columns)))

        path = Path(str(settings.classifier))
        require_file(path, "classifier")
        try:
            booster = xgboost.Booster(model_file=path)
        except (xgboost.core.XGBoostError, UnicodeDecodeError):
            raise InputFileError(f"{path} is not an xgboost model in JSON or UBJSON.") from None
        inputs = list(settings.inputs or booster.feature_names or ())
        if len(inputs) != booster.num_features():
            raise ConfigError(
                f"{path} takes {booster.num_features()} columns. List their branches, in order, as `inputs`."
            )

        def predict_score(columns: Mapping[str, Array]) -> Array:
            scores: Array = booster.inplace_predict(np.stack([columns[key] for key in inputs], axis=1))
            return scores

        return cls(name, inputs, predict_score)

    def evaluate(self, columns: Mapping[str, Array]) -> Array:
        """Compute the quantity.

        Args:
            columns: the features, the conditions and `inputs`, each of shape `(n_rows,)`.

        Returns:
            float64 values of shape `(n_rows,)`.

        Raises:
            ConfigError: if `function` reads another column, or returns another shape.
        """
        try:
            values = np.asarray(self.function(columns), np.float64)
        except KeyError as error:
            raise ConfigError(f"derived: {self.name!r} reads {error}, so list that among its `inputs`.") from error
        if values.shape != (_count_rows(columns),):
            raise ConfigError(f"derived: {self.name!r} must give one number for each row, and gives {values.shape}.")
        return values


def _count_rows(columns: Mapping[str, Array]) -> int:
    return len(next(iter(columns.values())))
