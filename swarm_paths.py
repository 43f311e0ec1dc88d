"""The paths of a swarm, file helpers, the host claim and the scheduler lock.

Every client command imports this module. To keep start-up fast, it uses `os.path` instead of
`pathlib`, defines no dataclass, and imports lazily whatever only a scheduler needs.
"""

import errno
import json
import os
import stat
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
lazy import fcntl

lazy import psutil

from swarm_errors import SwarmError

ROOT_WORKSPACE = "."
ROOT_LINK = "_root"
SELF_LINK = "_self"
LINK_DIRECTORY_NAME = "onlyne_in"
TEMPLATE_NAME = "template.workspace.jsonc"
CODE_DIRECTORY = os.path.dirname(os.path.abspath(__file__))
DATA_DIRECTORY = f"{CODE_DIRECTORY}/swarm_data"
REMOTE_VARIABLE = "ONLYNE_SWARM_REMOTE"  # the root's path, in a hop on another host

# Relative to a workspace's directory.
CONFIG_PATH = ".onlyne/config.toml"
OVERLAY_PATH = ".onlyne/swarm.workspace.jsonc"
OVERLAY_BASE_PATH = ".onlyne/swarm.workspace.base"
INPUT_FIFO_PATH = ".onlyne/channels/loopback/in"
OUTPUT_FIFO_PATH = ".onlyne/channels/loopback/out"
DAEMON_FIFO_PATH = ".onlyne/channels/loopback/swarm_in"
CHANNEL_SOCKET_PATH = ".onlyne/run/s"
# Always used relative to the root, so that it never exceeds the length limit of a socket path.
TMUX_SOCKET_PATH = ".onlyne/run/tmux"

# `doctor` and `stop` acquire the scheduler lock briefly, to test whether it is held.
LOCK_TIMEOUT_S = 0.25
LOCK_POLL_INTERVAL_S = 0.02

