"""The virtual target and the hold, through partial resets, restores and unreachable commands."""

import numpy as np
import pytest
import torch

import ee_control.maniskill as plugin
from benchmarks.reference import errors, split_pose
from ee_control import EEControlError
from tests.maniskill.test_launches import panda_with_gripper
from tests.support.selection import pairwise, sampled, slow
from tests.support.sim import arm_action, arm_of, drive_targets, set_qpos, stock_goal, with_gripper

pytestmark = sampled(make="many on cpu")

TARGET, DELTA = "pd_ee_target_delta_pose", "pd_ee_delta_pose"


def push(env, steps, *values):
    """The hand's positions while it is given the same action."""
    action = torch.zeros(env.num_envs, env.single_action_space.shape[0], device=env.device)
    action[:, : len(values)] = torch.tensor(values)
    path = []
    for _ in range(steps):
        env.step(action)
        path.append(arm_of(env).ee_pose_at_base.p.cpu())
    return torch.stack(path)


@pytest.fixture(params=["target mode", "hold"])
def stateful(request):
    """A mode whose next step depends on its state. The hand rises, and is told to stay in x."""
    plugin.configure(hold=request.param == "hold")
    return TARGET if request.param == "target mode" else DELTA


def test_a_partial_reset_leaves_the_others_bit_for_bit(make_many, stateful):
    paths = []
    for is_reset in (False, True):
        env = make_many(stateful, num_envs=4)
        push(env, 3, 0, 0, 0.5)
        if is_reset:
            env.reset(options={"env_idx": torch.tensor([0], device=env.device)})
            restarted = arm_of(env).ee_pose_at_base.p[0].cpu()
        else:
            # Any reset twice hands all buffers to PhysX, which rounds them and its warm start.
            for _ in range(2):
                set_qpos(env, env.agent.robot.get_qpos())
        paths.append(push(env, 10, 0))
    assert torch.equal(paths[0][:, 1:], paths[1][:, 1:])
    assert (paths[1][-1, 0] - restarted).norm() < 1e-3


def next_targets(env):
    arm_of(env).set_action(torch.zeros(env.num_envs, 6))
    return drive_targets(arm_of(env))


def as_numpy(state):
    if isinstance(state, dict):
        return {key: as_numpy(value) for key, value in state.items()}
    return state.cpu().numpy()


@pairwise
@pytest.mark.parametrize("how", ["dict", "numpy", "flat"])
def test_a_restored_state_gives_the_same_next_step(make, stateful, how):
    env = make(stateful)
    push(env, 3, 0, 0, 0.5)
    state = env.get_state() if how == "flat" else env.get_state_dict()
    expected = next_targets(env)
    push(env, 3, 0.5, 0.5, 0.5)
    if how == "flat":
        env.set_state(state)
    else:
        env.set_state_dict(as_numpy(state) if how == "numpy" else state)
    assert torch.equal(next_targets(env), expected)


def rows_of(state, rows):
    if isinstance(state, dict):
        return {key: rows_of(value, rows) for key, value in state.items()}
    return state[rows]


def test_restoring_some_environments_leaves_the_others(make_many, stateful):
    env = make_many(stateful)
    push(env, 2, 0, 0, 0.5)
    early = env.get_state_dict()
    push(env, 2, 0.5, 0, 0.5)
    expected, rows = env.get_state_dict()["controller"]["arm"], torch.tensor([1])
    expected = {
        key: x.index_copy(0, rows.to(x.device), early["controller"]["arm"][key][rows])
        for key, x in expected.items()
    }
    env.set_state_dict(rows_of(early, rows), rows)
    torch.testing.assert_close(env.get_state_dict()["controller"]["arm"], expected, rtol=0, atol=0)


def test_a_reset_to_a_state_keeps_its_goal(make, stateful):
    gripper = {"use_delta": True, "use_target": True}
    env = make(stateful, "Empty-v1", robot_uids=panda_with_gripper(**gripper))
    if "reset_to_env_states" not in type(env).reset.__wrapped__.__code__.co_consts:
        pytest.skip("this ManiSkill's reset has no option reset_to_env_states")
    push(env, 3, 0, 0, 0.5, 0, 0, 0, 1)
    state, expected = env.get_state_dict(), next_targets(env)
    env.reset(options={"reset_to_env_states": {"env_states": state}})
    torch.testing.assert_close(env.get_state_dict()["controller"], state["controller"])
    assert torch.equal(next_targets(env), expected)


