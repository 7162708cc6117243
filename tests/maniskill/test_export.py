"""``arm.export()``: the simulator's own controller, which runs without the simulator."""

import dataclasses
import pickle
import subprocess
import sys
import warnings

import pytest
import torch
from mani_skill.agents.controllers import PDJointPosControllerConfig
from mani_skill.agents.robots import Panda

import ee_control.maniskill as plugin
from ee_control import ActionController, Box, EEControlError, PerEnv, Plane, Sphere
from tests.maniskill.torque import arm_of
from tests.support import robots
from tests.support.selection import sampled, slow
from tests.support.sim import (
    MODES,
    TORQUE_MODES,
    arm_action,
    drive_targets,
    needs_release,
    panda_with,
    set_qpos,
    with_gripper,
)

pytestmark = needs_release("3.0.0b22", "the SO-100 and stock's present solver")

ROBOTS = {"panda": "PickCube-v1", "so100": "PickCubeSO100-v1"}
AVOIDING = {
    "obstacles": [Plane((0, 0, -0.01)), Box((0.45, 0.25, 0.1), (0.05, 0.05, 0.1))],
    "self_collision": True,
}
ELSEWHERE = """
import sys
for name in ("mani_skill", "sapien", "gymnasium", "trimesh", "scipy"):
    sys.modules[name] = None

def refuse_robot_files(event, arguments):
    assert not (event == "open" and str(arguments[0]).endswith((".urdf", ".srdf", ".stl", ".ply")))

sys.addaudithook(refuse_robot_files)
import torch
from ee_control import ActionController

for name in sys.argv[1:]:
    controller, (first_q, calls) = ActionController.load(name), torch.load(name + ".pt")
    state, outputs = controller.reset(first_q), []
    for q, action, qd in calls:
        output, state = controller.step(q, action, state, qd)
        outputs.append(output)
    torch.save(torch.stack(outputs), name + ".out")
"""


def joints_of(env, controller, values):
    active = [joint.name for joint in env.agent.robot.active_joints]
    return values[:, [active.index(name) for name in controller.joint_names]].clone()


def play(env, steps=100):
    """The exported controller, its calls' arguments under noise, and what the simulator did."""
    arm, robot, calls, outputs = arm_of(env), env.agent.robot, [], []
    controller, gives_torques = arm.export(), not env.control_mode.startswith("pd_")
    first_q, waiting = joints_of(env, controller, robot.get_qpos()), []

    def substep(real=arm.before_simulation_step):
        real()
        q, qd = (joints_of(env, controller, x) for x in (robot.get_qpos(), robot.get_qvel()))
        calls.append((q, waiting.pop() if waiting else None, qd))
        outputs.append(arm.diagnostics.torque.clone())

    if gives_torques:
        arm.before_simulation_step = substep
    for step in range(steps):
        action = arm_action(arm, 1.2)
        if arm.config.use_delta and step % 10 > 6:  # For hold.
            action[:, 1:] = 0.0
        q = joints_of(env, controller, robot.get_qpos())
        waiting.append(action)
        env.step(with_gripper(action))
        if not gives_torques:
            calls.append((q, waiting.pop(), None))
            outputs.append(drive_targets(arm).to(env.device, copy=True))
    return controller, (first_q, calls), torch.stack(outputs)


def replay(controller, first_q, calls):
    state, outputs = controller.reset(first_q), []
    for q, action, qd in calls:
        output, state = controller.step(q, action, state, qd)
        outputs.append(output)
    return torch.stack(outputs)


@pytest.mark.parametrize("robot", ROBOTS)
@pytest.mark.parametrize("avoids", [False, True])
@slow
def test_saved_it_does_the_same_with_no_simulator_and_no_urdf(make_one, tmp_path, robot, avoids):
    plugin.configure(**AVOIDING if avoids else {})
    expected = {}
    for mode in MODES if avoids else [*MODES, *TORQUE_MODES]:
        path = str(tmp_path / f"{mode}.json")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The stiffness")  # The SO-100 is too light for it.
            env = make_one(mode, ROBOTS[robot])
            controller, calls, expected[path] = play(env)
        # The fingers' masses count for the torques, and their places for collisions.
        reads_all = avoids or mode in TORQUE_MODES
        joints = env.agent.robot.active_joints if reads_all else arm_of(env).joints
        assert controller.joint_names == tuple(joint.name for joint in joints)
        controller.save(path)
        torch.save(calls, path + ".pt")
    subprocess.run([sys.executable, "-c", ELSEWHERE, *expected], check=True)
    for path, outputs in expected.items():
        assert outputs.std(dim=0).max() > 0.05
        assert (torch.load(path + ".out") - outputs).abs().max() < 1e-5, path


@pytest.mark.parametrize(
    ("mode", "settings"),
    [
        ("pd_ee_target_delta_pose", {"max_joint_velocity": True, "tool_offset": (0, 0, 0.05)}),
        ("pd_ee_delta_pose", {"preset": "maniskill_gpu", "rotation_vector_actions": True}),
        ("pd_ee_target_delta_pos", {"preset": "maniskill_cpu"}),
        ("impedance_ee_delta_pose", {"payload": 0.3, "limit_margin": 0.1}),
    ],
)
@slow
def test_one_exported_from_a_batch_runs_any_batch(make_many, mode, settings):
    plugin.configure(**settings)
    env = make_many(mode)
    controller, (first_q, calls), outputs = play(env, 20)
    controller = pickle.loads(pickle.dumps(controller))
    one = [tuple(None if x is None else x[1] for x in call) for call in calls]
    assert (replay(controller, first_q[1], one) - outputs[:, 1]).abs().max() < 1e-5


