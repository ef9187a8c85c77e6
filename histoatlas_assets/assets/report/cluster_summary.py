"""The report's cluster section: the UMAP embedding and the table of clusters."""

from typing import Any

from histoatlas_assets.assets.report.context import ReportContext
from histoatlas_assets.reporting.chart_builders import plot_cluster_embedding

_MAX_CLUSTERS = 20
_EMBEDDING_HEIGHT_PX = 320


def summarize_clusters(report: ReportContext) -> dict[str, Any] | None:
    summary = report.read_table("clusters", report.paths.cluster_summary)
    patients = report.read_table("clusters", report.paths.clusters)
    if summary is None or patients is None or summary.is_empty():
        return None
    levels = {level: summary.filter(level=level) for level in ("L1", "L2")}
    embedded = patients.drop_nulls(["umap_x", "l1"])
    return {
        "embedding": plot_cluster_embedding(embedded, _EMBEDDING_HEIGHT_PX) if embedded.height else None,
        "rows": levels["L1" if levels["L1"].height else "L2"].head(_MAX_CLUSTERS).to_dicts(),
        "counts": {level: (clusters.height, clusters["stable"].sum()) for level, clusters in levels.items()},
    }
