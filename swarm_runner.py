"""The runner processes of the terminal `local`, which start agents and record their exits.

Run as a script with the arguments `umask open_file_limit process_marker killer_argv...`, this is a
fork server: it forks a runner for each socket that arrives on stdin. A runner runs one agent at a
time, in a process group that it leads, and records the exit even if the scheduler is gone. Reusing
it saves each hop the start of a wrapper process, which would cost more than the rest of the
scheduling. Each running hop has a copy of this process, so it imports as little as possible.

On Linux a runner adopts the agent's orphans. If any is left outside the group, it runs `killer_argv`.
SIGALRM makes it kill the agent, which SIGKILL would do without that clean-up.

A runner sends its pid, and then one line for each launch request:

    exited STATUS      the exit status is also in the hop's file `exit`; the runner is reusable
    final STATUS       that file could not be written, or there were orphans; the runner exits
    error ERRNO        the agent did not start, and can be retried later; the runner exits

A SIGTERM or SIGALRM that arrives before the agent has started, as during a slow sync, prevents that.

With the single argument `fifos`, the script is instead the *FIFO guard*: see `guard_fifos`.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import errno
import marshal
import os
import resource
import sys
lazy import fcntl
lazy import termios
lazy import time

if sys.platform == "linux":
    import _ctypes

# These are sent to the whole group for the agent. The runner must survive to record its exit.
_IGNORED_SIGNALS = [
    getattr(_signal, f"SIG{name}") for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2")
]
_SIGNALS_RESET_FOR_AGENT = (*_IGNORED_SIGNALS, _signal.SIGPIPE, _signal.SIGXFSZ)
_CREATE_FLAGS = os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW  # an agent may leave a symlink
_TRANSIENT_ERRNOS = (
    errno.EAGAIN,
    errno.ENOMEM,
    errno.EMFILE,
    errno.ENFILE,
    errno.ENOSPC,
    errno.EDQUOT,
)
_PR_SET_CHILD_SUBREAPER = 36
_NOT_EXECUTABLE_STATUS = 126  # as in a shell

# A FIFO's journal is a file in its directory: this header, and then bytes that were read from it.
JOURNAL_NAME = "journal"
JOURNAL_INODE_FIELD = slice(0, 8)  # the journal's own inode, which differs in a copy
JOURNAL_STORED_FIELD = slice(8, 16)  # the number of bytes after the header that are in the ledger
JOURNAL_STATE_FIELD = slice(16, 17)  # one of the three states below
JOURNAL_HEADER_BYTES = 17
JOURNAL_OPEN = b"\0"  # a writer may not have finished the last message
JOURNAL_COMPLETE = b"\1"  # no writer remained
JOURNAL_TRUNCATED = b"\2"  # bytes were read from the FIFO, but not appended
_WRITER_TIMEOUT_S = 1.0
_WRITER_POLL_INTERVAL_S = 0.002

_agent_pids: list[int] = []  # the running agent, if there is one
_stop_signals: list[int] = []  # those received since the last agent exited


def main() -> None:
    if sys.argv[1] == "fifos":
        guard_fifos()
        return
    os.umask(int(sys.argv[1]))
    soft_limit = int(sys.argv[2])
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard_limit == resource.RLIM_INFINITY or soft_limit <= hard_limit:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))
    fork_runners()


def fork_runners() -> None:
    """Fork a runner for each descriptor that arrives on stdin, until EOF."""
    control_socket = _socket.socket(fileno=0)
    _signal.signal(_signal.SIGCHLD, _signal.SIG_IGN)
    while ancillary_data := control_socket.recvmsg(1, _socket.CMSG_LEN(4))[1]:
        connection_fd = int.from_bytes(ancillary_data[0][2], sys.byteorder)
        try:
            if os.fork() == 0:
                serve_launches(connection_fd)
        except OSError:  # the scheduler reads EOF from the connection, and retries later
            pass
        os.close(connection_fd)


def serve_launches(connection_fd: int) -> None:
    """Run each launch request from `connection_fd`, and exit the process at EOF. Never returns."""
    try:
        server_group_id = os.getpgrp()
        os.dup2(1, 0)  # replaces the control socket with /dev/null
        os.set_inheritable(connection_fd, False)
        _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)
        for signal_number in _IGNORED_SIGNALS:
            _signal.signal(signal_number, _signal.SIG_IGN)
        _signal.signal(_signal.SIGTERM, lambda number, _: _stop_signals.append(number))
        _signal.signal(_signal.SIGALRM, lambda *_: kill_agent(server_group_id))
        adopt_orphans()
        os.setpgid(0, 0)
        os.write(connection_fd, b"%d\n" % os.getpid())
        with open(connection_fd, "rb") as requests:
            while size_prefix := requests.read(4):
                request = marshal.loads(requests.read(int.from_bytes(size_prefix, "big")))
                report_kind, code = run_agent(*request)
                kill_group_members(server_group_id)
                if reap_children():
                    kill_orphans()
                    report_kind = b"final" if report_kind == b"exited" else report_kind
                else:
                    os.setpgid(0, 0)
                _stop_signals.clear()
                os.write(connection_fd, b"%s %d\n" % (report_kind, code))
                if report_kind != b"exited":
                    return
    finally:
        kill_process_group()
        os._exit(0)


def adopt_orphans() -> None:
    """Become the parent of every descendant whose own parent exits."""
    if sys.platform == "linux":
        prctl = _ctypes.dlsym(_ctypes.dlopen(None), "prctl")  # type: ignore[arg-type]
        _ctypes.call_function(prctl, (_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0))


def kill_group_members(other_group_id: int) -> None:
    """Leave this process's own group, preferably for `other_group_id`, and kill its members."""
    try:
        os.setpgid(0, other_group_id)
    except PermissionError:  # that group has ended; an unreaped child provides a new one
        child_pid = os.posix_spawn("/bin/sh", ["sh", "-c", ":"], {}, setpgroup=0)
        os.setpgid(0, child_pid)
        os.waitpid(child_pid, 0)
    kill_process_group()


