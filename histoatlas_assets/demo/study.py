"""Draw the demo study: slides and tables that share a hidden level of immune infiltration."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import tomlkit
from joblib import cpu_count

from histoatlas_assets.demo.pyramid import write_pyramid
from histoatlas_assets.errors import InputError
from histoatlas_assets.reporting.formatting import SYNTHETIC_MARKER
from histoatlas_assets.study.settings import SETTINGS_FILE
from histoatlas_core.imaging.synthetic import MPP, Morphology, generate_section

PLANTED_FEATURE = "intratumoral_lymphocyte_density"
PLANTED_HAZARD_RATIO = 0.4
"""Of death, per standard deviation of log lymphocyte density."""

PATIENT_COUNT = 80
_SIDE_UM = 640
_SEED = 1
_IMMUNE_GENES = ("CD3D", "CD3E", "CD8A", "CD8B", "GZMA", "GZMB", "PRF1", "NKG7", "IFNG", "CXCL9", "CXCL10")
_CYCLE_GENES = ("MKI67", "TOP2A", "PCNA", "CCNB1", "CDK1", "AURKA", "PLK1", "MCM2", "BIRC5")
_NULL_GENES = ("TP53", "KRAS", "EGFR", "PTEN", "CDH1", "VIM", "FN1", "ZEB1", "SNAI1", "SNAI2", "TWIST1", "VEGFA")

_SETTINGS = """\
# A synthetic study, drawn by `histoatlas demo`.

[qc]
min_tissue_mm2 = 0.1  # the slides are tiny

[tables]
clinical = "clinical.csv"
expression = "expression.csv"
mutations = "mutations.csv"
continuous = "immune_fractions.csv"
categorical = "subtypes.csv"
"""

_FULL_SETTINGS = """\
[features]
families = ["histomics", "landscape", "nuclear", "structural"]

[landscape]  # small patches, for tiny slides
patch_side = 4
immune_min_cells = 1

[structural]
max_fields = 1
min_fields = 1

[prognosis]
external = { column = "cancer_type", value = "SYNTH_B" }

[classifier]
label = "grade"
positive = "high"
external = { column = "batch", value = "2" }

