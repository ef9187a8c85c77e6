"""Grouping of patients by feature quantiles within cancer type, and the groups' survival curves."""

import numpy as np
import polars as pl

from histoatlas_core.array_types import Float64Array, IndexArray
from histoatlas_core.cohort.covariates import Design
from histoatlas_core.statistics.inference.batches import find_run_boundaries, iter_missingness_patterns
from histoatlas_core.statistics.survival.kaplan_meier import build_curve_table

QUANTILE_SPLITS = {"median": ("low", "high"), "quartile": ("Q1", "Q2", "Q3", "Q4")}
_SCHEMA = pl.Schema(
    {"column": pl.Int64(), "split": pl.String(), "group": pl.String(), "n": pl.Int32()}
    | {"time_days": pl.List(pl.Float64), "survival": pl.List(pl.Float32)}
    | dict.fromkeys(("at_risk", "events", "censored"), pl.List(pl.Int32))
)


def assign_quantile_groups(values: Float64Array, type_codes: IndexArray, group_count: int) -> IndexArray:
    """Return each value's quantile group within its column and cancer type.

    A value on a boundary joins the lower one.
    """
    parts = np.split(values, find_run_boundaries(type_codes)[1:-1])
    quantiles = np.arange(1, group_count) / group_count
    return np.vstack([(part > np.quantile(part, quantiles, axis=0)[:, None]).sum(axis=0) for part in parts])


def build_quantile_curves(
    features: Float64Array, time_days: Float64Array, events: Float64Array, design: Design
) -> pl.DataFrame:
    """Return Kaplan-Meier curves for display: one row per feature ``column``, split and non-empty group."""
    design = design.select_rows(np.isfinite(time_days + events)[design.row_indices])
    values = features[design.row_indices]
    tables = [pl.DataFrame(schema=_SCHEMA)]
    for split, names in QUANTILE_SPLITS.items() if len(values) else ():
        groups = np.full(values.shape, -1)
        for is_observed, columns in iter_missingness_patterns(values):
            if is_observed.any():
                cells = np.flatnonzero(is_observed)[:, None], columns
                groups[cells] = assign_quantile_groups(values[cells], design.cancer_type_codes[is_observed], len(names))
        for code, name in enumerate(names):
            table = build_curve_table(time_days[design.row_indices], events[design.row_indices] == 1, groups == code)
            labelled = table.with_columns(column="index", split=pl.lit(split), group=pl.lit(name))
            tables.append(labelled.select(_SCHEMA.names()))
    return pl.concat(tables).sort("column", maintain_order=True)
