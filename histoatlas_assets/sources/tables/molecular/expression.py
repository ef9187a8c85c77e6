"""Read gene expression, map it to gene symbols and convert it to a log scale."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from histoatlas_assets.errors import InputError
from histoatlas_assets.sources.tables.molecular.genes import read_gene_ids, to_symbols
from histoatlas_assets.sources.tables.molecular.orientation import get_non_gene_reason, has_genes_as_rows
from histoatlas_assets.sources.tables.parsing.column_names import format_names, select_by_pattern
from histoatlas_assets.sources.tables.parsing.matrix import ParsedTables, PatientMatrix, iter_chunks, merge_matrices
from histoatlas_assets.sources.tables.parsing.measurements import (
    Measurements,
    PatientProvider,
    aggregate_by_patient,
    read_sample_columns,
    read_sample_rows,
    select_numeric_columns,
    select_value_columns,
)
from histoatlas_assets.sources.tables.parsing.samples import open_patient_table
from histoatlas_assets.sources.tables.parsing.spec import ExpressionSpec
from histoatlas_assets.sources.tables.parsing.table import TableReader

_UNASSIGNED_READ_COUNTER = re.compile(r"__|N_(unmapped|multimapping|noFeature|ambiguous)$")
"""Matches the rows in which HTSeq and STAR count unassigned reads."""
_COUNT_SCALE_THRESHOLD = 30
"""Non-negative integers are treated as counts if their maximum is at least this."""
_LINEAR_SCALE_THRESHOLD = 1000
"""Other values are treated as linear if their maximum is at least this."""
_SCALE_DESCRIPTIONS = {
    "counts": "raw counts, converted to log2(counts per million + 1)",
    "linear": "linear scale, converted to log2(value + 1)",
    "log": "assumed to be log-transformed or standardised already",
}


def read_expression(root: Path, specs: Sequence[ExpressionSpec], get_known_patients: PatientProvider) -> ParsedTables:
    tables = [open_patient_table(root, spec) for spec in specs]
    matrices = [
        _read_expression_table(root, table, spec, get_known_patients) for table, spec in zip(tables, specs, strict=True)
    ]
    reports = [table.report for table in tables]
    return ParsedTables(reports, [merge_matrices("expression", matrices, reports)])


def _read_expression_table(
    root: Path, table: TableReader, spec: ExpressionSpec, get_known_patients: PatientProvider
) -> PatientMatrix:
    if has_genes_as_rows(table, get_known_patients):
        measurements = read_sample_columns(table)
    else:
        # The library size is summed over all genes, so `columns` is applied after normalization.
        table.spec = spec.model_copy(update={"columns": None})
        measurements = read_sample_rows(
            table, select_numeric_columns(table, select_value_columns(table, get_non_gene_reason))
        )
    if table.first_short_row is not None:
        raise InputError(f"{table.path}: the row {table.first_short_row!r} has too few cells. Export the table again.")
    counter_indices = [index for index, name in enumerate(measurements.names) if _UNASSIGNED_READ_COUNTER.match(name)]
    table.report.record_exclusions(
        "counters of unassigned reads", (measurements.names[index] for index in counter_indices)
    )
    measurements.values[:, counter_indices] = np.nan
    scale, gene_totals = _to_log_scale(table, measurements, spec.scale)

    symbols = to_symbols(measurements.names, read_gene_ids(root / spec.gene_ids) if spec.gene_ids else None)
    unmapped = [name for name, symbol in zip(measurements.names, symbols, strict=True) if symbol is None]
    if len(unmapped) > 0.8 * (len(symbols) - len(counter_indices)):
        raise InputError(
            f"{table.path}: gene IDs such as {format_names(unmapped, 3)} cannot be mapped to symbols. "
            f'Provide a table of IDs and symbols: {{ path = "{spec.path}", gene_ids = "..." }}.'
        )
    table.report.record_exclusions("gene IDs with no symbol", unmapped)
    columns: dict[str, int] = {}
    for index in sorted(
        set(range(len(symbols))) - set(counter_indices), key=lambda index: (-gene_totals[index], index)
    ):
        if (symbol := symbols[index]) and columns.setdefault(symbol, index) != index:
            table.report.record_exclusions("lower-expressed rows of a duplicate symbol", [measurements.names[index]])
    names = sorted(columns)
    names = [names[index] for index in select_by_pattern(table.path, spec.columns, names)]
    table.report.notes.append(f"{len(names):,} genes, {_SCALE_DESCRIPTIONS[scale]}")
    return aggregate_by_patient(table, measurements, {name: columns[name] for name in names})


def _to_log_scale(table: TableReader, measurements: Measurements, scale: str | None) -> tuple[str, list[float]]:
    """Convert the values in place. Return their original scale, and each gene's sum after conversion."""
    values = measurements.values
    chunks = list(iter_chunks(values.shape[1], values.shape[0]))
    minimum, maximum, is_integer, library_sizes = np.inf, -np.inf, True, np.zeros(len(values))
    negative_count = 0
    for chunk in chunks:
        chunk_values = np.nan_to_num(values[:, chunk])
        minimum, maximum = min(minimum, chunk_values.min(initial=0)), max(maximum, chunk_values.max(initial=0))
        is_integer = is_integer and bool((chunk_values == np.rint(chunk_values)).all())
        negative_count += int((chunk_values < 0).sum())
        library_sizes += chunk_values.sum(axis=1, dtype=np.float64)
    if scale is None:
        is_counts = is_integer and minimum >= 0 and maximum >= _COUNT_SCALE_THRESHOLD
        # Z-scores can also have a large maximum, but about half of them are negative.
        is_linear = maximum >= _LINEAR_SCALE_THRESHOLD and negative_count < 0.1 * values.size
        scale = "counts" if is_counts else "linear" if is_linear else "log"
    if scale == "counts" and minimum < 0:
        raise InputError(f'{table.path} contains the negative count {minimum:g}. Set scale = "linear" or "log".')
    cpm_factors = (1e6 / np.where(library_sizes > 0, library_sizes, np.nan)).astype(np.float32)[:, None]
    gene_totals: list[float] = []
    for chunk in chunks:
        chunk_values = values[:, chunk]
        if scale == "counts":
            chunk_values *= cpm_factors
        if scale != "log":
            # Batch correction produces a few negative values. Preserving their sign preserves the ranks.
            chunk_values[:] = np.copysign(np.log2(1 + np.abs(chunk_values)), chunk_values)
        gene_totals += np.nan_to_num(chunk_values).sum(axis=0, dtype=np.float64).tolist()
    return scale, gene_totals
