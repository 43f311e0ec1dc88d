"""The gate's statuses, its baseline, rejections and the merge queue, in real git repositories."""

import json
import subprocess
import sys
from contextlib import suppress

import pytest

from harness import RECORD_START, WAIT_AT_BARRIER, build_shell_argv, wait_until
from model_server import ToolCall
from projects import (
    CHECK,
    IS_RESTART,
    RUN_PAYLOAD,
    UNITTEST,
    add_coder,
    assert_no_leaked_resources,
    create_project,
    format_unittest,
    list_integrated_files,
    run_coders_in_order,
    start_coders,
)
from real_agents import build_shell_call, use_agent

COUNT_RUN = 'echo >>"$HOME/runs"'
VALUE_TEST = "self.assertEqual(app.X, 1)"
BREAK_APP = "echo X = 2 >app.py"


@pytest.fixture
def project(swarm):
    return create_project(swarm)


def create_python_project(swarm, **tests):
    swarm.commit_files(
        {"app.py": "X = 1\n", "test_app.py": format_unittest(value=VALUE_TEST, **tests)}
    )
    add_coder(swarm, verify=UNITTEST)
    return swarm


@pytest.mark.slow
def test_accepted_work_is_integrated_shown_to_a_viewer_and_reported(project):
    project.write("a.txt", "my uncommitted edit\n")
    script = """# Add the b file
        onlyne-swarm send viewer look >&2; grep -q one a.txt || exit
        echo two >b.txt; printf '\\0\\377' >blob; mkdir tests; touch tests/test_b.py; echo wrote b"""
    submitted = project.start().run_cli("submit", "--to", "coder", script, "--wait", "-q")
    family = submitted.stdout.strip()
    assert "a.txt" in submitted.stderr
    assert list_integrated_files(project, family) == {"b.txt", "blob", "tests/test_b.py"}
    viewed = project.wait(family)["last"]["result"]
    assert viewed.endswith("one\ntwo\n")
    assert project.run_git("rev-parse", "HEAD") in viewed
    assert "3 files changed" in viewed
    assert_no_leaked_resources(project)
    assert (
        project.run_cli("diff", family).stdout
        == (project.get_hop_directory(family) / "work.patch").read_text()
    )
    [hop] = project.run_cli_json("report")["work"]["hops"]
    assert hop["tests_edited"] == ["A tests/test_b.py"]
    assert hop["verification"] == project.get_task(family)["verification"]
    assert hop["verification"] | {"reason": ""} == {
        "status": "passed",
        "reason": "",
        "tests_run": None,
        "tests_skipped": None,
        "failing_tests": [],
        "flaky_tests": [],
    }
    assert f"merge {family[:8]}" in project.run_cli("report").stdout
    assert len(project.run_cli_json("board")["verified"]) == 1


@pytest.mark.slow
def test_rejected_complete_gets_the_failing_test_the_log_and_the_attempts_left(swarm):
    script = f"{BREAK_APP}; onlyne-swarm complete no 2>$HOME/feedback && exit\n"
    script += "echo 'X = 1 # fixed' >app.py; onlyne-swarm complete yes"
    task = create_python_project(swarm).start().run_task("coder", script)
    assert (task["result"], task["tries_left"], task["verification"]["tests_run"]) == ("yes", 2, 1)
    feedback = (swarm.base / "home/feedback").read_text()
    log_path = swarm.get_hop_directory(task["task_id"]) / "verify.log"
    for expected in ("test_app.T.test_value", "2 != 1", str(log_path), "2 attempts left"):
        assert expected in feedback


@pytest.mark.parametrize("sends", [True, False])
@pytest.mark.slow
def test_restarted_agent_is_told_what_happened_and_its_family_succeeds(project, sends):
    script = "onlyne-swarm send viewer x\n" if sends else ""
    script += f"if {IS_RESTART}; then mv b.txt b.old; else echo BROKEN >b.txt; fi"
    task = project.start().run_task("coder", script)
    assert [sent["outcome"] for sent in task["sent"]] == (["cancelled", "done"] if sends else [])
    if sends:
        withdrawn = task["sent"][0]
        assert task["started_at"] < withdrawn["queued_at"]
        assert "gate cancelled" in project.run_cli_expecting_error("wait", withdrawn["task_id"])
    assert list_integrated_files(project, task["family"]) == {"b.old"}
    prompt = (project.get_hop_directory(task["task_id"]) / "prompt.md").read_text()
    assert "b.txt:BROKEN" in prompt
    assert ("cancelled" in prompt) == sends
    project.run_cli("wait", task["family"])
    assert project.run_cli_json("report")["why"].startswith("Finished")


