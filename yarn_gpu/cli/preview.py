"""Asks a scheduler what it would do with a spec. A dry run never starts a scheduler."""

from typing import TYPE_CHECKING

from msgspec.structs import replace

from yarn_gpu.cli.render import explanation
from yarn_gpu.client import Client, discovery, personal
from yarn_gpu.errors import BadInputError, UnreachableError, YarnGpuError
from yarn_gpu.spec import JobSpec

if TYPE_CHECKING:
    from yarn_gpu.client.shipping import Shipment

_TIMEOUT_S = 2.0
_RUNTIME_TIMEOUT_S = 10.0
_UNKNOWN = "Cannot say where or when it would start."


def preview(spec: JobSpec, shipment: "Shipment | None", *, local: bool) -> list[str]:
    """Return the lines to show. The spec itself is valid, so even a refusal is only a warning."""
    try:
        location = discovery.locate(local=local)
        endpoint = location.endpoint or personal.running(discovery.personal_folder())
    except BadInputError as error:
        return [f"{_UNKNOWN} {error}"]
    # On a Hadoop host, a submit would not go to the personal scheduler unasked.
    if not endpoint or not (location.endpoint or local or not discovery.hadoop_config()):
        return []
    try:
        with Client(endpoint) as client:
            # The runtime is left out, because it is not uploaded and does not affect placement.
            bare = replace(spec, runtime=None).to_proto()
            lines = explanation.of_spec(client.dry_run(bare, timeout_s=_TIMEOUT_S))
            if shipment:
                shipment.check(client, _RUNTIME_TIMEOUT_S)
            return lines
    except UnreachableError as error:
        return [f"{_UNKNOWN} {error}"]
    except YarnGpuError as error:
        return [f"Warning: the scheduler would refuse it. {error}"]
