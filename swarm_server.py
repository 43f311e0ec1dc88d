"""The scheduler process: builds every object, and serves the socket, the spool and signals."""

import json
import logging
import os
import resource
import select
import signal
import sys
import tempfile
import termios
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from itertools import chain, repeat
from logging.handlers import WatchedFileHandler
from typing import TYPE_CHECKING, NamedTuple, NoReturn, override

import gevent
from gevent.event import Event
from gevent.socket import wait_read

from swarm_admission import Admission, CapacityTracker, HoldRegistry
from swarm_backlog import BacklogService, get_backlog_status, list_backlogs
from swarm_board import Board
from swarm_client import Client
from swarm_config import Settings, load_settings
from swarm_errors import (
    NotRunningError,
    StorageError,
    SwarmError,
    UnavailableError,
    convert_storage_errors,
    describe_internal_error,
    is_transient_error,
    log,
)
from swarm_events import EventBus, Notifier, PendingNotification, compute_tick_delay
from swarm_gate import SandboxService
from swarm_hop import Hop, HopContext, UptimeClock
from swarm_jobs import JobDirectoryWatcher, JobManager
from swarm_ledger import Ledger, RootOrigin, SwarmIdentity
from swarm_operations import OPERATIONS, OperationScope, handle_request
from swarm_paths import (
    CODE_DIRECTORY,
    CONFIG_PATH,
    ROOT_LINK,
    ROOT_WORKSPACE,
    Root,
    SchedulerLock,
    build_already_running_error,
    ensure_private_directory,
    get_file_id,
    get_relocation_link,
    hold_scheduler_lock,
    move_aside,
    read_regular_file,
    remove_file,
    replace_file,
)
from swarm_process import InheritedEnvironment, Sweeper, pin_package, reset_inherited_signals
from swarm_queries import OperationContext
from swarm_review import request_final_review
from swarm_rpc import (
    MAX_REQUEST_BYTES,
    BadRequestError,
    ClientConnection,
    RpcServer,
    build_response,
    decode_request,
    encode_json_line,
)
from swarm_scheduler import Scheduler, TerminalCache, reclaim_tasks
from swarm_secrets import Redactor
from swarm_store import TaskStore
from swarm_task import AlertKind
from swarm_terminal import TerminalContext
from swarm_text import format_count, format_short_id, format_single_line
from swarm_tree import ChangeTracker, Tree
from swarm_workspaces import ActiveWorkspace, WorkspaceRegistry

if TYPE_CHECKING:
    from swarm_rpc import Request, Response

_SPOOL_POLL_INTERVAL_S = 1.0  # some agents' own sandboxes cannot write the wakeup FIFO
_MAX_UNCOLLECTED_AGE_S = 3600
_MAX_DRAIN_SLICE_S = 0.02
_TERMINATION_TIMEOUT_S = 10
_MIN_MAINTENANCE_INTERVAL_S = 0.05
_MAINTENANCE_INTERVAL_S = 2
# A swarm with more workspaces is checked in batches, so that it idles as cheaply as a small one.
_MAX_UNBATCHED_WORKSPACES = 20
_CHANNELS_PER_ROUND = 16
_CONFIGURATIONS_PER_ROUND = 4  # a workspace's templates are also checked before each of its hops
_SNAPSHOT_FD_VARIABLE = "ONLYNE_SWARM_SNAPSHOT_FD"
_MAX_LOG_BYTES = 5 * 2**20
_OPEN_FILE_LIMITS = (65536, 10240)  # macOS rejects the first


# The socket


def handle_socket_request(
    context: OperationContext, spool: Spool, connection: ClientConnection, line: bytes
) -> Response:
    try:
        request = decode_request(line)
    except BadRequestError as error:
        return build_response(None, error=SwarmError(str(error)))
    request_id = request.get("id")
    try:
        if request.get("op") == "subscribe":
            _subscribe_client(context.events, connection)
            return build_response(request_id, {"subscribed": True})
        declaration = OPERATIONS.get(str(request.get("op")))
        if declaration and declaration.scope is OperationScope.HOP:
            with suppress(StorageError):  # the request then fails too, and joins the spool
                spool.drain()  # the same hop's earlier requests may be there
        result = _serve_request(context, request)
    except SwarmError as error:
        return build_response(request_id, error=error)
    return build_response(request_id, result)


def _serve_request(
    context: OperationContext, request: Request, *, is_spooled: bool = False
) -> object:
    """Run `request`, and return its result once its changes survive a power loss.

    An internal error fails only this request, as a `SwarmError`.
    """
    change_count = context.ledger.change_count
    try:
        result = handle_request(context, request, is_spooled=is_spooled)
    except SwarmError:
        raise
    except Exception as error:
        log.exception("the operation %.80r raised an internal error", request.get("op"))
        raise SwarmError(describe_internal_error(error)) from None
    if context.ledger.change_count != change_count:
        context.events.retry_on_storage_error(context.ledger.sync)
    return result


