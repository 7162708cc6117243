"""What both tasks share: a robot at the origin, a camera and box-shaped actors."""

import inspect

import sapien
from mani_skill.envs.sapien_env import BaseEnv
from mani_skill.sensors.camera import CameraConfig
from mani_skill.utils.sapien_utils import look_at


class OneArmTask(BaseEnv):
    """A subclass sets ``camera_eye_m`` and ``camera_target_m``, and rewards from 0 to 1."""

    def _camera(self, name, pixels):
        pose = look_at(self.camera_eye_m, self.camera_target_m)
        return CameraConfig(name, pose, pixels, pixels, fov=1.0, near=0.01, far=100)

    @property
    def _default_sensor_configs(self):
        return [self._camera("base_camera", 128)]

    @property
    def _default_human_render_camera_configs(self):
        return self._camera("render_camera", 512)

    def _load_agent(self, options):
        # Later releases warn unless they get a pose; earlier ones take none.
        takes_pose = len(inspect.signature(super()._load_agent).parameters) > 1
        super()._load_agent(options, *[sapien.Pose()] * takes_pose)

    def _build_box(self, name, half_size_m, rgb, body_type, position_m=(0, 0, 0), solid=True):
        builder = self.scene.create_actor_builder()
        if solid:
            builder.add_box_collision(half_size=half_size_m)
        material = sapien.render.RenderMaterial(base_color=[*rgb, 1])
        builder.add_box_visual(half_size=half_size_m, material=material)
        builder.initial_pose = sapien.Pose(position_m)
        return builder.set_physx_body_type(body_type).build(name)

    def compute_normalized_dense_reward(self, obs, action, info):
        return self.compute_dense_reward(obs, action, info)
