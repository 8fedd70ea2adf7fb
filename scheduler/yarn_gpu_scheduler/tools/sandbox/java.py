"""Finding a Java that can run Hadoop."""

import re
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from yarn_gpu.errors import YarnGpuError

OLDEST = 17
# Java 23 disables Subject.getSubject, on which Hadoop's logins rest.
NEWEST = 22

_NEXT_STEP = (
    "Install Java 17 (on Debian or Ubuntu, `apt install openjdk-17-jre-headless`) and point "
    "JAVA_HOME at it, or use `yarn-gpu sandbox up --no-hadoop`."
)


def find_java_home(env: Mapping[str, str]) -> Path:
    if home := env.get("JAVA_HOME"):
        java = shutil.which(Path(home, "bin", "java"))
        if java is None:
            raise _unusable(f"JAVA_HOME is {home}, which has no bin/java")
    elif (java := shutil.which("java", path=env.get("PATH"))) is None:
        raise _unusable("there is no `java` on PATH and JAVA_HOME is not set")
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
        raise _unusable(f"{java} did not run ({error})") from error
    # Java 8 calls itself 1.8.
    version = re.search(r"java\.specification\.version = (?:1\.)?(\d+)", output)
    found_home = re.search(r"java\.home = (.+)", output)
    if not (version and found_home):
        raise _unusable(f"{java} did not give its version ({output.strip()[-200:] or 'no output'})")
    if not OLDEST <= int(version[1]) <= NEWEST:
        raise _unusable(f"{java} is Java {version[1]}")
    return Path(found_home[1])


def _unusable(cause: str) -> YarnGpuError:
    return YarnGpuError(
        f"The sandbox's Hadoop needs Java {OLDEST} to {NEWEST}, but {cause}. {_NEXT_STEP}",
        reason="JAVA_UNUSABLE",
    )
