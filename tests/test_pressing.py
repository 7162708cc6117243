"""Force control without a simulator: the damper of a pressing axis, the tool's axes, and the action
of the variable impedance mode. The references are Pinocchio's dynamics and SciPy's rotations."""

import math

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from benchmarks.reference import as_array, join_pose, split_pose
from ee_control import ActionController, Chain, EEControlError, ImpedanceController, PerEnv
from tests.support import robots
from tests.support.dynamics import ReferenceDynamics
from tests.support.robots import PANDA_URDF
from tests.support.selection import sampled, slow

pytestmark = [sampled, pytest.mark.filterwarnings("ignore:The stiffness or damping_ratio is more")]

VARIABLE = "variable_impedance_ee_delta_pose"
PRESSING = {"stiffness": (1000, 1000, 0, 20, 20, 20), "feedforward_wrench": (0, 0, 5, 0, 0, 0)}


@pytest.fixture(scope="module")
def reference(panda):
    return ReferenceDynamics(PANDA_URDF, panda)


def turned(rotation, twists):
    return np.hstack([rotation.apply(twists[:, :3]), rotation.apply(twists[:, 3:])])


@pytest.mark.parametrize(("speed", "period_s"), [(None, 0.01), (0.05, 0.01), (0.005, 0.001)])
def test_a_free_hand_presses_on_at_the_approach_speed(panda, reference, speed, period_s):
    controller = ImpedanceController(
        panda, "torch", approach_speed=speed, control_period=period_s, **PRESSING
    )
    q = robots.near_rest(2, 0.1)
    path, qd = reference.simulate(controller, q, join_pose(reference.pose(q)), 100, period_s)
    velocity = (reference.jacobian(path[-1]) @ qd[:, :, None])[:, 2, 0]
    np.testing.assert_allclose(velocity, speed or 0.025, rtol=0.05)


def test_only_a_force_that_the_spring_cannot_hold_changes_the_damper(panda):
    stiffness = torch.tensor([[1000.0, 20]]).repeat(4, 1)
    stiffness[:, 0] = torch.tensor([1000, 100, 99.9, 50])
    inputs = robots.near_rest(1), 0.2 * torch.randn(7), torch.tensor([0.6, 0, 0.2, 0, 1, 0, 0])
    settings = {**PRESSING, "stiffness": PerEnv(stiffness)}
    damped, undamped = (
        ImpedanceController(panda, "torch", approach_speed=x, **settings).solve(*inputs).wrench
        for x in (None, math.inf)
    )
    change = (damped - undamped).norm(dim=1)
    assert change[:2].tolist() == [0, 0]
    assert 0 < change[2] < 0.02 * change[3]


@pytest.mark.parametrize("robot", ["panda", "so100"])
def test_no_gains_and_no_force_make_a_period_unstable(robot):
    """A step of semi-implicit Euler is stable if ``M⁻¹ (K dt² + 2 D dt)`` stays under 4."""
    path = PANDA_URDF if robot == "panda" else robots.maniskill_urdf("so100/so100.urdf")
    if not path.exists():
        pytest.skip("this ManiSkill has no SO-100")
    chain = Chain.from_urdf(path, "panda_hand_tcp" if robot == "panda" else "Fixed_Jaw_tip")
    rows, joints, reference = 300, len(chain.joint_names), ReferenceDynamics(path, chain)
    gains = 10 ** (5 * torch.rand(rows, 6).double()) * (torch.rand(rows, 6) > 0.3)
    controller = ImpedanceController(
        chain,
        "torch",
        dtype=gains.dtype,
        stiffness=PerEnv(gains),
        damping_ratio=PerEnv(3 * torch.rand(rows, 6).double()),
        feedforward_wrench=PerEnv(100 * torch.randn(rows, 6).double()),
    )
    q = robots.anywhere(chain, rows).double()
    jacobian, (position, rotation) = reference.jacobian(q), reference.pose(q)

    def torques(qd, twist):
        pose = join_pose(
            (position + twist[:3], Rotation.from_rotvec(twist[3:]) * rotation), q.dtype
        )
        return np.einsum("rij,ri->rj", jacobian, controller.solve(q, qd, pose).wrench)

    still, units = torch.zeros(joints).double(), torch.eye(joints).double()
    rest = torques(still, np.zeros(6))
    damping = np.stack([rest - torques(qd, np.zeros(6)) for qd in units], axis=2)
    springs = np.stack([(torques(still, x) - rest) / 1e-4 for x in 1e-4 * np.eye(6)], axis=2)
    step = np.linalg.solve(reference.mass_matrix(q), 1e-4 * springs @ jacobian + 0.02 * damping)
    rates = np.linalg.eigvals(step).real
    assert rates.min() > -1e-4 and 3 < rates.max() < 3.7


