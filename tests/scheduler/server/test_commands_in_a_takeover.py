"""Real commands and a real master, while two schedulers take over from each other."""

import signal
import subprocess

import pytest
from harness import until
from standby_harness import SchedulerPair

COUNT = """
import itertools, os, time
for number in itertools.count():
    print(number, flush=True)
    if os.path.exists(os.environ["GATE"]):
        break
    time.sleep(0.02)
print("last", number)
"""


@pytest.mark.extended
def test_following_loses_no_line_to_a_freeze_or_to_the_loss_of_a_host(tmp_path, postgres, gate):
    with SchedulerPair(tmp_path / "home", postgres) as pair:
        old, new = pair.start().settled()
        job_file = pair.job_file("python count.py", {"count.py": COUNT}, env={"GATE": str(gate)})
        printed = tmp_path / "printed"

        def until_it_prints_more():
            seen = printed.read_text().count("\n")
            until(lambda: printed.read_text().count("\n") > seen + 100, what=pair.logs)

        with printed.open("w") as out:
            command = [pair.program, "submit", job_file, "--follow"]
            following = subprocess.Popen(command, env=pair.env, stdout=out)
        try:
            until_it_prints_more()
            job = printed.read_text().split()[0]
            old.process.send_signal(signal.SIGSTOP)
            assert pair.status(job)["state"] == "RUNNING"
            until_it_prints_more()
            # This needs the master's stream, so the master has found the new scheduler.
            until(lambda: pair.run("exec", job, "--", "true", code=None).returncode == 0)
            old.process.send_signal(signal.SIGCONT)
            until(lambda: old.stands_by_for(new), what=pair.logs)
            new.lose_host()
            gate.touch()
            assert following.wait(120) == 0
        finally:
            following.kill()
            following.wait()
        *lines, end = (line.rpartition("] ")[2] for line in printed.read_text().splitlines()[1:])
        assert lines == [str(number) for number in range(int(end.split()[1]) + 1)]
        assert [len(each.attempts) for each in pair.client.list_jobs()] == [1]
