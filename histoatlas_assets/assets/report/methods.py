"""The report's methods section, generated from the settings and models that produced the results."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import polars as pl

from histoatlas_assets.assets.cohort.features import PRECOMPUTED_FAMILY
from histoatlas_assets.assets.report.context import ReportContext, get_display_name
from histoatlas_assets.assets.slides.cells import cells
from histoatlas_assets.assets.slides.tissue_mask import tissue_mask
from histoatlas_assets.incremental.definition import AssetDefinition
from histoatlas_assets.reporting.findings import scan_tests
from histoatlas_assets.reporting.formatting import format_count, format_family_name
from histoatlas_core.cohort.covariates import MODEL_COVARIATES
from histoatlas_core.cohort.selection import MIN_SLIDES_FOR_TUMOR_CHECK, POOLED_COHORT
from histoatlas_core.imaging.qc.quality import MAX_MPP
from histoatlas_core.labels import LATTICE_UM


def join_names(names: Iterable[str]) -> str:
    *leading, last = names
    return f"{', '.join(leading)} and {last}" if leading else last


def _describe_segmentation(report: ReportContext, asset: AssetDefinition, keys: Collection[str]) -> str:
    sources: Counter[str] = Counter()
    for key in keys:
        if record := report.context.get_upstream(asset, key).record:
            if weights_hash := record.inputs.get("weights"):
                classes = ", ".join(record.measures["classes"]).replace("_", " ")
                model = get_display_name(record.measures["model"])
                sources[f"found by the model “{model}” ({weights_hash[:8]}; {classes})"] += 1
            else:
                sources["imported from a segmentation made elsewhere"] += 1
    return join_names(f"{source} on {format_count(count, 'slide')}" for source, count in sources.most_common())


def _describe_slides(report: ReportContext, slides: pl.DataFrame) -> Iterator[str]:
    qc, bands, passed = report.settings.qc, report.settings.bands, slides.filter(status="ok")["key"].to_list()
    criteria = [f"had under {qc.min_tissue_mm2:g} mm² of viable tissue"]
    if slides["mpp"].count():
        criteria += ["was not H&E", f"was coarser than {MAX_MPP:g} µm per pixel"]
        if qc.artefacts:
            criteria.append(
                f"had over {100 * qc.max_pen_fraction:g}% of its tissue under ink "
                f"or {100 * qc.max_blur_fraction:g}% out of focus"
            )
    if "out_of_domain_fraction" in slides and slides["out_of_domain_fraction"].count():
        criteria.append(
            f"had over {100 * qc.max_out_of_domain_fraction:g}% of its tissue unlike the tissue model’s training data "
            "(such tissue was not counted in any slide)"
        )
    yield f"A slide was excluded if it {', or '.join(criteria)}."
    min_tumor_fraction = report.settings.cohort.min_tumor_fraction
    if min_tumor_fraction and any(not report.study.slides[key].tissue for key in passed):
        yield (
            f"Where a model segmented at least {MIN_SLIDES_FOR_TUMOR_CHECK} slides of a cancer type, they were "
            f"excluded if their median tumour fraction was under {100 * min_tumor_fraction:g}% of the tissue."
        )
    if passed:
        yield f"Tissue classes were {_describe_segmentation(report, tissue_mask, passed)}."
        yield f"Nuclei were {_describe_segmentation(report, cells, passed)}."
        yield (
            f"On a grid of {LATTICE_UM:g} µm, the tumour’s front was its outer {bands.front_um:g} µm, and the near and "
            f"far bands reached {bands.near_um:g} and {bands.far_um:g} µm beyond it. Its boundary was where it touched "
            + ("other tissue." if bands.boundary == "tissue" else "anything else, lumina and cut edges included.")
        )


def _describe_features(report: ReportContext, features: dict[str, Any]) -> Iterator[str]:
    if not features["measured_count"]:
        return
    families = (
        format_count(count, f"{format_family_name(name).lower()} feature")
        for name, count in features["family_counts"].items()
    )
    yield f"The analysis used {join_names(families)}."
    if "landscape" in features["family_counts"]:
        patch_um = report.settings.landscape.patch_um
        yield f"Landscapes summarise the tumour, stroma and immune shares of {patch_um:g} µm patches of the tumour."
    if "structural" in features["family_counts"]:
        fields = report.settings.structural
        yield f"Structural axes were measured on {fields.min_fields} to {fields.max_fields} fields of each slide."
    if features["log_transformed_count"]:
        yield f"Of these, {features['log_transformed_count']:,} were transformed to log(1 + x)."
    if percent := report.settings.cohort.winsorize_percent:
        yield f"Each was winsorised at its outer {percent:g}% on either side."
    if features["family_counts"].keys() - {PRECOMPUTED_FAMILY}:
        yield "One slide represented each patient: a primary tumour if there was one, and then the largest."


def _describe_tests(report: ReportContext, analyses: Collection[str]) -> Iterator[str]:
    settings = report.settings.statistics
    if "cox" in analyses:
        yield (
            "Survival was modelled by Cox regression with Efron’s ties, giving hazard ratios per standard deviation "
            f"within cancer type (at least {settings.min_patients} patients and {settings.min_events} events). "
            f"Hazards were taken as not proportional where the Schoenfeld test gave p < {settings.ph_fail_p:g}."
        )
        if settings.wald_patients_per_term:
            yield (
                f"In an adjusted model with under {settings.wald_patients_per_term} patients per coefficient, Wald’s "
                "standard error was multiplied by √(1 + 1.5p/n), for p coefficients and n patients."
            )
    if "rmst" in analyses:
        horizons = sorted({task.inputs["horizon_days"] for task in report.list_completed_tasks("rmst")})
        yield (
            "Restricted mean survival time (RMST) was compared between patients above each feature’s median and the "
            f"rest, up to {' or '.join(f'{days:,.0f}' for days in horizons)} days or the end of follow-up, with "
            f"{settings.permutations:,} permutations."
        )
    if "spearman" in analyses:
        yield f"Numeric targets were tested by Spearman’s correlation, with {settings.permutations:,} permutations."
    if "categorical" in analyses:
        yield (
            "Groups were compared by the Mann-Whitney or Kruskal-Wallis test and, when adjusted, by a rank ANCOVA with "
            f"{settings.ancova_permutations:,} permutations."
        )
    if {"rmst", "spearman", "categorical"} & set(analyses):
        if settings.max_permutations > settings.permutations:
            yield "Tests at the permutation floor were repeated with more permutations."
        yield f"The intervals of resampled tests come from {settings.bootstraps:,} bootstraps (seed {settings.seed})."


def _describe_adjustment(report: ReportContext, analyses: Collection[str]) -> Iterator[str]:
    settings = report.settings.statistics
    tests = (scan_tests(report.get_output_paths(name).values()).filter(status="ok") for name in analyses)
    fitted_models = pl.concat(table.select("model", "covariates").unique() for table in tests).collect()
    described = set()
    for model, candidates in MODEL_COVARIATES.items():
        stored_covariates = " ".join(fitted_models.filter(model=model)["covariates"].drop_nulls())
        covariates = tuple(name for name in candidates if name in stored_covariates)
        if covariates and covariates not in described:
            described.add(covariates)
            yield f"The {model} model adjusted for {join_names(covariates)}."
    if described:
        percent = 100 * settings.max_covariate_missing
        yield f"A covariate was dropped in a cancer type where it was constant, or missing in over {percent:g}%."
    else:
        yield "No test was adjusted for a covariate."
    if POOLED_COHORT in report.cancer_types:
        yield "Pooled tests compared patients only within their cancer type."
    yield (
        "P-values were two-sided, and were corrected by the Benjamini-Hochberg method within each analysis, cancer "
        "type, model, family of features, and endpoint, table of numbers or grouping."
    )
    yield (
        f"Intervals cover {100 - 100 * settings.alpha:g}%. Evidence was graded strong at q < {settings.strong_q:g} "
        f"with at least {settings.strong_n} patients, and moderate at q < {settings.moderate_q:g} with at least "
        f"{settings.moderate_n}, if the effect was also large and precise enough."
    )


def _describe_clusters(report: ReportContext, analyses: Collection[str]) -> Iterator[str]:
    settings, measures = report.settings.clusters, report.get_measures("clusters")
    levels = [f"into {measures['l1_clusters']} over the whole cohort"] if measures.get("l1_clusters") else []
    if measures.get("l2_clusters"):
        levels.append(
            f"into {settings.l2_min_k} to {settings.l2_max_k} within each cancer type, by the elbow of the inertia"
        )
    if levels:
        yield (
            f"Patients were clustered by k-means on standardised features, with missing values imputed by the median: "
            f"{join_names(levels)}. "
            f"A cluster was stable if its mean Jaccard index over {settings.subsamples} subsamples of "
            f"{100 * settings.subsample_fraction:g}% reached {settings.stable_jaccard:g}. The map is a UMAP with "
            f"{settings.umap_neighbors} neighbours."
        )
    if "cluster_survival" in analyses:
        yield "Each cluster’s survival was compared with the rest by Cox regression."
    if "cluster_enrichment" in analyses:
        yield "Enrichment in a cluster was tested by Fisher’s test or, pooled, the Cochran-Mantel-Haenszel test."
    if "gsea" in analyses:
        sets = "the study’s gene sets" if report.settings.tables.gene_sets else "built-in, unvalidated signatures"
        gsea = report.settings.gsea
        yield f"GSEA tested {sets} with {gsea.permutations:,} permutations of the labels, at an FDR of {gsea.fdr:g}."


def describe_methods(
    report: ReportContext, features: dict[str, Any] | None, analyses: Collection[str]
) -> dict[str, str]:
    """Return the paragraphs by heading. ``analyses`` are those that produced at least one estimate."""
    slides = report.read_table("slide_table", report.paths.slide_table)
    paragraphs = {
        "Slides": _describe_slides(report, slides) if slides is not None and slides.height else (),
        "Features": _describe_features(report, features) if features else (),
        "Statistics": [*_describe_tests(report, analyses), *_describe_adjustment(report, analyses)] if analyses else (),
        "Clusters": _describe_clusters(report, analyses),
    }
    return {heading: text for heading, sentences in paragraphs.items() if (text := " ".join(sentences))}
