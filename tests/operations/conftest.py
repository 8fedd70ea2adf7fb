import contextlib

import pytest

from yarn_gpu_scheduler.state.journal import Journal


@pytest.fixture
def journal(tmp_path):
    with contextlib.closing(Journal(tmp_path / "journal.db")) as journal:
        yield journal
