import pytest
from small import make_rig


@pytest.fixture(scope="session")
def rig():
    """Shared, so tests leave it as it is."""
    return make_rig(unimpa={"gate": "always"})