_LOCK_FD_VARIABLE = "ONLYNE_SWARM_LOCK_FD"
_API_VERSION = 2  # increases when commands require new fields in a scheduler's responses
_RELOCATION_TIMEOUT_S = 10
_RELOCATION_POLL_INTERVAL_S = 0.1
_CREATE_OR_TRUNCATE = os.O_CREAT | os.O_TRUNC
_CREATE_EXCLUSIVE = os.O_CREAT | os.O_EXCL
_MAX_NAME_BYTES = 255
_MIN_READ_BYTES = 4096
_IGNORED_DIRECTORY_NAMES = ("__pycache__", "node_modules")
# Any other type is treated as a network filesystem, which is slower but safe.
_LOCAL_FILESYSTEM_TYPES = {
    *("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "ecryptfs"),
    *("tmpfs", "ramfs", "overlay", "apfs", "hfs"),
}

type FileId = tuple[int, int]  # device and inode


class SpecialFileError(OSError):
    """A path names a FIFO or a device where a regular file is expected."""


class Root:
    """The paths of one swarm.

    `swarm_id` survives a move of the directory, and differs in a copy. Opening the ledger sets it.
    It is empty until a scheduler has run in this directory. `bin_directory` is first on a hop's PATH,
    and a scheduler replaces it with a directory outside the root.
    """

    def __init__(self, path: str) -> None:
        self.path = os.path.realpath(path)
        self.swarm_id = ""
        self.schedule_directory = f"{self.path}/.agents/.schedule"
        self.instances_directory = f"{self.path}/.ws"
        self.links_directory = f"{self.path}/{LINK_DIRECTORY_NAME}"
        self.state_directory = f"{self.path}/.onlyne"
        self.database_file = f"{self.state_directory}/swarm.db"
        self.ledger_file = f"{self.state_directory}/ledger.jsonl"
        self.lock_file = f"{self.state_directory}/swarm.lock"
        self.host_file = f"{self.state_directory}/swarm.host"
        self.socket_path = f"{self.state_directory}/run/swarm.sock"
        self.log_file = f"{self.state_directory}/logs/swarm.log"
        self.bin_directory = f"{self.state_directory}/bin"
        self.command_shim = f"{self.bin_directory}/onlyne-swarm"
        self.hops_directory = f"{self.state_directory}/hops"
        self.runs_directory = f"{self.state_directory}/runs"
        self.sandboxes_directory = f"{self.state_directory}/sandboxes"
        self.tests_directory = f"{self.state_directory}/tests"
        self.blackboard_file = f"{self.path}/BLACKBOARD.md"
        self.jobs_directory = f"{self.state_directory}/jobs"
        self.spool_directory = f"{self.state_directory}/spool"
        self.wakeup_fifo = f"{self.spool_directory}/bell"
        self.heartbeat_file = f"{self.spool_directory}/pulse"
        self.notification_directory = f"{self.spool_directory}/news"

    @property
    def exists(self) -> bool:
        return os.path.isdir(self.schedule_directory) or os.path.exists(self.database_file)

    def get_workspace_directory(self, workspace_path: str) -> str:
        if workspace_path == ROOT_WORKSPACE:
            return self.path
        return f"{self.instances_directory}/{workspace_path}"

    def get_template_directory(self, workspace_path: str) -> str:
        if workspace_path == ROOT_WORKSPACE:
            return self.schedule_directory
        return f"{self.schedule_directory}/{workspace_path}"

    def get_hop_directory(self, task_id: str) -> str:
        return f"{self.hops_directory}/{task_id}"

    def get_run_directory(self, family_id: str) -> str:
        return f"{self.runs_directory}/{family_id}"

    def make_relative(self, path: str) -> str:
        """Return `path` relative to the root, or unchanged if it is outside the root."""
        return path.removeprefix(self.path + "/")

    def reject_nested(self) -> None:
        """Raise `SwarmError` if an ancestor directory is the root of another swarm."""
        for ancestor in map(Root, iterate_ancestors(self.path)):
            has_instances = os.path.isdir(ancestor.instances_directory)
            if has_instances or os.path.exists(ancestor.database_file):
                raise SwarmError(
                    f"{self.path} is inside the swarm at {ancestor.path}; "
                    "run `onlyne-swarm attach` there, or pass --force to create a nested swarm"
                )

    def list_workspace_paths(self) -> list[str]:
        """Return the path of every workspace in the schedule directory, parents first."""
        paths = [ROOT_WORKSPACE]
        prefix = f"{self.schedule_directory}/"
        for directory, child_names, _ in os.walk(self.schedule_directory):
            child_names[:] = sorted(filter(is_workspace_name, child_names))  # prunes the walk
            paths += (f"{directory}/{name}".removeprefix(prefix) for name in child_names)
        return paths


def is_workspace_name(directory_name: str) -> bool:
    return not directory_name.startswith(".") and directory_name not in _IGNORED_DIRECTORY_NAMES


def normalize_workspace_path(name: str) -> str:
    """Return the canonical workspace path for `name`: `a/b` for `./a/b/`, and `.` for `_root`."""
    path = os.path.normpath(name).removesuffix(f"/{SELF_LINK}")
    return ROOT_WORKSPACE if path == ROOT_LINK else path


def get_parent_workspace(workspace_path: str) -> str:
    return os.path.dirname(workspace_path) or ROOT_WORKSPACE


def iterate_ancestors(path: str) -> Iterator[str]:
    """Yield the directories above `path`, nearest first."""
    parent = os.path.dirname(path)
    while parent != path:
        yield parent
        path = parent
        parent = os.path.dirname(path)


def find_root(root_option: str | None) -> Root:
    """Return the swarm at `root_option`, or else the one at `$ONLYNE_SWARM_ROOT`.

    If neither is set, search the working directory and its ancestors. Raise `SwarmError` if no
    swarm is found.
    """
    explicit_path = root_option or os.environ.get("ONLYNE_SWARM_ROOT")
    start_directory = os.path.realpath(explicit_path or ".")
    candidates = [start_directory]
    if not explicit_path:
        candidates += iterate_ancestors(start_directory)
    for root in map(Root, candidates):
        if root.exists:
            return root
    if not root_option and (moved_root := _find_moved_root()):
        os.environ["ONLYNE_SWARM_ROOT"] = moved_root.path
        return moved_root
    location = start_directory if explicit_path else f"{start_directory} or its ancestors"
    raise SwarmError(f"there is no swarm in {location}; pass --root, or run `onlyne-swarm init`")


def _find_moved_root() -> Root | None:
    """In a hop whose swarm was moved, wait until its scheduler has published the new path."""
    swarm_id = os.environ.get("ONLYNE_SWARM_ID")
    task_id = os.environ.get("ONLYNE_SWARM_TASK")
    if not (swarm_id and task_id):
        return None
    deadline = time.monotonic() + _RELOCATION_TIMEOUT_S
    while time.monotonic() < deadline:
        working_directory = os.path.realpath(".")
        link_path = get_relocation_link(swarm_id, os.environ)
        for root in map(
            Root, [working_directory, *iterate_ancestors(working_directory), link_path]
        ):
            if os.path.isdir(root.get_hop_directory(task_id)):
                return root
        time.sleep(_RELOCATION_POLL_INTERVAL_S)
    return None


def get_user_state_directory(env: Mapping[str, str]) -> str:
    """Return the directory, outside every project, for this user's state of onlyne-swarm."""
    state_home = env.get("XDG_STATE_HOME", "")
    if not os.path.isabs(state_home):  # the XDG specification ignores a relative path
        state_home = os.path.expanduser("~/.local/state")
    return f"{state_home}/onlyne-swarm"


def get_relocation_link(swarm_id: str, env: Mapping[str, str]) -> str:
    """Return the path of the symlink to the new root of a swarm that was moved while hops ran."""
    return f"{get_user_state_directory(env)}/moved/{swarm_id}"


def is_remote(root: Root) -> bool:
    """Return whether this process runs on another host, and so can use only regular files."""
    return os.environ.get(REMOTE_VARIABLE) == root.path


def generate_id() -> str:
    """Return a UUID v4. Importing `uuid` would cost each client command several milliseconds."""
    digits = os.urandom(16).hex()
    variant = "89ab"[int(digits[16], 16) & 3]
    return f"{digits[:8]}-{digits[8:12]}-4{digits[13:16]}-{variant}{digits[17:20]}-{digits[20:]}"


# Files


def open_nonblocking(path: str, flags: int) -> int:
    """Open `path` without waiting for the other end of a FIFO. An `opener` for `open`."""
    return os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY, 0o600)


