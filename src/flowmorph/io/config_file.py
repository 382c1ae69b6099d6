"""Read a YAML config file, without running code and without silently dropping any of its content."""

from __future__ import annotations

import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

import yaml

from flowmorph.errors import ConfigError, require_file

MAX_CONFIG_BYTES = 4 << 20
# Spaces and tabs that do not indent: after a token, or on a line that is blank or has only a comment.
_NON_INDENTING_WHITESPACE = re.compile(r"(?m)(?<=\S)[ \t]+|^[ \t]+(?=[#\r\n\0])")


def read_config_file(path: Path) -> dict[str, Any]:
    """Parse a YAML file whose top level is a mapping.

    Args:
        path: The file, in UTF-8 or UTF-16.

    Returns:
        The mapping.

    Raises:
        ConfigError: If the file is missing, too large or not a YAML mapping, or has a repeated key or a tag.
    """
    require_file(path, "config", ConfigError)
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise ConfigError(f"{path} is not a config: it is over {MAX_CONFIG_BYTES >> 20} MB.")
    try:
        with path.open("rb") as stream:
            settings = yaml.load(stream, _ConfigLoader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise ConfigError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(settings, dict):
        raise ConfigError(f"{path} needs `key: value` lines, such as `features: [r9, sieie]`.")
    return settings


class _ConfigLoader(yaml.SafeLoader):
    """A safe loader that rejects what PyYAML drops silently: the first of two equal keys, and a cut's leading `!`."""

    def __init__(self, stream: BinaryIO) -> None:
        super().__init__(stream)
        # YAML allows a tab wherever it does not indent, but PyYAML does not. So decode the file, and replace those.
        self.update(MAX_CONFIG_BYTES + 1)
        self.buffer = _NON_INDENTING_WHITESPACE.sub(lambda match: " " * len(match[0]), self.buffer)

    def scan_tag(self) -> NoReturn:
        raise yaml.YAMLError(f"the value that starts with `!` on line {self.line + 1} needs quotes.")

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        keys = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in keys:
                    raise yaml.YAMLError(f"the key {key.value!r} is repeated on line {key.start_mark.line + 1}.")
                keys.add(key.value)
        return super().construct_mapping(node, deep)


# PyYAML follows YAML 1.1, in which 1e6 is a string.
_ConfigLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"\d+\.?\d*[eE][-+]?\d+$"), list("0123456789")
)
