"""The TUI in a real tmux: what each key displays, and its effect on the swarm."""

import random
import signal

import pytest
from wcwidth import wcswidth

from harness import (
    RECORD_START,
    WAIT_AT_BARRIER,
    Screen,
    build_message,
    build_shell_argv,
    wait_until,
)

pytestmark = pytest.mark.interop
parametrize_size = pytest.mark.parametrize("size", [(40, 10), (80, 24), (200, 50)], ids=str)

SGR_GREEN = "\x1b[32m"
TERMINAL_RESTORED = "sane"  # `Screen` prints this if the command restored the terminal settings


@pytest.fixture
def running_swarm(swarm):
    """`boss` sends to `slow`, which waits at the barrier. `bad` fails until that is released."""
    swarm.write_template(
        "boss", build_shell_argv("onlyne-swarm send slow 'the long job'"), back_edges=["slow"]
    )
    swarm.write_template(
        "slow",
        build_shell_argv(
            "printf 'partial \\033[2J\\033]0;x\\007output\\n'",
            RECORD_START,
            WAIT_AT_BARRIER,
            "echo finished",
        ),
    )
    swarm.write_template(
        "bad", build_shell_argv("test -e ../../barrier || { echo error >&2; exit 3; }")
    )
    swarm.write_template("汉字", ["cat"])
    return swarm.start()


def get_state(swarm, task_id):
    return swarm.get_task(task_id)["state"]


def list_paused_families(swarm):
    return list(swarm.call("status")["paused_families"])


@parametrize_size
def test_keys_open_pause_and_cancel_a_running_family(running_swarm, size):
    with Screen(running_swarm, "attach", size=size) as screen:
        screen.wait_for_text("● running", "No tasks yet")
        family = running_swarm.submit("boss")
        [hop_id] = running_swarm.wait_for_starts(1)
        screen.wait_for_text(hop_id[:8], family[:8], "1 run", "1 done")

        screen.press_keys("Enter")
        screen.wait_for_text("the long job", "partial output")
        screen.press_keys("Escape")
        screen.wait_for_text(family[:8], without=["partial output"])

        screen.press_keys("p")
        screen.wait_for_text(f"! {family[:8]} is paused")
        assert list_paused_families(running_swarm) == [family]
        screen.press_keys("p")
        wait_until(lambda: not list_paused_families(running_swarm))

        screen.press_keys("v")
        screen.wait_for_text(f"Family {family[:8]}", "↳ slow")
        screen.press_keys("c", "n", "c")
        screen.wait_for_text(f"Cancel the family {family[:8]}? y/n")
        assert get_state(running_swarm, hop_id) == "running"
        screen.press_keys("y")
        screen.wait_for_text("Cancelled 1 task")
        assert get_state(running_swarm, hop_id) == "cancelled"

        screen.press_keys("q")
        screen.wait_for_text("exit 0", TERMINAL_RESTORED, without=["Tasks"])
    assert running_swarm.call("ping")["pong"]


@parametrize_size
def test_keys_toggle_submit_filter_retry_and_show_help(running_swarm, size):
    failed_id = running_swarm.run_task("bad")["task_id"]
    with Screen(running_swarm, "tui", size=size) as screen:
        screen.wait_for_text(failed_id[:8])
        screen.press_keys("Tab")
        screen.wait_for_text("Workspaces", "● boss", "╌╌▶ slow")
        screen.press_keys("End", "t")
        screen.wait_for_text("汉字 is off", " off")

        screen.press_keys("s", "héllo 世界", "Enter")
        [submitted_task] = wait_until(lambda: running_swarm.list_tasks("to_ws = '汉字'"))
        assert submitted_task["payload"] == "héllo 世界"
        assert submitted_task["state"] == "pending"
        screen.press_keys("t")
        running_swarm.wait(submitted_task["task_id"])

        screen.press_keys("/", "failed", "Enter")
        screen.wait_for_text("/failed", failed_id[:8])
        running_swarm.release_barrier()
        screen.press_keys("r")
        screen.wait_for_text("Retried as")
        assert running_swarm.wait(failed_id)["all_done"]

        screen.press_keys("/", "世界", "Enter")
        screen.wait_for_text("/世界", submitted_task["task_id"][:8])
        screen.press_keys("r")
        screen.wait_for_text("is done; only a failed")

        screen.press_keys("?")
        screen.wait_for_text("Keys", "tasks or workspaces")
        screen.press_keys("End")
        screen.wait_for_text("back edge")


