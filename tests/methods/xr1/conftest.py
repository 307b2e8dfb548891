import pytest
from small import make_rig, write_arm_dataset


@pytest.fixture(scope="session")
def rig():
    """In pretraining. Shared, so tests leave it as it is."""
    return make_rig(method="xr1")


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return write_arm_dataset(tmp_path_factory.mktemp("data") / "arm")