def read_regular_file(path: str, max_bytes: int = -1, *, from_end: bool = False) -> bytes | None:
    """Return at most `max_bytes` of a file (by default all), or None if it does not exist.

    Raise `SpecialFileError` for a FIFO or a device, whose content may never arrive or end.
    """
    try:
        fd = open_nonblocking(path, os.O_RDONLY)
    except FileNotFoundError:
        return None
    try:  # a file object would cost more system calls than the read itself
        status = os.fstat(fd)
        if stat.S_ISDIR(status.st_mode):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        if not stat.S_ISREG(status.st_mode):
            raise SpecialFileError(errno.EINVAL, "not a regular file", path)
        if from_end and status.st_size > max_bytes >= 0:
            os.lseek(fd, status.st_size - max_bytes, os.SEEK_SET)
        remaining_bytes = sys.maxsize if max_bytes < 0 else max_bytes
        chunk_bytes = max(status.st_size, _MIN_READ_BYTES)  # a file in /proc reports the size 0
        chunks = []
        while chunk := os.read(fd, min(chunk_bytes, remaining_bytes)):
            chunks.append(chunk)
            remaining_bytes -= len(chunk)
        return b"".join(chunks)
    finally:
        os.close(fd)


def read_file(path: str, max_bytes: int = -1, *, from_end: bool = False) -> bytes | None:
    """Like `read_regular_file`, but a FIFO or a device is empty."""
    try:
        return read_regular_file(path, max_bytes, from_end=from_end)
    except SpecialFileError:
        return b""


def read_shared_file(path: str) -> bytes | None:
    """Read a file that another host may have written. Return None if it does not exist."""
    try:
        # Opening the directory invalidates the NFS client's cache of failed lookups.
        os.close(os.open(os.path.dirname(path), os.O_RDONLY | os.O_DIRECTORY))
    except FileNotFoundError:
        return None
    return read_file(path)


def read_tail(path: str, max_bytes: int) -> str:
    """Return the last `max_bytes` of a file as text, or "" if it does not exist."""
    return (read_file(path, max_bytes, from_end=True) or b"").decode(errors="replace")


