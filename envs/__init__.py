"""Example tasks. Importing this package registers them, and turns the plugin on."""

import ee_control.maniskill  # noqa: F401
from envs import push_cube_scara, track_pose  # noqa: F401
