"""TUI rendering: from a `Snapshot` of the swarm to the bytes written to the terminal.

The `render_*` functions turn data into styled lines. `View` holds the focus, the cursors and the
scroll offset, and arranges those lines in a frame. `Screen` writes frames and reads keys; nothing
else in this module does I/O.
"""

import os
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from functools import lru_cache
from itertools import islice
from typing import NamedTuple, Protocol

from gevent import select
from wcwidth import iter_graphemes, wcswidth
lazy from blessed import Terminal
lazy from blessed.keyboard import Keystroke

from swarm_format import LONG_IDLE_S, format_alert, get_display_state
from swarm_paths import ROOT_WORKSPACE
from swarm_queries import OutcomeRow, QuestionRow, Status, TaskDetail, WorkspaceRow, list_blockers
from swarm_task import CANCELLED, CLOSED, DONE, FAILED, PENDING, RUNNING, AlertKind, Spend, Task
from swarm_terminal import describe_remote_job
from swarm_text import (
    format_duration,
    format_short_id,
    format_single_line,
    strip_control_characters,
)

# The TUI depends on no terminal query, so it need not wait for a terminal that never responds.
# blessed reads the variable when it is imported, so its imports above are lazy.
os.environ.setdefault("BLESSED_QUERY_TIMEOUT_SECONDS", "0.05")

TASK_PAGE_SIZE = 200


# Input data


class DataQuery(NamedTuple):
    """Selects the data that a `Snapshot` contains."""

    search_text: str = ""  # a state's name, other text, or both
    family: str = ""
    # If not empty, exactly these tasks are listed, so that rows do not move under the cursor.
    pinned_task_ids: tuple[str, ...] = ()
    limit: int = TASK_PAGE_SIZE
    detail_task_id: str = ""
    includes_board: bool = False


@dataclass(frozen=True)
class Snapshot:
    """The data that the TUI displays."""

    status: Status | None = None  # None until the first successful read
    workspaces: Sequence[WorkspaceRow] = ()
    tasks: Sequence[Task] = ()  # the result of the query
    running_tasks: Sequence[Task] = ()  # oldest first, regardless of the query
    titles: Mapping[str, str] = field(default_factory=dict)  # by task id
    detail: TaskDetail | None = None
    detail_output: str = ""
    board_text: str = ""
    hops_per_second: float = 0.0
    read_error: str | None = None

    def find_question(self, task_id: str) -> QuestionRow | None:
        """Return the unanswered question of the task `task_id`, if it has one."""
        questions = self.status["questions"] if self.status else []
        return next((row for row in questions if row["task_id"] == task_id), None)

    @property
    def is_scheduler_running(self) -> bool:
        return self.status is not None and self.status["scheduler"]["state"] != "stopped"


class DataSource(Protocol):
    """What a `View` reads."""

    query: DataQuery
    snapshot: Snapshot

    def get_activity_time(self, task: Task) -> float | None:
        """Return when `task` last produced output or ended, or None if it has not started."""


# Styled text


class Span(NamedTuple):
    text: str
    style: str = ""  # space-separated keys of `_ATTRIBUTE_CODES` and `_COLOR_CODES`


type Line = list[Span]


class Segment(NamedTuple):
    """The part of a screen row that belongs to one pane. `line` is cut or padded to `width`."""

    column: int
    width: int
    line: Line


type Row = list[Segment]

_MAX_WRAPPED_ROWS_PER_LINE = 20


def measure_width(text: str) -> int:
    """Return the number of terminal cells that `text` occupies."""
    return len(text) if text.isascii() else max(wcswidth(text), 0)


def clip_text(text: str, width: int) -> str:
    """Return the longest prefix of `text` that fits in `width` cells."""
    if text.isascii():
        return text[: max(width, 0)]
    # `wcwidth.clip` is several times slower, and this runs for every span that is painted.
    prefix = ""
    available_width = width
    for grapheme in iter_graphemes(text):
        available_width -= measure_width(grapheme)
        if available_width < 0:
            break
        prefix += grapheme
    return prefix


def fit_text(text: str, width: int) -> str:
    """Pad `text` with spaces, or truncate it with an ellipsis, to exactly `width` cells."""
    if width <= 0:
        return ""
    if measure_width(text) > width:
        text = clip_text(text, width - 1) + "…"
    return text + " " * (width - measure_width(text))


def wrap_text(text: str, width: int) -> Iterator[str]:
    """Yield the printable part of `text` in lines of at most `width` cells.

    A line breaks after a space in its second half if there is one. A very long line is truncated.
    A `width` below 1 is treated as 1.
    """
    width = max(width, 1)
    for line in strip_control_characters(text).expandtabs(4).splitlines():
        remainder = line[: width * _MAX_WRAPPED_ROWS_PER_LINE]
        while True:
            prefix = clip_text(remainder, width) or remainder[:1]
            if prefix == remainder:
                break
            break_index = prefix.rfind(" ") + 1
            if break_index > width // 2:
                prefix = prefix[:break_index]
            yield prefix
            remainder = remainder.removeprefix(prefix)
        yield remainder