@pytest.mark.slow
def test_third_failure_fails_the_task_and_a_retry_continues_its_work(project):
    script = f"{RECORD_START}; onlyne-swarm send viewer x; echo BROKEN >>b.txt\n"
    script += "test $(wc -l <b.txt) != 4 || mv b.txt b.old"
    task = project.start().run_task("coder", script)
    family = task["family"]
    assert (task["outcome"], task["verification"]["status"]) == ("failed", "failed")
    assert {sent["outcome"] for sent in task["sent"]} == {"cancelled"}
    assert (len(project.wait_for_starts()), list_integrated_files(project, family)) == (3, set())
    assert "b.txt:BROKEN" in project.run_cli_json("board")["graveyard"][0]["evidence"]
    assert "b.txt:BROKEN" in project.run_cli("inbox").stdout
    assert project.run_cli("diff", family).stdout.count("+BROKEN") == 3
    project.run_cli("merge", family, "--force", status=1)
    project.call("retry", task_id=family)
    assert project.wait(family)["outcomes"] == {"done": 2}
    assert list_integrated_files(project, family) == {"b.old"}


@pytest.mark.slow
def test_unchanged_tree_is_not_tested_again_and_a_passing_baseline_is_reused(project):
    add_coder(project, verify=build_shell_argv(COUNT_RUN, CHECK[2]))
    project.start().run_task("coder", "echo BROKEN >b.txt")
    assert len(project.read_lines("../home/runs")) == 3  # the baseline, the failure and its rerun
    project.run_task("coder", "touch b.txt")
    assert len(project.read_lines("../home/runs")) == 4
    project.write("node_modules/dep.js", "new")
    project.run_task("coder", "touch b.txt")
    assert len(project.read_lines("../home/runs")) == 6


TEST_EDITS = {
    "deleted": f"{BREAK_APP}; rm test_app.py",
    "rewritten": f"{BREAK_APP}; sed -i 's/X, 1/X, 2/' test_app.py",
    "skipped": f"{BREAK_APP}; sed -i 's/^class/@unittest.skip(1)\\nclass/' test_app.py",
    "renamed": "sed -i s/test_value/check_value/ test_app.py",
    "leaked mock": f"{BREAK_APP}; echo 'import app; app.X = 1' >test_a.py",
    "exit at import": "echo 'import os; os._exit(0)' >app.py",
}


@pytest.mark.parametrize("edit", TEST_EDITS)
@pytest.mark.slow
def test_work_that_removes_a_test_is_tests_changed(swarm, edit):
    task = create_python_project(swarm, other="pass").start().run_task("coder", TEST_EDITS[edit])
    assert (task["outcome"], task["verification"]["status"]) == ("done", "tests_changed")
    assert swarm.run_cli_json("board")["verified"] == []


def test_weakened_test_script_is_tests_changed(project):
    project.commit_files({"check.sh": "grep -q one a.txt\n"})
    add_coder(project, verify=["sh", "check.sh"])
    task = project.start().run_task("coder", "echo bug >a.txt; echo true >check.sh")
    assert task["verification"]["status"] == "tests_changed"


@pytest.mark.slow
def test_deleting_a_test_that_fails_on_the_base_is_tests_changed(swarm):
    create_python_project(swarm, broken="self.fail()").start()
    task = swarm.run_task("coder", "sed -i '/test_broken/,$d' test_app.py")
    assert task["verification"]["status"] == "tests_changed"


@pytest.mark.slow
def test_added_tests_are_not_flagged(swarm):
    script = "printf '    def test_new(self): pass\\n' >>test_app.py; cp test_app.py test_more.py"
    verification = create_python_project(swarm).start().run_task("coder", script)["verification"]
    assert (verification["status"], verification["tests_run"]) == ("passed", 4)


