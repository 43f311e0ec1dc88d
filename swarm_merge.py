"""Moves refs only to trees that were tested: a family's ref, and the user's branch."""

import fcntl
import json
import os
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cache, partial
from typing import NamedTuple, Protocol, TypedDict
lazy import hashlib

import gevent
from gevent.event import Event
from gevent.lock import Semaphore

from swarm_config import MergeMode, resolve_env
from swarm_errors import SwarmError
from swarm_git import Git, Repository, TreeMerge, get_base_ref, get_run_ref
from swarm_ledger import Ledger
from swarm_paths import Root, generate_id, read_file, remove_file, replace_file
from swarm_prompt import build_path_env
from swarm_review import Review, ReviewStatus, get_review
from swarm_sandbox import SandboxPool
from swarm_secrets import Redactor
from swarm_store import TaskStore
from swarm_task import (
    FamilyOrigin,
    GatePhase,
    JoinedWork,
    SandboxState,
    Task,
    Verification,
    VerificationStatus,
    VerificationSummary,
)
from swarm_text import format_count, format_short_id, format_single_line, strip_control_characters
from swarm_verification import TestContext, TestPlan, Verifier, format_names

# The merge queue

# After a hop joins the queue, the next run waits for other hops of the family to join too:
_BATCH_DELAY_SHARE = 0.1  # for those that are working, this share of a run's duration
_MAX_BATCH_DELAY_S = 30.0
_SAVE_DELAY_S = 2.0  # for those whose work is being saved


class FamilyRefs:
    """Where each family's work starts, and how far it has got."""

    def __init__(self, pool: SandboxPool, store: TaskStore) -> None:
        self._pool = pool
        self._ledger = store.ledger
        self._retry = store.events.retry_on_storage_error
        self._lock = Semaphore()

    @property
    def _repository(self) -> Repository:
        return self._pool.repository

    def resolve_origin(self, base_name: str | None) -> FamilyOrigin:
        """Resolve `--base`: a git revision, a task id, a backlog's full id, or None for HEAD."""
        repository = self._repository
        branch = repository.get_branch()
        if base_name is None:
            return FamilyOrigin(branch, commit=repository.get_head())
        if commit := repository.git.resolve_commit(base_name):
            return FamilyOrigin(branch, commit=commit, base_name=base_name)
        if self._ledger.get_origin(base_name):
            return FamilyOrigin(branch, family=base_name)
        try:
            return FamilyOrigin(branch, family=self._ledger.resolve_task(base_name).family)
        except SwarmError:
            raise SwarmError(
                f"--base {base_name[:80]} is neither a git ref nor a task's id"
            ) from None

    def get_tip(self, family: str) -> str:
        """Return the commit that new work builds on. The first call creates the family's ref."""
        with self._lock:
            return self._apply_base_update(family, self._resolve_ref(family))

    def get_start(self, family: str, *, is_read_only: bool) -> tuple[str, str | None]:
        """Return the commit that a new sandbox starts from, and any work to combine with it."""
        with self._lock:
            ref_commit = self._resolve_ref(family)
            origin = self._ledger.get_origin(family)
            tip = self._apply_base_update(family, ref_commit)
        work = origin.uncombined_work if origin and tip != ref_commit else None
        return (ref_commit, None) if work and is_read_only else (tip, work)

    def _apply_base_update(self, family: str, ref_commit: str) -> str:
        origin = self._ledger.get_origin(family)
        if origin and origin.updated_tip and origin.replaced_tip == ref_commit:
            return origin.updated_tip
        return ref_commit

    def _resolve_ref(self, family: str) -> str:
        repository = self._repository
        if commit := repository.git.resolve_commit(get_run_ref(family)):
            return commit
        if self._ledger.get_base_commit(family):
            # `prune` removed the ref after its work was merged, or the start was interrupted.
            origin = self.resolve_origin(None)
            earlier = self._ledger.get_origin(family)
            states = self._ledger.list_sandboxes(family).values()
            has_work = any(state.is_integrated for state in states)
            if earlier and not (has_work or self._ledger.list_records(JoinedWork, family)):
                origin = earlier
            elif earlier and earlier.backlog:
                origin = FamilyOrigin(
                    earlier.branch, backlog=earlier.backlog, issue_number=earlier.issue_number
                )
        else:
            origin = self._ledger.get_origin(family) or self.resolve_origin(None)
        self._retry(partial(self._ledger.set_origin, family, origin))
        commit = self._resolve_start(origin)
        self._retry(partial(self._ledger.set_base_commit, family, commit))
        repository.git.run("update-ref", get_run_ref(family), commit)
        return commit

    def _resolve_start(self, origin: FamilyOrigin) -> str:
        """Resolve an earlier family only now, since it may have been running at the submit."""
        git = self._repository.git
        if origin.backlog:
            return self._apply_base_update(origin.backlog, self._resolve_ref(origin.backlog))
        while origin.family:
            if tip := git.resolve_commit(get_run_ref(origin.family)):
                return tip
            if self._ledger.get_base_commit(origin.family):  # merged, and pruned
                return self._repository.get_head()
            origin = self._ledger.get_origin(origin.family) or FamilyOrigin()
        return (origin.commit and git.resolve_commit(origin.commit)) or self._repository.get_head()

    def move_tip(self, family: str, commit: str, expected_tip: str) -> bool:
        """Move the family's ref to `commit`. Return False if its tip is not `expected_tip`."""
        with self._lock:
            ref_commit = self._resolve_ref(family)
            if self._apply_base_update(family, ref_commit) != expected_tip:
                return False
            self._repository.git.run("update-ref", get_run_ref(family), commit, ref_commit)
        return True

    def update_base(self, family: str) -> str | None:
        """Make the current commit of the family's starting branch its base, and return that.

        Return None if the branch has not moved. Raise `SwarmError` if it conflicts with the work
        that is already integrated. The ref itself moves when the next hop has been tested.
        The base of a backlog's item becomes the backlog's ref, after that has been updated.
        """
        origin = self._ledger.get_origin(family)
        old_base = self._ledger.get_base_commit(family)
        if not origin or not old_base:
            return None
        git = self._repository.git
        revision = f"refs/heads/{origin.branch}" if origin.branch else "HEAD"
        new_base = git.resolve_commit(origin.base_name or revision)
        if origin.backlog:
            with suppress(SwarmError):  # the item can continue without the user's new commits
                self.update_base(origin.backlog)
            new_base = self.get_tip(origin.backlog)
        if not new_base or git.is_ancestor(new_base, old_base):
            return None
        with self._lock:
            ref_commit = self._resolve_ref(family)
            tip = self._apply_base_update(family, ref_commit)
            updated_tip = self._combine(tip, old_base, new_base, has_parent=bool(origin.family))
            git.run("update-ref", get_base_ref(family), updated_tip)
            work = origin.uncombined_work if tip != ref_commit else None
            self.store_base(family, new_base, ref_commit, updated_tip, work)
        return new_base

    def store_base(
        self, family: str, base: str, replaced_tip: str, updated_tip: str, work: str | None
    ) -> None:
        """Make `base` the family's base. The other parameters are fields of `FamilyOrigin`."""
        origin = self._ledger.get_origin(family) or FamilyOrigin()
        origin = replace(
            origin,
            first_base=origin.first_base or self._ledger.get_base_commit(family),
            replaced_tip=replaced_tip,
            updated_tip=updated_tip,
            uncombined_work=work,
        )
        with self._ledger.transaction():
            self._ledger.set_origin(family, origin)
            self._ledger.set_base_commit(family, base)

    def _combine(self, tip: str, old_base: str, new_base: str, *, has_parent: bool) -> str:
        """Return a commit with `new_base` and the work in `tip`."""
        git = self._repository.git
        if has_parent:  # the earlier family's work is not the user's, and must be kept
            old_base = git.run("merge-base", old_base, new_base)
        if tip == old_base or git.is_ancestor(tip, new_base):
            return new_base
        work = git.create_commit(git.resolve_tree(tip), old_base, "Integrated work\n")
        merge = git.apply_commit(work, git.resolve_tree(new_base))
        if not merge.is_clean:
            paths = ", ".join(merge.conflicted_paths[:10])
            raise SwarmError(f"{new_base[:8]} conflicts with the family's work in {paths}")
        return git.create_commit(merge.tree, new_base, "Update the base\n", "-p", tip)


