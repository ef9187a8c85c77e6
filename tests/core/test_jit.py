"""Tests of Numba compilation and the kernel warm-up."""

import json
import subprocess
import sys

from histoatlas_core.jit import compile_kernel

WARM_UP_SCRIPT = """
import json

import numpy as np
import polars as pl
from numba.extending import is_jitted

from histoatlas_core.cohort.covariates import Design
from histoatlas_core.statistics.association.categorical import run_categorical_tests
from histoatlas_core.statistics.association.correlation import run_spearman_tests
from histoatlas_core.statistics.association.variables import encode_categorical_variables
from histoatlas_core.statistics.inference import resampling
from histoatlas_core.statistics.inference.config import AssociationConfig
from histoatlas_core.statistics.linear import kernels
from histoatlas_core.statistics.survival import cox, cox_likelihood, rmst, rmst_kernels
from histoatlas_core.statistics.warm_up import compile_kernels


def count_signatures():
    modules = cox_likelihood, kernels, resampling, rmst_kernels
    return {name: len(item.signatures) for module in modules for name, item in vars(module).items() if is_jitted(item)}


counts = [count_signatures()]
compile_kernels()
counts.append(count_signatures())

rng, rows = np.random.default_rng(0), np.arange(80)
config = AssociationConfig(permutations=20, ancova_permutations=20, max_permutations=1, bootstraps=40)
features, time_days, events = rng.random((80, 5)), rng.random(80), (rows % 3 > 0).astype(float)
variables = encode_categorical_variables(pl.DataFrame({"two": rows % 2, "three": rows % 3}).cast(pl.String))
pooled = Design(("age",), rows, rows // 40, rows // 40, {"age": rng.random(80)})
for design in (pooled, Design((), rows, rows * 0, rows * 0, {})):
    cox.run_cox_tests(features, time_days, events, design, config)
    rmst.run_rmst_tests(features, time_days, events, design, 0.8, config)
    run_spearman_tests(features, rng.random((80, 2), np.float32), ["a", "b"], design, config)
    run_categorical_tests(features, variables, design, config)
print(json.dumps([*counts, count_signatures()]))
"""


def test_warm_up_compiles_every_signature_that_association_tests_use():
    """A new process starts with no signatures, whatever ran before. Loading them from Numba's disk cache is fast."""
    process = subprocess.run([sys.executable, "-c", WARM_UP_SCRIPT], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    at_import, after_warm_up, after_use = json.loads(process.stdout)
    assert set(at_import.values()) == {0}
    assert after_warm_up == dict.fromkeys(at_import, 1)
    assert after_use == after_warm_up


def test_kernel_runs_without_writable_cache_directory(monkeypatch):
    def raise_permission_error(locator):
        raise PermissionError

    def compute_double(x):
        return 2 * x

    monkeypatch.setattr("numba.core.caching._CacheLocator.ensure_cache_path", raise_permission_error)
    compiled = compile_kernel(compute_double)
    assert (compiled(21), compiled.stats.cache_path) == (42, None)
