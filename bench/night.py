"""Backlogs, reports and merges, on a usual swarm and on one ten times as large in each dimension.

`--size 0.01` multiplies every count by that factor, for a smoke test.
"""

import argparse
import os
import random
import shlex
import statistics
import subprocess
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import anyio

from commands import generate_text
from harness import Swarm, build_shell_argv, generate_id
from mcp_client import connect_mcp
from measurement import create_swarm, measure_interleaved, print_table, time_call
from swarm_backlog import Backlog, ItemState, list_items
from swarm_git import get_hop_ref, get_run_ref
from swarm_ledger import Ledger
from swarm_review import ReviewTask
from swarm_store import LedgerFile
from swarm_task import BacklogMember, FamilyOrigin, JoinedWork
from tui import MAIN_SCREEN_TEXT, TuiProcess

ROUND_COUNT = 3
MAX_REPEATED_DURATION_S = 1
REJECTION_INTERVAL = 10  # the second item, and then every tenth
SECONDS_PER_DAY = 86400
POPULAR_FILE_COUNT = 20


class Size(NamedTuple):
    item_count: int
    file_count: int
    night_count: int


SIZES = (Size(10, 10_000, 3), Size(100, 100_000, 30))

# Each command has its expected exit status. Those that add tasks follow those that read the newest.
COMMANDS = {
    "report": 0,
    "report {backlog_id}": 0,
    "report {backlog_id} --format pr": 0,
    "report {family}": 0,
    "report --since 12h": 0,
    "report --since 31d": 0,
    "status": 0,
    "list": 0,
    "list --what questions": 0,
    "list --since 12h --text parser": 0,
    "graph": 0,
    "show {family}": 0,
    "wait {backlog_id}": 1,
    "diff {backlog_id}": 0,
    "diff {backlog_id} --stat": 0,
    "diff {family}": 0,
    "merge {backlog_id} --branch {new_branch}": 0,
    "merge {backlog_id} --branch {new_branch} --skip {family} --squash": 0,
    "merge {backlog_id}": 0,
    "doctor": 0,
    "start": 0,
    "submit --to asker x --wait": 1,
    "answer {question_id} x": 0,
    "retry {cancelled_id}": 0,
    "submit --to off --backlog {new_backlog_path}": 0,
    "tell {open_backlog_id} x": 0,
    "pause {open_backlog_id}": 0,
    "resume {open_backlog_id}": 0,
    "cancel {open_backlog_id}": 0,
}
PRUNE_COMMAND = "prune --older-than 1s"  # it is timed once and last, since it deletes the refs
TOOL_CALLS = [
    ("swarm_poll", {}),
    ("swarm_inbox", {}),
    ("swarm_report", {"task_id": "{backlog_id}"}),
    ("swarm_wait", {"task_id": "{backlog_id}"}),
    ("swarm_diff", {"task_id": "{backlog_id}"}),
    ("swarm_logs", {"task_id": "{family}"}),
    ("swarm_merge", {"task_id": "{backlog_id}", "branch": "{new_branch}"}),
    ("swarm_answer", {"task_id": "{question_id}", "text": "x"}),
    ("swarm_retry", {"task_id": "{cancelled_id}"}),
    ("swarm_submit_backlog", {"to": "off", "backlog": "{new_backlog_text}"}),
    ("swarm_tell", {"task_id": "{open_backlog_id}", "text": "x"}),
    ("swarm_resume", {"task_id": "{open_backlog_id}"}),
]
# The keys that prepare each view, the key that opens it, and text that it shows when it is complete
TUI_VIEWS = {
    "report": (b"", b"R", b"requests:"),
    "diff of a backlog": (b"", b"d", b"diff --git"),
    "diff of a task": (b"j", b"D", b"diff --git"),
    "merge": (b"m", b"y", b"Merge of"),
}
QUESTION_VIEW = (b"", b"A", b"Question of")


