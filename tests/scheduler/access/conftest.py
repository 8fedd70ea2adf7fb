import pytest
from harness import LocalCluster
from people import kerberos_cluster, running_realm


@pytest.fixture(scope="session")
def realm(tmp_path_factory):
    with running_realm(tmp_path_factory.mktemp("realm")) as running:
        yield running


@pytest.fixture(scope="session")
def kerberized(realm, tmp_path_factory):
    with kerberos_cluster(tmp_path_factory.mktemp("kerberized") / "home", realm) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def _tokened(tmp_path_factory):
    queues = {"default": {"max_priority": 5}, "closed": {"users": ["owner"]}}
    access = {"operators": ["admin"]}
    home = tmp_path_factory.mktemp("tokened") / "home"
    with LocalCluster(home, listen="127.0.0.1:0", queues=queues, access=access) as cluster:
        yield cluster


@pytest.fixture
def shared(_tokened):
    """A scheduler without Kerberos, whose users have tokens. `admin` is an operator."""
    yield _tokened
    _tokened.cancel_all()
