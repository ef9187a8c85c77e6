"""The nuclear feature family, and its bins inside a classifier."""

import shutil

import numpy as np
import polars as pl
import pytest
from PIL import Image

from histoatlas_assets.assets.prediction import classifier
from histoatlas_assets.errors import InputError
from histoatlas_assets.results.classifier_file import read_classifier
from histoatlas_core.features.nuclear import MEASURES, NUCLEAR
from histoatlas_core.prediction.classifier import training
from tests.support.in_process_runner import update_asset
from tests.support.studies import build_disc_mask, create_synthetic_study, read_result

FAMILIES = '[features]\nfamilies = ["nuclear"]\n'


def write_study(directory, areas_um2, patients, settings):
    """Write a study of imported nuclei with a mean area for each slide, in an out-of-domain cancer type."""
    directory.mkdir(exist_ok=True)
    Image.fromarray(build_disc_mask(320, 100)).save(directory / "mask.png")
    for name, area in areas_um2.items():
        rng = np.random.default_rng(area)
        x, y = rng.uniform(0, 320, (2, 300))
        shape = {"area_um2": rng.gamma(9, area / 9, 300), "eccentricity": rng.uniform(0, 0.9, 300)}
        pl.DataFrame({"x_um": x, "y_um": y, "cell_type": "tumor"} | shape).write_csv(directory / f"{name}.csv")
    rows = [f"{name}.svs,{patients.get(name, name)},KIRC,{name}.csv,mask.png,8" for name in areas_um2]
    (directory / "slides.csv").write_text("\n".join(["slide,patient,cancer_type,cells,tissue,tissue_mpp", *rows]))
    (directory / "histoatlas.toml").write_text(
        f'[slides]\nmanifest = "slides.csv"\n[qc]\nmin_tissue_mm2 = 0.01\n{FAMILIES}{settings}'
    )
    return directory


@pytest.fixture(scope="module")
def trained_study(tmp_path_factory):
    areas = {f"a{n}": 25 + n for n in range(4)} | {f"b{n}": 50 + n for n in range(4)} | {"second": 56, "giant": 900}
    settings = (
        '[tables]\nclinical = "clinical.csv"\n[classifier]\nlabel = "kind"\npositive = "b"\nfolds = 2\ntrees = 20\n'
    )
    study = write_study(tmp_path_factory.mktemp("slides"), areas, {"second": "b0"}, settings)
    (study / "clinical.csv").write_text("patient,kind\n" + "".join(f"{name},{name[0]}\n" for name in list(areas)[:8]))
    training_matrices, fitted_bins = [], []
    fit, learn_bins = training.fit_classifier, classifier.fit_nuclear_bins
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            training, "fit_classifier", lambda values, *rest: training_matrices.append(values) or fit(values, *rest)
        )
        patch.setattr(
            classifier, "fit_nuclear_bins", lambda *arguments: fitted_bins.extend(learn_bins(*arguments)) or fitted_bins
        )
        update_asset(study, "classifier")
    return study, training_matrices, fitted_bins


def read_nuclei(study, slide):
    key = read_result(study, "slides.parquet").filter(slide=slide)["key"].item()
    return read_result(study, f"slides/{key}/nuclear.parquet")


def compute_histogram(values, centres):
    nearest = np.abs(values.to_numpy().astype(np.float16)[:, None] - np.asarray(centres)).argmin(axis=1)
    return np.bincount(nearest, minlength=10) / len(values)


def test_slide_histograms_use_cohort_bins(trained_study):
    study, *_ = trained_study
    features, areas = (
        read_result(study, "features.parquet").filter(slide="b1.svs"),
        read_nuclei(study, "b1.svs")["area"],
    )
    centres = read_result(study, "nuclear_bins.parquet").filter(measure="area")["centre"]
    assert centres[-1] > 900
    assert features.select("^area_bin.*$").row(0) == pytest.approx(compute_histogram(areas, centres))
    assert features["area_mean"].item() == pytest.approx(pl.read_csv(study / "b1.csv")["area_um2"].mean())
    nulls = read_result(study, "null_features.parquet").filter(slide="b1.svs")
    assert nulls["reason"].to_list() == ["the slide has no image"] * 45


