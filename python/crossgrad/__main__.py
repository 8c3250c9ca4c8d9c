"""The command line: `python -m crossgrad doctor`."""

import argparse
import sys

from ._runtime.registry import BUILT_IN
from ._tools.doctor import doctor


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m crossgrad")
    command = parser.add_subparsers(dest="command", required=True).add_parser(
        "doctor", help="check the installed frameworks, and a gradient in each direction"
    )
    command.add_argument(
        "frameworks", nargs="*", help=f"any of {', '.join(BUILT_IN)} (default: all installed)"
    )
    command.add_argument(
        "--timeout", type=float, default=180, help="seconds for each check (default: 180)"
    )
    options = parser.parse_args()
    if not 0 < options.timeout < 1e9:
        command.error("--timeout must be a positive number of seconds")
    chosen = ["tf" if name == "tensorflow" else name for name in options.frameworks]
    for name in chosen:
        if name not in BUILT_IN:
            command.error(f"unknown framework {name!r}: choose from {', '.join(BUILT_IN)}")
    return 0 if doctor(chosen, options.timeout) else 1


if __name__ == "__main__":
    sys.exit(main())
