"""Small studies, and the command line run in this process (which saves seconds of imports per call)."""

from pathlib import Path

import numpy as np
import polars as pl
from PIL import Image
from typer.testing import CliRunner

from histoatlas_assets.cli import app
from histoatlas_assets.demo.pyramid import write_pyramid
from histoatlas_core.imaging.synthetic import MPP, Morphology, generate_section
from histoatlas_core.labels import LATTICE_UM, Tissue

SHARED_DATA = Path(__file__).resolve().parents[3] / "shared" / "data"


def run_cli(*arguments, status=0):
    """Run a command, assert its exit status, and return its output."""
    result = CliRunner(env={"HISTOATLAS_IN_PROCESS": "1"}).invoke(
        app, list(map(str, arguments)), catch_exceptions=False
    )
    assert result.exit_code == status, result.output
    return result.output


def read_result(study, name):
    return pl.read_parquet(study / "results" / name)


def get_record_times(study):
    """Return the modification time of each record, by (asset name, partition key)."""
    return {(p.parent.name, p.stem): p.stat().st_mtime_ns for p in (study / "results" / "records").glob("*/*.json")}


def get_recomputed_tasks(study, before):
    """Return the (asset name, partition key) pairs computed since ``before = get_record_times(study)``."""
    return {task for task, modified_ns in get_record_times(study).items() if before.get(task) != modified_ns}


def build_disc_mask(side_um=1600, radius_um=500):
    """Build a tissue mask on the lattice: a disc of tumour centred in a square of stroma."""
    centres = (np.arange(int(side_um / LATTICE_UM)) + 0.5) * LATTICE_UM - side_um / 2
    inside = np.hypot(*np.meshgrid(centres, centres)) <= radius_um
    return np.where(inside, Tissue.tumor, Tissue.stroma).astype(np.uint8)


def create_imported_study(directory, slides=2, types=("tumor", "lymphocyte", "fibroblast"), settings=""):
    """Create a study of imported segmentations without images: s0, s1, ... with random cells on a disc mask."""
    (directory / "imports").mkdir(parents=True)
    Image.fromarray(build_disc_mask()).save(directory / "imports" / "mask.png")
    rows = ["slide,cells,tissue,tissue_mpp"]
    for index in range(slides):
        rng = np.random.default_rng(index)
        x, y = rng.uniform(0, 1600, (2, 2000))
        cells = pl.DataFrame({"x_um": x, "y_um": y, "cell_type": rng.choice(types, len(x))})
        cells.write_csv(directory / "imports" / f"s{index}.csv")
        rows.append(f"s{index}.svs,imports/s{index}.csv,imports/mask.png,8")
    (directory / "slides.csv").write_text("\n".join(rows) + "\n")
    (directory / "histoatlas.toml").write_text(f'[slides]\nmanifest = "slides.csv"\n{settings}\n')
    return directory


def write_synthetic_slide(path, seed=0, side_um=384):
    """Write a synthetic slide with about 0.1 mm² of tissue, and return its ground truth."""
    section = generate_section(side_um, Morphology(), np.random.default_rng(seed))
    write_pyramid(path, section.rgb, MPP)
    return section


def create_synthetic_study(directory, slides=2, side_um=384, settings=""):
    """Create a study of synthetic slides s0.tiff, s1.tiff, ... for the real models."""
    for index in range(slides):
        write_synthetic_slide(directory / "slides" / f"s{index}.tiff", index, side_um)
    (directory / "histoatlas.toml").write_text(f"[qc]\nmin_tissue_mm2 = 0.01\n{settings}\n")
    return directory