def test_selection_stays_on_its_task_when_a_new_task_arrives(running_swarm):
    older_id = running_swarm.run_task("bad")["task_id"]
    running_swarm.run_task("汉字")
    with Screen(running_swarm, "attach") as screen:
        screen.wait_for_text(older_id[:8])
        screen.press_keys("j")
        screen.wait_for_text("pinned")
        running_swarm.run_task("汉字")
        screen.wait_for_text("2 done")
        screen.press_keys("c")
        assert f"Cancel the family {older_id[:8]}?" in screen.wait_for_text("y/n")


def test_wide_characters_keep_the_panes_aligned(running_swarm):
    running_swarm.run_task("汉字", "🐝 全角 e\u0301 " * 30)
    with Screen(running_swarm, "attach", size=(100, 20)) as screen:
        rows = screen.wait_for_text("🐝 全角").splitlines()[1:-1]
    separator_columns = {wcswidth(row.partition("│")[0]) for row in rows}
    assert len(separator_columns) == 1
    assert max(map(wcswidth, rows)) == 100


@pytest.mark.parametrize(("env", "expects_color"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_color_is_used_unless_no_color_is_set(running_swarm, env, expects_color):
    running_swarm.run_task("汉字")
    with Screen(running_swarm, "attach", env=env) as screen:
        screen.wait_for_text("● running", "1 done")
        assert (SGR_GREEN in screen.capture_text("-e")) == expects_color


def test_layout_changes_to_one_column_when_the_terminal_shrinks(running_swarm):
    with Screen(running_swarm, "attach", size=(100, 20)) as screen:
        screen.wait_for_text("Tasks", "Workspaces")
        screen.run_tmux("resize-window", "-x", 50, "-y", 12)
        text = screen.wait_for_text("Tasks", "? help", without=["Workspaces"])
    assert len(text.splitlines()) == 12


def test_tui_shows_alerts_and_reconnects_after_a_scheduler_restart(running_swarm):
    with Screen(running_swarm, "attach") as screen:
        screen.wait_for_text("● running")
        running_swarm.write_fifo("bad", build_message("x", "not-an-id"))
        alert = running_swarm.wait_for_alert("bad_header")
        screen.wait_for_text(f"! {alert['message'][:60]}")
        running_swarm.kill()
        screen.wait_for_text("● stopped", "○ boss", "no scheduler is running")
        failed_id = running_swarm.start().run_task("bad")["task_id"]
        screen.wait_for_text("● running", "● boss", failed_id[:8], "exit 3: error")


def test_repaint_writes_only_changed_rows(running_swarm):
    with Screen(running_swarm, "attach") as screen:
        screen.wait_for_text("No tasks yet")
        screen.run_tmux("pipe-pane", f"cat >{running_swarm.base}/pane_output")
        screen.press_keys("/")
        output = wait_until(lambda: "".join(running_swarm.read_lines("../pane_output")))
    assert "Filter by" in output
    assert "Workspaces" not in output


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_restores_the_terminal(running_swarm, signal_number):
    with Screen(running_swarm, "attach") as screen:
        screen.wait_for_text("Workspaces")
        [tui_process] = [
            process
            for process, argv in running_swarm.get_process_attributes("cmdline").items()
            if argv[-1:] == ["attach"] and "python" in process.name()
        ]
        tui_process.send_signal(signal_number)
        screen.wait_for_text(TERMINAL_RESTORED, without=["Workspaces"])


def test_run_with_tui_attaches_to_a_hop_and_drains_on_quit(swarm):
    swarm.link_programs("tools/bin/tmux")
    swarm.write_template(
        "a", build_shell_argv("echo inside the hop", RECORD_START, WAIT_AT_BARRIER)
    )
    with Screen(swarm, "run", "--tui", "--terminal", "tmux") as screen:
        screen.wait_for_text("● running")
        task_id = swarm.submit("a")
        screen.wait_for_text(f"▸ {task_id[:8]}", "terminal tmux: 1 running")
        swarm.wait_for_starts(1)

        screen.press_keys("f")
        screen.wait_for_text("inside the hop", f"swarm_a_{task_id[:8]}")
        assert get_state(swarm, task_id) == "running"
        screen.press_keys("C-b", "d")
        screen.wait_for_text("Workspaces")

        screen.press_keys("q", "y")
        screen.wait_for_text("● stopping")
        swarm.release_barrier()
        screen.wait_for_text("exit 0", TERMINAL_RESTORED)
    assert [row["state"] for row in swarm.read_ledger_file()] == ["done"]


def test_demo_shows_the_tui_and_exits_without_input(swarm):
    with Screen(swarm, "demo", swarm.base / "demo", "--example=team", size=(100, 60)) as screen:
        screen.wait_for_text("╌╌▶ coder")
        screen.wait_for_text("Finished: every task is done", "exit 0", TERMINAL_RESTORED)


def test_pasted_text_triggers_no_key_binding(swarm):
    pasted_text = "fix the typo\nPq"
    swarm.write_template("a", ["cat"])
    swarm.start().run_task("a")
    with Screen(swarm, "attach") as screen:
        screen.wait_for_text("done")
        screen.run_tmux("set-buffer", pasted_text)
        screen.run_tmux("paste-buffer", "-p")
        screen.press_keys("s")
        screen.wait_for_text("Task for a")
        screen.run_tmux("paste-buffer", "-p")
        screen.wait_for_text("Pq")
        screen.press_keys("Enter")
        screen.wait_for_text("Submitted")
    assert wait_until(lambda: swarm.list_tasks()[-1]["out_head"]) == pasted_text
    assert len(swarm.list_tasks()) == 2


@pytest.mark.parametrize("arguments", [["attach"], ["run", "--tui"]], ids=" ".join)
def test_keys_answer_steer_review_and_merge_a_request(swarm, arguments):
    swarm.commit_files({"README": "x\n"})
    coder = build_shell_argv(
        'grep -q blue "$ONLYNE_SWARM_HOP_DIR/prompt.md" ||',
        "  exec onlyne-swarm ask 'Which colour?' --option red --option green",
        "grep -o 'be brief' | head -n 1 >answer.txt",
    )
    swarm.write_template("coder", coder, sandbox={"verify": ["true"]})
    if arguments == ["attach"]:
        swarm.start()
    with Screen(swarm, *arguments) as screen:
        screen.wait_for_text("No tasks yet")
        task_id = swarm.submit("coder", "Paint it")
        screen.wait_for_text("asks (A answers): Which colour?", "question")
        screen.press_keys("n", "be brief")
        screen.wait_for_text("be brief")
        screen.press_keys("Enter")
        screen.wait_for_text("Sent the note")
        screen.press_keys("A", "blue")
        screen.wait_for_text("- green", "Answer: blue")
        screen.press_keys("Enter")
        screen.wait_for_text("1 done", without=["A answers"])
        swarm.wait(task_id)
        screen.press_keys("R")
        screen.wait_for_text("Action required", "Paint it")
        screen.press_keys("d")
        screen.wait_for_text("+be brief")
        screen.press_keys("m", "y")
        screen.wait_for_text("Merged 1 commit")
    assert swarm.read_lines("answer.txt") == ["be brief"]
    assert (swarm.root / "answer.txt").stat().st_mode == (swarm.root / "README").stat().st_mode


def test_keys_answer_without_a_scheduler_resume_a_backlog_and_merge_its_rejected_item(swarm):
    swarm.commit_files({"README": "x\n"})
    coder = build_shell_argv(
        "grep -q blue || exec onlyne-swarm ask 'Which colour?'",
        "touch painted; onlyne-swarm send reviewer check",
    )
    swarm.write_template("coder", coder, sandbox={"verify": ["true"]})
    reviewer = ["onlyne-swarm", "complete", "--verdict", "reject", "no"]
    swarm.write_template("reviewer", reviewer, reviewer=True)
    backlog_id = swarm.start().call("submit_backlog", to="coder", backlog="- Paint it")["task_id"]
    swarm.run_cli("wait", backlog_id, status=1)
    swarm.run_cli("pause", backlog_id)
    swarm.stop()
    with Screen(swarm, "tui") as screen:
        screen.wait_for_text("A answers")
        screen.press_keys("A", "blue")
        screen.wait_for_text("Answer: blue")
        screen.press_keys("Enter")
        screen.wait_for_text("Paint it", without=["A answers", "Answer: blue"])
        swarm.start()
        screen.press_keys("p")
        wait_until(lambda: not swarm.call("status")["paused_families"])
        assert swarm.wait(backlog_id)["items"][0]["state"] == "rejected"
        screen.press_keys("m", "i")
        screen.wait_for_text("Merged 1 commit")
    assert (swarm.root / "painted").exists()


def test_arbitrary_bytes_leave_the_keys_working(swarm):
    swarm.write_template("a", ["cat"])
    generator = random.Random(1)
    fragments = [
        b"\x1b[",
        b"\x1bO",
        b"\x1b[<",
        b"\x1b[27;",
        b"99999999999",
        b"0",
        b"55296",
        b";",
        b":",
    ]
    fragments += [b"u", b"~", b"M", b"\xe9", b"\xf0\x9f", b"\xff", b"\x00"]
    with Screen(swarm, "tui") as screen:
        screen.wait_for_text("No tasks yet")
        for _ in range(10):
            data = b"".join(generator.choices(fragments, k=150))
            screen.press_keys("-H", *data.hex(" ").split())
        screen.press_keys("-H", *b"\x1b[99999999999u\x1b[55296u\xe9".hex(" ").split(), "3f")
        screen.wait_for_text("answer its question", without=["exit"])
