"""Formats the results of operations as tables and text, and shows the progress of `wait`."""

import json
import math
import shutil
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeIs
lazy import subprocess

lazy from tabulate import tabulate

from swarm_client import Client, query_ledger
from swarm_errors import NotRunningError, SwarmError
from swarm_paths import CODE_DIRECTORY, Root
from swarm_queries import describe_hold, describe_question, is_final, list_blockers
from swarm_rpc import unwrap_response
from swarm_task import CANCELLED, CLOSED, DONE, FAILED, PENDING, RUNNING, Spend
from swarm_text import format_count, format_duration, format_short_id, format_single_line
lazy from swarm_review import ReviewStatus
lazy from swarm_task import VerificationStatus
lazy from swarm_verification import format_names

if TYPE_CHECKING:
    from swarm_merge import MergeResult
    from swarm_queries import (
        AlertRow,
        BacklogVerdict,
        Graph,
        IsolationSummary,
        MessageRow,
        OutcomeRow,
        QuestionRow,
        SchedulerInfo,
        Status,
        TaskDetail,
        TaskRow,
        TaskVerdict,
        Verdict,
        WorkspaceRow,
    )

LONG_IDLE_S = 600

_QUEUED = "queued"  # the display state of a running task whose cluster job has not started
_DEFAULT_SCREEN_COLUMNS = 160
_COLUMN_PADDING = 4
_MIN_LAST_COLUMN_CHARS = 24
_MAX_CELL_CHARS = 400
_MAX_LINE_CHARS = 2000
_MAX_QUOTED_LINES = 40
_MAX_STATUS_LINES = 10
_MAX_OUTCOME_ROWS = 8
_MAX_SPEND_ROWS = 20
_MAX_SPEND_FAMILIES = 5

_WAIT_TIMEOUT_S = 30
_PROGRESS_INTERVAL_S = 2
_RESTART_GRACE_PERIOD_S = 10
_RECONNECT_INTERVAL_S = 0.1
_MAX_DRAWS_PER_SECOND = 40
_MAX_RUNNING_TASKS = 1000


# Phrases that `status`, `report`, `doctor` and the TUI share


def format_state_counts(counts_by_state: Mapping[str, int]) -> str:
    """Return a summary such as "2 running, 5 done". Closed tasks count as done."""
    done_count = counts_by_state.get(DONE, 0) + counts_by_state.get(CLOSED, 0)
    counts = {**counts_by_state, DONE: done_count}
    states = (RUNNING, PENDING, DONE, FAILED, CANCELLED)
    phrases = [f"{counts[state]:,} {state}" for state in states if counts.get(state)]
    return ", ".join(phrases) or "no tasks yet"


def format_alert(alert: AlertRow) -> str:
    repetitions = f", {alert['count']} times" if alert["count"] > 1 else ""
    return f"{alert['message']} ({_format_age(alert['at'])} ago{repetitions})"


def get_display_state(row: TaskRow) -> str:
    """Return the task's outcome, else "queued" if a cluster has not started it, else its state."""
    if "slurm" in row and row["slurm"]["queued"]:
        return _QUEUED
    return row["outcome"] or row["state"]


def format_idle_time(row: TaskRow) -> str:
    """Describe a running hop that has produced no output for `LONG_IDLE_S`; otherwise return ""."""
    active_at = row.get("last_activity") or row["started_at"]
    if not active_at or get_display_state(row) != RUNNING:
        return ""
    idle_s = time.time() - active_at
    return f"idle for {format_duration(idle_s)}" if idle_s > LONG_IDLE_S else ""


def format_run_time(row: TaskRow) -> str:
    """Return how long the task ran or has been running, or "" if it has not started."""
    if not row["started_at"] or get_display_state(row) == _QUEUED:
        return ""
    return format_duration((row["ended_at"] or time.time()) - row["started_at"])


def format_summary(row: TaskRow) -> str:
    """Return the title and status of an open task, or the reason or result of an ended one."""
    if waiting_for := row.get("waiting_for"):
        return f"waits for {waiting_for}: {row['title']}"
    remarks = []
    if "slurm" in row and row["state"] == RUNNING:
        remarks.append(row["terminal"])
    if idle_text := format_idle_time(row):
        remarks.append(idle_text)
    if remarks:
        return f"{', '.join(remarks)}: {row['title']}"
    return row["reason"] or row["out_head"] or row["title"]


