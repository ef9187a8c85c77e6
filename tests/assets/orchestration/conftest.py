import shutil

import pytest

from histoatlas_assets.orchestration.home import STUDY_VARIABLE
from tests.support.dagster_runs import write_manifest
from tests.support.operations import open_study_instance
from tests.support.studies import create_imported_study, run_cli

SETTINGS = "[automation]\nsettle_seconds = 0\nbatch_size = 2\npoll_seconds = 1\n"


@pytest.fixture(scope="session")
def finished_study(tmp_path_factory):
    """Slide s0 is up to date. Slides s1 to s3 have files, but are not in the manifest yet."""
    study = create_imported_study(tmp_path_factory.mktemp("finished") / "study", slides=4, settings=SETTINGS)
    write_manifest(study, 1)
    run_cli("run", study)
    return study


@pytest.fixture
def study(finished_study, tmp_path, monkeypatch):
    monkeypatch.setenv(STUDY_VARIABLE, str(tmp_path / "study"))
    return shutil.copytree(finished_study, tmp_path / "study")


@pytest.fixture
def instance(study):
    with open_study_instance(study) as instance:
        yield instance
