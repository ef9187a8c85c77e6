"""Statistical tests, clustering and enrichment analysis."""
