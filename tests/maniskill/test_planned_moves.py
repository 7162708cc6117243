"""``move_to_pose(path="planned")``, judged by the simulator's contacts after every substep."""

import numpy as np
import pytest
import sapien
import torch
from mani_skill.envs.tasks.tabletop.pick_cube import PickCubeEnv
from mani_skill.utils.registration import register_env
from mani_skill.utils.wrappers import RecordEpisode

import ee_control.maniskill as plugin
from ee_control import Box, PerEnv, solve_ik
from ee_control.maniskill import move_to_pose
from ee_control.maniskill.arm.lookup import arm_of
from tests.maniskill.test_move_to_pose import Watched, apart, hand, moved
from tests.support.selection import sampled, slow
from tests.support.sim import MODES, needs_release, set_qpos

pytestmark = [
    sampled(make="many on cpu"),
    needs_release("3.0.0b22", "the scenes that these tests place their actors in"),
]
JOINT_MODES = [
    *("pd_joint_pos", "pd_joint_delta_pos", "pd_joint_target_delta_pos"),
    *("pd_joint_pos_vel", "pd_joint_delta_pos_vel"),
]
# The obstacle's centre and half size, then the hand's start and goal. The base is at x = -0.615.
SCENES = {
    "wall": ((0.0, 0.0, 0.1), (0.15, 0.01, 0.1), (0.0, -0.2, 0.08), (0.0, 0.2, 0.08)),
    "shelf": ((0.15, 0.0, 0.4), (0.2, 0.3, 0.01), (0.02, 0.0, 0.47), (0.02, 0.0, 0.05)),
    "open": ((0.6, 0.0, 0.1), (0.01, 0.01, 0.01), (0.0, 0.0, 0.15), (0.0, 0.0, 0.15)),
}
DOWN = (0.0, 1.0, 0.0, 0.0)


@register_env("Obstructed-v0", max_episode_steps=10_000, override=True)
class Obstructed(PickCubeEnv):
    """Notes each pair of bodies that push on each other."""

    def __init__(self, *args, scene_name="wall", **kwargs):
        self.scene_name, self.touched = scene_name, set()
        super().__init__(*args, **kwargs)

    def _load_scene(self, options):
        super()._load_scene(options)
        centre, half_size, *_ = SCENES[self.scene_name]
        builder = self.scene.create_actor_builder()
        builder.add_box_collision(half_size=half_size)
        builder.set_initial_pose(sapien.Pose(centre)).build_static(self.scene_name)

    def _after_simulation_step(self):
        systems = {id(x.physx_system): x.physx_system for x in self.scene.sub_scenes}
        for contact in (x for system in systems.values() for x in system.get_contacts()):
            if any(point.impulse.any() for point in contact.points):
                names = (x.entity.name.split("_", 1)[-1] for x in contact.bodies)
                self.touched.add(" and ".join(sorted(names)))

    def collisions(self):
        """The cube may lie on the table, and the fingers may touch it and each other."""
        usual = ("cube", "finger", "table")
        return [
            pair
            for pair in self.touched
            if not all(any(x in name for x in usual) for name in pair.split(" and "))
            or ("finger" in pair and "table" in pair)
        ]


def at(env, position, spread_m=0.01):
    """Pointing down, and a little further from the base in each environment."""
    rows = torch.tensor([[*position, *DOWN]]).repeat(env.unwrapped.num_envs, 1)
    rows[:, 0] += spread_m * torch.arange(len(rows))
    return rows


def set_out(make, mode, scene, holds=False, last_joint=None):
    """An environment whose hand is at the scene's start."""
    env = make(mode, "Obstructed-v0", scene_name=scene)
    arm, start = arm_of(env), at(env, SCENES[scene][2])
    start[:, :3] -= env.agent.robot.pose.p.cpu()
    qpos = env.agent.robot.get_qpos().clone()
    chain = arm._adapter.arm.chain
    qpos[:, :7] = solve_ik(chain, start, q=qpos[:, :7].cpu(), starts=1).q.to(env.device)
    qpos[:, 7:] = 0.02 if holds else 0.04
    if last_joint is not None:
        qpos[:, 6] = last_joint
    set_qpos(env, qpos)
    cube = env.agent.tcp.pose.raw_pose.clone()
    cube[:, :3] = cube[:, :3] if holds else cube.new_tensor([0.3, 0.5, 0.02])
    env.cube.set_pose(cube)
    set_qpos(env, qpos)
    env.agent.controller.reset()
    move_to_pose(env, hand(env), gripper=-1.0 if holds else 1.0, min_steps=4)
    if holds:
        arm.attach(env.cube)
    env.touched.clear()
    return env


