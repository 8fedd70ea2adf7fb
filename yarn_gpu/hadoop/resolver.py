"""Has Hadoop's own `Configuration` class read a site's files, and say what they mean.

None of Hadoop's commands prints every setting with its variables filled in, and a site may have no
Java compiler. But every Hadoop ships Jetty, whose XML files can call any Java method.
"""

import json
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from xml.sax.saxutils import escape

from yarn_gpu.errors import BadInputError

TIMEOUT_S = 90
_RUNNER = "org.eclipse.jetty.xml.XmlConfiguration"
_PRINTED = re.compile(r'^\{"properties":.*\]\}$', re.MULTILINE)
# An exception's text, with the lines that follow it up to its stack frames.
_CAUSE = re.compile(r"^(?:Caused by:|Exception in thread \S+) \S+: (.+(?:\n[^\t\n].*)*)", re.M)
_SSL_PREFIX = "ssl.client.truststore."
# Each of the two classes adds its files and its deprecated keys to every `Configuration`.
_SCRIPT = """\
<!DOCTYPE Configure PUBLIC "-//Jetty//Configure//EN" "configure_9_3.dtd">
<Configure id="conf" class="org.apache.hadoop.hdfs.HdfsConfiguration">
  <New class="org.apache.hadoop.yarn.conf.YarnConfiguration"/>
  {added_files}
  <New id="writer" class="java.io.OutputStreamWriter">
    <Arg><Get class="java.lang.System" name="out"/></Arg><Arg>UTF-8</Arg>
  </New>
  {print_conf}
  <Call id="ssl" class="org.apache.hadoop.security.ssl.SSLFactory" name="readSSLConfiguration">
    <Arg><Ref refid="conf"/></Arg>
    <Arg><Get class="org.apache.hadoop.security.ssl.SSLFactory$Mode" name="CLIENT"/></Arg>
  </Call>
  {print_ssl}
</Configure>
"""
# Hadoop would hide every key that looks like a secret's, such as that of a mount point /secret.
_PRINT = """\
  <Ref refid="{0}">
    <Call name="set"><Arg>hadoop.security.sensitive-config-keys</Arg><Arg>^$</Arg></Call>
  </Ref>
  <Get class="java.lang.System" name="out"><Call name="println"/></Get>
  <Call class="org.apache.hadoop.conf.Configuration" name="dumpConfiguration">
    <Arg><Ref refid="{0}"/></Arg><Arg><Ref refid="writer"/></Arg>
  </Call>
  <Get class="java.lang.System" name="out"><Call name="println"/></Get>
"""


def settings(folder: Path, also: Sequence[str], env: Mapping[str, str]) -> dict[str, str]:
    """What a client of HDFS and YARN would run with, including defaults and passwords.

    `also` names further files in `folder`. It starts a JVM, and raises BadInputError.
    """
    done = _run(folder, also, env)
    printed = [values_in(json.loads(line)) for line in _PRINTED.findall(done.stdout)]
    values, *ssl = printed or [{}]
    # Sites often close ssl-client.xml to other accounts. Only HTTPS needs it.
    policies = (values.get(f"{service}.http.policy", "") for service in ("dfs", "yarn"))
    if not values or (not ssl and any("HTTPS" in policy.upper() for policy in policies)):
        raise BadInputError(
            f"Hadoop cannot read its configuration in {folder}: {_cause(done)}. Fix that, and "
            "check with `hdfs getconf -confKey fs.defaultFS` and `yarn node -list`."
        )
    trust = {key: each[key] for each in ssl for key in each if key.startswith(_SSL_PREFIX)}
    return values | trust


def values_in(dump: Mapping[str, Sequence[Mapping[str, str]]]) -> dict[str, str]:
    """The settings in Hadoop's JSON form, which is also that of a daemon's page /conf."""
    values = ((entry["key"], (entry["value"] or "").strip()) for entry in dump["properties"])
    return {key: value for key, value in values if value}


def _run(
    folder: Path, also: Sequence[str], env: Mapping[str, str]
) -> subprocess.CompletedProcess[str]:
    """Run the script through `yarn`, which applies the site's Java, jars and system properties."""
    home = [os.path.join(env["HADOOP_HOME"], "bin")] if env.get("HADOOP_HOME") else []
    yarn = shutil.which("yarn", path=os.pathsep.join([*os.get_exec_path(env), *home]))
    if yarn is None:
        raise BadInputError(
            f"Hadoop's `yarn` command is needed to read the configuration in {folder}, but it is "
            "neither on PATH nor in HADOOP_HOME. Put Hadoop's bin folder on PATH."
        )
    added = (f'<Call name="addResource"><Arg>{escape(name)}</Arg></Call>' for name in also)
    text = _SCRIPT.format(
        added_files="".join(added), print_conf=_PRINT.format("conf"), print_ssl=_PRINT.format("ssl")
    )
    # `yarn` would prefer this older variable.
    env = {name: value for name, value in env.items() if name != "YARN_CONF_DIR"}
    try:
        with tempfile.NamedTemporaryFile("w", suffix=".xml") as script:
            print(text, file=script, flush=True)
            return subprocess.run(
                [yarn, _RUNNER, script.name],
                env={**env, "HADOOP_CONF_DIR": str(folder)},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=TIMEOUT_S,
            )
    except subprocess.TimeoutExpired:
        raise BadInputError(
            f"Hadoop did not read its configuration in {folder} within {TIMEOUT_S} s. Check that "
            "the server of each file that is included by URL answers."
        ) from None
    except OSError as error:
        raise BadInputError(f"{yarn} could not be run to read {folder}: {error}.") from None


def _cause(done: subprocess.CompletedProcess[str]) -> str:
    """What went wrong. It never quotes the standard output, which may hold passwords."""
    if "StackOverflowError" in done.stderr:
        return "a file includes itself"
    if causes := _CAUSE.findall(done.stderr):
        return " ".join(causes[-1].split())[:500].rstrip(".")
    last = " ".join(done.stderr.strip().splitlines()[-3:])[-400:]
    return f"{done.args[0]} exited with {done.returncode}, saying {last!r}"
