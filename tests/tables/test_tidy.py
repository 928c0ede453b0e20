"""Tables that are already tidy, and saving them."""

import numpy as np
import pandas as pd
import pytest

from fermsense.core.errors import TableError
from fermsense.tables import read_table, write_table
from tests.tables.helpers import NAN, assert_close, write_file

TIDY_CSV = (
    "batch,time_h,ph,strain,biomass\n007,2,7.1,168,\n007,0,6.9,168,0.5\n007,0,6.8,168,\nNA,1,7,K12,2\nNA,2,,K12,\n"
)


@pytest.fixture
def table():
    table = pd.DataFrame(
        {
            "batch": ["007", "007", "=1+1", "-5"],
            "time_h": [2.0, 1 / 3, 0.0, 0.0],
            "timestamp": pd.to_datetime(["2024-03-05 10:00", "2024-03-05 08:20", None, "2024-04-01 00:00"]),
            "DO (probe), %": [-1.234, NAN, 1e-7, 0.1 + 0.2],
            "@note": ['say "hi", twice', None, "'+two\nlines", "Müller; 此"],
            "biomass": [NAN, NAN, 1234.0, NAN],
        }
    )
    table.attrs["units"] = {"biomass": "g/L", "DO (probe), %": "%"}
    return table


@pytest.mark.parametrize("name", ["table.csv", "table.parquet"])
@pytest.mark.parametrize("zone", [None, "UTC"])
def test_saved_table_round_trips(tmp_path, table, name, zone):
    table["timestamp"] = table["timestamp"].dt.tz_localize(zone)
    write_table(table, tmp_path / name)
    restored = read_table(tmp_path / name)
    pd.testing.assert_frame_equal(restored, table, check_exact=True)
    assert restored.attrs == table.attrs


def test_saved_csv_is_readable_by_pandas(tmp_path, table):
    write_table(table.rename(columns={"@note": "note"}), tmp_path / "table.csv")
    pandas_table = pd.read_csv(tmp_path / "table.csv")
    assert list(pandas_table) == ["batch", "time_h", "timestamp", "DO (probe), %", "note", "biomass"]
    assert pandas_table["timestamp"][0] == "2024-03-05T10:00:00"
    assert pandas_table["batch"].tolist() == ["007", "007", "'=1+1", "'-5"]
    assert_close(pandas_table["DO (probe), %"], table["DO (probe), %"])


def test_stale_units_file_is_deleted(tmp_path, table):
    write_table(table, tmp_path / "table.csv")
    table.attrs.clear()
    write_table(table, tmp_path / "table.csv")
    assert [path.name for path in tmp_path.iterdir()] == ["table.csv"]


@pytest.mark.parametrize(
    "text",
    [
        TIDY_CSV,
        TIDY_CSV.replace("\n", "\r"),
        TIDY_CSV.replace(",", ";").replace(".", ","),
        TIDY_CSV.replace(",", ", "),
        TIDY_CSV.replace("\n", ",\n") + ",,,,,\n",
        TIDY_CSV.replace("batch,time_h", "\ufeffBATCH ,Time H"),
        f"sep=,\nPlant report\nExported:,2024-03-05\n\n{TIDY_CSV}Total,5,27.8,,2.5\n",
        "".join(f"{row - 1 if row else ''},{line}\n" for row, line in enumerate(TIDY_CSV.splitlines())),
    ],
)
def test_tidy_file_keeps_its_rows(tmp_path, text):
    table = read_table(write_file(tmp_path, "table.csv", text))
    assert list(table) == ["batch", "time_h", "ph", "strain", "biomass"]
    assert table["batch"].tolist() == ["007"] * 3 + ["NA"] * 2
    assert table["strain"].tolist() == ["168"] * 3 + ["K12"] * 2
    assert_close(
        table[["time_h", "ph", "biomass"]], [[2, 7.1, NAN], [0, 6.9, 0.5], [0, 6.8, NAN], [1, 7, 2], [2, NAN, NAN]]
    )


