"""The user's repository and the sandboxes' working trees, driven through the `git` command.

Only plumbing commands produce commits, so that no user setting changes their content.
"""

import filecmp
import os
import re
import shutil
import stat
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import dropwhile
from typing import NamedTuple

from swarm_errors import SwarmError, UnavailableError
from swarm_paths import read_file, remove_file
from swarm_process import (
    GIT_VARIABLE,
    CommandResult,
    invalidate_file_cache,
    run_command,
    run_in_background,
)
from swarm_sandbox_files import remove_tree
from swarm_text import encode_text, format_single_line

MIN_GIT_VERSION = (2, 38)  # for `merge-tree --write-tree`
PATCH_ARGUMENTS = ("diff-tree", "-r", "-M", "--no-commit-id")

# The user's hooks, signing and maintenance are for their own commands, and may wait for input.
_COMMON_SETTINGS = {
    "core.hooksPath": "/dev/null",
    "core.fsmonitor": "false",
    "commit.gpgSign": "false",
    "gc.auto": "0",
    "maintenance.auto": "false",
    "color.ui": "false",
    "i18n.commitEncoding": "UTF-8",
    "i18n.logOutputEncoding": "UTF-8",
    "submodule.recurse": "false",
}
# Any other value of these hides a change in a sandbox, or prevents saving it.
_WORKTREE_SETTINGS = {
    "core.bare": "false",
    "core.checkStat": "default",
    "core.fileMode": "true",
    "core.ignoreStat": "false",
    "core.safecrlf": "false",
    "core.sparseCheckout": "false",
    "core.splitIndex": "false",
    "core.symlinks": "true",
    "core.trustctime": "true",
    "core.untrackedCache": "false",
    "index.sparse": "false",
    "checkout.workers": "0",
}
# These are never an agent's change, even in a project that does not ignore them.
_ALWAYS_IGNORED = ("__pycache__/", "*.egg-info/")
_IGNORE_ARGUMENTS = ("--exclude-standard", *(f"--exclude={name}" for name in _ALWAYS_IGNORED))
_NO_TRANSPORT_ENV = {"GIT_ALLOW_PROTOCOL": "none"}
_GITLINK_MODE = "160000"
_MAX_AGENT_COMMITS = 1000
_MAX_CACHED_REVISIONS = 2000
_MAX_COMPARED_COMMITS = 200


def get_run_ref(family: str) -> str:
    return f"refs/swarm/runs/{family}"


def get_base_ref(family: str) -> str:
    """Return the ref that keeps `FamilyOrigin.updated_tip` from being garbage-collected."""
    return f"refs/swarm/bases/{family}"


def get_hop_ref(task_id: str) -> str:
    return f"refs/swarm/hops/{task_id}"


class TreeMerge(NamedTuple):
    tree: str  # has conflict markers where git can write them
    conflicted_paths: list[str]
    is_clean: bool