def kill_agent(other_group_id: int) -> None:
    """Kill the group, and the agent even if it has its own group, as under `timeout`."""
    _stop_signals.append(_signal.SIGALRM)
    kill_group_members(other_group_id)
    for pid in _agent_pids:
        try:  # noqa: SIM105 (avoids importing contextlib)
            os.kill(pid, _signal.SIGKILL)
        except OSError:
            pass


def reap_children() -> bool:
    """Reap the killed group and other exited children. Return whether a child is still running."""
    try:
        while True:
            os.waitpid(-os.getpid(), 0)
    except ChildProcessError:
        pass
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def kill_orphans() -> None:
    killer_argv = [*sys.argv[4:], str(os.getpid())]
    try:
        os.waitpid(os.posix_spawn(killer_argv[0], killer_argv, {}), 0)
    except OSError:  # the scheduler's sweep still finds those that kept their environment
        return


def wait_for_agent(pid: int) -> int:
    """Return the wait status of `pid`, reaping the orphans that exit before it."""
    _agent_pids.append(pid)
    while True:
        exited_pid, wait_status = os.wait()
        if exited_pid == pid:
            _agent_pids.clear()
            return wait_status


def kill_process_group() -> None:
    """Kill the group whose id is this process's pid."""
    try:  # noqa: SIM105 (avoids importing contextlib)
        os.killpg(os.getpid(), _signal.SIGKILL)
    except OSError:
        pass


