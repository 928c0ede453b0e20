"""Reads Excel and OpenDocument workbooks."""

import zipfile
from collections.abc import Iterator
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
lazy import python_calamine

from fermsense.core.errors import TableError
from fermsense.tables.readers.sheet import Sheet

MAX_WORKBOOK_BYTES = 10**9  # Uncompressed. Lower than the file limit, because each cell becomes a Python object.


def read_workbook(path: Path, origin: str) -> Iterator[Sheet]:
    """Yield each visible, non-empty worksheet. `origin` names the file in messages."""
    try:
        _check_uncompressed_size(path, origin)
        with path.open("rb") as file:
            workbook = python_calamine.CalamineWorkbook.from_filelike(file)
        for metadata in workbook.sheets_metadata:
            is_visible = metadata.visible == python_calamine.SheetVisibleEnum.Visible
            if not is_visible or metadata.typ != python_calamine.SheetTypeEnum.WorkSheet:
                continue
            worksheet = workbook.get_sheet_by_name(metadata.name, load_merged_cells=False)
            if rows := worksheet.to_python(skip_empty_area=False, preserve_errors=True):
                columns = [pa.array(map(_format_cell, cells), pa.string()) for cells in zip(*rows, strict=True)]
                line_numbers = np.arange(1, len(rows) + 1)
                yield Sheet(f"{origin}, sheet {metadata.name}", columns, line_numbers, "workbook", metadata.name)
    except (python_calamine.CalamineError, zipfile.BadZipFile) as error:
        raise TableError(f"{origin} cannot be opened as a workbook ({error}). Save its table as CSV.") from None


def _check_uncompressed_size(path: Path, origin: str) -> None:
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
    if size > MAX_WORKBOOK_BYTES:
        raise TableError(
            f"{origin} has {size / 1e9:.2g} GB uncompressed, and the limit is {MAX_WORKBOOK_BYTES / 1e9:g} GB. "
            "Save it as CSV."
        )


def _format_cell(cell: object) -> str:
    """Return a typed cell as text that parses unambiguously."""
    match cell:
        case float():
            text = repr(cell).removesuffix(".0")
            # A fourth decimal keeps the point in 1.234 from being read as a thousands separator.
            has_three_decimals = text[-4:-3] == "." and "e" not in text
            return f"{text}0" if has_three_decimals else text
        case datetime() if cell.year > 1900:
            return cell.isoformat(" ")
        case datetime():  # A duration over 24 h in a cell that is formatted as a date.
            return _format_cell(cell - datetime(1899, 12, 31))
        case timedelta():
            sign = "-" if cell.days < 0 else ""
            minutes, seconds = divmod(round(abs(cell.total_seconds()), 3), 60)
            return f"{sign}{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:06.3f}"
        case python_calamine.CellError():
            return cell.value
    return str(cell).strip()
