import pytest
from upgrade.release import install_release


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """The `bin` folder of the last release."""
    return install_release(tmp_path_factory.mktemp("release"))
