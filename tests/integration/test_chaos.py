"""Rings, fan-outs, joins, gates and merges, with random kills and other faults."""

import itertools
import os
import random
import shutil
import signal
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, suppress
from typing import NamedTuple

import pytest

from harness import RECORD_START, build_shell_argv, generate_id, wait_until

# The logs are outside the root, which one of the faults moves.
LOG_START = 'echo "$ONLYNE_SWARM_TASK" >>"$SWARM_TEST_BASE/starts"'
SEND = 'send() { onlyne-swarm send "$@" >>"$SWARM_TEST_BASE/acknowledged" || exit; }'
AGENTS = {
    "ring": build_shell_argv(
        LOG_START, SEND, 'read n; [ "$n" ] || exit', "[ $n = 0 ] || send ring $((n - 1))"
    ),
    "fan": build_shell_argv(
        LOG_START, SEND, "send leaf a", "send leaf b", "send early c", "send join x --after sent"
    ),
    "leaf": build_shell_argv(LOG_START, "sleep 600 &", "echo leaf"),
    "early": build_shell_argv(LOG_START, "onlyne-swarm complete leaf"),
    "join": build_shell_argv(LOG_START, 'test "$(grep -c ^leaf)" = 3'),
}
FAMILY_SIZES = {"ring": 4, "fan": 5, "leaf": 1}
BAD_REQUESTS = [
    b"",
    b"\xff{",
    b"[" * 5000,
    b'{"op": "send", "task_id": 7}',
    b'{"op": "tell", "to": "leaf", "text": "x", "request_id": ""}',
    b'{"op": "list_tasks", "limit": 1e999}',
]

# A fake of a disk that loses every unsynced write: at each sync of a ledger file, this library
# copies that file to $SYNCED_DIRECTORY.
SYNC_RECORDER_SOURCE = r"""
#define _GNU_SOURCE
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/sendfile.h>
#include <unistd.h>

int fsync(int fd) {
    char link[64], path[PATH_MAX] = "", temporary_path[PATH_MAX], target_path[PATH_MAX];
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    const char *name = readlink(link, path, sizeof path - 1) > 0 ? strstr(path, "/swarm.db") : NULL;
    if (!name) return 0;
    snprintf(temporary_path, sizeof temporary_path, "%s/partial", getenv("SYNCED_DIRECTORY"));
    snprintf(target_path, sizeof target_path, "%s%s", getenv("SYNCED_DIRECTORY"), name);
    int lock_fd = open(getenv("SYNCED_DIRECTORY"), O_RDONLY | O_CLOEXEC);
    flock(lock_fd, LOCK_EX);
    int copy_fd = open(temporary_path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    off_t offset = 0;
    while (sendfile(copy_fd, fd, &offset, 1 << 30) > 0) {}
    close(copy_fd);
    int status = rename(temporary_path, target_path);
    flock(lock_fd, LOCK_UN);
    close(lock_fd);
    return status;
}

int fdatasync(int fd) { return fsync(fd); }
"""


def try_to_submit(swarm, to):
    """The id, if the submit was acknowledged."""
    with suppress(OSError, ValueError), swarm.connect() as client:
        return client.request("submit", to=to, payload_markdown="3\n", task_id=generate_id())[
            "data"
        ]["task_id"]
    return None


# Each fault is a generator function. It runs to its `yield` before the scheduler starts, and may
# yield the scheduler's extra environment. The rest runs while the scheduler has work.


@contextmanager
def suspend_scheduler(swarm):
    swarm.send_signal(signal.SIGSTOP)
    yield
    swarm.send_signal(signal.SIGCONT)


def copy_directory(swarm, source, target):
    with suspend_scheduler(swarm):  # hops may still delete files, so errors are ignored
        subprocess.run(["cp", "-a", source, target], stderr=subprocess.DEVNULL)


def inject_nothing(swarm, generator):
    yield


