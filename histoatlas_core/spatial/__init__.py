"""Tissue compartments, the tumour boundary and the distance bands around it."""
