"""The routes of the explorer. Each module queries the results for one page, and renders its template."""

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from histoatlas_assets.explorer.pages import get_results
from histoatlas_assets.explorer.views import (
    associations,
    classifier,
    cluster,
    feature,
    finding,
    gene,
    overview,
    prognosis,
    transport,
)


def _redirect_to_model_page(request: Request) -> Response:
    """Redirect to the first prediction method that has results."""
    paths = get_results(request).paths
    outputs = {
        "/prognosis": any(paths.get_prognosis_directory("metrics").glob("*.parquet")),
        "/classifier": paths.get_classifier_table("metrics").exists(),
        "/transport": paths.transport_verdict.exists(),
    }
    return RedirectResponse(next((url for url, exists in outputs.items() if exists), "/prognosis"))


ROUTES = [
    Route("/", overview.render_overview_page),
    Route("/left-out.csv", overview.export_exclusions_csv),
    Route("/associations", associations.render_associations_page),
    Route("/associations.csv", associations.export_associations_csv),
    Route("/finding", finding.render_finding_page),
    Route("/features", feature.render_feature_list),
    Route("/feature", feature.render_feature_page),
    Route("/clusters", cluster.render_cluster_list),
    Route("/cluster", cluster.render_cluster_page),
    Route("/genes", gene.render_gene_list),
    Route("/gene", gene.render_gene_page),
    Route("/models", _redirect_to_model_page),
    Route("/prognosis", prognosis.render_prognosis_page),
    Route("/classifier", classifier.render_classifier_page),
    Route("/transport", transport.render_transport_page),
]
