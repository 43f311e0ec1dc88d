"""The TUI: its data source, event loop and key bindings.

The TUI is a client of the scheduler's socket, even when it runs in the scheduler's process.
"""

import os
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import gevent
from gevent import socket
from gevent.event import Event
from gevent.pool import Group

from swarm_board import format_board
from swarm_client import Client, StreamRedactor
from swarm_errors import NotRunningError, SwarmError
from swarm_format import format_merge_result, run_json_command
from swarm_ledger import Ledger, open_readonly_ledger
from swarm_operations import run_offline_query
from swarm_output import LogReader, get_last_activity_time, get_stream_path
from swarm_paths import Root
from swarm_queries import Status, TaskDetail, WorkspaceRow
from swarm_task import LIFECYCLE, RUNNING, TERMINAL_STATES, BacklogMember, Task
from swarm_terminal import attach_terminal
from swarm_text import format_count, format_short_id, format_single_line
from swarm_tui_render import (
    TASK_PAGE_SIZE,
    DataQuery,
    Document,
    InputEvent,
    Line,
    Page,
    Pane,
    Paste,
    Screen,
    Snapshot,
    View,
    build_workspace_rows,
    format_question,
    render_key_hints,
    render_message,
    render_prompt,
)
lazy from swarm_report import format_text_report

_MIN_REFRESH_INTERVAL_S = 0.25
_ACTIVE_REFRESH_INTERVAL_S = 2
_RECONNECT_INTERVAL_S = 0.5
_LONG_POLL_TIMEOUT_S = 100
_RATE_WINDOW_S = 60
_MAX_RUNNING_TASKS = 1000
_MAX_OUTPUT_CHARS = 100_000


class _RateSample(NamedTuple):
    sampled_at: float
    ended_count: int


