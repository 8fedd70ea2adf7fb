"""The main path on each kind of cluster that is supported. `scripts/matrix` runs every cell."""

import json
import os
import shutil
import uuid
from pathlib import Path
from unittest import mock

import conda_forge
import environments
import pytest
import variants
from harness import ROOT, need, until
from kdc_harness import has_kerberos
from namespaces import Machines
from sandbox_harness import Sandbox
from trainers import counter, steps, suspend

from yarn_gpu.v1.api_pb2 import NODE_STATE_READY
from yarn_gpu_scheduler.tools.sandbox import DEFAULT_HADOOP, kdc
from yarn_gpu_scheduler.tools.sandbox.hadoop_home import java_command
from yarn_gpu_scheduler.tools.sandbox.jars import cached_jars

pytestmark = pytest.mark.hadoop

VERSIONS = {"3.1": "3.1.4", "3.2": "3.2.4", "3.3": "3.3.6", "3.4": "3.4.1", "3.5": "3.5.0"}
# `scripts/test --all` runs these. The other tests run on 3.4 and 3.5 with Capacity.
ALWAYS = ["3.3-uncounted-fair-https-failover-java11"]
CELLS = [
    *ALWAYS,
    "3.1-capacity-kerberos-java8",
    "3.2-fair-java8",
    "3.3-capacity-labels-plugin",
    "3.4-capacity-https-kerberos-two_namenodes-includes-kms-filtered",
    "3.4-fair-viewfs-includes-erasure-filtered-anonymous",
    "3.5-capacity-uncounted-failover-filtered",
    "3.5-fair-https-plugin",
]
NO_VARIANT = ("capacity", "kerberos", "erasure")


@pytest.mark.timeout(900)
@pytest.mark.parametrize("cell", CELLS if os.environ.get("WHOLE_MATRIX") else ALWAYS)
@mock.patch.dict(os.environ)
@pytest.mark.extended
def test_the_main_path(cell):
    version, *traits = cell.split("-")
    if traits[-1].startswith("java"):
        use_java(traits.pop().removeprefix("java"), VERSIONS[version])
    options = {"kerberos": True} if "kerberos" in traits else {}
    need(not options or has_kerberos(), "MIT Kerberos")
    options |= {"datanodes": 3} if "erasure" in traits else {}
    changes = [getattr(variants, name) for name in traits if name not in NO_VARIANT]
    with Sandbox.started(hadoop=VERSIONS[version], variants=changes, **options) as yarn:
        for check in checks(traits):
            print(f"{cell}: {check.__name__}", flush=True)
            check(yarn, traits)
        assert "Traceback" not in yarn.daemons.log("scheduler").read_text()


def use_java(version, hadoop):
    """Hadoop is downloaded first, since only this machine's own Java trusts a site's mirror."""
    need(shutil.which("mvn"), "Maven")
    cached_jars(hadoop, os.environ, print)
    os.environ["JAVA_HOME"] = str(conda_forge.java(version))


# It knows nothing of yarn-gpu, and saves into its own folder.
PLAIN_SCRIPT = """
    import json, os, pathlib, ssl, sys, sysconfig, time
    assert ssl.create_default_context().get_ca_certs()
    assert pathlib.Path(sysconfig.get_path("include"), "Python.h").exists()
    state = pathlib.Path("state.json")
    step = json.loads(state.read_text()) if state.exists() else 0
    print("on", os.uname().nodename, "%d.%d" % sys.version_info[:2], "from", step)
    if not step:
        state.write_text(json.dumps(7))
        print("saved")
        time.sleep(600)
"""