def _subscribe_client(events: EventBus, connection: ClientConnection) -> None:
    events.subscribers.add(connection.send)
    unsubscribe = partial(events.subscribers.discard, connection.send)
    connection.set_subscription(is_subscribed=True, on_close=unsubscribe)


# Identity


def _establish_identity(store: TaskStore) -> None:
    """Set `root.swarm_id`, and adapt the ledger if its directory was moved or copied."""
    root = store.root
    ledger = store.ledger
    identity = SwarmIdentity.from_root(root)
    stored = ledger.get_record(SwarmIdentity, "")
    origin = stored.classify_root(root) if stored else RootOrigin.SAME
    if stored and origin is RootOrigin.SAME:
        identity = replace(identity, swarm_id=stored.swarm_id)
    root.swarm_id = identity.swarm_id
    if identity == stored:
        return
    with ledger.transaction(synced=True):
        if stored and stored.path != root.path:
            ledger.replace_root_path(stored.path, root.path)
        if stored and origin is not RootOrigin.SAME:
            _separate_from_original(store, stored.path, origin)
        ledger.set_record("", "", identity)
    if stored and origin is RootOrigin.SAME and stored.path != root.path:
        _publish_new_path(root)


def _separate_from_original(store: TaskStore, original_path: str, origin: RootOrigin) -> None:
    """Keep a copy from running the tasks of its original, and from using its resources."""
    ledger = store.ledger
    unended_count = ledger.count_tasks(state="active")
    ledger.forget_external_resources(store.root.path)
    store.disown_tasks(
        f"copied from the swarm at {original_path}", keeps_pending=origin is RootOrigin.UNKNOWN
    )
    for key in ledger.list_records(PendingNotification):
        ledger.delete_record(PendingNotification, key)
    pending_count = ledger.count_tasks(state="active")
    consequences = []
    if cancelled_count := unended_count - pending_count:
        tasks = format_count(cancelled_count, "task")
        consequences.append(f"it has cancelled its copy of {tasks}, which `retry` can run here")
    kept_work = [format_count(pending_count, "pending task")] if pending_count else []
    for backlog in list_backlogs(ledger):
        if not get_backlog_status(ledger, backlog)["ended"]:
            kept_work.append(f"backlog {format_short_id(backlog.backlog_id)}")
    if kept_work:
        ledger.set_swarm_paused(True)
        consequences.append(
            f"it is paused until `resume`, because the original may run its {', '.join(kept_work)}"
        )
    if consequences:
        message = f"this swarm was copied from {original_path}; {'; '.join(consequences)}"
        ledger.after_commit(partial(store.events.raise_alert, AlertKind.IDENTITY, "", message))


def _publish_new_path(root: Root) -> None:
    """Running hops have the old path in their environment, and find the new one by this link."""
    link_path = get_relocation_link(root.swarm_id, os.environ)
    try:
        os.makedirs(os.path.dirname(link_path), exist_ok=True)
        remove_file(link_path)
        os.symlink(root.path, link_path)
    except OSError as error:
        log.warning("running hops may not find the swarm's new path: %s", error)


class RootGuard:
    """Keeps the scheduler from using paths that no longer name its swarm.

    The scheduler's working directory is the root, so it follows a move. `restart` replaces this
    process with a scheduler at the path that it is given.
    """

    def __init__(
        self, store: TaskStore, hops: Mapping[str, Hop], restart: Callable[[str], NoReturn]
    ) -> None:
        self.repair_needed = Event()
        self._store = store
        self._hops = hops
        self._restart = restart
        self._is_exiting = False

    def check_files(self) -> None:
        """Follow a moved root, and restore a deleted or replaced ledger. This never yields.

        It normally costs two `stat` calls. Raise `StorageError` if the ledger is not restored.
        """
        ledger = self._store.ledger
        if not ledger.has_lost_files:
            return
        with convert_storage_errors():
            self._check_root()
        self.repair_needed.set()
        if not ledger.is_in_transaction:
            self._store.repair()

    def _check_root(self) -> None:
        root_path = self._store.root.path
        if get_file_id(root_path) == get_file_id("."):
            return
        try:
            new_path = os.getcwd()
        except FileNotFoundError:
            if not self._is_exiting:
                self._is_exiting = True
                gevent.spawn(self._exit_after_deletion)
            raise StorageError(f"{root_path} was deleted") from None
        # To the ledger this is a crash, which the new scheduler recovers from.
        self._restart(new_path)

    def _exit_after_deletion(self) -> None:
        """Terminate the hops and exit, with no clean-up that would recreate the directory."""
        sessions = [hop.terminal_session for hop in self._hops.values() if hop.terminal_session]
        terminations = [gevent.spawn(session.terminate, 0) for session in sessions]
        gevent.joinall(terminations, timeout=_TERMINATION_TIMEOUT_S)
        with suppress(OSError):
            print(
                f"onlyne-swarm: {self._store.root.path} was deleted, so its hops were terminated",
                file=sys.stderr,
                flush=True,
            )
        os._exit(1)