def stat_regular_file(path: str) -> os.stat_result | None:
    """Return the status of `path`, or None unless it is a regular file."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status if stat.S_ISREG(status.st_mode) else None


def get_file_id(file: str | int) -> FileId | None:
    """Return the identity of a path or a descriptor, or None if the path does not exist."""
    try:
        status = os.stat(file)
    except FileNotFoundError, NotADirectoryError:
        return None
    return status.st_dev, status.st_ino


def open_private(path: str, flags: int) -> int:
    """Open `path`, creating it with mode 0o600 if `flags` say so. An `opener` for `open`."""
    return os.open(path, flags, 0o600)


def write_file(path: str, data: bytes, mode: int = 0o600, flags: int = _CREATE_OR_TRUNCATE) -> None:
    """Write `data` to `path`, which is opened with `flags | O_WRONLY` and created with `mode`."""
    # A file object would cost more system calls than the write itself.
    fd = os.open(path, flags | os.O_WRONLY | os.O_NONBLOCK, mode)  # a FIFO must not block
    try:
        while data:
            written_bytes = os.write(fd, data)
            data = data[written_bytes:]
    finally:
        os.close(fd)


def replace_file(path: str, data: bytes, mode: int = 0o600) -> None:
    """Replace `path` atomically: a reader sees either the old content or all of `data`."""
    temporary_path = f"{path}.{os.getpid()}.tmp"
    try:
        try:
            write_file(temporary_path, data, mode, _CREATE_EXCLUSIVE)
        except FileExistsError:  # a leftover, which may be a symlink or a FIFO
            os.unlink(temporary_path)
            write_file(temporary_path, data, mode, _CREATE_EXCLUSIVE)
        os.replace(temporary_path, path)
    except OSError:
        remove_file(temporary_path)
        raise


def remove_file(path: str) -> bool:
    """Remove `path`. Return False if it did not exist."""
    try:
        os.unlink(path)
    except FileNotFoundError:
        return False
    return True


def move_aside(path: str, suffix: str) -> str:
    """Rename the file or directory `path` to `path.suffix`, and return the new path.

    If that name is taken or too long, use a random one with that suffix.
    """
    new_path = f"{path}.{suffix}"
    if os.path.lexists(new_path) or len(os.fsencode(os.path.basename(new_path))) > _MAX_NAME_BYTES:
        new_path = f"{os.path.dirname(path)}/{generate_id()}.{suffix}"
    os.rename(path, new_path)
    return new_path


def ensure_private_directory(path: str) -> None:
    """Make `path` a directory that this user can write, moving aside any file in its place."""
    if os.path.lexists(path) and not os.path.isdir(path):
        move_aside(path, "damaged")
    os.makedirs(path, 0o700, exist_ok=True)
    if not os.access(path, os.R_OK | os.W_OK | os.X_OK):
        os.chmod(path, 0o700)


# The host claim: `swarm.host` names the host that uses a swarm on a shared filesystem.


def is_networked(directory: str) -> bool:
    """Return whether `directory` may be on a network filesystem."""
    path = os.path.join(os.path.realpath(directory), "")
    enclosing_mounts = [
        mount
        for mount in psutil.disk_partitions(all=True)
        if path.startswith(os.path.join(mount.mountpoint, ""))
    ]
    if not enclosing_mounts:
        return True
    # Of several mounts on one mount point, the last is the visible one.
    visible_mount = max(reversed(enclosing_mounts), key=lambda mount: len(mount.mountpoint))
    return visible_mount.fstype not in _LOCAL_FILESYSTEM_TYPES


def reject_other_host(root: Root) -> None:
    """Raise `SwarmError` if this is a remote hop, or if another host has claimed the swarm.

    File locks and SQLite's shared memory may not work across hosts. A corrupt claim is ignored.
    """
    if is_remote(root):
        raise SwarmError(
            "this command is not available in a hop on a cluster node; "
            "run it on the scheduler's host"
        )
    with suppress(ValueError, LookupError, TypeError):
        claim = json.loads(read_shared_file(root.host_file) or b"")
        if claim["host"] == os.uname().nodename:
            return
        # If the filesystem is local for both names, they are names of the same host.
        if claim["networked"] or is_networked(root.state_directory):
            raise SwarmError(
                f"the swarm is locked by host {claim['host']}; run this command there, or delete "
                f"{root.host_file} if no scheduler is running on that host"
            )


def reject_older_scheduler(root: Root) -> None:
    """Raise `SwarmError` if the running scheduler was started before an upgrade of its API."""
    with suppress(OSError, ValueError, AttributeError, TypeError):
        if json.loads(read_file(root.host_file) or b"").get("api", 1) < _API_VERSION:
            raise SwarmError(
                "the running scheduler is from an earlier release; restart it with "
                "`onlyne-swarm stop` and `onlyne-swarm run`"
            )


def _claim_host(root: Root) -> None:
    """Record this host in `root.host_file`. The caller must hold the scheduler lock.

    The claim survives a crash, because another host cannot tell whether the scheduler is running.
    """
    host_name = os.uname().nodename
    is_on_network = is_networked(root.state_directory)
    claim = json.dumps({"host": host_name, "networked": is_on_network, "api": _API_VERSION})
    temporary_path = f"{root.host_file}.{host_name}"
    write_file(temporary_path, claim.encode())
    try:
        os.link(temporary_path, root.host_file)  # atomic and exclusive, also on NFS
    except FileExistsError:
        reject_other_host(root)
        replace_file(root.host_file, claim.encode())
    finally:
        remove_file(temporary_path)


# The scheduler lock: one scheduler for each root. The kernel releases it when the holder exits.
# It has two parts. The lock on the root directory follows a move, and survives `git clean`. The
# lock on `swarm.lock` is the one that release 0.8.0 takes, and that NFS shares between hosts.


def build_already_running_error(root: Root) -> SwarmError:
    return SwarmError(
        f"a scheduler is already running at {root.path}; "
        "monitor it with `onlyne-swarm attach`, or stop it with `onlyne-swarm stop`"
    )


class SchedulerLock:
    """The scheduler lock while this process holds it."""

    def __init__(self, root: Root, directory_fd: int, file_fd: int) -> None:
        self._root = root
        self._directory_fd = directory_fd
        self._file_fd = file_fd

    def repair(self) -> None:
        """Recreate the lock file and the host claim if they were deleted or replaced."""
        root = self._root
        if get_file_id(root.lock_file) != get_file_id(self._file_fd):
            with open(root.lock_file, "ab") as new_file:
                if _try_lock(new_file.fileno(), fcntl.LOCK_EX):
                    os.dup2(new_file.fileno(), self._file_fd, inheritable=False)
        if not os.path.exists(root.host_file):
            _claim_host(root)

    def keep_across_exec(self) -> dict[str, str]:
        """Return the environment with which the next program of this process takes over the lock."""
        os.set_inheritable(self._directory_fd, True)
        return {_LOCK_FD_VARIABLE: str(self._directory_fd)}


@contextmanager
def hold_scheduler_lock(root: Root) -> Iterator[SchedulerLock]:
    """Hold the scheduler lock and the host claim, or raise `SwarmError` if either is taken."""
    reject_other_host(root)
    with _open_lock_targets(root, create=True) as fds:
        if inherited_fd := os.environ.pop(_LOCK_FD_VARIABLE, None):
            os.dup2(int(inherited_fd), fds[0], inheritable=False)
            os.close(int(inherited_fd))
        deadline = time.monotonic() + LOCK_TIMEOUT_S
        while not all(_try_lock(fd, fcntl.LOCK_EX) for fd in fds):
            if time.monotonic() > deadline:
                raise build_already_running_error(root)
            time.sleep(LOCK_POLL_INTERVAL_S)
        _claim_host(root)
        try:
            yield SchedulerLock(root, *fds)
        finally:
            remove_file(root.host_file)


@contextmanager
def _open_lock_targets(root: Root, *, create: bool = False) -> Iterator[list[int]]:
    """Yield descriptors of the root directory and of `swarm.lock`, omitting a missing one."""
    if create:
        os.makedirs(root.state_directory, 0o700, exist_ok=True)
    file_flags = os.O_WRONLY | os.O_CREAT if create else os.O_RDONLY
    ignored_errors = () if create else (FileNotFoundError, PermissionError)
    with ExitStack() as stack:
        fds = []
        for path, flags in ((root.path, os.O_RDONLY), (root.lock_file, file_flags)):
            with suppress(*ignored_errors):
                fds.append(open_private(path, flags))
                stack.callback(os.close, fds[-1])
        yield fds


def _try_lock(fd: int, operation: int) -> bool:
    try:
        fcntl.flock(fd, operation | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_locked(root: Root) -> bool:
    """Return whether a process holds the scheduler lock."""
    with _open_lock_targets(root) as fds:
        return not all(_try_lock(fd, fcntl.LOCK_SH) for fd in fds)


def wait_for_unlock(root: Root) -> None:
    """Block until no process holds the scheduler lock."""
    with _open_lock_targets(root) as fds:
        for fd in fds:
            fcntl.flock(fd, fcntl.LOCK_SH)
