"""The default gene panel and gene sets, and per-patient pathway scores."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_PANEL = """
    ACTA2 AKT1 ALDH1A1 ALK APC AR ARID1A ATM AURKA BAP1 BAX BCL2 BCL2L1 BIRC5 BRAF BRCA1 BRCA2 CA9 CASP3 CASP8 CCNB1
    CCND1 CCNE1 CD14 CD163 CD19 CD274 CD3D CD3E CD4 CD40 CD44 CD68 CD79A CD80 CD86 CD8A CD8B CDH1 CDH2 CDK1 CDK2
    CDK4 CDK6 CDKN2A CHEK1 CHEK2 CTLA4 CTNNB1 CXCL10 CXCL9 E2F1 EGFR ERBB2 ESR1 FAS FBXW7 FGFR1 FGFR2 FGFR3 FN1
    FOXP3 GZMA GZMB HAVCR2 HIF1A HRAS IDH1 IDH2 IDO1 IFNG IL10 IL2 IL6 ITGAM JAK2 KEAP1 KIT KRAS LAG3 LDHA MCL1 MCM2
    MET MGMT MKI67 MLH1 MS4A1 MSH2 MSH6 MTOR MYC NANOG NF1 NF2 NFE2L2 NKG7 NOTCH1 NRAS PARP1 PCNA PDCD1 PDCD1LG2
    PDGFRA PGR PIK3CA PLK1 PRF1 PROM1 PTEN RAD51 RB1 RET SETD2 SLC2A1 SMAD4 SMARCA4 SNAI1 SNAI2 SOX2 STK11 TERT
    TGFB1 TIGIT TNF TOP2A TP53 TWIST1 VEGFA VHL VIM ZEB1 ZEB2
"""
GENE_PANEL = tuple(_PANEL.split())
"""The 133 genes that are tested individually by default."""

_SIGNATURES = {
    "T_CELLS": "CD3D CD3E CD4 CD8A CD8B FOXP3 IL2",
    "CYTOTOXICITY": "CD8A CD8B GZMA GZMB IFNG NKG7 PRF1",
    "IMMUNE_CHECKPOINTS": "CD274 CTLA4 HAVCR2 IDO1 LAG3 PDCD1 PDCD1LG2 TIGIT",
    "INTERFERON_GAMMA": "CD274 CXCL10 CXCL9 IDO1 IFNG JAK2",
    "MYELOID_CELLS": "CD14 CD163 CD68 CD80 CD86 IL10 ITGAM",
    "CELL_CYCLE": "AURKA BIRC5 CCNB1 CCNE1 CDK1 CDK2 E2F1 MCM2 MKI67 PCNA PLK1 TOP2A",
    "DNA_REPAIR": "ATM BRCA1 BRCA2 CHEK1 CHEK2 MLH1 MSH2 MSH6 PARP1 RAD51",
    "EMT": "ACTA2 CDH2 FN1 SNAI1 SNAI2 TGFB1 TWIST1 VIM ZEB1 ZEB2",
    "HYPOXIA": "CA9 HIF1A LDHA SLC2A1 VEGFA",
    "STEMNESS": "ALDH1A1 CD44 NANOG PROM1 SOX2",
}
SIGNATURES = {name: tuple(genes.split()) for name, genes in _SIGNATURES.items()}
"""Default gene sets of standard markers from the panel. Every gene is upregulated in its set's process."""


def get_gene_set_indices(genes: Sequence[str], sets: Mapping[str, Collection[str]]) -> dict[str, NDArray[np.intp]]:
    """Return each set's sorted, unique indices into ``genes``. Genes that are not in ``genes`` are ignored."""
    index_by_gene = {gene: index for index, gene in enumerate(genes)}
    return {
        name: np.array(sorted({index_by_gene[gene] for gene in members if gene in index_by_gene}), dtype=np.intp)
        for name, members in sets.items()
    }


def compute_pathway_scores(
    expression: NDArray[np.floating[Any]],
    genes: Sequence[str],
    sets: Mapping[str, Collection[str]],
    strata: NDArray[Any] | None = None,
    min_genes: int = 5,
) -> NDArray[np.float64]:
    """Score each patient on each gene set as the mean z-score of the set's genes.

    Parameters
    ----------
    expression : ndarray of shape (patients, genes)
        Log expression, NaN where missing. Missing values and constant genes are ignored.
    genes : sequence of str
        Column names of ``expression``.
    sets : mapping of str to collection of str
        The genes of each set.
    strata : ndarray of shape (patients,), optional
        Genes are standardised within each stratum, so a patient's score is the same in the pooled cohort as in their
        own cancer type.
    min_genes : int
        A score from fewer genes is NaN.

    Returns
    -------
    ndarray of shape (patients, sets)
        The scores.
    """
    members = list(get_gene_set_indices(genes, sets).values())
    used_genes = np.unique(np.concatenate([np.empty(0, np.intp), *members]))
    membership = np.zeros((len(used_genes), len(members)))
    for column, rows in enumerate(members):
        membership[np.searchsorted(used_genes, rows), column] = 1
    strata = np.zeros(len(expression)) if strata is None else strata
    scores = np.full((len(expression), len(members)), np.nan)
    for stratum in np.unique(strata):
        rows = np.flatnonzero(strata == stratum)
        values = expression[np.ix_(rows, used_genes)].astype(np.float64)
        is_usable = ~np.isnan(values) & (np.fmax.reduce(values) > np.fmin.reduce(values))
        n = is_usable.sum(axis=0)
        centred = np.where(is_usable, values - np.sum(values, axis=0, where=is_usable) / np.maximum(n, 1), 0)
        sd = np.sqrt(np.square(centred).sum(axis=0) / np.maximum(n - 1, 1))
        totals = (centred / np.where(sd > 0, sd, 1)) @ membership
        counts = is_usable @ membership
        scores[rows] = np.where(counts >= min_genes, totals / np.maximum(counts, 1), np.nan)
    return scores
