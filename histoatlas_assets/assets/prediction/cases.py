"""The labelled rows of ``features.parquet``. Unlike the cohort, they include patients who have no survival data."""

from collections.abc import Sequence

import polars as pl

from histoatlas_assets.incremental.definition import AssetContext
from histoatlas_assets.study.labels import BinaryClasses
from histoatlas_core.cohort.subsample import sample_patients


def load_labelled_rows(
    context: AssetContext, classes: BinaryClasses | None, feature_names: Sequence[str]
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return each row's identifiers, slide attributes and ``positive`` label; and its raw values of the features.

    In a dry run, only a sample of the patients keep their label.
    """
    table = pl.read_parquet(context.paths.features, glob=False)
    slides = pl.read_parquet(context.paths.slide_table, glob=False).select("slide", "key", "site", "tissue_area_mm2")
    rows = table["slide", "patient", "cancer_type"].join(slides, "slide", "left", validate="m:1", maintain_order="left")
    labels = classes.get_patient_labels(context.study, rows["patient"]) if classes else pl.lit(None, pl.Boolean)
    rows = rows.with_columns(positive=labels)
    if context.study.dry_run:
        labelled_patients = rows.drop_nulls("positive")["patient", "cancer_type"].rows()
        sample = sample_patients(labelled_patients, context.settings.statistics.seed)
        rows = rows.with_columns(pl.when(pl.col("patient").is_in(list(sample))).then("positive"))
    return rows, table[list(feature_names)].cast(pl.Float64)


def find_label_leaking_features(features: pl.DataFrame, labels: pl.Series) -> list[str]:
    """Return the columns that are a numeric encoding of the binary ``labels``."""
    pairs = (pl.DataFrame({"value": feature, "label": labels}).drop_nulls() for feature in features)
    return [
        name
        for name, pair in zip(features.columns, pairs, strict=True)
        if pair["value"].n_unique() == 2 and pair["label"].n_unique() == pair.n_unique() == 2
    ]
