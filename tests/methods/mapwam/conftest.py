import pytest
from small import labelled_episodes, make_rig


@pytest.fixture(scope="session")
def rig():
    """Shared, so tests leave it as it is."""
    return make_rig(labelled_episodes(), method="mapwam")
