"""An override or a live change of stock's hooks does what it does with stock."""

import functools
import math
import sys
import warnings
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
import torch
from mani_skill.agents.controllers import (
    PDEEPosController,
    PDEEPoseController,
    PDJointPosController,
    pd_ee_pose,
)
from mani_skill.agents.controllers.base_controller import BaseController, CombinedController
from mani_skill.utils import gym_utils
from mani_skill.utils.structs import Articulation, Pose

import ee_control.maniskill as plugin
from benchmarks.reference import errors, split_pose
from ee_control import EEControlError
from ee_control.maniskill import release
from tests.maniskill.conftest import _stock
from tests.support import robots
from tests.support.gpu import Operations, always_on_cuda, no_synchronisation
from tests.support.selection import pairwise, sampled, slow
from tests.support.sim import (
    MODES,
    all_drive_targets,
    arm_action,
    arm_of,
    drive_targets,
    needs_release,
    place_arm,
    with_gripper,
)

pytestmark = sampled(make="many on cpu")

ACTION = torch.tensor([0, 0, 0.5, 0, 0, 0.5, 1])
SOLVER = sys.modules.get("mani_skill.agents.controllers.utils.kinematics")
needs_solver_class = needs_release("3.0.0b7", "the Kinematics class")


@contextmanager
def our_warnings():
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(w.message) for w in caught if "ee_control" in w.filename]


def wrap(patch, owner, name, after):
    """Replace a method by one that passes its result through ``after``."""
    before = getattr(owner, name)
    patch.setattr(owner, name, functools.wraps(before)(lambda *a, **k: after(before(*a, **k))))


def subclass(arm, **members):
    arm.__class__ = type("Mine", (type(arm),), members)


def capped(goal):
    return Pose.create_from_pq(goal.p.clamp(max=goal.p.new_tensor([9, 9, 0.19])), goal.q)


def flipped(action):
    return torch.cat([action[:, :3], -action[:, 3:]], dim=1)


def raised(pose):
    return Pose.create_from_pq(pose.p + pose.p.new_tensor([0, 0.02, 0]), pose.q)


# Each change takes a MonkeyPatch and an arm.


def bounds_replaced(patch, arm):
    arm.action_space_low, arm.action_space_high = (
        arm.action_space_low / 4,
        arm.action_space_high / 4,
    )


def bounds_written(patch, arm):
    for bound in (arm.action_space_low, arm.action_space_high):
        bound.data.mul_(0.25)  # Not even its version counter shows this.


def bounds_given_new_memory(patch, arm):
    arm.action_space_high.data = 0.25 * arm.action_space_high


def bounds_in_float64(patch, arm):
    arm.action_space_high = 0.25 * arm.action_space_high.double()


def not_normalized(patch, arm):
    arm._normalize_action = False
    return 0.02


def rot_lower_for_each_environment(patch, arm):
    arm.config.rot_lower = torch.full((arm.scene.num_envs, 1), 0.2, device=arm.device)


def goal_in_a_subclass(patch, arm):
    parent = type(arm).compute_target_pose
    subclass(arm, compute_target_pose=lambda *arguments: capped(parent(*arguments)))


def goal_on_the_instance(patch, arm):
    wrap(patch, arm, "compute_target_pose", capped)


def goal_on_stocks_class(patch, arm):
    wrap(patch, PDEEPoseController, "compute_target_pose", capped)


def sign_on_stocks_class(patch, arm):
    wrap(patch, PDEEPoseController, "_clip_and_scale_action", flipped)


def sign_on_the_arms_class(patch, arm):
    wrap(patch, type(arm), "_clip_and_scale_action", flipped)


def sign_by_another_stock_method(patch, arm):
    plain = BaseController._clip_and_scale_action
    patch.setattr(PDEEPoseController, "_clip_and_scale_action", plain)


def preprocessing_on_the_base_class(patch, arm):
    wrap(patch, BaseController, "_preprocess_action", lambda action: 0.5 * action)


def scaling_function(patch, arm):
    wrap(patch, gym_utils, "clip_and_scale_action", lambda action: 0.5 * action)


def set_action_on_stocks_class(patch, arm):
    before = PDEEPosController.set_action
    patch.setattr(PDEEPosController, "set_action", lambda self, action: before(self, -action / 2))


