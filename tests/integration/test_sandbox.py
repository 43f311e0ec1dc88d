"""A sandbox works like the checkout, cannot change it, and never loses an agent's work."""

import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from harness import RECORD_START, WAIT_AT_BARRIER, Swarm, build_shell_argv, wait_until
from projects import (
    CHECK,
    add_coder,
    assert_no_leaked_resources,
    create_project,
    format_unittest,
    list_integrated_files,
    list_sandbox_states,
)


@pytest.fixture
def project(swarm):
    return create_project(swarm)


def list_changed_paths(swarm, task):
    assert task["outcome"] == "done", task["reason"]
    ref = f"refs/swarm/runs/{task['family']}"
    return swarm.run_git("diff-tree", "-r", "--name-only", "main", ref).splitlines()


def test_sandbox_has_ignored_files_and_writes_never_reach_the_checkout(project):
    project.commit_files({".gitignore": "node_modules/\n.env\ntoken\n"})
    project.write("node_modules/dep.js", "kept")
    project.write("web/node_modules/nested.js", "kept")
    project.write(".env", "A=1\n")
    secret = project.write("token", "a-declared-secret")
    verify = build_shell_argv(
        "test -e .env -a -e node_modules/dep.js -a -e web/node_modules/nested.js"
    )
    agent = build_shell_argv(
        verify[2] + " -a ! -e token || exit", "rm -r node_modules web .gitignore", "pwd"
    )
    project.write_template(
        "coder", agent, sandbox={"verify": verify}, env={"T": {"file": str(secret)}}
    )
    task = project.start().run_task("coder")
    assert list_changed_paths(project, task) == [".gitignore"]
    assert Path(task["result"].strip()).is_relative_to(project.base / "home/.local/state")
    assert (project.root / "node_modules/dep.js").read_text() == "kept"
    assert (project.root / "web/node_modules/nested.js").read_text() == "kept"


def test_copy_and_worktreeinclude_select_the_ignored_files(project):
    project.commit_files({".gitignore": "*.dat\n", ".worktreeinclude": "b.dat\n"})
    for name in "abc":
        project.write(f"{name}.dat", "")
    project.write(".onlyne/config.toml", '[swarm]\nsandbox_directory = "../elsewhere"\n')
    add_coder(project, copy=["a.*"])
    names, path = project.start().run_task("coder", "echo *.dat; pwd")["result"].splitlines()
    assert names == "a.dat b.dat"
    assert Path(path).is_relative_to(project.base / "elsewhere")


@pytest.mark.slow
def test_edit_of_a_path_dependency_is_saved_and_restored_by_a_retry(project):
    original = project.write("../lib/lib.go", "original\n")
    project.write("../lib/other.go", "")
    project.commit_files({"go.mod": "module a\nreplace lib => ../lib\n"})
    script = "grep -q edited ../lib/lib.go || { echo edited >../lib/lib.go; exit 1; }; echo x >new"
    task_id = project.start().submit("coder", script)
    project.run_cli("wait", task_id, status=1)
    saved_directory = project.root / f".onlyne/hops/{task_id}/ignored/onlyne-path-dependencies/lib"
    assert {file.name: file.read_text() for file in saved_directory.iterdir()} == {
        "lib.go": "edited\n"
    }
    assert "../lib/lib.go" in project.run_cli("report", task_id).stdout
    retry_id = project.call("retry", task_id=task_id)["task_id"]
    project.run_cli("wait", retry_id)
    assert list_changed_paths(project, project.get_task(retry_id)) == ["new"]
    assert project.run_task("coder", "cat ../lib/lib.go")["result"] == "original\n"
    assert original.read_text() == "original\n"


@pytest.mark.slow
def test_reused_sandbox_shows_no_trace_of_an_earlier_hop(project):
    project.write("node_modules/dep.js", "original\n")
    script = "pwd; echo edited >node_modules/dep.js; echo x >new; git stash -qu; git branch old\n"
    script += "git config x.y z; mkfifo fifo; touch $TMPDIR/file"
    first = project.start().run_task("coder", script)
    script = "pwd; cat node_modules/dep.js; ls . $TMPDIR | grep -v :; git stash list\n"
    script += "git branch --list old; git config x.y; git status -s"
    lines = project.run_task("coder", script)["result"].split()
    assert lines == [first["result"].strip(), "original", "a.txt", "node_modules"]


