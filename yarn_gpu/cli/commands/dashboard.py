import html
import webbrowser

import click

from yarn_gpu.base.files import home, private_folder, write_private
from yarn_gpu.cli import options
from yarn_gpu.cli.connection import Invocation, with_invocation
from yarn_gpu.errors import YarnGpuError
from yarn_gpu.v1.dashboard_pb2 import CreateLoginRequest
from yarn_gpu.v1.dashboard_pb2_grpc import DashboardServiceStub


@click.command("dashboard")
@options.job_argument("job_id", metavar="[JOB]", required=False)
@click.option("--open", "open_it", is_flag=True, help="Open the link in a browser too.")
@with_invocation
def command(cli: Invocation, job_id: str | None, open_it: bool) -> None:
    """Print a link that signs a browser in to the dashboard, at a job or a sweep if given."""
    cli.start_new_scheduler()
    create = cli.client.stub(DashboardServiceStub).CreateLogin
    try:
        login = cli.client.unary(create, CreateLoginRequest(job_id=job_id or ""))
    except YarnGpuError as error:
        if error.reason != "NOT_A_JOB":
            raise
        login = cli.client.unary(create, CreateLoginRequest(sweep_id=job_id or ""))
    cli.show(login, lambda _: [login.link])
    if not cli.as_json:
        cli.note(
            f"It signs one browser in as you, within {login.valid_s // 60} minutes. "
            "Do not pass it on."
        )
        if login.certificate_sha256:
            cli.note(
                "The certificate is self-signed, so the browser will warn. Go on only if it shows "
                f"this SHA-256 fingerprint: {login.certificate_sha256}"
            )
        cli.warn(login.warnings)
    if open_it and not webbrowser.open(_page_leading_to(login.link)):
        cli.note("No browser was found here. Open the link yourself.")


def _page_leading_to(link: str) -> str:
    """Hide the link in a private file, because every account can read a browser's arguments."""
    path = private_folder(home() / "dashboard") / "sign-in.html"
    target = html.escape(link)
    page = f'<meta http-equiv="refresh" content="0; url={target}"><a href="{target}">Sign in</a>'
    write_private(path, page.encode())
    return path.as_uri()
