import pytest
from harness import LocalCluster
from trainers import counter, steps, until_stepping

pytestmark = pytest.mark.slow


def test_a_drain_moves_jobs_by_the_agreed_stop_and_outlasts_a_restart(tmp_path, gate):
    def state():
        return cluster.run("nodes").stdout.splitlines()[1].split()[1]

    with LocalCluster(tmp_path / "home") as cluster:
        moves = counter(cluster, resources={"gpus": 2})
        stays = cluster.gated(gate, resources={"gpus": 2})
        until_stepping(cluster, moves)
        cluster.until_printed(stays, "up")
        said = cluster.run("drain", "simulated-1", "--reason", "a fan is loud").stdout
        assert said.startswith("Node simulated-1: DRAINING. a fan is loud")
        until_stepping(cluster, moves, attempt=2)
        first, second = cluster.status(moves)["attempts"]
        assert (first["end_reason"], second["workers"][0]["node"]) == ("DRAINED", "simulated-2")
        taken = steps(cluster, moves)
        assert taken == list(range(1, len(taken) + 1))
        gate.touch()
        assert len(cluster.succeeds(stays)["attempts"]) == 1

        waits = cluster.submit("true", resources={"gpus": 4})
        cluster.kill()
        cluster.start()
        assert (state(), cluster.status(waits)["state"]) == ("DRAINED", "PENDING")
        assert "`yarn-gpu nodes`" in cluster.run("undrain", "nowhere", code=1).stderr
        cluster.run("undrain", "simulated-1")
        cluster.succeeds(waits)
