"""From finished work to a tested ref: sixteen coders at once, and a change to a Cargo project."""

import json
import os
import shutil
import subprocess
import time
from itertools import count

from harness import RECORD_START, build_shell_argv, format_fifo_send, wait_until
from measurement import create_swarm, measure_interleaved, print_table, time_call

CODER_COUNT = 16
TEST_DURATION_S = 5
CRATE_COUNT = 8
FUNCTION_COUNT = 50  # in each crate
CARGO_TEST = ["cargo", "test", "--workspace", "--offline"]


def measure_queue(defective_index):
    """Return the time in test durations, and the test runs with the baseline, until all have ended.

    The defective coder repeats its defect in each of its three attempts.
    """
    with create_swarm() as swarm:
        swarm.commit_files({"README": ""})
        os.mkfifo(barrier := swarm.base / "barrier")
        send = format_fifo_send("coder", "$n")
        swarm.write_template(
            "planner", build_shell_argv(f"for n in $(seq {CODER_COUNT}); do {send}; done")
        )
        coder = build_shell_argv(
            "read n",
            f"[ -e f$n ] || {{ {RECORD_START}; : <{barrier}; }}",
            f"touch f$n; [ $n != {defective_index} ] || touch defect",
        )
        verify = build_shell_argv(f"sleep {TEST_DURATION_S}", "echo >>~/runs", "test ! -e defect")
        swarm.write_template("coder", coder, sandbox={"verify": verify})
        swarm.start().submit("planner")
        swarm.wait_for_starts(CODER_COUNT)
        wait_until(lambda: swarm.read_lines("../home/runs"))
        started_at = time.perf_counter()
        with open(barrier, "r+b", buffering=0):
            wait_until(lambda: not swarm.list_tasks("reclaimed = 0"), 60 * TEST_DURATION_S)
        elapsed_s = time.perf_counter() - started_at
        assert len(swarm.list_tasks("state = 'failed'")) == bool(defective_index)
        return elapsed_s / TEST_DURATION_S, len(swarm.read_lines("../home/runs"))


def build_cargo_files():
    """Return a workspace whose last crate depends on all the others."""
    names = [f"crate{index}" for index in range(CRATE_COUNT)]
    files = {
        "Cargo.toml": f'[workspace]\nresolver = "3"\nmembers = {names}\n'.replace("'", '"'),
        ".gitignore": "target\n",
    }
    for name in names:
        manifest = f'[package]\nname = "{name}"\nedition = "2024"\n[lib]\ndoctest = false\n'
        dependencies = names[:-1] if name == names[-1] else []
        manifest += "".join(f'[dependencies.{d}]\npath = "../{d}"\n' for d in dependencies)
        functions = (
            f"pub fn sort{index}(v: &mut [u32]) {{ v.sort_by_key(|x| x ^ {index}) }}\n"
            for index in range(FUNCTION_COUNT)
        )
        files[f"{name}/Cargo.toml"] = manifest
        files[f"{name}/src/lib.rs"] = "".join(
            [*functions, "#[test]\nfn sorts() { sort1(&mut []) }\n"]
        )
    return files


def measure_cargo():
    with create_swarm() as swarm:
        swarm.env["PATH"] += f":{os.path.dirname(shutil.which('cargo'))}"
        swarm.env["RUSTUP_HOME"] = os.environ.get("RUSTUP_HOME", os.path.expanduser("~/.rustup"))
        for path, text in (files := build_cargo_files()).items():
            swarm.write(path, text)
        options = {"cwd": swarm.root, "env": swarm.env, "check": True, "capture_output": True}
        cold_s = time_call(subprocess.run, CARGO_TEST, **options)
        swarm.commit_files(files | {"Cargo.lock": (swarm.root / "Cargo.lock").read_text()})
        source = f"crate{CRATE_COUNT - 1}/src/lib.rs"
        edits = (f"pub fn added{index}() {{}}\n" for index in count())
        agent = build_shell_argv(f"head -n 1 >>{source}")
        swarm.write_template("coder", agent, sandbox={"verify": CARGO_TEST})
        swarm.start()

        def test_in_checkout():
            swarm.write(source, files[source] + next(edits))
            subprocess.run(CARGO_TEST, **options)

        def run_gated_hop():
            assert swarm.run_task("coder", next(edits))["verification"]["status"] == "passed"

        def time_tests_in_sandbox():
            run_gated_hop()
            latest_run = max(swarm.root.glob(".onlyne/tests/*/*/run.json"), key=os.path.getmtime)
            return json.loads(latest_run.read_text())["duration_s"]

        measurements = {
            "`cargo test` in the warm checkout": lambda: time_call(test_in_checkout),
            "The same in a reused sandbox": time_tests_in_sandbox,
            "The whole gated hop": lambda: time_call(run_gated_hop),
        }
        measure_interleaved(measurements, 2)
        times_s = measure_interleaved(measurements, 7) | {"A cold build": cold_s}
    warm_s = next(iter(times_s.values()))
    rows = [(name, time_s, time_s / warm_s) for name, time_s in times_s.items()]
    print_table(f"{CRATE_COUNT} crates, one file changed", rows, ("", "s", "x warm checkout"))


def main():
    rows = [("All correct", *measure_queue(0)), ("One defective", *measure_queue(11))]
    title = f"{CODER_COUNT} coders finish together; T is {TEST_DURATION_S} s"
    print_table(title, rows, ("", "x T", "test runs"))
    measure_cargo()


if __name__ == "__main__":
    main()
