"""The part of a command that cannot be met gives way, and the other part moves only as asked."""

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize, pad

from benchmarks.reference import Reference, join_pose
from ee_control import ActionController, Chain, Controller, Kinematics
from tests.support import robots
from tests.support.selection import sampled, slow

pytestmark = sampled(backend="torch")

ARMS = {
    "panda": (robots.PANDA_URDF, "panda_hand_tcp", robots.PANDA_REST.tolist()),
    "z1": (robots.example_urdf("z1_description/urdf/z1.urdf"), "link06", [0, 1, -1, 0, 0, 0]),
    "ur5": (
        robots.example_urdf("ur_description/urdf/ur5_robot.urdf"),
        "tool0",
        [0, -1.57, 1.57, -1.57, -1.57, 0],
    ),
    "g1": (
        robots.example_urdf("g1_description/urdf/g1_29dof_rev_1_0.urdf"),
        "right_rubber_hand",
        [0, 0, 0, 0, -0.3, 0, 0.3, 0, 0, 0],
    ),
    "so101": (
        robots.example_urdf("so_arm_description/urdf/so101.urdf"),
        "gripper_frame_link",
        [0, 0, 0, 0, 0],
    ),
}
WHOLE_POSES = ["panda", pytest.param("z1", marks=slow), pytest.param("ur5", marks=slow)]


def arm(name, rows):
    path, tip, rest = ARMS[name]
    chain = Chain.from_urdf(path, tip)
    return chain, Reference(path, chain), torch.tensor(rest).float().repeat(rows, 1)


def random_axes(rows):
    return normalize(torch.randn(rows, 3), dim=1)


def turned(controller, q):
    delta = pad(0.1 * random_axes(len(q)), (3, 0))
    for _ in range(16):
        q = controller.step(q, delta)
    return q


@pytest.mark.parametrize("name", [*WHOLE_POSES, "so101"])
def test_a_turn_that_cannot_be_made_leaves_the_hand_where_it_is(name, backend):
    chain, reference, rest = arm(name, 2000)
    metres, radians = reference.errors(
        turned(Controller(chain, backend), rest), reference.pose(rest)
    )
    assert metres.max() < 1e-3
    assert radians.min() < 1.58 and radians.mean() > {"panda": 1.49, "z1": 1.35}.get(name, 0.9)


@pytest.mark.parametrize("mode", ["pd_ee_delta_pose", "pd_ee_target_delta_pose"])
@pytest.mark.parametrize(
    "name", [*WHOLE_POSES, *(pytest.param(x, marks=slow) for x in ("g1", "so101"))]
)
def test_nor_does_it_in_a_mode_whose_joints_lag(name, mode):
    chain, reference, rest = arm(name, 500)
    controller, q, action = ActionController(chain, mode=mode), rest, pad(random_axes(500), (3, 0))
    state, hand = controller.reset(q), Kinematics(chain).pose
    for step in range(150):
        targets, state = controller.step(q, action * (step < 130), state)
        q = q + 0.4 * (targets - q)
        assert (hand(targets) - hand(rest))[:, :3].norm(dim=1).max() < 5e-3
    assert reference.errors(q, reference.pose(rest))[0].max() < 5e-3


def test_an_explicit_rotation_weight_trades_position_for_the_turn():
    chain, reference, rest = arm("panda", 500)
    q = turned(Controller(chain, rotation_weight=0.3), rest)
    assert reference.errors(q, reference.pose(rest))[0].max() > 0.05


@pytest.mark.parametrize("name", WHOLE_POSES)
def test_the_arm_comes_back_from_those_turns(name):
    chain, reference, rest = arm(name, 2000)
    controller, home = Controller(chain), reference.pose(rest)
    q = turned(controller, rest)
    for _ in range(100):
        q = controller.reach(q, join_pose(home))
    metres, radians = reference.errors(q, home)
    assert ((metres > 1e-3) | (radians > 0.02)).sum() <= 2


@pytest.mark.parametrize("name", WHOLE_POSES)
def test_a_push_out_of_reach_does_not_tilt_the_hand_and_settles(name):
    chain, reference, rest = arm(name, 1000)
    controller, q, delta = Controller(chain), rest, pad(0.1 * random_axes(1000), (0, 3))
    for _ in range(200):
        last, q = q, controller.step(q, delta)
    assert np.degrees(reference.errors(q, reference.pose(rest))[1]).max() < 0.5
    assert ((q - last).abs().amax(1) > 0.01).sum() < 5


@pytest.mark.parametrize("name", [*WHOLE_POSES, "so101"])
def test_no_step_moves_the_hand_further_than_was_asked(name, backend):
    """From anywhere, limits included, with each part of any size up to 0.2, or zero."""
    chain, reference, _ = arm(name, 1)
    (lower, upper), rows = robots.limits(chain), 5000
    q = (lower + (upper - lower) * (1.2 * torch.rand(rows, len(lower)) - 0.1)).clamp(lower, upper)
    sizes = 0.199 * 10 ** (-3 * torch.rand(2, rows, 1)) * (torch.rand(2, rows, 1) > 0.25)
    delta = torch.cat([size * random_axes(rows) for size in sizes], dim=1)
    metres, radians = reference.errors(Controller(chain, backend).step(q, delta), reference.pose(q))
    asked_metres, asked_radians = sizes[..., 0].numpy()
    assert (metres <= 1.1 * asked_metres + 1.1e-4).all()
    assert name == "so101" or (radians <= 1.1 * asked_radians + 4e-4).all()
    assert np.median((metres / asked_metres.clip(1e-9))[asked_metres > 0]) > 0.99
