"""Synchronize the untracked files of a sandbox with those of the user's checkout.

`main` runs as a process of its own, after git has checked out the tracked files. It builds a plan
of every untracked path that the sandbox should have, deletes all other untracked paths, and writes
the entries that are missing or out of date. An index in the private directory holds the `stat`
signatures of each copy and its source. The index is replaced last, and a file that does not match
it is copied again, so the process can be killed at any point.

Most files belong to installed packages, which rarely change. The index has a `_Package` for each,
with digests of its change times. A package whose digests still match is left out of the plan.
"""

import functools
import gc
import json
import marshal
import os
import re
import stat
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum, auto
from itertools import compress
from typing import NamedTuple, TypedDict
lazy import ctypes
lazy import fcntl
lazy import glob
lazy import hashlib
lazy from urllib.parse import quote

lazy import swarm_dependencies
lazy from swarm_paths import replace_file

MAX_ENTRY_BYTES = 2 * 2**30
MAX_REDIRECTED_FILE_BYTES = 4 * 2**20
COPY_CHUNK_BYTES = 2**20
FICLONE = 0x40049409
YEAR_NS = 365 * 86400 * 10**9
BACKDATE_NS = 20 * YEAR_NS
MIN_MTIME_NS = 11 * YEAR_NS  # the ZIP format cannot store a date before 1980

