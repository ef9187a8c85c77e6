"""Determine whether the genes of a matrix are its rows or its columns."""

from collections.abc import Iterable

from histoatlas_assets.errors import InputError
from histoatlas_assets.sources.tables.molecular.genes import load_human_genes, to_symbols
from histoatlas_assets.sources.tables.parsing.column_names import (
    CLINICAL_KEYS,
    GENE_COLUMNS,
    PATIENT_COLUMNS,
    format_names,
    is_outcome,
    normalize_name,
)
from histoatlas_assets.sources.tables.parsing.measurements import PatientProvider, has_patients_as_columns
from histoatlas_assets.sources.tables.parsing.table import TableReader


def has_genes_as_rows(table: TableReader, get_known_patients: PatientProvider) -> bool:
    """Determine the orientation from the patient IDs, else from the gene names. Raise InputError if neither helps."""
    patients_are_columns = has_patients_as_columns(table, get_known_patients)
    if patients_are_columns is not None:
        return patients_are_columns
    if table.find_column(GENE_COLUMNS) is not None:
        return True
    row_labels = table.read_text_column(table.first_block, 0).drop_nulls()
    row_gene_fraction, column_gene_fraction = (
        compute_gene_fraction(row_labels.head(500)),
        compute_gene_fraction(table.names[1:500]),
    )
    if abs(row_gene_fraction - column_gene_fraction) > 0.5:
        return row_gene_fraction > column_gene_fraction
    if table.spec.id is not None or table.find_column(PATIENT_COLUMNS) is not None:
        return False
    raise InputError(
        f"{table.path}: neither its columns ({format_names(table.names, 4)}) nor its rows "
        f"({format_names(row_labels, 3)}) "
        'match the patients of this study. Correct the IDs, or set patients = "rows" or patients = "columns".'
    )


def compute_gene_fraction(names: Iterable[str]) -> float:
    """Return the fraction of names that are human genes. Integers are not counted, because they may be row numbers."""
    all_names = list(names)
    symbols = to_symbols([name for name in all_names if not name.isdigit()])
    return sum(symbol is not None and symbol.upper() in load_human_genes() for symbol in symbols) / max(
        len(all_names), 1
    )


def get_non_gene_reason(name: str) -> str | None:
    """Return the reason to exclude a non-gene column, or None to keep it."""
    is_clinical = normalize_name(name) in CLINICAL_KEYS or is_outcome(name)
    return "clinical columns" if is_clinical and name not in load_human_genes() else None
