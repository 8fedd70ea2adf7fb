"""Containers of the YARN backend, through the skein ApplicationMaster beside this process."""

import os
import re
import sys
from collections.abc import Mapping

from yarn_gpu.containers import assignments
from yarn_gpu.containers.interface import Assignment, ContainerExited, ContainerGranted
from yarn_gpu.containers.job_link import JOB_PAGE_VARIABLE, JobLink
from yarn_gpu.containers.skein_library import skein
from yarn_gpu.protocol.node_names import container_log_url, this_node
from yarn_gpu.v1 import job_pb2 as job
from yarn_gpu.v1.gang_pb2 import Slot

# A service has this variable, because skein's own description may lack its GPUs.
PLACE_VARIABLE = "YARN_GPU_PLACE"
# Masters and workers need a Python like the scheduler's, since the agent archive has compiled code.
WANTED_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor} on {os.uname().machine}"
# skein replaces the cause of every exit with a code above 0 by a fixed text that starts so.
_NO_CAUSE = "Container failed during execution"
_OVER_MEMORY = re.compile(r"exceeding memory limits|(physical|virtual) memory used")
_BAD_ARCHIVE = re.compile(
    r"unpack failed.*(Error executing command|Truncated ZIP|ZipException|outside of)", re.DOTALL
)


class YarnContainers:
    """Requests each worker's container from skein, and interprets what YARN says of its exit."""

    def __init__(self) -> None:
        self._application = skein.ApplicationClient.from_current()
        self.application_id: str = self._application.id
        self.node = this_node()
        self.host = os.environ["NM_HOST"]
        services = self._application.get_specification().services
        self._services = {service.env[PLACE_VARIABLE]: name for name, service in services.items()}
        # By service, the containers that skein has asked for by itself.
        self._unassigned = {
            name: iter([f"{name}_{number}" for number in range(service.instances)])
            for name, service in services.items()
        }
        self._link = JobLink(os.environ.get(JOB_PAGE_VARIABLE, ""), self._application.ui.add_page)

    def request(self, slot: Slot) -> str:
        size = slot.resources
        service = self._services[place_name(slot.node, size.gpus, size.cpus, size.memory_mib)]
        return next(self._unassigned[service], "") or self._application.add_container(service).id

    def assign(self, container: str, assignment: Assignment | None) -> None:
        self._application.kv[container] = assignments.encode(assignment)

    def kill(self, container: str) -> None:
        self._application.kill_container(container)

    def show_job(self, job_id: str) -> None:
        self._link.lead_to(job_id)

    def poll(self, workers: Mapping[str, int]) -> list[ContainerGranted | ContainerExited]:
        events: list[ContainerGranted | ContainerExited] = []
        states = ("RUNNING", "SUCCEEDED", "FAILED", "KILLED")
        for container in self._application.get_containers(states=states):
            if (worker := workers.get(container.id)) is None:
                continue
            message = container.exit_message
            if container.state == "RUNNING":
                events.append(ContainerGranted(worker))
                continue
            cause = "" if message.startswith(_NO_CAUSE) else _root_cause(message)[:500]
            log = container_log_url(container.yarn_node_http_address, container.yarn_container_id)
            diagnostics = f"{cause} Its log: {log}".strip()
            if _OVER_MEMORY.search(message):
                events.append(ContainerExited(worker, diagnostics, job.END_REASON_OUT_OF_MEMORY))
            elif "preempted" in message.lower():
                reason = job.END_REASON_YARN_PREEMPTED
                events.append(ContainerExited(worker, diagnostics, reason, confirmed=False))
            elif container.state == "SUCCEEDED":
                # The start script exits with 0 if Python is missing, as skein hides other codes.
                said = diagnostics.removeprefix(cause).strip()
                events.append(ContainerExited(worker, said, missing_python=WANTED_PYTHON))
            else:
                bad = bool(_BAD_ARCHIVE.search(message))
                events.append(
                    ContainerExited(worker, diagnostics, confirmed=not cause, bad_archive=bad)
                )
        return events

    def close(self) -> None:
        """YARN ends every container when the master's script exits."""


def place_name(node: str, gpus: int, cpus: int, memory_mib: int) -> str:
    return f"{node},{gpus},{cpus},{memory_mib}"


def _root_cause(message: str) -> str:
    """The last cause in a Java stack trace, which is how YARN reports a failed download."""
    causes = re.findall(r"^Caused by: (.*)", message, re.MULTILINE)
    return f"YARN says: {causes[-1].strip()}" if causes else message.strip()
