"""Cohort construction: patient ids, sample selection, stages, covariates and feature preprocessing."""
