import re
import subprocess

import pytest
from harness import ROOT
from manual.pages import PAGES


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_and_the_index_list_every_page():
    readme, index = (ROOT / "README.md").read_text(), (ROOT / "docs/README.md").read_text()
    names = {page.name for page in (ROOT / "docs").glob("*.md")} - {"README.md"}
    assert {name for name in names if f"(docs/{name})" not in readme} == set()
    assert {name for name in names if f"({name})" not in index} == set()


def test_every_page_that_the_source_names_exists():
    folders = ["benchmarks", "deploy", "examples", "proto", "scheduler", "yarn_gpu"]
    search = ["git", "grep", "-ohE", r"docs/[a-z-]+\.md", "--", *folders]
    named = set(subprocess.check_output(search, cwd=ROOT, text=True).split())
    assert {path for path in named if not (ROOT / path).exists()} == set()


def test_the_architecture_has_one_row_for_each_folder():
    page = (ROOT / "docs/architecture.md").read_text()
    rows = re.findall(r"^\| `(.*?)` \|", page, re.MULTILINE)
    packages = {"S": ROOT / "scheduler/yarn_gpu_scheduler", "yarn_gpu": ROOT / "yarn_gpu"}
    folders = [
        f"{name}/{marker.parent.name}"
        for name, package in packages.items()
        for marker in package.glob("*/__init__.py")
    ]
    assert sorted(rows) == sorted(folders)
