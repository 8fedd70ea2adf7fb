"""Hadoop's jars, fetched by Maven once for each user and version."""

import os
import shutil
import subprocess
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from yarn_gpu.base.files import locked
from yarn_gpu.errors import YarnGpuError
from yarn_gpu_scheduler.tools.sandbox.folders import remove_folder

# The shaded client and minicluster jars will not do, because skein's master needs AmIpFilter
# unshaded.
_MODULES = (
    "common",
    "hdfs",
    "hdfs-client",
    "mapreduce-client-core",
    "yarn-client",
    "yarn-server-nodemanager",
    "yarn-server-resourcemanager",
    "yarn-server-timelineservice",
    "yarn-server-web-proxy",
)
_GOAL = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"
_REPORT_EVERY_S = 10


def cached_jars(version: str, env: Mapping[str, str], progress: Callable[[str], None]) -> Path:
    """The folder of this version's jars. It appears whole or not at all."""
    cache = _cache_folder(env)
    jars = cache / f"hadoop-{version}"
    if jars.is_dir():
        return jars
    maven = shutil.which("mvn", path=env.get("PATH"))
    if maven is None:
        raise YarnGpuError(
            f"The sandbox needs Maven to download Hadoop {version}, but there is no `mvn` on PATH. "
            "Install it (on Debian or Ubuntu, `apt install maven`), or use "
            "`yarn-gpu sandbox up --no-hadoop`.",
            reason="MAVEN_MISSING",
        )
    cache.mkdir(parents=True, exist_ok=True)
    waiting = f"Waiting for another sandbox's download of Hadoop {version}"
    with locked(cache / f"hadoop-{version}.lock", lambda: progress(waiting)):
        if not jars.is_dir():
            progress(f"Downloading Hadoop {version} with Maven (about 90 MB, once) to {jars}")
            work = cache / f"hadoop-{version}.partial"
            remove_folder(work)
            work.mkdir()
            _download(maven, version, work, env, progress)
            (work / "jars").rename(jars)
            remove_folder(work)
    return jars


def install_jars(jars: Path, folder: Path) -> None:
    """Give a sandbox jars of its own, so that clearing the cache does not break it."""
    folder.mkdir(parents=True, exist_ok=True)
    for jar in jars.glob("*.jar"):
        try:
            os.link(jar, folder / jar.name)
        except OSError:
            shutil.copyfile(jar, folder / jar.name)


def _cache_folder(env: Mapping[str, str]) -> Path:
    named = Path(env.get("XDG_CACHE_HOME", ""))
    base = named if named.is_absolute() else Path(env.get("HOME") or Path.home(), ".cache")
    return base / "yarn-gpu"


def _download(
    maven: str, version: str, work: Path, env: Mapping[str, str], progress: Callable[[str], None]
) -> None:
    (work / "pom.xml").write_text(_pom(version))
    log = work / "maven.log"
    options = ["--batch-mode", "--update-snapshots", "-DincludeScope=runtime"]
    started = time.monotonic()
    with log.open("wb") as output:
        process = subprocess.Popen(
            [maven, *options, "-DoutputDirectory=jars", _GOAL],
            cwd=work,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        while process.returncode is None:
            try:
                process.wait(_REPORT_EVERY_S)
            except subprocess.TimeoutExpired:
                files = log.read_bytes().count(b"Downloaded from")
                progress(f"Still downloading: {files} files in {time.monotonic() - started:.0f} s")
    finally:
        process.kill()
        process.wait()
    if process.returncode or not (work / "jars").is_dir():
        raise YarnGpuError(
            f"Maven could not download Hadoop {version}: {_cause(log)}\n"
            "Check the version, and that Maven reaches Maven Central or the mirror in "
            f"~/.m2/settings.xml. Its log is {log}",
            reason="DOWNLOAD_FAILED",
        )


def _cause(log: Path) -> str:
    lines = log.read_text(errors="replace").strip().splitlines() or ["it logged nothing"]
    errors = [line for line in lines if "[ERROR]" in line]
    # The first error is often only a heading.
    specific = [line for line in errors if "Could not" in line]
    return (specific or errors or lines[-1:])[0].replace("[ERROR]", "").strip()[:500]


def _pom(version: str) -> str:
    # Without Hadoop's own choice of versions a Jackson mismatch kills the NodeManager. That
    # choice drops the logging binding, so it is named again.
    versions = _dependency("org.apache.hadoop", "hadoop-project", version, "import", "pom")
    wanted = [_dependency("org.apache.hadoop", f"hadoop-{name}", version) for name in _MODULES]
    wanted.append(_dependency("org.slf4j", "slf4j-reload4j", "1.7.36"))
    return (
        "<project><modelVersion>4.0.0</modelVersion><groupId>yarn-gpu</groupId>"
        "<artifactId>sandbox</artifactId><version>1</version><packaging>pom</packaging>\n"
        f"<dependencyManagement><dependencies>\n{versions}</dependencies></dependencyManagement>\n"
        f"<dependencies>\n{''.join(wanted)}</dependencies></project>\n"
    )


def _dependency(
    group: str, artifact: str, version: str, scope: str = "compile", kind: str = "jar"
) -> str:
    return (
        f"<dependency><groupId>{group}</groupId><artifactId>{artifact}</artifactId>"
        f"<version>{version}</version><type>{kind}</type><scope>{scope}</scope></dependency>\n"
    )
