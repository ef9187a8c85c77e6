"""Access to arbitrary clinical columns, as labels and groups."""

import pytest

from histoatlas_assets.errors import InputError
from histoatlas_assets.study.settings.tables import TableSettings
from histoatlas_assets.study.tables import StudyTables
from tests.support.tables import write_and_read_tables


def test_column_value_comes_from_first_table_that_has_one(tmp_path):
    first = "patient;age;Sub type;set\na;50;TFE3;1,0\nb;60; tfe3 ;2\nc;70;[Not Available];1\nc;70;;1\n"
    tables = write_and_read_tables(tmp_path, "clinical", first, "patient,gender,sub_type\nA,F,other\nC,M,clear\n")
    assert tables.get_clinical_column("subtype", ["c", "nobody", "a", "b"], "").to_list() == [
        "clear",
        None,
        "TFE3",
        "TFE3",
    ]
    assert tables.get_clinical_column("set", None, "").to_list() == ["1", "2", "1"]
    assert tables.get_clinical_column("sex", ["a", "b"], "").to_list() == ["female", None]


def test_unknown_column_and_conflicting_rows_are_rejected(tmp_path):
    tables = write_and_read_tables(tmp_path, "clinical", "patient,age,subtype\na,50,x\na,50,y\n")
    with pytest.raises(InputError, match=r"\[classifier\] label = 'subtipe'.*table.csv.*Did you mean 'subtype'"):
        tables.get_clinical_column("subtipe", None, "[classifier] label")
    with pytest.raises(InputError, match="patient 'a' has rows that disagree on 'subtype'"):
        tables.get_clinical_column("subtype", None, "")


def test_label_column_suffices_for_clinical_table_and_is_not_a_feature(tmp_path):
    (tmp_path / "all.csv").write_text("patient,fusion,size\na,1,0.5\nb,0,0.7\n")
    tables = StudyTables(tmp_path, TableSettings(clinical="all.csv", features="all.csv"), ["fusion"])
    tables.validate_tables([])
    assert tables.load_features().values.columns == ["patient", "size"]
    assert tables.get_clinical_column("fusion", ["b", "a"], "").to_list() == ["0", "1"]


def test_imported_feature_must_not_duplicate_measured_feature(tmp_path):
    tables = write_and_read_tables(tmp_path, "features", "patient,area_mean\na,30\n")
    tables.validate_tables(["a"], ["histomics"])
    with pytest.raises(InputError, match="'area_mean', which is also measured on the slides"):
        tables.validate_tables(["a"], ["histomics", "nuclear"])
