"""Every entry of the table, against a later ManiSkill and against other libraries' patches."""

import functools
import itertools
import warnings
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from mani_skill.agents import controllers
from mani_skill.envs.sapien_env import BaseEnv
from mani_skill.trajectory import dataset, merge_trajectory
from mani_skill.utils import io_utils
from mani_skill.utils.wrappers.record import RecordEpisode

import ee_control.maniskill as plugin
from ee_control import EEControlError
from ee_control.maniskill.patches.registration import TABLE
from tests.maniskill.demonstrations import make_env, recorder
from tests.support.selection import sampled
from tests.support.sim import arm_of, drive_targets

pytestmark = sampled

ENTRIES = [(group, x) for group in TABLE for x in group.patches if not x.is_missing()]
each_entry = pytest.mark.parametrize(("group", "patch"), ENTRIES, ids=[str(x) for _, x in ENTRIES])
FUNCTIONS = [patch for _, patch in ENTRIES if patch.around]


@contextmanager
def changed_maniskill():
    """Gives a patcher, whose changes lie under the plugin's once the test registers it."""
    plugin.unregister()
    try:
        with pytest.MonkeyPatch.context() as later:
            for module in (dataset, merge_trajectory):  # As if they were imported first.
                later.setattr(module, "load_json", io_utils.load_json)
            try:
                yield later
            finally:
                plugin.unregister()
    finally:
        plugin.register()


def test_the_table_has_all_that_registering_changes():
    def everything():
        owners = {patch.find_owner() for _, patch in ENTRIES}
        return {(owner, name): value for owner in owners for name, value in vars(owner).items()}

    with changed_maniskill():
        stock = everything()
        plugin.register()
        changed = {place for place, value in everything().items() if stock.get(place) is not value}
        plugin.unregister()
        assert everything().keys() == stock.keys()
        assert all(value is stock[place] for place, value in everything().items())
    assert changed == {(patch.find_owner(), patch.name) for _, patch in ENTRIES}


class System:
    """In place of SAPIEN's, which needs a GPU."""


@pytest.fixture(scope="module", params=["pd_joint_pos", "pd_ee_target_delta_pose"])
def calls(request, tmp_path_factory):
    """Usual arguments for each patched function."""
    env = recorder(make_env(request.param), tmp_path_factory.mktemp("patches") / "file.h5")
    env.reset(seed=0)
    task = env.unwrapped
    agent, action = task.agent, torch.zeros(1, *task.single_action_space.shape)
    targets = (agent.robot, torch.zeros(1, 2), agent.robot.active_joints[:2], torch.arange(2))
    yield {
        "CombinedController.set_action": (agent.controller, action),
        "CombinedController.before_simulation_step": (agent.controller,),
        "BaseEnv.__init__": (task, 1),
        "BaseEnv.reset": (task, 0, {}),
        "BaseEnv.get_state": (task,),
        "BaseEnv.get_state_dict": (task,),
        "BaseEnv.set_state_dict": (task, task.get_state_dict(), None),
        "BaseEnv.set_state": (task, task.get_state(), None),
        "BaseAgent.__init__": (agent, task.scene, 20, request.param),
        "ArticulationBuilder.build": (task.scene.create_articulation_builder(),),
        "BaseAgent.get_state": (agent,),
        "BaseAgent.set_control_mode": (agent, request.param),
        "DictController.reset": (agent.controller,),
        "Articulation.set_joint_drive_targets": targets,
        "Articulation.set_joint_drive_velocity_targets": targets,
        "PhysxGpuSystem.gpu_set_cuda_stream": (System(), 0),
        "PhysxArticulation.create_fixed_tendon": (System(), [], [], [], 0, 0, 0),
        "RecordEpisode.__init__": (env, env.env, "folder"),
        "RecordEpisode.reset": (env,),
        "RecordEpisode.step": (env, action),
        "RecordEpisode.flush_trajectory": (env, False, True, None),
        "Sim2RealEnv._step_action": (SimpleNamespace(base_sim_env=task), action),
        "load_json": ("file.json",),
        "from_pd_joint_pos_to_ee": (request.param, [], env, env),
    }
    env.close()


@pytest.mark.parametrize("patch", FUNCTIONS, ids=str)
@pytest.mark.parametrize(
    ("more", "named"), [((), {"new": 1}), (("new",), {})], ids=["named", "last"]
)
def test_new_arguments_reach_stock_and_its_result_comes_back(calls, patch, more, named):
    usual, received = calls.get(str(patch)) or calls[patch.name], []
    result = None if patch.name == "__init__" else {"controller": {}}

    def later_stock(*args, **kwargs):
        received.append((args, kwargs))
        return result

    with changed_maniskill() as later:
        later.setattr(patch.find_owner(), patch.name, later_stock)
        plugin.register()
        patched = getattr(patch.find_owner(), patch.name)
        assert patched is not later_stock
        assert patched(*usual, *more, **named) is result
    args, kwargs = received[0]
    assert (len(args), args[len(usual) :], kwargs) == (len(usual) + len(more), more, named)


