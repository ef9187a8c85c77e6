"""The cohort: one row per patient, with clinical values and the preprocessed features that the statistics use."""

from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from histoatlas_assets.assets.cohort.features import ID_COLUMNS, PRECOMPUTED_FAMILY, features, load_feature_definitions
from histoatlas_assets.assets.external_inputs import CLINICAL_TABLE, PURITY_TABLE
from histoatlas_assets.hashing import compute_fingerprint, hash_file
from histoatlas_assets.incremental.definition import (
    AssetCheck,
    AssetContext,
    AssetOutput,
    CheckResult,
    incremental_asset,
)
from histoatlas_assets.results.paths import ResultPaths
from histoatlas_assets.sources.tables.clinical.reader import extract_barcode_sites
from histoatlas_assets.study.slides import make_partition_key
from histoatlas_core.cohort.preprocessing import preprocess_features
from histoatlas_core.cohort.selection import (
    POOLED_COHORT,
    exclude_tumor_poor_types,
    get_exclusion_reason,
    harmonize_cancer_types,
    is_in_cancer_types,
    select_patient_slides,
)
from histoatlas_core.cohort.subsample import sample_features, sample_patients


class Cohort(NamedTuple):
    patients: pl.DataFrame
    """The clinical columns and ``slide``, sorted by ``patient``."""
    features: pl.DataFrame
    """The preprocessed features of the same rows, with no other columns."""


def load_cohort(context: AssetContext, cancer_type: str = POOLED_COHORT) -> Cohort:
    patients = pl.read_parquet(context.paths.cohort_patients, glob=False)
    values = pl.read_parquet(context.paths.cohort_features, glob=False).drop("patient")
    is_member = (patients["cancer_type"] == cancer_type) | (cancer_type == POOLED_COHORT)
    return Cohort(patients.filter(is_member), values.filter(is_member))


def _get_fingerprint_inputs(context: AssetContext) -> dict[str, Any]:
    tables = {kind: context.study.tables.get_fingerprint_inputs(kind) for kind in ("clinical", "purity")}
    sampling = {"dry_run_seed": context.settings.statistics.seed} if context.study.dry_run else {}
    # Format 1 fingerprints lack min_tumor_fraction. Omitting its default value keeps them valid.
    settings = context.settings.cohort
    tumor_limit = settings.model_dump(include={"min_tumor_fraction"}, exclude_defaults=True)
    return tables | sampling | settings.model_dump(exclude={"min_tumor_fraction"}) | tumor_limit


def _measure_tumor_fractions(context: AssetContext) -> pl.DataFrame:
    """Return the tumour's share of the tissue in each ``slide`` whose mask a model made."""
    names = [slide.name for slide in context.study.slides.values() if not slide.tissue]
    regions = pl.read_parquet(context.paths.regions, glob=False).filter(pl.col("slide").is_in(names))
    tumor_mm2, tissue_mm2 = (pl.col("area_mm2").filter(region=name).first() for name in ("tumor", "tissue"))
    return regions.group_by("slide").agg(tumor_fraction=tumor_mm2 / tissue_mm2)


def _build_candidates(
    context: AssetContext, slides: pl.DataFrame, feature_table: pl.DataFrame, precomputed_names: list[str]
) -> pl.DataFrame:
    """Return each row of ``feature_table`` as its ``row`` index, its clinical values and any ``left_out`` reason.

    A patient who has precomputed features and no usable slide gets an extra row with no slide.
    """
    rows = feature_table.select(*ID_COLUMNS).with_row_index("row")
    slide_rows = rows.join(slides["slide", "site", "tissue_area_mm2"], on="slide", validate="m:1")
    slide_rows = slide_rows.join(_measure_tumor_fractions(context), on="slide", how="left", validate="m:1")
    candidates = select_patient_slides(slide_rows, context.settings.unused_cancer_types)
    candidates = exclude_tumor_poor_types(candidates, context.settings.cohort.min_tumor_fraction)
    if precomputed_names:
        has_values = feature_table[precomputed_names].select(pl.any_horizontal(pl.all().is_not_null())).to_series()
        included = candidates.filter(pl.col("left_out").is_null())
        remaining = rows.filter(has_values).join(included, on="patient", how="anti")
        extra_rows = remaining.sort("row").unique("patient", keep="first").drop("slide")
        candidates = pl.concat([candidates, extra_rows], how="diagonal")
    tables = context.study.tables
    clinical = tables.get_clinical_rows(candidates["patient"].to_list())
    # The site comes from the clinical table, else the manifest, else the barcode.
    barcode_sites = extract_barcode_sites(candidates["patient"])
    clinical_sites = clinical["site"].set(clinical["site"].eq_missing(barcode_sites), None)
    return clinical.with_columns(
        *candidates["slide", "row"],
        cancer_type=harmonize_cancer_types(candidates["cancer_type"]),
        site=clinical_sites.fill_null(candidates["site"]).fill_null(barcode_sites),
        left_out=pl.lit(candidates["left_out"]).fill_null(get_exclusion_reason(tables.clinical)),
    )


def _exclude_unsampled_patients(candidates: pl.DataFrame, seed: int) -> pl.DataFrame:
    included = candidates.filter(pl.col("left_out").is_null())
    sample = sample_patients(included["patient", "cancer_type"].rows(), seed)
    reason = pl.when(~pl.col("patient").is_in(list(sample))).then(pl.lit("not in the dry run's sample"))
    return candidates.with_columns(pl.col("left_out").fill_null(reason))


