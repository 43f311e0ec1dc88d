"""What `sandbox.isolate` adds to a hop whose agent, and whose tests, exit at once."""

import sys
from functools import partial

from measurement import create_swarm, measure_interleaved, print_table, time_call

ROUND_COUNT = int(sys.argv[1]) if len(sys.argv) > 1 else 30
HOPS = {
    "agent": (["true"], {"read_only": True}),
    "agent and tests": (["sh", "-c", "echo $ONLYNE_SWARM_TASK >new"], {"verify": ["true"]}),
}


def time_hop(swarm, workspace):
    def run_hop():
        assert swarm.run_task(workspace)["outcome"] == "done"

    return time_call(run_hop)


def measure_hop(agent, sandbox):
    """Return the median milliseconds of a hop without isolation, and with it."""
    with create_swarm() as swarm:
        swarm.link_programs("bubblewrap/bin/bwrap")
        swarm.commit_files({"README": ""})
        for path in (".ssh", ".aws", ".cache", ".npm", ".cargo", ".config/gh"):
            swarm.write(f"../home/{path}/file", "")
        swarm.write_template("plain", agent, sandbox=sandbox)
        swarm.write_template("isolated", agent, sandbox={**sandbox, "isolate": True})
        swarm.start()
        measurements = {name: partial(time_hop, swarm, name) for name in ("plain", "isolated")}
        measure_interleaved(measurements, 1)  # creates the sandboxes, and probes bubblewrap
        times_s = measure_interleaved(measurements, ROUND_COUNT)
        return times_s["plain"] * 1000, times_s["isolated"] * 1000


def main():
    rows = []
    for name, (agent, sandbox) in HOPS.items():
        plain_ms, isolated_ms = measure_hop(agent, sandbox)
        rows.append((name, plain_ms, isolated_ms, isolated_ms - plain_ms))
    print_table("Isolation", rows, ("", "ms without", "ms with", "ms added"))


if __name__ == "__main__":
    main()