_MIN_SPLIT_PACKAGES = 50
_CACHE_NAMES = frozenset(
    {
        *("__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".hypothesis"),
        *(".coverage", ".eslintcache", ".stylelintcache", ".nyc_output", ".parcel-cache"),
        *(".turbo", ".DS_Store"),
    }
)
_CACHE_SUFFIXES = (".pyc", ".tsbuildinfo")
_DEPENDENCY_NAMES = frozenset({"node_modules", "__pypackages__", ".tox", ".nox", ".yarn"})
# Outputs that may be an agent's work, but are not inputs of a test run.
_OUTPUT_NAMES = frozenset({".cache", ".vite", ".vite-temp", "htmlcov", "coverage.xml", ".idea"})
_OUTPUT_SUFFIXES = (".log", ".swp")
_COVERAGE_DATA = re.compile(r"\.coverage\..+\.(pid)?\d+\.\w+")
_PACKAGE_PARENTS = ("/node_modules", "/node_modules/.pnpm", "/site-packages", "/vendor")
_UNREDIRECTED_VARIABLES = re.compile(r"HOME|PWD|OLDPWD|TMPDIR|_|ONLYNE_SWARM_.*|XDG_.*")


class SyncRequest(TypedDict):
    """The input of `main`. Paths are relative to the repository unless stated otherwise."""

    checkout: str  # absolute, without symlinks
    sandbox: str  # absolute
    project_prefix: str  # "" or "sub/dir/"
    tracked: list[str]
    changed: list[str]  # tracked files that differ from the checkout's HEAD
    ignored: list[str]
    included: list[str]
    copy: list[str] | None  # globs relative to the project
    link: list[str]  # relative to the project
    excluded: list[str]  # absolute
    commands: list[list[str]]
    env: dict[str, str]


class SyncResult(TypedDict):
    """The output of `main`."""

    copied: list[str]  # without trailing slashes
    env: dict[str, str]
    path_map: dict[str, str]
    install_commands: list[list[str]]
    build_commands: list[list[str]]  # rebuild output that was copied from the checkout
    stale_outputs: dict[str, str]  # copied files that were generated from a `changed` file
    foreign_code_reason: str | None
    fingerprint: str


class _Kind(Enum):
    DIRECTORY = auto()
    FILE = auto()
    SYMLINK = auto()
    SHARED = auto()  # a symlink to the source itself
    INTACT = auto()  # a package whose copy is up to date, and whose content is not in the plan


_FILE_KINDS = {stat.S_IFREG: _Kind.FILE, stat.S_IFLNK: _Kind.SYMLINK}


class _Entry(NamedTuple):
    kind: _Kind
    source: str
    status: os.stat_result
    is_dependency: bool
    is_input: bool  # whether it is part of the fingerprint
    package: str = ""  # the destination of the package that it belongs to


class _Package(NamedTuple):
    """The index's record of a copied package. Paths are relative to it, and joined by NUL."""

    source: str
    directories: str
    files: str
    source_directory_digest: int
    source_file_digest: int
    copy_digest: int
    fingerprint: str
    signatures: bytes  # of each file; decoded only if the package has changed


class _Index(NamedTuple):
    key: int  # covers the settings that the content of a package's copy depends on
    signatures: dict[str, int]  # of the files outside packages, by destination
    packages: dict[str, _Package]  # by destination


def _is_within(path: str, directory: str) -> bool:
    return path == directory or path.startswith(f"{directory}/")


def _list_ancestors(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


def _is_cache_name(name: str) -> bool:
    return (
        name in _CACHE_NAMES
        or name.endswith(_CACHE_SUFFIXES)
        or (name.startswith(".coverage.") and _COVERAGE_DATA.fullmatch(name) is not None)
    )


def is_dependency_or_cache(path: str) -> bool:
    """Return whether the absolute `path` is certainly a dependency directory or a tool's cache.

    Only `path` itself is classified, not its ancestors.
    """
    path = path.rstrip("/")
    name = os.path.basename(path)
    if _is_cache_name(name) or name.endswith(".egg-info"):
        return True
    if name in _DEPENDENCY_NAMES:
        return name != ".yarn"  # it also holds patches
    markers = ("pyvenv.cfg", "CACHEDIR.TAG", "conda-meta/history")
    return any(os.path.isfile(f"{path}/{marker}") for marker in markers)


def read_sibling_names(private_directory: str) -> list[str]:
    """Return the names of the path dependencies that the last synchronization copied."""
    with (
        suppress(FileNotFoundError, ValueError),
        open(f"{private_directory}/siblings", "rb") as file,
    ):
        names: list[str] = json.load(file)
        return names
    return []


def is_created_by_tool(path: str) -> bool:
    """Return whether a tool created the directory `path`, unlike a test fixture of the same name."""
    markers = (
        "CACHEDIR.TAG",
        "conda-meta/history",
        "bin/python",
        ".bin",
        ".package-lock.json",
        ".modules.yaml",
        ".yarn-integrity",
        ".yarn-state.yml",
    )
    return is_dependency_or_cache(path) and any(
        os.path.lexists(f"{path}/{marker}") for marker in markers
    )


def remove_tree(path: str) -> None:
    """Delete `path` recursively, if it exists, without following symlinks."""
    pending = [path.rstrip("/")]
    directories = []
    while pending:
        current = pending.pop()
        with suppress(FileNotFoundError, NotADirectoryError):
            mode = os.lstat(current).st_mode
            if not stat.S_ISDIR(mode):
                os.unlink(current)
                continue
            if mode & stat.S_IRWXU != stat.S_IRWXU:
                os.chmod(current, stat.S_IRWXU)
            directories.append(current)
            pending += [f"{current}/{name}" for name in os.listdir(current)]
    for directory in reversed(directories):
        with suppress(FileNotFoundError):
            os.rmdir(directory)


def _map_path(path: str, path_map: Mapping[str, str], excluded: Iterable[str]) -> str:
    """Return `path` under its longest prefix in `path_map`, unless `excluded` has a longer one."""
    if not path.startswith("/"):
        return path
    prefixes = {**path_map, **{entry: entry for entry in excluded}}
    normalized = os.path.normpath(path)
    directory, name = os.path.split(normalized)
    # The last component stays unresolved, because an interpreter is a symlink out of its venv.
    for candidate in (normalized, os.path.join(os.path.realpath(directory), name)):
        matches = [prefix for prefix in prefixes if _is_within(candidate, prefix)]
        if matches:
            prefix = max(matches, key=len)
            if prefixes[prefix] == prefix:
                return path
            return prefixes[prefix] + candidate.removeprefix(prefix)
    return path


def _redirect_argument(
    argument: str, path_map: Mapping[str, str], excluded: Collection[str]
) -> str:
    option, separator, value = (
        ("", "", argument) if argument.startswith("/") else argument.partition("=")
    )
    path, selector_separator, selector = value.partition("::")  # a pytest node id
    mapped = _map_path(path, path_map, excluded)
    if mapped == path or not os.path.lexists(mapped):
        return argument
    if path.endswith("/"):
        mapped += "/"
    return option + separator + mapped + selector_separator + selector


def redirect_argv(
    argv: Sequence[str], path_map: Mapping[str, str], excluded: Collection[str]
) -> list[str]:
    """Return `argv` with each absolute path, alone or after `=`, translated by `path_map`.

    A path stays if it is under one of `excluded`, or if its translation does not exist.
    """
    return [_redirect_argument(argument, path_map, excluded) for argument in argv]


def _redirect_variables(
    env: Mapping[str, str], path_map: Mapping[str, str], excluded: Collection[str]
) -> dict[str, str]:
    """Return the variables of `env` that `path_map` changes, with their new values."""
    overrides = {}
    for name, value in env.items():
        if "/" not in value or _UNREDIRECTED_VARIABLES.fullmatch(name):
            continue
        redirected = ":".join(redirect_argv(value.split(":"), path_map, excluded))
        if redirected == value and " " in value:  # options, as in NODE_OPTIONS
            redirected = " ".join(redirect_argv(value.split(" "), path_map, excluded))
        if redirected != value:
            overrides[name] = redirected
    return overrides


class _Scanner:
    """Lists source trees as plan entries, which are keyed by their destination paths."""

    def __init__(
        self,
        checkout: str,
        excluded: Iterable[str] = (),
        tracked: Collection[str] = (),
        intact_packages: Mapping[str, _Package] = {},
    ) -> None:
        self._intact_packages = intact_packages
        self._checkout = checkout
        self._tracked = tracked
        self.excluded = set(excluded)
        self.environments: list[str] = []
        self.oversized: list[str] = []
        self.followed_symlinks: dict[str, str] = {}  # destinations, by the resolved source

    def scan_tree(
        self, source: str, destination: str, *, is_selected: bool, is_dependency: bool = False
    ) -> dict[str, _Entry]:
        """Return the entries for a copy of `source` at `destination`, parents first.

        Unless `is_selected` says that the user asked for `source`, nested repositories are
        skipped, and only dependency directories are returned if the rest exceeds `MAX_ENTRY_BYTES`.
        """
        entries: dict[str, _Entry] = {}
        size_bytes = 0
        pending = [(source, destination, is_dependency, True, "")]
        while pending:
            path, target, in_dependency, is_input, package = pending.pop()
            if path in self.excluded or target in self._tracked:
                continue
            parent, _, name = target.rpartition("/")
            try:
                status = os.lstat(path)
                if name == "node_modules" and not in_dependency and self._is_external_link(path):
                    # Through a symlink, an install would change the user's directory.
                    path = os.path.realpath(path)
                    status = os.lstat(path)
                    self.followed_symlinks[path] = target
                intact = self._intact_packages.get(target)
                if intact and intact.source == path:
                    entries[target] = _Entry(_Kind.INTACT, path, status, True, False, target)
                    continue
                children = os.listdir(path) if stat.S_ISDIR(status.st_mode) else None
            except FileNotFoundError, NotADirectoryError, PermissionError:
                continue
            if is_input and (name[0] in "._" or not in_dependency):
                is_input = not (
                    _is_cache_name(name) or name in _OUTPUT_NAMES or name.endswith(_OUTPUT_SUFFIXES)
                )
            if children is None:
                if kind := _FILE_KINDS.get(stat.S_IFMT(status.st_mode)):
                    entries[target] = _Entry(kind, path, status, in_dependency, is_input, package)
                    size_bytes += 0 if in_dependency else status.st_size
                continue
            is_package = in_dependency and parent.endswith(_PACKAGE_PARENTS) and name[0] != "."
            if is_package and not package:
                package = target
            if not in_dependency:
                in_dependency = self._register_dependency_directory(path, name, children)
                if not in_dependency and _is_skipped_directory(path, children, is_selected):
                    continue
                is_input = is_input and (in_dependency or "CACHEDIR.TAG" not in children)
            entries[target] = _Entry(_Kind.DIRECTORY, path, status, in_dependency, False, package)
            pending += [
                (f"{path}/{child}", f"{target}/{child}", in_dependency, is_input, package)
                for child in children
            ]
        if size_bytes > MAX_ENTRY_BYTES and not is_selected:
            self.oversized.append(source)
            return {target: entry for target, entry in entries.items() if entry.is_dependency}
        return entries

    def _is_external_link(self, path: str) -> bool:
        return (
            os.path.islink(path)
            and os.path.isdir(path)
            and not _is_within(os.path.realpath(path), self._checkout)
        )

    def _register_dependency_directory(self, path: str, name: str, children: list[str]) -> bool:
        if "pyvenv.cfg" in children:
            self.environments.append(path)
            return True
        if name == "vendor":
            manifests = ("go.mod", "Cargo.toml", "composer.json", "Gemfile")
            return any(os.path.exists(f"{os.path.dirname(path)}/{file}") for file in manifests)
        return name in _DEPENDENCY_NAMES or "conda-meta" in children


def _is_skipped_directory(path: str, children: list[str], is_selected: bool) -> bool:
    # What remains of a deleted package would be importable as a namespace package.
    if path.endswith("/__pycache__") or children == ["__pycache__"]:
        return True
    has_marker = "CACHEDIR.TAG" in children or ".rustc_info.json" in children
    if has_marker and swarm_dependencies.is_cargo_target(path):
        return True
    if ".git" not in children:
        return False
    # A worktree's `.git` file points at the user's repository, which a copy could then modify.
    return not (is_selected and os.path.isdir(f"{path}/.git"))


def _remove_nested(paths: Iterable[str]) -> list[str]:
    """Return `paths`, sorted, without trailing slashes and without those under another."""
    unique = {path.rstrip("/") for path in paths} - {"", "."}
    return sorted(path for path in unique if unique.isdisjoint(_list_ancestors(path)))


def list_oversized_entries(checkout: str, ignored: Sequence[str]) -> list[str]:
    """Return the entries of `ignored` that exceed `MAX_ENTRY_BYTES` and so are not copied."""
    scanner = _Scanner(checkout)
    for path in _remove_nested(ignored):
        source = f"{checkout}/{path}"
        if not is_dependency_or_cache(source):
            scanner.scan_tree(source, source, is_selected=False)
    return [entry for entry in ignored if f"{checkout}/{entry.rstrip('/')}" in scanner.oversized]


class _Redirector:
    """Translates the user's paths in symlinks and text files."""

    def __init__(self, path_map: Mapping[str, str], excluded: Collection[str]) -> None:
        self._path_map = path_map
        self._excluded = excluded
        prefixes = {**path_map, **{path: path for path in excluded}}
        self._replacements = {os.fsencode(old): os.fsencode(new) for old, new in prefixes.items()}
        self._pattern: re.Pattern[bytes] | None = None
        self.signature = _compute_digest(ascii(prefixes))

    def redirect_symlink(self, source: str, destination: str) -> str:
        """Return the target that the copy of the symlink `source` needs at `destination`."""
        target = os.readlink(source)
        resolved = os.path.normpath(os.path.join(os.path.dirname(source), target))
        mapped = _map_path(resolved, self._path_map, self._excluded)
        if os.path.normpath(os.path.join(os.path.dirname(destination), target)) == mapped:
            return target
        return mapped

    def redirect_text(self, content: bytes) -> bytes:
        """Return `content` with each mapped path replaced. Binary data is returned unchanged."""
        if self._pattern is None:
            for old, new in list(self._replacements.items()):
                self._replacements[b"file://" + quote(old).encode()] = (
                    b"file://" + quote(new).encode()
                )
            choices = b"|".join(map(re.escape, sorted(self._replacements, key=len, reverse=True)))
            self._pattern = re.compile(rb"(?:(?<![\w.-])|(?<=-[IL]))(?:%s)(?![\w.-])" % choices)
        if b"\0" in content or not any(old in content for old in self._replacements):
            return content
        redirected = self._pattern.sub(lambda match: self._replacements[match[0]], content)
        shebang = re.match(rb"#!(/.*/bin/(?:python|pypy)[\w.]*)( -\w+)?\n", redirected)
        if shebang is None or content.startswith(shebang[0]):
            return redirected
        header = swarm_dependencies.format_shebang(os.fsdecode(shebang[1]), shebang[2] or b"")
        return header + redirected[shebang.end() :]


def _may_contain_paths(entry: _Entry) -> bool:
    """Return whether the file of `entry` is searched for paths to redirect."""
    if entry.status.st_size > MAX_REDIRECTED_FILE_BYTES:
        return False
    if not entry.is_dependency:
        return True
    directory, _, name = entry.source.rpartition("/")
    return (
        directory.endswith(("/bin", "/.bin", "/node_modules", "/.pnpm"))
        # Poetry writes absolute paths to RECORD, and an uninstall deletes each of them.
        or name in ("pyvenv.cfg", "direct_url.json", "RECORD", "installed-files.txt")
        or (directory.endswith("/site-packages") and swarm_dependencies.is_import_hook(name))
    )


def _compute_signature(status: os.stat_result) -> int:
    return hash((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def _backdate(mtime_ns: int) -> int:
    """Return a time before any checkout. Order is preserved, for files built from each other."""
    return max(mtime_ns - BACKDATE_NS, min(mtime_ns, MIN_MTIME_NS))


def _compute_digest(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7])


def _compute_fingerprint(entries: Iterable[_Entry], *other_lines: str) -> str:
    lines = sorted(
        f"{entry.source}\0{entry.status.st_size}\0{entry.status.st_mtime_ns}"
        for entry in entries
        if entry.is_input
    )
    return hashlib.sha256(os.fsencode("\0".join([*other_lines, *lines]))).hexdigest()


def _hash_change_times(statuses: Iterable[os.stat_result]) -> int:
    """Any write, and any new, renamed or deleted name, changes one of these times."""
    return hash(tuple([status.st_ctime_ns for status in statuses]))


def _read_digest(directory: str, *joined_paths: str) -> int | None:
    """Return the digest of the paths in `directory`, or None if one of them is missing."""
    paths = "\0".join(filter(None, joined_paths)).split("\0") if any(joined_paths) else []
    try:
        fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            return _hash_change_times([os.lstat(path, dir_fd=fd) for path in paths])
        finally:
            os.close(fd)
    except OSError:
        return None


@functools.cache
def _is_real_path(path: str) -> bool:
    return os.path.realpath(path) == path


def _is_intact(destination: str, package: _Package, *, checks_source_files: bool) -> bool:
    source = package.source
    return (
        _is_real_path(destination.rpartition("/")[0])  # a symlink there will be deleted
        and _read_digest(source, package.directories) == package.source_directory_digest
        and _read_digest(destination, package.directories, package.files) == package.copy_digest
        and (
            not checks_source_files
            or _read_digest(source, package.files) == package.source_file_digest
        )
    )


def _select_intact(
    packages: Mapping[str, _Package], *, checks_source_files: bool
) -> dict[str, _Package]:
    """Return the `packages` whose copy is up to date. A child process checks half of many."""

    def check(destinations: Sequence[str]) -> bytes:
        return bytes(
            _is_intact(path, packages[path], checks_source_files=checks_source_files)
            for path in destinations
        )

    paths = list(packages)
    own_count = len(paths) // 2 if len(paths) >= _MIN_SPLIT_PACKAGES else len(paths)
    read_fd, write_fd = os.pipe()
    if own_count < len(paths) and os.fork() == 0:
        try:
            os.write(write_fd, check(paths[own_count:]))
        finally:
            os._exit(0)
    os.close(write_fd)
    with open(read_fd, "rb") as pipe:
        results = check(paths[:own_count]) + pipe.read()
    return {path: packages[path] for path in compress(paths, results)}


def _load_index(path: str) -> _Index:
    with suppress(OSError, EOFError, ValueError, TypeError), open(path, "rb") as file:
        key, signatures, packages = marshal.loads(file.read())
        return _Index(key, signatures, {path: _Package(*fields) for path, fields in packages})
    return _Index(0, {}, {})


def _encode_index(index: _Index) -> bytes:
    packages = [(path, tuple(package)) for path, package in index.packages.items()]
    return marshal.dumps((index.key, index.signatures, packages))


class _Writer:
    """Applies a plan. `index` describes what the previous run wrote."""

    def __init__(self, index: _Index, redirector: _Redirector) -> None:
        self._index = index
        self._redirector = redirector
        self._previous = dict(index.signatures)
        self._signatures: dict[str, int] = {}
        self._can_reflink = True
        self._umask = os.umask(0)
        os.umask(self._umask)
        self.has_changed_inputs = False

    def build_index(
        self, key: int, plan: Mapping[str, _Entry], tracked_directories: Collection[str]
    ) -> _Index:
        """Return the index for `plan`, after all of its entries have been written."""
        packages = {}
        members: dict[str, dict[str, _Entry]] = {}
        for destination, entry in plan.items():
            if entry.kind is _Kind.INTACT:
                packages[destination] = self._index.packages[destination]
            elif entry.package and entry.package not in tracked_directories:
                members.setdefault(entry.package, {})[destination] = entry
        for destination, entries in members.items():
            if destination in entries and (package := self._record_package(destination, entries)):
                packages[destination] = package
        return _Index(key, self._signatures, packages)

    def _record_package(self, destination: str, entries: Mapping[str, _Entry]) -> _Package | None:
        """Return None if a file of the package could not be copied."""
        directories = {p: entry for p, entry in entries.items() if entry.kind is _Kind.DIRECTORY}
        files = {path: entry for path, entry in entries.items() if path not in directories}
        directory_paths, file_paths = (
            "\0".join(path[len(destination) + 1 :] or "." for path in paths)
            for paths in (directories, files)
        )
        copy_digest = _read_digest(destination, directory_paths, file_paths)
        if copy_digest is None:
            return None
        return _Package(
            entries[destination].source,
            directory_paths,
            file_paths,
            _hash_change_times(entry.status for entry in directories.values()),
            _hash_change_times(entry.status for entry in files.values()),
            copy_digest,
            _compute_fingerprint(files.values()),
            marshal.dumps({path: self._signatures.pop(path, 0) for path in files}),
        )

    def write_entry(self, destination: str, entry: _Entry) -> None:
        """Make `destination` a copy of `entry`, unless the index shows that it is one."""
        if entry.kind is _Kind.INTACT:
            return
        if entry.package == destination and destination in self._index.packages:
            self._previous |= marshal.loads(self._index.packages[destination].signatures)
        try:
            existing = os.lstat(destination)
        except FileNotFoundError:
            existing = None
        if entry.kind is _Kind.DIRECTORY:
            mode = stat.S_IMODE(entry.status.st_mode) | stat.S_IRWXU
            if existing is None:
                os.mkdir(destination)
            if existing is None or stat.S_IMODE(existing.st_mode) != mode:
                os.chmod(destination, mode)
            return
        source_signature = (_compute_signature(entry.status), self._redirector.signature)
        if existing is not None:
            signature = hash((source_signature, _compute_signature(existing)))
            if entry.kind is not _Kind.SHARED and self._previous.get(destination) == signature:
                self._signatures[destination] = signature
                return
            remove_tree(destination)
        if entry.kind is _Kind.SHARED:
            os.symlink(entry.source, destination)
            return
        try:
            if entry.kind is _Kind.SYMLINK:
                os.symlink(
                    self._redirector.redirect_symlink(entry.source, destination), destination
                )
            else:
                self._copy_file(destination, entry)
        except (FileNotFoundError, PermissionError) as error:
            if error.filename != entry.source:
                raise
            return  # the source is unreadable, or was deleted after the scan
        self.has_changed_inputs |= entry.is_input and not entry.is_dependency
        self._signatures[destination] = hash(
            (source_signature, _compute_signature(os.lstat(destination)))
        )

    def _copy_file(self, destination: str, entry: _Entry) -> None:
        with open(entry.source, "rb", buffering=0) as source:
            redirected = None
            if _may_contain_paths(entry):
                content = source.readall()
                redirected = self._redirector.redirect_text(content)
                if redirected == content:
                    redirected = None
                    source.seek(0)
            if redirected is not None:
                with open(destination, "xb") as output:
                    output.write(redirected)
            else:
                self._copy_content(source.fileno(), destination)
        mtime_ns = entry.status.st_mtime_ns
        if not entry.is_dependency:
            mtime_ns = _backdate(mtime_ns)
        os.chmod(destination, entry.status.st_mode & 0o777)
        os.utime(destination, ns=(mtime_ns, mtime_ns))

    def _copy_content(self, source_fd: int, destination: str) -> None:
        if sys.platform == "darwin" and self._can_reflink:
            at_fdcwd = -2
            if _load_libc().fclonefileat(source_fd, at_fdcwd, os.fsencode(destination), 0) == 0:
                return
            self._can_reflink = False
        output_fd = os.open(destination, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            if self._can_reflink:
                try:
                    fcntl.ioctl(output_fd, FICLONE, source_fd)
                    return
                except OSError:
                    self._can_reflink = False
            while chunk := os.read(source_fd, COPY_CHUNK_BYTES):
                while chunk:
                    chunk = chunk[os.write(output_fd, chunk) :]
        finally:
            os.close(output_fd)

    def write_generated(self, destination: str, file: swarm_dependencies.GeneratedFile) -> None:
        """Create `file` at `destination`, with the user's paths redirected if it asks for that."""
        remove_tree(destination)
        if file.symlink_target is not None:
            os.symlink(file.symlink_target, destination)
            return
        content = file.content
        if file.needs_redirect:
            content = self._redirector.redirect_text(content)
        with open(destination, "xb") as output:
            output.write(content)
        if content.startswith(b"#!"):
            os.chmod(destination, 0o777 & ~self._umask)


@functools.cache
def _load_libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


class _Synchronizer:
    """One run of `main`."""

    def __init__(
        self,
        request: SyncRequest,
        private_directory: str,
        index: _Index,
        intact_packages: Mapping[str, _Package],
    ) -> None:
        self._request = request
        self._index = index
        self._checkout = request["checkout"]
        self._sandbox = request["sandbox"].rstrip("/")
        self._private_directory = private_directory
        self._environment_directory = f"{self._private_directory}/python"
        self._excluded = sorted(
            {
                form
                for path in (*request["excluded"], self._sandbox, self._private_directory)
                for form in (os.path.normpath(path), os.path.realpath(path))
            }
        )
        self._tracked = {f"{self._sandbox}/{path}" for path in (*request["tracked"], ".git")}
        self._tracked_directories = self._collect_parents(self._tracked)
        self._intact_packages = {
            destination: package
            for destination, package in intact_packages.items()
            if destination not in self._tracked_directories
        }
        self._scanner = _Scanner(
            self._checkout, self._excluded, self._tracked, self._intact_packages
        )
        self._plan: dict[str, _Entry] = {}
        self._copied: list[str] = []
        self._linked: list[str] = []

    def _collect_parents(self, paths: Iterable[str]) -> set[str]:
        """Return the directories between `paths` and the sandbox's parent."""
        parents = {self._sandbox, self._private_directory, os.path.dirname(self._sandbox)}
        for path in paths:
            parent = path.rpartition("/")[0]
            while parent and parent not in parents:
                parents.add(parent)
                parent = parent.rpartition("/")[0]
        return parents

    def _is_copyable(self, path: str) -> bool:
        """Return whether the repository-relative `path` may be created in the sandbox."""
        return path.split("/")[0] not in ("", ".", "..") and not any(
            f"{self._sandbox}/{part}" in self._tracked
            or f"{self._checkout}/{part}" in self._scanner.excluded
            or part in self._linked
            for part in (path, *_list_ancestors(path))
        )

    def _expand_copy_globs(self, patterns: Iterable[str]) -> Iterator[str]:
        """Yield the ignored paths that match `patterns`, or lie in a directory that does."""
        ignored = set(self._list_ignored())
        prefix = self._request["project_prefix"]
        for pattern in patterns:
            for match in glob.iglob(
                os.path.normpath(prefix + pattern),
                root_dir=self._checkout,
                recursive=True,
                include_hidden=True,
            ):
                path = os.path.normpath(match)
                if not ignored.isdisjoint((path, *_list_ancestors(path))):
                    yield path
                elif os.path.isdir(f"{self._checkout}/{path}"):
                    yield from (entry for entry in ignored if _is_within(entry, path))

    def _list_ignored(self) -> list[str]:
        """Return the ignored entries, without the directories that merely contain such entries.

        git also lists a directory that no pattern matches if all of its files are ignored. A file
        that an agent adds there must be committed.
        """
        paths = [path.rstrip("/") for path in self._request["ignored"]]
        parents = {parent for path in paths for parent in _list_ancestors(path)}
        return [
            p for p in paths if p not in parents or is_dependency_or_cache(f"{self._checkout}/{p}")
        ]

    def _plan_links(self) -> None:
        prefix = self._request["project_prefix"]
        for path in _remove_nested(os.path.normpath(prefix + p) for p in self._request["link"]):
            source = f"{self._checkout}/{path}"
            destination = f"{self._sandbox}/{path}"
            if (
                self._is_copyable(path)
                and destination not in self._tracked_directories
                and os.path.exists(source)
            ):
                self._plan[destination] = _Entry(_Kind.SHARED, source, os.stat(source), True, True)
                self._scanner.excluded.add(source)
                self._linked.append(path)

    def _plan_copies(self) -> None:
        request = self._request
        selected = list(request["included"])
        defaults = []
        if request["copy"] is None:
            # A venv is often neither tracked nor ignored, and `.venv/` does not match a symlink.
            environments = [
                path
                for prefix in {request["project_prefix"], ""}
                for path in (f"{prefix}.venv", f"{prefix}venv")
                if os.path.isfile(f"{self._checkout}/{path}/pyvenv.cfg")
            ]
            markers = [path for path in request["ignored"] if path.endswith("/pyvenv.cfg")]
            defaults = [*self._list_ignored(), *environments, *map(os.path.dirname, markers)]
        else:
            selected += self._expand_copy_globs(request["copy"])
        for paths, is_selected in ((defaults, False), (selected, True)):
            for path in _remove_nested(paths):
                self._plan_copy(path, is_selected)
        # A tracked directory takes precedence over an ignored file of the same name.
        for directory in self._tracked_directories & self._plan.keys():
            del self._plan[directory]

    def _plan_copy(self, path: str, is_selected: bool) -> None:
        source = f"{self._checkout}/{path}"
        destination = f"{self._sandbox}/{path}"
        if not self._is_copyable(path):
            return
        planned_parents = [self._plan.get(f"{self._sandbox}/{p}") for p in _list_ancestors(path)]
        if any(parent and parent.kind is not _Kind.DIRECTORY for parent in planned_parents):
            return
        if os.path.islink(source) and swarm_dependencies.is_cargo_target(source):
            return
        if destination in self._tracked_directories and (
            os.path.islink(source) or not os.path.isdir(source)
        ):
            return
        is_dependency = not _DEPENDENCY_NAMES.isdisjoint(path.split("/")[:-1]) or any(
            parent and parent.is_dependency for parent in planned_parents
        )
        entries = self._scanner.scan_tree(
            source, destination, is_selected=is_selected, is_dependency=is_dependency
        )
        if entries:
            self._plan |= entries
            self._copied.append(path)
            if os.path.islink(source) and os.path.isfile(f"{source}/pyvenv.cfg"):
                self._scanner.environments.append(source)

    def _plan_python(self, python: swarm_dependencies.PythonPlan) -> None:
        self._scanner.excluded.add(self._checkout)  # a venv can contain the checkout
        for source, destination in python.clones.items():
            self._plan |= self._scanner.scan_tree(
                source, destination, is_selected=True, is_dependency=True
            )
        for path in python.omitted:
            entry = self._plan.pop(path, None)
            if entry is not None and entry.kind is _Kind.DIRECTORY:
                for child in [child for child in self._plan if child.startswith(f"{path}/")]:
                    del self._plan[child]
        for path in python.generated:
            self._plan.pop(path, None)

    def _plan_siblings(self, names: Sequence[str]) -> dict[str, str]:
        """Plan a copy beside the sandbox of each path dependency, and return the copies by source."""
        slot = os.path.dirname(self._sandbox)
        previous_names = read_sibling_names(self._private_directory)
        for name in os.listdir(slot):
            if name.startswith(".") or f"{slot}/{name}" == self._sandbox:  # the pool's own files
                continue
            is_obsolete = name in previous_names and name not in names
            if is_obsolete or os.path.islink(f"{slot}/{name}"):
                remove_tree(f"{slot}/{name}")
        if previous_names != names:
            with open(f"{self._private_directory}/siblings", "w") as record_file:
                json.dump(names, record_file)
        copies = {}
        for name in names:
            source = os.path.realpath(f"{os.path.dirname(self._checkout)}/{name}")
            destination = f"{slot}/{name}"
            copies[source] = destination
            scanner = _Scanner(source, self._excluded, (), self._intact_packages)
            if not os.path.isdir(source):
                self._plan |= scanner.scan_tree(source, destination, is_selected=False)
                continue
            self._plan[destination] = _Entry(_Kind.DIRECTORY, source, os.stat(source), False, False)
            for child in os.listdir(source):
                path = f"{source}/{child}"
                if child not in (".git", ".onlyne") and not os.path.isfile(f"{path}/pyvenv.cfg"):
                    self._plan |= scanner.scan_tree(
                        path, f"{destination}/{child}", is_selected=False
                    )
        return copies

    def _remove_unplanned(
        self, directories: Collection[str], kept: Collection[str], siblings: Iterable[str]
    ) -> None:
        """Delete each untracked path that is not in the plan, `directories` or `kept`."""
        pending = [self._sandbox, self._environment_directory, *filter(os.path.isdir, siblings)]
        while pending:
            directory = pending.pop()
            if not os.access(directory, os.R_OK | os.W_OK | os.X_OK):
                os.chmod(directory, stat.S_IMODE(os.lstat(directory).st_mode) | stat.S_IRWXU)
            with os.scandir(directory) as iterator:
                children = list(iterator)
            for child in children:
                path = child.path
                entry = self._plan.get(path)
                if path in directories or (entry is not None and entry.kind is _Kind.DIRECTORY):
                    if child.is_dir(follow_symlinks=False):
                        pending.append(path)
                    else:
                        os.unlink(path)
                elif entry is None and path not in self._tracked and path not in kept:
                    remove_tree(path)

    def _list_copied_inputs(self) -> Iterator[str]:
        """Yield the copied files in the sandbox that are not dependencies, as relative paths."""
        for path, entry in self._plan.items():
            is_input = entry.kind is _Kind.FILE and entry.is_input and not entry.is_dependency
            if is_input and _is_within(path, self._sandbox):
                yield path.removeprefix(f"{self._sandbox}/")

    def synchronize(self) -> SyncResult:
        """Bring the sandbox up to date, and return how to run commands in it."""
        request = self._request
        if os.path.islink(self._environment_directory):
            os.unlink(self._environment_directory)
        os.makedirs(self._environment_directory, exist_ok=True)
        self._plan_links()
        self._plan_copies()
        project = swarm_dependencies.Project(
            checkout=self._checkout,
            sandbox=self._sandbox,
            private_directory=self._private_directory,
            prefix=request["project_prefix"],
            tracked=request["tracked"],
            linked=self._linked,
            commands=request["commands"],
            env=request["env"],
        )
        python = swarm_dependencies.plan_python(
            project, self._scanner.environments, self._environment_directory
        )
        self._plan_python(python)
        siblings = self._plan_siblings(swarm_dependencies.list_siblings(project))
        path_map = siblings | {self._checkout: self._sandbox}
        path_map |= self._scanner.followed_symlinks | python.path_map
        build_caches = [
            path
            for path in swarm_dependencies.list_cargo_targets(project)
            if path not in self._plan and path not in self._tracked_directories
        ]

        redirector = _Redirector(path_map, self._excluded)
        selection = [request["copy"], request["link"], request["included"], python.omitted]
        key = _compute_digest(ascii([redirector.signature, *selection]))
        parents = self._collect_parents([*self._plan, *python.generated])
        if self._intact_packages and (
            key != self._index.key or not parents.isdisjoint(self._intact_packages)
        ):
            return _Synchronizer(request, self._private_directory, self._index, {}).synchronize()

        self._remove_unplanned(parents | self._tracked_directories, build_caches, siblings.values())
        for directory in sorted(parents - self._tracked_directories):
            os.makedirs(directory, exist_ok=True)
        writer = _Writer(self._index, redirector)
        for destination, entry in self._plan.items():
            writer.write_entry(destination, entry)
        for destination, file in python.generated.items():
            writer.write_generated(destination, file)
        swarm_dependencies.invalidate_cargo_caches(project, build_caches, writer.has_changed_inputs)
        index = writer.build_index(key, self._plan, self._tracked_directories)
        if index != self._index:
            replace_file(f"{self._private_directory}/index", _encode_index(index))

        path_map |= python.executable_map
        env = _redirect_variables(request["env"], path_map, self._excluded)
        env |= swarm_dependencies.build_env(project, python, {**request["env"], **env})
        kept = [path.removeprefix(f"{self._sandbox}/") for path in build_caches]
        extension_modules = [
            path
            for path, entry in self._plan.items()
            if not entry.is_dependency and path.endswith(".so")
        ]
        build_commands, stale_build_reason = swarm_dependencies.plan_node_builds(project)
        foreign_code_reason = swarm_dependencies.find_foreign_code_reason(project, python)
        return SyncResult(
            copied=_remove_nested([*self._copied, *self._linked, *kept]),
            env=env,
            path_map=path_map,
            install_commands=[
                *swarm_dependencies.list_node_install_commands(project),
                *swarm_dependencies.list_python_install_commands(
                    project, python, extension_modules
                ),
            ],
            build_commands=build_commands,
            stale_outputs=swarm_dependencies.find_stale_outputs(
                project, self._list_copied_inputs(), request["changed"]
            ),
            foreign_code_reason=foreign_code_reason or stale_build_reason,
            fingerprint=_compute_fingerprint(
                (entry for entry in self._plan.values() if entry.package not in index.packages),
                *swarm_dependencies.describe_toolchain(project, python),
                *sorted(package.fingerprint for package in index.packages.values()),
            ),
        )


def main() -> int:
    """Read a `SyncRequest` from stdin, apply it, and print the `SyncResult`.

    The arguments are the sandbox's private directory and a scope. While the scope stays the same,
    only the directories of the checkout's packages are checked, which shows every install.
    Return 0, or 1 after printing the cause of an `OSError` to stderr.
    """
    private_directory, scope = sys.argv[1:]
    gc.disable()  # the plan has no reference cycles, and each collection would traverse it
    scope_path = f"{private_directory}/scope"
    is_new_scope = True
    with suppress(OSError), open(scope_path) as file:
        is_new_scope = file.read() != scope
    index = _load_index(f"{private_directory}/index")
    intact_packages = _select_intact(index.packages, checks_source_files=is_new_scope)
    _ = swarm_dependencies.Project, hashlib.sha256  # resolves the lazy imports while git still runs
    request: SyncRequest = json.loads(sys.stdin.buffer.read())
    try:
        result = _Synchronizer(request, private_directory, index, intact_packages).synchronize()
        if is_new_scope:
            replace_file(scope_path, scope.encode())
    except OSError as error:
        print(f"cannot synchronize sandbox {request['sandbox']}: {error}", file=sys.stderr)
        return 1
    print(json.dumps(result), flush=True)
    os._exit(0)  # freeing the plan would take longer than the rest of a usual run