def test_fold_bins_are_fitted_to_training_patients_only(trained_study):
    study, training_matrices, fitted_bins = trained_study
    cases = read_result(study, "classifier/predictions.parquet").filter(model="forest", split="cv")
    for fold, values, bins in zip((1, 2, None), training_matrices, fitted_bins, strict=True):
        areas = [read_nuclei(study, slide)["area"] for slide in cases.filter(pl.col("fold").ne_missing(fold))["slide"]]
        assert values[:, :10] == pytest.approx(
            np.array([compute_histogram(slide_areas, bins[0]) for slide_areas in areas])
        )
        # k-means centres, weighted by their shares, average to the mean of exactly those nuclei.
        assert values[:, :10].mean(axis=0) @ bins[0] == pytest.approx(pl.concat(areas).mean(), rel=1e-4)


def test_second_slide_of_patient_is_scored_by_held_out_model(trained_study):
    predictions = read_result(trained_study[0], "classifier/predictions.parquet").filter(model="svm_linear")
    patient_rows = predictions.filter(patient="b0")
    assert (patient_rows["split"].to_list(), patient_rows["fold"].n_unique(), patient_rows["fold"].null_count()) == (
        ["cv", "new"],
        1,
        0,
    )
    assert predictions.filter(patient="giant")["label", "split", "fold"].row(0) == (None, "new", None)
    assert read_result(trained_study[0], "classifier/metrics.parquet")["n"].to_list() == [8] * 4


def test_saved_classifier_applies_its_stored_bins(trained_study, tmp_path):
    study = write_study(tmp_path, {"giant": 900, "large": 55, "small": 24}, {}, '[classifier]\nsaved = "saved"')
    shutil.copy(trained_study[0] / "results" / "classifier" / "classifier.safetensors", study / "saved")
    assert (read_classifier(study / "saved").bins[0] == trained_study[2][-1][0]).all()
    assert not update_asset(study, "classifier").get_task(classifier.classifier).measures["doubts"]
    actual, expected = (read_result(root, "classifier/predictions.parquet") for root in (study, trained_study[0]))
    assert actual.filter(patient="giant")["score"].to_numpy() == pytest.approx(
        expected.filter(patient="giant")["score"]
    )
    assert actual.filter(pl.col("patient") != "giant")["predicted"].to_list() == ["b", "a"] * 4
    assert read_result(study, "classifier/metrics.parquet").is_empty()

    with (study / "histoatlas.toml").open("a") as settings:
        settings.write("\n[nuclear]\nmax_gap_um = 100")
    (warning,) = update_asset(study, "classifier").get_task(classifier.classifier).measures["doubts"]
    assert "[nuclear] max_gap_um = 250.0, and this study has 100.0" in warning
    with pytest.raises(InputError, match="Add 'nuclear' to"):
        update_asset(study, "classifier", (study / "histoatlas.toml").read_text().replace(FAMILIES, ""))


def test_threshold_segmentation_gives_all_nuclear_features(tmp_path):
    study = create_synthetic_study(tmp_path, 1, 256, f'{FAMILIES}[models]\ncells = "threshold"')
    update_asset(study, "features")
    features, nuclei = read_result(study, "features.parquet"), read_nuclei(study, "s0.tiff")
    assert np.isfinite(features[[feature.name for feature in NUCLEAR]].to_numpy()).all()
    assert nuclei.columns == ["row", *MEASURES]
    assert nuclei["rMean"].null_count() == 0
    assert features["gMean_mean"].item() < features["rMean_mean"].item() < features["bMean_mean"].item()
    assert 20 < features["area_mean"].item() < 90
