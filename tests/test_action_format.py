"""``ActionFormat`` against SciPy, and as an ``ActionController``'s decoding against Pinocchio."""

import dataclasses
import itertools
import json
import math
import pickle

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from benchmarks.reference import Reference
from ee_control import ActionController, ActionFormat, Dynamics, EEControlError, action_format
from ee_control.control.actions import Command
from tests.support import formats, robots
from tests.support.formats import as_pair, as_tensor, worst
from tests.support.selection import sampled

pytestmark = pytest.mark.filterwarnings("ignore:Gimbal lock")
REST = robots.PANDA_REST
BASE = np.array([[0.3, -0.2, 0.1]]), Rotation.from_rotvec([[0.2, -0.3, 1.0]])


def random_poses(rng, rows):
    return rng.uniform(-0.5, 0.5, (rows, 3)), Rotation.from_quat(rng.normal(size=(rows, 4)))


def test_every_preset_has_an_independent_version():
    assert formats.PRESETS.keys() == action_format.PRESETS.keys()


@pytest.mark.parametrize("name", formats.PRESETS)
def test_a_preset_agrees_with_scipy_both_ways(name, device):
    format, theirs, rng = ActionFormat.preset(name), formats.PRESETS[name], np.random.default_rng(0)
    turns = formats.hard_turns(rng)
    rows, numbers = len(turns), formats.ENCODINGS[format.rotation][1](turns)
    action = np.hstack([rng.uniform(-0.5, 0.5, (rows, 3)), numbers])
    # A network's numbers have any length, and a clipped format's lie on both sides of the clip.
    action = np.vstack([action, rng.normal(size=action.shape), 0.3 * rng.normal(size=action.shape)])
    start, hand = (random_poses(rng, 3 * rows) for _ in range(2))
    if format.composition == "rigid":  # A half turn has two rotation vectors to add to.
        start = start[0], Rotation.from_quat(np.tile(turns.as_quat()[::-1], (3, 1)))
    poses = [as_tensor(x).to(device) for x in (start, hand)]

    expected = theirs(action, start, hand)
    found = format.to_pose(torch.tensor(action, device=device), *poses)
    assert max(worst(as_pair(found), expected)) < 1e-9
    back = format.from_pose(as_tensor(expected).to(device), *poses)
    assert max(worst(theirs(back.cpu().numpy(), start, hand), expected)) < 1e-9


@pytest.mark.parametrize("rotation", formats.ENCODINGS)
@pytest.mark.parametrize(("dtype", "most"), [(torch.float64, 1e-9), (torch.float32, 1e-6)])
def test_an_encoding_is_scipys_at_gimbal_lock_and_a_half_turn(rotation, dtype, most):
    format, (read, write) = ActionFormat("absolute", rotation=rotation), formats.ENCODINGS[rotation]
    turns = formats.hard_turns(np.random.default_rng(1))
    pose = np.zeros((len(turns), 3)), turns
    given = torch.tensor(np.hstack([pose[0], write(turns)]), dtype=dtype)
    found = as_pair(format.to_pose(given))
    assert worst(found, (pose[0], read(given[:, 3:].double().numpy())))[1] < most
    numbers = format.from_pose(as_tensor(pose, dtype))[:, 3:].double().numpy()
    assert worst((pose[0], read(numbers)), pose)[1] < most
    # Where they are unique, the numbers themselves are SciPy's.
    expected = write(turns)[:100]
    if "quaternion" in rotation:
        expected = expected * np.sign(turns.as_quat()[:100, 3:])
    np.testing.assert_allclose(numbers[:100], expected, atol=10 * most)


def every_format():
    choices = {
        "reference": ("measured", "target", "chunk", "absolute"),
        "frame": ("base", "tool", "world"),
        "rotation": formats.ENCODINGS,
        "rotation_frame": (None, "tool"),
        "composition": ("rigid", "additive"),
        "pivot": ("reference", "measured"),
    }
    for values in itertools.product(*choices.values()):
        try:
            yield ActionFormat(**dict(zip(choices, values)), translation_scale=(0.1, -2, 3))
        except EEControlError:
            continue