@pytest.mark.slow
def test_agent_git_commands_leave_the_users_repository_unchanged(project):
    project.run_git("tag", "v1")
    project.write("a.txt", "draft\n")
    project.run_git("stash")
    config = project.write("../home/.gitconfig", "[user]\nname = U\nemail = u@example.invalid\n")
    before = [config.read_text(), (project.root / ".git/config").read_text()]
    script = "git stash pop; git describe --tags; git branch -D main >&2; git tag v2\n"
    script += "git config a.b c; git config --global user.name Agent\n"
    script += "echo x >new; git add new; git commit -qm mine; echo y >other"
    task = project.start().run_task("coder", script)
    assert task["result"] == "v1\n"
    assert list_changed_paths(project, task) == ["new", "other"]
    assert len(project.run_git("stash", "list").splitlines()) == 1
    assert project.run_git("tag") == "v1"
    assert [config.read_text(), (project.root / ".git/config").read_text()] == before
    assert_no_leaked_resources(project)


@pytest.mark.parametrize(
    "script",
    [
        "git checkout -q old",
        "git checkout -qb mine old; touch fix; git add fix; git commit -qm fix",
        "git reset -q --soft old",
        "rm -rf .git",
    ],
)
@pytest.mark.slow
def test_commit_holds_only_the_agents_change_wherever_head_moved(project, script):
    project.run_git("branch", "old")
    project.commit_files({"feature": "on main\n"})
    project.write("../home/.gitconfig", "[user]\nname = U\nemail = u@example.invalid\n")
    task = project.start().run_task("coder", f"{script}; echo fix >fix")
    assert list_changed_paths(project, task) == ["fix"]


@pytest.mark.slow
def test_commit_holds_exactly_the_change_under_hostile_git_settings(project):
    project.commit_files(
        {"legacy": "one\r\ntwo\r\n", "app/run": "x\n", "dir/file": "x\n", "file": "x\n"}
    )
    project.commit_files({".gitattributes": "legacy text eol=lf\n"})
    project.run_git("sparse-checkout", "set", "app", ".agents")
    settings = {
        "core.ignoreStat": "true",
        "core.fileMode": "false",
        "core.autocrlf": "input",
        "core.safecrlf": "true",
        "diff.context": "0",
        "diff.noprefix": "true",
        "color.diff": "always",
    }
    for setting in settings.items():
        project.run_git("config", *setting)
    script = "touch legacy; echo two >>a.txt; chmod +x app/run; printf 'a\\r\\nb\\n' >mixed\n"
    script += "rm -r dir file; echo x >dir; mkdir file empty; echo x >file/new"
    task = project.start().run_task("coder", script)
    expected = ["a.txt", "app/run", "dir", "dir/file", "file", "file/new", "mixed"]
    assert sorted(list_changed_paths(project, task)) == expected
    patch = (project.get_hop_directory(task["task_id"]) / "work.patch").read_text()
    assert "--- a/a.txt\n+++ b/a.txt\n@@ -1 +1,2 @@\n one\n+two\n" in patch


def test_filter_that_reads_the_git_directory_applies_in_a_sandbox(project):
    project.write(".git/key", "")
    rotate = 'test -e "$(git rev-parse --git-dir)/key" && tr a-z n-za-m'
    for setting in (("clean", rotate), ("smudge", rotate), ("required", "true")):
        project.run_git("config", f"filter.rot.{setting[0]}", setting[1])
    project.commit_files({".gitattributes": "vault filter=rot\n", "vault": "abc\n"})
    task = project.start().run_task("coder", "cat vault; echo def >>vault")
    assert task["result"] == "abc\n"
    assert project.run_git("show", f"refs/swarm/runs/{task['family']}:vault") == "nop\nqrs"


@pytest.mark.slow
def test_setup_gets_the_path_variables_and_its_output_is_not_committed(project):
    setup = build_shell_argv(
        'echo "$ONLYNE_SWARM_ROOT" >generated', "echo by-setup >>a.txt", "touch edited"
    )
    add_coder(project, setup=setup, verify=["test", "-s", "generated"])
    task = project.start().run_task("coder", "cat generated; echo mine >edited")
    assert task["result"] == f"{project.root}\n"
    assert list_changed_paths(project, task) == ["edited"]


