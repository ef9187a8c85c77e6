"""Prognostic models: whether features predict survival and metastasis beyond the clinical variables."""