def measured_pose_in_a_subclass(patch, arm):
    subclass(arm, ee_pose=property(lambda self: raised(self.ee_link.pose)))


def measured_pose_on_stocks_class(patch, arm):
    before = PDEEPosController.ee_pose_at_base.fget
    patch.setattr(PDEEPosController, "ee_pose_at_base", property(lambda x: raised(before(x))))


def other_link(patch, arm):
    arm.ee_link = arm.articulation.links_map["panda_hand"]


def solver_on_the_instance(patch, arm):
    wrap(patch, arm.kinematics, "compute_ik", lambda q: q + 0.05)


def solver_on_its_class(patch, arm):
    owner = PDEEPosController if SOLVER is None else SOLVER.Kinematics
    wrap(patch, owner, "compute_ik", lambda q: q + 0.05)


def solver_with_a_locked_joint(patch, arm):
    arm.kinematics.qmask[6] = False


def setter_on_stocks_class(patch, arm):
    before = PDJointPosController.set_drive_targets
    patch.setattr(PDJointPosController, "set_drive_targets", lambda x, q: before(x, 0.95 * q))


def setter_of_the_robot(patch, arm):
    before = Articulation.set_joint_drive_targets
    patch.setattr(Articulation, "set_joint_drive_targets", lambda x, q, *a: before(x, 0.95 * q, *a))


KERNEL_WITHOUT_A_WORD = [bounds_replaced, bounds_written, bounds_given_new_memory, not_normalized]
KERNEL_WITHOUT_A_WORD.append(rot_lower_for_each_environment)
MEASUREMENTS = [measured_pose_in_a_subclass, measured_pose_on_stocks_class, other_link]
ROUTES = {
    **dict.fromkeys(KERNEL_WITHOUT_A_WORD),
    **dict.fromkeys([setter_on_stocks_class, setter_of_the_robot], "kernel"),
    bounds_in_float64: "methods",
    **dict.fromkeys([goal_in_a_subclass, goal_on_the_instance, goal_on_stocks_class], "methods"),
    **dict.fromkeys([sign_on_stocks_class, sign_on_the_arms_class], "methods"),
    **dict.fromkeys([sign_by_another_stock_method, preprocessing_on_the_base_class], "methods"),
    scaling_function: "methods",
    **dict.fromkeys([set_action_on_stocks_class, solver_on_its_class, *MEASUREMENTS], "stock"),
    **dict.fromkeys([solver_on_the_instance, solver_with_a_locked_joint], "stock"),
}


def hand_after(env, change):
    """Three steps from rest. The change is made to a controller that has stepped already."""
    arm = arm_of(env)
    env.step(0 * ACTION.repeat(env.num_envs, 1))
    place_arm(env, robots.PANDA_REST)
    with pytest.MonkeyPatch.context() as patch:
        size = change(patch, arm) or 1.0
        for _ in range(3):
            env.step(torch.cat([size * ACTION[:6], ACTION[6:]]).repeat(env.num_envs, 1))
    return split_pose(env.agent.tcp.pose.raw_pose)


@pytest.mark.parametrize("change", ROUTES, ids=lambda change: change.__name__)
def test_a_change_moves_the_hand_as_it_does_with_stock(make, change):
    route = ROUTES[change]
    if SOLVER is None and change in (solver_on_the_instance, solver_with_a_locked_joint):
        pytest.skip("3.0.0b5 has no Kinematics object")
    if make.many and change is solver_with_a_locked_joint:
        pytest.skip("stock's many-environment solver cannot lock a joint")
    if make.many and release.is_before("3.0.0b12"):
        pytest.skip("before ManiSkill 3.0.0b12 a process can be on only one path")
    if make.many and change in MEASUREMENTS and release.is_before("3.0.0b22"):
        pytest.skip("before ManiSkill 3.0.0b22 stock's many-environment step reads no pose")
    plugin.configure(hold=False)  # Stock holds no axis whose action is zero.
    # With many environments, stock reads the measured pose only in a target mode.
    mode = "pd_ee_target_delta_pose" if make.many and change in MEASUREMENTS else "pd_ee_delta_pose"
    with our_warnings() as warned:
        ours = hand_after(make(mode), change)
    # Where ee_control solves, stock's one-environment path is the measure, as it is exact too.
    options = {} if route == "stock" else {"num_envs": 1}
    stock, unchanged = (make(mode, stock=True, **options) for _ in range(2))
    with _stock():
        expected = hand_after(stock, change)
        without = hand_after(unchanged, lambda patch, arm: None)
    position_error, rotation_error = errors(ours, expected)
    assert position_error.max() < 2e-4
    assert rotation_error.max() < 5e-4
    assert max(x.max() for x in errors(without, expected)) > 5e-3
    about_the_arm = [message for message in warned if "arm takes" in message]
    assert [f"route {route}:" in message for message in about_the_arm] == [True] * bool(route)


