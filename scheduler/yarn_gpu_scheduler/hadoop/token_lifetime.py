"""How long an application can use HDFS with the delegation tokens that it starts with."""

import logging
import os
import subprocess
import tempfile
from pathlib import Path

from yarn_gpu.base.units import format_duration
from yarn_gpu.hadoop.conf import HadoopConf
from yarn_gpu.storage.hdfs import tokens
from yarn_gpu_scheduler.config.file import Yarn
from yarn_gpu_scheduler.hadoop import java

_log = logging.getLogger(__name__)
_KEY = "dfs.namenode.delegation.token.max-lifetime"
_FETCHER = "org.apache.hadoop.hdfs.tools.DelegationTokenFetcher"


def usable_lifetime_s(yarn: Yarn, conf: HadoopConf) -> float | None:
    if not conf.is_secure:
        return yarn.token_lifetime_s
    lifetime_s, source = yarn.token_lifetime_s, "yarn.token_lifetime"
    if lifetime_s is None:
        lifetime_s, source = _of_a_real_token(), "the NameNode"
    if lifetime_s is None:
        lifetime_s, source = conf.get_int(_KEY, 7 * 86400 * 1000) / 1000, _KEY
    _log.info("Delegation tokens last %s, says %s", format_duration(lifetime_s), source)
    return max(1, lifetime_s - tokens.UNUSABLE_S)


def _of_a_real_token() -> float | None:
    """Fetch a token to see its lifetime, which a client's configuration often does not give."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tokens")
        try:
            subprocess.run(
                [*java.java_command(), _FETCHER, str(path)],
                env={**os.environ, "CLASSPATH": java.hadoop_classpath()},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=java.TIMEOUT_S,
                check=True,
            )
            found = tokens.hdfs_tokens(path.read_bytes())
        except (OSError, subprocess.SubprocessError) as error:
            _log.warning("Could not fetch a delegation token to see its lifetime: %s", error)
            return None
    return min((round(token.ends_s - token.issued_s) for token in found), default=None)
