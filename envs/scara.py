"""A robot of your own: a URDF, one joint mode, and one call for the end-effector modes."""

from pathlib import Path

import numpy as np
import sapien
from mani_skill.agents.base_agent import BaseAgent, Keyframe
from mani_skill.agents.controllers import PDJointPosControllerConfig
from mani_skill.agents.registration import register_agent

from ee_control.maniskill import add_ee_modes


@register_agent()
class Scara(BaseAgent):
    uid = "scara"
    urdf_path = str(Path(__file__).with_name("scara.urdf"))
    # The paddle faces +x, 0.2 m ahead of the column.
    keyframes = {  # noqa: RUF012  ManiSkill declares it.
        "rest": Keyframe(pose=sapien.Pose(), qpos=np.array([-1.16, 2.32, 0.0, -1.16]))
    }

    @property
    def _controller_configs(self):
        arm = PDJointPosControllerConfig(
            ["shoulder", "elbow", "lift", "wrist"],
            lower=None,
            upper=None,
            stiffness=1e3,
            damping=1e2,
            force_limit=50,
            normalize_action=False,
        )
        return {"pd_joint_pos": {"arm": arm}}


add_ee_modes(Scara, ee_link="paddle")
