"""A ring of gated hops, from one agent's start to the next, compared with Sandcastle and gnhf.

Each stub agent edits one file. The gate's test command is `true`; the other systems test nothing.
They run with telemetry off, and in a network namespace of their own. Sandcastle gives each round
a worktree, and gnhf works in the user's checkout. Pass a file count to replace the default.
"""

import json
import os
import statistics
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from itertools import pairwise

from harness import INTEROP, build_shell_argv, format_fifo_send, get_installed_path
from measurement import create_swarm, measure_interleaved, print_table, time_call

FILE_COUNTS = (200, 10_000)
DEPENDENCY_FILE_COUNT = 30_000
HOP_COUNT = 6
ROUND_COUNT = 3
PEER_PACKAGES = ("@ai-hero/sandcastle@0.13.0", "gnhf@0.1.55")
PEER_DIRECTORY = INTEROP / "peers"
RECORD_TIME = 'date +%s.%N >>"$SWARM_TEST_BASE/times"'
EDIT_FILE = "echo $$ >>README"
AGENT_RESULT = {
    "type": "result",
    "subtype": "success",
    "is_error": False,
    "result": "done",
    "usage": {"input_tokens": 1, "output_tokens": 1},
    "structured_output": {
        "success": True,
        "summary": "edit",
        "key_changes_made": [],
        "key_learnings": [],
    },
}
SANDCASTLE_SCRIPT = f"""
import {{ claudeCode, run }} from "@ai-hero/sandcastle";
import {{ noSandbox }} from "@ai-hero/sandcastle/sandboxes/no-sandbox";
await run({{
  agent: claudeCode("stub", {{ captureSessions: false }}),
  sandbox: noSandbox(),
  prompt: "go",
  maxIterations: {HOP_COUNT},
  branchStrategy: {{ type: "merge-to-head" }},
}});
"""


def create_repository(swarm, file_count):
    for index in range(file_count):
        swarm.write(f"src/d{index % 100}/f{index}.txt", os.urandom(1000).hex())
    swarm.commit_files({"README": "", ".gitignore": "node_modules/\n.sandcastle/\n"})
    for key, value in (("user.name", "test"), ("user.email", "test@example.invalid")):
        swarm.run_git("config", key, value)
    swarm.run_git("add", "src")
    swarm.run_git("-c", "gc.auto=0", "commit", "-qm", "many files")
    swarm.run_git("gc", "-q")


def read_median_interval_s(swarm):
    """Return the median time between the recorded starts, and forget them."""
    times_path = swarm.base / "times"
    start_times = list(map(float, times_path.read_text().split()))
    times_path.unlink()
    assert len(start_times) == HOP_COUNT
    return statistics.median(later - earlier for earlier, later in pairwise(start_times))


def time_gated_ring(swarm):
    assert swarm.wait(swarm.submit("a", f"{HOP_COUNT}\n"))["all_done"]
    return read_median_interval_s(swarm)


def prepare_swarm(swarm, file_count, dependency_count=0):
    """Return a function that times the ring. Its first run fills the pool of sandboxes."""
    create_repository(swarm, file_count)
    for index in range(dependency_count):
        path = f"node_modules/package{index // 30}/lib{index % 3}/f{index}.js"
        swarm.write(path, os.urandom(1000).hex())
    send = format_fifo_send("a", "$((n - 1))")
    agent = build_shell_argv(RECORD_TIME, EDIT_FILE, "read n", f"[ $n = 1 ] || {send}")
    swarm.write_template("a", agent, sandbox={"verify": ["true"]})
    swarm.start()
    return partial(time_gated_ring, swarm)


def time_peer(swarm, *argv):
    swarm.run_git("checkout", "-q", "main")  # on its own branch, gnhf would resume its last run
    isolation = [get_installed_path("bubblewrap/bin/bwrap"), "--dev-bind", "/", "/"]
    env = swarm.env | {"PATH": f"{swarm.env['PATH']}:{INTEROP}/tools/bin", "GNHF_TELEMETRY": "0"}
    subprocess.run(
        [*isolation, "--unshare-net", *argv],
        env=env,
        cwd=swarm.root,
        check=True,
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    return read_median_interval_s(swarm)


def prepare_peer(swarm, file_count, agent_lines, *argv):
    create_repository(swarm, file_count)
    report = f"echo '{json.dumps(AGENT_RESULT)}'"
    swarm.install_shell_program("claude", RECORD_TIME, EDIT_FILE, *agent_lines, report)
    return partial(time_peer, swarm, *argv)


def time_worktree(swarm):
    directory = str(swarm.base / "worktree")
    add_s = time_call(swarm.run_git, "worktree", "add", "-q", "--detach", directory)
    return add_s + time_call(swarm.run_git, "worktree", "remove", directory)


def compare_systems(file_count):
    with ExitStack() as stack:
        swarms = [stack.enter_context(create_swarm()) for _ in range(4)]
        sandcastle = ("node", PEER_DIRECTORY / "ring.mjs")
        gnhf = (PEER_DIRECTORY / "node_modules/.bin/gnhf", "go", "--prevent-sleep", "off")
        measurements = {
            "onlyne-swarm": prepare_swarm(swarms[0], file_count),
            "Sandcastle": prepare_peer(
                swarms[1], file_count, ["git commit -qam edit"], *sandcastle
            ),
            "gnhf": prepare_peer(
                swarms[2], file_count, [], *gnhf, "--max-iterations", str(HOP_COUNT)
            ),
            "git worktree add and remove": partial(time_worktree, swarms[1]),
        }
        if file_count == max(FILE_COUNTS):
            name = f"onlyne-swarm, {DEPENDENCY_FILE_COUNT:,} dependency files"
            measurements[name] = prepare_swarm(swarms[3], file_count, DEPENDENCY_FILE_COUNT)
        measure_interleaved(measurements, 1)
        times_s = measure_interleaved(measurements, ROUND_COUNT)
    rows = [
        (name, time_s * 1000, time_s / times_s["Sandcastle"], time_s / times_s["onlyne-swarm"])
        for name, time_s in times_s.items()
    ]
    print_table(f"{file_count:,} files", rows, ("", "ms", "x Sandcastle", "x onlyne-swarm"))


def main():
    install = ["install", "--silent", "--no-audit", "--no-fund", "--prefix", PEER_DIRECTORY]
    subprocess.run(["npm", *install, *PEER_PACKAGES], check=True)
    (PEER_DIRECTORY / "ring.mjs").write_text(SANDCASTLE_SCRIPT)
    for file_count in map(int, sys.argv[1:] or FILE_COUNTS):
        compare_systems(file_count)


if __name__ == "__main__":
    main()
