"""The README and the manual: every code block runs, and every link leads somewhere."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ee_control
import ee_control.maniskill as plugin
from benchmarks.support import many_envs
from ee_control import Controller, Kinematics, PerEnv
from ee_control.control import settings
from tests.support import robots
from tests.support.sim import needs_release

ROOT = Path(__file__).parents[1]
MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *MANUAL]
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
    many_envs.undo_afterwards(monkeypatch)
    names = {}
    runners = {"python": lambda code: exec(code, names), "sh": run_shell, "json": json.loads}
    for language, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        runners[language](code)


@needs_release("3.0.1", "all that the manual's examples use")
def test_the_first_example_needs_nothing_else_in_its_process():
    code = BLOCK.search(PAGES[0].read_text(encoding="utf-8"))[2]
    code += """
env.reset(seed=0)
assert env.step(env.action_space.sample())[0].shape == (16, 42)
assert env.unwrapped.agent.controller.controllers["arm"].backend == "fused"
"""
    subprocess.run([sys.executable, "-c", code], check=True)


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
    assert all(f"(docs/{page.name})" in PAGES[0].read_text(encoding="utf-8") for page in MANUAL)


def test_the_site_has_the_generated_reference(tmp_path):
    pytest.importorskip("mkdocstrings")
    build = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    page = (tmp_path / "reference/index.html").read_text(encoding="utf-8")
    for module in (ee_control, plugin):
        for name in module.__all__:
            assert f'id="{module.__name__}.{name}"' in page
    for generated in ("Applies to", "collision_margin", "--policies MODULE"):
        assert generated in page


def test_the_contributors_term_needs_only_to_be_listed(panda, backend, monkeypatch):
    names = {}
    exec(BLOCK.search(PAGES[1].read_text(encoding="utf-8"))[2], names)
    monkeypatch.setitem(settings.TERMS, "floor", names["Floor"])
    monkeypatch.setitem(settings.DEFAULTS, "floor", None)
    floors, down = torch.tensor([0.1, 0.15, torch.nan]), torch.tensor([0, 0, -0.1, 0, 0, 0])
    targets = Controller(panda, backend, floor=PerEnv(floors)).step(robots.PANDA_REST, down)
    assert torch.allclose(Kinematics(panda, "torch").pose(targets)[:2, 2], floors[:2], atol=1e-4)
    assert torch.equal(targets[2], robots.PANDA_REST)


def test_every_public_name_has_a_docstring():
    for module in (ee_control, plugin):
        for name in module.__all__:
            thing = getattr(module, name)
            members = [x for key, x in vars(thing).items() if key[0] != "_" and callable(x)]
            for each in (thing, *members):
                assert each.__doc__ and not each.__doc__.startswith(f"{name}("), (name, each)