def check_move(env, goal, holds=False, **arguments):
    watched = Watched(env)
    result = move_to_pose(watched, goal, path="planned", **arguments)
    assert result.reason == [None] * env.num_envs and result.arrived.all()
    assert (apart(hand(env), goal).max(axis=1) <= [0.002, 0.02]).all()
    assert env.collisions() == []
    assert (watched.top_speeds() <= [0.25, 1.0]).all()
    if holds:
        assert env.agent.is_grasping(env.cube).all()
    return watched


@pytest.mark.parametrize("mode", ["pd_joint_delta_pos", "pd_ee_delta_pose"])
def test_the_hand_goes_over_a_wall_that_stops_a_straight_move(make, mode):
    env = set_out(make, mode, "wall")
    start = hand(env)
    check_move(env, at(env, SCENES["wall"][3]))
    assert move_to_pose(env, start).reason == ["contact"] * env.num_envs
    assert any("wall" in pair for pair in env.collisions())


@slow
@pytest.mark.parametrize("mode", [*JOINT_MODES, *MODES])
def test_a_cube_is_carried_from_above_a_shelf_to_below_it(make_one, mode):
    env = set_out(make_one, mode, "shelf", holds=True)
    check_move(env, at(env, SCENES["shelf"][3]), holds=True)
    assert not any("table" in pair for pair in env.touched)


@slow
@pytest.mark.parametrize("mode", ["pd_joint_pos", "pd_ee_target_delta_pose"])
def test_only_the_hand_that_needs_it_turns_by_270_degrees(make_many, mode):
    env = set_out(make_many, mode, "open", holds=True, last_joint=-2.356)
    goal = moved(hand(env), np.zeros((3, 3)), np.outer([1, -1, 0], [0, 0, np.pi / 2]))
    watched = check_move(env, goal, holds=True)
    turned = sum(apart(a, b)[1] for a, b in zip(watched.poses, watched.poses[1:]))
    assert np.degrees(turned) == pytest.approx([270, 90, 0], abs=20)


@slow
@pytest.mark.parametrize("mode", ["pd_joint_pos", "pd_ee_delta_pos"])
def test_a_cube_is_taken_off_the_table_and_brought_down_beyond_a_wall(make_one, mode):
    env = set_out(make_one, mode, "wall")
    grip = at(env, (0.0, -0.2, 0.02))
    env.cube.set_pose(grip)
    check_move(env, grip)
    move_to_pose(env, grip, gripper=-1, min_steps=6)
    arm_of(env).attach(env.cube)
    watched = check_move(env, at(env, (0.0, 0.2, 0.022)), holds=True)
    along_m, heights_m = watched.positions()[:, 0, 1:].T
    assert heights_m[abs(along_m) < 0.18].min() > 0.035  # It was not dragged.


@slow
def test_each_row_has_its_own_obstacle_and_one_that_fails_stays_put(make_many):
    env = set_out(make_many, "pd_joint_pos", "open")
    start, goal = hand(env), at(env, (0.0, 0.4, 0.15))
    goal[2, 0] = 1.0
    centres = torch.tensor([[0.615, 0.2, 0.15], [0.615, 0.4, 0.15], [0, 0, -1]], device=env.device)
    arm_of(env).configure(obstacles=["static", Box(PerEnv(centres), (0.05, 0.05, 0.05))])
    watched = Watched(env)
    result = move_to_pose(watched, goal, path="planned")
    assert result.reason == [None, "obstacle: obstacles[1]", "out of reach"]
    assert result.arrived.tolist() == [True, False, False]
    assert apart(hand(env), start)[0, 1:].max() < 1e-3
    assert abs(watched.positions()[:, 0] - [0.0, 0.2, 0.15]).max(axis=1).min() > 0.05


