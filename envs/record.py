"""``ee-control record``, with the tasks and the policies of this folder."""

import runpy
import sys

if __name__ == "__main__":
    sys.argv[1:1] = ["record", "--policies", "envs.scripted"]
    runpy.run_module("ee_control", run_name="__main__")