def run_agent(
    argv: list[str],
    env: dict[str, str],
    cwd: str,
    hop_directory: str,
    stdin_name: str,
    input_version: tuple[int, ...],
    unsynced_path: str,
) -> tuple[bytes, int]:
    """Run `argv`, record its exit status, and return the two fields of the report.

    The agent is not started unless `hop_directory` still has the `input_version` of its `LaunchSpec`,
    and its `unsynced_path` is flushed.
    """
    stderr_path = f"{hop_directory}/stderr"
    stdio_fds: list[int] = []
    root_path = hop_directory.rsplit("/", 3)[0]
    root_fd = None
    try:
        if unsynced_path and (sync_error := sync_file(unsynced_path)):
            return b"error", sync_error.errno or 0
        os.chdir(cwd)
        root_fd = os.open(root_path, os.O_RDONLY)
        try:
            stdio_fds.append(os.open(f"{hop_directory}/{stdin_name}", os.O_RDWR))
        except FileNotFoundError:  # even if a backup has the `stderr` of an earlier start
            return b"error", errno.ENOENT
        if read_input_version(hop_directory) != input_version:
            return b"error", errno.ESTALE
        if _stop_signals:
            return b"error", errno.ECANCELED
        stdio_fds.append(os.open(f"{hop_directory}/stdout", _CREATE_FLAGS, 0o600))
        stdio_fds.append(os.open(stderr_path, _CREATE_FLAGS, 0o600))
        actions = [(os.POSIX_SPAWN_DUP2, fd, target) for target, fd in enumerate(stdio_fds)]
        os.setpgid(0, 0)  # an early SIGALRM has moved this process
        pid = os.posix_spawn(
            argv[0], argv, env, file_actions=actions, setsigdef=_SIGNALS_RESET_FOR_AGENT
        )
        exit_status = os.waitstatus_to_exitcode(wait_for_agent(pid))
        os.fchdir(root_fd)  # the root may have moved, and its former path may be another swarm's
        hop_directory = hop_directory.removeprefix(f"{root_path}/")
        if not is_at_path(os.fstat(stdio_fds[1]), f"{hop_directory}/stdout"):
            restore_output(hop_directory, stdio_fds[1], stdio_fds[2])
    except OSError as error:
        if error.errno in _TRANSIENT_ERRNOS or not os.path.exists(stderr_path):
            if os.path.exists(stderr_path):
                os.unlink(stderr_path)  # its existence means that the agent started
            return b"error", error.errno or 0
        hint = "; a script must begin with a #! line" if error.errno == errno.ENOEXEC else ""
        write_file(stderr_path, os.fsencode(f"cannot run {argv[0]}: {error.strerror}{hint}\n"))
        exit_status = _NOT_EXECUTABLE_STATUS
    finally:
        for fd in stdio_fds:
            os.close(fd)
        if root_fd is not None:
            os.close(root_fd)
    if exit_status < 0:  # killed by a signal, which a shell reports as 128 + its number
        exit_status = 128 - exit_status
    is_recorded = write_file(f"{hop_directory}/exit", b"%d\n" % exit_status)
    return b"exited" if is_recorded else b"final", exit_status


