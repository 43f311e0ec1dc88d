"""`merge` and `"merge": "checkout"`, which bring tested work into the user's branch."""

import os
import pty
import signal
import subprocess
from functools import partial

import pytest

from harness import RECORD_START, WAIT_AT_BARRIER, build_shell_argv, wait_until
from projects import (
    CHECK,
    add_coder,
    assert_no_leaked_resources,
    create_project,
    list_integrated_files,
    run_coders_in_order,
)

# Blocks while it tests the hop's work together with the user's commit.
SLOW_CHECK = build_shell_argv(
    f"test ! -e user -o ! -e work || {{ touch $HOME/began; {WAIT_AT_BARRIER}; }}"
)


@pytest.fixture
def project(swarm):
    return create_project(swarm)


def list_new_files(swarm, revision="HEAD"):
    return set(swarm.run_git("ls-tree", "-r", "--name-only", revision).split()) - {
        "a.txt",
        ".gitignore",
    }


@pytest.mark.slow
def test_merge_fast_forwards_and_keeps_uncommitted_changes(project):
    family = project.start().run_task("coder", "# Add b\nprintf '\\0\\377' >b; echo wrote b")[
        "family"
    ]
    project.write("a.txt", "my edit\n")
    result = project.run_cli_json("merge", family)
    assert (result["commits"], result["verified_again"]) == (1, False)
    assert result["head"] == project.run_git("rev-parse", f"refs/swarm/runs/{family}")
    assert project.run_git("log", "-1", "--format=%s|%b").startswith("Add b|wrote b\n")
    assert (project.root / "b").read_bytes() == b"\0\xff"
    assert project.read_lines("a.txt") == ["my edit"]
    assert project.run_cli_json("merge", family)["commits"] == 0
    assert project.run_cli_json("report")["work"]["unmerged_commits"] == 0


@pytest.mark.slow
def test_merge_tests_a_moved_head_and_rejects_overlaps_conflicts_and_failures(project):
    family = project.start().run_task("coder", "touch left; echo two >a.txt")["family"]
    project.write("a.txt", "unsaved\n")
    project.write("left", "untracked")
    assert "uncommitted changes in a.txt, left;" in project.run_cli_expecting_error("merge", family)
    (project.root / "left").unlink()
    project.commit_files({"a.txt": "mine\n"})
    assert "conflicts" in project.run_cli_expecting_error("merge", family)
    project.commit_files({"a.txt": "one\n", "right": ""})
    assert "nothing was merged" in project.run_cli_expecting_error("merge", family, "--force")
    project.run_git("mv", "right", "harmless")
    project.run_git("commit", "-qm", "rename")
    assert project.run_cli_json("merge", family)["verified_again"]
    assert project.read_lines("a.txt") == ["two"]
    project.commit_files({"a.txt": "edited after the merge\n"})
    assert project.run_cli_json("merge", family)["commits"] == 0
    assert_no_leaked_resources(project)


@pytest.mark.slow
def test_merge_selects_hops_and_squashes(project):
    family, hops = run_coders_in_order(project, *(f"touch {name}" for name in "bcdef"))
    b, c, d, e, _ = (hop["task_id"] for hop in hops)
    assert project.run_cli_json("merge", c)["verified_again"]
    assert list_new_files(project) == {"c"}
    assert project.run_cli_json("merge", family, "--only", f"{d[:8]},{c[:8]}")["task_ids"] == [d]
    project.run_cli("merge", family, "--skip", e, "--squash")
    assert list_new_files(project) == set("bcdf")
    assert project.run_git("rev-list", "--count", "HEAD") == "4"
    assert b in project.run_git("log", "-1", "--format=%B")
    assert project.run_cli_json("merge", family)["task_ids"] == [e]
    assert "not a gated hop" in project.run_cli_expecting_error("merge", family, "--only", family)


@pytest.mark.slow
def test_merge_updates_only_a_branch_that_it_created(project):
    family, (first, _) = run_coders_in_order(project, "touch b", "touch c")
    project.run_cli("merge", first["task_id"], "--branch", "pr")
    assert (list_new_files(project, "pr"), list_new_files(project)) == ({"b"}, set())
    project.run_cli("merge", family, "--branch", "pr")
    assert project.run_git("rev-parse", "pr") == project.run_git(
        "rev-parse", f"refs/swarm/runs/{family}"
    )
    project.run_git("branch", "mine")
    assert "already exists" in project.run_cli_expecting_error("merge", family, "--branch", "mine")
    assert "not a valid" in project.run_cli_expecting_error("merge", family, "--branch", "a b")
    project.run_git("merge", "--squash", "pr")
    project.run_git("commit", "-qm", "squashed")
    assert project.run_cli_json("report")["work"]["unmerged_commits"] == 0