class QueueOutcome(Enum):
    INTEGRATED = auto()
    FAILED = auto()
    CONFLICT = auto()


@dataclass(eq=False)
class QueueEntry:
    """One hop's work in the queue."""

    task_id: str
    context: TestContext
    work_commit: str
    format_message: Callable[[Verification], str]
    # Called before the ref moves, with the hop's commit; None if the hop changes nothing.
    record_candidate: Callable[[str | None, Verification], None]
    is_active: Callable[[], bool]
    outcome: QueueOutcome | None = None
    verification: Verification | None = None


class _RefMove(NamedTuple):
    commit: str
    entries: list[QueueEntry]
    verification: Verification


class _FamilyQueue:
    def __init__(self) -> None:
        self.entries: list[QueueEntry] = []
        self.is_busy = False
        self._changed = Event()
        self.suspects: list[QueueEntry] = []  # a batch that failed, and is being bisected
        self.tip_status: VerificationStatus | None = None
        self.phase_getters: dict[str, Callable[[], GatePhase]] = {}  # of the gated hops, by task id
        self.joined_at = 0.0  # when the latest entry was added
        # A move that a cancel or a fault interrupted, before or after git changed the ref
        self.pending_move: _RefMove | None = None

    def confirm_move(self, move: _RefMove) -> None:
        self.tip_status = move.verification.status
        _resolve_entries(move.entries, QueueOutcome.INTEGRATED, move.verification)

    def wait_for_change(self, timeout_s: float | None = None) -> None:
        self._changed.wait(timeout_s)

    def compute_batch_delay(self, run_duration_s: float) -> float:
        """Return the seconds for which the next run should still wait for further entries."""
        absent_ids = self.phase_getters.keys() - {entry.task_id for entry in self.entries}
        phases = {self.phase_getters[task_id]() for task_id in absent_ids}
        delays_s = {
            GatePhase.WORKING: min(run_duration_s * _BATCH_DELAY_SHARE, _MAX_BATCH_DELAY_S),
            GatePhase.VERIFYING: _SAVE_DELAY_S,
        }
        delay_s = max((delays_s.get(phase, 0) for phase in phases), default=0)
        is_bisecting = any(entry in self.entries for entry in self.suspects)
        return 0 if is_bisecting else self.joined_at + delay_s - time.monotonic()

    def notify(self) -> None:
        self._changed.set()
        self._changed = Event()

    def select_batch(self) -> list[QueueEntry]:
        waiting = [entry for entry in self.entries if not entry.outcome and entry.is_active()]
        if suspects := [entry for entry in self.suspects if entry in waiting]:
            return suspects[: max(len(suspects) // 2, 1)]
        return [entry for entry in waiting if entry.context.plan == waiting[0].context.plan]


class MergeQueue:
    """Tests a family's waiting hops together on top of its ref, and bisects a failing batch.

    There is no worker: the greenlet of a waiting hop tests each batch, in that hop's terminal.
    """

    def __init__(
        self, pool: SandboxPool, store: TaskStore, refs: FamilyRefs, verifier: Verifier
    ) -> None:
        self._pool = pool
        self._ledger = store.ledger
        self._refs = refs
        self._verifier = verifier
        self._queues: dict[str, _FamilyQueue] = {}

    def add_hop(self, task: Task, get_phase: Callable[[], GatePhase]) -> None:
        """Register a gated hop, which may then call `integrate` until `remove_hop`."""
        queue = self._queues.setdefault(task.family, _FamilyQueue())
        queue.phase_getters[task.task_id] = get_phase

    def remove_hop(self, task: Task) -> None:
        queue = self._queues[task.family]
        del queue.phase_getters[task.task_id]
        queue.notify()
        if not queue.phase_getters:
            del self._queues[task.family]

    def integrate(self, entry: QueueEntry) -> None:
        """Wait until `entry.outcome` is set, or the entry is no longer active."""
        queue = self._queues[entry.context.family]
        queue.entries.append(entry)
        queue.joined_at = time.monotonic()
        queue.notify()
        try:
            while not entry.outcome and entry.is_active():
                batch = [] if queue.is_busy else queue.select_batch()
                if not batch or batch[0] is not entry:
                    queue.wait_for_change()
                    continue
                delay_s = queue.compute_batch_delay(self._verifier.last_duration_s)
                if delay_s > 0:
                    queue.wait_for_change(delay_s)
                    continue
                queue.is_busy = True
                try:
                    self._process_batch(queue, batch)
                finally:
                    queue.is_busy = False
                    queue.notify()
        finally:
            queue.entries.remove(entry)
            queue.notify()

    def _process_batch(self, queue: _FamilyQueue, batch: list[QueueEntry]) -> None:
        git = self._pool.repository.git
        context = batch[0].context
        tip = self._refs.get_tip(context.family)
        if move := queue.pending_move:
            if git.is_ancestor(move.commit, tip):
                queue.confirm_move(move)
            queue.pending_move = None
            return
        base_commit = self._ledger.get_base_commit(context.family) or tip
        tip_tree = git.resolve_tree(tip)
        trees = self._stack(batch, tip_tree)
        if not trees:
            return
        candidate = git.create_commit(list(trees.values())[-1], tip, "Merge queue candidate\n")
        is_single = len(trees) == 1
        verification = self._verifier.verify(
            context, candidate, base_commit, confirms_failure=is_single
        )
        has_failed = verification.status is VerificationStatus.FAILED
        has_new_test_change = verification.status is VerificationStatus.TESTS_CHANGED and (
            queue.tip_status is not VerificationStatus.TESTS_CHANGED
        )
        if not is_single and (has_failed or has_new_test_change):
            queue.suspects = list(trees)
            return
        if has_failed or has_new_test_change:
            queue.suspects = []
        if has_failed:
            _resolve_entries(list(trees), QueueOutcome.FAILED, verification)
            return
        commit = tip
        previous_tree = tip_tree
        for entry, tree in trees.items():
            if tree == previous_tree:
                entry.record_candidate(None, verification)
            else:
                commit = git.create_commit(tree, commit, entry.format_message(verification))
                entry.record_candidate(commit, verification)
            previous_tree = tree
        if not all(entry.is_active() for entry in trees):
            return
        move = queue.pending_move = _RefMove(commit, list(trees), verification)
        if self._refs.move_tip(context.family, commit, tip):
            queue.confirm_move(move)
        queue.pending_move = None

    def _stack(self, batch: list[QueueEntry], tip_tree: str) -> dict[QueueEntry, str]:
        """Apply the entries in order, and return the tree after each one that applies.

        An entry that conflicts after another waits, since that one may yet fail.
        """
        trees: dict[QueueEntry, str] = {}
        tree = tip_tree
        for entry in batch:
            merge = self._pool.repository.git.apply_commit(entry.work_commit, tree)
            if merge.is_clean:
                tree = merge.tree
                trees[entry] = tree
            elif not trees:
                entry.outcome = QueueOutcome.CONFLICT
                break
        return trees


def _resolve_entries(
    entries: list[QueueEntry], outcome: QueueOutcome, verification: Verification
) -> None:
    for entry in entries:
        entry.outcome = outcome
        entry.verification = verification


# Selecting a family's or a hop's commits, and merging them into the user's branch

TASK_TRAILER = "Swarm-Task"
_LOCK_POLL_INTERVAL_S = 0.1
_MAX_SUBJECT_CHARS = 72
_MAX_BODY_CHARS = 4000
# A forge closes the issue that follows one of these words in a commit on the default branch.
_CLOSING_KEYWORD_PATTERN = (
    r"(?i)\b(clos(?:e[sd]?|ing)|fix(?:e[sd]|ing)?|resolv(?:e[sd]?|ing)|implement(?:s|ed|ing)?)"
    r"(?=:?\s+(?:issues?\s+)?(?:[\w./-]*#\d|GH-\d|https?://))"
)


class MergeSource(Protocol):
    """A task or a backlog. If its two ids are equal, it selects all the work on that ref."""

    @property
    def task_id(self) -> str: ...

    @property
    def family(self) -> str: ...


@dataclass(frozen=True)
class HopCommit:
    """The commit of one hop; or, with `members`, of a backlog's item and its last hop."""

    task_id: str
    commit: str
    state: SandboxState
    members: Sequence[HopCommit] = ()


def _expand_members(hops: Sequence[HopCommit]) -> list[HopCommit]:
    return [member for hop in hops for member in hop.members or [hop]]


def disable_closing_keywords(text: str) -> str:
    """Return `text` with no phrase, such as "fixes #9", that closes an issue."""
    return re.sub(_CLOSING_KEYWORD_PATTERN, r"\1 (ref)", text)


def format_commit_message(
    redactor: Redactor,
    request: str,
    body: str,
    trailers: Sequence[str],
    *,
    default_subject: str,
    is_from_issue: bool = False,
) -> str:
    """Return a message whose subject is the first line of `request`.

    No line of `request` or `body` can be read as one of `trailers`. If they derive from an issue,
    they also cannot close another one.
    """

    def sanitize(text: str) -> str:
        text = redactor.redact_text(strip_control_characters(text))
        return (disable_closing_keywords(text) if is_from_issue else text).strip()

    first_line = sanitize(request).lstrip("\ufeff#\n\t ").partition("\n")[0]
    subject = format_single_line(first_line, _MAX_SUBJECT_CHARS) or default_subject
    text = f"{subject}\n\n{sanitize(body)[:_MAX_BODY_CHARS]}".strip()
    quoted_text = re.sub(r"(?m)^(?=[^\S\n]*Swarm-)", "> ", text)
    return "\n".join([quoted_text, "", *trailers, ""])


def _iterate_sources(ledger: Ledger, family: str) -> Iterator[tuple[str, FamilyOrigin]]:
    """Yield `family`, and then each family or backlog whose work it continues."""
    member: str | None = family
    while member:
        origin = ledger.get_origin(member) or FamilyOrigin()
        yield member, origin
        member = origin.family


def resolve_revisions(git: Git, revisions: Iterable[str]) -> dict[str, str]:
    """Return the object id of each of `revisions` that exists, with one git process."""
    names = list(dict.fromkeys(revisions))
    if not names:
        return {}
    lines = git.run("cat-file", "--batch-check=%(objectname)", stdin="\n".join(names)).split("\n")
    return {name: line for name, line in zip(names, lines, strict=True) if " " not in line}


def _diff_ranges(git: Git, ranges: Sequence[tuple[str, str]], *options: str) -> list[list[str]]:
    """Return the lines of `diff-tree` for each pair of an old and a new commit id in `ranges`."""
    if not ranges:
        return []
    stdin = "".join(f"{new} {old}\n\n" for old, new in ranges)  # git echoes the empty lines
    output = git.run("diff-tree", "--stdin", "-r", "--no-commit-id", *options, stdin=stdin)
    groups: list[list[str]] = [[]]
    for line in output.split("\n")[:-1]:
        if line:
            groups[-1].append(line)
        else:
            groups.append([])
    return groups


class _History(NamedTuple):
    tip: str
    hops: list[HopCommit]
    parents: dict[str, str]  # by the commit of each of `hops`


def _read_histories(git: Git, ledger: Ledger, families: Iterable[str]) -> dict[str, _History]:
    """Return the history of each family or backlog in `families` that has a ref."""
    list_sandboxes = cache(ledger.list_sandboxes)

    @cache
    def list_own_commits(family: str) -> dict[str, HopCommit]:
        hops = {}
        for task_id, state in list_sandboxes(family).items():
            if commit := state.accepted_commit or state.candidate_commit:
                hops[commit] = HopCommit(task_id, commit, state)
        for commit, joined in ledger.list_records(JoinedWork, family).items():
            states = list_sandboxes(joined.family)
            members = [HopCommit(task_id, commit, states[task_id]) for task_id in joined.task_ids]
            hops[commit] = replace(members[-1], members=members)
        return hops

    families_by_ref = {get_run_ref(family): family for family in families}
    # The refs are read first, so that the ledger has a record of each commit on them.
    tips = resolve_revisions(git, families_by_ref)
    sources = {ref: list(_iterate_sources(ledger, families_by_ref[ref])) for ref in tips}
    members = {member for chain in sources.values() for member, _ in chain}
    parents = resolve_revisions(git, (f"{c}^" for m in members for c in list_own_commits(m)))
    histories = {}
    for ref, tip in tips.items():
        candidates: dict[str, HopCommit] = {}
        first_base = None
        for member, origin in sources[ref]:
            first_base = origin.first_base or ledger.get_base_commit(member) or first_base
            candidates |= list_own_commits(member)
        commits = _list_history(git, tip, first_base or tip, parents)
        hops = [candidates[commit] for commit in commits if commit in candidates]
        hop_parents = {hop.commit: parents[f"{hop.commit}^"] for hop in hops}
        histories[families_by_ref[ref]] = _History(tip, hops, hop_parents)
    return histories


def _list_history(git: Git, tip: str, base: str, parents: Mapping[str, str]) -> list[str]:
    """Return the commits of `tip` that `base` lacks, oldest first.

    `parents` maps `COMMIT^` to the only parent of a commit. Git runs only if that is insufficient.
    """
    commits = [tip]
    while commits[-1] != base:
        parent = parents.get(f"{commits[-1]}^")
        if parent is None:
            return git.run("rev-list", "--topo-order", "--reverse", tip, f"^{base}").split()
        commits.append(parent)
    return commits[-2::-1]


def list_commits_by_family(
    git: Git, ledger: Ledger, families: Iterable[str]
) -> dict[str, list[HopCommit]]:
    """Return `list_family_commits` of each of `families` that has a ref."""
    return {key: history.hops for key, history in _read_histories(git, ledger, families).items()}


def list_family_commits(git: Git, ledger: Ledger, family: str) -> list[HopCommit]:
    """Return the commits on the ref of a family or backlog, oldest first, with those of `--base`."""
    return list_commits_by_family(git, ledger, [family]).get(family, [])


def filter_unmerged(git: Git, hops: Sequence[HopCommit], target: str) -> list[HopCommit]:
    """Return the `hops` that `target` lacks, whether they were merged, rebased or squashed."""
    return filter_unmerged_groups(git, {"": hops}, target)[""]


def filter_unmerged_groups(
    git: Git, groups: Mapping[str, Sequence[HopCommit]], target: str
) -> dict[str, list[HopCommit]]:
    """Apply `filter_unmerged` to each of `groups`.

    A group needs git processes of its own only if `target` has changed every file that it changes.
    """
    commits = {hop.commit for hops in groups.values() for hop in hops}
    if not commits:
        return {key: [] for key in groups}
    revisions = "\n".join([*commits, f"^{target}"])
    graph = git.run("rev-list", "--parents", "--stdin", stdin=revisions)
    parents = {commit: others for commit, *others in map(str.split, graph.splitlines())}
    unmerged = {key: [hop for hop in hops if hop.commit in parents] for key, hops in groups.items()}
    fork_points = {parent for others in parents.values() for parent in others} - parents.keys()
    if not parents or fork_points == {target}:
        return unmerged

    oldest = git.try_run("merge-base", "--octopus", *fork_points).stdout.split()
    new_range = (target, *(f"^{commit}" for commit in oldest))
    grep_options = ("--fixed-strings", f"--grep={TASK_TRAILER}: ")
    messages = git.run("rev-list", "--format=%B", *grep_options, *new_range)
    copied_task_ids = set(re.findall(rf"(?m)^\s*{TASK_TRAILER}: (\S+)$", messages))
    for key, hops in unmerged.items():
        unmerged[key] = [hop for hop in hops if hop.task_id not in copied_task_ids]
    ranges = {
        key: (parents[hops[0].commit][0], hops[-1].commit) for key, hops in unmerged.items() if hops
    }
    if not ranges:
        return unmerged

    options = ("--stdin", "-r", "-c", "--root", "--no-commit-id", "--name-only")
    new_commits = git.run("rev-list", *new_range)
    touched_paths = set(git.run("diff-tree", *options, stdin=f"{new_commits}\n").split("\n"))
    path_lists = _diff_ranges(git, list(ranges.values()), "--name-only")
    for key, paths in zip(ranges, path_lists, strict=True):
        if touched_paths.issuperset(paths) and _is_squashed(git, unmerged[key], target):
            unmerged[key] = []
    return unmerged


def _is_squashed(git: Git, hops: Sequence[HopCommit], target: str) -> bool:
    """Return whether `target` has the combined change of `hops`, or had it before a later edit."""
    first_commit = hops[0].commit
    last_commit = hops[-1].commit
    combined = last_commit
    if first_commit != last_commit:
        if not git.is_ancestor(first_commit, last_commit):
            return False
        tree = git.resolve_tree(last_commit)
        combined = git.create_commit(tree, f"{first_commit}^", "Combined work\n")
    target_tree = git.resolve_tree(target)
    merge = git.apply_commit(combined, target_tree)
    # A conflict without markers, as in a binary file, also leaves `target_tree` unchanged.
    is_contained = merge.is_clean and merge.tree == target_tree
    return is_contained or git.has_equivalent_commit(combined, target)


def list_unmerged_by_family(
    git: Git, ledger: Ledger, hops_by_family: Mapping[str, Sequence[HopCommit]], target: str
) -> dict[str, list[HopCommit]]:
    """Return the hops of each family that `target` has neither directly nor through a backlog."""
    origins = (ledger.get_origin(family) for family, hops in hops_by_family.items() if hops)
    backlog_ids = {origin.backlog for origin in origins if origin and origin.backlog}
    joined = list_commits_by_family(git, ledger, backlog_ids)
    merged_ids: set[str] = set()
    for backlog_id, unmerged in filter_unmerged_groups(git, joined, target).items():
        unmerged_commits = {hop.commit for hop in unmerged}
        merged = [hop for hop in joined[backlog_id] if hop.commit not in unmerged_commits]
        merged_ids.update(hop.task_id for hop in _expand_members(merged))
    remaining = {
        family: [hop for hop in hops if hop.task_id not in merged_ids]
        for family, hops in hops_by_family.items()
    }
    return filter_unmerged_groups(git, remaining, target)


def _list_reviews(ledger: Ledger, family: str, hops: Sequence[HopCommit]) -> list[Review | None]:
    """Return the review that decides on each of `hops`: that of the latest family to have one."""
    reviews = {}
    review = None
    for member, _ in _iterate_sources(ledger, family):
        review = review or get_review(ledger, member)
        reviews[member] = review
    families = {task.task_id: task.family for task in ledger.get_tasks([h.task_id for h in hops])}
    return [reviews.get(families[hop.task_id]) for hop in hops]


def find_blocking_review(ledger: Ledger, family: str, hops: Sequence[HopCommit]) -> Review | None:
    """Return a review of `hops`, which are selected from `family`, that is not an approval."""
    reviews = filter(None, _list_reviews(ledger, family, hops))
    return next((review for review in reviews if review.status is not ReviewStatus.APPROVED), None)


def _changes_tests(hop: HopCommit) -> bool:
    verification = hop.state.verification
    return verification is not None and verification.status is VerificationStatus.TESTS_CHANGED


def has_approved_test_changes(ledger: Ledger, family: str, hops: Sequence[HopCommit]) -> bool:
    """Return whether the gate found changed tests in `hops`, and a reviewer approved all those."""
    changing_hops = list(filter(_changes_tests, hops))
    reviews = _list_reviews(ledger, family, changing_hops)
    return bool(changing_hops) and all(
        hop.members or (review and review.status is ReviewStatus.APPROVED)  # or it had not joined
        for hop, review in zip(changing_hops, reviews, strict=True)
    )


def find_unapproved_test_change(
    ledger: Ledger, family: str, hops: Sequence[HopCommit]
) -> Verification | None:
    """Return the gate's verification of the last of `hops`, if it needs a person's consent."""
    if hops and _changes_tests(hops[-1]) and not has_approved_test_changes(ledger, family, hops):
        return hops[-1].state.verification
    return None


class MergeState(NamedTuple):
    """How the work of a family or a backlog relates to the user's HEAD."""

    unmerged_count: int
    revisions: tuple[str, str]  # between which `diff` shows the work
    shortstat: str
    verification: Verification | None  # of the last commit
    force_reason: str | None  # why `merge` needs `--force`


def read_merge_states(
    repository: Repository, ledger: Ledger, families: Collection[str]
) -> dict[str, MergeState]:
    """Return the state of each family or backlog in `families` that has work. Run no tests."""
    git = repository.git
    histories = {k: h for k, h in _read_histories(git, ledger, families).items() if h.hops}
    if not histories:
        return {}
    head = repository.get_head()
    hops_by_family = {family: history.hops for family, history in histories.items()}
    unmerged_by_family = list_unmerged_by_family(git, ledger, hops_by_family, head)
    ranges = _resolve_family_ranges(git, ledger, histories, head)
    shortstats = _diff_ranges(git, list(ranges.values()), "-M", "--shortstat")
    states = {}
    for (family, revisions), shortstat in zip(ranges.items(), shortstats, strict=True):
        unmerged = unmerged_by_family[family]
        force_reason = None
        if unmerged and (review := find_blocking_review(ledger, family, unmerged)):
            force_reason = review.describe()
        elif verification := find_unapproved_test_change(ledger, family, unmerged):
            force_reason = f"the work changes tests: {verification.reason}"
        states[family] = MergeState(
            len(unmerged),
            revisions,
            "".join(shortstat).strip(),
            hops_by_family[family][-1].state.verification,
            force_reason,
        )
    return states


def _resolve_family_ranges(
    git: Git, ledger: Ledger, histories: Mapping[str, _History], head: str
) -> dict[str, tuple[str, str]]:
    """Return the range of each family's own work, and of the unmerged work that it continues."""
    inherited = {}
    for family, history in histories.items():
        own_keys = {*ledger.list_sandboxes(family), *ledger.list_records(JoinedWork, family)}
        inherited[family] = [h for h in history.hops if own_keys.isdisjoint((h.task_id, h.commit))]
    ranges = {}
    for family, unmerged in filter_unmerged_groups(git, inherited, head).items():
        tip, _, parents = histories[family]
        start = parents[unmerged[0].commit] if unmerged else ledger.get_base_commit(family) or tip
        if start not in parents.values():
            start = git.run("merge-base", start, tip)
        ranges[family] = (start, tip)
    return ranges


def resolve_diff_range(pool: SandboxPool, ledger: Ledger, task: MergeSource) -> tuple[str, str]:
    """Return the two revisions between which `diff` shows the work of `task`."""
    git = pool.repository.git
    histories = _read_histories(git, ledger, [task.family] if task.task_id == task.family else [])
    if any(history.hops for history in histories.values()):
        head = pool.repository.get_head()
        return _resolve_family_ranges(git, ledger, histories, head)[task.family]
    state = ledger.get_sandbox(task.task_id)
    short_id = format_short_id(task.task_id)
    if state is None:
        raise SwarmError(
            f"{short_id} has no sandbox and no integrated work, or `prune` removed its merged work"
        )
    sandbox = pool.get_task_sandbox(task.task_id, state)
    if state.is_open and not state.accepted_commit and os.path.isdir(sandbox.top):
        try:
            tree = sandbox.take_snapshot(state).tree
        finally:
            sandbox.worktree.discard_snapshot()
        return sandbox.worktree.find_work_parent(state.base_commit, tree), tree
    commit = state.accepted_commit or state.saved_commit
    if commit is None:
        raise SwarmError(f"{short_id} has not started in its sandbox, and has no work")
    if not git.resolve_commit(commit):
        raise SwarmError(f"`prune` removed the work of {short_id}")
    return f"{commit}^", commit


class PartialMerge(TypedDict):
    """What a branch has of a family or a backlog, after a `merge` with `--only` or `--skip`."""

    families: list[str]
    diffstat: str
    verification: VerificationSummary | None


def _get_partial_merge_path(root: Root, family: str) -> str:
    return f"{root.get_run_directory(family)}/partial_merge.json"


def read_partial_merge(root: Root, family: str) -> PartialMerge | None:
    """Return None unless the latest `merge` of the family or backlog left work out."""
    try:
        partial_merge: PartialMerge = json.loads(
            read_file(_get_partial_merge_path(root, family)) or b""
        )
    except ValueError:
        return None
    return partial_merge


@dataclass(frozen=True)
class MergeRequest:
    task: MergeSource
    only: Sequence[Task] = ()
    skip: Sequence[Task] = ()
    branch: str | None = None  # None for the current branch
    squash: bool = False
    force: bool = False  # take work that is not approved, or that changes tests
    is_automatic: bool = False  # for `"merge": "checkout"`
    # Whether to take work with the status `tests_changed`
    confirm: Callable[[Verification], bool] = field(default=lambda verification: False)


class MergeResult(TypedDict):
    family: str
    branch: str | None
    head: str
    commits: int
    task_ids: list[str]
    stat: str
    verification: VerificationSummary | None
    verified_again: bool
    unverified: int
    needs_install: bool


class Merger:
    """Moves a branch of the user's only forward, and only to a tree that was tested.

    Tests run on this host, unless `locate_tests` changes their context for a workspace's path.
    """

    def __init__(
        self,
        pool: SandboxPool,
        verifier: Verifier,
        ledger: Ledger,
        locate_tests: Callable[[TestContext, str], TestContext] = lambda context, _: context,
    ) -> None:
        self._locate_tests = locate_tests
        self._pool = pool
        self._verifier = verifier
        self._ledger = ledger
        self._repository = pool.repository
        self._git = pool.repository.git

    def merge(self, request: MergeRequest) -> MergeResult:
        """Raise `SwarmError`, and change no branch, if the work cannot be merged.

        An interrupted merge is completed by repeating it.
        """
        with _hold_merge_lock(f"{self._pool.root.state_directory}/merge.lock"):
            self._pool.reclaim_abandoned()
            return self._merge(request)

    def _merge(self, request: MergeRequest) -> MergeResult:
        repository = self._repository
        git = self._git
        family = request.task.family
        current_branch = repository.get_branch()
        if request.is_automatic:
            origin = self._ledger.get_origin(family)
            if not origin or not origin.branch or origin.branch != current_branch:
                raise SwarmError("you are not on the branch of the submit; use `merge` there")
        selected = self._select_commits(request)
        is_checkout = request.branch in (None, current_branch)
        old_head = None
        if is_checkout:
            if operation := repository.find_unfinished_operation():
                raise SwarmError(f"a git {operation} is in progress; finish it, or use --branch")
            start = repository.get_head()
        else:
            old_head = self._resolve_created_branch(str(request.branch))
            start = old_head or self._find_branch_start(family, selected)
        hops = list_unmerged_by_family(git, self._ledger, {family: selected}, start)[family]
        head, hops = self._build_commits(family, hops, start, squash=request.squash)
        result: MergeResult = {
            "family": family,
            "branch": request.branch or current_branch,
            "head": head,
            "commits": min(len(hops), 1) if request.squash else len(hops),
            "task_ids": [hop.task_id for hop in hops],
            "stat": git.format_diffstat(start, head),
            "verification": None,
            "verified_again": False,
            "unverified": 0,
            "needs_install": False,
        }
        if hops:
            self._require_approval(hops, request)
            if is_checkout:
                self._check_uncommitted_changes(start, head)
            verification, was_run = self.verify_commits(family, hops, head, start)
            self._require_mergeable(verification, hops, request)
            is_unverified = verification.status is VerificationStatus.UNVERIFIED
            result["verification"] = verification.summarize()
            result["verified_again"] = was_run and not is_unverified
            result["unverified"] = len(hops) if is_unverified else 0
            result["needs_install"] = verification.needs_install
        if not is_checkout:
            self._move_created_branch(str(request.branch), head, old_head)
        elif hops:
            self._move_checkout(current_branch, start, head)
        if request.task.task_id == family:
            self._record_partial_merge(request, start, result)
        return result

    def _record_partial_merge(self, request: MergeRequest, start: str, result: MergeResult) -> None:
        """Store what the branch has after `--only` or `--skip`, for a pull request description."""
        git = self._git
        root = self._pool.root
        family = request.task.family
        path = _get_partial_merge_path(root, family)
        is_selective = request.only or request.skip
        hops = list_family_commits(git, self._ledger, family) if is_selective else []
        omitted = {hop.commit for hop in filter_unmerged(git, hops, result["head"])}
        included = [hop for hop in hops if hop.commit not in omitted]
        if not omitted:
            remove_file(path)
            return
        base = self._find_branch_start(family, hops)
        diffstat = result["stat"]
        if start != base:  # the branch also has commits of the user's, or of an earlier `merge`
            tree = git.resolve_tree(base)
            for hop in filter_unmerged(git, included, base):
                tree = git.apply_commit(hop.commit, tree).tree
            diffstat = git.format_diffstat(base, tree)
        tasks = self._ledger.get_tasks([hop.task_id for hop in included])
        record: PartialMerge = {
            "families": sorted({task.family for task in tasks}),
            "diffstat": diffstat,
            "verification": result["verification"],
        }
        earlier = read_partial_merge(root, family)
        if result["commits"] or not earlier or earlier["diffstat"] != diffstat:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            replace_file(path, json.dumps(record).encode())

    # Selection

    def _select_commits(self, request: MergeRequest) -> list[HopCommit]:
        task = request.task
        all_hops = list_family_commits(self._git, self._ledger, task.family)
        hops = all_hops
        if request.only:
            only = [hop for t in request.only for hop in self._find_commits(t, task, hops)]
            order = [hop.task_id for hop in (*hops, *only)]
            hops = sorted(
                {hop.task_id: hop for hop in only}.values(), key=lambda h: order.index(h.task_id)
            )
        elif task.task_id != task.family or (not hops and self._is_gated(task)):
            hops = [self._get_hop_commit(task, task)]
        elif not hops:
            raise SwarmError(
                f"{format_short_id(task.family)} has no integrated work, or `prune` "
                "removed it after it was merged; see `onlyne-swarm report`"
            )
        skipped_ids = {
            h.task_id for t in request.skip for h in self._find_commits(t, task, all_hops)
        }
        hops = [hop for hop in hops if hop.task_id not in skipped_ids]
        if not hops:
            raise SwarmError("--skip leaves no work to merge")
        return hops

    def _find_commits(
        self, task: Task, selector: MergeSource, hops: Sequence[HopCommit]
    ) -> list[HopCommit]:
        """Return the commit of `task`; or if it is in a backlog's item, those of that item."""
        task_ids = self._ledger.list_sandboxes(task.family)
        if item_commits := [hop for hop in hops if hop.members and hop.task_id in task_ids]:
            return item_commits
        if self._ledger.get_task(selector.family) is None:
            raise SwarmError(
                f"{format_short_id(task.task_id)} is in no item whose work has joined the backlog "
                f"{format_short_id(selector.family)}; see `onlyne-swarm report`"
            )
        return [self._get_hop_commit(task, selector)]

    def _is_gated(self, task: MergeSource) -> bool:
        state = self._ledger.get_sandbox(task.task_id)
        return state is not None and not state.config.read_only

    def _get_hop_commit(self, task: MergeSource, selector: MergeSource) -> HopCommit:
        """Return the accepted commit of `task`, which must be in the family of `selector`."""
        short_id = format_short_id(task.task_id)
        if task.family != selector.family:
            raise SwarmError(f"{short_id} is not in the family {format_short_id(selector.family)}")
        state = self._ledger.get_sandbox(task.task_id)
        if state is None or state.config.read_only:
            raise SwarmError(f"{short_id} is not a gated hop, so it has no work to merge")
        if state.phase is not GatePhase.ACCEPTED and not state.is_integrated:
            raise SwarmError(
                f"no work of {short_id} has passed the gate; see `onlyne-swarm show {short_id}`"
            )
        if state.accepted_commit is None:
            raise SwarmError(f"{short_id} changed no file, so it has no work to merge")
        if not self._git.resolve_commit(state.accepted_commit):
            raise SwarmError(f"`prune` removed the work of {short_id}")
        return HopCommit(task.task_id, state.accepted_commit, state)

    def _find_branch_start(self, family: str, hops: Sequence[HopCommit]) -> str:
        """Return the commit of the user's that a new branch starts from."""
        while origin := self._ledger.get_origin(family):
            earlier = origin.backlog or (None if origin.first_base else origin.family)
            if not earlier or not self._git.resolve_commit(get_run_ref(earlier)):
                break
            family = earlier
        return self._ledger.get_base_commit(family) or f"{hops[0].commit}^"

    # Commits

    def _build_commits(
        self, family: str, hops: Sequence[HopCommit], start: str, *, squash: bool
    ) -> tuple[str, list[HopCommit]]:
        """Apply `hops` to `start`. Return the last commit, and the hops that changed anything."""
        git = self._git
        options = ["-S"] if self._repository.requires_signing() else []
        head = start
        tree = git.resolve_tree(start)
        applied: list[HopCommit] = []
        messages = self._read_messages(hops) if hops else {}
        objects = resolve_revisions(git, (h.commit + s for h in hops for s in ("^", "^{tree}")))
        for hop in hops:
            is_fast_forward = objects[f"{hop.commit}^"] == head and not (squash and applied)
            if is_fast_forward:
                merge = TreeMerge(objects[f"{hop.commit}^{{tree}}"], [], is_clean=True)
            else:
                merge = git.apply_commit(hop.commit, tree)
            if not merge.is_clean:
                raise SwarmError(
                    f"the work of {format_short_id(hop.task_id)} conflicts in "
                    f"{format_names(merge.conflicted_paths, 20)}; select the hops that it builds on, "
                    "or if your own commits conflict, use --branch and merge that branch with git"
                )
            if merge.tree == tree:
                continue
            tree = merge.tree
            applied.append(hop)
            if squash:
                continue
            if is_fast_forward and not options:
                head = hop.commit
            else:
                head = git.create_commit(tree, head, messages[hop.commit], *options)
        if squash and applied:
            head = git.create_commit(
                tree, start, self._format_squash_message(family, applied, messages), *options
            )
        return head, applied

    def _read_messages(self, hops: Sequence[HopCommit]) -> dict[str, str]:
        """Return the message of each commit of `hops`, by its id."""
        options = ("--no-walk", "--no-commit-header", "--format=%H%n%B%x00", "--stdin")
        output = self._git.run("rev-list", *options, stdin="\n".join(hop.commit for hop in hops))
        entries = (entry.lstrip("\n").partition("\n") for entry in output.split("\0"))
        return {commit: message for commit, _, message in entries}

    def _format_squash_message(
        self, family: str, hops: Sequence[HopCommit], messages: Mapping[str, str]
    ) -> str:
        if len(hops) == 1:
            return messages[hops[0].commit]
        origin = self._ledger.get_origin(family)
        subjects = [messages[hop.commit].partition("\n")[0] for hop in hops]
        noun = "backlog item" if hops[-1].members else "hop"
        return format_commit_message(
            self._verifier.redactor,
            self._ledger.get_display_payload(family),
            "\n".join(f"- {line}" for line in subjects),
            [f"{TASK_TRAILER}: {hop.task_id}" for hop in _expand_members(hops)],
            default_subject=f"Work of {format_count(len(hops), noun)}",
            is_from_issue=origin is not None and origin.issue_number is not None,
        )

    # Verification

    def verify_commits(
        self, family: str, hops: Sequence[HopCommit], head: str, start: str
    ) -> tuple[Verification, bool]:
        """Return the worst verification of `head` under the hops' plans, and whether any ran now."""
        pool = self._pool
        tree = self._git.resolve_tree(head)
        groups: list[tuple[TestPlan, list[HopCommit]]] = []
        for hop in _expand_members(hops):
            plan = self._build_plan(hop)
            members = next((members for other, members in groups if other == plan), None)
            if members is None:
                groups.append((plan, [hop]))
            else:
                members.append(hop)
        verifications = []
        was_run = False
        for plan, members in groups:
            stored = (hop.state.verification for hop in reversed(members))
            verification = next((v for v in stored if v and v.tree == tree), None)
            # A `--base` family was compared with unmerged work, which may have changed tests.
            if verification and not self._git.is_ancestor(str(verification.base_commit), start):
                verification = None
            if verification is None:
                goal_commands = [argv for hop in members for argv in hop.state.goal_commands]
                last_task = self._ledger.resolve_task(members[-1].task_id)
                context = TestContext(
                    replace(plan, goal_commands=goal_commands),
                    family,
                    format_short_id(generate_id()),
                    build_path_env(pool.root, last_task),
                    pool.run_check,
                )
                context = self._locate_tests(context, last_task.to_ws)
                verification = self._verifier.verify(context, head, start)
                was_run = True
            verifications.append(verification)
        tested = [v for v in verifications if v.commands or v.status is VerificationStatus.FAILED]
        statuses = list(VerificationStatus)
        worst = min(
            tested or verifications,
            key=lambda v: (statuses.index(v.status), not v.has_new_flaky_tests),
        )
        return worst, was_run

    def _build_plan(self, hop: HopCommit) -> TestPlan:
        workspace = self._pool.get_tree().workspaces.get(
            self._ledger.resolve_task(hop.task_id).to_ws
        )
        env = resolve_env(workspace, self._pool.inherited.env) if workspace else {}
        return TestPlan(replace(hop.state.config, merge=MergeMode.RUN), env)

    def _require_approval(self, hops: Sequence[HopCommit], request: MergeRequest) -> None:
        review = find_blocking_review(self._ledger, request.task.family, hops)
        if review and not request.force:
            raise SwarmError(
                f"nothing was merged, since {review.describe()}; review "
                f"`onlyne-swarm diff {format_short_id(request.task.task_id)}`, and then use --force"
            )

    def _require_mergeable(
        self, verification: Verification, hops: Sequence[HopCommit], request: MergeRequest
    ) -> None:
        reason = verification.reason
        if verification.status is VerificationStatus.FAILED:
            log_paths = ", ".join(verification.log_paths)
            raise SwarmError(
                f"nothing was merged, since on the merged tree {reason}; see {log_paths}"
            )
        if request.is_automatic and not verification.allows_automatic_merge:
            if verification.has_new_flaky_tests:
                reason = f"these tests are newly flaky: {format_names(verification.flaky_tests)}"
            raise SwarmError(f"{reason} ({verification.status}); review it, and use `merge`")
        if verification.status is VerificationStatus.TESTS_CHANGED and not (
            request.force
            or has_approved_test_changes(self._ledger, request.task.family, hops)
            or request.confirm(verification)
        ):
            raise SwarmError(
                f"nothing was merged, since the work changes tests: {reason}; review "
                f"`onlyne-swarm diff {format_short_id(request.task.task_id)}`, and then use --force"
            )

    # The user's checkout

    def _check_uncommitted_changes(self, start: str, head: str) -> list[str]:
        """Return the uncommitted paths that already have their content from `head`.

        An interrupted merge leaves such paths. Raise `SwarmError` if the merge would overwrite
        any other uncommitted change.
        """
        repository = self._repository
        git = self._git
        changed = set(git.list_changed_paths(start, head))
        overlap = sorted(changed.intersection(repository.list_uncommitted_paths()))
        if not overlap:
            return []
        index_path = f"{self._pool.root.state_directory}/merge.index"
        remove_file(f"{index_path}.lock")
        try:
            git.run("read-tree", head, GIT_INDEX_FILE=index_path)
            _stage_paths(git, overlap, GIT_INDEX_FILE=index_path)
            tree = git.run("write-tree", GIT_INDEX_FILE=index_path)
        finally:
            remove_file(index_path)
        staged = [
            set(git.list_fields("diff-index", "--cached", "--name-only", commit))
            for commit in (start, head)
        ]
        conflicting = {
            *git.list_changed_paths(head, tree),
            *set.intersection(set(overlap), *staged),
        }
        if conflicting:
            raise SwarmError(
                f"you have uncommitted changes in {format_names(conflicting, 20)}; "
                "commit or stash them, or use --branch"
            )
        return overlap

    def _move_checkout(self, branch: str | None, start: str, head: str) -> None:
        repository = self._repository
        git = self._git
        written_paths = self._check_uncommitted_changes(start, head)
        if (repository.get_branch(), repository.get_head()) != (branch, start):
            raise SwarmError("your HEAD moved while the tests ran; run `merge` again")
        if written_paths:
            _stage_paths(git, written_paths)
        git.run(
            *("merge", "-q", "--ff-only", "--no-autostash", "--no-overwrite-ignore"),
            *("--no-squash", "--commit", "--no-verify-signatures", head),
        )
        ref = f"refs/heads/{branch}" if branch else "HEAD"
        if not git.is_ancestor(head, ref):
            raise SwarmError(f"git reported a merge, but {ref} does not have {head[:8]}; check it")

    # `--branch`

    def _resolve_created_branch(self, name: str) -> str | None:
        """Return the tip of a branch that `merge` created, or None if there is no such branch."""
        git = self._git
        ref = f"refs/heads/{name}"
        if (
            name.startswith("-")
            or name == "HEAD"
            or git.try_run("check-ref-format", ref).exit_status
        ):
            raise SwarmError(
                f"--branch {name[:80]!r} is not a valid branch name; see `git help check-ref-format`"
            )
        tip = git.resolve_commit(ref)
        if tip is None:
            return None
        if not git.is_ancestor(get_branch_record_ref(name), tip):
            raise SwarmError(
                f"the branch {name} already exists, and `merge` did not create it; choose another name"
            )
        if path := git.run("for-each-ref", "--format=%(worktreepath)", ref):
            raise SwarmError(f"the branch {name} is checked out in {path}; use `merge` there")
        return tip

    def _move_created_branch(self, name: str, head: str, old_head: str | None) -> None:
        ref = f"refs/heads/{name}"
        commands = [
            f"update {ref} {head} {old_head}" if old_head else f"create {ref} {head}",
            f"update {get_branch_record_ref(name)} {head}",
        ]
        stdin = "".join(f"{command}\n" for command in commands)
        self._git.run("update-ref", "-m", "onlyne-swarm merge", "--stdin", stdin=stdin)


def get_branch_record_ref(name: str) -> str:
    """Return the ref that records where `merge --branch` last moved the branch `name`."""
    digest = hashlib.sha256(name.encode(errors="surrogateescape")).hexdigest()[:16]
    return f"refs/swarm/branches/{digest}"


def _stage_paths(git: Git, paths: Sequence[str], **env: str) -> None:
    stdin = "".join(f"{path}\0" for path in paths)
    git.run("update-index", "-z", "--add", "--remove", "--replace", "--stdin", stdin=stdin, **env)


@contextmanager
def _hold_merge_lock(path: str) -> Iterator[None]:
    with open(path, "ab") as file:
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                gevent.sleep(_LOCK_POLL_INTERVAL_S)
        yield
