"""Joining files, and splitting their rows into batches."""

from datetime import datetime

import pytest

from fermsense.core.errors import RecipeError, TableError
from tests.tables.helpers import NAN, assert_close, build_log

MARCH, APRIL = "2024-03-14 08:00", "2024-04-16 08:00"


def build_online_log(start, minutes=range(0, 181, 10)):
    return build_log("Time,pH", start, minutes, lambda minute: minute)


def build_lab_sheet(start, minutes=(65, 180)):
    return build_log("Sampled,biomass [g/L]", start, minutes, lambda minute: minute / 10)


def get_lab_rows(table):
    return table.dropna(subset="biomass")[["batch", "pH", "biomass"]].to_numpy().tolist()


EXPECTED_LAB_ROWS = [["A1", 60, 6.5], ["A1", 180, 18], ["B2", 60, 6.5], ["B2", 180, 18]]


@pytest.mark.parametrize("name", ["runs/{batch}/{kind}.csv", "run_{batch}_{kind}.csv", "{batch}/{batch} {kind}.csv"])
@pytest.mark.parametrize("use_patterns", [True, False])
def test_batches_by_directory_or_file_name(import_files, name, use_patterns):
    runs = {"A1": MARCH, "B2": APRIL}
    builders = {"online": build_online_log, "lab": build_lab_sheet}
    files = {name.format(batch=run, kind=kind): build(runs[run]) for run in runs for kind, build in builders.items()}
    data = {"files": [{"path": name.replace("{kind}", kind)} for kind in ("online", "lab")]} if use_patterns else {}
    table, report = import_files(files, **data)
    assert get_lab_rows(table) == EXPECTED_LAB_ROWS
    assert table.attrs["units"] == {"biomass": "g/L"}
    assert str(report).count("lab results: 2 matched, 0 unmatched") == 2


@pytest.mark.parametrize("sheet", [None, "{batch}_hplc"])
def test_batches_by_sheet_with_results_in_hours(import_files, sheet):
    rows = [["Time (min)", "biomass"], [65, 6.5], [180, 18]]
    files = {
        "A1.csv": build_online_log(MARCH),
        "B2.csv": build_online_log(APRIL),
        "lab.xlsx": {"A1_hplc": rows, "B2_hplc": rows},
    }
    files["starts.csv"] = f"Run,Inoculated,End\nA1,{MARCH},\nB2,{APRIL},\n"
    sources = [{"path": "A1.csv"}, {"path": "B2.csv"}, {"path": "lab.xlsx", "sheet": sheet}]
    assert get_lab_rows(import_files(files, files=sources, starts={"path": "starts.csv"})[0]) == EXPECTED_LAB_ROWS


def test_batches_from_sample_names(import_files):
    samples = "".join(
        f"{run}_S{index},{minute},{minute / 10}\n" for run in ("A1", "B2") for index, minute in enumerate((65, 180))
    )
    files = {
        f"log_{run}.csv": "Time [min],pH\n" + "".join(f"{minute},{minute}\n" for minute in range(0, 181, 10))
        for run in ("A1", "B2")
    }
    files["lab.csv"] = f"Sample,Time [min],biomass\n{samples}Blank,0,0\n"
    sources = [{"path": "log_{batch}.csv"}, {"path": "lab.csv", "batch": "Sample", "batch_pattern": "{batch}_S*"}]
    table, report = import_files(files, files=sources)
    assert get_lab_rows(table) == EXPECTED_LAB_ROWS
    assert "dropped 1: rows with no batch (first on line 6)" in str(report)


def test_lab_results_are_assigned_to_batches_by_timestamp(import_files):
    lab_sheet = build_lab_sheet(MARCH) + build_lab_sheet(APRIL, (65, 180, 9000)).partition("\n")[2]
    table, report = import_files(
        {"A1.csv": build_online_log(MARCH), "B2.csv": build_online_log(APRIL), "lab.csv": lab_sheet}
    )
    assert get_lab_rows(table) == EXPECTED_LAB_ROWS
    assert "dropped 1: rows outside the time range of every batch" in str(report)


def test_lab_results_in_overlapping_batches_are_rejected(import_files):
    with pytest.raises(TableError, match=r"lab.csv: several batches ran"):
        import_files(
            {"A1.csv": build_online_log(MARCH), "B2.csv": build_online_log(MARCH), "lab.csv": build_lab_sheet(MARCH)}
        )