@slow
def test_the_arms_own_avoidance_and_speed_limit_only_slow_a_planned_move(make_one):
    env = set_out(make_one, "pd_ee_delta_pose", "wall", holds=True)
    arm_of(env).configure(obstacles="static", self_collision=True, max_joint_velocity=0.6)
    check_move(env, at(env, SCENES["wall"][3]), holds=True)
    assert arm_of(env).diagnostics.clearance > 0.005


@slow
def test_a_joint_mode_heeds_the_modules_settings_and_a_reset_detaches(make_many):
    plugin.configure(obstacles=[Box((0.615, 0.3, 0.15), (0.05, 0.05, 0.05)), "static"])
    env = make_many("pd_joint_pos")
    result = move_to_pose(env, at(env, (0.0, 0.3, 0.15)), path="planned")
    assert result.reason == ["obstacle: obstacles[0]"] * 3
    # Still attached, a cube that lies far below the hand would have to go through the table.
    arm_of(env).attach(env.cube)
    env.reset(options={"env_idx": torch.tensor([1], device=env.device)})
    lower = moved(hand(env), np.tile([0.0, 0.0, -0.04], (3, 1)), np.zeros((3, 3)))
    table = "obstacle: table-workspace"
    assert move_to_pose(env, lower, path="planned").reason == [table, None, table]


@slow
def test_something_that_the_plan_left_out_blocks_the_hand(make_one):
    env = set_out(make_one, "pd_joint_pos", "wall")
    arm_of(env).configure(obstacles=[env.scene.actors["table-workspace"]])
    assert move_to_pose(env, at(env, SCENES["wall"][3]), path="planned").reason == ["contact"]


@slow
@pytest.mark.parametrize("mode", ["pd_joint_delta_pos", "pd_ee_delta_pose"])
def test_a_recording_replays_by_its_actions_alone(make_one, mode, tmp_path):
    env = make_one(mode, "Obstructed-v0")
    recorder = RecordEpisode(env, str(tmp_path), trajectory_name="demo", save_video=False)
    recorder.reset(seed=1)
    for position in SCENES["wall"][3:1:-1]:
        assert move_to_pose(recorder, at(env, position), path="planned").arrived.all()
    recorder.flush_trajectory()
    recorder._h5_file.flush()
    other = make_one(mode, "Obstructed-v0")
    other.reset(seed=1)
    for action in recorder._h5_file["traj_0/actions"][:]:
        other.step(action)
    torch.testing.assert_close(other.agent.robot.qpos, env.agent.robot.qpos, atol=1e-4, rtol=0)


@slow
def test_a_hand_that_starts_inside_an_obstacle_stays_put(make_one):
    env = set_out(make_one, "pd_ee_delta_pose", "open")
    start = hand(env)
    arm_of(env).configure(obstacles=[Box((0.615, 0.0, 0.25), (0.2, 0.2, 0.1))])
    result = move_to_pose(env, at(env, (0.0, 0.4, 0.15)), path="planned")
    assert result.reason == ["obstacle: obstacles[0]"] and result.steps == 1
    assert apart(hand(env), start)[0] < 0.01


@slow
@pytest.mark.parametrize("mode", ["pd_joint_pos", "pd_ee_delta_pose"])
@pytest.mark.parametrize("robot", ["fetch", "panda_stick"])
def test_other_robots_go_around_a_post(make_one, robot, mode):
    env = make_one(mode, "Empty-v1", robot_uids=robot)
    arm, poses = arm_of(env), []
    qpos = torch.tensor(env.agent.keyframes["rest"].qpos).float()[None, : env.agent.robot.max_dof]
    for radians in (-0.7, 0.0, 0.7):  # Of the first joint, which would swing it through the post.
        qpos[0, arm.active_joint_indices[0]] = radians
        set_qpos(env, qpos)
        poses.append(arm.ee_pose_at_base.raw_pose.clone())
    env.agent.controller.reset()
    goal, post = poses[0], poses[1][0, :3].tolist()
    arm.configure(obstacles=[Box(post, (0.02, 0.02, 0.02))])
    watched = Watched(env)
    assert move_to_pose(watched, goal, frame="base", path="planned").reason == [None]
    in_world = (arm.root_link.pose * sapien.Pose(post)).p.numpy()
    assert apart(arm.ee_pose_at_base.raw_pose, goal)[0] <= 0.002
    assert np.linalg.norm(watched.positions() - in_world, axis=-1).min() > 0.02
