"""Finds the scheduler that a client talks to, and starts the personal one when it is needed."""

import enum
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from yarn_gpu.base.files import home, private_folder
from yarn_gpu.errors import BadInputError, UnreachableError
from yarn_gpu.protocol.rpc.endpoint import (
    Endpoint,
    addresses_in,
    certificates_in,
    join_endpoints,
    read_endpoint,
    read_pem,
    stays_on_this_machine,
)

# This is where an operator puts the scheduler's public-client.yaml for all users of a host.
SITE_FILE = Path("/etc/yarn-gpu/client.yaml")
_SYSTEM_HADOOP_CONFIG = "/etc/hadoop/conf"


class Kind(enum.Enum):
    PERSONAL = enum.auto()
    SANDBOX = enum.auto()
    CLUSTER = enum.auto()


@dataclass(frozen=True)
class Location:
    """The scheduler that the caller's configuration names."""

    kind: Kind
    # None for the personal scheduler, which is started on demand.
    endpoint: Endpoint | None
    # What the user should do if the scheduler does not answer.
    advice: str


def personal_folder() -> Path:
    return home() / "personal"


def sandbox_folder() -> Path:
    return home() / "sandbox"


def endpoint_file(kind: Kind) -> Path:
    folders = {
        Kind.PERSONAL: personal_folder(),
        Kind.SANDBOX: sandbox_folder() / "scheduler",
        Kind.CLUSTER: home(),
    }
    return folders[kind] / "client.yaml"


def locate(*, local: bool = False) -> Location:
    """Choose a scheduler by configuration alone, so that its outage never sends a job elsewhere."""
    if not local:
        if address := os.environ.get("YARN_GPU_ADDRESS", "").strip():
            return _named(address)
        if (path := endpoint_file(Kind.SANDBOX)).exists():
            advice = "It is the sandbox's. Run `yarn-gpu sandbox down`, then `up` if you need it."
            if (sandbox_folder() / "kerberos").exists():
                # Commands then act as whoever ran kinit, and not with the operator's token.
                path = path.with_name("public-client.yaml")
            return Location(Kind.SANDBOX, _with_credentials(read_endpoint(path), path), advice)
        for path in (endpoint_file(Kind.CLUSTER), SITE_FILE):
            # A link to a file that has gone is a broken configuration, not a missing one.
            if os.path.lexists(path):
                advice = f"The address is from {path}. Check it, or use --local for this machine."
                return Location(Kind.CLUSTER, _with_credentials(read_endpoint(path), path), advice)
    return Location(Kind.PERSONAL, None, f"See the log in {personal_folder()}.")


def hadoop_config() -> Path | None:
    """Return this host's Hadoop configuration folder, if it has one."""
    hadoop_home = os.environ.get("HADOOP_HOME")
    folders = (
        os.environ.get("HADOOP_CONF_DIR"),
        os.environ.get("YARN_CONF_DIR"),
        hadoop_home and os.path.join(hadoop_home, "etc", "hadoop"),
        _SYSTEM_HADOOP_CONFIG,
    )
    return next((Path(folder) for folder in folders if folder and os.path.isdir(folder)), None)


def is_new(location: Location) -> bool:
    """Return whether this is a personal scheduler that has never run."""
    return location.endpoint is None and not endpoint_file(Kind.PERSONAL).exists()


def refuse_on_hadoop_host(location: Location, *, local: bool) -> None:
    """Refuse the personal scheduler on an edge node, where the user surely means the cluster."""
    if location.endpoint is None and not local and (config := hadoop_config()):
        raise UnreachableError(
            f"This host has a Hadoop configuration ({config}), but no scheduler is configured.\n"
            f"  To reach the cluster's, copy its public-client.yaml to "
            f"{endpoint_file(Kind.CLUSTER)}, or set YARN_GPU_ADDRESS.\n"
            "  To start one for the cluster, run `yarn-gpu serve --config FILE`.\n"
            "  To run on this machine only, add --local.",
            reason="NO_SCHEDULER",
        )


def existing_endpoint(location: Location, *, local: bool) -> Endpoint:
    """Return the endpoint of the scheduler that has the caller's jobs. Never make a new one."""
    if is_new(location):
        raise _no_scheduler(local)
    return location.endpoint or personal_endpoint()


