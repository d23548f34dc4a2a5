"""Parquet, with structs as `outer.inner` and a named index as a column."""

from typing import IO, Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from offline_prompts.tables.files.frames import flattened, numbered, stacked, texts
from offline_prompts.tables.files.sources import check_size
from offline_prompts.tables.paths import NESTED

_CELLS_AT_ONCE = 2**21
_BYTES_PER_CELL = 4  # At the least, however well a file packs it.
_UNNAMED_INDEX = "__index_level_"


def read_parquet(file: IO[bytes]) -> pd.DataFrame:
    metadata = pq.read_metadata(file)
    schema = metadata.schema.to_arrow_schema()
    groups = [metadata.row_group(at) for at in range(metadata.num_row_groups)]
    cells = sum(group.column(at).num_values for group in groups for at in range(group.num_columns))
    size = max(sum(group.total_byte_size for group in groups), cells * _BYTES_PER_CELL)
    check_size(size, metadata.num_rows, metadata.num_columns)
    if len(set(schema.names)) < len(schema.names):
        raise ValueError("it has two columns of one name")

    # As dictionaries, a long text that fills a column is held once.
    strings = [column.path for column in metadata.schema if column.logical_type.type == "STRING"]
    parquet = pq.ParquetFile(file, metadata=metadata, read_dictionary=strings, page_checksum_verification=True)
    batches = parquet.iter_batches(max(1, _CELLS_AT_ONCE // max(1, metadata.num_columns)))
    table = stacked([_frame(pa.Table.from_batches([batch])) for batch in batches])
    for index in (schema.pandas_metadata or {}).get("index_columns", []):
        if isinstance(index, dict) and index["name"] and index["name"] not in table:  # A range is not stored.
            table[index["name"]] = range(index["start"], index["stop"], index["step"])
    return numbered(table.drop(columns=[name for name in table if name.startswith(_UNNAMED_INDEX)]))


def _frame(table: pa.Table) -> pd.DataFrame:
    nested = [field.name for field in table.schema if pa.types.is_struct(field.type) or pa.types.is_map(field.type)]
    while any(pa.types.is_struct(field.type) for field in table.schema):
        table = table.flatten()
    columns: dict[str, Any] = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        values = column.combine_chunks()
        if pa.types.is_nested(values.type):
            found = values.to_pylist()
            found = [pairs and dict(pairs) for pairs in found] if pa.types.is_map(values.type) else found
            columns |= flattened({name: found}, len(values)).items()
        else:
            columns[name] = _column(values)
    frame = pd.DataFrame(columns, copy=False)
    frame.attrs = {NESTED: nested}
    return frame


def _column(values: pa.Array) -> pd.Series:
    if pa.types.is_dictionary(values.type):
        if pa.types.is_string(values.type.value_type) or pa.types.is_large_string(values.type.value_type):
            return texts(values)
        values = values.dictionary_decode()
    if pa.types.is_integer(values.type) and values.null_count:
        whole = pd.UInt64Dtype() if pa.types.is_uint64(values.type) else pd.Int64Dtype()
        return values.to_pandas(types_mapper=lambda kind: whole)
    return values.to_pandas()
