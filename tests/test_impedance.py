"""``ImpedanceController`` against robosuite, and in closed loops over Pinocchio's dynamics."""

import math
import pickle
import warnings

import numpy as np
import pytest
import torch

from benchmarks.reference import as_array, join_pose, split_pose
from ee_control import Chain, Controller, EEControlError, ImpedanceController, PerEnv, Sphere
from tests.support import robots
from tests.support.dynamics import ReferenceDynamics
from tests.support.robosuite_osc import robosuites_torques
from tests.support.robots import PANDA_REST, PANDA_URDF
from tests.support.selection import sampled, slow

pytestmark = sampled

EFFORTS = torch.tensor([87.0] * 4 + [12.0] * 3)
each_mode = pytest.mark.parametrize("mode", ["osc", "impedance"])


@pytest.fixture(scope="module")
def reference(panda):
    return ReferenceDynamics(PANDA_URDF, panda)


def poses_at(reference, q):
    return join_pose(reference.pose(q), q.dtype)


def test_osc_gives_robosuites_torques(panda, reference, backend, device):
    q, qd, action = robots.near_rest(100, 0.2), 0.5 * torch.randn(100, 7), torch.rand(100, 6) - 0.5
    with_fingers = [torch.nn.functional.pad(x, (0, 2)) for x in (q, qd)]
    theirs = robosuites_torques(*with_fingers, PANDA_REST.expand(100, 7), action, (0, 0, -9.81))
    pose = join_pose(reference.goal(q, action * torch.tensor([0.05] * 3 + [0.5] * 3)))
    controller = ImpedanceController(panda, backend, device, mode="osc", rest_posture=PANDA_REST)
    ours = controller.torques(q.to(device), qd.to(device), pose.to(device))
    np.testing.assert_allclose(as_array(ours), theirs, rtol=0, atol=1e-3)


@slow
def test_a_steady_wrench_moves_the_tip_by_that_over_each_axis_stiffness(panda, reference):
    stiffness = np.array([500, 1000, 2000, 10, 20, 15])
    q, wrench = robots.near_rest(3, 0.2), np.array([5, -5, 5, 0.2, -0.2, 0.2])
    controller = ImpedanceController(panda, stiffness=stiffness)
    path, _ = reference.simulate(controller, q, poses_at(reference, q), 300, wrench=wrench)
    moved = as_array(reference.delta(q, path[-1]))
    np.testing.assert_allclose(moved, np.tile(wrench / stiffness, (3, 1)), rtol=0.005)


@pytest.mark.parametrize("period_s", [0.01, 0.002])
@pytest.mark.parametrize("ratio", [0.5, 1.0])
def test_the_damping_ratio_is_that_of_each_mode_of_motion(panda, reference, period_s, ratio):
    stiffness, q = np.array([300.0] * 3 + [3.0] * 3), robots.near_rest(1, 0.2).double()
    controller = ImpedanceController(
        panda,
        "torch",
        dtype=q.dtype,
        stiffness=stiffness,
        damping_ratio=ratio,
        control_period=period_s,
    )
    (jacobian,), (mass,), root = reference.jacobian(q), reference.mass_matrix(q), stiffness**0.5
    squares, shapes = np.linalg.eigh(
        root[:, None] * (jacobian @ np.linalg.solve(mass, jacobian.T)) * root
    )
    twists = shapes.T / root
    qd = torch.tensor(twists @ np.linalg.pinv(jacobian).T)
    wrenches = as_array(controller.solve(q, qd, poses_at(reference, q)).wrench)
    damping = -(wrenches * twists).sum(axis=1) * squares
    # With semi-implicit Euler, this has the double root.
    critical = 2 * ratio * squares**0.5 - ratio**2 * squares * period_s
    np.testing.assert_allclose(damping, critical, rtol=0.02)