[transport]
label = "grade"
positive = "high"
"""


def _generate_pathology_columns(truth: pl.DataFrame, rng: np.random.Generator) -> dict[str, Any]:
    """Clinical columns for the companion methods. Grade follows atypia, and spread to nodes a lack of lymphocytes."""
    n, immune, atypia = truth.height, truth["immune"].to_numpy(), truth["atypia"].to_numpy()
    return {
        "t_stage": rng.choice(["T1", "T2", "T3", "T4"], n),
        "n_stage": np.array(["N0", "N1", "N2"])[np.digitize(rng.normal(-immune, 0.7), [0, 1])],
        "m_stage": rng.choice(["M0", "M1"], n, p=[0.6, 0.4]),
        "msi": rng.choice(["MSS", "MSI-L", "MSI-H"], n),
        "grade": np.where(rng.normal(atypia, 0.4) > 0, "high", "low"),
        "batch": rng.choice(["1", "2"], n, p=[0.7, 0.3]),
    }


def _write_tables(folder: Path, truth: pl.DataFrame, rng: np.random.Generator) -> None:
    n, immune, atypia = truth.height, truth["immune"].to_numpy(), truth["atypia"].to_numpy()
    age, stage = rng.normal(63, 9, n).round(), rng.integers(0, 4, n)
    log_hazard = np.log(PLANTED_HAZARD_RATIO) * immune + 0.015 * (age - 63) + 0.15 * (stage - 1.5)
    death, progression = (rng.exponential(days, n) * np.exp(-log_hazard) for days in (900, 1200))
    progression, last_seen = np.minimum(progression, death), rng.uniform(1200, 3600, n)
    inflamed = immune + rng.normal(0, 0.6, n)

    def expression(driver: np.ndarray | float) -> np.ndarray:
        return np.asarray(rng.uniform(6, 10) + driver + rng.normal(0, 0.9, n))

    tables: dict[str, dict[str, Any]] = {
        "clinical": {
            "cancer_type": truth["cancer_type"],
            "age": age,
            "sex": rng.choice(["female", "male"], n),
            "stage": np.array(["I", "II", "III", "IV"])[stage],
            "site": rng.choice(["north", "south"], n),
            "purity": rng.uniform(0.4, 0.9, n),
            "os_days": np.ceil(np.minimum(death, last_seen)),
            "os_event": (death <= last_seen).astype(int),
            "pfs_days": np.ceil(np.minimum(progression, last_seen)),
            "pfs_event": (progression <= last_seen).astype(int),
            **_generate_pathology_columns(truth, rng.spawn(1)[0]),
        },
        "expression": {
            gene: expression(driver)
            for genes, driver in ((_IMMUNE_GENES, immune), (_CYCLE_GENES, atypia), (_NULL_GENES, 0.0))
            for gene in genes
        },
        "mutations": {
            "TP53": (atypia + rng.normal(0, 0.7, n) > 0).astype(int),
            "KRAS": rng.binomial(1, 0.3, n),
        },
        "immune_fractions": {"t_cell_fraction": 1 / (1 + np.exp(2 - 0.6 * immune + rng.normal(0, 0.4, n)))},
        "subtypes": {"immune_subtype": np.array(["cold", "mixed", "hot"])[np.digitize(inflamed, [-0.5, 0.5])]},
    }
    for name, columns in tables.items():
        pl.DataFrame({"patient": truth["patient"], **columns}).write_csv(folder / f"{name}.csv", float_precision=3)


def generate_study(directory: Path, full: bool, track: Callable[[Iterable[None], int], Iterable[None]]) -> None:
    """Draw whatever of the study is missing. ``track`` wraps the slides as they finish, for a progress bar."""
    if (
        not (directory / SYNTHETIC_MARKER).exists()
        and directory.exists()
        and (directory.is_file() or any(directory.iterdir()))
    ):
        raise InputError(f"{directory} is not empty, and is not an earlier demo. Name a new folder.")
    directory.mkdir(parents=True, exist_ok=True)
    (directory / SYNTHETIC_MARKER).write_text(
        "This study is synthetic: `histoatlas demo` drew its slides and made up its tables.\n"
    )
    rng = np.random.default_rng(_SEED)
    truth = pl.DataFrame(
        {
            "patient": [f"SYNTH-{number:03d}" for number in range(1, PATIENT_COUNT + 1)],
            "cancer_type": ["SYNTH_A", "SYNTH_B"] * (PATIENT_COUNT // 2),
            "immune": rng.standard_normal(PATIENT_COUNT),
            "atypia": rng.standard_normal(PATIENT_COUNT),
        }
    )
    if not (directory / SETTINGS_FILE).exists():
        _write_tables(directory, truth, rng)
        (directory / SETTINGS_FILE).write_text(_SETTINGS, encoding="utf-8")
    if full:
        settings = tomlkit.parse((directory / SETTINGS_FILE).read_text(encoding="utf-8"))
        for name, section in tomlkit.parse(_FULL_SETTINGS).items():
            settings.setdefault(name, section)
        (directory / SETTINGS_FILE).write_text(settings.as_string(), encoding="utf-8")

    def draw(number: int) -> None:
        patient, cancer_type, immune, atypia = truth.row(number)
        if not (path := directory / "slides" / cancer_type / f"{patient}.tiff").exists():
            own, second_type = np.random.default_rng([_SEED, number]), number % 2
            morphology = Morphology(
                tumor_share=own.uniform(0.4, 0.55) + 0.15 * second_type,
                lymphocytes_per_mm2=min(380 * np.exp(0.75 * immune), 2200),
                stromal_lymphocytes_per_mm2=500 * np.exp(own.normal(0, 0.5)),
                nuclear_radius_um=4.4 + 0.3 * second_type + 0.25 * atypia,
            )
            write_pyramid(path, generate_section(_SIDE_UM, morphology, own).rgb, MPP)

    with ThreadPoolExecutor(cpu_count()) as pool:
        list(track(pool.map(draw, range(PATIENT_COUNT)), PATIENT_COUNT))
