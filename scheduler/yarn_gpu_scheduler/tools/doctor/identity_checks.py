"""Checks of the scheduler's Kerberos login, and of whom Hadoop lets it act for."""

import ipaddress
import socket
from collections.abc import Iterator

import psutil

from yarn_gpu.base.units import some
from yarn_gpu.hadoop.conf import HadoopConf
from yarn_gpu_scheduler.access.isolation import find_exposure
from yarn_gpu_scheduler.access.kerberos import Acceptor
from yarn_gpu_scheduler.config.file import Config
from yarn_gpu_scheduler.hadoop import login
from yarn_gpu_scheduler.tools.doctor.findings import Finding, Fix, failed, ok, unknown, warning
from yarn_gpu_scheduler.tools.doctor.host_checks import is_this_host
from yarn_gpu_scheduler.tools.doctor.site import THIS_HOST, Site

TRUST = ("access.trust_all_users", "true")


def kerberos(site: Site) -> Iterator[Finding]:
    """Check the logins. This process stays logged in as the scheduler for the later checks."""
    yarn, access = site.config.yarn, site.config.access
    if site.files.is_secure and not yarn.principal:
        yield failed(
            "Hadoop has Kerberos, and the scheduler has no login.",
            site.own_fix("yarn.principal", "yarn-gpu/HOST@REALM"),
            site.own_fix("yarn.keytab_file", "FILE"),
        )
    elif yarn.principal:
        login.log_in(yarn, site.files, site.scratch)
        yield ok(f"The scheduler logs in as {login.principal(yarn)}.")
    if access.principal:
        Acceptor(access, site.scratch)
        yield ok(f"Its keytab can check tickets for {access.principal}.")
    elif yarn.principal or not site.files.is_secure:
        yield ok("Users prove who they are with tokens.")


def state_privacy(site: Site) -> Iterator[Finding]:
    yield privacy_under(site.config, site.own_fix(*TRUST))


def privacy_under(config: Config, trust: Fix) -> Finding:
    if not (exposure := find_exposure(config)):
        return ok("No job runs as the scheduler's account on its host.")
    if config.access.trust_all_users:
        return ok("Jobs can read the scheduler's state, and access.trust_all_users allows that.")
    advice = (
        "Only operators' jobs are accepted, unless you say that you trust every user. For a "
        "sandbox, say so with `sandbox up --trust-all-users`."
    )
    return warning(f"{exposure} {advice}", trust)


def proxy_rights(site: Site) -> Iterator[Finding]:
    if not login.impersonates(site.config.yarn, site.files):
        yield ok("None are needed, since every job runs as the scheduler's account.")
        return
    yield _granted_by(site, "ResourceManager", site.conf)
    yield _granted_by(site, "NameNode", site.name_node_conf)


def _granted_by(site: Site, daemon: str, conf: HadoopConf) -> Finding:
    account = login.hadoop_user(site.config.yarn)
    finding = _judge_proxy_rights(daemon, conf, account)
    # A daemon shows the settings that it started with, and these can be refreshed while it runs.
    if (
        finding.result == "FAILED"
        and _judge_proxy_rights(daemon, site.files, account).result != "FAILED"
    ):
        return unknown(
            "This host's files grant them, but a daemon started without them and does not show "
            "what has been refreshed since. --test-gang tries them."
        )
    return finding


def _judge_proxy_rights(daemon: str, conf: HadoopConf, account: str) -> Finding:
    def allowed(kind: str) -> list[str]:
        own = conf.get_list(f"yarn.resourcemanager.proxyuser.{account}.{kind}")
        shared = conf.get_list(f"hadoop.proxyuser.{account}.{kind}")
        return own if own and daemon == "ResourceManager" else shared

    def fix(kind: str, value: str) -> Fix:
        where = f"the {daemon}s and {THIS_HOST}"
        return Fix("core-site.xml", where, f"hadoop.proxyuser.{account}.{kind}", value)

    hosts, users, groups = map(allowed, ("hosts", "users", "groups"))
    fixes = [] if users or groups else [fix("groups", "GROUPS")]
    if not any(map(_covers_this_host, hosts)):
        fixes.append(fix("hosts", ",".join([*hosts, socket.getfqdn()])))
    if fixes:
        return failed(f"The {daemon} does not let {account} act for users from this host.", *fixes)
    if "*" in (*users, *groups):
        kind = "users" if "*" in users else "groups"
        return warning(
            f"The {daemon} lets {account} act for anyone, Hadoop's superuser included.",
            fix(kind, kind.upper()),
        )
    whom = [*users, *(f"group {group}" for group in groups)]
    return ok(f"The {daemon} lets {account} act for {some(whom)}.")


def _covers_this_host(entry: str) -> bool:
    """An entry is a name, an address, a range of addresses or `*`."""
    if "/" not in entry:
        return entry == "*" or is_this_host(entry)
    own = (one.address for each in psutil.net_if_addrs().values() for one in each)
    network = ipaddress.ip_network(entry, strict=False)
    return any(ipaddress.ip_address(ip) in network for ip in own if ip.count(".") == 3)
