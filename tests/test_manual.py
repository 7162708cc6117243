"""The README and the manual: every code block runs, and every link leads somewhere."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import ee_control.maniskill as plugin
from tests.support import many_envs
from tests.support.sim import needs_release

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def run_shell(code):
    # These install and test the checkout, so it is CI's script that runs them.
    scripts = re.findall(r"^scripts/\S+", code, re.MULTILINE)
    assert set(scripts) <= set((ROOT / ".ci/run").read_text().split())
    subprocess.run(["sh", "-ec", re.sub(r"(?m)^scripts/.*", "", code)], check=True)


@needs_release("3.0.1", "all that the manual's examples use")
@each_page
def test_the_code_blocks_run_in_order(page, tmp_path, monkeypatch):
    for folder in ("benchmarks", "envs", "examples"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    plugin.allow_missing_vulkan()
    many_envs.install(monkeypatch, "cpu")
    names = {}
    runners = {"python": lambda code: exec(code, names), "sh": run_shell, "json": json.loads}
    for language, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        runners[language](code)


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", BLOCK.sub("", page.read_text(encoding="utf-8")))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_the_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), (path, anchor)


def test_the_readme_lists_every_page():
    assert all(f"(docs/{page.name})" in PAGES[0].read_text(encoding="utf-8") for page in PAGES[1:])
