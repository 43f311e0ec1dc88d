"""The command registry, argument parsing, dispatch, result output, help and shell completion.

A command is a handler in `swarm_commands` with the `@command` decorator. Its docstring is its
help text and its docopt grammar:

    Summary on one line.

    Optional details and examples.

    Usage:
      onlyne-swarm name <argument> [options]

    Options:
      --flag VALUE  Description, which may continue on lines with a deeper indent.

Every client command imports this module, so anything that only help needs is imported lazily.
"""

import gc
import io
import json
import os
import re
import stat
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
lazy import ast
lazy import fcntl
lazy import inspect
lazy import select
lazy import textwrap
lazy from shlex import quote
lazy from typing import Any

lazy from docopt import DocoptExit, docopt

from swarm_client import follow_relayed_command
from swarm_errors import SwarmError, UsageError, format_suggestion
from swarm_paths import REMOTE_VARIABLE, Root, find_root, is_remote
from swarm_rpc import MAX_PAYLOAD_BYTES, build_response
from swarm_text import decode_text, encode_text, parse_duration, strip_control_characters
lazy from swarm_operations import RELAYED_COMMANDS

VERSION = "0.9.1"

_HELP_FLAGS = {"-h", "--help"}
_VERSION_FLAGS = {"-V", "--version"}
_REQUIRED_PACKAGES = "gevent pyyaml pyjson5 tabulate blessed docopt-ng tomlkit psutil wcwidth"
_HELP_WIDTH = 80
_NUMBER_LIMIT = 2**62  # exclusive; keeps every value within SQLite's integer range
_UTF16_BYTE_ORDER_MARKS = (b"\xff\xfe", b"\xfe\xff")
_SOCKET_INPUT_TIMEOUT_S = 0.2
_MAX_DIAGNOSED_ARGUMENTS = 30  # each costs several trial parses
_PLACEHOLDER = "\0"  # cannot occur in a real argument
# The leading arguments of a Pi-Swarm command line -> the equivalent here
_PI_SWARM_COMMANDS = {
    "blackboard": "board show",
    "challenge": "board challenge GOAL TEXT",
    "explain": "board explain",
    "heartbeat": "board heartbeat",
    "peers --task": "peers --goal GOAL",
    "propose": "board propose GOAL TEXT",
    "spawn": "submit --to WORKSPACE --count N TEXT",
    "stake": "board stake GOAL TEXT",
    "task": "board --help",
    "task challenge": "board challenge GOAL TEXT",
    "task create": "board goal TEXT",
    "task done": "complete TEXT",
    "task heartbeat": "board heartbeat",
    "task list": "board show",
    "task propose": "board propose GOAL TEXT",
    "task stake": "board stake GOAL TEXT",
}
_COMMON_OPTIONS = """
  --root DIR  Root directory of the swarm.
  --json  Print the result as JSON: {id, ok, data, error}.
  -q, --quiet  Print only ids.
  -h, --help  Show this help.
"""
_INTRODUCTION = """\
onlyne-swarm schedules coding agents that send tasks to each other.

A workspace is a named agent configuration. A task is a request to a workspace,
and a hop is one run of an agent on one task. A family is a submitted task and
all tasks that descend from it.

Usage: onlyne-swarm COMMAND [options]"""
_EPILOGUE = """\
Try `onlyne-swarm demo`, or run `onlyne-swarm start TEXT` in your project.
`onlyne-swarm COMMAND --help` describes a command. An <id> is a task id or any
unique prefix of one. A DURATION is written as 90s, 30m, 1h30m or 7d.
`onlyne-swarm --version` prints the version."""

type Handler = Callable[[Invocation], int]
type ChoiceProvider = Callable[[], Iterable[str]]


class Option:
    """One option of a command, parsed from an entry such as `-f, --file PATH  Description.`"""

    def __init__(self, entry: str) -> None:
        self.syntax, _, description = entry.strip().partition("  ")
        self.description = " ".join(description.split())
        tokens = self.syntax.replace(",", "").split()
        self.flags = [token for token in tokens if token.startswith("-")]
        self.long_flag = self.flags[-1]
        self.takes_value = len(tokens) > len(self.flags)


