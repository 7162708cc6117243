"""Settings with a value in each environment: each row is what a constant would give it."""

import math
import pickle

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from benchmarks.reference import Reference, as_array, errors, join_pose, landed
from ee_control import Chain, Controller, EEControlError, Kinematics, PerEnv, solve_ik
from ee_control.backends.fused import cpu
from ee_control.control.parameters import SETTINGS, Use, per_env_settings
from tests.support import robots
from tests.support.gpu import Operations, always_on_cuda, needs_gpu, no_synchronisation
from tests.support.selection import sampled, slow

pytestmark = sampled(backend="torch")

ENVS = 5
# The margin is tested with the obstacles.
TERMS = [x for x in per_env_settings() if SETTINGS[x].uses & Use.CONTROLLER and "coll" not in x]
NAN, INF = math.nan, math.inf


def between(low, high, *shape):
    return low + (high - low) * torch.rand(ENVS, *shape, dtype=torch.float64)


def boxes():
    lower = torch.tensor([0.55, -0.06, 0.12]) + between(0, 0.03, 3)
    return torch.stack([lower, lower + 0.08], dim=1)


def every_setting():
    return {
        "tool_offset": torch.cat([between(-0.03, 0.03, 3), between(0.5, 1, 4)], dim=1),
        "workspace": boxes(),
        "axis_weights": between(0.5, 2, 6),
        "joint_weights": between(1, 4, 7),
        "rotation_weight": between(0.1, 0.5),
        "limit_margin": between(0, 0.1, 7),
        "max_joint_step": between(0.05, 0.25),
        "max_joint_velocity": between(0.5, 3, 7),
        "rest_posture": robots.PANDA_REST + between(-0.5, 0.5, 7),
        "max_target_lead": between(0.05, 0.1, 2),
    }


def controller_with(chain, backend, tensors, device="cpu", **constants):
    per_env = {name: PerEnv(tensor) for name, tensor in tensors.items()}
    dtype = next(iter(tensors.values())).dtype
    return Controller(chain, backend, device, dtype, control_period=0.1, **per_env, **constants)


def commands(rows=ENVS):
    return robots.near_rest(rows, 0.1).double(), robots.full_size_deltas(rows).double()


def row_by_row(chain, tensors, q, delta, **constants):
    rows = []
    for env in range(ENVS):
        own = {name: x[env].squeeze() for name, x in tensors.items()}
        alone = Controller(chain, "torch", "cpu", q.dtype, control_period=0.1, **own, **constants)
        rows.append(alone.step(q[env], delta[env]))
    return torch.stack(rows)


def test_these_tests_cover_every_setting():
    assert every_setting().keys() == set(TERMS)


def test_each_row_gets_its_own_values_and_writing_changes_them(panda, backend, monkeypatch):
    tensors, (q, delta) = every_setting(), commands()
    controller = controller_with(panda, backend, tensors)
    monkeypatch.setattr(cpu, "launcher", None)
    before = controller.step(q, delta)
    for name, new in every_setting().items():
        tensors[name].copy_(new)
        after = controller.step(q, delta)
        assert torch.allclose(after, row_by_row(panda, tensors, q, delta), atol=1e-8), name
        assert not torch.equal(after, before) or name == "limit_margin", name
        before = after


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("tool_offset", lambda: between(-0.1, 0.1, 3)),
        ("tool_offset", lambda: between(-0.1, 0.1, 1, 3)),
        ("limit_margin", lambda: between(0.9, 1.3)),
        ("max_joint_velocity", lambda: between(0.1, 1, 1)),
        ("max_joint_step", lambda: between(0.01, 0.1, 1)),
        ("axis_weights", lambda: (torch.arange(6) != torch.arange(ENVS)[:, None]).double()),
        ("workspace", lambda: boxes() + torch.tensor([[-INF, 0, 0], [0, INF, 0]])),
    ],
)
def test_the_other_shapes_and_the_values_that_turn_a_part_off(panda, name, values):
    tensors, (q, delta) = {name: values()}, commands()
    targets = controller_with(panda, "torch", tensors).step(q, delta)
    assert torch.allclose(targets, row_by_row(panda, tensors, q, delta), atol=1e-8)
    assert not torch.allclose(targets, Controller(panda, "torch", dtype=q.dtype).step(q, delta))