@pytest.mark.parametrize("mode", ["impedance", "osc"])
def test_equal_gains_in_the_tools_axes_turn_only_the_feedforward_wrench(panda, reference, mode):
    q, qd = robots.near_rest(5, 0.5), 0.2 * torch.randn(5, 7)
    pose, wrench = join_pose(reference.pose(q + 0.02)), np.array([[1, -2, 3, 0.1, 0.2, -0.3]] * 5)
    in_base = PerEnv(torch.tensor(turned(reference.pose(q)[1], wrench)).float())
    ours = ImpedanceController(
        panda, "torch", mode=mode, compliance_frame="tool", feedforward_wrench=wrench[0]
    ).solve(q, qd, pose)
    same = ImpedanceController(panda, "torch", mode=mode, feedforward_wrench=in_base)
    for name in ("torque", "wrench"):
        expected = getattr(same.solve(q, qd, pose), name)
        torch.testing.assert_close(getattr(ours, name), expected, rtol=0, atol=2e-3)


@pytest.mark.parametrize("frame", ["tool", "base"])
def test_an_action_gives_each_axis_its_stiffness_and_force(panda, reference, backend, frame):
    tool = Rotation.from_rotvec([0.3, -0.5, 0.2])
    controller = ActionController(
        panda,
        backend,
        mode=VARIABLE,
        gravity=(0, 0, 0),
        stiffness=(200, 4),
        max_feedforward_force=8,
        feedforward_wrench=(1, 0, 0, 0, 0.1, 0),
        compliance_frame=frame,
        tool_offset=(0, 0, 0, *np.roll(tool.as_quat(), 1)),
    )
    q, action = robots.near_rest(20, 0.2), 2.6 * torch.rand(20, 15) - 1.3
    action[:, :6] *= 0.2
    torque = controller.step(q, action, controller.reset(q), torch.zeros(7))[0]

    own = as_array(action).clip(-1, 1)
    axes = reference.pose(q)[1] * tool if frame == "tool" else Rotation.identity(20)
    error = turned(axes.inv(), own[:, :6] * np.repeat([0.05, 0.5], 3))
    wrench = np.repeat([200, 4], 3) * (1 + own[:, 6:12]) * error + [1, 0, 0, 0, 0.1, 0]
    wrench[:, :3] += 8 * own[:, 12:]
    expected = np.einsum("rij,ri->rj", reference.jacobian(q), turned(axes, wrench))
    np.testing.assert_allclose(torque, expected, atol=1e-3)


@pytest.mark.parametrize("frame", ["tool", "base"])
def test_a_held_goal_follows_the_hand_only_along_axes_without_stiffness(panda, reference, frame):
    controller = ActionController(panda, "torch", mode=VARIABLE, compliance_frame=frame)
    q, limp, still = robots.near_rest(4, 0.3), torch.zeros(15), torch.zeros(7)
    limp[[8, 9]] = -1
    state = controller.step(q, limp, controller.reset(q), still)[1]
    moved = q + 0.1 * torch.randn(4, 7)
    goal = controller.step(moved, torch.zeros(15), state, still)[1]["goal"]

    (position, rotation), hand = split_pose(goal), reference.pose(moved)
    axes = hand[1] if frame == "tool" else Rotation.identity(4)
    error = np.hstack([position - hand[0], (rotation * hand[1].inv()).as_rotvec()])
    expected = turned(axes.inv(), as_array(reference.delta(moved, q))) * [1, 1, 0, 0, 1, 1]
    np.testing.assert_allclose(turned(axes.inv(), error), expected, atol=1e-5)


@slow
def test_gradients_reach_the_stiffness_and_the_force(backend):
    chain = Chain.from_urdf(PANDA_URDF, "panda_link4")
    controller = ActionController(
        chain, backend, dtype=torch.float64, mode=VARIABLE, compliance_frame="tool"
    )
    q, action = robots.near_rest(2, 0.1).double()[:, :4], 0.2 * torch.rand(2, 15).double()
    action[1, 8], action[1, 14] = -0.95, 0.2  # It presses, and the two dampers blend.
    state, qd = controller.reset(q), 0.1 * torch.randn_like(q)
    assert torch.autograd.gradcheck(
        lambda q, action, qd: controller.step(q, action, state, qd)[0],
        [x.requires_grad_() for x in (q, action, qd)],
        fast_mode=True,
    )


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"compliance_frame": "world"}, "must be 'base' or 'tool'"),
        ({"approach_speed": 0}, "must be a positive number"),
        ({"mode": "osc", "approach_speed": 0.1}, "cannot honour approach_speed"),
        ({"max_feedforward_force": 5}, "is for torque modes"),
        ({"mode": "variable_impedance"}, "Valid choices: 'osc', 'impedance'"),
    ],
)
def test_bad_settings_are_named(panda, settings, words):
    with pytest.raises(EEControlError, match=words):
        ImpedanceController(panda, "torch", **settings)
