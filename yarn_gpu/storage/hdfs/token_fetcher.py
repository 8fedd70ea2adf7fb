"""Getting a delegation token through Hadoop's RPC, with the Kerberos login of this process."""

import os
import subprocess
import tempfile
from pathlib import Path

from yarn_gpu.errors import BadInputError
from yarn_gpu.hadoop.commands import TIMEOUT_S, cause_of_failure, run_class
from yarn_gpu.hadoop.conf import HadoopConf
from yarn_gpu.hadoop.namenodes import canonical
from yarn_gpu.storage.hdfs.errors import outage
from yarn_gpu.storage.hdfs.tokens import Token, hdfs_tokens

_FETCHER = "org.apache.hadoop.hdfs.tools.DelegationTokenFetcher"


def fetch(conf: HadoopConf, file_system: str, user: str | None = None) -> Token:
    """A token for this process, or for `user`. It starts a JVM, and raises OutageError."""
    env = {**os.environ, **({"HADOOP_PROXY_USER": user} if user else {})}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tokens")
        arguments = (_FETCHER, "-fs", canonical(conf, file_system), str(path))
        try:
            done = run_class(conf.folder, env, *arguments)
        except (BadInputError, subprocess.TimeoutExpired) as error:
            cause = str(error) if isinstance(error, BadInputError) else f"{TIMEOUT_S} s passed"
        else:
            if path.exists() and (found := hdfs_tokens(path.read_bytes())):
                return found[0]
            cause = cause_of_failure(done)
    raise outage(file_system, f"Hadoop's client got no delegation token: {cause}")