def _prepare_restart(
    root: Root,
    flags: Mapping[str, object],
    inherited: InheritedEnvironment,
    lock: SchedulerLock,
    *,
    only_to_stop: bool,
) -> Callable[[_Configuration, str], NoReturn]:
    """Return a function that replaces this process with `onlyne-swarm run` at another root.

    Its arguments are the configuration that is in effect, and the root's new path.
    Call this before the signal handlers and the TUI change the attributes that it restores.
    """
    hangup_handler = signal.getsignal(signal.SIGHUP)
    has_tui = "--tui" in sys.argv and os.isatty(0)
    terminal_mode = termios.tcgetattr(0) if has_tui else None
    options = [
        f"--{name.removesuffix('_s').replace('_', '-')}={value}" for name, value in flags.items()
    ]

    def restart(configuration: _Configuration, new_path: str) -> NoReturn:
        def relocate(path: str) -> str:  # the installation may be inside the project
            is_inside = f"{path}/".startswith(f"{root.path}/")
            return new_path + path.removeprefix(root.path) if is_inside else path

        argv = [relocate(sys.executable), relocate(f"{CODE_DIRECTORY}/onlyne_swarm.py"), "run"]
        argv += ["--force", f"--root={new_path}", *options]
        search_path = map(relocate, os.environ.get("PATH", os.defpath).split(os.pathsep))
        env = {**os.environ, "PATH": os.pathsep.join(search_path), "PWD": new_path}
        with suppress(OSError):
            env |= _export_configuration(configuration)
        with suppress(OSError):
            if terminal_mode:
                termios.tcsetattr(0, termios.TCSANOW, terminal_mode)
                argv.append("--tui")
            else:  # the reader of the start-up message may have closed its pipe
                os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            os.umask(inherited.umask)
            _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (inherited.open_file_limit, hard_limit))
            signal.signal(signal.SIGHUP, hangup_handler)
            if not only_to_stop:
                os.execve(argv[0], argv, env | lock.keep_across_exec())
        message = f"the swarm was moved to {new_path}; `onlyne-swarm run` there adopts its hops"
        with suppress(OSError):
            print(f"onlyne-swarm: {message}", file=sys.stderr, flush=True)
        os._exit(1)

    return restart


class _Configuration(NamedTuple):
    """What a scheduler has loaded from the root's files."""

    settings: Settings
    tree: Tree
    saved_configs: dict[str, bytes]  # see `WorkspaceRegistry`


def _export_configuration(configuration: _Configuration) -> dict[str, str]:
    """Return the environment with which `_import_configuration` finds its input after an `exec`."""
    snapshot = {
        "settings": asdict(configuration.settings),
        "tree": configuration.tree.take_snapshot(),
        "configs": {
            path: content.decode("latin-1") for path, content in configuration.saved_configs.items()
        },
    }
    with tempfile.TemporaryFile() as file:
        file.write(json.dumps(snapshot).encode())
        file.seek(0)
        snapshot_fd = os.dup(file.fileno())
    os.set_inheritable(snapshot_fd, True)
    return {_SNAPSHOT_FD_VARIABLE: str(snapshot_fd)}


def _import_configuration(
    root: Root, flags: Mapping[str, object], snapshot_fd: int
) -> _Configuration:
    """After a move, a file that is invalid or deleted keeps the version that was in effect.

    The maintenance loop finds an invalid edit again, and raises its alert.
    """
    with open(snapshot_fd, "rb") as file:
        snapshot = json.load(file)
    settings = Settings(**snapshot["settings"])
    if os.path.exists(f"{root.path}/{CONFIG_PATH}"):
        with suppress(SwarmError):
            settings = load_settings(root, flags)
    tree = Tree(root, snapshot=snapshot["tree"])
    with suppress(SwarmError):
        tree = Tree(root, previous=tree)
    saved_configs = {path: text.encode("latin-1") for path, text in snapshot["configs"].items()}
    return _Configuration(settings, tree, saved_configs)


# The spool


