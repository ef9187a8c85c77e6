"""Batched linear models."""