@mock.patch.dict(os.environ)
def test_nodes_with_java_8_and_no_python(tmp_path):
    """The scheduler's host has Java 8 too. Only one virtualenv has its version of Python."""
    use_java(8, DEFAULT_HADOOP)
    with_mpi = environments.venv(tmp_path / "mpi")
    environments.install(with_mpi, "-c", ROOT / "constraints.txt", "mpich", "mpi4py")
    older = environments.venv(tmp_path / "older", conda_forge.python("3.10"))
    with Machines.started() as yarn:
        for node in ("node1", "node2"):
            yarn.on(node, "! python3 -V && ! python -V")
        in_step = "step == 1 and __import__('mpi4py.MPI').MPI.COMM_WORLD.barrier()"
        params = {"step_s": 0.2, "steps": 1_000_000, "in_step": in_step}
        whole = {"workers": 2, "resources": {"gpus": 3}, "runtime": {"venv": str(with_mpi)}}
        gang = counter(yarn, params, launcher="mpi", ranks_per_worker=1, **whole)
        keys = {"resources": {"gpus": 1}, "runtime": {"venv": str(older)}, "checkpoint": {}}
        plain = yarn.submit("python train.py", {"train.py": PLAIN_SCRIPT}, **keys)
        yarn.until_printed(gang, "step 2", 2)
        [attempt] = suspend(yarn, gang)["attempts"]
        assert {worker["node"] for worker in attempt["workers"]} == {"node1", "node2"}
        saved = steps(yarn, gang, rank=1)[-1]
        yarn.run("resume", gang, "--set", f"params.steps={saved + 2}")
        yarn.until_printed(plain, "saved")
        suspend(yarn, plain)
        yarn.run("resume", plain)

        assert len(yarn.succeeds(gang)["attempts"]) == 2
        assert steps(yarn, gang, rank=1) == list(range(1, saved + 3))
        yarn.succeeds(plain)
        starts = [line.split(" ", 2)[2] for line in yarn.lines(plain) if line.startswith("on ")]
        assert starts == ["3.10 from 0", "3.10 from 7"]
        assert "Traceback" not in yarn.daemons.log("scheduler").read_text()


def checks(traits):
    yield from [log_in] * ("kerberos" in traits)
    yield from [a_label_is_read] * ("labels" in traits)
    yield from [models_are_known_before_any_job] * ("plugin" in traits)
    yield from [job_root_moves_into_an_encryption_zone] * ("kms" in traits)
    yield from [job_root_gets_erasure_coding] * ("erasure" in traits)
    yield a_gang_trains_saves_and_resumes
    yield from [workers_on_one_node_are_separate_hosts_for_nccl] * ("plugin" in traits)
    yield from [an_unfit_gpu_draws_no_jobs] * ("plugin" in traits)
    yield from [a_job_uses_mounted_folders] * ("viewfs" in traits)
    yield from [a_shipped_runtime_runs] * ("kerberos" in traits)
    yield from [checkpoints_lie_in_an_encryption_zone] * ("kms" in traits)
    yield from [doctor_finds_no_fault] * ("plugin" not in traits)
    yield from [a_zone_without_the_key_is_named] * ("kms" in traits)
    yield from [a_queues_limit_is_known] * ("labels" not in traits and "uncounted" not in traits)


def log_in(yarn, _):
    for variables in (yarn.env, os.environ):
        variables.update(kdc.Kdc(yarn.layout.kerberos).kinit("user1"))


def a_label_is_read(yarn, _):
    variants.label_last_node(yarn)


def models_are_known_before_any_job(yarn, _):
    def models():
        return {
            node.name: (node.gpu_model, node.gpu_memory_mib) for node in yarn.client.list_nodes()
        }

    def said():
        web, node = yarn.resource_manager.web, yarn.resource_manager.nodes()[0]
        return web.get(f"{web.scheme}://{node.web_address}/ws/v1/node/resources/yarn.io%2Fgpu")

    first, last = map(yarn.node_of, ("nodemanager-1", "nodemanager-2"))
    until(lambda: models() == {first: ("H100", 81920), last: ("H200", 81920)}, 30, said)


def a_gang_trains_saves_and_resumes(yarn, traits):
    """Three workers of 2 GPUs, so that both nodes are used and one of them is shared."""
    params = {
        "step_s": 0.2,
        "steps": 1_000_000,
        "in_step": "step == 1 and print('gpus', os.environ['CUDA_VISIBLE_DEVICES'])",
    }
    job = counter(
        yarn, params, launcher="mpi", workers=3, ranks_per_worker=1, resources={"gpus": 2}
    )
    yarn.until_state(job, "RUNNING", 360)
    lines = yarn.until_printed(job, "gpus", 3)
    assert len({gpu for line in lines for gpu in line.split()[1].split(",")}) == 6
    assert sorted(yarn.gpus_in_use()) == ([0, 0] if "uncounted" in traits else [2, 4])
    assert sorted(node.free.gpus for node in yarn.client.list_nodes()) == [0, 2]
    behind = yarn.submit("true", resources={"gpus": 4})
    assert yarn.status(behind)["state"] == "PENDING"
    yarn.run("cancel", behind)
    if "failover" in traits:
        fail_over(yarn, job)
    if "filtered" in traits:
        listed = (yarn.resource_manager.get("apps")["apps"] or {}).get("app", [])
        assert bool(listed) == ("anonymous" not in traits)
        # Only the journal tells the new scheduler what to look for.
        yarn.restart("scheduler")
    if "two_namenodes" in traits:
        yarn.fail_over()

    [attempt] = suspend(yarn, job)["attempts"]
    assert attempt["end_reason"] == "SUSPENDED"
    saved = steps(yarn, job, rank=2)[-1]
    smaller = ("--set", "workers=1", "--set", f"params.steps={saved + 2}")
    yarn.run("resume", job, *smaller)
    assert len(yarn.succeeds(job)["attempts"]) == 2
    assert steps(yarn, job, rank=0) == list(range(1, saved + 3))