@slow
@each_mode
def test_any_gains_are_limited_with_a_message_and_settle(panda, reference, mode):
    stiffness = torch.tensor([[1e3, 60], [1e3, 1e3], [1e6, 1e6], [1e30, 20], [3000, 20], [100, 5]])
    ratio = torch.tensor([1, 1, 1, 0.3, 100, 1])
    if mode == "osc":
        stiffness[:2], stiffness[3:, 1] = 3000, stiffness[3:, 0]
    with pytest.warns(UserWarning, match="limits it wherever gain_limited"):
        controller = ImpedanceController(
            panda, mode=mode, stiffness=PerEnv(stiffness), damping_ratio=PerEnv(ratio)
        )
    q = robots.near_rest(6, 0.1)
    pose = poses_at(reference, q + 0.02)
    path, qd = reference.simulate(controller, q, pose, 400)
    solution = controller.solve(torch.tensor(path[-1]).float(), torch.tensor(qd).float(), pose)
    assert solution.gain_limited[1:].tolist() == [True] * 4 + [False]
    assert np.abs(qd).max() < 0.01
    assert solution.position_error.max() < 1e-3


@pytest.mark.filterwarnings("ignore:The stiffness or damping_ratio is more")
@pytest.mark.parametrize(("mode", "stiffness"), [("osc", 1224), ("impedance", (3000, 30))])
def test_the_gains_that_the_manual_names_are_not_limited(panda, mode, stiffness):
    controller = ImpedanceController(panda, "torch", mode=mode, stiffness=stiffness)
    assert not controller.solve(
        robots.near_rest(50), torch.zeros(7), torch.ones(7)
    ).gain_limited.any()


def test_a_wrist_that_is_too_stiff_costs_the_translation_nothing(panda, reference):
    with pytest.warns(UserWarning, match="gain_limited"):
        controller = ImpedanceController(panda, "torch", stiffness=(1000, 1000))
    q = robots.near_rest(8)
    pose = poses_at(reference, q) + torch.tensor([0.005] * 3 + [0] * 4)
    force = controller.solve(q, torch.zeros(7), pose).wrench[:, :3]
    assert torch.allclose(force, torch.tensor(5.0), atol=1e-3)


@each_mode
def test_the_posture_moves_the_elbow_and_not_the_tip(panda, reference, mode):
    rest = PANDA_REST + torch.tensor([0.5, 0, -0.5, 0, 0, 0, 0])
    controller = ImpedanceController(panda, mode=mode, rest_posture=rest)
    q = PANDA_REST[None]
    path, _ = reference.simulate(controller, q, poses_at(reference, q), 500)
    assert path[-1, 0, 0] > 0.2
    assert reference.errors(path[-1], reference.pose(q))[0] < 1e-4


@slow
@each_mode
def test_joints_stop_short_of_their_limits(panda, reference, mode):
    controller, q = ImpedanceController(panda, mode=mode), PANDA_REST.repeat(3, 1)
    q[0, 6], q[1, 5], q[2, 3] = 2.5, 3.4, -2.8
    beyond = q.clone()
    beyond[0, 6], beyond[1, 5], beyond[2, 3] = 5.0, 4.4, -3.5
    path, _ = reference.simulate(controller, q, poses_at(reference, beyond), 300)
    margins = np.minimum(path - panda.lower, panda.upper - path).min(axis=(0, 2))
    assert (margins > 0).all() and (margins < 0.05).all()


@slow
@each_mode
def test_torques_stay_within_the_efforts_anywhere_and_are_modest_at_singular_poses(
    panda, reference, backend, mode
):
    controller, q = ImpedanceController(panda, backend, mode=mode), robots.anywhere(panda, 500)
    solution = controller.solve(q, 3 * torch.randn(500, 7), torch.randn(500, 7))
    assert (solution.torque.abs() <= EFFORTS).all() and not solution.invalid.any()
    assert solution.saturated[(solution.torque.abs() == EFFORTS).any(dim=1)].all()

    upright = torch.tensor([0, 0, 0, -0.467, 0, 1.5, 0]) + 1e-3 * torch.randn(50, 7)
    assert np.linalg.svd(reference.jacobian(upright))[1][:, -1].max() < 2e-3
    pose = poses_at(reference, upright) + 0.01 * torch.randn(50, 7).clamp(-1, 1)
    assert not controller.solve(upright, 0.1 * torch.randn(50, 7), pose).saturated.any()


