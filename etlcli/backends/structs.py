"""Structs as plain columns: `user.id`, and for a list of structs, the list `events.item`."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from etlcli import dtypes


class Leaf(NamedTuple):
    path: tuple[str, ...]  # a stored column, and then the fields down to the values
    type: pa.DataType
    source: str  # the least to ask a Parquet reader for


def leaves(schema: pa.Schema) -> dict[str, Leaf]:
    """A struct stays whole if one of its fields would take another column's name."""
    found, stored = dict[str, Leaf](), set(schema.names)
    for field in schema:
        whole = Leaf((field.name,), dtypes.canonical(field.type), field.name)
        names = [".".join(leaf.path) for leaf in _inside(whole)]
        clashes = len(set(names)) < len(names) or any(x in found or (x in stored and x != field.name) for x in names)
        found |= {field.name: whole} if clashes else dict(zip(names, _inside(whole), strict=True))
    return found


def _inside(outer: Leaf) -> Iterator[Leaf]:
    struct = dtypes.element(outer.type)
    if not pa.types.is_struct(struct) or not struct.num_fields:
        yield outer
        return
    for field in struct:
        source = outer.source if pa.types.is_list(outer.type) else f"{outer.source}.{field.name}"
        dtype = dtypes.with_element(outer.type, dtypes.canonical(field.type))
        yield from _inside(Leaf((*outer.path, field.name), dtype, source))


def leaf_of(array: pa.Array, fields: Sequence[str]) -> pa.Array:
    """A missing struct has missing fields."""
    if not fields:
        return array
    if pa.types.is_struct(array.type):
        return leaf_of(array.flatten()[array.type.get_field_index(fields[0])], fields[1:])
    lists = array.cast(pa.list_(array.type.value_field))
    return with_elements(lists, leaf_of(lists.values, fields))


def with_elements(lists: pa.Array, elements: pa.Array) -> pa.Array:
    """The same lists, over other `values`."""
    return pa.Array.from_buffers(
        pa.list_(elements.type), len(lists), lists.buffers()[:2], offset=lists.offset, children=[elements]
    )


def in_one_piece(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def column_of(table: pa.Table, leaf: Leaf) -> pa.Array:
    return leaf_of(in_one_piece(table[leaf.path[0]]), leaf.path[1:])
