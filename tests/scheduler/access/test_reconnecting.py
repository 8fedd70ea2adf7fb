"""Real commands, while their scheduler is killed."""

import itertools
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from harness import LocalCluster, until
from people import Person, kerberos_cluster, with_token

# Counts until the gate exists, so lines are written before, during and after each outage.
COUNT = """
import itertools, os, time
for number in itertools.count():
    print(number, flush=True)
    if os.path.exists(os.environ["GATE"]):
        break
    time.sleep(0.005)
print("last", number)
"""


@pytest.mark.slow
def test_following_and_waiting_lose_and_double_nothing(tmp_path, gate):
    with LocalCluster(tmp_path / "home", listen="127.0.0.1:0") as cluster:
        user, commands = with_token(cluster, "owner"), {}
        keys = {"workers": 2, "env": {"GATE": str(gate)}}
        job_file = user.job_file("python count.py", {"count.py": COUNT}, **keys)

        def start(name, *args):
            with (tmp_path / name).open("w") as out:
                command = [user.program, name, *args]
                commands[name] = subprocess.Popen(command, env=user.env, stdout=out)

        def printed(name):
            return (tmp_path / name).read_text().splitlines()

        def until_it_prints_more(name):
            seen = len(printed(name))
            until(lambda: len(printed(name)) > seen + 20)

        try:
            start("submit", job_file, "--follow", "--request-id", "once")
            job = until(lambda: printed("submit"))[0]
            start("wait", job)
            start("logs", job, "--follow")
            until(lambda: all(map(is_connected, commands.values())))
            for last in (False, True):
                until_it_prints_more("submit")
                until_it_prints_more("logs")
                cluster.kill()
                if last:
                    gate.touch()
                    until(lambda: not cluster.ranks(job))
                cluster.start()
            assert [command.wait(120) for command in commands.values()] == [0, 0, 0]
        finally:
            for command in commands.values():
                command.kill()
                command.wait()
        assert "SUCCEEDED" in printed("wait")[0]
        for name in ("submit", "logs"):
            for rank in range(2):
                tag = f"[attempt 1 rank {rank}] "
                *lines, end = (each[len(tag) :] for each in printed(name) if each.startswith(tag))
                assert lines == [str(number) for number in range(int(end.split()[1]) + 1)]
        assert user.run("submit", job_file, "--request-id", "once").stdout.strip() == job
        assert len(list(cluster.client.list_jobs())) == 1


def is_connected(command):
    return psutil.Process(command.pid).net_connections()


@pytest.mark.slow
def test_submits_in_flight_across_a_kill_make_one_job_each(realm, tmp_path, monkeypatch):
    for variable, value in realm.kinit("owner").items():
        monkeypatch.setenv(variable, value)
    with kerberos_cluster(tmp_path / "home", realm) as cluster, ThreadPoolExecutor(4) as pool:
        client = Person(cluster, {}).client
        # It takes every GPU, so that only the first job ever starts.
        spec = {"shell": "sleep 600", "workers": 2, "resources": {"gpus": 4}}
        numbers, answered, enough = itertools.count(), [], threading.Event()

        def keep_submitting():
            while not enough.is_set():
                name = str(next(numbers))
                answered.append((client.submit_message({**spec, "name": name}).id, name))

        submitters = [pool.submit(keep_submitting) for _ in range(4)]
        try:
            until(lambda: len(answered) > 8 or any(each.done() for each in submitters))
            cluster.kill()
            cluster.start()
        finally:
            enough.set()
        for each in submitters:
            each.result(120)
        assert sorted((job.id, job.spec.name) for job in client.list_jobs()) == sorted(answered)
