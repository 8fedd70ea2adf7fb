"""Masters and workers as a YARN application, through skein."""

import contextlib
import getpass
import re
import tempfile
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from yarn_gpu.containers.job_link import JOB_PAGE_VARIABLE
from yarn_gpu.containers.skein_library import skein
from yarn_gpu.containers.yarn import PLACE_VARIABLE, place_name
from yarn_gpu.errors import YarnGpuError
from yarn_gpu.hadoop.conf import HadoopConf
from yarn_gpu.hadoop.mounts import homes
from yarn_gpu.protocol import data_cache
from yarn_gpu.protocol.credentials import MASTER_FILE, WORKER_FILE, write_credentials
from yarn_gpu.protocol.node_names import WEB_SCHEME_VARIABLE
from yarn_gpu.spec import job_sources
from yarn_gpu.storage.hdfs.tokens import FILE_SYSTEMS_VARIABLE
from yarn_gpu.storage.modes import PATH_USERS_VARIABLE
from yarn_gpu.storage.store import Store
from yarn_gpu.v1.gang_pb2 import Task
from yarn_gpu_scheduler.backends.backend import Ending, Launch
from yarn_gpu_scheduler.backends.yarn import job_root, localized
from yarn_gpu_scheduler.backends.yarn.cluster import YarnCluster
from yarn_gpu_scheduler.backends.yarn.driver import Driver
from yarn_gpu_scheduler.backends.yarn.driver_process import new_security
from yarn_gpu_scheduler.backends.yarn.labels import Labels
from yarn_gpu_scheduler.backends.yarn.staging import StagingCleaner
from yarn_gpu_scheduler.backends.yarn.start_script import explain_exit, start_script
from yarn_gpu_scheduler.config.accounts import is_name
from yarn_gpu_scheduler.config.file import Config
from yarn_gpu_scheduler.core.model.events import NodeReport
from yarn_gpu_scheduler.core.model.resources import Resources
from yarn_gpu_scheduler.core.model.settings import Settings
from yarn_gpu_scheduler.files.impersonation import Impersonation
from yarn_gpu_scheduler.files.stores import Stores
from yarn_gpu_scheduler.hadoop import login
from yarn_gpu_scheduler.hadoop.delegation_tokens import check_token_privacy, usable_lifetime_s
from yarn_gpu_scheduler.hadoop.java import MASTER_JAR, MASTER_VARIABLES
from yarn_gpu_scheduler.hadoop.resource_manager import ResourceManager
from yarn_gpu_scheduler.state.dashboard_address import job_page

_ALLOCATION_TAG = "yarn-gpu-allocation-"
_MAX_DISK_KEY = "yarn.nodemanager.disk-health-checker.max-disk-utilization-per-disk-percentage"
_GIVEN_UP = re.compile(r"exitCode: +-10[0-2]\b|timed out")
# YARN's default. The node fills in the variables.
_CLASSPATH = (
    "$HADOOP_CONF_DIR",
    *(
        f"$HADOOP_{part.upper()}_HOME/share/hadoop/{part}/{jars}"
        for part in ("common", "hdfs", "yarn")
        for jars in ("*", "lib/*")
    ),
)


