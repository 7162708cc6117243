"""Shapes of robots and actors as the simulator loaded them, against its own poses and meshes."""

import numpy as np
import pytest
import sapien
import torch
import trimesh
from mani_skill.agents.registration import REGISTERED_AGENTS
from mani_skill.utils.geometry.trimesh_utils import get_component_meshes
from mani_skill.utils.structs import Actor
from scipy.spatial import ConvexHull

from ee_control import EEControlError
from ee_control.maniskill.simulator.collision_shapes import description_of, shapes_of, static_bodies
from ee_control.robot.chain import cut_chain, with_joints
from ee_control.robot.collision.model import collision_model, other_joints
from tests.support import hulls
from tests.support.selection import sampled
from tests.support.sim import set_qpos

pytestmark = sampled

ROBOTS = {"panda": ("panda_hand_tcp", None), "humanoid": (["left_hand", "right_hand"], "torso")}
"""One from a URDF file, and one from an MJCF file with limbs off the chain."""
TILTED = sapien.Pose([0.1, 0.2, 0.3], np.array([4, 1, 2, 2]) / 5)


def vertices_of(body):
    """ManiSkill's meshes of the shapes. It lays the round ones along z, and PhysX along x."""
    found = []
    for shape, mesh in zip(body.get_collision_shapes(), get_component_meshes(body)):
        pose = shape.local_pose.to_transformation_matrix().astype(float)
        in_shape = hulls.moved(np.linalg.inv(pose), mesh.vertices)
        found.append(hulls.moved(pose, np.roll(in_shape, hasattr(shape, "half_length"), axis=1)))
    return found


@pytest.mark.parametrize("uid", ROBOTS)
def test_the_shapes_contain_the_simulated_links_wherever_any_joint_is(make_one, uid):
    if uid not in REGISTERED_AGENTS:
        pytest.skip(f"this release of ManiSkill has no {uid}")
    env = make_one("pd_joint_pos", "Empty-v1", robot_uids=uid)
    robot = env.agent.robot
    description = description_of(robot)
    chain = cut_chain(description[0], *ROBOTS[uid])
    own = dict(zip(chain.joint_names, zip(chain.lower, chain.upper)))
    chain = with_joints(chain, {**own, **other_joints(chain, description)})
    model = collision_model(chain, description=description)

    links = {link.name: link._objs[0] for link in robot.links}
    points = [
        (link, hulls.throughout(vertices))
        for link in links.values()
        for vertices in vertices_of(link)
    ]
    names = [joint.name for joint in robot.active_joints]
    lower, upper = robot.get_qlimits()[0].clamp(-3, 3).T
    for _ in range(6):
        qpos = lower + (upper - lower) * (1.5 * torch.rand(len(names)) - 0.25).clamp(0, 1)
        set_qpos(env, qpos[None])
        into_base = links[chain.base].entity_pose.inv()
        in_base = [
            hulls.moved((into_base * link.entity_pose).to_transformation_matrix(), own)
            for link, own in points
        ]
        q = [qpos[names.index(name)].item() for name in chain.joint_names]
        # The simulator's poses are float32.
        assert hulls.outside_m(model, q, np.vstack(in_base)) < 1e-5


def test_links_that_the_simulator_lets_overlap_are_skipped(make_one):
    robot = make_one().agent.robot
    pair = frozenset(("panda_link1", "panda_hand"))
    assert pair not in description_of(robot)[1].skipped
    for name in pair:
        for shape in robot.links_map[name]._objs[0].get_collision_shapes():
            contact_type, affinity, ignored, group = shape.get_collision_groups()
            shape.set_collision_groups([contact_type, affinity, ignored | 1 << 20, group])
    assert pair in description_of(robot)[1].skipped


def test_the_table_and_the_ground_are_static_but_not_the_cube_or_the_marker(make):
    env = make()
    found = {x.name: list(shapes_of(x.name, x)) for x in static_bodies(env.scene, env.agent.robot)}
    assert set(found) == {"table-workspace", "ground"}
    assert len(found["ground"]) == len(found["table-workspace"]) == env.num_envs
    for (_, _, ground), (_, _, table) in zip(found["ground"], found["table-workspace"]):
        assert ground.offset.to_transformation_matrix()[:3, 2] == pytest.approx((0, 0, 1), abs=1e-6)
        height_m = env.scene.actors["table-workspace"].pose.p[0, 2].item()
        assert height_m + table.leaves()[0].vertices[..., 2].max() == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("box", {"half_size": (0.1, 0.2, 0.3)}),
        ("sphere", {"radius": 0.1}),
        ("capsule", {"radius": 0.05, "half_length": 0.2}),
        ("cylinder", {"radius": 0.05, "half_length": 0.3}),
        ("convex", {"scale": (1, 2, 3)}),
        ("nonconvex", {"scale": (1, 2, 3)}),
    ],
)
def test_an_actors_shape_is_where_physxs_rays_meet_it(make_one, tmp_path, method, arguments):
    scene, above = make_one().scene, sapien.Pose([0, 0, 3])
    builder = scene.create_actor_builder().set_initial_pose(above)
    if "convex" in method:
        filename = str(tmp_path / "cone.stl")
        trimesh.creation.cone(0.05, 0.1, 12).apply_translation((0, 0, -0.03)).export(filename)
        getattr(builder, f"add_{method}_collision_from_file")(filename, TILTED, arguments["scale"])
    else:
        getattr(builder, f"add_{method}_collision")(TILTED, **arguments)
    ((_, _, shapes),) = shapes_of("thing", builder.build_static("thing"))
    ((vertices, radius_m, _),) = shapes.leaves()
    assert len(vertices) > 1 if method == "nonconvex" else len(vertices) == 1

    ball = (radius_m + 1e-7) * trimesh.creation.icosphere(4).vertices[: None if radius_m else 1]
    planes = ConvexHull((vertices.reshape(-1, 1, 3) + ball).reshape(-1, 3)).equations
    for direction in trimesh.creation.icosphere(1).vertices:
        hit = scene.px.raycast(above.p + TILTED.p + direction, -direction, 1.001)
        assert -5e-4 < (planes[:, :3] @ (hit.position - above.p) + planes[:, 3]).max() < 2e-4


def test_an_actor_that_cannot_be_used_is_named(make_one):
    env = make_one()
    with pytest.raises(EEControlError, match=r"'goal_site'.*no collision shapes"):
        list(shapes_of("goal_site", env.goal_site))
    with pytest.raises(EEControlError, match=r"'both' merges several objects"):
        list(shapes_of("both", Actor.merge([env.cube, env.cube], "both")))


def test_each_environment_has_its_own_shapes(make_many):
    env = make_many(task="PegInsertionSide-v1")
    (box,) = [actor for actor in static_bodies(env.scene, env.agent.robot) if "box" in actor.name]
    found = list(shapes_of("box", box))
    for _, body, shapes in found:
        for leaves, mesh in zip(shapes.leaves(), vertices_of(body)):
            assert np.sort(leaves.vertices[0], 0) == pytest.approx(np.sort(mesh, 0), abs=1e-6)
    assert len({shapes.key for *_, shapes in found}) == env.num_envs