# Terminal I/O

_ATTRIBUTE_CODES = {"bold": 1, "dim": 2, "reverse": 7}
_COLOR_CODES = {"red": 31, "green": 32, "yellow": 33, "magenta": 35, "cyan": 36}
_RESET_STYLE = "\x1b[m"
_CLEAR_SCREEN = "\x1b[2J"
# Alternate screen, hidden cursor, no automatic wrap, bracketed paste; and the reverse.
_ENABLE_MODES = "\x1b[?1049h\x1b[?25l\x1b[?7l\x1b[?2004h"
_RESTORE_MODES = "\x1b[?2004l\x1b[?7h\x1b[?25h\x1b[?1049l"
_PASTE_START = "\x1b[200~"
_PASTE_END = "\x1b[201~"
_ESCAPE_DELAY_S = 0.03
_PASTE_TIMEOUT_S = 2
_WRITE_CHUNK_BYTES = 256


class Paste(NamedTuple):
    text: str


# A string is a printable character, or a key name of blessed such as "KEY_UP".
type InputEvent = str | Paste


class Screen:
    """The terminal on stdin and stdout."""

    def __init__(self) -> None:
        # Without `force_styling`, NO_COLOR would also disable cursor movement.
        self._terminal = Terminal(force_styling=True)
        # blessed has no option for this. Its strict decoder fails on every key after a bad byte.
        if decoder := getattr(self._terminal, "_keyboard_decoder", None):
            decoder.errors = "ignore"
        self._style_codes = dict(_ATTRIBUTE_CODES)
        if not os.environ.get("NO_COLOR"):
            self._style_codes |= _COLOR_CODES
        self._paste_buffer = ""
        self._last_key_at = 0.0
        self._painted_rows: list[Row] = []
        self._painted_size: tuple[int, int] | None = None

    @property
    def width(self) -> int:
        return self._terminal.width

    @property
    def height(self) -> int:
        return self._terminal.height

    @contextmanager
    def enter_fullscreen(self) -> Iterator[None]:
        """Switch to the alternate screen in cbreak mode, and restore the terminal on exit."""
        with self._terminal.cbreak():
            self._write_text(_ENABLE_MODES)
            self.invalidate_frame()
            try:
                yield
            finally:
                self._write_text(_RESET_STYLE + _RESTORE_MODES)

    def invalidate_frame(self) -> None:
        """Make the next `paint_frame` clear the screen and write every row."""
        self._painted_size = None

    def paint_frame(self, rows: list[Row]) -> None:
        """Write the `rows` that differ from those of the previous frame."""
        output = ""
        size = (self.width, self.height)
        if size != self._painted_size:
            self._painted_size = size
            self._painted_rows = []
            output = _RESET_STYLE + _CLEAR_SCREEN
        for index, row in enumerate(rows):
            if index < len(self._painted_rows) and self._painted_rows[index] == row:
                continue
            # Each segment is positioned absolutely, so a terminal that disagrees about the width
            # of an emoji misaligns only that segment.
            for segment in row:
                output += f"\x1b[{index + 1};{segment.column + 1}H{self._encode_segment(segment)}"
        self._painted_rows = rows
        self._write_text(output)

    def read_events(self) -> list[InputEvent]:
        """Return all pending input, without blocking."""
        events: list[InputEvent] = []
        if time.monotonic() - self._last_key_at > _PASTE_TIMEOUT_S:
            self._paste_buffer = ""  # a paste that never ends would swallow every later key
        for key, key_name in self._iterate_keys():
            self._last_key_at = time.monotonic()
            # blessed detects a paste only if the terminal reports that mode, and many do not.
            buffer = self._paste_buffer + key
            self._paste_buffer = ""
            if buffer.startswith(_PASTE_START) and buffer.endswith(_PASTE_END):
                text = buffer.removeprefix(_PASTE_START).removesuffix(_PASTE_END)
                events.append(Paste(text.replace("\r\n", "\n").replace("\r", "\n")))
            elif len(buffer) > 1 and _PASTE_START.startswith(buffer[: len(_PASTE_START)]):
                self._paste_buffer = buffer
            elif key.is_sequence or not key.isprintable():
                events.append(key_name)
            else:
                events.append(str(key))
        return events

    def _iterate_keys(self) -> Iterator[tuple[Keystroke, str]]:
        """Yield each pending key with its name."""
        while True:
            # blessed converts the numbers in an escape sequence without checking their range.
            with suppress(ValueError, OverflowError, LookupError):
                key = self._terminal.inkey(0, esc_delay=_ESCAPE_DELAY_S)
                if not key:
                    return
                yield key, key.name or ""

    def _encode_segment(self, segment: Segment) -> str:
        output = ""
        available_width = segment.width
        for span in segment.line:
            text = strip_control_characters(span.text).replace("\n", " ").replace("\t", " ")
            text = clip_text(text, available_width)
            available_width -= measure_width(text)
            codes = ";".join(
                str(self._style_codes[name])
                for name in span.style.split()
                if name in self._style_codes
            )
            output += f"\x1b[{codes}m{text}{_RESET_STYLE}" if codes else text
        return output + " " * available_width

    def _write_text(self, text: str) -> None:
        # Wait cooperatively and write small chunks: a terminal that is stopped by flow control
        # must not block a scheduler in this process.
        data = text.encode(sys.stdout.encoding, errors="replace")
        with suppress(OSError):  # the terminal hung up
            while data:
                select.select([], [sys.stdout], [])
                written_bytes = os.write(sys.stdout.fileno(), data[:_WRITE_CHUNK_BYTES])
                data = data[written_bytes:]