class Spool:
    """Serves `spool/`, for hops that cannot reach the socket.

    A hop renames `NAME.request` into the directory, and writes a byte to the wakeup FIFO. A
    request is removed only after it is applied, and applying it twice changes nothing. Agents
    control the directory, so a request that fails is renamed, unless the storage is at fault.
    """

    def __init__(
        self,
        root: Root,
        events: EventBus,
        handler: Callable[[Request], object],
        check_files: Callable[[], None],
    ) -> None:
        self._root = root
        self._directory = root.spool_directory
        self._events = events
        self._handler = handler
        self._check_files = check_files
        self._wakeup_fd: int | None = None
        self._skipped_names: set[str] = set()  # being applied, or impossible to rename

    def open(self) -> None:
        """Create the wakeup FIFO, which also tells hops that a scheduler is running."""
        self.close()
        fifo_path = self._root.wakeup_fifo
        with convert_storage_errors():
            ensure_private_directory(self._directory)
            if os.path.isdir(fifo_path):
                move_aside(fifo_path, "damaged")
            remove_file(fifo_path)
            os.mkfifo(fifo_path, 0o600)
            # Opened for writing too, so that it never reaches EOF.
            self._wakeup_fd = os.open(fifo_path, os.O_RDWR | os.O_NONBLOCK)
            for entry in os.scandir(self._directory):
                with suppress(OSError):
                    age_s = time.time() - entry.stat(follow_symlinks=False).st_mtime
                    if entry.name.endswith((".reply", ".tmp")) and age_s > _MAX_UNCOLLECTED_AGE_S:
                        remove_file(entry.path)

    def close(self) -> None:
        if self._wakeup_fd is not None:
            os.close(self._wakeup_fd)
            self._wakeup_fd = None

    def serve_forever(self) -> None:
        def repair_and_drain() -> None:
            self._check_files()
            if not self._has_wakeup_fifo():
                self.open()
            self.drain()

        while True:
            self._events.retry_on_storage_error(repair_and_drain)
            assert self._wakeup_fd is not None
            with suppress(TimeoutError, BlockingIOError):
                delay_s = compute_tick_delay(_SPOOL_POLL_INTERVAL_S)
                wait_read(self._wakeup_fd, delay_s, TimeoutError())
                os.read(self._wakeup_fd, 2**16)

    def _has_wakeup_fifo(self) -> bool:
        with suppress(OSError):
            if self._wakeup_fd is not None:
                return get_file_id(self._root.wakeup_fifo) == get_file_id(self._wakeup_fd)
        return False

    def drain(self) -> None:
        """Apply every request. Raise `StorageError` if one must be retried.

        A long backlog is applied in slices, between which other greenlets run.
        """
        with suppress(OSError):  # the usual case, which each hop meets at its end
            if not any(name.endswith(".request") for name in os.listdir(self._directory)):
                return
        self._check_files()
        slice_end = time.monotonic() + _MAX_DRAIN_SLICE_S
        with convert_storage_errors():
            for name in sorted(self._list_names()):
                if name.endswith(".request") and name not in self._skipped_names:
                    self._serve_file(name)
                    if time.monotonic() > slice_end:
                        gevent.sleep(1e-6)  # unlike 0, this lets the event loop poll for I/O
                        slice_end = time.monotonic() + _MAX_DRAIN_SLICE_S

    def _list_names(self) -> list[str]:
        try:
            return os.listdir(self._directory)
        except OSError:
            ensure_private_directory(self._directory)
            return os.listdir(self._directory)

    def _serve_file(self, name: str) -> None:
        path = f"{self._directory}/{name}"
        self._skipped_names.add(name)  # the request can yield to another caller of `drain`
        try:
            with convert_storage_errors(transient_only=True):
                self._apply_request(path)
            return
        except StorageError:
            raise
        except BadRequestError as error:
            suffix, problem = "damaged", f"is corrupt ({error})"
        except OSError as error:
            suffix, problem = "damaged", f"is not usable ({error.strerror})"
        except SwarmError as error:
            suffix, problem = "refused", f"was rejected ({error})"
        finally:
            self._skipped_names.discard(name)
        self._set_aside(name, suffix, problem)

    def _apply_request(self, path: str) -> None:
        """Raise the `SwarmError` of a request only if no client waits for its response."""
        if os.path.islink(path):
            raise BadRequestError("it is a symlink")
        content = read_regular_file(path, MAX_REQUEST_BYTES + 1)
        if content is None:  # its client withdrew it, or another greenlet applied it
            return
        request = decode_request(content)
        expects_reply = request.pop("awaited", False)
        try:
            response = build_response(request.get("id"), self._handler(request))
        except SwarmError as error:
            if isinstance(error, UnavailableError) and isinstance(error.__cause__, StorageError):
                raise error.__cause__ from None
            if not expects_reply:
                raise
            response = build_response(request.get("id"), error=error)
        if expects_reply:
            replace_file(path.removesuffix(".request") + ".reply", encode_json_line(response))
        remove_file(path)

    def _set_aside(self, name: str, suffix: str, problem: str) -> None:
        try:
            ensure_private_directory(self._directory)
            new_path = move_aside(f"{self._directory}/{name}", suffix)
            action = f"was renamed to {os.path.basename(new_path).removeprefix(name)}"
        except FileNotFoundError:
            return
        except OSError as error:
            if is_transient_error(error):
                raise
            self._skipped_names.add(name)
            action = f"cannot be renamed ({error.strerror})"
        subject = format_single_line(name, 80)
        self._events.raise_alert(
            AlertKind.SPOOL, subject, f"spool/{subject} {action}: it {problem}"
        )


