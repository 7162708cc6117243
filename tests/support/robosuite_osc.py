"""robosuite's own ``OSC_POSE`` controller, on a Panda whose dynamics come from Pinocchio.

Only the controller's modules are imported, so ``pip install --no-deps robosuite`` is enough.
"""

import importlib
import json
import sys
from importlib import util
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import numpy as np
import pinocchio as pin
import pytest

from benchmarks.reference import as_array
from tests.support.dynamics import add_inertia
from tests.support.robots import PANDA_URDF

_ARM = list(range(7))
_MASSLESS = ("panda_link8", "panda_hand_tcp", "panda_leftfinger_pad", "panda_rightfinger_pad")


def _load():
    if (spec := util.find_spec("robosuite")) is None:
        pytest.skip("needs robosuite: pip install --no-deps 'robosuite==1.5.*'")
    root, modules = Path(spec.origin).parent, {}
    for folder in ("", "utils", "controllers", "controllers/parts", "controllers/parts/arm"):
        name = ".".join(["robosuite", *Path(folder).parts])
        modules[name] = ModuleType(name)
        modules[name].__path__ = [str(root / folder)]
    modules["robosuite.macros"] = SimpleNamespace(SIMULATION_TIMESTEP=0.01)
    modules["robosuite.utils.numba"] = SimpleNamespace(jit_decorator=lambda function: function)
    modules["mujoco"] = SimpleNamespace(mj_fullM=lambda _, out, matrix: np.copyto(out, matrix))
    importlib.import_module("scipy.spatial.transform")  # What is first imported below is dropped.
    with mock.patch.dict(sys.modules, modules):
        osc = importlib.import_module("robosuite.controllers.parts.arm.osc")
    defaults = json.loads((root / "controllers/config/default/parts/osc_pose.json").read_text())
    return osc.OperationalSpaceController, defaults


def _sim(model, q, qd):
    """What the controller reads of MuJoCo."""
    data, tip = model.createData(), model.getFrameId("panda_hand_tcp")
    upper, bias = np.triu(pin.crba(model, data, q)), pin.nonLinearEffects(model, data, q, qd).copy()
    jacobian = pin.computeFrameJacobian(model, data, q, tip, pin.LOCAL_WORLD_ALIGNED)
    pin.framesForwardKinematics(model, data, q)
    twists = {"tip": jacobian @ qd, "arm_center": np.zeros(6)}
    return SimpleNamespace(
        forward=lambda: None,
        model=SimpleNamespace(
            nv=model.nv, _model=None, joint_id2name=str, site_name2id=lambda _: 0
        ),
        data=SimpleNamespace(
            qpos=q,
            qvel=qd,
            qM=upper + np.triu(upper, 1).T,
            qfrc_bias=bias,
            site_xpos=[data.oMf[tip].translation.copy()],
            site_xmat=[data.oMf[tip].rotation.copy()],
            get_site_xvelp=lambda name: twists[name][:3],
            get_site_xvelr=lambda name: twists[name][3:],
            get_site_jacp=lambda _: jacobian[:3],
            get_site_jacr=lambda _: jacobian[3:],
        ),
    )


def robosuites_torques(q, qd, posture, action, gravity, as_loaded=False):
    """``(rows, 7)`` within the effort limits. ``q`` and ``qd`` have the two fingers too.

    ``as_loaded`` gives links without an inertia what SAPIEN gives them.
    """
    controller_class, defaults = _load()
    model = pin.buildModelFromUrdf(str(PANDA_URDF))
    for link in _MASSLESS if as_loaded else ():
        filler = pin.Inertia(1e-6, np.zeros(3), 1e-6 * np.eye(3))
        add_inertia(model, model.getFrameId(link, pin.BODY), filler)
    model.gravity.linear, most = np.array(gravity, float), model.effortLimit[_ARM]
    indices, torques = dict.fromkeys(("joints", "qpos", "qvel"), _ARM), []
    for position, velocity, rest, own_action in zip(*map(as_array, (q, qd, posture, action))):
        sim, names = _sim(model, position, velocity), {"part_name": "arm", "naming_prefix": ""}
        osc = controller_class(sim, "tip", indices, (-most, most), **names, **defaults)
        osc.update_origin(np.zeros(3), np.eye(3))
        osc.reset_goal()
        osc.initial_joint = rest
        osc.set_goal(own_action)
        torques.append(osc.clip_torques(osc.run_controller()))
    return np.array(torques)
