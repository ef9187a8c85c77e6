"""The output of ``run`` and ``status``, and the modules that planning imports."""

import subprocess
import sys

from histoatlas_assets.cli import progress
from tests.support.operations import replace_in_file
from tests.support.studies import create_imported_study, run_cli


def test_run_prints_stages_then_next_steps_then_failures(tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "_LOG_INTERVAL_S", 0)
    study = create_imported_study(tmp_path, slides=2)
    replace_in_file(study / "imports" / "s1.csv", "fibroblast", "fibroblst")
    assert run_cli("status", study).endswith(f"There is work to do: histoatlas run {study}\n")

    lines = run_cli("run", study, status=1).splitlines()
    assert lines[0].startswith("Slides: 1 of 2, ETA")  # the output is not a terminal
    assert [line.split("━")[0].strip() for line in lines if "━" in line] == ["Slides", "Cohort", "Report"]
    assert {"Cohort: 1 patient", "  left out, all slides failed or were excluded: 1"} <= set(lines)
    report, explorer, failure = lines[-3:]
    assert report.endswith(str(study / "results" / "report.html"))
    assert explorer.endswith(f"histoatlas view {study}")
    assert failure.startswith("Failed: ")
    assert "fibroblst" in failure


def test_planning_imports_no_heavy_library():
    code = "import sys, histoatlas_assets.cli.status; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "polars" in imported
    assert not {"dagster", "numba", "pandas", "scipy.stats", "sklearn", "torch"} & set(imported)