# Maintenance


class WorkspaceRotation:
    """Visits the workspaces in turn, `batch_size` at a time."""

    def __init__(self, workspaces: WorkspaceRegistry, batch_size: int) -> None:
        self._workspaces = workspaces
        self._batch_size = batch_size
        self._unvisited_paths: list[str] = []

    def select_batch(self) -> list[ActiveWorkspace]:
        """Return the next batch. The root is in each, since its `.onlyne/` is the whole swarm's."""
        if len(self._workspaces) <= _MAX_UNBATCHED_WORKSPACES:
            return list(self._workspaces.values())
        if not self._unvisited_paths:
            self._unvisited_paths = [path for path in self._workspaces if path != ROOT_WORKSPACE]
        paths = [ROOT_WORKSPACE, *self._unvisited_paths[: self._batch_size]]
        del self._unvisited_paths[: self._batch_size]
        return [self._workspaces[path] for path in paths if path in self._workspaces]


class MaintenanceLoop:
    """Polls for what no signal reports: deleted files, edited templates, leases and idle agents."""

    def __init__(
        self,
        context: OperationContext,
        clock: UptimeClock,
        guard: RootGuard,
        repairs: Sequence[Callable[[], None]],
        flags: Mapping[str, object],
    ) -> None:
        self._context = context
        self._workspaces = context.workspaces
        self._clock = clock
        self._guard = guard
        self._repairs = repairs
        self._flags = flags
        self._config_tracker = ChangeTracker()
        self._settings_problem: str | None = None
        self._channel_rotation = WorkspaceRotation(self._workspaces, _CHANNELS_PER_ROUND)
        self._file_rotation = WorkspaceRotation(self._workspaces, _CONFIGURATIONS_PER_ROUND)
        self._needs_sync = False

    def run(self) -> None:
        context = self._context
        interval_s = min(_MAINTENANCE_INTERVAL_S, context.settings.ready_timeout_s / 2)
        interval_s = max(interval_s, _MIN_MAINTENANCE_INTERVAL_S)
        # The start has just synced every file, so the first round waits for a whole interval.
        for delay_s in chain([interval_s], map(compute_tick_delay, repeat(interval_s))):
            if self._guard.repair_needed.wait(delay_s):
                self._needs_sync = True
                gevent.sleep(_MIN_MAINTENANCE_INTERVAL_S)
            self._guard.repair_needed.clear()
            if not self._run_step(self._guard.check_files):
                continue
            batch = self._channel_rotation.select_batch()
            steps: list[Callable[[], object]] = [
                *self._repairs,
                context.store.repair,
                partial(self._repair_workspaces, batch),
                self._check_settings,
                context.events.check_storage,
                self._store_uptime,
                context.board.expire_leases,
                context.board.write_snapshot,
                partial(self._check_agents, batch),
            ]
            for step in steps:
                self._run_step(step)

    def _run_step(self, step: Callable[[], object]) -> bool:
        """Call `step`, and return whether it succeeded. Its failure does not stop the scheduler."""
        events = self._context.events
        try:
            with convert_storage_errors():
                step()
            return True
        except StorageError as error:
            events.report_storage_error(error)
        except SwarmError as error:
            events.raise_alert(AlertKind.TEMPLATE, "", str(error))
        except Exception as error:
            log.exception("a maintenance step raised an internal error")
            events.raise_alert(AlertKind.REPAIRED, "", describe_internal_error(error))
        return False

    def _repair_workspaces(self, batch: list[ActiveWorkspace]) -> None:
        workspaces = self._workspaces
        file_batch = self._file_rotation.select_batch()
        if self._repair_fifos(batch):  # whatever deleted one FIFO may have deleted all
            self._needs_sync = True
            batch = file_batch = list(workspaces.values())
            self._repair_fifos(batch)
        for active in batch:
            active.channel.check_health()
        for active in file_batch:
            if active.workspace.path in workspaces.tree.workspaces:
                self._needs_sync |= not workspaces.check_config(active)
        # `git clean` deletes the links, but not the FIFOs.
        self._needs_sync |= not os.path.exists(f"{self._context.root.links_directory}/{ROOT_LINK}")
        if self._needs_sync:
            workspaces.restore_files()
            self._needs_sync = False
            self._context.events.capacity_changed.emit()  # it may have enabled a workspace
        workspaces.refresh_templates(*(active.workspace.path for active in file_batch))

    def _repair_fifos(self, batch: list[ActiveWorkspace]) -> bool:
        paths = [active.workspace.path for active in batch if active.fifo.repair()]
        for path in paths:
            message = f"the FIFO of {path} was deleted, and has been recreated"
            self._context.events.raise_alert(AlertKind.REPAIRED, path, message)
        return bool(paths)

    def _check_settings(self) -> None:
        """Keep an alert raised while `[swarm]` differs from the settings that are in effect."""
        context = self._context
        if self._workspaces.tree.is_bare:  # it only stops hops, and has the default settings
            return
        path = f"{context.root.path}/{CONFIG_PATH}"
        tracker = self._config_tracker
        if not tracker.has_changed(path) or tracker.is_missing(path):  # a sync restores it
            return
        problem = None
        try:
            stored = asdict(load_settings(context.root, self._flags))
        except SwarmError as error:
            problem = f"{error}. The running scheduler keeps its settings"
        except OSError:
            tracker.forget(path)
            raise
        else:
            if keys := [key for key, old in asdict(context.settings).items() if stored[key] != old]:
                problem = (
                    f"{', '.join(keys)} changed in {CONFIG_PATH}; "
                    "restart the scheduler to apply the change"
                )
        if problem != self._settings_problem:
            self._settings_problem = problem
            context.events.clear_alerts(AlertKind.CONFIG, CONFIG_PATH)
            if problem:
                context.events.raise_alert(AlertKind.CONFIG, CONFIG_PATH, problem)

    def _store_uptime(self) -> None:
        if self._clock.is_needed:  # so that a restart does not reset the hops' timeouts
            self._context.ledger.set_uptime_s(self._clock.now())

    def _check_agents(self, batch: list[ActiveWorkspace]) -> None:
        for active in batch:
            self._workspaces.router.check_agents(active, self._context.settings.ready_timeout_s)


