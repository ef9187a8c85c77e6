"""Image operations on slides and masks: tiling, resampling, morphology, stains, QC and overlays."""
