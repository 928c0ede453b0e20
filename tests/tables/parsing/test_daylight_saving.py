"""In 2024, daylight saving time in Berlin started on 31 March and ended on 27 October."""

import pytest

from fermsense.core.errors import TableError
from tests.tables.helpers import assert_close, format_timestamps

BERLIN = "Europe/Berlin"


def build_night_log(day, times, header="Time,x"):
    return f"{header}\n" + "".join(f"2024-{day} {time},{row}\n" for row, time in enumerate(times.split()))


@pytest.mark.parametrize(
    ("text", "order"),
    [
        (build_night_log("10-27", "01:30 02:00 02:30 02:00 02:30 03:00"), [0, 1, 2, 3, 4, 5]),
        (build_night_log("10-27", "01:30 02:00 02:00 02:30 02:30 03:00"), [0, 1, 3, 2, 4, 5]),
        (build_night_log("10-27", "03:00 02:30 02:00 02:30 02:00 01:30"), [5, 4, 3, 2, 1, 0]),
        (build_night_log("03-31", "00:30 01:00 01:30 03:00 03:30 04:00"), [0, 1, 2, 3, 4, 5]),
    ],
)
def test_dst_transition_requires_timezone(import_file, text, order):
    with pytest.raises(TableError, match=r"export.csv, line \d, column Time: .* an hour.*--timezone"):
        import_file(text)
    table, _ = import_file(text, timezone=BERLIN)
    assert_close(table["time_h"], [0, 0.5, 1, 1.5, 2, 2.5])
    assert_close(table["x"], order)


def test_timestamps_without_transition_are_unchanged(import_file):
    assert_close(import_file(build_night_log("10-27", "01:30 02:00 02:30 03:00"))[0]["time_h"], [0, 0.5, 1, 1.5])


def test_repeated_hour_is_resolved_per_tag_in_long_format(import_file):
    rows = [f"{tag},2024-10-27 {time},{index}\n" for tag in "ab" for index, time in enumerate(["02:00", "02:30"] * 2)]
    table, _ = import_file("Tag,Time,Value\n" + "".join(rows), timezone=BERLIN)
    assert_close(table[["time_h", "a", "b"]], [[0, 0, 0], [0.5, 1, 1], [1, 2, 2], [1.5, 3, 3]])


def test_single_row_in_repeated_hour_requires_option(import_file):
    text = build_night_log("10-27", "00:30 02:30")
    with pytest.raises(TableError, match=r"line 3.*occurs twice.*--repeated-hour first"):
        import_file(text, timezone=BERLIN)
    assert_close(import_file(text, timezone=BERLIN, repeated_hour="first")[0]["time_h"], [0, 2])
    assert_close(import_file(text, timezone=BERLIN, repeated_hour="second")[0]["time_h"], [0, 3])


def test_nonexistent_local_time_is_rejected(import_file):
    with pytest.raises(TableError, match=r"line 3.*does not exist"):
        import_file(build_night_log("03-31", "01:30 02:30"), timezone=BERLIN)


def test_offsets_or_ages_resolve_the_transition(import_file):
    offsets = build_night_log("10-27", "02:00+02:00 02:30+02:00 02:00+01:00")
    assert format_timestamps(import_file(offsets)[0]) == ["2024-10-27 00:00", "2024-10-27 00:30", "2024-10-27 01:00"]
    log_with_ages = build_night_log("10-27", "01:30,0 02:00,30 02:30,60 02:00,90 02:30,120", "Time,Age [min],x")
    assert_close(import_file(log_with_ages)[0]["time_h"], [0, 0.5, 1, 1.5, 2])


def test_utc_and_local_files_are_joined_only_with_the_zone(import_files):
    files = {
        "log.csv": build_night_log("07-15", "06:00 06:30 07:00 07:30", "Time UTC,x"),
        "lab.csv": "Time,biomass\n2024-07-15 09:00,5\n",
    }
    with pytest.raises(TableError, match=r"log.csv is in UTC, and lab.csv .*--timezone"):
        import_files(files)
    table, _ = import_files(files, timezone=BERLIN)
    assert_close(table.dropna()[["time_h", "x", "biomass"]], [[1, 2, 5]])
