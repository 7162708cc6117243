"""Held objects, fingers, other articulations and a scene that changes."""

import pytest
import sapien
import torch
import trimesh
from mani_skill.utils.registration import REGISTERED_ENVS
from mani_skill.utils.structs import Pose

import ee_control.maniskill as plugin
from ee_control import EEControlError
from ee_control.cli import demo
from tests.maniskill.test_collisions import STATIC, peak_force, settled_heights
from tests.support.selection import sampled, slow
from tests.support.sim import arm_of, needs_release, set_qpos

pytestmark = [
    sampled(make="many on cpu"),
    needs_release("3.0.0b22", "the scenes that these tests place their actors in"),
]
MARGIN_M, NEED_A_RENDERER = 0.005, ("PushT", "SO100GraspCube")
CLOSED_AND_DOWN = torch.tensor([0, 0, -0.5, 0, 0, 0, -1])


def repeat(env, action, steps):
    for _ in range(steps):
        env.step(torch.as_tensor(action).float().expand(env.num_envs, 7).to(env.device))


def pick_up(env):
    env.reset(seed=0)
    for step in range(demo.STEPS):
        env.step(demo.pick_action(env, step))
    assert env.agent.is_grasping(env.cube).all()


def shelf(env, name, height_m, y_m=0.0):
    builder = env.scene.create_actor_builder()
    builder.add_box_collision(half_size=(0.15, 0.15, 0.01))
    return builder.set_initial_pose(sapien.Pose((0, y_m, height_m))).build_kinematic(name)


@slow
def test_a_held_cube_is_put_down_gently_in_the_environments_that_hold_it(make_many):
    env = make_many()
    pick_up(env)
    arm = arm_of(env)
    arm.configure(**STATIC)
    # The cube hangs lower in the grasp than it was taken.
    env.cube.set_pose(
        Pose.create_from_pq(
            env.cube.pose.p - torch.tensor([0, 0, 0.012], device=env.device), env.cube.pose.q
        )
    )
    env.scene._gpu_apply_all()
    repeat(env, [0, 0, 0.2, 0, 0, 0, -1], 5)
    arm.attach(env.cube, [0, 1, 2])
    arm.detach(torch.tensor([2]))
    below_hand_m = (env.agent.tcp.pose.p - env.cube.pose.p)[:, 2].cpu()
    repeat(env, CLOSED_AND_DOWN, 40)
    gaps_m = env.cube.pose.p[:, 2].cpu() - 0.02
    slipped_m = below_hand_m - (env.agent.tcp.pose.p - env.cube.pose.p)[:, 2].cpu()
    assert (
        (gaps_m[:2] > 0).all() and (gaps_m[:2] < 0.002).all() and slipped_m[:2].abs().max() < 5e-4
    )
    assert gaps_m[2] < 1e-4


@slow
def test_a_held_obstacle_is_none_until_it_is_let_go_or_reset(make):
    env = make()
    pick_up(env)
    arm = arm_of(env)
    arm.configure(obstacles=["static", env.cube])

    def nearest():
        arm.set_action(torch.zeros(env.num_envs, 6))
        return [obstacle for obstacle, _ in arm.diagnostics.nearest_pair]

    assert set(nearest()) == {"cube"}
    arm.attach(env.cube)
    assert set(nearest()) == {"table-workspace"}
    before = env.cube.pose.p.clone()
    repeat(env, [0.3, 0.3, 0.3, 0, 0, 0, -1], 6)
    assert ((env.cube.pose.p - before) > 0.04).all()
    with pytest.raises(EEControlError, match="has been attached"):
        arm.export()
    env.reset(options={"env_idx": torch.tensor([0], device=env.device)})
    assert nearest() == ["cube"] + ["table-workspace"] * (env.num_envs - 1)


def test_bad_arguments_of_attach_are_named(make_one):
    env = make_one()
    arm = arm_of(env)
    for call, words in [
        (lambda: arm.attach("cube"), "takes a dynamic or kinematic actor, not 'cube'"),
        (lambda: arm.attach(env.scene.actors["ground"]), "not the static 'ground'"),
        (lambda: arm.attach(env.goal_site), "no collision shapes"),
        (lambda: arm.attach(env.cube, [1]), "indices below 1"),
        (lambda: arm.attach(env.cube, tip="hand"), "Unknown tip 'hand'"),
        (lambda: arm.configure(obstacles=[env.agent.robot]), "this arm's own robot"),
        (lambda: arm.configure(**STATIC, allowed_collisions=[("table", "cube")]), "'table'"),
    ]:
        with pytest.raises(EEControlError, match=words):
            call()
    arm.export()


@slow
def test_an_open_hand_around_the_cube_leaves(make):
    env = make()
    env.reset(seed=0)
    repeat(env, [0, 0, 0, 0, 0, 0, 1], 5)
    goal = env.agent.tcp.pose.raw_pose.clone()
    goal[:, 2] = 0.012
    plugin.move_to_pose(env, goal)
    under_hand = env.agent.tcp.pose.p * torch.tensor([1, 1, 0], device=env.device)
    env.cube.set_pose(
        Pose.create_from_pq(under_hand + torch.tensor([0, 0, 0.02], device=env.device))
    )
    arm_of(env).configure(obstacles=[env.cube])
    repeat(env, [0, 0, 0.5, 0, 0, 0, 1], 8)
    assert (env.agent.tcp.pose.p[:, 2] > 0.1).all()


