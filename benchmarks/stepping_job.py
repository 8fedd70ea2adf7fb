"""Follows a job that runs `checkpoint_ranks.py steps` from one attempt to the next."""

import json

from yarn_gpu.protocol.plain import to_plain


class SteppingJob:
    def __init__(self, client, job_id):
        """Returns once the job's first attempt has saved."""
        self.client, self.id, self.attempt = client, job_id, 0
        self.until_next_attempt_saves()

    def until(self, condition):
        for status in map(to_plain, self.client.watch(self.id)):
            if condition(status):
                return status
        raise SystemExit(status["message"])

    def until_next_attempt_saves(self):
        self.attempt += 1
        return self.until(lambda job: (job["checkpoint"] or {}).get("attempt") == self.attempt)

    def steps(self, attempt, rank=0):
        """The `step` and `time` of each step that the rank has printed."""
        batches = self.client.logs(self.id, attempt=attempt, rank=rank)
        texts = (line.text for batch in batches for line in batch)
        return [json.loads(text) for text in texts if text.startswith("{")]
