"""Running Hadoop's Java classes from the scheduler."""

import os
import subprocess
from pathlib import Path

# These JVMs do little work, so a quick start is worth more than a fast steady state.
QUICK_JVM = ("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData")
# The jar's name in the container of skein's master. See `job_root.publish_master_jar`.
MASTER_JAR = "master.jar"
MASTER_VARIABLES = {
    "JAVA_TOOL_OPTIONS": " ".join((*QUICK_JVM, f"-Xbootclasspath/a:{MASTER_JAR}")),
    # From Java 17 on, the master's web page fails without this once it has a link to show. Java 8
    # would refuse the option, but does not read this variable.
    "JDK_JAVA_OPTIONS": "--add-opens=java.base/java.util=ALL-UNNAMED",
}
TIMEOUT_S = 90


def java_command() -> list[str]:
    home = os.environ.get("JAVA_HOME")
    command = [f"{home}/bin/java" if home else "java", *QUICK_JVM, "-Xmx512m"]
    if (hadoop := os.environ.get("HADOOP_HOME")) and Path(hadoop, "lib/native").is_dir():
        command.append(f"-Djava.library.path={hadoop}/lib/native")
    # Java does not read this variable, and takes only one file.
    if config := os.environ.get("KRB5_CONFIG"):
        command.append(f"-Djava.security.krb5.conf={config.split(os.pathsep)[0]}")
    return command


def hadoop_classpath() -> str:
    """Ask the `yarn` command for the classpath. This can raise OSError or SubprocessError."""
    command = ["yarn", "classpath", "--glob"]
    found = subprocess.check_output(command, stdin=subprocess.DEVNULL, text=True, timeout=TIMEOUT_S)
    return found.strip()
