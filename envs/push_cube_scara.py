"""``PushCubeScara-v1``: the SCARA pushes a cube onto a mark with its paddle."""

import torch
from mani_skill.utils.registration import register_env
from mani_skill.utils.structs import Pose

from envs.base import OneArmTask
from envs.scara import Scara

CUBE_HALF_M = 0.02
SUCCESS_M = 0.02
REWARD_WIDTH_M = 0.1


@register_env("PushCubeScara-v1", max_episode_steps=100)
class PushCubeScara(OneArmTask):
    SUPPORTED_ROBOTS = (Scara.uid,)
    camera_eye_m, camera_target_m = (0.7, -0.5, 0.5), (0.25, 0.0, 0.1)

    def __init__(self, *args, robot_uids=Scara.uid, **kwargs):
        super().__init__(*args, robot_uids=robot_uids, **kwargs)

    def _load_scene(self, options):
        self.paddle = self.agent.robot.links_map["paddle"]
        self._build_box("table", (0.6, 0.6, 0.02), (0.8, 0.7, 0.55), "static", (0, 0, -0.02))
        self.cube = self._build_box(
            "cube", (CUBE_HALF_M,) * 3, (0.8, 0.1, 0.1), "dynamic", (0.3, 0, CUBE_HALF_M)
        )
        self.mark = self._build_box(
            "mark", (0.03, 0.03, 0.001), (0.1, 0.8, 0.2), "kinematic", solid=False
        )

    def _initialize_episode(self, env_idx, options):
        def uniform(lower_m, upper_m):
            lower_m, upper_m = torch.tensor([lower_m, upper_m], device=self.device)
            return lower_m + (upper_m - lower_m) * torch.rand(len(env_idx), 3, device=self.device)

        cube_m = uniform((0.26, -0.1, CUBE_HALF_M), (0.3, 0.1, CUBE_HALF_M))
        mark_m = cube_m + uniform((0.08, -0.04, -CUBE_HALF_M), (0.12, 0.04, -CUBE_HALF_M))
        self.cube.set_pose(Pose.create_from_pq(cube_m))
        self.mark.set_pose(Pose.create_from_pq(mark_m))
        rest = torch.tensor(Scara.keyframes["rest"].qpos, dtype=torch.float32, device=self.device)
        self.agent.robot.set_qpos(rest.repeat(len(env_idx), 1))

    def evaluate(self):
        distance_m = (self.mark.pose.p - self.cube.pose.p)[:, :2].norm(dim=1)
        return {"success": distance_m < SUCCESS_M, "distance_m": distance_m}

    def _get_obs_extra(self, info):
        obs = {"paddle_in_world": self.paddle.pose.raw_pose, "mark_in_world": self.mark.pose.p}
        if "state" in self.obs_mode:  # With cameras alone, the policy has to see the cube.
            obs["cube_in_world"] = self.cube.pose.raw_pose
        return obs

    def compute_dense_reward(self, obs, action, info):
        reach_m = (self.cube.pose.p - self.paddle.pose.p).norm(dim=1)
        cost = torch.tanh(reach_m / REWARD_WIDTH_M) + 2 * torch.tanh(
            info["distance_m"] / REWARD_WIDTH_M
        )
        return torch.where(info["success"], 1.0, 1 - cost / 3)
