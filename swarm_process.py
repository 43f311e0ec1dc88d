"""Child processes: spawning, watching and killing; launch scripts; checks; the orphan sweeper.

Every process is started and reaped here, because `gevent.subprocess` would reap all children of
the scheduler. In a hop's directory, the file `stderr` is created just before the agent starts, and
the file `exit` just after it exits. `main` kills the orphans that a runner process has adopted.
"""

import ctypes
import errno
import fcntl
import os
import re
import resource
import select
import shlex
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from glob import glob
from importlib.util import cache_from_source, source_hash
from itertools import count
from typing import TYPE_CHECKING, NamedTuple, cast
lazy from importlib.metadata import distributions

import gevent
import gevent.socket
import psutil
from gevent.event import AsyncResult, Event

from swarm_errors import SwarmError, UnavailableError, iterate_backoff, log
from swarm_paths import (
    CODE_DIRECTORY,
    Root,
    get_user_state_directory,
    is_networked,
    read_file,
    remove_file,
    write_file,
)
from swarm_runner import read_input_version
from swarm_text import encode_text, format_single_line

if TYPE_CHECKING:
    from swarm_isolation import IsolationSpec

# Processes

# Portable builds of Python, such as conda's, lack `os.pidfd_open` and `posix_spawn`'s `setsid`.
_SYS_PIDFD_OPEN = 434
_LIBC = ctypes.CDLL(None)


class Process:
    """A watched process. If it leads a process group, the group is killed when it exits."""

    def __init__(self, pid: int, *, is_child: bool) -> None:
        self.pid = pid
        self.exited = Event()
        self.exit_status: int | None = None  # known only for a child; negative for a signal
        self._is_child = is_child
        self._is_group_leader = is_child or _is_group_leader(pid)
        try:
            exit_fd, self._close_exit_fd = _open_exit_descriptor(pid)
        except OSError:  # an old kernel, no free descriptor, or the process has already exited
            gevent.spawn(self._poll_for_exit)
        else:
            self._watcher = gevent.get_hub().loop.io(exit_fd, 1)
            self._watcher.start(self._handle_exit_event)

    def send_signal(self, signal_number: int) -> None:
        """Signal the process, or its group if it leads one. Do nothing after it has exited."""
        if self.exited.is_set():
            return
        kill = os.killpg if self._is_group_leader else os.kill
        with suppress(ProcessLookupError, PermissionError):
            kill(self.pid, signal_number)

    def terminate(self, grace_s: float) -> None:
        """Send SIGTERM, then SIGKILL after `grace_s`, and wait for the exit. 0 skips SIGTERM."""
        if grace_s:
            self.send_signal(signal.SIGTERM)
            self.exited.wait(grace_s)
        self.send_signal(signal.SIGKILL)
        self.exited.wait()

    def _handle_exit_event(self) -> None:
        self._watcher.close()
        self._close_exit_fd()
        self._record_exit()

    def _poll_for_exit(self) -> None:
        intervals_s = iterate_backoff(initial_s=0.003, max_s=0.5, factor=1.5)
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                gevent.sleep(next(intervals_s))
        self._record_exit()

    def _record_exit(self) -> None:
        if self._is_group_leader:  # before reaping, while the pid cannot be reused
            self.send_signal(signal.SIGKILL)
        if self._is_child:
            _, wait_status = os.waitpid(self.pid, 0)
            self.exit_status = os.waitstatus_to_exitcode(wait_status)
        self.exited.set()


def _is_group_leader(pid: int) -> bool:
    try:
        return os.getpgid(pid) == pid
    except ProcessLookupError:
        return False


def _open_exit_descriptor(pid: int) -> tuple[int, Callable[[], None]]:
    """Return a descriptor that becomes readable when `pid` exits, and a function to close it."""
    if sys.platform == "linux":
        fd = _LIBC.syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0)))
        if fd < 0:
            raise OSError(f"pidfd_open failed for pid {pid}")
        return fd, lambda: os.close(fd)
    queue = select.kqueue()
    queue.control([select.kevent(pid, select.KQ_FILTER_PROC, fflags=select.KQ_NOTE_EXIT)], 0)
    return queue.fileno(), queue.close