def test_a_task_that_edits_its_state_in_a_reset_starts_afresh(make, stateful):
    env = make(stateful)
    push(env, 3, 0, 0, 0.5)
    initialize = env._initialize_episode
    env._initialize_episode = lambda *given: (
        initialize(*given),
        env.set_state_dict(env.get_state_dict()),
    )
    env.reset(seed=1)
    assert (next_targets(env) - arm_of(env).qpos.cpu()).abs().max() < 1e-4


def state_of(agent):
    try:
        return agent.get_state()
    except AttributeError as problem:
        if "get_pose" not in str(problem):
            raise
        pytest.skip("this ManiSkill's own agent.get_state fails")


def test_the_agents_own_state_has_the_goal_too(make_one, stateful):
    env = make_one(stateful)
    push(env, 3, 0, 0, 0.5)
    state, expected = state_of(env.agent), next_targets(env)
    push(env, 3, 0, 0, 0.5)
    push(env, 3, 0)
    env.agent.set_state(state)
    assert torch.equal(next_targets(env), expected)


@pytest.mark.parametrize("by", ["another mode", "a state without it"])
def test_a_hold_ends_when_the_hand_is_moved_by(make_one, by):
    plugin.configure(hold=True)
    env = make_one(DELTA)
    state = None if by == "another mode" else state_of(env.agent)
    push(env, 3, 0, 0, 0.5)
    push(env, 3, 0)
    if by == "another mode":
        env.agent.set_control_mode("pd_joint_delta_pos")
        env.agent.controller.reset()
        for _ in range(3):
            env.step(torch.ones(1, 8))
        env.agent.set_control_mode(DELTA)
    else:
        env.agent.set_state({**state, "controller": {}})
    assert (next_targets(env) - arm_of(env).qpos).abs().max() < 1e-4


def test_a_state_without_the_controllers_restarts_the_goal_at_the_hand(make, stateful):
    env = make(stateful)
    state = env.get_state_dict()
    del state["controller"]
    push(env, 3, 0, 0, 0.5)
    env.set_state_dict(state)
    assert (next_targets(env) - arm_of(env).qpos.cpu()).abs().max() < 1e-4


def test_each_robot_of_two_gets_its_own_state_back(make_one):
    env = make_one(TARGET, "TwoRobotPickCube-v1")
    state = env.get_state_dict()
    env.step({uid: torch.ones(7) for uid in env.agent.agents_dict})
    env.set_state_dict(state)
    torch.testing.assert_close(env.get_state_dict()["controller"], state["controller"])


def test_a_saved_goal_of_the_wrong_shape_is_named(make_one):
    env = make_one(TARGET)
    state = env.get_state_dict()
    state["controller"]["arm"]["target_pose"] = torch.zeros(1, 6)
    with pytest.raises(EEControlError, match=r"target_pose has shape \(1, 6\).*\(1, 7\)"):
        env.set_state_dict(state)


@pairwise
@pytest.mark.parametrize("mode", [TARGET, DELTA])
@pytest.mark.parametrize("way", [(1, 0, 0), (1, 0, 0.5), (0.5, 1, 0.5)], ids=str)
def test_the_hand_turns_back_at_once_after_pushing_out_of_reach(make, mode, way):
    env, outward = make(mode), torch.nn.functional.normalize(torch.tensor(way).float(), dim=0)
    farthest = push(env, 60, *way)[-1]
    back = (farthest - push(env, 8, *(-x for x in way))) @ outward
    assert back[2].min() > 0.02
    assert back[-1].min() > 0.1


@pytest.mark.parametrize("speed", [0.25, 2.0])
def test_a_velocity_limit_does_not_let_the_target_run_away(make_one, speed):
    plugin.configure("torch", max_joint_velocity=speed)
    env = make_one(TARGET)
    push(env, 15, 0, 1)
    back = push(env, 3, 0, -1)[:, 0, 1]
    assert back[2] < back[1]


