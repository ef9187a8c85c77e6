"""Readers for clinical and survival tables."""
