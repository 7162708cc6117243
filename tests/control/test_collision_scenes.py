"""Geometry is data: any number and kind of obstacles, in one kernel."""

import math

import numpy as np
import pytest
import torch
import trimesh

from benchmarks import ways
from benchmarks.reference import as_array
from ee_control import Box, Capsule, Controller, Cylinder, Kinematics, Mesh, PerEnv, Plane, Sphere
from ee_control.backends.fused import cpu
from tests.control.test_collisions import DOWN, MARGIN_M, RING, TABLE, clearances, load, pressed
from tests.support import robots
from tests.support.robots import PANDA_REST
from tests.support.selection import sampled, slow

pytestmark = sampled(backend="torch")

TILT = (0.8, 0.3, -0.4, 0.2)
SHAPES = [
    Plane((0, 0, 0.05), (0.2, 0.1, 1)),
    Plane((0, 0, 0.9), (0.1, 0, -1)),
    Box((0.5, 0.1, 0.3), (0.1, 0.2, 0.03), TILT),
    Sphere((0.4, 0.2, 0.4), 0.1),
    Capsule((0.5, 0.3, 0.6), (0.4, -0.2, 0.2), 0.03),
    Cylinder((0.4, -0.2, 0.4), 0.1, 0.2, TILT),
    Mesh(RING.vertices, RING.faces, (0.4, 0, 0.4), TILT),
    Mesh(0.4 * RING.vertices, None, (0.4, 0, 0.4), TILT),
]


def in_rows(shape, rows, dtype=torch.float32):
    """With each field that can be as a ``PerEnv``."""
    own = {
        name: PerEnv(torch.tensor([x] * rows, dtype=dtype)) if isinstance(x, (tuple, float)) else x
        for name, x in vars(shape).items()
    }
    return type(shape)(**own)


@pytest.mark.parametrize("shape", SHAPES, ids=lambda x: type(x).__name__)
def test_each_shape_is_where_coal_has_it_whether_constant_or_per_env(panda, backend, shape):
    q, checker = robots.anywhere(panda, 60), load("panda")[1]
    real_m = np.array([checker.distances(x, [shape])[: len(checker.moving_links)].min() for x in q])
    constant_m, per_env_m = (
        as_array(clearances(Controller(panda, backend, obstacles=[x]), panda, q))[real_m > 0.003]
        for x in (shape, in_rows(shape, len(q)))
    )
    slack_m = real_m[real_m > 0.003] - constant_m
    assert slack_m.min() > -ways.ROUNDING_M and slack_m.max() < 0.0012
    assert np.abs(constant_m - per_env_m).max() < 1e-5


@pytest.mark.parametrize("shape", SHAPES[2:6], ids=lambda x: type(x).__name__)
def test_a_tool_is_the_same_whether_constant_or_per_env(panda, backend, shape):
    q, delta = robots.anywhere(panda, 60), 0.3 * robots.full_size_deltas(60)
    constant, per_env = (
        Controller(panda, backend, tool_shapes=[x], **TABLE) for x in (shape, in_rows(shape, 60))
    )
    gaps_m = [clearances(x, panda, q) for x in (constant, per_env)]
    is_clear = gaps_m[0] > MARGIN_M
    assert (gaps_m[0] - gaps_m[1])[is_clear].abs().max() < 1e-5
    assert (gaps_m[0] < clearances(Controller(panda, backend, **TABLE), panda, q)).sum() > 10
    assert (
        (constant.step(q, delta) - per_env.step(q, delta)).abs().amax(1)[is_clear] < 2e-3
    ).float().mean() > 0.9


def test_other_geometry_compiles_nothing(panda, monkeypatch):
    sources, real = set(), cpu.launcher
    monkeypatch.setattr(cpu, "launcher", lambda source: sources.add(source) or real(source))
    for settings in [
        TABLE,
        {"obstacles": SHAPES, "collision_margin": 0.1},
        {
            "obstacles": [in_rows(x, 3) for x in SHAPES],
            "locked_joints": {"panda_finger_joint1": 0.04},
        },
        {"self_collision": True, "tool_shapes": [Box((0, 0, 0), (0.02, 0.02, 0.021))]},
        {**TABLE, "allowed_collisions": [("panda_hand", "obstacles[0]")]},
    ]:
        Controller(panda, "fused", **settings)
    assert len(sources) == 2