def reset_inherited_signals() -> None:
    """Keep children from inheriting signals that `nohup` or `&` ignored or blocked.

    An ignored signal stays ignored across exec, but one with a no-op handler is reset. Call this
    before installing gevent signal handlers, which the `signal` module cannot see.
    """
    for signal_number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):
        if signal.getsignal(signal_number) == signal.SIG_IGN:
            signal.signal(signal_number, lambda *_: None)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def spawn_process(
    argv: Sequence[str],
    env: Mapping[str, str],
    stdio: Sequence[int | None] = (None, None, None),
    umask: int = -1,
) -> Process:
    """Start `argv` in a new session. None in `stdio` means /dev/null; `umask` -1 inherits."""
    stdin, stdout, stderr = (subprocess.DEVNULL if fd is None else fd for fd in stdio)
    child = subprocess.Popen(
        argv,
        env=env,
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        close_fds=False,  # all our descriptors are close-on-exec, and there may be thousands
        start_new_session=True,
        umask=umask,
    )
    child.returncode = 0  # keeps Popen from reaping the child
    return Process(child.pid, is_child=True)


def adopt_process(pid: int, process_marker: str) -> Process | None:
    """Watch `pid` if its command line has `process_marker`. Return None if it exited or is reused."""
    with suppress(psutil.Error):
        if any(process_marker in argument for argument in psutil.Process(pid).cmdline()):
            return Process(pid, is_child=False)
    return None


# Helper commands

_CLEANUP_GRACE_S = 0.5  # on SIGTERM, git removes its lock files
_STDERR_POLL_INTERVAL_S = 0.1
_STDERR_SCAN_BYTES = 2**16


class CommandResult(NamedTuple):
    exit_status: int
    stdout: str
    stderr: str


def locate_program(program: str, env: Mapping[str, str], hint: str = "install it") -> str:
    """Return the absolute path of `program` on the PATH of `env`.

    Raise `SwarmError` if it cannot be executed. `hint` is the fix for a missing program.
    """
    if path := shutil.which(program, path=env.get("PATH", os.defpath)):
        return os.path.abspath(path)
    if "/" not in program:
        raise SwarmError(f"{program} is not on the scheduler's PATH; {hint}")
    if os.path.isfile(program):
        raise SwarmError(f"{program} is not executable; run chmod +x on it")
    raise SwarmError(f"{program} does not exist; {hint}")


def run_command(
    argv: Sequence[str],
    env: Mapping[str, str],
    *,
    stdin: bytes | Callable[[], bytes] = b"",
    timeout_s: float | None = 60,
    abort_on_stderr: bytes | None = None,
    umask: int = -1,
) -> CommandResult:
    """Run `argv` to completion and capture its output, without blocking other greenlets.

    If `stdin` is a function, it is called while the command starts. The command is killed as soon
    as its stderr contains `abort_on_stderr`. Raise `UnavailableError` if it exceeds `timeout_s`,
    and `SwarmError` if the program is missing.
    """
    program = locate_program(argv[0], env)
    with ExitStack() as stack:
        stdout_file = stack.enter_context(tempfile.TemporaryFile())
        stderr_file = stack.enter_context(tempfile.TemporaryFile())
        stdin_fd = None
        if callable(stdin):
            reader, writer = map(stack.enter_context, gevent.socket.socketpair())
            stdin_fd = reader.fileno()
            os.set_blocking(stdin_fd, True)
        elif stdin:
            stdin_file = stack.enter_context(tempfile.TemporaryFile())
            stdin_file.write(stdin)
            stdin_file.seek(0)
            stdin_fd = stdin_file.fileno()
        stdio = (stdin_fd, stdout_file.fileno(), stderr_file.fileno())
        process = spawn_process([program, *argv[1:]], env, stdio, umask)
        try:
            with gevent.Timeout(timeout_s, False):
                if callable(stdin):
                    reader.close()
                    content = stdin()
                    with suppress(ConnectionError):  # the exit status tells why
                        writer.sendall(content)
                    writer.close()
                if abort_on_stderr:
                    _kill_on_stderr_match(process, stderr_file.fileno(), abort_on_stderr)
                process.exited.wait()
            has_timed_out = not process.exited.is_set()
        finally:
            process.terminate(_CLEANUP_GRACE_S)
        if has_timed_out:
            raise UnavailableError(
                f"{argv[0]} timed out after {timeout_s:g} s; check that it works"
            )
        stdout_file.seek(0)
        stderr_file.seek(0)
        assert process.exit_status is not None
        return CommandResult(
            process.exit_status, os.fsdecode(stdout_file.read()), os.fsdecode(stderr_file.read())
        )


