"""Tests of the variance explained by tissue source site."""

import numpy as np
import polars as pl
import pytest
from scipy import stats
from statsmodels.formula.api import ols

from histoatlas_core.statistics.clustering.site_effects import compute_site_variance_explained


def test_variance_fractions_match_statsmodels_anova():
    rng = np.random.default_rng(0)
    types = np.repeat(["A", "B"], 60)
    sites = rng.integers(5, size=120)
    value = (rng.normal(size=120) + 0.5 * sites) * np.where(types == "A", 1, 30) + 100 * (types == "B")
    data = pl.DataFrame({"x": value, "type": types, "site": sites.astype(str)})
    data[0, "x"] = data[1, "site"] = None
    table = compute_site_variance_explained(data.select("x"), data["type"], data["site"])
    complete = data.drop_nulls().with_columns(z=((pl.col("x") - pl.mean("x")) / pl.std("x")).over("type")).to_pandas()
    for name in "AB":
        fit = ols("x ~ site", complete[complete["type"] == name]).fit()
        row = table.filter(cancer_type=name)["n", "share", "share_beyond_chance", "p_value"].row(0)
        assert row == pytest.approx((fit.nobs, fit.rsquared, fit.rsquared_adj, fit.f_pvalue))
    full = ols("z ~ type * site", complete).fit()
    reduced = ols("z ~ type", complete).fit()
    pooled = table.filter(cancer_type="PANCAN")["share", "p_value"].row(0)
    assert pooled == pytest.approx((1 - full.ssr / reduced.ssr, full.compare_f_test(reduced)[1]))


def test_adjusted_fraction_is_zero_under_null():
    rng = np.random.default_rng(0)
    features = pl.DataFrame(rng.normal(size=(90, 1000)))
    table = compute_site_variance_explained(features, pl.Series(["A"] * 90), pl.Series(np.arange(90) // 3))
    assert table["share"].mean() == pytest.approx(29 / 89, abs=0.01)
    assert table["share_beyond_chance"].mean() == pytest.approx(0, abs=0.01)
    assert stats.kstest(table["p_value"], "uniform").pvalue > 0.01


def test_inestimable_inputs_get_status():
    features = pl.DataFrame(
        {"flat": [0.1] * 8, "empty": pl.Series([None] * 8, dtype=pl.Float64), "x": [1.0, 1, 2, 2] * 2}
    )
    table = compute_site_variance_explained(features, pl.Series(list("AAAABBCC")), pl.Series(list("ssttssst")))
    status = {(name, feature): status for name, feature, status in table["cancer_type", "feature", "status"].rows()}
    assert status["A", "flat"] == "constant feature"
    assert status["A", "empty"] == status["B", "x"] == "fewer than two sites"
    assert status["C", "x"] == "no site has two patients"
    assert status["PANCAN", "flat"] == "no cancer type has an estimate"
    assert table.drop_nulls("share")["cancer_type", "share"].rows() == [
        ("A", pytest.approx(1)),
        ("PANCAN", pytest.approx(1)),
    ]
    assert (table["p_value"].drop_nulls() > 0).sum() == 2
