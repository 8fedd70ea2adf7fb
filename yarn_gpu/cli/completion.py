"""Answers a shell's Tab key. This must be quick and quiet, and must start no scheduler.

The functions import what they need, so that completing a command or a flag does not load gRPC.
"""

import concurrent.futures
import itertools
import re

import click
from click.shell_completion import CompletionItem, get_completion_class, shell_complete

SHELLS = ("bash", "zsh", "fish")
VARIABLE = "_YARN_GPU_COMPLETE"
_TIMEOUT_S = 1.5
_NEWEST = 200
# Only plain words are offered: bash inserts them unquoted, and an operator sees everyone's names.
_PLAIN_WORD = re.compile(r"\w[\w.+-]*")


def script(root: click.Command, shell: str) -> str:
    kind = get_completion_class(shell)
    assert kind
    return kind(root, {}, "yarn-gpu", VARIABLE).source()


def answer(root: click.Command, instruction: str) -> int:
    return shell_complete(root, {}, "yarn-gpu", VARIABLE, instruction)


def jobs(start: str, *, local: bool) -> list[CompletionItem]:
    """Return the ids and names that begin with `start`, or none if the scheduler is slow."""
    from yarn_gpu.base.threads import start_thread

    # This runs in a thread, because a name server or a KDC ignores gRPC's deadlines.
    asking = start_thread(_words, local)
    concurrent.futures.wait([asking], _TIMEOUT_S)
    if not asking.done() or asking.exception():
        return []
    return [
        CompletionItem(word, help=about)
        for word, about in asking.result().items()
        if word.startswith(start) and _PLAIN_WORD.fullmatch(word)
    ]


def _words(local: bool) -> dict[str, str]:
    from yarn_gpu.base.output import printable
    from yarn_gpu.client import Client, discovery, personal
    from yarn_gpu.protocol.plain import state_name

    location = discovery.locate(local=local)
    endpoint = location.endpoint or personal.running(discovery.personal_folder())
    if endpoint is None:
        return {}
    with Client(endpoint) as client:
        found = list(itertools.islice(client.list_jobs(page_size=_NEWEST), _NEWEST))
    words = {job.id: printable(f"{job.spec.name} {state_name(job.state)}") for job in found}
    for job in found:
        words.setdefault(job.spec.name, f"{job.id} {state_name(job.state)}")
    if found:
        words["last"] = "your newest job"
    return words