class YarnBackend:
    """Runs masters and their workers as YARN applications.

    It submits and kills through skein's driver, and reads the cluster's state from the
    ResourceManager's REST API.
    """

    def __init__(self, config: Config, settings: Settings, scheduler_id: str) -> None:
        self._config = config
        self._tag = f"yarn-gpu-scheduler-{scheduler_id}"
        conf = HadoopConf.load()
        impersonates = login.impersonates(config.yarn, conf)
        check_token_privacy(conf, config)
        login.log_in(config.yarn, conf, Path(config.state_dir) / "kerberos")
        # These users may see skein's read-only page, besides the owner. Without Kerberos a browser
        # has no name, so everyone may.
        self._ui_users = [] if conf.is_secure else ["*"]
        self._resource_manager = ResourceManager(conf, user=login.hadoop_user(config.yarn))
        self._cluster = YarnCluster(config, self._resource_manager)
        # This fails at once if there is no cluster. The slow steps below would retry for minutes.
        self.nodes()
        limits = self._resource_manager.limits()
        master = Resources(0, 1, config.yarn.master_memory_mib).rounded_up(limits.minimum)
        self._classpath = ":".join(conf.get_list("yarn.application.classpath") or _CLASSPATH)
        with contextlib.ExitStack() as started:
            self._driver = Driver(Path(config.state_dir) / "driver", config.yarn)
            started.callback(self._driver.close)
            self._published = job_root.publish(config, conf)
            self.settings = replace(
                settings,
                master=master,
                minimum=limits.minimum,
                maximum=limits.maximum,
                token_lifetime_s=usable_lifetime_s(config.yarn, conf),
                early_masters=config.yarn.early_masters,
            )
            with self._driver.client():
                started.pop_all()
        self._owners = Impersonation(config, conf) if impersonates else None
        self.stores = Stores(self._owners)
        self._max_disk_percent = conf.get(_MAX_DISK_KEY, "90").strip().rstrip("fF")
        self._homes = homes(conf)
        self._staging = StagingCleaner(self._resource_manager, self._tag, self._staging_of)
        self._labels = Labels(self._staging_of)
        if not impersonates:
            self._staging.visit(self._published.account)
        self._staging.start()

    def nodes(self) -> list[NodeReport]:
        return self._cluster.nodes()

    def headroom(self) -> dict[str, Resources]:
        return self._cluster.headroom(login.hadoop_user(self._config.yarn))

    def has_spare_master(self, queue: str) -> bool:
        return self._cluster.has_room_for_masters(queue, 2, self.settings.master)

    def application_lifetime_s(self, queue: str) -> float:
        return self._cluster.application_lifetime_s(queue)

    def file_versions(self, task: Task) -> object:
        return localized.file_versions(self.stores, task)

    def launch(self, launch: Launch) -> str:
        user = launch.task.owner if self._owners else self._published.account
        with tempfile.TemporaryDirectory() as folder:
            write_credentials(Path(folder), launch.credentials)
            try:
                with self._driver.client() as client:
                    application_id = str(client.submit(self._application(launch, Path(folder))))
            except YarnGpuError as error:
                self._staging.visit(user)
                advice = _advice(str(error), launch.task.owner) if self._owners else ""
                raise YarnGpuError(f"{error}{advice}", reason=error.reason) from error
        self._labels.launched(application_id, user)
        return application_id

    def _application(self, launch: Launch, credentials_dir: Path) -> skein.ApplicationSpec:
        spec = launch.task.spec
        python, queue = self._config.yarn.python, self._config.queues.get(spec.queue)
        if queue is None:
            raise YarnGpuError(f"The queue {spec.queue} is no longer configured.")
        extras = localized.extras_for(self.stores, launch.task)
        user, file_systems, account = "", [], self._published.account
        if self._owners:
            self._owners.check_owner(user := launch.task.owner)
            sources = [file.source for file in extras.files.values()]
            sources += (url for url in spec.runtime.files.values() if not job_sources.parse(url))
            file_systems = self._owners.tokens_for(
                (launch.task.folder, spec.checkpoint.dir, *spec.file_systems, *sources)
            )
        # A container's environment is no place for secrets: YARN shows it.
        env = {FILE_SYSTEMS_VARIABLE: ",".join(file_systems)}
        # A scheduler that acts for owners never opens their paths.
        path_users = [launch.task.owner, *([] if self._owners else [getpass.getuser()])]
        env[PATH_USERS_VARIABLE] = ",".join(filter(is_name, path_users))
        env[data_cache.MAX_PERCENT_VARIABLE] = self._max_disk_percent
        env[WEB_SCHEME_VARIABLE] = self._resource_manager.web.scheme
        counts = Counter(launch.gang)
        # skein fixes a service's nodes and size at submission, so each place is a service.
        services = {
            f"node{number}": skein.Service(
                resources=_resources(self._cluster.request_for(place.size)),
                script=start_script(python, "yarn_gpu.worker", "yarn"),
                files={
                    **extras.files,
                    **self._published.archives,
                    WORKER_FILE: str(credentials_dir / WORKER_FILE),
                },
                env={
                    **env,
                    "CLASSPATH": self._classpath,
                    **extras.env,
                    PLACE_VARIABLE: place_name(place.node, *place.size),
                },
                nodes=[place.node],
                # YARN grants a labelled node only to a request that names its label.
                node_label=self._cluster.label_of(place.node),
                # skein asks for these with its first heartbeat, while our master is still starting.
                instances=counts[place],
                allow_failures=True,
            )
            for number, place in enumerate(launch.declared)
        }
        page = job_page(self._config, launch.allocation.job_id)
        master = skein.Master(
            resources=_resources(self.settings.master),
            script=start_script(python, "yarn_gpu.master", "yarn"),
            files={
                **self._published.archives,
                MASTER_JAR: self._published.master_jar,
                MASTER_FILE: str(credentials_dir / MASTER_FILE),
            },
            env={**env, **MASTER_VARIABLES, JOB_PAGE_VARIABLE: page},
            # By default every container would get the driver's own key.
            security=new_security(),
        )
        # The name cannot change, so it must stay true when the application serves other jobs.
        lead = "yarn-gpu started for" if launch.credentials.lingers else "yarn-gpu"
        return skein.ApplicationSpec(
            name=f"{lead} {launch.allocation.job_id} {spec.name}",
            queue=queue.yarn_queue,
            tags={self._tag, f"{_ALLOCATION_TAG}{launch.label}", *_as_tag(page)},
            services=services,
            master=master,
            user=user,
            file_systems=file_systems,
            acls=skein.ACLs(
                enable=True, view_users=[account], modify_users=[account], ui_users=self._ui_users
            ),
        )

    def applications(self, expected: Collection[str] = ()) -> dict[str, str]:
        # An application that has outlived its allocation stays listed until it ends or is killed.
        expected = {*expected, *self._staging.running}
        # YARN would refuse to look up an id that the local backend has left in the journal.
        expected = {name for name in expected if name.startswith("application_")}
        running = self._resource_manager.applications(self._tag, expected)
        self._staging.note_running(running)
        self._labels.note_running(running)
        return {
            application.id: self._labels.known(application.id) or tag.removeprefix(_ALLOCATION_TAG)
            for application in running
            for tag in application.tags
            if tag.startswith(_ALLOCATION_TAG)
        }

    def relabel(self, application_id: str, label: str) -> None:
        self._labels.write(application_id, label)

    def read_label(self, application_id: str) -> str:
        return self._labels.read(application_id)

    def worker_nodes(self, application_id: str) -> frozenset[str]:
        return self._resource_manager.worker_nodes(application_id)

    def kill(self, application_id: str) -> None:
        # Only its owner can remove what skein uploaded for it.
        application = self._owners and self._resource_manager.application(application_id)
        user = application.user if application else ""
        with self._driver.client() as client:
            client.kill_application(application_id, "" if user == self._published.account else user)

    def ending(self, application_id: str) -> Ending:
        application = self._resource_manager.application(application_id)
        if application is None:
            return Ending(f"YARN no longer knows {application_id}.", master_exited=False)
        said = " ".join(application.diagnostics.split())[:600]
        # A kill is recorded before any node has obeyed it, and -100 to -102 mean a lost container.
        exited = application.state in ("FINISHED", "FAILED") and not _GIVEN_UP.search(
            application.diagnostics
        )
        cause = explain_exit(application.diagnostics)
        said = f"{cause} YARN says of {application_id}: {said or application.state}"
        return Ending(said.strip(), exited)

    def explain_delay(self, application_id: str, wanted: Resources) -> str:
        return self._resource_manager.explain_pending(application_id, wanted)

    def _staging_of(self, user: str, path: str = "") -> Store:
        return self.stores.store_for(f"{self._homes}/{user}/.skein/{path}".rstrip("/"), user)

    def close(self) -> None:
        self._staging.close()
        self._cluster.close()
        self._driver.close()


def _as_tag(url: str) -> list[str]:
    """Return the URL as a tag if YARN accepts it. YARN's page shows tags even after the end."""
    return [url] if url and url.isascii() and len(url) <= 100 else []


def _advice(refusal: str, owner: str) -> str:
    if re.search("not allowed to impersonate|Unauthorized connection for super-user", refusal):
        return (
            f". Ask the operator to let the scheduler act for {owner}, in hadoop.proxyuser.*. A "
            "KMS needs that too, in hadoop.kms.proxyuser.*."
        )
    if re.search(r'Permission denied: .*access=WRITE, inode="/user"', refusal):
        return f". Ask the operator for a home folder on HDFS, /user/{owner}."
    return ""


def _resources(size: Resources) -> skein.Resources:
    return skein.Resources(memory=size.memory_mib, vcores=size.cpus, gpus=size.gpus)
