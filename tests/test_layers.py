"""Each layer imports only itself and the layers before it."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import ee_control
from tests.support.selection import slow

PACKAGE = Path(ee_control.__file__).parent
LAYERS = [
    *("errors", "processes", "cache", "robot", "program", "mechanics", "control", "backends"),
    *("machine", "tensors", "kinematics", "controller", "ik", "planning", "dynamics", "impedance"),
    *(
        "stateful",
        "action_format",
        "action_file",
        "action_controller",
        "jerk_limiter",
        "set_points",
    ),
    *("__init__", "maniskill", "cli", "__main__"),
]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"), feature_version=(3, 9))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "relative imports would escape this test"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize(
    "layer",
    sorted(PACKAGE.glob("*.py")) + sorted(PACKAGE.glob("*/__init__.py")),
    ids=lambda p: str(p.relative_to(PACKAGE)),
)
def test_imports_point_one_way(layer):
    is_folder = layer.parent != PACKAGE
    name = layer.parent.name if is_folder else layer.stem
    for path in layer.parent.rglob("*.py") if is_folder else [layer]:
        for package, *inside in imports_of(path):
            if package in ("mani_skill", "sapien"):
                assert name == "maniskill", path
            if package == "ee_control":
                imported = inside[0] if inside and inside[0] in LAYERS else "__init__"
                assert LAYERS.index(imported) <= LAYERS.index(name), (path, imported)


def test_one_folder_touches_the_physics_system():
    for path in PACKAGE.rglob("*.py"):
        nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if any(isinstance(node, ast.Attribute) and node.attr == "px" for node in nodes):
            assert path.parent == PACKAGE / "maniskill" / "simulator", path


@pytest.mark.parametrize("folder", ["benchmarks", "envs", "examples"])
def test_nothing_else_imports_the_tests_or_the_command(folder):
    for path in (Path(__file__).parents[1] / folder).rglob("*.py"):
        for name in imports_of(path):
            assert name[0] != "tests" and name[:2] != ["ee_control", "cli"], path


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_the_core_imports_no_simulator():
    done = run_python("import sys, ee_control; print(*sys.modules)")
    loaded = set(done.stdout.split())
    assert "ee_control" in loaded
    assert not loaded & {"mani_skill", "sapien", "gymnasium", "scipy", "pytorch_kinematics"}


@slow
def test_without_maniskill_the_demo_says_what_to_install():
    done = run_python(
        "import sys; sys.modules['mani_skill'] = sys.modules['gymnasium'] = None\n"
        "from ee_control.cli import main; sys.exit(main(['demo']))"
    )
    assert done.returncode == 1
    assert '"maniskill" extra' in done.stderr
    assert "Traceback" not in done.stderr
