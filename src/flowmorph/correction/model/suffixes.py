"""The variants of a model (nominal, variations and replicas), and the suffixes of their output fields."""

from __future__ import annotations

import re

from flowmorph.correction.model.correction import Correction
from flowmorph.errors import ConfigError

CORRECTED = "_corr"
DOWN = "_corrDown"
UP = "_corrUp"
REPLICA = "_corrReplica"  # followed by the replica's index
ORIGINAL = "_orig"
ANY_SUFFIX = re.compile(rf"({CORRECTED}|{DOWN}|{UP}|{REPLICA}\d+)$")
DEFAULT_STRENGTHS = (0.5, 1.5)  # the defaults for DOWN and UP
MAX_STRENGTH = 3.0


def make_variants(
    model: Correction, *, variations: bool | tuple[float, float], replicas: bool
) -> dict[str, Correction]:
    """Create the requested variants of a model.

    Args:
        model: The nominal model.
        variations: The strengths of the down and the up variation, True for the defaults, or False for none.
        replicas: Whether to include the bootstrap replicas.

    Returns:
        The models by suffix, with the nominal one first.

    Raises:
        ConfigError: If the strengths are invalid, or replicas are requested and the model has none.
    """
    variants = {CORRECTED: model}
    if variations:
        strengths = DEFAULT_STRENGTHS if variations is True else tuple(map(float, variations))
        if len(strengths) != 2 or not 0 <= strengths[0] <= strengths[1] <= MAX_STRENGTH:
            raise ConfigError(
                f"variations must be two increasing strengths (down, up) with 0 <= down <= up <= {MAX_STRENGTH:g}; "
                f"got variations={variations!r}."
            )
        variants[DOWN] = model.scaled(strengths[0])
        variants[UP] = model.scaled(strengths[1])
    if replicas:
        if not model.header.replicas:
            raise ConfigError(
                "replicas=True, but this model has no replicas. Train it with `replicas` > 0 in the config."
            )
        for index, replica in enumerate(model.replicas):
            variants[f"{REPLICA}{index}"] = replica
    return variants