def _format_age(timestamp: float) -> str:
    return format_duration(time.time() - timestamp)


# Tables


def format_table(rows: Iterable[Sequence[object]], headers: Sequence[str] = ()) -> str:
    """Format each cell as one line of text, and truncate the last column to fit the screen."""
    cells = [[format_single_line(str(cell), _MAX_CELL_CHARS) for cell in row] for row in rows]
    columns = zip(*cells, headers, strict=True) if headers else zip(*cells, strict=True)
    widths = [max(map(len, column)) + _COLUMN_PADDING for column in columns]
    screen_width = shutil.get_terminal_size((_DEFAULT_SCREEN_COLUMNS, 0)).columns
    available_width = max(screen_width - sum(widths[:-1]), _MIN_LAST_COLUMN_CHARS)
    for row in cells:
        row[-1] = format_single_line(row[-1], available_width)
    # Number parsing would print the id 12345e12 as a float.
    return tabulate(cells, headers, tablefmt="plain", disable_numparse=True)


def format_task_table(rows: Sequence[TaskRow]) -> str:
    if not rows:
        return "No tasks."
    cells = (
        (
            format_short_id(row["task_id"]),
            row["from_ws"],
            row["to_ws"],
            get_display_state(row),
            row["attempt"],
            _format_age(row["queued_at"]),
            format_run_time(row),
            format_summary(row),
        )
        for row in rows
    )
    return format_table(cells, ("ID", "FROM", "TO", "STATE", "ATTEMPT", "AGE", "TIME", "SUMMARY"))


def format_workspace_table(rows: Sequence[WorkspaceRow]) -> str:
    cells = (
        (
            row["path"],
            row["agent"],
            row["model"]["model"],
            row["swarm"],
            row["channel"] or "",
            row["live"],
            ", ".join(row["back_edges"]),
        )
        for row in rows
    )
    headers = ("WORKSPACE", "AGENT", "MODEL", "SWARM", "CHANNEL", "RUNNING", "BACK EDGES")
    return format_table(cells, headers)


def format_message_table(rows: Sequence[MessageRow]) -> str:
    if not rows:
        return "No messages."
    cells = (
        (row["workspace"], row["direction"], _format_age(row["at"]), row["text"]) for row in rows
    )
    return format_table(cells, ("WORKSPACE", "DIRECTION", "AGE", "TEXT"))


def format_questions(rows: Sequence[QuestionRow]) -> str:
    """Print each question in full, because the user decides from it."""
    sections = []
    for row in rows:
        short_id = format_short_id(row["task_id"])
        heading = f"{short_id} in {row['to_ws']} asked {_format_age(row['asked_at'])} ago:"
        lines = [*_list_question_lines(row), f"Answer with `onlyne-swarm answer {short_id} TEXT`."]
        sections.append(_format_section(heading, lines))
    return "\n\n".join(sections) or "No questions."


def _list_question_lines(row: QuestionRow) -> list[str]:
    lines = row["text"].strip().splitlines()
    lines += (f"Option: {format_single_line(option, _MAX_LINE_CHARS)}" for option in row["options"])
    if row["answer"] is not None:
        lines.append(f"Answer: {format_single_line(row['answer'], _MAX_LINE_CHARS)}")
    return lines


def format_graph(graph: Graph) -> str:
    counts_by_workspace: dict[str, dict[str, int]] = {}
    for entry in graph["by_ws"]:
        counts_by_workspace.setdefault(entry["ws"], {})[entry["state"]] = entry["n"]
    if not counts_by_workspace:
        return "No tasks."
    cells = ((path, format_state_counts(counts)) for path, counts in counts_by_workspace.items())
    tables = [format_table(cells, ("WORKSPACE", "TASKS"))]
    if edges := [(edge["from"], edge["to"], f"{edge['n']:,}") for edge in graph["edges"]]:
        tables.append(format_table(edges, ("FROM", "TO", "TASKS")))
    return "\n\n".join(tables)


def _format_outcome_table(rows: Sequence[OutcomeRow]) -> str:
    cells = (
        (
            format_short_id(row["task_id"]),
            row["to_ws"],
            row["state"],
            row["reason"] or row["out_head"],
        )
        for row in rows
    )
    return format_table(cells, ("LAST ENDED", "TO", "STATE", "SUMMARY"))


