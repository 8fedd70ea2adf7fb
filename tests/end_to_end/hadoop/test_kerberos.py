"""Two users on a secure Hadoop. Their jobs train through the whole module, past their tokens."""

import contextlib
import hashlib
import importlib.util
import json
import secrets
import shlex
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import parquet_jobs
import psutil
import pytest
from harness import Cluster, need, until
from kdc_harness import has_kerberos
from sandbox_harness import Sandbox
from trainers import COUNTER, steps

from yarn_gpu.base.units import format_duration
from yarn_gpu.v1.token_pb2 import CreateTokenRequest
from yarn_gpu.v1.token_pb2_grpc import TokenServiceStub
from yarn_gpu_scheduler.tools.sandbox import secure

pytestmark = [pytest.mark.hadoop, pytest.mark.timeout(600)]

LIFETIME_S = 130
# In each attempt: its user's data under both names of the NameNode, and then the other user's.
TRAIN = """
    import os, sys
    from hdfs_native import Client

    for url in sys.argv[1:]:
        print("read", Client(url).read(f"/user/{os.environ['USER']}/data").read().decode())
    try:
        Client().read(os.environ["FORBIDDEN"])
    except RuntimeError as error:
        print("refused", "Permission denied" in str(error))
    print("secret of", len(os.environ["API_KEY"]))
"""


class User(Cluster):
    """Logs in as `sandbox env` says, with a ticket cache of their own."""

    def __init__(self, sandbox, name):
        super().__init__(sandbox.home)
        self.name = name
        self.secret = secrets.token_hex()
        self.env = {
            **sandbox.hadoop_env,
            "KRB5CCNAME": f"FILE:{sandbox.home / name}.tickets",
            "API_KEY": self.secret,
        }
        exports = sandbox.run("sandbox", "env").stdout.splitlines()
        [login] = (line for line in exports if line.endswith(f" {name}"))
        self.shell(login.removeprefix("# To log in: "))

    def shell(self, command, code=0):
        done = subprocess.run(command, shell=True, env=self.env, capture_output=True, text=True)
        assert code is None or done.returncode == code, done.stdout + done.stderr
        return done

    def store(self, python, **options):
        """Python with `store`, which is HDFS's root as this user."""
        start = "from yarn_gpu.storage.store import open_store; store = open_store('hdfs:///'); "
        return self.shell(f"{sys.executable} -c {shlex.quote(start + python)}", **options)

    def refused(self, *args):
        return json.loads(self.run(*args, "--json", code=1).stdout)["error"]["reason"]


@pytest.fixture(scope="module")
def cluster():
    need(has_kerberos() and importlib.util.find_spec("gssapi"), "MIT Kerberos, gssapi")
    with Sandbox.started(kerberos=True, token_lifetime=f"{LIFETIME_S}s") as sandbox:
        sandbox.hdfs_url = sandbox.conf.get("fs.defaultFS")
        sandbox.by_name = sandbox.hdfs_url.replace("127.0.0.1", "localhost")
        sandbox.gate = sandbox.home / "gate"
        yield sandbox


@pytest.fixture(scope="module")
def users(cluster):
    users = [User(cluster, name) for name in secure.USERS]
    for user in users:
        user.store(f"store.create('user/{user.name}/data', b'{user.name}')")
    for user, other in zip(users, reversed(users), strict=True):
        user.job = user.submit(
            ["python", "train.py", cluster.hdfs_url, cluster.by_name],
            {"train.py": TRAIN + COUNTER},
            resources={"gpus": 4, "cpus": 2, "memory": "4GiB"},
            params={"step_s": 0.2, "in_step": f"os.path.exists('{cluster.gate}') and exit()"},
            checkpoint={"grace": "10s"},
            env={"FORBIDDEN": f"/user/{other.name}/data"},
            secrets=["API_KEY"],
            file_systems=[cluster.by_name],
        )
    for user in users:
        cluster.until_printed(user.job, "step ")
    return users


def applications(cluster, job):
    return [app for app in cluster.rest("apps")["apps"]["app"] if f" {job} " in app["name"]]


def page(cluster, url):
    with secure.as_superuser(cluster.layout):
        return json.dumps(cluster.resource_manager.web.get(url)).encode()


def test_jobs_run_as_their_owners_and_read_only_their_own_data(cluster, users):
    for user in users:
        assert {app["user"] for app in applications(cluster, user.job)} == {user.name}
        assert user.run("logs", user.job, "--attempt", 1).stdout.count(f"read {user.name}") == 2
        assert "refused True" in cluster.lines(user.job)
        found = user.store(f"print(*store.status('yarn-gpu/{user.job}')[:2])").stdout
        assert found.split() == [user.name, str(0o700)]