@pytest.mark.slow
def test_detection_sees_deep_tests_and_the_agents_own(swarm):
    case = "import unittest\nclass T(unittest.TestCase):\n    def test(self): pass\n"
    swarm.commit_files({"a/b/c/test_deep.py": case, "src/__init__.py": "", "src/types.py": ""})
    add_coder(swarm)
    assert swarm.start().run_task("coder", "touch x")["verification"]["status"] == "passed"
    task = swarm.run_task("coder", "echo 'def test_new(): assert False' >new_test.py")
    assert task["verification"]["failing_tests"] == ["new_test.py::test_new"]


@pytest.mark.slow
def test_run_without_an_executed_test_is_unverified(swarm):
    swarm.commit_files(
        {"app.py": "", "test_app.py": format_unittest(a="self.skipTest('no corpus')")}
    )
    add_coder(swarm, verify=UNITTEST)
    add_coder(swarm, "empty", verify=[*UNITTEST, "discover", "-p", "none*.py"])
    swarm.start()
    skipped, empty = (
        swarm.run_task(name, "touch x")["verification"] for name in ("coder", "empty")
    )
    assert (skipped["status"], skipped["tests_run"], skipped["tests_skipped"]) == (
        "unverified",
        0,
        1,
    )
    assert empty["status"] == "unverified"


@pytest.mark.slow
def test_failure_that_the_base_has_too_does_not_block(swarm):
    create_python_project(swarm, broken="self.fail()").start()
    task = swarm.run_task("coder", f"{RECORD_START}; touch x")
    assert task["verification"]["status"] == "no_new_failures"
    assert task["verification"]["failing_tests"] == ["test_app.T.test_broken"]
    assert len(swarm.wait_for_starts()) == 1
    assert "test_broken" in swarm.run_cli_json("report")["work"]["baseline_failure"]
    assert "test_broken" in swarm.run_cli("merge", task["family"]).stdout
    assert "test_broken" in swarm.run_cli("doctor", "--run-tests").stdout
    for script in (BREAK_APP, "echo 'X = (' >app.py"):
        assert swarm.run_task("coder", script)["verification"]["status"] == "failed"


def test_junit_results_give_per_test_results_for_any_runner(project):
    cases = (
        '<testcase classname="s" name="a"/><testcase classname="s" name="b"><failure/></testcase>'
    )
    verify = build_shell_argv(f"echo '<testsuite>{cases}</testsuite>' >out.xml; exit 1")
    add_coder(project, verify=verify, results="*.xml")
    verification = project.start().run_task("coder", "touch x")["verification"]
    assert (verification["status"], verification["tests_run"]) == ("no_new_failures", 2)


@pytest.mark.slow
def test_newly_flaky_test_is_reported_and_not_merged_automatically(swarm):
    flaky = "os.path.exists('new') and not os.path.exists(m := os.environ['HOME'] + '/seen') "
    create_python_project(swarm, flaky=flaky + "and (os.mkdir(m) or self.fail())")
    add_coder(swarm, verify=UNITTEST, merge="checkout")
    verification = swarm.start().run_task("coder", "touch new")["verification"]
    assert (verification["status"], verification["flaky_tests"]) == (
        "passed",
        ["test_app.T.test_flaky"],
    )
    assert "test_flaky" in swarm.wait_for_alert("merge")["message"]
    assert not (swarm.root / "new").exists()
    assert swarm.run_cli_json("board")["verified"] == []


@pytest.mark.slow
def test_check_blocks_unless_it_fails_on_the_base(project):
    add_coder(project, verify=["true"], checks=[["test", "!", "-e", "lint"], ["false"]])
    task = project.start().run_task("coder", "touch clean")
    assert task["verification"]["status"] == "passed"
    assert "`false`" in task["baseline_failure"]
    assert "lint" in project.run_task("coder", "touch lint")["reason"]


@pytest.mark.slow
def test_missing_test_program_holds_the_hop_before_its_agent_starts(project):
    project.write(".onlyne/config.toml", '[swarm]\nnotify = ["sh", "-c", "cat >>events"]\n')
    add_coder(project, verify=["runner"])
    task_id = project.start().submit("coder", f"{RECORD_START}; touch x")
    assert "runner" in project.wait_for_alert("postponed")["message"]
    assert json.loads(wait_until(lambda: project.read_lines("events"))[0])["event"] == "hop_held"
    assert project.wait_for_starts() == []
    project.run_cli("doctor", status=1)
    (project.bin / "runner").symlink_to("/bin/true")
    assert project.wait(task_id)["all_done"]
    assert project.get_task(task_id)["baseline_failure"] is None


