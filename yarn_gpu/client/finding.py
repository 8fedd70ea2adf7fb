"""From a located scheduler to its endpoint, starting the personal scheduler when that is right."""

from collections.abc import Callable

from yarn_gpu.base.files import private_folder
from yarn_gpu.base.home import home
from yarn_gpu.client import discovery
from yarn_gpu.client.discovery import Kind, Location
from yarn_gpu.errors import UnreachableError
from yarn_gpu.protocol.rpc.endpoint import Endpoint


def is_new(location: Location) -> bool:
    """Whether this is a personal scheduler that has never run."""
    return location.endpoint is None and not discovery.endpoint_file(Kind.PERSONAL).exists()


def refuse_on_hadoop_host(location: Location, *, local: bool) -> None:
    """On an edge node, a job that quietly ran on the node itself would be a bad surprise."""
    if location.endpoint is None and not local and (config := discovery.hadoop_config()):
        raise UnreachableError(
            f"This host has a Hadoop configuration ({config}), but no scheduler is configured.\n"
            f"  To reach the cluster's, copy its public-client.yaml to "
            f"{discovery.endpoint_file(Kind.CLUSTER)}, or set YARN_GPU_ADDRESS.\n"
            "  To start one for the cluster, run `yarn-gpu serve --config FILE`.\n"
            "  To run on this machine only, add --local.",
            reason="NO_SCHEDULER",
        )


def existing_endpoint(location: Location, *, local: bool) -> Endpoint:
    """Of the scheduler that holds the caller's jobs. This never makes a new one."""
    if is_new(location):
        raise _no_scheduler(local)
    return location.endpoint or personal_endpoint()


def personal_endpoint(say: Callable[[str], object] | None = None) -> Endpoint:
    # On demand, since a cluster's users need nothing that starts a process.
    from yarn_gpu.client import personal
    from yarn_gpu.protocol import passed_variables

    folder = discovery.personal_folder()
    if endpoint := personal.running(folder):
        return endpoint
    private_folder(home())
    endpoint, started = personal.start(folder, passed_variables.for_scheduler())
    if started and say:
        say(
            "Started a personal scheduler in the background. It runs jobs on this machine only, "
            f"keeps its state in {folder} and exits when idle."
        )
    return endpoint


def revive_personal() -> None:
    # Someone who removed the state does not want it back.
    if discovery.endpoint_file(Kind.PERSONAL).exists():
        personal_endpoint()


def _no_scheduler(local: bool) -> UnreachableError:
    files = map(discovery.endpoint_file, (Kind.SANDBOX, Kind.CLUSTER))
    places = [] if local else ["YARN_GPU_ADDRESS", *files, discovery.SITE_FILE]
    places.append(discovery.endpoint_file(Kind.PERSONAL))
    return UnreachableError(
        "No scheduler was found. Looked at:\n"
        + "".join(f"  {place}\n" for place in places)
        + "`yarn-gpu submit FILE` starts a personal one. To reach a cluster's, copy its "
        f"public-client.yaml to {discovery.endpoint_file(Kind.CLUSTER)}.",
        reason="NO_SCHEDULER",
    )
