import html
import webbrowser

import click

from yarn_gpu.base import output
from yarn_gpu.base.files import private_folder, write_private
from yarn_gpu.base.home import home
from yarn_gpu.cli import connection, options
from yarn_gpu.errors import YarnGpuError
from yarn_gpu.protocol.plain import to_plain
from yarn_gpu.v1.dashboard_pb2 import CreateLoginRequest
from yarn_gpu.v1.dashboard_pb2_grpc import DashboardServiceStub


@click.command("dashboard")
@click.argument(
    "job_id",
    metavar="[JOB]",
    required=False,
    callback=options.text,
    shell_complete=options.complete_job,
)
@click.option("--open", "open_it", is_flag=True, help="Open the link in a browser too.")
@options.local
@options.as_json
def command(job_id: str | None, open_it: bool, local: bool, as_json: bool) -> None:
    """Print a link that signs a browser in to the dashboard, at a job or a sweep if given."""
    with connection.connect(local=local, start=True) as client:
        create = client.stub(DashboardServiceStub).CreateLogin
        try:
            login = client.unary(create, CreateLoginRequest(job_id=job_id or ""))
        except YarnGpuError as error:
            if error.reason != "NOT_A_JOB":
                raise
            login = client.unary(create, CreateLoginRequest(sweep_id=job_id or ""))
    if as_json:
        output.json_document(to_plain(login))
    else:
        output.show([login.link])
        output.note(
            f"It signs one browser in as you, within {login.valid_s // 60} minutes. "
            "Do not pass it on."
        )
        if login.certificate_sha256:
            output.note(
                "The certificate is self-signed, so the browser will warn. Go on only if it shows "
                f"this SHA-256 fingerprint: {login.certificate_sha256}"
            )
        for warning in login.warnings:
            output.note(f"Warning: {warning}")
    if open_it and not webbrowser.open(_page_leading_to(login.link)):
        output.note("No browser was found here. Open the link yourself.")


def _page_leading_to(link: str) -> str:
    """Hide the link in a private file, because every account can read a browser's arguments."""
    path = private_folder(home() / "dashboard") / "sign-in.html"
    target = html.escape(link)
    page = f'<meta http-equiv="refresh" content="0; url={target}"><a href="{target}">Sign in</a>'
    write_private(path, page.encode())
    return path.as_uri()