# Construction


class _Server(NamedTuple):
    context: OperationContext
    guard: RootGuard
    spool: Spool
    clock: UptimeClock
    notifier: Notifier
    terminals: TerminalCache

    def close(self) -> None:
        with suppress(StorageError):
            self.guard.check_files()
        self.context.scheduler.close()
        self.notifier.flush()
        self.context.workspaces.close()
        self.terminals.close()


def _build_server(
    configuration: _Configuration,
    inherited: InheritedEnvironment,
    ledger: Ledger,
    events: EventBus,
    redactor: Redactor,
    restart: Callable[[_Configuration, str], NoReturn],
    *,
    is_stopping: bool,
) -> _Server:
    settings, tree, saved_configs = configuration
    root = tree.root
    hops: dict[str, Hop] = {}
    store = TaskStore(root, ledger, events, redactor)
    events.retry_on_storage_error(partial(_establish_identity, store))
    inherited.env["ONLYNE_SWARM_ID"] = root.swarm_id
    workspaces = WorkspaceRegistry(tree, settings, store, inherited, hops)
    workspaces.saved_configs |= saved_configs

    def restart_at(new_path: str) -> NoReturn:
        restart(_Configuration(settings, workspaces.tree, workspaces.saved_configs), new_path)

    guard = RootGuard(store, hops, restart_at)
    ledger.set_transaction_guard(guard.check_files)
    notifier = Notifier(settings.notify, inherited.env, root.path, ledger, events)
    holds = HoldRegistry(store, notifier)
    clock = UptimeClock(ledger.get_uptime_s())
    spool = Spool(
        root,
        events,
        lambda request: _serve_request(context, request, is_spooled=True),
        guard.check_files,
    )
    terminals = TerminalCache(TerminalContext(root, inherited, events, spool.drain))
    request_review = partial(request_final_review, store, workspaces)
    hop_context = HopContext(
        root=root,
        settings=settings,
        inherited=inherited,
        store=store,
        events=events,
        clock=clock,
        sweeper=Sweeper(
            root, partial(reclaim_tasks, store, workspaces, on_reclaimed=request_review)
        ),
        workspaces=workspaces,
        get_terminal=terminals.get_terminal,
        drain_spool=spool.drain,
    )
    board = Board(
        store,
        lambda task_id: task_id in hops and hops[task_id].is_deciding,
        lambda task, text, sender: scheduler.send_note(task, text, sender),
    )
    jobs = JobManager(store, inherited.env)
    sandboxes = SandboxService(hop_context, board, notifier)
    admission = Admission(store, workspaces, hops, notifier, holds, settings.daily_budget)
    scheduler = Scheduler(
        hop_context,
        hops,
        admission=admission,
        capacity=CapacityTracker(settings, events, workspaces, holds, jobs.worker_pools),
        holds=holds,
        extension_factories=[
            sandboxes.create_review_extension,
            sandboxes.create_extension,
            board.create_extension,
            jobs.create_extension,
        ],
        resolve_workspace=jobs.build_job_workspace,
        is_kill_requested=jobs.is_kill_requested,
        is_stopping=is_stopping,
    )
    context: OperationContext = OperationContext(
        root=root,
        settings=settings,
        inherited=inherited,
        ledger=ledger,
        store=store,
        events=events,
        scheduler=scheduler,
        workspaces=workspaces,
        admission=admission,
        holds=holds,
        board=board,
        jobs=jobs,
        sandboxes=sandboxes,
        backlogs=BacklogService(sandboxes, scheduler, admission, notifier),
    )
    return _Server(context, guard, spool, clock, notifier, terminals)


