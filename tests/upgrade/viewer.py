"""Prints, as JSON, all that the command line shows of some jobs, with their files' contents.

It runs under the release's Python and under today's. The commands share one process for speed.
"""

import contextlib
import io
import json
import sys
import tempfile
from pathlib import Path

from yarn_gpu.cli.main import run


def printed(*args):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        code = run([*args, "--json"])
    assert code == 0, (args, out.getvalue())
    return out.getvalue()


def shown(*args):
    return json.loads(printed(*args))


def downloaded(*args):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(shown(*args, "--download", scratch)["path"])
        files = sorted(path for path in folder.rglob("*") if path.is_file())
        return [[str(path.relative_to(folder)), path.read_text()] for path in files]


def view(job):
    status, outputs, saves = (shown(name, job) for name in ("status", "outputs", "checkpoints"))
    has_metrics = status["progress"] and status["progress"]["metrics"]
    return {
        "status": status,
        "logs": [json.loads(line) for line in printed("logs", job).splitlines()],
        "metrics": shown("plot", job)["jobs"][0]["series"] if has_metrics else [],
        "outputs": outputs,
        "output_files": downloaded("outputs", job) if outputs["files"] else [],
        "checkpoints": saves,
        "checkpoint_files": {
            each["name"]: downloaded("checkpoints", f"{job}:{each['name']}")
            for each in saves["checkpoints"]
        },
    }


if __name__ == "__main__":
    print(json.dumps({job: view(job) for job in sys.argv[1:]}))
