"""Four rows of one simulated run in the export layouts of many systems. None needs an option."""

# ruff: noqa: E501 - the lines of sample files are not wrapped.

from datetime import date, datetime, time, timedelta
from math import isnan

import pytest

from tests.tables.helpers import NAN, assert_close, format_timestamps

TIMES = ["2024-03-14 23:00", "2024-03-14 23:30", "2024-03-15 00:00", "2024-03-15 00:30"]
PH = [7.01, 6.98, 6.95, 6.9]
DO = [98.5, 80.25, NAN, 41.0]
DATETIMES = [datetime.fromisoformat(text) for text in TIMES]


def format_rows(
    pattern, time_format="%Y-%m-%d %H:%M:%S", bad_text="", decimal_comma=False, quality_flags=("Good", "Bad")
):
    """Format `pattern` for each row. `{raw}` is DO with 0 for the bad reading, and `{q}` its quality flag."""
    lines = []
    for index, (timestamp, ph, do) in enumerate(zip(DATETIMES, PH, DO, strict=True)):
        numbers = {"ph": ph, "do": do, "raw": 0.0 if isnan(do) else do, "h": index / 2}
        numbers["serial"] = (timestamp - datetime(1899, 12, 30)) / timedelta(days=1)
        cells = {
            key: bad_text if isnan(value) else str(value).replace(".", ".,"[decimal_comma])
            for key, value in numbers.items()
        }
        unix = int((timestamp - datetime(1970, 1, 1)).total_seconds())
        other_fields = {
            "t": f"{timestamp:{time_format}}",
            "n": index + 1,
            "min": index * 30,
            "unix": unix,
            "c": timestamp,
        }
        lines.append(pattern.format(**cells, **other_fields, q=quality_flags[isnan(do)]) + "\n")
    return "".join(lines)


US_FORMAT = "%m/%d/%Y %I:%M:%S %p"
GERMAN_FORMAT = "%d.%m.%Y %H:%M:%S"
PI_FORMAT = "%d-%b-%y %H:%M:%S"

