"""The cluster list, and the page of one cluster: its profile, its members and its associations."""

from typing import Any

import polars as pl
from starlette.requests import Request
from starlette.responses import Response

from histoatlas_assets.explorer.association_charts import plot_enrichment_scores, plot_forest, to_linked_rows
from histoatlas_assets.explorer.pages import (
    RUN_COMMAND,
    build_url,
    get_cohort_labels,
    get_query_choice,
    get_results,
    render_empty_page,
    render_page,
)
from histoatlas_assets.explorer.patient_charts import (
    plot_cluster_survival,
    plot_embedding_by_group,
    select_clustered_patients,
)
from histoatlas_assets.queries.associations import load_tests
from histoatlas_assets.queries.patients import load_patients
from histoatlas_assets.queries.snapshot import ResultsSnapshot
from histoatlas_assets.reporting import formatting
from histoatlas_assets.reporting.chart_builders import PlotRow, plot_bars
from histoatlas_assets.reporting.chart_data import BLUE, LIGHT_GREY, VERMILION, AxisOptions, Chart
from histoatlas_core.cohort.selection import POOLED_COHORT, get_available_endpoints
from histoatlas_core.statistics.inference.findings import ENDPOINT_LABELS

_TAB = "Clusters"
_MAX_ROWS, _MAX_CATEGORIES, _MAX_SLIDES = 12, 6, 8
_COMPOSITION_COLUMNS = {"cancer_type": "Cancer type", "site": "Site", "stage": "Stage", "sex": "Sex"}
_CLUSTER_LABEL = pl.format("{}-{}", "level", "cluster")


def build_cluster_url(label: str, cancer_type: str) -> str:
    """Build a cluster's URL. ``cancer_type`` identifies an L2 cluster, and selects the tests of an L1 cluster."""
    return build_url("/cluster", id=label, cancer_type=cancer_type)


def _load_clusters(results: ResultsSnapshot) -> tuple[pl.DataFrame, pl.DataFrame] | None:
    """Load the cluster summary and the patients, or return None if there are no clusters."""
    summary, patients = results.read_table(results.paths.cluster_summary), load_patients(results)
    if summary is None or summary.is_empty() or patients is None or "l1" not in patients:
        return None
    return summary.with_columns(label=_CLUSTER_LABEL), patients


def _render_no_clusters_page(request: Request) -> Response:
    results = get_results(request)
    scores = results.read_table(results.paths.cluster_scores)
    if scores is not None and scores.height:
        reason = formatting.to_sentence_case(scores["status"][0])
        message = f"{reason}. The limits are under [clusters] in histoatlas.toml."
        return render_empty_page(request, _TAB, "The patients could not be clustered", message)
    message = "Clusters group the patients whose features are similar. Compute them with:"
    return render_empty_page(request, _TAB, "There are no clusters yet", message, f"{RUN_COMMAND} --only clusters")


def render_cluster_list(request: Request) -> Response:
    if (tables := _load_clusters(get_results(request))) is None:
        return _render_no_clusters_page(request)
    summary, patients = tables
    levels = {f"{level}/{name}": (level, name) for level, name in summary["level", "cancer_type"].iter_rows()}
    selected_level = get_query_choice(request, "among", levels)
    level, cancer_type = levels[selected_level]
    clusters = summary.filter(level=level, cancer_type=cancer_type)
    cohort = select_clustered_patients(patients, level, cancer_type)
    has_embedding = cohort["umap_x"].count() > 0
    return render_page(
        request,
        "clusters.html",
        tab=_TAB,
        selected_level=selected_level,
        levels={key: "L1: everyone" if level == "L1" else f"L2: {name}" for key, (level, name) in levels.items()},
        clusters=[row | {"href": build_cluster_url(row["label"], cancer_type)} for row in clusters.to_dicts()],
        embedding=plot_embedding_by_group(cohort, clusters["label"].to_list(), 400) if has_embedding else None,
    )


def _plot_profile(results: ResultsSnapshot, cluster: dict[str, Any]) -> Chart | None:
    """Plot the features whose mean z-score in the cluster is farthest from 0."""
    if (profiles := results.read_table(results.paths.cluster_profiles)) is None:
        return None
    profile = profiles.filter(**{name: cluster[name] for name in ("level", "cancer_type", "cluster")}).drop_nulls("z")
    extremes = profile.top_k(_MAX_ROWS, by=pl.col("z").abs()).sort("z", descending=True)
    rows = [
        PlotRow(
            formatting.format_feature_name(name),
            z_score,
            note=f"{formatting.format_number(median)} vs {formatting.format_number(cohort_median)}",
            href=build_url("/feature", name=name),
            colour=VERMILION if z_score > 0 else BLUE,
        )
        for name, z_score, median, cohort_median in extremes["feature", "z", "median", "cohort_median"].iter_rows()
    ]
    return plot_bars(rows, AxisOptions("Mean z-score of the members")) if rows else None


