"""Get per-test results from a test command, without changing what passes or fails.

There are three sources. Hooks, which the environment loads into pytest, unittest, jest and
vitest, write one JSON record per line to the report directory. The log is parsed for go, cargo and
`node --test`, and for each run that no hook reported. JUnit XML files cover other runners.
"""

import json
import os
import re
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from glob import glob
from typing import Any
lazy from xml.parsers import expat

MAX_LINE_BYTES = 2**13
MAX_TEST_COUNT = 500_000
MAX_REPORT_FILES = 10_000
MAX_XML_BYTES = 2**28
MAX_FAILURE_SCAN_BYTES = 2**26

REPORT_VARIABLE = "ONLYNE_SWARM_TEST_REPORTS"
_FAIL_FAST_MARKER = "fail-fast"

# The hooks run in the project's interpreters, which can be much older than the scheduler's. The
# outermost runner removes REPORT_VARIABLE from its environment, so that a runner that a test starts
# reports nothing.
_PYTHON_HOOK = """\
'Record test results. PYTEST_DONT_REWRITE'
import json
import os
import sys

VARIABLE = "ONLYNE_SWARM_TEST_REPORTS"
HOOK_DIRECTORY = os.path.dirname(__file__)


class Recorder:
    def __init__(self, runner):
        self.saved_env = {k: os.environ[k] for k in (VARIABLE, "PYTHONPATH") if k in os.environ}
        directory = os.environ.pop(VARIABLE)
        entries = os.environ.pop("PYTHONPATH", "").split(os.pathsep)
        entries = [entry for entry in entries if entry != HOOK_DIRECTORY]
        if entries:
            os.environ["PYTHONPATH"] = os.pathsep.join(entries)
        name = "%06d-%d.jsonl" % (len(os.listdir(directory)), os.getpid())
        self.file = open(os.path.join(directory, name), "a", buffering=1)
        self.encode = json.JSONEncoder().encode
        self.write(runner=runner, cwd=os.getcwd(), log=self.get_log_position())

    def get_log_position(self):
        try:
            sys.stdout.flush()
            status = os.fstat(1)
            return [status.st_ino, status.st_size]
        except Exception:
            return None

    def write(self, **record):
        if "id" in record:
            record["id"] = record["id"][:600]
        try:
            self.file.write(self.encode(record) + "\\n")
        except (OSError, ValueError):
            pass

    def close(self, is_complete):
        self.write(complete=bool(is_complete), log=self.get_log_position())
        self.file.close()
        os.environ.update(self.saved_env)


def start_recorder(runner):
    try:
        return Recorder(runner) if VARIABLE in os.environ else None
    except OSError:
        return None


class PytestPlugin:
    def __init__(self, recorder):
        self.recorder = recorder
        self.outcomes = {}
        self.finished_count = 0
        self.has_collection_error = False
        self.is_complete = False

    def pytest_collectreport(self, report):
        if not report.passed:
            self.has_collection_error |= report.failed
            self.recorder.write(id=report.nodeid, outcome="error" if report.failed else "skipped")

    def pytest_runtest_logreport(self, report):
        if report.outcome == "rerun":
            self.outcomes.pop(report.nodeid, None)
        elif self.outcomes.get(report.nodeid) != "failed":
            if report.when == "call" or not report.passed:
                self.outcomes[report.nodeid] = report.outcome
        has_crashed = report.when not in ("setup", "call", "teardown")
        self.has_collection_error |= has_crashed
        if (has_crashed or report.when == "teardown") and report.nodeid in self.outcomes:
            self.finished_count += 1
            self.recorder.write(id=report.nodeid, outcome=self.outcomes.pop(report.nodeid))

    def pytest_sessionfinish(self, session, exitstatus):
        self.is_complete = (
            exitstatus in (0, 1, 5)
            and not (self.has_collection_error or session.shouldfail or session.shouldstop)
            and self.finished_count >= session.testscollected
        )

    def pytest_unconfigure(self):
        self.recorder.close(self.is_complete)


def pytest_sessionstart(session):
    recorder = start_recorder("pytest")
    if recorder:
        session.config.pluginmanager.register(PytestPlugin(recorder))


def record_unittest_results(result, recorder):
    outcomes = {}

    def wrap_method(name, outcome):
        original = getattr(result, name)

        def record_outcome(test, *arguments):
            test_id = getattr(test, "test_case", test).id()
            if name == "stopTest":
                recorder.write(id=test_id, outcome=outcomes.pop(test_id, "skipped"))
            elif type(test).__name__ in ("_ErrorHolder", "_FailedTest") and outcome == "failed":
                outcomes[test_id] = "error"
                if type(test).__name__ == "_ErrorHolder":
                    recorder.write(id=test_id, outcome="error")
            elif type(test).__name__ == "_ErrorHolder":
                recorder.write(id=test_id, outcome=outcome)
            elif name == "addSubTest" and arguments[1] is None:
                outcomes.setdefault(test_id, "passed")
            elif outcomes.get(test_id) != "failed":
                outcomes[test_id] = outcome
            return original(test, *arguments)

        setattr(result, name, record_outcome)

    for name in ("addError", "addFailure", "addUnexpectedSuccess", "addSubTest"):
        wrap_method(name, "failed")
    for name in ("addSkip", "addExpectedFailure", "stopTest"):
        wrap_method(name, "skipped")
    wrap_method("addSuccess", "passed")
    return result


def patch_unittest(runner_class):
    original_run = runner_class.run

    def run(self, test):
        recorder = start_recorder("unittest")
        if not recorder:
            return original_run(self, test)
        make_result = self._makeResult
        self._makeResult = lambda: record_unittest_results(make_result(), recorder)
        result = None
        try:
            result = original_run(self, test)
            return result
        finally:
            del self._makeResult
            recorder.close(result is not None and not result.shouldStop)

    runner_class.run = run
"""

