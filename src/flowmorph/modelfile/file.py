"""Read and write model files: safetensors arrays, a JSON header, and a digest of both.

The safetensors metadata has one entry, "flowmorph", a JSON envelope with these keys:

    format: the format version.
    needs: the first flowmorph release that can read the file.
    task: the kind of model, such as "correction" or "jets".
    digest: the result of `compute_digest`.
    model: the model's header.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from flowmorph.aliases import Array
from flowmorph.errors import ModelFileError, StorageError, require_file
from flowmorph.io.output import write_atomically
from flowmorph.modelfile.limits import MAX_FILE_BYTES, MAX_HEADER_BYTES

FORMAT_VERSION = 2  # incremented by any change that affects the results of a model
FORMAT_RELEASE = "0.2.0"  # the first release that reads FORMAT_VERSION
_METADATA_KEY = "flowmorph"
_ENVELOPE_KEYS = {"format", "needs", "task", "digest", "model"}


class ModelFileContents(NamedTuple):
    """The contents of a model file, before migration and validation of the header.

    Attributes:
        header: the JSON fields of the header.
        arrays: the arrays by name.
        digest: the verified digest of `header` and `arrays`.
        format: the format version.
        min_release: the first release that can read the file, if the file records it.
    """

    header: dict[str, Any]
    arrays: dict[str, Array]
    digest: str
    format: int
    min_release: str | None


def make_unsupported_error(path: Path, description: str, min_release: object) -> ModelFileError:
    """Return the error for an unknown format, key or array, which may affect the results and so cannot be ignored.

    Args:
        path: the model file.
        description: the unknown item, such as "the key 'units'".
        min_release: the envelope's `needs`, or None.
    """
    release = "a later release" if min_release in (None, FORMAT_RELEASE) else f"flowmorph {min_release} or later"
    return ModelFileError(
        f"{path} has {description}, which this release does not know. Upgrade flowmorph: it needs {release}."
    )


def compute_digest(header: Mapping[str, Any], arrays: Mapping[str, Array]) -> str:
    """Compute the digest of a model.

    Args:
        header: the JSON fields of the header.
        arrays: the arrays by name.

    Returns:
        The hexadecimal SHA-256 digest of the header's JSON with sorted keys, followed by the name, dtype, shape and
        bytes of each array in the order of the names.
    """
    digest = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.str} {array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def check_replaceable(path: Path) -> None:
    """Check that a model may be written to `path`. This protects an input that was named as the output by mistake.

    Args:
        path: the output. It must be absent, empty or a safetensors file, or have the suffix `.safetensors`.

    Raises:
        StorageError: if `path` is a directory or another kind of file, or its directory is not writable.
    """
    if path.is_dir():
        raise StorageError(f"the output {path} is a directory. Name the model file to write.")
    if path.exists() and path.stat().st_size > 0 and path.suffix != ".safetensors":
        try:
            safe_open(path, framework="numpy")
        except SafetensorError:
            raise StorageError(f"{path} exists and is not a model. Move it, or choose another name.") from None
    existing_parent = next(parent for parent in path.absolute().parents if parent.exists())
    if not (existing_parent.is_dir() and os.access(existing_parent, os.W_OK)):
        raise StorageError(f"cannot write {path}: {existing_parent} is not a writable directory.")


def write_model_file(path: Path, task: str, header: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
    """Write a model file atomically, in the current format.

    Args:
        path: the file to write.
        task: the kind of model.
        header: the JSON fields of the header.
        arrays: C-contiguous arrays by name.

    Raises:
        StorageError: if `check_replaceable` rejects `path`.
    """
    check_replaceable(path)
    envelope = {
        "format": FORMAT_VERSION,
        "needs": FORMAT_RELEASE,
        "task": task,
        "digest": compute_digest(header, arrays),
        "model": header,
    }
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(save(dict(arrays), metadata={_METADATA_KEY: json.dumps(envelope)}))


def has_task(path: Path, task: str) -> bool:
    """Return whether a file declares the given task. Only `read_model_file` verifies its contents.

    Args:
        path: any path. The result is False if it is not a readable model file.
        task: the kind of model.
    """
    try:
        with safe_open(path, framework="numpy") as file:
            return bool(json.loads(file.metadata()[_METADATA_KEY])["task"] == task)
    except (OSError, SafetensorError, ValueError, KeyError, TypeError, RecursionError):
        return False


def read_model_file(path: Path, task: str) -> ModelFileContents:
    """Read a model file of any format up to `FORMAT_VERSION`, and verify its digest.

    Args:
        path: the file to read.
        task: the expected kind of model.

    Returns:
        The contents as they are stored.

    Raises:
        ModelFileError: if the file is missing, too large, damaged, for another task, or from a newer release.
    """
    require_file(path, "model", ModelFileError)
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ModelFileError(f"{path} is not a model: it is over {MAX_FILE_BYTES >> 20} MB.")
    try:
        with safe_open(path, framework="numpy") as file:
            envelope = _parse_envelope(path, file.metadata() or {}, task)
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not iterable)
        if compute_digest(envelope["model"], arrays) != envelope["digest"]:
            raise ModelFileError(f"{path} is damaged: its content does not match its digest.")
    except ModelFileError:  # a ValueError, which the next clause would catch
        raise
    except (SafetensorError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise ModelFileError(f"{path} is damaged or not a model file ({error}).") from None
    return ModelFileContents(envelope["model"], arrays, envelope["digest"], envelope["format"], envelope.get("needs"))


def _parse_envelope(path: Path, metadata: Mapping[str, str], task: str) -> dict[str, Any]:
    """Return the envelope in the safetensors `metadata`, after checking its format, keys and task."""
    text = metadata.get(_METADATA_KEY)
    if text is None or len(text) > MAX_HEADER_BYTES:
        raise ModelFileError(f"{path} is a safetensors file, but not a flowmorph model.")
    envelope: dict[str, Any] = json.loads(text)
    if envelope["format"] not in range(1, FORMAT_VERSION + 1):
        raise make_unsupported_error(path, f"model format {envelope['format']!r}", envelope.get("needs"))
    unknown_keys = envelope.keys() - _ENVELOPE_KEYS
    if unknown_keys:
        raise make_unsupported_error(path, f"the key {min(unknown_keys)!r}", envelope.get("needs"))
    if envelope["task"] != task:
        raise ModelFileError(f"{path} is a model for {envelope['task']!r}, not for {task!r}.")
    return envelope