def test_keywords_still_name_what_is_restored(make_many):
    env = make_many("pd_ee_target_delta_pose")
    state, before = env.get_state_dict(), arm_of(env).get_state()["target_pose"].clone()
    arm_of(env).set_action(torch.ones(3, 6))
    env.set_state_dict(state=state, env_idx=None)
    assert torch.equal(arm_of(env).get_state()["target_pose"], before)


@each_entry
def test_a_removed_attribute_is_named_and_nothing_is_half_patched(group, patch):
    owner = patch.find_owner()
    if str(patch) in ("BaseAgent.__init__", "BaseEnv.__init__"):
        pytest.skip("it can only go with its class, which the cases of its other methods cover")
    with changed_maniskill() as later:
        if patch.is_new or (isinstance(owner, type) and hasattr(owner.__base__, patch.name)):
            # It would be inherited, so its class goes.
            later.delattr(
                patch._replace(owner=patch.owner.split(":")[0]).find_owner(), owner.__name__
            )
        else:
            later.delattr(owner, patch.name)
        before = dict(vars(owner))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            if group.required:
                with pytest.raises(EEControlError, match=f"no {patch}.*{group.purpose}"):
                    plugin.register()
            else:
                plugin.register()
        assert (
            any(hasattr(vars(BaseEnv).get(x), "__wrapped__") for x in ("reset", "set_state"))
            != group.required
        )
        assert all(vars(owner).get(x.name) is before.get(x.name) for x in group.patches)
    said = [str(w.message) for w in caught if str(patch) in str(w.message)]
    assert len(said) == (not group.required and group.is_expected())
    assert all(group.purpose in message for message in said)


def on_top_of(present):
    """Another library's patch, which uses what was there."""
    if isinstance(present, type):
        return type("Theirs", (present,), {})
    if callable(present):
        return functools.wraps(present)(lambda *args, **kwargs: present(*args, **kwargs))
    return property(lambda thing: present.__get__(thing, type(thing)))


@each_entry
def test_another_librarys_later_patch_outlives_ours(group, patch):
    owner = patch.find_owner()
    with changed_maniskill() as later:
        stock = vars(owner).get(patch.name)
        later.setattr(owner, patch.name, stock, raising=False)  # So that it is put back.
        if stock is None:
            delattr(owner, patch.name)
        plugin.register()
        theirs = on_top_of(vars(owner)[patch.name])
        setattr(owner, patch.name, theirs)
        for _ in range(2):
            plugin.unregister()
            assert vars(owner)[patch.name] is theirs
            plugin.register()


def test_a_buried_patch_does_nothing_and_acts_once_when_registered_again(tmp_path):
    names = itertools.count()  # Each file is warned about once.

    def count_warnings():
        path = tmp_path / f"{next(names)}.json"
        path.write_text('{"ee_control": 1, "episodes": [{"control_mode": "pd_ee_pose"}]}')
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            io_utils.load_json(path)
        return len(caught)

    with changed_maniskill() as later:
        stock = io_utils.load_json
        later.setattr(io_utils, "load_json", stock)
        plugin.register()
        ours = io_utils.load_json
        io_utils.load_json = on_top_of(ours)
        counts = [count_warnings()]
        for change in (plugin.unregister, plugin.register, plugin.unregister):
            change()
            counts.append(count_warnings())
        io_utils.load_json = ours  # The other library takes its patch away.
        plugin.register()
        counts.append(count_warnings())
        plugin.unregister()
        assert (counts, io_utils.load_json) == ([1, 0, 1, 0, 1], stock)


def test_an_earlier_controller_class_is_not_replaced_in_silence():
    with changed_maniskill() as later:
        theirs = type("Theirs", (controllers.PDEEPoseController,), {})
        later.setattr(controllers.PDEEPoseControllerConfig, "controller_cls", theirs)
        with pytest.warns(UserWarning, match="controller_cls was Theirs"):
            plugin.register()


def test_without_the_recorders_methods_the_arm_still_steps(make_one):
    with changed_maniskill() as later:
        later.delattr(RecordEpisode, "flush_trajectory")
        with pytest.warns(UserWarning, match="no RecordEpisode.flush_trajectory"):
            plugin.register()
        arm = arm_of(make_one())
        arm.set_action(torch.ones(1, 6))
        assert torch.equal(drive_targets(arm), arm.diagnostics.q)