@slow
def test_a_per_env_setting_and_a_changed_config_are_saved(make_many, tmp_path):
    env = make_many("pd_ee_target_delta_pose", "Empty-v1", robot_uids=panda_with(pos_upper=0.03))
    arm = arm_of(env)
    arm.configure(max_joint_step=PerEnv(torch.tensor([0.01, 0.05, 1.0], device=env.device)))
    arm.config.rot_lower, arm.config.delta_solver_config = -0.2, {"alpha": 0.5}
    controller, calls, outputs = play(env, 20)
    controller.save(tmp_path / "arm.json")
    loaded = ActionController.load(tmp_path / "arm.json", device=env.device)
    assert (replay(loaded, *calls) - outputs).abs().max() < 1e-5


@slow
def test_the_joints_that_carry_an_arm_are_read_too(make_one):
    mode = "pd_ee_target_delta_pose"

    class Carried(Panda):
        @property
        def _controller_configs(self):
            configs = super()._controller_configs[mode]
            waist, *others = self.arm_joint_names
            configs["arm"] = dataclasses.replace(configs["arm"], joint_names=others)
            configs["waist"] = PDJointPosControllerConfig([waist], -1.0, 1.0, 1e3, 1e2)
            return {mode: configs}

    env = make_one(mode, "Empty-v1", robot_uids=Carried)
    set_qpos(env, torch.cat([robots.PANDA_REST, torch.zeros(2)])[None])
    env.agent.controller.reset()
    controller, robot = arm_of(env).export(), env.agent.robot
    assert controller.joint_names == tuple(f"panda_joint{x}" for x in "2345671")
    state = controller.reset(joints_of(env, controller, robot.get_qpos()))
    for _ in range(10):
        action, q = 0.3 * torch.randn(1, 8), joints_of(env, controller, robot.get_qpos())
        targets, state = controller.step(q, action[:, :6], state)
        env.step(action)
        assert (targets - drive_targets(arm_of(env))).abs().max() < 1e-5


@pytest.mark.parametrize("mode", MODES)
@sampled
def test_one_from_a_chain_is_the_pandas_own(make_one, mode):
    _, (first_q, calls), outputs = play(make_one(mode), 10)
    own = ActionController(robots.panda(), mode=mode)
    # The simulator keeps the robot's dimensions in float32.
    assert (replay(own, first_q, calls) - outputs).abs().max() < 1e-3


def test_it_is_the_object_that_the_arm_runs_and_never_changes(make_one):
    env = make_one()
    arm, q, action = arm_of(env), robots.PANDA_REST, torch.ones(6)
    controller = arm.export()
    env.step(torch.zeros(7))
    assert arm.export() is controller is arm._adapter.controller
    before = controller.step(q, action, controller.reset(q))[0]
    arm.configure(max_joint_step=0.01)
    assert torch.equal(controller.step(q, action, controller.reset(q))[0], before)
    assert (arm.export().step(q, action, controller.reset(q))[0] - q).abs().max() < 0.0101


@pytest.mark.filterwarnings("ignore:ee_control's arm takes the slower route")
@pytest.mark.parametrize(
    ("mode", "method"),
    [
        *(
            ("pd_ee_delta_pose", x)
            for x in ("_preprocess_action", "set_drive_targets", "set_action")
        ),
        ("pd_ee_pose", "compute_target_pose"),
        ("osc_ee_delta_pose", "_clip_and_scale_action"),
        ("impedance_ee_delta_pose", "before_simulation_step"),
    ],
)
@sampled
def test_an_override_is_an_error_that_names_it(make_one, mode, method):
    arm = arm_of(make_one(mode))
    real = getattr(arm, method)
    setattr(arm, method, lambda *arguments: real(*arguments))
    with pytest.raises(EEControlError, match=f"cannot be exported.*{method} is replaced"):
        arm.export()
    delattr(arm, method)
    assert isinstance(arm.export(), ActionController)


def test_an_actor_is_an_error_that_names_it(make_one):
    plugin.configure("torch")
    env = make_one()
    for obstacles, named in (([Sphere((1, 1, 1), 0.1), env.cube], "'cube'"), ("static", "static")):
        arm_of(env).configure(obstacles=obstacles)
        with pytest.raises(EEControlError, match=f"cannot be exported.*{named}"):
            arm_of(env).export()


@needs_release("3.0.0b22", "the Panda's fingers as they are now")
def test_fingers_that_are_left_out_count_as_they_were_exported(make_one):
    arm = arm_of(env := make_one())
    arm.configure(obstacles=[Box((0.615, 0, 0.1), (0.05, 0.015, 0.02))])
    controller, q = arm.export(), env.agent.robot.get_qpos()
    down, closed = torch.tensor([[0, 0, -0.6, 0, 0, 0]]), q * (torch.arange(9) < 7)
    whole, left_out, shut = (
        controller.step(x, down, controller.reset(x))[0] for x in (q, q[:, :7], closed)
    )
    assert torch.equal(whole, left_out) and (whole - shut).abs().max() > 0.01
