"""The command registry, argument parsing, result output and help."""

import json
import shlex

import pytest

import swarm_commands  # noqa: F401 (registers the commands)
from swarm_cli import (
    COMMANDS,
    COMPLETION_BUILDERS,
    Invocation,
    command,
    format_overview,
    get_command,
    run_command_line,
)
from swarm_errors import SwarmError, UsageError


def parse_command_line(command_line):
    name, *argv = shlex.split(command_line)
    return Invocation(get_command(name), argv)


@pytest.fixture
def example_command():
    @command("example", group="Examples", choices={"--color": lambda: ["red", "blue"]})
    def handle_example(invocation):
        """Print an example.

        Usage:
          onlyne-swarm example (start | finish) <name> [options]

        Options:
          -c, --color COLOR  Color of the
            output [default: red].
          --bold  Use a bold font.
        """
        return 0

    yield COMMANDS["example"]
    del COMMANDS["example"]


def test_command_docstring_defines_the_grammar(example_command):
    invocation = Invocation(example_command, ["start", "a", "--bold"])
    assert invocation["start"] is True
    assert invocation["<name>"] == "a"
    assert invocation["--bold"] is True
    assert invocation["--color"] == "red"


def test_command_docstring_defines_the_help(example_command):
    assert "example            Print an example.\n" in format_overview()
    help_text = " ".join(example_command.format_help().split())
    assert "--color COLOR Color of the output [default: red]. One of: red, blue." in help_text


@pytest.mark.parametrize("shell", COMPLETION_BUILDERS)
def test_command_docstring_defines_the_completions(example_command, shell):
    lines = COMPLETION_BUILDERS[shell]().splitlines()
    candidates = " ".join(line for line in lines if "example" in line)
    assert all(candidate in candidates for candidate in ("start", "finish", "color", "bold"))


def test_keywords_exclude_placeholders_and_options():
    assert get_command("toggle").list_keywords() == ["on", "off"]
    assert get_command("submit").list_keywords() == []


@pytest.mark.parametrize("name", COMMANDS)
def test_help_fits_in_80_columns(name):
    description = COMMANDS[name].description
    assert max(map(len, description.splitlines())) <= 80


def test_overview_fits_in_80_columns():
    assert max(map(len, format_overview().splitlines())) <= 80


def test_help_examples_parse():
    examples = [
        (name, line.removeprefix("  onlyne-swarm "))
        for name, entry in COMMANDS.items()
        for line in entry.description.splitlines()
        if line.startswith("  onlyne-swarm ")
    ]
    assert examples
    for name, command_line in examples:
        assert parse_command_line(command_line).command.name == name


@pytest.mark.parametrize(("text", "expected"), [("0", 0), ("12", 12), ("5e7", 50_000_000)])
def test_parse_integer_accepts_non_negative_integers(text, expected):
    assert (
        parse_command_line(f"list --limit={text}").parse_integer("--limit", minimum=0) == expected
    )


@pytest.mark.parametrize("text", ["", "many", "1.5", "-1", "inf", "nan", "1e30"])
def test_parse_integer_rejects_other_values(text):
    with pytest.raises(UsageError, match="--limit"):
        parse_command_line(f"list --limit '{text}'").parse_integer("--limit", minimum=0)


def test_parsers_return_none_for_an_absent_option():
    invocation = parse_command_line("submit --to a text")
    assert invocation.parse_integer("--count") is None
    assert invocation.parse_float("--max-cost") is None
    assert invocation.parse_duration_s("--max-time") is None
    assert invocation.parse_ids("--after") is None


def test_parse_ids_splits_at_commas_and_spaces():
    assert parse_command_line("send a x --after 'b,c d'").parse_ids("--after") == ["b", "c", "d"]


def test_parse_ids_rejects_an_empty_list():
    with pytest.raises(UsageError, match="--after"):
        parse_command_line("send a x --after ,").parse_ids("--after")


def test_read_text_accepts_a_leading_dash_after_the_separator():
    assert parse_command_line("send a -- '- item'").read_text(required=True) == "- item"


def test_read_text_rejects_both_text_and_payload():
    with pytest.raises(UsageError, match="--payload"):
        parse_command_line("send a text --payload file").read_text(required=True)


def test_read_text_rejects_a_utf16_file(tmp_path):
    payload_path = tmp_path / "payload"
    payload_path.write_text("text", encoding="utf-16")
    with pytest.raises(SwarmError, match="UTF-16"):
        parse_command_line(f"send a --payload {payload_path}").read_text(required=True)


@pytest.mark.parametrize(
    ("command_line", "expected_text"),
    [
        ("submit hello", "missing --to"),
        ("workspace show", "missing <workspace>"),
        ("wait", "missing <id>"),
        ("toggle a", "missing on or off"),
        ("toggle a of", "unexpected 'of' (did you mean o"),
        ("send a hello world", "unexpected 'world' (quote text"),
        ("task stake g text", "use `onlyne-swarm board stake GOAL TEXT`"),
        ("task done g text", "use `onlyne-swarm complete TEXT`"),
        ("propose g text", "use `onlyne-swarm board propose GOAL TEXT`"),
        ("peers --task=g", "use `onlyne-swarm peers --goal GOAL`"),
        ("complete --verdict lgtm", "--verdict must be approve or reject"),
        ("list --what questions --state failed", "--state does not apply"),
        ("start text --timeout 1h", "--timeout requires --wait"),
        ("start text --parallel 2", "--parallel requires --backlog"),
        ("start text --backlog file", "--backlog cannot be combined with <text>"),
    ],
)
def test_usage_error_names_the_argument(capsys, monkeypatch, command_line, expected_text):
    monkeypatch.setattr("gc.freeze", lambda: None)
    assert run_command_line(shlex.split(command_line)) == 2
    assert expected_text in capsys.readouterr().err


def test_ask_collects_each_option_once():
    invocation = parse_command_line("ask --option a 'the text' --option b")
    assert (invocation["<text>"], invocation["--option"]) == ("the text", ["a", "b"])


def test_build_argv_without_root_keeps_the_other_arguments():
    argv = parse_command_line("logs --root /swarm -f abc").build_argv_without_root()
    assert argv == ["logs", "--follow", "abc"]


@pytest.mark.parametrize(("options", "expected"), [("", "text\n"), ("--quiet", "a\nb\n")])
def test_print_result_selects_text_or_ids(capsys, options, expected):
    invocation = parse_command_line(f"show a {options}")
    assert invocation.print_result({}, "te\x1b[2Jxt", ["a", "b"]) == 0
    assert capsys.readouterr().out == expected


def test_print_result_with_an_error_returns_1_and_keeps_the_data(capsys):
    invocation = parse_command_line("show a --json")
    assert invocation.print_result({"count": 1}, error=SwarmError("failed")) == 1
    output = capsys.readouterr()
    assert json.loads(output.out) == {
        "id": "cli",
        "ok": False,
        "data": {"count": 1},
        "error": {"message": "failed", "code": "error"},
    }
    assert output.err == "onlyne-swarm: failed\n"
