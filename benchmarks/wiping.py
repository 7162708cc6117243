"""How steady the normal force is while a Panda wipes a table with its closed fingers.

It presses with 10 N and no normal stiffness, and follows a sine of 0.1 m in 4 s at 1,000 N/m. The
same law also runs on Pinocchio's dynamics with Coulomb friction, in steps of 0.5 ms, which tells
what is physics from what is PhysX's solver.

    python benchmarks/wiping.py
"""

import math

import gymnasium as gym
import numpy as np
import pinocchio as pin
import sapien
import torch

import ee_control.maniskill as plugin
from ee_control import ActionController, Chain

MODE, FORCE_N, STEPS = "impedance_ee_delta_pose", 10.0, 80
PRESSING = {
    "stiffness": (1000, 1000, 0, 20, 20, 20),
    "feedforward_wrench": (0, 0, -FORCE_N, 0, 0, 0),
}
OUTWARD, SIDEWAYS = 0, 1
FRICTION = 1.15  # PhysX takes the mean of the fingers' 2 and the table's 0.3.
_DOWN_STEPS, _SETTLING_STEPS = 35, 20
_CORNERS = np.array([[x, y, 0.0095] for x in (-0.00875, 0.00875) for y in (-0.0152, 0.0152)])
"""Of the two fingertips together, in the tip link's frame."""


def arm_action(step, axis, offset):
    """Before step 0 it goes down, then waits. ``offset`` is the hand's from where it started."""
    move = -np.asarray(offset, float) / 0.05
    move[axis] += 2 * math.sin(2 * math.pi * max(step + 1, 0) / STEPS)
    return [*move[:2], -0.5 * (step < -_SETTLING_STEPS), 0, 0, 0]


def checked(forces, offsets, axis):
    """A hand that sticks or hovers would be steady too."""
    assert np.ptp(np.array(offsets)[:, axis]) > 0.15, "the hand did not slide"
    assert abs(np.mean(forces) - FORCE_N) < 1, "the hand did not press"
    return np.array(forces)


def in_physx(env, axis, seed, **settings):
    """The normal force in each substep, in a PushCube environment."""
    env.reset(seed=seed)
    env.obj.set_pose(sapien.Pose([0, 0.5, 0.02]))
    arm, forces, offsets = env.agent.controller.controllers["arm"], [], []
    arm.configure(stiffness=(1000, 20), feedforward_wrench=(0,) * 6, **settings)
    start = arm.ee_pos[0].clone()
    env._after_simulation_step = lambda: forces.append(float(arm.diagnostics.contact_force[0, 2]))
    for step in range(-_DOWN_STEPS - _SETTLING_STEPS, STEPS):
        if step == -_SETTLING_STEPS:
            arm.configure(**PRESSING)
        if step == 0:
            forces.clear()
        offsets.append((arm.ee_pos[0] - start).numpy())
        env.step(torch.tensor([*arm_action(step, axis, offsets[-1]), -1]).float())
    return checked(forces, offsets, axis)


def with_coulomb_friction(urdf, q, axis, friction=FRICTION, **settings):
    """The same from the joints ``q``, with rigid fingers on a table of 50 kN/m at each corner."""
    chain = Chain.from_urdf(urdf, "panda_hand_tcp")
    free, pressing = (
        ActionController(chain, mode=MODE, gravity=(0, 0, 0), **own, **settings)
        for own in ({"feedforward_wrench": (0,) * 6}, PRESSING)
    )
    model = pin.buildModelFromUrdf(str(urdf))
    model = pin.buildReducedModel(model, [8, 9], pin.neutral(model))
    model.gravity.linear = np.zeros(3)
    data, tip, dt = model.createData(), model.getFrameId(chain.tip), 5e-4

    def advance(q, qd, torque):
        twist = pin.computeFrameJacobian(model, data, q, tip, pin.LOCAL_WORLD_ALIGNED)
        pose, mass = pin.updateFramePlacement(model, data, tip).copy(), pin.crba(model, data, q)
        mass = np.triu(mass) + np.triu(mass, 1).T
        momentum, total = mass @ qd + dt * (torque - pin.nonLinearEffects(model, data, q, qd)), 0.0
        for lever in _CORNERS @ pose.rotation.T:
            if (depth := -(pose.translation + lever)[2]) > 0:
                jacobian = twist[:3] - pin.skew(lever) @ twist[3:]
                *sliding, rising = jacobian @ qd
                normal = max(5e4 * depth - 150 * rising, 0)
                momentum, total = momentum + dt * normal * jacobian[2], total + normal
                # Implicit, as it is stiff where the corner sticks.
                drag = friction * normal / max(math.hypot(*sliding), 1e-3)
                mass = mass + dt * drag * jacobian[:2].T @ jacobian[:2]
        qd = np.linalg.solve(mass, momentum)
        return q + dt * qd, qd, total

    def position(q):
        pin.framesForwardKinematics(model, data, q)
        return data.oMf[tip].translation.copy()

    q, qd, forces, offsets = np.array(q, float), np.zeros(7), [], []
    start, state = position(q), free.reset(torch.tensor(q).float())
    for step in range(-_DOWN_STEPS - _SETTLING_STEPS, STEPS):
        offsets.append(position(q) - start)
        controller = free if step < -_SETTLING_STEPS else pressing
        for action in (torch.tensor(arm_action(step, axis, offsets[-1])).float(), *[None] * 4):
            joints, speeds = torch.tensor(q).float(), torch.tensor(qd).float()
            torque, state = controller.step(joints, action, state, speeds)
            forces.append(0.0)
            for _ in range(20):
                q, qd, normal = advance(q, qd, torque.numpy())
                forces[-1] += normal / 20
    return checked(forces[-5 * STEPS :], offsets, axis)


def summary(runs):
    least, most = (f"{pick(x.std() for x in runs):.1f}" for pick in (min, max))
    spread = least if least == most else f"{least} to {most}"
    return f"{spread} ({np.mean(np.array(runs) < 0.01):.0%})"


def main():
    plugin.allow_missing_vulkan()
    unobserved = {"obs_mode": "none", "reward_mode": "none", "render_backend": "none"}
    tgs, pgs = (
        gym.make("PushCube-v1", control_mode=MODE, sim_config=config, **unobserved).unwrapped
        for config in ({}, {"scene_config": {"enable_tgs": False}})
    )
    urdf, rest = tgs.agent.urdf_path, tgs.agent.keyframes["rest"].qpos[:7]
    physics = {
        "PhysX": lambda axis, **x: [in_physx(tgs, axis, seed, **x) for seed in range(6)],
        "PhysX, `enable_tgs=False`": lambda axis, **x: [
            in_physx(pgs, axis, seed, **x) for seed in range(6)
        ],
        "Coulomb friction": lambda axis, **x: [with_coulomb_friction(urdf, rest, axis, **x)],
        "The same, at 0.3": lambda axis, **x: [with_coulomb_friction(urdf, rest, axis, 0.3, **x)],
    }
    print("The standard deviation in N, and the share of substeps without contact.\n")
    print("| Physics | Sideways | Undamped | Outward | Undamped |\n|---|--:|--:|--:|--:|")
    for name, wipe in physics.items():
        cases = [(axis, speed) for axis in (SIDEWAYS, OUTWARD) for speed in (None, math.inf)]
        cells = (summary(wipe(axis, approach_speed=speed)) for axis, speed in cases)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
