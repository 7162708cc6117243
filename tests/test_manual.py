"""The README and the manual: every code block runs, and every link leads somewhere."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import ee_control
import ee_control.maniskill as plugin
from ee_control.control import parameters, term
from tests.support import many_envs
from tests.support.selection import slow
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
@slow
def test_the_code_blocks_run_in_order(page, tmp_path, monkeypatch):
    for folder in ("benchmarks", "envs", "examples"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    plugin.allow_missing_vulkan()
    many_envs.undo_afterwards(monkeypatch)
    # The contributor's term declares itself.
    monkeypatch.setattr(term, "TERMS", list(term.TERMS))
    monkeypatch.setattr(parameters, "SETTINGS", dict(parameters.SETTINGS))
    names = {}
    runners = {"python": lambda code: exec(code, names), "sh": run_shell, "json": json.loads}
    for language, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        runners[language](code)


@needs_release("3.0.1", "all that the manual's examples use")
@slow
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


@slow  # CI installs MkDocs after the quick tests.
def test_the_site_has_the_generated_reference(tmp_path):
    pytest.importorskip("mkdocstrings")
    build = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    page = (tmp_path / "reference/index.html").read_text(encoding="utf-8")
    for module in (ee_control, plugin):
        for name in module.__all__:
            assert f'id="{module.__name__}.{name}"' in page
    for generated in ("Applies to", "collision_margin", "--policies FILE"):
        assert generated in page


WITH_SMOOTHING = """
import gymnasium as gym, torch, ee_control, ee_control.maniskill as plugin
from ee_control.control.settings import as_markdown

assert "`smoothing`" in as_markdown()
plugin.allow_cpu_batches()
plugin.configure("torch")
env = gym.make("PickCube-v1", obs_mode="state", control_mode="pd_ee_delta_pose", num_envs=2)
env = env.unwrapped
env.reset(seed=0)
arm, up = env.agent.controller.controllers["arm"], torch.tensor([[0, 0, 0.5, 0, 0, 0, 1]] * 2)
q, plain = arm.qpos.clone(), arm.export()
arm.configure(smoothing=ee_control.PerEnv(torch.tensor([0.75, 0.0])))
arm.export().save("arm.json")
loaded = ee_control.ActionController.load("arm.json", "torch")
env.step(up)
change = plain.step(q, up[:, :6], plain.reset(q))[0] - q
assert torch.allclose(arm._target_qpos, q + torch.tensor([[0.25], [1]]) * change, atol=1e-5)
assert torch.allclose(arm._target_qpos, loaded.step(q, up[:, :6], loaded.reset(q))[0], atol=1e-5)

saved = env.get_state_dict()
env.step(up)
second = arm._target_qpos
env.step(up)
env.set_state_dict(saved)
env.step(up)
assert torch.allclose(arm._target_qpos, second, atol=1e-5)
env.reset(options={"env_idx": torch.tensor([0])})
kept = env.get_state_dict()["controller"]["arm"]["smoothed"]
assert torch.equal(kept[0], arm.qpos[0]) and torch.allclose(kept[1], second[1], atol=1e-5)
"""


@needs_release("3.0.1", "all that the manual's examples use")
@slow
def test_the_contributors_stateful_feature_is_one_file(tmp_path):
    package = shutil.copytree(Path(ee_control.__file__).parent, tmp_path / "ee_control")
    code = BLOCK.search(PAGES[1].read_text(encoding="utf-8"))[2]
    (package / "control" / "terms" / "smoothing.py").write_text(code, encoding="utf-8")
    variables = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-c", WITH_SMOOTHING], check=True, cwd=tmp_path, env=variables)


def test_every_public_name_has_a_docstring():
    for module in (ee_control, plugin):
        for name in module.__all__:
            thing = getattr(module, name)
            members = [x for key, x in vars(thing).items() if key[0] != "_" and callable(x)]
            for each in (thing, *members):
                assert each.__doc__ and not each.__doc__.startswith(f"{name}("), (name, each)
