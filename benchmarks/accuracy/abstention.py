"""Tumour detection and abstention on held-out slides, by whether their cancer type was left out of training.

    python -m benchmarks.accuracy.abstention DATA [--model NAME]

DATA holds tissue/atlas and tissue/pan_cancer (docs/models/training.md). The error of a tile is the share of its tissue
on the wrong side of tumour against non-tumour, given its one model-assigned label.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import polars as pl

from histoatlas_assets.sources.models.registry import find_model
from histoatlas_assets.training.label_mapping import LabelTarget
from histoatlas_assets.training.labelled_sets import read_set
from histoatlas_assets.training.recipe import read_recipe
from histoatlas_assets.training.tile_sets import read_model_labels
from histoatlas_core.labels import Tissue
from histoatlas_core.segmentation.out_of_domain import ScoresNovelty, mask_out_of_domain
from histoatlas_core.segmentation.stain_scaling import build_stain_scaler

_SCORED_LABELS = ("tumour", "normal", "stroma", "inflamed_stroma", "lymphoid", "necrosis")


def find_left_out_patients(held_out: list[str]) -> set[str]:
    """Return the held-out patients whose cancer type no training patient has."""
    patients = read_model_labels().filter(~pl.col("cancer_type").str.ends_with("unspecified"))
    is_left_out = pl.col("patient_id").is_in(held_out).all().over("cancer_type")
    return set(patients.filter(is_left_out)["patient_id"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="compact")
    arguments = parser.parse_args()
    segmenter = find_model(arguments.model, "tissue", Path()).load_segmenter()
    specs = [spec for spec in read_recipe().tissue.sets if spec.name in ("atlas", "pan_cancer")]
    left_out, by_patient, rows = find_left_out_patients(specs[0].hold_out), defaultdict(list), []
    for spec in specs:
        for example in read_set(arguments.data, spec, LabelTarget("tissue", segmenter.classes, segmenter.mpp))[1]:
            by_patient[example.patient].append(example)
    for patient, examples in by_patient.items():
        scale_stain = build_stain_scaler([example.rgb for example in examples])
        for example in (example for example in examples if example.stratum in _SCORED_LABELS):
            if isinstance(segmenter, ScoresNovelty):
                values = segmenter.segment_with_novelty(scale_stain(example.rgb))
                codes, is_dropped = values[..., 0], mask_out_of_domain(values).out_of_domain
            else:
                codes = segmenter(scale_stain(example.rgb))
                is_dropped = codes < 0
            is_tissue = codes != Tissue.whitespace
            pixels = {"is_tumor": codes[is_tissue] == Tissue.tumor, "is_dropped": is_dropped[is_tissue]}
            group = "left-out type" if patient in left_out else "familiar"
            rows.append(pl.DataFrame(pixels).with_columns(group=pl.lit(group), label=pl.lit(example.stratum)))
    table, is_dropped = pl.concat(rows), pl.col("is_dropped")
    is_wrong = pl.col("is_tumor") != (pl.col("label") == "tumour")
    shares = table.group_by("group", "label").agg(called_tumor=(pl.col("is_tumor") & ~is_dropped).mean())
    errors = table.group_by("group").agg(
        dropped=is_dropped.mean(),
        error_retained=is_wrong.filter(~is_dropped).mean(),
        error_dropped=is_wrong.filter(is_dropped).mean(),
    )
    with pl.Config(tbl_rows=-1, float_precision=3):
        print(f"Left-out types: {', '.join(sorted(left_out))}", shares.sort("group", "label"), errors, sep="\n")


if __name__ == "__main__":
    main()