def _plot_composition(members: pl.DataFrame, column: str) -> Chart:
    counts = members[column].fill_null("Unknown").value_counts().sort("count", column, descending=[True, False])
    rows = [
        PlotRow(name, count / members.height, note=f"{count:,}")
        for name, count in counts.head(_MAX_CATEGORIES).iter_rows()
    ]
    if other_count := int(counts["count"][_MAX_CATEGORIES:].sum()):
        label = formatting.format_count(counts.height - _MAX_CATEGORIES, "other")
        rows.append(PlotRow(label, other_count / members.height, note=f"{other_count:,}", colour=LIGHT_GREY))
    return plot_bars(rows, AxisOptions("Share of the members", percent=True))


def _build_test_charts(results: ResultsSnapshot, label: str, cancer_type: str, endpoint: str) -> dict[str, Any]:
    """Build the chart of each cluster analysis, and its most common status for when it has no estimate."""
    survival, enrichment, gsea = (
        load_tests(results, analysis).filter(feature=label, cancer_type=cancer_type)
        for analysis in ("cluster_survival", "cluster_enrichment", "gsea")
    )
    models = to_linked_rows(survival.filter(target=endpoint))
    model_labels = [formatting.MODEL_LABELS[test["model"]] for test in models]
    traits, gene_sets = (
        to_linked_rows(tests.filter(status="ok").sort("p_value", -pl.col("effect").abs()).head(_MAX_ROWS))
        for tests in (enrichment, gsea)
    )
    gene_sets.sort(key=lambda test: -test["effect"])
    return {
        "hazard_chart": plot_forest(models, model_labels) if models else None,
        "logrank": next((test for test in models if test["logrank_p_value"] is not None), None),
        "enrichment": plot_forest(traits, map(formatting.format_target, traits)) if traits else None,
        "gsea": plot_enrichment_scores(gene_sets, [test["target"] for test in gene_sets]) if gene_sets else None,
        "missing_reasons": {"enrichment": enrichment["status"].mode().min(), "gsea": gsea["status"].mode().min()},
    }


def _get_clustering_scores(results: ResultsSnapshot, cluster: dict[str, Any]) -> dict[str, Any] | None:
    if (scores := results.read_table(results.paths.cluster_scores)) is None:
        return None
    chosen = scores.filter("chosen", level=cluster["level"], cancer_type=cluster["cancer_type"])
    return next(chosen.iter_rows(named=True), None)


def render_cluster_page(request: Request) -> Response:
    results, query = get_results(request), request.query_params
    if (tables := _load_clusters(results)) is None:
        return _render_no_clusters_page(request)
    summary, patients = tables
    label = query.get("id", "")
    in_scope = (pl.col("level") == "L1") | (pl.col("cancer_type") == query.get("cancer_type", ""))
    if (matches := summary.filter(in_scope, label=label)).is_empty():
        message = "Clusters are renumbered when the cohort changes. Choose one under Clusters."
        return render_empty_page(request, _TAB, "This study has no such cluster", message, status=404)
    cluster = matches.row(0, named=True)
    cohort = select_clustered_patients(patients, cluster["level"], cluster["cancer_type"])
    members = cohort.filter(group=label)
    cancer_types = get_cohort_labels([cluster["cancer_type"], *members["cancer_type"].unique()])
    cancer_type = get_query_choice(request, "cancer_type", cancer_types)
    endpoints = {name: ENDPOINT_LABELS[name] for name in get_available_endpoints(patients)}
    endpoint = get_query_choice(request, "endpoint", endpoints)
    default_column = "cancer_type" if cluster["cancer_type"] == POOLED_COHORT else "site"
    composition_column = get_query_choice(request, "part", _COMPOSITION_COLUMNS, default_column)
    return render_page(
        request,
        "cluster.html",
        tab=_TAB,
        label=label,
        cluster=cluster,
        cohort_size=cohort.height,
        clustering_scores=_get_clustering_scores(results, cluster),
        profile=_plot_profile(results, cluster),
        embedding=plot_embedding_by_group(cohort, [label], 310, "The rest") if cohort["umap_x"].count() else None,
        composition_columns=_COMPOSITION_COLUMNS,
        composition_column=composition_column,
        composition=_plot_composition(members, composition_column),
        cancer_types=cancer_types,
        cancer_type=cancer_type,
        is_pooled=cancer_type == POOLED_COHORT,
        endpoints=endpoints,
        endpoint=endpoint,
        survival_chart=plot_cluster_survival(results, label, cancer_type, endpoint) if endpoint else None,
        slides=members.drop_nulls("key").head(_MAX_SLIDES).to_dicts(),
        **_build_test_charts(results, label, cancer_type, endpoint),
    )
