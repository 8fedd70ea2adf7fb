"""The Python client, which the command line uses too. docs/api.md says what is public."""

from yarn_gpu.client.client import Client, has_ended
from yarn_gpu.client.transport import RECONNECT_S

__all__ = ["RECONNECT_S", "Client", "has_ended"]
