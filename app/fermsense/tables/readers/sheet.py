"""The grid of text cells that the text and workbook readers return."""

from dataclasses import dataclass

from fermsense.tables.parsing.arrays import Cells, Indices


@dataclass
class Sheet:
    """All cells of a text file or worksheet, including titles, headers and footers."""

    origin: str
    """The sheet's location, as messages name it."""
    columns: list[Cells]
    """Text, each of shape (row_count,). Null marks a field that a short row lacks."""
    line_numbers: Indices
    format_description: str
    name: str = ""
    separator: str | None = None
    lacks_final_newline: bool = False

    def get_row(self, index: int) -> list[str]:
        """Return the stripped cells of a row, with "" for null."""
        return [(column[index].as_py() or "").strip() for column in self.columns]

    def count_fields(self, index: int) -> int:
        """Return the number of fields in a row, including empty ones."""
        return sum(column[index].is_valid for column in self.columns)