def _format_spend_table(status: Status) -> str:
    spend_by_label = dict(status["spend_by_workspace"])
    for family, spend in list(status["spend_by_family"].items())[:_MAX_SPEND_FAMILIES]:
        spend_by_label[f"family {format_short_id(family)}"] = spend
    cells = [
        (label, f"{spend['tokens']:,}", Spend(**spend).cost_text)
        for label, spend in spend_by_label.items()
        if spend["tokens"]
    ]
    return format_table(cells[-_MAX_SPEND_ROWS:], ("SPENT BY", "TOKENS", "COST"))


# `status` and `show`


def format_status(status: Status) -> str:
    header_lines = [
        f"Swarm      {status['root']} ({format_count(status['workspaces'], 'workspace')})",
        f"Scheduler  {_format_scheduler_state(status['scheduler'])}",
        f"Tasks      {format_state_counts(status['tasks_by_state'])}",
    ]
    sections = []
    if spend_text := Spend(**status["spend"]).text:
        header_lines.append(f"Spend      {spend_text}")
        sections.append(_format_spend_table(status))
    if isolation_text := _format_isolation(status["isolation"]):
        header_lines.append(f"Isolation  {isolation_text}")
    if questions := status["questions"][:_MAX_STATUS_LINES]:
        sections.append(_format_section("Questions", map(describe_question, questions)))
    if messages := status["messages"][:_MAX_STATUS_LINES]:
        lines = (
            f"{format_short_id(row['by'])}: {format_single_line(row['text'])}" for row in messages
        )
        sections.append(_format_section("Unread messages (see `onlyne-swarm inbox`)", lines))
    if blockers := list_blockers(status)[:_MAX_STATUS_LINES]:
        sections.append(_format_section("Blocked", blockers))
    if alerts := status["alerts"][-_MAX_STATUS_LINES:]:
        sections.append(_format_section("Alerts", map(format_alert, alerts)))
    if open_rows := status["running"] + status["pending"]:
        sections.append(format_task_table(open_rows))
    if outcome_rows := status["ledger_tail"][:_MAX_OUTCOME_ROWS]:
        sections.append(_format_outcome_table(outcome_rows))
    return "\n\n".join(["\n".join(header_lines), *sections])


def format_task_detail(task: TaskDetail) -> str:
    field_lines = [
        f"{label:11} {format_single_line(value, _MAX_LINE_CHARS)}"
        for label, value in _format_task_fields(task).items()
        if value
    ]
    sections = ["\n".join(field_lines)]
    if "payload" in task:
        heading = f"Payload ({format_count(task['payload_bytes'], 'byte')})"
        sections.append(_format_section(heading, _list_quoted_lines(task["payload"])))
    if task["result"]:
        result_lines = _list_quoted_lines(task["result"])
        if task["result_file"]:
            result_lines.append(f"[the full result is in {task['result_file']}]")
        sections.append(_format_section("Result", result_lines))
    sections += (
        _format_section("Question", _list_question_lines(row)) for row in task["questions"]
    )
    for note in task["notes"]:
        delivery = "delivered" if note["delivered"] else "not delivered"
        heading = f"Note from {format_short_id(note['sender'])} ({delivery})"
        sections.append(_format_section(heading, _list_quoted_lines(note["text"])))
    if task["sent"]:
        sections.append(f"Sent\n{format_task_table(task['sent'])}")
    return "\n\n".join(sections)


def _format_isolation(summary: IsolationSummary) -> str:
    isolated_count = len(summary["isolated"])
    if not summary["not_isolated"]:
        return f"{format_count(isolated_count, 'recent hop')} isolated" if isolated_count else ""
    short_ids = ", ".join(map(format_short_id, summary["not_isolated"][:_MAX_OUTCOME_ROWS]))
    return (
        f"{format_count(len(summary['not_isolated']), 'recent hop')} not isolated ({short_ids}), "
        f"{isolated_count} isolated; see `onlyne-swarm doctor`"
    )


def _format_scheduler_state(scheduler: SchedulerInfo) -> str:
    if scheduler["state"] == "stopped":
        return "stopped; `onlyne-swarm run` starts it"
    uptime = _format_age(scheduler["started_at"])
    return f"{scheduler['state']}, as process {scheduler['pid']}, up {uptime}"


