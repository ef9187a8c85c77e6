import shutil
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def format_1():
    """The committed fixtures, for tests that only read them."""
    return Path(__file__).parents[1] / "fixtures" / "format_1"


@pytest.fixture
def format_1_copy(format_1, tmp_path):
    """A writable copy. Opening a study can write its hash cache."""
    return shutil.copytree(format_1, tmp_path / "format_1")