def test_every_format_is_inverted_by_from_pose():
    rng, found = np.random.default_rng(2), set(every_format())
    turns = formats.hard_turns(rng)
    pose = rng.normal(size=(len(turns), 3)), turns
    references = [as_tensor(random_poses(rng, len(turns))) for _ in range(2)]
    assert len(found) > 200
    for format in found:
        action = format.from_pose(as_tensor(pose), *references)
        assert max(worst(as_pair(format.to_pose(action, *references)), pose)) < 1e-9, format


@pytest.mark.parametrize("rotation", formats.ENCODINGS)
def test_gradients_match_finite_differences_and_stay_finite(rotation):
    format, rng = ActionFormat("target", "tool", rotation), np.random.default_rng(3)
    pose, start = (as_tensor(random_poses(rng, 2)).requires_grad_() for _ in range(2))
    action = format.from_pose(pose, start).detach().requires_grad_()
    assert torch.autograd.gradcheck(format.to_pose, (action, start))
    assert torch.autograd.gradcheck(format.from_pose, (pose, start))

    turns, origin = formats.hard_turns(rng), torch.tensor([0.0, 0, 0, 1, 0, 0, 0])
    hard = as_tensor((np.zeros((len(turns), 3)), turns), torch.float32).requires_grad_()
    format.to_pose(format.from_pose(hard, origin), origin).sum().backward()
    assert hard.grad.isfinite().all()


def test_a_chunk_broadcasts_with_its_start_and_half_precision_keeps_the_poses():
    format, start = ActionFormat.preset("umi"), torch.randn(2, 1, 7)
    chunk = torch.randn(2, 5, 9).half()
    whole = format.to_pose(chunk, start)
    assert (whole.shape, whole.dtype) == ((2, 5, 7), torch.float32)
    torch.testing.assert_close(whole[1, 3], format.to_pose(chunk[1, 3].float(), start[1, 0]))
    assert format.from_pose(whole[:0], start[:0]).shape == (0, 5, 9)


def test_what_is_no_action_gives_nan_in_its_own_row_only():
    format, start = ActionFormat(rotation="rot6d_rows"), torch.tensor([0.0, 0, 0, 1, 0, 0, 0])
    action = torch.tensor([0.0, 0, 0, 1, 0, 0, 0, 1, 0]).repeat(5, 1)
    action[1, 0], action[2, 3:6], action[3, 6:] = math.inf, 0.0, action[0, 3:6]
    pose = format.to_pose(action.requires_grad_(), start)
    assert pose.isnan().all(dim=1).tolist() == [False, True, True, True, False]
    pose[[0, 4]].sum().backward()
    assert action.grad.isfinite().all()


def test_without_a_rotation_the_orientation_stays():
    start = as_tensor(random_poses(np.random.default_rng(4), 3))
    for reference, expected in (("measured", start[:, :3] + 1), ("absolute", torch.ones(3, 3))):
        format = ActionFormat(reference, rotation="keep_orientation")
        pose = format.to_pose(torch.ones(3).double(), start)
        assert max(worst(as_pair(pose), (expected.numpy(), as_pair(start)[1]))) < 1e-12
        torch.testing.assert_close(format.from_pose(pose, start), torch.ones(3, 3).double())


