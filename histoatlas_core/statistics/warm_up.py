"""Ahead-of-time compilation of the association tests' Numba kernels, run by an idle worker process."""

import numpy as np

from histoatlas_core.cohort.covariates import Design
from histoatlas_core.statistics.inference.config import AssociationConfig
from histoatlas_core.statistics.survival.cox import run_cox_tests
from histoatlas_core.statistics.survival.rmst import run_rmst_tests


def compile_kernels() -> None:
    """Compile the kernels into Numba's disk cache, in the order in which the pooled cohort's assets need them."""
    rows = np.arange(40)
    config = AssociationConfig(permutations=1, max_permutations=1, bootstraps=40)
    feature, time_days, age = np.random.default_rng(0).random((3, len(rows)))
    survival = (feature[:, None], time_days, np.ones(len(rows)))
    type_codes = np.zeros_like(rows)
    adjusted = Design(("age",), rows, type_codes, type_codes, {"age": age})
    run_cox_tests(*survival, adjusted, config)
    for design in (adjusted, adjusted.drop_covariate("age")):  # the adjusted design runs every linear model kernel
        run_rmst_tests(*survival, design, config.horizon_days, config)
