import math

import numpy as np
import pytest
import torch
from scipy.optimize import minimize

from benchmarks.reference import Reference, as_array, join_pose
from ee_control import Chain, EEControlError, Kinematics, solve_ik
from ee_control.backends.fused import cpu
from tests.support import robots
from tests.support.selection import sampled, slow

pytestmark = sampled(backend="torch")

ARMS = {
    "panda": lambda: (robots.PANDA_URDF, "panda_hand_tcp"),
    "ur5": lambda: (robots.example_urdf("ur_description/urdf/ur5_robot.urdf"), "tool0"),
    "xarm7": lambda: (robots.example_urdf("xarm_description/urdf/xarm7.urdf"), "link_eef"),
}


def load(name):
    path, tip = ARMS[name]()
    if not path.exists():
        pytest.skip(f"this example-robot-data has no {path.name}")
    chain = Chain.from_urdf(path, tip)
    return chain, Reference(path, chain)


def assert_within_limits(chain, q):
    assert torch.equal(q.cpu(), q.cpu().clamp(*robots.limits(chain, q.dtype)))


@pytest.mark.parametrize("name", ARMS)
def test_reaches_999_in_1000_random_poses(name, device):
    chain, reference = load(name)
    goal = reference.pose(robots.anywhere(chain, 10_000))
    solution = solve_ik(chain, join_pose(goal).to(device))
    position_error, rotation_error = reference.errors(solution.q, goal)
    assert ((position_error < 1e-3) & (rotation_error < np.radians(0.1))).mean() >= 0.999
    assert solution.converged.float().mean() >= 0.999
    assert_within_limits(chain, solution.q)


def test_the_seed_alone_decides_a_rows_answer(panda):
    pose = Kinematics(panda).pose(robots.anywhere(panda, 600))
    together = solve_ik(panda, pose, seed=3).q
    assert torch.equal(
        solve_ik(panda, pose[:40].view(4, 10, 7), seed=3).q.view(40, 7), together[:40]
    )
    assert (solve_ik(panda, pose, seed=4).q - together).abs().amax(1).median() > 0.1


def test_an_unreachable_pose_is_flagged_with_the_nearest_answer(panda):
    reference, position = Reference(robots.PANDA_URDF, panda), np.array([1.5, -0.4, 0.8])
    pose = torch.tensor([*position, 1, 0, 0, 0]).float()
    solution = solve_ik(panda, pose, axis_weights=(1, 1, 1, 0, 0, 0))
    assert not solution.converged

    def miss(q):
        return np.linalg.norm(reference.pose(q[None])[0] - position)

    bounds = list(zip(panda.lower, panda.upper))
    nearest = min(minimize(miss, q, bounds=bounds).fun for q in as_array(robots.anywhere(panda, 4)))
    assert miss(as_array(solution.q)) < nearest + 1e-3
    assert solution.position_error == pytest.approx(miss(as_array(solution.q)), abs=1e-5)


@pytest.mark.parametrize("name", ["panda", "ur5"])
def test_the_answer_is_the_nearest_to_q(name):
    chain, reference = load(name)
    known = robots.anywhere(chain, 200)
    q, pose = known + 0.5 * torch.randn_like(known), join_pose(reference.pose(known))
    solution = solve_ik(chain, pose, q=q)
    assert solution.converged.all()
    assert reference.errors(solution.q, reference.pose(known))[0].max() < 1e-4
    assert_within_limits(chain, solution.q)
    # The joints that made the pose are an answer too.
    assert ((solution.q - q).norm(dim=1) < (known - q).norm(dim=1) + 0.01).float().mean() >= 0.99


@slow
def test_whole_turns_toward_q_keep_out_of_the_margin():
    chain, reference = load("ur5")
    lower, upper = robots.limits(chain)
    goal = reference.pose(robots.anywhere(chain, 200).clamp(lower + 0.3, upper - 0.3))
    solution = solve_ik(chain, join_pose(goal), q=robots.anywhere(chain, 200), limit_margin=0.3)
    assert (reference.errors(solution.q, goal)[0] < 1e-4).mean() >= 0.99


@slow
def test_answers_on_a_limit_follow_their_goal_in_the_gradient(panda):
    kinematics = Kinematics(panda)
    pose = kinematics.pose(robots.anywhere(panda, 1000)).requires_grad_()
    solution = solve_ik(panda, pose)
    (gradient,) = torch.autograd.grad(kinematics.pose(solution.q)[:, 0].sum(), pose)
    assert solution.at_limit.sum() > 100
    assert ((gradient[solution.at_limit, 0] - 1).abs() < 0.1).float().mean() > 0.97


@slow
@pytest.mark.parametrize("side", [-1, 1])
@pytest.mark.parametrize("from_q", [False, True])
def test_narrower_limits_choose_the_elbows_branch(side, from_q, device):
    chain, reference = load("ur5")
    elbow, known = chain.joint_names.index("elbow_joint"), robots.anywhere(chain, 200)
    known[:, elbow] = side * (0.3 + 2 * torch.rand(200))
    goal, other_branch = reference.pose(known), known.clone()
    other_branch[:, elbow] *= -1
    pose, q = join_pose(goal).to(device), other_branch.to(device) if from_q else None
    assert (side * solve_ik(chain, pose, q=q).q[:, elbow] < 0).sum() > 20
    solution = solve_ik(chain, pose, q=q, **{"lower" if side > 0 else "upper": {"elbow_joint": 0}})
    assert solution.converged.all()
    assert np.max(reference.errors(solution.q, goal)) < 1e-4
    assert (side * solution.q[:, elbow] >= 0).all()
    assert_within_limits(chain, solution.q)