class Git:
    """Runs git with `options` before each subcommand, and creates files with `umask`."""

    def __init__(
        self,
        options: Sequence[str],
        env: Mapping[str, str],
        umask: int = -1,
        settings: Mapping[str, str] = {},
    ) -> None:
        self.env = {name: value for name, value in env.items() if not GIT_VARIABLE.fullmatch(name)}
        self.umask = umask
        self._object_ids: dict[str, str] = {}  # by a revision whose meaning cannot change
        all_settings = {**_COMMON_SETTINGS, **settings}
        self._prefix = ["git", *(*("-c", f"{k}={v}") for k, v in all_settings.items()), *options]

    def try_run(self, *arguments: str, stdin: str = "", **env: str) -> CommandResult:
        argv = [*self._prefix, *arguments]
        full_env = self.env | {"LANGUAGE": "en"} | env
        return run_command(
            argv, full_env, stdin=encode_text(stdin), timeout_s=None, umask=self.umask
        )

    def run(self, *arguments: str, stdin: str = "", **env: str) -> str:
        """Return stdout without its final newline. Raise `SwarmError` if git fails."""
        result = self.try_run(*arguments, stdin=stdin, **env)
        if result.exit_status:
            error_class = UnavailableError if "No space left" in result.stderr else SwarmError
            raise error_class(
                f"git {arguments[0]} failed: {format_single_line(result.stderr, 400)}"
            )
        return result.stdout.removesuffix("\n")

    def list_fields(self, subcommand: str, *arguments: str, **env: str) -> list[str]:
        """Run `subcommand -z`, and return its NUL-terminated fields."""
        return self.run(subcommand, "-z", *arguments, **env).split("\0")[:-1]

    def resolve_commit(self, revision: str) -> str | None:
        result = self.try_run(
            "rev-parse", "-q", "--verify", "--end-of-options", f"{revision}^{{commit}}"
        )
        return result.stdout.strip() or None

    def resolve_tree(self, commit: str) -> str:
        """Return the tree of `commit`, which must be an object id, since the result is cached."""
        return self._resolve_cached(f"{commit}^{{tree}}")

    def resolve_parent(self, commit: str) -> str:
        """Return the first parent of `commit`, which must be an object id."""
        return self._resolve_cached(f"{commit}^")

    def _resolve_cached(self, revision: str) -> str:
        object_id = self._object_ids.get(revision) or self.run("rev-parse", "--verify", revision)
        self._cache_object_id(revision, object_id)
        return object_id

    def _cache_object_id(self, revision: str, object_id: str) -> None:
        if len(self._object_ids) >= _MAX_CACHED_REVISIONS:
            self._object_ids.clear()
        self._object_ids[revision] = object_id

    def is_ancestor(self, commit: str, descendant: str) -> bool:
        return self.try_run("merge-base", "--is-ancestor", commit, descendant).exit_status == 0

    def list_changed_paths(self, old: str, new: str) -> list[str]:
        return self.list_fields("diff-tree", "-r", "--name-only", old, new)

    def count_changed_lines(self, old: str, new: str) -> int:
        """Return the added and deleted lines, plus one for each changed file."""
        rows = self.list_fields("diff-tree", "-r", "--numstat", old, new)
        counts = (count for row in rows for count in row.split("\t")[:2])
        return len(rows) + sum(int(count) for count in counts if count.isdigit())

    def format_diffstat(self, old: str, new: str) -> str:
        return self.run(*PATCH_ARGUMENTS, "--stat=100", "--stat-count=30", old, new)

    def format_shortstat(self, old: str, new: str) -> str:
        return self.run(*PATCH_ARGUMENTS, "--shortstat", old, new).strip()

    def has_equivalent_commit(self, commit: str, target: str) -> bool:
        """Return whether a commit of `target` that `commit` lacks adds and removes the same lines."""
        paths = self.list_changed_paths(f"{commit}^", commit)
        if not paths:
            return False
        limits = ("--no-merges", f"--max-count={_MAX_COMPARED_COMMITS}", target, f"^{commit}")
        candidates = self.run("rev-list", *limits, "--", f":(literal){paths[0]}")
        if not candidates:
            return False
        options = ("--stdin", "-r", "-p", "-U0", "--full-index")
        patches = self.run("diff-tree", *options, stdin=f"{commit}\n{candidates}\n")
        rows = self.run("patch-id", "--stable", stdin=f"{patches}\n").splitlines()
        patch_ids = {row.split()[1]: row.split()[0] for row in rows}
        return patch_ids.pop(commit, None) in patch_ids.values()

    def iterate_file_patches(self, old: str, new: str) -> Iterator[tuple[str, str, str]]:
        """Yield each changed path, as git quotes it, with its added and its removed text.

        The text of a new file includes its path. Binary files count as text.
        """
        options = ("-r", "-p", "-U0", "--text", "--no-prefix", "--no-renames")
        patch = self.run("diff-tree", *options, old, new)
        for section in f"\n{patch}".split("\ndiff --git ")[1:]:
            header, *lines = section.split("\n")
            path = header[: len(header) // 2]
            is_new = bool(lines) and lines[0].startswith("new file")
            body = list(dropwhile(lambda line: not line.startswith("@@"), lines))
            added, removed = ([line[1:] for line in body if line[:1] == sign] for sign in "+-")
            yield path, "\n".join([path if is_new else "", *added]), "\n".join(removed)

    def read_blob(self, revision: str, path: str) -> bytes | None:
        """Return the content of `path` in `revision`, or None if it has no such file."""
        result = self.try_run("cat-file", "blob", f"{revision}:{path}")
        return None if result.exit_status else os.fsencode(result.stdout)

    def create_commit(self, tree: str, parent: str, message: str, *options: str) -> str:
        commit = self.run("commit-tree", *options, "-p", parent, tree, stdin=message)
        self._cache_object_id(f"{commit}^{{tree}}", tree)
        if "-p" not in options and len(parent) == len(commit):
            self._cache_object_id(f"{commit}^", parent)
        return commit

    def apply_commit(self, commit: str, onto_tree: str) -> TreeMerge:
        """Merge the change from the first parent of `commit` to `commit` into `onto_tree`."""
        parent = self.resolve_parent(commit)
        if self.resolve_tree(parent) == onto_tree:
            return TreeMerge(self.resolve_tree(commit), [], is_clean=True)
        # A sibling commit makes `parent` the merge base; `--merge-base` needs git 2.40.
        sibling = self.create_commit(onto_tree, parent, "Merge target\n")
        options = ("--write-tree", "--name-only", "--no-messages", "-z")
        result = self.try_run("merge-tree", *options, sibling, commit)
        if result.exit_status not in (0, 1) or not result.stdout:
            raise SwarmError(f"git merge-tree failed: {format_single_line(result.stderr, 400)}")
        tree, *conflicted_paths = filter(None, result.stdout.split("\0"))
        return TreeMerge(tree, conflicted_paths, is_clean=result.exit_status == 0)


class Repository:
    """The repository that contains `path`. `prefix` is that path relative to `top`."""

    def __init__(self, path: str, env: Mapping[str, str], umask: int = -1) -> None:
        git = Git(["-C", path], env, umask)
        result = git.try_run(
            *("rev-parse", "--path-format=absolute", "--show-toplevel"),
            *("--git-dir", "--git-common-dir", "--show-object-format"),
        )
        if result.exit_status and "not a git repository" not in result.stderr:
            raise SwarmError(
                f"git cannot open the repository: {format_single_line(result.stderr, 400)}"
            )
        if result.exit_status:
            raise SwarmError(
                f"a sandbox needs a git repository ({format_single_line(result.stderr)}); "
                "run `git init` and commit"
            )
        version = re.findall(r"\d+", git.run("version"))[:2]
        if tuple(map(int, version)) < MIN_GIT_VERSION:
            raise SwarmError(
                f"a sandbox needs git 2.38 or later, not {'.'.join(version)}; upgrade it"
            )
        *directories, self.object_format = result.stdout.splitlines()
        self.top, self.git_directory, self.common_directory = map(os.path.realpath, directories)
        self.prefix = os.path.join(os.path.relpath(path, self.top), "").removeprefix("./")
        if any(
            git.try_run("var", f"GIT_{role}_IDENT").exit_status for role in ("AUTHOR", "COMMITTER")
        ):
            for role in ("AUTHOR", "COMMITTER"):
                git.env[f"GIT_{role}_NAME"] = "onlyne-swarm"
                git.env[f"GIT_{role}_EMAIL"] = "swarm@localhost"
        self.git = Git(["-C", self.top], git.env, umask)

    def get_head(self) -> str:
        commit = self.git.resolve_commit("HEAD")
        if not commit:
            raise SwarmError("a sandbox starts from a commit, and this repository has none; commit")
        return commit

    def get_branch(self) -> str | None:
        """Return the current branch, or None while HEAD is detached."""
        ref = self.git.try_run("symbolic-ref", "-q", "HEAD").stdout.strip()
        return ref.removeprefix("refs/heads/") or None

    def find_unfinished_operation(self) -> str | None:
        """Return the name of the git command whose abort would discard a commit made now."""
        markers = {
            "rebase-merge": "rebase",
            "rebase-apply": "rebase",
            "BISECT_LOG": "bisect",
            "MERGE_HEAD": "merge",
            "sequencer": "cherry-pick",
        }
        paths = {f"{self.git_directory}/{name}": command for name, command in markers.items()}
        return next((command for path, command in paths.items() if os.path.exists(path)), None)

    def requires_signing(self) -> bool:
        """Return the user's `commit.gpgSign`, which our own commands override."""
        argv = ["git", "-C", self.top, "config", "--type=bool", "commit.gpgSign"]
        return run_command(argv, self.git.env).stdout.strip() == "true"

    def list_uncommitted_paths(self) -> list[str]:
        arguments = ("--porcelain", "--no-renames", "-uall")
        entries = self.git.list_fields("status", *arguments, GIT_OPTIONAL_LOCKS="0")
        return [entry[3:] for entry in entries]

    def list_ignored_entries(self) -> list[str]:
        """Return the checkout's ignored files, and its ignored directories with a final slash."""
        options = ("-o", "-i", "--directory", "--exclude=node_modules/", *_IGNORE_ARGUMENTS)
        return self.git.list_fields("ls-files", *options)

    def list_included_entries(self) -> list[str]:
        """Return the untracked entries that a `.worktreeinclude` file selects."""
        if not any(
            os.path.isfile(f"{self.top}/{prefix}.worktreeinclude") for prefix in ("", self.prefix)
        ):
            return []
        return self.git.list_fields(
            "ls-files", "-o", "-i", "--exclude-per-directory=.worktreeinclude"
        )

    def build_tree(
        self,
        start: str,
        source: str,
        paths: Collection[str],
        files: Mapping[str, bytes],
        index: str,
    ) -> str:
        """Return the tree of `start`, with `paths` as they are in `source`, and with `files`.

        `index` is the path for a temporary index file.
        """
        entries = dict.fromkeys(paths, "0 " + "0" * len(start))  # mode 0 removes the path
        for row in self.git.list_fields("ls-tree", "-r", source):
            entry, _, path = row.partition("\t")
            if path in entries:
                entries[path] = entry
        for path, content in files.items():
            blob = self.git.run("hash-object", "-w", "--stdin", stdin=os.fsdecode(content))
            entries[path] = f"100644 {blob}"
        git = Git(["-C", self.top], self.git.env, self.git.umask, _WORKTREE_SETTINGS)
        rows = "".join(f"{entry}\t{path}\0" for path, entry in entries.items())
        try:
            git.run("read-tree", start, GIT_INDEX_FILE=index)
            git.run("update-index", "-z", "--index-info", stdin=rows, GIT_INDEX_FILE=index)
            return git.run("write-tree", GIT_INDEX_FILE=index)
        finally:
            remove_file(index)


class Snapshot(NamedTuple):
    tree: str
    nested_repositories: list[str]  # changed submodules and new repositories; not in `tree`


class Worktree:
    """The files in `top`, which two repositories describe.

    The scheduler reads and writes them through the user's repository and the index at
    `index_path`, so the user's filters and attributes apply. The agent gets a repository of its
    own in `top/.git`, which borrows the user's objects: its stash, branches and configuration
    are private, and nothing that it does to them can hide a change.
    """

    def __init__(
        self, repository: Repository, top: str, index_path: str, *, is_networked: bool = False
    ) -> None:
        self.repository = repository
        self.top = top
        self._index_path = index_path
        self._snapshot_index_path = f"{index_path}.snapshot-{os.getpid()}"
        self._is_networked = is_networked
        self._submodule_paths: list[str] | None = None  # those in the index, if they are known
        env = repository.git.env
        options = ["-C", top, f"--work-tree={top}"]
        self._git = Git(
            [*options, f"--git-dir={repository.git_directory}"],
            env,
            repository.git.umask,
            _WORKTREE_SETTINGS,
        )

    # Checking out

    def check_out(self, head: str, content: str) -> list[str]:
        """Reset the tracked files to the commit `content`, and HEAD to `head`; return their paths.

        Untracked files stay.
        """
        os.makedirs(self.top, exist_ok=True)
        remove_file(f"{self._index_path}.lock")
        self._invalidate_file_cache()
        with run_in_background(self._create_agent_repository) as wait_for_repository:
            self._git.run("read-tree", "--reset", "-u", content, GIT_INDEX_FILE=self._index_path)
            wait_for_repository()
        self._set_agent_head(head)
        paths, submodules = self._list_tracked(self._index_path)
        self._submodule_paths = list(submodules)
        for path, commit in submodules.items():
            self._check_out_submodule(path, commit)
        return paths

    def _list_tracked(self, index_path: str) -> tuple[list[str], dict[str, str]]:
        """Return every tracked path, and the commit of each submodule by its path."""
        rows = self._git.list_fields("ls-files", "--stage", GIT_INDEX_FILE=index_path)
        submodules = {
            row.partition("\t")[2]: row.split()[1] for row in rows if row.startswith(_GITLINK_MODE)
        }
        return [row.partition("\t")[2] for row in rows], submodules

    def _check_out_submodule(self, path: str, commit: str) -> None:
        """Populate a submodule if the user's checkout has `commit` of it, and else empty it."""
        source = f"{self.repository.top}/{path}"
        destination = f"{self.top}/{path}"
        index_path = f"{self._index_path}-{path.replace('/', '%')}"
        git = self.repository.git
        if os.path.exists(f"{source}/.git"):
            repository = Repository(source, git.env, git.umask)
            if repository.git.resolve_commit(commit):
                worktree = Worktree(repository, destination, index_path)
                worktree.check_out(commit, commit)
                worktree._git.run("clean", "-qffdx", GIT_INDEX_FILE=index_path)
                return
        remove_tree(destination)
        os.makedirs(destination)

    def _create_agent_repository(self) -> None:
        repository = self.repository
        common = repository.common_directory
        directory = f"{self.top}/.git"
        refs = repository.git.run(
            *("for-each-ref", "--format=%(objectname) %(refname)"),
            *("refs/heads", "refs/tags", "refs/remotes", "refs/notes"),
        )
        settings = {
            "include.path": f"{common}/config",
            **_WORKTREE_SETTINGS,
            "core.hooksPath": "/dev/null",
            "core.fsmonitor": "false",
            "commit.gpgSign": "false",  # an isolated agent has no access to the user's keys
            "tag.gpgSign": "false",
            "core.logAllRefUpdates": "true",
            "core.repositoryFormatVersion": "1",
            "extensions.objectFormat": repository.object_format,
            "lfs.storage": f"{common}/lfs",
            "gc.auto": "0",
            "maintenance.auto": "false",
        }
        user_excludes = _read_text(f"{common}/info/exclude")
        files = {
            "info/exclude": "\n".join([user_excludes, *_ALWAYS_IGNORED, ""]),
            "config": format_git_config(settings.items()),
            "objects/info/alternates": f"{common}/objects\n",
            "packed-refs": f"{refs}\n" if refs else "",
        }
        remove_tree(directory)
        for name in ("objects/info", "refs/heads", "refs/tags", "info", "hooks"):
            os.makedirs(f"{directory}/{name}")
        for name, text in files.items():
            _write_text(f"{directory}/{name}", text)
        for name in ("shallow", "info/attributes"):
            with suppress(FileNotFoundError):
                shutil.copyfile(f"{common}/{name}", f"{directory}/{name}")
        with suppress(FileNotFoundError):  # its filter reads the key from the git directory
            shutil.copytree(f"{repository.git_directory}/git-crypt", f"{directory}/git-crypt")

    def relink_agent_repository(self) -> None:
        """Point the agent's repository at the user's, if that has been moved."""
        common = self.repository.common_directory
        alternates_path = f"{self.top}/.git/objects/info/alternates"
        config_path = f"{self.top}/.git/config"
        if not _is_regular_file(alternates_path) or not _is_regular_file(config_path):
            return
        old_common = _read_text(alternates_path).removesuffix("/objects\n")
        if old_common != common and os.path.isabs(old_common):
            _write_text(config_path, _read_text(config_path).replace(old_common, common))
            _write_text(alternates_path, f"{common}/objects\n")

    def _get_agent_git_directory(self) -> str:
        """Return `top/.git`, or the directory that it names in a worktree of release 0.8.0."""
        path = f"{self.top}/.git"
        if os.path.isfile(path):
            return _read_text(path).removeprefix("gitdir: ").rstrip("\n")
        return path

    def _set_agent_head(self, head: str) -> None:
        directory = self._get_agent_git_directory()
        _write_text(f"{directory}/HEAD", f"{head}\n")
        remove_file(f"{directory}/index")
        shutil.copy2(self._index_path, f"{directory}/index")

    def move_to(
        self, old_tree: str, tree: str, head: str, overwritable_paths: Collection[str]
    ) -> bool:
        """Apply the change from `old_tree` to `tree` to the last snapshot's files, and set HEAD.

        A file that already has its new content is left alone, so an interrupted call can be
        repeated. Return False, and change nothing, if a file that must be updated has neither
        content and is not in `overwritable_paths`.
        """
        index = self._snapshot_index_path
        changed_paths = self._git.list_changed_paths(old_tree, tree)
        if overwritten_paths := [path for path in changed_paths if path in overwritable_paths]:
            self._update_index(index, overwritten_paths)
            current_tree = self._git.run("write-tree", GIT_INDEX_FILE=index)
            old_tree = self.repository.build_tree(
                old_tree, current_tree, overwritten_paths, {}, f"{index}.old"
            )
        self._git.try_run("update-index", "-q", "--refresh", GIT_INDEX_FILE=index)
        result = self._git.try_run("read-tree", "-m", "-u", old_tree, tree, GIT_INDEX_FILE=index)
        if result.exit_status:
            return False
        os.replace(index, self._index_path)
        self._submodule_paths = None
        if not os.path.isdir(self._get_agent_git_directory()):
            self._create_agent_repository()
        self._set_agent_head(head)
        return True

    # Reading changes

    def take_snapshot(self, base_commit: str, is_excluded: Callable[[str], bool]) -> Snapshot:
        """Write a tree of the files that git does not ignore, or that the agent added by force.

        Paths for which `is_excluded` is true keep their content from the last checkout.
        `base_commit` is used only to rebuild a deleted index.
        """
        self._invalidate_file_cache()
        index = self._snapshot_index_path
        remove_file(f"{index}.lock")
        try:
            shutil.copy2(self._index_path, index)
        except FileNotFoundError:
            self._git.run("read-tree", base_commit, GIT_INDEX_FILE=index)
        list_untracked = partial(
            self._git.list_fields, "ls-files", "-o", *_IGNORE_ARGUMENTS, GIT_INDEX_FILE=index
        )
        with run_in_background(list_untracked) as get_untracked:
            modified, deleted, nested = self._list_tracked_changes(index)
            force_added, untracked_by_agent = self._compare_agent_index(index)
            added = [path for path in get_untracked() if not is_excluded(path.removesuffix("/"))]
        nested += [path.removesuffix("/") for path in added if path.endswith("/")]
        if removed := [*deleted, *untracked_by_agent]:
            self._update_index(index, removed, "--force-remove")
        rewritten = set(modified) - untracked_by_agent
        written = [
            *(path for path in rewritten if not is_excluded(path)),
            *(path for path in added if not path.endswith("/")),
            *force_added,
        ]
        self._update_index(index, written)
        return Snapshot(self._git.run("write-tree", GIT_INDEX_FILE=index), sorted(set(nested)))

    def discard_snapshot(self) -> None:
        remove_file(self._snapshot_index_path)

    def _update_index(self, index: str, paths: Sequence[str], *options: str) -> None:
        if paths:
            arguments = (
                "update-index",
                "-z",
                "--add",
                "--remove",
                "--replace",
                *options,
                "--stdin",
            )
            self._git.run(*arguments, stdin=_join_paths(paths), GIT_INDEX_FILE=index)

    def _list_tracked_changes(self, index: str) -> tuple[list[str], list[str], list[str]]:
        """Return the modified files, the deleted files and the changed submodules."""
        arguments = ("--raw", "--ignore-submodules=dirty")
        fields = self._git.list_fields("diff-files", *arguments, GIT_INDEX_FILE=index)
        candidates, deleted, submodules = [], [], []
        for row, path in zip(fields[::2], fields[1::2], strict=True):
            if row.endswith("D"):
                deleted.append(path)
            elif _GITLINK_MODE in row.removeprefix(":").split()[:2]:
                submodules.append(path)
            elif _read_file_type(f"{self.top}/{path}") in (stat.S_IFREG, stat.S_IFLNK):
                candidates.append(path)
            else:
                deleted.append(path)
        if self._submodule_paths is None:
            self._submodule_paths = list(self._list_tracked(index)[1])
        submodules += filter(self._has_submodule_edits, self._submodule_paths)
        return self._filter_rewritten(index, candidates), deleted, submodules

    def _filter_rewritten(self, index: str, paths: list[str]) -> list[str]:
        """Return the `paths` that differ from a fresh checkout.

        Git's own comparison also reports an untouched file whose blob is not normalized, such
        as a CRLF blob with the attribute `eol=lf`.
        """
        if not paths:
            return []
        directory = f"{index}.files"
        remove_tree(directory)
        try:
            arguments = ("checkout-index", "-z", f"--prefix={directory}/", "--stdin")
            self._git.run(*arguments, stdin=_join_paths(paths), GIT_INDEX_FILE=index)
            return [p for p in paths if not _is_same_file(f"{directory}/{p}", f"{self.top}/{p}")]
        finally:
            remove_tree(directory)

    def _has_submodule_edits(self, path: str) -> bool:
        directory = f"{self.top}/{path}"
        if not os.path.exists(f"{directory}/.git"):
            return os.path.isdir(directory) and bool(os.listdir(directory))
        # `git status` there would run the filters that the agent has configured.
        git = Git(["-C", directory], self._git.env | _NO_TRANSPORT_ENV)
        staged_options = ("--cached", "--quiet", "--ignore-submodules=dirty", "HEAD", "--")
        if git.try_run("diff-index", *staged_options).exit_status == 1:
            return True
        index = git.try_run("rev-parse", "--path-format=absolute", "--git-path", "index").stdout
        options = ["-C", directory, f"--git-dir={self.repository.git_directory}", "--work-tree=."]
        git = Git(options, self._git.env, settings=_WORKTREE_SETTINGS)
        arguments = ("ls-files", "-z", "--modified", "--others", *_IGNORE_ARGUMENTS)
        env = {"GIT_INDEX_FILE": index.removesuffix("\n")}
        if git.try_run(*arguments, **env).stdout:
            return True
        rows = git.try_run("ls-files", "-z", "--stage", **env).stdout.split("\0")
        nested = (row.partition("\t")[2] for row in rows if row.startswith(_GITLINK_MODE))
        return any(self._has_submodule_edits(f"{path}/{name}") for name in nested)

    def _compare_agent_index(self, index: str) -> tuple[list[str], set[str]]:
        """Return the ignored files that the agent added to its index, and those that it removed."""
        agent_index = f"{self._get_agent_git_directory()}/index"
        if not os.path.isfile(agent_index) or filecmp.cmp(agent_index, index):
            return [], set()
        arguments = ("ls-files", "-z", "--cached", "--ignored", *_IGNORE_ARGUMENTS)
        agent_result = self._git.try_run(*arguments, GIT_INDEX_FILE=agent_index)
        if agent_result.exit_status:
            return [], set()
        agent_paths = set(agent_result.stdout.split("\0"))
        own_paths = set(self._git.run(*arguments, GIT_INDEX_FILE=index).split("\0"))
        added = [
            path for path in agent_paths - own_paths if not os.path.isdir(f"{self.top}/{path}")
        ]
        return added, own_paths - agent_paths

    def list_ignored_entries(self) -> list[str]:
        """Return the ignored files and directories that the last snapshot lacks."""
        arguments = ("-o", "-i", "--directory", *_IGNORE_ARGUMENTS)
        index = self._snapshot_index_path
        entries = self._git.list_fields("ls-files", *arguments, GIT_INDEX_FILE=index)
        return [entry.removesuffix("/") for entry in entries]

    def list_snapshot_paths(self) -> list[str]:
        return self._list_tracked(self._snapshot_index_path)[0]

    def list_modified_paths(self) -> list[str]:
        """Return the tracked files that have been written or deleted since the checkout."""
        self._invalidate_file_cache()
        return self._git.list_fields("diff-files", "--name-only", GIT_INDEX_FILE=self._index_path)

    def _invalidate_file_cache(self) -> None:
        if self._is_networked:  # git would trust a stale size, and miss or truncate an edit
            invalidate_file_cache(self.top, self._git.env)

    # The agent's repository

    def _open_agent_repository(self) -> Git:
        """Return a `Git` that reads the agent's objects and refs, but not its configuration.

        Its commands run outside any isolation, and a configuration can name programs to execute.
        """
        directory = f"{self.top}/.git"
        options = ["-C", self.top, f"--work-tree={self.top}", f"--git-dir={directory}"]
        git = Git(options, self.repository.git.env, self.repository.git.umask)
        git.env |= _NO_TRANSPORT_ENV
        if os.path.isfile(directory):
            return git
        common = f"{self._index_path}.common"
        remove_tree(common)
        os.makedirs(common)
        for name in ("objects", "refs", "packed-refs", "logs", "shallow", "worktrees"):
            os.symlink(f"{directory}/{name}", f"{common}/{name}")
        settings = {
            "core.repositoryFormatVersion": "1",
            "extensions.objectFormat": self.repository.object_format,
        }
        _write_text(f"{common}/config", format_git_config(settings.items()))
        git.env["GIT_COMMON_DIR"] = common
        return git

    def find_work_parent(self, base_commit: str, tree: str) -> str:
        """Return the commit that the agent's change in `tree` is relative to.

        That is `base_commit`, unless the agent has checked out a commit that does not descend
        from it. HEAD also moves in `git reset --soft`, so the smaller diff decides.
        """
        head_file = f"{self._get_agent_git_directory()}/HEAD"
        if read_file(head_file) in (None, f"{base_commit}\n".encode()):
            return base_commit
        agent_git = self._open_agent_repository()
        if agent_git.is_ancestor(base_commit, "HEAD"):
            return base_commit
        arguments = ("rev-list", "--first-parent", f"--max-count={_MAX_AGENT_COMMITS}", "HEAD")
        history = agent_git.try_run(*arguments).stdout.split()
        private = agent_git.try_run(*arguments, "--not", "--alternate-refs").stdout.split()
        if len(private) >= len(history):
            return base_commit
        candidates = (base_commit, history[len(private)])
        return min(candidates, key=lambda commit: self._git.count_changed_lines(commit, tree))

    def save_agent_commits(self, get_ref_prefix: Callable[[list[str]], str]) -> list[str]:
        """Fetch the agent's stashes, and its commits that HEAD lacks; return their new refs.

        `get_ref_prefix` is called with the revision range of the fetched commits.
        """
        directory = f"{self.top}/.git"
        objects = f"{directory}/objects"
        if not os.path.isdir(objects) or os.listdir(objects) == ["info"]:
            return []
        stashes = re.findall(r"(?m)^\w+ (\w+) ", _read_text(f"{directory}/logs/refs/stash"))
        # A commit on a detached HEAD has no ref once the agent has checked out another.
        departures = re.findall(
            r"(?m)^(\w+) [^\t]*\tcheckout: ", _read_text(f"{directory}/logs/HEAD")
        )
        agent_git = self._open_agent_repository()
        history = agent_git.try_run(
            *("rev-list", "--ignore-missing", "--parents", "--all", *stashes, *departures),
            *("--not", "HEAD", "--alternate-refs"),
            GIT_REF_PARANOIA="0",
        )
        rows = [row.split() for row in history.stdout.splitlines()]
        parents = {parent for row in rows for parent in row[1:]}
        tips = [row[0] for row in rows if row[0] not in parents]
        refs = {}
        if tips:
            # Packing needs no transport, which the user's configuration may restrict.
            revisions = [*tips, *(f"^{parent}" for parent in parents - {row[0] for row in rows})]
            pack = agent_git.run(
                "pack-objects", "-q", "--revs", f"{directory}/saved", stdin="\n".join(revisions)
            )
            content = _read_text(f"{directory}/saved-{pack}.pack")
            self.repository.git.run("unpack-objects", "-q", stdin=content)
            ref_prefix = get_ref_prefix(revisions)
            refs = {commit: f"{ref_prefix}-{commit[:8]}" for commit in tips}
            updates = "".join(f"update {ref} {commit}\n" for commit, ref in refs.items())
            self.repository.git.run("update-ref", "--stdin", stdin=updates)
        return list(refs.values())


def format_git_config(settings: Iterable[tuple[str, str]]) -> str:
    """Return a git configuration file that sets each `section.key` to its value, in order."""
    lines = []
    for name, value in settings:
        section, _, key = name.partition(".")
        escaped = value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
        lines.append(f'[{section}]\n\t{key} = "{escaped}"\n')
    return "".join(lines)


def _read_text(path: str) -> str:
    return os.fsdecode(read_file(path) or b"")


def _write_text(path: str, text: str) -> None:
    if os.path.islink(path):  # the agent's, which may point outside its sandbox
        os.unlink(path)
    with open(path, "wb") as file:
        file.write(os.fsencode(text))


def _join_paths(paths: Iterable[str]) -> str:
    return "".join(f"{path}\0" for path in paths)


def _read_file_type(path: str) -> int | None:
    try:
        return stat.S_IFMT(os.lstat(path).st_mode)
    except FileNotFoundError:
        return None


def _is_regular_file(path: str) -> bool:
    return os.path.isfile(path) and os.path.realpath(path) == path


def _is_same_file(expected_path: str, actual_path: str) -> bool:
    """Compare the type, the executable bit and the content."""
    expected_mode = os.lstat(expected_path).st_mode
    actual_mode = os.lstat(actual_path).st_mode
    if stat.S_IFMT(expected_mode) != stat.S_IFMT(actual_mode):
        return False
    if stat.S_ISLNK(actual_mode):
        return os.readlink(expected_path) == os.readlink(actual_path)
    if (expected_mode ^ actual_mode) & stat.S_IXUSR:
        return False
    filecmp.clear_cache()
    return filecmp.cmp(expected_path, actual_path, shallow=False)
