"""Bring a study up to date on a pool of workers."""