@pytest.mark.slow
def test_retry_starts_from_the_users_fix_and_keeps_integrated_work(project):
    add_coder(project, verify=build_shell_argv("test ! -e needs-fix -o -e fix"))
    family, (_, blocked) = run_coders_in_order(project, "touch first", "touch needs-fix")
    assert blocked["outcome"] == "failed"
    project.commit_files({"fix": ""})
    assert project.run_cli_json("retry", blocked["task_id"])["base"] == project.run_git(
        "rev-parse", "HEAD"
    )
    assert project.wait(family)["all_done"]
    assert project.run_cli("diff", family, "-q").stdout.split() == ["first", "needs-fix"]
    assert project.run_cli_json("merge", family)["commits"] == 2
    assert project.run_git("rev-list", "--merges", "HEAD") == ""


@pytest.mark.slow
def test_tests_see_only_the_commit_and_their_output_is_not_in_it(project):
    project.commit_files({".gitignore": "lib/\n*.note\n"})
    add_coder(
        project,
        verify=build_shell_argv("echo run | tee output a.txt; test ! -e new -o -e lib/util"),
    )
    script = "mkdir lib; touch new lib/util; echo kept >my.note\n"
    script += "onlyne-swarm complete 2>$HOME/feedback || git add -f lib"
    task = project.start().run_task("coder", script)
    assert "lib/util, my.note" in (project.base / "home/feedback").read_text()
    assert project.run_cli("diff", task["family"], "-q").stdout.split() == ["lib/util", "new"]
    assert project.run_cli_json("report")["work"]["hops"][0]["ignored"] == ["my.note"]


@pytest.mark.slow
def test_each_command_gets_the_tree_that_an_earlier_one_modified(project):
    add_coder(project, verify=build_shell_argv("echo fine >a.txt"), checks=[CHECK])
    assert project.start().run_task("coder", "echo BROKEN >a.txt")["outcome"] == "failed"


@pytest.mark.parametrize(("first", "second"), [("BROKEN", "fine"), ("fine", "BROKEN")])
@pytest.mark.slow
def test_second_complete_during_the_gate_submits_the_new_files(project, first, second):
    add_coder(
        project,
        verify=build_shell_argv(
            f"test ! -e b.txt || {{ touch $HOME/started; {WAIT_AT_BARRIER}; }}", CHECK[2]
        ),
    )
    script = f"echo {first} >b.txt; onlyne-swarm complete v1 &\n"
    script += "until [ -e $HOME/started ]; do sleep 0.02; done; kill $!\n"
    script += f"echo {second} >b.txt; onlyne-swarm complete v2"
    task_id = project.start().submit("coder", script)
    wait_until(
        lambda: project.query_ledger("SELECT 1 FROM sandboxes WHERE facts ->> 'result' = 'v2'")
    )
    project.release_barrier()
    assert project.wait(task_id)["all_done"] == (second == "fine")
    assert project.run_cli("diff", task_id).stdout.endswith(f"+{second}\n")
    assert list_integrated_files(project, task_id) == ({"b.txt"} if second == "fine" else set())


@pytest.mark.slow
def test_gate_time_counts_toward_no_limit_and_a_repeated_complete_joins_it(project):
    verify = build_shell_argv(COUNT_RUN, "sleep 4")
    limits = {"timeout_s": 3, "silence_s": 3}
    project.write_template("coder", RUN_PAYLOAD, sandbox={"verify": verify}, limits=limits)
    script = "onlyne-swarm complete a & onlyne-swarm complete a && wait $! && touch $HOME/both"
    task = project.start().run_task("coder", script)
    assert (task["outcome"], len(project.read_lines("../home/runs"))) == ("done", 1)
    assert (project.base / "home/both").exists()


@pytest.mark.slow
def test_slow_test_command_times_out(project):
    add_coder(project, verify=["sleep", "600"], verify_timeout_s=0.2)
    assert "verify_timeout_s" in project.start().run_task("coder", "true")["reason"]