@pytest.mark.parametrize("preset", ["maniskill_cpu", "maniskill_gpu"])
def test_stocks_solvers_take_a_tool_for_each_environment(panda, backend, preset):
    tensors, (q, delta) = {"tool_offset": every_setting()["tool_offset"]}, commands()
    options = {"dtype": q.dtype, "preset": preset}
    ours = Controller(panda, backend, tool_offset=PerEnv(tensors["tool_offset"]), **options)
    for env, (tool, target) in enumerate(zip(tensors["tool_offset"], ours.step(q, delta))):
        alone = Controller(panda, "torch", tool_offset=tool, **options)
        assert torch.allclose(target, alone.step(q[env], delta[env]), atol=1e-8)


@slow
@pytest.mark.parametrize("name", ["fused", "torch", "pytorch_kinematics"])
def test_a_thousand_tools_follow_a_path_by_pinocchios_measure(panda, name):
    rows, reference = 1000, Reference(robots.PANDA_URDF, panda)
    turns = Rotation.from_rotvec(0.3 * np.random.default_rng(0).normal(size=(rows, 3)))
    tools = join_pose((as_array(0.1 * torch.rand(rows, 3)), turns)).float()

    def tool_poses(q):
        position, rotation = reference.pose(q)
        return position + rotation.apply(as_array(tools[:, :3])), rotation * turns

    controller, q = Controller(panda, name, tool_offset=PerEnv(tools)), robots.near_rest(rows)
    position, rotation = tool_poses(q)
    for angle in np.linspace(0, math.tau, 200 if name == "fused" else 10):
        goal = position + 0.05 * np.array([math.cos(angle) - 1, math.sin(angle), 0.5]), rotation
        q = controller.reach(q, join_pose(goal))
    assert landed(*errors(tool_poses(q), goal)).mean() >= 0.995


def test_the_first_axis_matches_the_batchs_last(panda, backend):
    controller = controller_with(panda, backend, every_setting())
    q, delta = (x.view(3, ENVS, -1) for x in commands(3 * ENVS))
    expected = torch.stack([controller.step(*each) for each in zip(q, delta)])
    assert torch.allclose(controller.step(q, delta), expected, atol=1e-9)
    assert controller.step(q[0, 0], delta[0, 0]).shape == (ENVS, 7)
    with pytest.raises(EEControlError, match=r"q has shape \(3, 7\).*PerEnv has shape \(5,"):
        controller.step(q[:, 0], delta[:, 0])


@slow
def test_any_strides_are_read(panda):
    tensors, (q, delta) = every_setting(), commands()
    reversed_axes = {k: x.permute(*range(x.ndim)[::-1]) for k, x in tensors.items()}
    strided = {k: x.contiguous().permute(*range(x.ndim)[::-1]) for k, x in reversed_axes.items()}
    targets = [controller_with(panda, "fused", x).step(q, delta) for x in (tensors, strided)]
    assert torch.equal(*targets)


@slow
def test_a_whole_tile_of_strided_boxes_is_read(panda):
    q, delta = (x.float() for x in commands(8 * ENVS))
    padded = torch.cat([boxes().repeat(8, 1, 1), torch.full((8 * ENVS, 2, 1), NAN)], 2).float()
    dense, strided = (
        Controller(panda, "fused", tool_offset=PerEnv(0 * delta[:, :3]), workspace=PerEnv(x))
        for x in (padded[..., :3].contiguous(), padded[..., :3])
    )
    assert torch.equal(dense.step(q, delta), strided.step(q, delta))


def test_each_tip_can_have_its_own():
    hand = Chain.from_urdf(
        robots.maniskill_urdf("allegro/allegro_hand_right.urdf"), ["link_3.0_tip", "link_15.0_tip"]
    )
    q, delta = between(0.4, 0.7, 8), between(-0.005, 0.005, 2, 6)
    for tensors in (
        {"tool_offset": between(0, 0.02, 2, 3), "axis_weights": between(0.5, 1, 6)},
        {"tool_offset": between(0.01, 0.02, 7), "axis_weights": between(0.5, 1, 2, 6)},
    ):
        targets = controller_with(hand, "torch", tensors).step(q, delta)
        assert torch.allclose(targets, row_by_row(hand, tensors, q, delta), atol=1e-7)


BAD = [
    *((name, NAN) for name in TERMS),
    *((name, INF) for name in TERMS if not name.startswith("max")),
    *((name, 0.0) for name in TERMS if "weight" in name or name.startswith(("max", "tool"))),
    *((name, -0.1) for name in TERMS if "weight" in name or name.startswith(("max", "limit"))),
    ("limit_margin", 2.0),
    ("workspace", torch.tensor([[0.5, 0, 0], [0.4, 1, 1]])),
]


