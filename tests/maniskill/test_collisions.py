"""Collision avoidance in ManiSkill, judged by the simulator's own contacts."""

import json
import math
import os
from contextlib import nullcontext

import pytest
import sapien
import torch
from mani_skill.envs.tasks import PickCubeEnv
from mani_skill.utils.registration import register_env
from mani_skill.utils.structs import Pose

import ee_control.maniskill as plugin
from ee_control import Box, EEControlError, PerEnv, Plane
from ee_control.cli import demo
from tests.support.gpu import Operations, always_on_cuda, no_synchronisation
from tests.support.selection import sampled, slow
from tests.support.sim import arm_action, arm_of, needs_release

pytestmark = [
    sampled(make="many on cpu"),
    needs_release("3.0.0b22", "the scenes that these tests place their actors in"),
]
STATIC = {"obstacles": "static", "self_collision": True}
DOWN = torch.tensor([0, 0, -1.0, 0, 0, 0, 1])
SEEDS = int(os.environ.get("EE_CONTROL_TEST_COLLISION_SEEDS", 4))


@register_env("PickCubeUnderShelves-v0")
class UnderShelves(PickCubeEnv):
    """Each environment but the first has a shelf of its own under the hand, higher each time."""

    def _load_scene(self, options):
        super()._load_scene(options)
        for env in range(1, self.num_envs):
            builder = self.scene.create_actor_builder()
            builder.add_box_collision(half_size=(0.15, 0.15, 0.02 * env))
            builder.set_scene_idxs([env])
            builder.initial_pose = sapien.Pose((0, 0, 0.04))
            (builder.build_static if env % 2 else builder.build_kinematic)(f"shelf {env}")


def peak_force(env, actions, only=""):
    """Newtons between a link and the table or another link, in any substep. ``only`` names one."""
    links, peak, stock = set(env.agent.robot._objs[0].links), [0.0], env._after_simulation_step
    fingers = {link for link in links if "finger" in link.name}

    def after_simulation_step():
        stock()
        for contact in env.scene.get_contacts():
            bodies = set(contact.bodies)
            others = {body.entity.name for body in bodies - links}
            if not any(only in body.entity.name for body in bodies):
                continue
            if (
                bodies & links
                and not bodies <= fingers
                and all((only or "table") in x for x in others)
            ):
                impulse = sum(point.impulse for point in contact.points)
                peak.append(math.hypot(*impulse) * env.sim_freq)

    env._after_simulation_step = after_simulation_step
    for action in actions:
        env.step(action)
    del env._after_simulation_step
    return max(peak)


def random_and_held_actions(seed):
    torch.manual_seed(seed)
    random = torch.randn(100, 7).clamp(-1, 1)
    held = (torch.randn(4, 7) + 0.7 * DOWN).clamp(-1, 1).repeat_interleave(25, dim=0)
    return torch.cat([random[:50], DOWN.expand(25, 7), random[50:], held])


def settled_heights(env, steps=12):
    for _ in range(steps):
        env.step(DOWN.expand(env.num_envs, 7).to(env.device))
    return env.agent.tcp.pose.p[:, 2].cpu()


@slow
@pytest.mark.parametrize("mode", ["pd_ee_delta_pose", "pd_ee_target_delta_pose"])
def test_the_robot_presses_neither_on_the_table_nor_on_itself(make_one, mode):
    env, peaks = make_one(mode), []
    assert peak_force(env, random_and_held_actions(0)) > 100
    arm_of(env).configure(**STATIC)
    # In the last two, the outstretched arm is asked for a long move just above the table.
    for seed in (*range(SEEDS), 20, 42):
        env.reset(seed=seed)
        peaks.append(peak_force(env, random_and_held_actions(seed)))
    assert max(peaks) < 10


def held_downward_actions(seed, rate_hz, seconds=3):
    torch.manual_seed(seed)
    actions = (torch.randn(round(seconds / 0.15), 7) + 0.7 * DOWN).clamp(-1, 1)
    return actions.repeat_interleave(round(0.15 * rate_hz), dim=0)


@slow
@pytest.mark.parametrize("rate_hz", [50, 100])
def test_a_fast_control_rate_leaves_room_to_brake(make_one, rate_hz):
    plugin.configure(obstacles="static")
    env, peaks = make_one("pd_ee_target_delta_pose", sim_config={"control_freq": rate_hz}), []
    for seed in range(max(SEEDS, 8)):
        env.reset(seed=seed)
        peaks.append(peak_force(env, held_downward_actions(seed, rate_hz), "table"))
    assert max(peaks) < 10


@slow
def test_the_scripted_pick_still_succeeds(make_one):
    plugin.configure(**STATIC)
    env, successes = make_one(), 0
    for seed in range(32):
        env.reset(seed=seed)
        for step in range(demo.STEPS):
            info = env.step(demo.pick_action(env, step))[-1]
        successes += int(info["success"])
    assert successes >= 31 and arm_of(env).diagnostics.clearance > 0


