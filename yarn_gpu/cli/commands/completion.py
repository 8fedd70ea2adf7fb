import click

from yarn_gpu.base import output
from yarn_gpu.cli import completion


@click.command("completion")
@click.argument("shell", type=click.Choice(completion.SHELLS))
@click.pass_context
def command(context: click.Context, shell: str) -> None:
    """Print a script that has Tab complete commands, flags and jobs.

    \b
    bash, in ~/.bashrc:                eval "$(yarn-gpu completion bash)"
    zsh, in ~/.zshrc after compinit:   eval "$(yarn-gpu completion zsh)"
    fish, in its config.fish:          yarn-gpu completion fish | source
    """
    output.verbatim([completion.script(context.find_root().command, shell)])