@pytest.mark.slow
def test_temporary_directory_fits_a_unix_socket_and_may_be_removed(project):
    long_directory = project.base / ("t" * 60)
    long_directory.mkdir()
    project.start(env={"TMPDIR": str(long_directory)})
    task = project.run_task("coder", 'echo $TMPDIR; rmdir "$TMPDIR"; touch new')
    assert list_changed_paths(project, task) == ["new"]
    assert len(task["result"]) + len("/tmpabcdefgh/server-control.sock") < 100


@pytest.mark.slow
def test_editable_install_imports_the_sandboxs_code(swarm):
    test = format_unittest(value="self.assertEqual(app.X, 1)")
    swarm.commit_files({"python/app/__init__.py": "X = 1\n", "tests/test_app.py": test})
    venv = swarm.base / "venvs/app"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    [packages] = venv.glob("lib/*/site-packages")
    (packages / "__editable__.app-1.pth").write_text(f"{swarm.root}/python\n")
    add_coder(swarm)
    swarm.start(env={"PATH": f"{venv}/bin:/usr/bin:/bin", "VIRTUAL_ENV": str(venv)})
    task = swarm.run_task("coder", "echo X = 2 >python/app/__init__.py")
    assert task["verification"]["failing_tests"] == ["test_app.T.test_value"]
    task = swarm.run_task("coder", "echo 'raise SystemExit' >docopt.py; onlyne-swarm complete")
    assert task["verification"]["status"] == "passed"


@pytest.mark.parametrize("ending", ["exit", "cancel", "stop", "abort", "terminal", "clean"])
@pytest.mark.slow
def test_work_is_saved_whatever_ends_the_hop(project, ending):
    project.commit_files({".gitignore": "*.csv\n"})
    project.run_git("add", ".agents")
    script = "test -e new && exit; echo kept >new; echo data >out.csv; rm -rf .git\n"
    script += f"mkdir ro; touch ro/f; chmod 500 ro; {RECORD_START}; {WAIT_AT_BARRIER}; exit 1"
    task_id = project.start().submit("coder", script)
    project.wait_for_starts(1)
    assert "+kept" in project.run_cli("diff", task_id).stdout
    if ending == "clean":
        with suppress(
            subprocess.CalledProcessError
        ):  # the scheduler may recreate a directory first
            project.run_git("clean", "-qxffd")
        project.run_git("gc", "-q", "--prune=now")
        wait_until((project.root / ".onlyne/run/swarm.sock").exists)
    if ending == "stop":
        project.stop("--now")
    else:
        actions = {
            "exit": project.release_barrier,
            "abort": lambda: project.run_cli("abort"),
            "terminal": lambda: project.kill_wrapper(task_id),
        }
        actions.get(ending, lambda: project.run_cli("cancel", task_id))()
        assert project.wait(task_id)["all_done"] == (ending == "terminal")
    assert project.run_git("show", f"refs/swarm/hops/{task_id}:new") == "kept"
    assert (project.get_hop_directory(task_id) / "ignored/out.csv").read_text() == "data\n"
    assert_no_leaked_resources(project)


@pytest.mark.slow
def test_stashes_and_other_branches_of_an_agent_are_saved(project):
    project.write("../home/.gitconfig", "[user]\nname = U\nemail = u@example.invalid\n")
    script = (
        "base=$(git rev-parse HEAD); git checkout -qb side; echo side >a.txt; git commit -qam s\n"
    )
    script += "git checkout -q $base; echo stashed >a.txt; git stash -q\n"
    script += "echo detached >a.txt; git commit -qam d; git checkout -q main"
    project.start().run_task("coder", script)
    [hop] = project.run_cli_json("report")["work"]["hops"]
    assert {project.run_git("show", f"{ref}:a.txt") for ref in hop["extra_refs"]} == {
        "side",
        "stashed",
        "detached",
    }


