"""The scheduler's own folders on HDFS: job_root, and the files that every container gets."""

import stat
import uuid
import zipfile
from typing import BinaryIO, NamedTuple

from yarn_gpu.containers.skein_library import skein
from yarn_gpu.errors import BadInputError, YarnGpuError
from yarn_gpu.hadoop import site
from yarn_gpu.hadoop.conf import HadoopConf
from yarn_gpu.hadoop.mounts import homes
from yarn_gpu.hadoop.namenodes import canonical
from yarn_gpu.storage.hdfs.store import HdfsStore
from yarn_gpu.storage.modes import PRIVATE_FOLDER
from yarn_gpu.storage.store import Store
from yarn_gpu_scheduler.backends.yarn import agent_archive, python_archive
from yarn_gpu_scheduler.backends.yarn.driver import site_xml
from yarn_gpu_scheduler.backends.yarn.publishing import store_once
from yarn_gpu_scheduler.config.file import Config
from yarn_gpu_scheduler.hadoop import login

# Anyone may create a folder, and nobody may list it or remove another's.
SHARED_MODE = 0o1733


class Published(NamedTuple):
    """The files that the scheduler has stored on HDFS for its containers."""

    # By their names in a container.
    archives: dict[str, skein.File]
    master_jar: skein.File
    # The scheduler's user name in Hadoop.
    account: str


def publish(config: Config, conf: HadoopConf) -> Published:
    """Store the containers' files on the default file system, where skein need not copy them."""
    default = conf.default_file_system
    if not default.startswith(("hdfs://", "viewfs://")):
        raise YarnGpuError(
            "skein needs hdfs://NAME or viewfs://NAME as fs.defaultFS, but it is "
            f"{conf.get('fs.defaultFS')!r}."
        )
    account, shared = login.hadoop_user(config.yarn), login.impersonates(config.yarn, conf)
    url = config.job_root or ""
    try:
        in_zone = False
        if shared:
            account, in_zone = _share(url)
        url = agent_folder(conf, url, account, in_zone=in_zone)
        # Whoever owned this folder could put their code into every user's containers.
        store = HdfsStore(url, account if shared else None, file_mode=0o644)
        store.make_folder(0o755)
        archives = {
            agent_archive.FOLDER: agent_archive.publish(store, site.for_containers(conf)),
            python_archive.FOLDER: python_archive.publish(store, python_archive.own_python()),
        }
        jar = publish_master_jar(store, config.yarn.master_heartbeat_s)
    except OSError as error:
        raise YarnGpuError(f"Cannot write to {url}: {error}. Check job_root.") from error
    return Published(
        {
            folder: skein.File(f"{url}/{name}", type="archive", visibility="private")
            for folder, name in archives.items()
        },
        skein.File(f"{url}/{jar}", type="file", visibility="private"),
        account,
    )


def is_shared(mode: int) -> bool:
    return mode & (stat.S_ISVTX | 0o030) == stat.S_ISVTX | 0o030


def _share(job_root: str) -> tuple[str, bool]:
    """Make sure that owners can create their folders.

    Returns the scheduler's name on HDFS, and whether job_root is in an encryption zone.
    """
    if "://" not in job_root:
        raise BadInputError(
            "job_root must be an hdfs:// URL when jobs run as their owners: on a path, the "
            "scheduler can act only as itself."
        )
    store = HdfsStore(job_root)
    store.make_folder(SHARED_MODE)
    found = store.status("")
    if not found or not is_shared(found.mode):
        raise BadInputError(
            f"Each user must be able to create folders in job_root, and not to remove others'. "
            f"Run `hdfs dfs -chmod {SHARED_MODE:o} {job_root}`."
        )
    # The site's auth_to_local rules may give a principal any name.
    probe = HdfsStore(f"{job_root.rstrip('/')}/.probe-{uuid.uuid4().hex}")
    probe.make_folder(PRIVATE_FOLDER)
    ours = probe.status("")
    probe.remove("")
    return (ours or found).owner, found.is_encrypted


def agent_folder(conf: HadoopConf, job_root: str, account: str, *, in_zone: bool) -> str:
    """Where the containers' files go: into job_root if they can, or else the scheduler's home.

    A DataNode encrypts the scheduler's own files in its own name, which most sites' KMS refuses.
    """
    default, job_root = conf.default_file_system, canonical(conf, job_root)
    scheme = default.partition("://")[0]
    if job_root.startswith(f"{scheme}:///"):
        job_root = default + job_root.removeprefix(f"{scheme}://")
    if in_zone or not job_root.startswith(f"{default}/"):
        job_root = f"{homes(conf)}/{account}/.yarn-gpu"
    return f"{job_root.rstrip('/')}/runtimes"


def publish_master_jar(store: Store, heartbeat_s: float) -> str:
    """Store the jar that sets how often skein's master calls YARN, and return its name.

    That master learns of grants and exits at its next heartbeat, by default in 5 s. It sends two
    heartbeats per expiry interval, and only a jar can override that for one application.
    """
    expiry_ms = max(2, round(2000 * heartbeat_s))
    name = f"heartbeat-{expiry_ms}.jar"

    def write(out: BinaryIO) -> None:
        with zipfile.ZipFile(out, "w") as jar:
            settings = {"yarn.am.liveness-monitor.expiry-interval-ms": str(expiry_ms)}
            jar.writestr("hadoop-site.xml", site_xml(settings))

    store_once(store, name, write)
    return name
