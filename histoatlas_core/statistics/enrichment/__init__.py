"""Enrichment tests for clusters."""
