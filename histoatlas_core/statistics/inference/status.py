"""Status codes of statistical tests."""

from enum import StrEnum


class EstimateStatus(StrEnum):
    ok = "ok"
    few_patients = "too few patients"
    few_events = "too few events"
    small_group = "too few patients in a group"
    many_groups = "too many groups"
    constant_feature = "constant feature"
    constant_target = "constant target"
    collinear = "determined by the covariates"
    separation = "separation"
    covariate_separation = "separation by a covariate"
    no_convergence = "no convergence"
