"""Splits blocks of CSV text into columns with Arrow, allowing rows of different lengths."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fermsense.core.errors import TableError
from fermsense.tables.parsing.arrays import DICTIONARY_STRING, Cells, Indices, decode_dictionary
from fermsense.tables.parsing.cell_types import is_value

MAX_COLUMNS = 20_000


class IncrementalCsvParser:
    """Accumulates text columns, as many as the longest row has fields. `origin` names the file in messages."""

    def __init__(self, origin: str, separator: str) -> None:
        self.origin = origin
        self.separator = separator
        self._tables: list[pa.Table] = []
        self._row_count = 0
        self._column_count = 0
        self._byte_count = 0
        self._dictionary_columns: set[str] = set()
        self._line_break_rows: list[int] = []  # The row index of each line break inside a quoted cell.

    def parse_block(self, block: bytes) -> None:
        """Append the complete rows in the UTF-8 text `block`."""
        if not self._column_count:
            first_lines = block.split(b"\n", 200)[:200]
            self._column_count = max(line.count(self.separator.encode()) for line in first_lines) + 1
        line_count = int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n"))) + (not block.endswith(b"\n"))
        while True:
            self._check_column_count(line_count, len(block))
            table, required_column_count = self._read_table(block)
            if required_column_count == self._column_count:
                break
            self._column_count = required_column_count
        if line_count != len(table):
            self._record_line_breaks(table)
        if not self._tables and len(table) > 10_000:
            table = self._encode_repetitive_columns(table)
        self._tables.append(table)
        self._row_count += len(table)
        self._byte_count += len(block)

    def get_columns(self) -> list[Cells]:
        """Return the columns, each of shape (row_count,), with null for the fields that a short row lacks."""
        return list(pa.concat_tables(self._tables, promote_options="default").columns)

    def get_line_numbers(self) -> Indices:
        """Return the 1-based line number at which each row starts."""
        line_numbers = np.arange(1, self._row_count + 1, dtype=np.int32)
        if not self._line_break_rows:
            return line_numbers
        return line_numbers + np.searchsorted(self._line_break_rows, line_numbers - 1)

    def _check_column_count(self, line_count: int, byte_count: int) -> None:
        """Bound the memory use: every row is padded to the length of the longest."""
        cell_count = self._column_count * (self._row_count + line_count)
        max_cell_count = 20 * (self._byte_count + byte_count) + 10**7
        if self._column_count > MAX_COLUMNS or cell_count > max_cell_count:
            raise TableError(
                f"{self.origin} has a line of {self._column_count:,} fields: far more than its other lines, "
                f"or over {MAX_COLUMNS:,}."
            )

    def _read_table(self, block: bytes) -> tuple[pa.Table, int]:
        """Return the rows that fit the current column count, and the column count that all rows need."""
        field_counts = [self._column_count]

        def skip_long_row(row: pyarrow.csv.InvalidRow) -> str:
            field_counts.append(row.actual_columns)
            return "skip"

        names = [str(index) for index in range(self._column_count)]
        types = {name: DICTIONARY_STRING if name in self._dictionary_columns else pa.string() for name in names}
        table = pyarrow.csv.read_csv(
            pa.BufferReader(block),
            pyarrow.csv.ReadOptions(column_names=names, block_size=min(len(block) + 1, 2**31 - 1), use_threads=False),
            pyarrow.csv.ParseOptions(
                delimiter=self.separator,
                newlines_in_values=b'"' in block,
                ignore_empty_lines=False,
                pad_short_rows=True,
                invalid_row_handler=skip_long_row,
            ),
            pyarrow.csv.ConvertOptions(column_types=types, check_utf8=False),
        )
        return table, max(field_counts)

    def _encode_repetitive_columns(self, table: pa.Table) -> pa.Table:
        """Dictionary-encode the columns with few unique cells, in `table` and in all later blocks."""
        columns = {name: table[name] for name in table.column_names}
        self._dictionary_columns = {name for name, cells in columns.items() if len(pc.unique(cells[:10_000])) < 2500}
        return pa.table(columns | {name: columns[name].dictionary_encode() for name in self._dictionary_columns})

    def _record_line_breaks(self, table: pa.Table) -> None:
        """Record the line breaks inside cells. Raises `TableError` if such a cell appears to contain data rows."""
        break_counts = [pc.count_substring(decode_dictionary(cells), "\n").fill_null(0) for cells in table.columns]
        min_field_count = max(2, self._column_count - 1)
        for row, column_index in np.argwhere(np.array(break_counts).T).tolist():
            inner_rows = [line.split(self.separator) for line in table[column_index][row].as_py().split("\n")[1:]]
            if any(len(fields) >= min_field_count and any(map(is_value, fields)) for fields in inner_rows):
                line_number = self._row_count + row + len(self._line_break_rows) + 1
                raise TableError(f"{self.origin}, line {line_number}: an unclosed quote encloses the following rows.")
            self._line_break_rows += [self._row_count + row] * len(inner_rows)