@slow
def test_a_target_does_not_wind_up_behind_the_table(make):
    plugin.configure(**STATIC)
    env = make("pd_ee_target_delta_pose")
    pressed = settled_heights(env, 60)
    gaps = arm_of(env).diagnostics.clearance
    assert (gaps > 0.004).all() and (gaps < 0.01).all()
    assert torch.allclose(arm_of(env)._target_pose.p[:, 2].cpu(), pressed, atol=3e-3)
    env.step(-0.5 * DOWN.expand(env.num_envs, 7).to(env.device))
    assert (env.agent.tcp.pose.p[:, 2].cpu() > pressed + 0.01).all()


@slow
def test_environments_may_have_different_actors(make_many):
    plugin.configure(obstacles="static")
    heights = settled_heights(make_many(task="PickCubeUnderShelves-v0"))
    assert torch.allclose(heights - heights[0], torch.tensor([0, 0.06, 0.08]), atol=4e-3)


@slow
def test_a_listed_actor_is_followed_through_moves_and_reconfiguration(make):
    env = make()
    arm_of(env).configure(obstacles=[env.cube, Plane((0, 0, -1))])
    for reconfigure in (False, True):
        env.reset(seed=1, options={"reconfigure": reconfigure})
        gaps = []
        for drop_m in (0.1, 0.06):
            place = env.agent.tcp.pose.p - torch.tensor([0, 0, drop_m], device=env.device)
            env.cube.set_pose(Pose.create_from_pq(place))
            arm_of(env).set_action(torch.zeros(env.num_envs, 6))
            gaps.append(arm_of(env).diagnostics.clearance.cpu())
        assert (gaps[1] > 0).all() and (gaps[1] < 0.04).all() and (gaps[0] > gaps[1] + 0.02).all()


@always_on_cuda
def test_the_step_is_one_launch_and_never_waits(make_many, launches):
    plugin.configure(**STATIC)
    arm = arm_of(make_many(num_envs=5))
    action = arm_action(arm)
    arm.set_action(action)
    launches.clear()
    with no_synchronisation() if action.is_cuda else nullcontext(), Operations() as operations:
        arm.set_action(action)
    assert len(launches) == 1 and operations.waiting == []
    assert set(operations.names) <= {"new_empty", "as_strided"}
    assert (arm.diagnostics.clearance > 0.005).all()


@slow
def test_move_to_pose_slides_along_an_obstacle_and_flags_what_is_blocked(make_many):
    env = make_many()
    wall = Box((0.615, 0.25, 0.2), (0.3, 0.01, 0.2))
    arm_of(env).configure(obstacles=[Plane(), wall])
    goals = env.agent.tcp.pose.raw_pose.clone()
    goals[:, :3] = torch.tensor([[0.1, 0.05, 0.1], [0.1, 0.35, 0.1], [-0.1, -0.1, -0.1]])
    result = plugin.move_to_pose(env, goals)
    assert result.arrived.tolist() == [True, False, False]
    assert result.blocked.tolist() == [False, True, True]
    miss = (env.agent.tcp.pose.p - goals[:, :3]).abs().cpu()
    assert miss[1, [0, 2]].max() < 0.015 and miss[2, :2].max() < 0.015


@slow
def test_fetch_keeps_its_arm_off_its_own_body(make_one):
    env, peaks = make_one(robot_uids="fetch", task="Empty-v1"), []
    actions = torch.zeros(120, *env.action_space.shape)
    actions[:, :3] = torch.tensor([[-0.5, 0, -0.5], [-0.5, 0, 0.3]]).repeat_interleave(60, dim=0)
    for self_collision in (False, True):
        env.reset(seed=0)
        arm_of(env).configure(self_collision=self_collision)
        peaks.append(peak_force(env, actions))
    assert peaks[0] > 100 and peaks[1] < 10


def test_an_actor_that_cannot_be_used_is_named(make_one):
    env = make_one()
    with pytest.raises(EEControlError, match="goal_site"):
        arm_of(env).configure(obstacles=[env.goal_site])
    assert settled_heights(env, 3) < 0.1 and arm_of(env).diagnostics.clearance is None


@slow
def test_the_modules_configure_stores_shapes_and_refuses_live_objects(make_one):
    env = make_one()
    for live in (env.cube, Plane(PerEnv(torch.zeros(1, 3)))):
        with pytest.raises(EEControlError, match=r'\["arm"\]\.configure\(obstacles='):
            plugin.configure(obstacles=[live])
    plugin.configure(obstacles=[Plane((0, 0, 0.08))])
    assert json.loads(os.environ["EE_CONTROL_SETTINGS"])["obstacles"][0]["shape"] == "Plane"
    env = make_one()
    assert settled_heights(env, 30) > 0.085 and arm_of(env).diagnostics.clearance < 0.01
