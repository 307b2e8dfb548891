import pytest
from small import make_rig


@pytest.fixture(scope="session")
def rig():
    """UniMPA, which remembers. It is shared, so tests leave it as it is."""
    return make_rig()


@pytest.fixture(scope="session")
def policy(rig):
    return rig.policy


@pytest.fixture(scope="session")
def stateless():
    return make_rig(method="flow").policy
