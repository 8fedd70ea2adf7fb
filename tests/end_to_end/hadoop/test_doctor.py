import getpass
import json
import subprocess

import pytest
from harness import ROOT

pytestmark = pytest.mark.hadoop


def test_doctor_finds_the_one_trap_in_the_sandbox_and_runs_its_gang(yarn, tmp_path):
    config = json.loads((yarn.layout.root / "scheduler.yaml").read_text())
    config["queues"] = {"default": {}, "small": {"yarn_queue": "limited"}}
    (path := tmp_path / "scheduler.yaml").write_text(json.dumps(config))
    done = yarn.run("doctor", "--config", path, "--test-gang", "--json", env=yarn.hadoop_env)
    report = json.loads(done.stdout)
    [trap] = (finding for finding in report["findings"] if finding["result"] != "OK")
    [fix] = trap["fixes"]
    assert fix["setting"] == "yarn.scheduler.capacity.root.limited.user-limit-factor"
    assert (fix["file"], fix["value"]) == ("capacity-scheduler.xml", "4")
    first, second = report["nodes"]
    assert (first["reached"], second["reached"]) == ([second["name"]], [first["name"]])
    assert len({gpu["uuid"] for node in report["nodes"] for gpu in node["gpus"]}) == 8
    said = {finding["check"]: finding["message"] for finding in report["findings"]}
    assert "got the right sum, 3, using " in said["all-reduce"]
    assert said["node-java"].startswith("Masters get Java ")
    assert said["container-user"] == f"Containers on every node run as {getpass.getuser()}."


def test_hadoops_own_validator_accepts_the_settings_in_deploy(yarn, tmp_path):
    # The Fair Scheduler's file is in another format.
    files = [path for path in ROOT.glob("deploy/hadoop/*/*.xml") if "fair" not in path.name]
    (broken := tmp_path / "broken.xml").write_text("<configuration><property/></configuration>")
    command = [
        f"{yarn.hadoop_env['JAVA_HOME']}/bin/java",
        *("-cp", ":".join(yarn.layout.classpath), "org.apache.hadoop.util.ConfTest"),
        *(word for path in (*files, broken) for word in ("-conffile", path)),
    ]
    said = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    assert files
    assert [line for line in said if line.endswith(": valid")] == [f"{f}: valid" for f in files]
