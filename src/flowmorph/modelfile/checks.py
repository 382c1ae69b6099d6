"""Validation of a model's header and arrays. Kernels have no bounds checks, and rely on it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import field
from functools import cache
from typing import Any, ClassVar, Self, cast

import numpy as np

from flowmorph.aliases import Array
from flowmorph.errors import FlowmorphError, ModelFileError, format_validation_error

ANY_SIZE = -1  # in an expected shape, an axis of any length


class UnknownKeyError(ModelFileError):
    """A header has a key that its schema lacks. The message is the key's dotted path."""


def make_bounded_field(**limits: float) -> Any:
    """Create a required dataclass field with constraints that `Record` validates.

    Args:
        **limits: pydantic constraints, such as `ge`, `le` and `max_length`.

    Returns:
        The `dataclasses.field`.
    """
    return field(metadata=limits)


class Record:
    """The base class of the dataclasses that form a model's header.

    pydantic is imported only to validate or serialise a record, so engines run without it.
    """

    __pydantic_config__: ClassVar = {"allow_inf_nan": False, "extra": "forbid"}

    @classmethod
    def from_json(
        cls, fields: Mapping[str, Any], error_prefix: str, error_type: type[FlowmorphError] = FlowmorphError
    ) -> Self:
        """Validate `fields`, and create the record.

        Args:
            fields: the values by field name, with mappings or records for nested records.
            error_prefix: the start of the error message.
            error_type: the class to raise for a missing or invalid value.

        Returns:
            The record.

        Raises:
            UnknownKeyError: if `fields` has a key that the record lacks.
            FlowmorphError: of `error_type`, if a value is missing or invalid.
        """
        from pydantic import ValidationError

        try:
            record: Self = _get_type_adapter(cast(Hashable, cls)).validate_python(fields)
        except ValidationError as error:
            for item in error.errors():
                if item["type"] == "unexpected_keyword_argument":
                    raise UnknownKeyError(".".join(map(str, item["loc"]))) from None
            raise error_type(f"{error_prefix}: {format_validation_error(error)}") from None
        return record

    def as_json(self) -> dict[str, Any]:
        """Return the fields as a JSON-serialisable dict."""
        fields: dict[str, Any] = _get_type_adapter(cast(Hashable, type(self))).dump_python(self, mode="json")
        return fields


@cache
def _get_type_adapter(record_type: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(record_type)


def find_array_error(
    arrays: Mapping[str, Array], shapes: Mapping[str, tuple[int, ...]], dtypes: Mapping[str, type]
) -> str | None:
    """Check that each required array exists, has the expected shape and dtype, and is finite.

    Args:
        arrays: the model's arrays.
        shapes: the shape of each required array, in which `ANY_SIZE` matches any length.
        dtypes: the dtype of each array that is not float32.

    Returns:
        A description of the first invalid array, or None if all are valid.
    """
    for name, expected_shape in shapes.items():
        if name not in arrays:
            return f"the array {name!r} is missing"
        array = arrays[name]
        if not _matches_shape(array.shape, expected_shape):
            return f"{name!r} has shape {array.shape}, and the header implies {expected_shape}"
        expected_dtype = np.dtype(dtypes.get(name, np.float32))
        if array.dtype != expected_dtype:
            return f"{name!r} has the wrong type: {array.dtype} instead of {expected_dtype}"
        if not np.isfinite(array).all():
            return f"{name!r} has values that are not finite"
    return None


def _matches_shape(shape: tuple[int, ...], expected_shape: tuple[int, ...]) -> bool:
    if len(shape) != len(expected_shape):
        return False
    return all(expected in (ANY_SIZE, size) for size, expected in zip(shape, expected_shape, strict=True))