def inject_bad_input(swarm, generator):
    yield
    request_path = swarm.root / f".onlyne/spool/{generate_id()}.request"
    create = generator.choice([os.mkfifo, os.mkdir, None, None])
    if create:
        create(request_path)
    else:
        swarm.write("request", generator.choice(BAD_REQUESTS)).rename(request_path)
    job_directory = swarm.root / f".onlyne/jobs/{generate_id()}"
    job_directory.mkdir(parents=True)
    os.mkfifo(job_directory / generator.choice(["status.json", "spec.json"]))
    with swarm.connect() as client:
        client.request_raw(generator.choice(BAD_REQUESTS[1:]))
        assert client.request("ping")["ok"]


def inject_copy(swarm, generator):
    yield
    copy_path = swarm.base / "copy"
    copy_directory(swarm, swarm.root, copy_path)
    swarm.run_cli("stop", "--now", cwd=copy_path)
    shutil.rmtree(copy_path)


def inject_move(swarm, generator):
    yield
    swarm.root = swarm.root.rename(swarm.base / generate_id()[:8])
    if generator.random() < 0.5:
        wait_until(lambda: swarm.run_cli("status", status=None).returncode == 0)


def inject_state_replacement(swarm, generator):
    """Delete `.onlyne/`, and half of the time put an earlier copy in its place."""
    yield
    state_directory = swarm.root / ".onlyne"
    backup_path = swarm.base / "backup"
    if generator.random() < 0.5:
        copy_directory(swarm, state_directory, backup_path)
        time.sleep(generator.uniform(0, 0.3))
    while True:  # until no request is only in the spool
        with suspend_scheduler(swarm):
            if not any(state_directory.glob("spool/*.request")):
                deleted_path = state_directory.rename(swarm.base / "deleted")
                with suppress(OSError):  # there is no backup, or a hop has recreated a directory
                    backup_path.rename(state_directory)
                break
        time.sleep(0.02)
    wait_until(lambda: swarm.run_cli("status", status=None).returncode == 0)
    swarm.call("resume")  # its transaction restores the ledger, if nothing else has
    for path in (deleted_path, backup_path):
        shutil.rmtree(path, ignore_errors=True)


def inject_power_loss(swarm, generator):
    library_path = swarm.base / "sync_recorder.so"
    if not library_path.exists():
        argv = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library_path]
        subprocess.run(argv, input=SYNC_RECORDER_SOURCE, text=True, check=True)
    state_directory = swarm.root / ".onlyne"
    synced_directory = swarm.base / "synced"
    synced_directory.mkdir()
    for path in state_directory.glob("swarm.db*"):
        shutil.copy(path, synced_directory)
    yield {"LD_PRELOAD": str(library_path), "SYNCED_DIRECTORY": str(synced_directory)}
    swarm.kill()
    swarm.close()
    for path in state_directory.glob("swarm.db*"):
        path.unlink()
    for name in ("swarm.db", "swarm.db-wal"):
        with suppress(FileNotFoundError):
            (synced_directory / name).rename(state_directory / name)
    shutil.rmtree(synced_directory)


def run_rounds(swarm, round_count, faults):
    """Inject one of `faults` and a kill in each round, and then let every task end.

    Assert what holds after any fault, and return the workspace of each acknowledged `submit`.
    """
    generator = random.Random(7)
    for path, agent in AGENTS.items():
        swarm.write_template(path, agent)
    submitted = {}
    fault_cycle = itertools.cycle(faults)
    for _ in range(round_count):
        if generator.random() < 0.2:  # in the middle of starting up and recovering
            swarm.process = swarm.popen("run", "--workers", "6", stdout=subprocess.DEVNULL)
            time.sleep(generator.uniform(0.1, 0.4))
        else:
            fault = next(fault_cycle)(swarm, generator)
            swarm.start("--workers", "6", env=next(fault))
            backlog = len(swarm.list_tasks("reclaimed = 0"))
            for to in generator.choices([*FAMILY_SIZES, "leaf"], k=3 if backlog < 8 else 0):
                submitted[try_to_submit(swarm, to)] = to
            time.sleep(generator.choice([0.003, 0.03, 0.3]) * generator.random())
            next(fault, None)
        swarm.kill()
    swarm.start()
    wait_until(lambda: not swarm.list_tasks("reclaimed = 0") and not swarm.list_hop_processes())
    swarm.stop()
    task_counts = Counter(task["task_id"] for task in swarm.list_tasks())
    assert Counter([*submitted, *swarm.read_lines("../acknowledged")]) - task_counts == Counter()
    assert Counter(swarm.read_lines("../starts")) - task_counts == Counter()
    assert Counter(line["task_id"] for line in swarm.read_ledger_file()) == task_counts
    wait_until(lambda: not swarm.list_processes())
    return submitted