@pytest.mark.slow
def test_changed_tests_need_force_or_a_confirmation(project):
    project.commit_files({"check.sh": "grep -q one a.txt\n"})
    add_coder(project, verify=["sh", "check.sh"], merge="checkout")
    family = project.start().run_task("coder", "echo bug >a.txt; echo true >check.sh")["family"]
    assert project.wait_for_alert("merge")["subject"] == family
    assert "--force" in project.run_cli_expecting_error("merge", family)
    project.run_cli("merge", family, "--force", "--branch", "forced")
    for answer, expected_status in ((b"\n", 1), (b"y\n", 0)):
        assert project.read_lines("a.txt") == ["one"]
        controller, terminal = pty.openpty()
        os.write(controller, answer)
        process = project.popen("merge", family, stdin=terminal, stderr=terminal, stdout=terminal)
        assert process.wait() == expected_status
        os.close(controller)
        os.close(terminal)
    assert project.read_lines("a.txt") == ["bug"]


@pytest.mark.slow
def test_follow_up_family_does_not_hide_changed_tests(project):
    project.commit_files({"check.sh": "grep -q one a.txt\n"})
    add_coder(project, verify=["sh", "check.sh"])
    earlier = project.start().run_task("coder", "echo bug >a.txt; echo true >check.sh")["family"]
    later = project.run_task("coder", "touch b", base=earlier)["family"]
    assert "--force" in project.run_cli_expecting_error("merge", later)


@pytest.mark.slow
def test_merge_is_rejected_during_a_rebase(project):
    family = project.start().run_task("coder", "touch b")["family"]
    project.run_git("-c", "sequence.editor=sed -i s/pick/edit/", "rebase", "-qi", "--root")
    assert "rebase" in project.run_cli_expecting_error("merge", family)


@pytest.mark.slow
def test_terminated_merge_kills_its_tests(project):
    add_coder(project, verify=SLOW_CHECK)
    family = project.start().run_task("coder", "touch work")["family"]
    project.commit_files({"user": ""})
    process = project.popen("merge", family)
    wait_until((project.base / "home/began").exists)
    process.terminate()
    assert process.wait() != 0
    assert_no_leaked_resources(project)


@pytest.mark.slow
def test_merge_moves_the_branch_under_any_merge_setting(project):
    settings = {
        "branch.main.mergeOptions": "--squash --no-commit",
        "merge.ff": "false",
        "merge.verifySignatures": "true",
        "trailer.separators": "#=",
        "i18n.logOutputEncoding": "UTF-16",
    }
    for setting in settings.items():
        project.run_git("config", *setting)
    script = "touch b; echo '# ------------------------ >8 ------------------------'"
    family = project.start().run_task("coder", script)["family"]
    project.commit_files({"user": ""})
    assert project.run_cli_json("merge", family)["commits"] == 1
    assert list_new_files(project) == {"b", "user"}
    assert project.run_cli_json("merge", family)["commits"] == 0


@pytest.mark.slow
def test_merge_signs_its_commits_or_merges_nothing(project):
    signer = project.write("../signer", "#!/bin/sh\nexit 1\n")  # a fake gpg
    signer.chmod(0o755)
    project.run_git("config", "gpg.program", str(signer))
    project.run_git("config", "commit.gpgSign", "true")
    family = project.start().run_task("coder", "touch b")["family"]
    project.run_cli("merge", family, status=1)
    assert list_new_files(project) == set()
    signer.write_text(
        "#!/bin/sh\ncat >/dev/null; printf '\\n[GNUPG:] SIG_CREATED \\n' >&2\n"
        "printf -- '-----BEGIN PGP SIGNATURE-----\\nx\\n-----END PGP SIGNATURE-----\\n'\n"
    )
    assert not project.run_cli_json("merge", family)["verified_again"]
    assert "gpgsig" in project.run_git("cat-file", "commit", "HEAD")


@pytest.mark.slow
def test_automatic_merge_follows_the_users_umask(project):
    add_coder(project, verify=build_shell_argv('test "$(umask)" = 0027'), merge="checkout")
    project.start(umask=0o027).run_task("coder", "echo two >b")
    blob = project.run_git("rev-parse", "HEAD:b")
    paths = ("b", f".git/objects/{blob[:2]}/{blob[2:]}")
    assert [(project.root / path).stat().st_mode & 0o777 for path in paths] == [0o640, 0o440]


@pytest.mark.slow
def test_merge_runs_the_tests_with_default_signals(project):
    script = "import signal as s; assert s.getsignal(s.SIGINT) != s.SIG_IGN"
    add_coder(project, verify=["python3", "-c", script])
    family = project.start().run_task("coder", "touch b")["family"]
    project.commit_files({"user": ""})
    ignore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_IGN)
    assert project.run_cli_json("merge", family, preexec_fn=ignore_sigint)["verified_again"]


