"""The classifier asset, on precomputed features."""

import shutil

import numpy as np
import polars as pl
import pytest
from safetensors.numpy import save_file

from histoatlas_assets.assets.prediction.classifier import classifier
from histoatlas_assets.incremental.planner import Plan
from histoatlas_assets.study.study import Study
from tests.support.in_process_runner import update_asset
from tests.support.studies import read_result, run_cli

TABLES = '[tables]\nfeatures = "features.csv"\nclinical = "features.csv"\n[classifier]\n'
TRAINING = 'label = "subtype"\npositive = "TFE3"\nexternal = { column = "dataset", value = "2" }\ntrees = 20\n'


def write_study(directory, table, settings=TRAINING):
    directory.mkdir(exist_ok=True)
    table.write_csv(directory / "features.csv")
    (directory / "histoatlas.toml").write_text(TABLES + settings)
    return directory


def generate_noise_table(seed, patients=60, features=200):
    rng = np.random.default_rng(seed)
    return pl.DataFrame(rng.normal(size=(patients, features))).with_columns(
        patient=pl.Series([f"p{index:03}" for index in range(patients)]),
        subtype=pl.Series(rng.permutation(["TFE3", "clear"] * (patients // 2))),
        dataset=pl.Series([1, 1, 2] * (patients // 3)),
    )


@pytest.fixture(scope="module")
def paper_study(shared_data, tmp_path_factory):
    table = pl.read_csv(shared_data / "papers" / "tfe3" / "features.csv")
    study = write_study(tmp_path_factory.mktemp("paper"), table)
    run_cli("run", study, "--only", "classifier")
    return study, table


def test_published_feature_selection_and_external_aucs_are_reproduced(paper_study):
    features, metrics = (read_result(paper_study[0], f"classifier/{name}.parquet") for name in ("features", "metrics"))
    assert (features.height, (features["q_value"] < 0.05).sum()) == (150, 52)
    first = "ratio_bin3 distMin_bin5 rMean_mean minor_std rMean_std rMean_skewness area_bin5 ratio_std"
    assert " ".join(features.drop_nulls("mrmr_rank").sort("mrmr_rank")["feature"][:8]) == first
    external = metrics.filter(split="external").select("model", pl.col("auc", "ci_low", "ci_high").round(3))
    assert external.filter(model="svm_rbf").row(0)[1:] == (0.894, 0.797, 0.991)
    assert external.filter(model="svm_linear").row(0)[1:] == (0.842, 0.725, 0.959)
    assert metrics["split", "n"].rows() == [("cv", 100)] * 4 + [("external", 48)] * 4
    assert metrics["auc"].min() > 0.7


def test_saved_classifier_gives_same_scores_in_another_study(paper_study, tmp_path):
    trained, table = paper_study
    shutil.copy(trained / "results" / "classifier" / "classifier.safetensors", tmp_path / "kidney.safetensors")
    others = table.filter((pl.col("dataset") == 2) | (pl.col("row_id") == "iu_tr_01"))
    others = others.select("row_id", *reversed(table.columns[1:]))
    study = write_study(tmp_path, others, 'saved = "kidney.safetensors"\nlabel = "subtype"')
    assert "trained on 'iu_tr_01'" in update_asset(study, "classifier").get_task(classifier).measures["doubts"][0]
    for name in ("metrics", "predictions"):
        actual, expected = (
            read_result(root, f"classifier/{name}.parquet").filter(split="external") for root in (study, trained)
        )
        assert actual.drop("score", strict=False).equals(expected.drop("score", strict=False))
    assert actual["score"].to_numpy() == pytest.approx(expected["score"].to_numpy())

    write_study(tmp_path, others.drop("ratio_bin3"), 'saved = "kidney.safetensors"')
    assert "needs the feature 'ratio_bin3'" in run_cli("run", study, status=2)


def test_shuffled_labels_score_at_chance(tmp_path):
    """Choosing 5 of these 200 features before the split, and not inside each fold, gives AUCs of about 0.8."""
    runs = []
    for seed in range(7):
        study = write_study(tmp_path / str(seed), generate_noise_table(seed), TRAINING + "folds = 2\nselected = 5")
        update_asset(study, "classifier")
        runs.append(read_result(study, "classifier/metrics.parquet"))
    means = pl.concat(runs).group_by("model", "split").agg(pl.col("auc", "youden").mean())
    assert means.height == 8
    assert means["auc"].to_numpy() == pytest.approx(0.5, abs=0.15)
    assert means["youden"].to_numpy() == pytest.approx(0, abs=0.2)


def test_unlabelled_patients_are_predicted_and_leaking_feature_is_dropped(tmp_path):
    table = generate_noise_table(0, features=3).with_columns(fusion=(pl.col("subtype") == "TFE3").cast(int))
    table = table.with_columns(pl.col("column_0") + 9 * pl.col("fusion"), code=7 - pl.col("fusion"))
    truth = table["fusion"][:6].cast(pl.String)
    table = table.with_columns(pl.when(pl.int_range(pl.len()) >= 6).then("fusion"))
    study = write_study(tmp_path, table, 'label = "fusion"\npositive = 1\ntrees = 20\nfolds = 2')
    assert "'code'" in update_asset(study, "classifier").get_task(classifier).measures["doubts"][0]
    assert read_result(study, "classifier/features.parquet")["feature"].to_list() == [
        "column_0",
        "column_1",
        "column_2",
    ]
    new = read_result(study, "classifier/predictions.parquet").filter(split="new", model="svm_linear")
    assert new["label"].null_count() == 6
    assert new["predicted"].to_list() == truth.to_list()

    (study / "histoatlas.toml").write_text(TABLES + 'label = "fusion"\npositive = 0\ntrees = 20\nfolds = 2')
    assert Plan(Study(study)).get_task(classifier).is_pending


def test_multi_value_classes_with_external_cancer_type(tmp_path):
    grades = pl.Series(["G1", "G2", "G3", "G4", "GX"] * 12)
    table = (
        generate_noise_table(0, features=2)
        .drop("subtype")
        .with_columns(grade=grades, cancer_type=pl.format("T{}", "dataset"))
    )
    settings = 'label = "grade"\npositive = ["G3", "g4"]\nnegative = ["G1", "G2"]\nfolds = 2\ntrees = 20\n'
    update_asset(
        write_study(tmp_path, table, settings + 'external = { column = "cancer_type", value = "t2" }'), "classifier"
    )
    rows = read_result(tmp_path, "classifier/predictions.parquet").filter(model="forest")
    assert rows["label"].to_list() == ["G1 or G2", "G1 or G2", "G3 or G4", "G3 or G4", None] * 12
    assert rows["split"].eq("external").equals((table["dataset"] == 2) & (grades != "GX"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"subtype"', '"subtyp"', "Did you mean 'subtype'"),
        ('"TFE3"', '"TFE"', "Choose from 'TFE3', 'clear'"),
        ('"dataset"', '"cohort"', "external column = 'cohort'"),
        ('"2"', '"3"', "Choose from '1', '2'"),
        ('"subtype"\npositive = "TFE3"', '"patient"\npositive = "p001"', "needs two classes"),
        ('"dataset", value = "2"', '"subtype", value = "clear"', "0 'clear' patients to train on"),
        ("trees = 20", 'negative = "tfe3"', "'TFE3' as both"),
        ("trees = 20", 'families = ["nuclear"]', "has only 'ready_made'"),
        ('positive = "TFE3"', "", "set `label` and `positive`"),
        ("trees = 20", 'saved = "absent"', "is not a file"),
        ("trees = 20", 'saved = "features.csv"', "is damaged"),
        ("trees = 20", 'saved = "other.safetensors"', "is not a classifier"),
        ("trees = 20", 'saved = "results/classifier/classifier.safetensors"', "which a run replaces"),
    ],
)
def test_invalid_settings_are_rejected_before_any_result(tmp_path, old, new, message):
    study = write_study(tmp_path, generate_noise_table(0, features=2), TRAINING.replace(old, new))
    save_file({"weights": np.zeros(2)}, study / "other.safetensors")
    assert message in " ".join(run_cli("run", study, "--only", "classifier", status=2).split())
    assert not (study / "results").exists()
