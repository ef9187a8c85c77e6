"""``histoatlas demo``."""

import json
import shlex
from pathlib import Path

import polars as pl
from rich.progress import track

from histoatlas_assets.cli.run import run_study
from histoatlas_assets.cli.terminal import console, print_table
from histoatlas_assets.demo.study import PATIENT_COUNT, PLANTED_FEATURE, PLANTED_HAZARD_RATIO, generate_study
from histoatlas_assets.results.paths import ResultPaths
from histoatlas_core.cohort.selection import POOLED_COHORT

_HAZARD_RATIO_FORMATS = {
    "cohort": "{cancer_type}",
    "feature": "{feature}",
    "HR (95% CI)": "{effect:.2f} ({ci_low:.2f}-{ci_high:.2f})",
    "q": "{q_value:.1e}",
    "evidence": "{evidence}",
}


def run_demo(directory: Path, full: bool) -> bool:
    """Generate and run the demo study. Return whether the run succeeded and recovered the planted association."""
    console.print(f"A synthetic study of {PATIENT_COUNT} simulated patients, with generated slides, in {directory}")
    generate_study(directory, full, lambda slides, total: track(slides, "Generating", total, console=console))
    if not run_study(directory):
        return False

    paths = ResultPaths(directory / "results")
    cox_results = pl.read_parquet(list(paths.get_association_directory("cox").rglob("*.parquet")), glob=False)
    survival = cox_results.filter(target="os", model="unadjusted", status="ok", feature_family="histomics").sort(
        "p_value"
    )
    planted = survival.filter(feature=PLANTED_FEATURE)
    console.print(f"\nThe strongest associations with overall survival, in {POOLED_COHORT} (both cancer types):")
    _print_rows(survival.filter(cancer_type=POOLED_COHORT).head(5), _HAZARD_RATIO_FORMATS)
    console.print(f"The planted association, with a true hazard ratio of {PLANTED_HAZARD_RATIO} per SD:")
    _print_rows(planted, _HAZARD_RATIO_FORMATS)
    is_recovered = not planted.filter(
        pl.col("effect") < 1, pl.col("q_value") < 0.05, cancer_type=POOLED_COHORT
    ).is_empty()
    console.print(
        f"{'Recovered' if is_recovered else 'NOT recovered'}: "
        "intratumoral lymphocyte density is associated with longer survival."
    )
    if full:
        _print_prediction_results(paths)
    console.print(
        f"\nExplore the findings, down to the cells: histoatlas view {shlex.quote(str(directory))}\n"
        f"See the asset graph and its checks:      histoatlas ui {shlex.quote(str(directory))}"
    )
    return is_recovered


def _print_prediction_results(paths: ResultPaths) -> None:
    gains = pl.read_parquet(list(paths.get_prognosis_directory("metrics").iterdir()), glob=False)
    console.print("\nPrognosis: the C-index gain of each feature family for overall survival, in an external cohort:")
    _print_rows(
        gains.filter(target="os", metric="c_index", split="external", status="ok"),
        {"features": "{family}", "gain (95% CI)": "{gain:+.2f} ({gain_low:+.2f} to {gain_high:+.2f})"},
    )
    console.print("Classifiers of grade, which is simulated from nuclear size:")
    _print_rows(
        pl.read_parquet(paths.get_classifier_table("metrics"), glob=False).drop_nulls("ci_low"),
        {"model": "{model}", "split": "{split}", "AUC (95% CI)": "{auc:.2f} ({ci_low:.2f}-{ci_high:.2f})"},
    )
    transport_result = json.loads(paths.transport_verdict.read_text(encoding="utf-8"))
    console.print(f"Transport: {transport_result['summary']}")


def _print_rows(table: pl.DataFrame, formats: dict[str, str]) -> None:
    rows = table.iter_rows(named=True)
    print_table(list(formats), ([cell.format(**row) for cell in formats.values()] for row in rows))
