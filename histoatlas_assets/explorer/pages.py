"""Helpers shared by all views: the results snapshot, URLs, templates, query parameters and pagination."""

import io
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple
from urllib.parse import urlencode

import polars as pl
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from histoatlas_assets.exports.spreadsheets import write_csv
from histoatlas_assets.queries.snapshot import ResultsSnapshot, compute_results_version
from histoatlas_assets.reporting.chart_data import serialize_chart
from histoatlas_assets.reporting.formatting import SYNTHETIC_MARKER, format_cohort_name
from histoatlas_assets.reporting.templates import create_template_environment
from histoatlas_core.cohort.selection import POOLED_COHORT

PAGE_SIZE = 50
RUN_COMMAND = "histoatlas run STUDY"


def build_url(path: str, /, **query: Any) -> str:
    """Build a URL without empty parameters. Pass user-defined names in ``query``, where ``/`` and ``..`` are safe."""
    parameters = {name: value for name, value in query.items() if value not in (None, "")}
    return f"{path}?{urlencode(parameters)}" if parameters else path


TEMPLATES = create_template_environment(__package__)
TEMPLATES.globals["build_url"] = build_url
TEMPLATES.filters["serialize_chart"] = serialize_chart
TEMPLATES.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}


def get_results(request: Request) -> ResultsSnapshot:
    """Return the current snapshot. It does not change during a request."""
    if "results" not in request.scope:
        state = request.app.state
        if state.results.version != compute_results_version(state.results.directory):
            state.results = ResultsSnapshot(state.study)
        request.scope["results"] = state.results
    results: ResultsSnapshot = request.scope["results"]
    return results


def render_page(request: Request, template: str, /, status: int = 200, **values: Any) -> HTMLResponse:
    def build_page_url(**changes: Any) -> str:
        """Build the URL of this page with changed parameters. Pagination restarts unless ``page`` is given."""
        return build_url(request.url.path, **{**request.query_params, "page": None, **changes})

    results = get_results(request)
    common_values = {
        "study_name": results.root.name,
        "version": results.version,
        "query": request.query_params,
        "dry_run": results.dry_run,
        "synthetic": (results.root / SYNTHETIC_MARKER).exists(),
        "notice": request.app.state.staleness_monitor.last_notice,
        "build_page_url": build_page_url,
    }
    return HTMLResponse(TEMPLATES.get_template(template).render(common_values | values), status)


def render_empty_page(
    request: Request, tab: str, title: str, message: str, command: str = "", status: int = 200
) -> HTMLResponse:
    """Render a page that explains why there is no content, with an optional command that produces it."""
    return render_page(request, "empty.html", status, tab=tab, title=title, message=message, command=command)


def get_query_choice(request: Request, name: str, options: Collection[str], default: str | None = None) -> str:
    """Return the query parameter ``name`` if it is in ``options``, else ``default`` if it is, else the first option."""
    candidates = (request.query_params.get(name), default)
    return next((value for value in candidates if value is not None and value in options), next(iter(options), ""))


def get_cohort_labels(cancer_types: Iterable[str]) -> dict[str, str]:
    """Map cancer types to their labels, in alphabetical order with the pooled cohort first."""
    names = sorted(set(cancer_types), key=lambda name: (name != POOLED_COHORT, name))
    return {name: format_cohort_name(name) for name in names}


class Pagination(NamedTuple):
    page_number: int
    row_count: int

    @property
    def start(self) -> int:
        return (self.page_number - 1) * PAGE_SIZE

    @property
    def stop(self) -> int:
        return min(self.page_number * PAGE_SIZE, self.row_count)

    def get_rows(self, table: pl.DataFrame) -> list[dict[str, Any]]:
        return table[self.start : self.stop].to_dicts()


def get_pagination(request: Request, row_count: int) -> Pagination:
    """Read the ``page`` parameter and clamp it to the existing pages."""
    text = request.query_params.get("page", "")
    requested = int(text[:9]) if text.isdecimal() else 1
    return Pagination(max(min(requested, math.ceil(row_count / PAGE_SIZE)), 1), row_count)


def get_search_terms(request: Request) -> list[str]:
    """Split the ``q`` parameter into lower-case terms. An underscore counts as a space."""
    return request.query_params.get("q", "").lower().replace("_", " ").split()


def build_search_filter(request: Request, columns: Sequence[str]) -> pl.Expr:
    """Select the rows in which every search term occurs in one of ``columns``, ignoring case."""
    matches = (
        pl.any_horizontal(pl.col(columns).str.to_lowercase().str.contains(term, literal=True))
        for term in get_search_terms(request)
    )
    return pl.all_horizontal(True, *matches)


def build_csv_response(table: pl.DataFrame, file_stem: str) -> Response:
    """Build a CSV download. ``file_stem`` is not escaped, so it must not come from user input."""
    content = io.BytesIO()
    write_csv(table, content)
    headers = {"Content-Disposition": f'attachment; filename="{file_stem}.csv"'}
    return Response(content.getvalue(), 200, headers, "text/csv")
