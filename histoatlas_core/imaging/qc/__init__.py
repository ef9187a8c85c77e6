"""Tissue detection and slide quality control."""