def test_start_sheet_splits_a_log_and_adds_constants(import_files):
    day = datetime(2024, 3, 14)
    sheet = [["Batch", "Start", "Harvest", "Strain", "V0 [L]"]]
    sheet += [["007", day.replace(hour=8, minute=35), day.replace(hour=9, minute=35), "K12", 5]]
    sheet += [[8, day.replace(hour=10), None, "BL21", 7.5]]
    starts = {"path": "runs.xlsx", "end": "Harvest", "constants": ["Strain", "V0"]}
    files = {"log.csv": build_online_log(MARCH), "runs.xlsx": {"Runs": sheet}}
    table, _ = import_files(files, files=[{"path": "log.csv"}], starts=starts, step="30 min")
    assert table[["batch", "time_h", "pH", "Strain", "V0"]].to_numpy().tolist() == [
        *(["007", time, ph, "K12", 5] for time, ph in ((0, 30), (0.5, 60), (1, 90))),
        *(["8", time, ph, "BL21", 7.5] for time, ph in ((0, 120), (0.5, 150), (1, 180))),
    ]
    assert table.attrs["units"] == {"V0": "L"}


def test_batch_without_start_is_named_in_the_error(import_files):
    files = {
        "A1/log.csv": build_online_log(MARCH),
        "B2/log.csv": build_online_log(APRIL),
        "starts.csv": f"batch,start\nA1,{MARCH}\n",
    }
    with pytest.raises(TableError, match=r"starts.csv has no start for batch B2"):
        import_files(files, files=[{"path": "{batch}/log.csv"}], starts={"path": "starts.csv"})


@pytest.mark.parametrize("condition", [{"column": "Phase", "equals": "growth"}, {"column": "pH", "above": 55}])
def test_time_zero_from_a_condition(import_files, condition):
    running_log = build_log(
        "Time,pH,Phase",
        MARCH,
        range(0, 181, 30),
        lambda minute: f"{minute},{'Growth' if minute >= 60 else 'Sterilise'}",
    )
    idle_log = build_log("Time,pH,Phase", APRIL, range(0, 50, 10), lambda minute: f"{minute},Sterilise")
    files = {"A1/log.csv": running_log, "B2/log.csv": idle_log, "A1/lab.csv": build_lab_sheet(MARCH, (10, 150))}
    sources = [{"path": "{batch}/log.csv"}, {"path": "{batch}/lab.csv"}]
    table, report = import_files(files, files=sources, start_when=condition, step="30 min")
    assert_close(table[["time_h", "pH"]], [[0, 60], [0.5, 90], [1, 120], [1.5, 150], [2, 180]])
    assert "1 matched, 1 unmatched; 1 before the start" in str(report)
    assert "never meets the condition" in str(report.batches[1])


def test_forward_fill_stops_at_the_hold_limit_or_a_fault(import_file):
    rows = [
        (0, "do", 50),
        (0, "sp", 30),
        (0, "ph", 7),
        (15, "ph", "Bad"),
        (35, "ph", 6),
        (45, "do", 40),
        (60, "do", 30),
    ]
    text = "Time [min],Tag,Value\n" + "".join("{},{},{}\n".format(*row) for row in rows)
    table, _ = import_file(text, step="10 min", hold="20 min", holds={"sp": "1 d"})
    assert_close(table["do"], [50, 50, 50, NAN, NAN, 40, 30])
    assert_close(table["sp"], [30] * 7)
    assert_close(table["ph"], [7, 7, NAN, NAN, 6, 6, NAN])


def test_results_keep_their_time_and_replicates_are_averaged(import_files):
    table, report = import_files(
        {
            "log.csv": build_online_log(MARCH),
            "lab.csv": "Time,x\n2024-03-14 09:05,4\n2024-03-14 09:05,6\n2024-03-14 09:05,n.a.\n",
        }
    )
    assert_close(table.dropna()[["time_h", "pH", "x"]], [[65 / 60, 60, 5]])
    assert len(table) == 20
    assert "1 value averaged" in str(report)


def test_target_is_never_forward_filled(import_files):
    text = "Time [min],Tag,Value\n0,do,50\n10,do,49\n12,x,1.5\n20,do,48\n30,do,47\n"
    table, _ = import_files({"log.csv": text}, targets=["x"])
    assert_close(table[["do", "x"]], [[50, NAN], [49, NAN], [49, 1.5], [48, NAN], [47, NAN]])


def test_unmatched_lab_results_are_reported(import_files):
    files = {
        "A1/log.csv": build_online_log(MARCH),
        "A1/lab.csv": build_lab_sheet(MARCH, (65, 600)),
        "C3/lab.csv": build_lab_sheet(APRIL),
    }
    table, report = import_files(files, files=[{"path": "{batch}/log.csv"}, {"path": "{batch}/lab.csv", "lab": True}])
    assert set(table["batch"]) == {"A1"}
    assert "1 matched, 1 unmatched; 1 with no reading at their time" in str(report.batches[0])
    assert "2 in a batch with no readings" in str(report.batches[1])