@pytest.mark.slow
def test_unsavable_work_stays_in_its_sandbox_until_a_retry(project):
    project.commit_files({".gitattributes": "*.dat filter=check\n"})
    project.run_git("config", "filter.check.clean", f"test -e {project.base}/repaired && cat")
    project.run_git("config", "filter.check.smudge", "cat")
    project.run_git("config", "filter.check.required", "true")
    task = project.start().run_task("coder", f"{RECORD_START}; pwd >>$HOME/paths; echo x >>new.dat")
    assert (task["outcome"], task["tries_left"], len(project.wait_for_starts())) == ("failed", 3, 1)
    assert project.wait_for_alert("sandbox")["subject"] == task["task_id"]
    assert task["task_id"] in list_sandbox_states(project)
    project.write("../repaired", "")
    project.wait(project.call("retry", task_id=task["task_id"])["task_id"])
    assert project.run_git("show", f"refs/swarm/runs/{task['family']}:new.dat") == "x\nx"
    assert len(set(project.read_lines("../home/paths"))) == 1


@pytest.mark.slow
def test_deleted_sandbox_is_not_committed_as_a_deletion(project):
    task = project.start().run_task("coder", 'rm -rf "$PWD"')
    assert task["outcome"] == "failed"
    assert project.run_git("rev-parse", f"refs/swarm/runs/{task['family']}") == project.run_git(
        "rev-parse", "HEAD"
    )


@pytest.mark.slow
def test_edits_of_a_read_only_hop_and_edits_after_complete_are_saved_and_reported(project):
    add_coder(project, "planner", read_only=True)
    script = "echo new >a.txt; onlyne-swarm send coder 'touch b; onlyne-swarm complete; touch late'"
    family = project.start().run_task("planner", script)["family"]
    hops = project.run_cli_json("report")["work"]["hops"]
    assert [hop["unsubmitted"] for hop in hops] == [["a.txt"], ["late"]]
    assert project.run_git("show", f"refs/swarm/hops/{family}:a.txt") == "new"
    assert list_integrated_files(project, family) == {"b"}
    assert "a.txt" in project.run_cli("report").stdout


@pytest.mark.parametrize("is_populated", [True, False])
@pytest.mark.slow
def test_edits_in_a_submodule_neither_pass_nor_get_lost(project, is_populated):
    project.run_git("clone", "-q", ".", "../vendor")
    project.run_git(
        "-c", "protocol.file.allow=always", "submodule", "-q", "add", f"{project.base}/vendor"
    )
    project.run_git("commit", "-qm", "vendor")
    if not is_populated:
        project.run_git("submodule", "-q", "deinit", "vendor")
    task = project.start().run_task("coder", "ls vendor; touch new")
    assert (task["outcome"], task["result"]) == ("done", "a.txt\n" if is_populated else "")
    task = project.run_task("coder", "echo fix >vendor/a.txt")
    assert "vendor is a submodule" in task["reason"]
    assert (
        project.get_hop_directory(task["task_id"]) / "ignored/vendor/a.txt"
    ).read_text() == "fix\n"


@pytest.mark.slow
def test_staged_submodule_edit_is_found_without_running_the_agents_filter(project):
    project.run_git("clone", "-q", ".", "../vendor")
    project.run_git(
        "-c", "protocol.file.allow=always", "submodule", "-q", "add", f"{project.base}/vendor"
    )
    project.run_git("commit", "-qm", "vendor")
    add_filter = """cd vendor; git config filter.f.clean "touch $HOME/ran; cat"
        echo '* filter=f' >.git/info/attributes; touch -d 2001-01-01 a.txt"""
    assert project.start().run_task("coder", add_filter)["outcome"] == "done"
    assert not (project.base / "home/ran").exists()
    task = project.run_task("coder", "cd vendor; echo fix >a.txt; git add a.txt")
    assert "vendor is a submodule" in task["reason"]


@pytest.mark.slow
def test_agent_can_commit_and_tag_for_a_user_who_signs(project):
    for key, value in {
        "commit.gpgSign": "true",
        "tag.gpgSign": "true",
        "gpg.program": "false",
    }.items():
        project.run_git("config", key, value)
    git = "git -c user.name=a -c user.email=a@example.invalid"
    script = f"echo two >a.txt; {git} commit -qam change && {git} tag -m note v1"
    assert project.start().run_task("coder", script)["outcome"] == "done"