def personal_endpoint(say: Callable[[str], object] | None = None) -> Endpoint:
    """Return the personal scheduler's endpoint, and start that scheduler if it is not running."""
    # Imported here because `subprocess` is slow to import, and a cluster's users never need it.
    from yarn_gpu.client import personal
    from yarn_gpu.protocol import passed_variables

    folder = personal_folder()
    if endpoint := personal.running(folder):
        return endpoint
    private_folder(home())
    endpoint, started = personal.start(folder, passed_variables.for_personal_scheduler())
    if started and say:
        say(
            "Started a personal scheduler in the background. It runs jobs on this machine only, "
            f"keeps its state in {folder} and exits when idle."
        )
    return endpoint


def restart_personal() -> None:
    # A user who has removed the scheduler's state does not want it started again.
    if endpoint_file(Kind.PERSONAL).exists():
        personal_endpoint()


def _no_scheduler(local: bool) -> UnreachableError:
    files = map(endpoint_file, (Kind.SANDBOX, Kind.CLUSTER))
    places = [] if local else ["YARN_GPU_ADDRESS", *files, SITE_FILE]
    places.append(endpoint_file(Kind.PERSONAL))
    return UnreachableError(
        "No scheduler was found. Looked at:\n"
        + "".join(f"  {place}\n" for place in places)
        + "`yarn-gpu submit FILE` starts a personal one. To reach a cluster's, copy its "
        f"public-client.yaml to {endpoint_file(Kind.CLUSTER)}.",
        reason="NO_SCHEDULER",
    )


def _named(address: str) -> Location:
    try:
        stays_on_this_machine(address)
    except BadInputError as error:
        raise BadInputError(f"YARN_GPU_ADDRESS: {error}") from None
    unknown = (Kind.CLUSTER, Endpoint(address), endpoint_file(Kind.CLUSTER))
    kind, known, path = next(_known_at(address, strict=not _token()), unknown)
    endpoint = replace(known, certificate=_certificate() or known.certificate)
    advice = "The address is from YARN_GPU_ADDRESS. Check it, or use --local for this machine."
    return Location(kind, _with_credentials(endpoint, path), advice)


def _known_at(address: str, *, strict: bool) -> Iterator[tuple[Kind, Endpoint, Path]]:
    """Yield the stored endpoints for `address`. A stored token never goes to another address."""
    for kind, path in (*((kind, endpoint_file(kind)) for kind in Kind), (Kind.CLUSTER, SITE_FILE)):
        if path.exists():
            try:
                endpoint = read_endpoint(path)
            except BadInputError:
                if strict:
                    raise
                continue
            known = {one.address: one for one in endpoint.each()}
            if known.keys() >= set(named := addresses_in(address)):
                yield kind, join_endpoints(known[one] for one in named), path


def _token() -> str:
    return os.environ.get("YARN_GPU_TOKEN", "").strip()


def _certificate() -> str:
    path = os.environ.get("YARN_GPU_CERTIFICATE")
    if not path:
        return ""
    try:
        text = certificates_in(read_pem(Path(os.path.expanduser(path))))
    except OSError as error:
        raise BadInputError(
            f"YARN_GPU_CERTIFICATE must name a PEM file. Cannot read {path}: {error.strerror}."
        ) from None
    if not text:
        raise BadInputError(f"YARN_GPU_CERTIFICATE names {path}, which has no PEM certificate.")
    return text


def _with_credentials(endpoint: Endpoint, path: Path) -> Endpoint:
    """Choose the credentials: YARN_GPU_TOKEN, or else the file's token, or else Kerberos."""
    token = _token() or endpoint.token
    if not (token or endpoint.principal):
        raise BadInputError(
            f"There is no token for the scheduler at {endpoint.address}, and no Kerberos "
            f"principal for it in {path}. Ask its operator for a token, and put it in "
            "YARN_GPU_TOKEN.",
            reason="TOKEN_MISSING",
        )
    if not (token.isascii() and token.isprintable()):
        source = "YARN_GPU_TOKEN" if _token() else path
        raise BadInputError(f"The token in {source} is not one line of ASCII. Copy it again.")
    return replace(endpoint, token=token)
