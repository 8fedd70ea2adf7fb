"""Jobs with each kind of runtime, on the local backend."""

import json
import os
import shutil
import subprocess
import tarfile
import zipfile

import environments
import pytest
from environments import uploaded
from harness import need

pytestmark = pytest.mark.slow


def test_a_virtualenv_is_uploaded_once_and_runs_without_its_original(cluster, venv):
    probe = """
        import importlib.util, os, sys, greeter, project
        from yarn_gpu import training
        compiled = open(importlib.util.cache_from_source(greeter.__file__), "rb").read()
        source_s = os.stat(greeter.__file__).st_mtime
        print("compiled", int.from_bytes(compiled[8:12], "little") == source_s)
        print("project", os.path.relpath(project.__file__))
        active = os.path.samefile(sys.prefix, os.environ["VIRTUAL_ENV"])
        print("active", active, importlib.util.find_spec("grpc"))
    """
    command = "greet && . .venv/bin/activate && .venv/bin/python probe.py"
    file = cluster.job_file(command, {"probe.py": probe}, runtime={"venv": ".venv"})
    venv = venv.rename(file.parent / ".venv")
    (file.parent / "src").mkdir()
    (file.parent / "src/project.py").touch()
    # uv and pip write the same two files for an editable install.
    (environments.site(venv) / "_project.pth").write_text(f"{file.parent}/src\n")
    (info := environments.site(venv) / "project-1.dist-info").mkdir()
    origin = {"url": file.parent.as_uri(), "dir_info": {"editable": True}}
    (info / "direct_url.json").write_text(json.dumps(origin))

    dry_run = cluster.run("submit", file, "--dry-run", "--json")
    assert json.loads(dry_run.stdout)["runtime"]["venv"] == str(venv)
    assert "refuse" not in dry_run.stderr
    assert not uploaded(dry_run)

    first = cluster.run("submit", file, "--set", "command=true")
    assert "Uploading the environment" in first.stderr
    assert "(100%)" in first.stderr
    second = cluster.run("submit", file, "--set", "command=true")
    assert second.stderr == ""
    os.utime(venv / "share/test", (5, 5))
    touched = cluster.run("submit", file, "--set", "command=true")
    assert "Packing" in touched.stderr
    assert not uploaded(touched)

    job = first.stdout.strip()
    cluster.succeeds(job)
    shutil.rmtree(file.parent)
    cluster.run("resume", job, "--from-start", "--set", f"command={command}")
    cluster.succeeds(job)
    greeting, *rest = cluster.lines(job)
    assert greeting.startswith(f"greeted from {cluster.state_dir}/containers/")
    assert rest == ["compiled True", "project src/project.py", "active True None"]


def test_an_archive_and_extras_reach_the_job_and_a_resume_can_replace_them(cluster, venv, tmp_path):
    (tmp_path / "vocab.txt").write_text("words\n")
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as data:
        data.writestr("train/a.txt", "sample\n")
    runtime = {
        "venv": "env.tar.gz",
        "files": {"my $vocab": str(tmp_path / "vocab.txt")},
        "archives": {"data": str(tmp_path / "data.zip")},
    }
    command = "greet; cat 'my $vocab' data/train/a.txt $VIRTUAL_ENV/share/test; echo; ls"
    file = cluster.job_file(command, runtime=runtime)
    with tarfile.open(file.parent / "env.tar.gz", "w:gz") as archive:
        archive.add(venv, ".venv")
    job = cluster.run("submit", file).stdout.strip()
    cluster.succeeds(job)
    assert cluster.lines(job)[1:] == [
        "words",
        "sample",
        str(tmp_path),
        "data",
        "job.yaml",
        "my $vocab",
    ]

    (venv / "share/test").write_text("changed")
    again = ("resume", job, "--from-start", "--set", "runtime.venv=venv")
    assert uploaded(cluster.run(*again, cwd=tmp_path))
    cluster.succeeds(job)
    assert "changed" in cluster.lines(job, attempt=2)


def test_requirements_are_built_once_and_bring_their_own_mpi(cluster):
    files = {"sum.py": environments.MPI_PROGRAM, "requirements.txt": environments.MPI_REQUIREMENTS}
    runtime = {"requirements": "requirements.txt"}
    file = cluster.job_file(
        "python sum.py", files, runtime=runtime, launcher="mpi", workers=2, env={"PATH": os.defpath}
    )
    assert "Building" not in cluster.run("submit", file, "--dry-run").stderr
    first = cluster.run("submit", file)
    assert "Building an environment" in first.stderr
    cluster.succeeds(job := first.stdout.strip())
    assert cluster.lines(job) == ["sum 3 True"] * 2
    assert cluster.run("submit", file).stderr == ""


@pytest.mark.extended
def test_a_conda_environment_brings_its_python_and_learns_its_new_place(cluster, tmp_path):
    conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    need(conda, "micromamba or conda")
    prefix = tmp_path / "conda"
    create = [conda, "create", "-qy", "-p", prefix, "--override-channels", "-c", "conda-forge"]
    lean = {**os.environ, "CONDA_ADD_PIP_AS_PYTHON_DEPENDENCY": "false"}
    subprocess.run([*create, "python=3.12"], env=lean, check=True)
    environments.install(prefix, environments.wheel(tmp_path))
    (scripts := prefix / "etc/conda/activate.d").mkdir(parents=True, exist_ok=True)
    (scripts / "mine.sh").write_text("echo noise; export TOOL=$CONDA_PREFIX/tool MINE=script\n")
    probe = """
        import os, ssl, sys, sysconfig
        from yarn_gpu import training
        print(sys.version_info[:2], os.environ["MINE"])
        cafile = ssl.get_default_verify_paths().openssl_cafile
        # From an activation script, a text file and a shared library.
        places = os.environ["TOOL"], sysconfig.get_config_var("LIBDIR"), cafile
        print([place.startswith(sys.prefix + "/") for place in places])
    """
    keys = {"runtime": {"conda": str(prefix)}, "env": {"MINE": "job"}}
    file = cluster.job_file("greet && python probe.py", {"probe.py": probe}, **keys)
    job = cluster.run("submit", file, "--set", "command=true").stdout.strip()
    site = "$CONDA_PREFIX/lib/python3.12/site-packages"
    meddle = f"echo 1/0 > {site}/greeter/__init__.py && rm {site}/../ssl.py && ! greet"
    meddling = cluster.run("submit", file, "--set", f"command={meddle}")
    assert meddling.stderr == ""
    cluster.succeeds(meddling.stdout.strip())
    cluster.succeeds(job)
    shutil.rmtree(prefix)
    cluster.run("resume", job, "--from-start", "--set", "command=greet && python probe.py")
    cluster.succeeds(job)
    greeting, *rest = cluster.lines(job)
    assert greeting.startswith(f"greeted from {cluster.state_dir}/containers/")
    assert rest == ["(3, 12) job", "[True, True, True]"]


def test_a_node_that_lacks_the_environments_python_is_named_with_what_it_has(cluster, venv):
    environments.site(venv).parent.rename(venv / "lib/python3.99")
    status = cluster.until_state(cluster.submit("greet", runtime={"venv": str(venv)}), "FAILED")
    assert status["reason"] == "LAUNCH_FAILED"
    assert "Worker 0 on " in status["message"]
    assert "it needs Python 3.99, but this node has 3." in status["message"]
