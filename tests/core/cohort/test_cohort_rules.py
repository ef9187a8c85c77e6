"""Tests of barcodes, stages, slide and sample selection, and feature preprocessing."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from histoatlas_core.cohort.barcodes import find_barcode, normalize_patient_id
from histoatlas_core.cohort.patients import select_samples
from histoatlas_core.cohort.preprocessing import preprocess_features
from histoatlas_core.cohort.selection import (
    exclude_tumor_poor_types,
    get_exclusion_reason,
    harmonize_cancer_types,
    select_patient_slides,
)
from histoatlas_core.cohort.stages import STAGES, parse_stage, parse_tnm


def build_code_strategy(length):
    return st.text("ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789", min_size=length, max_size=length)


LETTER_CASES = st.sampled_from([str.upper, str.lower, str.title])


@given(
    build_code_strategy(2),
    build_code_strategy(4),
    st.integers(1, 29),
    st.sampled_from([12, 15, 16, 20, 28]),
    st.sampled_from("-._"),
    LETTER_CASES,
)
def test_barcode_parses_at_any_length_separator_and_case(site, participant, sample, length, separator, case):
    text = case(f"TCGA-{site}-{participant}-{sample:02}A-11R-A29S-07"[:length].replace("-", separator))
    barcode = find_barcode(f" {text} ")
    assert (barcode.patient, barcode.site) == (f"TCGA-{site}-{participant}", site)
    assert (barcode.sample_type, barcode.is_normal) == ((sample, sample >= 10) if length > 12 else (None, False))
    assert normalize_patient_id(normalize_patient_id(text)) == barcode.patient


@given(
    build_code_strategy(2),
    build_code_strategy(4),
    st.sampled_from(["DX1", "DXA", "TS1", "BS2", "MSA"]),
    st.uuids(),
    LETTER_CASES,
)
def test_barcode_detects_frozen_section(site, participant, section, uuid, case):
    barcode = find_barcode(case(f"TCGA-{site}-{participant}-01Z-00-{section}.{uuid}.svs"))
    assert (barcode.sample_type, barcode.is_frozen) == (1, not section.startswith("DX"))


@given(st.text("0123456789abcP-._ ", min_size=1))
def test_non_barcode_id_is_only_stripped(text):
    assert normalize_patient_id(text) == text.strip()


def test_numeric_suffix_is_not_a_sample_type():
    assert find_barcode("TCGA-AB-0001_20.svs").sample_type is None
    assert find_barcode("TCGA-AB-00012") is None


@given(
    st.integers(0, 3),
    st.booleans(),
    st.sampled_from(["", "Stage ", "stage", "p", "FIGO ", "Stage  yp"]),
    st.sampled_from(["", "A", "B", "C", "C1", "A2", " B", "S", ", NOS"]),
    LETTER_CASES,
)
def test_parse_stage_accepts_common_formats(group, arabic, prefix, suffix, case):
    assert parse_stage(case(f" {prefix}{group + 1 if arabic else STAGES[group]}{suffix} ")) == STAGES[group]


@pytest.mark.parametrize("text", ["V", "IIII", "5", "12", "2.5", "T2N0", "early", "Stage", "II-III"])
def test_parse_stage_rejects_invalid_text(text):
    with pytest.raises(ValueError, match=text):
        parse_stage(text)


def test_ungrouped_stages_and_tnm_categories_parse():
    assert [parse_stage(text) for text in ("Stage 0", "STAGE X", "I/II NOS", "Stage 0is")] == [None] * 4
    expected = {"pT2a": "T2", "Tis": "Tis", "TX": None, "3": "T3", "N0 (i+)": "N0", "N1mi": "N1", "cM0 (i+)": "M0"}
    assert {text: parse_tnm(text, (main or "T")[0]) for text, main in expected.items()} == expected


@given(st.permutations([f"TCGA-AA-000{i}" for i in ("1-01A", "1-01B", "1-06A", "1-11A", "2-06A", "2-07A", "3-10A")]))
def test_sample_selection_is_independent_of_input_order(ids):
    selected = {patient[-1]: [ids[i][-3:] for i in rows] for patient, rows in select_samples(ids).by_patient.items()}
    assert selected == {"1": ["01A", "01B"], "2": ["06A"]}


def test_one_diagnostic_tumour_slide_is_selected_per_patient():
    slides = [
        ("a/TCGA-AA-0001-01Z-00-DX1.svs", "1", "BRCA", 5.0, "another slide"),
        ("a/TCGA-AA-0001-01Z-00-DX2.svs", "1", "BRCA", 9.0, None),
        ("a/TCGA-AA-0001-06Z-00-DX1.svs", "1", "BRCA", 50.0, "another slide"),
        ("a/TCGA-AA-0001-01A-01-TS1.svs", "1", "BRCA", 50.0, "frozen"),
        ("a/TCGA-AA-0001-11Z-00-DX1.svs", "1", "BRCA", 50.0, "normal"),
        ("b/TCGA-AA-0002-06Z-00-DX1.svs", "2", "BRCA", 1.0, None),
        ("kidney.svs", "3", "tcga-kirc", 9.0, "out_of_domain"),
        ("own-a.svs", "4", "ALL", 2.0, None),
        ("own-b.svs", "4", "ALL", 2.0, "another slide"),
    ]
    frame = pl.DataFrame(
        slides[::-1], ["slide", "patient", "cancer_type", "tissue_area_mm2", "expected_reason"], orient="row"
    )
    for expected_reason, left_out in select_patient_slides(frame, ["kirc"])["expected_reason", "left_out"].rows():
        assert left_out is None if expected_reason is None else expected_reason in left_out


def test_missing_survival_and_redaction_exclude_patients():
    clinical = pl.DataFrame(
        {"os_days": [0.0, None, 5, 5], "os_event": [False, True, None, True], "redacted": [None, None, False, True]}
    )
    missing_reason = "no overall-survival time or event"
    assert clinical.select(get_exclusion_reason(clinical)).to_series().to_list() == [
        None,
        missing_reason,
        missing_reason,
        "redacted",
    ]
    without_survival = clinical.with_columns(os_days=pl.lit(None, pl.Float64))
    assert without_survival.select(get_exclusion_reason(without_survival)).to_series().to_list() == [
        None,
        None,
        None,
        "redacted",
    ]


def test_cancer_types_are_harmonized_and_pooled_name_is_escaped():
    labels = pl.Series(["lung", "Lung", "lung", "TCGA-BRCA", "BRCA", "PanCan"])
    assert harmonize_cancer_types(labels).to_list() == ["lung", "lung", "lung", "BRCA", "BRCA", "PANCAN (own)"]


def test_preprocessing_matches_numpy_log_and_winsorize():
    raw = np.random.default_rng(0).lognormal(size=300)
    frame = pl.DataFrame(
        {"logged": [*raw, None], "plain": [*raw, None], "empty": pl.Series([None] * 301, dtype=pl.Float64)}
    )
    preprocessed = preprocess_features(frame, {"logged"}, 0.5)
    for column, values in zip(preprocessed, (np.log1p(raw), raw), strict=False):
        np.testing.assert_allclose(column[:300], np.clip(values, *np.percentile(values, [0.5, 99.5])))
    assert preprocessed.null_count().row(0) == (1, 1, 301)


def test_cancer_type_with_hardly_any_tumor_is_left_out():
    fractions = {
        "unrecognised": [0.0, 0.01, 0.02, 0.03, 0.6, None],
        "recognised": [0.0, 0.01, 0.3, 0.4, 0.5],
        "too_few": [0.0] * 4,
    }
    rows = [(name, fraction, None) for name, values in fractions.items() for fraction in values]
    schema = {"cancer_type": pl.String, "tumor_fraction": pl.Float64, "left_out": pl.String}
    reasons = exclude_tumor_poor_types(pl.DataFrame(rows, schema, orient="row"), 0.05)["left_out"]
    assert reasons.is_not_null().to_list() == [True] * 5 + [False] * 10
    assert "histoatlas train" in reasons[0]
