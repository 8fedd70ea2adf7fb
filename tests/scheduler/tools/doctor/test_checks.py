"""Each trap, set in a cluster that otherwise has the settings of deploy/hadoop."""

import json
import socket

import pytest
from hadoop_files import read_plain
from hadoop_pages import GPU, capacity, cluster, fair
from harness import ROOT
from web_servers import vector

from yarn_gpu.hadoop import spnego
from yarn_gpu.hadoop.conf import HadoopConf
from yarn_gpu_scheduler.access import isolation
from yarn_gpu_scheduler.backends.yarn.driver import site_xml
from yarn_gpu_scheduler.backends.yarn.driver_process import DriverProcess
from yarn_gpu_scheduler.config.loading import load_config
from yarn_gpu_scheduler.tools.doctor import host_checks, yarn_checks
from yarn_gpu_scheduler.tools.doctor.examination import SITE_CHECKS, run_check
from yarn_gpu_scheduler.tools.doctor.site import Site

DEPLOY = ROOT / "deploy/hadoop"
NM, QUEUE = "yarn.nodemanager", "yarn.scheduler.capacity.root.default"
SCHEDULER = "yarn.resourcemanager.scheduler.class"
SCHEDULERS = "org.apache.hadoop.yarn.server.resourcemanager.scheduler"
FAIR = {SCHEDULER: f"{SCHEDULERS}.fair.FairScheduler"}
PROXY = "hadoop.proxyuser.yarn-gpu"
NEED_HADOOP = {"java", "glibc", "hdfs-home"}
NONSECURE = f"{NM}.linux-container-executor.nonsecure-mode"
POLLING = {f"{NM}.resource.memory.enforced": "false"}
ELASTIC = {f"{NM}.elastic-memory-control.enabled": "true"}
ON_HDFS = {"job_root": "hdfs:///jobs"}
FILTER = "yarn.webapp.filter-entity-list-by-user"
IMPERSONATING = {"yarn": {"impersonate": True}}


def deployed(*folders):
    return {key: value for name in folders for key, value in read_plain(DEPLOY / name).items()}


@pytest.fixture
def examine(tmp_path, monkeypatch, plain_hadoop_files):
    monkeypatch.setenv("HADOOP_USER_NAME", "yarn-gpu")
    # Another test may have a sandbox running.
    monkeypatch.setattr(isolation, "node_manager_uids", set)

    def run(check=None, gpus="gpu-counted", settings=None, config=None, files=None, **changes):
        base = deployed("common", "proxy-user", *[gpus] * (gpus != "gpu-unknown"))
        base |= {"yarn.resourcemanager.recovery.enabled": "true", f"{PROXY}.hosts": "localhost"}
        ours = {"state_dir": "state", "listen": "127.0.0.1:0", "job_root": "jobs/all"}
        text = "".join(f"{k}: {json.dumps(v)}\n" for k, v in (ours | (config or {})).items())
        extra = (DEPLOY / gpus / "scheduler.yaml").read_text() if gpus == "gpu-unknown" else ""
        (path := tmp_path / "scheduler.yaml").write_text(text + extra * (not config))
        shipped = {file.name: file.read_text() for file in DEPLOY.glob("common/*-scheduler.xml")}
        files = {name: text for name, text in (shipped | (files or {})).items() if text}
        with cluster(tmp_path / "conf", base | (settings or {}), files=files, **changes):
            site = Site(HadoopConf.load(tmp_path / "conf"), load_config(path), path, tmp_path)
            names = [check] if check else [name for name in SITE_CHECKS if name not in NEED_HADOOP]
            return [one for name in names for one in run_check(name, SITE_CHECKS[name], site)]

    return run


@pytest.mark.parametrize("gpus", ["gpu-plugin", "gpu-counted", "gpu-unknown"])
@pytest.mark.parametrize("scheduler", [{}, {"settings": FAIR, "queues": fair()}])
def test_the_settings_in_deploy_pass_every_check(examine, tmp_path, gpus, scheduler):
    # Under the Linux executor, job_root may be a path only if containers run as the scheduler.
    settings = {f"{NONSECURE}.limit-users": "false", **scheduler.get("settings", {})}
    settings |= deployed("docker") if gpus == "gpu-plugin" else {}
    findings = examine(gpus=gpus, **scheduler | {"settings": settings})
    assert [finding for finding in findings if finding.result != "OK"] == []
    assert {finding.check for finding in findings} == set(SITE_CHECKS) - NEED_HADOOP
    assert sorted(path.name for path in tmp_path.iterdir()) == ["conf", "scheduler.yaml"]


def allocations(text):
    files = {"fair-scheduler.xml": f"<allocations>{text}</allocations>"}
    return {"settings": FAIR, "queues": fair(), "files": files}


