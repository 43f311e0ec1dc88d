"""The commands and MCP tools that `startup` omits, on a typical swarm and one ten times as large."""

import json
import os
import random
import shlex
import statistics
import time
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import anyio

from harness import Swarm, build_shell_argv, wait_until
from ledger_generator import fill_ledger
from mcp_client import connect_mcp
from measurement import create_swarm, measure_interleaved, print_table, time_call

SCALES = (1, 10)
ROUND_COUNT = 5
TOKENS = [
    "parser",
    "解析",
    "naïve",
    "🙂",
    "`x`",
    "a\tb",
    "line\n",
    "--flag",
    '"quoted"',
    "\x1b[31m",
]
MEAN_TOKEN_BYTES = 7

USER_COMMANDS = [
    "doctor",
    "workspace sync",
    "workspace show team0/w0",
    "export-skill",
    "shell-completions zsh",
    "toggle team0/w0 on",
    "submit --to off --payload large_payload",
    "submit --to off x --count {task_count}",
    "submit --spec spec.json",
    "list --limit {row_count}",
    "list --what workspaces",
    "list --what messages",
    "list --state failed",
    "show {done_id}",
    "logs {done_id}",
    "wait {ring_id}",
    "report {ring_id}",
    "report {ring_id} --format md",
    "diff {done_id}",
    "merge {done_id} --branch {new_branch}",
    "pause {running_id}",
    "resume {running_id}",
    "cancel {ring_id}",
    "prune --older-than 7d",
    "board",
    "board explain",
    "board goal x",
    "board propose g1 x",
    "peers",
    "tell off x",
    "inbox",
]
HOP_COMMANDS = [
    "send off --payload large_payload",
    "status --self",
    "board stake g1 x",
    "board heartbeat",
    "board release",
]


class PopulatedSwarm(NamedTuple):
    swarm: Swarm
    scale: int
    ring_id: str  # the first task of a large family that has ended with failures
    running_id: str
    done_id: str  # a gated hop whose work is integrated


def generate_text(size_bytes):
    """Return about `size_bytes` of text that depends only on `size_bytes`."""
    return " ".join(random.Random(size_bytes).choices(TOKENS, k=size_bytes // MEAN_TOKEN_BYTES))


def populate_swarm(swarm, scale):
    """Start `swarm` with `scale` times 20 workspaces, 2,000 ended tasks, 10 hops and a 1 MB log."""
    paths = [f"team{index % 4}/w{index}" for index in range(20 * scale)]
    for path in paths:
        swarm.write_template(path, ["sleep", "600"], role=generate_text(500), back_edges=paths[:3])
    swarm.commit_files(
        {f"src/{index}.txt": generate_text(2000 + index) for index in range(100 * scale)}
    )
    log_path = swarm.write("../log", generate_text(10**6 * scale))
    coder_argv = build_shell_argv(f"cat {log_path}", "sed -i s/parser/lexer/ src/*")
    swarm.write_template("coder", coder_argv, sandbox={"verify": ["true"]})
    swarm.write_template("off", ["true"])
    swarm.write("large_payload", generate_text(100_000 * scale))
    spec = {"command": ["true"], "user_prompt": generate_text(10_000 * scale)}
    swarm.write("spec.json", json.dumps(spec))
    ring_id = fill_ledger(swarm, 2000 * scale, paths, failure_interval=50)

    swarm.start().run_cli("toggle", "off", "off")
    running_ids = [swarm.submit(path) for path in paths[: 10 * scale]]
    for _ in range(20 * scale):
        swarm.call("board_goal", text=generate_text(200))
        swarm.call("tell", to="#all", text=generate_text(300))
    done_id = swarm.run_task("coder", generate_text(50_000 * scale))["task_id"]
    wait_until(lambda: swarm.get_task(running_ids[-1])["state"] == "running")
    return PopulatedSwarm(swarm, scale, ring_id, running_ids[0], done_id)


def time_command(target, command_template):
    command = command_template.format(
        ring_id=target.ring_id,
        running_id=target.running_id,
        done_id=target.done_id,
        task_count=20 * target.scale,
        row_count=500 * target.scale,
        new_branch=os.urandom(4).hex(),
    )
    arguments = shlex.split(command)
    env = {"ONLYNE_SWARM_TASK": target.running_id} if command_template in HOP_COMMANDS else {}
    expected_status = 1 if arguments[0] == "wait" else 0  # the ring has failed tasks
    return time_call(target.swarm.run_cli, *arguments, env=env, status=expected_status)


def measure_command(targets, command_template):
    """Return the median seconds of the command on each of `targets`."""
    measurements = {
        target.scale: partial(time_command, target, command_template) for target in targets
    }
    return list(measure_interleaved(measurements, ROUND_COUNT).values())


async def measure_tool_calls(swarm, task_id, arguments_by_tool):
    """Return the median seconds of each tool, called from hop `task_id` unless that is empty."""
    medians_s = {}
    async with connect_mcp(swarm, ONLYNE_SWARM_TASK=task_id) as client:
        for name, arguments in arguments_by_tool.items():
            samples_s = []
            for _ in range(ROUND_COUNT):
                started_at = time.perf_counter()
                await client.call_tool(name, **arguments)
                samples_s.append(time.perf_counter() - started_at)
            medians_s[name] = statistics.median(samples_s)
    return medians_s


def measure_tools(target):
    """Return the median seconds of each MCP tool, by name."""
    swarm = target.swarm
    swarm.run_cli("pause")  # so that the job of swarm_spawn never starts
    large_payload = (swarm.root / "large_payload").read_text()
    user_calls = {
        "swarm_submit": {"to": "off", "payload_markdown": large_payload},
        "swarm_spawn": {"model": "none", "user_prompt": large_payload},
        "swarm_poll": {},
        "swarm_wait": {"task_id": target.ring_id},
        "swarm_kill": {"task_id": target.ring_id},
        "swarm_report": {"task_id": target.ring_id},
        "swarm_doctor": {},
    }
    hop_calls = {
        "swarm_send": {"to": "off", "text": large_payload},
        "swarm_tell": {"to": "off", "text": "x"},
        "swarm_status": {},
        "swarm_board": {},
        "swarm_peers": {},
        "swarm_inbox": {},
    }
    return {
        **anyio.run(measure_tool_calls, swarm, "", user_calls),
        **anyio.run(measure_tool_calls, swarm, target.running_id, hop_calls),
    }


def main():
    with ExitStack() as stack:
        targets = [populate_swarm(stack.enter_context(create_swarm()), scale) for scale in SCALES]
        results = {
            command: measure_command(targets, command) for command in USER_COMMANDS + HOP_COMMANDS
        }
        small_tool_times, large_tool_times = map(measure_tools, targets)
        for name, small_s in small_tool_times.items():
            results[name] = [small_s, large_tool_times[name]]
    rows = [
        (name, small_s * 1000, large_s * 1000, large_s / small_s)
        for name, (small_s, large_s) in results.items()
    ]
    print_table("Commands and tools", rows, ("", "scale 1, ms", "scale 10, ms", "ratio"))


if __name__ == "__main__":
    main()