def _format_task_fields(task: TaskDetail) -> dict[str, str | None]:
    """Return the text of each field by its label. A field that does not apply is empty or None."""
    state = get_display_state(task)
    if task["attempt"] > 1:
        state += f" (attempt {task['attempt']})"
    sandbox = attempts_left = None
    if task["sandbox"]:
        sandbox = f"{task['sandbox']} (PORT {task['port']}, TEST_PORT {task['test_port']})"
        attempts_left = f"{task['tries_left']} left at the gate" if task["tries_left"] else None
    verification = task["verification"]
    review = task["review"]
    spend = Spend(task["tokens"] or 0, task["cost_usd"], task["unpriced"], task["cost_estimated"])
    return {
        "Task": task["task_id"],
        "Route": f"{task['from_ws']} -> {task['to_ws']}",
        "State": state,
        "Waits for": task.get("waiting_for"),
        "Reason": task["reason"],
        "Parent": task["transfer_send_to"],
        "Family": task["family"],
        "Retry of": task["retry_of"],
        "Retried as": task["retried_as"],
        "Queued": time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(task["queued_at"])),
        "Run time": format_run_time(task),
        "After": ", ".join(map(format_short_id, task["after"])),
        "Spend": "unknown" if task["usage_unknown"] else spend.text,
        "Total spend": Spend(**task["family_spend"]).text,
        "Sandbox": sandbox,
        "Isolated": {True: "yes", False: "no", None: None}[task["isolated"]],
        "Work": task["work"],
        "Verified": f"{verification['status']}: {verification['reason']}" if verification else None,
        "Flaky": ", ".join(verification["flaky_tests"]) if verification else None,
        "Baseline": task["baseline_failure"],
        "Review": f"{review['status']}: {review['text']}".removesuffix(": ") if review else None,
        "Attempts": attempts_left,
        "Lease left": format_duration(task["lease_left_s"]) if task["lease_left_s"] else None,
        "Denied": "; ".join(task["denied"]),
        "Agent": task["agent"],
        "Terminal": task["terminal"],
        "Directory": task["hop_dir"],
    }


def _format_section(heading: str, lines: Iterable[str]) -> str:
    return f"{heading}\n" + "\n".join(f"  {line}" for line in lines)


def _list_quoted_lines(text: str) -> list[str]:
    """Return the first lines of `text`, truncated, and a count of the omitted lines."""
    lines = text.strip("\ufeff\n").splitlines()
    quoted_lines = [line[:_MAX_LINE_CHARS] for line in lines[:_MAX_QUOTED_LINES]]
    if len(lines) > _MAX_QUOTED_LINES:
        quoted_lines.append(
            f"[{len(lines) - _MAX_QUOTED_LINES} more lines; use --json to see them]"
        )
    return quoted_lines


# Commands that other interfaces also run


def format_merge_result(result: MergeResult) -> str:
    branch = result["branch"] or "HEAD"
    verification = result["verification"]
    if verification is None:
        return f"All of that work was merged into {branch} already."
    lines = [f"Merged {format_count(result['commits'], 'commit')} into {branch}.", result["stat"]]
    if verification["status"] == VerificationStatus.PASSED:
        when = "now" if result["verified_again"] else "in the gate"
        lines.append(f"This tree was tested {when}: {verification['reason']}.")
    else:
        lines.append(f"Its status is {verification['status']}: {verification['reason']}.")
    if verification["flaky_tests"]:
        lines.append(f"Flaky tests: {format_names(verification['flaky_tests'])}.")
    if result["needs_install"]:
        lines.append("It needs dependencies that your checkout lacks; install them.")
    return "\n".join(lines)


def run_json_command(root: Root, argv: Sequence[str], *, umask: int = -1) -> Any:
    """Run the command `argv` in a child process, and return its data or raise its error.

    This is for commands that run git or tests, which must not share a process with a server. By
    default the child inherits `umask`.
    """
    entry_point = f"{CODE_DIRECTORY}/onlyne_swarm.py"
    result = subprocess.run(
        [sys.executable, entry_point, argv[0], "--json", "--root", root.path, *argv[1:]],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        check=False,
        umask=umask,
    )
    try:
        return unwrap_response(json.loads(result.stdout))
    except ValueError:
        cause = format_single_line(result.stderr.decode(errors="replace")[-_MAX_CELL_CHARS:])
        raise SwarmError(f"{argv[0]} exited with status {result.returncode}: {cause}") from None


# `wait`