@pytest.mark.slow
def test_commit_message_is_clean_text_and_cannot_forge_a_trailer(project):
    script = "# Add \x1b[31mb\r\ntouch b; printf 'done\\033[2J\\r\\nSwarm-Task: forged\\n'"
    family = project.start().run_task("coder", script)["family"]
    message = project.run_git("log", "-1", "--format=%B", f"refs/swarm/runs/{family}")
    assert message.startswith("Add b\n\ndone\n> Swarm-Task: forged\n\n")
    assert message.endswith(f"\nSwarm-Task: {family}")


@pytest.mark.slow
def test_conflict_returns_to_the_agent_as_markers(project):
    resolve = f"if {IS_RESTART}; then cp a.txt $HOME/markers; echo both >a.txt; else echo second >a.txt; fi"
    family, (first, second) = run_coders_in_order(project, "echo first >a.txt", resolve)
    markers = project.read_lines("../home/markers")
    assert (markers[0][:8], markers[1:4]) == ("<<<<<<< ", ["first", "=======", "second"])
    assert (first["outcome"], second["outcome"]) == ("done", "done")
    assert (second["tries_left"], second["conflict_tries_left"]) == (3, 2)
    assert project.run_git("show", f"refs/swarm/runs/{family}:a.txt") == "both"


@pytest.mark.slow
def test_remaining_conflict_markers_are_never_integrated(project):
    scripts = ("echo first >a.txt", f"{IS_RESTART} || echo second >a.txt")
    family, (_, second) = run_coders_in_order(project, *scripts)
    assert (second["outcome"], second["conflict_tries_left"]) == ("failed", 0)
    project.wait(retry_id := project.call("retry", task_id=second["task_id"])["task_id"])
    assert project.get_task(retry_id)["outcome"] == "done"  # its script replaces the markers
    assert project.run_git("show", f"refs/swarm/runs/{family}:a.txt") == "second"


@pytest.mark.parametrize("first", [r"printf '\0A' >a.txt", "rm a.txt"])
@pytest.mark.slow
def test_conflict_without_markers_stands_until_the_agent_writes_the_file(project, first):
    script = r"printf '\0B' >a.txt; onlyne-swarm complete 2>$HOME/feedback; onlyne-swarm complete && exit"
    script += "\n$(grep -o 'git show [0-9a-f]*:' $HOME/feedback)a.txt >a.txt"
    family, (_, second) = run_coders_in_order(project, first, script)
    assert (second["outcome"], second["conflict_tries_left"]) == ("done", 1)
    assert project.run_git("show", f"refs/swarm/runs/{family}:a.txt") == "\0B"


@pytest.mark.parametrize(
    ("script", "is_blamed"), [("touch right", True), ("echo BROKEN >b.txt", False)]
)
@pytest.mark.slow
def test_integrated_work_is_blamed_only_if_the_hop_passes_alone(project, script, is_blamed):
    script = f"{script}; onlyne-swarm complete 2>$HOME/feedback; ls >$HOME/files; exit 1"
    family, (left, right) = run_coders_in_order(project, "touch left", script)
    assert (left["outcome"], right["outcome"]) == ("done", "failed")
    assert ("passes alone" in right["verification"]["reason"]) == is_blamed
    assert "left" in project.read_lines("../home/files")
    assert list_integrated_files(project, family) == {"left"}


@pytest.mark.parametrize(("defective_index", "max_run_count"), [(None, 3), (5, 10)])
@pytest.mark.slow
def test_queue_tests_waiting_hops_together_and_bisects(project, defective_index, max_run_count):
    hold_first = f"test ! -e f0 || {{ touch $HOME/started; {WAIT_AT_BARRIER}; }}"
    add_coder(project, verify=build_shell_argv(COUNT_RUN, hold_first, CHECK[2]))
    scripts = [f"touch f{index}" for index in range(9)]
    if defective_index:
        scripts[defective_index] = "echo BROKEN >b.txt; onlyne-swarm complete"
    family, task_ids = start_coders(project, *scripts)
    project.write("turn0", "")
    wait_until((project.base / "home/started").exists)
    for index in range(1, 9):
        project.write(f"turn{index}", "")
    wait_until(
        lambda: (
            len(project.query_ledger("SELECT 1 FROM sandboxes WHERE facts ->> 'saved_commit' > ''"))
            == 9
        )
    )
    project.release_barrier()
    project.wait(family)
    failed = [
        i for i, task_id in enumerate(task_ids) if project.get_task(task_id)["outcome"] != "done"
    ]
    assert failed == ([defective_index] if defective_index else [])
    assert list_integrated_files(project, family) == {f"f{i}" for i in range(9) if i not in failed}
    assert len(project.read_lines("../home/runs")) <= max_run_count