class NightSwarm(NamedTuple):
    """A swarm whose last night is unmerged."""

    swarm: Swarm
    size: Size
    head: str
    backlog_id: str
    family: str  # the last item that joined the backlog

    def format_argument(self, template):
        """Fill in the placeholders of `template`, and create the tasks that they refer to."""
        builders = {
            "backlog_id": lambda: self.backlog_id,
            "family": lambda: self.family,
            "new_branch": lambda: os.urandom(4).hex(),
            "new_backlog_text": self.generate_backlog,
            "new_backlog_path": lambda: self.swarm.write("../TODO.md", self.generate_backlog()),
            "open_backlog_id": self.submit_backlog,
            "question_id": self.create_question,
            "cancelled_id": self.create_cancelled_task,
        }
        values = {name: build() for name, build in builders.items() if f"{{{name}}}" in template}
        return template.format(**values)

    def generate_backlog(self):
        details = " ".join(generate_text(500).split())
        return "".join(f"- [ ] {generate_id()}\n  {details}\n" for _ in range(self.size.item_count))

    def submit_backlog(self):
        text = self.generate_backlog()
        return self.swarm.call("submit_backlog", to="off", backlog=text)["task_id"]

    def create_question(self):
        task_id = self.swarm.submit("asker")
        assert self.swarm.call("wait", task_id=task_id, timeout_s=55)["needs_person"]
        return task_id

    def create_cancelled_task(self):
        task_id = self.swarm.submit("off")
        self.swarm.call("cancel", task_id=task_id)
        self.swarm.wait(task_id)
        return task_id

    def undo_merge(self):
        if self.swarm.run_git("rev-parse", "HEAD") != self.head:
            self.swarm.run_git("reset", "-q", "--hard", self.head)


# Building a swarm


class Night(NamedTuple):
    backlog_id: str
    base_mark: int
    items: list[Item]


class Item(NamedTuple):
    family: str
    base_mark: int
    hop_mark: int
    joined_mark: int | None  # None if it was rejected


def format_file_path(index):
    return f"src/p{index // 1000}/m{index // 50 % 20}/f{index}.txt"


class HistoryWriter:
    """Builds a stream for `git fast-import`, in which a mark stands for each commit."""

    def __init__(self, size):
        self.commands = []
        self._size = size
        self._mark_count = 0
        self._random = random.Random(size.file_count)

    def add_commit(self, ref, parent, message, files):
        self._mark_count += 1
        self.commands.append(
            f"commit {ref}\nmark :{self._mark_count}\ncommitter user <user@example.invalid> now\n"
            f"data <<END\n{message}\nEND\nfrom {parent}\n"
        )
        self.commands += (f"M 644 inline {p}\ndata <<END\n{t}\nEND\n" for p, t in files.items())
        return self._mark_count

    def generate_change(self):
        """Return a new file, and new contents for a popular file and for up to four others."""
        indexes = self._random.choices(range(self._size.file_count), k=self._random.randint(0, 4))
        indexes.append(self._random.randrange(POPULAR_FILE_COUNT))
        paths = [f"tests/{generate_id()}.txt", *map(format_file_path, indexes)]
        return {path: generate_text(self._random.randint(100, 4000)) for path in paths}

    def add_night(self, base_mark):
        backlog_id = generate_id()
        tip_mark = base_mark
        items = []
        for index in range(self._size.item_count):
            family = generate_id()
            parent = f":{tip_mark}"
            message = f"Item {index}\n\nSwarm-Task: {family}"
            files = self.generate_change()
            hop_mark = self.add_commit(get_run_ref(family), parent, message, files)
            self.commands.append(f"reset {get_hop_ref(family)}\nfrom :{hop_mark}\n\n")
            joined_mark = None
            if index % REJECTION_INTERVAL != 1:
                message += "\nSwarm-Review: approved"
                joined_mark = self.add_commit(get_run_ref(backlog_id), parent, message, files)
            items.append(Item(family, tip_mark, hop_mark, joined_mark))
            tip_mark = joined_mark or tip_mark
        return Night(backlog_id, base_mark, items), tip_mark


