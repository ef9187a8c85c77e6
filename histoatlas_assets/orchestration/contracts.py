"""Data contracts of the clinical table and the cohort, validated with dagster-pandas."""

# mypy: disable-error-code="no-untyped-call"

import warnings
from collections.abc import Collection

import polars as pl

from histoatlas_assets.assets.cohort.patients import cohort, load_cohort
from histoatlas_assets.incremental.definition import (
    AssetCheck,
    AssetContext,
    AssetDefinition,
    CheckResult,
    CheckSeverity,
)
from histoatlas_assets.sources.tables.clinical.cells import MAX_YEARS
from histoatlas_core.cohort.selection import ENDPOINTS
from histoatlas_core.cohort.stages import STAGES

_RANGES = {"age": (0.0, MAX_YEARS), "purity": (0.0, 1.0)}
_RANGES |= {f"{name}_days": (0.0, MAX_YEARS * 365.25) for name in ENDPOINTS}
_LEVELS: dict[str, Collection[str]] = {"sex": ("female", "male"), "stage": STAGES}
_LEVELS |= {f"{name}_event": ("false", "true") for name in ENDPOINTS}


def find_contract_violations(patients: pl.DataFrame, features: pl.DataFrame | None = None) -> list[str]:
    """Return a message for each contract violation in a table with one row per patient.

    With ``features``, the table is a cohort: ``cancer_type`` must not be null, and every feature must be finite.
    """
    from dagster_pandas import PandasColumn
    from dagster_pandas.constraints import CategoricalColumnConstraint, ConstraintViolationException

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # dagster-pandas warns that it is in beta
        columns = [
            PandasColumn.exists("patient", non_nullable=True, unique=True),
            PandasColumn.exists("cancer_type", non_nullable=features is not None),
            *(PandasColumn.float_column(name, *bounds, ignore_missing_vals=True) for name, bounds in _RANGES.items()),
            *(PandasColumn(name, [CategoricalColumnConstraint(set(levels), True)]) for name, levels in _LEVELS.items()),
        ]
    violations = []
    frame = patients.with_columns(pl.col(pl.Boolean).cast(pl.String)).to_pandas()
    for column in columns:
        try:
            column.validate(frame)
        except ConstraintViolationException as error:
            violations.append(" ".join(str(error).split())[:300])
    if features is not None:
        violations += [f"{column.name!r} is not finite." for column in features if not column.is_finite().all()]
        if features.height != patients.height:
            violations.append(f"There are {patients.height} patients, and features for {features.height}.")
    return violations


def _check_contract(patients: pl.DataFrame, features: pl.DataFrame | None = None) -> CheckResult:
    violations = find_contract_violations(patients, features)
    return CheckResult(not violations, " ".join(violations[:5]) or f"{patients.height} rows satisfy the contract.")


def _check_clinical_contract(context: AssetContext) -> CheckResult:
    return _check_contract(context.study.tables.clinical)


def _check_cohort_contract(context: AssetContext) -> CheckResult:
    return _check_contract(*load_cohort(context))


CONTRACT_CHECKS: dict[AssetDefinition, tuple[AssetCheck, ...]] = {
    cohort: (
        AssetCheck(
            "clinical_contract",
            "The clinical table has one row per patient, known levels, and values in range.",
            _check_clinical_contract,
            CheckSeverity.ERROR,
        ),
        AssetCheck(
            "cohort_contract",
            "The cohort satisfies the clinical contract, every patient has a cancer type, and every feature is finite.",
            _check_cohort_contract,
            CheckSeverity.ERROR,
        ),
    )
}
"""Integrity checks that the Dagster graph adds to an asset's own. Planning does not import dagster-pandas."""