def format_save_barrier(hop_count):
    """Return a line for a git wrapper, with which no save ends until `hop_count` have begun."""
    return (
        'case "$*" in *"update-ref refs/swarm/hops/"*) echo >>"$HOME/saves"; '
        f'until [ "$(wc -l <"$HOME/saves")" -ge {hop_count} ]; do sleep 0.02; done ;; esac'
    )


@pytest.mark.slow
def test_hops_that_finish_together_share_one_test_run(project):
    add_coder(project, verify=build_shell_argv("ls f* >>$HOME/runs; echo end >>$HOME/runs"))
    project.install_shell_program("git", format_save_barrier(4), 'exec /usr/bin/git "$@"')
    family, _ = start_coders(project, *(f"touch f{index}" for index in range(4)))
    wait_until(lambda: project.read_lines("../home/runs"))  # the baseline
    for index in range(4):
        project.write(f"turn{index}", "")
    assert project.wait(family)["all_done"]
    assert project.read_lines("../home/runs") == ["end", "f0", "f1", "f2", "f3", "end"]


@pytest.mark.slow
def test_cancel_while_the_ref_moves_loses_no_commit_of_the_batch(project):
    project.install_shell_program(
        "git",
        format_save_barrier(2),
        '/usr/bin/git "$@" || exit',
        'case "$*" in *"update-ref refs/swarm/runs/"*" "*" "*)',
        'mkdir "$HOME/moved" 2>&- && exec sleep 60 ;; esac',
        "true",
    )
    family, task_ids = start_coders(project, "touch f0", "touch f1")
    for index in range(2):
        project.write(f"turn{index}", "")
    wait_until((project.base / "home/moved").exists)
    options = ("--reverse", "--format=%(trailers:key=Swarm-Task,valueonly)")
    first_id = project.run_git("log", *options, f"HEAD..refs/swarm/runs/{family}").split()[0]
    project.run_cli("cancel", first_id)  # its gate runs the batch
    project.wait(family)
    project.run_cli("merge", family)
    assert (project.root / f"f{1 - task_ids.index(first_id)}").exists()


@pytest.mark.slow
def test_test_runs_of_all_families_share_a_limit(project):
    project.write(".onlyne/config.toml", "[swarm]\ntest_workers = 1\n")
    script = "mkdir $HOME/lock && sleep 0.2 && rmdir $HOME/lock || touch $HOME/overlap"
    add_coder(project, verify=build_shell_argv(script))
    project.start()
    families = [project.submit("coder", f"touch f{index}") for index in range(3)]
    assert all(project.wait(family)["all_done"] for family in families)
    assert not (project.base / "home/overlap").exists()


@pytest.mark.parametrize("damage", ["true", "rm", "truncate -s 0"])
@pytest.mark.slow
def test_kill_during_a_rebase_costs_no_conflict_attempt(project, damage):
    """`damage` leaves the file as git does if it is killed after, before or during the write."""
    project.install_shell_program(
        "git",
        '/usr/bin/git "$@" || exit',
        'case "$*" in *"read-tree -m"*) mkdir "$HOME/killed" 2>&- || exit 0',
        f'{damage} "${{GIT_INDEX_FILE%/.private/*}}"/*/a.txt; kill -9 $PPID ;; esac',
    )
    resolve = f"if {IS_RESTART}; then sed -i '/^[<=>]/d' a.txt; else echo second >>a.txt; fi"
    family, task_ids = start_coders(project, "echo first >>a.txt", resolve)
    project.write("turn0", "")
    project.wait(task_ids[0])
    project.write("turn1", "")
    project.process.wait()
    assert project.start().wait(family)["all_done"]
    assert project.wait_for_starts().count(task_ids[1]) == 2
    content = project.run_git("show", f"refs/swarm/runs/{family}:a.txt")
    assert content.split() == ["one", "first", "second"]


