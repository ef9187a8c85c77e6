"""Expression, mutations, other targets and gene sets."""

import numpy as np
import polars as pl
import pytest

from histoatlas_assets.errors import InputError
from tests.support.tables import convert_matrix_to_dict, create_study_tables, get_error_message, write_and_read_tables

A, B, C = "TCGA-AA-0001", "TCGA-AA-0002", "TCGA-AA-0003"
MAF = "Hugo_Symbol\tVariant_Classification\tTumor_Sample_Barcode\n"


def test_expression_uses_primary_tumour_and_excludes_normal_tissue(tmp_path):
    text = f"gene\t{A}-11A\t{A}-06A\t{B}-06A\t{B}-01A\t{B}-01B\t{C}-11A\nTP53\t9.5\t1.5\t9.5\t2\t3\t9.5\n"
    tables = write_and_read_tables(tmp_path, "expression", text)
    assert convert_matrix_to_dict(tables.load_expression()) == {A: {"TP53": 1.5}, B: {"TP53": 2.5}}
    coverage = "\n".join(tables.describe_coverage([A, C]))
    for part in ("matches 1 of 2", f"not in the table (1): '{C}'", f"only in the table (1): '{B}'"):
        assert part in coverage
    assert "normal tissue (2)" in coverage
    assert f"later tumour than the one used (1): '{B}-06A'" in coverage


@pytest.mark.parametrize(
    "text",
    [
        f"patient,sample,x\n{A},{A}-11A,9\n{A},{A}-01A,1\n",
        f"patient,sample_type,x\n{A},Solid Tissue Normal,9\n{A},Primary Tumor,1\n",
    ],
)
def test_normal_tissue_is_detected_from_secondary_column(tmp_path, text):
    assert convert_matrix_to_dict(write_and_read_tables(tmp_path, "continuous", text).load_continuous_targets()[0]) == {
        A: {"x": 1}
    }


@pytest.mark.parametrize(
    "text",
    [
        "gene,P1,P2\nTP53,1.5,2\nCD3E,3,4\n",
        "patient,TP53,CD3E\nP1,1.5,3\nP2,2,4\n",
        ",P1,P2\ntp53,1.5,2\nCD3E,3,4\n",
        "gene,P1,P2\nTP53,1.5,2\nCD3E,3,4\nSource: registry\n",
        ",TP53,CD3E\nP1,1.5,3\nP2,2,4\n",
        "sample,P1,P2\nTP53|7157,1.5,2\nCD3E|916,3,4\n?|100130426,5,6\n",
        "gene_id,P1,P2\nENSG00000141510.16,1.5,2\nENSG00000198851,3,4\n",
        "Entrez_Gene_Id,P1,P2\n7157,1.5,2\n916,3,4\n",
        "Hugo_Symbol,Entrez_Gene_Id,P1,P2\nTP53,7157,1.5,2\n,916,3,4\nTP53,1,0.1,0.2\n",
        "patient,age,TP53,CD3E,os_days\nP1,50,1.5,3,7\nP2,60,2,4,8\n",
    ],
)
def test_expression_accepts_both_orientations_and_all_id_types(tmp_path, text):
    expected = {"P1": {"CD3E": 3, "TP53": 1.5}, "P2": {"CD3E": 4, "TP53": 2}}
    assert convert_matrix_to_dict(write_and_read_tables(tmp_path, "expression", text).load_expression()) == expected


def test_parquet_matrix_equals_csv_matrix(tmp_path):
    frame = pl.DataFrame({"gene": ["TP53", "CD3E"], "P1": [1.5, None], "P2": [2, 4]})
    frame.write_parquet(tmp_path / "a.parquet")
    expected = convert_matrix_to_dict(
        write_and_read_tables(tmp_path, "expression", frame.write_csv()).load_expression()
    )
    assert convert_matrix_to_dict(create_study_tables(tmp_path, expression="a.parquet").load_expression()) == expected
    assert expected["P1"] == {"CD3E": None, "TP53": 1.5}


def test_ambiguous_orientation_is_resolved_by_option_or_known_patients(tmp_path):
    text = ",a,b\nx,1.5,2\ny,3,4\n"
    assert 'patients = "rows"' in get_error_message(tmp_path, "expression", text)
    assert write_and_read_tables(tmp_path, "expression", text, patients="rows").load_expression().patients == ["x", "y"]
    (tmp_path / "clinical.csv").write_text("patient,age\na,50\n")
    assert create_study_tables(
        tmp_path, expression="table.csv", clinical="clinical.csv"
    ).load_expression().patients == ["a", "b"]