class Command:
    """A registered command. Its docstring is parsed on demand, to keep start-up fast."""

    def __init__(
        self,
        name: str,
        handler: Handler,
        group: str,
        shared_options: Sequence[str],
        choices: Mapping[str, ChoiceProvider],
        *,
        json_when_piped: bool,
    ) -> None:
        self.name = name
        self.handler = handler
        self.group = group
        self.json_when_piped = json_when_piped
        self._shared_options = shared_options
        self._choices = choices

    @property
    def description(self) -> str:
        return self._split_docstring()[0]

    @property
    def summary(self) -> str:
        return self.description.partition("\n")[0]

    def list_usage_patterns(self) -> list[str]:
        return [line.strip() for line in self._split_docstring()[1].splitlines()]

    def list_options(self) -> list[Option]:
        """Return the command's own options, then the shared ones, then the common ones."""
        text = "".join([self._split_docstring()[2], *self._shared_options, _COMMON_OPTIONS])
        return [Option(f"-{entry}") for entry in text.split("\n  -")[1:]]

    def list_keywords(self) -> list[str]:
        """Return the subcommands and literal arguments, such as `on` and `off`."""
        arguments = " ".join(pattern.split(" ", 2)[2] for pattern in self.list_usage_patterns())
        keywords = re.findall(r"(?<![-<\w])[a-z]+(?![\w>-])", arguments.replace("[options]", ""))
        return list(dict.fromkeys(keywords))

    def describe_option(self, option: Option) -> str:
        """Return the description of `option`, and its choices if a registry provides them."""
        if list_choices := self._choices.get(option.long_flag):
            return f"{option.description} One of: {', '.join(list_choices())}."
        return option.description

    def format_grammar(self) -> str:
        """Return the docopt text. It omits prose, which docopt would be slow to scan."""
        lines = ["Usage:", *(f"  {pattern}" for pattern in self.list_usage_patterns())]
        lines += ["", "Options:"]
        for option in self.list_options():
            _, marker, default = option.description.partition("[default: ")
            lines.append(f"  {option.syntax}  {marker}{default}")
        return "\n".join(lines)

    def parse_arguments(self, argv: list[str]) -> dict[str, Any]:
        """Return docopt's values for `argv`, or raise `DocoptExit`."""
        return docopt(self.format_grammar(), [self.name, *argv], default_help=False)

    def format_help(self) -> str:
        lines = [self.description, "", "Usage:"]
        lines += (f"  {pattern}" for pattern in self.list_usage_patterns())
        lines += ["", "Options:"]
        options = self.list_options()
        syntax_width = max(len(option.syntax) for option in options)
        for option in options:
            prefix = f"  {option.syntax:{syntax_width}}  "
            lines += textwrap.wrap(
                self.describe_option(option),
                _HELP_WIDTH,
                initial_indent=prefix,
                subsequent_indent=" " * len(prefix),
                break_on_hyphens=False,
            )
        return "\n".join(lines)

    def _split_docstring(self) -> tuple[str, str, str]:
        """Return the description, the usage section and the options section."""
        docstring = self.handler.__doc__ or _read_docstring_from_source(self.handler)
        description, _, sections = docstring.rstrip().partition("\n\nUsage:\n")
        usage, _, options = sections.partition("\n\nOptions:")
        return description, usage, options


def _read_docstring_from_source(handler: Handler) -> str:
    """Read the docstring that `python -OO` or PYTHONOPTIMIZE=2 removed from `handler`."""
    [definition] = ast.parse(inspect.getsource(handler), optimize=0).body
    assert isinstance(definition, ast.FunctionDef)
    return ast.get_docstring(definition) or ""


# Populated when `swarm_commands` is imported.
COMMANDS: dict[str, Command] = {}


def command(
    name: str,
    *,
    group: str,
    shared_options: Sequence[str] = (),
    choices: Mapping[str, ChoiceProvider] | None = None,
    json_when_piped: bool = False,
) -> Callable[[Handler], Handler]:
    """Register the decorated handler, which returns an exit status, as the command `name`.

    `group` is its heading in `onlyne-swarm --help`. `shared_options` are option sections that
    several commands use. `choices` maps a long flag to a function that lists its values; it is
    called only for help and completion. With `json_when_piped`, the command prints JSON whenever
    stdout is not a terminal, which scripts written for the Rust implementation expect.
    """

    def register_handler(handler: Handler) -> Handler:
        COMMANDS[name] = Command(
            name, handler, group, shared_options, choices or {}, json_when_piped=json_when_piped
        )
        return handler

    return register_handler


def get_command(name: str) -> Command:
    """Return the command `name`, or raise `UsageError` with the closest match."""
    if name not in COMMANDS:
        raise UsageError(f"unknown command: {name[:40]}; {format_suggestion(name, COMMANDS)}")
    return COMMANDS[name]


