"""Clustering and embedding of patients."""