@pytest.mark.parametrize("margin", [None, 0.1])
def test_answers_keep_inside_a_small_box(panda, backend, margin):
    reference = Reference(robots.PANDA_URDF, panda)
    lower, upper = robots.PANDA_REST - 0.3, robots.PANDA_REST + 0.3
    goal = reference.pose(robots.PANDA_REST + 0.4 * (torch.rand(20, 7) - 0.5))
    pose = torch.cat([join_pose(goal), torch.tensor([[-0.4, 0.3, 0.2, 0, 1, 0, 0]])])
    given = {"lower": lower, "upper": upper.tolist(), "limit_margin": margin}
    solution = solve_ik(panda, pose, backend=backend, starts=8, **given)
    assert solution.converged.tolist() == [True] * 20 + [False]
    assert solution.at_limit[-1]
    assert np.max(reference.errors(solution.q[:20], goal)) < 1e-4
    assert ((solution.q - robots.PANDA_REST).abs() < 0.3 - (margin or 0) + 1e-6).all()


def test_equal_limits_lock_a_joint_and_wider_ones_change_nothing(panda):
    reference, known = Reference(robots.PANDA_URDF, panda), robots.anywhere(panda, 100)
    known[:, 2] = 0.25
    goal, locked = reference.pose(known), {"panda_joint3": 0.25}
    solution = solve_ik(panda, join_pose(goal), lower=locked, upper=locked)
    assert (solution.q[:, 2] == 0.25).all()
    assert np.max(reference.errors(solution.q, goal)) < 1e-4
    wider = solve_ik(panda, join_pose(goal), lower=-math.inf, upper=np.full(7, 9))
    assert torch.equal(wider.q, solve_ik(panda, join_pose(goal)).q)


def test_new_limits_compile_nothing(panda, monkeypatch):
    pose = Kinematics(panda).pose(robots.PANDA_REST)
    solve_ik(panda, pose, lower={"panda_joint1": 0.1})
    monkeypatch.setattr(cpu, "launcher", lambda source: pytest.fail("It compiled a kernel."))
    solution = solve_ik(panda, pose, upper={"panda_joint3": -0.2})
    assert solution.converged
    assert solution.q[2] <= -0.2


def test_bad_rows_and_odd_shapes(panda, backend):
    pose = Kinematics(panda, backend).pose(robots.near_rest(3))
    pose[1, 2] = math.nan
    solution = solve_ik(panda, pose, backend=backend, q=robots.PANDA_REST, starts=2)
    assert solution.invalid.tolist() == [False, True, False]
    assert solution.converged.tolist() == [True, False, True]
    assert torch.equal(solution.q[1], robots.PANDA_REST)
    for batch in ((), (0,), (2, 0)):
        assert solve_ik(panda, pose[0].expand(*batch, 7), backend=backend).q.shape == (*batch, 7)


def test_the_answer_has_the_gradient_of_a_local_solve(panda):
    kinematics = Kinematics(panda, "torch", dtype=torch.float64)
    pose = kinematics.pose(robots.near_rest(1)[0].double())
    moved = torch.autograd.functional.jacobian(
        lambda pose: kinematics.pose(solve_ik(panda, pose, backend="torch").q), pose
    )
    assert torch.allclose(moved[:3, :3], torch.eye(3).double(), atol=1e-3)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"starts": 0}, "starts must be a whole number from 1 up"),
        ({"seed": 0.5}, "seed must be a whole number"),
        ({"pose": [0] * 7}, "pose must be a torch.Tensor, not list"),
        ({"pose": torch.zeros(6)}, r"pose has shape \(6,\)"),
        ({"q": torch.zeros(9)}, r"q has shape \(9,\)"),
        ({"max_joint_step": 1}, "solve_ik cannot honour max_joint_step"),
        ({"lower": [0] * 6}, "lower has 6 numbers.*panda_joint7"),
        ({"lower": torch.zeros(2, 7)}, "(?s)lower must be a number.*same for all poses"),
        ({"lower": torch.zeros(7).to_sparse()}, "lower must be a number"),
        ({"upper": [math.nan] * 7}, "upper must be a number.*inf keeps"),
        ({"upper": "up"}, "upper must be a number"),
        ({"upper": {"panda_jont4": 0}}, "upper: Unknown joint 'panda_jont4'. Did you mean"),
        ({"lower": {"panda_joint4": 90}}, "'panda_joint4' no position.*-0.0698, in radians"),
        ({"lower": -1, "upper": -2}, "'panda_joint1' no position.*least -1 and at most -2"),
        ({"lower": {"panda_joint1": 2.8}, "limit_margin": 0.1}, "limit_margin.*limits 2.8 and"),
        ({"tolerence": 1}, "Did you mean 'tolerance'"),
    ],
)
def test_wrong_arguments_are_named(panda, arguments, words):
    with pytest.raises(EEControlError, match=words):
        solve_ik(panda, **{"pose": torch.ones(7), **arguments})
