"""A trained jet generator. `docs/jet-model-file.md` describes every header field and array."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from flowmorph.aliases import Array, StrPath
from flowmorph.errors import ModelFileError, format_suggestions
from flowmorph.jets.data.particle_types import PHOTON
from flowmorph.jets.model.header import JetHeader
from flowmorph.jets.model.migration import migrate_format_1
from flowmorph.modelfile import limits
from flowmorph.modelfile.base import Model, ModelContents
from flowmorph.modelfile.checks import find_array_error

BUNDLED = ("gluon", "quark", "top", "ak8")


class JetModel(Model[JetHeader]):
    """A trained jet flow, as a header and arrays. `train_jets` returns one, and `JetGenerator` samples from it."""

    TASK = "jets"

    @classmethod
    def from_file(cls, path: StrPath) -> Self:
        """Load and validate a jet model.

        Args:
            path: The path of a model file, or the name of a bundled model. An existing file takes precedence.

        Returns:
            The model, converted to the current format.

        Raises:
            ModelFileError: If the file is missing, damaged, for another task, or from a newer release.
        """
        path = locate_model_file(path)
        resembles_bundled_name = str(path).isalpha() or path.stem in BUNDLED
        if resembles_bundled_name and not path.exists():
            raise ModelFileError(
                f"{str(path)!r} is neither a file nor a bundled model.{format_suggestions(path.stem, BUNDLED)}"
            )
        return cls._read(path, JetHeader)

    @classmethod
    def _migrate_format_1(cls, fields: dict[str, Any], arrays: dict[str, Array]) -> ModelContents:
        return migrate_format_1(fields, arrays)

    def _list_array_names(self) -> Iterable[str]:
        return _get_array_shapes(self.header)

    def _find_validation_error(self) -> str | None:
        return (
            find_array_error(self.arrays, _get_array_shapes(self.header), {"masks": np.bool_})
            or _find_header_error(self.header)
            or _find_table_error(self.header, self.arrays)
        )

    def __repr__(self) -> str:
        return f"<JetModel {self.header.variant} of {self.header.particles} particles, {self.digest[:12]}>"


def locate_model_file(model: StrPath) -> Path:
    """Resolve the name of a bundled model to its file.

    Args:
        model: A path, or the name of a bundled model. An existing file takes precedence.

    Returns:
        The bundled model's path, or else `model` as a path, which need not exist.
    """
    if str(model) in BUNDLED and not Path(model).is_file():
        return Path(__file__).parent / "bundled" / f"{model}.safetensors"
    return Path(model)


def _get_array_shapes(header: JetHeader) -> dict[str, tuple[int, ...]]:
    check_shapes = {
        "check_conditions": (header.condition_count, limits.CHECK_ROWS),
        "check_noise": (header.noise_count, limits.CHECK_ROWS),
        "check_outputs": (limits.CHECK_ROWS, header.particles, header.columns),
    }
    return header.weight_shapes | header.table_shapes | header.sampler_shapes | check_shapes


def _find_header_error(header: JetHeader) -> str | None:
    """Return a message for the first inconsistency between the header's fields, or None."""
    has_couplings = header.couplings > 0
    if header.is_sequential == has_couplings:
        return f"the variant {header.variant} cannot have {header.couplings} couplings"
    if not header.is_sequential and (header.types or header.labels or header.sampler == "density"):
        return f"the variant {header.variant} cannot have types, labels or sampler='density'"
    if header.pion_mass and PHOTON not in header.types:
        return f"a model without photons cannot have pion_mass={header.pion_mass}"
    for pdg_id in header.types:
        if not 0 < abs(pdg_id) < 2**31:
            return f"types contains {pdg_id}, which is not a PDG ID"
    return None


def _find_table_error(header: JetHeader, arrays: Mapping[str, Array]) -> str | None:
    """Return a message for the first untrained array with invalid values, or None."""
    if header.is_sequential:
        if (np.diff(arrays["warp"]) <= 0).any():
            return "'warp' is not strictly increasing"
    else:
        identity_count = 3 * header.particles // 2
        if ((~arrays["masks"]).sum(axis=1) != identity_count).any():
            return f"each row of 'masks' must exclude half of the features ({identity_count})"
    if arrays["counts"].min() < 0 or arrays["counts"].sum(axis=1).min() <= 0:
        return "'counts' must hold non-negative frequencies with a positive sum in each row"
    return None
