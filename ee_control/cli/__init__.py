"""The ``ee-control`` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from ee_control.cli import run
from ee_control.cli.doctor import run_doctor
from ee_control.errors import EEControlError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="ee-control")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser(
        "demo", help="run a scripted pick in PickCube with ee_control and with stock ManiSkill"
    )
    demo.add_argument(
        "--episodes",
        type=_count,
        help="picks per controller (default: 256 at once on a GPU, else 16 one after another)",
    )
    doctor = commands.add_parser("doctor", help="show what is installed and which backends work")
    doctor.add_argument("--json", action="store_true", help="print JSON, for a bug report")
    commands.add_parser("run", usage=run.USAGE, help="run an unchanged program with the plugin on")

    words = list(sys.argv[1:] if arguments is None else arguments)
    try:
        # Not through argparse, which would take the program's options for its own.
        if words[:1] == ["run"] and words[1:2] not in (["-h"], ["--help"]):
            run.run_program(words[1:])
            return 0
        options = parser.parse_args(words)
        if options.command == "doctor":
            run_doctor(options.json)
        else:
            from ee_control.cli.demo import run_demo  # Late, as only it needs the simulator.

            run_demo(options.episodes)
    except EEControlError as problem:
        print(f"ee-control: {problem}", file=sys.stderr)
        return 1
    return 0


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text!r}")
    return int(text)
