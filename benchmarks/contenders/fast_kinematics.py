"""``fast_kinematics``, which gives Jacobians on a GPU."""

from __future__ import annotations

from benchmarks.contenders import Entry, damped, import_peer, ours
from ee_control import Kinematics


def jacobian(robot, device):
    # On the wrong torch it can end the process. Our backend tries it in a subprocess first.
    ours.build(Kinematics, "fast_kinematics", robot, device)
    library = import_peer("fast_kinematics")

    def prepare(commands):
        rows, flat = len(commands.q), commands.q.view(-1)
        model = library.FastKinematics(str(robot.urdf), rows, robot.chain.tip)
        return Entry(lambda: model.jacobian_mixed_frame_pytorch(flat).view(rows, -1, 6).mT)

    return prepare


def one_step(robot, device):
    prepare_jacobian = jacobian(robot, device)

    def prepare(commands):
        call = prepare_jacobian(commands).call
        return Entry(lambda: damped.one_step(commands.q, call(), commands.delta))

    return prepare
