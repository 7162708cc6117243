"""Collision avoidance on example-robot-data's arms, judged by Coal on their links' real hulls."""

import itertools
from functools import cache

import numpy as np
import pytest
import torch

from benchmarks import ways
from benchmarks.meshes import MeshChecker
from benchmarks.reference import as_array
from ee_control import Chain, Controller, Kinematics, Plane, solve_ik
from ee_control.robot.collision.model import collision_model, read_description
from tests.control.test_collisions import MARGIN_M, clearances, clutter, pressed
from tests.support import robots
from tests.support.selection import slow

pytestmark = pytest.mark.filterwarnings("ignore:.*(no collision geometry|overlap in most poses)")

ARMS = {
    "ur5": ("ur_description/urdf/ur5_robot.urdf", "tool0", None),
    "ur3": ("ur_description/urdf/ur3_robot.urdf", "tool0", None),
    "ur10": ("ur_description/urdf/ur10_robot.urdf", "tool0", None),
    "so101": ("so_arm_description/urdf/so101.urdf", "gripper_frame_link", None),
    "z1": ("z1_description/urdf/z1.urdf", "link06", None),
    "xarm7": ("xarm_description/urdf/xarm7.urdf", "link_eef", None),
    "kinova": ("kinova_description/robots/kinova.urdf", "j2s6s200_end_effector", None),
    "panda": ("panda_description/urdf/panda_collision.urdf", "panda_hand_tcp", None),
    "baxter": ("baxter_description/urdf/baxter.urdf", "right_gripper", None),
    "tiago": ("tiago_description/robots/tiago_no_hand.urdf", "arm_tool_link", None),
    "talos": ("talos_data/robots/talos_left_arm.urdf", "arm_left_7_link", None),
}
EACH = ["ur5", *(pytest.param(name, marks=slow) for name in list(ARMS)[1:])]
UR5_BENT = torch.tensor([0, -1.57, 1.57, -1.57, -1.57, 0])


@cache
def load(name):
    file, tip, base = ARMS[name]
    if not (path := robots.example_urdf(file)).exists():
        pytest.skip("this release of example-robot-data does not ship the robot")
    chain = Chain.from_urdf(path, tip, base)
    return chain, MeshChecker(path, chain, collision_model(chain).link_pairs)


def clutter_beside(chain, checker):
    """Without any obstacle that the arm stands in."""
    own, q = slice(len(checker.moving_links)), robots.anywhere(chain, 9)
    return [
        x for x in clutter(chain) if max(checker.distances(row, [x])[own].min() for row in q) > 0.01
    ]


def margins_m(chain, checker, obstacles):
    """For each of the checker's distances. Links that cannot be so far apart must not touch."""
    own = [MARGIN_M * (x.most_m >= MARGIN_M) for x in collision_model(chain).pairs]
    return np.array([MARGIN_M] * len(checker.moving_links) * len(obstacles) + own)


@pytest.mark.parametrize("name", EACH)
def test_the_shapes_are_tight_and_no_way_comes_too_near(name):
    chain, checker = load(name)
    obstacles, q = clutter_beside(chain, checker), robots.anywhere(chain, 4000)
    around = Controller(chain, "fused", obstacles=obstacles)
    count = len(checker.moving_links) * len(obstacles)
    real_m = np.array([checker.distances(row, obstacles)[:count].min() for row in q[:150]])
    slack_m = (real_m - as_array(clearances(around, chain, q[:150])))[real_m > 0.003]
    assert (
        len(obstacles) >= 4
        and len(slack_m) > 5
        and slack_m.min() > -ways.ROUNDING_M
        and slack_m.max() < 0.003
    )

    controller = Controller(chain, "fused", obstacles=obstacles, self_collision=True)
    q = q[clearances(controller, chain, q) > MARGIN_M][:80]
    delta = robots.full_size_deltas(len(q))
    q[::2] = pressed(controller, q[::2], delta[::2], 8)
    targets = controller.step(q, delta + 0.5 * robots.full_size_deltas(len(q)))
    depths_m = ways.intrusions(
        checker, q, targets, obstacles, margins_m(chain, checker, obstacles)
    )[0]
    assert len(q) == 80 and depths_m.max() < ways.ROUNDING_M
    assert ((targets - q).abs().amax(1) > 1e-3).float().mean() > 0.85