# Header, alerts and footer

_STATE_COLORS = {
    RUNNING: "cyan",
    PENDING: "yellow",
    DONE: "green",
    FAILED: "red",
    CANCELLED: "magenta",
}
_STATE_ABBREVIATIONS = {
    RUNNING: "run",
    PENDING: "pen",
    DONE: "done",
    FAILED: "fail",
    CANCELLED: "can",
}
_AGE_UNITS = (("d", 86400), ("h", 3600), ("m", 60))
_KEY_HINTS = {
    "?": "help",
    "q": "quit",
    "Enter": "open",
    "/": "filter",
    "v": "family",
    "s": "submit",
    "R": "report",
    "d": "diff",
    "m": "merge",
    "n": "note",
    "c": "cancel",
    "r": "retry",
    "p": "pause",
    "t": "toggle",
    "f": "focus",
}


def _get_state_color(state: str) -> str:
    return _STATE_COLORS.get(state, _STATE_COLORS[PENDING])


def format_age(timestamp: float | None) -> str:
    """Format the time since `timestamp` in one whole unit, so that an idle screen rarely changes."""
    if timestamp is None:
        return ""
    age_s = max(time.time() - timestamp, 0)
    for unit, unit_s in _AGE_UNITS:
        if age_s >= unit_s:
            return f"{int(age_s // unit_s)}{unit}"
    return f"{int(age_s)}s"


def _render_title(title: str, width: int, *, is_focused: bool = False) -> Line:
    return [
        Span("━ " if is_focused else "─ ", "dim"),
        Span(title, "bold cyan" if is_focused else "bold"),
        Span(" " + "─" * width, "dim"),
    ]


def render_header(status: Status, hops_per_second: float, width: int) -> Line:
    """Render the scheduler's state, the task counts, the hop rate and the spend."""
    scheduler_state = status["scheduler"]["state"]
    is_paused = status["paused"] and scheduler_state != "stopped"
    label = "paused" if is_paused else scheduler_state
    line = []
    if width >= 100:
        line.append(Span(" onlyne-swarm ", "reverse bold"))
    line.append(Span(f" ● {label} ", "green bold" if label == "running" else "yellow bold"))

    for state, color in _STATE_COLORS.items():
        task_count = status["tasks_by_state"].get(state, 0)
        if state == DONE:
            task_count += status["tasks_by_state"].get(CLOSED, 0)
        if task_count or (state == RUNNING and width >= 60):
            name = f"{state} " if width >= 70 else _STATE_ABBREVIATIONS[state]
            line.append(Span(f" {task_count:,} {name}", color))

    if hops_per_second >= 2:
        line.append(Span(f" {hops_per_second:.0f} hops/s "))
    else:
        line.append(Span(f" {hops_per_second * 60:.0f} hops/min "))
    if spend_text := Spend(**status["spend"]).text:
        line.append(Span(f" {spend_text}"))
    return line


def list_alert_messages(snapshot: Snapshot) -> list[str]:
    """Return the read error, questions, messages, blockers and the alerts, in order of urgency."""
    messages = []
    if snapshot.read_error:
        messages.append(snapshot.read_error)
    if not snapshot.is_scheduler_running:
        messages.append(
            "no scheduler is running; this view reconnects when `onlyne-swarm run` starts one"
        )
    if snapshot.status:
        messages += (
            f"{format_short_id(row['task_id'])} asks (A answers): {format_single_line(row['text'])}"
            for row in snapshot.status["questions"]
        )
        messages += (
            f"{format_short_id(row['by'])} wrote to you: {format_single_line(row['text'])}"
            for row in snapshot.status["messages"]
        )
        messages += list_blockers(snapshot.status)
        messages += map(format_alert, reversed(snapshot.status["alerts"]))
    return messages


def _render_alerts(messages: list[str], width: int, max_lines: int) -> list[Line]:
    lines = []
    for line_number, message in enumerate(messages[:max_lines], 1):
        suffix = ""
        if line_number == max_lines and len(messages) > max_lines:
            suffix = f" (+{len(messages) - max_lines}: a)"
        lines.append([Span(fit_text(f" ! {message}", width - len(suffix)) + suffix, "yellow")])
    return lines


