"""The HDFS clusters that the scheduler uses, and whether it may send tokens to them."""

from urllib.parse import urlsplit

from yarn_gpu.errors import BadInputError
from yarn_gpu.hadoop.conf import HadoopConf
from yarn_gpu.hadoop.namenodes import mount_table, name_service, split_url, web_scheme
from yarn_gpu.protocol.rpc.endpoint import is_loopback
from yarn_gpu_scheduler.config.file import Config


def hdfs_clusters(conf: HadoopConf, config: Config | None) -> list[str]:
    """Return each HDFS's URL, with no path. A ViewFS stands for the clusters that it mounts."""
    urls = [conf.get("fs.defaultFS", "")]
    if config:
        urls += [config.job_root or "", *config.yarn.file_systems]
    found = set()
    for url in urls:
        if url.startswith("viewfs://"):
            mounts = mount_table(conf, split_url(url)[0]).values()
            found |= {split_url(at)[0] for at in mounts if at.startswith("hdfs://")}
        elif url.startswith("hdfs://") and not url.startswith("hdfs:///"):
            found.add(split_url(url)[0])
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
