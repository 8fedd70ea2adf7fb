import http.client
import json
import re
import shutil
import subprocess

from harness import need
from prometheus_client.parser import text_string_to_metric_families


def log_of(cluster):
    """The log entries of a scheduler that logs JSON."""
    lines = (cluster.home / "scheduler.log").read_text().split("\n")[:-1]
    return [json.loads(line) for line in lines]


def port_of(cluster):
    return int(re.findall(r"127.0.0.1:(\d+)/metrics", str(log_of(cluster)))[-1])


def get(port, path="/metrics"):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


class Scrape:
    def __init__(self, text):
        self.text = text
        self.samples = [s for each in text_string_to_metric_families(text) for s in each.samples]

    def __call__(self, name, **labels):
        """The sum of the series that match, or None if there is none."""
        found = [
            sample.value
            for sample in self.samples
            if sample.name == f"yarn_gpu_{name}" and labels.items() <= sample.labels.items()
        ]
        return sum(found) if found else None


def promtool(*args, stdin=None):
    need(shutil.which("promtool"), "promtool, from Prometheus")
    done = subprocess.run(["promtool", *args], input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
