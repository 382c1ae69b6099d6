"""Update the schemas that pandas, awkward and Spark store in a parquet file's metadata for new columns."""

from __future__ import annotations

import ast
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import awkward as ak
import pyarrow.parquet as pq

from flowmorph.io.ntuples.base import NewBranch

_AWKWARD_KEY = b"awkward_array_metadata"
_PANDAS_KEY = b"pandas"
SPARK_KEY = b"org.apache.spark.sql.parquet.row.metadata"
_SPARK_TYPES = {  # Spark has no unsigned integers, and reads them into the next larger type
    "bool": "boolean",
    "int8": "byte",
    "int16": "short",
    "int32": "integer",
    "int64": "long",
    "uint8": "short",
    "uint16": "integer",
    "uint32": "long",
    "uint64": "decimal(20,0)",
    "float32": "float",
    "float64": "double",
}
_NUMERIC_LABEL_TYPES = {"int": int, "uint": int, "float": float}


def parse_multiindex_label(schema: Any, column_name: str) -> tuple[Any, ...] | None:
    """Return the tuple that `column_name` represents if the columns have a pandas MultiIndex, and otherwise None."""
    levels = (schema.pandas_metadata or {}).get("column_indexes", ())
    if len(levels) > 1 and column_name.startswith("("):
        return tuple(ast.literal_eval(column_name))
    return None


def extend_metadata(
    metadata: Mapping[bytes, bytes], new_branches: Sequence[NewBranch], *, is_nested: bool
) -> dict[bytes, bytes]:
    """Return a copy of the key-value `metadata` whose library schemas describe the new columns too.

    Args:
        metadata: The metadata of the Arrow schema or of the footer.
        new_branches: The new columns.
        is_nested: Whether they are fields of the records in the file's single, unnamed column.
    """
    result = dict(metadata)
    if not new_branches:
        return result
    if _AWKWARD_KEY in metadata:
        schema = _extend_awkward_schema(json.loads(metadata[_AWKWARD_KEY]), new_branches, is_nested)
        result[_AWKWARD_KEY] = json.dumps(schema).encode()
    if _PANDAS_KEY in metadata:
        schema = _allow_string_labels(json.loads(metadata[_PANDAS_KEY]))
        result[_PANDAS_KEY] = json.dumps(schema).encode()
    if SPARK_KEY in metadata:
        schema = _extend_spark_schema(json.loads(metadata[SPARK_KEY]), new_branches)
        result[SPARK_KEY] = json.dumps(schema).encode()
    return result


def _extend_spark_schema(schema: Any, new_branches: Sequence[NewBranch]) -> Any:
    """Add the new columns. Spark prefers this schema to the file's, and hides a column that it lacks."""
    for branch in new_branches:
        spark_type = _get_spark_type(branch.empty.type.content)
        schema["fields"].append({"name": branch.name, "type": spark_type, "nullable": True, "metadata": {}})
    return schema


def _get_spark_type(awkward_type: Any) -> Any:
    if isinstance(awkward_type, ak.types.OptionType):
        return _get_spark_type(awkward_type.content)
    if isinstance(awkward_type, ak.types.NumpyType):
        return _SPARK_TYPES[awkward_type.primitive]
    return {"type": "array", "elementType": _get_spark_type(awkward_type.content), "containsNull": True}


def _extend_awkward_schema(columns: Any, new_branches: Sequence[NewBranch], is_nested: bool) -> Any:
    """Add the new columns. awkward rejects a file that it wrote if a column lacks its description."""
    with TemporaryDirectory() as directory:
        path = Path(directory, "empty.parquet")
        ak.to_parquet(ak.Array({branch.name: branch.empty for branch in new_branches}), path)
        new_columns = json.loads(pq.read_schema(path).metadata[_AWKWARD_KEY])
    if not is_nested:
        return columns | new_columns
    records = columns[""]
    while records["record_is_tuple"] is None:  # a list
        (records,) = records["subfield_metadata"]
        new_columns = {name: node["subfield_metadata"][0] for name, node in new_columns.items()}
    records["subfield_metadata"] += [node | {"field_name": name} for name, node in new_columns.items()]
    return columns


def _allow_string_labels(schema: Any) -> Any:
    """Declare the last level of column labels as mixed, since pandas casts all labels of a level to its type."""
    levels = schema.get("column_indexes")
    if not levels or levels[-1]["pandas_type"] in ("unicode", "string", "bytes"):
        return schema
    label_type = _NUMERIC_LABEL_TYPES.get(levels[-1]["pandas_type"].rstrip("0123456789"))
    if label_type:  # existing labels remain numbers
        for column in schema["columns"]:
            if column["field_name"] in schema["index_columns"]:
                continue
            *outer_labels, label = ast.literal_eval(column["name"]) if len(levels) > 1 else [column["name"]]
            column["name"] = repr((*outer_labels, label_type(label))) if outer_labels else label_type(label)
    levels[-1] |= {"pandas_type": "mixed", "numpy_type": "object", "metadata": None}
    return schema