class TuiDataSource:
    """Keeps `snapshot` current for `query`, and calls `on_refresh` after each background refresh.

    It reads the task list from the ledger instead of the socket, to save the scheduler's CPU time.
    """

    def __init__(self, root: Root, on_refresh: Callable[[], object]) -> None:
        self.query = DataQuery()
        self.snapshot = Snapshot()
        self._root = root
        self._on_refresh = on_refresh
        self._refresh_requested = Event()
        self._rate_samples: deque[_RateSample] = deque()
        self._log_readers: dict[str, LogReader] = {}
        self._redactor = StreamRedactor(root, self.connect_client)
        # The scheduler's pid and tree version when the workspaces were last read.
        self._workspaces_version: tuple[int | None, int | None] | None = None

    def set_query(self, query: DataQuery) -> None:
        """Replace the query, and schedule a refresh if it changed."""
        if query != self.query:
            self.query = query
            self._refresh_requested.set()

    def request_refresh(self) -> None:
        self._refresh_requested.set()

    def connect_client(self) -> Client:
        """Return a client whose socket yields to other greenlets."""
        return Client(self._root, socket.socket)

    def get_activity_time(self, task: Task) -> float | None:
        """Return when `task` last produced output or ended, or None if it has not started."""
        if task.state != RUNNING:
            return task.ended_at
        hop_directory = self._root.get_hop_directory(task.task_id)
        return get_last_activity_time(task.agent, hop_directory) or task.started_at

    def run_change_listener(self) -> None:
        """Schedule a refresh whenever the scheduler reports a change or disconnects. Never returns."""
        while True:
            with suppress(SwarmError), self.connect_client() as client:
                self._poll_changes(client)
            if self.snapshot.is_scheduler_running:
                self._refresh_requested.set()
            gevent.sleep(_RECONNECT_INTERVAL_S)

    def _poll_changes(self, client: Client) -> None:
        change_count = -1
        while True:
            result = client.call("await_change", since=change_count, timeout_s=_LONG_POLL_TIMEOUT_S)
            if result["changes"] != change_count:
                change_count = result["changes"]
                self._refresh_requested.set()
                gevent.sleep(_MIN_REFRESH_INTERVAL_S)

    def run_refresh_loop(self) -> None:
        """Refresh on request, and periodically while the data changes silently. Never returns."""
        while True:
            self._refresh_requested.clear()
            read_error = None
            try:
                self.refresh_snapshot()
            except (SwarmError, OSError) as error:
                read_error = str(error)
            self.snapshot = replace(self.snapshot, read_error=read_error)
            self._on_refresh()
            self._refresh_requested.wait(self._get_refresh_interval_s())

    def _get_refresh_interval_s(self) -> float | None:
        snapshot = self.snapshot
        if snapshot.detail and snapshot.detail["state"] == RUNNING:
            return _MIN_REFRESH_INTERVAL_S
        if snapshot.running_tasks or snapshot.hops_per_second or snapshot.read_error:
            return _ACTIVE_REFRESH_INTERVAL_S
        return None

    def refresh_snapshot(self) -> None:
        """Read all data now. On `SwarmError` or `OSError`, keep the parts that were read."""
        # Each read may yield to another refresh, so no step keeps `self.snapshot` across a read.
        with open_readonly_ledger(self._root) as ledger:
            ledger.set_progress_callback(lambda: gevent.sleep(1e-6))
            try:
                with self.connect_client() as client:
                    status = self._read_query_results(client.call)
            except NotRunningError:
                status = self._read_query_results(partial(run_offline_query, self._root, ledger))
            self._read_tasks(ledger)
        self._update_hop_rate(status)
        if detail := self.snapshot.detail:
            self._read_output(detail)

    def _read_query_results(self, call_operation: Callable[..., Any]) -> Status:
        status: Status = call_operation("status")
        self.snapshot = replace(self.snapshot, status=status)

        version = (status["scheduler"].get("pid"), status["scheduler"].get("tree_version"))
        if version != self._workspaces_version:
            workspaces = call_operation("list_workspaces")
            self.snapshot = replace(self.snapshot, workspaces=workspaces)
            self._workspaces_version = version

        board_text = format_board(call_operation("board")) if self.query.includes_board else ""
        task_id = self.query.detail_task_id
        detail = call_operation("task_detail", task_id=task_id) if task_id else None
        self.snapshot = replace(self.snapshot, board_text=board_text, detail=detail)
        return status

    def _read_tasks(self, ledger: Ledger) -> None:
        query = self.query
        running_tasks = ledger.list_newest_tasks(_MAX_RUNNING_TASKS, state=RUNNING)
        self.snapshot = replace(self.snapshot, running_tasks=running_tasks[::-1])
        tasks = _select_tasks(ledger, query, running_tasks)
        if query != self.query:  # it changed during the read, and another refresh is scheduled
            return
        cached_titles = self.snapshot.titles
        titles = {
            task.task_id: cached_titles.get(task.task_id)
            or format_single_line(ledger.get_payload_head(task.task_id))
            for task in tasks
        }
        self.snapshot = replace(self.snapshot, tasks=tasks, titles=titles)

    def _update_hop_rate(self, status: Status) -> None:
        now = time.monotonic()
        ended_count = sum(status["tasks_by_state"].get(state, 0) for state in TERMINAL_STATES)
        self._rate_samples.append(_RateSample(now, ended_count))
        while now - self._rate_samples[0].sampled_at > _RATE_WINDOW_S:
            self._rate_samples.popleft()
        oldest = self._rate_samples[0]
        hops_per_second = (ended_count - oldest.ended_count) / max(now - oldest.sampled_at, 1)
        self.snapshot = replace(self.snapshot, hops_per_second=hops_per_second)

    def _read_output(self, detail: TaskDetail) -> None:
        hop_directory = self._root.get_hop_directory(detail["task_id"])
        agents_by_path = {
            get_stream_path(detail["agent"], hop_directory): detail["agent"],
            f"{hop_directory}/stderr": "",
        }
        if agents_by_path.keys() != self._log_readers.keys():
            self._log_readers = {
                path: LogReader(path, agent) for path, agent in agents_by_path.items()
            }
            self.snapshot = replace(self.snapshot, detail_output="")
        for reader in self._log_readers.values():
            has_ended = detail["state"] in TERMINAL_STATES
            chunks = reader.skip_backlog().read(self._redactor, has_ended=has_ended)
            new_output = b"".join(chunks).decode()
            output = (self.snapshot.detail_output + new_output)[-_MAX_OUTPUT_CHARS:]
            self.snapshot = replace(self.snapshot, detail_output=output)