def test_each_finger_counts_where_it_is_unless_it_is_locked(make_one):
    env = make_one()
    arm, qpos = arm_of(env), env.agent.robot.get_qpos().clone()
    env.cube.set_pose(Pose.create_from_pq(env.agent.tcp.pose.p, env.agent.tcp.pose.q))
    arm.configure(obstacles=[env.cube], allowed_collisions=[("panda_hand", env.cube)])

    def gap_m(*fingers):
        qpos[0, 7:] = torch.tensor(fingers)
        set_qpos(env, qpos)
        arm.set_action(torch.zeros(1, 6))
        return float(arm.diagnostics.clearance), arm.diagnostics.nearest_pair[0][1]

    assert gap_m(0.04, 0.03) == (pytest.approx(0.01, abs=5e-4), "panda_rightfinger")
    assert gap_m(0.026, 0.04) == (pytest.approx(0.006, abs=5e-4), "panda_leftfinger")
    arm.configure(locked_joints={"panda_finger_joint1": 0.035, "panda_finger_joint2": 0.035})
    assert gap_m(0.026, 0.04)[0] == pytest.approx(0.015, abs=5e-4)
    assert len(arm._adapter.controller.joint_names) == 7


@slow
@pytest.mark.parametrize("stays_listed", [True, False])
def test_one_wall_is_swapped_for_another_between_steps(make_one, stays_listed):
    env = make_one()
    arm_of(env).configure(obstacles="static")
    old = shelf(env, "old", 0.12)
    assert settled_heights(env) > 0.14
    old.remove_from_scene()
    if not stays_listed:
        del env.scene.actors["old"]
    shelf(env, "new", 0.06)
    assert 0.08 < settled_heights(env, 20) < 0.095
    assert arm_of(env).diagnostics.nearest_pair[0][0] == "new"


@slow
def test_the_hand_goes_through_the_hole_of_a_concave_actor(make_one, tmp_path):
    env = make_one()
    trimesh.creation.annulus(0.15, 0.25, 0.02).export(str(tmp_path / "ring.stl"))
    builder = env.scene.create_actor_builder().set_initial_pose(sapien.Pose((0, 0, 0.04)))
    builder.add_nonconvex_collision_from_file(str(tmp_path / "ring.stl"))
    builder.build_static("ring")
    arm_of(env).configure(obstacles="static")
    assert settled_heights(env, 20) < 0.02
    nearest = set()
    for action in torch.tensor([1, 0, -0.2, 0, 0, 0, 1]).expand(20, 1, 7):
        assert peak_force(env, action, "ring") == 0
        nearest.add(arm_of(env).diagnostics.nearest_pair[0][0])
    assert nearest == {"ring", "table-workspace"} and 0.06 < env.agent.tcp.pose.p[0, 0] < 0.15


@slow
def test_an_arm_keeps_clear_of_a_second_robot(make_one):
    env, peaks = make_one(task="TwoRobotPickCube-v1"), []
    left, right = env.agent.agents
    for obstacles in ("static", ["static", right.robot]):
        env.reset(seed=0)
        left.controller.controllers["arm"].configure(obstacles=obstacles)
        links, peak = [set(agent.robot._objs[0].links) for agent in (left, right)], 0.0
        for step in range(70):
            actions = {name: torch.zeros(7) for name in env.action_space}
            list(actions.values())[step < 15][0] = 0.5
            env.step(actions)
            for contact in env.scene.get_contacts():
                if all(own & set(contact.bodies) for own in links):
                    peak = max(peak, *(abs(x.impulse).max() * env.sim_freq for x in contact.points))
        peaks.append(peak)
    assert peaks[0] > 20 and peaks[1] == 0
    assert (
        left.controller.controllers["arm"]
        .diagnostics.nearest_pair[0][0]
        .startswith(f"{right.robot.name}/")
    )


@slow
def test_self_collision_does_not_move_the_stick(make_one):
    ends = []
    for self_collision in (False, True):
        plugin.configure(self_collision=self_collision)
        env = make_one(task="Empty-v1", robot_uids="panda_stick")
        set_qpos(
            env, torch.tensor([[0.662, 0.212, 0.086, -2.685, -0.115, 2.898, 1.673]])
        )  # PushT's.
        for _ in range(6):
            env.step(torch.tensor([0, 0, 0, 0, 0.8, 0]))
        ends.append(env.agent.tcp.pose.p)
    assert (ends[0] - ends[1]).norm() < 1e-3


def tasks_without_a_download():
    """Those of the tabletop, as the others have no end-effector mode or fetch their scene late."""
    own = (name for name, x in REGISTERED_ENVS.items() if not getattr(x, "asset_download_ids", 1))
    folders = ("tabletop", "drawing", "fmb", "empty", "so100")
    names = [x for x in own if any(word in REGISTERED_ENVS[x].cls.__module__ for word in folders)]
    return [x for x in names if x not in ("PickCubeWidowXAI-v1", "DrawSVG-v1")]  # These need more.


@slow
@pytest.mark.parametrize("task", tasks_without_a_download())
def test_the_static_scene_of_every_bundled_task_can_be_avoided(make_one, task):
    if plugin.allow_missing_vulkan() and task.startswith(NEED_A_RENDERER):
        pytest.skip("this task needs a Vulkan driver")
    plugin.configure("torch", obstacles="static")
    env = make_one(task=task)
    env.step(env.action_space.sample())
    for agent in getattr(env.agent, "agents", [env.agent]):
        assert MARGIN_M < agent.controller.controllers["arm"].diagnostics.clearance < 1