class WaitProgress:
    """Prints a line on stderr for each outcome in `family` (None for all), above a status line.

    At most `_MAX_DRAWS_PER_SECOND` updates are drawn in each second; the rest are only counted.
    """

    def __init__(self, family: str | None) -> None:
        self._family = family
        self._started_at = time.monotonic()
        self._running_workspaces: dict[str, str] = {}  # by task id
        self._ended_count = 0
        self._current_second = 0
        self._draw_count = 0  # in `_current_second`

    def set_running_tasks(self, rows: Iterable[TaskRow]) -> None:
        self._running_workspaces = {row["task_id"]: row["to_ws"] for row in rows}
        self.draw()

    def handle_event(self, event: Mapping[str, Any]) -> None:
        event_type = event["type"]
        data = event["data"]
        if event_type == "holds_changed" and data["holds"]:
            self.draw(describe_hold(data["holds"][-1]))
        if self._family not in (None, data.get("family")) or "task_id" not in data:
            return
        if event_type == "task_running":
            self._running_workspaces[data["task_id"]] = data["to"]
            self.draw()
        elif event_type == "task_done":
            self._draw_outcome(DONE, data)
        elif event_type == "task_failed":
            self._draw_outcome(FAILED, data)
        elif event_type == "task_closed" and data.get("reason") == CANCELLED:
            self._draw_outcome(CANCELLED, data)

    def draw(self, message: str | None = None) -> None:
        """Redraw the status line, first printing `message` on a line of its own."""
        elapsed_s = time.monotonic() - self._started_at
        if int(elapsed_s) != self._current_second:
            self._current_second = int(elapsed_s)
            self._draw_count = 0
        self._draw_count += 1
        if self._draw_count > _MAX_DRAWS_PER_SECOND:
            return
        status_line = (
            f"{format_duration(elapsed_s)}: {self._ended_count} ended, "
            f"{len(self._running_workspaces)} running"
        )
        if paths := sorted(set(self._running_workspaces.values())):
            status_line += f" ({format_single_line(', '.join(paths), 36)})"
        self._replace_line(f"{message}\n{status_line}" if message else status_line)

    def clear(self) -> None:
        self._replace_line("")

    def _draw_outcome(self, outcome: str, data: Mapping[str, Any]) -> None:
        self._running_workspaces.pop(data["task_id"], None)
        self._ended_count += 1
        summary = format_single_line(data.get("out_head") or data.get("reason", ""), 90)
        self.draw(f"{format_short_id(data['task_id'])}  {data['to']:10} {outcome:6}  {summary}")

    def _replace_line(self, text: str) -> None:
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)


def wait_for_verdict(
    root: Root, task_id: str, *, progress: bool, deadline: float = math.inf
) -> Verdict:
    """Wait until the task and its descendants have ended or need a person, or until `deadline`.

    `deadline` is a `time.monotonic` value. With `progress`, show progress if stderr is a terminal.
    Raise NotRunningError if no scheduler is running, or if one exits and none starts within
    `_RESTART_GRACE_PERIOD_S`.
    """
    reconnect_deadline = 0.0
    while True:
        try:
            with Client(root) as client:
                reconnect_deadline = math.inf
                if progress and sys.stderr.isatty():
                    return _wait_with_progress(client, task_id, deadline)
                return _poll_verdict(client, task_id, deadline, _WAIT_TIMEOUT_S, lambda: None)
        except NotRunningError:
            reconnect_deadline = min(reconnect_deadline, time.monotonic() + _RESTART_GRACE_PERIOD_S)
        verdict: Verdict = query_ledger(root, "verdict", task_id=task_id)
        if is_final(verdict):
            return verdict
        if time.monotonic() > min(reconnect_deadline, deadline):
            raise NotRunningError(
                f"{format_short_id(verdict['task_id'])} has not ended, and no "
                "scheduler is running; `onlyne-swarm run` resumes it"
            )
        time.sleep(_RECONNECT_INTERVAL_S)


def _poll_verdict(
    client: Client,
    task_id: str,
    deadline: float,
    interval_s: float,
    on_interval: Callable[[], None],
) -> Verdict:
    """Return the final verdict, or the current one at `deadline`."""
    while True:
        timeout_s = max(min(interval_s, deadline - time.monotonic()), 0)
        verdict: Verdict = client.call("wait", task_id=task_id, timeout_s=timeout_s)
        if is_final(verdict) or time.monotonic() >= deadline:
            return verdict
        on_interval()


