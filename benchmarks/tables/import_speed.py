"""Times `read_table`, which detects the format, against `pandas.read_csv` with the exact format and date options.

    python benchmarks/tables/import_speed.py [--readings 5000000] [--only NAME] [--repeats 3]

Each read runs in a fresh process. Times are CPU seconds after the libraries have loaded, the best of the repeats;
memory is that process's peak.
"""

import argparse
import logging
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pandas as pd

from fermsense.tables.importing import read_table

TAG_COUNT = 20
ISO, GERMAN, AMERICAN = "%Y-%m-%d %H:%M:%S", "%d.%m.%Y %H:%M:%S", "%m/%d/%Y %I:%M:%S %p"


class ExportFormat(NamedTuple):
    layout: str
    separator: str
    decimal: str
    date_format: str | None
    encoding: str


CASES = {
    "tidy": ExportFormat("tidy", ",", ".", None, "utf-8"),
    "wide, ISO dates": ExportFormat("wide", ",", ".", ISO, "utf-8"),
    "wide, German": ExportFormat("wide", ";", ",", GERMAN, "cp1252"),
    "long, ISO dates": ExportFormat("long", ",", ".", ISO, "utf-8"),
    "long, German": ExportFormat("long", ";", ",", GERMAN, "cp1252"),
    "long, American, each tag on its own clock": ExportFormat("staggered", ",", ".", AMERICAN, "utf-8"),
}


def write_export(path, case, reading_count):
    """Write `reading_count` simulated readings to `path` in the format `CASES[case]`."""
    layout, separator, decimal, date_format, encoding = CASES[case]
    rng, row_count = np.random.default_rng(0), reading_count // TAG_COUNT
    values = rng.normal(50, 10, (row_count, TAG_COUNT)).round(4)
    values[rng.random(values.shape) < 0.001] = np.nan
    tags = [f"TI{number:03} [°C]" for number in range(TAG_COUNT)]
    seconds = np.arange(row_count) * 30
    if layout in ("tidy", "wide"):
        table = pd.DataFrame(values, columns=tags)
    else:
        tag_codes = np.tile(np.arange(TAG_COUNT), row_count)
        table = pd.DataFrame({"Tag": pd.Categorical.from_codes(tag_codes, tags), "Value": values.ravel()})
        offsets_s = tag_codes if layout == "staggered" else 0
        seconds = np.repeat(seconds, TAG_COUNT) + offsets_s
    if layout == "tidy":
        table.insert(0, "time_h", np.arange(row_count) % 1000 / 4)
        table.insert(0, "batch", [f"B{row // 1000}" for row in range(row_count)])
    else:
        codes, timestamps = pd.factorize(np.datetime64("2024-04-15") + seconds.astype("m8[s]"))
        table.insert(0, "Time", pd.Categorical.from_codes(codes, pd.DatetimeIndex(timestamps).strftime(date_format)))
    table.to_csv(path, index=False, sep=separator, decimal=decimal, encoding=encoding, na_rep="Bad Data")


def measure_read(path, case, reader):
    """Return the CPU seconds that `reader` takes to read `path`, and the peak memory of the process in GB."""
    _, separator, decimal, date_format, encoding = CASES[case]
    logging.disable()
    start = time.process_time()
    if reader == "pandas":
        date_options = {"parse_dates": ["Time"], "date_format": date_format} if date_format else {}
        table = pd.read_csv(
            path, sep=separator, decimal=decimal, encoding=encoding, na_values=["Bad Data"], **date_options
        )
        assert not date_format or table["Time"].dtype.kind == "M"
    else:
        table = read_table(path)
    seconds = time.process_time() - start
    assert sum(dtype.kind == "f" for dtype in table.dtypes) in (1, TAG_COUNT, TAG_COUNT + 1)
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def run_in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--readings", type=int, default=5_000_000)
    parser.add_argument("--only", default="", help="only the files whose name contains this text")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print("| File | MB | pandas, s | fermsense, s | Ratio | Peak, GB |\n|---|--:|--:|--:|--:|--:|")
    for case in (case for case in CASES if options.only in case):
        with TemporaryDirectory() as directory:
            path = Path(directory, "export.csv")
            run_in_new_process(write_export, path, case, options.readings)
            (pandas_seconds, _), (fermsense_seconds, peak_gb) = (
                min(run_in_new_process(measure_read, path, case, reader) for _ in range(options.repeats))
                for reader in ("pandas", "fermsense")
            )
            size_mb = path.stat().st_size / 1e6
        timings = f"{pandas_seconds:.2f} | {fermsense_seconds:.2f} | {fermsense_seconds / pandas_seconds:.2f}"
        print(f"| {case} | {size_mb:.0f} | {timings} | {peak_gb:.2f} |", flush=True)


if __name__ == "__main__":
    main()
