"""Load the molecular and user-defined targets, aligned to the patients of one cohort."""

from collections.abc import Iterator
from typing import Any

import polars as pl

from histoatlas_assets.assets.external_inputs import (
    CATEGORICAL_TABLE,
    CONTINUOUS_TABLE,
    EXPRESSION_TABLE,
    GENE_SETS_TABLE,
    MUTATIONS_TABLE,
)
from histoatlas_assets.incremental.definition import AssetContext
from histoatlas_assets.sources.tables.parsing.matrix import PatientMatrix
from histoatlas_core.array_types import FloatArray
from histoatlas_core.statistics.association.variables import CategoricalVariables, encode_categorical_variables
from histoatlas_core.statistics.enrichment.gene_sets import GENE_PANEL, SIGNATURES, compute_pathway_scores

NUMERIC_TARGET_TABLES = (EXPRESSION_TABLE, GENE_SETS_TABLE, CONTINUOUS_TABLE)
CATEGORICAL_TARGET_TABLES = (MUTATIONS_TABLE, CATEGORICAL_TABLE)


def _select_genes(context: AssetContext, matrix: PatientMatrix, use_all_if_small: bool) -> list[str]:
    """Apply ``[statistics] genes``. A small table that has no gene of the panel is always used in full."""
    settings = context.settings.statistics
    if settings.genes == "all":
        return matrix.names
    if settings.genes != "panel":
        return matrix.filter_present_names(dict.fromkeys(settings.genes))
    panel_genes, is_small = matrix.filter_present_names(GENE_PANEL), len(matrix.names) <= settings.small_table_genes
    return matrix.names if is_small and (use_all_if_small or not panel_genes) else panel_genes


def _get_target_inputs(context: AssetContext, *kinds: str) -> dict[str, Any]:
    gene_settings = context.settings.statistics.model_dump(mode="json", include={"genes", "small_table_genes"})
    return {kind: context.study.tables.get_fingerprint_inputs(kind) for kind in kinds} | gene_settings


def _get_missing_table_reason(context: AssetContext, *kinds: str) -> str | None:
    has_table = any(getattr(context.settings.tables, kind) for kind in kinds)
    return None if has_table else f"there is no [tables] {' or '.join(kinds)}"


def _score_pathways(
    context: AssetContext, expression: PatientMatrix, patients: pl.DataFrame
) -> tuple[list[str], FloatArray]:
    """Return the names and scores of the gene sets that have at least ``[gsea] min_genes`` measured genes."""
    min_genes, all_sets = context.settings.gsea.min_genes, context.study.tables.load_gene_sets() or SIGNATURES
    measured_sets = {name: set(expression.filter_present_names(members)) for name, members in all_sets.items()}
    gene_sets = {name: members for name, members in measured_sets.items() if len(members) >= min_genes}
    genes = sorted(set().union(*gene_sets.values()))
    values = expression.align_to_patients(patients["patient"].to_list(), genes)
    strata = patients["cancer_type"].rank("dense").to_numpy()
    return list(gene_sets), compute_pathway_scores(values, genes, gene_sets, strata, min_genes)


def iter_numeric_targets(context: AssetContext, patients: pl.DataFrame) -> Iterator[tuple[str, list[str], FloatArray]]:
    """Yield each target set's name, its target names, and their values with shape (patients, targets)."""
    tables, patient_ids = context.study.tables, patients["patient"].to_list()
    if expression := tables.load_expression():
        genes = _select_genes(context, expression, use_all_if_small=False)
        yield expression.target_set, genes, expression.align_to_patients(patient_ids, genes)
        yield "pathways", *_score_pathways(context, expression, patients)
    for matrix in tables.load_continuous_targets():
        yield matrix.target_set, matrix.names, matrix.align_to_patients(patient_ids)


def get_numeric_target_inputs(context: AssetContext) -> dict[str, Any]:
    inputs = _get_target_inputs(context, "expression", "gene_sets", "continuous")
    return inputs | {"min_genes": context.settings.gsea.min_genes}


def get_numeric_skip_reason(context: AssetContext) -> str | None:
    return _get_missing_table_reason(context, "expression", "continuous")


def iter_categorical_targets(
    context: AssetContext, patients: pl.DataFrame
) -> Iterator[tuple[str, CategoricalVariables]]:
    """Yield each target set's name and variables: first the mutated genes, then the user's categorical columns."""
    tables, patient_ids = context.study.tables, patients["patient"].to_list()
    if mutations := tables.load_mutations():
        genes = _select_genes(context, mutations, use_all_if_small=True)
        codes = mutations.align_to_patients(patient_ids, genes).astype(float)
        yield mutations.target_set, CategoricalVariables(genes, codes, [("wild type", "mutated")] * len(genes))
    for matrix in tables.load_categorical_targets():
        yield matrix.target_set, encode_categorical_variables(matrix.align_to_patients(patient_ids))


def get_categorical_target_inputs(context: AssetContext) -> dict[str, Any]:
    return _get_target_inputs(context, "mutations", "categorical")


def get_categorical_skip_reason(context: AssetContext) -> str | None:
    return _get_missing_table_reason(context, "mutations", "categorical")
