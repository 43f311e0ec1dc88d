"""The scripts in swarm_data/hooks, which agents run around their tool calls."""

import json
import os
import runpy
import select
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import PROJECT

HOOKS = PROJECT / "swarm_data/hooks"
guard = runpy.run_path(str(HOOKS / "guard.py"))


def is_permitted(script, *, is_read_only):
    rules = {
        "writable_directories": ["/swarm/run"] if is_read_only else ["/swarm/run", "/swarm/work"],
        "checks_commands": True,
        "command_prefixes": [["git", "diff"], ["send"], ["rm"]] if is_read_only else None,
    }
    call = {"tool_name": "Bash", "tool_input": {"command": script}, "cwd": "/swarm/work"}
    try:
        guard["check_call"](call, rules)
    except guard["DeniedError"]:
        return False
    return True


@pytest.mark.parametrize(
    "script",
    [
        "git diff 2>&1 | head -5 >/swarm/run/diff; ls 2>/dev/null # rm x",
        "cd src && sed -n '1,20p' a.py && find . -name '*.py'",
        "send 'a; touch $(b)' \"c > \\$(d)\" $HOME",
        "send <<'END'\n$(touch x)\ntouch y\nEND\nls",
        "rm -rf /swarm/run/old",
    ],
)
def test_read_only_hop_may_read_and_hand_off(script):
    assert is_permitted(script, is_read_only=True)


@pytest.mark.parametrize(
    "script",
    [
        *("touch x", "ls; touch x", "ls\ntouch x", "ls & touch x", "git difftool", "rm x"),
        *("ls >x", "ls &>x", "ls >&x", "ls >/swarm/run/../work/x", "git diff --out'put'=x"),
        *("ls $(touch x)", 'ls "`touch x`"', "ls <(touch x)", "(touch x)", "ls $'\\''; touch x #'"),
        *("send <<END\n$(touch x)\nEND", "send <<'END'\nEND\ntouch x", "ls 'unclosed"),
        *("sed -i s/a/b/ x", "sed -n 1p -i x", "find . -delete", "rg --pre=touch a"),
    ],
)
def test_read_only_hop_may_not_write(script):
    assert not is_permitted(script, is_read_only=True)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("mv a b && rm -rf build/*.o && mkdir -p a/b", True),
        ("cd src && rm a", True),
        ('send "$(cat note)"', True),
        ("cp /etc/hostname .", True),
        ("rm ../a", False),
        ("rm -rf ~/a", False),
        ("rm -rf $HOME", False),
        ("rm {a,/b}", False),
        ("cd .. && rm a", False),
        ("cd $HOME; rm a", False),
        ("mv -t/etc a", False),
        ("cp a /etc/a", False),
        ("cp --target-directory=/etc a", False),
        ("git mv a ../b", False),
        ("A=1 rm /a", False),
    ],
)
def test_file_commands_stay_in_the_writable_directories(script, expected):
    assert is_permitted(script, is_read_only=False) == expected


@given(st.text(" \n'\"\\$`#;&|<>(){}a", max_size=12))
def test_arbitrary_syntax_does_not_hide_a_forbidden_command(prefix):
    is_last_line_data = prefix.endswith("\\") or "<<" in prefix
    assert is_last_line_data or not is_permitted(f"ls {prefix}\ntouch x", is_read_only=True)


def start_steering_hook(hop_directory, hook_input):
    argv = [sys.executable, "-IS", HOOKS / "steer.py", hop_directory, "AfterTool"]
    process = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    with process.stdin:
        json.dump(hook_input, process.stdin)
    return process


def read_notes(process):
    with process:
        output = process.stdout.read()
    return json.loads(output)["hookSpecificOutput"]["additionalContext"] if output else None


def test_notes_are_delivered_once_in_order_and_not_to_a_subagent(tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/2.pending").write_text("second")
    (tmp_path / "notes/1.pending").write_text("first")
    inputs = [{"agent_id": "a"}, {}, {}]
    notes = [read_notes(start_steering_hook(tmp_path, hook_input)) for hook_input in inputs]
    assert notes == [None, "first\n\nsecond", None]
    assert not (tmp_path / "checkpoint.wait").exists()


def test_checkpoint_waits_until_the_scheduler_deletes_the_marker(tmp_path):
    os.mkfifo(tmp_path / "checkpoint")
    with open(tmp_path / "checkpoint", "r+b", buffering=0) as fifo:
        process = start_steering_hook(tmp_path, {})
        assert select.select([fifo], [], [], 30)[0]
        (tmp_path / "notes").mkdir()
        (tmp_path / "notes/1.pending").write_text("written during the wait")
        (tmp_path / "checkpoint.wait").unlink()
        assert read_notes(process) == "written during the wait"


@pytest.mark.parametrize("is_moved_first", [False, True])
def test_checkpoint_and_notes_follow_a_moved_root(tmp_path, monkeypatch, is_moved_first):
    old_directory, new_directory = (tmp_path / name / ".onlyne/hops/1" for name in ("old", "new"))
    (old_directory / "notes").mkdir(parents=True)
    os.mkfifo(old_directory / "checkpoint")
    monkeypatch.chdir(tmp_path / "old")
    with open(old_directory / "checkpoint", "r+b", buffering=0) as fifo:
        if is_moved_first:
            (tmp_path / "old").rename(tmp_path / "new")
        process = start_steering_hook(old_directory, {})
        assert select.select([fifo], [], [], 30)[0]
        if not is_moved_first:
            (tmp_path / "old").rename(tmp_path / "new")
        (new_directory / "notes/1.pending").write_text("after the move")
        (new_directory / "checkpoint.wait").unlink()
        assert read_notes(process) == "after the move"


def test_hook_waits_until_a_scheduler_publishes_the_moved_root(tmp_path, monkeypatch):
    notes_directory = tmp_path / "new/.onlyne/hops/1/notes"
    notes_directory.mkdir(parents=True)
    (notes_directory / "1.pending").write_text("after the move")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setenv("ONLYNE_SWARM_ID", "id")
    process = start_steering_hook(tmp_path / "old/.onlyne/hops/1", {})
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(0.5)
    (tmp_path / "onlyne-swarm/moved").mkdir(parents=True)
    (tmp_path / "onlyne-swarm/moved/id").symlink_to(tmp_path / "new")
    assert read_notes(process) == "after the move"
