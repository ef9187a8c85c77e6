"""Tests of the group comparisons against SciPy, statsmodels and reference loops."""

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from scipy import stats

from histoatlas_core.statistics.association.categorical import run_categorical_tests
from histoatlas_core.statistics.association.variables import encode_categorical_variables
from histoatlas_core.statistics.inference.config import AssociationConfig
from histoatlas_core.statistics.inference.resampling import StratifiedResampler
from tests.support.statistics_cohorts import (
    FAST_CONFIG,
    add_missing_values,
    build_nuisance_matrix,
    build_test_design,
    compute_residuals,
    compute_two_group_interval,
    get_bootstrap_rows,
    rank_within_types,
    simulate_patients,
)


def compare_groups(x, design, config=FAST_CONFIG, **groupings):
    variables = encode_categorical_variables(
        pl.DataFrame({name: list(values) for name, values in groupings.items()}).cast(pl.String)
    )
    return run_categorical_tests(x.reshape(len(x), -1), variables, design, config).to_dicts()


def compute_variance_fraction_interval(samples, fraction, degrees, residual_degrees):
    null_expectation = (degrees - 1) * (1 - fraction) / residual_degrees
    roots = np.sqrt(fraction) + np.sqrt(np.percentile(samples, [2.5, 97.5])) - np.sqrt(fraction + null_expectation)
    return np.maximum(np.maximum(roots, 0) ** 2 - null_expectation, 0)


def compute_cliffs_delta(inside, outside):
    return np.sign(inside[:, None] - outside).mean()


@pytest.mark.parametrize(("size", "decimals"), [(30, 1), (30, 9), (5, 9), (8, 9), (74, 9), (6, 0)])
def test_two_group_test_matches_scipy(size, decimals):
    rng = np.random.default_rng(size)
    is_member = rng.permutation(80) < size
    x = (rng.normal(size=80) + 0.7 * is_member).round(decimals)
    x[np.flatnonzero(is_member == (size > 40))[:4]] = np.nan
    (row,) = compare_groups(
        x, build_test_design(simulate_patients(80), "unadjusted"), arm=np.where(is_member, "yes", "no")
    )
    x, is_member = x[np.isfinite(x)], is_member[np.isfinite(x)]
    assert (row["test"], row["group"], row["n"], row["n_group"]) == ("mann_whitney", "yes", 76, is_member.sum())
    assert row["effect"] == pytest.approx(compute_cliffs_delta(x[is_member], x[~is_member]))
    assert row["p_value"] == pytest.approx(stats.mannwhitneyu(x[is_member], x[~is_member]).pvalue, rel=1e-9)
    samples = [(x[rows], is_member[rows]) for rows in get_bootstrap_rows(np.zeros(76, int), FAST_CONFIG)]
    deltas = [
        compute_cliffs_delta(values[inside], values[~inside]) for values, inside in samples if 0 < inside.sum() < 76
    ]
    assert [row["ci_low"], row["ci_high"]] == pytest.approx(compute_two_group_interval(deltas, is_member), abs=1e-5)


def test_multigroup_test_matches_scipy_and_excludes_small_group():
    rng = np.random.default_rng(1)
    groups = np.array([*rng.choice(list("bcde"), 117), "a", "a", "a"])
    x = add_missing_values(rng, (rng.normal(size=120) + (groups == "c")).round(1))
    (row,) = compare_groups(x, build_test_design(simulate_patients(120), "unadjusted"), subtype=groups)
    kept = np.isfinite(x) & (groups != "a")
    x = x[kept]
    groups = groups[kept]
    n = kept.sum()

    def run_kruskal(rows):
        return stats.kruskal(*(x[rows][groups[rows] == name] for name in "bcde"))

    statistic, p_value = run_kruskal(slice(None))
    assert (row["test"], row["effect_name"], row["groups"], row["n"]) == ("kruskal_wallis", "epsilon_squared", 4, n)
    assert (row["effect"], row["p_value"]) == pytest.approx(((statistic - 3) / (n - 4), p_value), rel=1e-9)
    samples = [run_kruskal(rows).statistic / (n - 1) for rows in get_bootstrap_rows(np.zeros(n, int), FAST_CONFIG)]
    expected = compute_variance_fraction_interval(samples, statistic / (n - 1), 3, n - 4)
    assert [row["ci_low"], row["ci_high"]] == pytest.approx(expected, abs=1e-5)


def test_pooled_two_group_test_matches_van_elteren():
    rng = np.random.default_rng(2)
    patients = simulate_patients(200, 3)
    types = patients["cancer_type"].rank("dense").to_numpy()
    is_member = rng.random(200) < types / 5
    x = (rng.normal(size=200) + 0.3 * is_member + 3 * types).round(1)
    (row,) = compare_groups(x, build_test_design(patients, "unadjusted"), arm=is_member * 1)
    excess, variance, deltas, weights = 0, 0, [], []
    for code in (1, 2, 3):
        values, inside = x[types == code], is_member[types == code]
        n = len(values)
        pairs = inside.sum() * (~inside).sum()
        excess += (stats.mannwhitneyu(values[inside], values[~inside]).statistic - pairs / 2) / (n + 1)
        variance += pairs / (12 * (n + 1)) * stats.tiecorrect(stats.rankdata(values))
        deltas.append(compute_cliffs_delta(values[inside], values[~inside]))
        weights.append(pairs / n)
    assert row["test"] == "van_elteren"
    assert row["p_value"] == pytest.approx(2 * stats.norm.sf(abs(excess) / np.sqrt(variance)), rel=1e-9)
    assert row["effect"] == pytest.approx(np.average(deltas, weights=weights))


