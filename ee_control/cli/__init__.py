"""The ``ee-control`` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ee_control.cli import run
from ee_control.cli.doctor import run_doctor
from ee_control.cli.selftest import run_selftest
from ee_control.cli.shapes import run_shapes
from ee_control.errors import EEControlError

# Those of move_to_pose's modes that can turn the hand, as the policies do.
RECORDED_MODES = (
    *("pd_ee_delta_pose", "pd_ee_target_delta_pose", "pd_ee_pose"),
    *("pd_joint_pos", "pd_joint_delta_pos"),
)
_INTERRUPTED = {
    "convert": "No unfinished file was left.",
    "record": "Every batch that had ended is saved. Run it again to carry on.",
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="ee-control")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser(
        "demo", help="run a scripted pick in PickCube with ee_control and with stock ManiSkill"
    )
    demo.add_argument(
        "--episodes",
        type=_count,
        help="picks per controller, all at once (default: 256 on a GPU, else 16)",
    )
    demo.add_argument(
        "--plot", type=Path, metavar="FILE", help="save the commanded and the reached pose"
    )
    demo.add_argument(
        "--video",
        type=Path,
        metavar="FILE",
        help="save an .mp4; needs a Vulkan driver, and runs in turn on the CPU",
    )
    doctor = commands.add_parser("doctor", help="show what is installed and which backends work")
    doctor.add_argument("--json", action="store_true", help="print JSON, for a bug report")
    selftest = commands.add_parser("selftest", help="check the installed package on this machine")
    selftest.add_argument("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")
    selftest.add_argument("--json", action="store_true", help="print only JSON, for a bug report")
    running = commands.add_parser(
        "run", usage=run.USAGE, help="run an unchanged program with the plugin on"
    )
    running.add_argument(
        "--replace-mplib",
        action="store_true",
        help="make ManiSkill's motion-planning solvers plan with ee_control",
    )
    running.add_argument(
        "--cpu-batches",
        action="store_true",
        help="without GPU physics, simulate many environments on the CPU, without a GPU's speed",
    )
    _add_record(commands)
    _add_convert(commands)
    _add_shapes(commands)

    words = list(sys.argv[1:] if arguments is None else arguments)
    try:
        # Not through argparse, which would take the program's options for its own.
        if words[:1] == ["run"] and words[1:2] not in (["-h"], ["--help"]):
            run.run_program(words[1:])
            return 0
        options = parser.parse_args(words)
        if options.command == "doctor":
            run_doctor(options.json)
        elif options.command == "selftest":
            return run_selftest(options.device, options.json)
        elif options.command in _INTERRUPTED:
            return _write_recording(options)
        elif options.command == "shapes":
            run_shapes(options.robot, options.tip, options.base, options.q, options.output)
        else:
            from ee_control.cli.demo import run_demo  # Late, as only it needs the simulator.

            run_demo(options.episodes, options.plot, options.video)
    except EEControlError as problem:
        print(f"ee-control: {problem}", file=sys.stderr)
        return 1
    return 0


def _add_record(commands: Any) -> None:
    add = commands.add_parser(
        "record", help="record scripted demonstrations as a trajectory file"
    ).add_argument
    add("task", help="such as PickCube-v1; an unknown one lists those that have a policy")
    add("output", type=Path, help="a new .h5 file, or one to carry on; its .json goes beside it")
    add(
        "--episodes",
        type=_count,
        default=64,
        help="over all ranks, one for each seed (default: 64)",
    )
    add("--first-seed", type=int, default=0, help="default: 0")
    add("--num-envs", type=_count, default=64, help="at once on each rank's GPU (default: 64)")
    add(
        "--control-mode",
        choices=RECORDED_MODES,
        default=RECORDED_MODES[0],
        help="default: %(default)s",
    )
    add(
        "--policies",
        metavar="FILE",
        default="ee_control.maniskill.demos.scripted",
        help="a .py file or a module, whose dict POLICIES has a scripted policy for each task",
    )
    add(
        "--render-backend",
        choices=("cpu", "gpu"),
        help="nothing is rendered now, but a replay with cameras needs one unless ee_control is on",
    )


def _add_convert(commands: Any) -> None:
    add = commands.add_parser(
        "convert", help="convert a trajectory file from one position mode to another"
    ).add_argument
    add("input", type=Path, help="an .h5 file, with its .json beside it")
    add("output", type=Path, help="the new .h5 file; its .json goes beside it")
    add("-c", "--control-mode", default="pd_ee_delta_pose", help="default: %(default)s")
    add("-n", "--num-envs", type=_count, default=64, help="at once on a GPU (default: %(default)s)")
    add(
        "--action-format",
        metavar="FORMAT",
        help="also label each step in this format: a preset such as umi, or a .json file",
    )
    add("--chunk-length", type=_count, metavar="H", help="label each step with a chunk of H")
    add("--overwrite", action="store_true", help="replace the output's files if they exist")
    add(
        "--import",
        dest="modules",
        metavar="MODULE",
        action="append",
        default=[],
        help="a module that registers your own task or robot",
    )


def _add_shapes(commands: Any) -> None:
    add = commands.add_parser(
        "shapes", help="draw and list the shapes that collision avoidance gives a robot"
    ).add_argument
    add("robot", type=Path, help="a URDF file, or an MJCF file that ends in .xml or .mjcf")
    add("tip", nargs="+", help="the tip link, or several")
    add("--base", metavar="LINK", help="default: the root")
    add("--q", type=float, nargs="+", help="the chain's joints (default: the middle of each range)")
    add(
        "-o",
        "--output",
        type=Path,
        default=Path("shapes.png"),
        metavar="FILE",
        help="a .png, .pdf or .svg (default: %(default)s)",
    )


def _write_recording(options: argparse.Namespace) -> int:
    try:
        import ee_control.maniskill  # noqa: F401  Late, and first, to say if it is missing.
        from ee_control.cli.convert import run_convert
        from ee_control.cli.record import run_record

        if options.command == "record":
            run_record(options)
        else:
            run_convert(
                options.input,
                options.output,
                options.control_mode,
                options.num_envs,
                options.overwrite,
                options.modules,
                options.action_format,
                options.chunk_length,
            )
    except KeyboardInterrupt:
        print(f"ee-control: Interrupted. {_INTERRUPTED[options.command]}", file=sys.stderr)
        return 130
    return 0


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text!r}")
    return int(text)
