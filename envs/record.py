"""``ee-control record``, with the tasks and the policies of this folder."""

import sys

from ee_control.cli import main
from envs.scripted import POLICIES

if __name__ == "__main__":
    sys.exit(main(["record", *sys.argv[1:]], POLICIES))
