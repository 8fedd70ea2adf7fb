"""Has Hadoop's own `Configuration` class read a site's files, and say what they mean.

None of Hadoop's commands prints every setting with its variables filled in, and a site may have no
Java compiler. But every Hadoop ships Jetty, whose XML files can call any Java method.
"""

import json
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path

from yarn_gpu.errors import BadInputError, YarnGpuError
from yarn_gpu.hadoop.commands import TIMEOUT_S, cause_of_failure, run_class

_RUNNER = "org.eclipse.jetty.xml.XmlConfiguration"
_PRINTED = re.compile(r'^\{"properties":.*\]\}$', re.MULTILINE)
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

    `also` names further files in `folder`. It starts a JVM, and raises YarnGpuError. That is a
    BadInputError unless the fault may pass, since systemd does not restart the scheduler then.
    """
    done = _run(folder, also, env)
    printed = [values_in(json.loads(line)) for line in _PRINTED.findall(done.stdout)]
    values, *ssl = printed or [{}]
    # Sites often close ssl-client.xml to other accounts. Only HTTPS needs it.
    policies = (values.get(f"{service}.http.policy", "") for service in ("dfs", "yarn"))
    if not values or (not ssl and any("HTTPS" in policy.upper() for policy in policies)):
        is_endless = "StackOverflowError" in done.stderr
        cause = "a file includes itself" if is_endless else cause_of_failure(done)
        error = YarnGpuError if "Fetch fail on include for 'http" in cause else BadInputError
        raise error(f"Hadoop cannot read its configuration in {folder}: {cause}.")
    trust = {key: each[key] for each in ssl for key in each if key.startswith(_SSL_PREFIX)}
    return values | trust


def values_in(dump: Mapping[str, Sequence[Mapping[str, str]]]) -> dict[str, str]:
    """The settings in Hadoop's JSON form, which is also that of a daemon's page /conf."""
    values = ((entry["key"], (entry["value"] or "").strip()) for entry in dump["properties"])
    return {key: value for key, value in values if value}


def _run(
    folder: Path, also: Sequence[str], env: Mapping[str, str]
) -> subprocess.CompletedProcess[str]:
    added = (f'<Call name="addResource"><Arg>{escape(name)}</Arg></Call>' for name in also)
    text = _SCRIPT.format(
        added_files="".join(added), print_conf=_PRINT.format("conf"), print_ssl=_PRINT.format("ssl")
    )
    try:
        with tempfile.NamedTemporaryFile("w", suffix=".xml") as script:
            print(text, file=script, flush=True)
            return run_class(folder, env, _RUNNER, script.name)
    except subprocess.TimeoutExpired:
        raise YarnGpuError(
            f"Hadoop did not read its configuration in {folder} within {TIMEOUT_S} s. Check that "
            "the server of each file that is included by URL answers."
        ) from None
