import asyncio
import re

import click

from yarn_gpu.base import output
from yarn_gpu.cli import following, options
from yarn_gpu.cli.connection import Invocation, with_invocation
from yarn_gpu.cli.render import jobs as render_jobs
from yarn_gpu.client.forwarding import PortForward
from yarn_gpu.v1.debug_pb2 import OpenTunnelRequest

_PORTS = re.compile(r"(?:([0-9]{0,5}):)?([0-9]{1,5})")


def _ports(_context: click.Context, _parameter: object, text: str) -> tuple[int | None, int]:
    match = _PORTS.fullmatch(text)
    if not match or int(match[1] or 0) > 65535 or not 0 < int(match[2]) <= 65535:
        raise click.BadParameter("write ports up to 65535 and no host, as in 6006 or 8000:6006.")
    return None if match[1] is None else int(match[1] or 0), int(match[2])


@click.command("port-forward")
@options.job
@click.argument("ports", metavar="[LOCAL:]PORT", callback=_ports)
@options.one_worker
@with_invocation
def command(
    cli: Invocation, job_id: str, ports: tuple[int | None, int], role: str, worker: int
) -> None:
    """Reach a server in your job, such as TensorBoard, at a port of this machine.

    It prints the address, and runs until Ctrl-C or the job's end. Only your own account can
    connect. LOCAL is by default PORT if that is free, and 0 takes any free port.
    """
    local_port, port = ports

    def listening(taken: int) -> None:
        url = f"http://127.0.0.1:{taken}"
        if cli.as_json:
            output.json_line({"port": taken, "url": url})
        else:
            output.show([url])

    request = OpenTunnelRequest(job_id=job_id, role=role, worker=worker, port=port)
    forward = PortForward(cli.client, request, listening=listening, note=cli.note)
    job = asyncio.run(forward.run(local_port))
    cli.note("\n".join(render_jobs.headline(job)))
    raise click.exceptions.Exit(following.exit_code(job))