def docker(key, value):
    settings = {f"{NM}.runtime.linux.allowed-runtimes": "default,docker", f"{NM}.{key}": value}
    return {"gpus": "gpu-plugin", "settings": settings}


STOCK_CAPACITY = {"capacity-scheduler.xml": site_xml({"a": "b"})}
# The check, the trap, the result, and part of the fix or of the message.
TRAPS = [
    ("resource-manager", {"answers": False}, "FAILED", "did not answer"),
    ("resource-calculator", {"answers": False, "files": STOCK_CAPACITY}, "FAILED", "=org.apache"),
    ("resource-calculator", {"gpus": "gpu-unknown", "files": STOCK_CAPACITY}, "WARNING", "Domin"),
    ("resource-calculator", {"on": {"rm": {SCHEDULER: "a.FifoScheduler"}}}, "FAILED", "class=org"),
    (
        "resource-calculator",
        {"settings": FAIR, "queues": fair(schedulingPolicy="fair")},
        "WARNING",
        "defaultQueueSchedulingPolicy=drf",
    ),
    ("gpu-resource", {"on": {"client": {"yarn.resource-types": ""}}}, "FAILED", f"types={GPU}"),
    ("gpu-resource", {"on": {"rm": {"yarn.resource-types": ""}}}, "FAILED", "Restart it"),
    ("gpu-resource", {"nodes": {"totalResource": vector(0, 8, 8192)}}, "FAILED", f"{GPU}=COUNT"),
    ("gpu-resource", {"config": {"nodes": {"*": {"gpus": 8}}}}, "FAILED", "nodes.*.gpus=null"),
    ("gpu-resource", {"gpus": "gpu-unknown", "config": {"policy": "fair"}}, "FAILED", "Neither"),
    (
        "gpu-resource",
        {"settings": {f"yarn.resource-types.{GPU}.minimum-allocation": "1"}},
        "FAILED",
        "minimum-allocation=0",
    ),
    (
        "allocation-maxima",
        {"on": {"rm": {"yarn.scheduler.maximum-allocation-mb": "8192"}}},
        "FAILED",
        "yarn.scheduler.maximum-allocation-mb=524288",
    ),
    (
        "allocation-maxima",
        {"settings": {"yarn.resource-types.vcores.maximum-allocation": "32"}},
        "WARNING",
        "yarn.resource-types.vcores.maximum-allocation=64",
    ),
    (
        "allocation-maxima",
        {"queues": capacity(maximumAllocation=vector(2, 64, 524288))},
        "WARNING",
        f"{QUEUE}.maximum-allocation=memory-mb=524288,vcores=64,{GPU}=8",
    ),
    (
        "client-files",
        {"on": {"client": {"yarn.scheduler.maximum-allocation-vcores": "4"}}},
        "FAILED",
        "vcores=64",
    ),
    ("client-files", {"on": {"client": {"fs.defaultFS": "file:///"}}}, "FAILED", "fs.defaultFS="),
    ("client-files", {"on": {"rm": None}}, "UNKNOWN", "HTTP 403"),
    ("node-names", {"nodes": {"id": "127.0.0.1:1"}}, "FAILED", "include-port-in-node-name=true"),
    ("queues", {"config": {"queues": {"a": {"yarn_queue": "b"}}}}, "FAILED", "queues.a.yarn_queue"),
    ("queues", {"queues": capacity(state="STOPPED")}, "FAILED", f"{QUEUE}.state=RUNNING"),
    ("queues", {"queues": capacity(maxApplicationLifetime=60)}, "WARNING", "lifetime=-1"),
    ("queues", {"queues": capacity(preemptionDisabled=False)}, "WARNING", "preemption=true"),
    (
        "queues",
        {"queues": capacity(nodeLabels=[]), "nodes": {"nodeLabels": ["gpu"]}},
        "FAILED",
        "accessible-node-labels",
    ),
    (
        "am-share",
        {"queues": capacity(AMResourceLimit=vector(0, 6, 52428))},
        "WARNING",
        f"{QUEUE}.maximum-am-resource-percent=0.3",
    ),
    (
        "am-share",
        allocations(
            '<queue name="root"><queue name="default"><maxAMShare>0.05</maxAMShare></queue></queue>'
        ),
        "WARNING",
        "maxAMShare of queue root.default=0.2",
    ),
    ("am-share", allocations("") | {"files": {"fair-scheduler.xml": ""}}, "UNKNOWN", "be read"),
    ("user-limit", {"queues": capacity(userLimitFactor=1)}, "WARNING", "user-limit-factor=2"),
    ("user-limit", allocations("<userMaxAppsDefault>5</userMaxAppsDefault>"), "WARNING", "t=16"),
    ("user-limit", {"settings": FAIR, "queues": fair(maxApps=2)}, "WARNING", "maxRunningApps"),
    (
        "virtual-memory",
        {"on": {"gpu-2": {f"{NM}.vmem-check-enabled": "", **POLLING}}},
        "FAILED",
        "on for 127.0.0.2:45454.",
    ),
    ("virtual-memory", {"on": {"gpu-1": None}}, "UNKNOWN", "Nothing is known of 127.0.0.1:45454"),
    ("physical-memory", {"settings": POLLING}, "WARNING", "memory.enforced=true"),
    ("physical-memory", {"settings": ELASTIC}, "WARNING", "control.enabled=false"),
    ("physical-memory", {"version": "3.1.1.7.1.9.0-387"}, "WARNING", "pmem-check-enabled=false"),
    ("physical-memory", {"gpus": "gpu-plugin", "settings": POLLING}, "WARNING", "enforced=true"),
    ("resource-manager", {"version": "2.10.2"}, "FAILED", "or later"),
    ("resource-manager", {"version": "3.10.0"}, "WARNING", "have been tested"),
    ("node-java", {"java": {"java.specification.version": "21"}}, "WARNING", "Java 21"),
    ("node-java", {"java": {"os.arch": "aarch64"}}, "FAILED", "only on x86-64"),
    ("docker", docker("resource-plugins.gpu.docker-plugin", "nvidia-docker-v1"), "WARNING", "-v2"),
    ("docker", docker("container-executor.class", ""), "WARNING", "LinuxContainerExecutor"),
    ("docker", docker("runtime.linux.allowed-runtimes", "docker"), "WARNING", "=default,docker"),
    ("docker", docker("force.path", "/usr/bin"), "WARNING", "hides the image's own"),
    (
        "docker",
        docker("runtime.linux.docker.allowed-container-networks", "bridge"),
        "WARNING",
        "networks=bridge,host",
    ),
    (
        "docker",
        docker("runtime.linux.docker.default-rw-mounts", "/dev/shm:/dev/shm,/a:/a"),
        "WARNING",
        "rw-mounts=/a:/a",
    ),
    ("container-user", {"gpus": "gpu-plugin"}, "FAILED", "run as nobody, who cannot open"),
    ("container-user", {"java": {"user.name": "yarn"}}, "FAILED", "job_root=hdfs://"),
    (
        "container-user",
        {"gpus": "gpu-plugin", "config": ON_HDFS | {"checkpoint_roots": ["/shared"]}},
        "WARNING",
        "under /shared works only where nobody may write",
    ),
    (
        "stale-datanodes",
        {"on": {"nn": {"dfs.namenode.avoid.write.stale.datanode": "false"}}},
        "WARNING",
        "stale.datanode=true",
    ),
    ("gpu-isolation", {"settings": {f"{NM}.resource-plugins": GPU}}, "WARNING", "LinuxContainer"),
    ("racks", {"on": {"rm": {"net.topology.script.file.name": "/r"}}}, "WARNING", "name=/r"),
    (
        "proxy-rights",
        {"config": IMPERSONATING, "on": {at: {f"{PROXY}.groups": ""} for at in ("nn", "client")}},
        "FAILED",
        f"the NameNodes and the scheduler's host {PROXY}.groups=",
    ),
    (
        "proxy-rights",
        {
            "config": IMPERSONATING,
            "on": {at: {f"{PROXY}.hosts": "192.0.2.0/32"} for at in ("rm", "client")},
        },
        "FAILED",
        f"{PROXY}.hosts=192.0.2.0/32,",
    ),
    (
        "proxy-rights",
        {"config": IMPERSONATING, "on": {"nn": {f"{PROXY}.users": "*"}}},
        "WARNING",
        "superuser",
    ),
    (
        "proxy-rights",
        {"config": IMPERSONATING, "on": {"rm": {f"{PROXY}.hosts": ""}}},
        "UNKNOWN",
        "refreshed",
    ),
    (
        "kerberos",
        {"settings": {"hadoop.security.authentication": "kerberos"}},
        "FAILED",
        "yarn.principal=",
    ),
    ("webhdfs", {"webhdfs": False}, "FAILED", "does not serve WebHDFS"),
    ("webhdfs", {"on": {"client": {"dfs.namenode.http-address": ""}}}, "FAILED", "is not known"),
    ("webhdfs", {"settings": {"dfs.encrypt.data.transfer": "true"}}, "FAILED", "plain HTTP"),
    (
        "application-list",
        {"settings": {"yarn.acl.enable": "true", FILTER: "true"}},
        "WARNING",
        f"{FILTER}=false",
    ),
    ("job-root", {"config": IMPERSONATING}, "FAILED", "job_root=hdfs://"),
    ("job-root", {"config": {"job_root": "scheduler.yaml/jobs"}}, "FAILED", "cannot be written"),
    ("state-dir", {"config": {"state_dir": "scheduler.yaml/state"}}, "FAILED", "cannot write"),
    ("address", {"config": {"listen": "192.0.2.0:7390"}}, "FAILED", "listen=0.0.0.0:7390"),
    ("address", {"nodes": {"id": "192.0.2.0:1"}}, "FAILED", "listen=0.0.0.0:7390"),
    (
        "address",
        {"nodes": {"id": "192.0.2.0:1"}, "config": {"listen": "0.0.0.0:0", "advertise": "::1"}},
        "FAILED",
        "advertise=",
    ),
]


