"""Users' delegation tokens: which HDFS clusters get them, how safely, and how long they last."""

import logging
from urllib.parse import urlsplit

from yarn_gpu.base.units import format_duration
from yarn_gpu.errors import BadInputError
from yarn_gpu.hadoop.conf import HadoopConf
from yarn_gpu.hadoop.mounts import homes, mount_table
from yarn_gpu.hadoop.namenodes import locate, name_service, split_url, web_scheme
from yarn_gpu.protocol.rpc.endpoint import is_loopback
from yarn_gpu.storage.hdfs import token_fetcher, tokens
from yarn_gpu_scheduler.config.file import Config, Yarn

_log = logging.getLogger(__name__)
_LIFETIME_KEY = "dfs.namenode.delegation.token.max-lifetime"


def hdfs_clusters(conf: HadoopConf, config: Config | None) -> list[str]:
    """Return each HDFS's URL, with no path. A ViewFS stands for the clusters that it mounts."""
    urls = [conf.get("fs.defaultFS", "")]
    if config:
        urls += [config.job_root or "", *config.yarn.file_systems]
    found = set()
    for url in urls:
        if url.startswith(("viewfs://", "hdfs://")) and not url.startswith("hdfs:///"):
            file_system = split_url(url)[0]
            each = (file_system, *mount_table(conf, file_system).values())
            found |= {split_url(at)[0] for at in each if at.startswith("hdfs://")}
    return sorted(found)


def exposes_tokens(conf: HadoopConf, config: Config | None) -> bool:
    """Whether WebHDFS would carry users' delegation tokens over the network unencrypted."""
    if not conf.is_secure or web_scheme(conf) == "https":
        return False
    urls = (
        url for each in hdfs_clusters(conf, config) for url in name_service(conf, each).web_urls
    )
    return not all(is_loopback(urlsplit(url).hostname or "") for url in urls)


def check_token_privacy(conf: HadoopConf, config: Config) -> None:
    if not config.yarn.allow_plain_http and exposes_tokens(conf, config):
        raise BadInputError(
            "HDFS serves WebHDFS only over plain HTTP, so anyone who can watch the network could "
            "take users' delegation tokens. Set dfs.http.policy to HTTPS_ONLY or HTTP_AND_HTTPS. "
            "If you trust the network, set `yarn.allow_plain_http: true` instead."
        )


def usable_lifetime_s(yarn: Yarn, conf: HadoopConf) -> float | None:
    """Return how long a job can use its delegation tokens, or None if there is no limit."""
    if not conf.is_secure:
        return yarn.token_lifetime_s
    lifetime_s, source = yarn.token_lifetime_s, "yarn.token_lifetime"
    if lifetime_s is None:
        lifetime_s, source = _measured_lifetime_s(conf), "the NameNode"
    if lifetime_s is None:
        lifetime_s, source = conf.get_int(_LIFETIME_KEY, 7 * 86400 * 1000) / 1000, _LIFETIME_KEY
    _log.info("Delegation tokens last %s, says %s", format_duration(lifetime_s), source)
    return max(1, lifetime_s - tokens.UNUSABLE_S)


def _measured_lifetime_s(conf: HadoopConf) -> float | None:
    """Fetch a token to see its lifetime, which a client's configuration often does not give."""
    try:
        token = token_fetcher.fetch(conf, locate(conf, *split_url(homes(conf)))[0])
    except OSError as error:
        _log.warning("Could not fetch a delegation token to see its lifetime: %s", error)
        return None
    return round(token.ends_s - token.issued_s)
