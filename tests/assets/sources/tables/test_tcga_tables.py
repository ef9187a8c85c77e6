"""TCGA's unmodified tables, checked against the counts that their sources publish."""

import numpy as np
import polars as pl
import pytest
from scipy.stats import spearmanr

from histoatlas_assets.study.study import Study
from histoatlas_assets.study.validation import validate_study
from tests.support.studies import run_cli
from tests.support.tables import create_study_tables

CDR = "clinical/TCGA-CDR-SupplementalTableS1.xlsx"


@pytest.fixture(scope="module")
def tcga_directory(shared_data, tmp_path_factory):
    root = tmp_path_factory.mktemp("tcga")
    for path in (shared_data / "tcga").glob("*/*"):
        (root / path.parent.name).mkdir(exist_ok=True)
        (root / path.parent.name / path.name).symlink_to(path)
    return root


@pytest.fixture(scope="module")
def cdr(tcga_directory):
    return create_study_tables(tcga_directory, clinical=CDR).clinical


@pytest.fixture(scope="module")
def all_tables(tcga_directory):
    """All tables, as `init` detects them."""
    run_cli("init", tcga_directory)
    study = Study(tcga_directory)
    validate_study(study)
    return study.tables


def test_cdr_workbook_matches_published_counts(cdr):
    assert (cdr.height, cdr["cancer_type"].n_unique(), cdr["redacted"].sum()) == (11_160, 33, 57)
    assert ((cdr["os_days"] == 0).sum(), cdr["os_days"].null_count()) == (108, 66)
    row = cdr.filter(patient="TCGA-OR-A5J1")["sex", "stage", "site", "age", "os_days", "pfs_days", "os_event"].row(0)
    assert row == ("male", "II", "OR", 58, 1355, 754, True)
    assert cdr.filter(cancer_type="OV")["stage"].count() > 570  # OV has only a clinical stage.


@pytest.mark.parametrize(
    ("name", "shared_count"),
    [
        ("clinical/Survival_SupplementalTable_S1_20171025_xena_sp.gz", 11_081),
        ("clinical/brca_data_clinical_patient.txt", 1083),
        ("clinical/lusc_gdc_clinical.tsv.gz", 504),
        ("features/luad.hifs.csv.gz", 444),
    ],
)
def test_other_clinical_files_agree_with_cdr(tcga_directory, cdr, name, shared_count):
    joined = create_study_tables(tcga_directory, clinical=name).clinical.join(cdr, on="patient", validate="1:1")
    assert joined.height == shared_count
    for column in ("cancer_type", "sex", "stage", "age", "os_event"):
        assert joined[column].eq_missing(joined[f"{column}_right"]).mean() > 0.97, column
    assert joined["os_days"].count() > 0.97 * shared_count
    assert joined["os_days"].is_close(joined["os_days_right"], rel_tol=0.001).mean() > 0.97


def test_init_detects_every_table_kind(all_tables):
    table_counts = {kind: len(specs) for kind, specs in all_tables.specs}
    assert table_counts == {
        "clinical": 4, "purity": 1, "features": 4, "expression": 2,
        "mutations": 4, "continuous": 3, "categorical": 2, "gene_sets": 1,
    }  # fmt: skip
    assert all_tables.specs.clinical[0].path == CDR


def test_feature_tables_share_607_features(all_tables):
    values, types, _ = all_tables.load_features()
    assert values.shape == (904 + 444 + 412 + 326, 1 + 607)
    assert "DENSITY [LYMPHOCYTE CELLS] IN [TUMOR]_HE" in values  # R rewrote the first table's names.
    assert dict(types.value_counts().rows()) == {None: 904, "LUAD": 444, "LUSC": 412, "SKCM": 326}


def test_feature_patients_join_cdr_and_purity(all_tables, cdr):
    patients = all_tables.load_features().values["patient"].to_list()
    rows = all_tables.get_clinical_rows(patients).with_columns(
        in_cdr=pl.col("patient").is_in(cdr.drop_nulls("os_days")["patient"].implode())
    )
    counts = rows.filter("in_cdr").group_by("cancer_type").agg(pl.len(), pl.col("purity").count()).sort("cancer_type")
    assert counts.rows() == [("BRCA", 903, 903), ("LUAD", 437, 424), ("LUSC", 406, 400), ("SKCM", 316, 311)]


def test_lymphocyte_density_correlates_with_cd3e_and_til_score(tcga_directory, all_tables):
    lusc = create_study_tables(tcga_directory, features="features/lusc.hifs.csv.gz").load_features().values
    density = lusc["DENSITY [LYMPHOCYTE CELLS] IN [TUMOR]_FFPE"].to_numpy()
    thorsson = all_tables.load_continuous_targets()[2]
    for matrix, name, patient_count, rho in (
        (all_tables.load_expression(), "CD3E", 410, 0.46),
        (thorsson, "TIL Regional Fraction", 325, 0.64),
    ):
        target = matrix.align_to_patients(lusc["patient"], [name])[:, 0]
        assert np.isfinite(target).sum() == patient_count
        assert spearmanr(density, target, nan_policy="omit").statistic == pytest.approx(rho, abs=0.015)


def test_targets_and_gene_sets_match_published_counts(all_tables):
    assert [len(matrix.names) for matrix in all_tables.load_continuous_targets()] == [22, 1, 28]
    np.testing.assert_allclose(all_tables.load_continuous_targets()[0].values.sum(axis=1), 1, atol=1e-4)
    assert all_tables.load_expression().align_to_patients(["TCGA-3C-AALI"], ["AAK1"]).item() == pytest.approx(-0.267)
    xena, thorsson = all_tables.load_categorical_targets()
    assert len(xena.patients) == thorsson.values["Immune Subtype"].count() == 9126
    sets = all_tables.load_gene_sets()
    assert (len(sets), len({gene for genes in sets.values() for gene in genes})) == (50, 4384)


def test_maf_and_matrix_agree_on_tp53(tcga_directory):
    maf = create_study_tables(tcga_directory, mutations="molecular/mc3_brca.excerpt.maf.gz").load_mutations()
    matrix = create_study_tables(tcga_directory, mutations="molecular/tcga-mutations-part2.txt.gz").load_mutations()
    maf_calls, matrix_calls = (source.align_to_patients(maf.patients, ["TP53"])[:, 0] for source in (maf, matrix))
    assert 0.3 < maf_calls.mean() < 0.4
    assert (maf_calls == matrix_calls)[np.isfinite(matrix_calls)].mean() > 0.97
    assert np.isnan(matrix.values).any()