def import_history(swarm, size):
    """Write the nights' commits, and return the nights and the commit id of each mark.

    The user commits every day, and has merged every night but the last.
    """
    writer = HistoryWriter(size)
    branch = "refs/heads/main"
    files = {format_file_path(index): f"file {index}" for index in range(size.file_count)}
    tip_mark = writer.add_commit(branch, f"{branch}^0", "Add the files", files)
    nights = []
    for index in range(size.night_count):
        night, night_tip_mark = writer.add_night(tip_mark)
        nights.append(night)
        parent_mark = night_tip_mark if index < size.night_count - 1 else tip_mark
        files = {"NOTES.txt": f"day {index}"}
        tip_mark = writer.add_commit(branch, f":{parent_mark}", "Update the notes", files)
    marks_path = swarm.base / "marks"
    options = ("--quiet", "--date-format=now", f"--export-marks={marks_path}")
    stream = "".join(writer.commands).encode()
    argv = ["git", "fast-import", *options]
    subprocess.run(argv, input=stream, cwd=swarm.root, env=swarm.env, check=True)
    swarm.run_git("-c", "checkout.workers=0", "reset", "-q", "--hard")
    rows = map(str.split, marks_path.read_text().splitlines())
    return nights, {int(mark.removeprefix(":")): commit for mark, commit in rows}


class LedgerWriter:
    """Stores nights as copies of the rows of the real one-item backlog `sample_id`."""

    def __init__(self, swarm, ledger, sample_id, commits):
        self._swarm = swarm
        self._ledger = ledger
        self._commits = commits
        self._backlog = ledger.get_record(Backlog, sample_id)
        [self._item] = list_items(ledger, self._backlog)
        self._coder, self._reviewer = ledger.list_family_tasks(self._item.family)
        self._sandbox = ledger.get_sandbox(self._coder.task_id)
        self._review = ledger.get_record(ReviewTask, self._reviewer.task_id)

    def store_night(self, night, started_at):
        ledger = self._ledger
        key = night.backlog_id
        ledger.set_record(key, key, replace(self._backlog, backlog_id=key, submitted_at=started_at))
        ledger.set_origin(key, FamilyOrigin("main", commit=self._commits[night.base_mark]))
        ledger.set_base_commit(key, self._commits[night.base_mark])
        for index, item in enumerate(night.items, 1):
            self._store_item(key, index, item, started_at + 60 * index)

    def _store_task(self, sample, started_at, **fields):
        task = sample._replace(
            queued_at=started_at,
            started_at=started_at,
            ended_at=started_at + 30,
            ended_seq=self._ledger.get_next_ended_seq(),
            reclaimed=0,
            **fields,
        )
        self._ledger.add_task(task, generate_text(1000).encode())
        self._ledger.update_task(task.task_id, {"reclaimed": 1})

    def _store_item(self, backlog_id, index, item, started_at):
        ledger = self._ledger
        family = item.family
        base_commit = self._commits[item.base_mark]
        commit = self._commits[item.hop_mark]
        review_id = generate_id()
        self._store_task(self._coder, started_at, task_id=family, family=family)
        self._store_task(
            self._reviewer,
            started_at + 30,
            task_id=review_id,
            family=family,
            transfer_send_to=family,
        )
        self._swarm.write(f".onlyne/hops/{family}/stdout", generate_text(2000))
        commits = dict.fromkeys(("saved_commit", "candidate_commit", "accepted_commit"), commit)
        sandbox = replace(self._sandbox, base_commit=base_commit, **commits)
        ledger.set_sandbox(family, family, sandbox)
        ledger.set_origin(family, FamilyOrigin("main", backlog=backlog_id))
        ledger.set_base_commit(family, base_commit)
        verdict = "approve" if item.joined_mark else "reject"
        review = replace(self._review, covered_task_ids=[family], verdict=verdict)
        ledger.set_record(review_id, family, review)
        ledger.set_record(family, backlog_id, BacklogMember(family=family, backlog_id=backlog_id))
        record = replace(
            self._item, backlog_id=backlog_id, index=index, family=family, fingerprint=family
        )
        if item.joined_mark:
            joined = JoinedWork(family=family, family_tip=commit, task_ids=[family])
            ledger.set_record(self._commits[item.joined_mark], backlog_id, joined)
        else:
            record = replace(record, state=ItemState.REJECTED, is_complete=False)
        ledger.set_record(record.key, backlog_id, record)


