"""The ``ee-control`` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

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
    options = parser.parse_args(arguments)
    try:
        from ee_control.cli.demo import run_demo  # Late, so that --help needs no simulator.

        run_demo(options.episodes)
    except EEControlError as problem:
        print(f"ee-control: {problem}", file=sys.stderr)
        return 1
    return 0


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text!r}")
    return int(text)
