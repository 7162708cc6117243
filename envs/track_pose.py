"""``TrackPose-v1``: keep the hand on a moving pose."""

import math

import torch
from mani_skill import format_path
from mani_skill.utils.geometry.rotation_conversions import quaternion_raw_multiply
from mani_skill.utils.registration import register_env
from mani_skill.utils.structs import Pose

from ee_control import Chain, Kinematics
from envs.base import OneArmTask

EPISODE_STEPS = 50
SWING_RAD, SWING_M = 0.2, 0.04
SLOWEST_RAD_PER_S, FASTEST_RAD_PER_S = 0.5, 1.5
REWARD_WIDTH_M, REWARD_WIDTH_RAD = 0.1, 0.3
SUCCESS_M, SUCCESS_RAD = 0.02, 0.1


@register_env("TrackPose-v1", max_episode_steps=EPISODE_STEPS)
class TrackPose(OneArmTask):
    """The goal is the hand of an imagined copy of the arm, whose joints swing about their rest.

    So it suits the arm's size and is reachable, even with fewer than six joints. The robot needs a
    URDF, a keyframe "rest" and the mode ``pd_ee_delta_pose``, which names the hand and the arm.
    """

    def __init__(self, *args, robot_uids="panda", **kwargs):
        super().__init__(*args, robot_uids=robot_uids, **kwargs)

    def _load_scene(self, options):
        agent, device = self.agent, self.device
        arm = _arm_config(agent)
        chain = Chain.from_urdf(format_path(str(agent.urdf_path)), arm.ee_link)
        self._kinematics = Kinematics(chain, backend="torch", device=device)
        self.hand = agent.robot.links_map[arm.ee_link]
        self.marker = self._build_box(
            "goal", (0.02, 0.01, 0.005), (0.1, 0.8, 0.2), "kinematic", solid=False
        )

        joints = agent.robot.active_joints
        columns = [[joint.name for joint in joints].index(name) for name in chain.joint_names]
        # Joints above the hand that are not the arm's, such as Fetch's torso, stay at rest.
        swing = torch.tensor([_swing(joints[column], arm) for column in columns])
        lower, upper = torch.tensor(chain.lower), torch.tensor(chain.upper)
        swing = swing.minimum((upper - lower) / 2)
        rest = torch.tensor(agent.keyframes["rest"].qpos, dtype=torch.float32)
        centre = rest[columns].clamp(lower + swing, upper - swing)
        self._rest_qpos, self._centre, self._swing = (t.to(device) for t in (rest, centre, swing))
        self._phase_rad = torch.zeros(self.num_envs, len(columns), device=device)
        self._rad_per_step = torch.zeros_like(self._phase_rad)

        # Arms differ fivefold in size, so the camera is placed by the hand.
        hand_m = self._kinematics.pose(self._centre)[:3].cpu()
        self.camera_target_m = (0.7 * hand_m).tolist()
        self.camera_eye_m = (hand_m + hand_m.norm() * torch.tensor([1.0, 1.0, 0.6])).tolist()

    def _initialize_episode(self, env_idx, options):
        phase, pace = torch.rand(2, len(env_idx), len(self._swing), device=self.device)
        rad_per_s = SLOWEST_RAD_PER_S + (FASTEST_RAD_PER_S - SLOWEST_RAD_PER_S) * pace
        self._phase_rad[env_idx] = math.tau * phase
        self._rad_per_step[env_idx] = rad_per_s / self.control_freq
        self.agent.robot.set_qpos(self._rest_qpos.repeat(len(env_idx), 1))
        self._update_goals()
        self.marker.set_pose(Pose.create(self.goals_in_world[env_idx, 0]))

    def _before_control_step(self):
        self._phase_rad += self._rad_per_step
        self._update_goals()
        self.marker.set_pose(Pose.create(self.goals_in_world[:, 0]))
        if hasattr(self.scene.px, "gpu_apply_rigid_dynamic_data"):  # Only on the GPU.
            self.scene.px.gpu_apply_rigid_dynamic_data()

    def _update_goals(self):
        """``goals_in_world`` is ``(num_envs, 2, 7)``: the goal now, and after the next step."""
        phases = torch.stack([self._phase_rad, self._phase_rad + self._rad_per_step], dim=1)
        self.goals_in_world = self._kinematics.pose(self._centre + self._swing * phases.sin())

    def evaluate(self):
        to_goals = _displacement(self.hand.pose.raw_pose[:, None], self.goals_in_world)
        distance_m, angle_rad = to_goals[:, 0].unflatten(1, (2, 3)).norm(dim=2).unbind(1)
        # Only at the end, because success ends an episode.
        is_over = self.elapsed_steps >= EPISODE_STEPS
        return {
            "success": is_over & (distance_m < SUCCESS_M) & (angle_rad < SUCCESS_RAD),
            "distance_m": distance_m,
            "angle_rad": angle_rad,
            "to_next_goal_in_world": to_goals[:, 1],
        }

    def _get_obs_extra(self, info):
        return {"to_next_goal_in_world": info["to_next_goal_in_world"]}

    def compute_dense_reward(self, obs, action, info):
        far = torch.tanh(info["distance_m"] / REWARD_WIDTH_M)
        turned = torch.tanh(info["angle_rad"] / REWARD_WIDTH_RAD)
        return 1 - (far + turned) / 2

    def get_state_dict(self):
        path = torch.cat([self._phase_rad, self._rad_per_step], dim=1)
        return {**super().get_state_dict(), "goal_path": path}

    def set_state_dict(self, state, env_idx=None):
        if "goal_path" in state:  # ManiSkill's flat states come without it.
            rows = slice(None) if env_idx is None else env_idx
            path = torch.as_tensor(state["goal_path"], device=self.device)
            self._phase_rad[rows], self._rad_per_step[rows] = path.chunk(2, dim=-1)
            self._update_goals()
        # 3.0.0b5 takes no env_idx.
        super().set_state_dict(state, *([] if env_idx is None else [env_idx]))


def _arm_config(agent):
    needs = "TrackPose-v1 needs one robot with"
    if hasattr(agent, "agents") or not agent.urdf_path or "rest" not in agent.keyframes:
        raise ValueError(f'{needs} a urdf_path and a keyframe "rest", such as "panda" or "fetch".')
    mode = agent._controller_configs.get("pd_ee_delta_pose")
    if not isinstance(mode, dict) or "arm" not in mode:
        raise ValueError(
            f'{needs} an "arm" in the mode pd_ee_delta_pose, which {agent.uid!r} lacks. '
            "ee_control.maniskill.add_ee_modes adds it."
        )
    return mode["arm"]


def _swing(joint, arm):
    if joint.name not in arm.joint_names:
        return 0.0
    return SWING_M if joint.type[0] == "prismatic" else SWING_RAD


def _displacement(start, end):
    """``(..., 6)`` from two ``(..., 7)`` poses: metres, then a rotation vector, in their frame."""
    start_inverse = torch.cat([start[..., 3:4], -start[..., 4:]], dim=-1)
    w, xyz = quaternion_raw_multiply(end[..., 3:], start_inverse).split([1, 3], dim=-1)
    half_sine = xyz.norm(dim=-1, keepdim=True).clamp_min(1e-12)
    angle_rad = 2 * torch.atan(half_sine / w)  # Signed, so q and -q give the same short turn.
    return torch.cat([end[..., :3] - start[..., :3], xyz * angle_rad / half_sine], dim=-1)
