"""Name new branches so that the coffea schema of a tree's layout opens the copy and finds them in their collection.

Only the TBranch gets such a name. Its leaf keeps the name that it has in any other layout, `<sibling>_corr`.
"""

from __future__ import annotations

from typing import Any

_TREEMAKER_IDENTIFIERS = {"RunNum", "LumiBlockNum", "EvtNum"}
_DELPHES_COUNTER_SUFFIX = "_size"
_EDM4HEP_CLASS_PREFIX = "vector<edm4hep::"


def get_branch_name(tree: Any, leaf_name: str, sibling: Any = None) -> str:
    """Get the name of the top-level branch that holds a new leaf.

    `DelphesSchema` and the EDM4hep schemas group by uproot's path of a member, `Jet/Jet.PT`. A real sub-branch would
    need a member in the C++ class, so the new branch has such a path as its name. `DelphesSchema` takes any other
    top-level name for a collection, unless it ends in `_size`. `TreeMakerSchema` takes everything before the last
    underscore for a collection, and raises on `Jets_ptD_corr` beside `Jets_ptD`.

    Args:
        tree: uproot's TTree that gets the branch.
        leaf_name: The new leaf's name, such as `Jet.PT_corr`.
        sibling: uproot's branch with the uncorrected values, or None if the new branch is a counter.

    Returns:
        `Jet/Jet.PT_corr` for Delphes and EDM4hep, `Jets_ptDCorr` for TreeMaker, and otherwise `leaf_name`.
    """
    top_level_names = {branch.name for branch in tree.branches}
    if sibling is not None and top_level_names >= _TREEMAKER_IDENTIFIERS:
        return _get_treemaker_name(leaf_name, sibling)
    is_delphes = _is_delphes_tree(tree, top_level_names)
    parent = None if sibling is None else _get_parent(sibling)
    if parent is not None and (is_delphes or parent.member("fClassName").startswith(_EDM4HEP_CLASS_PREFIX)):
        return f"{parent.name}/{leaf_name}"
    if is_delphes:
        return leaf_name + _DELPHES_COUNTER_SUFFIX
    return leaf_name


def _get_parent(branch: Any) -> Any:
    """Get the top-level split object that `branch` is a member of, or None."""
    ancestor = branch
    while not ancestor.top_level:
        ancestor = ancestor.parent
    return ancestor if ancestor is not branch and ancestor.classname == "TBranchElement" else None


def _is_delphes_tree(tree: Any, top_level_names: set[str]) -> bool:
    return any(
        branch.name + _DELPHES_COUNTER_SUFFIX in top_level_names and branch.member("fClassName") == "TClonesArray"
        for branch in tree.branches
        if branch.classname == "TBranchElement"
    )


def _get_treemaker_name(leaf_name: str, sibling: Any) -> str:
    stem, _, suffix = leaf_name.rpartition("_")
    parent = _get_parent(sibling)
    path = sibling.name if parent is None else f"{parent.name}/{sibling.name}"
    if "/" in path:  # a vector's component: `Jets/Jets.fCoordinates.fPt`, or `Jets_/.fPt` in a skim by coffea
        stem = f"{path.partition('/')[0].rstrip('_')}_{path.rpartition('.')[2]}"
    return stem + suffix[:1].upper() + suffix[1:]
