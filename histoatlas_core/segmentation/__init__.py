"""Tissue and nucleus segmentation of slide tiles."""
