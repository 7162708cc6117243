"""Step programs as the public classes build them, for tests that look inside a kernel."""

import torch

from ee_control.control.actions import Command
from ee_control.control.parameters import Use
from ee_control.control.problem import Arm
from ee_control.control.settings import parse_settings
from ee_control.control.step import StepProgram
from ee_control.control.term import Spec

MOVE = Command()


def step_and_values(chain, command=MOVE, settings=None, locked=0, report="targets", **given):
    arm, parsed = Arm(chain, len(chain.joint_names) - locked), parse_settings(settings or {})
    ones = torch.ones(command.width)
    given.update(action_low=-ones, action_high=ones, rotation_scale=-0.1)
    given.update(full_action_and_lag=(0.1, 0.1, 2.5))
    use = Use.POSITION_MODES if report == "state" else Use.CONTROLLER
    spec = Spec(arm, parsed, parsed.preset, use, command, given)
    return StepProgram.of(spec, report, torch.finfo().eps)


def step(*arguments, **options):
    return step_and_values(*arguments, **options)[0]