@pytest.mark.slow
def test_prune_keeps_an_only_copy_unless_forced(project):
    project.commit_files({".gitignore": "*.csv\n"})
    merged = project.start().run_task("coder", "touch b; echo data >out.csv")["task_id"]
    unmerged = project.run_task("coder", "touch c")["task_id"]
    project.run_cli("merge", merged)
    result = project.run_cli_json("prune", "--older-than", "0s")
    assert sorted(result["kept"]) == sorted([merged, unmerged])
    refs = project.run_git("for-each-ref", "--format=%(refname)", "refs/swarm").split()
    assert refs == [f"refs/swarm/hops/{unmerged}", f"refs/swarm/runs/{unmerged}"]
    assert len(list(project.base.rglob("out.csv"))) == 1
    assert list_sandbox_states(project) == []
    assert project.run_cli_json("report", merged)["work"]["unmerged_commits"] == 0
    project.run_cli("prune", "--older-than", "0s", "--force")
    assert not project.run_git("for-each-ref", "refs/swarm")
    assert not list(project.base.rglob("out.csv"))


@pytest.mark.parametrize("key", ["verify", "setup"])
@pytest.mark.parametrize("is_killed", [False, True])
@pytest.mark.slow
def test_no_setup_or_test_process_outlives_its_hop(project, key, is_killed):
    project.write_template(
        "a", ["true"], sandbox={key: build_shell_argv('touch "$HOME/began"; setsid sleep 600')}
    )
    task_id = project.start().submit("a")
    wait_until((project.base / "home/began").exists)
    if is_killed:
        project.kill()
    project.run_cli("cancel", task_id)
    wait_until(lambda: not project.list_tasks("reclaimed = 0") and not project.list_hop_processes())
    assert_no_leaked_resources(project)


def test_failed_setup_fails_the_task_with_its_output(project):
    add_coder(project, setup=build_shell_argv("echo no network; exit 4"))
    assert "no network" in project.start().run_task("coder", RECORD_START)["reason"]
    assert project.wait_for_starts() == []


@pytest.mark.slow
def test_orphaned_agent_is_killed_before_its_restart(project):
    add_coder(
        project,
        verify=build_shell_argv(
            f"test ! -e bad || {{ touch $HOME/began; {WAIT_AT_BARRIER}; false; }}"
        ),
    )
    script = 'echo "$$ $PPID" >>$HOME/agents; test -e bad && exec rm bad; touch bad\n'
    task_id = project.start().submit("coder", script + "onlyne-swarm complete; sleep 600")
    wait_until((project.base / "home/began").exists)
    project.kill()
    agent_pid, parent_pid = map(int, project.read_lines("../home/agents")[0].split())
    os.kill(parent_pid, 9)
    project.release_barrier()
    project.start()
    wait_until(lambda: len(project.read_lines("../home/agents")) == 2)
    assert agent_pid not in [process.pid for process in project.list_hop_processes()]
    assert project.wait(task_id)["all_done"]


@pytest.mark.slow
def test_sixteen_concurrent_sandboxes_have_their_own_ports_and_directories(project):
    project.start()
    script = 'echo $PORT $TEST_PORT $TMPDIR $PWD >>"$ONLYNE_SWARM_ROOT/starts"\n'
    script += "git status >/dev/null || exit; touch $ONLYNE_SWARM_TASK\n"
    script += 'until [ $(($(wc -l <"$ONLYNE_SWARM_ROOT/starts") % 16)) = 0 ]; do sleep 0.2; done'
    for _ in range(2):
        family = project.submit("coder", script, count=16)
        assert project.wait(family)["outcomes"] == {"done": 16}
        assert len(set(" ".join(project.wait_for_starts()[-16:]).split())) == 64
        assert len(list_integrated_files(project, family)) == 16
        assert_no_leaked_resources(project)
    assert len(list_sandbox_states(project)) <= 12
    assert project.call("status")["alerts"] == []


@pytest.mark.skipif(sys.platform != "linux", reason="macOS allows no such name")
@pytest.mark.slow
def test_run_works_in_a_directory_whose_name_is_not_utf8(base):
    swarm = Swarm(base, os.fsdecode(b"caf\xe9"))
    swarm.commit_files({"a.txt": "one\n"})
    swarm.write_template("a", build_shell_argv("onlyne-swarm send coder 'echo new >b.txt'"))
    add_coder(swarm, verify=CHECK)
    family = swarm.start().submit("a")
    assert swarm.wait(family)["outcomes"] == {"done": 2}
    assert swarm.run_job({"command": ["ls"]})["status"] == "done"
    for arguments in (["report", family], ["show", family], ["doctor"], ["merge", family]):
        swarm.run_cli(*arguments)
    assert (swarm.root / "b.txt").read_text() == "new\n"