@pytest.mark.parametrize("settings", [{"max_iterations": 1}, {"tolerance": 5e-3}], ids=str)
def test_a_search_that_stops_early_keeps_a_reachable_target(make_one, settings):
    plugin.configure(**settings)
    env = make_one(TARGET)
    start = arm_of(env)._target_pose.p.clone()
    for move in ((0, 0.6, 0), (0, 0, 0.6), (0, -0.6, 0), (0, 0, -0.6)):
        push(env, 4, *move)
    assert (arm_of(env)._target_pose.p - start).norm() < 1e-5


def test_a_position_mode_keeps_its_orientation_through_a_push_out_of_reach(make_one):
    env = make_one("pd_ee_target_delta_pos")
    before = split_pose(arm_of(env)._target_pose.raw_pose)
    push(env, 15, -1)
    assert arm_of(env)._target_pose.p[0, 0] > before[0][0, 0] - 1.4
    assert errors(split_pose(arm_of(env)._target_pose.raw_pose), before)[1] < 1e-5


def test_a_held_rotation_stops_winding_too(make_one):
    env = make_one(TARGET)
    push(env, 150, 0, 0, 0, 0, 0, 1)
    poses = (arm_of(env)._target_pose, arm_of(env).ee_pose_at_base)
    assert errors(*(split_pose(pose.raw_pose) for pose in poses))[1].max() < 0.3


def test_reachable_targets_stay_as_stocks_however_far_they_lead(make):
    env, leads = make(TARGET), []
    arm = arm_of(env)
    for values in [(-1, 0, 1)] * 2 + [(0, 1, 0)] * 3 + [(0, -1, 0)] * 6:
        action = torch.tensor([[*values, 0.3, 0, 0.5]] * env.num_envs, device=env.device)
        goal = split_pose(stock_goal(arm, action))
        env.step(with_gripper(action))
        assert np.max(errors(split_pose(arm._target_pose.raw_pose), goal)) < 1e-5
        leads.append((arm._target_pose.p - arm.ee_pose_at_base.p).norm(dim=1).max())
    assert max(leads) > 0.14


@pytest.mark.parametrize("mode", [TARGET, DELTA])
def test_commands_of_a_twentieth_of_a_millimetre_add_up(make, mode):
    paths = [push(make(mode), 20, 0, size)[-1, :, 1] for size in (0, 5e-4)]
    # Of 1 mm in all, a delta mode forgets what the drives have not covered.
    assert (paths[1] - paths[0]).min() > (0.8e-3 if mode == TARGET else 0.3e-3)


def sinking_under_one_newton(env, steps, *values):
    hands = arm_of(env).ee_link._objs
    env._before_simulation_step = lambda: [
        hand.add_force_torque([0, 0, -1], [0, 0, 0]) for hand in hands
    ]
    start = arm_of(env).ee_pose_at_base.p[:, 2].cpu()
    return (start - push(env, steps, *values)[-1, :, 2]).max()


@slow
def test_the_hold_keeps_a_loaded_hand_in_place(make):
    if make.path == "physx_cuda":
        pytest.skip("pushes on a link through PhysX's CPU interface")
    plugin.configure(hold=False)
    plain = make(DELTA)
    assert sinking_under_one_newton(plain, 40, 0) > 5e-3
    plugin.configure()
    env = make(DELTA)
    assert env.get_obs().shape == plain.get_obs().shape
    assert sinking_under_one_newton(env, 200, 0) < 1e-3
    assert sinking_under_one_newton(env, 40, 0, 0.05) < 1e-3


def test_the_hold_changes_neither_a_move_nor_where_it_stops(make_one):
    envs = [make_one(DELTA)]
    plugin.configure(hold=True)
    envs.append(make_one(DELTA))
    for _ in range(5):
        action = with_gripper(arm_action(arm_of(envs[0]), 0.5))
        for env in envs:
            env.step(action)
    assert torch.allclose(*map(next_targets, envs), atol=1e-4)
