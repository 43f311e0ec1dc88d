"""The entry point of onlyne-swarm, a scheduler for coding agents that send tasks to each other.

Keep this module small: Python compiles a script on every run.
"""

import gc
import sys

lazy from swarm_cli import run_command_line


def main() -> int:
    gc.disable()  # start-up creates only long-lived objects; `run_command_line` enables it again
    import swarm_commands  # noqa: F401 (registers the commands)

    return run_command_line(sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