@contextmanager
def open_scheduler(
    root: Root, flags: Mapping[str, object], *, only_to_stop: bool = False, quiet: bool = False
) -> Iterator[tuple[Scheduler, dict[str, object]]]:
    """Yield a running scheduler, and the report of its first workspace sync.

    `flags` overrides the settings. With `only_to_stop` it adopts running hops, but starts none.
    """
    with _open_server(root, flags, only_to_stop=only_to_stop, quiet=quiet) as (context, report):
        yield context.scheduler, report


@contextmanager
def _open_server(
    root: Root, flags: Mapping[str, object], *, only_to_stop: bool, quiet: bool
) -> Iterator[tuple[OperationContext, dict[str, object]]]:
    if os.pathsep in root.path:
        raise SwarmError(
            f"the root {root.path} contains a colon, which is the separator in PATH; rename the directory"
        )
    inherited = InheritedEnvironment.capture(root.bin_directory)
    os.umask(0o077)
    os.chdir(root.path)
    _raise_open_file_limit()
    gevent.config.track_greenlet_tree = False
    configuration = _load_configuration(root, flags, ignores_errors=only_to_stop)
    with ExitStack() as stack:
        lock = stack.enter_context(hold_scheduler_lock(root))
        restart = _prepare_restart(root, flags, inherited, lock, only_to_stop=only_to_stop)
        with suppress(NotRunningError), Client(root):  # the Rust scheduler takes no lock
            raise build_already_running_error(root)
        redactor = Redactor(inherited.env)
        _configure_logging(root, redactor, quiet=quiet or only_to_stop)
        if bin_directory := pin_package(root, inherited.env):
            root.bin_directory = bin_directory
            inherited.env["PATH"] = os.pathsep.join([bin_directory, inherited.env["PATH"]])
        ledger = Ledger(root.database_file, writable=True)
        stack.callback(ledger.close)
        events = EventBus(ledger, redactor.redact_text)
        stack.callback(events.save_alerts)
        stack.callback(events.kill_greenlets)
        events.clear_alerts(AlertKind.SLURM)  # raised again if it is still true
        events.clear_alerts(AlertKind.CONFIG, CONFIG_PATH)
        server = _build_server(
            configuration, inherited, ledger, events, redactor, restart, is_stopping=only_to_stop
        )
        context = server.context
        scheduler = context.scheduler
        _install_signal_handlers(scheduler)
        job_watcher = JobDirectoryWatcher(scheduler, context.jobs, context.store)
        stack.callback(job_watcher.close)
        with ExitStack() as startup:
            startup.callback(server.close)
            events.retry_on_storage_error(context.store.ledger_file.append_missing_rows)
            context.workspaces.fifos.start_guard(root, inherited.env)
            report = context.workspaces.apply_tree(configuration.tree)
            scheduler.recover()
            context.sandboxes.recover(set(scheduler.hops))
            scheduler.start()
            events.retry_on_storage_error(context.backlogs.recover)
            events.spawn(server.notifier.run)
            rpc_server = RpcServer(
                root.socket_path, partial(handle_socket_request, context, server.spool)
            )
            stack.callback(rpc_server.close)
            server.spool.open()
            stack.callback(server.spool.close)
            # The server closes first, while waiting clients can still get their responses.
            stack.push(startup.pop_all())
        repairs = [lock.repair, rpc_server.repair]
        events.spawn(MaintenanceLoop(context, server.clock, server.guard, repairs, flags).run)
        events.spawn(server.spool.serve_forever)
        if not only_to_stop:
            events.spawn(job_watcher.serve_forever)
        yield context, report


