import psutil
import pytest
from harness import BIN, LocalCluster
from upgrade.release import runs_the_release
from upgrade.scenario import Upgrade

pytestmark = pytest.mark.slow


def test_todays_scheduler_goes_on_from_the_state_and_the_backup_of_the_release(release, tmp_path):
    old_program = release / "yarn-gpu"
    with LocalCluster(tmp_path / "home", program=old_program, listen="127.0.0.1:0") as cluster:
        config = cluster.home / "scheduler.yaml"
        upgrade = Upgrade(cluster, config, release, tmp_path)
        upgrade.store_with_the_release()
        assert runs_the_release(psutil.Process(cluster.scheduler.pid))

        cluster.kill()
        cluster.program = BIN / "yarn-gpu"
        cluster.start()
        assert not runs_the_release(psutil.Process(cluster.scheduler.pid))
        assert sum(map(runs_the_release, cluster.containers("yarn_gpu.master"))) == 2
        upgrade.check_under_todays_scheduler()

        cluster.kill()
        cluster.run("restore", "--config", config, upgrade.backup)
        cluster.start()
        cluster.run("restore", "--config", config, "--confirm")
        upgrade.check_after_restoring_the_backup()