@contextmanager
def run_in_background[T](function: Callable[[], T]) -> Iterator[Callable[[], T]]:
    """Call `function` in another greenlet, which is killed at the end of the block.

    Yield a function that waits for the call, and returns its result or raises its error.
    """
    result: AsyncResult[T] = AsyncResult()

    def call() -> None:
        try:
            result.set(function())
        except Exception as error:
            result.set_exception(error)

    runner = gevent.spawn(call)
    try:
        yield lambda: cast(T, result.get())
    finally:
        runner.kill()


def _kill_on_stderr_match(process: Process, stderr_fd: int, text: bytes) -> None:
    while not process.exited.wait(_STDERR_POLL_INTERVAL_S):
        if text in os.pread(stderr_fd, _STDERR_SCAN_BYTES, 0):
            process.terminate(0)


def get_program_version(
    program: str, env: Mapping[str, str], hint: str, flag: str = "--version"
) -> str:
    """Return the output of `program flag` as one line, or raise `SwarmError` with `hint`."""
    result = run_command([locate_program(program, env, hint), flag], env, timeout_s=30)
    if result.exit_status:
        last_line = format_single_line(result.stderr.strip().rpartition("\n")[2], 120)
        cause = last_line or f"exit {result.exit_status}"
        raise SwarmError(f"`{program} {flag}` failed ({cause}); {hint}")
    return format_single_line(result.stdout, 60)


# The package's own files

_PACKAGE_PATTERNS = ("onlyne_swarm.py", "swarm_*.py", "swarm_data/**")
_DISTRIBUTION_NAME = "onlyne-swarm"
_RUNTIME_EXTRAS = ("llm", "mcp")
_REQUIREMENT = re.compile(r"(?P<name>[\w.-]+) *(?:\[(?P<extras>.*?)\])?")
_EXTRA_MARKER = re.compile(r"extra *== *.([\w.-]+)")
_UNUSED_SNAPSHOT_LIFETIME_S = 24 * 3600  # a hop can outlive the scheduler that started it
_code_directories = [CODE_DIRECTORY]  # in the order of preference


def pin_package(root: Root, env: Mapping[str, str]) -> str | None:
    """Use a snapshot of this package from now on, so that an upgrade changes no running scheduler.

    The snapshot is in the user's state directory, or in `root` if other hosts may run its hops. If
    it cannot be written, or is deleted, the installed files are used. It includes the libraries
    that are installed in the same directory as this package.

    Return a directory in the snapshot for the commands of `root`, or None unless that is outside `root`.
    """
    parent_directory = f"{get_user_state_directory(env)}/code"
    if is_networked(root.state_directory):
        parent_directory = f"{root.state_directory}/code"
    names = _list_package_files(_PACKAGE_PATTERNS)
    try:
        statuses = [os.stat(f"{CODE_DIRECTORY}/{name}") for name in names]
        installed_versions = sorted(glob("*.dist-info", root_dir=CODE_DIRECTORY))
        version = [CODE_DIRECTORY, names, [(s.st_size, s.st_ctime_ns) for s in statuses]]
        directory = f"{parent_directory}/{_compute_digest(version, installed_versions)}"
        if not os.path.isdir(directory):
            _create_snapshot(directory, names, _list_library_files() if installed_versions else [])
        os.utime(directory)
        fcntl.flock(os.open(directory, os.O_RDONLY), fcntl.LOCK_SH)  # held until this process exits
    except OSError as error:
        log.warning("an upgrade would affect this scheduler; cannot copy its code: %s", error)
        return None
    _code_directories.insert(0, directory)
    sys.path.insert(0, directory)
    _redirect_loaded_packages(directory)
    _remove_unused_snapshots(parent_directory)
    if directory.startswith(f"{root.path}/") or os.pathsep in directory:
        return None
    return f"{directory}/bin/{_compute_digest(root.path)}"


def _compute_digest(*values: object) -> str:
    return source_hash(ascii(values).encode()).hex()  # `hashlib` would load 4 MB of OpenSSL


