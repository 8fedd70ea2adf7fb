"""Real Chromium, and plain HTTP, against a scheduler's dashboard."""

import contextlib
import http.client
import json
import shutil
from urllib.parse import urlsplit

from harness import need

from yarn_gpu.v1.dashboard_pb2 import CreateLoginRequest
from yarn_gpu.v1.dashboard_pb2_grpc import DashboardServiceStub

PATIENCE_MS = 120_000
SCREENS = {"laptop": {"width": 1360, "height": 900}, "phone": {"width": 390, "height": 760}}
_FLAGS = (
    "--disable-background-networking",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


@contextlib.contextmanager
def chromium():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    need(program, "Chromium")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_FLAGS)


def login(client, job=""):
    request = CreateLoginRequest(job_id=job)
    return client.unary(client.stub(DashboardServiceStub).CreateLogin, request)


@contextlib.contextmanager
def window(browser, **options):
    """A page with its own cookies. A script error or a security policy violation fails the test."""
    context = browser.new_context(**{"viewport": SCREENS["laptop"], **options})
    context.set_default_timeout(PATIENCE_MS)
    page, faults = context.new_page(), []

    def heard(message):
        # A refused request is also logged as an error, but the tests check refusals themselves.
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            faults.append(message.text)

    page.on("pageerror", lambda error: faults.append(error.stack))
    page.on("console", heard)
    local = ("http://127.0.0.1:", "https://127.0.0.1:", "file:///")
    page.on("request", lambda asked: asked.url.startswith(local) or faults.append(asked.url))
    try:
        yield page
    finally:
        context.close()
        assert not faults


def visit(page, url):
    page.goto(url)
    page.wait_for_selector("main[data-ready]", state="attached")


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def downloaded(button):
    """Press the button, and return the name and the content of what the browser saves."""
    with button.page.expect_download() as download:
        button.click()
    return download.value.suggested_filename, download.value.path().read_bytes()


class Session:
    """What a signed-in page sends."""

    def __init__(self, link):
        parts = urlsplit(link)
        self.address, self.headers = parts.netloc, {"Origin": f"http://{parts.netloc}"}
        answer = self.send("POST", "/session", {"code": parts.fragment.removeprefix("login=")})
        self.cookie = answer.getheader("Set-Cookie")
        self.headers["Cookie"] = self.cookie.partition(";")[0]
        self.headers["X-Session-Key"] = json.load(answer)["key"]

    def send(self, method, path, body=None, **headers):
        """A header given as None is left out."""
        sent = {**self.headers, **{key.replace("_", "-"): value for key, value in headers.items()}}
        connection = http.client.HTTPConnection(self.address, timeout=PATIENCE_MS / 1000)
        connection.request(
            method,
            path,
            body if isinstance(body, bytes | None) else json.dumps(body),
            {"Connection": "close", **{key: value for key, value in sent.items() if value}},
        )
        return connection.getresponse()

    def call(self, name, **fields):
        return json.load(self.send("POST", f"/api/{name}", fields))
