"""Bring Arrow columns into types that every kernel handles, and into one type where files differ."""

import json
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
_BINARY_TYPES = (pa.binary(), pa.large_binary())


def plain_type(kind: pa.DataType) -> pa.DataType:
    """Return the type without views and dictionaries, at any depth. Arrow's `take` and `filter` refuse views."""
    if kind == pa.string_view():
        return pa.large_string()
    if kind == pa.binary_view():
        return pa.large_binary()
    if isinstance(kind, pa.DictionaryType):
        return plain_type(kind.value_type)
    if isinstance(kind, pa.BaseExtensionType):
        storage = plain_type(kind.storage_type)
        return kind if storage == kind.storage_type else storage
    if isinstance(kind, pa.MapType):
        key = plain_type(kind.key_type)
        item = plain_type(kind.item_type)
        return kind if (key, item) == (kind.key_type, kind.item_type) else pa.map_(key, item)
    if isinstance(kind, LIST_TYPES):
        item = plain_type(kind.value_type)
        is_view = isinstance(kind, pa.ListViewType | pa.LargeListViewType)
        return pa.large_list(item) if is_view or item != kind.value_type else kind
    if isinstance(kind, pa.StructType):
        return pa.struct([field.with_type(plain_type(field.type)) for field in kind])
    return kind


def as_plain(values: pa.Array) -> pa.Array:
    """Return the same values in their `plain_type`."""
    target = plain_type(values.type)
    if target == values.type:
        return values
    if isinstance(values, pa.DictionaryArray):
        return as_plain(values.dictionary).take(values.indices)
    if isinstance(values, pa.ExtensionArray):
        return as_plain(values.storage)
    if isinstance(target, pa.LargeListType):
        # Arrow's own cast from a list view gives an invalid array.
        return pa.LargeListArray.from_arrays(list_offsets(values), as_plain(values.flatten()), mask=values.is_null())
    if isinstance(target, pa.StructType):
        children = [as_plain(values.field(number)) for number in range(target.num_fields)]
        return pa.StructArray.from_arrays(children, fields=list(target), mask=values.is_null())
    return values.cast(target)


def list_offsets(lists: pa.Array) -> np.ndarray:
    """Return where each list starts in `lists.flatten()`, and where the last one ends."""
    offsets = np.zeros(len(lists) + 1, np.int64)
    np.cumsum(pc.list_value_length(lists).fill_null(0).to_numpy(), out=offsets[1:])
    return offsets


def common_type(kinds: Iterable[pa.DataType]) -> pa.DataType:
    """Return a type that holds the values of all these. It is text where nothing narrower does."""
    distinct = [kind for kind in dict.fromkeys(kinds) if kind != pa.null()]
    if not distinct:
        return pa.null()
    try:
        schemas = [pa.schema([("column", kind)]) for kind in distinct]
        return pa.unify_schemas(schemas, promote_options="permissive")[0].type
    except (pa.ArrowTypeError, pa.ArrowInvalid):
        if all(isinstance(kind, LIST_TYPES) for kind in distinct):
            return pa.large_list(common_type(kind.value_type for kind in distinct))
        return pa.large_binary() if any(kind in _BINARY_TYPES for kind in distinct) else pa.large_string()


def as_type(values: pa.Array, target: pa.DataType) -> pa.Array:
    """Convert values to a type that `common_type` chose. As text, a list or a struct is written in JSON."""
    if values.type == target:
        return values
    if values.null_count == len(values):
        return pa.nulls(len(values), target)
    if pa.types.is_nested(values.type) and not pa.types.is_nested(target):
        rows = values.to_pylist()
        written = [None if row is None else json.dumps(row, ensure_ascii=False, default=str) for row in rows]
        return pa.array(written, target)
    if target in _BINARY_TYPES and values.type not in _BINARY_TYPES:
        values = values.cast(pa.large_string())
    return values.cast(target)
