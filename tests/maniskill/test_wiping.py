"""A hand that presses and slides, in PhysX and on Pinocchio's dynamics with Coulomb friction."""

import math

import numpy as np

from benchmarks import wiping
from tests.maniskill.torque import IMPEDANCE
from tests.support.robots import PANDA_REST, PANDA_URDF
from tests.support.selection import slow
from tests.support.sim import needs_release

pytestmark = [slow, needs_release("3.0.1", "the PhysX and the fingertips that this measures")]


def test_wiping_keeps_its_contact_and_its_force(make_one):
    env = make_one(IMPEDANCE, "PushCube-v1")
    forces = np.array([wiping.in_physx(env, wiping.SIDEWAYS, seed) for seed in range(4)])
    assert forces.std() < 1.5 and (forces < 0.01).mean() < 0.005
    assert wiping.in_physx(env, wiping.SIDEWAYS, 0, approach_speed=math.inf).std() > 4


def test_it_is_steady_under_coulomb_friction():
    forces = wiping.with_coulomb_friction(PANDA_URDF, PANDA_REST.tolist(), wiping.SIDEWAYS)
    assert forces.std() < 1 and forces.min() > 5