def _redirect_loaded_packages(snapshot_directory: str) -> None:
    """Make the packages that are already imported load their other modules from the snapshot."""
    for module in list(sys.modules.values()):
        # `getattr` could run a module's `__getattr__`.
        search_path = getattr(module, "__dict__", {}).get("__path__")
        if isinstance(search_path, list) and search_path:
            relative_path = search_path[0].removeprefix(f"{CODE_DIRECTORY}/")
            snapshot_path = f"{snapshot_directory}/{relative_path}"
            if relative_path != search_path[0] and os.path.isdir(snapshot_path):
                search_path.insert(0, snapshot_path)


def _list_library_files() -> list[str]:
    """Return the files in `CODE_DIRECTORY` of this package's direct and indirect requirements."""
    names: set[str] = set()
    visited = set()
    pending = [(_DISTRIBUTION_NAME, extra) for extra in _RUNTIME_EXTRAS]
    while pending:
        distribution_name, extra = requirement_key = pending.pop()
        if requirement_key in visited:
            continue
        visited.add(requirement_key)
        for distribution in distributions(name=distribution_name, path=[CODE_DIRECTORY]):
            if distribution_name != _DISTRIBUTION_NAME:
                names.update(map(str, distribution.files or ()))
            for requirement in distribution.requires or ():
                required_extras = _EXTRA_MARKER.findall(requirement)
                match = _REQUIREMENT.match(requirement)
                if match and (not required_extras or extra in required_extras):
                    extras = (match["extras"] or "").split(",")
                    pending += ((match["name"], name.strip()) for name in extras)
    names |= {cache_from_source(name) for name in names if name.endswith(".py")}
    return [
        name
        for name in names
        if not name.startswith(("..", "/")) and os.path.isfile(f"{CODE_DIRECTORY}/{name}")
    ]


def _list_package_files(patterns: Sequence[str]) -> list[str]:
    names = (
        name
        for pattern in patterns
        for name in glob(pattern, root_dir=CODE_DIRECTORY, recursive=True, include_hidden=True)
    )
    return sorted(name for name in names if os.path.isfile(f"{CODE_DIRECTORY}/{name}"))


def _create_snapshot(directory: str, names: Sequence[str], library_names: Sequence[str]) -> None:
    """Copy the files `names`. Link `library_names`, which an installer replaces but never edits."""
    temporary_directory = f"{directory}.{os.urandom(4).hex()}"
    bytecode_pattern = f"__pycache__/swarm_*.{sys.implementation.cache_tag}.pyc"
    try:
        for name in [*names, *_list_package_files([bytecode_pattern])]:
            os.makedirs(os.path.dirname(f"{temporary_directory}/{name}"), exist_ok=True)
            # Bytecode stays valid only if the source's modification time is kept.
            shutil.copy2(f"{CODE_DIRECTORY}/{name}", f"{temporary_directory}/{name}")
        for subdirectory in set(map(os.path.dirname, library_names)):
            os.makedirs(f"{temporary_directory}/{subdirectory}", exist_ok=True)
        for name in library_names:
            paths = (f"{CODE_DIRECTORY}/{name}", f"{temporary_directory}/{name}")
            try:
                os.link(*paths)
            except OSError:  # another filesystem, or another user's file
                shutil.copy2(*paths)
        os.rename(temporary_directory, directory)
    except OSError:
        shutil.rmtree(temporary_directory, ignore_errors=True)
        if not os.path.isdir(directory):  # another scheduler may have created it first
            raise


def _remove_unused_snapshots(parent_directory: str) -> None:
    for name in os.listdir(parent_directory):
        with suppress(OSError):
            fd = os.open(f"{parent_directory}/{name}", os.O_RDONLY)
            try:
                if time.time() - os.fstat(fd).st_mtime > _UNUSED_SNAPSHOT_LIFETIME_S:
                    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(f"{parent_directory}/{name}")
            finally:
                os.close(fd)


def list_code_directories() -> list[str]:
    """Return the snapshot of this package, if there is one, and then its installation."""
    return list(_code_directories)


def locate_package_file(name: str) -> str:
    """Return the path of the file `name` of this package, preferring its snapshot."""
    paths = [f"{directory}/{name}" for directory in _code_directories]
    return next(filter(os.path.exists, paths), paths[-1])