def _select_tasks(ledger: Ledger, query: DataQuery, running_tasks: list[Task]) -> list[Task]:
    """Return the tasks that match `query`. Without a filter, `running_tasks` come first."""
    if query.pinned_task_ids:
        return [task for task in map(ledger.get_task, query.pinned_task_ids) if task]
    if query.family:
        return ledger.list_family_tasks(query.family, query.limit)
    search_terms = query.search_text.split()
    state = next((term for term in search_terms if term in LIFECYCLE), None)
    text = " ".join(term for term in search_terms if term != state)
    newest_tasks = ledger.list_newest_tasks(query.limit, state=state, text=text)
    if search_terms:
        return newest_tasks
    tasks_by_id = {task.task_id: task for task in running_tasks[:TASK_PAGE_SIZE] + newest_tasks}
    return list(tasks_by_id.values())


_MESSAGE_DURATION_S = 4
_REQUEST_TIMEOUT_S = 10
_ACTIVE_REPAINT_INTERVAL_S = 1
_IDLE_REPAINT_INTERVAL_S = 30
_RECENT_AGE_S = 61  # younger ages are displayed in seconds
_MIN_SPLIT_DETAIL_HEIGHT = 16  # a lower screen shows a task's detail only as a page
_LIST_PAGE_ROWS = 10
_END_OFFSET = 10**9  # beyond the end of any list
_LOADING_TEXT = "Loading…"
_SUSPEND_EVENT = "suspend"  # SIGTSTP, queued as if it were a key
_CONTROL_KEY_TEXT = {"KEY_ENTER": "\n", "KEY_TAB": "\t"}

type _Action = Callable[[], object]


class _TextPrompt(NamedTuple):
    """Reads a line of text in the footer."""

    label: str
    on_submit: Callable[[str], object]
    text: str = ""


class _ChoicePrompt(NamedTuple):
    """Reads one key in the footer. A key that is not in `actions` dismisses it."""

    label: str
    actions: Mapping[str, _Action]


