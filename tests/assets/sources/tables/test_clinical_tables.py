"""Clinical tables and purity."""

from datetime import date

import polars as pl
import pytest

from tests.support.tables import create_study_tables, get_error_message, write_and_read_tables

DATES = "patient,Date of surgery,Date of death,Date of last follow-up"


def test_endpoint_times_are_converted_to_days(tmp_path):
    text = (
        "patient,os_months,os_event,pfs_years,pfs_event,dss_days,dss_event,DFS_MONTHS,DFS_STATUS\n"
        "A,12,1:DECEASED,2,Progressed,5,no,'--,0:DiseaseFree\n"
    )
    row = write_and_read_tables(tmp_path, "clinical", text).clinical.row(0, named=True)
    assert [row[f"{name}_days"] for name in ("os", "pfs", "dss", "dfs")] == [365.25, 730.5, 5, None]
    assert [row[f"{name}_event"] for name in ("os", "pfs", "dss", "dfs")] == [True, True, False, False]


@pytest.mark.parametrize(
    "text",
    [
        "patient,Follow-up (days),Status\nA,31,Dead\nB,366,Alive",
        f"{DATES}\nA,2020-01-01,2020-02-01,2020-01-05\nB,2020-01-13,-,2021-01-13",
        f"{DATES}\nA,1 Jan 2020,1 Feb 2020,\nB,13 Jan 2020,,13 Jan 2021",
        f"{DATES}\nA,2020-01-01,2020-02-01,\nB,2020-01-13,,2021-01-13\nSource: registry,,,",
        f"{DATES},Status\nA,1/1/2020,2/1/2020,,dead\nB,1/13/2020,,1/13/2021,alive",
        f"{DATES}\nA,01/01/2020,01/02/2020,\nB,13/01/2020,,13/01/2021",
        "patient,diagnosis_date,last_contact_date,os_event\nA,1.1.2020,1.2.2020,1\nB,13.1.2020,13.1.2021,0",
    ],
)
def test_overall_survival_from_follow_up_or_dates(tmp_path, text):
    assert write_and_read_tables(tmp_path, "clinical", text + "\n").clinical["os_days", "os_event"].rows() == [
        (31, True),
        (366, False),
    ]


def test_overall_survival_from_workbook_dates(tmp_path):
    rows = [("A", date(2020, 1, 1), date(2020, 2, 1), None), ("B", date(2020, 1, 2), None, date(2021, 1, 2))]
    pl.DataFrame(rows, DATES.split(","), orient="row").write_excel(tmp_path / "a.xlsx")
    assert create_study_tables(tmp_path, clinical="a.xlsx").clinical["os_days", "os_event"].rows() == [
        (31, True),
        (366, False),
    ]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("patient,os_time,os_event\nA,5,1", "'os_time': its time unit is unknown"),
        ("patient,os_fortnights,os_event\nA,5,1", "'os_fortnights': its time unit"),
        ("patient,os_time,os_event\nTCGA-AB-0001,5,1", "its time unit"),
        ("patient,os_days,os_event,pfs_weeks,pfs_event\nA,5,1,5,1", "'pfs_weeks': its time unit"),
        ("patient,OS,OS.time\nTCGA-AB-0001,1,2.53", "'OS.time': its time unit"),
        ("patient,os_days,vital_status\nA,5,1", "'1' could be alive or dead"),
        ("patient,time,event\nA,5,1", "'time' may be a survival time"),
        ("patient,fu_months,event\nA,5,1", '"fu_months" = "os_months", "event" = "os_event"'),
        ("patient,surgery_date,biopsy_date,death_date\nA,,,", '"surgery_date" = "start_date"'),
        ("patient,surgery_date,death_date\nA,,", "no 'last_contact_date'"),
        (f"{DATES}\nA,01/02/2020,,03/04/2021", "'01/02/2020' cannot be parsed as an unambiguous date"),
        (f"{DATES}\nA,2020-02-01,,spring", "'spring' cannot be parsed as an unambiguous date"),
        (f"{DATES}\nA,2020-02-01,2019-01-01,2021-01-01", "'2019-01-01' cannot be the end of follow-up"),
        (f"{DATES},status\nA,2020-02-01,2021-01-01,,Alive", "'2021-01-01' cannot be the date of death of a patient"),
        ("patient,os_days\nA,5", "no 'os_event'"),
        ("patient,os_event,age\nA,1,50", "needs both"),
        ("patient,os_days,os_event\nA,5,Gone", "column 'os_event': 'Gone'"),
        ("patient,os_days,os_event\nA,5,2", "'2' is not an event"),
        ("patient,os_days,os_event\nA,5,-1", "'-1' is not an event"),
        ("patient,os_days,os_event\nA,5,Relapsed", "'Relapsed' is not an event"),
        ("patient,os_days,os_event\nA,-5,1", "row 'A': '-5'"),
        ("patient,os_years,os_event\nA,1500,1", "'1500' cannot be"),
        ("patient,os_days,os_event\nA,2020-01-31,1", "'2020-01-31' is not a number"),
        ("patient,age\nA,21000", "'21000' cannot be an age"),
        ("patient,sex\nA,1", "'1' is not female or male"),
        ("patient,stage\nA,early", "'early' is not a stage"),
        ("patient,purity\nA,0.5\nB,0.7\nC,80", "80 is not a valid purity"),
        ("patient,age\nA,50\nA,51", "'A' has rows that disagree on age"),
        ("patient,Alter\nA,50", "none of the clinical columns"),
    ],
)
def test_ambiguous_clinical_table_is_rejected(tmp_path, text, expected_message):
    assert expected_message in get_error_message(tmp_path, "clinical", text + "\n")


