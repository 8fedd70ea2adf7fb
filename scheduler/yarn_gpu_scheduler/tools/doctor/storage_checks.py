"""Checks of the folders that the scheduler writes to. They leave nothing behind."""

import os
import stat
import uuid
from collections.abc import Iterator
from pathlib import Path

from yarn_gpu.base.threads import start_thread
from yarn_gpu.errors import YarnGpuError
from yarn_gpu.hadoop.conf import HadoopConf
from yarn_gpu.hadoop.mounts import homes
from yarn_gpu.hadoop.namenodes import name_service, split_url, web_scheme
from yarn_gpu.hadoop.site import Site as Settings
from yarn_gpu.storage.hdfs.store import HdfsStore, Status
from yarn_gpu.storage.modes import PRIVATE_FOLDER
from yarn_gpu.storage.store import OutageError, open_store
from yarn_gpu_scheduler.backends.yarn.job_root import SHARED_MODE, agent_folder, is_shared
from yarn_gpu_scheduler.files.impersonation import Impersonation
from yarn_gpu_scheduler.hadoop import login
from yarn_gpu_scheduler.hadoop.delegation_tokens import exposes_tokens, hdfs_clusters
from yarn_gpu_scheduler.tools.doctor.findings import Finding, Fix, failed, ok, warning
from yarn_gpu_scheduler.tools.doctor.site import CannotCheckError, Site

_TIMEOUT_S = 30
_POLICY = "dfs.http.policy"


def state_dir(site: Site) -> Iterator[Finding]:
    folder = Path(site.config.state_dir)
    if (nearest := _nearest_path(folder)).is_dir() and os.access(nearest, os.W_OK | os.X_OK):
        yield ok(f"{folder} can be written.")
    else:
        yield failed(
            f"This account cannot write to {nearest}. Create {folder} for the scheduler's "
            "account, and run doctor as that account."
        )


def webhdfs(site: Site) -> Iterator[Finding]:
    """Check that each NameNode's web server is known and answers. All files go through WebHDFS."""
    conf, config = site.files, site.known_config
    if not (file_systems := hdfs_clusters(conf, config)):
        raise CannotCheckError("The default file system is not HDFS.")
    for file_system in file_systems:
        yield _answers(conf, file_system)
    if conf.is_secure and web_scheme(conf) == "http":
        is_allowed = config and config.yarn.allow_plain_http
        report = failed if exposes_tokens(conf, config) and not is_allowed else warning
        yield report(
            "WebHDFS carries users' delegation tokens and files over plain HTTP, where anyone who "
            "can watch the network reads them. Beyond one machine, the scheduler starts only with "
            "HTTPS or with yarn.allow_plain_http.",
            Fix("hdfs-site.xml", "the NameNodes, DataNodes and clients", _POLICY, "HTTPS_ONLY"),
        )


def _answers(conf: HadoopConf, file_system: str) -> Finding:
    try:
        urls = name_service(conf, file_system).web_urls
        root = HdfsStore(f"{file_system}/", settings=Settings(conf)).status("")
    except OutageError as error:
        return failed(
            f"{error}. Check that it is up, and that {_POLICY} and the NameNodes' web addresses "
            f"in {conf.folder} are the cluster's."
        )
    except OSError as error:
        return failed(f"{error}.")
    if not root:
        return failed(f"{', '.join(urls)} shows no root folder, so it does not serve WebHDFS.")
    return ok(f"{file_system} answers through WebHDFS at {', '.join(urls)}.")


def stale_datanodes(site: Site) -> Iterator[Finding]:
    conf, key = site.name_node_conf, "dfs.namenode.avoid.write.stale.datanode"
    if conf.get("dfs.replication") == "1":
        yield ok("HDFS keeps one replica, so saves depend on every DataNode anyway.")
    elif conf.get_bool(key, False):
        yield ok("The NameNode soon stops offering a silent DataNode for writes.")
    else:
        yield warning(
            "The NameNode offers a dead DataNode for ten minutes, which slows saves meanwhile.",
            Fix("hdfs-site.xml", "the NameNodes", key, "true"),
        )


def job_root(site: Site) -> Iterator[Finding]:
    root = site.config.job_root or ""
    shared = login.impersonates(site.config.yarn, site.files)
    if shared and "://" not in root:
        fix = site.own_fix("job_root", "hdfs:///yarn-gpu")
        yield failed("Jobs run as their owners, for whom the scheduler acts only on HDFS.", fix)
    else:
        yield _writable(site, root, shared=shared)


def encryption_zone(site: Site) -> Iterator[Finding]:
    """Check what a job_root in a zone needs where jobs run as their owners."""
    config, conf = site.config, site.files
    root = config.job_root or ""
    if "://" not in root or not login.impersonates(config.yarn, conf):
        yield ok("Only the scheduler's account writes to job_root, so no user needs a key.")
        return
    try:
        url, status = _nearest_on_hdfs(root)
        if not status.is_encrypted:
            yield ok(f"{root} is in no encryption zone.")
            return
        yield from _open_to_users(
            agent_folder(conf, root, login.hadoop_user(config.yarn), in_zone=True)
        )
        yield _usable_by_an_operator(site, url)
    except OSError as error:
        raise CannotCheckError(f"{str(error).rstrip('.')}.") from None


