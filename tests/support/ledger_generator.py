"""Write ended tasks directly to a ledger, for sizes that would take too long to run."""

import time
from contextlib import closing

from harness import generate_id
from swarm_ledger import Ledger
from swarm_store import LedgerFile
from swarm_task import CLOSED, DONE, FAILED, Task


def fill_ledger(swarm, task_count, workspaces, failure_interval=None):
    """Add one family of `task_count` tasks that cycles through `workspaces`, and return its id.

    Each task runs for one second. A task fails if its number, counted from 1, is a multiple of
    `failure_interval`.
    """
    state_directory = swarm.root / ".onlyne"
    state_directory.mkdir(exist_ok=True)
    task_ids = [generate_id() for _ in range(task_count)]
    first_started_at = time.time() - task_count - 600
    with closing(Ledger(str(state_directory / "swarm.db"), writable=True)) as ledger:
        with ledger.transaction():
            for index, task_id in enumerate(task_ids):
                task_number = index + 1
                if failure_interval and task_number % failure_interval == 0:
                    outcome = {
                        "state": FAILED,
                        "ledger_state": FAILED,
                        "reason": f"exit {task_number}",
                    }
                else:
                    outcome = {"state": CLOSED, "ledger_state": DONE, "out_head": "ok"}
                task = Task(
                    task_id=task_id,
                    from_ws=workspaces[(index - 1) % len(workspaces)],
                    to_ws=workspaces[index % len(workspaces)],
                    family=task_ids[0],
                    transfer_send_to=task_ids[index - 1] if index else "",
                    queued_at=first_started_at + index,
                    started_at=first_started_at + index,
                    ended_at=first_started_at + index + 1,
                    ended_seq=task_number,
                    **outcome,
                )
                ledger.add_task(task, f"task number {task_number}".encode())
                ledger.update_task(task_id, {"reclaimed": 1})
        LedgerFile(str(state_directory / "ledger.jsonl"), ledger).append_missing_rows()
    return task_ids[0]
