"""The newest pytorch-kinematics, in the same process as the release that ManiSkill pins."""

from __future__ import annotations

import importlib
import io
import sys
from contextlib import contextmanager, redirect_stderr
from functools import partial

import torch

from benchmarks import contenders
from benchmarks.contenders import Entry, Missing, damped

_PACKAGE = "pytorch_kinematics"
_newest_modules = {}


def folder():
    return contenders.PEERS_FOLDER / "pytorch-kinematics"


def _take_modules():
    names = [name for name in sys.modules if name.split(".")[0] == _PACKAGE]
    return {name: sys.modules.pop(name) for name in names}


@contextmanager
def _newest():
    """Gives the package's name to the newest release: torch.compile finds modules by name."""
    if not (folder() / _PACKAGE).is_dir():
        raise Missing(
            "Its newest release is not installed. scripts/benchmark.sh installs the peers."
        )
    pinned = _take_modules()
    sys.modules.update(_newest_modules)
    sys.path.insert(0, str(folder()))
    try:
        yield importlib.import_module(_PACKAGE)
    finally:
        sys.path.remove(str(folder()))
        _newest_modules.update(_take_modules())
        sys.modules.update(pinned)


def _load(robot, device):
    with _newest() as pk, redirect_stderr(io.StringIO()):  # It lists each tag that it ignores.
        chain = pk.build_serial_chain_from_urdf(robot.urdf.read_bytes(), robot.chain.tip)
        return pk, chain.to(device=device)


def _compile(function):
    torch.compiler.reset()  # Earlier robots would count toward the limit on recompiling.
    return torch.compile(function, fullgraph=True, dynamic=True)


def jacobian(robot, device, compiled=False):
    function = _load(robot, device)[1].jacobian_tensor
    function = _compile(function) if compiled else function
    return lambda commands: Entry(partial(function, commands.q), turn=_newest)


def one_step(robot, device, compiled=False):
    chain = _load(robot, device)[1]

    def step(q, delta):
        return damped.one_step(q, chain.jacobian_tensor(q), delta)

    function = _compile(step) if compiled else step
    return lambda commands: Entry(partial(function, commands.q, commands.delta), turn=_newest)


def ik(robot, device):
    pk, chain = _load(robot, device)

    def prepare(commands):
        solver = pk.PseudoInverseIK(
            chain,
            pos_tolerance=damped.TOLERANCE_M,
            rot_tolerance=damped.TOLERANCE_RAD,
            max_iterations=damped.MAX_ITERATIONS,
            regularlization=1e-6,  # With its default, a five-joint arm's system is singular.
            early_stopping_any_converged=True,
            retry_configs=commands.q[:1],
        )
        solver.initial_config = commands.q[:, None]  # Its constructor refuses a start per row.
        goal = pk.Transform3d(pos=commands.goal[:, :3], rot=commands.goal[:, 3:], device=device)
        return Entry(partial(solver.solve, goal), lambda found: found.solutions[:, 0], _newest)

    return prepare


def global_ik(robot, device, within_m, within_rad):
    """With four starts for each pose. More would solve more, and take longer in proportion."""
    pk, chain = _load(robot, device)
    limits = torch.tensor([robot.chain.lower, robot.chain.upper], device=device).T

    def best(found):
        start = (found.err_pos + found.err_rot - found.converged.float()).nan_to_num(9).argmin(1)
        return found.solutions[torch.arange(len(start)), start]

    def prepare(pose):
        torch.manual_seed(0)
        solver = pk.PseudoInverseIK(
            chain,
            pos_tolerance=within_m,
            rot_tolerance=within_rad,
            num_retries=4,
            regularlization=1e-6,  # With its default, one singular row in thousands stops them all.
            joint_limits=limits,
            early_stopping_any_converged=True,
        )
        goal = pk.Transform3d(pos=pose[:, :3], rot=pose[:, 3:], device=device)
        return Entry(partial(solver.solve, goal), best, _newest)

    return prepare