def format_overview() -> str:
    """Return the text of `onlyne-swarm --help`."""
    lines = [_INTRODUCTION]
    for group in dict.fromkeys(entry.group for entry in COMMANDS.values()):
        lines += ["", f"{group}:"]
        lines += (
            f"  {entry.name:19}{entry.summary}"
            for entry in COMMANDS.values()
            if entry.group == group
        )
    return "\n".join([*lines, "", _EPILOGUE])


def _list_arguments_before_separator(argv: list[str]) -> list[str]:
    """Return the part of `argv` before `--`, in which options are recognized."""
    return argv[: argv.index("--")] if "--" in argv else argv


class Invocation:
    """The parsed arguments of one command, and the output format that they select.

    `invocation["--flag"]` and `invocation["<argument>"]` return docopt's values.
    """

    def __init__(self, command: Command, argv: list[str]) -> None:
        self.command = command
        try:
            self._arguments = command.parse_arguments(argv)
        except DocoptExit as error:
            raise UsageError(_describe_usage_error(command, argv, error)) from None
        self.is_quiet: bool = self["--quiet"]
        self.is_piped = not (sys.stdout.isatty() or self.is_quiet)
        self.is_json: bool = self["--json"] or (self.is_piped and command.json_when_piped)

    def __getitem__(self, name: str) -> Any:
        return self._arguments[name]

    @property
    def is_interactive(self) -> bool:
        """Whether the TUI can use this terminal, and no option selects another format."""
        if self.is_json or self.is_quiet or os.environ.get("TERM", "dumb") == "dumb":
            return False
        return sys.stdin.isatty() and sys.stdout.isatty()

    def require_terminal(self) -> None:
        if not self.is_interactive:
            raise SwarmError(
                "the TUI requires an interactive terminal, without --json or --quiet; "
                "use `onlyne-swarm status` instead"
            )

    def build_argv_without_root(self) -> list[str]:
        """Return an equivalent command line that has no `--root` option."""
        options = []
        positionals = []
        for name, value in self._arguments.items():
            if not value or name == "--root":
                continue
            if name.startswith("--"):
                options.append(name if value is True else f"{name}={value}")
            elif name.startswith("<"):
                positionals.append(value)
        return [self.command.name, *options, *positionals]

    def find_root(self) -> Root:
        """Find an existing swarm from `--root`, the environment or the working directory."""
        return find_root(self["--root"])

    def get_current_root(self) -> Root:
        """Return `--root` or the working directory, whether or not it contains a swarm."""
        return Root(self["--root"] or ".")

    def parse_float(self, flag: str) -> float | None:
        """Return the positive value of `flag`, or None if the option is absent."""
        if (text := self[flag]) is None:
            return None
        value = _parse_non_negative_number(text)
        if not value:
            raise UsageError(f"{flag} must be a positive number, not {text!r}")
        return value

    def parse_integer(self, flag: str, *, minimum: int = 1) -> int | None:
        """Return the value of `flag`, or None if the option is absent. `5e7` is valid."""
        if (text := self[flag]) is None:
            return None
        value = _parse_non_negative_number(text)
        if value is None or not value.is_integer() or value < minimum:
            raise UsageError(f"{flag} must be an integer of at least {minimum}, not {text!r}")
        return int(value)

    def parse_duration_s(self, flag: str) -> float | None:
        """Return the value of `flag` in seconds, or None if the option is absent."""
        return None if self[flag] is None else parse_duration(flag, self[flag])

    def parse_ids(self, flag: str) -> list[str] | None:
        """Split the value of `flag` at commas and spaces. Return None if the option is absent."""
        if self[flag] is None:
            return None
        ids: list[str] = self[flag].replace(",", " ").split()
        if not ids:
            raise UsageError(f"{flag} must be a comma-separated list of ids, not {self[flag]!r}")
        return ids

    def read_text(self, *, required: bool, reads_stdin: bool = True) -> str:
        """Return `<text>`, or else the content of the `--payload` file, or else of stdin.

        Stdin is read only with `reads_stdin`, and only if it was redirected for this command.
        Unless `required`, default to an empty string. Raise `SwarmError` for UTF-16.
        """
        content = self.read_payload(required=required, reads_stdin=reads_stdin)
        if encode_text(content[:2]) in _UTF16_BYTE_ORDER_MARKS:
            raise SwarmError(f"the text of {self.command.name} is UTF-16; save it as UTF-8")
        return content

    def read_payload(self, *, required: bool = True, reads_stdin: bool = True) -> str:
        """Like `read_text`, but accept any bytes: the task's agent decides what is valid."""
        text: str | None = self["<text>"]
        if self["--payload"] is not None:
            if text is not None:
                raise UsageError("<text> and --payload are mutually exclusive; pass only one")
            return decode_text(_read_input(self["--payload"], "--payload"))
        if text is None and reads_stdin and _is_stdin_redirected(must_wait=required):
            text = decode_text(_read_input("-", "--payload")) or None
        if text is None and required:
            raise UsageError(
                f"{self.command.name} requires <text> or --payload FILE, or text on stdin"
            )
        return text or ""

    def read_input_file(self, flag: str) -> bytes:
        """Read the UTF-8 file that `flag` names, or stdin if its value is `-`."""
        content = _read_input(self[flag], flag)
        if content.startswith(_UTF16_BYTE_ORDER_MARKS):
            raise SwarmError(f"{flag} {self[flag]} is encoded as UTF-16; save it as UTF-8")
        return content

    def print_result(
        self,
        data: object,
        text: str | Callable[[], str] = "",
        ids: Iterable[str] = (),
        error: SwarmError | None = None,
    ) -> int:
        """Print `data` for `--json`, `ids` for `--quiet`, and otherwise `text`.

        Pass `text` as a function if formatting it is slow or imports a module. `error` is also
        printed to stderr. Return the exit status: 1 if there is an `error`, and otherwise 0.
        """
        if self.is_json:
            print_json(build_response("cli", data, error))
        elif self.is_quiet:
            _print_text("\n".join(ids))
        else:
            _print_text(text if isinstance(text, str) else text())
        if error is None:
            return 0
        print_diagnostic(str(error))
        return 1

    def print_progress(self, text: str) -> None:
        """Print `text` immediately, unless `--json` or `--quiet` reserves stdout."""
        if not (self.is_json or self.is_quiet):
            print(strip_control_characters(text), flush=True)


