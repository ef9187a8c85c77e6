"""The associations page: all tests of an analysis, as a volcano plot and a table."""

import polars as pl
from starlette.requests import Request
from starlette.responses import Response

from histoatlas_assets.explorer.association_charts import MODEL_CHOICES, TIER_RANK, plot_volcano, to_linked_rows
from histoatlas_assets.explorer.pages import (
    PAGE_SIZE,
    RUN_COMMAND,
    build_csv_response,
    build_url,
    get_cohort_labels,
    get_pagination,
    get_query_choice,
    get_results,
    get_search_terms,
    render_empty_page,
    render_page,
)
from histoatlas_assets.queries.associations import (
    DERIVED_COLUMNS,
    build_model_filter,
    get_distinct_values,
    get_q_threshold,
    load_tests,
)
from histoatlas_assets.queries.snapshot import ResultsSnapshot
from histoatlas_assets.reporting import formatting
from histoatlas_core.statistics.inference.findings import ENDPOINT_LABELS, EVIDENCE_TIERS, HYPOTHESIS_COLUMNS

_EVIDENCE_CHOICES = {
    "": "Any",
    "found": "Findings",
    "strong": "Strong",
    "moderate": "Moderate or better",
    "suggestive": "Suggestive or better",
    "insufficient": "Insufficient",
    "none": "No estimate",
}
_MODEL_CHOICES = MODEL_CHOICES | {"all": "All three"}
_SORT_COLUMNS = ("p_value", "feature", "target", "cancer_type", "model", "n", "effect", "q_value", "evidence")


def _build_term_filter(results: ResultsSnapshot, analysis: str, term: str) -> pl.Expr:
    """Match a search term against stored and displayed names. Searching distinct names is faster than all rows."""
    conditions = []
    for column in (*HYPOTHESIS_COLUMNS, "cluster_name", "group"):
        labels = ENDPOINT_LABELS if column == "target" else {}
        names = get_distinct_values(results, analysis, column)
        if matches := [name for name in names if term in f"{name} {labels.get(name, '')}".lower()]:
            conditions.append(pl.col(column).is_in(matches))
    return pl.any_horizontal(False, *conditions)


def _build_evidence_filter(choice: str) -> pl.Expr:
    if choice == "found":
        return pl.col("is_finding")
    if choice == "none":
        return pl.col("effect").is_null()
    tiers = [choice] if choice == EVIDENCE_TIERS[-1] else EVIDENCE_TIERS[: EVIDENCE_TIERS.index(choice) + 1]
    return pl.col("effect").is_not_null() & pl.col("evidence").is_in(tiers)


def _filter_tests(request: Request, analysis: str) -> pl.LazyFrame:
    """Apply the request's filters. The ``index`` column is the row number in the unfiltered table."""
    results = get_results(request)
    tests = load_tests(results, analysis)
    conditions = [_build_term_filter(results, analysis, term) for term in get_search_terms(request)]
    for column in ("cancer_type", "feature_family", "feature", "target", "target_set"):
        if value := request.query_params.get(column):
            conditions.append(pl.col(column) == value if column in tests else pl.lit(False))
    if (model := get_query_choice(request, "model", _MODEL_CHOICES)) != "all":
        conditions.append(build_model_filter(model))
    if evidence := get_query_choice(request, "evidence", _EVIDENCE_CHOICES):
        conditions.append(_build_evidence_filter(evidence))
    return tests.lazy().with_row_index().filter(True, *conditions)


def _sort_test_indices(request: Request, tests: pl.LazyFrame) -> pl.LazyFrame:
    """Return the ``index`` column in the requested order. Ties are broken by p, then by the analytic p."""
    column = get_query_choice(request, "sort", _SORT_COLUMNS)
    tie_breakers = [name for name in ("p_value", "p_analytic", "index") if name in tests.collect_schema()]
    keys = tests.select(*tie_breakers, sort_key=TIER_RANK if column == "evidence" else pl.col(column))
    descending = [request.query_params.get("order") == "descending", *(False for _ in tie_breakers)]
    return keys.sort("sort_key", *tie_breakers, descending=descending, nulls_last=True).select("index")


def _select_analysis(request: Request) -> tuple[str, dict[str, int]]:
    """Return the requested analysis, and the number of matching tests in each analysis that has results.

    The default is the first analysis with a matching test.
    """
    test_counts = {
        analysis: _filter_tests(request, analysis).select(pl.len()).collect().item()
        for analysis in formatting.ANALYSIS_LABELS
        if load_tests(get_results(request), analysis).height
    }
    default = next((analysis for analysis, count in test_counts.items() if count), None)
    return get_query_choice(request, "analysis", test_counts, default) or "cox", test_counts


def export_associations_csv(request: Request) -> Response:
    analysis, _ = _select_analysis(request)
    indices = _sort_test_indices(request, _filter_tests(request, analysis)).collect()["index"]
    return build_csv_response(load_tests(get_results(request), analysis)[indices].drop(DERIVED_COLUMNS), analysis)


def render_associations_page(request: Request) -> Response:
    results, query = get_results(request), request.query_params
    analysis, test_counts = _select_analysis(request)
    if not test_counts:
        message = "Set a clinical table with survival, or a molecular table, in [tables] in histoatlas.toml, and run:"
        return render_empty_page(request, "Associations", "Nothing has been tested yet", message, RUN_COMMAND)

    def collect_filter_options(column: str) -> list[str]:
        """Collect the values in all analyses, and the requested value even if no test has it."""
        values = {value for name in test_counts for value in get_distinct_values(results, name, column)}
        return sorted((values | {query.get(column, "")}) - {""})

    all_tests = load_tests(results, analysis)
    columns = ("index", "is_finding", "effect_name", "p_analytic", *_SORT_COLUMNS)
    tests = _filter_tests(request, analysis).select(pl.selectors.by_name(columns, require_all=False)).collect()
    pagination = get_pagination(request, tests.height)
    page_indices = _sort_test_indices(request, tests.lazy()).slice(pagination.start, PAGE_SIZE).collect()["index"]
    estimated = tests.select("index", "effect_name", "effect", "p_value", "evidence").drop_nulls(["effect", "p_value"])
    tier_counts = dict(estimated["evidence"].value_counts().iter_rows())
    families = {name: formatting.format_family_name(name) for name in collect_filter_options("feature_family")}
    return render_page(
        request,
        "associations.html",
        tab="Associations",
        analysis=analysis,
        test_counts=test_counts,
        models=_MODEL_CHOICES,
        finding_count=tests["is_finding"].sum(),
        q_threshold=get_q_threshold(results, analysis),
        cancer_types={"": "Any"} | get_cohort_labels(collect_filter_options("cancer_type")),
        families={"": "Any"} | families,
        evidence_options=_EVIDENCE_CHOICES,
        volcanoes=[
            plot_volcano(all_tests, estimated.filter(effect_name=effect_name), effect_name)
            for effect_name in sorted(estimated["effect_name"].unique())
        ],
        tier_counts={tier: tier_counts.get(tier, 0) for tier in EVIDENCE_TIERS},
        no_estimate_count=tests.height - estimated.height,
        tests=to_linked_rows(all_tests[page_indices]),
        sort_column=get_query_choice(request, "sort", _SORT_COLUMNS),
        pagination=pagination,
        download_url=build_url("/associations.csv", **{**query, "analysis": analysis, "page": None}),
    )
