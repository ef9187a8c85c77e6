"""Detect the kind of a table from its first rows and, where those are inconclusive, from its file name."""

import re
from pathlib import Path

from histoatlas_assets.errors import InputError
from histoatlas_assets.sources.tables.clinical.survival import DEATH_DATE_COLUMNS
from histoatlas_assets.sources.tables.molecular.mutations import is_mutation_list, parse_mutation_call
from histoatlas_assets.sources.tables.molecular.orientation import compute_gene_fraction
from histoatlas_assets.sources.tables.parsing.cells import mask_missing_values
from histoatlas_assets.sources.tables.parsing.column_names import (
    CLINICAL_KEYS,
    CLINICAL_SYNONYMS,
    GENE_COLUMNS,
    PATIENT_COLUMNS,
    is_outcome,
    is_time,
    normalize_name,
    normalize_names,
)
from histoatlas_assets.sources.tables.parsing.formats import open_table
from histoatlas_assets.sources.tables.parsing.measurements import (
    has_patients_as_columns,
    select_numeric_columns,
    select_value_columns,
)
from histoatlas_assets.sources.tables.parsing.spec import TableSpec
from histoatlas_assets.sources.tables.parsing.table import TableReader

NUMERIC_KIND = "numbers"
"""Either features or continuous targets. The caller decides from the study's other inputs."""
SURVIVAL_KIND = "survival"
"""An additional kind for a non-clinical table that also has survival endpoints."""

_FILE_NAME_PATTERNS = {
    "features": r"feature|hifs",
    "clinical": r"clinical|survival|tcga-cdr",
    "mutations": r"mutation",
    "continuous": r"cibersort|continuous|leuk|thorsson|immune|gistic|cn[av]\b|copy.?number|rppa|protein|methyl",
    "expression": r"expression|rna.?seq|geneexp|counts|tpm|fpkm",
    "categorical": r"subtype|categorical",
}
_WIDE_TABLE_COLUMNS = 10


def detect_table_kinds(root: Path, path: str) -> list[str]:
    """Return the kinds under which to list a table, or an empty list for a cell table, which the manifest references.

    Raise InputError with the reason if the table is unusable.
    """
    file_name = Path(path).name.lower()
    if re.search(r"\.gmt(\.\w+)?$", file_name):
        return ["gene_sets"]
    header_keys = PATIENT_COLUMNS + GENE_COLUMNS + normalize_names("slide x_um")
    table = open_table(root / path, TableSpec(path=path), header_keys)
    name_hint = next((kind for kind, pattern in _FILE_NAME_PATTERNS.items() if re.search(pattern, file_name)), None)
    if table.find_column(normalize_names("x_um")) is not None:
        return []
    slide_column = table.find_column(normalize_names("slide"))
    if slide_column is not None and name_hint is None:
        has_file_names = (
            table.read_text_column(table.first_block, slide_column).str.contains(r"\.[A-Za-z]\w{1,4}$").all()
        )
        if re.match(r"slides\.|.*manifest", file_name) or (has_file_names and len(table.names) <= _WIDE_TABLE_COLUMNS):
            return ["manifest"]
    if table.find_column(normalize_names("md5 file_id")) is not None:
        raise InputError("it is a list of GDC files")
    if all(normalize_name(column) in GENE_COLUMNS for column in table.names):
        raise InputError("it maps gene IDs; set it as `gene_ids` of an expression table that needs it")
    if is_mutation_list(table) and table.find_column(normalize_names("variant_classification")) is not None:
        return ["mutations"]
    return _detect_gene_table_kinds(table, name_hint) or _detect_patient_table_kinds(table, name_hint)


def _detect_gene_table_kinds(table: TableReader, name_hint: str | None) -> list[str]:
    """Return the kind of a gene-by-patient matrix, or an empty list if the table is not one."""
    row_labels = table.read_text_column(table.first_block, 0).drop_nulls().head(500)
    has_gene_rows = (
        table.find_column(GENE_COLUMNS) is not None
        or has_patients_as_columns(table, set)
        or compute_gene_fraction(row_labels) > 0.5
    )
    if not (
        has_gene_rows or compute_gene_fraction(table.names[:500]) >= 0.5 or name_hint in ("mutations", "expression")
    ):
        return []
    if name_hint in ("continuous", "mutations", "expression"):
        return [name_hint]
    last_columns = range(max(len(table.names) - 20, 1), len(table.names))
    sample_values = mask_missing_values(table.first_block.select_columns(last_columns)).drop_nulls().unique().head(1000)
    return ["mutations" if all(parse_mutation_call(text) is not None for text in sample_values) else "expression"]


def _detect_patient_table_kinds(table: TableReader, name_hint: str | None) -> list[str]:
    """Return the kinds of a table with one row per patient."""
    has_survival = any(
        (is_outcome(name) and is_time(name)) or normalize_name(name) in DEATH_DATE_COLUMNS for name in table.names
    )
    value_columns = select_value_columns(
        table, lambda name: "clinical" if is_outcome(name) or normalize_name(name) in CLINICAL_KEYS else None
    )
    numeric_columns = select_numeric_columns(table, value_columns)
    column_keys = set(map(normalize_name, table.names))
    clinical_fields = {field for field, synonyms in CLINICAL_SYNONYMS.items() if column_keys.intersection(synonyms)}
    if name_hint == "clinical":
        return ["clinical"]
    if name_hint is None and len(numeric_columns) < _WIDE_TABLE_COLUMNS:
        if has_survival or len(clinical_fields - {"cancer_type", "purity"}) > 1:
            return ["clinical"]
        if "purity" in clinical_fields:
            return ["purity"]

    if name_hint in ("features", "categorical"):
        kinds = [name_hint]
    else:
        kinds = [name_hint or NUMERIC_KIND] if numeric_columns else []
        if len(value_columns) > len(numeric_columns):
            kinds.append("categorical")
    if not kinds and not clinical_fields:
        raise InputError("it has no usable column")
    return (kinds or ["clinical"]) + ([SURVIVAL_KIND] if has_survival else [])
