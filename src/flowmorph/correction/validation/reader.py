"""Adapt a config to the model that is validated, and correct the rows that were read with it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from flowmorph.aliases import Array, StrPath
from flowmorph.correction.apply.block_executor import BlockExecutor
from flowmorph.correction.apply.corrector import FlowCorrector
from flowmorph.correction.apply.model_spec import ModelSpec
from flowmorph.correction.apply.summary import Counts
from flowmorph.correction.config import Config, Sample
from flowmorph.correction.model.correction import Correction
from flowmorph.correction.model.object_keys import StoredSeedColumns
from flowmorph.correction.model.suffixes import CORRECTED, DOWN, UP, make_variants
from flowmorph.correction.samples.rows import Rows
from flowmorph.correction.validation.derived import Quantity, build_quantity
from flowmorph.errors import ConfigError
from flowmorph.io.expression import Expression, join_cuts
from flowmorph.io.flat import FlatColumns
from flowmorph.runtime.devices import run_on_device
from flowmorph.runtime.host import Device

ConfigLike = Config | Mapping[str, Any] | StrPath
Features = dict[str, Array]  # {feature: values of shape (n_rows,)}
_KEY_COLUMN = "#key"  # no user's column has this name


class CorrectedRows(NamedTuple):
    """The corrected features of some rows, and the numbers of corrected and of unchanged objects."""

    features: Features
    counts: Counts


@dataclass(frozen=True)
class Reader:
    """A corrector, with the config that reads samples under its model's names.

    Attributes:
        corrector: A corrector with one model.
        config: The config. Its features are in the order in which training hashed them.
        device: "auto", "cpu" or "cuda".
        quantities: The config's derived quantities.
    """

    corrector: FlowCorrector
    config: Config
    device: str
    quantities: list[Quantity]

    @classmethod
    def from_corrector(cls, corrector: FlowCorrector, user_config: ConfigLike, device: str) -> Self:
        """Create a reader.

        Args:
            corrector: A corrector with one model.
            user_config: The argument `config` of `validate`.
            device: "cpu", "cuda", or "auto" for the corrector's device.

        Returns:
            The reader.

        Raises:
            ConfigError: If the config's features or conditions are not the model's.
        """
        config = _adapt_config(user_config, corrector)
        quantities = [build_quantity(name, settings) for name, settings in config.derived.items()]
        return cls(corrector, config, corrector.device if device == "auto" else device, quantities)

    @property
    def spec(self) -> ModelSpec:
        """The corrector's first `ModelSpec`. Any others differ only in their collection."""
        return self.corrector.specs[0]

    @property
    def model(self) -> Correction:
        """The corrector's model."""
        return self.spec.model

    @property
    def extra_names(self) -> list[str]:
        """The columns that `apply_to` and the derived quantities need besides the model's inputs."""
        names = list(self.spec.cut.names) if self.spec.cut else []
        for quantity in self.quantities:
            names += quantity.inputs
        return [name for name in dict.fromkeys(names) if name not in self.model.header.inputs]

    def get_columns(self, rows: Rows) -> dict[str, Array]:
        """Return the model's inputs and the columns `extra_names` of `rows`, by name."""
        names = [*self.model.header.hashed_inputs, *self.extra_names]
        # `rows.extras` can end with the mask of the training rows, which has no name.
        return dict(zip(names, [*rows.features, *rows.conditions, *rows.extras], strict=False))

    def compute_selection_mask(self, rows: Rows) -> Array:
        """Return whether each of `rows` passes the corrector's `apply_to`."""
        cut = self.spec.cut or Expression("1")
        return cut.evaluate_cut(self.get_columns(rows), len(rows))

    def correct_rows(
        self, nominal_rows: Sequence[Rows], variant_rows: Rows
    ) -> tuple[list[CorrectedRows], dict[str, Features]]:
        """Apply the nominal correction, its variations and its replicas, all on the same device.

        Args:
            nominal_rows: The sets of rows for the nominal correction.
            variant_rows: The rows for the variations and replicas.

        Returns:
            The result for each of `nominal_rows`, and {suffix: features} for `variant_rows`.
        """
        variants = make_variants(self.model, variations=True, replicas=bool(self.model.header.replicas))
        variants |= {suffix: model for suffix, model in self.spec.variants.items() if suffix in (DOWN, UP)}
        del variants[CORRECTED]

        def correct_on_device(device: Device) -> tuple[list[CorrectedRows], dict[str, Features]]:
            nominal = [self._apply_model(self.model, rows, device) for rows in nominal_rows]
            features_by_suffix = {
                suffix: self._apply_model(model, variant_rows, device).features for suffix, model in variants.items()
            }
            return nominal, features_by_suffix

        return run_on_device(self.device, correct_on_device)

    def _apply_model(self, model: Correction, rows: Rows, device: Device) -> CorrectedRows:
        flat = FlatColumns(self.get_columns(rows) | {_KEY_COLUMN: rows.keys}, model.header.feature_names)
        seed_columns = StoredSeedColumns((_KEY_COLUMN,), ())
        executor = BlockExecutor(model, device)
        features, counts = executor(
            flat.columns, seed_columns, self.compute_selection_mask(rows), self.corrector.threads
        )
        return CorrectedRows(features, counts + Counts(not_selected=flat.rows - counts.total))


def _adapt_config(user_config: ConfigLike, corrector: FlowCorrector) -> Config:
    """Load `user_config`, and override the settings that the model or the corrector determines."""
    spec = corrector.specs[0]
    header = spec.model.header
    model_inputs = {"features": header.hash_order, "conditions": tuple(header.condition_names)}
    if not isinstance(user_config, Config | str | os.PathLike):
        user_config = {**model_inputs, "collection": corrector.collection, **user_config}
    config = Config.load(user_config)
    for key, expected in model_inputs.items():
        actual = getattr(config, key)
        if set(actual) != set(expected):
            raise ConfigError(f"the config's {key} are {list(actual)}, but the model's are {list(expected)}.")

    # One category's model can be validated alone, with the config of all categories.
    matching_cuts = (cut for cut in config.categories.values() if join_cuts(config.cut, cut) == header.cut)
    category_cut = spec.category or next(matching_cuts, None)
    overrides: dict[str, Any] = {
        **model_inputs,
        "mc": _add_name_maps(config.mc, header.simulation_names, spec.name_map),
        "data": _add_name_maps(config.data, header.data_names, spec.name_map),
        "cut": join_cuts(config.cut, category_cut),
        "apply_to": spec.cut.text if spec.cut else None,
        "categories": {},
        "id": header.id,
        "within": header.within,
    }
    if corrector.collection != header.collection:
        overrides["collection"] = corrector.collection
    return config.model_copy(update=overrides)


def _add_name_maps(
    samples: Sequence[Sample], training_name_maps: Sequence[Mapping[str, str]], corrector_name_map: Mapping[str, str]
) -> tuple[Sample, ...]:
    """Merge the corrector's `name_map` into each of `samples`. Without any, read the arrays as training did."""
    if not samples:
        training_name_map = training_name_maps[0] if len(training_name_maps) == 1 else {}
        return (Sample(name_map={**training_name_map, **corrector_name_map}),)
    return tuple(
        sample.model_copy(update={"name_map": {**corrector_name_map, **sample.name_map}}) for sample in samples
    )