@slow
def test_an_arm_with_five_joints_reaches_a_pose_that_it_can():
    path = robots.maniskill_urdf("so100/so100.urdf")
    if not path.exists():
        pytest.skip("this ManiSkill has no SO-100")
    chain, q = Chain.from_urdf(path, "Fixed_Jaw_tip"), torch.tensor([[0, 0.2, 0.1, 0.6, 0]])
    reference = ReferenceDynamics(path, chain)
    pose = poses_at(reference, q + 0.2)
    for settings in ({"mode": "osc"}, {"stiffness": (100, 0.1)}):
        steps, _ = reference.simulate(ImpedanceController(chain, "torch", **settings), q, pose, 200)
        assert reference.errors(steps[-1], split_pose(pose))[0] < 1e-3


def test_a_feedforward_wrench_a_tool_and_a_payload_reach_the_joints(panda):
    wrench, load = np.array([1, -2, 3, 0.1, 0.2, -0.3]), (0.8, 0.01, 0, 0.05)
    reference, q = ReferenceDynamics(PANDA_URDF, panda), robots.near_rest(4, 0.2)
    reference.add_payload(*load, *[0] * 6)
    controller = ImpedanceController(
        panda, "torch", feedforward_wrench=wrench, payload=load, tool_offset=(0, 0, 0.1)
    )
    position, rotation = reference.pose(q)
    lever, still = rotation.apply([0, 0, 0.1]), torch.zeros_like(q)
    solution = controller.solve(q, still, join_pose((position + lever, rotation)))
    at_tip = np.hstack([np.tile(wrench[:3], (4, 1)), wrench[3:] + np.cross(lever, wrench[:3])])
    expected = (at_tip[:, None] @ reference.jacobian(q))[:, 0]
    np.testing.assert_allclose(solution.wrench, np.tile(wrench, (4, 1)), atol=1e-3)
    holding = reference.inverse_dynamics(q, still, still)
    np.testing.assert_allclose(solution.torque, expected + holding, atol=1e-3)


def test_limits_on_the_goal_and_on_the_torques_hold(panda, reference):
    q, still = PANDA_REST[None], torch.zeros(7)
    pose = poses_at(reference, q) + torch.tensor([0.5, 0, 0, 0, 0, 0, 0])

    def solve(**settings):
        return ImpedanceController(panda, "torch", gravity=(0, 0, 0), **settings).solve(
            q, still, pose
        )

    assert solve(max_target_lead=(0.01, 1)).wrench[0, 0] == pytest.approx(10, abs=1e-3)
    wall = float(pose[0, 0]) - 0.48
    assert solve(workspace=((-1,) * 3, (wall, 1, 1))).wrench[0, 0] == pytest.approx(20, abs=1e-3)
    weak = solve(max_torque={"panda_joint2": 5})
    assert weak.saturated and weak.torque.abs()[0, [1, 5]].tolist() == [5, 12]
    pose[0, 0] -= 0.5
    assert solve(limit_margin={"panda_joint6": 1.4}).at_limit and not solve().at_limit


