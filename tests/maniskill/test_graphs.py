"""A CUDA graph of ``agent.set_action`` moves the robot as the calls themselves do."""

import pytest
import torch

import ee_control.maniskill as plugin
from ee_control import EEControlError
from tests.maniskill.conftest import Maker
from tests.maniskill.torque import IMPEDANCE, arm_of
from tests.support.gpu import always_on_cuda, needs_gpu
from tests.support.selection import sampled, slow
from tests.support.sim import needs_release, panda_with

pytestmark = [
    sampled,
    needs_gpu,
    always_on_cuda,
    needs_release("3.0.0b22", "the controller's saved state"),
]
TARGET = "pd_ee_target_delta_pose"


@pytest.fixture
def make(monkeypatch):
    maker = Maker("many on cuda", monkeypatch)
    yield maker
    maker.close()


def captured(env):
    """A function that replays the capture on an action."""
    static = torch.zeros(env.action_space.shape, device=env.device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        env.agent.set_action(static)
    return lambda action: (static.copy_(action), graph.replay())


def advance(env, set_action, action):
    set_action(action)
    env.scene.px.gpu_apply_articulation_target_position()
    obs = env.step(None)[0]
    targets = [getattr(x, "_target_qpos", 0) for x in env.agent.controller.controllers.values()]
    return obs, env.get_state_dict(), torch.cat([x for x in targets if torch.is_tensor(x)], dim=1)


@pytest.mark.parametrize(
    ("mode", "settings", "gripper"),
    [
        (TARGET, {}, {"use_delta": True, "use_target": True}),
        (TARGET, {"backend": "torch", "max_iterations": 3}, {}),
        ("pd_ee_delta_pose", {"hold": True}, {}),
        ("pd_ee_delta_pose", {"hold": False}, {}),
        (IMPEDANCE, {"hold": True}, {}),
        (TARGET, {"max_joint_acceleration": 2.0}, {}),
    ],
    ids=["target", "target on torch", "hold", "no hold", "impedance", "set-points"],
)
def test_replays_follow_steps_resets_and_restored_states(make, mode, settings, gripper):
    plugin.configure(**settings)
    actions = 0.4 * torch.rand(18, 3, 7) * (torch.rand(6, 1, 7) > 0.4).repeat_interleave(3, dim=0)
    actions[7, 1] = torch.nan
    runs = []
    for is_replayed in (False, True):
        env = make(mode)
        vars(env.agent.controller.configs["gripper"]).update(gripper)
        with torch.inference_mode():
            env.agent.set_action(actions[0].to(env.device))
        seen = [env.get_state_dict()]
        set_action = captured(env) if is_replayed else env.agent.set_action
        for step, action in enumerate(actions.to(env.device)):
            if step == 5:
                env.reset(seed=1, options={"env_idx": torch.tensor([2], device=env.device)})
            elif step == 10:
                env.set_state_dict(seen[3][1])
            elif step == 13:
                seen.append(advance(env, env.agent.set_action, -action))
            elif step == 16:
                env.reset(seed=2)
            seen.append(advance(env, set_action, action))
        runs.append(seen)
    assert (runs[0][5][0] - runs[0][1][0]).abs().max() > 0.05
    torch.testing.assert_close(*runs, rtol=0, atol=1e-4, equal_nan=True)


def test_the_virtual_target_advances_with_each_replay_and_can_be_assigned(make):
    env = make(TARGET)
    up = torch.tensor([[0, 0, 0.1, 0, 0, 0, 1.0]] * 3, device=env.device)
    env.agent.set_action(0 * up)
    arm, replay = arm_of(env), captured(env)
    for _ in range(2):
        arm._target_pose = start = arm.ee_pose_at_base
        for _ in range(5):
            replay(up)
        risen = (arm.get_state()["target_pose"][:, 2] - start.p[:, 2]).tolist()
        assert risen == pytest.approx([0.05] * 3, abs=1e-5)
    assert not arm.diagnostics.invalid.any()
    replay(torch.nan * up)
    assert arm.diagnostics.invalid.all()


@slow
@pytest.mark.parametrize("mode", [TARGET, IMPEDANCE])
def test_a_capture_needs_a_step_first_and_a_change_asks_for_another(make, mode):
    env = make(mode)
    action = torch.zeros(3, 7, device=env.device)
    with pytest.raises(EEControlError, match="once before capturing"):
        captured(env)
    env.step(action)
    replay = captured(env)
    with pytest.warns(UserWarning, match="capture it again"):
        arm_of(env).configure(limit_margin=0.01)
    replay(action)  # The pretend device raises if it reads memory that has been freed.


def test_interpolation_is_refused(make):
    env = make(task="Empty-v1", robot_uids=panda_with(interpolate=True))
    env.step(torch.zeros(3, 7, device=env.device))
    with pytest.raises(EEControlError, match="interpolate=True"):
        captured(env)
