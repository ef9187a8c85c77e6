"""Formatting, findings and charts shared by the report, the explorer and the Dagster UI."""
