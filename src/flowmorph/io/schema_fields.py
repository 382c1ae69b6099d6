"""Fields that coffea's schemas copy or compute from other fields, and that must follow when those are replaced."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from itertools import permutations
from typing import Any, NamedTuple

import awkward as ak
import numpy as np

from flowmorph.io import lazy
from flowmorph.io.columns import ColumnPath, Columns


class _Rule(NamedTuple):
    """A schema sets the field `target` to `compute(*sources)`."""

    target: str
    sources: tuple[str, ...]
    compute: Callable[..., Any]


def _make_alias_rules(*groups: tuple[str, ...]) -> list[_Rule]:
    """Return the rules that keep all fields of each group equal. `np.positive` is the identity."""
    return [_Rule(target, (source,), np.positive) for group in groups for target, source in permutations(group, 2)]


def _compute_rho(met: Any, eta: Any) -> Any:
    return met * np.cosh(eta)


def _compute_momentum(q_over_p: Any) -> Any:
    return 1 / np.abs(q_over_p)


def _compute_pt(q_over_p: Any, theta: Any) -> Any:
    return np.sin(theta) / np.abs(q_over_p)


_DELPHES_ALIASES = [(name, name.lower()) for name in ("Eta", "Phi", "Mass", "T", "X", "Y", "Z")]

# By the prefix of the qualified name of the records' class, or by the collection's name. Rules apply in order.
_RULES = {
    "coffea.nanoevents.methods.delphes.": [
        *_make_alias_rules(("PT", "pt", "ET"), *_DELPHES_ALIASES),
        _Rule("rho", ("MET", "Eta"), _compute_rho),
    ],
    "coffea.nanoevents.methods.physlite.TrackParticle": [
        _Rule("p", ("qOverP",), _compute_momentum),
        _Rule("pt", ("qOverP", "theta"), _compute_pt),
    ],
    "CorrT1METJet": _make_alias_rules(("rawPt", "pt"), ("rawMass", "mass")),
}


def compute_dependent_fields(events: Any, new_columns: Mapping[ColumnPath, Any]) -> dict[ColumnPath, Any]:
    """Recompute the schema's fields that depend on replaced fields.

    A value that no longer equals what the schema derived, because the analysis has changed it, is kept.

    Args:
        events: the events before the replacement.
        new_columns: {path of a field: its new values}.

    Returns:
        {path: new values} for the dependent fields that are not in `new_columns`.
    """
    columns = Columns(events)
    typetracer = Columns(lazy.get_typetracer(events))
    updated = dict(new_columns)
    for parent in dict.fromkeys(path[:-1] for path in new_columns):
        for rule in _select_rules(typetracer[parent]):
            target = (*parent, rule.target)
            sources = [(*parent, name) for name in rule.sources]
            if target in updated or updated.keys().isdisjoint(sources):
                continue
            arguments = {("old", rule.target): columns[target]}
            for path in sources:
                arguments["old", path[-1]] = columns[path]
                arguments["new", path[-1]] = updated.get(path, columns[path])
            updated[target] = lazy.map_columns(partial(_apply_rule, rule), arguments)[rule.target]
    return {path: values for path, values in updated.items() if path not in new_columns}


def _select_rules(records: Any) -> list[_Rule]:
    if not isinstance(records, ak.Array):
        return []
    names = [f"{base.__module__}.{base.__name__}" for base in type(records).__mro__]
    names.append(str(records.layout.purelist_parameter("collection_name")))
    rules = []
    for prefix, prefix_rules in _RULES.items():
        if any(name.startswith(prefix) for name in names):
            rules += prefix_rules
    return [rule for rule in rules if {rule.target, *rule.sources} <= set(records.fields)]


def _apply_rule(rule: _Rule, arguments: Mapping[tuple[str, str], Any]) -> dict[str, Any]:
    """Update the target. The keys of `arguments` are ("old" or "new", field name)."""
    target = arguments["old", rule.target]
    with np.errstate(all="ignore"):
        old = rule.compute(*(arguments["old", name] for name in rule.sources))
        new = rule.compute(*(arguments["new", name] for name in rule.sources))
    return {rule.target: ak.where(ak.fill_none(target == old, value=False), new, target)}
