"""Training examples, sampling, augmentation, losses, optimisation and metrics for the segmentation networks."""
