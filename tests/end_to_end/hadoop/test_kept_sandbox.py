"""A sandbox that goes down and comes up again."""

import pytest
from sandbox_harness import Sandbox

pytestmark = pytest.mark.hadoop


def test_jobs_and_their_files_are_there_again_and_a_stopped_job_can_go_on(tmp_path, gate):
    with Sandbox.started(nodes=1) as yarn:
        done = yarn.submit("echo trained; echo weights > model.pt")
        command = f"echo half > part; echo up; until [ -e {gate} ]; do sleep 0.1; done"
        running = yarn.submit(command, resources={"gpus": 4})
        waiting = yarn.submit("true", resources={"gpus": 4})
        yarn.succeeds(done)
        yarn.until_printed(running, "up")
        assert "--delete" in yarn.run("sandbox", "down").stderr

        yarn.up()
        yarn.follow_new_token()
        states = [yarn.status(job)["state"] for job in (done, running, waiting)]
        assert states == ["SUCCEEDED", "CANCELLED", "SUSPENDED"]
        assert yarn.lines(done) == ["trained"]
        for job, name, text in ((done, "model.pt", "weights\n"), (running, "part", "half\n")):
            yarn.run("outputs", job, "--download", tmp_path)
            assert (tmp_path / f"{job}-outputs" / name).read_text() == text
        yarn.run("resume", waiting)
        yarn.succeeds(waiting)

        # Its NodeManager runs containers as the scheduler's account.
        yarn.reconfigure(access={})
        assert "A NodeManager" in yarn.run("token", "create", "user1", code=1).stderr
