"""The chain, the dynamics and the collision model are views of one body tree."""

import numpy as np
import pinocchio as pin
import pytest

from ee_control import Chain, Dynamics, EEControlError
from ee_control.robot.bodies import body_poses
from ee_control.robot.chain import source_tree
from ee_control.robot.collision.model import collision_model
from ee_control.robot.inertia.multibody import assemble
from tests.robot.test_collision_geometry import arm, joint, link, seen_only  # noqa: F401

MIMIC = '<mimic joint="lower_joint" multiplier="-0.5" offset="0.2"/></joint>'
LIMBS = (
    link("strut")
    + joint("upper", "strut", "0.1 0 0", axis="0.6 0 0.8").replace("</joint>", MIMIC)
    + link("ram")
    + joint("strut", "ram", kind="prismatic", limits=(0, 0.5))
)


@pytest.mark.parametrize(("base", "tip"), [("base", "tip"), ("hand", "base"), ("ram", "tip")])
def test_every_view_places_the_links_as_pinocchio_does(arm, tmp_path, base, tip):  # noqa: F811
    arm(more=LIMBS)
    chain = Chain.from_urdf(tmp_path / "arm.urdf", tip, base)
    q = np.linspace(0.2, 0.4, len(chain.joint_names))
    at = dict(zip(chain.joint_names, q))
    at["strut_joint"] = 0.2 - 0.5 * at["lower_joint"]
    model = pin.buildModelFromUrdf(str(tmp_path / "arm.urdf"))
    data = model.createData()
    pin.framesForwardKinematics(model, data, np.array([at.get(x, 0.0) for x in model.names[1:]]))

    def in_base(name):
        own, of_base = (data.oMf[model.getFrameId(x, pin.BODY)] for x in (name, base))
        return of_base.actInv(own).homogeneous

    tree = source_tree(chain, "links")
    dynamics = assemble(tree, chain, {})
    poses = body_poses(dynamics.skeleton.tree_bodies, q[None])[:, 0]
    for name, (body, link_in_body) in dynamics.links.items():
        assert poses[body] @ link_in_body == pytest.approx(in_base(name), abs=1e-12)

    solid, shapes = collision_model(chain), tree.read_geometry().shapes_in_link
    poses = body_poses(solid.bodies, q[None])[:, 0]
    assert len(solid.links) == 6
    for name, body, (shape,) in solid.links:
        real = np.sort(shapes[name][0].moved(in_base(name)).points, axis=0)
        assert np.sort(shape.moved(poses[body]).points, axis=0) == pytest.approx(real, abs=1e-12)
    body, tip_in_body = solid.tips[0]
    assert poses[body] @ tip_in_body == pytest.approx(in_base(chain.tip), abs=1e-12)


def test_a_loop_of_moving_links_off_the_chain_harms_only_what_needs_them(arm):  # noqa: F811
    again = joint("lower", "cover", kind="fixed").replace("cover_joint", "again")
    chain = arm(more=link("cover") + joint("upper", "cover", kind="fixed") + again)
    for needs_them in (collision_model, Dynamics):
        with pytest.raises(EEControlError, match="The joints form a loop through"):
            needs_them(chain)


def test_dynamics_reads_nothing_that_stands_still(arm):  # noqa: F811
    again = joint("base", "stand", kind="fixed").replace("stand_joint", "again")
    chain = arm(more=link("stand") + joint("base", "stand", kind="planar") + again)
    found = assemble(source_tree(chain, "links"), chain, {})
    assert list(found.links) == ["upper", "lower", "hand", "tip"]


def test_a_bare_link_that_only_a_mimic_joint_moves_is_named(arm):  # noqa: F811
    dial = '<link name="dial"/>' + joint("base", "dial").replace("</joint>", MIMIC)
    with pytest.warns(UserWarning, match="clear: 'needle'.$"):
        collision_model(arm(more=dial + seen_only("needle", "dial")))
