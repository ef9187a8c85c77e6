"""Find and load segmentation models."""