@pytest.mark.slow
def test_swarm_in_a_subdirectory_works_there_and_one_outside_git_says_so(project):
    root = project.root / "pkg"
    root.mkdir()
    shutil.move(project.root / ".agents", root)
    project.run_cli("run", "--detach", cwd=root)
    family = project.run_cli_json("submit", "--to", "coder", "touch here", "--wait", cwd=root)[
        "task_id"
    ]
    assert list_integrated_files(project, family) == {"pkg/here"}
    project.run_cli("stop", cwd=root)
    (project.root / ".git").rename(project.root / "was-git")
    assert (
        "a sandbox needs a git repository" in project.run_cli("doctor", cwd=root, status=1).stdout
    )


@pytest.mark.slow
def test_starter_is_portable_and_gates_a_new_workspace(swarm):
    swarm.commit_files(
        {"tests/test_a.py": "def test_a(): pass\n", "ruff.toml": "", ".gitignore": ".venv\n"}
    )
    subprocess.run(
        [sys.executable, "-m", "venv", "--without-pip", swarm.root / ".venv"], check=True
    )
    for name in ("pytest", "ruff"):
        swarm.write(f".venv/bin/{name}", "#!/bin/sh\n").chmod(0o755)
        (next(swarm.root.glob(".venv/lib/*/site-packages")) / f"{name}.py").touch()
    swarm.run_cli("init", "--agent", "claude")
    assert all(
        str(swarm.base) not in path.read_text() for path in swarm.root.glob(".agents/**/*.jsonc")
    )
    assert (
        "ruff"
        in swarm.run_cli_json("workspace", "show", "coder")["settings"]["sandbox"]["checks"][0]
    )
    add_coder(swarm, "fixer", verify=["test", "!", "-e", "bug"])
    assert swarm.start().run_task("fixer", "touch bug")["verification"]["status"] == "failed"


@pytest.mark.slow
def test_fixture_named_node_modules_is_committed_and_an_installed_one_is_not(project):
    project.commit_files({".gitignore": ""})
    script = "mkdir -p fixture/node_modules node_modules/.bin\n"
    script += "touch fixture/node_modules/a.js node_modules/b.js"
    assert list_changed_paths(project, project.start().run_task("coder", script)) == [
        "fixture/node_modules/a.js"
    ]


def test_go_package_pattern_is_not_relative_to_the_template(project):
    add_coder(project, verify=["go", "test", "./..."], checks=[["./lint", "./cmd/..."]])
    settings = project.run_cli_json("workspace", "show", "coder")["settings"]["sandbox"]
    assert settings["verify"] == ["go", "test", "./..."]
    assert settings["checks"] == [[f"{project.root}/.agents/.schedule/coder/lint", "./cmd/..."]]


def test_doctor_names_an_ignored_entry_that_is_too_large_to_copy(project):
    project.commit_files({".gitignore": "data.bin\n"})
    os.truncate(project.write("data.bin", ""), 3 * 2**30)
    findings = project.run_cli_json("doctor")["findings"]
    assert any(f["level"] == "warning" and "data.bin" in f["text"] for f in findings)


@pytest.mark.slow
def test_test_sandbox_that_was_prepared_early_is_reset_or_released(swarm):
    swarm.commit_files({".gitignore": "node_modules/\n", "file": ""})
    swarm.write("node_modules/package/index.js", "original\n")
    verify = (
        "grep -x original node_modules/package/index.js && echo x >node_modules/package/index.js"
    )
    sandbox = {"verify": build_shell_argv(verify)}
    swarm.write_template("editor", build_shell_argv("echo $$ >>file"), sandbox=sandbox)
    swarm.write_template("nested", ["git", "init", "-q", "repository"], sandbox=sandbox)
    swarm.start()
    for _ in range(3):
        assert swarm.run_task("editor")["verification"]["status"] == "passed"
    assert swarm.run_task("nested")["state"] == "failed"  # it is rejected with no test run
    state_links = list(swarm.base.glob("home/.local/state/onlyne-swarm/*/test-*/.state"))
    wait_until(lambda: {str(link.readlink()) for link in state_links} == {"idle"})
    argvs = swarm.get_process_attributes("cmdline").values()
    assert not [argv for argv in argvs if "swarm_sandbox_files" in " ".join(argv)]