def _read_input(path: str, flag: str) -> bytes:
    """Read `path`, or stdin if it is `-`. `flag` names the option in an error."""
    name = "stdin" if path == "-" else path
    try:
        with open(0 if path == "-" else path, "rb") as file:
            content = file.read(MAX_PAYLOAD_BYTES + 1)
    except OSError as error:
        raise SwarmError(
            f"cannot read {name} ({error.strerror}); {flag} must be a readable file, or - for stdin"
        ) from None
    if len(content) > MAX_PAYLOAD_BYTES:
        raise SwarmError(
            f"{name} exceeds {MAX_PAYLOAD_BYTES // 2**20} MiB; "
            "store the data in a file and send its path"
        )
    return content


def _is_stdin_redirected(*, must_wait: bool) -> bool:
    """Return whether stdin is a pipe, a here-document or a file, other than a hop's own input.

    Node.js gives each child a socket that it may never close, so without `must_wait` a socket
    counts only if it has data.
    """
    try:
        status = os.fstat(0)
    except OSError:
        return False
    if stat.S_ISSOCK(status.st_mode):
        return must_wait or bool(select.select([0], [], [], _SOCKET_INPUT_TIMEOUT_S)[0])
    is_data = stat.S_ISFIFO(status.st_mode) or stat.S_ISREG(status.st_mode)
    return is_data and not _is_hop_input(status)


