"""Films planned_pick.gif, beside this file. It needs a Vulkan driver, such as lavapipe."""

from pathlib import Path

import gymnasium as gym
import sapien
from mani_skill.envs.tasks.tabletop.pick_cube import PickCubeEnv
from mani_skill.utils.building import actors
from mani_skill.utils.sapien_utils import look_at
from mani_skill.utils.structs import Pose
from PIL import Image

import ee_control.maniskill as plugin

BOXES = {  # Each has its centre and its half size.
    "wall": ((0.05, 0.0, 0.14), (0.17, 0.008, 0.14)),
    "post": ((-0.14, -0.22, 0.11), (0.025, 0.025, 0.11)),
    "crate": ((0.02, 0.27, 0.04), (0.07, 0.07, 0.04)),
}
CUBE, PLACE = (0.03, -0.2, 0.02), (0.02, 0.27, 0.115)


class Clutter(PickCubeEnv):
    def _load_scene(self, options):
        super()._load_scene(options)
        for name, (centre, half_size) in BOXES.items():
            actors.build_box(
                self.scene,
                half_size,
                color=[0.2, 0.4, 0.7, 1],
                name=name,
                body_type="static",
                initial_pose=sapien.Pose(centre),
            )

    def _initialize_episode(self, env_idx, options):
        super()._initialize_episode(env_idx, options)
        self.cube.set_pose(sapien.Pose(CUBE))
        self.goal_site.set_pose(sapien.Pose([0, 0, -1]))
        self.agent.reset([0.5, 0.1, 0, -1.9, 0, 2.0, 0.8, 0.04, 0.04])


class Filmed(gym.Wrapper):
    def step(self, action):
        result = self.env.step(action)
        if self.unwrapped.elapsed_steps % 3 == 0:
            frame = Image.fromarray(self.unwrapped.render_rgb_array()[0].numpy())
            frames.append(frame.reduce(2))
        return result


camera = {"width": 720, "height": 540, "fov": 0.85}
camera["pose"] = look_at([0.95, -0.25, 0.6], [-0.1, 0, 0.27])
task = Clutter(
    control_mode="pd_ee_delta_pose", render_backend="cpu", human_render_camera_configs=camera
)
env, frames = Filmed(task), []
env.reset(seed=0)
arm = plugin.arm_of(env)
arm.configure(obstacles="static", collision_margin=0.005)


def move(position, **options):
    result = plugin.move_to_pose(env, Pose.create_from_pq(position, [0, 1, 0, 0]), **options)
    assert result.arrived.all(), result.reason


move(CUBE, path="planned", gripper=1.0)
move(CUBE, gripper=-1.0, min_steps=6)
arm.attach(task.cube)
move(PLACE, path="planned")
arm.detach()
move(PLACE, gripper=1.0, min_steps=12)

palette = frames[len(frames) // 2].quantize(96)
first, *others = (x.quantize(palette=palette, dither=Image.Dither.NONE) for x in frames)
gif = Path(__file__).with_suffix(".gif")
first.save(gif, save_all=True, append_images=others, duration=100, loop=0, optimize=True)
