import shutil

import pytest
from upgrade.release import install_release, runs_the_release
from upgrade.scenario import Upgrade

pytestmark = pytest.mark.hadoop


def test_todays_scheduler_goes_on_from_the_state_of_the_release(yarn, tmp_path):
    client, server = (install_release(tmp_path / name) for name in ("client", "server"))
    # The release refuses the journal that today's scheduler has made, so it starts without one.
    yarn.reconfigure(server / "python", new_state=True, access={})
    upgrade = Upgrade(yarn, yarn.layout.root / "scheduler.yaml", client, tmp_path)
    upgrade.store_with_the_release()
    assert runs_the_release(yarn.daemons.process("scheduler"))

    yarn.reconfigure()
    # A running job needs nothing of the installation that started it.
    shutil.rmtree(server.parent)
    assert not runs_the_release(yarn.daemons.process("scheduler"))
    upgrade.check_under_todays_scheduler()