def test_no_secret_shows_in_logs_arguments_or_yarns_pages(cluster, users):
    def tickets():
        with contextlib.suppress(OSError, ValueError):
            return [json.loads(p.read_bytes()) for p in cluster.layout.data.rglob("master.json")]

    hidden = [user.secret for user in users] + [cluster.endpoint.token]
    # A request to WebHDFS has its token in this parameter.
    hidden.append("delegation=")
    for ticket in until(tickets):
        key = ticket["keys"]["key"].splitlines()[1]
        hidden += [ticket["scheduler"]["token"], ticket["worker_token"], key]
    shown = {"applications": json.dumps(cluster.rest("apps")).encode()}
    for node in cluster.rest("nodes")["nodes"]["node"]:
        shown[node["id"]] = page(cluster, f"http://{node['nodeHTTPAddress']}/ws/v1/node/containers")
    # YARN's pages serve the containers' logs, each with a copy of its launch script.
    files = [*cluster.layout.logs.rglob("*"), *cluster.state_dir.rglob("*.log")]
    assert any(path.name == "launch_container.sh" for path in files)
    shown |= {path: path.read_bytes() for path in files if path.is_file()}
    for name in cluster.daemons.names():
        for process in cluster.daemons.family(name):
            with contextlib.suppress(psutil.Error):
                shown[process] = " ".join(process.cmdline()).encode()
    for user in users:
        assert "secret of 64" in cluster.lines(user.job)
        shown[user.job] = user.run("status", user.job, "--json").stdout.encode()
        shown[user] = user.store(
            f"print(store.read('yarn-gpu/{user.job}/job.json'))"
        ).stdout.encode()
    assert [at for at, text in shown.items() if any(s.encode() in text for s in hidden)] == []


def test_hadoop_and_the_scheduler_answer_nobody_without_a_ticket(cluster):
    address = cluster.conf.get("yarn.resourcemanager.webapp.address")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError, match="401"):
        opener.open(f"http://{address}/ws/v1/cluster/apps?user.name=yarn", timeout=30)
    assert "kinit" in cluster.run("list", env=cluster.hadoop_env, code=1).stderr


def test_users_cannot_see_or_touch_each_others_jobs_or_files(cluster, users):
    owner, other = users
    listed = other.run("list").stdout
    assert (other.job in listed, owner.job in listed) == (True, False)
    for command in ("logs", "checkpoints", "cancel"):
        assert other.refused(command, owner.job) == "NOT_OWNER"
    folder = f"yarn-gpu/{owner.job}"
    for call in (f"read('{folder}/job.json')", f"remove('{folder}')", "names('yarn-gpu')"):
        assert "PermissionError" in other.store(f"store.{call}", code=1).stderr
    assert (
        "PermissionError" in other.store("store.create('yarn-gpu/runtimes/x', b'')", code=1).stderr
    )
    application = max(app["id"] for app in applications(cluster, owner.job))
    killed = other.shell(f"yarn application -kill {application}", code=None)
    assert "cannot perform operation MODIFY_APP" in killed.stderr or "already" in killed.stdout
    assert "KILLED" not in {app["state"] for app in applications(cluster, owner.job)}


def test_all_that_a_job_stores_is_private_even_under_an_open_folder(cluster, users, tmp_path):
    owner, other = users
    cluster.as_admin("dfs", "-mkdir", "/open")
    cluster.as_admin("dfs", "-setfacl", "-m", "other::rwx,default:other::rwx", "/open")
    cluster.as_admin("dfs", "-chmod", "1777", "/open")
    job = owner.submit(
        "python train.py && mkdir results && echo 1 > results/score",
        {"train.py": COUNTER},
        params={"steps": "2"},
        checkpoint={"every": "1 steps", "dir": "hdfs:///open/team/run"},
    )
    cluster.succeeds(job)
    listed = owner.shell(f"hdfs dfs -ls -R /open /yarn-gpu/{job}").stdout.splitlines()
    found = {(words[0].rstrip("+"), words[2]) for words in map(str.split, listed)}
    assert found == {("drwx------", owner.name), ("-rw-------", owner.name)}
    weights = "open/team/run/step-2/shard-0"
    for call in (f"read('{weights}')", f"remove('{weights}')", "remove('open/team')"):
        assert "PermissionError" in other.store(f"store.{call}", code=1).stderr
    saved = Path(owner.run("checkpoints", job, "--download", tmp_path).stdout.strip())
    assert (saved / "shard-0").read_text() == "2"


