"""Readers for expression, mutation and gene set files."""