def render_prompt(label: str, input_text: str, width: int) -> Line:
    """Render `label`, as much of the end of `input_text` as fits, and a cursor."""
    visible_text = input_text.replace("\n", "↵")[-width:]
    while visible_text and measure_width(label + visible_text) > width - 2:
        visible_text = visible_text[1:]
    return [Span(f" {label}", "bold yellow"), Span(visible_text), Span(" ", "reverse")]


def render_message(message: str) -> Line:
    return [Span(f" {message}", "bold")]


def render_key_hints(width: int) -> Line:
    """Render as many key hints as fit in `width` cells."""
    line = []
    available_width = width
    for key, action in _KEY_HINTS.items():
        spans = [Span(f" {key}", "bold"), Span(f" {action} ", "dim")]
        available_width -= sum(len(span.text) for span in spans)
        if available_width < 0:
            break
        line += spans
    return line


# Workspace pane

_MAX_HOPS_PER_WORKSPACE = 5


class WorkspacePaneRow(NamedTuple):
    """A row for `workspace` itself, or, if one of the other fields is set, a row below it."""

    workspace: WorkspaceRow
    back_edges: Sequence[str] = ()
    running_task: Task | None = None
    omitted_hop_count: int = 0


def build_workspace_rows(snapshot: Snapshot) -> list[WorkspacePaneRow]:
    """Return the workspaces depth first, each followed by its back edges and running hops."""
    tasks_by_workspace = defaultdict(list)
    for task in snapshot.running_tasks:
        tasks_by_workspace[task.to_ws].append(task)
    workspaces = sorted(
        snapshot.workspaces,
        key=lambda workspace: (workspace["path"] != ROOT_WORKSPACE, workspace["path"].split("/")),
    )
    rows = []
    for workspace in workspaces:
        rows.append(WorkspacePaneRow(workspace))
        if workspace["back_edges"]:
            rows.append(WorkspacePaneRow(workspace, back_edges=workspace["back_edges"]))
        running_tasks = tasks_by_workspace.get(workspace["path"], [])
        for task in running_tasks[:_MAX_HOPS_PER_WORKSPACE]:
            rows.append(WorkspacePaneRow(workspace, running_task=task))
        omitted_count = len(running_tasks) - _MAX_HOPS_PER_WORKSPACE
        if omitted_count > 0:
            rows.append(WorkspacePaneRow(workspace, omitted_hop_count=omitted_count))
    return rows


def _render_workspace_row(row: WorkspacePaneRow, width: int) -> Line:
    path = row.workspace["path"]
    is_root = path == ROOT_WORKSPACE
    indent = "" if is_root else " " * (1 + 2 * path.count("/"))
    if row.back_edges:
        return [Span(f"{indent}  ╌╌▶ {', '.join(row.back_edges)}", "dim")]
    if task := row.running_task:
        short_id = format_short_id(task.task_id)
        return [Span(f"{indent}  ▸ {short_id} {format_age(task.started_at)}", "cyan")]
    if row.omitted_hop_count:
        return [Span(f"{indent}  ▸ {row.omitted_hop_count} more", "cyan")]

    is_online = row.workspace["daemon"] == "ready"
    toggle_state = row.workspace["swarm"]
    name = "(root)" if is_root else path.rpartition("/")[2]
    return [
        Span(f"{indent}● ", "green") if is_online else Span(f"{indent}○ ", "red"),
        Span(fit_text(name, width - len(indent) - len(toggle_state) - 4), "bold"),
        Span(f" {toggle_state} ", "dim" if toggle_state == "on" else "yellow bold"),
    ]


# Task pane

_MAX_INDENT_WIDTH = 16
_CHILD_INDENTS = {"├ ": "│ ", "└ ": "  "}  # by the parent's connector
_COLUMN_ORDER = ("ID", "FROM", "TO", "ATT", "STATE", "PARENT", "AGE", "LAST")


class TaskPaneRow(NamedTuple):
    task: Task
    tree_prefix: str = ""


def build_family_rows(tasks: Sequence[Task]) -> list[TaskPaneRow]:
    """Return `tasks` in depth-first order. An only child adds no indent, so a chain stays narrow."""
    task_ids = {task.task_id for task in tasks}
    top_level_tasks = []
    children_by_parent_id = defaultdict(list)
    for task in tasks:
        if task.transfer_send_to in task_ids:
            children_by_parent_id[task.transfer_send_to].append(task)
        else:
            top_level_tasks.append(task)

    rows = []
    stack = [(task, "", "") for task in reversed(top_level_tasks)]
    while stack:
        task, indent, connector = stack.pop()
        rows.append(TaskPaneRow(task, indent[-_MAX_INDENT_WIDTH:] + connector))
        child_indent = indent + _CHILD_INDENTS.get(connector, "")
        children = children_by_parent_id[task.task_id]
        for child in reversed(children):
            if len(children) == 1:
                child_connector = "↳ "
            elif child is children[-1]:
                child_connector = "└ "
            else:
                child_connector = "├ "
            stack.append((child, child_indent, child_connector))
    return rows