class Tui:
    """The interactive view of the swarm in `root`.

    Pass `on_quit` if the scheduler runs in this process. The quit key then calls it, after a
    confirmation, and displays the message that it returns; the caller calls `request_exit`.
    Then also pass the user's `umask`, with which a merge must write files.
    """

    def __init__(
        self, root: Root, on_quit: Callable[[], str] | None = None, *, umask: int = -1
    ) -> None:
        self._umask = umask
        self._greenlets = Group()
        self._is_merging = False
        self._root = root
        self._on_quit = on_quit
        self._wakeup = Event()
        self._screen = Screen()
        self._source = TuiDataSource(root, on_refresh=self._wakeup.set)
        self._view = View(self._source)
        self._fullscreen = ExitStack()
        self._prompt: _TextPrompt | _ChoicePrompt | None = None
        self._message: str | None = None
        self._message_expires_at = 0.0
        self._queued_events: list[InputEvent] = []
        self._exit_requested = False

    def request_exit(self) -> None:
        """Make `run` return."""
        self._exit_requested = True
        self._wakeup.set()

    def run(self) -> None:
        """Run until the user quits, the terminal hangs up or `request_exit` is called."""
        greenlets = self._greenlets
        with ExitStack() as stack:
            for signal_number, handler in self._build_signal_handlers().items():
                stack.callback(gevent.signal_handler(signal_number, handler).cancel)
            stack.callback(greenlets.kill)
            stack.enter_context(self._fullscreen)
            self._fullscreen.enter_context(self._screen.enter_fullscreen())
            workers = [
                greenlets.spawn(self._source.run_refresh_loop),
                greenlets.spawn(self._source.run_change_listener),
            ]
            for worker in workers:
                worker.link_exception(lambda _: self.request_exit())
            self._run_event_loop()
        for worker in workers:
            worker.get()  # raises its exception, now that the terminal is restored

    def _build_signal_handlers(self) -> dict[int, _Action]:
        handlers: dict[int, _Action] = {
            signal.SIGWINCH: self._wakeup.set,
            signal.SIGTSTP: partial(self._queue_event, _SUSPEND_EVENT),
            signal.SIGQUIT: partial(self._queue_event, "q"),
        }
        if not self._on_quit:  # otherwise the scheduler handles these
            for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                handlers[signal_number] = self.request_exit
        return handlers

    def _queue_event(self, event: InputEvent) -> None:
        self._queued_events.append(event)
        self._wakeup.set()

    def _run_event_loop(self) -> None:
        stdin_watcher = gevent.get_hub().loop.io(sys.stdin.fileno(), 1)  # 1 selects read events

        def handle_stdin_readable() -> None:
            stdin_watcher.stop()
            self._wakeup.set()

        try:
            while not self._exit_requested:
                stdin_watcher.start(handle_stdin_readable)
                self._wakeup.wait(self._get_repaint_interval_s())
                self._wakeup.clear()
                self._handle_pending_events()
                self._paint_frame()
        except EOFError, OSError:  # the terminal hung up
            pass
        finally:
            stdin_watcher.close()

    def _get_repaint_interval_s(self) -> float:
        """Return the time until a displayed age, countdown or message may be out of date."""
        snapshot = self._source.snapshot
        timestamps = (task.ended_at or task.queued_at for task in snapshot.tasks[:TASK_PAGE_SIZE])
        has_recent_task = time.time() - max(timestamps, default=0) < _RECENT_AGE_S
        has_hold = snapshot.status is not None and bool(snapshot.status["holds"])
        if has_recent_task or has_hold or snapshot.running_tasks or self._message:
            return _ACTIVE_REPAINT_INTERVAL_S
        return _IDLE_REPAINT_INTERVAL_S

    def _paint_frame(self) -> None:
        if time.monotonic() > self._message_expires_at:
            self._message = None
        width = self._screen.width
        rows = self._view.render_frame(width, self._screen.height, self._render_footer(width))
        self._screen.paint_frame(rows)

    def _render_footer(self, width: int) -> Line:
        match self._prompt:
            case _TextPrompt(label=label, text=text):
                return render_prompt(label, text, width)
            case _ChoicePrompt(label=label):
                return render_prompt(label, "", width)
        if self._is_merging:
            return render_message(self._message or "Merging; the tests may run first.")
        return render_message(self._message) if self._message else render_key_hints(width)

    def _show_message(self, message: str | None) -> None:
        self._message = message
        self._message_expires_at = time.monotonic() + _MESSAGE_DURATION_S
        self._wakeup.set()

    # Input

    def _handle_pending_events(self) -> None:
        terminal_events = self._screen.read_events()
        events = self._queued_events + terminal_events
        self._queued_events = []
        for event_number, event in enumerate(events, 1):
            self._handle_event(event, has_more_input=event_number < len(events))

    def _handle_event(self, event: InputEvent, *, has_more_input: bool) -> None:
        if isinstance(event, Paste):  # pasted text must never trigger a key binding
            if isinstance(self._prompt, _TextPrompt):
                self._prompt = self._prompt._replace(text=self._prompt.text + event.text)
        elif event == _SUSPEND_EVENT:
            self._suspend_process()
        elif isinstance(self._prompt, _ChoicePrompt):
            self._handle_choice_key(self._prompt, event)
        elif isinstance(self._prompt, _TextPrompt):
            self._handle_text_key(self._prompt, event, has_more_input=has_more_input)
        else:
            self._dispatch_key(event)

    def _handle_choice_key(self, prompt: _ChoicePrompt, key: str) -> None:
        self._prompt = None
        if action := prompt.actions.get(key.lower()):
            action()

    def _handle_text_key(self, prompt: _TextPrompt, key: str, *, has_more_input: bool) -> None:
        if key == "KEY_ESCAPE":
            self._prompt = None
        elif key == "KEY_ENTER" and not has_more_input:  # otherwise it is in an unbracketed paste
            self._prompt = None
            prompt.on_submit(prompt.text)
        elif key == "KEY_CTRL_U":
            self._prompt = prompt._replace(text="")
        elif key in ("KEY_BACKSPACE", "KEY_DELETE"):
            self._prompt = prompt._replace(text=prompt.text[:-1])
        else:
            key_text = _CONTROL_KEY_TEXT.get(key, "") if key.startswith("KEY_") else key
            self._prompt = prompt._replace(text=prompt.text + key_text)

    def _dispatch_key(self, key: str) -> None:
        status = self._source.snapshot.status
        if not status:
            if key == "q":
                self._handle_quit()
        elif offset := self._get_cursor_offset(key):
            self._move_cursor(offset)
        elif action := self._build_key_bindings(status).get(key):
            self._message = None
            action()

    def _build_key_bindings(self, status: Status) -> dict[str, _Action]:
        pane_keys = ("KEY_TAB", "KEY_LEFT", "KEY_RIGHT", "h", "l")
        return {
            "q": self._handle_quit,
            "?": partial(self._toggle_page, Page.HELP),
            "a": partial(self._toggle_page, Page.ALERTS),
            "b": partial(self._toggle_page, Page.BOARD),
            "KEY_ENTER": self._open_selection,
            "KEY_ESCAPE": self._navigate_back,
            **dict.fromkeys(pane_keys, self._view.switch_pane),
            "/": self._prompt_for_filter,
            "v": self._toggle_family_tree,
            "f": partial(self._apply_to_selected_task, self._attach_terminal),
            "c": partial(self._apply_to_selected_task, self._confirm_cancel),
            "r": partial(self._apply_to_selected_task, self._retry_task),
            "p": partial(self._apply_to_selected_task, partial(self._toggle_family_pause, status)),
            "A": partial(self._prompt_for_answer, status),
            "n": partial(self._apply_to_selected_task, self._prompt_for_note),
            "R": partial(self._apply_to_selected_task, self._show_report),
            "d": partial(self._apply_to_selected_task, self._show_request_diff),
            "D": partial(
                self._apply_to_selected_task, lambda task: self._show_diff(task.task_id, task)
            ),
            "m": partial(self._apply_to_selected_task, self._confirm_merge),
            "P": partial(self._toggle_swarm_pause, status),
            "t": partial(self._apply_to_selected_workspace, self._toggle_workspace),
            "s": partial(self._apply_to_selected_workspace, self._prompt_for_task),
            "KEY_CTRL_L": self._screen.invalidate_frame,
        }

    def _get_cursor_offset(self, key: str) -> int | None:
        """Return how many rows `key` moves down, or None if it is not a movement key."""
        page_rows = self._view.viewport_height if self._view.has_open_page else _LIST_PAGE_ROWS
        offsets = {
            "j": 1,
            "k": -1,
            "KEY_DOWN": 1,
            "KEY_UP": -1,
            "KEY_PGDOWN": page_rows,
            "KEY_PGUP": -page_rows,
            "G": _END_OFFSET,
            "g": -_END_OFFSET,
            "KEY_END": _END_OFFSET,
            "KEY_HOME": -_END_OFFSET,
        }
        return offsets.get(key)

    def _apply_to_selected_task(self, action: Callable[[Task], None]) -> None:
        if task := self._view.get_selected_task():
            try:
                action(task)
            except SwarmError as error:
                self._show_message(str(error))
        else:
            self._show_message("Select a task first.")

    def _apply_to_selected_workspace(self, action: Callable[[WorkspaceRow], None]) -> None:
        if workspace := self._view.get_selected_workspace():
            action(workspace)

    # Navigation

    def _move_cursor(self, offset: int) -> None:
        if self._view.has_open_page:
            self._view.scroll_page(offset)
        elif self._view.focus is Pane.WORKSPACES:
            row_count = len(build_workspace_rows(self._source.snapshot))
            self._view.workspace_cursor.move_by(offset, row_count)
        else:
            self._move_task_cursor(offset)

    def _move_task_cursor(self, offset: int) -> None:
        """Move by `offset` rows. Below the first row the list is pinned; past the last it grows."""
        query = self._source.query
        cursor = self._view.task_cursor
        task_ids = self._list_task_ids()
        is_past_last_row = cursor.index + offset >= len(task_ids) and offset != _END_OFFSET
        cursor.move_by(offset, len(task_ids))
        if is_past_last_row and len(task_ids) >= query.limit:
            query = query._replace(pinned_task_ids=(), limit=query.limit + TASK_PAGE_SIZE)
        else:
            query = query._replace(pinned_task_ids=task_ids if cursor.index else ())
        if query.detail_task_id:
            task = self._view.get_selected_task()
            query = query._replace(detail_task_id=task.task_id if task else "")
        self._source.set_query(query)

    def _list_task_ids(self) -> tuple[str, ...]:
        return tuple(task.task_id for task in self._source.snapshot.tasks)

    def _show_task_list(self, query: DataQuery) -> None:
        self._view.focus_first_task()
        self._source.set_query(query)

    def _prompt_for_filter(self) -> None:
        self._prompt = _TextPrompt(
            "Filter by text or state: ",
            on_submit=lambda text: self._show_task_list(DataQuery(search_text=text)),
        )

    def _toggle_family_tree(self) -> None:
        task = self._view.get_selected_task()
        if task and not self._source.query.family:
            self._show_task_list(DataQuery(family=task.family))
        else:
            self._show_task_list(DataQuery())

    def _toggle_page(self, page: Page) -> None:
        self._source.set_query(self._source.query._replace(includes_board=page is Page.BOARD))
        self._view.toggle_page(page)

    def _open_selection(self) -> None:
        """Show the selected task's detail, or the selected workspace's tasks."""
        if task := self._view.get_selected_task():
            self._open_task(task)
        elif self._view.focus is Pane.WORKSPACES:
            self._apply_to_selected_workspace(
                lambda workspace: self._show_task_list(DataQuery(search_text=workspace["path"]))
            )

    def _open_task(self, task: Task) -> None:
        query = self._source.query
        opens_as_page = (
            query.detail_task_id == task.task_id
            or self._screen.height < _MIN_SPLIT_DETAIL_HEIGHT
            or self._view.focus is Pane.WORKSPACES
        )
        task_ids = query.pinned_task_ids or self._list_task_ids()
        self._source.set_query(
            query._replace(detail_task_id=task.task_id, pinned_task_ids=task_ids)
        )
        self._view.scroll_to_end()
        if opens_as_page:
            self._toggle_page(Page.DETAIL)

    def _navigate_back(self) -> None:
        """Close the page if there is one, or else the detail pane, or else clear the filter."""
        if self._view.has_open_page:
            was_detail_page = self._view.focus is Page.DETAIL
            self._view.close_page()
            if not was_detail_page or self._screen.height >= _MIN_SPLIT_DETAIL_HEIGHT:
                return
        query = self._source.query
        if query.detail_task_id:
            task_ids = query.pinned_task_ids if self._view.task_cursor.index else ()
            self._source.set_query(query._replace(detail_task_id="", pinned_task_ids=task_ids))
        else:
            self._show_task_list(DataQuery())

    def _handle_quit(self) -> None:
        if self._view.has_open_page:
            self._navigate_back()
        elif on_quit := self._on_quit:
            self._prompt = _ChoicePrompt(
                "Stop the scheduler? y/n ", {"y": lambda: self._show_message(on_quit())}
            )
        else:
            self.request_exit()

    @contextmanager
    def _release_screen(self) -> Iterator[None]:
        """Restore the terminal for the duration of the block."""
        self._fullscreen.close()
        yield
        self._fullscreen.enter_context(self._screen.enter_fullscreen())

    def _suspend_process(self) -> None:
        with self._release_screen():
            if self._on_quit:
                self._show_message("Cannot suspend: the scheduler runs in this process.")
            else:
                os.kill(os.getpid(), signal.SIGSTOP)

    def _attach_terminal(self, task: Task) -> None:
        with self._release_screen():
            try:
                self._show_message(attach_terminal(self._root, task.task_id))
            except SwarmError as error:
                self._show_message(str(error))

    # Control operations

    def _call_operation(
        self, name: str, format_result: Callable[[Any], str], /, **arguments: object
    ) -> None:
        """Call the operation `name`, and display `format_result(result)` or the error.

        The call and a refresh block the event loop, so the next key never acts on stale data.
        """
        try:
            with self._source.connect_client() as client:
                result = client.call(name, response_timeout_s=_REQUEST_TIMEOUT_S, **arguments)
            self._show_message(format_result(result))
            self._source.refresh_snapshot()
        except SwarmError as error:
            self._show_message(str(error))

    def _confirm_cancel(self, task: Task) -> None:
        self._prompt = _ChoicePrompt(
            f"Cancel the family {format_short_id(task.family)}? y/n ",
            {"y": partial(self._cancel_family, task.family)},
        )

    def _cancel_family(self, family: str) -> None:
        self._call_operation(
            "cancel",
            lambda result: f"Cancelled {format_count(len(result['cancelled']), 'task')}.",
            task_id=family,
            reason="cancelled in the TUI",
        )

    def _retry_task(self, task: Task) -> None:
        self._call_operation(
            "retry",
            lambda result: f"Retried as {format_short_id(result['task_id'])}.",
            task_id=task.task_id,
        )

    def _toggle_family_pause(self, status: Status, task: Task) -> None:
        request_id = self._find_request_id(task)
        if status["paused"]:
            self._toggle_swarm_pause(status)
        elif request_id in status["paused_families"]:
            self._set_paused(request_id, is_paused=False)
        else:
            self._set_paused(task.family, is_paused=task.family not in status["paused_families"])

    def _toggle_swarm_pause(self, status: Status) -> None:
        has_indefinite_hold = any(hold["until"] is None for hold in status["holds"])
        can_resume = status["paused"] or has_indefinite_hold
        self._set_paused(None, is_paused=not can_resume)

    def _set_paused(self, family: str | None, *, is_paused: bool) -> None:
        """Pause or resume `family`, or the whole swarm if it is None."""
        target = format_short_id(family) if family else "the swarm"
        if is_paused:
            self._call_operation("pause", lambda _: f"Paused {target}.", task_id=family)
        else:
            self._call_operation("resume", lambda _: f"Resumed {target}.", task_id=family)

    def _toggle_workspace(self, workspace: WorkspaceRow) -> None:
        set_enabled = partial(self._set_workspace_enabled, workspace["path"])
        if workspace["swarm"] == "draining":
            self._prompt = _ChoicePrompt(
                "Draining. e: end hops, o: enable ",
                {
                    "e": partial(set_enabled, is_enabled=False),
                    "o": partial(set_enabled, is_enabled=True),
                },
            )
        else:
            set_enabled(is_enabled=workspace["swarm"] == "off")

    def _set_workspace_enabled(self, path: str, *, is_enabled: bool) -> None:
        self._call_operation(
            "toggle_swarm",
            lambda result: f"{path} is {result['swarm']}.",
            workspace=path,
            enabled=is_enabled,
        )

    def _prompt_for_task(self, workspace: WorkspaceRow) -> None:
        path = workspace["path"]
        self._prompt = _TextPrompt(f"Task for {path}: ", partial(self._submit_task, path))

    def _submit_task(self, path: str, payload: str) -> None:
        if payload.strip():
            self._call_operation(
                "submit",
                lambda result: f"Submitted {format_short_id(result['task_id'])}.",
                to=path,
                payload_markdown=payload,
            )

    def _prompt_for_answer(self, status: Status) -> None:
        """Show the selected task's question, or else the oldest one, and read the answer."""
        if not status["questions"]:
            self._show_message("No question is open.")
            return
        task = self._view.get_selected_task()
        selected_question = self._source.snapshot.find_question(task.task_id) if task else None
        question = selected_question or status["questions"][0]
        short_id = format_short_id(question["task_id"])
        title = f"Question of {short_id} in {question['to_ws']}"
        self._view.show_document(Document(title, format_question(question)))
        self._prompt = _TextPrompt("Answer: ", partial(self._send_answer, question["task_id"]))

    def _send_answer(self, task_id: str, text: str) -> None:
        if not text.strip():
            return
        self._view.close_page()
        message = f"Answered {format_short_id(task_id)}."
        if self._source.snapshot.is_scheduler_running:
            self._call_operation("answer", lambda _: message, task_id=task_id, text=text)
        else:  # the command stores the answer without a scheduler
            message += " It continues at the next `onlyne-swarm run`."
            argv = ["answer", task_id, "--", text.replace("\0", "")]
            self._show_message(self._run_command(argv, lambda _: message))
            self._source.request_refresh()

    def _prompt_for_note(self, task: Task) -> None:
        label = f"Note for {format_short_id(task.task_id)}: "
        self._prompt = _TextPrompt(label, partial(self._send_note, task.task_id))

    def _send_note(self, task_id: str, text: str) -> None:
        if text.strip():
            message = f"Sent the note to {format_short_id(task_id)}."
            self._call_operation("tell", lambda _: message, to=task_id, text=text)

    # Commands that run git, in a child process

    def _find_request_id(self, task: Task) -> str:
        """Return the id of the backlog of `task` if it has one, or else of its family."""
        with open_readonly_ledger(self._root) as ledger:
            member = ledger.get_record(BacklogMember, task.family)
        return member.backlog_id if member else task.family

    def _run_command(self, argv: list[str], format_result: Callable[[Any], str]) -> str:
        """Return `format_result` of the data of the command `argv`, or its error. This yields."""

        def run_and_format() -> str:
            try:
                return format_result(run_json_command(self._root, argv, umask=self._umask))
            except (SwarmError, OSError) as error:
                return f"{argv[0]} failed: {error}"

        text: str = gevent.get_hub().threadpool.apply(run_and_format)
        return text

    def _load_document(
        self, document: Document, argv: list[str], format_result: Callable[[Any], str]
    ) -> None:
        """Show `document` at once, and replace its text when the command `argv` has finished."""

        def load_text() -> None:
            text = self._run_command(argv, format_result)
            if self._view.document is document:
                self._view.document = document._replace(text=text)
                self._wakeup.set()

        self._view.show_document(document)
        self._greenlets.spawn(load_text)

    def _show_report(self, task: Task) -> None:
        argv = ["report", self._find_request_id(task)]
        self._load_document(Document("Report", _LOADING_TEXT, task), argv, format_text_report)

    def _show_request_diff(self, task: Task) -> None:
        self._show_diff(self._find_request_id(task), task)

    def _show_diff(self, identifier: str, task: Task) -> None:
        title = f"Diff of {format_short_id(identifier)}"
        document = Document(title, _LOADING_TEXT, task, is_patch=True)
        self._load_document(
            document, ["diff", identifier], lambda data: data["diff"] or "No changes."
        )

    def _confirm_merge(self, task: Task) -> None:
        if self._is_merging:
            return
        identifier = self._find_request_id(task)
        short_id = format_short_id(identifier)
        label = f"Merge the family {short_id}? y/n, f: force "
        start_merge = partial(self._greenlets.spawn, self._merge, task, identifier)
        actions: dict[str, _Action] = {"y": start_merge, "f": partial(start_merge, "--force")}
        if identifier != task.family:  # the backlog's ref excludes an item that is not approved
            label = f"Merge the backlog {short_id}? y/n, f: force, i: force only this item "
            actions["i"] = partial(self._greenlets.spawn, self._merge, task, task.family, "--force")
        self._prompt = _ChoicePrompt(label, actions)

    def _merge(self, task: Task, identifier: str, *flags: str) -> None:
        self._is_merging = True
        self._wakeup.set()
        text = self._run_command(["merge", identifier, *flags], format_merge_result)
        self._is_merging = False
        self._view.show_document(Document(f"Merge of {format_short_id(identifier)}", text, task))
        self._wakeup.set()
