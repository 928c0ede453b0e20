"""Reads Parquet files, whose columns already have names and types."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy import pyarrow.parquet as pq

from fermsense.core.errors import TableError
from fermsense.tables.parsing.arrays import Cells
from fermsense.tables.parsing.columns import Column, RawTable
from fermsense.tables.parsing.units import split_unit
from fermsense.tables.report import TableReport

MAX_PARQUET_CELLS = 500_000_000


def read_parquet(path: Path, origin: str) -> RawTable:
    """Return the file's table, with the units in its pandas metadata or headings. `origin` names it in messages."""
    report = TableReport(origin, ["Parquet"])
    try:
        with pq.ParquetFile(path) as file:
            cell_count = file.metadata.num_rows * file.metadata.num_columns
            if cell_count > MAX_PARQUET_CELLS:
                raise TableError(f"{origin} has {cell_count:,} cells; the limit is {MAX_PARQUET_CELLS:,}. Split it.")
            table = file.read()
        columns = _build_columns(table, report)
    except (pa.ArrowException, OSError) as error:
        raise TableError(f"{origin} cannot be read as a Parquet table of numbers, times and text ({error}).") from None
    if not columns or not len(table):
        raise TableError(f"{origin} has no data rows.")
    return RawTable(columns, report)


def _build_columns(table: pa.Table, report: TableReport) -> list[Column]:
    metadata = table.schema.metadata or {}
    units = json.loads(metadata.get(b"PANDAS_ATTRS", b"{}")).get("units", {})
    line_numbers = np.arange(1, len(table) + 1)
    columns = []
    for position, (heading, cells) in enumerate(zip(table.column_names, table.columns, strict=True), 1):
        if heading.startswith("__index_level_") and not pa.types.is_timestamp(cells.type):
            continue
        name, unit = (heading, units[heading]) if heading in units else split_unit(heading)
        converted = _convert_type(cells.combine_chunks())
        columns.append(Column(converted, position, line_numbers, report, heading, name, unit, is_verbatim=True))
    return columns


def _convert_type(cells: Cells) -> Cells:
    """Return `cells` as numbers, timestamps or text. A duration becomes text such as `90 s`."""
    if pa.types.is_timestamp(cells.type) or pa.types.is_integer(cells.type):
        return cells
    if pa.types.is_floating(cells.type) or pa.types.is_boolean(cells.type) or pa.types.is_decimal(cells.type):
        return cells.cast(pa.float64())
    if pa.types.is_duration(cells.type):
        microseconds = cells.cast(pa.duration("us"), safe=False).cast(pa.int64())
        seconds = pc.divide(microseconds.cast(pa.float64(), safe=False), 1e6)
        return pc.binary_join_element_wise(seconds.cast(pa.string()), " s", "")
    return cells.cast(pa.string())