def sync_file(path: str) -> OSError | None:
    """Flush `path` to the disk. The error is returned, as a thread pool would print a raised one."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            if sys.platform == "darwin":
                fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
            else:
                os.fdatasync(fd)
        finally:
            os.close(fd)
    except OSError as error:
        return error
    return None


def read_input_version(hop_directory: str) -> tuple[int, ...]:
    """Return the inode of `hop_directory`, and the size and mtime of its prompt; () if it has none.

    A backup that replaces the directory may have a partial prompt, or that of an earlier start. It
    can reuse the inode, but then differs in the other two values.
    """
    try:
        status = os.stat(f"{hop_directory}/prompt.md")
        return os.stat(hop_directory).st_ino, status.st_size, status.st_mtime_ns
    except OSError:
        return ()


def is_at_path(status: os.stat_result, path: str) -> bool:
    """Return whether `path` names the file that has `status`."""
    try:
        return os.path.samestat(status, os.stat(path))
    except OSError:
        return False


def restore_output(hop_directory: str, stdout_fd: int, stderr_fd: int) -> None:
    """Recreate the logs from their open descriptors, after `hop_directory` was deleted or replaced."""
    try:
        os.makedirs(hop_directory, 0o700, exist_ok=True)
        for name, fd in (("stdout", stdout_fd), ("stderr", stderr_fd)):
            with open(os.open(f"{hop_directory}/{name}", _CREATE_FLAGS, 0o600), "wb") as log_file:
                while chunk := os.pread(fd, 2**20, log_file.tell()):
                    log_file.write(chunk)
    except OSError:
        pass


def write_file(path: str, content: bytes) -> bool:
    """Replace the content of `path`, and return whether all of it was written."""
    try:
        fd = os.open(path, _CREATE_FLAGS, 0o600)
        try:
            return os.write(fd, content) == len(content)
        finally:
            os.close(fd)
    except OSError:
        return False


# The FIFO guard


def guard_fifos() -> None:
    """Keep the scheduler's FIFOs open, and move their unread bytes to the journals when it exits.

    The kernel discards those bytes when the last descriptor of a FIFO is closed. Each request on
    stdin is a length and a FIFO's path. It carries a read descriptor, or none to close that FIFO.
    The descriptor of the empty path is a lock, which is held until this process exits.
    """
    control_socket = _socket.socket(fileno=0)
    fds_by_path: dict[bytes, int] = {}
    while True:
        size_prefix, ancillary_data, _, _ = control_socket.recvmsg(4, _socket.CMSG_LEN(4))
        if not size_prefix:
            break
        path = control_socket.recv(int.from_bytes(size_prefix), _socket.MSG_WAITALL)
        if path in fds_by_path:
            os.close(fds_by_path.pop(path))
        if ancillary_data:
            fds_by_path[path] = int.from_bytes(ancillary_data[0][2], sys.byteorder)
    fds_by_path.pop(b"", None)
    deadline = time.monotonic() + _WRITER_TIMEOUT_S
    while fds_by_path and time.monotonic() < deadline + _WRITER_TIMEOUT_S:
        is_overdue = time.monotonic() > deadline
        for path, fd in list(fds_by_path.items()):
            try:
                is_at_eof = save_unread_bytes(path, fd)
                if (is_at_eof or is_overdue) and close_empty_fifo(path, fd):
                    del fds_by_path[path]
            except OSError:  # the disk is full, or the FIFO was deleted
                del fds_by_path[path]
        time.sleep(_WRITER_POLL_INTERVAL_S)


def save_unread_bytes(fifo_path: bytes, fifo_fd: int) -> bool:
    """Append the content of the FIFO to its journal. Return whether no writer remains."""
    try:
        data = os.read(fifo_fd, 2**20)
    except BlockingIOError:
        return False
    journal_path = f"{os.path.dirname(os.fsdecode(fifo_path))}/{JOURNAL_NAME}"
    if data or os.path.exists(journal_path):
        journal_fd = open_journal(journal_path)
        try:
            if data:
                os.pwrite(journal_fd, JOURNAL_TRUNCATED, JOURNAL_STATE_FIELD.start)
                if os.pwrite(journal_fd, data, os.fstat(journal_fd).st_size) < len(data):
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), journal_path)
            state = JOURNAL_OPEN if data else JOURNAL_COMPLETE
            os.pwrite(journal_fd, state, JOURNAL_STATE_FIELD.start)
        finally:
            os.close(journal_fd)
    return not data


def open_journal(path: str) -> int:
    """Return a descriptor of the journal `path`, which is reset unless its header is valid."""
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
    try:
        inode_field = os.fstat(fd).st_ino.to_bytes(8)
        header = os.pread(fd, JOURNAL_HEADER_BYTES, 0)
        if header[JOURNAL_INODE_FIELD] != inode_field:
            if header:
                os.ftruncate(fd, 0)
            os.pwrite(fd, inode_field.ljust(JOURNAL_HEADER_BYTES, b"\0"), 0)
    except OSError:
        os.close(fd)
        raise
    return fd


def count_unread_bytes(fifo_fd: int) -> int:
    return int.from_bytes(fcntl.ioctl(fifo_fd, termios.FIONREAD, bytes(4)), sys.byteorder)


def close_empty_fifo(path: bytes, read_fd: int) -> bool:
    """Close `read_fd` and return True, unless the FIFO has data. No write can be lost in between."""
    write_fd = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
    try:
        os.dup2(write_fd, read_fd)  # with no reader a write fails, but the buffer is kept
        if not count_unread_bytes(write_fd):
            os.close(read_fd)
            return True
        reopened_fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        os.dup2(reopened_fd, read_fd)
        os.close(reopened_fd)
        return False
    finally:
        os.close(write_fd)


if __name__ == "__main__":
    main()
