"""Survival estimators and tests."""
