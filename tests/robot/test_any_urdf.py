"""Whatever the file holds, the reader soon gives a chain or an error of ours."""

import cProfile
import random
import re
from contextlib import contextmanager
from xml.etree import ElementTree

import numpy as np
import pinocchio as pin
import pytest

from ee_control import Chain, EEControlError
from ee_control.robot.chain import cut_chain
from ee_control.robot.urdf import read_urdf
from tests.robot.test_urdf import ARM
from tests.support import robots

# Files that are wrong in themselves, and the only error that each may give.
BROKEN = {
    "finger_macro.urdf": "has no <link>",
    "ur3.urdf": "has no <link>",
    "trifinger_stage.urdf": "Unknown parent link 'base_link'",
    "trifingeredu_stage.urdf": "Unknown parent link 'base_link'",
    "alex_psyonic_hands.urdf": r"_q2', <mimic joint>: Unknown joint '\w+_q1'",
}


@pytest.mark.parametrize(
    "folder", [robots.maniskill_urdf(".."), robots.example_urdf("")], ids=["maniskill", "examples"]
)
def test_every_shipped_file_gives_a_chain_to_each_leaf(folder):
    chains, problems = [], []
    for path in folder.resolve().rglob("*.urdf"):
        try:
            tree = read_urdf(path)
        except EEControlError as problem:
            problems.append((path, str(problem)))
            continue
        for leaf in set(tree.links) - {edge.parent for edge in tree.edges}:
            try:
                chains.append(cut_chain(tree, leaf, None))
            except EEControlError as problem:
                if "No moving joint" not in str(problem):
                    problems.append((path, str(problem)))
    assert len(chains) > 100
    assert [p for path, p in problems if not re.search(BROKEN.get(path.name, "^$"), p)] == []
    # Pinocchio refuses them too, but for the mimic joints, which it does not read by default.
    for path in {path for path, problem in problems if "mimic" not in problem}:
        with pytest.raises(ValueError):
            pin.buildModelFromUrdf(str(path))


def test_limits_are_those_that_pinocchio_reads():
    path = robots.example_urdf("ur_description/urdf/ur5_robot.urdf")
    chain, model = Chain.from_urdf(path, "tool0"), pin.buildModelFromUrdf(str(path))
    assert chain.max_velocity == tuple(model.velocityLimit)
    assert chain.upper == tuple(model.upperPositionLimit)


def snake(joints, mimic=False):
    parts = [
        f'<link name="l{i + 1}"/><joint name="j{i}" type="continuous"><parent link="l{i}"/>'
        f'<child link="l{i + 1}"/>' + f'<mimic joint="j{i + 1}"/>' * (mimic and i < joints - 1)
        for i in range(joints)
    ]
    return f'<robot><link name="l0"/>{"</joint>".join(parts)}</joint></robot>'


LARGE = {
    "size": (lambda: ARM + " " * 2**23, "hook", "larger than 8 MiB"),
    "nesting": (lambda: "<a>" * 10**6, "hook", "nested more than 256 deep"),
    "joints": (lambda: snake(2001), "l1", "2001 joints; the limit is 2000"),
    "depth": (lambda: snake(1999), "l257", "more than 256 joints below the root"),
    "mimics": (lambda: snake(1999, mimic=True), "l256", "over 256 mimic joints"),
    "declarations": (lambda: "<?xml " * 10**5, "hook", "Cannot read the XML"),
    "names": (
        lambda: ARM.replace('"cart"/> <l', f'"{"ab" * 10**5}"/> <l'),
        "ba" * 10**5,
        "Unknown tip",
    ),
}


@contextmanager
def little_work():
    """Counted in calls, which a busy machine does not change. One for each pair of 2000 joints
    would be millions."""
    with cProfile.Profile() as profile:
        yield
    assert 0 < sum(function.callcount for function in profile.getstats()) < 300_000


@pytest.mark.parametrize("case", LARGE)
def test_large_files_are_refused_quickly(tmp_path, case):
    text, tip, words = LARGE[case]
    (path := tmp_path / "large.urdf").write_bytes(text().encode())
    with little_work(), pytest.raises(EEControlError, match=rf"large\.urdf.*{words}"):
        Chain.from_urdf(path, tip)


def test_robots_at_the_limits_load_quickly(tmp_path):
    for text, joints in ((snake(1999), 256), (snake(257, mimic=True), 1)):
        (path := tmp_path / "snake.urdf").write_text(text)
        with little_work():
            assert len(Chain.from_urdf(path, "l256").joint_names) == joints


def test_no_other_file_is_read(tmp_path):
    (tmp_path / "sizes.dtd").write_text('<!ENTITY height "0.2">')
    doctype = f'<!DOCTYPE robot SYSTEM "{tmp_path / "sizes.dtd"}"><robot '
    (path := tmp_path / "arm.urdf").write_bytes(ARM.replace("<robot ", doctype).encode())
    assert Chain.from_urdf(path, "hook").joint_names == ("rail", "slew")
    path.write_bytes(path.read_bytes().replace(b"0.25", b"&height;5"))
    with pytest.raises(EEControlError, match="undefined entity"):
        Chain.from_urdf(path, "hook")


VALUES = [
    *("", " ", "0", "-1", "nan", "-inf", "1e-320", "1e308", "1,5", "${x}", "é", "0 0 0", "1 2"),
    *("1.7e308 1.7e308 1.7e308", "fixed", "floating", "prismatic", "l0", "l4", "l8", "j2", "j8"),
]


def mutated(clean, rng):
    """A few changes to the elements, and sometimes one to the bytes."""
    robot = ElementTree.fromstring(clean)
    for _ in range(rng.randint(1, 4)):
        parent = rng.choice([element for element in robot.iter() if len(element)])
        element, change = rng.choice(list(parent)), rng.random()
        attribute = rng.choice([*element.attrib, "xyz"])
        if change < 0.7:
            element.set(attribute, rng.choice(VALUES))
        elif change < 0.8:
            element.attrib.pop(attribute, None)
        elif change < 0.9:
            parent.remove(element)
        else:
            parent.append(element)
    data = bytearray(ElementTree.tostring(robot))
    if rng.random() < 0.2:
        start = rng.randrange(len(data))
        data[start : start + rng.randrange(20)] = rng.randbytes(rng.randrange(3))
    return data


@pytest.mark.filterwarnings("error")
def test_a_mutated_file_gives_a_sound_chain_or_our_error(tmp_path):
    path, rng, refused = tmp_path / "mutant.urdf", random.Random(0), []
    clean = [robots.random_tree_urdf(seed) for seed in range(5)]
    for _ in range(1500):
        path.write_bytes(mutated(rng.choice(clean), rng))
        try:
            chain = Chain.from_urdf(path, "l8", rng.choice([None, "l7"]))
        except EEControlError as problem:
            refused.append(str(problem))
            continue
        assert np.less_equal(chain.lower, chain.upper).all()
        assert min(chain.max_velocity) > 0
        assert np.isfinite(chain._tip_in_last_joint).all()
        for segment in chain._segments:
            assert np.isfinite(np.hstack([np.ravel(field) for field in segment])).all()
            assert np.linalg.norm(segment.axis_in_joint) == pytest.approx(1)
    assert 300 < len(refused) < 1200
    assert all(message.startswith(str(path)) for message in refused)