@pytest.mark.parametrize(
    ("name", "numbers", "openings"),
    [
        ("maniskill", [-2, -1, 0, 1], [0, 0, 0.5, 1]),
        ("robosuite", [-0.1, 0.1], [1, 0]),
        ("simpler_widowx", [0.2, 0.5, 0.51], [0, 0, 1]),
        ("xvla_libero", [0.5, 0.51], [1, 0]),
        ("xvla_robotwin", [0.6, 0.8], [1, 0]),
        ("umi", [0, 0.045, 0.09], [0, 0.5, 1]),
        ("lerobot_teleop", [-1, 0, 1, 9], [0.3, 0.5, 0.7, 1]),  # From half open.
        ("lerobot_relative", [0, 25], [0, 0.25]),
        ("robotwin", [0, 0.8], [0, 0.8]),
    ],
)
def test_a_presets_gripper(name, numbers, openings):
    format, half = ActionFormat.preset(name), torch.tensor(0.5)
    found = format.to_opening(torch.tensor(numbers, dtype=torch.float32), half)[0]
    torch.testing.assert_close(found, torch.tensor(openings, dtype=torch.float32))
    torch.testing.assert_close(format.to_opening(format.from_opening(found, half), half)[0], found)


@pytest.mark.parametrize("is_relative", [False, True])
def test_a_sticky_gripper_repeats_a_large_change_for_15_steps(is_relative):
    """SimplerEnv's rule, one row at a time: the drop in the model's number closes the gripper."""
    rng = np.random.default_rng(5)
    outputs = np.repeat(rng.uniform(size=(40, 8)), 5, axis=0)
    closings = -np.diff(outputs, axis=0, prepend=outputs[:1])
    expected = np.ones((len(outputs) + 1, 8))
    for row in range(8):
        queue = []
        for step, closing in enumerate(closings[:, row]):
            queue = queue or [closing] * (15 if abs(closing) > 0.5 else 1)
            expected[step + 1, row] = np.clip(expected[step, row] - queue.pop(), 0, 1)

    relative = {"gripper_reference": "target", "gripper_closed": 1, "gripper_open": 0}
    format = ActionFormat.preset("simpler_google_robot", **(relative if is_relative else {}))
    opening, state = torch.ones(8).double(), None
    for numbers, wanted in zip(closings if is_relative else outputs, expected[1:]):
        opening, state = format.to_opening(torch.tensor(numbers), opening, state)
        np.testing.assert_allclose(opening, wanted, atol=1e-12)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"rotation": "euler_zyx"}, "Unknown rotation 'euler_zyx'.*'euler_XYZ'"),
        ({"rotation": "identity"}, "Unknown rotation"),
        ({"reference": "absolute_target"}, "Unknown reference"),
        ({"frame": ["base"]}, "Unknown frame"),
        ({"clip": True}, "Valid choices: None, 'each', 'norm'"),
        ({"reference": "absolute", "frame": "tool"}, "not in the tool's"),
        ({"frame": "world", "rotation_frame": "base"}, "cannot mix"),
        ({"composition": "additive", "frame": "tool"}, "additive"),
        ({"pivot": "measured"}, "pivot"),
        ({"rotation": "rot6d_rows", "clip": "each"}, "clip must be None"),
        ({"rotation": "quaternion_xyzw", "rotation_scale": 2}, "rotation_scale must be 1"),
        ({"clip": "norm", "rotation_scale": -1}, "must be positive"),
        ({"translation_scale": 0}, "translation_scale must be one or three"),
        ({"translation_scale": (1, 2)}, "translation_scale must be one or three"),
        ({"rotation_scale": math.nan}, "rotation_scale must be one or three"),
        ({"setpoint": "no"}, "True or False"),
        ({"gripper_open": -1}, "must differ"),
        ({"gripper_threshold": 2}, "gripper_threshold"),
        ({"gripper_sticky_steps": 1.5}, "whole number"),
        ({"gripper_sticky_steps": 3, "gripper_reference": "measured"}, "gripper_sticky_steps"),
        ({"rotaton": "euler_xyz"}, "Did you mean 'rotation'"),
    ],
)
def test_a_bad_format_is_refused(arguments, words):
    with pytest.raises(EEControlError, match=words):
        ActionFormat.from_dict(arguments)