_SITE_HOOK = """\
import os
import sys


class UnittestFinder:
    def find_spec(self, name, path=None, target=None):
        if name != "unittest.runner":
            return None
        from importlib.machinery import PathFinder

        spec = PathFinder.find_spec(name, path)
        try:
            from _onlyne_swarm_hook import patch_unittest

            execute_module = spec.loader.exec_module
        except (ImportError, AttributeError):
            return None

        def execute_and_patch(module):
            execute_module(module)
            if module.__name__ == name:
                patch_unittest(module.TextTestRunner)

        spec.loader.exec_module = execute_and_patch
        return spec


def load_shadowed_module():
    from importlib.machinery import PathFinder

    entries = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    spec = PathFinder.find_spec("sitecustomize", entries)
    if spec and spec.loader:
        from importlib.util import module_from_spec

        sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])


if sys.version_info[0] >= 3:
    if "ONLYNE_SWARM_TEST_REPORTS" in os.environ:
        sys.meta_path.insert(0, UnittestFinder())
    load_shadowed_module()
"""

_NODE_HOOK = r"""
const fs = require("fs");
const path = require("path");

const VARIABLE = "ONLYNE_SWARM_TEST_REPORTS";
const directory = process.env[VARIABLE];
const script = process.argv[1] || "";
const OUTCOMES = { passed: "passed", pass: "passed", failed: "failed", fail: "failed" };

function removeHook() {
  delete process.env[VARIABLE];
  const options = (process.env.NODE_OPTIONS || "").replace(/ ?--require "[^"]*swarm_hook.cjs"/, "");
  if (options) process.env.NODE_OPTIONS = options;
  else delete process.env.NODE_OPTIONS;
}

function writeRecords(runner, tests, complete) {
  for (const test of tests) test.id = test.id.slice(0, 600);
  const records = [{ runner, cwd: process.cwd() }, ...tests, { complete }];
  const index = String(fs.readdirSync(directory).length).padStart(6, "0");
  const text = records.map((record) => JSON.stringify(record) + "\n").join("");
  fs.writeFileSync(path.join(directory, `${index}-${process.pid}.jsonl`), text);
}

function addOptions(...options) {
  const index = process.argv.indexOf("--");
  process.argv.splice(index < 0 ? process.argv.length : index, 0, ...options);
}

function hasOption(pattern) {
  return process.argv.slice(2).some((word) => pattern.test(word));
}

function reportJest(outputPath) {
  const report = JSON.parse(fs.readFileSync(outputPath, "utf8"));
  const tests = [];
  for (const file of report.testResults) {
    const name = path.relative(process.cwd(), file.name);
    for (const test of file.assertionResults) {
      const id = [name, ...test.ancestorTitles, test.title].join(" > ");
      tests.push({ id, outcome: OUTCOMES[test.status] || "skipped" });
    }
    if (file.status === "failed" && !file.assertionResults.some((t) => t.status === "failed")) {
      tests.push({ id: name, outcome: "error" });
    }
  }
  const hasAllFiles = report.testResults.length >= report.numTotalTestSuites;
  writeRecords("jest", tests, hasAllFiles && !report.wasInterrupted);
}

function reportVitest(files, errors, bail) {
  const tests = [];
  function visitTask(task, id) {
    const state = (task.result || {}).state;
    if (!task.tasks) tests.push({ id, outcome: OUTCOMES[state] || "skipped" });
    else if (state === "fail" && (task.result.errors || []).length) tests.push({ id, outcome: "error" });
    for (const child of task.tasks || []) visitTask(child, `${id} > ${child.name}`);
  }
  for (const file of files) {
    const project = file.projectName ? `[${file.projectName}] ` : "";
    visitTask(file, project + path.relative(process.cwd(), file.filepath));
  }
  const hasStopped = bail && tests.filter((test) => test.outcome === "failed").length >= bail;
  writeRecords("vitest", tests, !errors.length && !hasStopped);
}

function hasConfiguredReporters() {
  const names = fs.readdirSync(".").filter((name) => /^vite(st)?\..*config\./.test(name));
  return names.some((name) => /\breporters\b/.test(fs.readFileSync(name, "utf8")));
}

function installHook() {
  if (process.env.NODE_TEST_CONTEXT) {
    removeHook();
  } else if (/\/(\.bin\/jest|jest(-cli)?\/bin\/jest(\.js)?)$/.test(script)) {
    removeHook();
    if (hasOption(/^--(json|output-?file|list-?tests|show-?config)/i)) return;
    const outputPath = path.join(__dirname, `jest-${process.pid}.json`);
    addOptions("--json", `--outputFile=${outputPath}`);
    process.on("exit", () => {
      try {
        reportJest(outputPath);
      } catch (error) {} // the log is parsed instead
    });
  } else if (/\/(\.bin\/vitest|vitest\/vitest\.mjs)$/.test(script)) {
    removeHook();
    const hasReporter = hasOption(/^--reporter/);
    // A reporter on the command line would replace those in the configuration.
    if (hasOption(/^(list|bench|init)$/) || (!hasReporter && hasConfiguredReporters())) return;
    globalThis[Symbol.for("onlyne-swarm.report")] = reportVitest;
    if (!hasReporter) addOptions("--reporter=default");
    addOptions(`--reporter=${path.join(__dirname, "reporter.mjs")}`);
  }
}

try {
  if (directory) installHook();
} catch (error) {} // the log is parsed instead
"""

_VITEST_REPORTER = """\
export default class {
  onInit(vitest) {
    this.bail = vitest.config.bail;
  }
  onTestRunEnd(modules, errors) {
    this.onFinished(modules.map((module) => module.task), errors);
  }
  onFinished(files = [], errors = []) {
    if (this.hasReported) return;
    this.hasReported = true;
    try {
      globalThis[Symbol.for("onlyne-swarm.report")](files, errors, this.bail);
    } catch (error) {} // the log is parsed instead
  }
}
"""

# An entry point, unlike `-p`, is harmless when a Makefile replaces PYTHONPATH.
_HOOK_FILES = {
    "_onlyne_swarm_hook.py": _PYTHON_HOOK,
    "sitecustomize.py": _SITE_HOOK,
    "onlyne_swarm_hook-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: onlyne-swarm-hook\nVersion: 1\n",
    "onlyne_swarm_hook-1.dist-info/entry_points.txt": "[pytest11]\nonlyne_swarm_hook = _onlyne_swarm_hook\n",
    "swarm_hook.cjs": _NODE_HOOK,
    "reporter.mjs": _VITEST_REPORTER,
}

_ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_RUNNER_NAME = r"\b(pytest|unittest|go test|cargo test|node --test|vitest|jest|run test\S*)\b"


@dataclass(frozen=True)
class TestReport:
    """The results of one test command. A test's id is the same in every directory."""

    __test__ = False

    run_count: int  # passed and failed
    skipped_count: int  # includes expected failures
    passed: frozenset[str]
    failed: frozenset[str]  # includes the files and packages that could not be loaded
    has_all_names: bool  # every executed test is in `passed` or `failed`
    is_complete: bool  # False after a collection or compile error, a crash or a fail-fast stop


def _read_lines(path: str, start_offset: int = 0) -> Iterator[tuple[int, str]]:
    """Yield the offset and the uncoloured text of each line, cut to `MAX_LINE_BYTES`."""
    if not os.path.isfile(path):  # opening a FIFO would block
        return
    with suppress(OSError), open(path, "rb") as file:
        offset = file.seek(start_offset)
        is_line_start = True
        while chunk := file.readline(MAX_LINE_BYTES):
            if is_line_start:
                yield offset, _ESCAPE_SEQUENCE.sub("", chunk.decode(errors="replace")).rstrip()
            offset += len(chunk)
            is_line_start = chunk.endswith(b"\n")


def _read_text(path: str) -> str:
    lines = zip(range(20_000), _read_lines(path), strict=False)
    return "\n".join(line for _, (_, line) in lines)


def _get_go_flags(env: Mapping[str, str]) -> str:
    """Return GOFLAGS from `env`, or else the value that `go env -w` stored."""
    if flags := env.get("GOFLAGS"):
        return flags
    home = env.get("HOME", "")
    directories = [
        env.get("XDG_CONFIG_HOME") or f"{home}/.config",
        f"{home}/Library/Application Support",
    ]
    for path in [env["GOENV"]] if env.get("GOENV") else [f"{name}/go/env" for name in directories]:
        if match := re.search(r"(?m)^GOFLAGS=(.*)", _read_text(path)):
            return match[1]
    return ""


def _write_text(path: str, text: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "w", encoding="utf-8") as file:
        file.write(text)


def instrument_command(
    argv: Sequence[str], directory: str, env: Mapping[str, str], report_directory: str
) -> tuple[list[str], dict[str, str]]:
    """Return the argv and the overrides of `env` that make `argv` report each test.

    The hooks and their records are written to `report_directory`, which must be outside
    `directory`. Pass the same `report_directory` to `read_test_report`.
    """
    command = list(argv)
    start = 0
    if command[:2] == ["env", "-C"] and len(command) > 3:
        directory = os.path.join(directory, command[2])
        start = 3
    elif command[:2] == ["env", "GOWORK=off"] and len(command) > 2:
        start = 2
    program = os.path.basename(command[start])
    if (
        command[start + 1 : start + 2] in (["-C"], ["--prefix"], ["--dir"])
        and len(command) > start + 2
    ):
        directory = os.path.join(directory, command[start + 2])
        start += 2
    if program == "cargo":
        return command, {}

    go_flags = _get_go_flags(env)
    names = ["GNUmakefile", "makefile", "Makefile", "package.json", *command[:2]]
    scripts = (
        ""
        if program == "go"
        else "\n".join(_read_text(os.path.join(directory, name)) for name in names)
    )
    command_text = " ".join(command)
    if re.search(
        r"(?<![-\w])-(test\.)?failfast(?!=false)", f"{command_text} {go_flags} {scripts}"
    ) or (re.search(_RUNNER_NAME + r"[^&]*&&", command_text)):
        _write_text(os.path.join(report_directory, _FAIL_FAST_MARKER), "")
    if program == "go" and command[start + 1 : start + 2] == ["test"]:
        if "-json" not in f"{command_text} {go_flags}":
            command.insert(start + 2, "-v")
        return command, {}

    report_directory = os.path.abspath(report_directory)
    hook_directory = os.path.join(report_directory, "hooks")
    for name, text in _HOOK_FILES.items():
        _write_text(os.path.join(hook_directory, name), text)
    overrides = {REPORT_VARIABLE: report_directory}
    # A Makefile that has a default for a variable would take the injected value instead.
    if os.pathsep not in hook_directory and (
        "PYTHONPATH" in env or not re.search(r"PYTHONPATH *(\?=|:?-)", scripts)
    ):
        overrides["PYTHONPATH"] = os.pathsep.join(
            filter(None, [hook_directory, env.get("PYTHONPATH")])
        )
    node_options = env.get("NODE_OPTIONS", "")
    if not re.search(r"-permission|NODE_OPTIONS *\?=", f"{command_text} {scripts} {node_options}"):
        quoted_path = json.dumps(f"{hook_directory}/swarm_hook.cjs", ensure_ascii=False)
        overrides["NODE_OPTIONS"] = f"{node_options} --require {quoted_path}".lstrip()
    # -json has a verbose mode of its own, which this flag would replace.
    if not re.search(r"GOFLAGS|\s-json\b|gotestsum", f"{command_text} {scripts} {go_flags}"):
        # Unlike -v, this flag does not affect `go build` and `go run`.
        overrides["GOFLAGS"] = f"{go_flags} -test.v=true".lstrip()
    return command, overrides


