import sys

from ee_control.cli import main

if __name__ == "__main__":
    sys.exit(main())
