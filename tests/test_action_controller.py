"""``ActionController`` from a ``Chain``, against Pinocchio and finite differences; and its file."""

import codecs
import copy
import json
import math

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from benchmarks.reference import Reference
from ee_control import ActionController, Capsule, Chain, Dynamics, EEControlError, PerEnv
from tests.support import robots
from tests.support.selection import sampled

TARGET, IMPEDANCE = "pd_ee_target_delta_pose", "impedance_ee_delta_pose"
REST = robots.PANDA_REST


@pytest.fixture(scope="module")
def hand(panda):
    return Reference(robots.PANDA_URDF, panda).pose


def roll_out(controller, q, actions):
    """An arm that gets a third of the way to its targets in each step."""
    state = controller.reset(q)
    for action in actions:
        targets, state = controller.step(q, action, state)
        q = q + (targets - q) / 3
    return q, state


def test_a_virtual_target_adds_up_its_actions_although_the_arm_lags(panda, hand):
    moves = torch.tensor([0.1, -0.2, 0.15, 0.0, 0.0, 0.3]).repeat(10, 1)
    q, _ = roll_out(ActionController(panda, mode=TARGET), REST, [*moves, *torch.zeros(100, 6)])
    (before, turn_before), (after, turn_after) = hand(REST[None]), hand(q[None])
    np.testing.assert_allclose(after - before, [[0.1, -0.2, 0.15]], atol=1e-4)
    as_maniskill = Rotation.from_rotvec([0, 0, -0.3])
    assert (turn_after * turn_before.inv() * as_maniskill.inv()).magnitude() < 1e-3


@pytest.mark.parametrize(("hold", "sinks"), [(None, False), (False, True)])
def test_hold_keeps_a_sagging_arm_up(panda, hand, hold, sinks):
    controller = ActionController(panda, hold=hold)
    q, state, sag = REST, controller.reset(REST), torch.tensor([0, 1e-3, 0, 0, 0, 0, 0])
    for _ in range(200):
        targets, state = controller.step(q, torch.zeros(6), state)
        q = targets + sag
    assert (np.linalg.norm(hand(q[None])[0] - hand(REST[None])[0]) > 2e-3) == sinks


def test_impedance_brings_a_simulated_arm_to_its_goal(panda, hand):
    controller = ActionController(panda, mode=IMPEDANCE, control_period=0.002, stiffness=(1000, 5))
    dynamics, q, qd = Dynamics(panda), REST, torch.zeros(7)
    state, action = controller.reset(q), torch.tensor([0.4, 0, 0.8, 0, 0, 0])
    for _ in range(500):
        torque, state = controller.step(q, action, state, qd)
        net = torque - dynamics.inverse_dynamics(q, qd, torch.zeros(7))
        qd = qd + 0.002 * torch.linalg.solve(dynamics.mass_matrix(q), net)
        q, action = q + 0.002 * qd, None
    moved = hand(q[None])[0] - hand(REST[None])[0]
    np.testing.assert_allclose(moved, [[0.02, 0, 0.04]], atol=1e-3)


@pytest.mark.parametrize(
    ("backend", "gradient"),
    [("torch", "exact"), ("torch", "implicit"), ("fused", "exact"), ("fused", "implicit")],
)
@sampled
def test_gradients_pass_through_the_state(panda, backend, gradient):
    controller = ActionController(
        panda, backend, dtype=torch.float64, mode=TARGET, gradient=gradient
    )
    actions = 0.1 * torch.randn(3, 6, dtype=torch.float64)

    def loss(actions):
        return (roll_out(controller, REST.double(), actions)[0] * torch.arange(7.0)).sum()

    (found,) = torch.autograd.grad(loss(actions.requires_grad_()), actions)
    nudges = 1e-5 * torch.eye(18, dtype=torch.float64).reshape(18, 3, 6)
    with torch.no_grad():
        expected = torch.stack([loss(actions + x) - loss(actions - x) for x in nudges]) / 2e-5
    allowed = 1e-4 if gradient == "exact" else 0.05  # The implicit one is that of a linear arm.
    assert (found.flatten() - expected).norm() < allowed * expected.norm()


@pytest.mark.parametrize("rows", [1, 6, 7])
def test_a_row_is_as_if_alone_and_nothing_is_changed(panda, rows):
    controller, q = ActionController(panda, mode=TARGET), robots.near_rest(rows)
    actions = 2 * torch.rand(5, rows, 6) - 1
    together = roll_out(controller, q, actions)[0]
    assert torch.allclose(together[-1], roll_out(controller, q[-1], actions[:, -1])[0], atol=1e-5)
    state = controller.reset(q)
    before = copy.deepcopy(state)
    controller.step(q, actions[0], state)
    torch.testing.assert_close(state, before, rtol=0, atol=0)