def _measure_name_width(tasks: Sequence[Task]) -> int:
    """Return the width of the widest workspace name in the first screenful of `tasks`."""
    names = (name for task in tasks[:60] for name in (task.to_ws, task.from_ws[:30]))
    return max(map(measure_width, names), default=0)


def compute_column_widths(width: int, name_width: int, *, is_family_tree: bool) -> dict[str, int]:
    """Return the width of each task column that fits in `width` cells, in display order."""
    name_width = min(max(name_width, 4), 24 if width > 110 else 10)
    widths_by_priority = {
        "ID": 8,
        "TO": name_width,
        "STATE": 9,
        "AGE": 3,
        "FROM": name_width,
        "ATT": 3,
        "LAST": 4,
        "PARENT": 8,
    }
    if is_family_tree:  # the tree prefix in TO shows the sender
        widths_by_priority["TO"] += 8
        del widths_by_priority["FROM"], widths_by_priority["PARENT"]

    selected_widths = {}
    available_width = width
    for name, column_width in widths_by_priority.items():
        if available_width > column_width:
            selected_widths[name] = column_width
            available_width -= column_width + 1
    widths = {name: selected_widths[name] for name in _COLUMN_ORDER if name in selected_widths}
    if available_width > 8:
        widths["SUMMARY"] = available_width - 1
    return widths


def _render_task_row(row: TaskPaneRow, source: DataSource, column_widths: dict[str, int]) -> Line:
    task = row.task
    if task.is_queued:
        state = "queued"
        activity_time = None
    else:
        state = task.ledger_state or task.state
        activity_time = source.get_activity_time(task)
    summary = _format_task_summary(task, source.snapshot.titles.get(task.task_id, ""))
    if question := source.snapshot.find_question(task.task_id):
        state = "question"
        summary = format_single_line(question["text"])
    is_idle = state == RUNNING and time.time() - (activity_time or 0) > LONG_IDLE_S
    cells = {
        "ID": Span(format_short_id(task.task_id)),
        "FROM": Span(format_single_line(task.from_ws)),
        "TO": Span(row.tree_prefix + task.to_ws, "bold"),
        "ATT": Span(str(task.attempt), "yellow" if task.attempt > 1 else "dim"),
        "STATE": Span(state, _get_state_color(state)),
        "PARENT": Span(format_short_id(task.transfer_send_to), "dim"),
        "AGE": Span(format_age(task.queued_at)),
        "LAST": Span(format_age(activity_time), "red bold" if is_idle else "dim"),
        "SUMMARY": Span(summary),
    }
    return [
        Span(" " + fit_text(cells[name].text, width), cells[name].style)
        for name, width in column_widths.items()
    ]


def _format_task_summary(task: Task, title: str) -> str:
    if outcome_text := format_single_line(task.reason or task.out_head):
        return outcome_text
    if task.state == RUNNING and describe_remote_job(task):
        return f"{task.terminal}: {title}"
    return title


# Ledger and detail panes

_MAX_SECTION_CHARS = 20_000
_MAX_OUTPUT_LINES = 500
_MAX_PAGE_CHARS = 300_000
_PATCH_STYLES = {"+": "green", "-": "red", "@": "cyan", "d": "bold"}  # by the first character


def _render_driver_status(snapshot: Snapshot, status: Status) -> Line:
    """Render the state of the channels and terminals, which is empty without a scheduler."""
    active_workspaces = [workspace for workspace in snapshot.workspaces if workspace["channel"]]
    if not active_workspaces:
        return []

    daemon_states = [row["daemon"] for row in active_workspaces if row["channel"] == "onlyne"]
    ready_count = daemon_states.count("ready")
    channel_text = " channel embedded"
    if daemon_states:
        channel_text = f" daemons {ready_count}/{len(daemon_states)} up"

    terminal_names = sorted({row["terminal"] for row in active_workspaces if row["terminal"]})
    terminal_text = f" · terminal {'/'.join(terminal_names)}: {len(snapshot.running_tasks)} running"
    is_deferred = any(alert["kind"] == AlertKind.POSTPONED for alert in status["alerts"])
    if is_deferred:
        terminal_text += ", launches deferred"
    return [
        Span(channel_text, "red" if ready_count < len(daemon_states) else "dim"),
        Span(terminal_text, "red" if is_deferred else "dim"),
    ]


def _render_outcome_row(row: OutcomeRow) -> Line:
    end_time = time.strftime("%H:%M:%S", time.localtime(row["ended_at"])) if row["ended_at"] else ""
    return [
        Span(f" {end_time:8} {format_short_id(row['task_id'])} ", "dim"),
        Span(f"{row['state']} ", _STATE_COLORS.get(row["state"], "")),
        Span(f"{row['to_ws']} ", "bold"),
        Span(format_single_line(row["reason"] or row["out_head"])),
    ]