TIMESTAMP_LAYOUTS = {
    "version row, units after commas, UTC and local time": "1.2.345;de-DE;;;\n"
    "Date Time UTC;Date Local Time;Batch Time, sec;pH, -;DO, %\n"
    + format_rows("{t};{t};{min};{ph};{do}", "%d.%m.%Y %H:%M", decimal_comma=True),
    "three header rows": "PDatTime;Age;pH;DO\n;;Value;Value\n;(h);(pH);(%)\n"
    + format_rows("{t};{h};{ph};{do}", GERMAN_FORMAT, decimal_comma=True),
    "an empty field that the header lacks": "Task\nDate;Time [min];pH;DO [%]\n"
    + format_rows("{t};  {min}.00;  {ph};;{do}", GERMAN_FORMAT).replace(" 00:00:00", ""),
    "validity flags and a scaled serial day": '"VarName";"TimeString";"VarValue";"Validity";"Time_ms"\n'
    + format_rows(
        '"pH";"{t}";{ph};1;{serial}\n"DO";"{t}";{raw};{q};{serial}',
        "%d/%m/%Y %H:%M:%S",
        decimal_comma=True,
        quality_flags="10",
    )
    + '"$RT_OFF$";"15/03/2024 00:30:00";0;2;45366,02\n',
    "trend control with a time for each tag": '"pH Time";"pH ValueY";"DO Time";"DO ValueY"\n'
    + format_rows("{t};{ph};{t};{do}", GERMAN_FORMAT, decimal_comma=True),
    "sections for setup, tracks and events": '"[Info]"\n"Product";"Version";"Exported"\n"Control";"5.6";2024-03-20 10:00:00\n\n'
    '"[Setup]"\n"Unit";"Volume";"Start"\n1;250;2024-03-14 20:00:00\n2;250;2024-03-14 20:00:00\n\n'
    '"[TrackData1]"\n"Timestamp";"Duration";"pH [pH]";"DO [%]"\n'
    + format_rows("{t};{h};{ph};{do}")
    + '\n"[Events]"\n"Timestamp";"Reference";"Description"\n2024-03-14 23:10:00;"Unit 1";"Pump on"\n',
    "a section for each tag": "[Track1]\nTimestamp;pH\n"
    + format_rows("{t};{ph}")
    + "\n[Track2]\nTimestamp;DO [%]\n"
    + format_rows("{t};{do}"),
    "status beside each tag": "Timestamp,pH,pH Status,DO,DO Status\n"
    + format_rows("{t},{ph},Good,{raw},{q}", US_FORMAT),
    "value and quality under each tag": ",pH,,DO,\nTime,Value,Quality,Value,Quality\n"
    + format_rows("{t},{ph},192,{raw},{q}", quality_flags=("192", "0")),
    "labelled rows of tag, description, units and span": "Tag,pH,DO\nDescription,Broth pH,Dissolved oxygen\n"
    "Eng Units,pH,%\nMin,0,0\nMax,14,100\n" + format_rows("{t},{ph},{do}", PI_FORMAT, bad_text="I/O Timeout"),
    "pairs under their tags": "pH,,DO,\nTimestamp,Value,Timestamp,Value\n"
    + format_rows("{t},{ph},{t},{do}", PI_FORMAT, bad_text="Bad Input"),
    "pairs with only a tag above the times": "pH,,DO,\n"
    + format_rows("{t},{ph},{t},{do}", PI_FORMAT, bad_text="Shutdown"),
    "pairs with only a tag above the values": ",pH,,DO\n"
    + format_rows("{t},{ph},{t},{do}", PI_FORMAT, bad_text="No Data"),
    "pairs with counts and a gap": "pH,,,DO,\nNumber of Values:,4,,Number of Values:,4\n"
    + format_rows("{t},{ph},,{t},{do}", PI_FORMAT, bad_text="[-11059] No Good Data For Calculation"),
    "triples with a status": "pH,,,DO,,\nTime,Value,Status,Time,Value,Status\n"
    + format_rows("{t},{ph},Good,{t},{raw},{q}"),
    "no name over the times": ",pH,DO\n" + format_rows("{t},{ph},{do}", PI_FORMAT, bad_text="Pt Created"),
    "query above the table": "Start time:,14-Mar-24 23:00:00\nEnd time:,15-Mar-24 00:30:00\nInterval:,30m\n\nTime,pH,DO\n"
    + format_rows("{t},{ph},{do}", PI_FORMAT, bad_text="Calc Failed"),
    "aligned query output": "NAME      TS                    VALUE  STATUS\n--------  ------------------  -------  ------\n"
    + format_rows("pH        {t}  {ph:>7}  Good\nDO        {t}  {raw:>7}  {q}", PI_FORMAT + ".0")
    .upper()
    .replace("PH", "pH")
    + "\n8 rows selected.\n",
    "history table": "NAME,IP_TREND_TIME,IP_TREND_VALUE,IP_TREND_QSTATUS\n"
    + format_rows("pH,{t},{ph},Good", PI_FORMAT + ".0")
    + format_rows("DO,{t},{raw},{q}", PI_FORMAT + ".0"),
    "milliseconds since 1970": "t_stamp,pH,DO\n" + format_rows("{unix}000,{ph},{do}", bad_text="null"),
    "a value column for each type": "tagpath,intvalue,floatvalue,stringvalue,dataintegrity,t_stamp\n"
    + format_rows(
        "pH,,{ph},,192,{unix}000\nDO,,{raw},,{q},{unix}000\nPhase,,,Growth,192,{unix}000", quality_flags=("192", "0")
    ),
    "Java's dates": "t_stamp,pH,DO\n" + format_rows("{t},{ph},{do}", "%a %b %d %H:%M:%S UTC %Y"),
    "two kinds of quality": "DateTime,TagName,Value,vValue,Quality,QualityDetail,OPCQuality\n"
    + format_rows(
        "{t},pH,{ph},{ph},0,192,192\n{t},DO,{do},{do},0,192,192", "%Y-%m-%d %H:%M:%S.0000000", bad_text="NULL"
    ),
    "status codes": "NodeId,SourceTimestamp,ServerTimestamp,Value,StatusCode\n"
    + format_rows(
        "pH,{t},2024-03-20T10:00:00Z,{ph},0\nDO,{t},2024-03-20T10:00:00Z,{raw},{q}",
        "%Y-%m-%dT%H:%M:%SZ",
        quality_flags=(0, 2**31),
    ),
    "annotated query result": "#datatype,string,long,dateTime:RFC3339,double,string,string\n"
    ",result,table,_time,_value,_field,_measurement\n"
    + format_rows(",,0,{t},{ph},pH,fermenter\n,,1,{t},{do},DO,fermenter", "%Y-%m-%dT%H:%M:%SZ"),
    "date, time and milliseconds in separate columns": ";Date,Time,Millitm,Tagname,Value,Status,Marker\n"
    + format_rows("{c:%m/%d/%Y},{c:%H:%M:%S},000,pH,{ph},,B\n{c:%m/%d/%Y},{c:%H:%M:%S},000,DO,{do},,"),
    "date and time in separate columns": "No.\tDate\tTime\tpH\tDO (%)\n"
    + format_rows("{n}\t{c:%d/%m/%Y}\t{c:%I:%M %p}\t{ph}\t{do}", bad_text="----"),
    "time before date": "Time,pH,DO\n" + format_rows("{t},{ph},{do}", "%H:%M:%S %d.%m.%Y", bad_text="1.#QNAN"),
    "analyser with a row for each result": "CompletionTime,PlateSequenceName,WellId,ChemistryId,ProbeId,Concentration,Units,Endpoint,Errors\n"
    + format_rows("{t},Seq1,A0{n},pH,1A,{ph},pH,12.{n},\n{t},Seq1,A0{n},DO,1B,{do},%,9.{n},", US_FORMAT),
    "analyser with a row for each sample": "Date & Time,Sample ID,Sample Type,Operator,pH,DO,Comment,Sample Time,Time In Tray\n"
    + format_rows(
        '3/20/2024 9:0{n},S00{n},Default,auto,{ph},{do},"thawed, mixed",{t},00:0{n}:10', US_FORMAT, bad_text="-"
    ),
    "details with numbers above the table": "Instrument;Gas analyser\nSerial;12345\nInterval;1800\nCalibrated;01.02.2024\n"
    "Channels;2\nFirmware;1,2\n\nZeit;pH;DO [Vol.%]\n"
    + format_rows("{t};{ph};{do}", GERMAN_FORMAT, decimal_comma=True, bad_text="#NV"),
    "comments": "# logger 4, started 2024-03-14\n# interval: 1800\ntime,pH,DO\n"
    + format_rows("{t},{ph},{do}", bad_text="nan")
    + "# end\n",
    "a header on each page": "".join(
        f"Time,pH,DO\n,-,%\n{line}\n" for line in format_rows("{t},{ph},{do}").splitlines()
    ),
    "a remark between rows": "Time,pH,DO\n"
    + format_rows("{t},{ph},{do}").replace("80.25\n", "80.25\nProbe changed,by,operator\n"),
    "statistics below": "Time,pH,DO\n"
    + format_rows("{t},{ph},{do}")
    + "\nMin,6.9,41\nMax,7.01,98.5\nAverage,6.96,73.2\n",
    "newest first": "Time,pH,DO\n" + "".join(reversed(format_rows("{t},{ph},{do}").splitlines(keepends=True))),
    "pipe separators": "| Time | pH | DO |\n|---|---|---|\n" + format_rows("| {t} | {ph} | {do} |"),
    "single spaces": "Date Time pH DO\n" + format_rows("{t} {ph} {do}", bad_text="NaN"),
    "single spaces and one name for the timestamp": "Timestamp pH DO\n" + format_rows("{t} {ph} {do}", bad_text="NaN"),
    "commas with quoted decimal commas": "Zeit,pH,DO\n"
    + format_rows('{t},"{ph}","{do}"', GERMAN_FORMAT, decimal_comma=True),
    "serial days": "Date,pH,DO\n" + format_rows("{serial},{ph},{do}"),
    "compact timestamps": "Timestamp,pH,DO\n" + format_rows("{t},{ph},{do}", "%Y%m%d%H%M%S"),
    "long with no header": format_rows("{t};pH;{ph}\n{t};DO;{do}", GERMAN_FORMAT, decimal_comma=True, bad_text="Bad"),
    "long with no header, tag by tag": format_rows("pH,{t},{ph},Good") + format_rows("DO,{t},{raw},{q}"),
    "long with names in another language": "Horodatage;Capteur;Mesure\n"
    + format_rows("{t};pH;{ph}\n{t};DO;{do}", decimal_comma=True),
    "long with descriptions and units": "Tag Name,Description,Time,Value,Units,Questionable\n"
    + format_rows("pH,Broth pH,{t},{ph},,False\nDO,Oxygen,{t},{raw},%,{q}", quality_flags=(False, True)),
    "row numbers from R": '"Time","pH","DO"\n' + format_rows('"{n}",{t},{ph},{do}', bad_text="NA"),
    "units in the cells": "Time,pH,DO\n" + format_rows("{t},{ph},{do} %").replace(", %", ","),
    "hours with an h": "Date;Heure;pH;DO\n" + format_rows("{c:%d/%m/%Y};{c:%Hh%M};{ph};{do}", decimal_comma=True),
    "a column for each part of the date": "Year,Month,Day,Hour,Minute,pH,DO\n"
    + format_rows("{t},{ph},{do}", "%Y,%m,%d,%H,%M"),
    "units above the names": ",-,%\nTime,pH,DO\n" + format_rows("{t},{ph},{do}"),
    "cells wrapped for Excel": "Time,pH,DO\n" + format_rows('="{t}","=""{ph}""",{do}'),
    "a station line and rows of units and methods": '"TOA5","St1","Logger","123","OS.3","CPU:x"\n"TIMESTAMP","RECORD","pH","DO"\n"TS","RN","pH","%"\n"","","Smp","Smp"\n'
    + format_rows('"{t}",{n},{ph},{do}', bad_text='"NAN"'),
    "long with an unknown name over the tags": "Data stream,Time,Value\n"
    + format_rows("pH,{t},{ph}")
    + format_rows("DO,{t},{do}", "%Y-%m-%d %H:%M"),
    "long with several statistics": "Time,Tag,Min,Max,Average\n"
    + format_rows("{t},pH,0,1{n},{ph}\n{t},DO,0,9{n},{do}"),
    "wide with columns called Name and Value": "Time,Name,pH,DO,Value\n" + format_rows("{t},S{n},{ph},{do},{n}"),
    "wide with a motor called Run": "Time,Run,pH,DO\n" + format_rows("{t},{q},{ph},{do}", quality_flags="10"),
    "a sampling time that is often left empty": "Time,Sample time,pH,DO\n"
    + format_rows("{t},{q},{ph},{do}", quality_flags=("", TIMES[0])),
    "Chinese": "时间,pH,DO\n" + format_rows("{t},{ph},{do}", "%Y年%m月%d日 %H:%M"),
    "workbook with a cover sheet": {
        "Info": [["Project", "X1"], ["Exported", datetime(2024, 3, 20, 9)], ["Volume", 5]],
        "Data": [[], [None, "Run report"], [], [None, "Time", "pH", "DO"], [None, None, "-", "%"]]
        + [
            [None, timestamp, ph, "#N/A" if isnan(do) else do]
            for timestamp, ph, do in zip(DATETIMES, PH, DO, strict=True)
        ],
    },
    "workbook with a sheet for each tag": {
        tag: [
            ["Time", "Value"],
            *(
                [timestamp, "Bad" if isnan(value) else value]
                for timestamp, value in zip(DATETIMES, values, strict=True)
            ),
        ]
        for tag, values in {"pH": PH, "DO": DO}.items()
    },
    "lab book with each day written once": {
        "Sheet1": [
            ["Date", "Time", "pH", "DO"],
            [date(2024, 3, 14), time(23), 7.01, 98.5],
            [None, time(23, 30), "6,98", 80.25],
            [date(2024, 3, 15), time(0), 6.95, "n.a."],
            [None, time(0, 30), 6.9, 41],
        ]
    },
}
AGE_LAYOUTS = {
    "hours in brackets": "Time (hours),pH,DO\n" + format_rows("{h},{ph},{do}", bad_text="NaN"),
    "minutes in the name": "time_min,pH,DO\n" + format_rows("{min},{ph},{do}"),
    "only the unit as a name": "Hours,pH,DO\n" + format_rows("{h},{ph},{do}"),
    "unit in a row": "EFT\tpH\tDO\nmin\t\t%\n" + format_rows("{min}\t{ph}\t{do}"),
    "unit in the cells": "Time,pH,DO\n" + format_rows("{min} min,{ph},{do}"),
    "time last, after an index": ",Sample,pH,DO,Process Time [h]\n"
    + format_rows("{n},S{n},{ph},{do},{h}", bad_text="n.a."),
    "days and a time": "Elapsed,pH,DO\n0.00:00:00,7.01,98.5\n0.00:30:00,6.98,80.25\n0.01:00:00,6.95,\n0.01:30:00,6.9,41\n",
    "times of day across midnight": "Time,pH,DO\n" + format_rows("{t},{ph},{do}", "%H:%M:%S"),
    "a date without a time beside the age": "Date,Age (h),pH,DO\n" + format_rows("{c:%Y-%m-%d},{h},{ph},{do}"),
    "a day and a time of day": "Day,Time,pH,DO\n0,23:00,7.01,98.5\n0,23:30,6.98,80.25\n1,00:00,6.95,\n1,00:30,6.9,41\n",
    "a day beside the hours": "Day,Time (h),pH,DO\n" + format_rows("0,{h},{ph},{do}"),
    "pairs": "Time [h],pH,Time [min],DO\n" + format_rows("{h},{ph},{min},{do}"),
    "long": "Time (h),Parameter,Value\n" + format_rows("{h},pH,{ph}\n{h},DO,{do}"),
    "a column for each sample": "Sample,S1,S2,S3,S4\nTime (h),0,0.5,1,1.5\npH,7.01,6.98,6.95,6.9\nDO (%),98.5,80.25,n.d.,41\n",
    "wavelengths as names": "Time [h],pH,DO,400,402,404,406\n" + format_rows("{h},{ph},{do},0.1,0.2,0.3,0.{n}"),
    "workbook with durations": {
        "Log": [["Batch time", "pH", "DO"]]
        + [[timedelta(minutes=30 * row), PH[row], None if row == 2 else DO[row]] for row in range(4)]
    },
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("layout", [*TIMESTAMP_LAYOUTS, *AGE_LAYOUTS])
def test_layout_reads_with_no_options(import_file, layout):
    table, report = import_file((TIMESTAMP_LAYOUTS | AGE_LAYOUTS)[layout])
    assert {"pH", "DO"} <= set(table), f"{report}\n{table}"
    assert_close(table["time_h"], [0, 0.5, 1, 1.5])
    assert_close(table["pH"], PH)
    assert_close(table["DO"], DO)
    assert "batch" not in table
    if layout in TIMESTAMP_LAYOUTS:
        assert format_timestamps(table) == TIMES
    if any(unit in str((TIMESTAMP_LAYOUTS | AGE_LAYOUTS)[layout]) for unit in ("%", "(%)")):
        assert table.attrs["units"]["DO"].endswith("%")
