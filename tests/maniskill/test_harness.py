"""The stand-in for PhysX's GPU system refuses what the real one refuses.

With a GPU and PhysX's library, the tests that take ``make_many`` run on the real one too.
"""

import numpy as np
import pytest
import sapien
import torch

from tests.maniskill.conftest import Maker
from tests.support import robots
from tests.support.gpu import always_on_cuda, needs_gpu, no_synchronisation
from tests.support.sim import needs_release, set_qpos

JOINT = "pd_joint_delta_pos"


@pytest.fixture
def stand_in(request, monkeypatch):
    maker = Maker(f"many on {getattr(request, 'param', 'cpu')}", monkeypatch)
    yield maker
    maker.close()


def test_it_moves_as_one_environment_does_in_joint_space(make_many):
    one, many = (make_many(JOINT, num_envs=n) for n in (1, 5))
    if make_many.path != "physx_cuda":
        assert many.agent.robot._data_index.tolist() != list(range(5))
    set_qpos(one, many.agent.robot.get_qpos()[3:4])
    for action in 0.3 * (2 * torch.rand(10, 5, 8) - 1):
        many.step(action)
        one.step(action[3:4])
    assert (one.agent.tcp.pose.p[0].cpu() - many.agent.tcp.pose.p[3].cpu()).norm() < 1e-3


def test_a_new_actor_needs_gpu_init_which_moves_the_buffers(make_many):
    scene = make_many(JOINT).scene
    address = scene.px.cuda_articulation_qpos.ptr
    assert scene.px.cuda_articulation_qpos.torch().data_ptr() == address
    body = sapien.physx.PhysxRigidDynamicComponent()
    scene.sub_scenes[0].add_entity(sapien.Entity().add_component(body))
    with pytest.raises(RuntimeError, match="not initialized"):
        scene.px.step()
    scene.px.gpu_init()
    scene.px.step()
    assert scene.px.cuda_articulation_qpos.ptr != address


def test_a_write_to_a_freed_buffer_is_caught(stand_in):
    px = stand_in(JOINT).scene.px
    targets = px.cuda_articulation_target_qpos.torch()
    px.gpu_init()
    px.gpu_apply_articulation_target_position()
    targets[0, 0] = 0.0
    with pytest.raises(RuntimeError, match="freed"):
        px.gpu_apply_articulation_target_position()


@pytest.mark.parametrize("name", ["qvel", "qacc", "qf"])
def test_cpu_getters_and_setters_raise(make_many, name):
    robot = make_many(JOINT).agent.robot._objs[0]
    for use in (
        lambda: getattr(robot, name),
        getattr(robot, f"get_{name}"),
        lambda: setattr(robot, name, np.zeros(9, np.float32)),
        lambda: getattr(robot, f"set_{name}")(np.zeros(9, np.float32)),
    ):
        with pytest.raises(RuntimeError, match="not supported in GPU simulation"):
            use()


def test_there_is_no_jacobian_and_no_mass_matrix(make_many):
    assert not [x for x in dir(make_many(JOINT).scene.px) if "jacobian" in x or "mass" in x]


def test_links_move_only_when_their_kinematics_are_updated(make_many):
    env = make_many(JOINT)
    before = env.agent.tcp.pose.p.clone()
    env.agent.robot.set_qpos(env.agent.robot.get_qpos() + 0.2)
    env.scene._gpu_apply_all()
    env.scene._gpu_fetch_all()
    assert torch.allclose(env.agent.tcp.pose.p, before, atol=1e-5)
    env.scene.px.gpu_update_articulation_kinematics()
    env.scene._gpu_fetch_all()
    assert (env.agent.tcp.pose.p - before).norm(dim=1).min() > 0.05


@needs_release("3.0.0b22", "this spelling of sim_config")
def test_a_scenes_offset_rounds_its_link_poses(stand_in):
    hands = []
    for spacing_m in (0, 160):  # The second is the outermost offset of 4096 environments.
        env = stand_in(JOINT, sim_config={"spacing": spacing_m})
        set_qpos(env, torch.cat([robots.PANDA_REST + 0.1, torch.zeros(2)]).repeat(3, 1))
        hands.append(env.agent.tcp.pose.p)
    assert 1e-6 < (hands[1] - hands[0]).abs().max() < 2e-5


def test_between_substeps_joints_are_stale_and_torques_wait_to_be_applied(make_many):
    env = make_many(JOINT)
    robot, px = env.agent.robot, env.scene.px

    def speed_after_a_substep():
        before = robot.get_qpos().clone(), robot.get_qvel().clone()
        px.step()
        torch.testing.assert_close((robot.get_qpos(), robot.get_qvel()), before, rtol=0, atol=0)
        px.gpu_fetch_articulation_qpos()
        px.gpu_fetch_articulation_qvel()
        return robot.get_qvel()[:, 0].abs().max()

    for _ in range(3):
        env.step(torch.zeros(3, 8))
    robot.set_qf(torch.full((3, 9), 50.0, device=env.device))
    assert speed_after_a_substep() < 0.01
    px.gpu_apply_articulation_qf()
    assert speed_after_a_substep() > 0.1


@needs_gpu
@always_on_cuda
@pytest.mark.parametrize("stand_in", ["cuda"], indirect=True)
def test_fetching_and_applying_block_the_host(stand_in):
    px = stand_in(JOINT).scene.px
    for name in ("gpu_fetch_articulation_qpos", "gpu_apply_articulation_qf"):
        with no_synchronisation(), pytest.raises(RuntimeError, match="synchroniz"):
            getattr(px, name)()
        assert px.waits[-1] == name


@needs_gpu
@always_on_cuda
@pytest.mark.parametrize("stand_in", ["cuda"], indirect=True)
def test_applying_is_ordered_only_against_sapiens_stream(stand_in):
    env, side = stand_in(JOINT), torch.cuda.Stream()
    px, joint = env.scene.px, env.agent.robot._objs[0].active_joints[0]

    def arrives(value):
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(10**9)
            px.cuda_articulation_target_qpos.torch().fill_(value)
            try:
                px.gpu_apply_articulation_target_position()
            except RuntimeError as problem:  # The pretend device's verdict on a race.
                assert "may not have written yet" in str(problem)
        return joint.drive_target[0] == value

    assert not arrives(0.25)
    px.gpu_set_cuda_stream(side.cuda_stream)
    assert arrives(0.5)