def _wait_with_progress(client: Client, task_id: str, deadline: float) -> Verdict:
    verdict: Verdict = client.call("verdict", task_id=task_id)
    if verdict["ended"]:
        return verdict
    family = None if _is_backlog_verdict(verdict) else verdict["family"]  # a backlog has many
    progress = WaitProgress(family)
    client.subscribe(progress.handle_event)
    progress.set_running_tasks(
        client.call("list_tasks", state=RUNNING, family=family, limit=_MAX_RUNNING_TASKS)
    )
    try:
        return _poll_verdict(client, task_id, deadline, _PROGRESS_INTERVAL_S, progress.draw)
    finally:
        progress.clear()


def _is_backlog_verdict(verdict: Verdict) -> TypeIs[BacklogVerdict]:
    return "items" in verdict


def format_verdict(verdict: Verdict) -> str:
    """Return the text that `wait` prints for `verdict`."""
    if not _is_backlog_verdict(verdict):
        return _format_task_verdict(verdict)
    items = verdict["items"]
    counts = _format_outcome_counts(Counter(item["state"] for item in items))
    state = "has ended" if verdict["ended"] else "has not ended"
    cells = (
        (
            format_short_id(item["family"] or "-"),
            item["state"],
            ": ".join(filter(None, (item["title"], item["reason"]))),
        )
        for item in items
    )
    return f"{format_short_id(verdict['task_id'])} {state}: {counts}.\n{format_table(cells)}"


def _format_task_verdict(verdict: TaskVerdict) -> str:
    short_id = format_short_id(verdict["task_id"])
    if verdict["ended"] is False:
        tasks = format_count(verdict["open"], "task")
        if not verdict["needs_person"]:
            return f"{short_id} has not ended, with {tasks} open."
        state = "is paused" if verdict["paused"] else "needs you"
        return f"{short_id} {state}, with {tasks} pending."
    lines = [f"{short_id} has ended: {_format_outcome_counts(verdict['outcomes'])}."]
    for row in verdict["not_done"]:
        reason = format_single_line(row["reason"])
        lines.append(
            f"  {format_short_id(row['task_id'])}  {row['to_ws']}  {row['state']}: {reason}"
        )
    if review := verdict["review"]:
        lines.append(f"Review: {review['status']}. {format_single_line(review['text'])}".rstrip())
    last = verdict["last"]
    if last and last["result"] and last["result"].strip():
        lines += ["", f"The last result, from {last['to_ws']}:", last["result"].rstrip()]
        if last["result_file"]:
            lines.append(f"[the full result is in {last['result_file']}]")
    return "\n".join(lines)


def build_verdict_error(verdict: Verdict) -> SwarmError | None:
    """Return the error that `wait` exits with, or None if all is done and approved."""
    short_id = format_short_id(verdict["task_id"])
    if _is_backlog_verdict(verdict):
        if not verdict["ended"]:
            return _build_unended_error(short_id, verdict["needs_person"])
        error = SwarmError(f"not all items are done; see `onlyne-swarm report {short_id}`")
        return None if verdict["all_done"] else error
    if verdict["ended"] is False:
        return _build_unended_error(short_id, verdict["needs_person"])
    if verdict["all_done"]:
        review = verdict["review"]
        if review is None or review["status"] == ReviewStatus.APPROVED:
            return None
        return SwarmError(
            f"the work of {short_id} is {review['status']}; see `onlyne-swarm report {short_id}`"
        )
    if not verdict["not_done"]:  # a withdrawn send is not counted among the outcomes
        return SwarmError(f"the gate cancelled {short_id}; see `onlyne-swarm show {short_id}`")
    counts = _format_outcome_counts(verdict["outcomes"])
    first_id = format_short_id(verdict["not_done"][0]["task_id"])
    return SwarmError(f"not all tasks are done ({counts}); see `onlyne-swarm show {first_id}`")


def _build_unended_error(short_id: str, required_actions: list[str]) -> SwarmError:
    timeout_message = f"{short_id} has not ended within --timeout; see `onlyne-swarm status`"
    return SwarmError("\n  ".join(required_actions) or timeout_message)


def _format_outcome_counts(counts_by_outcome: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {outcome}" for outcome, count in counts_by_outcome.items())
