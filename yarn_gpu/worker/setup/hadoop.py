"""What a rank needs to read HDFS itself, beyond the CLASSPATH and tokens of its container."""

import functools
import os
from pathlib import Path

from yarn_gpu.base.files import write_private
from yarn_gpu.storage.hdfs import tokens

_HOMES = ("HADOOP_HOME", "HADOOP_HDFS_HOME", "HADOOP_COMMON_HOME")


def hadoop_env(env: dict[str, str]) -> dict[str, str]:
    """Variables to lay under the job's own, given the container's. It may block."""
    if "CONTAINER_ID" not in env:
        return {}
    found: dict[str, str] = {}
    homes = [Path(env[name]) for name in _HOMES if env.get(name)]
    if homes:
        # PyArrow goes by the first and TensorFlow by the second. Sites set either.
        found |= {name: env.get(name) or str(homes[0]) for name in _HOMES[:2]}
    native = _holding("libhdfs.so*", [home / "lib/native" for home in homes])
    if native:
        found["ARROW_LIBHDFS_DIR"] = env.get("ARROW_LIBHDFS_DIR") or native[0]
    java = [Path(env["JAVA_HOME"])] if env.get("JAVA_HOME") else []
    servers = [home / place for home in java for place in ("lib/server", "jre/lib/amd64/server")]
    if libraries := [*_holding("libjvm.so", servers), *native]:
        before = filter(None, env.get("LD_LIBRARY_PATH", "").split(os.pathsep))
        found["LD_LIBRARY_PATH"] = os.pathsep.join(dict.fromkeys([*before, *libraries]))
    if given := env.get(tokens.FILE_VARIABLE):
        file_systems = os.environ.get(tokens.FILE_SYSTEMS_VARIABLE, "")
        found[tokens.FILE_VARIABLE] = _token_file(given, file_systems)
    return found


def _holding(pattern: str, folders: list[Path]) -> list[str]:
    return [str(folder) for folder in folders if any(folder.glob(pattern))]


@functools.cache
def _token_file(given: str, file_systems: str) -> str:
    if not file_systems:
        return given
    content = Path(given).read_bytes()
    named = tokens.with_host_names(content, file_systems.split(","))
    if named == content:
        return given
    write_private(path := Path("hadoop-tokens").absolute(), named)
    return str(path)
