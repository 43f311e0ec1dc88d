"""`prune`: deletes what ended hops left behind, but no only copy of work unless forced."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple, TypedDict

from swarm_agents import get_agent
from swarm_backlog import get_backlog_status, list_backlogs, list_items
from swarm_errors import SwarmError
from swarm_git import Git, Repository, get_base_ref, get_run_ref
from swarm_ledger import Ledger, open_readonly_ledger
from swarm_merge import (
    HopCommit,
    filter_unmerged_groups,
    list_commits_by_family,
    list_unmerged_by_family,
    resolve_revisions,
)
from swarm_paths import Root
from swarm_sandbox import SandboxPool, open_client_pool
from swarm_sandbox_files import remove_tree
from swarm_task import DONE, AgentSession, FailureKind, GatePhase, PoolRecord, Task
from swarm_tree import Tree

_TASK_REF = re.compile(r"refs/swarm/(\w+)/([0-9a-f-]{36})(-\w+)?")


class PruneResult(TypedDict):
    removed: list[str]  # ids of the tasks whose hop directory was deleted
    bytes: int
    refs: list[str]
    sandboxes: int
    sessions: int
    kept: list[str]  # ids of the tasks whose work has no other copy


class _TaskRef(NamedTuple):
    name: str
    kind: str
    task: Task


def prune(root: Root, min_age_s: float, *, force: bool) -> PruneResult:
    pool = open_client_pool(root, Tree(root, bare=True))
    with open_readonly_ledger(root) as ledger:
        return _Pruner(pool, ledger, time.time() - min_age_s, force=force).run()


class _Pruner:
    def __init__(self, pool: SandboxPool, ledger: Ledger, cutoff: float, *, force: bool) -> None:
        self._pool = pool
        self._root = pool.root
        self._ledger = ledger
        self._cutoff = cutoff
        self._force = force
        self._kept: set[str] = set()
        self._size_bytes = 0
        records = ledger.list_records(PoolRecord)
        directories = [
            key for key, record in records.items() if record.swarm_id == pool.root.swarm_id
        ]
        self._saved_parents = {f"{path}/saved" for path in (pool.local_directory, *directories)}

    def run(self) -> PruneResult:
        is_copied = self._ledger.is_copied(self._root)  # then the sessions are the original's
        session_count = 0 if is_copied else self._prune_sessions()
        removed = self._prune_hop_directories()
        self._prune_saved_files()
        for entry in _list_entries(self._root.tests_directory):
            if entry.stat().st_mtime < self._cutoff and not self._ledger.list_open_tasks():
                self._remove_directory(entry.path)
        refs: list[str] = []
        sandbox_count = 0
        try:
            repository = self._pool.repository
        except SwarmError:  # this swarm is in no repository
            pass
        else:
            refs = self._prune_refs(repository)
            sandbox_count = self._pool.delete_idle()
        return {
            "removed": removed,
            "bytes": self._size_bytes,
            "refs": refs,
            "sandboxes": sandbox_count,
            "sessions": session_count,
            "kept": sorted(self._kept),
        }

    def _is_expired(self, task: Task) -> bool:
        return bool(task.reclaimed) and (task.ended_at or 0) <= self._cutoff

    def _count_bytes(self, path: str) -> None:
        for directory, _, names in os.walk(path):
            self._size_bytes += sum(os.lstat(f"{directory}/{name}").st_size for name in names)

    def _remove_directory(self, path: str) -> None:
        self._count_bytes(path)
        remove_tree(path)

    def _prune_sessions(self) -> int:
        """Delete the agents' sessions that no task can resume, and return their number."""
        sessions = {}
        needed_directories = set()
        for key, session in self._ledger.list_records(AgentSession).items():
            if os.path.isdir(session.directory):
                sessions[session.directory] = session
                task = self._ledger.get_latest_attempt(key.partition(":")[0])
                if task is None or not self._is_expired(task) or self._is_needed(task):
                    needed_directories.add(session.directory)
        expired = [
            session
            for directory, session in sessions.items()
            if directory not in needed_directories
            and directory.startswith(f"{self._root.state_directory}/")
        ]
        for session in expired:
            self._count_bytes(session.directory)
            get_agent(session.agent).delete_session(session)
            remove_tree(session.directory)
        return len(expired)

    def _prune_hop_directories(self) -> list[str]:
        removed = []
        for entry in _list_entries(self._root.hops_directory):
            task = self._ledger.get_task(entry.name)
            if (
                not task
                or not self._is_expired(task)
                or entry.is_symlink()
                or self._is_needed(task)
            ):
                continue
            is_only_copy = os.path.isdir(f"{entry.path}/ignored") and not any(
                os.path.isdir(f"{parent}/{task.task_id}") for parent in self._saved_parents
            )
            if is_only_copy and not self._force:
                self._kept.add(task.task_id)
            else:
                self._remove_directory(entry.path)
                removed.append(task.task_id)
        return removed

    def _is_needed(self, task: Task) -> bool:
        """Return whether a later hop's prompt, or a `retry`, will use the task's directory."""
        ledger = self._ledger
        if task.task_id == task.family and ledger.is_family_open(task.family):
            return True
        if not all(join.has_ended for join in ledger.list_dependent_joins(task)):
            return True
        latest = ledger.get_latest_attempt(task.task_id) or task
        return task.failure_kind is FailureKind.HANDED_OFF and latest.ledger_state != DONE

    def _prune_saved_files(self) -> None:
        for entry in [*_list_entries(parent) for parent in self._saved_parents]:
            task = self._ledger.get_task(entry.name)
            if task and self._is_expired(task):
                if self._force:
                    self._remove_directory(entry.path)
                else:
                    self._kept.add(task.task_id)

    def _prune_refs(self, repository: Repository) -> list[str]:
        git = repository.git
        if repository.get_branch() is None and not self._force:
            return []  # what a detached HEAD has may be in no branch
        refs_by_family: defaultdict[str, list[_TaskRef]] = defaultdict(list)
        names = git.run("for-each-ref", "--format=%(refname)", "refs/swarm").split()
        for name in names:
            match = _TASK_REF.fullmatch(name)
            task = self._ledger.get_task(match[2]) if match else None
            if match and task:
                is_extra = match[1] == "hops" and match[3]  # other commits, which have a secret
                kind = "extra" if is_extra else match[1]
                refs_by_family[task.family].append(_TaskRef(name, kind, task))
        expired = {
            key: refs for key, refs in refs_by_family.items() if self._is_family_expired(key)
        }
        try:
            deleted = self._select_refs(repository, expired)
        except SwarmError:
            deleted = []
            for family, refs in expired.items():
                with suppress(SwarmError):  # its commits are unreadable, so nothing proves a copy
                    deleted += self._select_refs(repository, {family: refs})
        deleted += self._select_backlog_refs(repository, set(names))
        git.run("update-ref", "--stdin", stdin="".join(f"delete {ref}\n" for ref in deleted))
        return deleted

    def _is_family_expired(self, family: str) -> bool:
        return all(map(self._is_expired, self._ledger.list_family_tasks(family)))

    def _select_backlog_refs(self, repository: Repository, existing_refs: set[str]) -> list[str]:
        """Return the refs of the backlogs that have ended, and whose work the user's branch has."""
        git = repository.git
        ledger = self._ledger
        backlog_ids = [
            backlog.backlog_id
            for backlog in list_backlogs(ledger)
            if get_run_ref(backlog.backlog_id) in existing_refs
            and get_backlog_status(ledger, backlog)["ended"]
            and all(
                self._is_family_expired(i.family) for i in list_items(ledger, backlog) if i.family
            )
        ]
        if backlog_ids and not self._force:
            commits = list_commits_by_family(git, ledger, backlog_ids)
            unmerged = filter_unmerged_groups(git, commits, repository.get_head())
            backlog_ids = [key for key, hops in unmerged.items() if not hops]
        refs = [*(get_run_ref(key), get_base_ref(key)) for key in backlog_ids]
        return [ref for ref in refs if ref in existing_refs]

    def _select_refs(
        self, repository: Repository, refs_by_family: Mapping[str, list[_TaskRef]]
    ) -> list[str]:
        """Return the refs that hold nothing that the user's branch lacks."""
        refs = [*family_refs for family_refs in refs_by_family.values()]
        if self._force or not refs:
            return [ref.name for ref in refs]
        git = repository.git
        head = repository.get_head()
        commits = list_commits_by_family(git, self._ledger, refs_by_family)
        unmerged = list_unmerged_by_family(git, self._ledger, commits, head)
        merged_commits = {h.commit for key in commits if not unmerged[key] for h in commits[key]}
        task_refs = [ref for ref in refs if ref.kind not in ("runs", "bases")]
        empty_refs = _select_empty_commits(git, [r.name for r in task_refs if r.kind == "hops"])
        tasks = [r.task for r in task_refs if r.kind != "extra" and r.name not in empty_refs]
        merged_ids = self._select_merged_tasks(git, tasks, merged_commits, head)
        selected = []
        for name, kind, task in refs:
            if kind in ("runs", "bases"):
                if not unmerged.get(task.family):
                    selected.append(name)
            elif name in empty_refs or (kind != "extra" and task.task_id in merged_ids):
                selected.append(name)
            else:
                self._kept.add(task.task_id)
        return selected

    def _select_merged_tasks(
        self, git: Git, tasks: list[Task], merged_commits: set[str], head: str
    ) -> set[str]:
        """Return the ids of the `tasks` whose latest attempt has no work that `head` lacks.

        `merged_commits` are already known to be in `head`.
        """
        groups: dict[str, list[HopCommit]] = {}
        for task in tasks:
            latest = self._ledger.get_latest_attempt(task.task_id) or task
            state = self._ledger.get_sandbox(latest.task_id)
            if not state or state.unsubmitted_paths or state.phase is not GatePhase.ACCEPTED:
                continue
            commit = state.accepted_commit
            if commit and commit not in merged_commits:
                groups[task.task_id] = [HopCommit(latest.task_id, commit, state)]
            elif commit or latest.task_id == task.task_id:
                groups[task.task_id] = []
        return {key for key, hops in filter_unmerged_groups(git, groups, head).items() if not hops}


def _select_empty_commits(git: Git, refs: list[str]) -> set[str]:
    """Return the `refs` whose commit has the same tree as its parent."""
    suffixes = ("^{tree}", "^^{tree}")
    trees = resolve_revisions(git, (ref + suffix for ref in refs for suffix in suffixes))
    tree_pairs = {ref: [trees.get(ref + suffix) for suffix in suffixes] for ref in refs}
    return {ref for ref, (tree, parent_tree) in tree_pairs.items() if tree and tree == parent_tree}


def _list_entries(directory: str) -> list[os.DirEntry[str]]:
    with suppress(FileNotFoundError):
        return sorted(os.scandir(directory), key=lambda entry: entry.name)
    return []
