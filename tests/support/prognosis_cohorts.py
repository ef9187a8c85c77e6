"""Simulated cohorts in which the first feature raises the hazard of death and the odds of nodal metastasis."""

import numpy as np
import polars as pl


def simulate_cohort(count, features, seed, effect=0.0, age_effect=0.0):
    """Return the clinical table and the feature table."""
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(count, features))
    age = rng.normal(62, 10, count)
    risk = effect * values[:, 0] + age_effect * (age - 62) / 10
    death = rng.exponential(1000 * np.exp(-risk))
    censoring = rng.exponential(2500, count)
    is_node_positive = rng.random(count) < 1 / (1 + np.exp(-risk))
    patients = pl.DataFrame(
        {
            "patient": [f"p{index:04}" for index in range(count)],
            "cancer_type": "COAD",
            "age": age,
            "sex": rng.choice(["female", "male"], count),
            "stage": np.where(is_node_positive, "III", rng.choice(["I", "II"], count)),
            "t_stage": rng.choice(["T1", "T2", "T3", "T4"], count),
            "n_stage": np.where(is_node_positive, rng.choice(["N1", "N2"], count), "N0"),
            "m_stage": rng.choice(["M0", "M1"], count, p=[0.75, 0.25]),
            "msi": rng.choice(["MSS", "MSI-L", "MSI-H"], count),
            "os_days": np.ceil(np.minimum(death, censoring) / 30) * 30,
            "os_event": death < censoring,
        }
    )
    return patients, pl.DataFrame(values, [f"f{index}" for index in range(features)])