def test_independent_samples_need_no_time(tmp_path):
    table = read_table(write_file(tmp_path, "samples.csv", "T,pH,DO [%]\n30,7,40\n31,,41\n"))
    assert list(table) == ["T", "pH", "DO"]
    assert table.attrs["units"] == {"DO": "%"}


def test_dropped_cells_are_logged(tmp_path, caplog):
    read_table(write_file(tmp_path, "table.csv", "time_h,ph\n0,7\n1,7.1\n2,7..2\n"))
    assert 'dropped 1: cells "7..2" (first on line 4)' in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_common_encodings_are_detected(import_file, encoding):
    table, _ = import_file("Zeit [h]\tRührer [1/min]\tT [°C]\n0\t700\t30,5\n", encoding)
    assert table.attrs["units"] == {"Rührer": "1/min", "T": "°C"}


@pytest.mark.parametrize("character", ["−", "µ", "°", "℃", "é", "温", "Ж"])
def test_single_non_ascii_character_is_detected_as_utf_8(import_file, character):
    assert import_file(f"Time [h],x,Note\n0,1,a\n1,2,{character}0.5\n2,3,b\n")[0]["Note"][1] == f"{character}0.5"


def test_gbk_is_detected_and_encoding_option_is_applied(import_file):
    assert "温度" in import_file("time_h,温度\n0,30\n", "gbk")[0]
    assert "Температура" in import_file("time_h,Температура\n0,30\n", "cp1251", encoding="cp1251")[0]


def test_file_is_read_across_block_boundaries(import_file):
    """Line numbers, a late non-ASCII character, multi-line cells and a longer row are handled across chunks."""
    rows = [f'{row};{row},5;"a\nb"\n' for row in range(90_000)]
    table, report = import_file("time_h;x;note\n" + "".join(rows) + "90000;Bad;Schäumen;;\n", "cp1252")
    assert_close(table["x"], [*(np.arange(90_000) + 0.5), NAN])
    assert set(table["note"]) == {"a\nb", "Schäumen"}
    assert "first on line 180002" in str(report)


@pytest.mark.parametrize("time_format", ["%Y-%m-%d %H:%M:%S", "%d/%m/%Y %H:%M:%S"])
def test_large_log_with_dictionary_encoded_columns_is_read(import_file, time_format):
    times = pd.date_range("2024-05-13", periods=8000, freq="min")
    rows = [
        f"{time};tag{tag};{row % 7},5;{'Bad' if row == 7000 else 'Good'}\n"
        for row, time in enumerate(times.strftime(time_format))
        for tag in range(5)
    ]
    table, _ = import_file("Exported 01/02/2024\nTime;Tag;Value;Status\n" + "".join(rows) + "End\n")
    assert list(table["timestamp"]) == list(times)
    assert_close(table["tag4"], [NAN if row == 7000 else row % 7 + 0.5 for row in range(8000)])


def test_long_parquet_table_with_typed_columns_is_read(tmp_path):
    times = pd.to_datetime(["2024-03-14 08:00Z", "2024-03-14 09:00Z"]).repeat(2)
    long_table = pd.DataFrame(
        {"tag": pd.Categorical(list("abab")), "value": [1, 2, 3, 4], "quality": [192, 192, 0, 192]}, times
    )
    long_table.to_parquet(tmp_path / "long.parquet")
    assert_close(read_table(tmp_path / "long.parquet")[["time_h", "a", "b"]], [[0, 1, 2], [1, NAN, 4]])


def test_read_table_error_without_an_option_has_no_hint(tmp_path):
    with pytest.raises(TableError, match=r"is empty\.$"):
        read_table(write_file(tmp_path, "table (in a recipe).csv", ""))


def test_read_table_error_refers_to_the_import_command(tmp_path):
    with pytest.raises(TableError, match=r"--time-unit.*fermsense import"):
        read_table(write_file(tmp_path, "table.csv", "time,x\n0,1\n"))