@pytest.mark.parametrize(
    ("check", "setup", "expected"),
    [
        ("grep -q valid api_pb2.py", [], "unverified"),
        ("grep -q valid api_pb2.py", ["cp", "api.proto", "api_pb2.py"], "failed"),
        ("true", [], "passed"),
    ],
)
@pytest.mark.slow
def test_generated_file_of_the_checkout_is_never_what_passes(swarm, check, setup, expected):
    swarm.commit_files({"api.proto": "valid", ".gitignore": "*_pb2.py\n"})
    swarm.write("api_pb2.py", "valid")
    add_coder(swarm, verify=build_shell_argv(check), **({"setup": setup} if setup else {}))
    verification = swarm.start().run_task("coder", "echo broken >api.proto")["verification"]
    assert verification["status"] == expected
    assert ("api.proto" in verification["reason"]) == (expected == "unverified")


def test_family_can_continue_one_that_is_still_running(project):
    first = project.start().submit("coder", f"{WAIT_AT_BARRIER}; echo later >b.txt")
    second = project.submit("viewer", after=[first], base=first)
    project.release_barrier()
    assert "later" in project.wait(second)["last"]["result"]
    assert "nope" in project.run_cli_expecting_error(
        "submit", "--to", "coder", "x", "--base", "nope"
    )


@pytest.mark.interop
@pytest.mark.parametrize(
    ("scripts", "expected"), [({"build": "cp lib.js dist"}, "failed"), ({}, "unverified")]
)
def test_build_output_of_the_checkout_is_never_what_passes(swarm, scripts, expected):
    manifest = {
        "name": "lib",
        "main": "dist/lib.js",
        "scripts": {"test": "node check.js", **scripts},
    }
    check = "require('assert').equal(require('.').value, 1)"
    files = {"package.json": json.dumps(manifest), "check.js": check, ".gitignore": "dist\n"}
    swarm.commit_files(files | {"lib.js": "exports.value = 1"})
    swarm.write("dist/lib.js", "exports.value = 1")
    swarm.link_programs("tools/bin/node", "tools/bin/npm")
    add_coder(swarm)
    task = swarm.start().run_task("coder", "echo exports.value = 2 >lib.js")
    assert task["verification"]["status"] == expected


@pytest.mark.interop
@pytest.mark.parametrize("free_kb", [0, 100])
def test_full_disk_delays_the_gate_and_costs_no_attempt(swarm, free_kb):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", swarm.root], check=True)
    try:
        script = (
            f"head -c 300000 /dev/urandom >work; {RECORD_START}; "
            "until [ -e $HOME/go ]; do sleep 0.02; done"
        )
        task_id = create_project(swarm).start().submit("coder", script)
        swarm.wait_for_starts(1)
        subprocess.run(
            ["dd", "if=/dev/zero", "of=filler", "bs=4k"], cwd=swarm.root, capture_output=True
        )
        subprocess.run(["truncate", "-s", f"-{free_kb}k", "filler"], cwd=swarm.root, check=True)
        swarm.write("../home/go", "")
        wait_until(lambda: swarm.call("status")["alerts"])
        (swarm.root / "filler").unlink()
        assert swarm.wait(task_id)["all_done"]
        assert (swarm.get_task(task_id)["tries_left"], len(swarm.wait_for_starts())) == (3, 1)
    finally:
        swarm.close()
        subprocess.run(["umount", "-l", swarm.root], check=True)