def workers_on_one_node_are_separate_hosts_for_nccl(yarn, _):
    job = yarn.submit('echo "host $NCCL_HOSTID"', workers=2, resources={"gpus": 1})
    workers = yarn.succeeds(job)["attempts"][0]["workers"]
    assert len({worker["node"] for worker in workers}) == 1
    assert sorted(yarn.lines(job)) == [f"host {job}-worker-0", f"host {job}-worker-1"]


def an_unfit_gpu_draws_no_jobs(yarn, _):
    """The plugin grants a node's GPU 0 first, whatever its health."""
    bad, good = map(yarn.node_of, ("nodemanager-1", "nodemanager-2"))
    errors = yarn.layout.data / "plugin" / "answers" / "1.ecc"
    errors.write_text("0 0 3 3")
    # Otherwise the job could take over a container that has another of the node's GPUs.
    until(lambda: not any(yarn.gpus_in_use()))
    tied = yarn.submit("true", resources={"gpus": 1}, avoid_nodes=[good])
    status = yarn.until(tied, lambda status: "allowed-gpu-devices" in status["message"])
    assert "GPU-1 has 3 uncorrectable memory errors" in status["message"]
    status = yarn.succeeds(yarn.submit("true", resources={"gpus": 1}))
    assert [allocation["nodes"] for allocation in status["allocations"]] == [[good]]
    errors.write_text("0 0 0 0")
    yarn.run("undrain", bad)
    assert len(yarn.succeeds(tied)["allocations"]) == 2


def fail_over(yarn, job):
    def state(number):
        url = f"{yarn.resource_manager.urls[number - 1]}/ws/v1/cluster/info"
        return yarn.resource_manager.web.get(url)["clusterInfo"]["haState"]

    ranks = {rank.pid for rank in yarn.ranks(job)}
    active, standby = sorted((1, 2), key=state)
    assert (state(active), state(standby)) == ("ACTIVE", "STANDBY")
    yarn.kill(f"resourcemanager-{active}")
    until(lambda: state(standby) == "ACTIVE")
    yarn.succeeds(yarn.submit("true", resources={"gpus": 2}))
    assert {node.state for node in yarn.client.list_nodes()} == {NODE_STATE_READY}
    assert (yarn.status(job)["state"], {rank.pid for rank in yarn.ranks(job)}) == ("RUNNING", ranks)


def a_shipped_runtime_runs(yarn, _):
    """Uploaded as its user, and then from an archive in that user's home on HDFS."""
    venv = environments.venv(yarn.home / "venv")
    environments.install(venv, environments.wheel(yarn.home))
    yarn.hadoop_env |= {"KRB5CCNAME": yarn.env["KRB5CCNAME"]}
    yarn.hdfs("-put", shutil.make_archive(venv, "gztar", venv), "/user/user1/venv.tar.gz")
    places = (str(venv), "hdfs:///user/user1/venv.tar.gz")
    for job in [yarn.submit("greet", runtime={"venv": place}) for place in places]:
        yarn.succeeds(job)
        [line] = yarn.lines(job)
        assert line.startswith("greeted from ")
        assert str(venv) not in line


def run_as_admin(yarn, main, *args):
    java = java_command(yarn.layout, Path(yarn.hadoop_env["JAVA_HOME"]))
    return yarn.as_admin(f"org.apache.hadoop.{main}", *args, program=java)


def make_zone(yarn, path, key):
    run_as_admin(yarn, "crypto.key.KeyShell", "create", key)
    yarn.as_admin("dfs", "-mkdir", path)
    yarn.as_admin("dfs", "-chmod", "1733", path)
    yarn.as_admin("crypto", "-createZone", "-keyName", key, "-path", path)


def job_root_moves_into_an_encryption_zone(yarn, _):
    """It is named with a port, which Hadoop allows after a name service."""
    make_zone(yarn, "/zone", "weights")
    yarn.as_admin("dfs", "-chmod", "o+x", "/user/yarn-gpu")
    yarn.reconfigure(job_root="hdfs://sandbox:8020/zone/jobs")