def test_daily_files_continue_one_batch(import_files):
    table, _ = import_files(
        {
            "day1.csv": build_online_log(MARCH, range(0, 91, 10)),
            "day2.csv": build_online_log(MARCH, range(100, 181, 10)),
        }
    )
    assert "batch" not in table
    assert_close(table["pH"], range(0, 181, 10))


def test_batches_from_a_batch_tag(import_file):
    rows = ["0,F1.BatchID,A1", "0,pH,7", "1,pH,6.9", "2,F1.BatchID,B2", "2,pH,7.1", "3,pH,7.2"]
    table, _ = import_file("Time,Tag,Value\n" + "".join(f"2024-03-14 0{row[0]}:00{row[1:]}\n" for row in rows))
    assert table[["batch", "time_h", "pH"]].to_numpy().tolist() == [
        ["A1", 0, 7],
        ["A1", 1, 6.9],
        ["B2", 0, 7.1],
        ["B2", 1, 7.2],
    ]


def test_batches_from_a_rename_pattern(import_file):
    table, _ = import_file("Time [h],Unit 1.pH,Unit 2.pH\n0,7,6\n1,7.1,6.1\n", rename={"Unit {batch}.pH": "ph"})
    assert table.to_numpy().tolist() == [["1", 0, 7], ["1", 1, 7.1], ["2", 0, 6], ["2", 1, 6.1]]


def test_sections_under_titles_are_batches(import_file):
    table, _ = import_file("Batch: A1\nTime [h],pH\n0,7\n1,7.1\n\nBatch: B2\nTime [h],pH\n0,6\n1,6.1\n")
    assert table.to_numpy().tolist() == [["A1", 0, 7], ["A1", 1, 7.1], ["B2", 0, 6], ["B2", 1, 6.1]]


def test_reused_batch_name_starts_a_new_batch(import_file):
    text = "".join(build_log("Time,Batch,pH", start, (0, 60), lambda _: "X,7") for start in (MARCH, APRIL))
    assert import_file(text)[0][["batch", "time_h"]].to_numpy().tolist() == [
        ["X", 0],
        ["X", 1],
        ["X (2)", 0],
        ["X (2)", 1],
    ]


def test_unidentified_runs_are_rejected_instead_of_averaged(import_file):
    text = "Time [h],Line,pH\n" + "".join(
        f"{hour},{line},{index}\n" for hour in range(3) for index, line in enumerate("NS")
    )
    text = text.replace("pH", "pH,DO").replace("\n", ",1\n").replace("DO,1", "DO")
    with pytest.raises(TableError, match=r"line 3, column Line.*--batch Line"):
        import_file(text)
    assert import_file(text, batch="Line")[0]["batch"].tolist() == list("NNNSSS")
    assert_close(import_file(text, lab=True)[0]["pH"], [0.5] * 3)
    with pytest.raises(TableError, match=r"line 5.*restarts the time"):
        import_file("Time [h],pH\n" + "0,7\n1,7\n2,7\n" * 2)


@pytest.mark.parametrize(
    ("other_file", "message"),
    [
        (build_log("Time,pH,a,b", MARCH, (65, 170), lambda _: "7,1,2"), "both have pH"),
        ("Time [h],biomass\n1,5\n", "cannot be aligned without a start time"),
        ("Date,biomass\n2024-03-14,5\n", "has no time of day"),
        ("Name,Note\nx,5\n", "no recognised time column"),
    ],
)
def test_ambiguous_join_is_rejected(import_files, other_file, message):
    with pytest.raises(TableError, match=message):
        import_files({"log.csv": build_online_log(MARCH), "other.csv": other_file})


def test_start_option_aligns_ages_with_timestamps(import_files):
    table, _ = import_files(
        {"log.csv": build_online_log(MARCH), "lab.csv": "Time [h],x\n1,5\n"}, start="2024-03-14T09:00"
    )
    assert_close(table.dropna()[["time_h", "pH", "x"]], [[1, 120, 5]])


def test_one_tag_in_two_units_is_rejected(import_files):
    with pytest.raises(TableError, match=r"air is in L/min in A1.csv, but in L/h in B2.csv"):
        import_files({"A1.csv": "Time [h],air [L/min]\n0,1\n1,1\n", "B2.csv": "Time [h],air [L/h]\n0,60\n1,60\n"})


@pytest.mark.parametrize("data", [{"rename": {"PH2": "ph"}}, {"holds": {"PH2": "1 h"}}])
def test_unknown_tag_is_named_in_the_error(import_file, data):
    with pytest.raises(RecipeError, match=r"PH2.*pH"):
        import_file(build_online_log(MARCH), **data)
