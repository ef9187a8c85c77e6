"""Binary classification of patients from any features (Cheng et al., Nature Communications 2020)."""