def job_root_gets_erasure_coding(yarn, _):
    hdfs = ("-fs", f"hdfs://{yarn.conf.get('dfs.namenode.rpc-address')}")
    for command in (["-enablePolicy"], ["-setPolicy", "-path", "/yarn-gpu"]):
        run_as_admin(yarn, "hdfs.tools.ECAdmin", *hdfs, *command, "-policy", "XOR-2-1-1024k")


def a_job_uses_mounted_folders(yarn, traits):
    """job_root is in the fallback. /models is a link."""
    if "erasure" in traits:
        # The blocks of a striped file have negative ids.
        assert any(path.name.startswith("blk_-") for path in yarn.block_files())
    behind = yarn.store("/mounted/models")
    behind.create("vocab.txt", b"mounted words")
    params = {"steps": 2, "in_step": "print(open('a').read(), '|', open('b').read())"}
    files = {"a": "viewfs:///models/vocab.txt", "b": "viewfs://site/models/vocab.txt"}
    checkpoint = {"every": "2 steps", "dir": "viewfs:///models/run"}
    job = counter(yarn, params, checkpoint, runtime={"files": files})
    yarn.succeeds(job)
    yarn.run("resume", job, "--set", "params.steps=3")
    yarn.succeeds(job)
    assert steps(yarn, job) == [1, 2, 3]
    assert "mounted words | mounted words" in yarn.lines(job)
    assert behind.names("run")


def checkpoints_lie_in_an_encryption_zone(yarn, _):
    (source := yarn.home / "text").write_text(secret := uuid.uuid4().hex)
    yarn.hdfs("-put", source, "/zone/text")
    params = {"steps": 2, "in_save": "(folder / 'text').write_text(open('text').read())"}
    checkpoint = {"every": "2 steps", "dir": "hdfs:///zone/run"}
    job = counter(yarn, params, checkpoint, runtime={"files": {"text": "hdfs:///zone/text"}})
    yarn.succeeds(job)
    yarn.run("resume", job, "--set", "params.steps=3")
    yarn.succeeds(job)
    assert steps(yarn, job) == [1, 2, 3]
    saved = yarn.run("checkpoints", job, "--download", yarn.home / "saved").stdout.strip()
    assert Path(saved, "text").read_text() == secret
    blocks = (path.read_bytes() for path in yarn.block_files())
    assert not any(secret.encode() in block for block in blocks)


def a_zone_without_the_key_is_named(yarn, _):
    make_zone(yarn, "/locked", "locked")
    job = counter(yarn, {"steps": 2}, {"every": "2 steps", "dir": "hdfs:///locked/run"})
    config = json.loads((yarn.layout.root / "scheduler.yaml").read_text())
    (path := yarn.home / "locked.yaml").write_text(
        json.dumps(config | {"job_root": "hdfs:///locked"})
    )
    [finding] = (one for one in doctor(yarn, path) if one["check"] == "encryption-zone")
    assert (finding["result"], "[locked]" in finding["message"]) == ("FAILED", True)
    assert "DECRYPT_EEK" in json.dumps(yarn.until_state(job, "FAILED"))


def doctor(yarn, config):
    done = yarn.run("doctor", "--config", config, "--json", env=yarn.hadoop_env, code=None)
    findings = json.loads(done.stdout)["findings"]
    print(*(finding for finding in findings if finding["result"] != "OK"), sep="\n")
    return findings


def doctor_finds_no_fault(yarn, traits):
    findings = doctor(yarn, yarn.layout.root / "scheduler.yaml")
    results = {(finding["check"], finding["result"]) for finding in findings}
    assert ("application-list", "WARNING" if "anonymous" in traits else "OK") in results
    assert ("encryption-zone", "OK") in results
    assert "FAILED" not in {finding["result"] for finding in findings}
    advised = {fix["setting"] for finding in findings for fix in finding["fixes"]}
    assert ("yarn.scheduler.fair.assignmultiple" in advised) == ("fair" in traits)


def a_queues_limit_is_known(yarn, _):
    """Under both schedulers, `limited` cannot have both nodes."""
    yarn.reconfigure(queues={"default": {}, "small": {"yarn_queue": "limited"}})
    job = yarn.submit("true", queue="small", workers=2, resources={"gpus": 4})
    assert yarn.status(job)["reason"] == "YARN_LIMIT", json.dumps(yarn.rest("scheduler"))