def test_bad_tensors_are_refused():
    format, pose = ActionFormat(), torch.ones(2, 7)
    for arguments, words in [
        ((torch.ones(2, 7), pose), r"must have shape \(..., 6\): the arm's part only"),
        ((torch.ones(2, 6),), "needs reference_pose"),
        ((torch.ones(3, 6), pose), "must match or broadcast"),
        ((np.ones((2, 6)), pose), "floating-point torch.Tensor, not ndarray"),
        ((torch.ones(2, 6), pose.double()), "reference_pose has dtype"),
    ]:
        with pytest.raises(EEControlError, match=words):
            format.to_pose(*arguments)


def test_it_survives_json_and_a_bad_file_is_named(tmp_path):
    path, format = tmp_path / "f.json", ActionFormat.preset("umi", translation_scale=(1, 2, 3))
    path.write_text(json.dumps(dataclasses.asdict(format)), encoding="utf-8-sig")
    assert ActionFormat.load(path) == format == pickle.loads(pickle.dumps(format))
    for text, words in [("{", "Expecting"), ("[]", "a dict"), ('{"episodes": []}', "no labels")]:
        path.write_text(text)
        with pytest.raises(EEControlError, match=f"f.json.*{words}"):
            ActionFormat.load(path.with_suffix(".h5"))


# As an ActionController's first stage.


@pytest.fixture(scope="module")
def hand(panda):
    reference = Reference(robots.PANDA_URDF, panda)
    return lambda q: reference.pose(q.cpu().reshape(-1, 7))


def in_world(pose):
    return BASE[0] + BASE[1].apply(pose[0]), BASE[1] * pose[1]


def controller_for(panda, format, *arguments, **settings):
    base = as_tensor(BASE)[0] if format.frame == "world" else None
    return ActionController(panda, *arguments, format=format, base_pose=base, **settings)


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("maniskill", "pd_ee_delta_pose"),
        ("maniskill_target", "pd_ee_target_delta_pose"),
        ("robosuite", "osc_ee_delta_pose"),
    ],
)
def test_a_modes_action_is_a_value_of_the_format(panda, name, mode):
    own, format = ActionController(panda, "torch", mode=mode), ActionFormat.preset(name)
    fields = {x.name: getattr(format, x.name) for x in dataclasses.fields(Command)}
    assert Command(**fields) == own.spec.command
    q, action = robots.near_rest(9), torch.randn(9, 6)
    velocities = [torch.zeros(7)] * own.gives_torques
    outputs = [x.step(q, action, x.reset(q), *velocities)[0] for x in (own, own.with_format(name))]
    assert torch.equal(*outputs)


CHECKED_IN_A_KERNEL = ("umi", "simpler_widowx", "xvla_robotwin", "lerobot_relative")


@sampled("backend")
@pytest.mark.parametrize(
    ("name", "backend"),
    [(x, "fused") for x in CHECKED_IN_A_KERNEL] + [(x, "torch") for x in formats.PRESETS],
)
def test_a_lagging_arms_targets_are_at_scipys_pose(panda, hand, name, backend, device):
    """Ten chunks of ten, on an arm that gets half-way in each step."""
    format, rng = ActionFormat.preset(name), np.random.default_rng(6)
    controller = controller_for(panda, format, backend, device, max_target_lead=(1, 2))
    seen = (lambda q: in_world(hand(q))) if format.frame == "world" else hand
    # Turned, as a rotation vector of the resting hand is on the edge of changing its sign.
    rest = robots.near_rest(4) + torch.tensor([0, -0.2, 0, 0, 0, 0.6, 0])
    q = rest.to(device)
    state, target = controller.reset(q), seen(q)
    for step in range(100):
        if step % 10 == 0:
            state, chunk_start = controller.start_chunk(q, state), seen(q)
        start = {"target": target, "chunk": chunk_start}.get(format.reference, seen(q))
        somewhere = seen(rest + torch.tensor(rng.uniform(-0.03, 0.03, (4, 7))).float())
        action = format.from_pose(*map(as_tensor, (somewhere, start, seen(q))))
        target = formats.PRESETS[name](action.numpy(), start, seen(q))
        joints, state = controller.step(q, action.float().to(device), state)
        metres, radians = worst(seen(joints), target)
        assert metres < 3e-5
        assert radians < 1e-4
        q = q + (joints - q) / 2