@pairwise
@pytest.mark.parametrize("settings", [{}, {"preset": "maniskill_gpu"}, {"hold": True}], ids=str)
@pytest.mark.parametrize("mode", MODES)
@sampled("make", backend="torch")
def test_a_harmless_override_changes_no_target(make, monkeypatch, backend, mode, settings):
    plugin.configure(backend, **settings)
    plain, hooked = make(mode), make(mode)
    wrap(monkeypatch, arm_of(hooked), "compute_target_pose", lambda goal: goal)
    with our_warnings() as warned:
        for size in (0.5, 0.0, 0.0, 0.5):
            action = with_gripper(arm_action(arm_of(plain), size))
            action[1:2, 0] = math.inf
            for env in (plain, hooked):
                env.step(action)
            ours, theirs = arm_of(hooked), arm_of(plain)
            assert torch.allclose(drive_targets(ours), drive_targets(theirs), atol=2e-4)
            assert torch.equal(ours.diagnostics.invalid, theirs.diagnostics.invalid)
            torch.testing.assert_close(
                ours._adapter.saved_state(), theirs._adapter.saved_state(), atol=1e-4, rtol=0
            )
    (message,) = warned
    assert "compute_target_pose is replaced" in message


@always_on_cuda
def test_undoing_an_override_brings_the_one_launch_back(make_many, launches):
    env = make_many()
    arm, action = arm_of(env), arm_action(arm_of(env))
    with pytest.MonkeyPatch.context() as patch, our_warnings():
        goal_on_the_instance(patch, arm)
        arm.set_action(action)
    arm.set_action(action)
    launches.clear()
    with Operations() as operations:
        arm.set_action(action)
    assert (len(launches), operations.names) == (1, ["new_empty"])


@always_on_cuda
def test_writing_into_the_bounds_neither_waits_nor_compiles(make_many, backend):
    plugin.configure(backend)
    env = make_many()
    arm, action = arm_of(env), with_gripper(arm_action(arm_of(env), 0.5))
    env.agent.set_action(action)
    kernel, before = arm._adapter.kernel, arm._target_pose.p - arm.ee_pose_at_base.p
    with no_synchronisation() if action.is_cuda else nullcontext():
        bounds_written(None, arm)
        env.agent.set_action(action)
    assert arm._adapter.kernel is kernel
    assert torch.allclose(arm._target_pose.p - arm.ee_pose_at_base.p, before / 4, atol=2e-6)


@pytest.mark.parametrize("make_mutable", [list, np.array, torch.tensor])
def test_rot_lower_may_be_edited_in_place(make_one, make_mutable):
    arm = arm_of(make_one())
    arm.config.rot_lower, turns = make_mutable([-0.1] * 3), []
    for _ in range(2):
        arm.set_action(ACTION[None, :6])
        goal, hand = (split_pose(x.raw_pose)[1] for x in (arm._target_pose, arm.ee_pose_at_base))
        turns.append((goal * hand.inv()).as_rotvec()[0, 2])
        arm.config.rot_lower[2] = 0.2
    assert turns == pytest.approx([-0.05, 0.1], abs=1e-5)


def as_maniskills_own(patch, owner, name, source):
    """Edit a method as a later release or a fork would, in its own module."""
    names = {**vars(pd_ee_pose), "before": getattr(owner, name), "flipped": flipped}
    patch.setattr(owner, name, eval(source, names))