def test_counts_are_converted_to_log_cpm_over_all_genes(tmp_path):
    text = "gene,P1,P2\nTP53,100,1000\nCD3E,300,3000\n__no_feature,600,0\n"
    matrix = write_and_read_tables(tmp_path, "expression", text, columns="TP53").load_expression()
    np.testing.assert_allclose(matrix.values, np.log2([[250_001], [250_001]]), rtol=1e-6)
    assert convert_matrix_to_dict(write_and_read_tables(tmp_path, "expression", text, scale="log").load_expression())[
        "P1"
    ] == {"CD3E": 300, "TP53": 100}
    linear = write_and_read_tables(tmp_path, "expression", "gene,P1,P2\nTP53,0.5,4095\n").load_expression()
    np.testing.assert_allclose(linear.values[:, 0], [np.log2(1.5), 12], rtol=1e-6)


def test_unmapped_gene_ids_require_gene_ids_option(tmp_path):
    text = "gene,P1\nENSMUSG00000059552.1,1.5\n"
    assert "'ENSMUSG00000059552.1' cannot be mapped" in get_error_message(tmp_path, "expression", text)
    (tmp_path / "map.tsv").write_text("Ensembl_ID\tsymbol\nENSMUSG00000059552.7\tTrp53\n")
    assert write_and_read_tables(tmp_path, "expression", text, gene_ids="map.tsv").load_expression().names == ["Trp53"]


def test_expression_with_short_row_is_rejected(tmp_path):
    assert "'TP53' has too few cells" in get_error_message(
        tmp_path, "expression", "gene,P1,P2\nTP53,1\nCD3E,1,2\nKRAS,1,2\n"
    )


def test_expression_tables_merge_and_align(tmp_path):
    tables = write_and_read_tables(
        tmp_path, "expression", "gene,P1,P2\nTP53,1.5,2\n", "patient,TP53,CD3E\nP2,9,4\nP3,5,6\n"
    )
    matrix = tables.load_expression()
    aligned = matrix.align_to_patients(["P3", "nobody", "p2", "P1"], ["TP53", "absent", "CD3E"])
    np.testing.assert_array_equal(aligned, [[5, np.nan, 6], [np.nan] * 3, [2, np.nan, 4], [1.5, np.nan, np.nan]])
    assert (aligned.dtype, matrix.filter_present_names(["absent", "CD3E"])) == (np.float32, ["CD3E"])
    assert "conflict with an earlier table, for patients (1): 'P2'" in tables.describe_coverage([])[-1]


def test_maf_counts_protein_changes_in_selected_tumour(tmp_path):
    calls = [
        ("TP53", "Missense_Mutation", f"{A}-01A"),
        ("KRAS", "Frame_Shift_Del", f"{A}-01B"),
        ("EGFR", "Missense_Mutation", f"{A}-06A"),
        ("TP53", "Silent", f"{B}-01A"),
        ("KRAS", "3'UTR", f"{B}-01A"),
        ("TP53", "Missense_Mutation", f"{C}-11A"),
    ]
    matrix = write_and_read_tables(
        tmp_path, "mutations", "#version 2.4\n" + MAF + "".join("\t".join(call) + "\n" for call in calls)
    ).load_mutations()
    assert convert_matrix_to_dict(matrix) == {A: {"KRAS": 1, "TP53": 1}, B: {"KRAS": 0, "TP53": 0}}
    assert np.isnan(matrix.align_to_patients([C])).all()


def test_filtered_maf_calls_are_ignored(tmp_path):
    rows = [f"TP53\tSplice_Site\t{A}\tPASS", f"KRAS\tSplice_Site\t{A}\toxog,wga", f"KRAS\tSplice_Site\t{B}\twga"]
    text = "\n".join([MAF.strip() + "\tFILTER", *rows, f"TP53\tSplice_Site\t{C}\tnonpreferredpair\n"])
    assert convert_matrix_to_dict(write_and_read_tables(tmp_path, "mutations", text).load_mutations()) == {
        A: {"KRAS": 0, "TP53": 1},
        B: {"KRAS": 1, "TP53": 0},
    }


@pytest.mark.parametrize("flag", ["pass.", "ＰＡＳＳ", "wga, native_wga_mix"])
def test_passing_filter_is_recognized_in_any_spelling(tmp_path, flag):
    text = f"{MAF.strip()}\tFILTER\nTP53\tSplice_Site\t{A}\t{flag}\n"
    assert write_and_read_tables(tmp_path, "mutations", text).load_mutations().patients == [A]


def test_merged_mafs_impute_wild_type_only_for_maf_genes(tmp_path):
    mafs = f"{MAF}TP53\tSplice_Site\t{A}\n", f"{MAF}KRAS\tSplice_Site\t{B}\n"
    assert convert_matrix_to_dict(
        write_and_read_tables(tmp_path, "mutations", *mafs, f"patient,EGFR\n{A},1\n{B},NS\n").load_mutations()
    ) == {
        A: {"EGFR": 1, "KRAS": 0, "TP53": 1},
        B: {"EGFR": None, "KRAS": 1, "TP53": 0},
    }


