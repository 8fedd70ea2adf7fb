"""Checks of the folders that the scheduler writes to. They leave nothing behind."""

import os
import uuid
from collections.abc import Iterator
from pathlib import Path

from yarn_gpu.base.threads import start_thread
from yarn_gpu.hadoop.conf import HadoopConf
from yarn_gpu.hadoop.namenodes import name_service, split_url, web_scheme
from yarn_gpu.hadoop.site import Site as Settings
from yarn_gpu.storage.hdfs.store import HdfsStore
from yarn_gpu.storage.store import OutageError, open_store
from yarn_gpu_scheduler.backends.yarn.job_root import SHARED_MODE, is_shared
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


def hdfs_home(site: Site) -> Iterator[Finding]:
    """Check the home folder, in which skein keeps the files of each of that user's applications."""
    if login.impersonates(site.config.yarn, site.files):
        raise CannotCheckError("Each user needs a home on HDFS. --test-gang tries the caller's.")
    default = site.files.default_file_system
    if not default.startswith(("hdfs://", "viewfs://")):
        raise CannotCheckError("The default file system is not HDFS.")
    yield _writable(site, f"{default}/user/{login.hadoop_user(site.config.yarn)}", shared=False)


def _writable(site: Site, url: str, *, shared: bool) -> Finding:
    account = login.hadoop_user(site.config.yarn)
    try:
        # The write runs in a thread, since Hadoop's clients retry for many minutes.
        exists, mode = start_thread(_write_near, url).result(_TIMEOUT_S)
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


def _write_near(root: str) -> tuple[bool, int]:
    """Write in the nearest folder that exists. Return whether that is `root`, and its mode."""
    if "://" in root:
        file_system, path = split_url(root)
        found = ((at, HdfsStore(f"{file_system}{at}").status("")) for at in (path, *path.parents))
        if not (existing := next(((at, status.mode) for at, status in found if status), None)):
            raise FileNotFoundError("no part of its path exists, or is mounted")
        at, mode = existing
        url, is_root = f"{file_system}{at}", at == path
    else:
        nearest = _nearest_path(Path(root))
        url, is_root, mode = str(nearest), nearest == Path(root), nearest.stat().st_mode
    store = open_store(url)
    store.create(probe := f".probe-{uuid.uuid4().hex}", b"\n")
    store.remove(probe)
    return is_root, mode
