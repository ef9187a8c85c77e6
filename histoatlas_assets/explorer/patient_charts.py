"""Charts of individual patients: the UMAP embedding, and the survival of a cluster."""

from dataclasses import replace

import numpy as np
import polars as pl

from histoatlas_assets.queries.patients import build_cancer_type_filter, get_feature_definition, load_patients
from histoatlas_assets.queries.snapshot import ResultsSnapshot
from histoatlas_assets.reporting import formatting
from histoatlas_assets.reporting.chart_builders import UMAP_AXES, build_scatter_mark, plot_survival_curves
from histoatlas_assets.reporting.chart_data import (
    BLUE,
    CATEGORICAL_COLOURS,
    COLOUR_RAMP,
    GREY,
    LIGHT_GREY,
    Chart,
    ColourBar,
    build_chart,
)
from histoatlas_core.statistics.inference.findings import ENDPOINT_LABELS
from histoatlas_core.statistics.survival.kaplan_meier import build_curve_table

PATIENT_TOOLTIP = pl.format("{}\n{}", "patient", "cancer_type")
SLIDE_LINK = "/slide/" + pl.col("key")


def format_axis_label(results: ResultsSnapshot, feature: str) -> str:
    """Format a feature's name with its unit, if it has one."""
    name, unit = formatting.format_feature_name(feature), (get_feature_definition(results, feature) or {}).get("unit")
    return f"{name} ({unit})" if unit else name


def _plot_embedding(
    patients: pl.DataFrame, colour: pl.Expr, note: pl.Expr, height_px: int, legend: dict[str, str], other_label: str
) -> Chart:
    """Plot the UMAP. A point links to the patient's slide, or to their cluster if they have no slide."""
    points = patients.drop_nulls("umap_x").select(
        x="umap_x",
        y="umap_y",
        colour=colour,
        tooltip=pl.concat_str(PATIENT_TOOLTIP, note, separator="\n", ignore_nulls=True),
        link=SLIDE_LINK.fill_null(pl.format("/cluster?id=L1-{}", "l1")),
    )
    groups = points.partition_by("colour", as_dict=True)
    keys = sorted(groups, key=lambda key: key != (LIGHT_GREY,))  # grey points are drawn first, below the others
    marks = [build_scatter_mark(groups[key], str(key[0]), points.height, 0.9) for key in keys]
    if (LIGHT_GREY,) in groups:
        legend = legend | {other_label: LIGHT_GREY}
    return build_chart(marks, *UMAP_AXES, height_px, legend)


def plot_embedding_by_group(
    patients: pl.DataFrame, groups: list[str], height_px: int, other_label: str = "Other"
) -> Chart:
    """Colour the UMAP by the ``group`` column. Only the first ten of ``groups`` get a colour."""
    colours = dict(zip(groups, CATEGORICAL_COLOURS, strict=False))
    colour = pl.col("group").replace_strict(colours, default=LIGHT_GREY, return_dtype=pl.String)
    note = pl.when(pl.col("group") != pl.col("cancer_type")).then("group")
    return _plot_embedding(patients, colour, note, height_px, colours, other_label)


def plot_embedding_by_value(patients: pl.DataFrame, label: str, height_px: int) -> Chart:
    """Colour the UMAP by the rank of the ``value`` column, so that outliers do not use up the colour range."""
    value = pl.col("value")
    colour_index = ((value.rank() - 0.5) / value.count() * len(COLOUR_RAMP)).floor().cast(pl.Int64)
    colour = colour_index.replace_strict(dict(enumerate(COLOUR_RAMP)), default=LIGHT_GREY, return_dtype=pl.String)
    chart = _plot_embedding(patients, colour, value.round_sig_figs(3).cast(pl.String), height_px, {}, "Not measured")
    value_range = patients.drop_nulls("umap_x").select(low=value.min(), high=value.max()).row(0)
    low, high = map(formatting.format_number, value_range)
    return replace(chart, colour_bar=ColourBar(f"{label}, by rank", low, high))


def select_clustered_patients(patients: pl.DataFrame, level: str, cancer_type: str) -> pl.DataFrame:
    """Select a cohort's patients who have a cluster at ``level``, with a label such as ``L1-2`` as ``group``."""
    group = pl.format(level + "-{}", level.lower())
    return patients.filter(build_cancer_type_filter(cancer_type)).with_columns(group=group).drop_nulls("group")


def plot_cluster_survival(results: ResultsSnapshot, label: str, cancer_type: str, endpoint: str) -> Chart | None:
    """Plot Kaplan-Meier curves of the cluster ``label`` and of the rest of the cohort."""
    patients = load_patients(results)
    if patients is None or "l1" not in patients:
        return None
    days, event = f"{endpoint}_days", f"{endpoint}_event"
    observed = select_clustered_patients(patients, label[:2], cancer_type).drop_nulls([days, event])
    if observed.is_empty():
        return None
    is_member = (observed["group"] == label).to_numpy()
    membership = np.column_stack([is_member, ~is_member])
    table = build_curve_table(observed[days].to_numpy(), observed[event].cast(pl.Boolean).to_numpy(), membership)
    styles = ({"label": label, "colour": BLUE}, {"label": "The rest", "colour": GREY})
    curves = [curve | styles[curve["index"]] for curve in table.to_dicts()]
    return plot_survival_curves(curves, ENDPOINT_LABELS[endpoint], 320)
