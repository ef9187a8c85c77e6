"""Download TCGA's slides and tables from the Genomic Data Commons."""