@pytest.fixture(autouse=True)
def _no_look_ups(monkeypatch):
    monkeypatch.setattr(socket, "getfqdn", lambda *_: "localhost")


@pytest.mark.parametrize(("check", "trap", "result", "words"), TRAPS)
def test_a_trap_is_found_with_its_fix(examine, check, trap, result, words):
    [finding] = (finding for finding in examine(check, **trap) if finding.result != "OK")
    fixes = (f"{fix.where} {fix.setting}={fix.value}" for fix in finding.fixes)
    assert finding.result == result
    assert words in " ".join([finding.message, *fixes])


@pytest.mark.parametrize(
    ("check", "cluster", "words"),
    [
        ("virtual-memory", {"settings": {f"{NM}.vmem-check-enabled": "true"}}, "is off"),
        ("physical-memory", {}, "Each worker holds"),
        ("physical-memory", {"gpus": "gpu-plugin"}, "cgroups hold"),
        ("physical-memory", {"version": "3.2.4", "settings": ELASTIC}, "Each worker holds"),
        ("node-java", {"java": {"java.specification.version": "1.8"}}, "Java 8 on every node"),
        ("container-user", {"gpus": "gpu-plugin", "config": ON_HDFS}, "run as nobody"),
    ],
)
def test_what_does_no_harm_passes(examine, check, cluster, words):
    [finding] = examine(check, **cluster)
    assert (finding.result, finding.fixes) == ("OK", ())
    assert words in finding.message


