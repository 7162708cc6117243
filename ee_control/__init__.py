"""A fast, accurate end-effector controller. ``import ee_control.maniskill`` plugs it in.

The names in ``__all__`` here and in ``ee_control.maniskill`` are the public API.
"""

from ee_control.action_controller import ActionController
from ee_control.action_format import ActionFormat
from ee_control.control.collision.shapes import Box, Capsule, Cylinder, Mesh, Plane, Sphere
from ee_control.controller import Controller, Solution
from ee_control.dynamics import Dynamics
from ee_control.errors import EEControlError, FallbackWarning
from ee_control.ik import solve_ik
from ee_control.impedance import ImpedanceController
from ee_control.jerk_limiter import JerkLimiter
from ee_control.kinematics import Kinematics
from ee_control.planning import plan_motion
from ee_control.planning.planner import Plan
from ee_control.program.per_env import PerEnv
from ee_control.robot.chain import Chain
from ee_control.set_points import SetPointStream

__all__ = [
    "ActionController",
    "ActionFormat",
    "Box",
    "Capsule",
    "Chain",
    "Controller",
    "Cylinder",
    "Dynamics",
    "EEControlError",
    "FallbackWarning",
    "ImpedanceController",
    "JerkLimiter",
    "Kinematics",
    "Mesh",
    "PerEnv",
    "Plan",
    "Plane",
    "SetPointStream",
    "Solution",
    "Sphere",
    "plan_motion",
    "solve_ik",
]
