"""Running a Java class through `yarn`, which applies the site's Java, jars and options."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from yarn_gpu.errors import BadInputError

TIMEOUT_S = 90
# An exception's text, with the lines that follow it up to its stack frames.
_CAUSE = re.compile(r"^(?:Caused by:|Exception in thread \S+) \S+: (.+(?:\n[^\t\n].*)*)", re.M)


def run_class(
    folder: Path, env: Mapping[str, str], *arguments: str
) -> subprocess.CompletedProcess[str]:
    """Run a class with the configuration in `folder`. Raises BadInputError or TimeoutExpired."""
    home = [os.path.join(env["HADOOP_HOME"], "bin")] if env.get("HADOOP_HOME") else []
    yarn = shutil.which("yarn", path=os.pathsep.join([*os.get_exec_path(env), *home]))
    if yarn is None:
        raise BadInputError(
            f"Hadoop's `yarn` command is needed to read the configuration in {folder}, but it is "
            "neither on PATH nor in HADOOP_HOME. Put Hadoop's bin folder on PATH."
        )
    env = {**env, "HADOOP_CONF_DIR": str(folder)}
    # `yarn` would prefer this older variable.
    env.pop("YARN_CONF_DIR", None)
    # Java does not read this variable, and takes only one file.
    if config := env.get("KRB5_CONFIG"):
        option = f'-Djava.security.krb5.conf="{config.split(os.pathsep)[0]}"'
        env["JAVA_TOOL_OPTIONS"] = f"{env.get('JAVA_TOOL_OPTIONS', '')} {option}"
    try:
        return subprocess.run(
            [yarn, *arguments],
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=TIMEOUT_S,
        )
    except OSError as error:
        raise BadInputError(f"Hadoop's {yarn} could not be run: {error}.") from None


def cause_of_failure(done: subprocess.CompletedProcess[str]) -> str:
    """What went wrong. It never quotes the standard output, which may hold secrets."""
    if causes := _CAUSE.findall(done.stderr):
        return " ".join(causes[-1].split())[:500].rstrip(".")
    last = " ".join(done.stderr.strip().splitlines()[-3:])[-400:]
    return f"{done.args[0]} exited with {done.returncode}, saying {last!r}"