def build_python_command(module: str) -> list[str]:
    """Return an argv that runs `module.main()` with this process's `sys.path`, in any environment."""
    search_path = list(dict.fromkeys([*_code_directories, *map(os.path.abspath, sys.path)]))
    code = f"import sys; sys.path[:] = {search_path!a}; from {module} import main; sys.exit(main())"
    return [sys.executable, "-IS", "-c", code]


# Launching a hop

# These identify another hop, terminal or agent session. Some make a nested agent exit at once.
_SESSION_VARIABLE = re.compile(
    r"ONLYNE_SWARM_.*|ONLYNE_TERMINAL_HANDLE|ORCA_(TERMINAL_HANDLE|TAB_ID|PANE_KEY)|AI_AGENT"
    r"|CLAUDECODE|CLAUDE_(PID|EFFORT)"
    r"|CLAUDE_CODE_(ENTRYPOINT|EXECPATH|SSE_PORT|(CHILD|MESSAGING|STARTER)_.*|SESSION_(ID|ATTENDED))"
    r"|CODEX_(CI|SANDBOX.*|(SESSION|THREAD|TOOL_CALL)_ID)|GEMINI_CLI(_IN_SHELL)?"
    r"|OPENCODE(_PID)?|PI_(CODING_AGENT|SESSION_(ID|FILE)|MODEL|PROVIDER|REASONING_LEVEL)"
)
# These would point git in a sandbox at the user's repository, or change how it parses paths.
GIT_VARIABLE = re.compile(
    r"GIT_(DIR|WORK_TREE|INDEX_FILE|COMMON_DIR|OBJECT_DIRECTORY|\w+_PATHSPECS)"
)
_PATH_VARIABLES = ("HIVE_JOBS_DIR", "HIVE_EXEC_PY")


class InheritedEnvironment(NamedTuple):
    """The process attributes that a hop inherits from the shell that started the scheduler."""

    env: dict[str, str]
    umask: int
    open_file_limit: int

    @classmethod
    def capture(cls, bin_directory: str) -> InheritedEnvironment:
        """Read this process's attributes, make paths absolute, and put `bin_directory` on PATH."""
        env = {
            name: value
            for name, value in os.environ.items()
            if not _SESSION_VARIABLE.fullmatch(name) and not GIT_VARIABLE.fullmatch(name)
        }
        directories = map(os.path.abspath, env.get("PATH", os.defpath).split(os.pathsep))
        env["PATH"] = os.pathsep.join([bin_directory, *directories])
        for name in _PATH_VARIABLES:
            if path := env.get(name):
                env[name] = os.path.abspath(os.path.expanduser(path))
        umask = os.umask(0o077)  # the umask can be read only by setting it
        os.umask(umask)
        open_file_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        return cls(env, umask, open_file_limit)


class LaunchSpec(NamedTuple):
    """Everything that a terminal needs to start a hop's agent."""

    argv: list[str]
    cwd: str
    env: dict[str, str]  # overrides `InheritedEnvironment.env`
    hop_directory: str
    title: str
    stdin: str  # a file name in `hop_directory`; if empty, stdin and stdout stay on the terminal
    input_version: tuple[int, ...] = ()  # see `read_input_version`; () if there is no prompt
    unsynced_path: str = ""  # a file that a session with `can_sync` flushes before the start


def build_launch_script(
    launch: LaunchSpec, inherited: InheritedEnvironment, prologue: str, epilogue: str
) -> bytes:
    """Return a shell script that runs `prologue`, the agent, and then `epilogue`.

    `epilogue` runs directly after the exit status, `$status`, is written to the file `exit`. Both run
    in the hop's directory, which follows a moved root, and is recreated if it was deleted. The
    script is one compound command, so a truncated copy runs nothing.

    Raise `OSError` if the hop's directory was replaced after `launch` was prepared.
    """
    if read_input_version(launch.hop_directory) != launch.input_version:
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE), launch.hop_directory)
    redirection = f"<>{launch.stdin} >stdout" if launch.stdin else ""
    exports = shlex.join(f"{name}={value}" for name, value in launch.env.items())
    open_file_limit = inherited.open_file_limit if inherited.open_file_limit > 0 else "unlimited"
    hop_directory = shlex.quote(launch.hop_directory)
    root_path = shlex.quote(launch.env.get("ONLYNE_SWARM_ROOT", "/"))
    restore_stdout = "cp /dev/fd/1 stdout" if launch.stdin else ""
    return os.fsencode(f"""{{
trap : INT QUIT TERM USR1 USR2
umask 077
cd {hop_directory} || exit
{prologue}
export {exports}
exec {redirection} 2>stderr 9<{root_path}
umask {inherited.umask:03o}
ulimit -S -n {open_file_limit}
(cd {shlex.quote(launch.cwd)} && exec {shlex.join(launch.argv)}) 8>&- 9<&-
status=$?
umask 077
if ! [ stderr -ef {hop_directory}/stderr ] && [ {root_path} -ef /dev/fd/9 ]; then
mkdir -p {hop_directory} && cd {hop_directory} && cp /dev/fd/2 stderr
{restore_stdout}
fi
echo $status >exit
{epilogue}
exit $status
}}
""")


