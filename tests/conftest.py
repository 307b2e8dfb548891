"""Fixtures and settings for all tests."""

import os
from collections.abc import Iterator
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def shared_data() -> Path:
    """A folder of public datasets, with their reference values in `expected.json`."""
    folder = os.environ.get("DEJAVLA_TEST_DATA")
    if not folder:
        pytest.skip("DEJAVLA_TEST_DATA does not name a folder of public datasets")
    return Path(folder)


@pytest.fixture(scope="session", autouse=True)
def session_cache(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Path]:
    """Keeps tests, and the processes that they start, out of the user's own cache."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DEJAVLA_CACHE", str(folder))
        patch.delenv("DEJAVLA_CACHE_GB", raising=False)
        yield folder
