"""The two schedulers of `sandbox up --standby`, on a PostgreSQL of their own."""

import contextlib
import secrets
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec

from yarn_gpu.base.files import private_folder, write_private
from yarn_gpu.protocol.rpc.endpoint import read_endpoint
from yarn_gpu_scheduler.api.server import PUBLIC_CLIENT_FILE
from yarn_gpu_scheduler.config.file import Config
from yarn_gpu_scheduler.config.loading import load_config
from yarn_gpu_scheduler.operations.stored_state import replace_operator_token
from yarn_gpu_scheduler.state.host import Host
from yarn_gpu_scheduler.state.lease import Lease
from yarn_gpu_scheduler.state.store import connect_database
from yarn_gpu_scheduler.tools.sandbox.daemons import Daemons
from yarn_gpu_scheduler.tools.sandbox.folders import Layout
from yarn_gpu_scheduler.tools.sandbox.ports import LOOPBACK, free_ports
from yarn_gpu_scheduler.tools.sandbox.postgres import Postgres

# Each is the name of a daemon, of its state folder and of its configuration file.
SCHEDULERS = ("scheduler-1", "scheduler-2")


def start_pair(
    layout: Layout, config: Mapping[str, object], start: Callable[[str, Mapping[str, object]], None]
) -> None:
    """Start PostgreSQL and both schedulers, and wait until one serves and the other stands by.

    What they share is in the folder that a lone scheduler would have. So commands still find the
    sandbox after either one's own folder has been deleted.
    """
    daemons, ports, shared = Daemons(layout), free_ports(), private_folder(layout.scheduler_state)
    postgres = Postgres(layout.postgres, next(ports))
    postgres.start(daemons)
    if not (key_file := shared / "state.key").exists():
        write_private(key_file, secrets.token_hex().encode())
    config = {
        "job_root": str(shared / "job-folders"),
        **config,
        "state_url": postgres.url(),
        "state_key_file": str(key_file),
    }
    addresses = {name: f"{LOOPBACK}:{next(ports)}" for name in SCHEDULERS}
    # `doctor` examines the sandbox by this file, and finds the client file in its `state_dir`.
    keys = config | {"listen": addresses[SCHEDULERS[0]], "state_dir": str(shared)}
    write_private(path := layout.root / "scheduler.yaml", msgspec.json.encode(keys))
    _forget_addresses(load_config(path))
    for name, address in addresses.items():
        start(name, config | {"listen": address, "state_dir": str(layout.root / name)})
    files = [layout.root / name / "client.yaml" for name in SCHEDULERS]
    daemons.wait_until(lambda: all(map(_names_both, files)), "its schedulers", SCHEDULERS[0])
    for name in (PUBLIC_CLIENT_FILE, "client.yaml"):
        shutil.copy(files[0].with_name(name), shared)


def describe(layout: Layout) -> list[str]:
    """Say how to try a failover."""
    daemons = Daemons(layout)
    running = {name: process.pid for name in SCHEDULERS if (process := daemons.process(name))}
    return [
        *(
            f"  {name} has pid {pid}, and {layout.root / name}.yaml"
            for name, pid in running.items()
        ),
        "`yarn-gpu doctor` says which is active. Kill that one to see the other take over.",
    ]


def _forget_addresses(config: Config) -> None:
    """Drop the old ports and token. Another program may have the ports, and have seen the token."""
    with contextlib.closing(connect_database(config)) as database:
        if database.format():
            replace_operator_token(config)
            lease = Lease(database, Host(), None)
            for seen in lease.schedulers():
                lease.withdraw(seen.scheduler)


def _names_both(client_file: Path) -> bool:
    return client_file.exists() and len(read_endpoint(client_file).addresses) == len(SCHEDULERS)
