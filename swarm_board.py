"""The blackboard: events appended to the ledger, leases on goals, and `BLACKBOARD.md`."""

import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from swarm_agents import get_last_activity_time
from swarm_error import SwarmError, format_suggestion
from swarm_layout import iterate_ancestors, read_file, replace_file, write_file
from swarm_records import TaskStore
from swarm_task import Task
from swarm_text import format_duration, format_single_line, replace_surrogates
from swarm_zones import BANNER, BoardEntry, Goal, BoardState, format_snapshot

_EVIDENCE_CHARS = 4000
_IGNORE_LINE = b"\nBLACKBOARD.md\n"


class Board:
    def __init__(self, records: TaskStore) -> None:
        self.state = BoardState(records.ledger.iterate_board_events())
        self.is_gating: Callable[[str], bool] = lambda task_id: False
        self._records = records
        self._ledger = records.ledger
        self._renewed: dict[str, float] = {}  # by task; a restart renews every lease
        self._started = time.time()
        self._stale = bool(self.state.goals or self.state.verified or self.state.graveyard)

    def append_event(self, kind: str, by: str, request_id: str | None = None, **facts: Any) -> BoardEntry:
        """A request that is repeated gets the entry that it made the first time."""
        if request_id and (earlier := self._ledger.get_board_entry(request_id)):
            return earlier
        entry = {"by": by, "at": time.time(), **facts}
        with self._ledger.transaction():
            self._ledger.add_board_event(kind, facts.get("to", ""), entry, request_id)
            self._ledger.after_commit(lambda: self._apply(kind, entry))
        return entry

    def _apply(self, kind: str, entry: BoardEntry) -> None:
        if kind not in ("message", "read"):
            self.state.apply_event(kind, entry)
            self._stale = True
            self.write_snapshot()
        self._records.events.emit("board_changed", change=kind)

    def require_unlocked(self) -> None:
        if self.state.locked:
            raise SwarmError(
                f"the board is locked ({self.state.locked}); `onlyne-swarm resume` unlocks it"
            )

    def get_goal(self, name: str) -> Goal:
        if name not in self.state.goals:
            raise SwarmError(f"unknown goal: {name[:40]}; {format_suggestion(name, self.state.goals)}")
        return self.state.goals[name]

    # Leases

    def stake_goal(self, goal: Goal, task: Task, hypothesis: str, ttl_s: float) -> BoardEntry:
        self.expire_leases()
        if goal.met:
            raise SwarmError(f"{goal.name} is verified already; choose another goal")
        if blockers := self.state.list_unmet_goals(goal):
            raise SwarmError(f"{goal.name} waits for {', '.join(blockers)}; choose another goal")
        if (held := goal.stake) and held["by"] != task.task_id:
            holder = f"{held['by'][:8]} in {held['workspace']} for {format_duration(self.get_remaining_lease_s(held))} more"
            raise SwarmError(
                f"{goal.name} is held by {holder} ({format_single_line(held['text'], 100)}); choose another goal"
            )
        self.renew_lease(task.task_id)
        return self.append_event(
            "stake",
            task.task_id,
            goal=goal.name,
            text=hypothesis,
            ttl_s=ttl_s,
            workspace=task.to_ws,
        )

    def renew_lease(self, task_id: str) -> None:
        self._renewed[task_id] = time.time()

    def get_remaining_lease_s(self, stake: BoardEntry) -> float:
        task = self._ledger.get_task(stake["by"])
        if not task or task.has_ended:
            return 0
        if self.is_gating(task.task_id):
            self.renew_lease(task.task_id)
        active = get_last_activity_time(task.agent, self._records.root.get_hop_directory(task.task_id)) or 0
        renewed = max(active, self._renewed.get(task.task_id, self._started))
        return max(float(stake["ttl_s"]) - (time.time() - renewed), 0)

    def list_held_goals(self, task_id: str) -> list[Goal]:
        return [goal for goal in self.state.list_staked_goals() if goal.stake and goal.stake["by"] == task_id]

    def expire_leases(self) -> None:
        for goal in self.state.list_staked_goals():
            if goal.stake and not self.get_remaining_lease_s(goal.stake):
                self.append_event("release", goal.stake["by"], goal=goal.name)
        holders = {goal.stake["by"] for goal in self.state.list_staked_goals() if goal.stake}
        self._renewed = {task_id: at for task_id, at in self._renewed.items() if task_id in holders}

    # What only a gate may write

    def add_verified_entry(self, task: Task, goals: list[str], patch: str) -> None:
        self.append_event(
            "verified", task.task_id, goals=goals, text=self._approach(task, goals), patch=patch
        )

    def add_graveyard_entry(self, task: Task, goals: Iterable[str], summary: str, evidence: str) -> None:
        names, gist = list(goals), format_single_line(summary)
        approach, evidence = self._approach(task, names), replace_surrogates(evidence[-_EVIDENCE_CHARS:])
        self.append_event(
            "buried", task.task_id, goals=names, text=approach, gist=gist, evidence=evidence
        )
        self.append_event(
            "message", task.task_id, to="#graveyard", text=f"A dead end: {approach} => {gist}"
        )

    def _approach(self, task: Task, goals: list[str]) -> str:
        tried = "; ".join(self.state.goals[name].hypothesis for name in goals)
        return format_single_line(tried or self._ledger.get_payload_head(task.task_id))

    # The projection

    def write_snapshot(self) -> None:
        """A file of the user's by that name is never replaced."""
        path, events = self._records.root.blackboard_file, self._records.events
        with suppress(OSError):  # housekeeping tries again
            if not self._stale:
                return
            if (found := read_file(path, 100)) and not found.startswith(BANNER.encode()):
                events.raise_alert(
                    "blackboard",
                    "",
                    "BLACKBOARD.md is a file of yours; rename it to get the board there",
                )
            else:
                self._ignore_in_git()
                replace_file(path, format_snapshot(self.state.serialize()).encode())
            self._stale = False

    def _ignore_in_git(self) -> None:
        root = self._records.root.path
        if top := next((f for f in (root, *iterate_ancestors(root)) if os.path.isdir(f"{f}/.git")), None):
            os.makedirs(f"{top}/.git/info", exist_ok=True)
            if _IGNORE_LINE not in (read_file(exclude := f"{top}/.git/info/exclude") or b""):
                write_file(exclude, _IGNORE_LINE, flags=os.O_CREAT | os.O_APPEND)
