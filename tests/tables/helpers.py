"""Helpers that write small input files and compare columns."""

from datetime import datetime, timedelta

import numpy as np
import openpyxl

NAN = float("nan")


def write_file(directory, name, content, encoding="utf-8"):
    """Write text, or a workbook from {sheet name: rows}, and return its path."""
    path = directory / name
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, dict):
        workbook = openpyxl.Workbook()
        workbook.remove(workbook.active)
        for title, rows in content.items():
            sheet = workbook.create_sheet(title)
            for row in rows:
                sheet.append(row)
        workbook.save(path)
    else:
        path.write_bytes(content.encode(encoding))
    return path


def build_log(header, start, minutes, format_row, time_format="%Y-%m-%d %H:%M:%S"):
    """Return CSV text with a row at each of `minutes` after `start`: the timestamp and `format_row(minute)`."""
    times = ((datetime.fromisoformat(start) + timedelta(minutes=minute), minute) for minute in minutes)
    return "".join([f"{header}\n", *(f"{time:{time_format}},{format_row(minute)}\n" for time, minute in times)])


def assert_close(column, expected):
    np.testing.assert_allclose(np.asarray(column, float), expected, rtol=1e-9, atol=1e-9)


def format_timestamps(table):
    return [f"{time:%Y-%m-%d %H:%M}" for time in table["timestamp"]]
