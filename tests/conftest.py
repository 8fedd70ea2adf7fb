import contextlib

import environments
import pytest
from hadoop_files import read_plain
from harness import LocalCluster
from hypothesis import settings
from postgres_harness import PostgresServer
from state_stores import active_store, config_for, empty_state
from web_servers import servers

from yarn_gpu.hadoop import resolver
from yarn_gpu_scheduler.state.journal import Journal

pytest.register_assert_rewrite("upgrade.scenario")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """In parallel, a file's tests stay together, and one process takes all that need Hadoop."""

    def turn(item):
        """The longest first. The shared sandbox stays up to the end, so it comes after the rest."""
        marks = {mark.name for mark in item.iter_markers()}
        return "hadoop" not in marks, "_sandbox" in item.fixturenames, "slow" not in marks

    items.sort(key=turn)
    for item in items:
        group = "hadoop" if item.get_closest_marker("hadoop") else item.nodeid.partition("::")[0]
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session")
def _shared_cluster(tmp_path_factory):
    with LocalCluster(tmp_path_factory.mktemp("cluster") / "home") as cluster:
        yield cluster


@pytest.fixture
def cluster(_shared_cluster):
    """An idle scheduler on the local backend, with 2 nodes of 4 simulated GPUs."""
    yield _shared_cluster
    _shared_cluster.cancel_all()
    _shared_cluster.forget_failures()


@pytest.fixture(scope="session")
def _shared_postgres(tmp_path_factory):
    with PostgresServer.started(tmp_path_factory.mktemp("postgres")) as server:
        yield server


@pytest.fixture
def postgres(_shared_postgres):
    """A running PostgreSQL, which the test may stop. Mark the test `slow`."""
    _shared_postgres.start()
    return _shared_postgres


@pytest.fixture(scope="session")
def _state_url(_shared_postgres):
    _shared_postgres.start()
    return _shared_postgres.new_database()


@pytest.fixture
def in_postgres(postgres, _state_url, tmp_path):
    """The configuration's keys for state in an empty database. Mark the test `slow`."""
    return empty_state(_state_url, tmp_path)


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def state_keys(request):
    """The configuration's keys for each of the two databases."""
    return request.getfixturevalue("in_postgres") if request.param == "postgres" else {}


@pytest.fixture
def store(state_keys, tmp_path):
    """The state store of an active scheduler, in each of the two databases."""
    with active_store(config_for(tmp_path / "state", state_keys)) as store:
        yield store


@pytest.fixture
def gate(tmp_path):
    return tmp_path / "gate"


@pytest.fixture
def serve():
    with servers() as start:
        yield start


@pytest.fixture
def plain_hadoop_files(monkeypatch):
    """For tests of what the settings lead to, which should not need Java to read them."""
    monkeypatch.setattr(resolver, "settings", lambda folder, also, _: read_plain(folder, also))


@pytest.fixture
def journal(tmp_path):
    with contextlib.closing(Journal(tmp_path / "journal.db")) as journal:
        yield journal


@pytest.fixture(scope="session")
def _greeter_venv(tmp_path_factory):
    # With a space, pip starts its scripts through the shell.
    folder = tmp_path_factory.mktemp("with space")
    prefix = environments.venv(folder / "venv")
    environments.install(prefix, environments.wheel(folder))
    return prefix


@pytest.fixture
def venv(_greeter_venv, tmp_path):
    """A virtualenv with the console script `greet`, unlike any other test's."""
    prefix = environments.copy(_greeter_venv, tmp_path / "venv")
    (prefix / "share").mkdir(exist_ok=True)
    (prefix / "share/test").write_text(str(tmp_path))
    return prefix
