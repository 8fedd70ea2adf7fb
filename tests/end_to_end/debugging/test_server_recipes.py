"""The manual's recipes for TensorBoard and JupyterLab, in Chromium."""

import os
import subprocess
import sys
import urllib.error
import urllib.request

import psutil
import pytest
from browsing import PATIENCE_MS, chromium
from forwards import Forward
from harness import BIN, ROOT, free_port, until
from manual.pages import blocks

pytestmark = [pytest.mark.slow, pytest.mark.extended]

KEY = "5f0c1d7e9a3b4c6d8e2f0a1b3c5d7e9f"
TRAIN = """
import time
from tensorboard.summary import Writer

writer = Writer("runs/first")
for step in range(20):
    writer.add_scalar("loss_of_the_recipe", 1 / (step + 1), step)
writer.flush()
time.sleep(9999)
"""


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("tools")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", prefix], check=True)
    install = [BIN / "uv", "pip", "install", "--quiet", "--python", prefix / "bin/python"]
    subprocess.run([*install, "tensorboard==2.22.0", "jupyterlab==4.7.0"], check=True)
    return prefix


@pytest.fixture
def page():
    with chromium() as browser:
        page = browser.new_page()
        page.set_default_timeout(PATIENCE_MS)
        yield page


def start(cluster, folder, tools, file, secret, usual_port):
    """Submit a recipe as it is written, but on a free port."""
    port = free_port()
    for block in blocks((ROOT / "docs/port-forward.md").read_text()):
        if block.file:
            text = block.text.replace(str(usual_port), str(port))
            if os.geteuid() == 0:
                text = text.replace("jupyter lab", "jupyter lab --allow-root")
            (folder / block.file).write_text(text)
    (folder / "train.py").write_text(TRAIN)
    args = ("submit", folder / file, "--set", f"runtime.installed={tools}")
    return cluster.run(*args, env={secret: KEY}).stdout.strip(), port


def check_closed_to_neighbours(cluster, job, port, path, other_ports=0):
    """Another job on the node is refused at the port, and finds no secret in any arguments."""
    processes = cluster.ranks(job)
    sockets = [each for process in processes for each in process.net_connections()]
    listening = {each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN}
    assert len(listening - {port}) == other_ports
    assert not [process for process in processes if KEY in " ".join(process.cmdline())]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError) as refused:
        opener.open(f"http://127.0.0.1:{port}{path}", timeout=60)
    with refused.value as answer:
        assert answer.code in (403, 404)
        assert KEY not in f"{answer.headers}{answer.read()}"
    assert KEY not in "".join(cluster.lines(job))


def test_tensorboard(cluster, tmp_path, tools, page):
    job, port = start(cluster, tmp_path, tools, "board.yaml", "BOARD_KEY", 6006)
    with Forward(cluster, "train", port) as forward:
        url = f"{forward.url}/{KEY}/"
        until(lambda: "loss" in page.request.get(f"{url}data/plugin/scalars/tags").text())
        page.goto(url)
        page.locator("scalar-card", has_text="loss_of_the_recipe").wait_for()
        page.screenshot(path=tmp_path / "tensorboard.png")
        for path in ("/", "/data/runs"):
            check_closed_to_neighbours(cluster, job, port, path)


def test_jupyterlab(cluster, tmp_path, tools, page):
    job, port = start(cluster, tmp_path, tools, "lab.yaml", "JUPYTER_TOKEN", 8888)
    with Forward(cluster, "lab", port) as forward:
        page.goto(forward.url)
        page.locator("#password_input").fill(KEY)
        page.locator("#login_submit").click()
        page.locator(".jp-LauncherCard[data-category=Notebook]").click()
        page.get_by_text("| Idle").wait_for()
        page.locator(".jp-Notebook .cm-content").fill("import os; os.environ['YARN_GPU_JOB_ID']")
        page.keyboard.press("Shift+Enter")
        page.locator(".jp-OutputArea-output", has_text=job).wait_for()
        page.screenshot(path=tmp_path / "jupyterlab.png")
        # A kernel takes its forks' output at one more port. That needs a key, and sends nothing.
        check_closed_to_neighbours(cluster, job, port, "/api/contents", other_ports=1)
        page.get_by_role("menuitem", name="File").click()
        page.get_by_text("Shut Down", exact=True).last.click()
        page.get_by_role("button", name="Shut Down").click()
        assert forward.process.wait(120) == 0
    assert "Untitled.ipynb" in cluster.run("outputs", "lab").stdout