def _open_to_users(folder: str) -> Iterator[Finding]:
    url, status = _nearest_on_hdfs(folder)
    lead = f"With job_root in a zone, every job reads yarn-gpu's own code from {folder}"
    if status.is_encrypted:
        yield warning(f"{lead}, which is in a zone too. The DataNodes' account needs its key.")
    file_system, path = split_url(url)
    for at in (path, *path.parents):
        found = HdfsStore(f"{file_system}{at}").status("")
        if found and not found.mode & stat.S_IXOTH:
            yield warning(f"{lead}. Run `hdfs dfs -chmod o+x {at}`, unless an ACL lets users in.")


def _usable_by_an_operator(site: Site, zone: str) -> Finding:
    """Write and read a file as a job would. Operators are the only users who are known here."""
    owners = Impersonation(site.config, site.files)
    for name in site.config.access.operators:
        try:
            store = owners.store_for(f"{zone}/.probe-{uuid.uuid4().hex}", name)
            store.make_folder(PRIVATE_FOLDER)
        except (YarnGpuError, PermissionError):
            continue
        try:
            store.create("probe", b"\n")
            store.read("probe")
        except OSError as error:
            return failed(
                f"{name} cannot use the encryption zone of {zone}: {str(error).rstrip('.')}. Each "
                "user needs DECRYPT_EEK on its key, and the KMS must let the DataNodes act for "
                "users, in hadoop.kms.proxyuser.*."
            )
        finally:
            store.remove("")
        return ok(f"{name} can write and read in the encryption zone of {zone}.")
    raise CannotCheckError(f"{zone} is in a zone. --test-gang tries it as the caller.")


def hdfs_home(site: Site) -> Iterator[Finding]:
    """Check the home folder, in which skein keeps the files of each of that user's applications."""
    if login.impersonates(site.config.yarn, site.files):
        raise CannotCheckError("Each user needs a home on HDFS. --test-gang tries the caller's.")
    default = site.files.default_file_system
    if not default.startswith(("hdfs://", "viewfs://")):
        raise CannotCheckError("The default file system is not HDFS.")
    home = f"{homes(site.files)}/{login.hadoop_user(site.config.yarn)}"
    yield _writable(site, home, shared=False)


def _writable(site: Site, url: str, *, shared: bool) -> Finding:
    account = login.hadoop_user(site.config.yarn)
    try:
        # The write runs in a thread, since Hadoop's clients retry for many minutes.
        exists, mode = start_thread(lambda: _write_near(url, shared=shared)).result(_TIMEOUT_S)
    except (TimeoutError, OutageError) as error:
        return failed(f"{url} takes no writes: {str(error) or 'no answer'}. Check that it is up.")
    except OSError as error:
        advice = f"Create it for {account}"
        if "://" in url:
            advice += f" with `hdfs dfs -mkdir -p {url}` and `hdfs dfs -chown {account} {url}`"
        return failed(f"{url} cannot be written: {str(error).rstrip('.')}. {advice}.")
    if shared and exists and not is_shared(mode):
        return failed(
            f"Each user must be able to create folders in {url}, and not to remove others'. "
            f"Run `hdfs dfs -chmod {SHARED_MODE:o} {url}`."
        )
    return ok(f"{url} can be {'written' if exists else 'created'} from this host.")


def _nearest_path(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if os.path.exists(path))


def _nearest_on_hdfs(url: str) -> tuple[str, Status]:
    """The URL of the nearest folder that exists, and its status."""
    file_system, path = split_url(url)
    for at in (path, *path.parents):
        if status := HdfsStore(f"{file_system}{at}").status(""):
            return f"{file_system}{at}", status
    raise FileNotFoundError("no part of its path exists, or is mounted")


def _write_near(root: str, *, shared: bool) -> tuple[bool, int]:
    """Write in the nearest folder that exists. Return whether that is `root`, and its mode."""
    probe = f".probe-{uuid.uuid4().hex}"
    if "://" in root:
        url, status = _nearest_on_hdfs(root)
        is_root, mode = split_url(url) == split_url(root), status.mode
        if shared and status.is_encrypted:
            # The scheduler makes only folders there. `encryption_zone` tries a user's file.
            open_store(f"{url}/{probe}").make_folder(PRIVATE_FOLDER)
            open_store(url).remove(probe)
            return is_root, mode
    else:
        nearest = _nearest_path(Path(root))
        url, is_root, mode = str(nearest), nearest == Path(root), nearest.stat().st_mode
    store = open_store(url)
    store.create(probe, b"\n")
    store.remove(probe)
    return is_root, mode
