"""The gene list, and the page of one gene: the features associated with its mutation and its expression."""

from typing import Any

import polars as pl
from starlette.requests import Request
from starlette.responses import Response

from histoatlas_assets.explorer.association_charts import MODEL_CHOICES, plot_forest, to_linked_rows
from histoatlas_assets.explorer.pages import (
    RUN_COMMAND,
    build_search_filter,
    build_url,
    get_cohort_labels,
    get_pagination,
    get_query_choice,
    get_results,
    render_empty_page,
    render_page,
)
from histoatlas_assets.queries.associations import (
    GENE_ANALYSES,
    build_model_filter,
    count_findings_by_gene,
    get_q_threshold,
    load_tests,
)
from histoatlas_assets.reporting import formatting

_TAB = "Genes"
_MAX_ROWS = 12
_DIRECTION_ARROWS = {1: " ↑", -1: " ↓"}
"""A proportion of explained variance has no sign, so the row label shows the direction."""


def render_gene_list(request: Request) -> Response:
    genes = count_findings_by_gene(get_results(request))
    if genes.is_empty():
        message = "Set an expression table or a mutation table in [tables] in histoatlas.toml, and run:"
        command = f"{RUN_COMMAND} --only spearman,categorical"
        return render_empty_page(request, _TAB, "No gene has been tested yet", message, command)
    matches = genes.filter(build_search_filter(request, ["target"]))
    pagination = get_pagination(request, matches.height)
    return render_page(request, "genes.html", tab=_TAB, genes=pagination.get_rows(matches), pagination=pagination)


def _summarize_feature_associations(
    target_set: str, gene: str, tests: pl.DataFrame, cancer_type: str, model: str
) -> dict[str, Any]:
    selected = tests.filter(build_model_filter(model), cancer_type=cancer_type)
    p_values = pl.selectors.by_name("p_value", "p_analytic", require_all=False)
    strongest = to_linked_rows(selected.filter(status="ok").sort(p_values, "feature").head(_MAX_ROWS))
    labels = [
        formatting.format_feature_name(test["feature"]) + _DIRECTION_ARROWS.get(test.get("direction", 0), "")
        for test in strongest
    ]
    return {
        "chart": plot_forest(strongest, labels) if strongest else None,
        "estimate_count": selected["effect"].count(),
        "finding_count": None if model else selected["is_finding"].sum(),
        "missing_reason": selected["status"].mode().min(),
        "href": build_url("/associations", target=gene, target_set=target_set, cancer_type=cancer_type, model=model),
    }


def render_gene_page(request: Request) -> Response:
    results, gene = get_results(request), request.query_params.get("name", "")
    tests_by_set = {
        target_set: load_tests(results, analysis).filter(target=gene, target_set=target_set)
        for target_set, analysis in GENE_ANALYSES.items()
    }
    flags = pl.concat(tests.select("cancer_type", "is_finding", "is_most_adjusted") for tests in tests_by_set.values())
    if flags.is_empty():
        message = f"“{gene}” is not in the study's tables, or not among [statistics] genes in histoatlas.toml."
        return render_empty_page(request, _TAB, "This gene was not tested", message, status=404)
    cancer_types = get_cohort_labels(flags["cancer_type"].unique())
    cancer_type = get_query_choice(request, "cancer_type", cancer_types)
    model = get_query_choice(request, "model", MODEL_CHOICES)
    return render_page(
        request,
        "gene.html",
        tab=_TAB,
        name=gene,
        cancer_types=cancer_types,
        cancer_type=cancer_type,
        finding_counts={
            name: finding_count if estimate_count else None
            for name, finding_count, estimate_count in flags.group_by("cancer_type").sum().iter_rows()
        },
        models=MODEL_CHOICES,
        model=model,
        q_threshold=get_q_threshold(results, "categorical"),
        summaries={
            target_set: _summarize_feature_associations(target_set, gene, tests, cancer_type, model)
            for target_set, tests in tests_by_set.items()
        },
    )
