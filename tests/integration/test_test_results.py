"""Per-test results, from the real runners."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import get_installed_path
from swarm_test_results import (
    TestReport,
    extract_failure_output,
    instrument_command,
    read_test_report,
)

PYTEST = [sys.executable, "-m", "pytest", "-q"]
UNITTEST = [sys.executable, "-m", "unittest"]
CARGO_TEST = ["cargo", "test", "--workspace", "--no-fail-fast"]
GO_TEST = ["go", "test", "./..."]
PYTEST_MODULE = """\
import pytest
def test_fail(): assert 1 == 2
def test_pass(): pass
@pytest.mark.skip
def test_skip(): pass
"""
UNITTEST_MODULE = """\
import unittest
class Case(unittest.TestCase):
    def test_fail(self):
        for index in range(3):
            with self.subTest(index): self.assertEqual(index, 2)
    def test_pass(self):
        "A description."
        print("output")
    @unittest.skip("reason")
    def test_skip(self): pass
"""
GO_MODULE = {
    "go.mod": "module example/m\ngo 1.27\n",
    "a_test.go": """package m
import ("fmt"; "testing")
func TestFail(t *testing.T) { t.Run("x y", func(t *testing.T) { t.Fatal("wrong sum") }) }
func TestPass(t *testing.T) { t.Log("irrelevant"); fmt.Print("no newline") }
func TestSkip(t *testing.T) { t.Skip() }
""",
}
CARGO_MANIFEST = '[package]\nname = "demo"\nversion = "0.1.0"\nedition = "2024"\n'
SCRIPT_SUITE = """\
describe("suite", () => {
  it("fail", () => { throw new Error("wrong sum"); });
  it("pass", () => {});
  it.skip("skip", () => {});
});
"""
NODE_IMPORT = 'const { describe, it } = require("node:test");\n'


@dataclass
class CommandResult:
    exit_status: int
    report: TestReport | None
    log_path: Path


@pytest.fixture
def run_tests(tmp_path):
    """Return a function that writes `files` to a new directory and runs `argv` there."""

    def run_command(files, argv, *, junit_patterns=(), is_instrumented=True, **variables):
        root = Path(tempfile.mkdtemp(dir=tmp_path))
        directory = root / "project"
        report_directory = root / "report files"
        directory.mkdir()
        report_directory.mkdir()
        for name, text in files.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_text(text)
        env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        env["PYTEST_ADDOPTS"] = "-p no:hypothesispytest -p no:anyio"  # slow to import
        env |= {"npm_config_update_notifier": "false", **variables}
        if is_instrumented:
            argv, overrides = instrument_command(argv, str(directory), env, str(report_directory))
            env |= overrides
        with open(root / "log", "wb") as log:
            process = subprocess.run(
                argv, cwd=directory, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        print((root / "log").read_text(errors="replace"))
        report = read_test_report(
            str(root / "log"), str(report_directory), str(directory), junit_patterns
        )
        return CommandResult(process.returncode, report, root / "log")

    return run_command


def make_report(passed=(), failed=(), skipped_count=0):
    return TestReport(
        len(passed) + len(failed), skipped_count, frozenset(passed), frozenset(failed), True, True
    )


def parse_log(directory, content, junit_patterns=()):
    (directory / "log").write_bytes(content)
    return read_test_report(str(directory / "log"), str(directory), str(directory), junit_patterns)


def get_runner_path(name):
    return f"{get_installed_path(f'runners/node_modules/.bin/{name}').parent}:{os.environ['PATH']}"


def make_package(script):
    return json.dumps({"scripts": {"test": script}})


PYTEST_REPORT = make_report(["test_a.py::test_pass"], ["test_a.py::test_fail"], 1)
GO_REPORT = make_report(
    ["example/m::TestPass"], ["example/m::TestFail", "example/m::TestFail/x_y"], 1
)


@pytest.mark.parametrize(
    "argv",
    [
        PYTEST,
        [*PYTEST, "-n", "1"],
        [*PYTEST, "-q", "-p", "no:cacheprovider", "--color=yes", "-W", "error"],
        ["sh", "-c", f"{sys.executable} -m pytest | cat"],
    ],
    ids=["plain", "xdist", "options", "pipe"],
)
@pytest.mark.slow
def test_pytest_names_each_test(run_tests, argv):
    assert run_tests({"test_a.py": PYTEST_MODULE}, argv).report == PYTEST_REPORT


@pytest.mark.slow
def test_pytest_without_tests_reports_zero(run_tests):
    assert run_tests({}, PYTEST).report == make_report()


@pytest.mark.parametrize("is_instrumented", [True, False])
@pytest.mark.parametrize(
    ("files", "options"),
    [
        ({"test_b.py": "import absent"}, []),
        ({"conftest.py": "import absent"}, []),
        ({}, ["-x"]),
        ({"test_b.py": "import os\ndef test_crash(): os._exit(1)"}, ["-v"]),
    ],
    ids=["collection", "conftest", "fail-fast", "crash"],
)
@pytest.mark.slow
def test_pytest_interrupted_run_is_incomplete(run_tests, files, options, is_instrumented):
    files = {"test_a.py": PYTEST_MODULE, **files}
    assert not run_tests(
        files, PYTEST + options, is_instrumented=is_instrumented
    ).report.is_complete


@pytest.mark.slow
def test_pytest_without_hook_names_failures(run_tests):
    report = run_tests({"test_a.py": PYTEST_MODULE}, ["env", "PYTHONPATH=src", *PYTEST]).report
    assert report == TestReport(2, 1, frozenset(), PYTEST_REPORT.failed, False, True)


@pytest.mark.slow
def test_pytest_nested_run_is_not_counted(run_tests):
    outer = f"import subprocess\ndef test_outer(): subprocess.run({[*PYTEST, 'inner.py']})"
    result = run_tests({"test_a.py": outer, "inner.py": PYTEST_MODULE}, [*PYTEST, "-s"])
    assert result.report == make_report(["test_a.py::test_outer"])


@pytest.mark.slow
def test_pytest_ids_omit_directory_and_addresses(run_tests):
    module = "import pytest\n@pytest.mark.parametrize('x', [__file__, repr(object())])\ndef test_x(x): pass"
    first, second = (run_tests({"test_a.py": module}, PYTEST).report for _ in range(2))
    assert (first.passed, len(first.passed)) == (second.passed, 2)


def test_script_with_two_runners_reports_both(run_tests):
    script = f"(cd sub; {sys.executable} -m pytest); {sys.executable} -m unittest case"
    report = run_tests(
        {"sub/test_a.py": PYTEST_MODULE, "case.py": UNITTEST_MODULE}, ["sh", "-c", script]
    ).report
    assert report.passed == {"sub/test_a.py::test_pass", "case.Case.test_pass"}


@pytest.mark.slow
def test_hook_preserves_sitecustomize_and_pythonpath(run_tests):
    files = {
        "lib/sitecustomize.py": "VALUE = 1",
        "test_a.py": "import os, sitecustomize\n"
        "def test_env(): assert (sitecustomize.VALUE, os.environ['PYTHONPATH']) == (1, 'lib')",
    }
    assert run_tests(files, PYTEST, PYTHONPATH="lib").exit_status == 0


@pytest.mark.parametrize(
    "argv", [UNITTEST, [sys.executable, "test_a.py", "-b"]], ids=["module", "script"]
)
@pytest.mark.slow
def test_unittest_names_each_test(run_tests, argv):
    source = UNITTEST_MODULE + "if __name__ == '__main__': unittest.main()"
    prefix = "test_a.Case" if argv == UNITTEST else "__main__.Case"
    expected = make_report([f"{prefix}.test_pass"], [f"{prefix}.test_fail"], 1)
    assert run_tests({"test_a.py": source}, argv).report == expected


def test_unittest_without_hook_names_failures(run_tests):
    report = run_tests({"test_a.py": UNITTEST_MODULE}, UNITTEST, is_instrumented=False).report
    assert report == TestReport(
        2, 1, frozenset(), frozenset({"test_a.Case.test_fail"}), False, True
    )


@pytest.mark.slow
def test_unittest_without_tests_reports_zero(run_tests):
    assert run_tests({}, UNITTEST).report == make_report()


@pytest.mark.parametrize(
    ("suffix", "options"),
    [("import absent", []), ("def setUpModule(): 1 / 0", []), ("", ["-f"])],
    ids=["import", "setup", "fail-fast"],
)
@pytest.mark.slow
def test_unittest_interrupted_run_is_incomplete(run_tests, suffix, options):
    assert not run_tests(
        {"test_a.py": UNITTEST_MODULE + suffix}, UNITTEST + options
    ).report.is_complete


def test_unknown_runner_has_no_report(run_tests):
    assert run_tests({}, ["sh", "-c", "echo ok; echo 3 passed; echo FAIL"]).report is None


@pytest.mark.slow
def test_junit_file_does_not_double_the_counts(run_tests):
    result = run_tests(
        {"test_a.py": PYTEST_MODULE}, [*PYTEST, "--junitxml=out/a.xml"], junit_patterns=["**/*.xml"]
    )
    assert result.report == make_report(["test_a::test_pass"], ["test_a::test_fail"], 1)


def test_junit_file_does_not_hide_another_runner(tmp_path):
    (tmp_path / "a.xml").write_text('<testsuite name="s"><testcase name="a"/></testsuite>')
    report = parse_log(tmp_path, b"FAILED test_a.py::test_b\n1 failed in 0.1s\n", ["*.xml"])
    assert report == make_report(["s::a"], ["test_a.py::test_b"])


def test_junit_duplicate_names_stay_distinct(tmp_path):
    (tmp_path / "a.xml").write_text(
        '<testsuite><testcase name="a"/><testcase name="a"/></testsuite>'
    )
    assert parse_log(tmp_path, b"", ["*.xml"]).passed == {"a", "a #2"}


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"<testsuite><testcase",
        b"\xff\0",
        b'<!DOCTYPE a [<!ENTITY b "c">]><a>&b;</a>',
        b'<?xml version="1.0" encoding="unknown"?><a/>',
    ],
)
def test_junit_invalid_file_is_incomplete(tmp_path, content):
    (tmp_path / "a.xml").write_bytes(content)
    assert not parse_log(tmp_path, b"", ["*.xml"]).is_complete


def test_log_with_invalid_and_long_lines_is_parsed(tmp_path):
    content = b"\xff\0" * 2**20 + b"\nmake: *** [\0:1: test] Error 1\n2 passed in 0.1s\r\n"
    assert parse_log(tmp_path, content).run_count == 2


LOG_FRAGMENTS = [
    b"\n", b"\xff", b"  ", b"=== RUN   a", b"--- FAIL: a (0.0s)", b"FAIL\ta 1s", b"running 1 test",
    b"test a ... ok", b"test result: ok. 1 passed", b"# Subtest: a", b"not ok 1 - a", b"# tests 1",
    b"# duration_ms 1", b'{"Time":1}', b"Ran 1 test in 1s", b"OK", b"a test: ", b"9" * 5000,
]  # fmt: skip


@given(st.lists(st.sampled_from(LOG_FRAGMENTS)), st.sampled_from([b"", b"\n"]))
def test_log_of_arbitrary_fragments_gives_consistent_report(fragments, separator):
    with tempfile.TemporaryDirectory() as directory:
        report = parse_log(Path(directory), separator.join(fragments))
    assert report is None or report.passed.isdisjoint(report.failed)


def test_failure_output_is_the_tail_within_the_limit(tmp_path):
    (tmp_path / "log").write_text("early\n" * 100 + "é failure\n" + "test a ... ok\n" * 100)
    assert extract_failure_output(str(tmp_path / "log"), 17) == "early\né failure"


def test_failure_output_of_absent_log_is_empty(tmp_path):
    assert extract_failure_output(str(tmp_path / "log"), 100) == ""


@pytest.mark.interop
@pytest.mark.parametrize("makefile", ["test:\n\tfalse\n", "test:\n"])
def test_make_without_work_reports_zero(run_tests, makefile):
    assert run_tests({"Makefile": makefile, "test/a": ""}, ["make", "test"]).report == make_report()


@pytest.mark.interop
@pytest.mark.parametrize(
    ("suffix", "is_complete"),
    [("\n", True), ("\n\tsh other.sh\n", False), (" && sh other.sh\n", False)],
)
def test_make_is_complete_only_if_the_last_command_failed(run_tests, suffix, is_complete):
    files = {
        "sub/Makefile": f"test:\n\t{sys.executable} -m pytest{suffix}",
        "sub/test_a.py": PYTEST_MODULE,
    }
    report = run_tests(files, ["make", "-C", "sub", "test"]).report
    assert (report.passed, report.is_complete) == ({"sub/test_a.py::test_pass"}, is_complete)


@pytest.mark.interop
def test_uv_run_names_each_test(run_tests):
    argv = [str(get_installed_path("uv/bin/uv")), "run", "--offline", "--no-project", *PYTEST]
    assert run_tests({"test_a.py": PYTEST_MODULE}, argv).report == PYTEST_REPORT


@pytest.mark.interop
@pytest.mark.parametrize(
    "argv", [GO_TEST, [*GO_TEST, "-json"], ["make", "test"]], ids=["plain", "json", "make"]
)
def test_go_names_each_test(run_tests, argv):
    files = {
        **GO_MODULE,
        "Makefile": "test:\n\tgo build ./...\n\tgo test ./...\n",
        "a.go": "package m",
    }
    assert run_tests(files, argv).report == GO_REPORT


@pytest.mark.interop
def test_go_keeps_flags_from_its_configuration_file(run_tests, tmp_path):
    (tmp_path / "goenv").write_text("GOFLAGS=-run=Pass\n")
    result = run_tests(
        GO_MODULE, ["sh", "-c", "go test"], GOENV=str(tmp_path / "goenv"), GOFLAGS=""
    )
    assert result.report == make_report(["example/m::TestPass"])


@pytest.mark.interop
def test_go_without_verbose_output_is_not_reported_as_empty(run_tests):
    report = run_tests(GO_MODULE, [*GO_TEST, "-run=Pass"], is_instrumented=False).report
    assert (report.run_count, report.has_all_names) == (1, False)


@pytest.mark.interop
def test_go_without_tests_reports_zero(run_tests):
    assert (
        run_tests({"go.mod": GO_MODULE["go.mod"], "a.go": "package m"}, GO_TEST).report
        == make_report()
    )


@pytest.mark.interop
@pytest.mark.parametrize(
    ("body", "options"),
    [("absent()", []), ("panic(1)", []), ("", ["-failfast"])],
    ids=["compile", "panic", "fail-fast"],
)
def test_go_interrupted_run_is_incomplete(run_tests, body, options):
    source = f'package m\nimport "testing"\nfunc TestB(t *testing.T) {{ {body} }}'
    assert not run_tests({**GO_MODULE, "b_test.go": source}, GO_TEST + options).report.is_complete


@pytest.mark.interop
def test_go_failure_output_omits_passing_tests(run_tests):
    output = extract_failure_output(str(run_tests(GO_MODULE, GO_TEST).log_path), 4000)
    assert ("wrong sum" in output, "irrelevant" in output, "TestPass" in output) == (
        True,
        False,
        False,
    )


@pytest.mark.interop
def test_cargo_names_each_test(run_tests):
    files = {
        "Cargo.toml": CARGO_MANIFEST,
        "src/lib.rs": "/// ```\n/// assert!(true);\n/// ```\n"
        "/// ```\n/// assert!(false);\n/// ```\npub fn f() {}\n"
        "#[test] #[should_panic] fn pass() { panic!() }\n#[test] #[ignore] fn skip() {}\n",
        "tests/api.rs": '#[test] fn fail() { println!("test other ... ok"); panic!() }',
    }
    assert run_tests(files, CARGO_TEST, CARGO_TERM_COLOR="always").report == make_report(
        ["demo (src/lib.rs)::pass", "demo (doc)::src/lib.rs - f"],
        ["api (tests/api.rs)::fail", "demo (doc)::src/lib.rs - f #2"],
        1,
    )


@pytest.mark.interop
def test_cargo_without_tests_reports_zero(run_tests):
    assert (
        run_tests({"Cargo.toml": CARGO_MANIFEST, "src/lib.rs": ""}, CARGO_TEST).report
        == make_report()
    )


@pytest.mark.interop
@pytest.mark.parametrize(
    ("body", "argv"),
    [
        ("absent()", CARGO_TEST),
        ("std::process::abort()", CARGO_TEST),
        ("panic!()", ["cargo", "test"]),
    ],
    ids=["compile", "crash", "fail-fast"],
)
def test_cargo_interrupted_run_is_incomplete(run_tests, body, argv):
    files = {"Cargo.toml": CARGO_MANIFEST, "src/lib.rs": f"#[test] fn a() {{ {body} }}"}
    assert not run_tests(files, argv).report.is_complete


@pytest.mark.interop
@pytest.mark.parametrize(
    "script", ["node --test", "node --test --test-reporter=tap", "node a.test.js"]
)
def test_node_names_each_test(run_tests, script):
    files = {"package.json": make_package(script), "a.test.js": NODE_IMPORT + SCRIPT_SUITE}
    assert run_tests(files, ["npm", "test"]).report == make_report(
        ["suite > pass"], ["suite > fail"], 1
    )


@pytest.mark.interop
def test_node_without_tests_reports_zero(run_tests):
    assert run_tests({}, ["node", "--test"]).report == make_report()


@pytest.mark.interop
@pytest.mark.parametrize(
    ("script", "source"),
    [("node --test", "syntax error"), ("node --test && node other.js", NODE_IMPORT + SCRIPT_SUITE)],
    ids=["syntax", "chain"],
)
def test_node_interrupted_run_is_incomplete(run_tests, script, source):
    files = {"package.json": make_package(script), "a.test.js": source}
    assert not run_tests(files, ["npm", "test"]).report.is_complete


@pytest.mark.interop
def test_pnpm_workspace_members_are_reported_separately(run_tests):
    files = {
        "package.json": "{}",
        "pnpm-workspace.yaml": "packages: [a, b]\nverifyDepsBeforeRun: false\n",
    }
    for name in "ab":
        files[f"{name}/package.json"] = make_package("node --test")
        files[f"{name}/a.test.js"] = NODE_IMPORT + 'it("pass", () => {});'
    report = run_tests(files, ["pnpm", "-r", "test"], PATH=get_runner_path("pnpm")).report
    assert report == make_report(["a/pass", "b/pass"])


SCRIPT_RUNNERS = {"jest": "jest", "vitest": "vitest run --globals"}


def run_script_runner(run_tests, runner, files, options="", **keywords):
    files = {"package.json": make_package(f"{SCRIPT_RUNNERS[runner]} {options}"), **files}
    return run_tests(files, ["npm", "test"], PATH=get_runner_path(runner), **keywords).report


@pytest.mark.interop
@pytest.mark.parametrize("runner", SCRIPT_RUNNERS)
def test_script_runner_names_each_test(run_tests, runner):
    report = run_script_runner(
        run_tests, runner, {"a.test.js": SCRIPT_SUITE}, NODE_OPTIONS="--no-warnings"
    )
    assert report == make_report(["a.test.js > suite > pass"], ["a.test.js > suite > fail"], 1)


@pytest.mark.interop
@pytest.mark.parametrize("runner", SCRIPT_RUNNERS)
def test_script_runner_without_hook_names_failures(run_tests, runner):
    report = run_script_runner(
        run_tests, runner, {"a.test.js": SCRIPT_SUITE}, is_instrumented=False
    )
    assert report == TestReport(
        2, 1, frozenset(), frozenset({"a.test.js > suite > fail"}), False, True
    )


@pytest.mark.interop
@pytest.mark.parametrize("runner", SCRIPT_RUNNERS)
def test_script_runner_without_tests_reports_zero(run_tests, runner):
    assert run_script_runner(run_tests, runner, {}, "--passWithNoTests") == make_report()


@pytest.mark.interop
@pytest.mark.parametrize(
    ("runner", "source", "options"),
    [
        ("jest", "syntax error", ""),
        ("vitest", "syntax error", ""),
        ("jest", SCRIPT_SUITE, "--bail --runInBand"),
        ("vitest", SCRIPT_SUITE, "--bail=1"),
    ],
    ids=["jest syntax", "vitest syntax", "jest fail-fast", "vitest fail-fast"],
)
def test_script_runner_interrupted_run_is_incomplete(run_tests, runner, source, options):
    files = {"a.test.js": SCRIPT_SUITE, "b.test.js": source}
    assert not run_script_runner(run_tests, runner, files, options).is_complete


@pytest.mark.interop
def test_vitest_keeps_configured_reporters(run_tests):
    configuration = (
        'export default { test: { reporters: ["default", ["junit", { outputFile: "a.xml" }]] } };'
    )
    files = {"a.test.js": SCRIPT_SUITE, "vitest.config.mjs": configuration}
    report = run_script_runner(run_tests, "vitest", files, junit_patterns=["a.xml"])
    assert report == make_report(["a.test.js::suite > pass"], ["a.test.js::suite > fail"], 1)