@pytest.mark.parametrize(
    "text",
    [
        "patient,TP53,KRAS,remarks\nP1,1,0,checked\nP2,,1,\n",
        "STUDY_ID,SAMPLE_ID,TP53,KRAS\nx,P1,R175H X224_splice,G12=\nx,P2,NS,LMdel\n",
        "gene,P1,P2\nTP53,Mut,NA\nKRAS,wt,TRUE\n",
    ],
)
def test_unsequenced_matrix_cell_is_nan(tmp_path, text):
    expected = {"P1": {"KRAS": 0, "TP53": 1}, "P2": {"KRAS": 1, "TP53": None}}
    assert convert_matrix_to_dict(write_and_read_tables(tmp_path, "mutations", text).load_mutations()) == expected


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("patient,TP53\nP1,1\nP2,maybe\n", "column 'TP53', row 'P2': 'maybe'"),
        ("patient,TP53\nP1,-2\n", "'-2' is not 1"),
        (f"{MAF}TP53\tOdd\t{A}\n", "'Odd' is not a known variant class"),
        (f"{MAF.strip()}\tFILTER\nTP53\tSilent\t{A}\tok\n", "no call has FILTER = PASS"),
        ("patient,gene\nP1,TP53\n", "no column 'Variant_Classification'"),
    ],
)
def test_unknown_mutation_call_is_rejected(tmp_path, text, expected_message):
    assert expected_message in get_error_message(tmp_path, "mutations", text)


def test_same_gene_in_several_tables_gives_separate_targets(tmp_path):
    for name, value in (("rna", 7.5), ("calls", 1), ("copies", -1), ("protein", 0.25)):
        (tmp_path / f"{name}.csv").write_text(f"patient,TP53\nP1,{value}\n")
    tables = create_study_tables(
        tmp_path, expression="rna.csv", mutations="calls.csv", continuous=["copies.csv", "protein.csv"]
    )
    matrices = [tables.load_expression(), tables.load_mutations(), *tables.load_continuous_targets()]
    actual = {matrix.target_set: matrix.align_to_patients(["P1"], ["TP53"]).item() for matrix in matrices}
    assert actual == {"expression": 7.5, "mutations": 1, "copies": -1, "protein": 0.25}


def test_tables_with_same_columns_and_disjoint_patients_form_one_set(tmp_path):
    (matrix,) = write_and_read_tables(
        tmp_path, "continuous", "patient,x,OS Time\nP1,1,5\n", "patient,x\nP2,2\n"
    ).load_continuous_targets()
    assert (matrix.target_set, convert_matrix_to_dict(matrix)) == ("continuous", {"P1": {"x": 1}, "P2": {"x": 2}})


def test_category_spellings_are_harmonized(tmp_path):
    text = (
        "patient,subtype,grade,ER,drug,size,Notes\nP1,Basal,1,+,None,1.5,a\nP2,ｂasal. ,1.0,-,NA,2,\nP3,Basal,2,,x,3,\n"
    )
    (groups,) = write_and_read_tables(tmp_path, "categorical", text).load_categorical_targets()
    assert groups.names == ["subtype", "grade", "ER", "drug"]
    assert groups.align_to_patients(["P2", "nobody", "P1"]).rows() == [
        ("Basal", "1", "-", None),
        (None,) * 4,
        ("Basal", "1", "+", "None"),
    ]
    assert groups.align_to_patients(["P3"], ["absent", "grade"]).rows() == [(None, "2")]


def test_conflicting_categories_are_rejected_or_null(tmp_path):
    assert "'P1' has 'a', 'b'" in get_error_message(tmp_path, "categorical", "patient,group\nP1,a\nP1,b\n")
    tables = write_and_read_tables(
        tmp_path, "categorical", f"sample,group\n{A}-01A,a\n{A}-01B,b\n{B}-01A,a\n{B}-06A,b\n"
    )
    assert tables.load_categorical_targets()[0].align_to_patients([A, B])["group"].to_list() == [None, "a"]
    assert f"samples disagree on 'group' (1): '{A}'" in tables.describe_coverage([])[-1]


def test_gene_sets_map_to_symbols_and_must_overlap_expression(tmp_path):
    tables = write_and_read_tables(
        tmp_path, "gene_sets", "ONE\tabout\tTP53\tcd3e\tTP53\t\r\n\nTWO\t\t7157\t916\n", name="sets.gmt"
    )
    assert tables.load_gene_sets() == {"ONE": ["TP53", "CD3E"], "TWO": ["TP53", "CD3E"]}
    (tmp_path / "rna.csv").write_text("gene,P1\n201746_at,1.5\n")
    with pytest.raises(InputError, match=r"no gene is in rna.csv.*'TP53'.*'201746_at'"):
        create_study_tables(tmp_path, gene_sets="sets.gmt", expression="rna.csv").validate_tables([])
    assert "no gene set" in get_error_message(tmp_path, "gene_sets", "ONE,about,TP53\n")
    assert "defined twice" in get_error_message(tmp_path, "gene_sets", "ONE\t\tTP53\n", "ONE\t\tKRAS\n")