def test_far_boxes_change_nothing_and_the_nearest_is_named(panda, backend):
    places = torch.nn.functional.normalize(torch.randn(1000, 3)) * (1.6 + torch.rand(1000, 1))
    boxes, near = [Box(x, (0.05, 0.05, 0.05)) for x in places], Box((0.6, 0, 0), (0.2, 0.2, 0.1))
    q, delta = robots.near_rest(16), robots.full_size_deltas(16) + DOWN
    many = Controller(panda, backend, obstacles=[*boxes[:700], near, *boxes[700:]])
    targets = many.step(q, delta)
    assert torch.allclose(
        targets, Controller(panda, backend, obstacles=[near]).step(q, delta), atol=1e-4
    )
    pairs = many.solve(targets, Kinematics(panda).pose(targets)).nearest_pair
    assert {obstacle for obstacle, _ in pairs} == {"obstacles[700]"}
    assert all("finger" in link for _, link in pairs)


def test_the_hand_goes_into_a_bowl_but_not_into_its_hull(panda, backend):
    ball = trimesh.creation.icosphere(2, 0.25)
    faces = ball.faces[ball.triangles_center[:, 2] < -0.15]
    place, heights = (0.615, 0, 0.23), []
    for bowl in (
        Mesh(ball.vertices, faces, place),
        Mesh(ball.vertices[faces.ravel()], None, place),
    ):
        q = pressed(Controller(panda, backend, obstacles=[bowl]), PANDA_REST, 0.5 * DOWN, 6)
        heights.append(float(Kinematics(panda).pose(q)[2]))
        assert load("panda")[1].distances(q, [bowl]).min() > MARGIN_M - ways.ROUNDING_M
    assert heights[0] < 0.005 and heights[1] > 0.09


def test_the_hand_slides_over_a_floor_of_triangles(panda, backend):
    floor = trimesh.creation.box((1, 1, 0.1)).subdivide_to_size(0.08)
    controller = Controller(
        panda, backend, obstacles=[Mesh(floor.vertices, floor.faces, (0.7, 0, -0.05))]
    )
    q, poses = pressed(controller, robots.near_rest(8), DOWN, 3), Kinematics(panda).pose
    delta = torch.tensor([-0.03, 0.04, -0.03, 0, 0, 0])
    moved = (poses(pressed(controller, q, delta, 3)) - poses(q))[:, :3]
    assert (moved[:, :2] / (3 * delta[:2]) > 0.95).all() and moved[:, 2].abs().max() < 3e-3


def test_a_move_past_a_corner_is_free(panda, backend):
    """The plane that parts the hand from the post at the start lies across its way."""
    post, q = Box((0.615, 0.2, 0.05), (0.01, 0.01, 0.05)), PANDA_REST
    delta = torch.tensor([0, 0.35, -0.03, 0, 0, 0])
    plain = Controller(panda, backend).step(q, delta)
    assert ways.intrusions(load("panda")[1], q[None], plain[None], [post], MARGIN_M)[0] < 0
    assert torch.allclose(
        Controller(panda, backend, obstacles=[post]).step(q, delta), plain, atol=1e-5
    )


def test_a_pair_that_is_allowed_may_touch_and_the_others_may_not(panda, backend):
    fingers = [(f"panda_{side}finger", "obstacles[0]") for side in ("left", "right")]
    table = Box((0.6, 0, -0.1), (0.3, 0.3, 0.1))
    controller = Controller(panda, backend, obstacles=[table], allowed_collisions=fingers)
    q = pressed(controller, PANDA_REST, DOWN, 4)
    solution = controller.solve(q, Kinematics(panda).pose(q))
    assert Kinematics(panda).pose(q)[2] < -0.02
    assert (
        solution.nearest_pair == ("obstacles[0]", "panda_hand") and solution.clearance >= MARGIN_M
    )


