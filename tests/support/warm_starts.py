"""What a job finds of the one before it in its container. Both backends are held to this."""

import json

from harness import GATED

WHOLE = {"workers": 2, "resources": {"gpus": 4}}
# It leaves files in every folder that is the container's, and a process that has left its session.
_LITTER = """
    for folder in . .. ../tmp $(echo "${LOCAL_DIRS:-}" | tr , ' '); do
      mkdir -p "$folder/litter/sealed"
    done
    echo "$KEY" > ../litter/sealed/key; chmod 500 ../litter/sealed
    setsid sleep 600 < /dev/null > /dev/null 2>&1 &
    echo "daemon $!"
"""
_LOOK = """
    import json, os, pathlib
    container = pathlib.Path.cwd().parent
    disks = map(pathlib.Path, filter(None, os.environ.get("LOCAL_DIRS", "").split(",")))
    print("found", json.dumps({
        "container": str(container),
        "litter": [str(path) for root in (container, *disks) for path in root.rglob("litter")],
        "variables": sorted({"KEY", "PLAIN"} & set(os.environ)),
        "code": sorted(path.name for path in pathlib.Path().glob("*.py")),
    }))
"""


def submit_littering(cluster, gate, also=""):
    file = cluster.job_file(
        f"python3 first.py\n{_LITTER}\n{also}\n{GATED}",
        {"first.py": _LOOK},
        secrets=["KEY"],
        env={"GATE": str(gate), "PLAIN": "first"},
        **WHOLE,
    )
    job = cluster.run("submit", file, env={"KEY": "s3cr3t"}).stdout.strip()
    cluster.until_printed(job, "up", 2)
    return job


def submit_looking(cluster, gate):
    command = f"python3 second.py; {GATED}"
    return cluster.submit(command, {"second.py": _LOOK}, env={"GATE": str(gate)}, **WHOLE)


def hand_over(cluster, folder, meanwhile=lambda: None):
    """Returns a job that has ended, and one that runs in its containers until `folder/gate` exists.

    On a busy machine, the containers may rightly give up waiting. So there are several tries.
    """
    for number in range(4):
        first = submit_littering(cluster, folder / f"gate-{number}")
        second = submit_looking(cluster, folder / "gate")
        meanwhile()
        (folder / f"gate-{number}").touch()
        _check_nothing_is_left(cluster, first, second)
        if containers_of(cluster, second) == containers_of(cluster, first):
            assert application_of(cluster, second) == application_of(cluster, first)
            return first, second
        cluster.cancel_all()
    raise AssertionError("No job took over the containers.")


def found_by(cluster, job):
    return [json.loads(line.partition(" ")[2]) for line in cluster.until_printed(job, "found ", 2)]


def containers_of(cluster, job):
    return {each["container"] for each in found_by(cluster, job)}


def application_of(cluster, job):
    return cluster.status(job)["allocations"][-1]["application_id"]


def _check_nothing_is_left(cluster, first, second):
    for found in found_by(cluster, second):
        assert (found["litter"], found["variables"], found["code"]) == ([], [], ["second.py"])
    daemons = [int(line.split()[1]) for line in cluster.until_printed(first, "daemon ", 2)]
    assert not {process.pid for process in cluster.ranks(first)} & set(daemons)
