"""Files as Windows saves them, in folders named as people name them."""

import pytest
from harness import LocalCluster

pytestmark = pytest.mark.slow

ODD = "Zoë's 实验 (100%25 #2) [a&b]"
JOB = """\
name: größe 模型
command: python "mein skript.py" ${params.wort}
launcher: LAUNCHER
workers: 2
params: {wort: "naïve café ☕"}
templates: [vorlage ü.txt]
env: {GRUSS: "你好 世界"}
checkpoint: {}
"""
SCRIPT = """\
import os, pathlib, sys
from yarn_gpu import training

run = training.attach()
print(sys.argv[1], os.environ["GRUSS"], pathlib.Path("vorlage ü.txt").read_text("utf-8-sig"))
if run.resume_from:
    print("resumed", (run.resume_from / f"gewicht ß {run.rank}").read_text())
    sys.exit()
run.log(größe=1)
run.step_done(1)
with run.checkpoint() as folder:
    (folder / f"gewicht ß {run.rank}").write_text(sys.argv[1])
"""


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    home = tmp_path_factory.mktemp("odd") / ODD
    env = {"HOME": str(home), "TMPDIR": str(home.parent / f"tmp {ODD}"), "LANG": "C"}
    (home.parent / f"tmp {ODD}").mkdir()
    with LocalCluster(home, env=env, job_root=f"aufträge {ODD}") as cluster:
        yield cluster


@pytest.mark.parametrize(
    ("launcher", "encoding"),
    [("none", "utf-16"), ("mpi", "utf-8-sig"), ("torch", "utf-8"), ("tensorflow", "utf-32")],
)
def test_a_job_runs_and_saves(odd, tmp_path, launcher, encoding):
    folder = tmp_path / f"projekt {ODD}"
    folder.mkdir()
    job_file = folder / "mein job é.yaml"
    job_file.write_text(JOB.replace("LAUNCHER", launcher), encoding, newline="\r\n")
    (folder / "mein skript.py").write_text(SCRIPT, "utf-8-sig", newline="\r\n")
    (folder / "vorlage ü.txt").write_text("→ ${params.wort}\n", "utf-8-sig", newline="\r\n")
    job = odd.run("submit", job_file).stdout.strip()
    status = odd.succeeds(job)
    assert (status["spec"]["name"], status["checkpoint"]["metrics"]) == ("größe 模型", {"größe": 1})
    assert odd.lines(job).count("naïve café ☕ 你好 世界 → naïve café ☕") == 2
    if launcher == "none":
        odd.run("checkpoints", job, "--download", folder / "ñ ñ")
        assert {path.name for path in folder.glob("ñ ñ/*/*")} == {"gewicht ß 0", "gewicht ß 1"}
        odd.client.resume(job)
        odd.succeeds(job)
        assert odd.lines(job).count("resumed naïve café ☕") == 2
