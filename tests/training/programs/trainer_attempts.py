"""Outside a job, runs attempts of the functions in trainer_scripts.py, and stops them at set steps.

Importing transformers takes seconds, so this does it once and forks for each attempt. It reads a
JSON request from each line of its input, and answers with a line.
"""

import json
import os
import sys
import traceback
from pathlib import Path

import trainer_scripts
import transformers.trainer


def run_rank(request, rank):
    os.environ.update(request["env"], RANK=str(rank))
    from yarn_gpu.training import Stopped, _elastic, _worker_link
    from yarn_gpu.training.transformers import install

    def be_ended():
        raise Stopped

    if request["adapter"]:
        _worker_link.NoWorker.pass_boundary = lambda _, step: step == request["stop"] or None
        _elastic._wait_to_be_ended = be_ended
        install(transformers.trainer)
    try:
        getattr(trainer_scripts, request["script"])()
    except Stopped:
        print("stopped")


def fork_rank(request, rank, folder):
    if pid := os.fork():
        return pid
    os.chdir(folder)
    with open(f"{folder}.log", "w") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    try:
        run_rank(request, rank)
    except BaseException:
        traceback.print_exc()
    sys.stdout.flush()
    os._exit(0)


for line in sys.stdin:
    request = json.loads(line)
    folders = request["folders"]
    for pid in [fork_rank(request, rank, folder) for rank, folder in enumerate(folders)]:
        os.waitpid(pid, 0)
    print(json.dumps([Path(f"{folder}.log").read_text() for folder in folders]), flush=True)