@pytest.mark.parametrize("name", EACH)
def test_every_overlap_is_seen_and_poses_with_room_are_accepted(name):
    """Of all links but those that are jointed together, excluded, or overlap in every pose."""
    chain, _ = load(name)
    model, skipped = collision_model(chain), read_description(chain)[1].skipped
    pairs = [
        (a.name, b.name)
        for a, b in itertools.combinations(model.links, 2)
        if a.body != b.body and frozenset((a.name, b.name)) not in skipped
        if a.body != model.bodies[b.body].parent and b.body != model.bodies[a.body].parent
    ]
    checker, q = (
        MeshChecker(robots.example_urdf(ARMS[name][0]), chain, pairs),
        robots.anywhere(chain, 200),
    )
    real_m = np.array([checker.distances(row) for row in q])
    overlaps = (real_m[:, real_m.max(axis=0) > 0] < 0).any(axis=1)
    has_room = (real_m[:, real_m.max(axis=0) > 0.01] > 0.01).all(axis=1) & ~overlaps
    ours_m = as_array(clearances(Controller(chain, "fused", self_collision=True), chain, q))
    assert overlaps.any() and (ours_m[overlaps] < ways.ROUNDING_M).all()
    assert (ours_m[has_room] < MARGIN_M).mean() < 0.03


def jogged(controller, q):
    """Ten small steps along each of the twelve directions."""
    steps = torch.diag(torch.tensor([0.01] * 3 + [0.05] * 3))
    return pressed(controller, q.repeat(12, 1), torch.cat([steps, -steps]), 10)


@pytest.mark.parametrize(
    ("name", "q", "margin_m"),
    [
        *(("ur5", UR5_BENT, margin_m) for margin_m in (0.01, 0.013, 0.02)),
        pytest.param("baxter", [0.08, -1, 1.19, 1.94, -0.67, 1.03, 0.5], MARGIN_M, marks=slow),
    ],
)
def test_free_motion_is_as_without_the_setting(name, q, margin_m):
    chain, q = load(name)[0], torch.as_tensor(q)
    settings = {"self_collision": True, "collision_margin": margin_m}
    plain, ours = (jogged(Controller(chain, **x), q) for x in ({}, settings))
    is_free = [load(name)[1].distances(row).min() > 0.01 for row in plain]
    assert sum(is_free) >= 11 and torch.allclose(ours[is_free], plain[is_free], atol=1e-4)
    poses = Kinematics(chain).pose((q + 0.2 * torch.randn(20, len(q))).clamp(*robots.limits(chain)))
    assert solve_ik(chain, poses, **settings).converged.all()


def test_the_ur5_pans_all_the_way_round_above_its_table():
    chain, q = load("ur5")[0], UR5_BENT.repeat(2, 1)
    controller = Controller(chain, obstacles=[Plane()], self_collision=True, collision_margin=0.03)
    for _ in range(12):
        goal = q + torch.tensor([[0.5, 0, 0, 0, 0, 0], [-0.5, 0, 0, 0, 0, 0]])
        q = controller.reach(q, Kinematics(chain).pose(goal))
    assert torch.allclose(q[:, 0], torch.tensor([6.0, -6.0]), atol=1e-3)


@pytest.mark.parametrize("name", ["ur5", pytest.param("so101", marks=slow)])
def test_an_arm_that_stands_on_a_plane_reaches_poses_above_it(name):
    chain, checker = load(name)
    q = robots.anywhere(chain, 100)
    count = len(checker.moving_links)
    q = q[[checker.distances(row, [Plane()])[:count].min() > 0.01 for row in q]][:20]
    found = solve_ik(chain, Kinematics(chain).pose(q), obstacles=[Plane()])
    assert len(q) == 20 and found.converged.all()


@slow
def test_a_pair_that_holds_the_arm_is_named_and_can_be_allowed(tmp_path):
    (tmp_path / "none.srdf").write_text("<robot/>")
    file, tip, _ = ARMS["baxter"]
    chain = Chain.from_urdf(robots.example_urdf(file), tip, srdf=tmp_path / "none.srdf")
    q, allowed = torch.tensor([0.08, -1, 1.19, 1.94, -0.67, 1.03, 0.5]), []
    for _ in range(20):
        controller = Controller(chain, self_collision=True, allowed_collisions=allowed)
        solution = controller.solve(q, Kinematics(chain).pose(q))
        if solution.clearance > 0.02:
            break
        allowed.append(solution.nearest_pair)
    assert allowed and solution.clearance > 0.02
    ours, plain = jogged(controller, q), jogged(Controller(chain), q)
    assert ((ours - plain).abs().amax(1) < 1e-4).sum() >= 9