def test_rename_and_values_options_map_columns_and_codes(tmp_path):
    text = "Fall;Überleben;Tod;Geschlecht;age;Alter\n01;1,5;ja;2;old;50\n1;3;nein;1;young;40\n"
    rename = {"überleben": "os_years", "Tod": "os_event", "Geschlecht": "sex", "Alter": "age"}
    values = {"Tod": {"Ja": "1", "nein": "0"}, "sex": {"1": "male", "2": "female"}}
    clinical = write_and_read_tables(tmp_path, "clinical", text, id="Fall", rename=rename, values=values).clinical
    assert clinical["patient", "os_days", "os_event", "sex", "age"].rows() == [
        ("01", 1.5 * 365.25, True, "female", 50),
        ("1", 3 * 365.25, False, "male", 40),
    ]
    assert "no column 'Tot'" in get_error_message(tmp_path, "clinical", text, id="Fall", rename={"Tot": "os_event"})


def test_columns_option_skips_unselected_columns(tmp_path):
    clinical = write_and_read_tables(tmp_path, "clinical", "patient,age,stage\nA,50,early\n", columns="^age").clinical
    assert clinical["age", "stage"].rows() == [(50, None)]


def test_pathological_stage_precedes_clinical_stage(tmp_path):
    text = "patient,clinical_stage,pathologic_stage,t_stage\nA,I,STAGE IIA,pT2b\nB,Stage IIIC1,Stage X,TX\n"
    assert write_and_read_tables(tmp_path, "clinical", text).clinical["stage", "t_stage"].rows() == [
        ("II", "T2"),
        ("III", None),
    ]


def test_merged_endpoint_comes_from_one_table(tmp_path):
    first = "patient,age,os_days,os_event\nA,50,100,\nB,60,200,1\n"
    tables = write_and_read_tables(
        tmp_path, "clinical", first, "patient,age,sex,os_days,os_event\na,,F,300,0\nB,61,M,,\nC,70,M,1,1\n"
    )
    assert tables.clinical["patient", "age", "sex", "os_days", "os_event"].rows() == [
        ("A", 50, "female", 300, False),
        ("B", 60, "male", 200, True),
        ("C", 70, "male", 1, True),
    ]
    assert "conflict with an earlier table, for patients (2)" in tables.describe_coverage([])[-1]


def test_purity_table_and_barcode_site_fill_missing_values(tmp_path):
    (tmp_path / "clinical.csv").write_text("patient,purity,site\nTCGA-AB-0001,0.9,Lyon\nTCGA-CD-0002,,\n")
    (tmp_path / "purity.csv").write_text(
        "sample,purity\nTCGA-AB-0001-01,10\nTCGA-CD-0002-11,1\nTCGA-CD-0002-06,30\nTCGA-CD-0002-01,60\n"
    )
    clinical = create_study_tables(tmp_path, clinical="clinical.csv", purity="purity.csv").clinical
    assert clinical["purity", "site"].rows() == [(0.9, "Lyon"), (0.6, "CD")]


def test_ids_are_strings_and_match_case_insensitively_when_unambiguous(tmp_path):
    tables = write_and_read_tables(tmp_path, "clinical", "patient,age\n007,1\n1e3,2\np1,3\nx,4\nX,5\n")
    assert tables.get_clinical_rows(["007", "7", "1000", "P1", "X", "x"])["age"].to_list() == [1, None, None, 3, 5, 4]
