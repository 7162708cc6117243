"""The policies of ``python -m envs.record``. Add one for a task of your own.

A policy takes the environment and plays one episode in all of its rows, as those in
``ee_control/maniskill/demos/scripted.py`` do with ``move_to_pose``.
"""

from ee_control.maniskill.demos import scripted

POLICIES = {**scripted.POLICIES}