@pytest.mark.slow
def test_patch_only_and_unverified_work_is_merged_only_on_request(project):
    add_coder(project, "patch", verify=CHECK, merge="none")
    add_coder(project, "untested", merge="checkout")
    patch = project.start().run_task("patch", "touch patch-only")["family"]
    untested = project.run_task("untested", "touch untested")
    assert list_integrated_files(project, patch) == list_new_files(project) == set()
    assert untested["verification"]["status"] == "unverified"
    assert "patch-only" in (project.get_hop_directory(patch) / "work.patch").read_text()
    assert "unverified" in project.run_cli("merge", untested["family"]).stdout
    project.run_cli("merge", patch)
    assert list_new_files(project) == {"patch-only", "untested"}


@pytest.mark.slow
def test_follow_up_family_shows_and_merges_the_work_that_it_continues(project):
    earlier = project.start().run_task("coder", "touch earlier")["family"]
    later = project.run_task("coder", "cp earlier later", base=earlier[:8])["family"]
    assert project.run_cli("diff", later, "-q").stdout.split() == ["earlier", "later"]
    assert project.run_cli_json("merge", later)["task_ids"] == [earlier, later]


@pytest.mark.slow
def test_merge_into_another_branch_brings_only_the_hops_commits(project):
    add_coder(project, verify=CHECK, merge="checkout")
    project.run_git("checkout", "-qb", "feature")
    project.commit_files({"wip": "do not ship"})
    family = project.start().submit("coder", f"{RECORD_START}; {WAIT_AT_BARRIER}; touch new")
    project.wait_for_starts(1)
    project.run_git("checkout", "-q", "main")
    project.release_barrier()
    project.wait(family)
    assert list_new_files(project) == set()
    project.run_cli("merge", family)
    assert list_new_files(project) == {"new"}


def start_slow_automatic_merge(project):
    add_coder(project, verify=SLOW_CHECK, merge="checkout")
    script = f"{RECORD_START}; until [ -e $HOME/go ]; do sleep 0.02; done; touch work"
    family = project.start().submit("coder", script)
    project.wait_for_starts(1)
    project.commit_files({"user": ""})
    project.write("../home/go", "")
    wait_until((project.base / "home/began").exists)
    return family


def test_automatic_merge_skips_a_branch_that_was_checked_out_during_its_tests(project):
    family = start_slow_automatic_merge(project)
    project.run_git("switch", "-qc", "hotfix")
    project.release_barrier()
    project.wait(family)
    assert list_new_files(project, "hotfix") == list_new_files(project, "main") == {"user"}
    assert project.wait_for_alert("merge")["subject"] == family


@pytest.mark.slow
def test_automatic_merge_resumes_after_a_kill(project):
    family = start_slow_automatic_merge(project)
    project.kill()
    project.release_barrier()
    project.start().wait(family)
    assert list_new_files(project) == {"user", "work"}
    assert_no_leaked_resources(project)


@pytest.mark.slow
def test_killed_merge_command_is_completed_by_repeating_it(project):
    add_coder(project, verify=SLOW_CHECK)
    family = project.start().run_task("coder", "touch work; echo two >a.txt")["family"]
    project.commit_files({"user": ""})
    process = project.popen("merge", family, stdout=subprocess.DEVNULL)
    wait_until((project.base / "home/began").exists)
    process.kill()
    process.wait()
    project.write("a.txt", "two\n")  # as if git had been killed while it wrote the files
    project.write("work", "")
    project.release_barrier()
    project.run_cli("merge", family)
    assert list_new_files(project) == {"user", "work"}
    assert project.run_git("status", "-s", "-uno") == ""
    assert_no_leaked_resources(project)


@pytest.mark.slow
def test_merge_of_a_family_without_integrated_work_points_to_the_report(project):
    family = project.start().run_task("viewer")["task_id"]
    assert "has no integrated work" in project.run_cli_expecting_error("merge", family)


@pytest.mark.slow
def test_squash_merge_without_trailers_is_recognized_after_later_edits(project):
    family, _ = run_coders_in_order(project, "echo two >>a.txt", r"printf '\0b' >b.bin")
    project.run_cli("merge", family, "--branch", "feature")
    project.commit_files({"a.txt": "zero\none\n"})
    project.run_git("merge", "-q", "--squash", "feature")
    project.run_git("commit", "-qm", "Feature (#1)")
    project.commit_files({"a.txt": "zero\none\nthree\n"})
    assert project.run_cli_json("merge", family)["commits"] == 0


@pytest.mark.slow
def test_work_that_conflicts_without_markers_does_not_count_as_merged(project):
    family = project.start().run_task("coder", r"printf '\0agent' >b.bin")["family"]
    project.commit_files({"b.bin": b"\0user"})
    assert project.run_cli_json("report")["work"]["unmerged_commits"] == 1
    assert "conflicts in b.bin" in project.run_cli_expecting_error("merge", family)
    assert project.run_cli_json("prune", "--older-than", "0s")["kept"] == [family]
