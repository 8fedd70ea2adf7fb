"""The Python client, which the command line uses too. docs/api.md says what is public."""

from yarn_gpu.client.blocking import Client
from yarn_gpu.client.job_calls import has_ended
from yarn_gpu.client.transport import RECONNECT_S

__all__ = ["RECONNECT_S", "Client", "has_ended"]
