import pytest
from hypothesis import settings

from tests.support.studies import SHARED_DATA

collect_ignore = ["published"]  # these need the extras, and `.ci/published` runs them

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Run the directories with the slowest files first, so that no xdist worker starts one near the end."""
    items.sort(key=lambda item: item.path.parent.name not in ("integration", "orchestration"))


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip(f"the real data are not at {SHARED_DATA}")
    return SHARED_DATA


@pytest.fixture(scope="session", autouse=True)
def _isolate_dagster_home():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("DAGSTER_HOME", raising=False)
        yield