def _select_raw_features(
    context: AssetContext, members: pl.DataFrame, feature_table: pl.DataFrame, definitions: pl.DataFrame
) -> pl.DataFrame:
    """Return the features of ``members``, with nulls for unusable slides and for out-of-domain histomics."""
    raw = feature_table.drop(*ID_COLUMNS)[members["row"]]
    precomputed_count = definitions.filter(family=PRECOMPUTED_FAMILY).height
    if slide_columns := raw.columns[: raw.width - precomputed_count]:
        raw = raw.with_columns(pl.when(members["slide"].is_not_null()).then(pl.selectors.by_name(slide_columns)))
    is_out_of_domain = members.select(is_in_cancer_types(context.settings.cohort.out_of_domain)).to_series()
    histomic_names = definitions.filter(family="histomics")["feature"]
    raw = raw.with_columns(pl.when(~is_out_of_domain).then(name) for name in histomic_names)
    return raw[sample_features(raw, context.settings.statistics.seed)] if context.study.dry_run else raw


def _check_has_patients(context: AssetContext) -> CheckResult:
    if not (context.study.slides or context.settings.tables.features):
        return CheckResult(True, "The study has only patches.")
    measures = context.measures
    exclusions = "".join(f" Left out, {reason}: {count}." for reason, count in measures["left_out"].items())
    if count := measures["without_usable_slide"]:
        exclusions += f" Patients whose slides all failed or were excluded: {count}."
    return CheckResult(measures["patients"] > 0, f"{measures['patients']} patients.{exclusions}")


def _check_join_coverage(context: AssetContext) -> CheckResult:
    tables, slide_patients = context.study.tables, {slide.patient for slide in context.study.slides.values()}
    joins, problems = tables.list_joins(slide_patients), []
    for kind in dict.fromkeys(join.kind for join in joins):
        kind_joins = [join for join in joins if join.kind == kind]
        matched_count = len({patient for join in kind_joins for patient in join.matched})
        patient_count = len(kind_joins[0].matched + kind_joins[0].missing)
        problems += [f"{join.path} matches no patient." for join in kind_joins if patient_count and not join.matched]
        if 2 * matched_count < patient_count:
            problems.append(f"[tables] {kind} covers only {matched_count} of {patient_count} patients.")
    summary = " ".join(problems) or ("Every table joins." if joins else "The study has no tables of patients.")
    return CheckResult(not problems, "\n".join([summary, *tables.describe_coverage(slide_patients)]))


@incremental_asset(
    deps=[features],
    external_inputs=[CLINICAL_TABLE, PURITY_TABLE],
    group_name="cohort",
    kinds={"polars", "parquet"},
    code_version=2,
    fingerprint_inputs=_get_fingerprint_inputs,
    checks=[
        AssetCheck("has_patients", "At least one patient remains after the exclusions.", _check_has_patients),
        AssetCheck(
            "join_coverage",
            "Each table matches a patient, and each kind of table matches at least half of them.",
            _check_join_coverage,
        ),
    ],
    columns={
        "patient": "The id by which slides and tables are joined",
        "cancer_type": "Patients are compared only within it",
        "slide": "The slide that represents the patient; null with only precomputed features",
        "age": "In years",
        "sex": "female or male",
        "stage": "I to IV: the pathological stage, else the clinical one",
        "site": "The tissue source site",
        "purity": "The tumour fraction of the sample, from 0 to 1",
        "os_days": "Follow-up for overall survival; likewise pfs_, dss_ and dfs_",
        "os_event": "Whether follow-up ended in death",
    },
)
def cohort(context: AssetContext, output_directory: Path) -> AssetOutput:
    """One row is a patient, with one slide's features and any precomputed ones, after log1p and winsorising."""
    feature_table, definitions = pl.read_parquet(context.paths.features, glob=False), load_feature_definitions(context)
    slides = pl.read_parquet(context.paths.slide_table, glob=False)
    precomputed_names = definitions.filter(family=PRECOMPUTED_FAMILY)["feature"].to_list()
    candidates = _build_candidates(context, slides, feature_table, precomputed_names)
    if context.study.dry_run:
        candidates = _exclude_unsampled_patients(candidates, context.settings.statistics.seed)
    members = candidates.filter(pl.col("left_out").is_null()).sort("patient")
    patients, raw = members.drop("row", "left_out"), _select_raw_features(context, members, feature_table, definitions)
    logged_names = definitions.filter("logged")["feature"].to_list()
    values = preprocess_features(raw, logged_names, context.settings.cohort.winsorize_percent)
    excluded = candidates.drop_nulls("left_out").select(*ID_COLUMNS, reason="left_out").sort("slide", "patient")

    outputs = ResultPaths(output_directory)
    outputs.cohort_directory.mkdir()
    patients.write_parquet(outputs.cohort_patients)
    patients.select("patient").hstack(values).write_parquet(outputs.cohort_features)
    patients.select("patient").hstack(raw).write_parquet(outputs.cohort_raw_features)
    excluded.write_parquet(outputs.cohort_left_out)
    cancer_types = sorted(patients["cancer_type"].unique())
    if len(cancer_types) > 1:
        cancer_types.append(POOLED_COHORT)
    measures = {
        "patients": patients.height,
        "cancer_types": {make_partition_key(name): name for name in cancer_types},
        "left_out": dict(excluded["reason"].value_counts().sort("reason").iter_rows()),
        "without_usable_slide": len(set(slides["patient"]) - set(candidates["patient"])),
    }
    file_hashes = map(hash_file, (outputs.cohort_patients, outputs.cohort_features, outputs.cohort_raw_features))
    digest = compute_fingerprint(*file_hashes, definitions["family"].to_list())
    return AssetOutput(outputs.to_relative_paths(outputs.cohort_directory), measures, digest)