@slow
@pytest.mark.parametrize(
    ("route", "owner", "name", "source"),
    [
        ("methods", PDEEPoseController, "_clip_and_scale_action", "lambda *a: flipped(before(*a))"),
        ("methods", pd_ee_pose, "euler_angles_to_matrix", "lambda x, _: before(x, 'ZYX')"),
        ("stock", PDEEPosController, "set_action", "lambda self, x: before(self, flipped(x))"),
    ],
    ids=["sign", "Euler order", "set_action"],
)
def test_a_release_with_other_conventions_is_followed(make_one, route, owner, name, source):
    plugin.configure(hold=False)
    usual = hand_after(make_one(), lambda patch, arm: None)
    with pytest.MonkeyPatch.context() as patch:
        as_maniskills_own(patch, owner, name, source)
        with our_warnings() as warned:
            ours = make_one()
        hands = [hand_after(x, lambda patch, arm: None) for x in (ours, make_one(stock=True))]
    (message,) = warned
    assert f"route {route}:" in message and "is not as ee_control knows it" in message
    assert max(x.max() for x in errors(*hands)) < 5e-4
    assert errors(hands[0], usual)[1].min() > 0.05


@pytest.mark.parametrize("mode", MODES)
def test_this_release_takes_the_kernel_in_every_mode(make, mode):
    with our_warnings() as warned:
        env = make(mode)
        env.step(with_gripper(arm_action(arm_of(env))))
    assert warned == []
    assert env.agent.controller._ee_control_robot._grippers


def test_a_subclass_may_bring_its_own_frame_and_action_space(make):
    env = make()
    arm = arm_of(env)
    subclass(
        arm,
        _preprocess_action=lambda self, action: 0.01 * action,
        compute_target_pose=lambda self, start, up: Pose.create_from_pq(
            start.p + torch.nn.functional.pad(up, (2, 0)), start.q
        ),
    )
    arm.config.frame = "vertical"
    arm.single_action_space = type(arm.single_action_space)(-1, 1, (1,))
    with our_warnings():
        arm.set_action(torch.ones(env.num_envs, 1))
    rise = arm._target_pose.p - arm.ee_pose_at_base.p
    assert torch.allclose(rise.cpu(), torch.tensor([0, 0, 0.01]), atol=1e-5)


@slow
def test_a_setting_that_stocks_solver_would_drop_raises_until_that_is_undone(make_one):
    plugin.configure(workspace=((0, -1, 0), (1, 1, 0.19)))
    arm = arm_of(make_one())
    with pytest.MonkeyPatch.context() as patch:
        set_action_on_stocks_class(patch, arm)
        for _ in range(2):
            with pytest.raises(EEControlError, match=r"workspace.*PDEEPosController\.set_action"):
                arm.set_action(ACTION[None, :6])
    arm.set_action(ACTION[None, :6])
    assert arm._target_pose.p[0, 2] == pytest.approx(0.19)


def test_patches_of_stocks_reset_and_state_are_called(make_many, monkeypatch):
    def reset(self, before=PDEEPosController.reset):
        before(self)
        self._target_pose.raw_pose[self.scene._reset_mask, 2] = 0.3

    env, restored = make_many("pd_ee_target_delta_pose"), []
    monkeypatch.setattr(PDEEPosController, "reset", reset)
    monkeypatch.setattr(PDEEPosController, "set_state", lambda self, x: restored.append(x))
    wrap(monkeypatch, PDEEPosController, "get_state", lambda state: {**state, "more": 1})
    arm, heights = arm_of(env), arm_of(env)._target_pose.p[:, 2].tolist()
    assert arm.get_state().keys() == {"target_pose", "more"}
    arm.set_state("anything")
    assert restored == ["anything"]
    monkeypatch.setattr(PDEEPosController, "get_state", PDEEPosController.get_state.__wrapped__)
    env.reset(options={"env_idx": torch.tensor([1], device=env.device)})
    assert arm._target_pose.p[:, 2].tolist() == pytest.approx([heights[0], 0.3, heights[2]])