@pytest.mark.timeout(7200)
@pytest.mark.slow
def test_every_acknowledged_task_runs_once_and_is_done(swarm, request):
    faults = [inject_nothing, inject_bad_input, inject_nothing, inject_bad_input, inject_copy]
    submitted = run_rounds(swarm, request.config.getoption("--kills") // 2, faults)
    tasks = swarm.list_tasks()
    expected_counts = Counter(task["task_id"] for task in tasks)
    assert [task for task in tasks if task["state"] != "closed"] == []
    assert Counter(task["family"] for task in tasks) == {
        family: FAMILY_SIZES[to] for family, to in submitted.items()
    }
    assert Counter([*submitted, *swarm.read_lines("../acknowledged")]) == expected_counts
    assert Counter(swarm.read_lines("../starts")) == expected_counts
    print(f"{len(tasks)} tasks")


@pytest.mark.timeout(7200)
@pytest.mark.slow
def test_no_acknowledged_task_is_lost_or_repeated_when_files_move_or_vanish(swarm, request):
    """These faults can fail the hops that are running, whose processes or paths they remove."""
    faults = [inject_move, inject_state_replacement, inject_power_loss]
    run_rounds(swarm, request.config.getoption("--kills") // 2, faults)
    tasks = swarm.list_tasks()
    failures = Counter(task["reason"] for task in tasks if task["state"] != "closed")
    assert failures.total() < len(tasks) / 2, failures
    started_ids = set(swarm.read_lines("../starts"))
    assert [task for task in tasks if task["retry_of"] in started_ids] == []
    assert {task["task_id"] for task in tasks if task["state"] == "closed"} <= started_ids
    print(f"{len(tasks)} tasks; failures: {dict(failures)}")


# The project's tests reject a defect, a conflict marker, and both halves of a pair in one tree.
CHECK_SCRIPT = """\
if grep -rE '^(BROKEN|<<<<<<<|>>>>>>>)' source; then exit 1; fi
for left in source/*.left; do
    if [ -e "${left%.left}.right" ]; then echo "$left has its pair"; exit 1; fi
done
"""
# The payload is "KIND KEY". Each start appends KIND to the hop's own file, source/TASK_ID.
CODER = build_shell_argv(
    RECORD_START,
    'read kind key <"$ONLYNE_SWARM_HOP_DIR/prompt.md"',
    "task_file=source/$ONLYNE_SWARM_TASK",
    "if [ -e $task_file ]; then start=later; else start=first; fi",
    "echo $kind >>$task_file",
    "case $kind-$start in",
    "defective-* | corrected-first) echo BROKEN >$task_file.defect ;;",
    "corrected-later) rm $task_file.defect ;;",
    "conflicting-first) echo $ONLYNE_SWARM_TASK >>source/$key.shared ;;",
    "conflicting-later) sed -i '/^[<=>|]/d' source/$key.shared ;;",
    "left-* | right-*) touch source/$key.$kind ;;",
    "esac",
    "sleep 0.1",
    # Some families reach the gate through `complete` first; every agent then exits 0.
    "case $key in *[01]) onlyne-swarm complete || true ;; esac",
)
PLANNER = build_shell_argv(
    'while read to payload; do onlyne-swarm send $to "$payload" </dev/null || exit; done'
)


class Scenario(NamedTuple):
    """A family: the workspace of its coders, and the kind of each coder's change."""

    workspace: str
    kinds: tuple[str, ...]


SCENARIOS = [
    Scenario("automatic", ("correct", "conflicting", "conflicting", "defective")),
    Scenario("manual", ("left", "right", "corrected", "correct")),
    # These two families share a pair, so only `merge` can detect that they fail together.
    Scenario("manual", ("left",)),
    Scenario("manual", ("right",)),
    Scenario("automatic", ("left", "right", "corrected")),
    Scenario("manual", ("conflicting", "conflicting", "defective", "correct")),
]
MAX_UNFINISHED_TASKS = 6
MAX_DELAY_SCALE = 10


class Family(NamedTuple):
    family_id: str
    scenario: Scenario
    key: str  # names the files that its conflicting and paired changes write


def submit_next_family(swarm, families):
    """Submit the scenario that follows `families`, and append its family to that list."""
    cycle, index = divmod(len(families), len(SCENARIOS))
    scenario = SCENARIOS[index]
    key = f"{cycle}-{index}" if len(scenario.kinds) > 1 else f"{cycle}-across"
    payload = "".join(f"{scenario.workspace} {kind} {key}\n" for kind in scenario.kinds)
    families.append(Family(swarm.submit("planner", payload), scenario, key))


def start_random_merge(swarm, generator, families):
    """Start `merge` for a recent manual family that has ended. Return None if there is none."""
    unfinished = {task["family"] for task in swarm.list_tasks("reclaimed = 0")}
    candidates = [
        family.family_id
        for family in families
        if family.scenario.workspace == "manual" and family.family_id not in unfinished
    ]
    if not candidates:
        return None
    with open(swarm.base / "stderr", "ab") as stderr:
        family_id = generator.choice(candidates[-4:])
        return swarm.popen("merge", family_id, stdout=subprocess.DEVNULL, stderr=stderr)


def run_families_with_kills(swarm, kill_count):
    """Run whole cycles of `SCENARIOS` with `kill_count` kills, and return the families."""
    generator = random.Random(11)
    families = []
    delay_scale = 1.0
    finished_count = 0
    for _ in range(kill_count):
        merge_process = start_random_merge(swarm, generator, families) if families else None
        if generator.random() < 0.15:  # during startup and recovery
            swarm.process = swarm.popen("run", "--workers", "4", stdout=subprocess.DEVNULL)
            time.sleep(generator.uniform(0.1, 0.5))
        else:
            swarm.start("--workers", "4")
            if len(swarm.list_tasks("reclaimed = 0")) < MAX_UNFINISHED_TASKS:
                submit_next_family(swarm, families)
            time.sleep(generator.choice([0.1, 0.6, 1.5]) * generator.random() * delay_scale)
            # On a loaded machine, fixed delays would interrupt every gate before its verdict.
            previous_count = finished_count
            finished_count = len(swarm.list_tasks("reclaimed AND to_ws != 'planner'"))
            delay_scale *= 0.7 if finished_count > previous_count else 1.4
            delay_scale = min(delay_scale, MAX_DELAY_SCALE)
        swarm.kill()
        if merge_process:
            merge_process.kill()
            merge_process.wait()
    swarm.start("--workers", "4")
    while len(families) % len(SCENARIOS):
        submit_next_family(swarm, families)
    wait_until(lambda: not swarm.list_tasks("reclaimed = 0"), 180)
    swarm.stop()
    return families


def list_failing_trees(swarm):
    """Return the trees that fail the tests, of all that a family's ref or `main` pointed to."""
    refs = swarm.run_git("for-each-ref", "--format=%(refname)", "refs/swarm/runs", "refs/heads")
    trees = set()
    for ref in refs.split():
        history = swarm.run_git("log", "--walk-reflogs", "--format=%T", ref).split()
        assert history[:1] == [swarm.run_git("rev-parse", f"{ref}^{{tree}}")], (
            f"{ref} has no reflog"
        )
        trees.update(history)
    failing_trees = []
    for tree in trees:
        with tempfile.TemporaryDirectory(dir=swarm.base) as directory:
            swarm.run_git("archive", f"--output={directory}/tree.tar", tree)
            if subprocess.run(
                build_shell_argv("tar -xf tree.tar && sh check.sh"), cwd=directory
            ).returncode:
                failing_trees.append(tree)
    return failing_trees


def count_commits_by_path(swarm, ref):
    return Counter(swarm.run_git("log", "--format=", "--name-only", "--no-renames", ref).split())


def assert_family_integrated(swarm, family):
    """Check the outcome and the work of each coder in `family`. Return the ids of those done."""
    ref = f"refs/swarm/runs/{family.family_id}"
    commit_counts = count_commits_by_path(swarm, ref)
    start_counts = Counter(swarm.wait_for_starts())
    coders = swarm.list_tasks("family = ? AND to_ws != 'planner'", family.family_id)
    done_ids = set()
    failed_kinds = []
    for coder, kind in zip(coders, family.scenario.kinds, strict=True):
        task_id = coder["task_id"]
        is_done = coder["ledger_state"] == "done"
        assert commit_counts[f"source/{task_id}"] == int(is_done), coder
        work_ref = ref if is_done else f"refs/swarm/hops/{task_id}"
        lines = swarm.run_git("show", f"{work_ref}:source/{task_id}").split()
        assert lines == [kind] * start_counts[task_id], coder
        if kind == "correct":
            assert start_counts[task_id] == 1, coder
        if kind == "conflicting" and is_done:
            shared_lines = swarm.run_git("show", f"{ref}:source/{family.key}.shared").split()
            assert shared_lines.count(task_id) == 1, coder
        if is_done:
            done_ids.add(task_id)
        else:
            failed_kinds.append(kind)
    reasons = "\n".join(f"{coder['task_id']}: {coder['reason']}" for coder in coders)
    if {"left", "right"} <= set(family.scenario.kinds):
        assert failed_kinds in (["left"], ["right"]), reasons
    elif len(coders) > 1:
        assert failed_kinds == ["defective"], reasons
    return done_ids


@pytest.mark.timeout(7200)
@pytest.mark.slow
def test_kills_during_gates_and_merges_lose_no_work_and_publish_no_failing_tree(swarm, request):
    swarm.commit_files({"check.sh": CHECK_SCRIPT, "source/base": "base\n"})
    swarm.run_git("config", "core.logAllRefUpdates", "always")
    verify = build_shell_argv("sleep 0.1", "sh check.sh")
    swarm.write_template("planner", PLANNER)
    swarm.write_template("manual", CODER, sandbox={"verify": verify})
    swarm.write_template("automatic", CODER, sandbox={"verify": verify, "merge": "checkout"})

    families = run_families_with_kills(swarm, request.config.getoption("--kills"))
    wait_until(lambda: not swarm.list_processes())
    assert Counter(line["task_id"] for line in swarm.read_ledger_file()) == Counter(
        task["task_id"] for task in swarm.list_tasks()
    )

    merged_ids = set()
    for family in families:
        done_ids = assert_family_integrated(swarm, family)
        if family.scenario.workspace == "manual":
            # Of two families that share a pair, the later `merge` is rejected.
            status = 0 if len(family.scenario.kinds) > 1 else None
            if swarm.run_cli("merge", family.family_id, status=status).returncode:
                continue
        merged_ids |= done_ids

    commit_counts = count_commits_by_path(swarm, "main")
    merge_counts = {
        task_id: commit_counts[f"source/{task_id}"] for task_id in swarm.wait_for_starts()
    }
    assert +Counter(merge_counts) == Counter(merged_ids)
    for key in {family.key for family in families if "left" in family.scenario.kinds}:
        assert commit_counts[f"source/{key}.left"] + commit_counts[f"source/{key}.right"] == 1
    assert list_failing_trees(swarm) == []
    assert swarm.run_git("status", "--porcelain", "--untracked-files=no") == ""
    wait_until(lambda: not swarm.list_processes())
    print(f"{len(families)} families, {len(merged_ids)} hops merged")
