"""One ring of 100,000 hops: the scheduler's memory and open files, then `cancel` and `report`."""

import time

import psutil

from measurement import BYTES_PER_MB, create_swarm, print_table, time_call
from workload import HOP_ARGV, UNBOUNDED_HOP_COUNT, build_payload, start_ring_scheduler

SAMPLED_HOP_COUNTS = (10_000, 100_000)
POLL_INTERVAL_S = 0.5


def wait_for_task_count(swarm, task_count):
    while sum(swarm.call("status")["tasks_by_state"].values()) < task_count:
        time.sleep(POLL_INTERVAL_S)


def main():
    with create_swarm() as swarm:
        swarm.write_template("a", HOP_ARGV, limits={"concurrency": 1})
        start_ring_scheduler(swarm)
        scheduler = psutil.Process(swarm.process.pid)
        family = swarm.submit("a", build_payload(UNBOUNDED_HOP_COUNT))
        rows = []
        for hop_count in SAMPLED_HOP_COUNTS:
            wait_for_task_count(swarm, hop_count)
            rss_mb = scheduler.memory_info().rss / BYTES_PER_MB
            rows.append((f"{hop_count:,}", rss_mb, scheduler.num_fds()))
        print_table("An unbounded ring", rows, ("hop", "RSS MB", "open files"))

        rows = [(name, time_call(swarm.run_cli, name, family)) for name in ("cancel", "report")]
        print_table("Commands on that family", rows, ("command", "s"))


if __name__ == "__main__":
    main()