def _iterate_ledger_lines(snapshot: Snapshot, width: int) -> Iterator[Line]:
    yield _render_title("Ledger", width)
    if status := snapshot.status:
        yield _render_driver_status(snapshot, status)
        yield from map(_render_outcome_row, status["ledger_tail"])


def _render_detail_status(detail: TaskDetail) -> Line:
    fields = []
    if started_at := detail["started_at"]:
        fields.append(format_duration((detail["ended_at"] or time.time()) - started_at))
    spend = Spend(
        detail["tokens"] or 0, detail["cost_usd"], detail["unpriced"], detail["cost_estimated"]
    )
    fields += [detail["terminal"], spend.text]
    if family_spend := Spend(**detail["family_spend"]).text:
        fields.append(f"family: {family_spend}")
    state = get_display_state(detail)
    return [
        Span(f" {state}", _get_state_color(state)),
        Span("".join(f" · {text}" for text in fields if text), "dim"),
    ]


def _render_detail_sections(detail: TaskDetail, output: str, width: int) -> list[Line]:
    result = detail["result"] or ""
    output_tail = "\n".join(output.splitlines()[-_MAX_OUTPUT_LINES:])
    if output_tail.strip() == result.strip():
        output_tail = ""
    notes = (
        f"{'delivered' if note['delivered'] else 'not delivered yet'}: {note['text']}"
        for note in detail["notes"]
    )
    return [
        *_render_section("Prompt", detail["payload"][:_MAX_SECTION_CHARS], width),
        *_render_section(
            "Questions", "\n\n".join(map(format_question, detail["questions"])), width
        ),
        *_render_section("Notes", "\n".join(notes), width),
        *_render_section("Waits for", detail.get("waiting_for", ""), width),
        *_render_section("Output", output_tail, width),
        *_render_section("Result", result[:_MAX_SECTION_CHARS], width),
        *_render_section("Reason", detail["reason"], width),
    ]


def format_question(question: QuestionRow) -> str:
    lines = [question["text"], *(f"- {option}" for option in question["options"])]
    if question["answer"] is not None:
        lines.append(f"Answer: {question['answer']}")
    return "\n".join(lines)


@lru_cache(maxsize=1)
def _render_page_text(text: str, width: int, *, is_patch: bool) -> list[Line]:
    lines: list[Line] = []
    for text_line in text[:_MAX_PAGE_CHARS].split("\n"):
        style = _PATCH_STYLES.get(text_line[:1], "") if is_patch else ""
        lines += ([Span(f" {line}", style)] for line in wrap_text(text_line or " ", width - 2))
    if len(text) > _MAX_PAGE_CHARS:
        lines.append([Span(" [truncated; the command line shows all of it]", "yellow")])
    return lines


@lru_cache(maxsize=16)
def _render_section(title: str, text: str, width: int) -> list[Line]:
    lines = [[Span(f"  {line}")] for line in wrap_text(text.strip("\ufeff\n"), width - 3)]
    return [[Span(f" {title}", "bold")], *lines] if lines else []


# Layout

_MIN_TWO_COLUMN_WIDTH = 76
_MIN_LOWER_PANE_BODY_HEIGHT = 12
_MIN_TWO_ALERT_HEIGHT = 24
_HELP_TEXT = """\
↑ ↓ j k  move; PgUp PgDn Home End
Tab ← →  tasks or workspaces
Enter    open a task, then maximize
Esc      close, or clear the filter
/        filter by text or state
v        show the task's family tree
f        attach to its terminal
c        cancel its family
r        retry it
A        answer its question
n        send it a note
R        show the report
d D      diff of its request, or task
m        merge its request
p        pause or resume its family
P        pause or resume the swarm
t        toggle the workspace
s        submit to the workspace
b        show the blackboard
a        show all alerts
?        show this help
q        quit

● channel up  ○ down  ╌╌▶ back edge
ATT: attempt number
LAST: time since the last output"""


class Pane(Enum):
    """A list that can have the keyboard focus."""

    TASKS = auto()
    WORKSPACES = auto()


class Page(StrEnum):
    """A scrollable text that replaces all panes. The value is its title."""

    DETAIL = "Task"
    HELP = "Keys"
    ALERTS = "Alerts"
    BOARD = "Blackboard"
    DOCUMENT = "Document"  # `View.document`, which has its own title


class Document(NamedTuple):
    """A report, a diff or a question. Keys on its page apply to `task`."""

    title: str
    text: str
    task: Task | None = None
    is_patch: bool = False


@dataclass
class Cursor:
    """The selected row of a list, and the list's scroll offset."""

    index: int = 0
    first_visible_index: int = 0

    def move_by(self, offset: int, row_count: int) -> None:
        """Add `offset` to the index, and clamp it to a list of `row_count` rows."""
        self.index = max(0, min(self.index + offset, row_count - 1))

    def scroll_into_view(self, row_count: int, height: int) -> range:
        """Scroll as little as is needed to show the selected row, and return the visible indices."""
        self.move_by(0, row_count)
        first_index = min(self.first_visible_index, self.index, row_count - height)
        self.first_visible_index = max(first_index, self.index - height + 1, 0)
        return range(self.first_visible_index, min(self.first_visible_index + height, row_count))