def test_a_job_that_cannot_save_is_warned_and_java_reads_hdfs_in_it(cluster, users):
    user = users[0]
    java = "$JAVA_HOME/bin/java -XX:TieredStopAtLevel=1 org.apache.hadoop.fs.FsShell"
    done = user.run("submit", user.job_file(f"{java} -cat /user/user1/data"))
    assert f"delegation tokens end after {format_duration(LIFETIME_S - 60)}" in done.stderr
    cluster.succeeds(job := done.stdout.strip())
    assert "user1" in cluster.lines(job)

    # Its owner may write any manifest, but the scheduler reads what it names as that owner.
    files = [{"path": "data", "size_bytes": 5, "sha256": hashlib.sha256(b"user2").hexdigest()}]
    manifest = {"name": "forged", "place": "hdfs:///user/user2", "files": files}
    record = json.dumps({"allocation": 9, "kept": [9], "checkpoint": manifest}).encode()
    user.store(f"store.create('yarn-gpu/{job}/records/00000009.json', {record})")
    done = user.run("checkpoints", job, "--download", cluster.home / "forged", code=None)
    assert (done.returncode != 0, "Permission denied: user=user1" in done.stderr) == (True, True)


@pytest.mark.extended
def test_a_job_reads_its_owners_parquet_with_tokens_and_nobody_elses(cluster, users):
    owner, other = users
    files = {
        f"user/{owner.name}/clicks/{p}": data for p, data in parquet_jobs.spark_files().items()
    }
    owner.store(f"[store.create(path, data) for path, data in {files}.items()]")
    url = f"{cluster.by_name}/user/{owner.name}/clicks"
    job = owner.submit(
        f"{parquet_jobs.PYTHON} read.py {url} && echo got copy $(ls copy)",
        {"read.py": parquet_jobs.READ},
        runtime={"files": {"copy": f"hdfs:///user/{owner.name}/clicks/"}},
        file_systems=[cluster.by_name],
        env={"LC_ALL": "C"},
    )
    cluster.succeeds(job)
    assert parquet_jobs.got(cluster, job) == [
        *parquet_jobs.GOT,
        "got copy _SUCCESS day=a day=b%3A2",
    ]
    for source, cause in ((url, "Permission denied"), (f"job://{job}/outputs", "is not user2's")):
        file = other.job_file("true", runtime={"files": {"copy": source}})
        assert cause in other.run("submit", file, code=None).stderr


def test_a_job_may_name_only_the_operators_file_systems(cluster, users):
    elsewhere = "hdfs://127.0.0.1:1"
    for keys in ({"file_systems": [elsewhere]}, {"checkpoint": {"dir": f"{elsewhere}/models"}}):
        job_file = users[0].job_file("true", **keys)
        assert users[0].refused("submit", job_file) == "FILE_SYSTEM_NOT_ALLOWED"


def test_a_user_whom_the_scheduler_may_not_act_for_is_told_so(cluster, users):
    request = CreateTokenRequest(user="user3", lifetime={"seconds": 3600})
    token = cluster.client.unary(cluster.client.stub(TokenServiceStub).CreateToken, request)
    env = {"YARN_GPU_TOKEN": token.secret}
    job = cluster.run("submit", cluster.job_file("true"), env=env).stdout.strip()
    until(lambda: "hadoop.proxyuser" in json.dumps(cluster.status(job)))
    cluster.client.cancel(job)
    assert "hadoop.proxyuser" in cluster.run("checkpoints", job, env=env, code=None).stderr


def test_jobs_outlive_their_tokens_on_the_same_nodes_and_lose_no_step(cluster, users, tmp_path):
    def first_tokens_end_s(job):
        status = cluster.status(job)
        by_number = {each["number"]: each["application_id"] for each in status["allocations"]}
        first = by_number[status["attempts"][0]["allocation"]]
        return cluster.rest(f"apps/{first}")["app"]["startedTime"] / 1000 + LIFETIME_S

    end_s = max(first_tokens_end_s(user.job) for user in users)
    until(lambda: time.time() > end_s, 2 * LIFETIME_S)
    for user in users:
        seen = len(steps(cluster, user.job))
        cluster.until(user.job, lambda _, j=user.job, seen=seen: len(steps(cluster, j)) > seen)
    cluster.gate.touch()
    for user in users:
        *moved, last = attempts = cluster.succeeds(user.job)["attempts"]
        assert {attempt["end_reason"] for attempt in moved} == {"TOKENS_EXPIRING"}
        assert len({attempt["workers"][0]["node"] for attempt in attempts}) == 1
        assert len(applications(cluster, user.job)) >= len(attempts)
        taken = steps(cluster, user.job)
        assert taken == list(range(1, len(taken) + 1))
        assert f"read {user.name}" in cluster.lines(user.job, attempt=last["number"])
        saved = Path(user.run("checkpoints", user.job, "--download", tmp_path).stdout.strip())
        first = steps(cluster, user.job, attempt=last["number"])[0]
        assert int((saved / "shard-0").read_text()) == first - 1
