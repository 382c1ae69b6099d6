"""Reject identifiers that violate the naming rule of docs/architecture.md. The arguments are directories."""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# A banned word, and the standard terms that usually replace it.
BANNED_WORDS = {
    "doubt": "inconclusive_reason",
    "doubtful": "is_weakly_significant",
    "fewest": "min",
    "folder": "directory",
    "found": "result, matches or actual",
    "giveaway": "feature_significance",
    "given": "provided or conditioning",
    "held": "cached, frozen or held_out",
    "holder": "container",
    "kept": "selected or cached",
    "known": "metadata or valid_names",
    "meanwhile": "in_background",
    "most": "max",
    "own": "the element's name",
    "patience": "timeout or early_stopping_rounds",
    "place": "index, offset, device or region",
    "places": "indices or regions",
    "promising": "candidate",
    "rising": "sorted or cumulative",
    "stated": "overrides",
    "stiffness": "l2_penalty",
    "usual": "default",
    "wanted": "expected or requested",
    "worthwhile": "min_improvement",
}
STANDARD_PHRASES = re.compile(r"at_most|held_out|in_place|not_found")
RELEASED_NAMES = {"folder", "found", "given", "most", "worst_places"}  # parameters and attributes of the public API
RELEASED_FUNCTIONS = {"joined", "scaled"}  # `Jets.joined` and `Correction.scaled`
VERBS_ENDING_IN_ED = {"embed", "exceed", "feed", "seed", "speed"}
PREPOSITIONS = {"about", "at", "for", "in", "like", "of", "on", "unless", "within"}


def split_identifier(name: str) -> list[str]:
    """Return the lowercase words of a snake_case or CamelCase `name`, without the standard phrases."""
    snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return re.findall(r"[a-z]+", STANDARD_PHRASES.sub("", snake_case))


def get_defined_name(node: ast.AST) -> str | None:
    """Return the identifier that `node` defines, unless it is part of the released API."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return node.name
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return node.id
    if isinstance(node, ast.arg) and node.arg not in RELEASED_NAMES:
        return node.arg
    if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and node.attr not in RELEASED_NAMES:
        return node.attr
    return None


def lacks_verb(function: ast.FunctionDef) -> bool:
    """Return whether a function other than a property or fixture is named with a participle or a preposition."""
    decorators = " ".join(map(ast.unparse, function.decorator_list))
    words = split_identifier(function.name)
    if not words or re.search(r"property|setter|fixture", decorators) or function.name in RELEASED_FUNCTIONS:
        return False
    is_participle = words[0].endswith("ed") and words[0] not in VERBS_ENDING_IN_ED
    return is_participle or words[0] in PREPOSITIONS - {"for"} or words[-1] in {"of", "for"}


def find_violations(path: Path) -> Iterator[str]:
    """Yield a message for each violation in the Python file `path`."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        name = get_defined_name(node)
        if name is None:
            continue
        for word in BANNED_WORDS.keys() & split_identifier(name):
            yield f"{path}:{node.lineno}: {name}: replace {word!r} with {BANNED_WORDS[word]}"
        if isinstance(node, ast.FunctionDef) and lacks_verb(node):
            yield f"{path}:{node.lineno}: {name}: name a function with a verb and a noun"


def main(directories: list[str]) -> int:
    paths = [path for directory in directories for path in sorted(Path(directory).rglob("*.py"))]
    messages = [message for path in paths for message in find_violations(path)]
    print(*messages, f"{len(messages)} nonstandard names in {len(paths)} files", sep="\n")
    return 1 if messages else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
