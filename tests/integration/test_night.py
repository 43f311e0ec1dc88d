"""A ten-item backlog on a released project, with real Claude Code, Codex and pi and a scripted model."""

import re
import threading
import time

import pytest

from harness import wait_until
from model_server import ErrorResponse
from real_agents import build_shell_call, use_agent
from released_projects import install_project, run_shell

CONFLICTING_ITEMS = (1, 2)
ASKING_ITEM = 3
STEERED_ITEM = 4
REJECTED_ITEM = 5
KILLED_ITEM = 7
LIMITED_ITEM = 9
TWO_SCREENS = (100, 48)  # columns, lines


def format_write(path, text):
    return f"printf '{text}' >{path}"


class Team:
    """Scripts pi as the planner and reviewer, and Claude Code or its fallback Codex as the coder."""

    def __init__(self):
        self.is_waiting = {STEERED_ITEM: threading.Event(), KILLED_ITEM: threading.Event()}
        self.may_continue = {STEERED_ITEM: threading.Event(), KILLED_ITEM: threading.Event()}
        self._conflicting_coders = threading.Barrier(len(CONFLICTING_ITEMS))

    def __call__(self, turn):
        text = f"{turn.system}\n{turn.prompt}"
        role = re.search(r"# You are (\w+)", text)[1]
        item = int(re.search(r"(?m)^(?:> )?Add feature (\d+)", text)[1])
        if role == "coder":
            agent = "codex" if "exec_command" in turn.tools else "claude"
            if (agent, item) == ("claude", LIMITED_ITEM):
                return self._refuse()
            commands = self._list_coder_commands(turn, item)
        elif role == "planner":
            agent = "pi"
            commands = [
                f"onlyne-swarm send coder 'Add feature {item}'",
                "onlyne-swarm send reviewer 'Review it' --after sent",
            ]
        else:
            agent = "pi"
            verdict = "reject" if item == REJECTED_ITEM else "approve"
            commands = [f"onlyne-swarm complete --verdict {verdict} 'I read the change'"]
        return build_shell_call(agent, commands[turn.step]) if turn.step < len(commands) else "done"

    def _refuse(self):
        headers = {
            "anthropic-ratelimit-unified-status": "rejected",
            "anthropic-ratelimit-unified-reset": str(int(time.time()) + 7200),
        }
        return ErrorResponse(429, "usage limit reached", headers)

    def _list_coder_commands(self, turn, item):
        if item in CONFLICTING_ITEMS:
            if "toolz/shared.py" in turn.prompt:  # the task that resolves the conflict
                return [format_write("toolz/shared.py", r"ONE = 1\nTWO = 2\n")]
            if not turn.step:
                self._conflicting_coders.wait(200)
            return [format_write("toolz/shared.py", r"ONE = 1\n" if item == 1 else r"TWO = 2\n")]
        path = f"toolz/feature_{item}.py"
        value = re.search(r"use the value (\d+)|$", str(turn.body))[1] or item
        write = format_write(path, rf"VALUE = {value}\n")
        if item == ASKING_ITEM and "use the value" not in str(turn.body):
            return ["onlyne-swarm ask 'Which value?'"]
        if item in self.is_waiting and not turn.step:
            self.is_waiting[item].set()
            self.may_continue[item].wait(200)
        return ["git status", write] if item in (ASKING_ITEM, STEERED_ITEM) else [write]


def set_template_keys(swarm, workspace, keys):
    path = swarm.root / f".agents/.schedule/{workspace}/template.workspace.jsonc"
    path.write_text(path.read_text().replace("{\n", f"{{\n  {keys},\n", 1))


@pytest.mark.interop
@pytest.mark.timeout(1200)
def test_backlog_survives_the_night_and_one_merge_takes_the_approved_items(swarm, model):
    project = install_project(swarm, "toolz")
    for agent in ("claude", "codex", "pi"):
        use_agent(swarm, model, agent)
    swarm.link_programs("bubblewrap/bin/bwrap")
    swarm.run_cli("init", "--agent", "claude")
    set_template_keys(swarm, "planner", '"agent": "pi"')
    set_template_keys(swarm, "reviewer", '"agent": "pi"')
    set_template_keys(swarm, "coder", '"fallback": [{"agent": "codex"}]')
    team = model.script = Team()
    backlog = swarm.base / "TODO.md"
    backlog.write_text("".join(f"- [ ] Add feature {item}\n" for item in range(1, 11)))
    submit = ("submit", "-q", "--to", "planner", "--backlog", backlog)
    backlog_id = swarm.start().run_cli(*submit).stdout.strip()

    def list_failures():
        return swarm.list_tasks("state = 'failed' AND fault = ''")

    def wait_for_coder(item):
        wait_until(lambda: team.is_waiting[item].is_set() or list_failures(), timeout=400)
        assert not list_failures()

    wait_for_coder(STEERED_ITEM)
    [steered] = swarm.list_tasks("to_ws = 'coder' AND payload = ?", f"Add feature {STEERED_ITEM}")
    swarm.run_cli("tell", steered["task_id"], "use the value 44")
    team.may_continue[STEERED_ITEM].set()
    wait_for_coder(KILLED_ITEM)
    swarm.kill()
    team.may_continue[KILLED_ITEM].set()
    swarm.start().run_cli("wait", backlog_id, status=1)

    report_lines = swarm.run_cli("report", env={"COLUMNS": "100"}).stdout.splitlines()
    [answer_id] = set(re.findall(r"onlyne-swarm answer (\w+)", "\n".join(report_lines)))
    column_count, line_count = TWO_SCREENS
    assert sum(len(line) // column_count + 1 for line in report_lines) <= line_count
    swarm.run_cli("answer", answer_id, "use the value 33")
    swarm.run_cli("wait", backlog_id, status=1)
    assert "9 approved, 1 rejected" in swarm.run_cli("report", backlog_id).stdout
    assert {task["agent"] for task in swarm.list_tasks()} == {"claude", "codex", "pi"}

    swarm.run_cli("merge", backlog_id)
    values = {
        int(path.stem.removeprefix("feature_")): int(path.read_text().split()[-1])
        for path in swarm.root.glob("toolz/feature_*.py")
    }
    assert values == {3: 33, 4: 44, 6: 6, 7: 7, 8: 8, 9: 9, 10: 10}
    assert swarm.read_lines("toolz/shared.py") == ["ONE = 1", "TWO = 2"]
    assert " passed" in run_shell(swarm, project.test_command)
