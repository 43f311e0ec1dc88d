"""The hop that every scheduler runs: it reads 1 KB, writes the next task to `$NEXT` and prints `ok`."""

import os

from harness import build_message

RING_HOP_COUNT = 300
FAN_OUT_HOP_COUNT = 1000
FAN_OUT_CONCURRENCY = 4
UNBOUNDED_HOP_COUNT = 10**9

_PADDING = "x" * 1000
_NEXT_TASK_FORMAT = build_message(
    "%s\\n" + _PADDING, "%08x-0000-4000-8000-%012x", "a", "$ONLYNE_SWARM_TASK"
)
_SEND_NEXT_TASK = f'printf -- "{_NEXT_TASK_FORMAT}" $$ $n $((n - 1)) >"$NEXT"'
HOP_ARGV = ["/bin/sh", "-c", f"read n; cat >/dev/null; [ $n = 1 ] || {_SEND_NEXT_TASK}; echo ok"]


def build_payload(hop_count):
    """Return the payload that starts a ring of `hop_count` hops."""
    return f"{hop_count}\n{_PADDING}"


def parse_hop_count(payload):
    return int(payload.partition("\n")[0])


def start_ring_scheduler(swarm):
    """Start the scheduler so that `HOP_ARGV` sends its next task to the workspace `a`."""
    swarm.start(env={"NEXT": f"{swarm.root}/onlyne_in/a"})


def spawn_hop(payload, stdout_fd):
    """Start the hop without a swarm, and return its pid.

    `$NEXT` is /dev/null, because the caller schedules the next task itself.
    """
    read_fd, write_fd = os.pipe()
    os.write(write_fd, payload.encode())
    os.close(write_fd)
    file_actions = [(os.POSIX_SPAWN_DUP2, read_fd, 0), (os.POSIX_SPAWN_DUP2, stdout_fd, 1)]
    env = {"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8", "NEXT": os.devnull}
    pid = os.posix_spawn(HOP_ARGV[0], HOP_ARGV, env, file_actions=file_actions)
    os.close(read_fd)
    return pid


def run_hop(payload):
    """Run the hop to completion without a swarm, and return its stdout."""
    read_fd, write_fd = os.pipe()
    pid = spawn_hop(payload, write_fd)
    os.close(write_fd)
    os.waitpid(pid, 0)
    output = os.read(read_fd, 100).decode()
    os.close(read_fd)
    assert output == "ok\n"
    return output
