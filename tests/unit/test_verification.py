"""The gate's decision, from the results of test runs."""

import pytest

import swarm_test_results
from swarm_process import CheckResult
from swarm_verification import CommandKind, CommandRun, TreeRun, combine_reruns, decide_verification


def make_command(
    passed="", failed="", *, exit_status=None, kind=CommandKind.TEST, is_known=True, **fields
):
    """Each character of `passed` and `failed` is the name of a test."""
    fields = {"skipped_count": 0, "has_all_names": True, "is_complete": True} | fields
    report = swarm_test_results.TestReport(
        run_count=len(passed + failed), passed=frozenset(passed), failed=frozenset(failed), **fields
    )
    result = CheckResult(int(bool(failed)) if exit_status is None else exit_status)
    return CommandRun([kind.value], kind, result, "log", report if is_known else None)


def make_run(*args, **kwargs):
    return TreeRun([make_command(*args, **kwargs)])


UNKNOWN_SUCCESS = make_run(is_known=False)
UNKNOWN_FAILURE = make_run(is_known=False, exit_status=1)
DECISIONS = {
    "all pass": (make_run("ab"), make_run("a"), "passed"),
    "base failure is fixed": (make_run("ab"), make_run("a", "b"), "passed"),
    "unknown runner passes": (UNKNOWN_SUCCESS, UNKNOWN_FAILURE, "passed"),
    "unknown runner fails on both": (UNKNOWN_FAILURE, UNKNOWN_FAILURE, "failed"),
    "new failure": (make_run("", "ab"), make_run("a", "b"), "failed"),
    "same failure": (make_run("ac", "b"), make_run("a", "b"), "no_new_failures"),
    "same failure, test removed": (make_run("c", "b"), make_run("a", "b"), "failed"),
    "incomplete run": (make_run("a", "b", is_complete=False), make_run("a", "b"), "failed"),
    "incomplete base": (make_run("a", "b"), make_run("a", "b", is_complete=False), "failed"),
    "names missing": (make_run("a", "b", has_all_names=False), make_run("a", "b"), "failed"),
    "failure after the tests": (make_run("a", exit_status=2), make_run("a", "b"), "failed"),
    "test removed": (make_run("a"), make_run("ab"), "tests_changed"),
    "all tests removed": (make_run(exit_status=5), make_run("a"), "tests_changed"),
    "output vanished": (UNKNOWN_SUCCESS, make_run("a"), "tests_changed"),
    "exit status hidden": (make_run("", "a", exit_status=0), make_run("a"), "failed"),
    "no command": (TreeRun([]), TreeRun([]), "unverified"),
    "no test found": (make_run(exit_status=5), make_run(exit_status=5), "unverified"),
    "all skipped": (make_run(skipped_count=2), make_run(skipped_count=2), "unverified"),
    "early exit": (make_run("a", is_complete=False), make_run("a"), "unverified"),
    "foreign code": (TreeRun([make_command("a")], "installed copy"), make_run("a"), "unverified"),
    "setup fails": (make_run(kind=CommandKind.SETUP, exit_status=1), make_run("a"), "failed"),
}


@pytest.mark.parametrize("case", DECISIONS)
def test_status_is_the_first_that_applies(case):
    run, baseline, expected = DECISIONS[case]
    assert decide_verification(run, baseline).status == expected


def test_restored_tests_may_fail_only_as_the_current_ones_do():
    run = baseline = make_run("a", "b")
    assert decide_verification(run, baseline, make_run("a", "b")).status == "no_new_failures"
    assert decide_verification(run, baseline, make_run("", "ab")).status == "tests_changed"


def test_restored_tests_that_need_a_stale_output_are_no_evidence():
    run = make_run("a")
    verification = decide_verification(run, run, TreeRun(run.commands, "stale output"))
    assert (verification.status, verification.reason) == ("unverified", "stale output")


@pytest.mark.parametrize(
    ("names", "expected"), [(("t[3]", "t[4]"), "passed"), (("t[3]", "u[4]"), "tests_changed")]
)
def test_parameters_that_differ_between_runs_are_not_missing_tests(names, expected):
    assert (
        decide_verification(make_run(names, ()), make_run(("t[1]", "t[2]"), ())).status == expected
    )


def test_edited_inline_test_is_tests_changed():
    run = make_run("a")
    assert decide_verification(run, run, None, ["src/lib.rs"]).status == "tests_changed"


@pytest.mark.parametrize(("is_flaky_on_base", "expected"), [(False, True), (True, False)])
def test_flaky_test_is_new_unless_the_base_has_it(is_flaky_on_base, expected):
    run = combine_reruns(make_run("a", "b"), make_run("ab"))
    verification = decide_verification(run, run if is_flaky_on_base else make_run("ab"))
    assert (verification.status, verification.flaky_tests) == ("passed", ["b"])
    assert verification.has_new_flaky_tests == expected


def test_stored_run_decodes_to_an_equal_run():
    run = TreeRun([make_command("a", "b"), make_command(is_known=False)], "reason")
    assert TreeRun.decode(run.encode()) == run