def _is_hop_input(status: os.stat_result) -> bool:
    """Return whether stdin, which has `status`, is the one that the scheduler gave this hop."""
    task_id = os.environ.get("ONLYNE_SWARM_TASK")
    if not task_id:
        return False
    # A launcher opens a hop's input for reading and writing; a shell's `<` and `|` only for reading.
    is_writable = fcntl.fcntl(0, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDWR
    hop_directory = Root(os.environ.get("ONLYNE_SWARM_ROOT", ".")).get_hop_directory(task_id)
    try:
        prompt_status = os.stat(f"{hop_directory}/prompt.md")
    except OSError:
        return is_writable
    is_temporary_file = status.st_nlink == 0  # some shells implement a here-document with one
    return os.path.samestat(status, prompt_status) or (is_writable and not is_temporary_file)


def run_command_line(argv: list[str]) -> int:
    """Run the registered command that `argv` names, report any error, and return the exit status."""
    is_json = "--json" in argv
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may not be UTF-8
    try:
        invocation = _parse_command_line(argv)
        if invocation is None:
            return 0
        is_json = invocation.is_json
        gc.freeze()  # no collection needs to scan the modules that are loaded so far
        gc.enable()  # the entry point disabled it
        exit_status = _run_command(invocation)
        sys.stdout.flush()
        gc.freeze()  # the collection at exit would take several milliseconds
    except BrokenPipeError:  # the reader, such as `head`, closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return 130
    except (SwarmError, OSError, ModuleNotFoundError) as cause:
        error = _convert_error(cause)
        if is_json:
            print_json(build_response("cli", error=error))
        print_diagnostic(str(error))
        return 2 if isinstance(error, UsageError) else 1
    return exit_status


def _parse_command_line(argv: list[str]) -> Invocation | None:
    """Parse `argv`. If it requests help or the version, print that and return None."""
    name, arguments = _split_command_name(argv)
    while name == "help":
        name, arguments = _split_command_name([*arguments, "--help"])
    if name is not None:
        _reject_pi_swarm_command(name, arguments)
        command = get_command(name)
        if _HELP_FLAGS.isdisjoint(_list_arguments_before_separator(arguments)):
            return Invocation(command, arguments)
        print(command.format_help())
    elif _HELP_FLAGS.intersection(arguments):
        print(format_overview())
    elif _VERSION_FLAGS.intersection(arguments):
        print(f"onlyne-swarm {VERSION}")
    else:
        print(format_overview(), file=sys.stderr)
        raise UsageError("a command is required; choose one from the list above")
    return None


def _reject_pi_swarm_command(name: str, arguments: list[str]) -> None:
    """Raise `UsageError` with the equivalent command if the command line is Pi-Swarm's."""
    candidates = [f"{name} {argument.partition('=')[0]}" for argument in arguments[:1]]
    for candidate in (*candidates, name):
        if equivalent := _PI_SWARM_COMMANDS.get(candidate):
            raise UsageError(
                f"`{candidate}` is a Pi-Swarm command; use `onlyne-swarm {equivalent}`"
            )


def _split_command_name(argv: list[str]) -> tuple[str | None, list[str]]:
    """Return the first positional argument, if there is one, and the remaining arguments."""
    for index, argument in enumerate(argv):
        is_root_value = index > 0 and argv[index - 1] == "--root"
        if not (argument.startswith("-") or is_root_value):
            return argument, argv[:index] + argv[index + 1 :]
    return None, argv


def _run_command(invocation: Invocation) -> int:
    if REMOTE_VARIABLE in os.environ and invocation.command.name in RELAYED_COMMANDS:
        root = invocation.find_root()
        if is_remote(root):
            return follow_relayed_command(root, invocation.build_argv_without_root())
    return invocation.command.handler(invocation)


def _convert_error(error: SwarmError | OSError | ModuleNotFoundError) -> SwarmError:
    if isinstance(error, SwarmError):
        return error
    if isinstance(error, OSError):
        subject = error.filename or "system call failed"
        return SwarmError(f"{subject}: {error.strerror or error}; fix the cause and retry")
    install_command = f"{sys.executable} -m pip install {_REQUIRED_PACKAGES}"
    return SwarmError(f"the Python package {error.name} is missing; run `{install_command}`")


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_diagnostic(message: str) -> None:
    """Print an error or a warning to stderr, prefixed with the program name."""
    print(f"onlyne-swarm: {strip_control_characters(message)}", file=sys.stderr)


def _print_text(text: str) -> None:
    if text:  # `isprintable` saves `send`, which prints only an id, from compiling a regex
        print(text if text.isprintable() else strip_control_characters(text))


def _parse_non_negative_number(text: str) -> float | None:
    try:
        value = float(text)
    except ValueError:
        return None
    return value if 0 <= value < _NUMBER_LIMIT else None


def _describe_usage_error(command: Command, argv: list[str], error: DocoptExit) -> str:
    """Explain why `argv` is invalid. docopt's own messages contain internal reprs."""
    flags = [flag for option in command.list_options() for flag in option.flags]
    for argument in _list_arguments_before_separator(argv):
        name = argument.partition("=")[0]
        # docopt accepts any prefix of a flag.
        if not argument.startswith("-") or any(flag.startswith(name) for flag in flags):
            continue
        is_text = " " in argument
        hint = (
            "put -- before text that begins with -" if is_text else format_suggestion(name, flags)
        )
        return f"{command.name} has no option {name[:40]}; {hint}"
    # docopt has no error codes, and this is its only message that a user can act on.
    cause = str(error).partition("\n")[0]
    if "requires argument" not in cause:
        cause = f"invalid arguments for {command.name}"
        if problem := _find_missing_argument(command, argv) or _find_extra_argument(command, argv):
            cause += f": {problem}"
    return f"{cause}; usage: `{'` or `'.join(command.list_usage_patterns())}`"


def _try_parse(command: Command, argv: list[str]) -> dict[str, Any]:
    """Return docopt's values for `argv`, or an empty mapping if it is invalid."""
    try:
        return command.parse_arguments(argv)
    except DocoptExit:
        return {}


def _find_missing_argument(command: Command, argv: list[str]) -> str | None:
    """Name the arguments whose addition makes `argv` valid, or return None."""
    additions = [[_PLACEHOLDER], [_PLACEHOLDER, _PLACEHOLDER]]
    required_flags = re.findall(r" (--[a-z-]+) [A-Z]", command.list_usage_patterns()[0])
    candidates = [[*argv, *addition] for addition in additions]
    candidates += ([flag, _PLACEHOLDER, *argv] for flag in required_flags)
    for candidate in candidates:
        values = _try_parse(command, candidate)
        names = [name for name, value in values.items() if value in (_PLACEHOLDER, [_PLACEHOLDER])]
        if names:
            return f"missing {' and '.join(names)}"
    keywords = [word for word in command.list_keywords() if _try_parse(command, [*argv, word])]
    return f"missing {' or '.join(keywords)}" if keywords else None


def _find_extra_argument(command: Command, argv: list[str]) -> str | None:
    """Name the first argument that does not fit the grammar, or return None."""
    keywords = command.list_keywords()
    indexes = range(min(len(argv), _MAX_DIAGNOSED_ARGUMENTS))
    for index in indexes:
        if any(_try_parse(command, [*argv[:index], word, *argv[index + 1 :]]) for word in keywords):
            argument = argv[index]
            return f"unexpected {argument[:40]!r} ({format_suggestion(argument, keywords)})"
    for index in reversed(indexes):
        if _try_parse(command, argv[:index]):
            argument = argv[index]
            hint = "" if argument.startswith("-") else " (quote text that contains spaces)"
            return f"unexpected {argument[:40]!r}{hint}"
    return None


def _format_completion_candidates(command: Command) -> str:
    long_flags = [option.long_flag for option in command.list_options()]
    return " ".join([*command.list_keywords(), *long_flags])


def _build_bash_completion() -> str:
    cases = "\n".join(
        f"    {name}) candidates={quote(_format_completion_candidates(entry))} ;;"
        for name, entry in COMMANDS.items()
    )
    return f"""_onlyne_swarm() {{
  local candidates={quote(" ".join(COMMANDS))}
  [ "$COMP_CWORD" -gt 1 ] && case "${{COMP_WORDS[1]}}" in
{cases}
  esac
  COMPREPLY=($(compgen -W "$candidates" -- "${{COMP_WORDS[COMP_CWORD]}}"))
}}
complete -o default -F _onlyne_swarm onlyne-swarm"""


def _build_zsh_completion() -> str:
    summaries = " ".join(quote(f"{name}:{entry.summary}") for name, entry in COMMANDS.items())
    cases = "\n".join(
        f"    {name}) compadd -- {_format_completion_candidates(entry)} || _files ;;"
        for name, entry in COMMANDS.items()
    )
    return f"""#compdef onlyne-swarm
_onlyne-swarm() {{
  local -a commands=({summaries})
  (( CURRENT == 2 )) && {{ _describe command commands; return }}
  case $words[2] in
{cases}
  esac
}}
if [[ $funcstack[1] == _onlyne-swarm ]]; then _onlyne-swarm; else compdef _onlyne-swarm onlyne-swarm; fi"""


def _build_fish_completion() -> str:
    lines = []
    for name, entry in COMMANDS.items():
        lines.append(
            f"complete -c onlyne-swarm -f -n __fish_use_subcommand -a {name} "
            f"-d {quote(entry.summary)}"
        )
        prefix = f"complete -c onlyne-swarm -n '__fish_seen_subcommand_from {name}'"
        lines += (f"{prefix} -f -a {keyword}" for keyword in entry.list_keywords())
        for option in entry.list_options():
            value_flag = " -r" if option.takes_value else ""
            lines.append(
                f"{prefix} -l {option.long_flag.removeprefix('--')}{value_flag} "
                f"-d {quote(entry.describe_option(option))}"
            )
    return "\n".join(lines)


COMPLETION_BUILDERS = {
    "bash": _build_bash_completion,
    "zsh": _build_zsh_completion,
    "fish": _build_fish_completion,
}