@needs_solver_class
def test_a_patch_of_stocks_construction_is_called(make_one, monkeypatch):
    def initialize(self, before=PDEEPosController._initialize_joints):
        before(self)
        self.kinematics.qmask[6] = False

    monkeypatch.setattr(PDEEPosController, "_initialize_joints", initialize)
    with our_warnings() as warned:
        arm = arm_of(make_one())
    arm.set_action(ACTION[None, :6])
    assert "kinematics is replaced" in warned[0]
    assert arm.diagnostics is None
    assert (drive_targets(arm) != arm.qpos)[0].tolist() == [True] * 6 + [False]


def gripper_bounds_written(patch, gripper):
    gripper.action_space_high.data.mul_(0.5)


def gripper_bounds_replaced(patch, gripper):
    gripper.action_space_high = 0.5 * gripper.action_space_high


def gripper_coupling_written(patch, gripper):
    if not hasattr(gripper, "_multiplier"):
        pytest.skip("the mimic field came in ManiSkill 3.0.0b21")
    gripper._multiplier *= 0.5


def gripper_scaling_on_the_instance(patch, gripper):
    wrap(patch, gripper, "_clip_and_scale_action", lambda action: 0.5 * action)


def gripper_set_action_on_its_class(patch, gripper):
    before = type(gripper).set_action
    patch.setattr(type(gripper), "set_action", lambda self, action: before(self, -action))


def gripper_of_another_release(patch, gripper):
    as_maniskills_own(patch, type(gripper), "set_action", "lambda self, x: before(self, -x)")
    gripper.config.use_delta = True  # A kernel is checked when it is first needed.


@pytest.mark.parametrize(
    "change",
    [
        *(gripper_bounds_written, gripper_bounds_replaced, gripper_coupling_written),
        *(gripper_scaling_on_the_instance, gripper_set_action_on_its_class),
        gripper_of_another_release,
    ],
    ids=lambda change: change.__name__,
)
def test_a_change_to_the_gripper_does_what_it_does_with_stock(make, change):
    seen = []
    for mode in ("pd_ee_delta_pose", "pd_joint_delta_pos"):
        env = make(mode)
        action = with_gripper(torch.zeros(env.num_envs, env.single_action_space.shape[0] - 1), 0.6)
        env.agent.set_action(action.to(env.device))
        before = all_drive_targets(env.agent.robot)[:, 7:].clone()
        with pytest.MonkeyPatch.context() as patch, our_warnings():
            change(patch, env.agent.controller.controllers["gripper"])
            env.agent.set_action(action.to(env.device))
        seen.append(all_drive_targets(env.agent.robot)[:, 7:])
    assert (seen[1] - before).abs().max() > 1e-3
    torch.testing.assert_close(*seen, rtol=0, atol=1e-7)


def test_a_patch_of_the_whole_robots_step_from_before_the_import_is_called(make):
    before = CombinedController.set_action.__wrapped__
    with _stock():
        CombinedController.set_action = lambda self, action: before(self, 0 * action)
    try:
        env = make()
        with our_warnings() as warned:
            env.step(ACTION.repeat(env.num_envs, 1))
    finally:
        with _stock():
            CombinedController.set_action = before
    assert torch.equal(arm_of(env)._target_qpos, arm_of(env)._start_qpos)
    assert "CombinedController.set_action is replaced" in warned[0]


@pytest.mark.filterwarnings("ignore:ee_control's arm")
def test_conversions_follow_an_override_or_refuse(make, monkeypatch):
    env = make()
    arm = arm_of(env)
    actions = torch.stack([arm_action(arm, 0.5) for _ in range(2)])
    wrap(monkeypatch, arm, "compute_target_pose", lambda goal: goal)
    back = plugin.joint_targets_to_action(env, plugin.action_to_joint_targets(env, actions))
    assert torch.allclose(back.action, actions, atol=1e-3)

    sign_on_stocks_class(monkeypatch, arm)
    targets = plugin.action_to_joint_targets(env, actions)
    arm.set_action(actions[1])
    assert torch.allclose(targets[1].cpu(), drive_targets(arm), atol=1e-4)
    with pytest.raises(EEControlError, match=r"which action.*_clip_and_scale_action is replaced"):
        plugin.joint_targets_to_action(env, targets)

    set_action_on_stocks_class(monkeypatch, arm)
    with pytest.raises(EEControlError, match="route stock"):
        plugin.action_to_joint_targets(env, actions)
