"""A planner, 40 hops and their join on a real two-node Slurm, compared with plain `sbatch` jobs."""

from functools import partial

from harness import build_shell_argv, wait_until
from measurement import create_swarm, measure_interleaved, print_table, time_call
from slurm_cluster import Cluster

HOP_COUNT = 40
HOP_COMMAND = "sleep 1"


def time_sbatch(cluster):
    """Time a planner job that submits the other jobs, and a join job that depends on them."""
    with create_swarm() as swarm:
        sbatch = f"{cluster.bin}/sbatch --parsable -o /dev/null"
        done_path = swarm.root / "done"
        planner_script = f"""export PATH=/usr/bin:/bin
            for n in $(seq {HOP_COUNT}); do ids=$ids:$({sbatch} --wrap '{HOP_COMMAND}'); done
            {sbatch} -d afterany$ids --wrap 'touch {done_path}'"""

        def run_jobs():
            cluster.run_command("sbatch", "-o", "/dev/null", "--wrap", planner_script)
            wait_until(done_path.exists, 120)

        return time_call(run_jobs)


def time_swarm(cluster):
    with create_swarm() as swarm:
        cluster.add_to_swarm(swarm)
        planner_argv = build_shell_argv(
            f"for n in $(seq {HOP_COUNT}); do onlyne-swarm send coder $n; done",
            "onlyne-swarm send join all --after sent",
        )
        swarm.write_template("planner", planner_argv)
        swarm.write_template("coder", build_shell_argv(HOP_COMMAND))
        swarm.write_template("join", ["true"])
        swarm.start("--terminal", "slurm")
        elapsed_s = time_call(swarm.run_task, "planner")
        assert swarm.call("status")["tasks_by_state"] == {"closed": HOP_COUNT + 2}
        return elapsed_s


def main():
    with Cluster() as cluster:
        measurements = {
            "sbatch": partial(time_sbatch, cluster),
            "onlyne-swarm": partial(time_swarm, cluster),
        }
        times_s = measure_interleaved(measurements, 5)
    rows = [(name, elapsed_s, elapsed_s / times_s["sbatch"]) for name, elapsed_s in times_s.items()]
    print_table(f"Fan-out of {HOP_COUNT} on Slurm", rows, ("", "s", "x sbatch"))


if __name__ == "__main__":
    main()