def test_open_fingers_go_around_what_closed_ones_stop_at(panda, backend):
    cube, heights = Box((0.615, 0, 0.02), (0.02, 0.02, 0.02)), []
    for opening in (0.0, 0.04):
        locked = {f"panda_finger_joint{i}": opening for i in (1, 2)}
        controller = Controller(panda, backend, obstacles=[cube], locked_joints=locked)
        heights.append(Kinematics(panda).pose(pressed(controller, PANDA_REST, 0.4 * DOWN, 4))[2])
    assert heights[0] > 0.05 and heights[1] < 0.015


@pytest.mark.parametrize("shape", SHAPES[1:], ids=lambda x: type(x).__name__)
def test_a_bad_number_makes_only_its_row_invalid(panda, backend, shape):
    shape, q = in_rows(shape, 3), PANDA_REST.repeat(3, 1)
    controller = Controller(panda, backend, obstacles=[shape])
    for name, field in shape.per_env_fields().items():
        good = field.tensor.clone()
        field.tensor[1] = {"quaternion": 0, "normal": 0, "radius": -1, "half_size": -1}.get(
            name, math.nan
        )
        solution = controller.solve(q, Kinematics(panda).pose(q + 0.01))
        assert solution.invalid.tolist() == [False, True, False] and torch.equal(
            solution.q[1], q[1]
        )
        assert solution.nearest_pair[1] is None
        field.tensor.copy_(good)


@slow
@pytest.mark.parametrize("shape", SHAPES[2:5], ids=lambda x: type(x).__name__)
@pytest.mark.parametrize("moves_obstacle", [False, True])
def test_gradients_around_each_shape_match_finite_differences(
    panda, backend, shape, moves_obstacle
):
    rows, dtype = 24, torch.float64
    q, delta = robots.anywhere(panda, 6000, dtype), 0.5 * robots.full_size_deltas(6000).double()
    plain, constant = (Controller(panda, dtype=dtype, **x) for x in ({}, {"obstacles": [shape]}))
    poses = Kinematics(panda, dtype=dtype).pose
    is_blocked = (constant.step(q, delta) - plain.step(q, delta)).abs().amax(1) > 1e-3
    is_usable = plain.solve(q, poses(plain.step(q, delta))).converged & (
        constant.solve(q, poses(q)).clearance > 0.007
    )
    q, delta = (x[is_blocked & is_usable][:rows] for x in (q, delta))
    shape = in_rows(shape, rows, dtype)
    controller, weights = (
        Controller(panda, backend, dtype=dtype, obstacles=[shape]),
        torch.randn(7).double(),
    )
    inputs = [x.tensor for x in shape.per_env_fields().values()] if moves_obstacle else [q, delta]

    def loss():
        return controller.step(q, delta) @ weights

    inputs = [x.requires_grad_() for x in inputs]
    for x, analytic in zip(inputs, torch.autograd.grad(loss().sum(), inputs)):
        with torch.no_grad():
            direction, sides = torch.randn_like(x), []
            for change in (1e-7, -2e-7, 1e-7):
                x += change * direction
                sides.append(loss())
        numeric = (sides[0] - sides[1]) / 2e-7
        error = ((analytic * direction).reshape(rows, -1).sum(1) - numeric).abs()
        assert (
            numeric.abs().median() > 0.01
            and (error < 0.01 * numeric.abs() + 1e-3).float().mean() > 0.85
        )


def test_torch_func_maps_over_a_blocked_step(panda):
    controller, q = Controller(panda, "torch", **TABLE), robots.near_rest(6).reshape(2, 3, 7)
    mapped = torch.func.vmap(lambda x: controller.step(x, 2 * DOWN))(q)
    assert torch.allclose(mapped, controller.step(q, 2 * DOWN), atol=1e-4)
