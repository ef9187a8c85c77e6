"""Configuration of gene set enrichment analysis."""

from pydantic import BaseModel, ConfigDict, PositiveInt

from histoatlas_core.statistics.inference.config import OpenUnitInterval


class GseaConfig(BaseModel):
    model_config = ConfigDict(frozen=True)

    permutations: PositiveInt = 2000
    min_genes: PositiveInt = 5
    """Minimum number of a set's genes in the expression matrix, for both GSEA and pathway scores."""
    fdr: OpenUnitInterval = 0.25
