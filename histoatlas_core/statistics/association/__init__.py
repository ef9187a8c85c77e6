"""Correlation and group comparison tests."""