def test_a_target_that_is_lost_restarts_at_the_hand(panda):
    controller, unknown = ActionController(panda, mode=TARGET), torch.full((7,), math.nan)
    state = controller.step(unknown, torch.zeros(6), controller.reset(unknown))[1]
    for _ in range(3):
        targets, state = controller.step(REST, torch.zeros(6), state)
        assert torch.allclose(targets, REST, atol=1e-5)
    assert state["goal"].isfinite().all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mode": "pd_ee_delta"}, "Did you mean 'pd_ee_delta_pos'"),
        ({"frame": "tool"}, "Unknown frame 'tool'.*body_translation"),
        ({"max_translation": -1}, "max_translation must be a positive number"),
        ({"mode": "pd_ee_pose", "max_rotation": 1}, "no use for max_rotation"),
        ({"gravity": (0, 0, 0)}, "no use for gravity"),
        ({"stiffness": 100}, "cannot honour stiffness"),
        ({"mode": IMPEDANCE, "self_collision": True}, "cannot honour self_collision"),
        ({"obstacles": "static"}, "Only in ManiSkill"),
        ({"limit_margin": PerEnv(torch.zeros(3).double())}, "dtype"),
    ],
)
def test_bad_arguments_are_named(panda, arguments, message):
    with pytest.raises(EEControlError, match=message):
        ActionController(panda, "torch", **arguments)


def test_bad_calls_are_named(panda):
    position, torque = (
        ActionController(panda, "torch", mode=x) for x in (TARGET, "osc_ee_delta_pose")
    )
    state, action = position.reset(REST), torch.zeros(6)
    for message, call in {
        r"reset\(q\).*goal": lambda: position.step(REST, action, None),
        r"action has shape \(7,\).*arm's part": lambda: position.step(REST, REST, state),
        "action must be a torch.Tensor": lambda: position.step(REST, None, state),
        "qd is for a torque mode": lambda: position.step(REST, action, state, REST),
        "give qd": lambda: torque.step(REST, action, torque.reset(REST)),
        "panda_joint7": lambda: position.reset(torch.zeros(9)),
    }.items():
        with pytest.raises(EEControlError, match=message):
            call()


def test_a_file_keeps_odd_names_infinities_and_shapes(tmp_path):
    urdf = robots.snake_urdf(7).replace('"j1"', '"number"').replace('"j2"', '"per_env é"')
    (tmp_path / "arm.urdf").write_text(urdf.replace('"revolute"', '"continuous"', 1), "utf-8")
    settings = {"max_joint_step": math.inf, "max_joint_velocity": {"number": math.inf}}
    settings.update(rest_posture={"per_env é": 0.2}, workspace=((-math.inf,) * 3, (1, 1, 0.9)))
    first = ActionController(Chain.from_urdf(tmp_path / "arm.urdf", "l7"), "torch", **settings)
    first.save(tmp_path / "arm.json")
    (tmp_path / "arm.urdf").unlink()
    json.loads((tmp_path / "arm.json").read_text(), parse_constant=pytest.fail)
    q, actions = torch.rand(2, 7), torch.rand(3, 2, 6)
    again = ActionController.load(tmp_path / "arm.json", "torch")
    assert torch.equal(roll_out(again, q, actions)[0], roll_out(first, q, actions)[0])


@pytest.fixture
def saved(panda, tmp_path):
    obstacles = [Capsule((0.6, -1, 0.05), (0.6, 1, 0.05), 0.03)]
    controller = ActionController(panda, "torch", max_iterations=9, obstacles=obstacles)
    controller.save(tmp_path / "arm.json")
    return controller, tmp_path / "arm.json"


def test_a_file_reads_as_people_save_it(saved):
    (controller, path), down = saved, torch.tensor([[0, 0, -1.0, 0, 0, 0]] * 2)
    as_floats = json.dumps(json.loads(path.read_text(), parse_int=float), indent=4, sort_keys=True)
    for data in (
        codecs.BOM_UTF8 + as_floats.replace("\n", "\r\n").encode(),
        as_floats.encode("utf-16"),
    ):
        path.write_bytes(data)
        loaded = ActionController.load(path, "torch")
        assert torch.equal(roll_out(loaded, REST, down)[0], roll_out(controller, REST, down)[0])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text[:500], "is not whole JSON"),
        (lambda text: "[]", "not written by ActionController.save"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 2'), "Upgrade"),
        (lambda text: text.replace('"obstacles"', '"obstacle"'), "Did you mean 'obstacles'"),
        (lambda text: text.replace('"action_low"', '"low"'), "is damaged"),
        (lambda text: text.replace('"branches"', '"twigs"'), "is damaged.*branches"),
        (lambda text: text.replace('"euler_XYZ"', '"euler_zyx"'), "is damaged.*euler_zyx"),
    ],
)
def test_a_bad_file_is_named(saved, spoil, message):
    saved[1].write_text(spoil(saved[1].read_text()))
    with pytest.raises(EEControlError, match=f"arm.json.*{message}"):
        ActionController.load(saved[1], "torch")


def test_a_failed_save_leaves_nothing_behind(saved, tmp_path):
    (tmp_path / "folder").mkdir()
    for path in (tmp_path / "folder", tmp_path / "absent" / "arm.json"):
        with pytest.raises(EEControlError, match="Cannot write"):
            saved[0].save(path)
    assert sorted(x.name for x in tmp_path.iterdir()) == ["arm.json", "folder"]