class _Outcome(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "skipped"
    ERROR = "error"  # a file, package or suite whose tests could not run


@dataclass
class _Run:
    """One invocation of a runner. `counts` is its summary, if that is not derived from `tests`."""

    runner: str
    tests: list[tuple[str, _Outcome]] = field(default_factory=list)
    counts: Counter[_Outcome] | None = None
    is_complete: bool = True
    has_all_names: bool = True
    log_range: range | None = None  # the offsets of its output, if its hook knows them

    def add_test(self, test_id: str, outcome: _Outcome) -> None:
        if len(self.tests) < MAX_TEST_COUNT:
            self.tests.append((test_id, outcome))
        else:
            self.is_complete = False
            self.has_all_names = False

    def count_outcomes(self) -> Counter[_Outcome]:
        return Counter(outcome for _, outcome in self.tests) if self.counts is None else self.counts


def _parse_counts(summary: str) -> Counter[_Outcome]:
    """Return the counts in a summary such as "1 failed, 2 passed"."""
    counts: Counter[_Outcome] = Counter()
    for number, word in re.findall(r"(?<!\d)(\d{1,9}) ([a-z]+)", summary):
        if word in ("passed", "xpassed"):
            counts[_Outcome.PASSED] += int(number)
        elif word == "failed":
            counts[_Outcome.FAILED] += int(number)
        elif word in ("skipped", "xfailed", "ignored", "todo", "expected"):
            counts[_Outcome.SKIPPED] += int(number)
    return counts


class _LogParser:
    """Collects the runs of one runner from the lines of a log."""

    runner = ""

    def __init__(self) -> None:
        self.runs: list[_Run] = []
        self.run = _Run(self.runner)
        self.is_running = False  # the output of a run began, and its summary is outstanding

    def parse_line(self, line: str) -> None:
        raise NotImplementedError

    def end_run(self, counts: Counter[_Outcome] | None = None) -> None:
        self.run.counts = counts
        if len(self.runs) < MAX_TEST_COUNT:
            self.runs.append(self.run)
        else:
            self.runs[-1].is_complete = False
        self.run = _Run(self.runner)
        self.is_running = False

    def abort_run(self) -> None:
        """End the current run, if there is one, as incomplete."""
        if self.is_running:
            self.run.is_complete = False
            self.end_run()


class _PytestParser(_LogParser):
    runner = "pytest"
    _SUMMARY = re.compile(
        r"(?:=+ )?(no tests ran|\d+ (?:passed|failed|skipped|deselected|x\w+|errors?|warnings?)"
        r"(?:, \d+ [a-z ]+?)*) in [\d.]+ ?s(?:econds)?(?: \([^)]*\))?(?: =+)?"
    )
    _RESULT = re.compile(
        r"(PASSED|FAILED|ERROR) ([^\s:]+\.\w+(?:::[^\s\[]+(?:\[.*?\])?)?)(?: - .*)?"
    )

    def parse_line(self, line: str) -> None:
        if match := self._RESULT.fullmatch(line):
            outcome = _Outcome.PASSED if match[1] == "PASSED" else _Outcome.FAILED
            self.run.add_test(match[2], outcome if "::" in match[2] else _Outcome.ERROR)
        elif match := self._SUMMARY.fullmatch(line):
            counts = _parse_counts(match[1])
            self.run.tests = list(dict.fromkeys(self.run.tests))
            failed_count = sum(outcome is _Outcome.FAILED for _, outcome in self.run.tests)
            counts[_Outcome.FAILED] = max(counts[_Outcome.FAILED], failed_count)
            self.end_run(counts)
        elif re.match(r"=+ test session starts =", line):
            self.is_running = True
        elif re.match(
            r"!+ .*(Interrupt|stopping after|Exit)|INTERNALERROR>|_+ ERROR collecting", line
        ):
            self.run.is_complete = False
        elif line.startswith("ImportError while loading conftest"):
            self.is_running = True
            self.abort_run()


class _UnittestParser(_LogParser):
    runner = "unittest"
    _run_count: int | None = None

    def parse_line(self, line: str) -> None:
        if match := re.match(r"(?:FAIL|ERROR|UNEXPECTED SUCCESS): (\S+) \(([\w.]+)\)", line):
            test_id = match[2] if match[2].endswith(f".{match[1]}") else f"{match[2]}.{match[1]}"
            is_error = "_FailedTest" in test_id or re.match(
                "(setUp|tearDown)(Class|Module)", match[1]
            )
            self.run.add_test(test_id, _Outcome.ERROR if is_error else _Outcome.FAILED)
        elif match := re.fullmatch(r"Ran (\d{1,9}) tests? in [\d.]+s", line):
            self._run_count = int(match[1])
        elif self._run_count is not None and re.match(r"(OK|FAILED|NO TESTS RAN)( \(|$)", line):
            self.run.tests = list(dict.fromkeys(self.run.tests))  # subtests repeat an id
            counts = Counter(outcome for _, outcome in self.run.tests)
            skipped_count = sum(
                map(int, re.findall(r"(?:skipped|expected failures)=(\d{1,9})", line))
            )
            counts[_Outcome.PASSED] = max(0, self._run_count - skipped_count - counts.total())
            counts[_Outcome.SKIPPED] = skipped_count
            # The output does not show whether --failfast stopped the run at its only test.
            self.run.is_complete = not self.run.tests or counts.total() > 1
            self._run_count = None
            self.end_run(counts)


class _GoParser(_LogParser):
    runner = "go"
    _RESULT = re.compile(r"--- (PASS|FAIL|SKIP): (\S+) \([\d.]+s\)$")
    _PACKAGE = re.compile(r"(ok  |FAIL|\?   )\t(\S+)([\t ].*)")

    def __init__(self) -> None:
        super().__init__()
        self._started_count = 0
        self._package_parsers: dict[str, _GoParser] = {}

    def parse_line(self, line: str) -> None:
        if line.startswith('{"Time":'):
            with suppress(ValueError, RecursionError):
                self._parse_event(json.loads(line))
        elif "=== RUN   " in line:
            self._started_count += 1
            self.is_running = True
        elif match := self._RESULT.search(line):
            outcomes = {"PASS": _Outcome.PASSED, "FAIL": _Outcome.FAILED, "SKIP": _Outcome.SKIPPED}
            self.run.add_test(match[2], outcomes[match[1]])
        elif line.startswith(("panic: ", "fatal error: ")):
            self.run.is_complete = False
        elif match := self._PACKAGE.fullmatch(line):
            self._end_package(match[1].strip(), match[2], match[3])

    def _parse_event(self, event: dict[str, Any]) -> None:
        """Pass the output in an event of `go test -json` to its package's own parser."""
        if isinstance(output := event.get("Output"), str) and "Package" in event:
            package = str(event["Package"])
            parser = self._package_parsers.setdefault(package, _GoParser())
            parser.parse_line(output.rstrip())
            if parser.runs:
                self.runs += self._package_parsers.pop(package).runs
            self.is_running = bool(self._package_parsers)

    def _end_package(self, status: str, package: str, details: str) -> None:
        run = self.run
        run.tests = [(f"{package}::{name}", outcome) for name, outcome in run.tests]
        counts = run.count_outcomes()
        if status != "FAIL":
            run.is_complete = True  # a test printed the text of a panic
        elif not counts[_Outcome.FAILED] or self._started_count > len(run.tests):
            run.add_test(package, _Outcome.ERROR)
        if not self._started_count and not re.search(r"\[(no test|\w+ failed)", details):
            run.has_all_names = False
            if status == "ok":
                counts[_Outcome.PASSED] = 1  # without -v, this lower bound is all that is known
        run.has_all_names &= self._started_count <= len(run.tests)
        self._started_count = 0
        self.end_run(counts)


class _CargoParser(_LogParser):
    runner = "cargo"
    _TARGET = re.compile(
        r" +(?:Running (?:unittests )?(?>(.+?) \()(?:.*/)?+([^/]+)-[0-9a-f]{16}\)|Doc-tests (\S+))"
    )
    _RESULT = re.compile(r"test (.+?)(?: - should panic| - compile(?: fail)?)? \.\.\. (.*)")

    def __init__(self) -> None:
        super().__init__()
        self.has_stopped = False  # cargo skipped the targets after a failing one
        self._target = ""
        self._pending_name: str | None = None  # a test whose own output precedes its result
        self._is_in_failures = False

    def parse_line(self, line: str) -> None:
        if match := self._TARGET.fullmatch(line):
            self.abort_run()
            self._target = f"{match[3]} (doc)::" if match[3] else f"{match[2]} ({match[1]})::"
        elif re.fullmatch(r"running \d+ tests?", line) and not self.is_running:
            self.is_running = True
            self._is_in_failures = False
        elif re.match(r"test result: (ok|FAILED)\. \d+ passed", line):
            self.end_run(_parse_counts(line))
        elif line.startswith("error: could not compile `"):
            self.is_running = True
            self.abort_run()
        elif re.match(r"error: (doc)?test failed, to rerun", line):
            self.abort_run()
            self.has_stopped = True
        elif re.match(r"error: \d+ targets? failed", line):  # only --no-fail-fast prints this
            self.has_stopped = False
        elif self.is_running:
            self._parse_result(line)

    def _parse_result(self, line: str) -> None:
        if line == "failures:":
            self._is_in_failures = True
        elif self._is_in_failures:
            return
        elif match := self._RESULT.fullmatch(line):
            self._pending_name = match[1]
            line = match[2]
        elif line.endswith(" --- FAILED"):  # --quiet
            self._pending_name = line.removesuffix(" --- FAILED")
            line = "FAILED"
        outcomes = {"ok": _Outcome.PASSED, "FAILED": _Outcome.FAILED, "ignored": _Outcome.SKIPPED}
        outcome = outcomes.get(line.partition(",")[0])
        if outcome and self._pending_name:
            self.run.add_test(self._target + self._pending_name, outcome)
            self._pending_name = None

    def end_run(self, counts: Counter[_Outcome] | None = None) -> None:
        """Replace the line number in each doc test's name by its order in the file."""
        numbered = [
            (
                int(match[1]) if (match := re.search(r"\(line (\d{1,9})\)", name)) else 0,
                name,
                outcome,
            )
            for name, outcome in self.run.tests
        ]
        self.run.tests = [
            (re.sub(r" ?\(line \d+\)", "", name), outcome) for _, name, outcome in sorted(numbered)
        ]
        super().end_run(counts)


class _NodeParser(_LogParser):
    """Parses the spec and TAP reporters of `node --test`."""

    runner = "node"
    _SPEC = re.compile(r"( *)([▶✔✖﹣⚠]) (.*?)(?: \([\d.]+ms\)( # .*)?)?")
    _TAP = re.compile(r"( *)(# Subtest:|ok \d+ -|not ok \d+ -) (.*?)( # (?:SKIP|TODO).*)?")
    _COUNT = re.compile(
        r"[ℹ#] (tests|pass|fail|cancelled|skipped|todo|duration_ms) (\d{1,9})[.\d]*"
    )

    def __init__(self) -> None:
        super().__init__()
        self._parents: list[tuple[int, str, int]] = []  # indentation, name, index of its first test
        self._counts: dict[str, int] = {}
        self._parent_count = 0
        self._is_in_failures = False

    def parse_line(self, line: str) -> None:
        if match := self._COUNT.fullmatch(line):
            self._counts[match[1]] = int(match[2])
            if match[1] == "duration_ms" and "tests" in self._counts:
                self._end_summary()
        elif line.startswith("test at "):  # the next result repeats an earlier one
            self._is_in_failures = True
        elif match := self._SPEC.fullmatch(line) or self._TAP.fullmatch(line):
            # Other programs print the same symbols, but without a duration.
            is_foreign = match[2] in "✔✖⚠" and "ms)" not in line
            if not self._is_in_failures and not is_foreign:
                self._parse_result(len(match[1]), match[2], match[3], match[4])
            self._is_in_failures = False

    def _parse_result(
        self, indentation: int, symbol: str, name: str, directive: str | None
    ) -> None:
        first_index = len(self.run.tests)
        while self._parents and self._parents[-1][0] >= indentation:
            _, parent_name, index = self._parents.pop()
            if parent_name == name:
                first_index = index
        if symbol in ("▶", "# Subtest:"):
            if len(self._parents) < 32:
                self._parents.append((indentation, name, len(self.run.tests)))
            return
        outcome = _Outcome.FAILED if symbol.startswith(("✖", "not")) else _Outcome.PASSED
        if directive or symbol == "﹣":
            outcome = _Outcome.SKIPPED
        elif (
            outcome is _Outcome.FAILED
            and not indentation
            and re.fullmatch(r"\S+\.[cm]?[jt]s", name)
        ):
            outcome = _Outcome.ERROR
        children = self.run.tests[first_index:]
        if children and (
            outcome is not _Outcome.FAILED or any(child[1] is _Outcome.FAILED for child in children)
        ):
            self._parent_count += 1
            return
        self.run.add_test(" > ".join([*(parent[1] for parent in self._parents), name]), outcome)

    def _end_summary(self) -> None:
        counts = Counter(self._counts)
        self.run.is_complete &= not counts["cancelled"]
        # The summary also counts the tests that only contain subtests.
        is_named = len(self.run.tests) + self._parent_count >= counts["tests"] > 0
        summary = Counter(
            {
                _Outcome.PASSED: counts["pass"],
                _Outcome.FAILED: counts["fail"] + counts["cancelled"],
                _Outcome.SKIPPED: counts["skipped"] + counts["todo"],
            }
        )
        if not counts["tests"]:
            self.run.tests.clear()  # empty suites
        self.end_run(None if is_named else summary)
        self._counts = {}
        self._parents = []
        self._parent_count = 0


class _JestParser(_LogParser):
    runner = "jest"
    _path = ""

    def parse_line(self, line: str) -> None:
        if match := re.fullmatch(r" ?(?:FAIL|PASS) +(?:\./)?(\S+\.\w+)(?: \(.*\))?", line):
            self._path = match[1]
        elif line == "  ● Test suite failed to run":
            self.run.add_test(self._path, _Outcome.ERROR)
        elif line.startswith("  ● ") and self._path and line != "  ● Console":
            self.run.add_test(f"{self._path} > {line[4:].replace(' › ', ' > ')}", _Outcome.FAILED)
        elif re.match(r"Tests: +(\d+ [a-z]+, )*\d+ total", line):
            self.run.tests = list(dict.fromkeys(self.run.tests))  # a summary repeats the failures
            self._path = ""
            self.end_run(_parse_counts(line))
        elif line.startswith("Test Suites: ") and " of " in line and "skipped" not in line:
            self.run.is_complete = False
        elif line.startswith("No tests found, exiting with code"):
            self.end_run()


class _VitestParser(_LogParser):
    runner = "vitest"

    def parse_line(self, line: str) -> None:
        if match := re.fullmatch(r" FAIL  (\S.*? > .*)", line):
            self.run.add_test(match[1], _Outcome.FAILED)
        elif match := re.fullmatch(r" FAIL  (\S+) \[ .* \]", line):
            self.run.add_test(match[1], _Outcome.ERROR)
        elif re.match(r" RUN  v\d", line):
            self.is_running = True
        elif re.match(r"Vitest caught \d+ unhandled error", line):
            self.run.is_complete = False
        elif match := re.fullmatch(r" +Tests  (?:no tests|\d+ [a-z].* \((\d{1,9})\))", line):
            counts = _parse_counts(line)
            self.run.is_complete &= counts.total() >= int(match[1] or 0)
            self.run.tests = list(dict.fromkeys(self.run.tests))
            self.end_run(counts)
        elif line.startswith("No test files found, exiting with code"):
            self.end_run()


_PARSER_CLASSES = (
    _PytestParser,
    _UnittestParser,
    _GoParser,
    _CargoParser,
    _NodeParser,
    _JestParser,
    _VitestParser,
)


def _has_unexecuted_recipe(
    directory: str, makefile_name: str, line_number: int, target: str
) -> bool:
    """Return whether make can have skipped tests after the failure of a recipe line."""
    lines = _read_text(os.path.join(directory, makefile_name)).split("\n")
    if line_number > len(lines) or lines == [""]:
        return True
    remainder = "\n".join(lines[max(0, line_number - 1) :]).replace("\\\n", " ")
    failed_line, _, following = remainder.partition("\n")
    is_prerequisite = any(
        target in line.partition(":")[2].partition("#")[0].split()
        for line in lines
        if re.match(r"(test|check)\S*\s*:", line)
    )
    return is_prerequisite or bool(
        re.match(r"(?:(?:#.*)?\n)*+\t", following)
        or re.search(_RUNNER_NAME + r"[^&]{0,999}&&", failed_line)
    )


class _LogReader:
    """Passes each line of a log to the parser of every runner."""

    # pnpm and turbo put the package's name before each line.
    _PREFIX = re.compile(r"([\w@./-]{1,200})[ :]test(?::[\w-]+)*: ?")
    _MAKE_NO_OP = re.compile(r"g?make(\[\d+\])?: (Nothing to be done for .*|.* is up to date\.)")
    _MAKE_ERROR = re.compile(r"g?make(?:\[\d+\])?: \*\*\* \[([^:]+):(\d{1,9}): (\S+)\] Error")

    def __init__(self, directory: str) -> None:
        self.has_stopped = False  # a failure kept later commands from running
        self._directory = directory
        self._make_directory: str | None = None
        self._parsers: dict[str, list[_LogParser]] = {}
        self._has_no_op = False
        self._has_other_output = False
        self._has_command_chain = False
        self._make_error: re.Match[str] | None = None

    def parse_line(self, line: str, is_reported: bool) -> None:
        """Parse `line`. If `is_reported`, it is output of a run that a hook has recorded."""
        prefix = ""
        if (match := self._PREFIX.match(line)) and (
            match[1] in self._parsers or len(self._parsers) < 1000
        ):
            prefix = match[1]
            line = line[match.end() :]
        if not line:
            return
        if re.match(r"g?make(\[\d+\])?: ", line):
            self._parse_make_message(line)
            return
        self._has_other_output = True
        if line.startswith(("> ", "$ ")) and "&&" in line:
            self._has_command_chain |= bool(re.search(_RUNNER_NAME, line.rpartition("&&")[0]))
        self.has_stopped |= "ERR_PNPM_RECURSIVE_RUN_FIRST_FAIL" in line
        if prefix not in self._parsers:
            self._parsers[prefix] = [parser_class() for parser_class in _PARSER_CLASSES]
        for parser in self._parsers[prefix]:
            if not is_reported or parser.runner not in ("pytest", "unittest"):
                parser.parse_line(line)

    def _parse_make_message(self, line: str) -> None:
        self._has_no_op |= bool(self._MAKE_NO_OP.fullmatch(line))
        if match := self._MAKE_ERROR.match(line):
            self.has_stopped |= self._make_error is not None  # a recursive make failed
            self._make_error = match
        elif match := re.search(r"Entering directory '(.*)'$", line):
            self._make_directory = self._make_directory or match[1]

    def finish_runs(self) -> list[_Run]:
        runs = []
        for prefix, parsers in sorted(self._parsers.items()):
            for parser in parsers:
                parser.abort_run()
                self.has_stopped |= isinstance(parser, _CargoParser) and parser.has_stopped
                for run in parser.runs if prefix else []:
                    run.tests = [(f"{prefix}/{name}", outcome) for name, outcome in run.tests]
                runs += parser.runs
        self.has_stopped |= self._has_command_chain
        if error := self._make_error:
            self.has_stopped |= _has_unexecuted_recipe(
                self._make_directory or self._directory, error[1], int(error[2]), error[3]
            )
        return [_Run("make")] if self._has_no_op and not self._has_other_output else runs


def _get_log_offset(record: Mapping[str, Any], log_inode: int | None) -> int | None:
    match record.get("log"):
        case [int(inode), int(offset)] if inode == log_inode:
            return offset
    return None


def _read_hook_records(path: str, directory: str, log_inode: int | None) -> _Run | None:
    run = None
    prefix = ""
    start_offset = None
    for _, line in _read_lines(path):
        try:
            record = json.loads(line)
        except ValueError, RecursionError:
            record = None
        match record:
            case {"runner": str(runner), "cwd": str(cwd)} if cwd:
                run = _Run(runner, is_complete=False)
                relative_path = os.path.relpath(cwd, os.path.realpath(directory))
                prefix = (
                    "" if relative_path.partition("/")[0] in (".", "..") else f"{relative_path}/"
                )
                start_offset = _get_log_offset(record, log_inode)
            case {"id": str(test_id), "outcome": str(outcome)} if run and outcome in _Outcome:
                run.add_test(prefix + test_id, _Outcome(outcome))
            case {"complete": bool(is_complete)} if run:
                run.is_complete = is_complete
                end_offset = _get_log_offset(record, log_inode)
                if start_offset is not None and end_offset is not None:
                    run.log_range = range(start_offset, end_offset)
            case _ if run:
                run.has_all_names = False
    return run


def _read_junit_file(path: str) -> _Run:
    run = _Run("junit")
    suites: list[str] = []
    case_id: str | None = None
    outcome = _Outcome.PASSED

    def start_element(tag: str, attributes: dict[str, str]) -> None:
        nonlocal case_id, outcome
        if tag == "testsuite":
            suites.append(attributes.get("name", "")[:MAX_LINE_BYTES])
        elif tag == "testcase":
            scope = attributes.get("classname") or (suites[-1] if suites else "")
            case_id = "::".join(filter(None, [scope, attributes.get("name")]))[:MAX_LINE_BYTES]
            is_skipped = attributes.get("status") in ("notrun", "disabled", "skipped")
            outcome = _Outcome.SKIPPED if is_skipped else _Outcome.PASSED
        elif tag == "error" and (
            case_id is None or attributes.get("message") == "collection failure"
        ):
            run.is_complete = False
            outcome = _Outcome.ERROR
        elif tag in ("failure", "error"):
            outcome = _Outcome.FAILED
        elif tag == "skipped" and outcome is _Outcome.PASSED:
            outcome = _Outcome.SKIPPED

    def end_element(tag: str) -> None:
        nonlocal case_id
        if tag == "testsuite":
            suites.pop()
        elif tag == "testcase" and case_id is not None:
            run.add_test(case_id, outcome)
            case_id = None

    def reject_entity(name: str, *_: object) -> None:
        raise ValueError(f"{path} declares the entity {name}")

    parser = expat.ParserCreate()
    parser.StartElementHandler = start_element
    parser.EndElementHandler = end_element
    parser.EntityDeclHandler = reject_entity
    try:
        with open(path, "rb") as file:
            while file.tell() < MAX_XML_BYTES and (chunk := file.read(2**20)):
                parser.Parse(chunk)
            parser.Parse(b"", True)
    except expat.ExpatError, OSError, ValueError, LookupError:
        run.is_complete = False
        run.has_all_names = False
    return run


def _remove_reported_runs(log_runs: Sequence[_Run], hook_runs: Sequence[_Run]) -> list[_Run]:
    """Return the `log_runs` that are not the summaries of `hook_runs`."""

    def get_signature(run: _Run) -> tuple[str, int]:
        return run.runner, run.count_outcomes()[_Outcome.PASSED]

    candidates = [run for run in hook_runs if run.log_range is None]
    hook_counts = Counter(run.runner for run in candidates)
    log_counts = Counter(run.runner for run in log_runs)
    signatures = Counter(map(get_signature, candidates))
    remaining = []
    for run in log_runs:
        if signatures[get_signature(run)]:
            signatures[get_signature(run)] -= 1
        elif log_counts[run.runner] > hook_counts[run.runner]:
            remaining.append(run)
    return remaining


def _combine_runs(runs: Sequence[_Run], directory: str, has_stopped: bool) -> TestReport:
    """Merge `runs`. `has_stopped` says that a failure, if there is one, skipped other tests."""
    roots = sorted({os.path.abspath(directory), os.path.realpath(directory)}, key=len, reverse=True)
    variable_text = re.compile("|".join(rf"{re.escape(root)}(?![\w-])/?" for root in roots))
    occurrences: Counter[str] = Counter()
    passed = set()
    failed = set()
    total: Counter[_Outcome] = Counter()
    has_all_names = True
    is_complete = True
    for run in runs:
        counts = run.count_outcomes()
        named = Counter(outcome for _, outcome in run.tests)
        total += counts
        has_all_names &= run.has_all_names and named[_Outcome.PASSED] >= counts[_Outcome.PASSED]
        has_all_names &= named[_Outcome.FAILED] + named[_Outcome.ERROR] >= counts[_Outcome.FAILED]
        is_complete &= run.is_complete and not named[_Outcome.ERROR]
        for name, outcome in run.tests:
            test_id = _normalize_id(variable_text.sub("", name))
            occurrences[test_id] += 1
            if occurrences[test_id] > 1:
                test_id += f" #{occurrences[test_id]}"
            if outcome is _Outcome.PASSED:
                passed.add(test_id)
            elif outcome is not _Outcome.SKIPPED:
                failed.add(test_id)
    return TestReport(
        run_count=total[_Outcome.PASSED] + total[_Outcome.FAILED],
        skipped_count=total[_Outcome.SKIPPED],
        passed=frozenset(passed),
        failed=frozenset(failed),
        has_all_names=has_all_names,
        is_complete=is_complete and not (has_stopped and failed),
    )


def _normalize_id(name: str) -> str:
    """Remove the temporary paths and object addresses that parameters put in `name`."""
    name = re.sub(r"(?<![\w/.])/(?:private/)?(?:tmp|var/tmp|var/folders)/[\w./-]+", "<tmp>", name)
    name = re.sub(r"\b0x(?:[57][0-9a-f]{11}|c0[0-9a-f]{8})\b", "<address>", name)
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", name)


def _find_files(directory: str, patterns: Sequence[str]) -> list[str]:
    names = {
        name
        for pattern in patterns
        for name in glob(pattern, root_dir=directory, recursive=True, include_hidden=True)
    }
    paths = {os.path.normpath(os.path.join(directory, name)) for name in names}
    return sorted(filter(os.path.isfile, paths))


def read_test_report(
    log_path: str, report_directory: str, directory: str, junit_patterns: Sequence[str]
) -> TestReport | None:
    """Return the results of a command that ran in `directory`, or None for an unknown runner.

    `log_path` holds its stdout and stderr. `junit_patterns` are globs relative to `directory`.
    """
    log_inode = os.stat(log_path).st_ino if os.path.isfile(log_path) else None
    record_paths = _find_files(report_directory, ["*.jsonl"])
    junit_paths = _find_files(directory, junit_patterns)
    hook_runs = [
        run
        for path in record_paths[:MAX_REPORT_FILES]
        if (run := _read_hook_records(path, directory, log_inode))
    ]
    ranges = deque(
        sorted((run.log_range for run in hook_runs if run.log_range), key=lambda r: r.start)
    )
    reader = _LogReader(directory)
    for offset, line in _read_lines(log_path):
        while ranges and offset >= ranges[0].stop:
            ranges.popleft()
        reader.parse_line(line, is_reported=bool(ranges) and offset in ranges[0])
    runs = hook_runs + _remove_reported_runs(reader.finish_runs(), hook_runs)
    runs = _merge_junit_runs(
        runs, [_read_junit_file(path) for path in junit_paths[:MAX_REPORT_FILES]]
    )
    if not runs:
        return None
    if max(len(record_paths), len(junit_paths)) > MAX_REPORT_FILES:
        runs.append(_Run("", is_complete=False, has_all_names=False))
    is_fail_fast = os.path.exists(os.path.join(report_directory, _FAIL_FAST_MARKER))
    return _combine_runs(runs, directory, reader.has_stopped or is_fail_fast)


def _count_name_suffixes(runs: Sequence[_Run]) -> Counter[tuple[str, _Outcome]]:
    """Count the executed tests by outcome and by the last word of their names."""
    return Counter(
        (word, outcome)
        for run in runs
        for name, outcome in run.tests
        if outcome in (_Outcome.PASSED, _Outcome.FAILED)
        for word in re.findall(r"\w+", name)[-1:]
    )


def _merge_junit_runs(runs: list[_Run], junit_runs: list[_Run]) -> list[_Run]:
    """Add `junit_runs` to `runs`, in place of those runs that executed the same tests.

    A runner's own output and its XML qualify a name differently, but end it alike.
    """
    if not junit_runs:
        return runs
    junit_suffixes = _count_name_suffixes(junit_runs)
    junit_count = sum(len(run.tests) for run in junit_runs)
    duplicates = []
    for run in runs:
        counts = run.count_outcomes()
        suffixes = _count_name_suffixes([run])
        if (
            0 < counts[_Outcome.PASSED] + counts[_Outcome.FAILED] <= junit_count
            and all(junit_suffixes[key] >= count for key, count in suffixes.items())
            and all(outcome is not _Outcome.ERROR for _, outcome in run.tests)
            and run.has_all_names
        ):
            duplicates.append(run)
    junit_runs[0].is_complete &= all(run.is_complete for run in duplicates)
    duplicate_ids = set(map(id, duplicates))
    return junit_runs + [run for run in runs if id(run) not in duplicate_ids]


_PASSING_LINE = re.compile(
    r"test .* \.\.\. ok|PASS|(ok  |\?   )\t.*| *✔ .*|Test results written to: .*|running 0 tests"
    r"|test result: ok\. 0 passed.*"
)


def _filter_passing_output(lines: Iterator[tuple[int, str]]) -> Iterator[str]:
    """Yield `lines` without those that report a passing test or that a passing Go test logged."""
    go_output: dict[str, list[str]] = {}
    current: list[str] | None = None
    for _, line in lines:
        if match := re.match(r"=== (?:RUN|CONT|NAME|PAUSE) +(\S*)$", line):
            current = go_output.setdefault(match[1], [])
        elif match := re.search(r"--- (PASS|FAIL|SKIP): (\S+) \(", line):
            output = go_output.pop(match[2], [])
            current = None
            if match[1] == "FAIL":
                yield line
                yield from output
        elif current is not None and not line.startswith(("FAIL\t", "ok  \t")):
            current.append(line)
        else:
            if line.startswith(("FAIL\t", "ok  \t")):  # a crash leaves tests without a result
                yield from (text for output in go_output.values() for text in output)
                go_output.clear()
                current = None
            if not _PASSING_LINE.fullmatch(line):
                yield line
    for name, output in go_output.items():
        yield f"=== RUN   {name}"
        yield from output


def extract_failure_output(log_path: str, limit_bytes: int) -> str:
    """Return at most `limit_bytes` of the end of `log_path`, without the passing tests' lines."""
    size_bytes = os.path.getsize(log_path) if os.path.isfile(log_path) else 0
    tail: deque[bytes] = deque()
    tail_bytes = 0
    for line in _filter_passing_output(
        _read_lines(log_path, max(0, size_bytes - MAX_FAILURE_SCAN_BYTES))
    ):
        if line or (tail and tail[-1] != b"\n"):
            tail.append(f"{line}\n".encode())
            tail_bytes += len(tail[-1])
        while tail_bytes > limit_bytes and len(tail) > 1:
            tail_bytes -= len(tail.popleft())
    return b"".join(tail)[:limit_bytes].decode(errors="ignore").rstrip()
