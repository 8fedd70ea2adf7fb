"""Answers a shell's Tab key. This must be quick and quiet, and must start no scheduler.

The functions import what they need, so that completing a command or a flag does not load gRPC.
"""

import concurrent.futures
import itertools
import re
from collections.abc import Callable
from typing import TYPE_CHECKING

import click
from click.shell_completion import CompletionItem, get_completion_class, shell_complete

if TYPE_CHECKING:
    from yarn_gpu.client import Client

# Asks the scheduler for the words to offer, each with its description.
_Ask = Callable[["Client"], dict[str, str]]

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
    return _offer(_job_words, start, local)


def roles(start: str, job_id: str, *, local: bool) -> list[CompletionItem]:
    """Return the job's roles that begin with `start`, or none if the scheduler is slow."""
    from yarn_gpu.base.units import counted

    def role_words(client: "Client") -> dict[str, str]:
        groups = client.get_job(job_id).groups
        return {group.role: counted(group.workers, "worker") for group in groups}

    return _offer(role_words, start, local)


def _offer(ask: _Ask, start: str, local: bool) -> list[CompletionItem]:
    from yarn_gpu.base.threads import start_thread

    # This runs in a thread, because a name server or a KDC ignores gRPC's deadlines.
    asking = start_thread(_words, ask, local)
    concurrent.futures.wait([asking], _TIMEOUT_S)
    if not asking.done() or asking.exception():
        return []
    return [
        CompletionItem(word, help=about)
        for word, about in asking.result().items()
        if word.startswith(start) and _PLAIN_WORD.fullmatch(word)
    ]


def _words(ask: _Ask, local: bool) -> dict[str, str]:
    from yarn_gpu.client import Client, discovery, personal

    location = discovery.locate(local=local)
    endpoint = location.endpoint or personal.running(discovery.personal_folder())
    if endpoint is None:
        return {}
    with Client(endpoint) as client:
        return ask(client)


def _job_words(client: "Client") -> dict[str, str]:
    from yarn_gpu.base.output import printable
    from yarn_gpu.protocol.plain import state_name

    found = list(itertools.islice(client.list_jobs(page_size=_NEWEST), _NEWEST))
    words = {job.id: printable(f"{job.spec.name} {state_name(job.state)}") for job in found}
    for job in found:
        words.setdefault(job.spec.name, f"{job.id} {state_name(job.state)}")
    if found:
        words["last"] = "your newest job"
    return words
