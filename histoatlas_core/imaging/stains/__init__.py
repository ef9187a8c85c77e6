"""Stain deconvolution and normalisation."""
