"""Step programs as the public classes build them, for tests that look inside a kernel."""

import torch
from ee_control.control.command import Command
from ee_control.control.fitting import fitted_terms
from ee_control.control.terms.base import Arm

from ee_control.control.settings import parse_settings
from ee_control.control.step import StepProgram
from ee_control.control.terms import RotationScale, StepScale

MOVE = Command("rotation_vector", relative=True)


def step_and_values(chain, command=MOVE, settings=None, locked=0, alpha=None, **flags):
    arm, parsed = Arm(chain, len(chain.joint_names) - locked), parse_settings(settings or {})
    terms = [RotationScale.fitted(arm, -0.1)] if command.normalized else []
    terms += [] if alpha is None else [StepScale.fitted(arm, alpha)]
    terms += fitted_terms(arm, parsed)
    flags = {"stage": parsed.stage, **flags}
    program = StepProgram(arm, command, parsed.preset, tuple(term for term, _ in terms), **flags)
    return program, program.values(parsed, terms, torch.finfo().eps)


def step(*arguments, **options):
    return step_and_values(*arguments, **options)[0]
