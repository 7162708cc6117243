"""Two arms on one torso and the fingers of a hand, measured by Pinocchio one tip at a time."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.reference import Reference, as_array, errors, landed, split_pose
from ee_control import Chain, Controller, EEControlError, Kinematics, solve_ik
from tests.support import robots
from tests.support.selection import sampled, slow

pytestmark = sampled(backend="torch")

ROBOTS = {
    "g1": ("g1_humanoid/g1_simplified_upper_body.urdf", ["left_palm_link", "right_palm_link"]),
    "allegro": ("allegro/allegro_hand_right_glb.urdf", [f"link_{i}.0_tip" for i in (3, 7, 11, 15)]),
}


def load(name):
    file, tips = ROBOTS[name]
    path = robots.maniskill_urdf(file)
    if not path.exists():
        pytest.skip(f"this ManiSkill does not ship {file}")
    chain = Chain.from_urdf(path, tips)
    return chain, [Reference(path, replace(chain, tip=tip)) for tip in tips]


def small_moves(chain, references, rows=200):
    q = robots.anywhere(chain, rows)
    other = (q + 0.05 * torch.randn_like(q)).clamp(*robots.limits(chain))
    return q, other, torch.stack([each.delta(q, other) for each in references], dim=1)


@pytest.mark.parametrize("backend", ["fused", "torch", "pytorch_kinematics"])
@pytest.mark.parametrize("name", ROBOTS)
def test_poses_and_jacobians(name, backend):
    chain, references = load(name)
    kinematics, q = Kinematics(chain, backend), robots.anywhere(chain, 20)
    for index, reference in enumerate(references):
        assert np.max(errors(split_pose(kinematics.pose(q)[:, index]), reference.pose(q))) < 1e-5
        assert (
            np.abs(as_array(kinematics.jacobian(q)[:, index]) - reference.jacobian(q)).max() < 1e-5
        )


@slow
def test_solve_ik_finds_both_hands_whole_poses_with_eleven_joints():
    chain, references = load("g1")
    q = robots.anywhere(chain, 200)
    found = solve_ik(chain, Kinematics(chain, "torch").pose(q)).q
    for reference in references:
        metres, radians = reference.errors(found, reference.pose(q))
        assert ((metres < 1e-3) & (radians < np.radians(0.1))).mean() >= 0.97


def test_both_hands_land_though_they_share_the_torso(backend, device):
    chain, references = load("g1")
    assert (chain.joint_names[0], len(chain.joint_names)) == ("torso_joint", 11)
    q, other, delta = small_moves(chain, references)
    controller = Controller(chain, backend, device, rotation_weight=0.3)
    targets = controller.step(q.to(device), delta.to(device))
    for reference in references:
        assert landed(*reference.errors(targets, reference.pose(other))).mean() >= 0.98


def test_four_fingertips_land_and_each_reports_its_error(backend):
    chain, references = load("allegro")
    q, other, _ = small_moves(chain, references)
    pose = Kinematics(chain, "torch").pose(other)
    pose[:100, 2, 0] += 1
    solution = Controller(chain, backend, axis_weights=(1, 1, 1, 0, 0, 0)).solve(q, pose)
    missed = np.stack(
        [r.errors(solution.q, split_pose(pose[:, i]))[0] for i, r in enumerate(references)], 1
    )
    assert np.abs(as_array(solution.position_error) - missed).max() < 1e-5
    assert (missed[100:] < 1e-4).all(1).mean() >= 0.98
    # One finger that is out of reach does not keep the others from their goals.
    assert (missed[:100, [0, 1, 3]] < 1e-3).all(1).mean() >= 0.95
    assert not solution.converged[:100].any()


def test_the_setting_chooses_among_the_tips():
    chain, references = load("g1")
    q, other, delta = small_moves(chain, references, 20)
    targets = Controller(chain, "torch", tips=["right_palm_link"]).step(q, delta[:, 1])
    assert np.median(references[1].errors(targets, references[1].pose(other))[0]) < 1e-4
    is_left = torch.tensor([name.startswith("left") for name in chain.joint_names])
    assert torch.equal(targets[:, is_left], q[:, is_left])


def test_a_chosen_finger_moves_as_it_would_alone():
    hand, references = load("allegro")
    finger = Chain.from_urdf(robots.maniskill_urdf(ROBOTS["allegro"][0]), hand.tip)
    q, _, delta = small_moves(hand, references, 20)
    delta = delta[:, 0] * torch.tensor([1, 1, 1, 0, 0, 0])
    chosen = Controller(hand, "torch", tips=[hand.tip]).step(q, delta)
    alone = Controller(finger, "torch").step(q[:, :4], delta)
    assert (chosen[:, :4] - alone).abs().amax(1).median() < 1e-4


@slow
def test_solve_ik_leaves_the_joints_of_other_tips_at_q():
    chain, _ = load("g1")
    q, pose = (
        robots.anywhere(chain, 10),
        Kinematics(chain, "torch").pose(robots.anywhere(chain, 10)),
    )
    found = solve_ik(chain, pose[:, 1], q=q, tips=["right_palm_link"], backend="torch", starts=8).q
    is_left = torch.tensor([name.startswith("left") for name in chain.joint_names])
    assert torch.equal(found[:, is_left], q[:, is_left])


def test_gradients(backend):
    chain, references = load("g1")
    q, _, delta = small_moves(chain, references, 2)
    step = Controller(chain, backend, dtype=torch.float64, max_iterations=3).step
    inputs = (q.double().requires_grad_(), delta.double().requires_grad_())
    assert torch.autograd.gradcheck(step, inputs, fast_mode=True)


@slow
def test_solve_ik():
    chain, references = load("g1")
    other = robots.anywhere(chain, 10)
    solution = solve_ik(chain, Kinematics(chain, "torch").pose(other), backend="torch", starts=60)
    assert all(r.errors(solution.q, r.pose(other))[0].max() < 1e-3 for r in references)


def test_mistakes_are_named():
    chain, _ = load("g1")
    with pytest.raises(EEControlError, match=r"delta has shape \(3, 6\).*\(\.\.\., 2, 6\)"):
        Controller(chain, "torch").step(torch.zeros(3, 11), torch.zeros(3, 6))
    with pytest.raises(EEControlError, match="Several tips need preset='accurate'"):
        Controller(chain, preset="maniskill_gpu")
    for tips in ([], ["panda_hand", "panda_hand"]):
        with pytest.raises(EEControlError, match="list of distinct ones"):
            Chain.from_urdf(robots.PANDA_URDF, tips)
