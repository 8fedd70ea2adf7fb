"""A HADOOP_HOME made from a Java and bare jars: its configuration, and `yarn` and `hdfs`."""

import re
import shlex
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from xml.etree import ElementTree

from yarn_gpu.errors import YarnGpuError
from yarn_gpu_scheduler.hadoop.java import QUICK_JVM
from yarn_gpu_scheduler.tools.sandbox.folders import Layout
from yarn_gpu_scheduler.tools.sandbox.jars import install_jars
from yarn_gpu_scheduler.tools.sandbox.secure import java_options
from yarn_gpu_scheduler.tools.sandbox.settings import Settings

# Each command's subcommands, with the class under org.apache.hadoop and its first arguments.
_COMMANDS = {
    "yarn": {
        "application": "yarn.client.cli.ApplicationCLI application",
        "applicationattempt": "yarn.client.cli.ApplicationCLI applicationattempt",
        "container": "yarn.client.cli.ApplicationCLI container",
        "node": "yarn.client.cli.NodeCLI",
        "queue": "yarn.client.cli.QueueCLI",
        "rmadmin": "yarn.client.cli.RMAdminCLI",
    },
    "hdfs": {
        "crypto": "hdfs.tools.CryptoAdmin",
        "dfs": "fs.FsShell",
        "dfsadmin": "hdfs.tools.DFSAdmin",
        "haadmin": "hdfs.tools.DFSHAAdmin",
    },
}

_LOG4J = """\
log4j.rootLogger=${sandbox.log.level},stderr
sandbox.log.level=INFO
log4j.appender.stderr=org.apache.log4j.ConsoleAppender
log4j.appender.stderr.Target=System.err
log4j.appender.stderr.layout=org.apache.log4j.PatternLayout
log4j.appender.stderr.layout.ConversionPattern=%d{ISO8601} %p %c{1}: %m%n
log4j.logger.org.apache.hadoop.util.NativeCodeLoader=ERROR
# At INFO these log the URL of each WebHDFS request, which holds the caller's token.
log4j.logger.http.requests=WARN
log4j.logger.datanode.webhdfs=WARN
"""
# Java 23 disables Subject.getSubject, on which Hadoop's logins rest.
_NEWEST_JAVA = 22


def write_home(layout: Layout, java_home: Path, jars: Path, files: Mapping[str, Settings]) -> None:
    install_jars(jars, layout.hadoop / "lib")
    for folder in (layout.conf, layout.hadoop / "bin", layout.data / "tmp"):
        folder.mkdir(parents=True, exist_ok=True)
    # The jars lack HDFS's web pages, but its daemons insist on the folders.
    for name in ("hdfs", "datanode", "static"):
        (layout.hadoop / "share" / "webapps" / name).mkdir(parents=True, exist_ok=True)
    for name, settings in files.items():
        (layout.conf / name).write_bytes(_xml(settings))
    (layout.conf / "log4j.properties").write_text(_LOG4J)
    for name, subcommands in _COMMANDS.items():
        script = layout.hadoop / "bin" / name
        script.write_text(_script(name, subcommands, layout, java_home))
        script.chmod(0o700)


def java_command(layout: Layout, java_home: Path) -> list[str]:
    """A JVM that favours a quick start and a small size, and writes only in the sandbox."""
    return [
        str(java_home / "bin" / "java"),
        # Java 8 neither knows nor needs the next option.
        "-XX:+IgnoreUnrecognizedVMOptions",
        "--add-opens=java.base/java.lang=ALL-UNNAMED",
        "-Xmx512m",
        *QUICK_JVM,
        "-Djava.net.preferIPv4Stack=true",
        f"-Djava.io.tmpdir={layout.data / 'tmp'}",
        *java_options(layout),
        "-cp",
        ":".join(layout.classpath),
    ]


def _xml(settings: Settings) -> bytes:
    root = ElementTree.Element("configuration")
    for key, value in settings.items():
        entry = ElementTree.SubElement(root, "property")
        ElementTree.SubElement(entry, "name").text = key
        ElementTree.SubElement(entry, "value").text = str(value)
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode").encode() + b"\n"


def _script(name: str, subcommands: Mapping[str, str], layout: Layout, java_home: Path) -> str:
    java = shlex.join([*java_command(layout, java_home), "-Dsandbox.log.level=WARN"])
    classpath = shlex.quote(":".join(layout.classpath))
    usage = f"The sandbox's {name} has these commands: classpath, {', '.join(subcommands)}"
    lines = [
        "#!/bin/sh",
        'case "$1" in',
        f"  classpath) printf '%s\\n' {classpath} ;;",
        *(
            f'  {subcommand}) shift; exec {java} org.apache.hadoop.{main} "$@" ;;'
            for subcommand, main in subcommands.items()
        ),
        # Like Hadoop's own, it runs any class, with the configuration that the caller names.
        f'  *.*) exec {java} -cp "${{HADOOP_CONF_DIR:+$HADOOP_CONF_DIR:}}"{classpath} "$@" ;;',
        f"  *) echo {shlex.quote(usage)} >&2; exit 2 ;;",
        "esac",
    ]
    return "\n".join(lines) + "\n"


def find_java_home(env: Mapping[str, str], hadoop: str) -> Path:
    """Return the home of the caller's Java, if this version of Hadoop runs on it."""
    oldest = 17 if int(hadoop.split(".")[1]) >= 5 else 8
    needs = f"The sandbox's Hadoop {hadoop} needs Java {oldest} to {_NEWEST_JAVA}"
    if home := env.get("JAVA_HOME"):
        java = shutil.which(Path(home, "bin", "java"))
        if java is None:
            raise _unusable(needs, f"JAVA_HOME is {home}, which has no bin/java")
    elif (java := shutil.which("java", path=env.get("PATH"))) is None:
        raise _unusable(needs, "there is no `java` on PATH and JAVA_HOME is not set")
    try:
        output = subprocess.run(
            [java, "-XshowSettings:properties", "-version"],
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=60,
        ).stderr
    except (OSError, subprocess.TimeoutExpired) as error:
        raise _unusable(needs, f"{java} did not run ({error})") from error
    # Java 8 calls itself 1.8.
    version = re.search(r"java\.specification\.version = (?:1\.)?(\d+)", output)
    found_home = re.search(r"java\.home = (.+)", output)
    if not (version and found_home):
        raise _unusable(
            needs, f"{java} did not give its version ({output.strip()[-200:] or 'no output'})"
        )
    if not oldest <= int(version[1]) <= _NEWEST_JAVA:
        raise _unusable(needs, f"{java} is Java {version[1]}")
    return Path(found_home[1])


def _unusable(needs: str, cause: str) -> YarnGpuError:
    return YarnGpuError(
        f"{needs}, but {cause}. "
        "Install Java 17 (on Debian or Ubuntu, `apt install openjdk-17-jre-headless`) and point "
        "JAVA_HOME at it, or use `yarn-gpu sandbox up --no-hadoop`.",
        reason="JAVA_UNUSABLE",
    )
