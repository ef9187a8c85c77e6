"""The selection of findings for display."""

import polars as pl

from histoatlas_assets.reporting.findings import select_diverse_findings
from histoatlas_core.statistics.inference.findings import select_most_adjusted, sort_by_evidence


def test_findings_come_from_most_adjusted_model():
    rows = [
        ("confounded", "unadjusted", "ok", 1e-9, "strong"),
        ("confounded", "full", "ok", 0.5, "insufficient"),
        ("separated", "minimal", "ok", 1e-5, "moderate"),
        ("separated", "full", "separation", None, "insufficient"),
        ("real", "full", "ok", 1e-3, "strong"),
    ]
    tests = pl.LazyFrame(rows, ["feature", "model", "status", "q_value", "evidence"], orient="row").with_columns(
        p_value="q_value", **dict.fromkeys(("cancer_type", "target_set", "target"), pl.lit("x"))
    )
    findings = sort_by_evidence(select_most_adjusted(tests).filter(pl.col("q_value") < 0.05)).collect()
    assert findings["feature", "model"].rows() == [("real", "full"), ("separated", "minimal")]
    assert select_diverse_findings(findings, max_per_name=1)["feature"].to_list() == ["real"]
