"""Everything that the plugin replaces in ManiSkill and SAPIEN, in this process and its workers."""

from __future__ import annotations

import os
import warnings
from functools import partial
from typing import Any, NamedTuple

from ee_control.errors import SimulatorImportError
from ee_control.maniskill import cpu_batches, defaults, headless, modes, release
from ee_control.maniskill.arm import combined, torque_modes
from ee_control.maniskill.arm.adapter import (
    noticing_placement,
)
from ee_control.maniskill.arm.controllers import EEPosController, EEPoseController
from ee_control.maniskill.patches import episodes, recording
from ee_control.maniskill.patches.patch import Applied, Patch
from ee_control.maniskill.simulator import articulation, buffers, drives
from ee_control.maniskill.usage import inherited_by_workers


class Group(NamedTuple):
    """Patches that rely on each other. If one has nothing to replace, none is applied."""

    purpose: str
    """Ends the sentence "ee_control needs these to ..."."""
    patches: tuple[Patch, ...]
    required: bool = False
    """Whether registering then raises, rather than warns."""
    since: str | None = "0"
    """The first ManiSkill that has them all; None if nothing is lost wherever one is missing."""

    def is_expected(self) -> bool:
        return self.since is not None and not release.is_before(self.since)


def _controller_class(ours: type, config: type, present: type) -> type:
    if issubclass(present, ours):  # Someone has built on ours.
        return present
    if present not in ours.__mro__:
        warnings.warn(
            f"{config.__name__}.controller_cls was {present.__qualname__}, and ee_control's class "
            "takes its place. To have both, import ee_control.maniskill first, and subclass the "
            "controller_cls that it sets.",
            stacklevel=1,
        )
    return ours


def _joint_targets(_: Any, present: Any) -> Any:
    return combined.JointTargets() if present is None else present


_CONTROLLERS = "mani_skill.agents.controllers"
_COMBINED = f"{_CONTROLLERS}.base_controller:CombinedController"
_ENV = "mani_skill.envs.sapien_env:BaseEnv"
_AGENT = "mani_skill.agents.base_agent:BaseAgent"
_ARTICULATION = "mani_skill.utils.structs:Articulation"
_BUILDER = "mani_skill.utils.building.articulation_builder:ArticulationBuilder"
_RECORDER = "mani_skill.utils.wrappers.record:RecordEpisode"
_SIM_TO_REAL = "mani_skill.envs.sim2real_env:Sim2RealEnv"
_CONVERTER = "mani_skill.trajectory.utils.actions.conversion"