@each_mode
def test_a_bad_row_is_damped_to_rest_and_flagged(panda, reference, backend, mode):
    stiffness, q = torch.full((8, 2), 10.0), robots.near_rest(8)
    controller = ImpedanceController(
        panda, backend, mode=mode, stiffness=PerEnv(stiffness), damping_ratio=PerEnv(torch.ones(8))
    )
    qd, pose = 0.2 * torch.randn(8, 7), poses_at(reference, q + 0.1)
    good = controller.torques(q, qd, pose)
    pose[1, 0], pose[2, 3:], pose[3, 1], stiffness[4, 0] = math.nan, 0, 1e30, -1
    stiffness[5, 1], qd[6, 2], q[7, 0] = math.inf, math.nan, math.inf
    solution = controller.solve(q, qd, pose)
    assert solution.invalid.tolist() == [False] + [True] * 7
    assert torch.allclose(solution.torque[0], good[0], atol=1e-4)
    assert not solution.wrench[1:].any() and solution.position_error[1:].isnan().all()
    qd[6] = 0
    most = EFFORTS.numpy()
    braking = reference.inverse_dynamics(q[1:7], qd[1:7], -40 * qd[1:7]).clip(-most, most)
    np.testing.assert_allclose(solution.torque[1:7], braking, atol=1e-3)
    assert not solution.torque[7].any()


@pytest.mark.parametrize(("mode", "backend"), [("osc", "torch"), ("impedance", "fused")])
def test_gradients_match_finite_differences(mode, backend):
    chain = Chain.from_urdf(PANDA_URDF, "panda_link4" if backend == "fused" else "panda_hand_tcp")
    stiffness = torch.tensor([[100, 5.0]] * 2, dtype=torch.float64, requires_grad=True)
    controller = ImpedanceController(
        chain, backend, dtype=stiffness.dtype, mode=mode, stiffness=PerEnv(stiffness)
    )
    q = robots.near_rest(2, 0.1).double()[:, : len(chain.joint_names)]
    q[1, 3] = -3.04  # Near its stop.
    pose = poses_at(ReferenceDynamics(PANDA_URDF, chain), q - 0.05)
    inputs = [x.requires_grad_() for x in (q, 0.1 * torch.randn_like(q), pose)]
    assert controller.solve(*inputs).at_limit.tolist() == [False, True]
    assert torch.autograd.gradcheck(
        lambda *x: controller.torques(*x[:3]), (*inputs, stiffness), fast_mode=True
    )


def test_the_defaults_warn_of_nothing_and_a_pickle_gives_the_same(panda):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        controller = ImpedanceController(panda, "torch", payload=0.5)
    inputs = robots.near_rest(3), torch.randn(7), torch.randn(2, 1, 7)
    torques = controller.torques(*inputs)
    assert torques.shape == (2, 3, 7)
    assert torch.equal(pickle.loads(pickle.dumps(controller)).torques(*inputs), torques)
    with pytest.raises(EEControlError, match=r"qd has shape \(6,\).*one velocity for each"):
        controller.torques(inputs[0], torch.zeros(6), inputs[2])


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"mode": "OSC_POSE"}, "Valid choices: 'osc', 'impedance'"),
        ({"stiffness": (1, 2, 3)}, "stiffness must be six numbers"),
        ({"stiffness": (-1, 2)}, "from 0 up"),
        ({"damping_ratio": math.nan}, "damping_ratio must be"),
        ({"stiffness": torch.ones(4, 6)}, r"as one PerEnv\(tensor\)"),
        ({"stiffness": PerEnv(torch.ones(4, 3))}, r"or \(num_envs, 6\)"),
        ({"stiffness": PerEnv(torch.ones(4, 2).double())}, "has dtype torch.float64"),
        ({"feedforward_wrench": (0, 0, 1)}, "six finite numbers"),
        ({"max_torque": 0}, "must be a positive number"),
        ({"stifness": 1}, "Did you mean 'stiffness'"),
        ({"obstacles": [Sphere((0, 0, 0), 1)]}, "cannot honour obstacles"),
        ({"self_collision": True}, "cannot honour self_collision"),
        ({"max_joint_velocity": 1.0}, "cannot honour max_joint_velocity"),
    ],
)
def test_bad_settings_are_named(panda, settings, words):
    with pytest.raises(EEControlError, match=words):
        ImpedanceController(panda, "torch", **settings)


def test_the_position_controller_refuses_a_stiffness(panda):
    with pytest.raises(EEControlError, match=r"stiffness is for .*ImpedanceController"):
        Controller(panda, "torch", stiffness=(1000, 20))
