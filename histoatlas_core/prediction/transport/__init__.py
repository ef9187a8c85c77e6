"""Transport test: whether a feature block improves on a baseline as training and test data diverge (Parrish 2026)."""