TABLE = (
    Group(
        "step the arm",
        (
            Patch(
                f"{_CONTROLLERS}:PDEEPosControllerConfig",
                "controller_cls",
                replace=partial(_controller_class, EEPosController),
            ),
            Patch(
                f"{_CONTROLLERS}:PDEEPoseControllerConfig",
                "controller_cls",
                replace=partial(_controller_class, EEPoseController),
            ),
            Patch(_COMBINED, "set_action", combined.set_action),
            Patch(_COMBINED, "before_simulation_step", combined.before_simulation_step),
            Patch(_COMBINED, "_target_qpos", replace=_joint_targets, is_new=True),
        ),
        required=True,
    ),
    Group(
        "reset, save and restore a controller's state",
        (
            Patch(_ENV, "reset", episodes.reset),
            Patch(_ENV, "get_state_dict", episodes.get_state_dict),
            Patch(_ENV, "get_state", episodes.get_flat_state),
            Patch(_ARTICULATION, "qpos", replace=noticing_placement),
            Patch(_ENV, "set_state_dict", episodes.set_state_dict),
            Patch(_ENV, "set_state", episodes.set_state),
            Patch(_AGENT, "get_state", episodes.get_agent_state),
            Patch(_AGENT, "set_control_mode", episodes.set_control_mode),
            Patch(
                f"{_CONTROLLERS}.base_controller:DictController",
                "reset",
                episodes.reset_subcontrollers,
            ),
        ),
        required=True,
    ),
    Group(
        "say what to do where GPU physics does not start",
        (Patch(_ENV, "__init__", cpu_batches.init_with_advice),),
    ),
    Group(
        "keep stock's controllers from making the host wait for the GPU",
        (
            Patch(_ARTICULATION, "set_joint_drive_targets", drives.set_positions),
            Patch(_ARTICULATION, "set_joint_drive_velocity_targets", drives.set_velocities),
        ),
    ),
    Group(
        "let a continuous joint pass ±2π at no cost to a step",
        (
            Patch(_AGENT, "__init__", torque_modes.init_agent),
            Patch(_BUILDER, "build", partial(drives.build, EEPosController)),
        ),
    ),
    Group(
        "keep a torque mode from a real robot that takes position targets",
        (Patch(_SIM_TO_REAL, "_step_action", torque_modes.refuse_real_robot),),
        since=None,
    ),
    Group(
        "know which joints mimic others",
        (Patch("sapien.physx:PhysxArticulation", "create_fixed_tendon", articulation.note_tendon),),
    ),
    Group(
        "follow SAPIEN's CUDA stream",
        (Patch("sapien.physx:PhysxGpuSystem", "gpu_set_cuda_stream", buffers.note_stream),),
        since=None,  # A build without CUDA has no streams.
    ),
    Group(
        "note its settings in recordings, or keep their first states right",
        (
            Patch(_RECORDER, "__init__", recording.start),
            Patch(_RECORDER, "reset", recording.reset),
            Patch(_RECORDER, "step", recording.step),
            Patch(_RECORDER, "flush_trajectory", recording.flush),
        ),
    ),
    Group(
        "replay and merge recordings with the settings that they note",
        (Patch("mani_skill.utils.io_utils", "load_json", recording.load_json),),
    ),
    *(
        Group(
            "do the same in a module that has imported that function before the plugin",
            (
                Patch(
                    f"mani_skill.trajectory.{x}", "load_json", recording.load_json, if_imported=True
                ),
            ),
            since=None,
        )
        for x in ("dataset", "merge_trajectory")
    ),
    Group(
        "stop ManiSkill's converter where a setting changes what an action means",
        (Patch(_CONVERTER, "from_pd_joint_pos_to_ee", recording.convert),),
        since="3.0.0b10",
    ),
    *(
        Group(
            f"give the {agent} end-effector modes",
            (
                Patch(
                    f"mani_skill.agents.robots:{agent}",
                    "_controller_configs",
                    replace=partial(modes.with_bundled_modes, ee_link),
                ),
            ),
            since=None,  # Asking for such a mode then raises.
        )
        for agent, ee_link in (("SO100", "Fixed_Jaw_tip"), ("Koch", "gripper_tcp"))
    ),
)


_applied: list[Applied] = []


def register() -> None:
    """Make controllers built from now on use ee_control. Importing the plugin calls this.

    If ManiSkill lacks something that must be patched, this raises and changes nothing.

    If ManiSkill lacks something that stepping and state do not need, it warns of what is lost. It
    replaces another library's ``controller_cls``, with a warning.
    """
    if _applied:
        return
    usable: list[Patch] = []
    for group in TABLE:
        missing = [str(patch) for patch in group.patches if patch.is_missing()]
        problem = f"ManiSkill {release.VERSION} has no {' and no '.join(missing)}"
        if not missing:
            usable += group.patches
        elif group.required:
            raise SimulatorImportError(
                f"{problem}, which ee_control needs to {group.purpose}. {release.ADVICE}"
            )
        elif group.is_expected():
            warnings.warn(f"{problem}, so ee_control cannot {group.purpose}.", stacklevel=2)
    for patch in usable:
        _applied.extend(patch.apply())
    inherited_by_workers()[__name__] = _Inheritance()


def unregister() -> None:
    """Make controllers built from now on stock's again. Reconfiguring builds new ones.

    A patch that another library has put on top of one of ours stays.

    Existing controllers lose the plugin's saving and restoring of goals. The SO-100 and the Koch
    lose their end-effector modes.
    """
    while _applied:
        _applied.pop().undo()
    inherited_by_workers().pop(__name__, None)


class _Inheritance:
    """Unpickling this turns the plugin on. A worker would otherwise silently use stock whenever
    the import sits under a ``__main__`` guard, or came from ``ee-control run``."""

    def __reduce__(self) -> tuple[Any, ...]:
        # The settings too, since a fork server's environment dates from its start.
        settings = os.environ.get(defaults.VARIABLE, "")
        return _inherit, (settings, headless.uses_inert_classes(), cpu_batches.are_allowed())


def _inherit(settings: str, without_vulkan: bool, with_cpu_batches: bool) -> _Inheritance:
    register()
    os.environ[defaults.VARIABLE] = settings
    if without_vulkan:
        headless.allow_missing_vulkan()
    if with_cpu_batches:
        cpu_batches.allow_cpu_batches()
    return _Inheritance()