class View:
    """The navigation state of the TUI, and the layout of a frame."""

    def __init__(self, source: DataSource) -> None:
        self.focus: Pane | Page = Pane.TASKS
        self.task_cursor = Cursor()
        self.workspace_cursor = Cursor()
        self.viewport_height = 1  # of the page or detail pane in the last frame
        self.document = Document("", "")
        self._source = source
        self._scroll_offset: int | None = None  # None follows the end of the text
        self._max_scroll_offset = 0

    @property
    def has_open_page(self) -> bool:
        return isinstance(self.focus, Page)

    def focus_first_task(self) -> None:
        self.focus = Pane.TASKS
        self.task_cursor = Cursor()

    def switch_pane(self) -> None:
        self.focus = Pane.WORKSPACES if self.focus is Pane.TASKS else Pane.TASKS

    def toggle_page(self, page: Page) -> None:
        """Open `page`, or close it if it is open. A task's detail opens at its end."""
        if self.focus is page:
            self.close_page()
        else:
            self.focus = page
            self._scroll_offset = None if page is Page.DETAIL else 0

    def show_document(self, document: Document) -> None:
        self.document = document
        self.focus = Page.DOCUMENT
        self._scroll_offset = 0

    def close_page(self) -> None:
        self.focus = Pane.TASKS
        self.scroll_to_end()

    def scroll_to_end(self) -> None:
        self._scroll_offset = None

    def scroll_page(self, line_count: int) -> None:
        """Scroll down by `line_count` lines. At its end, a task's detail follows new output."""
        offset = self._max_scroll_offset if self._scroll_offset is None else self._scroll_offset
        self._scroll_offset = max(offset + line_count, 0)
        if self.focus is Page.DETAIL and self._scroll_offset >= self._max_scroll_offset:
            self.scroll_to_end()

    def get_selected_task(self) -> Task | None:
        """Return the task under the focused pane's cursor or, on a page, the opened task."""
        snapshot = self._source.snapshot
        if self.focus is Pane.WORKSPACES:
            row = self._get_selected_workspace_row()
            return row.running_task if row else None
        if self.focus is Pane.TASKS:
            rows = self._build_task_rows()
            index = self.task_cursor.index
            return rows[index].task if index < len(rows) else None
        if self.focus is Page.DOCUMENT:
            return self.document.task
        task_id = self._source.query.detail_task_id
        known_tasks = (*snapshot.tasks, *snapshot.running_tasks)
        return next((task for task in known_tasks if task.task_id == task_id), None)

    def get_selected_workspace(self) -> WorkspaceRow | None:
        """Return the selected task's workspace, or else the one under the workspace cursor."""
        task = None if self.focus is Pane.WORKSPACES else self.get_selected_task()
        if task:
            workspaces = self._source.snapshot.workspaces
            return next((row for row in workspaces if row["path"] == task.to_ws), None)
        row = self._get_selected_workspace_row()
        return row.workspace if row else None

    def render_frame(self, width: int, height: int, footer: Line) -> list[Row]:
        """Return at most `height` rows: the header, alerts, the panes or the page, and `footer`."""
        snapshot = self._source.snapshot
        if not snapshot.status:
            return _build_full_width_rows([[Span(snapshot.read_error or "")]], width)
        max_alert_lines = 2 if height >= _MIN_TWO_ALERT_HEIGHT else 1
        top_lines = [
            render_header(snapshot.status, snapshot.hops_per_second, width),
            *_render_alerts(list_alert_messages(snapshot), width, max_alert_lines),
        ]
        rows = _build_full_width_rows(top_lines, width)
        rows += self._render_body(width, max(height - len(top_lines) - 1, 1))
        rows += _build_full_width_rows([footer], width)
        return rows[:height]

    def _get_selected_workspace_row(self) -> WorkspacePaneRow | None:
        rows = build_workspace_rows(self._source.snapshot)
        index = self.workspace_cursor.index
        return rows[index] if index < len(rows) else None

    def _build_task_rows(self) -> list[TaskPaneRow]:
        tasks = self._source.snapshot.tasks
        if self._source.query.family:
            return build_family_rows(tasks)
        return [TaskPaneRow(task) for task in tasks]

    def _render_body(self, width: int, height: int) -> list[Row]:
        if isinstance(self.focus, Page):
            lines = self._render_page(self.focus, width, height)
        elif width >= _MIN_TWO_COLUMN_WIDTH:
            return self._render_two_columns(width, height)
        elif self.focus is Pane.WORKSPACES:
            lines = self._render_workspace_pane(width, height)
        else:
            lines = self._render_task_column(width, height)
        return _build_full_width_rows(_fit_height(lines, height), width)

    def _render_two_columns(self, width: int, height: int) -> list[Row]:
        left_width = min(max(width // 5, 22), 36)
        right_width = width - left_width - 1
        left_lines = _fit_height(self._render_workspace_pane(left_width, height), height)
        right_lines = _fit_height(self._render_task_column(right_width, height), height)
        separator = Segment(left_width, 1, [Span("│", "dim")])
        return [
            [Segment(0, left_width, left), separator, Segment(left_width + 1, right_width, right)]
            for left, right in zip(left_lines, right_lines, strict=True)
        ]

    def _render_workspace_pane(self, width: int, height: int) -> list[Line]:
        rows = build_workspace_rows(self._source.snapshot)
        is_focused = self.focus is Pane.WORKSPACES
        lines = [_render_title("Workspaces", width, is_focused=is_focused)]
        for index in self.workspace_cursor.scroll_into_view(len(rows), height - 1):
            line = _render_workspace_row(rows[index], width)
            if is_focused and index == self.workspace_cursor.index:
                line = _highlight_line(line, width)
            lines.append(line)
        return lines

    def _render_task_column(self, width: int, height: int) -> list[Line]:
        """Render the task pane and, if `height` allows, the detail or ledger pane below it."""
        if height < _MIN_LOWER_PANE_BODY_HEIGHT:
            return self._render_task_pane(width, height)
        if self._source.query.detail_task_id:
            lower_height = height * 3 // 5
            lower_lines = self._render_detail_pane(width, lower_height)
        else:
            lower_height = height * 2 // 5
            ledger_lines = _iterate_ledger_lines(self._source.snapshot, width)
            lower_lines = list(islice(ledger_lines, lower_height))
        upper_height = height - lower_height
        return _fit_height(self._render_task_pane(width, upper_height), upper_height) + lower_lines

    def _render_task_pane(self, width: int, height: int) -> list[Line]:
        query = self._source.query
        title = f"Family {format_short_id(query.family)}" if query.family else "Tasks"
        if query.search_text:
            title += f" /{query.search_text}"
        if query.pinned_task_ids:
            title += " (pinned: Home unpins)"
        name_width = _measure_name_width(self._source.snapshot.tasks)
        column_widths = compute_column_widths(width, name_width, is_family_tree=bool(query.family))
        is_focused = self.focus is Pane.TASKS
        lines = [
            _render_title(title, width, is_focused=is_focused),
            [Span(" " + fit_text(name, cells), "dim") for name, cells in column_widths.items()],
        ]

        rows = self._build_task_rows()
        for index in self.task_cursor.scroll_into_view(len(rows), height - 2):
            line = _render_task_row(rows[index], self._source, column_widths)
            if is_focused and index == self.task_cursor.index:
                line = _highlight_line(line, width)
            lines.append(line)
        if not rows:
            text = (
                " No task matches the filter."
                if query.search_text
                else " No tasks yet. Press s to submit one."
            )
            lines.append([Span(text, "dim")])
        return lines

    def _render_detail_pane(self, width: int, height: int) -> list[Line]:
        snapshot = self._source.snapshot
        detail = snapshot.detail
        if not detail:  # not loaded yet
            return [_render_title("", width)]
        title = f"{format_short_id(detail['task_id'])} {detail['from_ws']} → {detail['to_ws']}"
        sections = _render_detail_sections(detail, snapshot.detail_output, width)
        return [
            _render_title(title, width),
            _render_detail_status(detail),
            *self._apply_scroll_offset(sections, height - 2),
        ]

    def _render_page(self, page: Page, width: int, height: int) -> list[Line]:
        snapshot = self._source.snapshot
        match page:
            case Page.DETAIL:
                return self._render_detail_pane(width, height)
            case Page.HELP:
                document = Document(page.value, _HELP_TEXT)
            case Page.BOARD:
                document = Document(page.value, snapshot.board_text)
            case Page.ALERTS:
                document = Document(page.value, "\n".join(list_alert_messages(snapshot)) or "None.")
            case Page.DOCUMENT:
                document = self.document
        lines = _render_page_text(document.text, width, is_patch=document.is_patch)
        title = _render_title(document.title, width, is_focused=True)
        return [title, *self._apply_scroll_offset(lines, height - 1)]

    def _apply_scroll_offset(self, lines: list[Line], height: int) -> list[Line]:
        """Return the visible part of `lines`, and record the limits for later scrolling."""
        self.viewport_height = height
        self._max_scroll_offset = max(len(lines) - height, 0)
        offset = self._max_scroll_offset
        if self._scroll_offset is not None:
            offset = min(self._scroll_offset, offset)
        return lines[offset : offset + height]


def _build_full_width_rows(lines: list[Line], width: int) -> list[Row]:
    return [[Segment(0, width, line)] for line in lines]


def _fit_height(lines: list[Line], height: int) -> list[Line]:
    """Truncate `lines`, or append empty lines, to exactly `height` lines."""
    return lines[:height] + [[] for _ in range(height - len(lines))]


def _highlight_line(line: Line, width: int) -> Line:
    return [Span(fit_text("".join(span.text for span in line), width), "reverse")]