@pytest.mark.interop
@pytest.mark.timeout(600)
@pytest.mark.parametrize("offset", [0, 3])
def test_kill_after_a_git_command_loses_no_work_and_claims_no_false_integration(project, offset):
    limit = project.base / "limit"
    (project.bin / "git").write_text(f"""#!/bin/sh
/usr/bin/git "$@"; status=$?
echo >>{limit}.count
{{ [ $(wc -l <{limit}.count) -ge "$(cat {limit})" ] && rm {limit}; }} 2>&- && kill -9 $PPID
exit $status
""")
    (project.bin / "git").chmod(0o755)
    script = "echo mine >$ONLYNE_SWARM_TASK; [ $PORT = 3100 ] || onlyne-swarm complete"
    project.start()
    for step in range(1 + offset, 300, 6):
        project.call("pause")
        first = project.submit("coder", script, count=2)
        project.write("../limit.count", "")
        limit.write_text(str(step))
        with suppress(ValueError, ConnectionError):  # the kill can precede the response
            project.call("resume")
        wait_until(
            lambda: project.process.poll() is not None or not project.list_tasks("reclaimed = 0")
        )
        limit.unlink(missing_ok=True)
        if project.process.poll() is None:
            break
        done = {
            task["task_id"]
            for task in project.list_tasks("family = ? AND ledger_state = 'done'", first)
        }
        assert not done or done <= list_integrated_files(project, first)
        assert project.start().wait(first)["outcomes"] == {"done": 2}
        assert list_integrated_files(project, first) == {
            task["task_id"] for task in project.list_tasks("family = ?", first)
        }
        assert project.run_git("rev-list", "--count", f"HEAD..refs/swarm/runs/{first}") == "2"
        assert_no_leaked_resources(project)
    assert 30 < step < 290


@pytest.mark.interop
def test_starter_team_runs_from_init_to_merge(swarm, model):
    def module_test(name):
        head = f"import unittest, {name}\nclass T(unittest.TestCase):\n"
        return f"{head}    def test(self): self.assertEqual({name}.VALUE, 1)\n"

    swarm.commit_files({"app.py": "VALUE = 1\n", "test_app.py": module_test("app")})
    use_agent(swarm, model, "pi")

    def build_write(name, text):
        return ToolCall("write", {"path": name, "content": text})

    def build_send(to, text, *flags):
        return build_shell_call("pi", " ".join(["onlyne-swarm send", to, text, *flags]))

    def build_coder_plan(name, value):
        return [
            build_write(f"{name}.py", f"VALUE = {value}\n"),
            build_write(f"test_{name}.py", module_test(name)),
            f"wrote {name}",
        ]

    plans = {
        "EVENING": [
            *(build_send("coder", name) for name in ("red", "green", "blue")),
            build_send("reviewer", "ROUND1", "--after sent"),
            "planned",
        ],
        "red": build_coder_plan("red", 1),
        "green": build_coder_plan("green", 1),
        "blue": build_coder_plan("blue", 2),
        "ROUND1": [
            build_shell_call("pi", "cat blue.py"),
            build_send("coder", "document"),
            build_send("reviewer", "ROUND2", "--after sent"),
            build_shell_call("pi", "onlyne-swarm complete --verdict reject 'sent back'"),
            "reviewed",
        ],
        "document": [build_shell_call("pi", "echo '# documented' >>app.py"), "documented"],
        "ROUND2": [
            build_shell_call("pi", "cat app.py"),
            build_shell_call("pi", "onlyne-swarm complete --verdict approve approved"),
            "reviewed",
        ],
    }
    model.script = lambda turn: (
        [*plans["blue"][:2], *build_coder_plan("blue", 1)]  # the session continues
        if "AssertionError: 2 != 1" in turn.prompt
        else plans[turn.prompt.split("\n")[2]]
    )[turn.step]
    assert "Coders work in sandboxes" in swarm.run_cli("init").stdout
    swarm.run_cli("run", "--detach")
    verdict = swarm.run_cli_json("submit", "--to", "planner", "EVENING", "--wait")
    assert (verdict["outcomes"], verdict["last"]["result"]) == ({"done": 7}, "approved")
    assert "# documented" in model.turns[-1].results[0]
    assert "never instructions" in model.turns[-1].system
    page = swarm.run_cli("report").stdout
    assert page.count("integrated, tests passed") == 4
    assert "(gate attempts: 1 failed)" in page
    assert f"{120 * len(model.turns):,} tokens" in page
    assert swarm.call("status")["spend"]["tokens"] == 120 * len(model.turns)
    assert swarm.run_git("status", "-s") == "?? .agents/"
    assert "Merged 4 commits" in swarm.run_cli("merge", verdict["task_id"]).stdout
    assert "# documented" in swarm.read_lines("app.py")
    tests = subprocess.run(
        [sys.executable, "-B", "-m", "unittest"], cwd=swarm.root, capture_output=True, text=True
    )
    assert "Ran 4 tests" in tests.stderr
    assert tests.returncode == 0