def _load_configuration(
    root: Root, flags: Mapping[str, object], *, ignores_errors: bool
) -> _Configuration:
    try:
        if snapshot_fd := os.environ.pop(_SNAPSHOT_FD_VARIABLE, None):
            return _import_configuration(root, flags, int(snapshot_fd))
        return _Configuration(load_settings(root, flags), Tree(root), {})
    except SwarmError:
        if not ignores_errors:
            raise
        # A typo must not block a stop.
        return _Configuration(Settings(terminal="local"), Tree(root, bare=True), {})


def dispatch_offline(root: Root, request: Request) -> object:
    """Run one operation in a scheduler that starts no hop, and leaves running hops running."""
    with _open_server(root, {}, only_to_stop=True, quiet=True) as (context, _):
        gevent.sleep(0.05)  # hops that have exited meanwhile record their own outcomes first
        result = handle_request(context, request)
        while any(hop.task.has_ended for hop in context.scheduler.hops.values()):
            gevent.sleep(0.01)
        return result


def wait_until_stopped(scheduler: Scheduler) -> None:
    """Raise `SwarmError` if an essential greenlet crashes first."""
    gevent.wait([scheduler.stopped, scheduler.events.crashed], count=1)
    if scheduler.events.crashed.is_set():
        raise SwarmError(
            "the scheduler raised an internal error (see .onlyne/logs/swarm.log); "
            "`onlyne-swarm run` resumes and adopts the running hops"
        )


def _install_signal_handlers(scheduler: Scheduler) -> None:
    def stop(*, now: bool, is_shutdown: bool = False) -> None:
        with suppress(StorageError):  # the hops then continue, and the signal can be repeated
            scheduler.stop(now=now, is_shutdown=is_shutdown)

    handlers: dict[int, Callable[[], object]] = {
        signal.SIGINT: lambda: stop(now=scheduler.is_stopping),
        signal.SIGTERM: lambda: stop(now=True, is_shutdown=True),
        signal.SIGHUP: scheduler.stopped.set,
    }
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup
        del handlers[signal.SIGHUP]
    reset_inherited_signals()
    for signal_number, handler in handlers.items():
        gevent.signal_handler(signal_number, handler)


def _raise_open_file_limit() -> None:
    """Each workspace and running hop holds one or two descriptors. Hops get the original limit."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    for requested in _OPEN_FILE_LIMITS:
        limit = requested if hard_limit == resource.RLIM_INFINITY else min(requested, hard_limit)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, limit), hard_limit))
            return


def _is_stderr_writable(_: logging.LogRecord) -> bool:
    """A pipe that nobody reads, or a suspended terminal, must not block the scheduler."""
    return bool(select.select([], [sys.stderr], [], 0)[1])


class _LogFileHandler(WatchedFileHandler):
    """Recreates the log if it was deleted or replaced, unless `.onlyne/` is missing too."""

    @override
    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            with suppress(FileExistsError):
                os.mkdir(os.path.dirname(self.baseFilename))
            super().emit(record)


class _RedactingFormatter(logging.Formatter):
    """Redacts secrets in the message and in its traceback."""

    def __init__(self, redactor: Redactor, date_format: str | None = None) -> None:
        super().__init__("%(asctime)s %(message)s", date_format)
        self._redactor = redactor

    @override
    def format(self, record: logging.LogRecord) -> str:
        return self._redactor.redact_text(super().format(record))


def _configure_logging(root: Root, redactor: Redactor, *, quiet: bool) -> None:
    """Log warnings to the file and to stderr. A terminal also gets a line for each outcome."""
    os.makedirs(os.path.dirname(root.log_file), exist_ok=True)
    with open(root.log_file, "ab") as file:
        is_stderr = os.path.sameopenfile(file.fileno(), sys.stderr.fileno())
        if file.tell() > _MAX_LOG_BYTES and not is_stderr:
            os.replace(root.log_file, f"{root.log_file}.1")
    file_handler = _LogFileHandler(root.log_file, encoding="utf-8", errors="replace")
    file_handler.setLevel(logging.WARNING)
    file_handler.setFormatter(_RedactingFormatter(redactor))
    log.addHandler(file_handler)
    if not (is_stderr or quiet):
        stderr_handler = logging.StreamHandler()
        stderr_handler.addFilter(_is_stderr_writable)
        stderr_handler.setFormatter(_RedactingFormatter(redactor, "%H:%M:%S"))
        log.addHandler(stderr_handler)
    log.setLevel(logging.INFO if sys.stderr.isatty() else logging.WARNING)
    logging.raiseExceptions = False  # a full disk has its own alert
