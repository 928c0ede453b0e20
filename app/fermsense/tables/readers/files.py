"""Finds the files that match a path pattern, and identifies their formats."""

import glob
import re
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from fermsense.core.errors import TableError
from fermsense.tables.parsing.names import match_wildcards
from fermsense.tables.writing import UNITS_SUFFIX

MAX_FILE_BYTES = 4 * 10**9
_EXCEL_LOCK_PREFIX = "~$"


class FileFormat(Enum):
    TEXT = auto()
    WORKBOOK = auto()
    PARQUET = auto()


_FORMATS_BY_SIGNATURE = {
    b"PAR1": FileFormat.PARQUET,
    b"PK\x03\x04": FileFormat.WORKBOOK,  # ZIP: .xlsx and .ods.
    b"\xd0\xcf\x11\xe0": FileFormat.WORKBOOK,  # OLE: .xls.
}


class MatchedFile(NamedTuple):
    relative_path: str
    batch: str | None
    """The text that `{batch}` matched."""


def find_files(pattern: str, directory: Path) -> list[MatchedFile]:
    """Return the files that match `pattern`, relative to `directory`, sorted. A literal path is returned as it is."""
    if (directory / pattern).exists() or not re.search(r"\*|\{batch\}", pattern):
        return [MatchedFile(pattern, None)]
    glob_pattern = re.sub(r"\*\{batch\}\*?|\{batch\}\*?", "*", glob.escape(pattern).replace("[*]", "*"))
    paths = glob.glob(glob_pattern, root_dir=directory, recursive=True)  # noqa: PTH207 - Path.glob rejects absolute patterns.
    files = []
    for path in sorted(paths):
        is_auxiliary = Path(path).name.startswith(_EXCEL_LOCK_PREFIX) or path.endswith(UNITS_SUFFIX)
        match = match_wildcards(pattern, path.replace("\\", "/"))
        if match and not is_auxiliary and (directory / path).is_file():
            files.append(MatchedFile(path, match.groupdict().get("batch")))
    if not files:
        raise TableError(f"No file matches the path pattern {directory / pattern}.")
    return files


def detect_file_format(path: Path, origin: str) -> FileFormat:
    """Return the format given by the file's first bytes. Raises `TableError` if it is missing or too large."""
    if not path.is_file():
        raise TableError(f"{origin}: {'this is not a file' if path.exists() else 'there is no such file'}.")
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise TableError(
            f"{origin} has {size / 1e9:.1f} GB, and the limit is {MAX_FILE_BYTES / 1e9:g} GB per file. Split it."
        )
    with path.open("rb") as file:
        return _FORMATS_BY_SIGNATURE.get(file.read(4), FileFormat.TEXT)
