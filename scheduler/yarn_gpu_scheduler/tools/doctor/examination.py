"""Which checks there are, and in which order they run."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from yarn_gpu.base.units import counted, some
from yarn_gpu.client import Client, discovery
from yarn_gpu.errors import UnreachableError, YarnGpuError
from yarn_gpu.hadoop.conf import HadoopConf
from yarn_gpu.spec import JobSpec
from yarn_gpu.v1 import api_pb2
from yarn_gpu_scheduler.config.file import Config
from yarn_gpu_scheduler.hadoop import login
from yarn_gpu_scheduler.hadoop.replies import SHAPE_ERRORS
from yarn_gpu_scheduler.tools.doctor import (
    gang_checks,
    host_checks,
    identity_checks,
    node_checks,
    queue_checks,
    standby_checks,
    storage_checks,
    yarn_checks,
)
from yarn_gpu_scheduler.tools.doctor.findings import (
    Finding,
    Fix,
    Result,
    failed,
    grouped,
    ok,
    unknown,
    warning,
)
from yarn_gpu_scheduler.tools.doctor.gang import TestGang
from yarn_gpu_scheduler.tools.doctor.site import THIS_HOST, CannotCheckError, Site
from yarn_gpu_scheduler.tools.doctor.trial import NodeReport, Trial

Subject = TypeVar("Subject")

# The checks' names are public: they are in the JSON report and in docs/install.md.
SITE_CHECKS: dict[str, Callable[[Site], Iterable[Finding]]] = {
    "kerberos": identity_checks.kerberos,
    "resource-manager": yarn_checks.resource_manager,
    "client-files": yarn_checks.client_files,
    "resource-calculator": yarn_checks.resource_calculator,
    "gpu-resource": yarn_checks.gpu_resource,
    "allocation-maxima": yarn_checks.allocation_maxima,
    "node-names": yarn_checks.node_names,
    "recovery": yarn_checks.recovery,
    "application-list": yarn_checks.application_list,
    "queues": queue_checks.queues,
    "am-share": queue_checks.am_share,
    "user-limit": queue_checks.user_limit,
    "virtual-memory": node_checks.virtual_memory,
    "physical-memory": node_checks.physical_memory,
    "gpu-isolation": node_checks.gpu_isolation,
    "docker": node_checks.docker,
    "container-user": node_checks.container_user,
    "node-java": node_checks.node_java,
    "racks": node_checks.racks,
    "proxy-rights": identity_checks.proxy_rights,
    "webhdfs": storage_checks.webhdfs,
    "stale-datanodes": storage_checks.stale_datanodes,
    "job-root": storage_checks.job_root,
    "encryption-zone": storage_checks.encryption_zone,
    "hdfs-home": storage_checks.hdfs_home,
    "java": host_checks.java,
    "glibc": host_checks.glibc,
    "state-dir": storage_checks.state_dir,
    "state-privacy": identity_checks.state_privacy,
    "address": host_checks.address,
}
DATABASE_CHECKS: dict[str, Callable[[Config], Iterable[Finding]]] = {
    "database": standby_checks.database,
    "standby": standby_checks.standby,
}
GANG_CHECKS: dict[str, Callable[[Trial | None], Iterable[Finding]]] = {
    "node-python": gang_checks.node_python,
    "reachability": gang_checks.reachability,
    "cuda": gang_checks.cuda,
    "locked-memory": gang_checks.locked_memory,
    "shared-memory": gang_checks.shared_memory,
    "all-reduce": gang_checks.all_reduce,
}


@dataclass
class Report:
    findings: list[Finding] = field(default_factory=list)
    nodes: list[NodeReport] = field(default_factory=list)


def run_check(
    name: str, check: Callable[[Subject], Iterable[Finding]], subject: Subject
) -> list[Finding]:
    """Run one check. If it fails halfway, keep its findings so far and add the failure."""
    findings = []
    try:
        for finding in check(subject):
            findings.append(finding)
    except CannotCheckError as error:
        findings.append(unknown(str(error)))
    except YarnGpuError as error:
        findings.append(failed(str(error)))
    except SHAPE_ERRORS as error:
        findings.append(unknown(f"A reply or a file has a form that is not known: {error!r}."))
    return [replace(one, check=name) for one in findings]


def examine_hadoop(
    config: Config | None, config_path: Path | None, variables: Mapping[str, str]
) -> list[Finding]:
    """Run every check of Hadoop and of this host, with `variables` added to the environment."""
    if config and config.backend != "yarn":
        trust = Fix(str(config_path), THIS_HOST, *identity_checks.TRUST)
        return [replace(identity_checks.privacy_under(config, trust), check="state-privacy")]
    # The checks log in as the scheduler. Afterwards the caller's own login must hold again.
    with login.temporary_environment(variables), tempfile.TemporaryDirectory() as scratch:
        try:
            site = Site(HadoopConf.load(), config, config_path, Path(scratch))
        except YarnGpuError as error:
            unseen = unknown("No Hadoop configuration can be read here. HADOOP_CONF_DIR names it.")
            found = dict.fromkeys(SITE_CHECKS, unseen)
            # A user needs no Hadoop configuration, but the scheduler does. A broken one is reported
            # either way.
            if config or discovery.hadoop_config():
                found["client-files"] = (failed if config else warning)(str(error))
            return [replace(finding, check=name) for name, finding in found.items()]
        return [one for name, check in SITE_CHECKS.items() for one in run_check(name, check, site)]


def examine_database(config: Config | None) -> list[Finding]:
    if not (config and config.state_url):
        return []
    checks = DATABASE_CHECKS.items()
    return [one for name, check in checks for one in run_check(name, check, config)]


def combined(of_hadoop: list[Finding], of_scheduler: Report) -> Report:
    """Join both reports. A test gang that ran proves the rights that the daemons did not show."""

    def updated(finding: Finding) -> Finding:
        in_doubt = finding.result in (Result.FAILED, Result.UNKNOWN)
        if finding.check in ("proxy-rights", "hdfs-home") and in_doubt and of_scheduler.nodes:
            return replace(ok("The test gang had what it needs."), check=finding.check)
        return finding

    findings = dict.fromkeys(map(updated, of_hadoop))
    return Report([*findings, *of_scheduler.findings], of_scheduler.nodes)


def examine_scheduler(
    connect: Callable[[], Client],
    *,
    must_run: bool,
    gang_spec: JobSpec | None,
    progress: Callable[[str], None],
) -> Report:
    """Check the running scheduler. With `gang_spec`, also run the test gang."""
    report, trial = Report(), None
    try:
        with connect() as client:
            report.findings += run_check("scheduler", _scheduler, list(client.list_nodes()))
            if gang_spec is not None:
                trial = _try_gang(client, gang_spec, progress)
                report.findings += run_check("test-gang", gang_checks.connectivity, trial)
                report.nodes = trial.nodes
    except YarnGpuError as error:
        if must_run or not isinstance(error, UnreachableError):
            finding = failed(str(error))
        else:
            finding = unknown(f"It may not have been started. {error}")
        report.findings.append(replace(finding, check="scheduler"))
    for name, check in GANG_CHECKS.items():
        report.findings += run_check(name, check, trial)
    return report


def _try_gang(client: Client, spec: JobSpec, progress: Callable[[str], None]) -> Trial:
    try:
        return TestGang(client, spec, progress).run()
    except YarnGpuError as error:
        return Trial(failures=[str(error)])


def _scheduler(nodes: list[api_pb2.Node]) -> Iterator[Finding]:
    gpus = sum(node.total.gpus for node in nodes)
    kind = "simulated GPU" if any(node.simulated for node in nodes) else "GPU"
    report = ok if gpus else warning
    yield report(f"It answers, and has {counted(gpus, kind)} on {counted(len(nodes), 'node')}.")
    unready = {
        node.name: warning(f"Not ready: {{nodes}}. {node.message}".strip())
        for node in nodes
        if node.state != api_pb2.NODE_STATE_READY
    }
    yield from grouped(unready, some)
