"""The workloads, and the check of answers to goals that may be out of reach."""

import numpy as np
import pytest
import torch

from benchmarks import robots, workloads
from benchmarks.checks import judge_targets
from benchmarks.contenders import Contender
from benchmarks.reference import landed, split_pose
from ee_control import Controller

ROWS = 256
OURS = Contender("fused, accurate", "ours", None)


@pytest.fixture(scope="module")
def robot(tmp_path_factory):
    return robots.load("panda", tmp_path_factory.mktemp("robot"))


@pytest.fixture(scope="module")
def exploring(robot):
    return robot.commands(ROWS, "cpu", workloads.EXPLORING)


def within_reach(robot, commands):
    targets = robot.reference_targets(commands.q, commands.goal)
    assert ((targets >= robot.lower) & (targets <= robot.upper)).all()
    return torch.tensor(landed(*robot.reference.errors(targets, split_pose(commands.goal))))


def test_about_a_quarter_of_exploring_is_out_of_reach(robot, exploring):
    out = ~within_reach(robot, exploring)
    assert 0.15 < out.float().mean() < 0.35
    assert 2 <= out[:16].sum() <= 6  # The published batch of 16 is a fair sample.


def test_exploring_commands_are_actions_that_maniskill_would_not_clip(exploring):
    moves = exploring.delta_euler
    assert moves[:, :3].abs().max().item() == pytest.approx(0.1)
    assert moves[:, 3:].norm(dim=1).max().item() == pytest.approx(0.1)
    # A unit normal lies beyond 1 with a probability of 0.32.
    assert (moves[:, :3].abs() > 0.0999).float().mean().item() == pytest.approx(0.32, abs=0.05)


def test_starts_anywhere_fill_the_limits_and_have_goals_within_reach(robot):
    commands = robot.commands(ROWS, "cpu", workloads.ANYWHERE)
    shares = (commands.q.numpy() - robot.lower) / (robot.upper - robot.lower)
    np.testing.assert_allclose([shares.min(axis=0), 1 - shares.max(axis=0)], 0.025, atol=0.025)
    assert within_reach(robot, commands).float().mean() > 0.98


@pytest.mark.parametrize("workload", workloads.TITLES)
def test_a_small_batch_is_the_start_of_a_large_one(robot, workload):
    small, large = (robot.commands(rows, "cpu", workload) for rows in (3, ROWS))
    torch.testing.assert_close(small.q, large.q[:3], atol=1e-3, rtol=0)
    torch.testing.assert_close(small.delta, large.delta[:3])


def test_the_right_answer_passes(robot, exploring):
    targets = Controller(robot.chain).step(exploring.q, exploring.delta)
    verdict = judge_targets(OURS, robot, exploring, targets)
    assert verdict.problem == ""
    assert abs(verdict.landed - within_reach(robot, exploring).float().mean()) < 0.02


def test_a_search_that_stops_early_fails(robot, exploring):
    targets = Controller(robot.chain, max_iterations=3).step(exploring.q, exploring.delta)
    assert "miss a goal" in judge_targets(OURS, robot, exploring, targets).problem


@pytest.mark.parametrize(
    ("share", "problem"), [(0, "behind it"), (0.5, "behind it"), (-0.2, "further from the goal")]
)
def test_giving_up_out_of_reach_fails(robot, exploring, share, problem):
    targets = Controller(robot.chain).step(exploring.q, exploring.delta)
    lower, upper = (torch.tensor(x).float() for x in (robot.lower, robot.upper))
    part = (exploring.q + share * (targets - exploring.q)).clamp(lower, upper)
    spoiled = torch.where(within_reach(robot, exploring)[:, None], targets, part)
    assert problem in judge_targets(OURS, robot, exploring, spoiled).problem


def test_a_target_beyond_a_limit_has_not_landed(robot):
    commands = robot.commands(ROWS, "cpu")
    targets = Controller(robot.chain).step(commands.q, commands.delta)
    targets[:64, 0] += 2 * torch.pi
    assert judge_targets(OURS._replace(kind="peer"), robot, commands, targets).landed == 0.75
    assert "64 rows leave" in judge_targets(OURS, robot, commands, targets).problem
