"""Derive the Vahadane target, measure the effect of normalisation, and run a permutation test on the TFE3 table.

python -m benchmarks.accuracy.nuclear_accuracy DATA
"""

import argparse
from pathlib import Path

import cv2
import numpy as np
import polars as pl

from histoatlas_core.imaging.stains.vahadane import TARGET, estimate_stains, normalize_stains
from histoatlas_core.prediction.classifier.training import ClassifierConfig, fit_classifier
from histoatlas_core.prediction.classifier.validation import build_training_masks, evaluate_predictions, predict_cases
from histoatlas_core.prediction.folds import assign_stratified_folds


def load_images(directory: Path) -> dict[str, np.ndarray]:
    return {file.stem: cv2.imread(str(file), cv2.IMREAD_COLOR_RGB) for file in sorted((directory / "images").iterdir())}


def report_target_stains(directory: Path) -> None:
    fits = [estimate_stains(rgb) for rgb in load_images(directory).values()]
    vectors, maxima = (np.median(part, axis=0) for part in zip(*fits, strict=True))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    print(f"Median of {len(fits)} fits: {vectors.round(4).tolist()}, maxima {maxima.round(4).tolist()}")
    print(f"The shipped target: {TARGET.vectors.tolist()}, maxima {TARGET.maxima.tolist()}")


def report_colour_variation(directory: Path) -> None:
    means = []
    for name, rgb in load_images(directory).items():
        nuclei = rgb[cv2.imread(str(directory / "instances" / f"{name}.png"), cv2.IMREAD_UNCHANGED) > 0]
        means.append([nuclei.mean(axis=0), normalize_stains(nuclei, estimate_stains(rgb)).mean(axis=0)])
    raw, normalised = np.std(means, axis=0, ddof=1).round(1).tolist()
    print(f"SD between {len(means)} slides of the nuclei's mean R, G and B: {raw} raw, {normalised} normalised")


def report_shuffled_labels(path: Path, shuffle_count: int) -> None:
    table, runs = pl.read_csv(path), []
    values, training = table[:, 5:].to_numpy(), (table["dataset"] == 1).to_numpy()
    for seed in range(shuffle_count):
        positive, folds = np.random.default_rng(seed).permutation(table["is_tfe3"] == 1), np.zeros(table.height, int)
        folds[training] = assign_stratified_folds(positive[training], 5, seed) + 1
        cases = pl.DataFrame({"positive": positive, "split": np.where(training, "cv", "external"), "fold": folds})
        cases = cases.with_columns(pl.col("fold").replace(0, None))
        models = [
            fit_classifier(values[rows], positive[rows], ClassifierConfig(tree_count=50, seed=seed))
            for rows in build_training_masks(cases)
        ]
        runs.append(evaluate_predictions(predict_cases(cases, models, [values] * len(models)))[0])
    summary = (
        pl.concat(runs)
        .group_by("split", "model", maintain_order=True)
        .agg(pl.col("auc", "youden").mean().round(3), intervals_above_chance=(pl.col("ci_low") > 0.5).sum())
    )
    print(
        f"Means of {shuffle_count} shuffles, with 50 trees. Chance is an AUC of 0.5 and a Youden index of 0\n{summary}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--shuffles", type=int, default=30)
    arguments = parser.parse_args()
    report_target_stains(arguments.data / "nuclei" / "brca_m2c")
    report_colour_variation(arguments.data / "nuclei" / "monuseg")
    report_shuffled_labels(arguments.data / "papers" / "tfe3" / "features.csv", arguments.shuffles)


if __name__ == "__main__":
    main()
