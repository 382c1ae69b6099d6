"""The exception classes, and helpers that format their messages."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class FlowmorphError(ValueError):
    """The base class of all errors for invalid input. The message names the cause, and needs no traceback."""


class ConfigError(FlowmorphError):
    """A config, an argument or an expression is invalid."""


class MissingColumnError(FlowmorphError):
    """A collection, branch or field that is required does not exist."""


class SampleTypeError(FlowmorphError):
    """The input does not determine whether it is real data or simulation."""


class ModelFileError(FlowmorphError):
    """A model file is missing, damaged, for another task, or from a newer release."""


class InputFileError(FlowmorphError):
    """An input file is missing, damaged or in an unsupported format."""


class StorageError(FlowmorphError):
    """A storage operation failed, or an output would overwrite a file that must be preserved."""


class DeviceError(FlowmorphError):
    """The requested device or engine is unavailable, or failed."""


@contextmanager
def prefix_errors(prefix: str) -> Iterator[None]:
    """Prepend `prefix`, such as a file name, to the message of a `FlowmorphError` that the block raises."""
    try:
        yield
    except FlowmorphError as error:
        error.args = (f"{prefix}: {error}",)
        raise


def make_version_error(library: str, reason: object) -> FlowmorphError:
    """Return the error for a release of `library` whose private API has changed, as `reason` describes."""
    from importlib.metadata import version

    return FlowmorphError(
        f"flowmorph cannot work with {library} {version(library)}: {reason}. "
        f"Install a newer flowmorph, or an older {library}."
    )


@contextmanager
def guard_private_api(library: str) -> Iterator[None]:
    """Convert the error for a missing private name of `library` into one that names the installed release."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        raise make_version_error(library, error) from error


def format_suggestions(name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence with the `valid_names` most similar to the invalid `name`, to append to a message."""
    names_by_lowercase = {candidate.lower(): candidate for candidate in valid_names}
    matches = get_close_matches(name.lower(), names_by_lowercase, n=3, cutoff=0.6)
    if matches:
        return f" Did you mean {' or '.join(repr(names_by_lowercase[match]) for match in matches)}?"
    if not names_by_lowercase:
        return ""
    names = sorted(names_by_lowercase.values())
    ending = ", ..." if len(names) > 10 else "."
    return f" Available: {', '.join(map(repr, names[:10]))}{ending}"


def format_validation_error(error: ValidationError) -> str:
    """Return the key path and the message of the first item in a pydantic `error`."""
    item = error.errors()[0]
    key_path = ".".join(map(str, item["loc"]))
    message = item["msg"].removeprefix("Value error, ")
    return f"{key_path}: {message}" if key_path else message


def require_file(path: Path, kind: str, error_type: type[FlowmorphError] = InputFileError) -> None:
    """Raise unless `path` is a file, and suggest similar names in its directory.

    Args:
        path: the path to check.
        kind: the kind of file for the message, such as "model".
        error_type: the class to raise.
    """
    if path.is_dir():
        raise error_type(f"the {kind} file {str(path)!r} is a directory.")
    if not path.is_file():
        siblings = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
        raise error_type(f"no {kind} file {str(path)!r}.{format_suggestions(path.name, siblings)}")