@slow
def test_a_bad_value_flags_its_own_row_and_reaches_no_gradient(panda, backend):
    tensors, q = {k: x.requires_grad_() for k, x in every_setting().items()}, commands()[0]
    controller, goal = (
        controller_with(panda, backend, tensors),
        q.new_tensor([0.6, 0, 0.2, 0, 1, 0, 0]),
    )
    good, is_bad = controller.solve(q, goal), torch.arange(ENVS) == 2
    assert not good.invalid.any()
    for name, value in BAD:
        kept = tensors[name].detach().clone()
        tensors[name].data[2] = value
        solution = controller.solve(q, goal)
        assert torch.equal(solution.invalid, is_bad), (name, value)
        assert torch.allclose(solution.q, torch.where(is_bad[:, None], q, good.q), atol=1e-9)
        for gradient in torch.autograd.grad(solution.q.sum(), list(tensors.values())):
            assert gradient.isfinite().all() and not gradient[2].any(), (name, value)
        tensors[name].data.copy_(kept)


@slow
def test_no_value_however_extreme_gives_a_target_beyond_the_limits(panda, backend):
    tensors, (q, delta) = every_setting(), commands()
    controller, (lower, upper) = (
        controller_with(panda, backend, tensors),
        robots.limits(panda, q.dtype),
    )
    extremes = torch.tensor([1e-320, 1e-200, 1e-20, 1e20, 1e200, 1e308, -1e308], dtype=q.dtype)
    for _ in range(60):
        for name, usual in every_setting().items():
            drawn = extremes[torch.randint(len(extremes), usual.shape)]
            tensors[name].copy_(torch.where(torch.rand(usual.shape) < 0.05, drawn, usual))
        targets = controller.step(q, delta)
        assert ((lower <= targets) & (targets <= upper)).all()


def test_gradients_match_finite_differences(panda, backend):
    tensors, q = every_setting(), commands()[0]
    # So that each bound holds in some row, and has a gradient.
    tensors["limit_margin"][0, 3], tensors["max_joint_step"][:2] = 1.2, q.new_tensor([0.4, 0.03])
    tensors["max_joint_velocity"][:2] = 20.0
    controller, mix = controller_with(panda, backend, tensors), torch.randn_like(q)
    pose = q.new_tensor([0.6, 0.08, 0.2, 0, 1, 0, 0])

    def loss():
        return (controller.reach(q, pose) * mix).sum()

    leaves = [x.requires_grad_() for x in tensors.values()]
    gradients = torch.autograd.grad(loss(), leaves)
    for (name, tensor), gradient in zip(tensors.items(), gradients):
        direction, step = torch.randn_like(tensor), 1e-7
        with torch.no_grad():
            ahead = (tensor.add_(step * direction), loss())[1]
            behind = (tensor.sub_(2 * step * direction), loss())[1]
            tensor.add_(step * direction)
        expected = float(ahead - behind) / (2 * step)
        assert abs(expected) > 1e-5, name
        assert float((gradient * direction).sum()) == pytest.approx(expected, rel=1e-3), name


@slow
def test_rows_that_torch_drops_early_keep_their_own_values(panda):
    """Beyond 128 rows, the torch backend goes on with the unfinished ones alone."""
    tensors = {k: x.repeat(60, *[1] * (x.ndim - 1)) for k, x in every_setting().items()}
    q = commands(60 * ENVS)[0]
    goals = Kinematics(panda, "torch", dtype=q.dtype).pose(q + torch.rand(len(q), 1) ** 4)
    gradients = []
    for backend in ("fused", "torch"):
        tool = tensors["tool_offset"].requires_grad_()
        targets = controller_with(panda, backend, tensors).reach(q, goals)
        gradients.append(torch.cat([targets, torch.autograd.grad(targets.sum(), tool)[0]], dim=1))
    assert torch.isclose(*gradients, rtol=1e-3, atol=1e-5).all(1).float().mean() > 0.97


def tool_and_box(device="cpu"):
    tensors = {"tool_offset": between(0, 0.1, 3), "workspace": boxes()}
    return {name: x.float().to(device) for name, x in tensors.items()}


