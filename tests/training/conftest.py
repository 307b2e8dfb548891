import pytest
from small import write_arm_dataset


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return write_arm_dataset(tmp_path_factory.mktemp("training") / "data")
