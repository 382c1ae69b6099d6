"""The base class of correction models and jet models."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeAlias, TypeVar

import numpy as np

from flowmorph.aliases import Array, StrPath
from flowmorph.errors import ModelFileError
from flowmorph.modelfile import file
from flowmorph.modelfile.checks import Record, UnknownKeyError

_Header = TypeVar("_Header", bound=Record)
ModelContents: TypeAlias = tuple[dict[str, Any], dict[str, Array]]  # the header's JSON fields, and the arrays


@dataclass(frozen=True, eq=False, repr=False)
class Model(ABC, Generic[_Header]):
    """A header and NumPy arrays. It has no compiled code or tensors, so it is cheap to pickle.

    Attributes:
        TASK: the value of `task` in this class's files, such as "correction" or "jets".
        header: the model's structure and settings.
        arrays: the weights, tables and check rows, by name.
        digest: the SHA-256 digest of the header and the arrays, in hexadecimal.
        format: the format version of the file that the model was read from.
    """

    TASK: ClassVar[str]
    header: _Header
    arrays: Mapping[str, Array]
    digest: str
    format: int = file.FORMAT_VERSION

    @classmethod
    def build(cls, header: _Header, arrays: Mapping[str, Array]) -> Self:
        """Create a model and compute its digest, without validating it.

        Args:
            header: the model's header.
            arrays: the arrays by name. Those that are not C-contiguous are copied.

        Returns:
            The model.
        """
        arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        return cls(header, arrays, file.compute_digest(header.as_json(), arrays))

    @classmethod
    def _read(cls, path: Path, header_type: type[_Header]) -> Self:
        """Read, migrate and validate a model file of any supported format. The model keeps the file's digest."""
        contents = file.read_model_file(path, cls.TASK)
        fields, arrays = contents.header, contents.arrays
        error_prefix = f"{path} is not a valid model"
        if contents.format == 1:
            try:
                fields, arrays = cls._migrate_format_1(fields, arrays)
            except (LookupError, TypeError, ValueError, AttributeError) as error:
                raise ModelFileError(f"{error_prefix} of format 1 ({type(error).__name__}: {error}).") from None
        try:
            header = header_type.from_json(fields, error_prefix, ModelFileError)
            model = cls(header, arrays, contents.digest, contents.format)
        except UnknownKeyError as error:
            raise file.make_unsupported_error(path, f"the key {str(error)!r}", contents.min_release) from None

        unknown_names = arrays.keys() - model._list_array_names()
        if unknown_names:
            raise file.make_unsupported_error(path, f"the array {min(unknown_names)!r}", contents.min_release)
        error_message = model._find_validation_error()
        if error_message:
            raise ModelFileError(f"{error_prefix}: {error_message}.")
        return model

    @classmethod
    @abstractmethod
    def _migrate_format_1(cls, fields: dict[str, Any], arrays: dict[str, Array]) -> ModelContents:
        """Migrate the header fields and the arrays of a format 1 file to the current format."""

    @abstractmethod
    def _list_array_names(self) -> Iterable[str]:
        """Return the names of all arrays that a model with this header may have."""

    @abstractmethod
    def _find_validation_error(self) -> str | None:
        """Return a description of the first inconsistency, or None.

        Kernels index the arrays without bounds checks, so an implementation must validate every size and index.
        """

    def save(self, path: StrPath) -> None:
        """Write the model in the current format.

        Args:
            path: the file to write. An existing model file is replaced.

        Raises:
            StorageError: if `path` is a directory or another kind of file, or its directory is not writable.
        """
        file.write_model_file(Path(path), self.TASK, self.header.as_json(), self.arrays)