def populate_swarm(swarm, size):
    """Start `swarm` with the repository and the ended nights of `size`."""
    swarm.commit_files({"NOTES.txt": "\n"})
    coder_argv = build_shell_argv("echo x >sample.txt", "onlyne-swarm send reviewer check")
    swarm.write_template("coder", coder_argv, sandbox={"verify": ["true"]})
    reviewer_argv = ["onlyne-swarm", "complete", "--verdict", "approve", "seen"]
    swarm.write_template("reviewer", reviewer_argv, reviewer=True)
    swarm.write_template("asker", ["onlyne-swarm", "ask", "Which one?"])
    swarm.write_template("off", ["true"], sandbox={"verify": ["true"]})
    sample_id = swarm.start().call("submit_backlog", to="coder", backlog="- [ ] Add it")["task_id"]
    assert swarm.wait(sample_id)["all_done"]
    swarm.stop()

    nights, commits = import_history(swarm, size)
    with closing(Ledger(str(swarm.root / ".onlyne/swarm.db"), writable=True)) as ledger:
        writer = LedgerWriter(swarm, ledger, sample_id, commits)
        last_started_at = time.time() - SECONDS_PER_DAY / 3
        with ledger.transaction():
            for index, night in enumerate(nights, 1):
                writer.store_night(night, last_started_at - (len(nights) - index) * SECONDS_PER_DAY)
        LedgerFile(str(swarm.root / ".onlyne/ledger.jsonl"), ledger).append_missing_rows()
    swarm.start().run_cli("toggle", "off", "off")
    family = [item.family for item in nights[-1].items if item.joined_mark][-1]
    head = swarm.run_git("rev-parse", "HEAD")
    return NightSwarm(swarm, size, head, nights[-1].backlog_id, family)


# Measuring


def time_command(target, template):
    arguments = shlex.split(target.format_argument(template))
    elapsed_s = time_call(target.swarm.run_cli, *arguments, status=COMMANDS.get(template, 0))
    target.undo_merge()
    return elapsed_s


def time_view(target, view):
    setup_keys, key, expected_output = view
    with TuiProcess(target.swarm) as tui:
        tui.wait_for_output(MAIN_SCREEN_TEXT)
        tui.discard_output(0.3)  # the task list is read after the first frame
        if setup_keys:
            tui.press_key(setup_keys, b"")
            tui.discard_output(0.1)
        elapsed_s = time_call(tui.press_key, key, expected_output)
    target.undo_merge()
    return elapsed_s


async def measure_tools(target):
    """Return the median seconds of each of `TOOL_CALLS`."""
    medians_s = []
    async with connect_mcp(target.swarm) as client:
        for name, templates in TOOL_CALLS:
            samples_s = []
            for _ in range(ROUND_COUNT):
                arguments = {key: target.format_argument(text) for key, text in templates.items()}
                started_at = time.perf_counter()
                await client.call_tool(name, **arguments)
                samples_s.append(time.perf_counter() - started_at)
                if samples_s[0] > MAX_REPEATED_DURATION_S:
                    break
            medians_s.append(statistics.median(samples_s))
    return medians_s


def measure_targets(targets, time_action, action):
    """Return `time_action(target, action)` for each of `targets`; a median, unless that is slow."""
    first_times_s = [time_action(target, action) for target in targets]
    if sum(first_times_s) > MAX_REPEATED_DURATION_S:
        return first_times_s
    measurements = {
        index: partial(time_action, target, action) for index, target in enumerate(targets)
    }
    return list(measure_interleaved(measurements, ROUND_COUNT).values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=float, default=1)
    factor = parser.parse_args().size
    sizes = [Size(*(max(round(count * factor), 3) for count in size)) for size in SIZES]
    results = {}
    with ExitStack() as stack:
        targets = [populate_swarm(stack.enter_context(create_swarm()), size) for size in sizes]
        for name, view in TUI_VIEWS.items():
            results[f"TUI: {name}"] = measure_targets(targets, time_view, view)
        for command in COMMANDS:
            results[command] = measure_targets(targets, time_command, command)
        results["TUI: question"] = measure_targets(targets, time_view, QUESTION_VIEW)
        tool_times = [anyio.run(measure_tools, target) for target in targets]
        for (name, _), *times_s in zip(TOOL_CALLS, *tool_times, strict=True):
            results[name] = times_s
        results[PRUNE_COMMAND] = [time_command(target, PRUNE_COMMAND) for target in targets]
    rows = [
        (name, usual_s * 1000, large_s * 1000, large_s / usual_s)
        for name, (usual_s, large_s) in results.items()
    ]
    labels = ("{:,} items, {:,} files, {:,} nights, ms".format(*size) for size in sizes)
    print_table("Backlogs, reports and merges", rows, ("", *labels, "ratio"))


if __name__ == "__main__":
    main()
