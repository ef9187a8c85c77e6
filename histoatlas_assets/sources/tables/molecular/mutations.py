"""Read mutations as a patient-by-gene matrix of 1 (mutated), 0 (wild type) and NaN (not sequenced)."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from histoatlas_assets.errors import InputError
from histoatlas_assets.sources.tables.molecular.genes import load_human_genes, to_symbols
from histoatlas_assets.sources.tables.molecular.orientation import get_non_gene_reason, has_genes_as_rows
from histoatlas_assets.sources.tables.parsing.blocks import Block
from histoatlas_assets.sources.tables.parsing.cells import mask_missing_values
from histoatlas_assets.sources.tables.parsing.column_names import (
    GENE_COLUMNS,
    PATIENT_COLUMNS,
    format_names,
    normalize_name,
    normalize_names,
    select_by_pattern,
)
from histoatlas_assets.sources.tables.parsing.limits import check_size
from histoatlas_assets.sources.tables.parsing.matrix import ParsedTables, PatientMatrix, iter_chunks, pool_patients
from histoatlas_assets.sources.tables.parsing.measurements import (
    PatientProvider,
    aggregate_by_patient,
    read_sample_columns,
    read_sample_rows,
    select_value_columns,
)
from histoatlas_assets.sources.tables.parsing.samples import (
    group_rows_by_patient,
    iter_sample_blocks,
    open_patient_table,
    validate_variable_names,
)
from histoatlas_assets.sources.tables.parsing.spec import MatrixSpec
from histoatlas_assets.sources.tables.parsing.table import TableReader
from histoatlas_core.cohort.patients import match_patients

_CHANGES_PROTEIN = dict.fromkeys(
    normalize_names(
        "Missense_Mutation Nonsense_Mutation Frame_Shift_Del Frame_Shift_Ins In_Frame_Del In_Frame_Ins Splice_Site "
        "Nonstop_Mutation Translation_Start_Site Start_Codon_SNP Start_Codon_Del Start_Codon_Ins Stop_Codon_Del "
        "Stop_Codon_Ins De_novo_Start_InFrame De_novo_Start_OutOfFrame Splice_Site_SNP Splice_Site_Del "
        "Splice_Site_Ins Fusion Indel Missense Nonsense Frameshift missense_variant stop_gained stop_lost start_lost "
        "frameshift_variant inframe_insertion inframe_deletion splice_acceptor_variant splice_donor_variant"
    ),
    True,
) | dict.fromkeys(
    normalize_names(
        "Silent Intron 3'UTR 5'UTR 3'Flank 5'Flank IGR RNA lincRNA Splice_Region Targeted_Region Synonymous "
        "synonymous_variant intron_variant"
    ),
    False,
)
_PASSING_FILTER_PATTERN = r"(?i)^((pass|wga|native_wga_mix)[,;.]? *)+$"
"""MC3 flags every call from whole-genome-amplified DNA. These are accepted: most ovarian cancers have no others."""
_FAILED_FILTER_REASON = "that failed the caller's FILTER"
_CALL_CODES = (
    dict.fromkeys(normalize_names("wt wild wild_type no n false neg negative"), 0.0)
    | dict.fromkeys(normalize_names("mut mt mutant mutated mutation yes y true pos positive"), 1.0)
    | dict.fromkeys(normalize_names("ns np not_sequenced not_profiled not_tested"), np.nan)
    | {name: float(changes) for name, changes in _CHANGES_PROTEIN.items()}
)
_PROTEIN_CHANGE = re.compile(
    r"(?i:([pc]\.)?[A-Z*]+-?\d+\S*|([pc]\.)?[*-]?\d+[A-Z_*][A-Z\d_*>]+)|[A-Z*]+(del|ins|dup|fs)\S*"
)
_SYNONYMOUS_CHANGE = re.compile(r"(?:p\.)?([A-Z][a-z]{2}|[A-Z*])\d+(?:=|\1)")


def read_mutations(root: Path, specs: Sequence[MatrixSpec], get_known_patients: PatientProvider) -> ParsedTables:
    """Read MAFs and mutation matrices into one matrix. A gene is mutated if any table reports it."""
    tables = [open_patient_table(root, spec) for spec in specs]
    matrices = [
        _read_mutation_list(table) if is_mutation_list(table) else _read_mutation_matrix(table, get_known_patients)
        for table in tables
    ]
    reports = [table.report for table in tables]
    for report, matrix in zip(reports, matrices, strict=True):
        report.notes.insert(0, f"{len(matrix.names):,} genes")
    if len(matrices) == 1:
        return ParsedTables(reports, [replace(matrices[0], target_set="mutations")])
    matrices, all_patients = pool_patients(matrices)
    genes = sorted({gene for matrix in matrices for gene in matrix.names})
    values = np.full((len(genes), len(all_patients)), np.nan, np.float32).T
    # A MAF lists only mutated genes, so its patients are wild type for the genes that only other MAFs list.
    maf_matrices = [
        matrix
        for table, matrix in zip(tables, matrices, strict=True)
        if is_mutation_list(table) and not table.spec.columns
    ]
    is_maf_gene = np.isin(genes, [gene for matrix in maf_matrices for gene in matrix.names])
    for matrix in matrices:
        rows = match_patients(matrix.patients, all_patients)
        for chunk in iter_chunks(len(genes), len(rows)):
            calls = matrix.align_to_patients(matrix.patients, genes[chunk])
            calls[np.isnan(calls) & is_maf_gene[chunk] & (matrix in maf_matrices)] = 0
            values[rows, chunk] = np.fmax(values[rows, chunk], calls)
    return ParsedTables(reports, [PatientMatrix("mutations", all_patients, genes, values)])


def is_mutation_list(table: TableReader) -> bool:
    """Return whether the table has one row per mutation, as a MAF does."""
    return table.find_column(GENE_COLUMNS) is not None and (
        table.spec.id is not None or table.find_column(PATIENT_COLUMNS) is not None
    )


def _read_protein_changes(table: TableReader) -> tuple[list[str], pl.DataFrame]:
    """Return the sorted IDs of the sequenced samples, and the ``sample`` and ``gene`` of each protein-changing call."""
    gene_column = table.find_column(GENE_COLUMNS)
    assert gene_column is not None
    effect_column = table.find_column(normalize_names("variant_classification effect consequence"))
    filter_column = table.find_column(normalize_names("filter"))
    if effect_column is None:
        raise InputError(
            f"{table.path} has no column 'Variant_Classification', which is needed to exclude silent calls. "
            f"Its columns: {format_names(table.names, 20)}. Add it, or map a column: "
            'rename = { "..." = "Variant_Classification" }.'
        )
    samples: set[str] = set()
    call_frames = []
    excluded_counts: Counter[str] = Counter()
    for ids, block in iter_sample_blocks(table):
        effects = mask_missing_values(table.read_cells(block, [effect_column])).alias(table.names[effect_column])
        classes = {
            text: _CHANGES_PROTEIN.get(normalize_name(text))
            for text in effects.drop_nulls().unique(maintain_order=True)
        }
        if unknown_classes := [text for text, changes in classes.items() if changes is None]:
            raise InputError(
                f"{table.path}, column {effects.name!r}: {unknown_classes[0]!r} is not a known variant class. "
                f'Map it: values = {{ "{effects.name}" = {{ "{unknown_classes[0]}" = "Missense_Mutation" }} }}, '
                'or "Silent".'
            )
        changes_protein = effects.is_in([text for text, changes in classes.items() if changes]).fill_null(False)
        calls = pl.DataFrame(
            {
                "sample": ids,
                "gene": mask_missing_values(table.read_cells(block, [gene_column])),
                "changes": changes_protein,
            }
        )
        calls = calls.with_columns(is_unclassified=effects.is_null() & pl.col("gene").is_not_null())
        if filter_column is not None:
            flags = mask_missing_values(table.read_cells(block, [filter_column])).str.normalize("NFKC")
            calls = calls.filter(flags.str.contains(_PASSING_FILTER_PATTERN).fill_null(True))
        excluded_counts[_FAILED_FILTER_REASON] += len(ids) - calls.height
        excluded_counts["without a variant class"] += int(calls["is_unclassified"].sum())
        excluded_counts["that do not change the protein"] += int((~calls["changes"] & ~calls["is_unclassified"]).sum())
        samples.update(calls["sample"].unique())
        # Casting to Categorical copies the strings, which frees the block's buffer.
        call_frames.append(calls.filter("changes").select(pl.col("sample", "gene").cast(pl.Categorical)).drop_nulls())
    table.report.notes += [
        f"calls {reason}, not counted: {count}" for reason, count in excluded_counts.items() if count
    ]
    if not samples and excluded_counts[_FAILED_FILTER_REASON]:
        raise InputError(
            f"{table.path}: no call has FILTER = PASS. Correct that column, or map its codes with `values`."
        )
    return sorted(samples), pl.concat(call_frames).unique().cast(pl.String)


def _read_mutation_list(table: TableReader) -> PatientMatrix:
    sample_ids, calls = _read_protein_changes(table)
    samples_by_patient = group_rows_by_patient(table, sample_ids)
    rows = {sample_ids[index]: row for row, group in enumerate(samples_by_patient.values()) for index in group}
    calls = calls.filter(pl.col("sample").is_in(list(rows)))
    gene_names = calls["gene"].unique().sort().to_list()
    symbols = {name: symbol for name, symbol in zip(gene_names, to_symbols(gene_names), strict=True) if symbol}
    table.report.record_exclusions("gene IDs with no symbol", (name for name in gene_names if name not in symbols))
    genes = _select_genes(table, sorted(set(symbols.values())))
    gene_indices = {name: index for index, name in enumerate(genes)}
    columns = {name: gene_indices[symbol] for name, symbol in symbols.items() if symbol in gene_indices}
    calls = calls.filter(pl.col("gene").is_in(list(columns)))
    check_size(table.path, "numbers", len(genes) * len(samples_by_patient))
    values = np.zeros((len(genes), len(samples_by_patient)), np.float32).T
    values[calls["sample"].replace_strict(rows).to_numpy(), calls["gene"].replace_strict(columns).to_numpy()] = 1
    return PatientMatrix("", list(samples_by_patient), genes, values)


def _select_genes(table: TableReader, genes: Sequence[str]) -> list[str]:
    if not genes:
        raise InputError(f"{table.path} has no mutation in any gene. Correct it, or remove it from [tables].")
    return [genes[index] for index in select_by_pattern(table.path, table.spec.columns, genes)]


def _read_mutation_matrix(table: TableReader, get_known_patients: PatientProvider) -> PatientMatrix:
    convert_block = partial(_read_calls, table)
    if has_genes_as_rows(table, get_known_patients):
        measurements = read_sample_columns(table, convert_block)
    else:
        measurements = read_sample_rows(
            table, _select_call_columns(table, select_value_columns(table, get_non_gene_reason)), convert_block
        )
    names = [symbol or name for name, symbol in zip(measurements.names, to_symbols(measurements.names), strict=True)]
    validate_variable_names(table, names)
    gene_indices = {name: index for index, name in enumerate(names)}
    columns = {name: gene_indices[name] for name in _select_genes(table, sorted(names))}
    return aggregate_by_patient(table, measurements, columns, combine_samples=partial(np.fmax.reduce, axis=0))


def _select_call_columns(table: TableReader, column_indices: Sequence[int]) -> list[int]:
    """Drop the columns, such as comments, whose name is not a gene and whose values are not mutation calls."""

    def is_text(index: int) -> bool:
        if table.names[index].upper() in load_human_genes():
            return False
        values = mask_missing_values(table.read_text_column(table.first_block, index)).drop_nulls().unique()
        return len(values) > 0 and all(parse_mutation_call(text) is None and not text.isdigit() for text in values)

    text_columns = {index: table.names[index] for index in column_indices if is_text(index)}
    table.report.record_exclusions("text columns", text_columns.values())
    return [index for index in column_indices if index not in text_columns]


def _read_calls(
    table: TableReader, block: Block, column_indices: Sequence[int], row_labels: pl.Series
) -> NDArray[np.float64]:
    cells = table.read_cells(block, column_indices).cast(pl.String)
    distinct_cells = cells.unique(maintain_order=True).drop_nulls()
    call_values = {}
    for text, normalized_text in zip(
        distinct_cells, mask_missing_values(distinct_cells).str.normalize("NFKC"), strict=True
    ):
        call_value = np.nan if normalized_text is None else parse_mutation_call(normalized_text)
        if call_value is None:
            row, column = divmod(cells.index_of(text) or 0, len(column_indices))
            raise InputError(
                f"{table.path}, column {table.names[column_indices[column]]!r}, row {row_labels[row]!r}: "
                f"{normalized_text[:80]!r} is not 1 (mutated), 0 (wild type), blank (unknown) or a protein change. "
                "Correct it, or select the genes with `columns`."
            )
        call_values[text] = call_value
    values = cells.replace_strict(call_values, default=np.nan, return_dtype=pl.Float64)
    return values.to_numpy().reshape(len(block), len(column_indices))


def parse_mutation_call(text: str) -> float | None:
    """Return 1 (mutated), 0 (wild type or synonymous), NaN (not sequenced), or None if ``text`` is not a call."""
    if re.fullmatch(r"[01]([.,]0+)?([eE][+-]?0+)?", text):
        return float(text[0])
    if (call := _CALL_CODES.get(normalize_name(text))) is not None:
        return call
    changes = re.split(r"[\s,;]+", text)
    if all(_PROTEIN_CHANGE.fullmatch(change) or _CALL_CODES.get(normalize_name(change)) == 1 for change in changes):
        return float(not all(_SYNONYMOUS_CHANGE.fullmatch(change) for change in changes))
    return None