@pytest.mark.parametrize("name", ["umi", "simpler_widowx", "robotwin"])
def test_a_torque_law_takes_a_format_and_survives_a_bad_action(panda, hand, name):
    format = ActionFormat.preset(name)
    mode = {"mode": "impedance_ee_delta_pose", "control_period": 0.01}
    controller, dynamics = controller_for(panda, format, "torch", **mode), Dynamics(panda, "torch")
    seen = (lambda q: in_world(hand(q))) if format.frame == "world" else hand
    q, qd, goal = REST, torch.zeros(7), seen(REST + 0.05)
    state, action = controller.reset(q), format.from_pose(*map(as_tensor, (goal, seen(q))))[0]
    state = controller.step(q, torch.full_like(action, math.nan).float(), state, qd)[1]
    for step in range(100):
        torque, state = controller.step(q, None if step else action.float(), state, qd)
        bias = dynamics.inverse_dynamics(q, qd, 0 * qd)
        qd = qd + 0.01 * torch.linalg.solve(dynamics.mass_matrix(q), torque - bias)
        q = q + 0.01 * qd
    assert max(worst(seen(q), goal)) < 1e-3


def test_a_controller_holds_for_a_rot6d_that_is_no_rotation(panda):
    controller, q = ActionController(panda, "torch", format="umi"), robots.near_rest(2)
    action = torch.tensor([[0.01, 0, 0, 1, 0, 0, 2, 0, 0], [0.01, 0, 0, 1, 0, 0, 0, 1, 0]])
    joints, state = controller.step(q, action, controller.reset(q))
    assert (joints == q).all(dim=1).tolist() == [True, False]
    assert torch.equal(state["chunk_start"], controller.reset(q)["chunk_start"])


def test_a_controllers_gradient_passes_through_the_chunks_start(panda):
    controller = ActionController(panda, "torch", dtype=torch.float64, format="umi", tolerance=1e-9)

    def joints(q_observed, action):
        return controller.step(REST.double(), action, controller.reset(q_observed))[0]

    action = torch.tensor([0.01, 0, 0.02, 1, 0.02, 0, 0, 1, 0.03]).double().requires_grad_()
    inputs = (REST + 0.01).double().requires_grad_(), action
    assert torch.autograd.gradcheck(joints, inputs, atol=1e-4, fast_mode=True)


def test_a_controllers_file_keeps_its_format(panda, tmp_path):
    format = ActionFormat.preset("xvla_libero", translation_scale=(0.5, 1, 2))
    controller = controller_for(panda, format, "torch")
    controller.save(tmp_path / "arm.json")
    loaded = ActionController.load(tmp_path / "arm.json", "torch")
    assert loaded.format == format
    action = torch.randn(5, 9)
    assert torch.equal(*(x.step(REST, action, {})[0] for x in (controller, loaded)))
    assert ActionController(panda, "torch").format is None


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"format": "robotwin"}, "base_pose, the base's pose in the world"),
        ({"format": "umi", "base_pose": (0, 0, 0, 1, 0, 0, 0)}, "goes with frame='world'"),
        ({"format": "robotwin", "base_pose": (0,) * 7}, "base_pose must be metres"),
        ({"base_pose": (0, 0, 0, 1, 0, 0, 0)}, "no use for base_pose"),
        ({"format": "umi", "mode": "pd_ee_pose"}, "leave mode out"),
        ({"format": "umi", "max_translation": 0.1}, "leave max_translation out"),
        ({"format": "umi", "rotation_vector_actions": True}, "leave rotation_vector_actions out"),
        ({"format": "UMI"}, "Unknown action format 'UMI'"),
        ({"format": {}}, "an ActionFormat or a preset's name, not dict"),
    ],
)
def test_a_controller_refuses_what_does_not_go_with_a_format(panda, arguments, words):
    with pytest.raises(EEControlError, match=words):
        ActionController(panda, "torch", **arguments)
