"""Model designs: the covariates that each model adjusts for, and the patients who have them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

MODEL_COVARIATES = {"unadjusted": (), "minimal": ("age", "sex"), "full": ("age", "sex", "stage", "purity", "site")}
_NUMERIC = ("age", "purity")
_MIN_ROWS_FOR_DUPLICATE_DETECTION = 20
"""With fewer patients, a column could be monotonic in a covariate by chance."""


@dataclass(frozen=True)
class Design:
    """A model's complete cases, sorted by cancer type, site and patient. Every array has one entry per case."""

    covariates: tuple[str, ...]
    row_indices: NDArray[np.intp]
    """Row index of each case in the patient table."""
    cancer_type_codes: NDArray[np.intp]
    """Integer code of each case's cancer type."""
    strata: NDArray[np.intp]
    """Integer code of cancer type × site if site is a covariate, otherwise of cancer type."""
    values: Mapping[str, NDArray[np.float64]]
    """The covariates other than site. Categorical ones are integer codes, in alphabetical order of their levels."""

    @property
    def matrix(self) -> NDArray[np.float64]:
        """``values`` as a (cases, terms) matrix.

        Categorical covariates are one-hot encoded without their first level.
        """
        columns = [
            values[:, None] if name in _NUMERIC else values[:, None] == np.unique(values)[1:]
            for name, values in self.values.items()
        ]
        return np.hstack([np.empty((len(self.row_indices), 0)), *columns])

    @property
    def is_pooled(self) -> bool:
        """Whether the design has more than one cancer type."""
        return bool(np.diff(self.cancer_type_codes).any())

    def select_rows(self, mask: NDArray[np.bool_]) -> Design:
        values = {name: column[mask] for name, column in self.values.items()}
        return Design(self.covariates, self.row_indices[mask], self.cancer_type_codes[mask], self.strata[mask], values)

    def drop_covariate(self, covariate: str) -> Design:
        return replace(
            self,
            covariates=tuple(name for name in self.covariates if name != covariate),
            strata=self.cancer_type_codes if covariate == "site" else self.strata,
            values={name: column for name, column in self.values.items() if name != covariate},
        )

    def find_duplicated_covariates(
        self, columns: NDArray[Any], names: Sequence[str] | None = None
    ) -> NDArray[np.object_]:
        """Return the name of the covariate that each column duplicates, or "" if there is none.

        A column duplicates a covariate if it has the same name in ``names``, or is a monotonic function of it.
        """
        duplicated = np.full(columns.shape[1], "", object)
        has_enough_rows = len(self.row_indices) >= _MIN_ROWS_FOR_DUPLICATE_DETECTION
        for covariate, values in self.values.items() if has_enough_rows else ():
            order = values.argsort()
            differences = np.diff(columns[order], axis=0)
            is_monotonic = (differences > 0).any(axis=0) != (differences < 0).any(axis=0)
            duplicated[is_monotonic & ~differences[np.diff(values[order]) == 0].any(axis=0)] = covariate
        for column, name in enumerate(names or ()):
            if name.casefold() in self.covariates:
                duplicated[column] = name.casefold()
        return duplicated


def build_design(
    patients: pl.DataFrame, covariates: Collection[str], max_missing: float = 0.5, min_site_patients: int = 10
) -> Design:
    """Select the complete cases and usable covariates of a model.

    Usability is decided per cancer type. Where a covariate is unusable it is set to a constant, which the cancer type's
    stratum absorbs, so those patients are kept. A covariate that is usable in no cancer type is dropped.

    Parameters
    ----------
    patients : DataFrame
        Columns ``patient``, ``cancer_type`` and each covariate, null where missing.
    covariates : collection of str
        The requested covariates.
    max_missing : float
        Largest fraction of a cancer type's patients for whom a usable covariate may be missing.
    min_site_patients : int
        Sites with fewer patients are merged into one stratum within their cancer type.

    Returns
    -------
    Design
        The complete cases.
    """
    table = patients.select("patient", "cancer_type", *covariates).with_row_index("row")
    if "site" in covariates:
        is_small_site = pl.col("site").is_not_null() & (pl.len().over("cancer_type", "site") < min_site_patients)
        table = table.with_columns(site=pl.when(is_small_site).then(pl.lit("")).otherwise("site"))
    used_covariates = []
    for name in covariates:
        column = pl.col(name)
        is_usable = ((column.is_null().mean() <= max_missing) & (column.drop_nulls().n_unique() > 1)).over(
            "cancer_type"
        )
        if table.select(is_usable.any()).item():
            used_covariates.append(name)
            constant = table.filter(is_usable)[name].min()
            table = table.with_columns(pl.when(is_usable).then(column).otherwise(pl.lit(constant)).alias(name))
    keys = ["cancer_type", "site"] if "site" in used_covariates else ["cancer_type"]
    table = table.drop_nulls(["row", *used_covariates]).sort(*keys, "patient")
    codes = table.select(
        "row", *(pl.col(name) if name in _NUMERIC else pl.col(name).rank("dense") for name in used_covariates)
    )
    return Design(
        covariates=tuple(used_covariates),
        row_indices=table["row"].to_numpy().astype(np.intp),
        cancer_type_codes=table["cancer_type"].rle_id().to_numpy().astype(np.intp),
        strata=table.select(pl.struct(keys).rle_id()).to_series().to_numpy().astype(np.intp),
        values={name: codes[name].to_numpy().astype(float) for name in used_covariates if name != "site"},
    )
