"""Follows a job that runs `checkpoint_ranks.py`, through its status and what it prints."""

import json

from yarn_gpu.protocol.plain import to_plain


def status_when(client, job_id, condition):
    for status in map(to_plain, client.watch(job_id)):
        if condition(status):
            return status
    raise SystemExit(status["message"])


def printed(client, job_id, **filters):
    """The JSON objects in the job's log."""
    texts = (line.text for batch in client.logs(job_id, **filters) for line in batch)
    return [json.loads(text) for text in texts if text.startswith("{")]


class SteppingJob:
    """A job that runs `checkpoint_ranks.py steps`, from one attempt to the next."""

    def __init__(self, client, job_id):
        """Returns once the job's first attempt has saved."""
        self.client, self.id, self.attempt = client, job_id, 0
        self.until_next_attempt_saves()

    def until(self, condition):
        return status_when(self.client, self.id, condition)

    def until_next_attempt_saves(self):
        self.attempt += 1
        return self.until(lambda job: (job["checkpoint"] or {}).get("attempt") == self.attempt)

    def steps(self, attempt, rank=0):
        """The `step` and `time` of each step that the rank has printed."""
        return printed(self.client, self.id, attempt=attempt, rank=rank)
