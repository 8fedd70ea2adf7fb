import os
import shlex

import click

from yarn_gpu.base import output
from yarn_gpu.base.files import home, private_folder
from yarn_gpu.cli import options
from yarn_gpu.client import discovery
from yarn_gpu.protocol import passed_variables
from yarn_gpu.protocol.rpc.endpoint import read_endpoint


@click.group("sandbox")
def command() -> None:
    """Run a small cluster with simulated GPUs on this machine."""


@command.command()
@click.option("--nodes", type=click.IntRange(1), default=2, show_default=True, metavar="N")
@click.option(
    "--gpus",
    type=click.IntRange(0),
    default=4,
    show_default=True,
    metavar="N",
    help="Simulated GPUs on each node.",
)
@click.option(
    "--datanodes",
    type=click.IntRange(1),
    metavar="N",
    help="DataNodes of HDFS, which keeps each block on up to 3 of them.  [default: 1]",
)
@click.option(
    "--hadoop", metavar="VERSION", callback=options.text, help="The Hadoop release to run."
)
@click.option("--no-hadoop", is_flag=True, help="Use local processes, which need no Java.")
@click.option("--standby", is_flag=True, help="Start PostgreSQL too, and a standby scheduler.")
@click.option("--kerberos", is_flag=True, help="Start a KDC too, and a secure Hadoop.")
@click.option(
    "--token-lifetime",
    metavar="DURATION",
    callback=options.text,
    help="With --kerberos, how long delegation tokens last.  [default: 7d]",
)
@click.option(
    "--trust-all-users",
    is_flag=True,
    help="Go on although this machine's other accounts, or users with tokens, could act as you.",
)
@options.as_json
def up(
    nodes: int,
    gpus: int,
    datanodes: int | None,
    hadoop: str | None,
    no_hadoop: bool,
    standby: bool,
    kerberos: bool,
    token_lifetime: str | None,
    trust_all_users: bool,
    as_json: bool,
) -> None:
    """Start the sandbox. Later commands use it."""
    for name, given in (("hadoop", hadoop), ("kerberos", kerberos), ("datanodes", datanodes)):
        if given and no_hadoop:
            raise click.UsageError(f"Give --{name} or --no-hadoop, not both.")
    if token_lifetime and not kerberos:
        raise click.UsageError("--token-lifetime needs --kerberos.")
    from yarn_gpu_scheduler.tools import sandbox

    version = None if no_hadoop else hadoop or sandbox.DEFAULT_HADOOP
    private_folder(home())
    sandbox.up(
        discovery.sandbox_folder(),
        nodes=nodes,
        gpus=gpus,
        datanodes=datanodes or 1,
        standby=standby,
        hadoop=version,
        kerberos=sandbox.Kerberos.with_tokens_of(token_lifetime) if kerberos else None,
        trust_all_users=trust_all_users,
        env=passed_variables.for_sandbox(),
        progress=output.note,
    )
    address = read_endpoint(discovery.endpoint_file(discovery.Kind.SANDBOX)).address
    if as_json:
        output.json_document({"address": address, "nodes": nodes, "gpus": gpus, "hadoop": version})
    else:
        output.show(["The sandbox is up. Commands use it until `yarn-gpu sandbox down`."])
    if logins := sandbox.kinit_commands(discovery.sandbox_folder()):
        output.note('To log in, run `eval "$(yarn-gpu sandbox env)"` and then one of:')
        for login in logins:
            output.note(f"  {login}")
    if os.environ.get("YARN_GPU_ADDRESS", "") not in ("", address):
        output.note("Warning: YARN_GPU_ADDRESS names another scheduler. Unset it to use this one.")


@command.command()
@options.as_json
def env(as_json: bool) -> None:
    """Print the shell exports that other Hadoop clients need.

    Use it as: eval "$(yarn-gpu sandbox env)"
    """
    from yarn_gpu_scheduler.tools import sandbox

    variables = sandbox.environment(discovery.sandbox_folder())
    if as_json:
        output.json_document(variables)
    else:
        output.verbatim(f"export {name}={shlex.quote(value)}" for name, value in variables.items())
        logins = sandbox.kinit_commands(discovery.sandbox_folder())
        output.verbatim(f"# To log in: {login}" for login in logins)


@command.command()
@click.option("--delete", is_flag=True, help="Also delete all its jobs and their files.")
@options.as_json
def down(delete: bool, as_json: bool) -> None:
    """Stop the sandbox and its jobs. The next `up` has the jobs and their files again."""
    from yarn_gpu_scheduler.tools import sandbox

    was_up = sandbox.down(discovery.sandbox_folder(), delete=delete, progress=output.note)
    if as_json:
        output.json_document({"was_up": was_up})
    else:
        output.show(["The sandbox is down." if was_up else "No sandbox was up."])