def read_exit_status(hop_directory: str) -> int | None:
    """Return the agent's recorded exit status, or None if none is recorded."""
    content = (read_file(f"{hop_directory}/exit", 16) or b"").strip()
    return int(content) if content.isdigit() else None


def has_never_started(hop_directory: str) -> bool:
    """Return True if the hop was prepared and its agent did not start; False if that is unknown."""
    was_prepared = os.path.exists(f"{hop_directory}/prompt.md")
    return was_prepared and not os.path.exists(f"{hop_directory}/stderr")


def reset_hop_directory(hop_directory: str) -> None:
    """Remove the results of an earlier start, and rotate its logs to `stdout.1` and so on."""
    for name in ("exit", "result.json", "partial.json"):
        remove_file(f"{hop_directory}/{name}")
    for name in ("stdout", "stderr", "progress.jsonl", "session"):
        log_path = f"{hop_directory}/{name}"
        if os.path.exists(log_path):
            rotated_paths = (f"{log_path}.{number}" for number in count(1))
            os.replace(log_path, next(path for path in rotated_paths if not os.path.exists(path)))


# Checks


class Check(NamedTuple):
    """A command, such as a project's tests, that must exit with status 0 within a timeout."""

    argv: Sequence[str]
    cwd: str
    env: dict[str, str]  # overrides the environment of the host where it runs
    log_path: str
    timeout_s: float
    isolation: IsolationSpec | None = None


class CheckResult(NamedTuple):
    exit_status: int | None  # None if the command did not start or did not finish
    error: str | None = None  # why there is no exit status

    def describe(self, argv: Sequence[str]) -> str:
        """Return a sentence that states how the command `argv` ended."""
        return f"`{shlex.join(argv)}` {self.error or f'exited {self.exit_status}'}"


def run_check(
    check: Check,
    inherited_env: Mapping[str, str],
    umask: int,
    build_wrapper: Callable[[], list[str]] | None = None,
) -> CheckResult:
    """Run `check.argv` in `check.cwd`, writing stdout and stderr to `check.log_path`.

    `check.env` overrides `inherited_env`. The process group is killed after `check.timeout_s`.
    `build_wrapper` returns the argv prefix that `check.isolation` needs.
    """
    assert build_wrapper or not check.isolation
    env = {**inherited_env, **check.env}
    program, *arguments = check.argv
    if "/" in program:
        program = os.path.join(check.cwd, program)
    os.makedirs(os.path.dirname(check.log_path), exist_ok=True)
    try:
        program = locate_program(program, env)
    except SwarmError as error:
        write_file(check.log_path, encode_text(f"{error}\n"))
        return CheckResult(None, "could not start")
    if "TMPDIR" in check.env:
        create_private_directory(check.env["TMPDIR"])
    wrapper = build_wrapper() if build_wrapper else []
    argv = ["/bin/sh", "-c", 'cd "$0" && exec "$@"', check.cwd, *wrapper, program, *arguments]
    with open(check.log_path, "wb") as log_file:
        process = spawn_process(argv, env, (None, log_file.fileno(), log_file.fileno()), umask)
    try:
        has_exited = process.exited.wait(check.timeout_s)
    finally:
        process.terminate(0)
    if not has_exited:
        return CheckResult(None, f"exceeded verify_timeout_s ({check.timeout_s:g} s)")
    return CheckResult(process.exit_status)


