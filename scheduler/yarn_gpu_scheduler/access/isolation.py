"""Whether jobs could read the scheduler's state, and whose jobs may run if they could."""

import getpass
import os
import time

import psutil

from yarn_gpu.base.threads import in_thread
from yarn_gpu.errors import YarnGpuError
from yarn_gpu.hadoop.conf import HadoopConf
from yarn_gpu_scheduler.access.authentication import is_operator
from yarn_gpu_scheduler.config.accounts import Groups
from yarn_gpu_scheduler.config.file import Config

_NODE_MANAGER = "org.apache.hadoop.yarn.server.nodemanager.NodeManager"
_NONSECURE = "yarn.nodemanager.linux-container-executor.nonsecure-mode"
_CHECK_EVERY_S = 10.0


class Isolation:
    """Refuses untrusted users wherever their jobs could read `state_dir`.

    A job that reads that folder gets the operator's token.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._groups = Groups()
        self._exposure = ""
        self._next_check_s = 0.0

    async def check(self, user: str) -> None:
        """Refuse `user` unless they may run code through this scheduler."""
        access = self._config.access
        if access.trust_all_users or not (exposure := await self._find_exposure()):
            return
        if await is_operator(user, access, self._groups):
            return
        raise YarnGpuError(
            f"This scheduler runs only its operators' jobs, and {user} is not one. {exposure} An "
            "operator who trusts every user with that can set `access.trust_all_users: true` in "
            "its configuration and restart it, or start a sandbox with --trust-all-users.",
            reason="USERS_NOT_TRUSTED",
        )

    async def _find_exposure(self) -> str:
        # An exposure is never forgotten, because a NodeManager that has stopped may come back.
        if not self._exposure and time.monotonic() >= self._next_check_s:
            found = await in_thread(find_exposure, self._config)
            self._exposure, self._next_check_s = found, time.monotonic() + _CHECK_EVERY_S
        return self._exposure


def find_exposure(config: Config) -> str:
    """Say why jobs can read `state_dir` and how to prevent it, or return "". This blocks."""
    harm = "so they can read its state folder and become an operator"
    if config.backend == "local":
        return f"On the local backend jobs run as the scheduler's account, {harm}."
    if (uids := node_manager_uids()) and _may_run_as_scheduler(HadoopConf.load(), uids):
        return (
            f"A NodeManager on the scheduler's host can run jobs as the scheduler's account or as "
            f"root, {harm}. To prevent that, move the scheduler to a host with no NodeManager, or "
            "to an account that no container runs as."
        )
    return ""


def node_manager_uids() -> set[int]:
    """The accounts of the NodeManagers that run on this host."""
    found = (process.info for process in psutil.process_iter(["cmdline", "uids"]))
    return {
        info["uids"].effective
        for info in found
        if info["uids"] and _NODE_MANAGER in (info["cmdline"] or ())
    }


def _may_run_as_scheduler(conf: HadoopConf, node_managers: set[int]) -> bool:
    executor = conf.get("yarn.nodemanager.container-executor.class", "")
    if not executor.endswith(".LinuxContainerExecutor"):
        return not node_managers.isdisjoint({0, os.geteuid()})
    if conf.is_secure:
        # Each container runs as its owner, and no system account may own a job.
        return False
    if conf.get_bool(f"{_NONSECURE}.limit-users", True):
        return conf.get(f"{_NONSECURE}.local-user", "nobody") == getpass.getuser()
    # Hadoop believes any name, so a job can start a container under the scheduler's.
    return True