def test_what_a_daemon_reports_overrides_a_stale_file(examine):
    stale = {"client": {f"{NM}.vmem-check-enabled": "true", SCHEDULER: "a.FifoScheduler"}}
    assert {finding.result for finding in examine(on=stale, files=STOCK_CAPACITY)} == {"OK"}


def test_nothing_that_a_silent_resource_manager_knows_is_called_fine(examine):
    passed = {finding.check for finding in examine(answers=False) if finding.result == "OK"}
    local = {"kerberos", "job-root", "state-dir", "state-privacy"}
    assert passed == {"resource-calculator", "proxy-rights", "encryption-zone", *local}


@pytest.mark.parametrize(
    ("needed", "node", "result"),
    [("2.17", "192.0.2.0", "OK"), ("2.34", "192.0.2.0", "WARNING"), ("2.34", "127.0.0.1", "OK")],
)
def test_a_python_that_older_nodes_cannot_run_is_found(examine, monkeypatch, needed, node, result):
    monkeypatch.setattr(host_checks, "own_python", lambda: needed)
    monkeypatch.setattr(host_checks, "needed_glibc", str)
    [finding] = examine("glibc", nodes={"id": f"{node}:1"})
    assert finding.result == result
    assert f"glibc {needed} or later" in finding.message


def test_a_missing_java_is_named(examine, monkeypatch, tmp_path):
    monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    monkeypatch.setattr(host_checks.platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(host_checks.platform, "system", lambda: "Linux")
    [finding] = examine("java")
    assert (finding.result, finding.fixes[0].setting) == ("FAILED", "JAVA_HOME")


def test_a_driver_that_fails_is_explained_without_its_deleted_log(examine, monkeypatch, tmp_path):
    def fail(*_):
        raise OSError("no JVM")

    monkeypatch.setattr(host_checks.platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(host_checks.platform, "system", lambda: "Linux")
    monkeypatch.setattr(host_checks.shutil, "which", lambda name: name)
    monkeypatch.setattr(DriverProcess, "_spawn", fail)
    [finding] = examine("java")
    assert finding.result == "FAILED"
    assert "did not start: no JVM" in finding.message
    assert str(tmp_path) not in finding.message


def test_a_missing_ticket_is_named(serve, monkeypatch, tmp_path, plain_hadoop_files):
    def no_ticket(host):
        raise spnego.NoTicketError("any words")

    monkeypatch.setattr(spnego, "authorization", no_ticket)
    address = serve({"info": (401, "", ("WWW-Authenticate", "Negotiate"))}).address
    settings = {"yarn.resourcemanager.webapp.address": address}
    (tmp_path / "yarn-site.xml").write_text(site_xml(settings))
    [finding] = yarn_checks.resource_manager(Site(HadoopConf.load(tmp_path), None, None, tmp_path))
    assert finding.message.endswith("Run kinit.")