def create_private_directory(path: str) -> None:
    """Create `path` in a world-writable parent. Raise `SwarmError` if another user owns it."""
    os.makedirs(path, 0o700, exist_ok=True)
    status = os.lstat(path)
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
        raise SwarmError(f"the temporary directory {path} belongs to another user; remove it")


def invalidate_file_cache(directory: str, env: Mapping[str, str]) -> None:
    """Drop what this host has cached about the files in `directory`, which another host writes.

    Opening a file does that on NFS. A newer `stat` can request it on any filesystem.
    """
    script = 'head -qc0 "$@"; stat --cached=never --printf= "$@"'
    argv = ["find", directory, "-type", "f", "-exec", "sh", "-c", script, "sh", "{}", "+"]
    run_command(argv, env, timeout_s=None)


# Orphans

# A sweep reads every process, so the delay after one is a multiple of its duration.
_SWEEP_DELAY_FACTOR = 50
_MIN_SWEEP_DELAY_S = 0.1
_MAX_SWEEP_DELAY_S = 5.0
_MAX_REQUESTED_SWEEP_DELAY_S = 1.0
_MAX_SCANS_PER_SWEEP = 200
_TRACKING_INTERVAL_S = 1.0
_SWARM_PROGRAMS = ("onlyne-swarm", "onlyne_swarm", "onlyne_swarm.py", "onlyne")
_MULTIPLEXER_NAMES = ("tmux: server", "tmux", "screen", "SCREEN")


class Sweeper:
    """Kills orphans: processes that left a hop's group, but have its task id in their environment.

    The descendants of an orphan are killed too, whatever their environment.
    `on_swept` is called with each batch of task ids that has no orphans left.
    """

    def __init__(self, root: Root, on_swept: Callable[[list[str]], object]) -> None:
        self.idle = Event()
        self.idle.set()
        self._root = root
        self._on_swept = on_swept
        self._pending_task_ids: list[str] = []
        self._task_added = Event()
        self._sweep_requested = Event()

    def add(self, task_id: str) -> None:
        """Include `task_id` in the next batch."""
        self._pending_task_ids.append(task_id)
        self.idle.clear()
        self._task_added.set()

    def request_sweep(self) -> None:
        """Shorten the delay before the next batch."""
        self._sweep_requested.set()

    def run(self) -> None:
        """Sweep batches until the greenlet is killed."""
        while self._task_added.wait():
            self._task_added.clear()
            self._sweep_requested.clear()
            task_ids = self._pending_task_ids
            self._pending_task_ids = []
            started_at = time.monotonic()
            self.sweep(set(task_ids))
            duration_s = time.monotonic() - started_at
            self._on_swept(task_ids)
            if not self._pending_task_ids:
                self.idle.set()
            gevent.sleep(min(duration_s, _MAX_REQUESTED_SWEEP_DELAY_S))
            delay_s = max(_MIN_SWEEP_DELAY_S, duration_s * _SWEEP_DELAY_FACTOR)
            self._sweep_requested.wait(min(delay_s, _MAX_SWEEP_DELAY_S))

    def sweep(self, task_ids: Collection[str]) -> None:
        """Kill the orphans of `task_ids` now, rescanning because one may fork before it is killed."""
        for _ in range(_MAX_SCANS_PER_SWEEP):
            try:
                if self._kill_orphans(task_ids) == 0:
                    return
            except OSError:  # temporarily out of descriptors
                gevent.sleep(0.1)
            gevent.sleep(0.005)

    def _kill_orphans(self, task_ids: Collection[str]) -> int:
        """Scan all processes once, and return how many were killed."""
        orphans = []
        for candidate in psutil.process_iter():
            if candidate.pid % 8 == 0:
                gevent.sleep(1e-6)  # unlike 0, this lets the event loop poll for I/O
            with suppress(psutil.Error):
                env = candidate.environ()
                task_id = env.get("ONLYNE_SWARM_TASK", "")
                if task_id not in task_ids or not self._is_own_process(env):
                    continue
                # `process_iter` may have cached an earlier process with the same pid.
                process = psutil.Process(candidate.pid)
                if not _is_shared_server(process, task_id):
                    orphans.append(process)
        if orphans:
            _kill_trees(orphans)
        return len(orphans)

    def _is_own_process(self, env: Mapping[str, str]) -> bool:
        """A copy of a swarm has the same task ids, and may have a former path of the original."""
        if self._root.swarm_id and "ONLYNE_SWARM_ID" in env:
            return env["ONLYNE_SWARM_ID"] == self._root.swarm_id
        return env.get("ONLYNE_SWARM_ROOT", self._root.path) == self._root.path