def test_a_step_is_one_launch(panda, launches):
    controller, (q, delta) = controller_with(panda, "fused", tool_and_box()), commands()
    q, delta = q.float(), delta.float()
    counts = []
    for each in (controller, Controller(panda, "fused")):
        launches.clear()
        with Operations() as operations:
            each.step(q, delta)
        counts.append((len(launches), operations.launches))
    assert counts == [(1, 1)] * 2  # The operation allocates the result.


@needs_gpu
@always_on_cuda
def test_on_a_gpu_a_written_value_acts_without_a_wait(panda, backend):
    tensors, (q, delta) = tool_and_box("cuda"), (x.float() for x in commands())
    controller, inputs = controller_with(panda, backend, tensors, "cuda"), (q.cuda(), delta.cuda())
    with no_synchronisation():
        tensors["tool_offset"].mul_(0.5)
        targets = controller.step(*inputs)
    on_host = {name: x.cpu() for name, x in tensors.items()}
    assert torch.allclose(targets.cpu(), row_by_row(panda, on_host, q, delta), atol=5e-4)


def test_a_pickled_controller_has_the_values_of_that_moment(panda):
    tensors, (q, delta) = tool_and_box(), (x.float() for x in commands())
    controller = controller_with(panda, "fused", tensors)
    tensors["tool_offset"].mul_(2)
    assert torch.equal(
        pickle.loads(pickle.dumps(controller)).step(q, delta), controller.step(q, delta)
    )


@slow
@pytest.mark.skipif(torch.__version__ < "2.3", reason="older compilers do not trace the call")
def test_a_compiled_graph_reads_the_tensor_and_gives_it_gradients(panda):
    tensors, (q, delta) = tool_and_box(), (x.float() for x in commands())
    controller, tool = controller_with(panda, "fused", tensors), tensors["tool_offset"]
    compiled = torch.compile(lambda *x: controller.step(*x), backend="aot_eager", fullgraph=True)
    tool.requires_grad_()
    for _ in range(2):
        tool.data.mul_(0.5)
        ours, expected = compiled(q, delta), controller.step(q, delta)
        assert torch.equal(ours, expected)
        assert torch.equal(*(torch.autograd.grad(x.sum(), tool)[0] for x in (ours, expected)))


def test_a_tensor_that_has_changed_its_dtype_is_not_read_as_it_was(panda):
    tool = torch.nn.Parameter(torch.zeros(ENVS, 3))
    controller = Controller(panda, "torch", tool_offset=PerEnv(tool))
    tool.data = tool.data.double()
    with pytest.raises(EEControlError, match=r"tool_offset's PerEnv has dtype torch\.float64"):
        controller.step(*(x.float() for x in commands()))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (
            lambda x: {"tool_offset": PerEnv(x)},
            r"shape \(5, 4\).*\(num_envs, 3\) or \(num_envs, 7\)",
        ),
        (lambda x: {"tool_offset": PerEnv(x[:, :3].double())}, "tool_offset.*dtype torch.float64"),
        (lambda x: {"tool_offset": PerEnv(x[:, :3].to("meta"))}, "tool_offset.*device meta"),
        (lambda x: {"tolerance": PerEnv(x[:, 0])}, "tolerance.*can differ.*tool_offset"),
        (lambda x: {"joint_weights": {"panda_joint1": PerEnv(x[:, 0])}}, "as one PerEnv"),
        (lambda x: {"workspace": (PerEnv(x[:, :3]), PerEnv(x[:, :3]))}, "as one PerEnv"),
        (lambda x: {"max_joint_step": x[:, 0]}, "as one PerEnv"),
        (lambda x: {"max_joint_velocity": PerEnv(x[:, 0])}, "needs control_period"),
        (lambda x: {"preset": "maniskill_gpu", "limit_margin": PerEnv(x)}, "needs preset"),
        (lambda x: {"limit_margin": PerEnv(x.tolist())}, "takes a torch.Tensor, not list"),
        (lambda x: {"limit_margin": PerEnv(x.long())}, "floating-point"),
    ],
)
def test_wrong_uses_are_named(panda, settings, words):
    with pytest.raises(EEControlError, match=words):
        Controller(panda, **settings(torch.ones(ENVS, 4)))


def test_solve_ik_says_that_it_takes_constants(panda):
    with pytest.raises(EEControlError, match=r"tool_offset is a PerEnv.*constants"):
        solve_ik(panda, torch.ones(ENVS, 7), tool_offset=PerEnv(torch.zeros(ENVS, 3)))
