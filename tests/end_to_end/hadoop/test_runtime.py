"""Environments and extra files, through real HDFS and YARN's cache."""

import os
import stat
import tarfile
import zipfile

import environments
import pytest
from environments import uploaded

pytestmark = pytest.mark.hadoop


def test_a_virtualenv_with_mpi_is_uploaded_once_and_cached_by_each_node(yarn, tmp_path):
    venv = environments.venv(tmp_path / "venv")
    (tmp_path / "requirements.txt").write_text(environments.MPI_REQUIREMENTS)
    environments.install(venv, environments.wheel(tmp_path), "-r", tmp_path / "requirements.txt")
    (extras := tmp_path / "extras").mkdir()
    (extras / "vocab.txt").write_text("words")
    # Neither skein nor YARN's launch script could carry this name.
    (extras / "$odd#1.txt").write_text("odd")
    with tarfile.open(extras / "data.tgz", "w:gz") as archive:
        archive.add(extras / "vocab.txt", "train/a.txt")
    yarn.hdfs("-put", extras, "/runtime-extras")
    runtime = {
        "venv": str(venv),
        "files": {
            "vocab": "hdfs:///runtime-extras/vocab.txt",
            "odd": "hdfs:///runtime-extras/$odd#1.txt",
        },
        "archives": {"data": "hdfs:///runtime-extras/data.tgz"},
    }
    command = """
        greet && python sum.py && echo "read $(cat vocab odd data/train/a.txt)"
        echo "cached $(realpath ../job-environment) $(realpath ../job-archives-0)"
    """
    file = yarn.job_file(
        command,
        {"sum.py": environments.MPI_PROGRAM},
        runtime=runtime,
        launcher="mpi",
        workers=2,
        ranks_per_worker=1,
        resources={"gpus": 4},
        env={"PATH": os.defpath},
    )
    refused = yarn.run("submit", file, "--set", "runtime.files.vocab=hdfs:///none.txt", code=2)
    assert "runtime.files.vocab: cannot read hdfs:///none.txt" in refused.stderr
    assert not uploaded(refused)

    first, second = yarn.run("submit", file), yarn.run("submit", file)
    assert (uploaded(first), second.stderr) == (True, "")
    venv.rename(tmp_path / "gone")
    cached = []
    for job in (first.stdout.strip(), second.stdout.strip()):
        yarn.succeeds(job)
        lines = yarn.lines(job)
        assert lines.count("sum 3 True") == lines.count("read wordsoddwords") == 2
        cached.append({line for line in lines if line.startswith("cached")})
    assert cached[0] == cached[1]
    assert [line.count("/filecache/") for line in cached[0]] == [2, 2]


def test_a_job_does_not_run_on_the_node_where_yarn_ignores_its_image(yarn):
    job = yarn.submit("echo ran", runtime={"image": "team/train:1"})
    status = yarn.until_state(job, "FAILED")
    assert status["reason"] == "LAUNCH_FAILED"
    assert "YARN ignored the image team/train:1" in status["message"]
    assert yarn.lines(job) == []


def test_a_job_changes_nothing_in_yarns_cache_and_uv_needs_no_network(yarn, tmp_path):
    file = environments.uv_job(yarn)
    (extras := tmp_path / "extras").mkdir()
    (extras / "a.txt").write_text("words\n")
    with tarfile.open(extras / "data.tar", "w") as archive:
        archive.add(extras / "a.txt", "a.txt")
    yarn.hdfs("-put", extras, "/meddled")
    urls = "hdfs:///meddled/a.txt", "hdfs:///meddled/data.tar"
    venv = environments.venv(tmp_path / "venv")
    environments.install(venv, environments.wheel(tmp_path))
    meddling = environments.meddling_job(yarn, venv, *urls)

    def lines(file, *overrides):
        """With a worker on each node."""
        flags = [f"--set={each}" for each in ("workers=2", "resources.gpus=4", *overrides)]
        yarn.succeeds(job := yarn.run("submit", file, *flags).stdout.strip())
        return sorted(yarn.lines(job))

    assert lines(file) == ["first first"] * 2
    assert lines(meddling) == sorted(["edited", "pip", "uv"] * 2)
    # The cache is intact, so no worker has fetched a copy. Then the job overwrites the cache.
    spoil = "! ls -d ../*.own 2> /dev/null && chmod u+w ../job-files-0 && echo > ../job-files-0"
    reading, read = environments.READING.strip(), ["first"] * 2 + ["words"] * 4
    assert lines(meddling, f"command={reading} && {spoil}") == read
    assert lines(meddling, f"command={reading}") == read


def test_a_zip_on_hdfs_keeps_its_links_and_a_job_runs_on_no_later_version(yarn, tmp_path):
    (venv := environments.venv(tmp_path / "venv")).joinpath("which").write_text("first\n")

    def put():
        with zipfile.ZipFile(tmp_path / "env.zip", "w") as archive:
            for name in ("pyvenv.cfg", "bin", "which", environments.site(venv).relative_to(venv)):
                archive.write(venv / name, name)
            (link := zipfile.ZipInfo("link")).external_attr = (stat.S_IFLNK | 0o777) << 16
            archive.writestr(link, "which")
        yarn.hdfs("-put", "-f", tmp_path / "env.zip", "/replaced-env.zip")

    put()
    url = "hdfs:///replaced-env.zip"
    yarn.succeeds(job := yarn.submit("cat $VIRTUAL_ENV/link", runtime={"venv": url}))
    (venv / "which").write_text("other\n")
    put()
    yarn.run("resume", job, "--from-start")
    status = yarn.until_state(job, "FAILED")
    assert (status["reason"], "was replaced" in status["message"]) == ("LAUNCH_FAILED", True)
    yarn.run("resume", job, "--set", f"runtime.venv={url}")
    yarn.succeeds(job)
    assert yarn.lines(job) == ["first", "other"]