def _map_children() -> dict[int, list[psutil.Process]]:
    children = defaultdict(list)
    for pid in psutil.pids():
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            children[process.ppid()].append(process)
    return children


def _collect_trees(
    roots: Iterable[psutil.Process], children: Mapping[int, list[psutil.Process]]
) -> set[psutil.Process]:
    """Return `roots` and their descendants, without shared servers and what those started."""
    collected: set[psutil.Process] = set()
    pending = list(roots)
    while pending:
        process = pending.pop()
        with suppress(psutil.Error):
            is_alive = process.is_running() and process.status() != psutil.STATUS_ZOMBIE
            if is_alive and process not in collected and not _is_server(process):
                collected.add(process)
                pending += children.get(process.pid, [])
    return collected


def _kill_trees(roots: Iterable[psutil.Process]) -> None:
    _kill_processes(_collect_trees(roots, _map_children()))


def _kill_processes(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def main() -> int:
    """Kill the other descendants of this process's parent, `sys.argv[1]`, except shared servers."""
    runner_pid = os.getppid()
    if runner_pid != int(sys.argv[1]):  # it has exited, and the new parent has other children
        return 1
    for _ in range(_MAX_SCANS_PER_SWEEP):
        children = _map_children()
        siblings = (child for child in children[runner_pid] if child.pid != os.getpid())
        orphans = _collect_trees(siblings, children)
        if not orphans:
            break
        _kill_processes(orphans)
    return 0


class DescendantTracker:
    """Finds orphans by ancestry, where a `Sweeper` cannot read their environment.

    Since macOS 11, that of Apple's own programs reads as empty. An orphan loses its parent, so the
    descendants of each watched process are recorded while it runs.
    """

    def __init__(self, interval_s: float = _TRACKING_INTERVAL_S) -> None:
        self._interval_s = interval_s
        self._descendants: dict[int, set[psutil.Process]] = {}  # by the pid of a watched process
        self._loop: gevent.Greenlet[[], None] | None = None

    def watch(self, pid: int) -> None:
        self._descendants[pid] = set()
        if not self._loop:  # a greenlet is false once it has ended
            self._loop = gevent.spawn(self._run_loop)

    def kill_descendants(self, pid: int) -> None:
        """Kill the recorded descendants of `pid`, and stop watching it."""
        if survivors := [p for p in self._descendants.pop(pid, ()) if p.is_running()]:
            _kill_trees(survivors)

    def _run_loop(self) -> None:
        while self._descendants:
            gevent.sleep(self._interval_s)
            children = _map_children()
            for pid, known in self._descendants.items():
                self._descendants[pid] = _collect_trees([*known, *children.get(pid, [])], children)


def find_task_process(task_id: str) -> int | None:
    """Return the pid of the oldest process with `task_id` in its environment, or None."""
    processes = [
        process
        for process in psutil.process_iter(["environ", "create_time"])
        if (process.info["environ"] or {}).get("ONLYNE_SWARM_TASK") == task_id
    ]
    if not processes:
        return None
    return min(processes, key=lambda process: process.info["create_time"]).pid


def _is_shared_server(process: psutil.Process, task_id: str) -> bool:
    """Return whether `process` is, or descends from, a server that the hop `task_id` started.

    Such a server has other clients too, so it must outlive the hop.
    """
    for ancestor in [process, *process.parents()]:
        with suppress(psutil.Error):
            if ancestor.environ().get("ONLYNE_SWARM_TASK") == task_id and _is_server(ancestor):
                return True
    return False


def _is_server(process: psutil.Process) -> bool:
    argv = [os.path.basename(argument) for argument in process.cmdline()]
    program = argv[0] if argv else ""
    if program.lower().startswith("python"):
        program = next((argument for argument in argv[1:] if not argument.startswith("-")), "")
    if program in _SWARM_PROGRAMS:
        return "run" in argv
    return process.name() in _MULTIPLEXER_NAMES and not process.terminal()