@pytest.mark.parametrize(("model", "types"), [("minimal", 1), ("full", 2)])
def test_rank_ancova_matches_statsmodels_and_reference_loop(model, types):
    rng = np.random.default_rng(3)
    design = build_test_design(simulate_patients(160, types), model)
    groupings = {
        "two": rng.integers(2, size=160),
        "three": rng.integers(3, size=160),
        "four": rng.integers(4, size=160),
    }
    x = (rng.normal(size=160) - 0.3 * groupings["two"]).round(1)
    actual = compare_groups(x, design, **groupings)
    x = x[design.row_indices]

    def compute_partial_eta_squared(ranks, members, covariates):
        return (
            1
            - (compute_residuals(ranks, np.c_[members, covariates]) ** 2).sum()
            / (compute_residuals(ranks, covariates) ** 2).sum()
        )

    ranks = rank_within_types(x, design.cancer_type_codes)
    covariates = build_nuisance_matrix(design)
    shuffled = compute_residuals(ranks, covariates)[
        StratifiedResampler(design.strata, FAST_CONFIG.seed).draw_permutations(203)
    ]
    for row, groups in zip(actual, groupings.values(), strict=True):
        members = groups[design.row_indices, None] == np.unique(groups)[1:]
        full = sm.OLS(ranks, np.c_[members, covariates]).fit()
        reduced = sm.OLS(ranks, covariates).fit()
        assert (row["test"], row["effect_name"]) == ("rank_ancova", "partial_eta_squared")
        assert (row["effect"], row["p_analytic"]) == pytest.approx(
            (1 - full.ssr / reduced.ssr, full.compare_f_test(reduced)[1])
        )
        assert row["direction"] == (np.sign(full.params[0]) if members.shape[1] == 1 else None)
        null = np.array([compute_partial_eta_squared(values, members, covariates) for values in shuffled])
        assert row["p_value"] == pytest.approx(((null >= row["effect"]).sum() + 1) / 204)
        samples = [
            (
                rank_within_types(x[rows], design.cancer_type_codes[rows]),
                members[rows],
                build_nuisance_matrix(design, rows),
            )
            for rows in get_bootstrap_rows(design.cancer_type_codes, FAST_CONFIG)
        ]
        if members.shape[1] == 1:
            signed = [
                np.corrcoef(compute_residuals(np.c_[y, is_member], others).T)[0, 1] for y, is_member, others in samples
            ]
            bounds = compute_two_group_interval(signed, members[:, 0])
            expected = [min(bounds**2) * (bounds.prod() > 0), max(bounds**2)]
        else:
            expected = compute_variance_fraction_interval(
                [compute_partial_eta_squared(*sample) for sample in samples],
                row["effect"],
                members.shape[1],
                full.df_resid,
            )
        assert [row["ci_low"], row["ci_high"]] == pytest.approx(expected, abs=1e-5)


def test_single_adjusted_effect_gets_additional_permutations():
    rng = np.random.default_rng(4)
    x = rng.normal(size=(150, 40))
    is_member = rng.integers(2, size=150)
    x[:, 3] += 2 * is_member
    row = compare_groups(
        x,
        build_test_design(simulate_patients(150), "full"),
        AssociationConfig(),
        noise=rng.integers(3, size=150),
        gene=is_member,
    )[7]
    assert row["permutations"] > 1000
    assert row["p_value"] * 40 < 0.01


@pytest.mark.parametrize(
    "levels", [("WT", "mutant"), ("low", "high"), ("No", "Yes"), ("0", "1"), ("non-smoker", "current")]
)
def test_non_reference_level_is_reported(levels):
    is_member = np.arange(60) % 2
    (row,) = compare_groups(
        is_member + np.arange(60) / 100,
        build_test_design(simulate_patients(60), "unadjusted"),
        v=np.array(levels)[is_member],
    )
    assert (row["group"], row["effect"], row["direction"]) == (levels[1], pytest.approx(1), 1)


def test_untestable_inputs_get_status():
    patients = simulate_patients(120, 2)
    index = np.arange(120)
    x = np.random.default_rng(5).normal(size=120)
    config = FAST_CONFIG.model_copy(update={"max_groups": 10})
    groupings = {"rare": index < 4, "one": index * 0, "by_type": patients["cancer_type"], "many": index % 12}
    groupings |= {"unknown": [None] * 120, "stage": patients["stage"]}
    for model in ("unadjusted", "full"):
        rows = compare_groups(x, build_test_design(patients, model), config, **groupings)
        small = "too few patients in a group"
        assert [row["status"] for row in rows] == [
            small,
            small,
            "constant target",
            "too many groups",
            "too few patients",
            "ok",
        ]
        assert [row["effect"] is None for row in rows] == [True] * 5 + [False]
    assert rows[-1]["covariates"] == "age, sex, purity, site"
    assert (
        compare_groups(x * 0, build_test_design(patients, "unadjusted"), v=index % 2)[0]["status"] == "constant feature"
    )
