"""Resampling, multiple-testing correction and evidence grading."""
