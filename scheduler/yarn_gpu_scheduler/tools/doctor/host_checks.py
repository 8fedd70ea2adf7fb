"""Checks of the host, account and configuration with which the scheduler is to run."""

import contextlib
import os
import platform
import shutil
import socket
from collections.abc import Iterator

from yarn_gpu.base.units import some
from yarn_gpu.errors import YarnGpuError
from yarn_gpu.protocol.rpc.endpoint import is_loopback, split_address, stays_on_this_machine
from yarn_gpu_scheduler.backends.yarn.driver import Driver
from yarn_gpu_scheduler.backends.yarn.driver_process import DriverStartError
from yarn_gpu_scheduler.backends.yarn.python_archive import own_python
from yarn_gpu_scheduler.backends.yarn.start_script import needed_glibc
from yarn_gpu_scheduler.tools.doctor.findings import Finding, failed, ok, warning
from yarn_gpu_scheduler.tools.doctor.site import Site

_PORTABLE_GLIBC = (2, 17)


def java(site: Site) -> Iterator[Finding]:
    _ = site.config  # This skips the check if no configuration was given.
    home = os.environ.get("JAVA_HOME")
    program = shutil.which("java" if home is None else f"{home}/bin/java")
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        yield failed("skein runs only on x86-64 Linux. Put the scheduler on such a host.")
    elif not program:
        cause = "There is no `java` on PATH" if home is None else f"{home} has no bin/java"
        yield failed(f"{cause}.", site.variable_fix("JAVA_HOME", "the Java that Hadoop uses"))
    elif not shutil.which("yarn"):
        fix = site.variable_fix("PATH", "Hadoop's bin folder first")
        yield failed("Hadoop's `yarn` command is not on PATH.", fix)
    else:
        driver = Driver(site.scratch / "driver", site.config.yarn)
        try:
            with contextlib.closing(driver), driver.client():
                pass
        except DriverStartError as error:
            # The whole message names a log that is deleted with our scratch folder.
            yield failed(error.cause)
        except YarnGpuError as error:
            yield failed(str(error))
        else:
            yield ok(f"skein's driver starts on {program}.")


def glibc(site: Site) -> Iterator[Finding]:
    """Check how old a system may be to run the Python that the scheduler ships from this host."""
    _ = site.config  # Only the scheduler's own installation tells.
    needed = needed_glibc(own_python())
    lead = f"Masters and workers need glibc {needed} or later"
    if tuple(map(int, needed.split(".")[:2])) <= _PORTABLE_GLIBC:
        yield ok(f"{lead}, as in CentOS 7.")
    elif remote := _remote_hosts(site):
        yield warning(
            f"{lead}, because of the way that the scheduler's Python was built. If `ldd --version` "
            f"shows an older one on {some(remote)} or in an image, install the scheduler on "
            "conda-forge's Python, as the install guide does."
        )
    else:
        yield ok(f"{lead}, and every node is this host.")


def address(site: Site) -> Iterator[Finding]:
    """Check the address that masters will dial. Only a test gang can find a firewall."""
    config = site.config
    listen = config.listen or "unix:"
    host = "localhost" if listen.startswith("unix:") else split_address(listen)[0]
    name = config.advertised_host(host)
    advertise = site.own_fix("advertise", "a name or address of this host that nodes can reach")
    if not is_this_host(host):
        yield failed(f"{host} is no address of this host.", site.own_fix("listen", "0.0.0.0:7390"))
    elif not (addresses := _resolved(name)):
        yield failed(f"Masters would dial {name}, which does not resolve here.", advertise)
    elif stays_on_this_machine(listen) and (remote := _remote_hosts(site)):
        yield failed(
            f"The scheduler listens on {listen}, which masters on {some(remote)} cannot reach.",
            site.own_fix("listen", "0.0.0.0:7390"),
        )
    elif all(map(is_loopback, addresses)) and (remote := _remote_hosts(site)):
        report = failed if is_loopback(name) else warning
        yield report(
            f"Masters on {some(remote)} would dial {name}, which here means loopback.", advertise
        )
    else:
        yield ok(f"Masters will dial {listen if listen.startswith('unix:') else name}.")


def _remote_hosts(site: Site) -> list[str]:
    hosts = dict.fromkeys(node.id.rpartition(":")[0] for node in site.nodes)
    return [host for host in hosts if not is_this_host(host)]


def _resolved(host: str) -> list[str]:
    try:
        return [str(entry[4][0]) for entry in socket.getaddrinfo(host, None)]
    except (OSError, UnicodeError):
        return []


def is_this_host(host: str) -> bool:
    for ip in _resolved(host):
        family = socket.AF_INET6 if ":" in ip else socket.AF_INET
        with contextlib.suppress(OSError), socket.socket(family) as probe:
            probe.bind((ip, 0))
            return True
    return False
