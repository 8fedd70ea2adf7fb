import pytest
from browsing import chromium, window
from harness import LocalCluster


@pytest.fixture(scope="module")
def browser():
    """Not for the session: while it lives, this thread can run no other event loop."""
    with chromium() as started:
        yield started


@pytest.fixture
def page(browser):
    with window(browser) as opened:
        yield opened


@pytest.fixture(scope="session")
def _served(tmp_path_factory):
    with LocalCluster(tmp_path_factory.mktemp("web") / "home", listen="127.0.0.1:0") as cluster:
        yield cluster


@pytest.fixture
def served(_served):
    """A scheduler whose users have tokens, with 2 nodes of 4 simulated GPUs."""
    yield _served
    _served.cancel_all()
